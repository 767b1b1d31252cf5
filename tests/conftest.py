import pytest
from toy import ToyPool

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd

SMALL = dict(run_dir="run", device="cpu", num_threads=1, num_envs=16, num_steps=32, num_minibatches=2)
SMALL_METHOD = {
    errl: dict(judge="score", rating_games=64, replay_games=128, kept_states=16),
    pbrl: dict(judge="score", segment_length=5, label_budget=600, reward_passes=4, reward_batch=320),
    ppo: {},
    rrd: dict(sampled_steps=4),
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(monkeypatch):
    """Puts the toy game in the emulator's place, and returns a maker of a script's settings sized for it."""
    for script in SMALL_METHOD:
        monkeypatch.setattr(script, "make_pool", lambda args, seeds: ToyPool(seeds))

    def settings(script=errl, **changes):
        return script.Args(**SMALL | SMALL_METHOD[script] | {"total_timesteps": 4096} | changes)

    return settings
