"""PbOP's parts, against worked values, brute force and simulation."""

import itertools

import numpy as np
import pytest
from pytest import approx

import preference_ucb_theory as theory
from preference_rl.theory import eluder, instances


def setup(instance="ring", **settings):
    args = theory.checked(theory.Args(instance, **{"num_seeds": 1} | settings))
    return args, theory.load_instance(args)


def fitted(model, link="linear", scale=0.15):
    """Three answers: x = (1, 0) won twice, and x = (1, -1) lost."""
    hall = {"a": {"psi": [1, 0]}, "b": {"psi": [0, 0]}, "c": {"psi": [0, 1]}}
    spec = {"horizon": 1, "start": "hall", "states": {"hall": hall}, "theta": [0, 0], "theta_bound": 0.5}
    fit = model(setup(scale=scale, link=link)[0], theory.Instance(spec))
    for second, won in (1, True), (1, True), (2, False):
        fit.update(np.array([[0]]), np.array([[second]]), np.array([[won]]))
    return fit


def test_linear_preference_worked():
    fit = fitted(theory.LinearPreference)
    estimate, bonus = fit.predict()
    assert fit.gram[0].tolist() == [[4, -1], [-1, 2]] and fit.estimate[0] == approx([3 / 14, 5 / 14])
    assert [estimate[0, 0, 2], fit.radius[0] / 0.15, bonus[0, 0, 2]] == approx([0.357143, 2.026734, 0.459620], abs=1e-6)


def test_our_bonus_worked():
    noise = 0.5 * (2 * np.log(2 * 3 / 0.05)) ** 0.5
    _, bonus = fitted(theory.LinearPreference, scale=None).predict()
    assert bonus[0, 0, 1] == approx((noise**2 + 0.5**2) ** 0.5 * (2 / 7) ** 0.5)
    for scale, both in (None, 0.5), (1, 0.7):
        b_t, b_p = np.full((1, 2, 2), 0.3), np.array([[0.1, 0.3]])
        assert theory.compare_policies(theory.Args(scale=scale), np.eye(2)[None], b_t, b_t, b_p)[2][0, 0, 1] == approx(
            both
        )


def test_logistic_preference_worked():
    fit = fitted(theory.LogisticPreference, "logistic")
    estimate, bonus = fit.predict()
    assert [*fit.estimate[0], estimate[0, 0, 2]] == approx([1.381100, 2.444512, 0.256658], abs=1e-6)
    assert bonus[0, 0, 2] == approx(0.15 * (9.5244 * 1.526734 + 2) * (4 / 7) ** 0.5 / 2, rel=1e-5)


def test_transition_worked():
    fit = theory.LinearTransition(*setup(scale=0.15))
    fit.widest = np.zeros((1, 6), int)
    assert fit.v[1, 0].tolist() == [1, 0, 0]
    fit.update(np.array([[1]]), np.array([[2]]))
    kernel, bonus = fit.predict()
    assert fit.estimate[0] == approx([1 / 14, -2 / 14]) and kernel[0, 1] == approx(np.array([3, 5, 6]) / 14)
    assert [fit.radius[0] / 0.15, bonus[0, 1]] == approx([2.398177, 0.470993], abs=1e-6)


def test_no_value_function_is_wider_than_the_chosen_target():
    args, instance = setup("random", states=5, scale=0.01)
    fit, rng = theory.LinearTransition(args, instance), np.random.default_rng(0)
    fit.add(rng.normal(size=(1, 2, 3)), np.zeros((1, 2)))
    every_v = np.vstack([list(itertools.product([0, 1], repeat=5)), rng.random((200, 5))])
    widest = [2 * fit.radius[0] * fit.norms(every_v @ phi).max() for phi in instance.phi]
    assert fit.predict()[1][0] == approx(widest)


def test_the_three_instances_worked():
    ring, menu, doors = (setup(name)[1] for name in ("ring", "menu", "doors"))
    assert [len(ring.gaps), (ring.occupancy @ ring.utility).max(), ring.gaps.mean()] == approx([16, 0.19, 0.19])
    assert menu.gaps == approx([0.135] * 4 + [0, 0.135]) and doors.gaps == approx([0.25, 0.4, 0, 0.4])


def test_the_hard_families_cost_the_same_for_each_wrong_sign():
    for name, cost in ("hard", 0.02), ("hard-transition", 0.01):
        assert sorted(setup(name, gap=0.01)[1].gaps) == approx(cost * np.array([0, 1, 1, 1, 2, 2, 2, 3]))


@pytest.mark.parametrize("link", ["linear", "logistic"])
def test_exact_expectations_match_a_step_by_step_simulation(link):
    args, instance = setup("random", states=2, horizon=3, link=link)
    spec, rng = instances.random_mixture(theory, args), np.random.default_rng(0)

    def utility(policy):
        taken = [" ".join(instance.steps[i] for i in path).split() for path in instance.path[policy > 0]]
        act = {tuple(words[:i]): words[i] for words in taken for i in (1, 3, 5)}
        for _ in range(20_000):
            history, total = ("s0",), 0
            for luck in rng.random(3):
                step = spec["states"][history[-1]][act[history]]
                total += step["psi"] @ spec["theta"]
                history += act[history], "s0" if luck < step["p0"]["s0"] + step["phi"]["s0"] @ spec["w"] else "s1"
            yield total

    assert len(np.unique(instance.follows, axis=0)) == 2**7 and instance.occupancy.sum(1) == approx(1)
    best = np.array(list(utility(instance.follows[instance.best])))
    for policy in instance.gaps.argmax(), 37:
        gap = best - list(utility(instance.follows[policy]))
        wins = 0.5 + gap if link == "linear" else 1 / (1 + np.exp(-4 * gap))
        assert wins.mean() - 0.5 == approx(instance.gaps[policy], abs=4 * wins.std() / 20_000**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["pbop", "pbop-plus", "once", "reduction"])
def test_the_simulated_world_teaches_the_true_model(algorithm, monkeypatch):
    args, instance = setup(algorithm=algorithm, num_seeds=40, episodes=1000)
    feedback, transition = theory.models(args, instance)
    monkeypatch.setattr(theory, "models", lambda *_: (feedback, transition))
    regret = theory.simulate(args, instance, "uniform")["regret"][-1]
    assert feedback.estimate.mean(0) == approx(np.array([0.15, 0.1, -0.1]) * (1 + (algorithm == "once")), abs=0.012)
    assert transition.estimate.mean(0) == approx([0.6, 0.1], abs=0.012)
    assert regret.mean() == approx({"pbop": 380, "pbop-plus": 570, "once": 380, "reduction": 760}[algorithm], rel=0.01)


def test_the_near_optimal_set_and_the_most_uncertain_tuple():
    some, none = (
        [[0.5, 0.6, 0.7], [0.5, 0.5, 0.9], [0.4, 0.8, 0.5]],
        [[0.5, 0.3, 0.7], [0.7, 0.5, 0.4], [0.3, 0.6, 0.5]],
    )
    kept = theory.near_optimal(np.array([some, none]))
    assert kept.tolist() == [[True, True, False], [False, True, False]]
    bonus, tuples = np.array([[[1.0, 4, 9], [4, 2, 9], [9, 9, 9]]]), np.array([[0, 0, 1], [0, 1, 1], [0, 1, 2]])
    assert theory.uncertainty(bonus, kept[:1], tuples).tolist() == [[9, 10, -np.inf]]


def test_finite_class_worked():
    values = np.array([[0.0, 0.0], [0.9, 0.2], [1.0, 0.7]])
    fit = theory.FiniteClass(setup(scale=0.5)[0], values[::-1])
    assert fit.beta == approx(0.5 * np.log(120)) and fit.widths()[0] == approx([1, 0.7])
    fit.add(np.array([[0, 0, 0]]), np.array([[1, 1, 1]]))  # the true function is now 3 from the fit
    assert fit.fit == [0] and fit.widths()[0] == approx([0.1, 0.5]) and not fit.covers()


def eluder_by_definition(values, alpha):
    gaps = np.array([np.abs(f - g) for f, g in itertools.combinations(values, 2)])

    def longest(so_far, epsilon):
        close = np.sqrt(np.square(gaps[:, so_far]).sum(1)) <= epsilon
        independent = np.flatnonzero((gaps[close] > epsilon).any(0))
        return max([len(so_far)] + [longest([*so_far, x], epsilon) for x in independent])

    return max(longest([], epsilon) for epsilon in np.arange(alpha, 1, 0.01))


@pytest.mark.parametrize("seed", range(8))
def test_eluder_dimension_matches_its_definition(seed):
    values = np.random.default_rng(seed).integers(0, 6, (5, 6)) / 5
    for alpha in 0.005, 0.705:
        assert eluder.eluder_dimension(values, alpha) == (eluder_by_definition(values, alpha), True)


def test_eluder_dimension_of_needles_thresholds_and_a_search_cut_short():
    assert eluder.eluder_dimension(np.eye(7), 0.1) == (6, True)
    assert eluder.eluder_dimension(np.tri(7), 0.1) == (6, True)
    assert eluder.eluder_dimension(np.eye(7), 1) == (0, True)
    assert eluder.eluder_dimension(np.eye(7), 0.1, budget=12_000) == (2, False)


def test_summary_worked():
    regret = np.array([[10.0, 10, 0, 20], [20, 40, 0, 20]])
    always = np.array([[1, 1, 1, 1], [1, 1, 1, 0]])
    curves = {"round": np.array([25, 100]), "regret": regret, "model_covered": always, "best_kept": always}
    assert list(theory.summarise(curves).values()) == approx([20, 20, 0.5, 0.25, 0.75, 0.75])
