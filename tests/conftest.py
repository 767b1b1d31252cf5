import os

import envpool
import pytest
from toy import ToyPool

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd
from preference_rl import ending

SMALL = dict(run_dir="run", device="cpu", num_threads=1, num_envs=16, num_steps=32, num_minibatches=2)
SMALL |= dict(overlap=False, ent_coef=0.01)
SMALL_METHOD = {
    errl: dict(judge="score", rating_games=64, rating_passes=8, replay_games=128),
    pbrl: dict(judge="score", segment_length=5, label_budget=600, reward_passes=4, reward_batch=320),
    ppo: {},
    rrd: dict(sampled_steps=4, reward_passes=8),
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """Each takes longer than many a test's run. The runs in processes of their own do both."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(ending, "plot", lambda *_: b"")


@pytest.fixture
def use_game(monkeypatch):
    """Puts a pool of our own in the emulator's place."""

    def use(pool, **options):
        monkeypatch.setattr(envpool, "make_gymnasium", lambda env_id, seed, **_: pool(seed, **options))

    return use


@pytest.fixture
def toy(use_game):
    """Plays the toy game, and returns a maker of a script's settings sized for it."""
    use_game(ToyPool)

    def settings(script=errl, **changes):
        return script.Args(**SMALL | SMALL_METHOD[script] | {"total_timesteps": 4096} | changes)

    return settings
