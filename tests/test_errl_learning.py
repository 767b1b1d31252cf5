"""Short seeded runs on the toy game: the agent does what its judge likes, and knows nothing else."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toy import ToyPool, checkpoint, episodes, judge_file, metrics, prefers, recent, same_weights

import errl_ppo_atari as errl


@pytest.mark.parametrize("rating", ["state", "game"])
@pytest.mark.parametrize("sign", [1, -1])
def test_it_learns_what_the_judge_likes_and_the_opposite_when_reversed(toy, rating, sign):
    errl.train(toy(judge=prefers(f"lambda g: {sign} * g.score"), rating=rating, total_timesteps=30_000))
    assert sign * recent("score") > 9  # of 12; random play scores 0
    if rating == "state":  # in so short a game, the last term of equation 13 outweighs the rest
        assert np.mean([line["elo/held_out_accuracy"] for line in metrics()[4:16]]) > 0.58
        assert sign * np.mean([line["elo/score_correlation"] for line in metrics()[4:16]]) > 0.25


def test_a_penalty_too_heavy_for_the_game_does_not_flatten_the_ratings(toy):
    errl.train(toy(smoothness=40, total_timesteps=16_000))
    assert recent("score") > 9  # 0 if the penalty always applies in full


@pytest.mark.parametrize("sign, low, high", [(1, 60, 80), (-1, 10, 15)])
def test_a_taste_for_length_reaches_the_actor(toy, monkeypatch, sign, low, high):
    monkeypatch.setattr(errl, "make_pool", lambda args, seeds: ToyPool(seeds, quitting=True))
    errl.train(toy(judge=prefers(f"lambda g: {sign} * g.length"), total_timesteps=30_000))
    assert low <= recent("length") <= high  # random play lasts 30 steps


def test_a_taste_for_an_action_that_leaves_no_trace_reaches_the_actor(toy, monkeypatch):
    class Blank(ToyPool):
        def show(self, ids):
            self.ram[:, 1:] = 0
            return super().show(ids)

    monkeypatch.setattr(errl, "make_pool", lambda args, seeds: Blank(seeds))
    agent = errl.train(toy(judge=prefers("lambda g: (g.actions == 1).sum()"), total_timesteps=20_000))
    assert agent.logits(agent.inputs(np.zeros((1, 2, 128), np.uint8))).softmax(1)[0, 1] > 0.9


@pytest.mark.parametrize("cause, sharpness, share", [("rewards", 4, 0), ("actions", 1, 1)])
def test_a_habit_earns_a_reward_only_if_it_causes_the_verdicts(toy, monkeypatch, cause, sharpness, share):
    """The game pays for each cue of 1, whatever is played. The player tends to copy the cue, so 1s go with wins."""

    class Lottery(ToyPool):
        def step(self, actions, ids):
            cues = self.ram[ids, 0].astype(np.float32)
            screen, _, *rest = super().step(actions, ids)
            return screen, cues, *rest

    monkeypatch.setattr(errl, "make_pool", lambda args, seeds: Lottery(seeds))
    args, rng = toy(), np.random.default_rng(0)
    envs, judge = errl.Atari(args, rng), errl.higher(lambda game: (getattr(game, cause) == 1).sum())
    player = SimpleNamespace(
        inputs=lambda frames: frames[:, 1, 0].tolist(), logits=lambda x: sharpness * torch.eye(3)[x]
    )
    rater = errl.Rater(args, judge, envs, "cpu")
    for _ in range(8):
        logged = rater.update(errl.play(envs, player, 32), rng)
    ones, wanted = np.array(
        [[(game.actions == 1).sum(), (getattr(game, cause) == 1).sum()] for game, _ in rater.replay]
    ).T
    assert np.corrcoef(ones, wanted)[0, 1] > 0.8 and logged["elo/habit_share"] == share


def test_with_the_answers_fixed_the_reward_changes_no_weight(toy, monkeypatch):
    judge = prefers("lambda g: (g.actions == 1).sum()")
    errl.train(toy(judge=judge, run_dir="a"))
    monkeypatch.setattr(errl, "make_pool", lambda args, seeds: ToyPool(seeds, reward=lambda gain: 7 - 100 * gain))
    errl.train(toy(judge=judge, run_dir="b"))
    errl.train(toy(judge="score", run_dir="c"))
    a, b, c = map(checkpoint, "abc")
    assert episodes("a")[0]["score"] != episodes("b")[0]["score"]
    assert same_weights(a["agent"], b["agent"]) and same_weights(a["learner"]["critic"], b["learner"]["critic"])
    assert not same_weights(a["agent"], c["agent"])


def test_the_actor_waits_for_the_first_rating_pass(toy):
    errl.train(toy(num_envs=2, num_steps=12, total_timesteps=144))  # two games an iteration
    assert ["losses/policy_loss" in line for line in metrics()] == [False] * 3 + [True] * 3


def test_held_out_accuracy_is_chance_for_a_judge_who_tosses_a_coin(toy):
    errl.train(toy(judge=prefers("lambda g: hash((g.env_seed, g.resets)) % 1009"), total_timesteps=15_000))
    assert 0.4 < np.mean([line["elo/held_out_accuracy"] for line in metrics()[5:]]) < 0.6


@pytest.mark.parametrize("verdict", ["0.5", "None"])
def test_a_judge_with_no_opinion_gets_a_warning_and_no_nan(toy, capsys, verdict):
    agent = errl.train(toy(judge=judge_file(verdict)))
    assert capsys.readouterr().err.count("the judge has only drawn or passed") == 1
    assert metrics()[-1].get("elo/draws") == (1 if verdict == "0.5" else None)
    assert all(weight.isfinite().all() for weight in [*agent.parameters(), *checkpoint()["learner"]["critic"].values()])


@pytest.mark.parametrize("cap, warned", [(1, True), (11, True), (12, False)])
def test_games_that_all_hit_the_cap_get_a_warning(toy, capsys, cap, warned):
    errl.train(toy(max_episode_steps=cap, total_timesteps=1024))
    assert ("hit the cap" in capsys.readouterr().err) == warned
    assert metrics()[-1]["charts/cut_share"] == warned and "losses/policy_loss" in metrics()[-1]
