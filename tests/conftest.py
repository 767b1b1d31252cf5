import pytest
from toy import ToyPool

import errl_ppo_atari as errl


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toy(monkeypatch):
    """Puts the toy game in the emulator's place, and returns a maker of settings sized for it."""
    monkeypatch.setattr(errl, "make_pool", lambda args, seeds: ToyPool(seeds))
    small = dict(judge="score", run_dir="run", device="cpu", num_threads=1, num_envs=16, num_steps=32)
    small |= dict(total_timesteps=4096, num_minibatches=2, rating_games=64, replay_games=128, kept_states=16)
    return lambda **changes: errl.Args(**small | changes)
