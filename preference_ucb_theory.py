"""PbOP: provably efficient learning from preferences, on MDPs small enough for exact regret.

    python preference_ucb_theory.py --instance ring

1. Fit the preference function to the answers so far, and the transitions to the steps so far.
2. Put a confidence set around each fit. Its width is a bonus: b_T for two trajectories, b_P for a step.
3. Keep each policy that, given the bonuses, might beat or tie every other.
4. Play the two kept policies whose comparison is least certain, and ask which trajectory was better.

From Chen, Zhong, Yang, Wang and Wang 2022, "Human-in-the-loop: Provably Efficient Preference-based Reinforcement
Learning with General Function Approximation". docs/theory.md says which constants are ours.
All seeds run at once: in the learners, an array's first axis is the seed.
"""

import hashlib
import importlib
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import tyro
from numpy.typing import NDArray
from tqdm import tqdm

Algorithm = Literal["pbop", "pbop-plus", "once", "reduction", "finite"]
Baseline = Literal["uniform", "greedy", "no-preference-bonus", "no-transition-bonus"]
BASELINES = get_args(Baseline)


@dataclass
class Args:
    """Watch PbOP's regret on a small linear mixture MDP."""

    instance: str = "ring"  # ring, menu, doors, random, hard, hard-transition, or a TOML file of your own
    algorithm: Literal[Algorithm, Baseline] = "pbop"  # PbOP, a relative, or one of PbOP's baselines
    baselines: bool = False  # also run the algorithm's four baselines, on the same seeds
    link: Literal["linear", "logistic"] = "linear"  # how a gap in utility becomes a preference
    episodes: int = 4000  # rounds: the paper's K
    num_seeds: int = 100  # independent runs
    seed: int = 1  # the first one's seed; the others count up from it
    scale: float | None = None  # c, which multiplies the paper's radii: 1 is the theory; by default ours are used
    delta: float = 0.05  # the chance of a miss that a confidence set allows itself
    n: int = 3  # pbop-plus: policies played in a round
    class_size: int = 6  # finite: preference functions in the class, and transition kernels
    states: int = 3  # random: states
    actions: int = 2  # random: actions in each
    horizon: int = 2  # random: steps in an episode
    dimension: int = 3  # random and hard: features
    gap: float | None = None  # hard: the size of each unknown; by default 1 / sqrt(episodes), or the most allowed
    instance_seed: int = 1  # draws the random instance, the hard ones' signs and the finite class
    run_dir: str = ""  # where the results go; by default a new folder under runs/
    track: bool = False  # send the curves to Weights & Biases
    wandb_project_name: str = "preference-rl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team

    @property
    def width(self) -> int:  # policies played in a round
        return {"once": 1, "pbop-plus": self.n}.get(self.algorithm, 2)

    @property
    def scored(self) -> bool:  # the feedback is one bit for each trajectory, not a preference
        return self.algorithm in ("once", "reduction")


# ---- The algorithm ----

KAPPA = 2 + math.exp(2) + math.exp(-2)  # 1 / the sigmoid's least slope over logits from -2 to 2
TIE = 1e-9


class Noise(NamedTuple):  # a round's uniform draws, for each policy played
    choice: NDArray
    path: NDArray
    last_state: NDArray
    bit: NDArray
    coins: NDArray  # one against each other policy


def compare_policies(args: Args, occupancy: NDArray, preference: NDArray, b_t: NDArray, b_p: NDArray) -> tuple:
    """For each pair of policies: the fitted chance that the first wins, its b_T, and b_T + b_P + b_P."""
    rivals = occupancy.swapaxes(1, 2)
    duels = occupancy @ preference @ rivals
    b_t = occupancy @ b_t @ rivals
    b_p = b_p[:, :, None] + b_p[:, None]
    if args.scale is None and args.algorithm != "finite":  # ours: independent errors add in their squares
        return duels, b_t, np.hypot(b_t, b_p)
    return duels, b_t, b_t + b_p


def near_optimal(optimism: NDArray) -> NDArray:
    """S_k: the policies that may beat or tie every other or, if small radii leave none, that come closest."""
    worst = optimism.min(2)
    bar = worst.max(1, keepdims=True).clip(max=0.5)
    return worst >= bar - TIE


def uncertainty(bonus: NDArray, kept: NDArray, tuples: NDArray) -> NDArray:
    """For each tuple of kept policies, the sum of the bonuses of its pairs."""
    both_kept = kept[:, :, None] & kept[:, None]
    bonus = np.where(both_kept, bonus, -np.inf)
    return sum(bonus[:, i, j] for i, j in itertools.combinations(tuples.T, 2))  # type: ignore


def play_policies(args: Args, instance: "Instance", policies: NDArray, noise: Noise) -> tuple:
    """The world: each policy's trajectory, the state that each step leads to, and the feedback."""
    taus = draw(instance.occupancy[policies], noise.path)
    last = draw(instance.kernel[instance.path[taus, -1]], noise.last_state)
    landed = np.dstack([instance.visited[taus, 1:], last])
    bits = noise.bit < 0.5 + 2 * instance.utility[taus]
    if args.algorithm == "once":
        return taus, landed, (taus, bits)
    left, right = np.triu_indices(args.width, 1)
    coins = noise.coins[:, left, right]
    first = taus[:, left]
    second = taus[:, right]
    won = coins < instance.preference[first, second]
    if args.algorithm == "reduction":  # Algorithm 2: the higher bit wins, and a coin settles a tie
        tied = bits[:, left] == bits[:, right]
        won = np.where(tied, coins < 0.5, bits[:, left])
    return taus, landed, (first, second, won)


def rounds(args: Args, instance: "Instance", baseline: str = "") -> Iterator[dict]:
    """Algorithm 1 and its relatives, without end. Yields each seed's figures for a round."""
    feedback, transition = models(args, instance)
    use_t = baseline not in ("greedy", "no-preference-bonus")
    use_p = baseline not in ("greedy", "no-transition-bonus")
    cost = regrets(args, instance)
    numbers = range(len(cost))
    tuples = np.array([*itertools.combinations_with_replacement(numbers, args.width)])
    left, right = np.triu_indices(args.width, 1)
    seeds = np.arange(args.num_seeds)[:, None]
    for noise in noises(args):
        estimate, b_t = feedback.predict()
        kernel, step_bonus = transition.predict()
        occupancy = instance.distribution(kernel)
        b_p = step_bonus[:, instance.path[:, :-1]].sum(2)  # where the last step leads changes no preference
        b_p = use_p * expected(occupancy, b_p)
        if args.algorithm == "once":  # Appendix B: plain optimism
            merit = expected(occupancy, estimate)
            b_t = expected(occupancy, use_t * b_t)
            score = merit + b_t + b_p
            pessimism = merit - b_t - b_p
            kept = score >= pessimism.max(1, keepdims=True) - TIE  # for the logs
        else:
            duels, b_t, bonus = compare_policies(args, occupancy, estimate, use_t * b_t, b_p)
            merit = duels.min(2)
            kept = near_optimal(duels + bonus)
            score = uncertainty(bonus, kept, tuples)
        policies = tuples[draw(is_best(score), noise.choice[:, 0])]
        if baseline == "uniform":
            policies = (noise.choice * len(cost)).astype(int)
            kept[:] = True
        played = [policies]
        if args.width > 1:
            played = [policies[:, left], policies[:, right]]
        yield {
            "regret": cost[policies].sum(1),
            "preference_bonus": b_t[seeds, *played].mean(1),
            "transition_bonus": b_p[seeds, policies].mean(1),
            "set_size": kept.sum(1),
            "model_covered": feedback.covers() & transition.covers(),
            "best_kept": kept[:, instance.best],
            "learned": first_best(merit),
        }
        taus, landed, answers = play_policies(args, instance, policies, noise)
        by_seed = args.num_seeds, -1
        steps = instance.path[taus]
        transition.update(steps.reshape(by_seed), landed.reshape(by_seed))
        feedback.update(*answers)


def expected(occupancy: NDArray, values: NDArray) -> NDArray:  # over each policy's trajectories
    return np.einsum("bpt,bt->bp", occupancy, values)


def is_best(scores: NDArray) -> NDArray:  # rounding error cannot sway it
    return scores >= scores.max(-1, keepdims=True) - TIE


def first_best(scores: NDArray) -> NDArray:
    return is_best(scores).argmax(-1)


def draw(weights: NDArray, uniform: NDArray) -> NDArray:  # an index, with chance in proportion to its weight
    total = weights.cumsum(-1)
    return (total > uniform[..., None] * total[..., -1:]).argmax(-1)


def noises(args: Args) -> Iterator[Noise]:  # each seed has its own stream
    rngs = [np.random.default_rng(args.seed + i) for i in range(args.num_seeds)]
    while True:
        blocks = [rng.random((64, args.width, args.width + 4)) for rng in rngs]
        for x in np.stack(blocks, 1):
            yield Noise(*np.moveaxis(x, 2, 0)[:4], x[..., 4:])  # type: ignore


def regrets(args: Args, instance: "Instance") -> NDArray:
    """What playing each policy once costs. A score g = 1/2 + 2u has twice the gaps of the linear preference."""
    return instance.gaps * (2 if args.scored else 1)


def models(args: Args, instance: "Instance") -> tuple:
    if args.algorithm == "finite":
        return FinitePreference(args, instance), FiniteTransition(args, instance)
    kind: Any = LinearPreference
    if args.link == "logistic":
        kind = LogisticPreference
    if args.algorithm == "once":
        kind = LinearScore
    return kind(args, instance), LinearTransition(args, instance)


# ---- Confidence sets. `predict` gives the fit and its bonus; `covers` is for the logs, and sees the truth ----


class Ridge:
    """Least squares with lambda = 1, and the ellipsoid around it (Abbasi-Yadkori, Pal and Szepesvari 2011)."""

    kappa = 1.0
    unit = 1.0  # of the unknown, for each unit of theta or w
    effect = 1.0  # on a preference, of an error in what is fitted

    def __init__(self, args: Args, instance: "Instance", truth: NDArray, bound: float):
        self.args = args
        self.instance = instance
        self.psi = instance.psi
        self.truth = self.unit * truth
        self.bound = self.unit * bound
        self.gram = np.tile(np.eye(len(truth)), (args.num_seeds, 1, 1))
        self.moment = np.zeros(self.gram.shape[:2])
        self.add(self.moment[:, None], np.zeros((args.num_seeds, 1)))

    def add(self, x: NDArray, y: NDArray) -> None:
        self.gram += x.swapaxes(1, 2) @ x
        self.moment += np.einsum("bnd,bn->bd", x, y)
        self.inverse = np.linalg.inv(self.gram)
        self.estimate = np.einsum("bde,be->bd", self.inverse, self.moment)
        if self.args.scale is None:
            self.radius = self.our_radius()
        else:
            self.radius = self.args.scale * self.papers_radius()

    def papers_radius(self) -> NDArray:
        _, log_det = np.linalg.slogdet(self.gram)
        noise = np.sqrt(2 * math.log(2 / self.args.delta) + log_det) / 2
        return self.kappa * noise + self.bound

    def our_radius(self) -> NDArray:
        """Only the policies' own directions need hold, not all; and a bonus need only be half a set's width."""
        policies = len(self.instance.gaps)
        deviations = math.sqrt(2 * math.log(2 * policies / self.args.delta))
        noise = deviations * (2 if self.kappa > 1 else 0.5)  # of a logit near 0, or of a chance
        radius = self.effect * math.hypot(noise, self.bound) / 2
        return np.full(self.args.num_seeds, radius)

    def norms(self, x: NDArray) -> NDArray:
        return np.sqrt(np.einsum("bnd,nd->bn", x @ self.inverse, x))

    def covers(self) -> NDArray:
        error = self.estimate - self.truth
        return np.einsum("bd,bde,be->b", error, self.gram, error) <= self.radius**2


class LinearPreference(Ridge):
    def __init__(self, args: Args, instance: "Instance"):
        super().__init__(args, instance, instance.theta, instance.theta_bound)

    def update(self, first: NDArray, second: NDArray, won: NDArray) -> None:
        self.add(self.psi[first] - self.psi[second], won - 0.5)

    def predict(self) -> tuple:
        """b_T is 2 rho |psi_1 - psi_2|, in the norm of the inverse Gram matrix."""
        inner = self.psi @ self.inverse @ self.psi.T
        own = inner.diagonal(0, 1, 2)
        squares = own[:, :, None] + own[:, None] - 2 * inner
        widths = 2 * self.radius[:, None, None] * squares.clip(0) ** 0.5
        utility = self.estimate @ self.psi.T / self.unit
        bonus = widths / self.unit
        return prefer(utility, self.args.link), bonus.clip(max=1)


class LogisticPreference(LinearPreference):
    """Maximum likelihood with ridge 1 / kappa, by Newton's method from the last round's fit."""

    kappa = KAPPA
    unit = 4

    def __init__(self, args: Args, instance: "Instance"):
        super().__init__(args, instance)
        self.wins = np.zeros((args.num_seeds, *instance.preference.shape))

    def update(self, first: NDArray, second: NDArray, won: NDArray) -> None:
        theta = self.estimate
        psi = self.psi
        super().update(first, second, won)
        seeds = np.arange(len(won))[:, None]
        np.add.at(self.wins, (seeds, first, second), won)
        np.add.at(self.wins, (seeds, second, first), ~won)
        met = self.wins + self.wins.swapaxes(1, 2)
        for _ in range(100):
            p = prefer(theta @ psi.T / 4, "logistic")
            gradient = (self.wins - met * p).sum(2) @ psi - theta / KAPPA
            weight = met * p * (1 - p)
            spread = weight.sum(2)[..., None] * psi - weight @ psi
            hessian = psi.T @ spread
            hessian += np.eye(psi.shape[1]) / KAPPA
            step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
            size = np.ptp(step @ psi.T, 1, keepdims=True)  # the largest change in a logit
            theta = theta + step / size.clip(1)
            if size.max() < 1e-6:
                break
        self.estimate = theta


class LinearScore(LinearPreference):
    """Appendix B: g, the chance that a trajectory's one bit of feedback is 1."""

    unit = 2

    def update(self, taus: NDArray, bits: NDArray) -> None:  # type: ignore
        self.add(self.psi[taus], bits - 0.5)

    def predict(self) -> tuple:
        chance = 0.5 + self.estimate @ self.psi.T
        bonus = 2 * self.radius[:, None] * self.norms(self.psi)
        return chance.clip(0, 1), bonus.clip(max=1)


class LinearTransition(Ridge):
    """Value-targeted regression, where each step's target V is the one that the fit is least sure of."""

    effect = 0.5  # utilities lie within 1/2 of each other

    def __init__(self, args: Args, instance: "Instance"):
        self.v = instance.targets()
        self.phi_v = self.v @ instance.phi
        self.p0_v = np.einsum("kvs,ks->kv", self.v, instance.p0)
        super().__init__(args, instance, instance.w, instance.w_bound)

    def predict(self) -> tuple:
        norms = self.norms(np.concatenate(self.phi_v))
        norms = norms.reshape(-1, *self.p0_v.shape)  # seed, step, target
        self.widest = first_best(norms)
        kernel = self.instance.p0 + np.einsum("ksd,bd->bks", self.instance.phi, self.estimate)
        bonus = 2 * self.radius[:, None] * norms.max(2)
        return distributions(kernel), bonus.clip(max=1)

    def update(self, steps: NDArray, landed: NDArray) -> None:
        v = np.take_along_axis(self.widest, steps, 1)
        target = self.v[steps, v, landed] - self.p0_v[steps, v]
        self.add(self.phi_v[steps, v], target)


class FiniteClass:
    """General function approximation: least squares over a table of functions by inputs. The last one is true."""

    def __init__(self, args: Args, values: NDArray):
        count = len(values)
        scale = 1 if args.scale is None else args.scale
        self.values = values.reshape(count, -1)
        self.beta = scale**2 * 2 * math.log(2 * count / args.delta)  # Russo and Van Roy 2013
        self.loss = np.zeros((args.num_seeds, count))
        self.apart = np.zeros((args.num_seeds, count, count))
        nothing = np.zeros((args.num_seeds, 0), int)
        self.add(nothing, nothing)

    def add(self, inputs: NDArray, y: NDArray) -> None:
        f = self.values[:, inputs].swapaxes(0, 1)
        self.loss += np.square(f - y[:, None]).sum(2)
        self.apart += np.square(f[:, :, None] - f[:, None]).sum(3)
        self.fit = first_best(-self.loss)  # a tie goes to the first, so never to the truth
        self.members = self.apart[range(len(y)), self.fit] <= self.beta

    def widths(self) -> NDArray:
        fit = self.values[self.fit, None]
        values = np.where(self.members[..., None], self.values, fit)
        return np.ptp(values, 1)

    def covers(self) -> NDArray:
        return self.members[:, -1]


class FinitePreference(FiniteClass):
    def __init__(self, args: Args, instance: "Instance"):
        self.tables = prefer(package("instances").rival_utilities(args, instance), args.link)
        super().__init__(args, self.tables)

    def predict(self) -> tuple:
        fit = self.tables[self.fit]
        return fit, self.widths().reshape(fit.shape)

    def update(self, first: NDArray, second: NDArray, won: NDArray) -> None:
        self.add(first * self.tables.shape[1] + second, won)


class FiniteTransition(FiniteClass):
    def __init__(self, args: Args, instance: "Instance"):
        self.kernels = package("instances").rival_kernels(args, instance)
        self.v = instance.targets()
        super().__init__(args, np.einsum("mks,kvs->mkv", self.kernels, self.v))

    def predict(self) -> tuple:
        widths = self.widths().reshape(-1, *self.v.shape[:2])
        self.widest = first_best(widths)
        return self.kernels[self.fit], widths.max(2)

    def update(self, steps: NDArray, landed: NDArray) -> None:
        v = np.take_along_axis(self.widest, steps, 1)
        inputs = steps * self.v.shape[1] + v
        self.add(inputs, self.v[steps, v, landed])


# ---- Instances. Each is written as a user's file is: see docs/instance.toml ----


def prefer(utility: NDArray, link: str) -> NDArray:
    """T, for each pair of trajectories. The logistic link is sigmoid(4 gap), which has the linear one's slope at 0."""
    gap = utility[..., None] - utility[..., None, :]
    if link == "logistic":
        return (1 + np.tanh(2 * gap)) / 2
    return (0.5 + gap).clip(0, 1)


def distributions(rows: NDArray) -> NDArray:
    rows = rows.clip(0)
    return rows / rows.sum(-1, keepdims=True)


class Instance:
    """A linear mixture MDP, P = p0 + phi . w, with utility psi . theta. A "step" is a state with one of its actions."""

    def __init__(self, spec: dict, link: str = "linear"):
        self.w = np.array(spec.get("w", []), float)
        self.w_bound = spec.get("w_bound", 0)
        self.theta = np.array(spec["theta"], float)
        self.theta_bound = spec["theta_bound"]
        step_psi = self.read_steps(spec["states"])
        self.enumerate(self.states.index(spec["start"]), spec["horizon"])
        self.psi = step_psi[self.path].sum(1)
        self.names = [" ".join(self.steps[step] for step in path) for path in self.path]
        for name, psi in spec.get("trajectories", {}).items():
            self.psi[self.names.index(name)] += psi
        self.utility = self.psi @ self.theta
        self.preference = prefer(self.utility, link)
        self.occupancy = self.distribution(self.kernel)
        self.duels = self.occupancy @ self.preference @ self.occupancy.T
        self.best = self.duels.min(1).argmax()
        gaps = self.duels[self.best] - 0.5
        self.gaps = np.where(gaps > TIE, gaps, 0)

    def read_steps(self, states: dict) -> NDArray:
        self.states = list(states)
        pairs = [(s, a) for s in states for a in states[s]]
        self.steps = [f"{s} {a}" for s, a in pairs]
        self.origin = np.array([self.states.index(s) for s, _ in pairs])
        self.p0 = np.zeros((len(pairs), len(states)))
        self.phi = np.zeros(self.p0.shape + self.w.shape)
        psi = np.zeros((len(pairs), len(self.theta)))
        for i, (s, a) in enumerate(pairs):
            step = states[s][a]
            psi[i] = step.get("psi", 0)
            p0 = step.get("p0", {s: 1})
            phi = step.get("phi", {})
            for j, target in enumerate(states):
                self.p0[i, j] = p0.get(target, 0)
                self.phi[i, j] = phi.get(target, 0)
        self.kernel = distributions(self.p0 + self.phi @ self.w)
        self.support: Any = (self.p0 != 0) | self.phi.any(2)
        return psi

    def enumerate(self, start: int, horizon: int) -> None:
        """List every trajectory (`path`), and mark those that each history-dependent policy can take (`follows`)."""
        found: list = []

        def grow(history: list, state: Any) -> list:
            subpolicies = []
            for step in np.flatnonzero(self.origin == state):
                path = [*history, step]
                if len(path) == horizon:
                    subpolicies.append([len(found)])
                    found.append(path)
                else:
                    branches = [grow(path, s) for s in np.flatnonzero(self.support[step])]
                    subpolicies += [sum(choice, []) for choice in itertools.product(*branches)]
            return subpolicies

        members = grow([], start)
        self.path = np.array(found)
        self.visited = self.origin[self.path]
        self.follows = np.zeros((len(members), len(found)))
        for policy, member in enumerate(members):
            self.follows[policy, member] = 1

    def distribution(self, kernel: NDArray) -> NDArray:
        """Each policy's exact distribution over trajectories, under one kernel or one for each seed."""
        chances = kernel[..., self.path[:, :-1], self.visited[:, 1:]]
        return self.follows * chances.prod(-1)[..., None, :]

    def targets(self) -> NDArray:
        """For each step, every V that may be the widest: the indicator of a set of states, or of its complement."""
        uncertain: Any = self.phi.any(2)
        count = max(2, uncertain.sum(1).max())
        subsets = np.arange(1, 2 ** (count - 1))[:, None]
        bits = uncertain.cumsum(1) - uncertain
        return 1.0 * uncertain[:, None] * (subsets >> bits[:, None] & 1)

    def describe(self, policy: Any) -> list[str]:  # by the trajectories that it may take
        return list(itertools.compress(self.names, self.follows[policy]))


def ring() -> dict:
    one = np.eye(3)
    states: dict = {f"s{s}": {} for s in range(3)}
    psi: dict = {}
    for s, a in np.ndindex(3, 2):
        states[f"s{s}"][f"a{a}"] = {
            "p0": dict.fromkeys(states, 1 / 3),
            "phi": dict(zip(states, one[:, [(s + 1 + a) % 3, s]] - 1 / 3, strict=True)),
        }
        psi[f"s0 a{a} s{s} a0"] = (0, -1, 1)[s], s == 2, s != 2
        psi[f"s0 a{a} s{s} a1"] = np.multiply(psi[f"s0 a{a} s{s} a0"], [1, -1, -1])
    return {
        "horizon": 2,
        "start": "s0",
        "states": states,
        "trajectories": psi,
        "w": [0.6, 0.1],
        "w_bound": 1,
        "theta": [0.15, 0.1, -0.1],
        "theta_bound": 0.25,
    }


def fork(p0: float, phi: Any) -> dict:  # a step that reaches the room with chance p0 + phi . w, and else the pit
    return {
        "p0": {"room": p0, "pit": 1 - p0},
        "phi": {"room": phi, "pit": np.negative(phi)},
    }


def menu() -> dict:  # six dishes, one better than the rest: only b_T makes the learner try them all
    *dishes, pit = np.eye(7)
    return {
        "horizon": 2,
        "start": "hall",
        "states": {
            "hall": {"enter": fork(0.85, [0.05])},
            "room": {f"dish{i}": {"psi": psi} for i, psi in enumerate(dishes)},
            "pit": {"stay": {"psi": pit}},
        },
        "w": [1],
        "w_bound": 1,
        "theta": [0.1, 0.1, 0.1, 0.1, 0.25, 0.1, -0.25],
        "theta_bound": 0.5,
    }


def doors() -> dict:  # one door is known to be fair, and three look poor: only b_P finds the good one
    unknown = {f"door{i}": fork(0.1, phi) for i, phi in enumerate(np.eye(3))}
    return {
        "horizon": 2,
        "start": "hall",
        "states": {
            "hall": {"known": fork(0.4, [0, 0, 0])} | unknown,
            "room": {"stay": {"psi": [1, 0]}},
            "pit": {"stay": {"psi": [0, 1]}},
        },
        "w": [0, 0.8, 0],
        "w_bound": 1,
        "theta": [0.25, -0.25],
        "theta_bound": 0.5,
    }


def load_instance(args: Args) -> Instance:
    for spec in ring, menu, doors:
        if args.instance == spec.__name__:
            return Instance(spec(), args.link)
    with as_run_error(f"--instance {args.instance}"):
        return package("instances").load(sys.modules[__name__], args)


# ---- Running and reporting ----

LIMITS = {
    "episodes": (4, 10**7),
    "num_seeds": (1, 10**4),
    "seed instance_seed": (0, 2**62),
    "scale": (0, 1000),
    "delta": (1e-12, 0.999),
    "n": (2, 16),
    "class_size": (2, 64),
    "states actions horizon dimension": (1, 100),
    "gap": (0, 0.5),
}
MOST_TUPLES = 2_100_000
FORMAT_VERSION = 1


class RunError(Exception):
    """A fault that the user can mend: shown as one line, with exit code 2."""


@contextmanager
def as_run_error(subject: object) -> Iterator:
    try:
        yield
    except Exception as error:
        raise RunError(f"{subject}: {error}") from error


def package(name: str) -> Any:
    with as_run_error("this needs the package preference_rl: put it beside this script, or install it"):
        return importlib.import_module(f"preference_rl.theory.{name}")


def checked(args: Args) -> Args:
    for names, (low, high) in LIMITS.items():
        for name in names.split():
            value = getattr(args, name)
            if value is not None and not low <= value <= high:
                raise RunError(f"--{name.replace('_', '-')} must be from {low} to {high}, not {value}")
    if args.scored and args.link != "linear":
        raise RunError(f"{args.algorithm} gets a score, not a preference, so has no --link")
    name = f"{Path(args.instance).stem}__{args.algorithm}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return replace(args, run_dir=os.path.expanduser(args.run_dir or f"runs/{name}"))


def count_tuples(args: Args, instance: Instance) -> int:
    count = math.comb(len(instance.gaps) + args.width - 1, args.width)
    if count > MOST_TUPLES:
        raise RunError(f"too large to enumerate: {count:,} tuples of policies, and the limit is {MOST_TUPLES:,}")
    return count


def simulate(args: Args, instance: Instance, baseline: str = "", tick: Callable = int) -> dict:
    """Each figure as (recorded round, seed). Regret adds up, and a set counts as right only if it always was."""
    marks = {args.episodes // 4}
    marks.update(np.geomspace(1, args.episodes, 200).round().astype(int))
    marks.update(np.linspace(0, args.episodes, 201).astype(int))
    marks.discard(0)
    cells = max(instance.follows.shape) ** 2 * args.class_size + instance.targets().size
    cells += count_tuples(args, instance) * args.width**2
    batch = max(1, 2**23 // cells)  # seeds at a time, to bound memory
    parts = []
    for done in range(0, args.num_seeds, batch):
        some = replace(args, seed=args.seed + done, num_seeds=min(batch, args.num_seeds - done))
        rows = []
        before = {"regret": 0, "model_covered": True, "best_kept": True}
        played = itertools.islice(rounds(some, instance, baseline), args.episodes)
        for k, row in enumerate(played, 1):
            row["regret"] += before["regret"]
            for name in "model_covered", "best_kept":
                row[name] = row[name] & before[name]
            before = row
            if k in marks:
                rows.append(row)
            tick(some.num_seeds)
        parts.append({name: [row[name] for row in rows] for name in row})
    curves = {name: np.hstack([part[name] for part in parts]) for name in row}
    return {"round": np.array(sorted(marks))} | curves


def summarise(curves: dict) -> dict:
    k = curves["round"]
    (early,) = curves["regret"][k == k[-1] // 4]
    final = curves["regret"][-1]
    stuck = (final >= 3.48 * early) & (final > 0)  # a slope of 0.9 or more
    slope = None
    if np.median(early):
        slope = math.log(np.median(final) / np.median(early), 4)
    return {
        "median_regret": np.median(final),
        "mean_regret": final.mean(),
        "slope": slope,
        "stuck_share": stuck.mean(),
        "model_covered_share": curves["model_covered"][-1].mean(),
        "best_kept_share": curves["best_kept"][-1].mean(),
    }


def across_seeds(curves: dict) -> dict:
    regret = curves["regret"]
    mean = regret.mean(1)
    margin = 1.96 * regret.std(1) / math.sqrt(max(1, regret.shape[1] - 1))
    low, median, high = np.quantile(regret, [0.025, 0.5, 0.975], 1)
    columns = {
        "round": curves["round"],
        "median_regret": median,
        "seeds_low": low,
        "seeds_high": high,
        "mean_regret": mean,
        "mean_low": mean - margin,
        "mean_high": mean + margin,
    }
    for name, x in curves.items():
        if name not in ("round", "regret", "learned"):
            columns[name] = x.mean(1)
    return columns


def plot(results: dict, uniform: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((7, 8), layout="constrained")
    regret, bonus, size = figure.subplots(3, sharex=True, height_ratios=[3, 1, 1])
    main, *_ = results.values()
    k = main["round"]
    regret.fill_between(k, "seeds_low", "seeds_high", data=main, color="C0", alpha=0.12, label="95% of seeds")
    regret.plot(k, main["median_regret"], "C0--", label="median")
    for i, (name, x) in enumerate(results.items()):
        regret.plot(k, x["mean_regret"], f"C{i}", label=f"{name}: mean, 95% interval")
        regret.fill_between(k, "mean_low", "mean_high", data=x, color=f"C{i}", alpha=0.3, linewidth=0)
        size.plot(k, x["set_size"], f"C{i}")
    share = k / k[-1]
    regret.plot(k, main["median_regret"][-1] * share**0.5, "k:", label="√K, through the last median")
    regret.plot(k, uniform * share, "grey", linewidth=0.8, label="uniform play, exact")
    regret.set_yscale("symlog", linthresh=1, linscale=0.3)
    regret.set(xscale="log", xlim=(1, k[-1]), ylabel="regret", ylim=0)
    regret.set_title(title, parse_math=False)
    regret.legend(fontsize="small")
    bonus.plot(k, main["preference_bonus"], "C0", label="$b_T$")
    bonus.plot(k, main["transition_bonus"], "C0:", label="$b_P$")
    bonus.set(ylabel="bonuses played", ylim=0)
    bonus.legend(fontsize="small")
    size.set(xlabel="round", ylabel="near-optimal set", ylim=0)
    figure.savefig(path, dpi=110)


def report(args: Args, instance: Instance) -> tuple[dict, dict]:
    runs: dict = dict.fromkeys([args.algorithm, *BASELINES * args.baselines])
    with tqdm(total=len(runs) * args.num_seeds * args.episodes, unit="round", unit_scale=True) as bar:
        for name in runs:
            runs[name] = simulate(args, instance, name, bar.update)
    learned = runs[args.algorithm]["learned"][-1]
    summary = summarise(runs[args.algorithm]) | {
        "uniform_regret": args.episodes * args.width * regrets(args, instance).mean(),
        "policies": len(instance.gaps),
        "trajectories": len(instance.path),
        "best_policy": instance.describe(instance.best),
        "learned_policy": instance.describe(np.bincount(learned).argmax()),
        "learned_best_share": np.mean(instance.gaps[learned] == 0),
    }
    if args.baselines:
        summary["baselines"] = {name: summarise(runs[name]) for name in BASELINES}
    if args.algorithm == "finite":
        summary |= package("eluder").dimensions(*models(args, instance), 1 / args.episodes)
    return summary, {name: across_seeds(curves) for name, curves in runs.items()}


def run(args: Args) -> dict:
    args = checked(args)
    instance = load_instance(args)
    count_tuples(args, instance)
    if args.algorithm == "finite":
        with as_run_error("--algorithm finite"):
            package("instances").check_class_size(args, instance)
    if args.track:
        with as_run_error("--track needs `wandb login` or WANDB_MODE=offline"):
            package("tracking").log_in()
    files = {"script": Path(__file__), "instance": Path(args.instance).expanduser()}
    hashes = {}
    for name, path in files.items():
        if path.is_file():
            hashes[name] = hashlib.sha256(path.read_bytes()).hexdigest()
    config = {
        "format_version": FORMAT_VERSION,
        "algorithm": "theory",
        "args": asdict(args),
        "hashes": hashes,
        "versions": {"numpy": np.__version__},
    }
    folder = Path(args.run_dir)
    with as_run_error(f"cannot use {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        if os.listdir(folder):
            raise ValueError("it is not empty; choose another --run-dir")
        with open(folder / "config.json", "x") as file:
            json.dump(config, file, indent=2)
    try:
        summary, results = report(args, instance)
    except KeyboardInterrupt:
        (folder / "config.json").unlink()  # so that the same command can be run again
        raise
    text = json.dumps(summary, indent=2)
    print(text)
    with as_run_error(f"cannot write to {folder}"):
        (folder / "summary.json").write_text(text + "\n")
        with open(folder / "curves.csv", "w") as file:
            print("algorithm", *results[args.algorithm], sep=",", file=file)
            for name, columns in results.items():
                for row in zip(*columns.values(), strict=True):
                    print(name, *(f"{x:.8g}" for x in row), sep=",", file=file)
        title = f"{Path(args.instance).name}, {args.link}: {args.num_seeds} seeds"
        plot(results, summary["uniform_regret"], title, folder / "regret.png")
    if args.track:
        with as_run_error("--track"):
            package("tracking").send(args, summary, results)
    print(f"plot: {folder / 'regret.png'}", file=sys.stderr)
    return summary


def main() -> None:
    try:
        run(tyro.cli(Args))
    except RunError as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
