"""The equations and the tally, against values worked out on paper and against their long forms."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx

import errl_ppo_atari as errl

T = torch.tensor


def counts(critic, tally):
    return {name: count for name, count in zip(critic.names, tally.tolist(), strict=True) if count}


def random_game(length, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(length + 1, 128), dtype=np.uint8), rng.integers(3, size=length, dtype=np.int8)


@pytest.mark.parametrize(
    "gap, expected", [(0, 0.5), (400, 10 / 11), (-400, 1 / 11), (200, 0.759747), (1e9, 1), (-1e9, 0)]
)
def test_equation_10_gives_the_chess_table(gap, expected):
    assert errl.expected_result(T(1500.0 + gap), T(1500.0), 400).item() == approx(expected, abs=1e-6)


def test_equation_12_worked():
    assert errl.tally_rating(T([[3.0, 21, 0], [1, 0, 4]]), T([2, -1, 0.5])).tolist() == [-15, 4]


def test_equation_13_worked():
    assert errl.game_rating(T([1.0, 2, 4]), 0.9).item() == approx((1 - 1.8) + (2 - 3.6) + (4 - 0))


def test_equation_14_moves_each_step_by_its_share():
    g = T([0.3, -1, 2, 0.5], requires_grad=True)
    errl.elo_loss(g.mean(), T(1 - 0.25), T(4.0), k=32).backward()
    assert (-g.grad).tolist() == approx([32 * 0.75 / 4] * 4)


def test_a_share_too_small_to_add_to_g_is_not_lost():
    g = T(100.0, requires_grad=True)
    errl.elo_loss(g, T(-0.6), T(5000.0), k=4e-4).backward()
    assert -g.grad.item() == approx(4e-4 * -0.6, rel=1e-5)


def test_a_tally_worked():
    critic, states = errl.TallyCritic(errl.Args(), 3), np.zeros((6, 128), np.uint8)
    states[:, 14] = 0, 1, 1, 2, 255, 100
    found = counts(critic, critic.record(states, np.array([2, 0, 2, 2, 0]))[-1])
    assert {name: count for name, count in found.items() if "byte" not in name or "byte 14 " in name} == {
        "a step passes": 5,
        "action 0 is taken": 2,
        "action 2 is taken": 3,
        "RAM byte 14 rises by 1": 2,
        "RAM byte 14 holds still": 1,
        "RAM byte 14 falls by 2 to 16": 1,  # 2 to 255 wraps round
        "RAM byte 14 rises by over 16": 1,
        "RAM byte 14 is 0 to 63": 3,
        "RAM byte 14 is 64 to 127": 1,
        "RAM byte 14 is 192 to 255": 1,
    }
    costs = counts(critic, critic.costs - 1)  # how often the kind happened, plus 2
    assert [costs[f"RAM byte {event}"] for event in ("14 falls by 1", "0 falls by 1", "14 is 0 to 63")] == [6, 2, 8]
    assert costs["a step passes"] == costs["action 1 is taken"] == 7


@pytest.mark.parametrize("length", [1, 64, 65, 127, 128, 200])
def test_tallies_match_a_count_in_words_at_every_64th_step_and_the_end(length):
    critic, (states, actions) = errl.TallyCritic(errl.Args(), 3), random_game(length)
    seen, wanted = Counter(), []
    for t in range(length):
        seen.update(["a step passes", f"action {actions[t]} is taken"])
        for byte, (old, new) in enumerate(zip(states[t].tolist(), states[t + 1].tolist(), strict=True)):
            change = (new - old + 128) % 256 - 128
            size = "1" if abs(change) == 1 else "2 to 16" if abs(change) <= 16 else "over 16"
            words = f"{'rises' if change > 0 else 'falls'} by {size}" if change else "holds still"
            seen.update([f"RAM byte {byte} {words}", f"RAM byte {byte} is {new // 64 * 64} to {new // 64 * 64 + 63}"])
        if t % 64 == 63 or t == length - 1:
            wanted.append(dict(seen))
    assert [counts(critic, tally) for tally in critic.record(states, actions)] == wanted


def test_a_very_long_games_tally_does_not_overflow():
    critic = errl.TallyCritic(errl.Args(), 3)
    assert critic.record(np.zeros((32_769, 128), np.uint8), np.zeros(32_768, np.int8))[-1, 0] == 32_768


def test_a_rating_so_far_is_the_sum_of_its_steps_and_stops_with_the_game():
    critic, (states, actions) = errl.TallyCritic(errl.Args(), 3), random_game(150)
    record = critic.record(states, actions)
    critic.stakes.data.normal_(generator=torch.manual_seed(0))
    steps = critic.step_ratings(states[:-1, None], actions, states[1:])
    rating, g, length = critic([record] * 4, np.array([64, 128, 150, 640]))
    assert rating.tolist() == approx(steps.cumsum(0)[[63, 127, 149, 149]].tolist(), rel=1e-4)
    assert length.tolist() == [64, 128, 150, 640] and (g * length).tolist() == approx(rating.tolist())


def test_the_papers_critic_sums_equation_13_over_every_step_of_four_stacked_frames():
    critic, (states, actions) = errl.DeepCritic(errl.Args(paper=True), 3), random_game(9)
    record = critic.record(states, actions)
    x = (states - states.mean(0)) / (states.var(0) + 0.01) ** 0.5
    stacks = [np.concatenate([x[max(0, t - age)] for age in (3, 2, 1, 0)]) for t in range(9)]
    g = [critic.g(T(stack).float())[int(action)].item() for stack, action in zip(stacks, actions, strict=True)] + [0]
    rating, mean, length = critic([record], np.array([1]))
    assert rating.item() == approx(sum(g[t] - 0.99 * g[t + 1] for t in range(9)), abs=1e-6)
    assert (mean.item(), length.item()) == approx((sum(g) / 9, 9), abs=1e-6)


def test_a_tile_is_the_mean_of_six_by_six_pixels():
    screens = np.zeros((2, 4, 84, 84), np.uint8)
    screens[1, 3, 6:12, 12:15] = 255
    tiles = errl.cells(screens)
    assert tiles.shape == (2, 4, 196) and tiles[1, 3, 14 + 2] == tiles.sum() == 127


def test_a_rating_pass_follows_the_bradley_terry_gradient_and_the_penalty(toy):
    args = toy(eta=0.5, sparsity=0.3)
    rater = errl.Rater(errl.Run(args))
    ours, theirs = (rater.critic.record(*random_game(length, length)) for length in (40, 25))
    stakes = rater.critic.stakes.data.normal_(generator=torch.manual_seed(0)).clone().requires_grad_()
    temperature, weights = 0.5 * 40, stakes * rater.critic.costs[0] / rater.critic.costs
    logit = (ours[-1].float() - theirs[-1].float()) @ weights * math.log(10) / temperature
    likelihood = torch.nn.functional.binary_cross_entropy_with_logits(logit, T(0.0)) * temperature / math.log(10)
    (0.04 * temperature * (likelihood / 40 + 0.3 / 4**0.25 * stakes.abs().sum())).backward()
    rater.kept.held_out = [True]
    logged = rater.rating_pass([(ours, theirs, 0.0, 40)] * 4)
    assert torch.allclose(rater.critic.stakes.grad, stakes.grad, atol=1e-5)
    assert logged["losses/elo_error"].item() == approx(logit.sigmoid().item(), abs=1e-5) and logit.abs() < 9


@pytest.mark.parametrize("count, plays", [(16, 2), (48, 6), (120, 15)])
def test_a_round_asks_no_pair_twice_and_every_game_plays_as_often(toy, count, plays):
    rater = errl.Rater(errl.Run(toy()))
    rater.replay += range(20)
    rater.new_games = 20
    pairs = rater.shuffled_pairs(count)
    assert len(set(map(frozenset, pairs))) == count and Counter(np.ravel(pairs)) == dict.fromkeys(range(4, 20), plays)
    assert rater.shuffled_pairs(count) == []  # until 16 more have finished


def test_the_actors_reward_worked_and_free_of_scale(toy):
    rater = errl.Rater(errl.Run(toy()))
    frames = np.zeros((2, 2, 128), np.uint8)
    rollout = SimpleNamespace(obs=frames, actions=np.array([0, 1]), next_obs=frames)
    assert rater.rewards(rollout).tolist() == [0, 0]
    for scale in 1, 100:
        rater.critic.stakes.data[1:3] = scale * T([3, -4])
        assert rater.rewards(rollout).tolist() == approx([0.15 * 3 / 12.5**0.5, 0.15 * -4 / 12.5**0.5])


def test_the_summary_names_the_largest_stakes_with_their_weights():
    critic = errl.TallyCritic(errl.Args(), 3)
    won, lost = (critic.names.index(f"RAM byte {byte} rises by 1") for byte in (14, 13))
    critic.stakes.data[[won, lost, 0]] = T([0.4, -0.5, 0.01])
    critic.costs[lost] = 2
    assert critic.summary() == "RAM byte 13 rises by 1: -0.25\nRAM byte 14 rises by 1: +0.4\n"


def test_a_quarter_of_a_rounds_seats_go_to_earlier_games_which_never_meet_each_other(toy):
    rater = errl.Rater(errl.Run(toy()))
    rater.replay += range(100)
    rater.new_games = 16
    earlier = np.array(rater.shuffled_pairs(48)) < 84
    assert earlier.mean() == 0.25 and not earlier.all(1).any()
