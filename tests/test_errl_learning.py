"""Short seeded runs on the toy game: the agent does what its judge likes, and knows nothing else."""

from pathlib import Path

import numpy as np
import pytest
from toy import LivesPool, ToyPool, checkpoint, episodes, judge_file, metrics, prefers, recent, same

import errl_ppo_atari as errl


@pytest.mark.slow
@pytest.mark.parametrize("sign, low, high", [(1, 60, 80), (-1, 10, 15)])
def test_a_taste_for_length_reaches_the_actor(toy, use_game, sign, low, high):
    use_game(ToyPool, quitting=True)
    errl.train(toy(judge=prefers(f"lambda g: {sign} * g.length"), total_timesteps=30_000))
    assert low <= recent("length") <= high  # random play lasts 30 steps


@pytest.mark.slow
def test_a_taste_for_an_action_that_leaves_no_trace_reaches_the_actor(toy, use_game):
    class Blank(ToyPool):
        def show(self, ids):
            self.ram[:, 1:] = 0
            return super().show(ids)

    use_game(Blank)
    agent = errl.train(toy(judge=prefers("lambda g: (g.actions == 1).sum()"), total_timesteps=20_000))
    assert agent(agent.inputs(np.zeros((1, 2, 128), np.uint8)))[0].exp()[0, 1] > 0.9


def test_with_the_answers_fixed_the_reward_changes_no_weight(toy, use_game):
    judge = prefers("lambda g: (g.actions == 1).sum()")
    errl.train(toy(judge=judge, run_dir="a"))
    use_game(ToyPool, reward=lambda gain: 7 - 100 * gain)
    errl.train(toy(judge=judge, run_dir="b"))
    errl.train(toy(judge="score", run_dir="c"))
    a, b, c = map(checkpoint, "abc")
    assert episodes("a")[0]["score"] != episodes("b")[0]["score"]
    assert same(a["agent"], b["agent"]) and same(a["critic"], b["critic"])
    assert not same(a["agent"], c["agent"])


@pytest.mark.slow
def test_held_out_accuracy_is_chance_for_a_judge_who_tosses_a_coin(toy):
    errl.train(toy(judge=prefers("lambda g: hash((g.env_seed, g.resets)) % 1009"), total_timesteps=15_000))
    assert 0.4 < np.mean([line["elo/held_out_accuracy"] for line in metrics()[5:]]) < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_it_learns_what_the_judge_likes_and_says_so_and_the_opposite_when_reversed(toy, capsys, sign):
    errl.train(toy(judge=prefers(f"lambda g: {sign} * g.score"), total_timesteps=16_000))
    assert sign * recent("score") > 9  # of 12; random play scores 0
    assert np.mean([line["elo/held_out_accuracy"] for line in metrics()[4:12]]) > 0.8
    learned = Path("run/learned.txt").read_text()
    weights = {name: float(weight) for name, weight in (line.split(": ") for line in learned.splitlines())}
    assert sign * weights["RAM byte 1 rises by 1"] > 0 > sign * weights["RAM byte 2 rises by 1"]  # hits and misses
    assert learned in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_the_papers_critic_learns_too(toy, sign):
    judge = prefers(f"lambda g: {sign} * g.score")
    errl.train(toy(judge=judge, rating="game", total_timesteps=20_000))
    assert sign * recent("score") > 6


@pytest.mark.slow
@pytest.mark.parametrize("same_moment", [True, False])
def test_a_lost_life_is_rated_as_bad_though_every_game_loses_three(toy, use_game, monkeypatch, same_moment):
    use_game(LivesPool)
    if not same_moment:
        monkeypatch.setattr(errl, "MOMENT", 10**6)
    errl.train(toy(judge="space-invaders", num_steps=128, update_epochs=1, total_timesteps=40_000))  # longer is better
    critic = errl.TallyCritic(errl.Args(), 2)
    critic.load_state_dict(checkpoint()["critic"])
    lost = critic.stakes[critic.names.index("RAM byte 5 falls by 1")]
    if same_moment:
        assert lost == -critic.stakes.abs().max()
    else:  # whole-game sums have three on each side, and cannot tell
        assert lost.abs() < 0.05 * critic.stakes.abs().max()


@pytest.mark.slow
def test_a_taste_for_a_place_is_learned(toy, use_game):
    class Walk(ToyPool):
        """Actions 0 and 1 move byte 0 by 16 either way. The score counts the steps spent from 64 to 127."""

        def show(self, ids):
            return None, {"ram": self.ram[ids]}

        def step(self, actions, ids):
            self.ram[:, 0] += np.array([16, 240, 0], np.uint8)[actions]
            self.time += 1
            return None, 1.0 * (self.ram[:, 0] // 64 == 1), self.time == 40, None, {"ram": self.ram[ids]}

    use_game(Walk)
    errl.train(toy(total_timesteps=30_000))
    assert recent("score") > 30  # of 37; random play has 6
    assert Path("run/learned.txt").read_text().startswith("RAM byte 0 is 64 to 127: +")


def test_the_actor_waits_for_the_first_round(toy):
    errl.train(toy(num_envs=4, num_steps=12, total_timesteps=288))  # four games an iteration
    assert ["losses/policy_loss" in line for line in metrics()] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("verdict", ["0.5", "None"])
def test_a_judge_with_no_opinion_gets_a_warning_and_teaches_nothing(toy, verdict):
    with pytest.warns(match="the judge has only drawn or passed"):
        agent = errl.train(toy(judge=judge_file(verdict)))
    assert not agent.actor[-1].bias.any() and Path("run/learned.txt").read_text().startswith("nothing yet")


@pytest.mark.parametrize("cap, warned", [(1, True), (11, True), (12, False)])
def test_games_that_all_hit_the_cap_get_a_warning(toy, recwarn, cap, warned):
    errl.train(toy(max_episode_steps=cap, total_timesteps=1024))
    assert any("hit the cap" in str(warning.message) for warning in recwarn) == warned
    assert metrics()[-1]["charts/cut_share"] == warned and "losses/policy_loss" in metrics()[-1]
