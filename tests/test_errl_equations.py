"""The equations, against values worked out on paper and against their long forms."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

import errl_ppo_atari as errl

T = torch.tensor


@pytest.mark.parametrize(
    "gap, expected", [(0, 0.5), (400, 10 / 11), (-400, 1 / 11), (200, 0.759747), (1e9, 1), (-1e9, 0)]
)
def test_equation_10_gives_the_chess_table(gap, expected):
    assert errl.expected_result(T(1500.0 + gap), T(1500.0), 400).item() == approx(expected, abs=1e-6)


def test_equation_13_worked():
    # G = 1, 2, 4, 3 and gamma = 0.9: (1 - 1.8) + (2 - 3.6) + (4 - 2.7)
    assert errl.game_rating(T([[1.0, 3, 2, 4]]), T([[3.0]]), 0.9).item() == approx(-1.1)


@pytest.mark.parametrize("length", [2, 7, 500])
def test_equation_13_telescopes(length):
    g = np.random.default_rng(length).normal(size=length + 1)
    row = T(np.concatenate([g[:1], g[-1:], g[1:-1]]))[None]
    assert errl.game_rating(row, T([[length]]), 0.99).item() == approx((g[:-1] - 0.99 * g[1:]).sum())


def test_a_state_is_rated_as_a_game_spent_in_it():
    assert errl.state_rating(T(2.0), 800, 0.99).item() == approx(16)
    assert errl.game_rating(torch.full((1, 5), 2.0), T([[800.0]]), 0.99).item() == approx(16)


def test_equation_14_moves_each_state_by_its_share():
    g = T([[0.3, -1, 2, 0.5]], requires_grad=True)
    errl.elo_loss(g, T([[1.0]]), T([[0.25]]), T([[4.0]]), k=32).backward()
    assert (-g.grad[0]).tolist() == approx([32 * 0.75 / 4] * 4)


@pytest.mark.parametrize("length, sampled", [(10, 10), (5000, 8), (3, 32)])
def test_a_game_weighs_k_times_its_surprise_however_it_is_sampled(length, sampled):
    g = torch.full((1, sampled), 100.0, requires_grad=True)  # so large that adding the share to it would round
    errl.elo_loss(g, T([[0.0]]), T([[0.6]]), T([[float(length)]]), k=4e-4).backward()
    assert -g.grad.sum().item() == approx(4e-4 * -0.6, rel=1e-5)


def test_the_rating_pass_follows_the_bradley_terry_gradient():
    ratings = T([[0.7], [-0.2]], requires_grad=True)
    expected = errl.expected_result(ratings, ratings.flip(0), math.log(10))
    (elo,) = torch.autograd.grad(errl.elo_loss(ratings, T([[0.0], [1]]), expected, T([[9.0], [4]]), k=2), ratings)
    (likelihood,) = torch.autograd.grad(-ratings.log_softmax(0)[1, 0], ratings)
    assert torch.allclose(elo, likelihood)


def test_roughness_worked_and_lower_for_a_jump_than_for_a_drift():
    assert errl.roughness(T([0.03, -0.09])).item() == approx(0.03 * (math.log(2) + math.log(4)) / 2)
    assert errl.roughness(T([0.3] + [0.0] * 99)) < errl.roughness(T([0.003] * 100)) / 3


@pytest.mark.parametrize("expected, share", [([0.5, 0.5], 0), ([0.55, 0.45], 0.5), ([0.9, 0.1], 1)])
def test_penalty_share_worked(expected, share):
    found = errl.penalty_share(T(expected).requires_grad_())
    assert found.item() == approx(share, abs=1e-6) and not found.requires_grad


def test_the_replay_holds_the_newest_games_and_a_uniform_sample_of_the_rest(toy):
    rng, held = np.random.default_rng(0), []
    rater = errl.Rater(toy(replay_games=9), None, errl.Atari(toy(), rng), "cpu")
    for _ in range(2000):
        rater.replay, rater.games = [], 0
        for game in range(25):
            rater.store(game, rng)
        held += set(rater.replay)
    assert np.bincount(held) / 2000 == approx([4 / 20] * 20 + [1] * 5, abs=0.03)


def test_actor_reward_worked_and_free_of_scale():
    wanted = approx([0.15 * 3 / 12.5**0.5, 0.15 * -4 / 12.5**0.5])
    assert errl.actor_reward(T([3.0, -4])).tolist() == wanted
    assert errl.actor_reward(T([300.0, -400])).tolist() == wanted
    assert errl.actor_reward(torch.zeros(2)).tolist() == [0, 0]


def test_habits_worked():
    states, logits = np.array([(0,), (1,)], [("action", int)]), np.log([[[0.25, 0.75]], [[0.9, 0.1]]])
    taken, expected = errl.habits(errl.Rollout(None, states, np.ones((2, 1)), np.ones((2, 1), int), logits, 0, 0, []))
    assert taken.tolist() == [[0, 1, 0], [0, 1, 1]] and expected == approx(
        np.array([[0.25, 0.75, 0.25], [0.9, 0.1, 0.1]])
    )


def test_the_habit_fits_accuracy_is_that_of_refitting_without_each_pair():
    rng = np.random.default_rng(0)
    gaps = rng.normal(size=(30, 7))
    verdict = 1.0 * (gaps[:, 2] + rng.normal(size=30) > 0)
    guesses = [gaps[i] @ errl.habit_fit(np.delete(verdict, i), np.delete(gaps, i, 0))[0] > 0 for i in range(30)]
    weights, accuracy = errl.habit_fit(verdict, gaps)
    assert accuracy == np.mean(guesses == verdict) < np.mean((gaps @ weights > 0) == verdict)
    assert [errl.habit_share(*x) for x in ((0.7, 100), (0.75, 100), (0.9, 100), (0.75, 25))] == approx([0, 0.5, 1, 0])


@pytest.mark.parametrize(
    "ended, cut, wanted",
    [(False, False, [1.5 + 0.25 * 1.5, 1.5]), (True, False, [0, 1.5]), (False, True, [5, 1.5])],
    ids=["goes on", "ended", "cut"],
)
def test_a_cut_game_is_bootstrapped_from_its_own_last_state(ended, cut, wanted):
    values = T([1.0, 3, 5, 10])  # two steps, the state that play stopped in, and the first game's last state
    after = np.array([[3 if ended or cut else 1], [2]])
    rollout = errl.Rollout(None, None, after, None, None, np.array([[ended], [False]]), np.array([[cut], [False]]), [])
    assert errl.advantages(rollout, T([[1.0], [2]]), values, gamma=0.5, gae_lambda=0.5).tolist() == approx(wanted)


def test_running_moments_match_those_of_all_the_data():
    data, normalise = (
        torch.randn(5, 40, 3, generator=torch.manual_seed(0)) + torch.arange(5.0)[:, None, None],
        errl.Normalise(3),
    )
    for batch in data:
        normalise.update(batch)
    assert torch.allclose(normalise.mean, data.flatten(0, 1).mean(0), atol=1e-5)
    assert torch.allclose(normalise.var, data.flatten(0, 1).var(0, correction=0), atol=1e-5)


def test_soundness_worked():
    pairs = np.array([[1, 1, 2], [0, 2, -1], [0, -2, -2], [0.5, 0, 0]])
    assert errl.soundness(pairs) == approx({"elo/held_out_accuracy": 2 / 3, "elo/score_correlation": 4 / 9})
    assert errl.soundness(np.array([[0.5, 1, 0]])) == {}
