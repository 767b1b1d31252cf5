"""PBRL's equations and schedule, against values worked out on paper."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

import pbrl_ppo_atari as pbrl

T = torch.tensor


@pytest.mark.parametrize(
    "gap, noise, chance", [(0, 0.1, 0.5), (math.log(3), 0, 0.75), (math.log(3), 0.1, 0.725), (-1e9, 0.1, 0.05)]
)
def test_equation_8_with_its_noise_floor(gap, noise, chance):
    assert pbrl.preference(T(2.0 + gap), T(2.0), noise).item() == approx(chance)


@pytest.mark.parametrize(
    "verdict, noise, loss", [(1, 0, 0.287682), (0, 0, 1.386294), (0.5, 0, 0.836988), (0, 0.1, 1.290984)]
)
def test_equation_9_worked(verdict, noise, loss):
    assert pbrl.preference_loss(T(math.log(3)), T(0.0), T(verdict), noise).item() == approx(loss, abs=1e-6)


def test_equation_9_is_torchs_cross_entropy():
    totals, verdicts = torch.randn(30, 2, generator=torch.manual_seed(0)), T([0, 0.5, 1] * 10)
    oracle = torch.nn.functional.cross_entropy(totals, torch.stack([verdicts, 1 - verdicts], 1), reduction="none")
    assert torch.allclose(pbrl.preference_loss(*totals.T, verdicts, 0), oracle, atol=1e-6)


@pytest.mark.parametrize("noise, most", [(0.1, -math.log(0.05)), (0, -math.log(1e-12))])
def test_one_wrong_answer_costs_a_bounded_amount(noise, most):
    assert pbrl.preference_loss(T(1e9), T(0.0), T(0.0), noise).item() == approx(most)


def test_a_clips_total_is_its_sum_and_a_long_games_is_scaled():
    assert pbrl.segment_totals(T([[0.2], [-1]]), np.array([25, 25]), 25).ravel().tolist() == approx([5, -25])
    assert pbrl.segment_totals(T([[0.2], [-1]]), np.array([1500, 500]), 1000).ravel().tolist() == approx([7.5, -12.5])


def test_actor_reward_worked():
    members = T([[3.0, 10], [1, 10], [3, 50], [1, 50]])  # normalised: (1, -1), (-1, -1), (1, 1), (-1, 1)
    assert pbrl.actor_reward(members, True).tolist() == approx([0, -0.15 * 2**0.5, 0.15 * 2**0.5, 0], abs=1e-6)
    assert pbrl.actor_reward(T([[3.0], [4]]), False).tolist() == approx([0.45 / 12.5**0.5, 0.6 / 12.5**0.5])
    assert pbrl.actor_reward(torch.ones(2, 3), True).tolist() == [0, 0]


def test_the_schedule_starts_with_an_eleventh_slows_and_ends_on_the_budget():
    due = np.array([pbrl.questions_due(i / 10, 5500) for i in range(11)])
    assert (due[0], due[1], due[9], due[10]) == (500, 2006, 5500, 5500)  # 500 + 5000 log10(2)
    assert (np.diff(due, 2) < 0).all()
    assert [pbrl.questions_due(0, budget) for budget in (0, 1)] == [0, 1]


@pytest.mark.parametrize("lengths, shift", [((5, 5), 5), ((5, 9), 0)])
def test_ppo_sees_neither_the_models_scale_nor_from_clips_its_level(toy, lengths, shift):
    run = pbrl.Run(toy(pbrl))
    learner, rollout, seen = pbrl.RewardLearner(run), run.play(), []
    learner.store.append((*((length, b"") for length in lengths), 1, [1]))
    for scale, level in (1, 0), (100, shift):
        for head in learner.model.heads:
            head[-1].weight.data *= scale
            head[-1].bias.data += level
        learner.segments(rollout)
        seen.append((learner.predicted, learner.rewards()))
    assert torch.allclose(seen[1][0], 100 * seen[0][0] + shift, atol=1e-4)
    assert torch.allclose(seen[0][1], seen[1][1], atol=1e-4) and seen[0][1].square().mean().item() == approx(0.15**2)
    assert (abs(seen[0][1].mean()) < 1e-6) == bool(shift)
