"""The baselines: their losses and rewards against worked values, and short runs on the toy game."""

import itertools

import numpy as np
import pytest
import torch
from pytest import approx
from toy import ToyPool, checkpoint, metrics, recent, same

from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd

T = torch.tensor


def test_equation_3_worked():
    assert rrd.least_squares_loss(T([1.0, -2, 4]), 7, 3).item() == approx(16)


@pytest.mark.parametrize("unbiased, loss", [(False, 2.25), (True, 2.25 - 0.8 * 2 / 2)])
def test_rrd_worked(unbiased, loss):
    assert rrd.rrd_loss(T([1.0, 3]), 5, 10, unbiased).item() == approx(loss)  # mean 2, variance 2, target 0.5


@pytest.mark.parametrize("k", [2, 3, 7])
def test_over_every_sample_unbiased_rrd_is_least_squares_and_plain_rrd_is_more(k):
    r = torch.randn(7, generator=torch.manual_seed(k), dtype=torch.float64, requires_grad=True)
    samples = [r[list(steps)] for steps in itertools.combinations(range(7), k)]
    plain, unbiased = (torch.stack([rrd.rrd_loss(s, 3, 7, flag) for s in samples]).mean() for flag in (False, True))
    exact = (3 - r.sum()) ** 2 / 49
    assert unbiased.item() == approx(exact.item()) == rrd.least_squares_loss(r, 3, 7).item() / 49
    assert torch.allclose(*(torch.autograd.grad(loss, r)[0] for loss in (unbiased, exact)))
    assert (plain - exact).item() == approx(np.var([s.mean().item() for s in samples]))


def test_ircr_worked_and_safe_when_every_game_scores_the_same():
    assert rrd.ircr_loss(T([0.25, 1.25]), -16, -21, -1).item() == approx(0.5)
    assert rrd.ircr_loss(T([0.5, 0.5]), -21, -21, -21).item() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, changes",
    [
        (ppo, {"reward": "dense"}),
        (ppo, {"reward": "terminal"}),
        (rrd, {"method": "least-squares"}),
        (rrd, {"method": "rrd", "unbiased": False, "sampled_steps": 8}),
        (rrd, {"method": "rrd", "unbiased": True}),
        (rrd, {"method": "ircr"}),
    ],
    ids=["dense", "terminal", "least-squares", "rrd", "unbiased rrd", "ircr"],
)
def test_it_learns_the_toy_game(toy, script, changes):
    script.train(toy(script, total_timesteps=20_000, **changes))
    assert recent("score") > 9  # of 12; random play scores 0
    assert script is ppo or metrics()[8]["reward/correlation"] > 0.25


@pytest.mark.parametrize("script, changes", [(rrd, {}), (ppo, {"reward": "terminal"})], ids=["rrd", "terminal"])
def test_only_a_games_total_reaches_the_learner(toy, use_game, script, changes):
    class PaidAtTheEnd(ToyPool):
        def step(self, actions, ids):
            screen, _, over, _, info = super().step(actions, ids)
            return screen, over * (self.ram[ids, 1].astype(np.float32) - self.ram[ids, 2]), over, None, info

    script.train(toy(script, run_dir="a", **changes))
    use_game(PaidAtTheEnd)
    script.train(toy(script, run_dir="b", **changes))
    assert same(checkpoint("a")["agent"], checkpoint("b")["agent"])


@pytest.mark.parametrize("reward", ["dense", "terminal"])
def test_the_true_reward_is_paid_on_the_right_step(toy, use_game, reward):
    use_game(ToyPool, reward=lambda gain: 30 * gain)
    run = ppo.shared.Run(toy(ppo, max_episode_steps=10))
    ppo.shared.play(run.envs, run.agent, 7)
    rollout = ppo.shared.play(run.envs, run.agent, 18)
    before, after = (obs[:, -1, 1].astype(int) - obs[:, -1, 2] for obs in (rollout.obs, rollout.next_obs))
    if reward == "dense":  # hits less misses
        assert ppo.dense_rewards(rollout) == approx(after - before)
    else:
        last = np.isin(np.arange(18 * 16) // 16, [2, 12])
        assert ppo.terminal_rewards(rollout, [60, -60]) == approx(last * after / 2)
    assert [sum(stretch.game.cut for stretch in x.stretches) for x in (rollout, ppo.uncut(rollout))] == [32, 0]
