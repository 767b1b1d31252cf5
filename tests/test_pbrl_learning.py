"""Short seeded runs of PBRL on the toy game: the agent does what its judge likes, and knows nothing else."""

import numpy as np
import pytest
import torch
from toy import ToyPool, checkpoint, episodes, metrics, prefers, recent, same

import pbrl_ppo_atari as pbrl


@pytest.mark.slow
@pytest.mark.parametrize(
    "sign, changes",
    [(1, {}), (-1, {}), (1, {"segment_length": 0}), (1, {"queries": "uniform", "ensemble_size": 1})],
    ids=["clips", "reversed", "whole games", "one model"],
)
def test_it_learns_what_the_judge_likes(toy, sign, changes):
    pbrl.train(toy(pbrl, judge=prefers(f"lambda g: {sign} * g.score"), total_timesteps=15_000, **changes))
    assert sign * recent("score") > 9  # of 12; random play scores 0
    learning = metrics()[3:11]  # after that, play is so good that the true reward hardly varies
    assert max(sign * line["reward/correlation"] for line in learning) > 0.6
    assert max(line["reward/held_out_accuracy"] for line in learning) > 0.62


@pytest.mark.slow
@pytest.mark.parametrize("sign, low, high", [(1, 60, 80), (-1, 10, 15)])
def test_a_taste_for_length_reaches_the_actor_from_whole_games(toy, use_game, sign, low, high):
    use_game(ToyPool, quitting=True)
    pbrl.train(toy(pbrl, judge=prefers(f"lambda g: {sign} * g.length"), segment_length=0, total_timesteps=25_000))
    assert low <= recent("length") <= high  # random play lasts 30 steps


@pytest.mark.slow
@pytest.mark.parametrize("segment_length", [5, 0])
def test_with_the_answers_fixed_the_reward_changes_no_weight(toy, use_game, segment_length):
    judge = prefers("lambda g: (g.actions == 1).sum()")
    pbrl.train(toy(pbrl, judge=judge, run_dir="a", segment_length=segment_length))
    use_game(ToyPool, reward=lambda gain: 7 - 100 * gain)
    pbrl.train(toy(pbrl, judge=judge, run_dir="b", segment_length=segment_length))
    pbrl.train(toy(pbrl, judge="score", run_dir="c", segment_length=segment_length))
    a, b, c = map(checkpoint, "abc")
    assert episodes("a")[0]["score"] != episodes("b")[0]["score"]
    assert same(a["agent"], b["agent"]) and same(a["model"], b["model"])
    assert not same(a["agent"], c["agent"])


def test_held_out_accuracy_is_chance_for_a_judge_who_tosses_a_coin(toy):
    judge = prefers("lambda g: hash((g.env_seed, g.resets, len(g.inputs))) % 1009")
    pbrl.train(toy(pbrl, judge=judge, total_timesteps=8000))
    assert 0.4 < np.mean([line["reward/held_out_accuracy"] for line in metrics()]) < 0.6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_learns_and_resumes_on_a_gpu(toy):
    pbrl.train(toy(pbrl, device="cuda", total_timesteps=5000))
    pbrl.train(toy(pbrl, device="cuda", resume=True, total_timesteps=20_000))
    assert recent("score") > 9
