"""Budgets, the label files, replay and --labels-from, in both scripts that have a judge."""

import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import envpool
import numpy as np
import pytest
from toy import (
    ToyPool,
    checkpoint,
    judge_file,
    lines,
    metrics,
    prefers,
    recent,
    resume,
    same,
    stop_after,
    verdicts_learned,
)

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from preference_rl.label_files import Shelf
from preference_rl.replay import Replayer, in_order_of_play

both = pytest.mark.parametrize("script", [errl, pbrl], ids=lambda script: script.Args.algorithm)
SPY = """
import json, os
def judge(a, b):
    with open("asked", "a") as file:
        print(json.dumps([[g.checksum, g.score, g.rewards.tolist(), g.actions.tolist()] for g in (a, b)]), file=file)
    if len(open("asked").readlines()) == int(os.environ.get("FAIL_AT", 0)):
        raise OSError("gone to lunch")
    return 0.5 if a.score == b.score else float(a.score > b.score)
"""


@pytest.fixture
def spy():
    """A judge who notes all that it is shown."""
    Path("spy.py").write_text(SPY)
    return lambda: Path("asked").read_text().splitlines()


@pytest.mark.slow
def test_errl_asks_in_rounds_on_schedule_and_a_resume_may_raise_the_budget(toy, spy):
    errl.train(toy(judge="spy.py:judge", label_budget=110, round_size=15, total_timesteps=10_240))
    # After iteration i, 11 + 11 i questions are due; a round has at least 15, so some iterations have none.
    assert [line["elo/questions"] for line in metrics()] == [22, 37, 52, 67, 67, 82, 97, 110, *[110] * 12]
    assert len(spy()) == len(set(spy())) == 110 and verdicts_learned() == [line["verdict"] for line in lines("labels")]
    resume(errl, "--total-timesteps", "11264")
    assert len(spy()) == 110
    resume(errl, "--total-timesteps", "20480", "--label-budget", "130")
    assert [line["question"] for line in lines("labels")] == list(range(1, 131)) and len(spy()) == 130


def test_a_budget_given_on_a_resume_starts_from_nothing(toy):
    errl.train(toy(total_timesteps=1024))
    resume(errl, "--total-timesteps", "2048", "--label-budget", "7")
    assert len(lines("labels")) == 7 and metrics()[-1]["elo/questions"] == 2 * 48 + 7


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_errl_learns_from_40_answers(toy, sign):
    judge = prefers(f"lambda g: {sign} * g.score")
    errl.train(toy(judge=judge, label_budget=40, total_timesteps=15_000))
    assert sign * recent("score") > 8 and len(lines("labels")) == 40


def test_with_the_answers_fixed_the_reward_changes_no_weight_under_a_budget(toy, use_game):
    args = toy(judge=prefers("lambda g: (g.actions == 1).sum()"), label_budget=60)
    errl.train(replace(args, run_dir="a"))
    use_game(ToyPool, reward=lambda gain: 7 - 100 * gain)
    errl.train(replace(args, run_dir="b"))
    assert lines("games", "a")[0]["score"] != lines("games", "b")[0]["score"]
    assert same(checkpoint("a")["agent"], checkpoint("b")["agent"])


@pytest.mark.parametrize("verdict", ["0.5", "None"])
def test_errl_stops_when_the_budget_has_gone_on_no_opinion(toy, verdict):
    with pytest.raises(errl.RunError, match="larger --label-budget"):
        errl.train(toy(judge=judge_file(verdict), label_budget=20))
    assert [line["verdict"] for line in lines("labels")] == [eval(verdict)] * 20


@pytest.mark.slow
@both
@pytest.mark.parametrize("killed", [False, True])
def test_a_resume_asks_the_pending_question_again_and_loses_no_answer(toy, spy, monkeypatch, script, killed):
    args = toy(script, judge="spy.py:judge", label_budget=110, total_timesteps=6144)
    with monkeypatch.context() as patch:
        patch.setattr(script.STOP, "signals", [2])
        script.train(args)
    shutil.copy("run/checkpoint.pt", "first.pt")
    monkeypatch.setenv("FAIL_AT", "7")
    with pytest.raises(script.RunError, match="gone to lunch"):
        resume(script)
    assert len(lines("labels")) == 6
    if killed:  # in the middle of a line, and long after a checkpoint
        shutil.copy("first.pt", "run/checkpoint.pt")
        for name in "labels", "games":
            with open(f"run/{name}.jsonl", "a") as file:
                file.write('{"format_version":1,"q')
    resume(script)
    assert spy()[6] == spy()[7] and len(spy()) == 111
    assert [line["question"] for line in lines("labels")] == list(range(1, 111))
    assert verdicts_learned() == [line["verdict"] for line in lines("labels")]
    games = {line["game"]: line for line in lines("games")}
    for label, shown in zip(lines("labels"), spy()[:6] + spy()[7:], strict=True):
        stored = [[games[label[side]][name] for name in ("checksum", "score", "actions")] for side in "ab"]
        assert stored == [[checksum, score, actions] for checksum, score, _, actions in json.loads(shown)]


@pytest.mark.slow
@pytest.mark.parametrize("obs, sticky", [("ram", False), ("pixels", True)])
def test_real_games_replay_byte_for_byte_after_two_resumes(obs, sticky):
    small = dict(env_id="Breakout-v5", num_envs=2, num_steps=50, max_episode_steps=120, num_threads=1, device="cpu")
    small |= dict(obs=obs, sticky_actions=sticky, update_epochs=1, reward_passes=1, reward_batch=20, ensemble_size=1)
    judge = judge_file("1")
    pbrl.train(pbrl.Args(**small, run_dir="run", judge=judge, segment_length=10, label_budget=10, total_timesteps=300))
    for steps, budget in (600, 20), (900, 30):
        resume(pbrl, "--total-timesteps", str(steps), "--label-budget", str(budget))
    args = pbrl.Args(**small)
    games = {n: stored.load() for n, stored in Shelf(pbrl, Path("run"), args.env_id, 4).games.items()}
    assert len({game.env_seed for game in games.values()}) == 6 and any(game.resets > 1 for game in games.values())
    replayer, rebuilt = Replayer(pbrl, args), {}
    for n, stored in sorted(games.items(), key=lambda item: in_order_of_play(item[1])):
        game, rebuilt[n] = replayer.replay(stored)
        assert all(np.array_equal(x, getattr(stored, name)) for name, x in vars(game).items())
    for label, (a, b, _, _) in zip(lines("labels"), checkpoint()["kept"]["answers"].values(), strict=True):
        for states, (_, packed) in (rebuilt[label["a"]], a), (rebuilt[label["b"]], b):
            seen = np.frombuffer(zlib.decompress(packed), pbrl.RewardModel(args, 4, 1).dtype)
            assert (seen["frames"][:, 0] == states[:-1]).all()
            assert (seen["frames"][:, 1] == states[1:]).all()

    # The same sum from EnvPool alone.
    pool = envpool.make_gymnasium(args.env_id, seed=[game.env_seed], frame_skip=1 if sticky else 4)
    for _ in range(game.resets):
        pool.reset()
    ram = [pool.step(np.array([action], np.int32))[4]["ram"].tobytes() for action in game.inputs.ravel()]
    assert zlib.crc32(b"".join(ram)) == game.checksum


@pytest.mark.slow
@both
@pytest.mark.parametrize("source", [errl, pbrl], ids=lambda script: f"from {script.Args.algorithm}")
def test_earlier_answers_teach_any_script_with_no_question(toy, capsys, script, source):
    source.train(toy(source, run_dir="old", label_budget=300, total_timesteps=10_240, seed=9))
    settings = dict(judge=judge_file("1 / 0"), label_budget=0, labels_from=["old", "./old"], total_timesteps=10_240)
    script.train(toy(script, **settings))
    assert "loaded 300 answers" in capsys.readouterr().err and not Path("run/labels.jsonl").exists()
    assert recent("score") > 6
    shutil.rmtree("old")
    resume(script, "--total-timesteps", "10752")
    assert len(verdicts_learned()) == 300


@pytest.fixture
def old(toy):
    errl.train(toy(run_dir="old", label_budget=5, round_size=5, total_timesteps=512))
    return toy(labels_from=["old"], label_budget=0, total_timesteps=512)


def edit(name, number, change):
    text = Path(f"old/{name}.jsonl").read_text().splitlines()
    text[number - 1] = change if isinstance(change, str) else json.dumps(json.loads(text[number - 1]) | change)
    Path(f"old/{name}.jsonl").write_text("\n".join(text) + "\n")


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("games", {"env_id": "Boxing-v5"}, "it is Boxing-v5 with 3 actions, not Pong-v5 with 3"),
        ("games", {"num_actions": 18}, "with 18 actions"),
        ("games", {"inputs": [3] * 12}, "an action is out of range"),
        ("games", {"inputs": [256] * 12}, "an action is out of range"),
        ("games", {"actions": [-1] * 12}, "an action is out of range"),
        ("games", {"inputs": [0.5] * 12}, "an action is out of range"),
        ("games", {"length": 13}, "length must be"),
        ("games", {"resets": 10**9}, "resets must be"),
        ("games", {"ram": "AAAA"}, "its ram is damaged"),
        ("games", {"game": 1}, "game 1 is on an earlier line"),
        ("games", '{"format_version":1,"game":2}', "it has no 'env_id'"),
        ("labels", '{"question":', "damaged"),
        ("labels", "[]", "not a JSON object"),
        ("labels", {"verdict": "left"}, "the verdict is 'left'"),
        ("labels", {"a": 99}, "no game 99"),
        ("labels", {"question": 1}, "question 1 is on an earlier line"),
        ("labels", {"format_version": 4}, "a later release"),
    ],
)
def test_a_bad_line_is_refused_by_file_line_and_cause_before_anything_is_written(old, name, change, cause):
    edit(name, 2, change)
    with pytest.raises(errl.RunError, match=f"old/{name}.jsonl, line 2: .*{cause}"):
        errl.train(old)
    assert not Path("run").exists()


@pytest.mark.parametrize("change", [{}, {"checksum": 1}, {"resets": 7}, {"env_seed": 7}, {"inputs": [2] * 12}])
def test_a_game_stored_without_ram_is_replayed_and_one_that_differs_is_named_and_blocks_no_other(old, recwarn, change):
    games = [{name: x for name, x in game.items() if name != "ram"} for game in lines("games", "old")]
    games[1] |= change
    Path("old/games.jsonl").write_text("".join(json.dumps(game) + "\n" for game in games))
    errl.train(old)
    assert any("games.jsonl, line 2: the replay does not match" in str(x.message) for x in recwarn) == bool(change)
    usable = [x["verdict"] for x in lines("labels", "old") if not change or 2 not in (x["a"], x["b"])]
    assert verdicts_learned() == usable and len(usable) == (3 if change else 5)


@both
def test_from_ram_stored_answers_load_without_a_step_of_the_emulator(toy, old, monkeypatch, script):
    monkeypatch.setattr(Replayer, "play", None)
    script.train(toy(script, labels_from=["old"], label_budget=0, total_timesteps=512))
    assert verdicts_learned() == [line["verdict"] for line in lines("labels", "old")]


def test_a_chain_of_runs_hands_on_every_answer_once(toy, old):
    errl.train(replace(old, run_dir="b", seed=2, label_budget=7, round_size=7))
    errl.train(replace(old, run_dir="both", seed=3, labels_from=["old", "b"]))
    wanted = [line["verdict"] for run in ("old", "b") for line in lines("labels", run)]
    shutil.rmtree("old")
    errl.train(replace(old, run_dir="c", seed=3, labels_from=["b"]))
    errl.train(replace(old, run_dir="d", seed=4, labels_from=["c"]))
    assert verdicts_learned("both") == verdicts_learned("c") == verdicts_learned("d") == wanted and len(wanted) == 12


@pytest.mark.slow
@both
def test_after_a_kill_no_pair_is_asked_again(toy, monkeypatch, script):
    stop_after(monkeypatch, script, 1)
    script.train(toy(script, label_budget=400, total_timesteps=8192))
    shutil.copy("run/checkpoint.pt", "early.pt")
    stop_after(monkeypatch, script, 3)
    resume(script)
    shutil.copy("early.pt", "run/checkpoint.pt")
    resume(script)
    assert len({frozenset([x["a"], x["b"]]) for x in lines("labels")}) == len(lines("labels")) == 400
    assert len({game["env_seed"] for game in lines("games")}) > 2 * 16  # each start has 16 of its own


@both
def test_a_fault_in_the_last_iteration_leaves_its_questions_to_the_resume(toy, spy, monkeypatch, script):
    monkeypatch.setenv("FAIL_AT", "3")
    with pytest.raises(script.RunError, match="gone to lunch"):
        script.train(toy(script, judge="spy.py:judge", label_budget=110, total_timesteps=512))
    pending = len(lines("pending"))
    resume(script)
    assert len(verdicts_learned()) == pending >= 10 and not Path("run/pending.jsonl").exists()


def test_a_bom_crlf_blank_lines_and_no_last_newline_change_nothing(old, recwarn):
    errl.train(replace(old, run_dir="clean"))
    for path in Path("old/games.jsonl"), Path("old/labels.jsonl"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().rstrip().replace(b"\n", b"\r\n \r\n"))
    errl.train(old)
    assert not any("line" in str(warning.message) for warning in recwarn)
    assert len(verdicts_learned()) == 5 and same(checkpoint()["kept"], checkpoint("clean")["kept"])


def test_a_last_line_cut_short_is_reported_and_skipped_and_the_file_left_alone(old, capsys):
    Path("old/labels.jsonl").write_bytes(cut := Path("old/labels.jsonl").read_bytes()[:-9])
    with pytest.warns(match="labels.jsonl, line 5 was cut short"):
        errl.train(old)
    assert "loaded 4 answers" in capsys.readouterr().err
    assert Path("old/labels.jsonl").read_bytes() == cut
