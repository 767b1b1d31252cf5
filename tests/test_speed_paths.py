"""--overlap, --compile and the GPU: faster ways to the same learning. The CUDA cases skip without a GPU."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from toy import checkpoint, episodes, metrics, recent, resume, same, shared

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd
from preference_rl.extras import overlapped

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def players(args):
    torch.manual_seed(0)
    return errl.Atari(args, np.random.default_rng(0)), errl.Agent(args, 3).to(args.device)


def set_policy(agent, probabilities):
    with torch.no_grad():
        agent.actor[-1].weight.zero_()
        agent.actor[-1].bias.copy_(torch.tensor(probabilities).log())


def shares(rollout):
    return (np.bincount(rollout.actions.ravel(), minlength=3) / rollout.actions.size).tolist()


def test_overlap_plays_exactly_one_update_behind(toy):
    envs, agent = players(args := toy())
    stream = overlapped(errl, SimpleNamespace(args=args, envs=envs, agent=agent))
    for update, action in enumerate([0, 0, 1]):
        set_policy(agent, np.eye(3)[update])
        assert shares(next(stream))[action] == 1


@pytest.mark.slow
@pytest.mark.parametrize("script", [errl, pbrl], ids=lambda script: script.Args.algorithm)
def test_overlap_is_repeatable_and_leaves_no_thread(toy, script):
    for run_dir in "ab":
        script.train(toy(script, run_dir=run_dir, overlap=True))
    assert same(checkpoint("a")["agent"], checkpoint("b")["agent"])
    assert [row["score"] for row in episodes("a")] == [row["score"] for row in episodes("b")]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPool")]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_policy_samples_at_its_own_probabilities_as_they_change(toy, device):
    envs, agent = players(toy(device=device))
    agent.compile(mode="reduce-overhead")
    for probabilities in [0.7, 0.2, 0.1], [0.1, 0.3, 0.6]:
        set_policy(agent, probabilities)
        rollout = errl.play(envs, agent, 256)
        assert shares(rollout) == approx(probabilities, abs=0.03)
        assert (
            len(np.unique(rollout.actions.reshape(256, -1), axis=0)) > 200
        )  # a replayed random number would repeat the rows


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", ["overlap", "compile", "overlap compile"])
def test_errl_learns_and_resumes(toy, device, flags):
    settings = {"device": device, "overlap": False} | dict.fromkeys(flags.split(), True)
    errl.train(toy(total_timesteps=5000, **settings))
    errl.train(toy(total_timesteps=16_000, resume=True, **settings))
    assert recent("score") > 9


@needs_gpu
@pytest.mark.parametrize("script", [errl, pbrl, ppo, rrd], ids=lambda script: script.Args.algorithm)
def test_compiled_on_a_gpu_it_trains_from_pixels_and_resumes(script):
    flags = "--env-id Breakout-v5 --obs pixels --device cuda --compile --max-episode-steps 200 --run-dir run"
    script.train(shared(script).parse_args(f"{flags} --total-timesteps 16384".split(), script.Args))
    resume(script, "--total-timesteps", "24576")
    assert len(metrics()) == 6 and all(line["losses/approx_kl"] > 0 for line in metrics()[3:])


@pytest.mark.parametrize("device", DEVICES)
def test_ppos_gradient_steps_read_nothing_back(toy, device):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if args and torch.is_tensor(args[0]) and args[0].device.type == device:
                assert operation.__name__.split(".")[0] not in ("_local_scalar_dense", "nonzero")
            return operation(*args, **kwargs or {})

    run = errl.Run(toy(device=device))
    rollout = run.play()
    with Watch():
        logged = errl.ppo_update(run, rollout, torch.ones(512))
        with pytest.raises(AssertionError):
            logged["losses/entropy"].item()
    assert 0 < logged["losses/entropy"] < np.log(3)
