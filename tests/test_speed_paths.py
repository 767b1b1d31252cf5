"""--overlap, --compile and the GPU: faster ways to the same learning. The CUDA cases skip without a GPU."""

import copy
import threading

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils._python_dispatch import TorchDispatchMode
from toy import checkpoint, episodes, metrics, recent, same_weights

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def players(args):
    torch.manual_seed(0)
    return errl.Atari(args, np.random.default_rng(0)), errl.Agent("ram", 3).to(args.device)


def set_policy(agent, probabilities):
    with torch.no_grad():
        agent.actor[-1].weight.zero_()
        agent.actor[-1].bias.copy_(torch.tensor(probabilities).log())


def shares(rollout):
    return (np.bincount(rollout.actions.ravel(), minlength=3) / rollout.actions.size).tolist()


def test_ppos_loss_worked():
    new = torch.tensor([[np.log(0.75), np.log(0.25), 1.0]] * 2)
    targets = torch.tensor([[np.log(0.5), 2.0, 3.0], [np.log(0.5), 1.0, 1.0]])  # ratios of 1.5 and 0.5
    loss, parts = errl.ppo_loss(errl.Args(), lambda x: x, new, torch.tensor([[0], [1]]), targets)
    assert parts.tolist() == approx([-(1.2 * 2 + 0.5) / 2, 1, 0.5623, -np.log(0.75) / 2], abs=1e-4)
    assert loss.item() == approx(-1.45 + 0.5 - 0.005623, abs=1e-5)


@pytest.mark.parametrize("overlap, played", [(False, [0, 1, 2]), (True, [0, 0, 1])])
def test_overlap_plays_exactly_one_update_behind(toy, overlap, played):
    envs, agent = players(args := toy(overlap=overlap))
    stream = errl.rollouts(args, envs, agent)
    for update, action in enumerate(played):
        set_policy(agent, np.eye(3)[update])
        assert shares(next(stream))[action] == 1


def test_a_step_played_by_an_older_policy_is_weighted_by_its_probability_now(toy, monkeypatch):
    envs, agent = players(args := toy(update_epochs=1, num_minibatches=1))
    set_policy(agent, [0.5, 0.4, 0.1])
    rollout, rewards, loss, seen = errl.play(envs, agent, 32), torch.randn(32, 16), errl.ppo_loss, []
    monkeypatch.setattr(errl, "ppo_loss", lambda *given: seen.append(given[3:]) or loss(*given))
    for probabilities in [0.5, 0.4, 0.1], [0.25, 0.45, 0.3]:
        set_policy(twin := copy.deepcopy(agent), probabilities)
        torch.manual_seed(0)
        errl.ppo_update(args, twin, torch.optim.Adam(twin.parameters()), rollout, rewards)
    (actions, fresh), (_, stale) = seen
    assert fresh[:, 1].std(correction=0).item() == approx(1, abs=1e-4)
    assert (stale[:, 1] / fresh[:, 1]).numpy() == approx(np.array([0.5, 1.125, 2])[actions[:, 0]], rel=1e-4)


@pytest.mark.parametrize("script", [errl, pbrl], ids=lambda script: script.ALGORITHM)
def test_overlap_is_repeatable_and_leaves_no_thread(toy, script):
    for run_dir in "ab":
        script.train(toy(script, run_dir=run_dir, overlap=True))
    assert same_weights(checkpoint("a")["agent"], checkpoint("b")["agent"])
    assert [row["score"] for row in episodes("a")] == [row["score"] for row in episodes("b")]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ThreadPool")]


@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_policy_samples_at_its_own_probabilities_as_they_change(toy, device):
    envs, agent = players(toy(device=device, compile=True))
    for probabilities in [0.7, 0.2, 0.1], [0.1, 0.3, 0.6]:
        set_policy(agent, probabilities)
        rollout = errl.play(envs, agent, 256)
        assert shares(rollout) == approx(probabilities, abs=0.03)
        assert len(np.unique(rollout.actions, axis=0)) > 200  # a replayed random number would repeat the rows


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", ["overlap", "compile", "overlap compile"])
def test_errl_learns_and_resumes(toy, device, flags):
    settings = {"device": device, "smoothness": 0.1, "overlap": False} | dict.fromkeys(flags.split(), True)
    errl.train(toy(total_timesteps=10_000, **settings))
    errl.train(toy(total_timesteps=30_000, resume=True, **settings))
    assert recent("score") > 9


@needs_gpu
@pytest.mark.parametrize("script", [errl, pbrl, ppo, rrd], ids=lambda script: script.ALGORITHM)
def test_compiled_on_a_gpu_it_trains_from_pixels_and_resumes(script):
    flags = "--env-id Breakout-v5 --obs pixels --device cuda --compile --max-episode-steps 200 --run-dir run"
    script.train(script.parse_args(f"{flags} --total-timesteps 16384".split()))
    script.train(script.parse_args("--resume --run-dir run --total-timesteps 24576".split()))
    assert len(metrics()) == 6 and all(line["losses/approx_kl"] > 0 for line in metrics()[3:])


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_steps_read_nothing_back(toy, device):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if args and torch.is_tensor(args[0]) and args[0].device.type == device:
                assert operation.__name__.split(".")[0] not in ("_local_scalar_dense", "nonzero")
                assert not torch.is_tensor(result) or result.device.type == device
            return result

    envs, agent = players(args := toy(device=device))
    rater, rng = errl.Rater(args, errl.JUDGES["score"], envs, torch.device(device)), np.random.default_rng(0)
    rater.update(rollout := errl.play(envs, agent, 32), rng)
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)
    with Watch():
        logged = rater.rating_pass(rollout, rng) | errl.ppo_update(
            args, agent, optimizer, rollout, rater.rewards(rollout)
        )
        with pytest.raises(AssertionError):
            logged["losses/entropy"].item()
    assert 0 < logged["losses/elo_error"] < 1
