"""Run folders that an earlier release wrote: they resume, evaluate, film, report and lend their answers."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from toy import checkpoint, episodes, lines, metrics, resume, same, verdicts_learned

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd
from preference_rl import curves, groups, migrate, open_run
from tools import evaluate, watch

SCRIPTS = {"errl": errl, "errl_budget": errl, "pbrl": pbrl, "ppo": ppo, "rrd": rrd}
every_run = pytest.mark.parametrize("name", SCRIPTS)
pytestmark = pytest.mark.filterwarnings("ignore:the script has changed")


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setattr(migrate, "WARM_UP", 5)


def unpack(name, version=1):
    """Returns the folder's files as they were written."""
    with tarfile.open(Path(__file__).parent / f"data/format{version}/{name}.tar.xz") as archive:
        archive.extractall(filter="data")
    return contents(name)


def contents(name):
    return {path.name: path.read_bytes() for path in Path(name).iterdir() if path.is_file()}


@pytest.mark.slow
@every_run
def test_a_resume_keeps_the_actor_the_logs_and_the_old_files_and_trains_on(name):
    script, files, old = SCRIPTS[name], unpack(name), checkpoint(name)
    resume(script, "--total-timesteps", str(old["step"]), run=name)
    new, now = checkpoint(name), contents(name)
    assert new["format_version"] == json.loads(now["config.json"])["format_version"] == 3
    assert same(new["agent"], migrate.network(old["agent"])) and same(
        new["optimizer"]["state"], old["optimizer"]["state"]
    )
    assert now["checkpoint.format1.pt"] == files["checkpoint.pt"] and now["config.format1.json"] == files["config.json"]
    assert all(now[file] == files[file] for file in files if file.endswith((".csv", ".jsonl")))
    resume(script, "--total-timesteps", "5120", run=name)
    assert metrics(name)[-1]["global_step"] == 5120 and metrics(name)[-1]["losses/approx_kl"] > 0
    assert contents(name)["episodes.csv"].startswith(files["episodes.csv"]) and len(episodes(name)) >= 32
    assert contents(name)["checkpoint.format1.pt"] == files["checkpoint.pt"]


def test_the_old_actor_chooses_as_it_did():
    unpack("errl")
    old, run = checkpoint("errl")["agent"], open_run("errl")
    envs, agent = run.make_envs(4), run.agent
    frames = errl.play(envs, agent, 20).obs
    x = torch.tensor(np.c_[frames[:, 1], (frames[:, 1] - frames[:, 0]).view(np.int8)])
    x = ((x - old["normalise.mean"]) * old["normalise.scale"]).clamp(-5, 5)
    for layer in 0, 2, 4:
        x = (x.relu() if layer else x) @ old[f"actor.{layer}.weight"].T + old[f"actor.{layer}.bias"]
    assert torch.allclose(agent(agent.inputs(frames))[0], x.log_softmax(1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name, answered", [("errl_budget", 15), ("pbrl", 29)])
def test_every_answer_is_learned_and_the_pending_questions_are_asked_next(name, answered):
    unpack(name)
    pending = [line for line in lines("pending", name) if line["question"] > answered]
    resume(SCRIPTS[name], run=name)
    labels = lines("labels", name)
    assert [line["question"] for line in labels] == list(range(1, len(labels) + 1))
    asked_next = labels[answered : answered + len(pending)]
    assert pending and [(x["a"], x["b"]) for x in asked_next] == [(x["a"], x["b"]) for x in pending]
    assert verdicts_learned(name) == [line["verdict"] for line in labels]


@pytest.mark.slow
@pytest.mark.parametrize("name, kept", [("pbrl", "store"), ("rrd", "games")])
def test_a_reward_model_and_what_it_learned_from_carry_over(name, kept):
    unpack(name)
    old = checkpoint(name)
    resume(SCRIPTS[name], "--total-timesteps", "1", run=name)
    new = checkpoint(name)
    learned_from = new["kept"]["games"] if name == "rrd" else list(new["kept"]["answers"].values())
    assert same(new["model"], migrate.network(old["learner"]["model"])) and learned_from == old["learner"][kept]


@pytest.mark.slow
def test_the_old_replays_games_teach_the_new_critic_before_the_actor_meets_it():
    unpack("errl")
    old = checkpoint("errl")
    resume(errl, run="errl")
    new = checkpoint("errl")
    lengths = {game["length"] for game, _ in old["learner"]["games"]}
    assert len(new["kept"]["free"]) == 48 and {match[3] for match in new["kept"]["free"]} <= lengths
    assert new["kept"]["questions"] == metrics("errl")[-1]["elo/questions"] + 48
    assert new["critic"]["stakes"].any() and new["step"] == old["step"]


def test_an_interrupted_migration_leaves_the_run_as_it_was(monkeypatch):
    files = unpack("errl_budget")
    monkeypatch.setattr(errl.STOP, "signals", [2])
    with pytest.raises(KeyboardInterrupt):
        errl.train(errl.parse_args(["--resume", "--run-dir", "errl_budget"]))
    assert contents("errl_budget").items() >= files.items()


@pytest.mark.slow
def test_an_answer_that_does_not_replay_or_whose_run_is_gone_is_named_and_blocks_nothing():
    unpack("errl_budget")
    games, config = lines("games", "errl_budget"), json.loads(Path("errl_budget/config.json").read_text())
    games[0]["checksum"] = 1
    config["args"]["labels_from"] = [str(Path("gone").resolve())]
    Path("errl_budget/games.jsonl").write_text("".join(json.dumps(game) + "\n" for game in games))
    Path("errl_budget/config.json").write_text(json.dumps(config))
    with pytest.warns() as said:
        resume(errl, run="errl_budget")
    assert all(any(x in str(w.message) for w in said) for x in ("games.jsonl, line 1: ", "gone is gone"))
    usable = [line for line in lines("labels", "errl_budget") if 1 not in (line["a"], line["b"])]
    assert len(checkpoint("errl_budget")["kept"]["answers"]) == len(usable)


@pytest.mark.slow
@every_run
def test_it_evaluates_films_and_reports_with_no_file_changed(name):
    files = unpack(name)
    evaluate.main(Path(name), games=2, max_episode_steps=30)
    watch.main(Path(name), game=2 if "games.jsonl" in files else None, out=Path("game.mp4"), steps=9)
    assert lines("evaluations", name)[0]["lengths"] == [30, 30] and len(list(av.open("game.mp4").decode())) == 10
    (curve,) = curves.load([Path(name)])
    assert groups.description(curve).endswith(", format 1") and "gae-lambda" not in groups.description(curve)
    assert contents(name).items() >= files.items()


@pytest.mark.slow
@pytest.mark.parametrize("script, lender, count", [(errl, "pbrl", 29), (pbrl, "errl_budget", 15)])
def test_it_lends_its_answers(script, lender, count):
    unpack(lender)
    args = script.Args(env_id="Breakout-v5", run_dir="run", num_envs=2, total_timesteps=1, label_budget=0)
    script.train(replace(args, labels_from=[lender]))
    verdicts = [line["verdict"] for line in lines("labels", lender)]
    assert verdicts_learned() == verdicts and len(verdicts) == count


@pytest.mark.slow
def test_answers_that_a_full_store_had_dropped_come_back():
    unpack("pbrl")
    old = checkpoint("pbrl")
    dropped = old["learner"]["store"][:5]
    del old["learner"]["store"][:5]
    torch.save(old, "pbrl/checkpoint.pt")
    resume(pbrl, run="pbrl")
    answers = checkpoint("pbrl")["kept"]["answers"]
    assert [answers[n][:3] for n in range(1, 6)] == [match[:3] for match in dropped] and len(answers) == 40


@pytest.mark.slow
@pytest.mark.parametrize("name, kept, count", [("errl_budget", "answers", 24), ("pbrl", "store", 44)])
def test_format_2_resumes_with_its_networks_and_every_answer(name, kept, count):
    files, old = unpack(name, 2), checkpoint(name)
    resume(SCRIPTS[name], run=name)
    new = checkpoint(name)
    assert all(same(new[part], old[part]) for part in old.keys() - {"kept", "format_version"})
    assert same(list(new["kept"]["answers"].values()), old["kept"][kept]) and len(old["kept"][kept]) == count
    resume(SCRIPTS[name], "--total-timesteps", "3072", "--label-budget", "24", run=name)
    assert (
        metrics(name)[-1]["losses/approx_kl"] > 0 and contents(name)["checkpoint.format2.pt"] == files["checkpoint.pt"]
    )
    assert len(verdicts_learned(name)) == count - 24 + len(lines("labels", name)) + 4 * (name == "pbrl")


@pytest.mark.slow
def test_an_old_run_lends_what_it_had_borrowed_too_even_from_a_folder_that_moved():
    unpack("errl_budget", 2), unpack("pbrl", 2)
    errl.train(errl.Args(env_id="Breakout-v5", run_dir="run", num_envs=1, total_timesteps=1, labels_from=["pbrl"]))
    assert len(verdicts_learned()) == 20 + 24


def test_an_old_run_from_pixels_keeps_the_full_cnn():
    old = json.loads(unpack("errl")["config.json"])
    old["args"]["obs"] = "pixels"
    agents = [errl.Agent(errl.Args(**args), 6) for args in (migrate.config(old)["args"], {"obs": "pixels"})]
    full, half = ([tuple(x.shape) for x in agent.trunk.parameters()][::2] for agent in agents)
    assert full == [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (512, 3136)]
    assert half == [(16, 2, 8, 8), (32, 16, 4, 4), (32, 32, 3, 3), (256, 1568)]
