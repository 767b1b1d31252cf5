"""What PBRL's judge is shown, how often it is asked, and what is kept of its answers."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toy import checkpoint, judge_file, metrics, same, stop_after

import pbrl_ppo_atari as pbrl
from preference_rl.store import WholeGames

COUNTING = "open('asked', 'a').write('.') and float(a.score > b.score)"


def asked():
    return len(Path("asked").read_text())


def resume(*flags):
    pbrl.STOP.signals.clear()
    pbrl.train(pbrl.parse_args(["--resume", "--run-dir", "run", *flags]))


def rollouts(args, steps, count):
    rng = np.random.default_rng(0)
    envs = pbrl.Atari(pbrl.checked(args), rng)
    agent = pbrl.Agent(args, envs.num_actions)
    model = pbrl.RewardModel(args, envs.num_actions, 1)
    for _ in range(count):
        rollout = pbrl.play(envs, agent, steps)
        yield rollout, model.steps(rollout.next_obs, rollout.actions), rng


def times_of(rollout):
    times = np.zeros(len(rollout.obs), int)
    for _, rows, game, _ in rollout.stretches:
        times[rows] = range(game.length - len(rows), game.length)
    return times


@pytest.mark.parametrize("k", [1, 5, 12])
def test_a_clip_lies_in_one_game_and_the_judge_and_the_model_see_the_same_steps(toy, k):
    starts = set()
    for rollout, steps, rng in rollouts(toy(pbrl), 31, 4):
        for clip, rows in pbrl.clips(rollout, k, rng):
            change = np.diff(steps[rows]["frames"].astype(int), axis=1)[:, 0]
            assert (change[:, 1] + change[:, 2] == abs(clip.rewards)).all()  # a reset would take these back to 0
            assert (change[:, 1] - change[:, 2] == clip.rewards).all() and clip.score == clip.rewards.sum()
            assert (steps[rows]["action"] == clip.actions).all() and clip.length == len(rows) == k
            assert times_of(rollout)[rows].tolist() == list(range((len(clip.steps) - 1) - k, (len(clip.steps) - 1)))
            starts.add((len(clip.steps) - 1) - k)
    assert starts == set(range(13 - k))


@pytest.mark.slow
def test_a_clip_of_a_real_game_replays_from_its_record():
    args = pbrl.Args(env_id="Breakout-v5", num_envs=2, num_threads=1)
    *_, (rollout, steps, rng) = rollouts(args, 200, 2)
    clips = list(pbrl.clips(rollout, 25, rng))
    assert any(clip.resets > 1 for clip, _ in clips) and any(clip.score for clip, _ in clips)
    for clip, rows in clips[::3]:
        pool = pbrl.make_pool(args, [clip.env_seed])
        for _ in range(clip.resets):
            pool.reset()
        replayed = [pool.step(np.array([action], np.int32)) for action in clip.steps["actions"][1:]][-25:]
        assert (np.array([step[4]["ram"][0] for step in replayed]) == steps[rows]["frames"][:, 1]).all()
        assert [step[1][0] for step in replayed] == clip.rewards.tolist()


@pytest.mark.parametrize("room", [4, 12, 20])
def test_a_game_longer_than_a_rollout_is_kept_whole_or_sampled_evenly(toy, room):
    games = WholeGames(SimpleNamespace(args=toy(pbrl, kept_steps=room), rng=np.random.default_rng(0)), int)
    times = []
    for rollout, _, _ in rollouts(toy(pbrl), 5, 120):
        times += [t.tolist() for _, t in games.finished(rollout, times_of(rollout))]
    assert len(times) == 800 and all(len(set(t)) == len(t) == min(room, 12) for t in times)
    assert np.bincount(np.ravel(times)) / 800 == pytest.approx([min(1, room / 12)] * 12, abs=0.05)


@pytest.mark.parametrize("queries", ["disagreement", "uniform"])
def test_disagreement_asks_about_the_segment_that_splits_the_ensemble(toy, queries):
    args = toy(pbrl, queries=queries)
    learner = pbrl.RewardLearner(pbrl.Run(args))
    learner.decided = True
    means = [[i, i, i] for i in range(5)] + [[-9, 9, 9]]
    new = [pbrl.Segment(SimpleNamespace(length=5), i, np.array(mean) / 5) for i, mean in enumerate(means)]
    share = np.mean([a.steps == 5 for _ in range(200) for a, _ in learner.choose(new, 2)])
    assert share == (1 if queries == "disagreement" else pytest.approx(1 / 3, abs=0.08))
    learner.recent += new[:4]
    pairs = sorted((a.steps, b.steps) for a, b in learner.choose(new[4:], 99))
    assert len(set(pairs)) == 4 and set(pairs) < {(a, b) for a in (4, 5) for b in range(a)}  # two for each new one


@pytest.mark.slow
@pytest.mark.parametrize("segment_length", [5, 0])
def test_the_budget_is_spent_on_schedule_and_a_resume_may_raise_it(toy, segment_length):
    pbrl.train(
        toy(pbrl, judge=judge_file(COUNTING), label_budget=110, total_timesteps=6144, segment_length=segment_length)
    )
    counts = [line["reward/questions"] for line in metrics()]
    assert counts[0] == 10 and counts[6] == 88 and counts[-1] == asked() == 110  # 10 + 100 log10(6)
    resume("--total-timesteps", "7168")
    assert asked() == 110
    resume("--total-timesteps", "9216", "--label-budget", "150")
    assert asked() == 150


@pytest.mark.slow
def test_questions_asked_after_the_last_checkpoint_still_count_and_their_answers_come_back(toy, monkeypatch):
    stop_after(monkeypatch, pbrl, 2)
    pbrl.train(toy(pbrl, judge=judge_file(COUNTING), label_budget=110, total_timesteps=6144))
    shutil.copy("run/checkpoint.pt", "early.pt")
    resume()
    shutil.copy("early.pt", "run/checkpoint.pt")  # as after kill -9
    resume()
    assert asked() == metrics()[-1]["reward/questions"] == 110 == metrics()[-1]["reward/stored"]


def test_a_failing_judge_loses_no_earlier_answer(toy):
    Path("judge.py").write_text("answers = [1] * 7\ndef judge(a, b): return answers.pop()")
    with pytest.raises(pbrl.RunError, match="IndexError"):
        pbrl.train(toy(pbrl, judge="judge.py:judge"))
    assert len(checkpoint()["kept"]["answers"]) == 7


@pytest.mark.parametrize("verdict", ["0.5", "None"])
def test_a_budget_spent_on_no_opinion_stops_the_run_with_the_reason(toy, verdict):
    with pytest.raises(pbrl.RunError, match="larger --label-budget"), pytest.warns(match="only drawn or passed"):
        pbrl.train(toy(pbrl, judge=judge_file(verdict), label_budget=20, total_timesteps=10_240))
    assert len(checkpoint()["kept"]["answers"]) == (20 if verdict == "0.5" else 0)


def test_games_shorter_than_a_clip_get_a_warning_and_no_question(toy):
    with pytest.warns(match="no two games have finished, or lasted a clip"):
        pbrl.train(toy(pbrl, segment_length=13))
    assert metrics()[-1]["reward/questions"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("segment_length", [5, 0])
def test_answers_past_the_room_in_memory_go_to_disk_and_teach_just_the_same(toy, segment_length):
    for run_dir, megabytes in ("roomy", 200), ("run", 0.005):
        pbrl.train(toy(pbrl, run_dir=run_dir, store_megabytes=megabytes, segment_length=segment_length))
    answers = checkpoint()["kept"]["answers"]
    in_memory = [packed for match in answers.values() for _, packed in match[:2] if isinstance(packed, bytes)]
    assert 4000 < sum(map(len, in_memory)) <= 5000 and len(answers) == metrics()[-1]["reward/questions"] > 400
    assert same(checkpoint()["model"], checkpoint("roomy")["model"]) and not Path("roomy/store.bin").exists()
    Path("run/store.bin").unlink()
    resume("--total-timesteps", "4608", "--label-budget", "0")
    assert checkpoint()["kept"]["answers"].keys() == answers.keys()
