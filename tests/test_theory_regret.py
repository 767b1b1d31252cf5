"""Whole runs, on seeds other than those in the docs."""

from pathlib import Path

import numpy as np
import pytest

import preference_ucb_theory as theory

INSTANCES = ["ring", "menu", "doors"]


def summary(instance, **settings):
    args = theory.checked(theory.Args(instance, **{"seed": 5001, "num_seeds": 12} | settings))
    return theory.report(args, theory.load_instance(args))[0]


@pytest.mark.slow
@pytest.mark.parametrize("instance", INSTANCES)
def test_pbop_has_a_small_part_of_uniform_plays_regret(instance):
    result = summary(instance, num_seeds=24)
    assert result["median_regret"] <= 0.3 * result["uniform_regret"]
    assert result["best_kept_share"] == result["learned_best_share"] == 1 and result["stuck_share"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("instance", ["hard", "hard-transition", "random"])
def test_the_default_keeps_the_best_policy_where_small_radii_lose_it(instance):
    settings = dict(dimension=2, states=2, instance_seed=7, episodes=1000, num_seeds=100)
    assert summary(instance, **settings)["best_kept_share"] >= 0.95
    assert summary(instance, scale=0.03, **settings)["best_kept_share"] < 0.8


def test_the_default_keeps_the_better_of_two_actions():
    Path("two.toml").write_text('horizon=1\nstart="s"\ntheta=[0.05]\ntheta_bound=0.1\n[states.s]\na.psi=[1]\nb.psi=[0]')
    assert summary("two.toml", episodes=1000, num_seeds=200)["best_kept_share"] >= 0.95
    assert summary("two.toml", episodes=1000, num_seeds=200, scale=0.15)["best_kept_share"] < 0.8


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["pbop-plus", "once", "reduction", "finite", "logistic"])
def test_each_relative_halves_its_own_uniform_regret(setting):
    result = summary("ring", **{"link" if setting == "logistic" else "algorithm": setting}, episodes=3000)
    assert result["mean_regret"] <= 0.5 * result["uniform_regret"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "instance, needs, spare", [("menu", "preference", "transition"), ("doors", "transition", "preference")]
)
def test_each_bonus_is_needed_somewhere(instance, needs, spare):
    assert summary(instance, algorithm=f"no-{needs}-bonus", episodes=2000, num_seeds=40)["stuck_share"] > 0.5
    assert summary(instance, algorithm=f"no-{spare}-bonus", episodes=2000, num_seeds=40)["stuck_share"] < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["pbop", "once", "finite"])
@pytest.mark.parametrize("instance", INSTANCES)
def test_the_theorys_radii_cover_the_truth_and_small_ones_do_not(instance, algorithm):
    wide = summary(instance, algorithm=algorithm, scale=1, num_seeds=200, episodes=200)
    assert wide["model_covered_share"] >= 0.95 and wide["best_kept_share"] >= 0.95
    narrow = summary(instance, algorithm=algorithm, scale=0.01, num_seeds=50, episodes=50)
    assert narrow["model_covered_share"] < 0.95 and narrow["best_kept_share"] < 0.95


@pytest.mark.parametrize("link", ["linear", "logistic"])
def test_a_seeds_run_does_not_depend_on_the_others(link):
    def regret(seed, num_seeds):
        args = theory.checked(theory.Args(seed=seed, num_seeds=num_seeds, episodes=200, link=link))
        return theory.simulate(args, theory.load_instance(args))["regret"]

    together = regret(1, 3)
    assert np.array_equal(together[:, 2:], regret(3, 1)) and not np.array_equal(together[:, 0], together[:, 1])
