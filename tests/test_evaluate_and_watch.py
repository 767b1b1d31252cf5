import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from toy import ToyPool, lines, recent

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd
from preference_rl import open_run
from preference_rl.commands import RunError
from preference_rl.runs import fresh_games
from tools import evaluate, watch


@pytest.mark.slow
def test_an_untrained_checkpoint_loses_pong_in_a_new_process():
    errl.train(errl.Args(run_dir="a run", num_envs=1, num_steps=1, total_timesteps=1))
    said = subprocess.run([sys.executable, evaluate.__file__, "a run", "--games", "4"], capture_output=True, text=True)
    (scores,) = (line["scores"] for line in lines("evaluations", "a run"))
    assert len(scores) == 4 and np.mean(scores) <= -19 and f": {np.mean(scores):.1f} (95%" in said.stdout
    assert "4 fresh games, cut at 27,000 steps, no sticky actions" in said.stdout


def test_a_checkpoint_agrees_with_its_runs_last_scores_and_the_cap_is_obeyed(toy):
    ppo.train(toy(ppo, total_timesteps=5120))
    evaluate.main(Path("run"), games=200)
    evaluate.main(Path("run"), games=9, max_episode_steps=5)
    whole, cut = lines("evaluations")
    assert recent("score") > 3 and np.mean(whole["scores"]) == pytest.approx(recent("score"), abs=1)
    assert whole["lengths"] == [12] * 200 and cut["lengths"] == [5] * 9


def test_long_games_are_not_left_out(toy, use_game):
    use_game(ToyPool, quitting=True)
    envs = errl.Atari(toy(num_envs=100), np.random.default_rng(0))
    games = fresh_games(errl, envs, errl.Agent(envs.args, 3), 100)
    assert sorted((game.env_seed, game.resets) for game in games) == sorted((seed, 1) for seed in envs.seeds)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, changes",
    [(errl, {}), (pbrl, {}), (rrd, {})],
    ids=["errl", "pbrl", "rrd"],
)
def test_the_plot_rises_with_each_hit_and_falls_with_each_miss(toy, script, changes):
    script.train(toy(script, total_timesteps=8192, **changes))
    run = open_run("run")
    changes, rewards = [], []
    games = fresh_games(run.script, run.make_envs(8), run.script.Agent(run.args, 3), 20)
    for game in games:
        changes += np.diff(run.beliefs(game)[1]).tolist()
        rewards += game.rewards.tolist()
    assert np.corrcoef([run.rate(game) for game in games], [game.score for game in games])[0, 1] > 0.8
    cues = np.zeros((200, 2, 128), np.uint8)
    cues[:100, :, 0] = 1
    assert np.mean(run.act(cues) == cues[:, -1, 0]) > 0.6
    assert np.corrcoef(changes, rewards)[0, 1] > 0.6


@pytest.mark.slow
def test_videos_of_a_stored_game_and_of_a_new_one():
    small = dict(env_id="Breakout-v5", num_envs=16, num_steps=40, max_episode_steps=40, total_timesteps=640)
    Path("judge.py").write_text("judge = lambda a, b: 1")
    errl.train(errl.Args(run_dir="run", label_budget=2, judge="judge.py:judge", **small))
    watch.main(Path("run"), game=2)
    watch.main(Path("run"), out=Path("a b.mp4"), start=10, steps=20, speed=2)
    watch.main(Path("run"), out=Path("c.gif"), steps=9)
    stored, new = (
        [f.to_ndarray(format="rgb24") for f in av.open(name).decode()] for name in ("run/game-2.webm", "a b.mp4")
    )
    assert (len(stored), len(new), Image.open("c.gif").n_frames) == (41, 11, 10)
    screens = np.array(open_run("run").game(2).screens, int)
    errors = [np.abs(screens - stored[t][:420:2, ::2]).mean((1, 2, 3)) for t in (0, 20, 40)]
    assert all(error.min() == error[t] < 6 for error, t in zip(errors, (0, 20, 40), strict=True))
    for changes, cause in (
        ({"game": 9}, "no game 9"),
        ({"out": Path("a.avi")}, "must end in"),
        ({"start": 40}, "--start"),
    ):
        with pytest.raises(RunError, match=cause):
            watch.main(Path("run"), **changes)


def test_observations_of_another_shape_and_a_run_without_a_rating_are_named(toy):
    ppo.train(toy(ppo, total_timesteps=1))
    run = open_run("run")
    with pytest.raises(RunError, match=r"must be uint8 of shape \(n, 2, 128\), not uint8 \(5, 128\)"):
        run.act(np.zeros((5, 128), np.uint8))
    with pytest.raises(RunError, match="holds no rating"):
        run.rate(run.play())


def test_a_missing_run_or_a_damaged_checkpoint_is_named(toy):
    with pytest.raises(RunError, match="no Atari run in run"):
        evaluate.main(Path("run"))
    errl.train(toy(total_timesteps=1))
    Path("run/checkpoint.pt").write_bytes(Path("run/checkpoint.pt").read_bytes()[:999])
    with pytest.raises(RunError, match="checkpoint.pt is damaged"):
        evaluate.main(Path("run"))
