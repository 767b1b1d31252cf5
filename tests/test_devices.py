"""Every script on a device with a GPU's rules, with resumes across devices. As a program, this file is the check."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_script_trains_and_resumes_across_devices_to_the_cpus_weights():
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and result.stdout.count("agrees") == 8, result.stderr[-3000:]
    assert "device: strict" in result.stderr


def check():
    import envpool
    import strict_device  # noqa: F401
    import torch
    from toy import PixelToyPool, metrics, resume

    import errl_ppo_atari as errl
    import pbrl_ppo_atari as pbrl
    from benchmark.baselines import ppo_atari as ppo
    from benchmark.baselines import rrd_ppo_atari as rrd
    from preference_rl import ending, open_run

    envpool.make_gymnasium = lambda env_id, seed, **_: PixelToyPool(seed)
    ending.plot = lambda *_: b""
    for fault in lambda x: x + torch.ones(2), lambda x: x.double(), lambda x: x.numpy():
        with pytest.raises((RuntimeError, TypeError)):
            fault(torch.ones(2, device="strict"))

    Path("judge.py").write_text("judge = lambda a, b: float(a.actions.sum() > b.actions.sum())")
    small = dict(num_envs=16, num_steps=6, max_episode_steps=6, num_threads=1)
    small |= dict(update_epochs=1, num_minibatches=2, learning_rate=1e-5)
    rated = dict(judge="judge.py:judge", rating_passes=1, rating_games=16)
    modelled = dict(judge="judge.py:judge", reward_passes=1, reward_batch=24, queries="uniform")
    pixels = dict(obs="pixels", num_steps=2, max_episode_steps=2)
    for number, (script, settings) in enumerate(
        [
            (errl, rated),
            (errl, rated | dict(rating="game", label_budget=20)),
            (errl, rated | pixels),
            (pbrl, modelled | dict(segment_length=3)),
            (pbrl, modelled | dict(segment_length=3, queries="disagreement", label_budget=10_000)),
            (pbrl, modelled | pixels | dict(segment_length=0, ensemble_size=1)),
            (ppo, dict(reward="terminal")),
            (rrd, dict(reward_passes=1)),
        ]
    ):
        settings = small | settings
        batch = settings["total_timesteps"] = 16 * settings["num_steps"]
        devices = ["strict", "cpu", "strict"]
        for run, (first, *others) in (f"mixed{number}", devices), (f"plain{number}", ["cpu"] * 3):
            script.train(script.Args(run_dir=run, device=first, **settings))
            for done, device in enumerate(others, 1):
                resume(script, "--device", device, "--total-timesteps", str(batch * (done + 1)), run=run)
        mixed, plain = (checkpoint_on_cpu(f"{name}{number}")["agent"] for name in ("mixed", "plain"))
        assert all(torch.allclose(mixed[name], plain[name], atol=1e-4) for name in plain)
        assert all("losses/policy_loss" in line for line in metrics(f"mixed{number}"))
        starts = json.loads(Path(f"mixed{number}/config.json").read_text())["starts"]
        assert [start["device"] for start in starts] == devices and open_run(f"mixed{number}").play().cut
        print("agrees")


def checkpoint_on_cpu(run):
    import torch

    return torch.load(Path(run, "checkpoint.pt"), "cpu")


if __name__ == "__main__":
    check()
