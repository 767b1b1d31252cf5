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
import itertools
import json
import math
import os
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from tqdm import tqdm

# ---- Settings ----

Algorithm = Literal["pbop", "pbop-plus", "once", "reduction", "finite"]
Baseline = Literal["uniform", "greedy", "no-preference-bonus", "no-transition-bonus"]
BASELINES = "uniform", "greedy", "no-preference-bonus", "no-transition-bonus"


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
    scale: float | None = None  # c, which multiplies the radii: 1 is the theory; by default a tuned value
    delta: float = 0.05  # at scale 1, the chance that a confidence set ever misses the truth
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


SCALES = {"linear": 0.15, "logistic": 0.08, "finite": 0.45}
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
MOST = {
    "policies": 2048,
    "trajectories": 2048,
    "tuples of policies": 2_100_000,
    "uncertain next states of a step": 12,
    "differences within the finite class": 20_000_000,
}
KAPPA = 2 + math.exp(2) + math.exp(-2)  # 1 / the sigmoid's least slope over logits from -2 to 2
TIE = 1e-9
FORMAT_VERSION = 1


class RunError(Exception):
    """A fault that the user can mend: shown as one line, with exit code 2."""


@contextmanager
def blame(subject: object) -> Iterator[None]:
    """Turn whatever goes wrong with a user's file into a RunError that names it."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{subject}: {error}") from error


def require(condition: object, cause: str) -> None:
    if not condition:
        raise RunError(cause)


def require_few(things: str, log10_count: float) -> None:
    size = f"{round(10**log10_count):,}" if log10_count < 9 else f"about 10^{log10_count:.3g}"
    fits = log10_count <= math.log10(MOST[things]) + TIE
    require(fits, f"too large to enumerate: {size} {things}, and the limit is {MOST[things]:,}")


def checked(args: Args) -> Args:
    for names, (low, high) in LIMITS.items():
        for name in names.split():
            value, flag = getattr(args, name), name.replace("_", "-")
            require(value is None or low <= value <= high, f"--{flag} must be from {low} to {high}, not {value}")
    scored = args.algorithm in ("once", "reduction")
    require(args.link == "linear" or not scored, f"{args.algorithm} gets a score, not a preference, so has no --link")
    scale = SCALES["finite" if args.algorithm == "finite" else args.link] if args.scale is None else args.scale
    name = f"{Path(args.instance).stem}__{args.algorithm}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return replace(args, scale=scale, run_dir=os.path.expanduser(args.run_dir or f"runs/{name}"))


# ---- Instances. Each is written as a user's file is: see docs/instance.toml ----

Spec = dict[str, Any]


def fork(p0: float, phi: Any) -> Spec:
    """A step that reaches the room with probability p0 + phi . w, and else the pit."""
    return {"p0": {"room": p0, "pit": 1 - p0}, "phi": {"room": phi, "pit": -np.array(phi)}}


def ring(_: Args) -> Spec:
    one = np.eye(3)
    states = {
        f"s{s}": {
            f"a{a}": {
                "p0": {f"s{t}": 1 / 3 for t in range(3)},
                "phi": {f"s{t}": one[t, [(s + 1 + a) % 3, s]] - 1 / 3 for t in range(3)},
            }
            for a in range(2)
        }
        for s in range(3)
    }
    psi = {
        f"s0 a{a} s{x} a{b}": [(x == 2) - (x == 1), g * (x == 2), g * (x != 2)]
        for a, x, (b, g) in itertools.product(range(2), range(3), enumerate([1, -1]))
    }
    truth = {"w": [0.6, 0.1], "w_bound": 1, "theta": [0.15, 0.1, -0.1], "theta_bound": 0.25}
    return {"horizon": 2, "start": "s0", "states": states, "trajectories": psi} | truth


def menu(_: Args) -> Spec:
    """Six dishes, one better than the rest: only b_T makes the learner try them all."""
    *dishes, pit = np.eye(7)
    room = {f"dish{i}": {"psi": psi} for i, psi in enumerate(dishes)}
    states = {"hall": {"enter": fork(0.85, [0.05])}, "room": room, "pit": {"stay": {"psi": pit}}}
    truth = {"w": [1], "w_bound": 1, "theta": [0.1, 0.1, 0.1, 0.1, 0.25, 0.1, -0.25], "theta_bound": 0.5}
    return {"horizon": 2, "start": "hall", "states": states} | truth


def doors(_: Args) -> Spec:
    """One door is known to be fair, and three look poor: only b_P makes the learner find the good one."""
    hall = {"known": fork(0.4, [0, 0, 0])} | {f"door{i}": fork(0.1, phi) for i, phi in enumerate(np.eye(3))}
    states = {"hall": hall, "room": {"stay": {"psi": [1, 0]}}, "pit": {"stay": {"psi": [0, 1]}}}
    truth = {"w": [0, 0.8, 0], "w_bound": 1, "theta": [0.25, -0.25], "theta_bound": 0.5}
    return {"horizon": 2, "start": "hall", "states": states} | truth


def random_mixture(args: Args) -> Spec:
    """A random mixture of d + 1 random kernels, and a random unit feature for each step."""
    rng, d, names = np.random.default_rng(args.instance_seed), args.dimension, [f"s{s}" for s in range(args.states)]
    require_few("policies", sum(float(args.states) ** h for h in range(args.horizon)) * math.log10(args.actions))
    kernels = rng.dirichlet(np.full(args.states, 0.5), (args.states, args.actions, d + 1))
    psi, theta = rng.normal(size=(args.states, args.actions, d)), rng.normal(size=d)
    psi /= np.linalg.norm(psi, axis=2, keepdims=True)
    theta /= 4 * args.horizon * np.abs(psi @ theta).max()
    states = {
        name: {
            f"a{a}": {
                "p0": dict(zip(names, p[0], strict=True)),
                "phi": dict(zip(names, (p[1:] - p[0]).T, strict=True)),
                "psi": psi[s, a],
            }
            for a, p in enumerate(kernels[s])
        }
        for s, name in enumerate(names)
    }
    truth = {"w": rng.dirichlet(np.ones(d + 1))[1:], "w_bound": 1, "theta": theta, "theta_bound": np.linalg.norm(theta)}
    return {"horizon": args.horizon, "start": "s0", "states": states} | truth


def hard(args: Args) -> Spec:
    """Guess d signs, each worth a little. They hide in the preferences or, in hard-transition, in the dynamics."""
    d = args.dimension
    require_few("policies", d * math.log10(2))
    gap = min(args.episodes**-0.5, 1 / (4 * d)) if args.gap is None else args.gap
    signs, bound = gap * np.random.default_rng(args.instance_seed).choice([-1, 1], d), gap * d**0.5
    corners = {f"a{i}": corner for i, corner in enumerate(itertools.product([-1, 1], repeat=d))}
    if args.instance == "hard":
        hall = {name: {"psi": corner} for name, corner in corners.items()}
        return {"horizon": 1, "start": "hall", "states": {"hall": hall}, "theta": signs, "theta_bound": bound}
    spec = doors(args) | {"w": signs, "w_bound": bound}
    spec["states"]["hall"] = {name: fork(0.5, corner) for name, corner in corners.items()}
    return spec


INSTANCES = {
    "ring": ring,
    "menu": menu,
    "doors": doors,
    "random": random_mixture,
    "hard": hard,
    "hard-transition": hard,
}


def table(value: Any, name: str, keys: Any = None, needs: str = "") -> Spec:
    require(isinstance(value, dict), f"{name} must be a table")
    for key in value:
        require(keys is None or key in keys, f"{name} has '{key}', which is not one of: {', '.join(keys or ())}")
    for key in needs.split():
        require(key in value, f"{name} lacks '{key}'")
    return value


def array(value: Any, name: str, *shape: int) -> np.ndarray:
    """Finite numbers of this shape, where -1 is any length."""
    cells = np.array(value, dtype=object)
    fits = cells.ndim == len(shape) and shape in ((-1,), cells.shape)
    numeric = all(isinstance(x, int | float | np.number) and math.isfinite(x) for x in cells.flat)
    wanted = "a number" if not shape else "a list of numbers" if shape == (-1,) else f"a list of {shape[0]} numbers"
    require(fits and numeric, f"{name} must be {wanted}, not {value!r:.60}")
    return cells.astype(float)


class Instance:
    """A linear mixture MDP, P = p0 + phi . w, with utility psi . theta. A "step" is a state with one of its actions."""

    def __init__(self, spec: Spec, link: str = "linear"):
        needs = "horizon start states theta theta_bound"
        table(
            spec, "the instance", [*needs.split(), "w", "w_bound", "trajectories"], needs + " w_bound" * ("w" in spec)
        )
        self.link, self.horizon = link, spec["horizon"]
        require(type(self.horizon) is int and 1 <= self.horizon <= 100, "horizon must be a whole number from 1 to 100")
        self.w, self.theta = array(spec.get("w", []), "w", -1), array(spec["theta"], "theta", -1)
        self.w_bound, self.theta_bound = (float(array(spec.get(k, 0), k)) for k in ("w_bound", "theta_bound"))
        for name, vector, bound in ("w", self.w, self.w_bound), ("theta", self.theta, self.theta_bound):
            norm = np.linalg.norm(vector)
            require(norm <= bound + TIE, f"the norm of {name} is {norm:.6g}, above {name}_bound = {bound:g}")
        step_psi = self.read_steps(table(spec["states"], "states"))
        require(spec["start"] in self.states, f"start must be one of the states, not {spec['start']!r}")
        self.enumerate(self.states.index(spec["start"]))
        self.psi = step_psi[self.path].sum(1)
        names = [" ".join(self.steps[step] for step in path) for path in self.path]
        for name, psi in table(spec.get("trajectories", {}), "trajectories").items():
            tidy = " ".join(name.split())
            require(tidy in names, f"'{name}' is not a trajectory; one that is: '{names[0]}'")
            self.psi[names.index(tidy)] += array(psi, f"trajectory '{name}'", len(self.theta))
        self.utility = self.psi @ self.theta
        worst = np.abs(self.utility).argmax()
        cause = f"trajectory '{names[worst]}' has utility {self.utility[worst]:.6g}, outside -0.25 to 0.25"
        require(abs(self.utility[worst]) <= 0.25 + TIE, cause)
        self.preference, self.occupancy = prefer(self.utility, link), self.distribution(self.kernel)
        duels = self.occupancy @ self.preference @ self.occupancy.T
        self.best, margin = int(duels.min(1).argmax()), duels.min(1).max()
        cause = f"no policy beats or ties all others: each wins at most {margin:.6f} of the time against some other"
        require(margin >= 0.5 - TIE, cause)
        self.gaps = np.where(duels[self.best] > 0.5 + TIE, duels[self.best] - 0.5, 0)

    def read_steps(self, states: Spec) -> np.ndarray:
        self.states = list(states)
        pairs = [(s, a) for s in states for a in table(states[s], f"state {s}")]
        self.steps = [f"{s} {a}" for s, a in pairs]
        self.choices = [[i for i, (s, _) in enumerate(pairs) if s == state] for state in states]
        for state in states:
            require(states[state], f"state {state} has no action")
        self.p0, self.phi = np.zeros((len(pairs), len(states))), np.zeros((len(pairs), len(states), len(self.w)))
        psi = np.zeros((len(pairs), len(self.theta)))
        for i, (s, a) in enumerate(pairs):
            step = table(states[s][a], f"{s}.{a}", ["p0", "phi", "psi"])
            psi[i] = array(step.get("psi", psi[i]), f"{s}.{a}.psi", len(self.theta))
            for key, rows, absent in ("p0", self.p0, {s: 1}), ("phi", self.phi, {}):
                for target, value in table(step.get(key, absent), f"{s}.{a}.{key}", states).items():
                    rows[i, self.states.index(target)] = array(value, f"{s}.{a}.{key}.{target}", *rows.shape[2:])
            row = self.p0[i] + self.phi[i] @ self.w
            cause = (
                f"{s}.{a}: p0 + phi . w is not a distribution: its sum is {row.sum():.7g}, its least {row.min():.7g}"
            )
            require(abs(row.sum() - 1) < 1e-5 and row.min() > -TIE, cause)
            require(np.allclose(self.phi[i].sum(0), 0, atol=1e-5), f"{s}.{a}: phi must sum to 0 over the next states")
        self.kernel, self.support = distributions(self.p0 + self.phi @ self.w), (self.p0 != 0) | self.phi.any(2)
        return psi

    def enumerate(self, start: int) -> None:
        """List every trajectory (`path`), and mark those that each history-dependent policy can take (`follows`)."""
        paths, policies = np.zeros(len(self.states)), np.zeros(len(self.states))  # their logs, from each state
        for h in range(self.horizon):
            onward = np.logaddexp.reduce(np.where(self.support, paths, -np.inf), 1) * (h > 0), self.support @ policies
            paths, policies = (np.array([np.logaddexp.reduce(x[steps]) for steps in self.choices]) for x in onward)
        require_few("policies", policies[start] / math.log(10))
        require_few("trajectories", paths[start] / math.log(10))
        found: list[list[int]] = []

        def grow(history: list[int], state: int) -> list[list[int]]:
            subpolicies = []
            for step in self.choices[state]:
                if len(history) + 1 == self.horizon:
                    subpolicies.append([len(found)])
                    found.append([*history, step])
                else:
                    branches = [grow([*history, step], int(s)) for s in np.flatnonzero(self.support[step])]
                    subpolicies += [sum(choice, []) for choice in itertools.product(*branches)]
            return subpolicies

        members = grow([], start)
        self.path, self.follows = np.array(found), np.zeros((len(members), len(found)))
        for row, member in zip(self.follows, members, strict=True):
            row[member] = 1
        self.visited = np.repeat(np.arange(len(self.states)), [len(steps) for steps in self.choices])[self.path]

    def distribution(self, kernel: np.ndarray) -> np.ndarray:
        """Each policy's exact distribution over trajectories, under one kernel or one for each seed."""
        return self.follows * kernel[..., self.path[:, :-1], self.visited[:, 1:]].prod(-1)[..., None, :]

    def targets(self) -> np.ndarray:
        """For each step, every V that may be the widest: the indicator of a set of states, or of its complement."""
        uncertain = np.abs(self.phi).sum(2) > 0
        count = max(2, uncertain.sum(1).max())
        require_few("uncertain next states of a step", math.log10(count))
        subsets = np.arange(1, 2 ** (count - 1))[:, None]
        return 1.0 * uncertain[:, None] * (subsets >> (uncertain.cumsum(1) - uncertain)[:, None] & 1)


def load_instance(args: Args) -> Instance:
    if args.instance in INSTANCES:
        return Instance(INSTANCES[args.instance](args), args.link)
    with blame(f"--instance {args.instance}"):
        path = Path(args.instance).expanduser()
        require(path.exists(), f"neither a file nor one of {', '.join(INSTANCES)}")
        return Instance(tomllib.loads(path.read_text("utf-8-sig")), args.link)


def prefer(utility: np.ndarray, link: str) -> np.ndarray:
    """T, for each pair of trajectories. The logistic link is sigmoid(4 gap), which has the linear one's slope at 0."""
    gap = utility[..., :, None] - utility[..., None, :]
    return (0.5 + gap).clip(0, 1) if link == "linear" else (1 + np.tanh(2 * gap)) / 2


def distributions(rows: np.ndarray) -> np.ndarray:
    return rows.clip(0) / rows.clip(0).sum(-1, keepdims=True)


# ---- Confidence sets. `predict` gives the fit and its bonus; `covers` is for the logs, and sees the truth ----


class Ridge:
    """Least squares with lambda = 1, and the ellipsoid around it (Abbasi-Yadkori, Pal and Szepesvari 2011)."""

    def __init__(self, args: Args, truth: np.ndarray, bound: float, kappa: float = 1):
        self.args, self.truth, self.bound, self.kappa = args, truth, bound, kappa
        self.gram = np.tile(np.eye(len(truth)), (args.num_seeds, 1, 1))
        self.moment = np.zeros((args.num_seeds, len(truth)))
        self.add(self.moment[:, None], np.zeros((args.num_seeds, 1)))

    def add(self, x: np.ndarray, y: np.ndarray) -> None:
        self.gram += x.swapaxes(1, 2) @ x
        self.moment += np.einsum("bnd,bn->bd", x, y)
        self.inverse = np.linalg.inv(self.gram)
        self.estimate = np.einsum("bde,be->bd", self.inverse, self.moment)
        noise = np.sqrt(2 * math.log(2 / self.args.delta) + np.linalg.slogdet(self.gram)[1]) / 2
        self.radius = self.args.scale * (self.kappa * noise + self.bound)

    def norms(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(np.einsum("bnd,nd->bn", x @ self.inverse, x))

    def covers(self) -> np.ndarray:
        error = self.estimate - self.truth
        return np.einsum("bd,bde,be->b", error, self.gram, error) <= self.radius**2


class LinearPreference(Ridge):
    def __init__(self, args: Args, instance: Instance):
        self.psi = instance.psi
        super().__init__(args, instance.theta, instance.theta_bound)

    def update(self, first: np.ndarray, second: np.ndarray, won: np.ndarray) -> None:
        self.add(self.psi[first] - self.psi[second], won - 0.5)

    def widths(self) -> np.ndarray:
        """2 rho |psi_1 - psi_2|, in the norm of the inverse Gram matrix."""
        inner = self.psi @ self.inverse @ self.psi.T
        own = inner.diagonal(0, 1, 2)
        return 2 * self.radius[:, None, None] * np.sqrt((own[:, :, None] + own[:, None] - 2 * inner).clip(0))

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        return prefer(self.estimate @ self.psi.T, "linear"), self.widths().clip(max=1)


class LogisticPreference(LinearPreference):
    """Maximum likelihood with ridge 1 / kappa, by Newton's method from the last round's fit."""

    def __init__(self, args: Args, instance: Instance):
        self.psi = instance.psi
        Ridge.__init__(self, args, 4 * instance.theta, 4 * instance.theta_bound, KAPPA)
        self.wins = np.zeros((args.num_seeds, len(self.psi), len(self.psi)))

    def update(self, first: np.ndarray, second: np.ndarray, won: np.ndarray) -> None:
        theta, psi, seeds = self.estimate, self.psi, np.arange(len(won))[:, None]
        super().update(first, second, won)
        np.add.at(self.wins, (seeds, np.where(won, first, second), np.where(won, second, first)), 1)
        met = self.wins + self.wins.swapaxes(1, 2)
        for _ in range(100):
            p = prefer(theta @ psi.T / 4, "logistic")
            gradient, weight = (self.wins - met * p).sum(2) @ psi - theta / KAPPA, met * p * (1 - p)
            hessian = psi.T @ (weight.sum(2)[..., None] * psi - weight @ psi) + np.eye(psi.shape[1]) / KAPPA
            step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
            size = np.ptp(step @ psi.T, axis=1)[:, None]  # the largest change in a logit
            theta = theta + step / size.clip(1)
            if size.max() < 1e-6:
                break
        self.estimate = theta

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        return prefer(self.estimate @ self.psi.T / 4, "logistic"), (self.widths() / 4).clip(max=1)


class LinearScore(Ridge):
    """Appendix B: g, the chance that a trajectory's one bit of feedback is 1."""

    def __init__(self, args: Args, instance: Instance):
        self.psi = instance.psi
        super().__init__(args, 2 * instance.theta, 2 * instance.theta_bound)

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        bonus = 2 * self.radius[:, None] * self.norms(self.psi)
        return (0.5 + self.estimate @ self.psi.T).clip(0, 1), bonus.clip(max=1)


class LinearTransition(Ridge):
    """Value-targeted regression, where each step's target V is the one that the fit is least sure of."""

    def __init__(self, args: Args, instance: Instance):
        self.instance, self.v = instance, instance.targets()
        self.phi_v, self.p0_v = self.v @ instance.phi, np.einsum("kvs,ks->kv", self.v, instance.p0)
        super().__init__(args, instance.w, instance.w_bound)

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        norms = self.norms(self.phi_v.reshape(self.p0_v.size, len(self.truth))).reshape(-1, *self.p0_v.shape)
        self.widest = first_best(norms)
        kernel = distributions(self.instance.p0 + np.einsum("ksd,bd->bks", self.instance.phi, self.estimate))
        return kernel, (2 * self.radius[:, None] * norms.max(2)).clip(max=1)

    def update(self, steps: np.ndarray, landed: np.ndarray) -> None:
        v = np.take_along_axis(self.widest, steps, 1)
        self.add(self.phi_v[steps, v], self.v[steps, v, landed] - self.p0_v[steps, v])


class FiniteClass:
    """General function approximation: least squares over a table with a row for each function, a column each input."""

    def __init__(self, args: Args, values: np.ndarray, truth: int):
        self.values, self.truth, count = values.reshape(len(values), -1), truth, len(values)
        self.beta = np.square(args.scale or 0) * 2 * math.log(2 * count / args.delta)  # Russo and Van Roy 2013
        self.loss, self.apart = np.zeros((args.num_seeds, count)), np.zeros((args.num_seeds, count, count))
        self.add(np.zeros((args.num_seeds, 0), int), np.zeros((args.num_seeds, 0)))

    def add(self, inputs: np.ndarray, y: np.ndarray) -> None:
        f = self.values[:, inputs].swapaxes(0, 1)
        self.loss += np.square(f - y[:, None]).sum(2)
        self.apart += np.square(f[:, :, None] - f[:, None]).sum(3)
        self.fit = first_best(-self.loss)
        self.members = self.apart[np.arange(len(y)), self.fit] <= self.beta

    def widths(self) -> np.ndarray:
        values = np.where(self.members[..., None], self.values, self.values[self.fit, None])
        return np.ptp(values, axis=1)

    def covers(self) -> np.ndarray:
        return self.members[:, self.truth]


class FinitePreference(FiniteClass):
    """The true preference function, among others that deal its utilities out to the wrong trajectories."""

    def __init__(self, args: Args, instance: Instance):
        rng = np.random.default_rng([args.instance_seed, 1])
        utilities = rng.permuted(np.tile(instance.utility, (args.class_size, 1)), axis=1)
        utilities[-1] = instance.utility  # last, since a tie in the fit goes to the first
        self.tables = prefer(utilities, instance.link)
        super().__init__(args, self.tables, args.class_size - 1)

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tables[self.fit], self.widths().reshape(-1, *self.tables.shape[1:])

    def update(self, first: np.ndarray, second: np.ndarray, won: np.ndarray) -> None:
        self.add(first * self.tables.shape[1] + second, won)


class FiniteTransition(FiniteClass):
    """The true kernel, among others that share out its uncertain probabilities at random."""

    def __init__(self, args: Args, instance: Instance):
        rng, uncertain = np.random.default_rng([args.instance_seed, 2]), instance.phi.any(2)
        shares = rng.exponential(size=(args.class_size, *uncertain.shape)) * uncertain
        shares *= (instance.kernel * uncertain).sum(1, keepdims=True) / shares.sum(2, keepdims=True).clip(TIE)
        self.kernels, self.v = np.where(uncertain, shares, instance.kernel), instance.targets()
        self.kernels[-1] = instance.kernel
        super().__init__(args, np.einsum("mks,kvs->mkv", self.kernels, self.v), args.class_size - 1)

    def predict(self) -> tuple[np.ndarray, np.ndarray]:
        widths = self.widths().reshape(-1, *self.v.shape[:2])
        self.widest = first_best(widths)
        return self.kernels[self.fit], widths.max(2)

    def update(self, steps: np.ndarray, landed: np.ndarray) -> None:
        v = np.take_along_axis(self.widest, steps, 1)
        self.add(steps * self.v.shape[1] + v, self.v[steps, v, landed])


def eluder_dimension(values: np.ndarray, alpha: float, budget: int = 10**9) -> tuple[int, bool]:
    """The longest sequence of inputs in which each is epsilon-independent of those before, for one epsilon >= alpha.

    An input is independent if two functions within epsilon of each other so far differ on it by more. It is enough
    to try an epsilon just under each difference. Returns the longest found, and whether the search was complete.
    """
    first, second = np.triu_indices(len(values), 1)
    gaps = np.unique(np.square(values[first] - values[second]).round(12).T, axis=0)  # input, pair of functions
    longest = 0

    def extend(rows: np.ndarray, so_far: np.ndarray, length: int, level: float, seen: set[bytes]) -> None:
        nonlocal longest, budget
        longest, budget = max(longest, length), budget - rows.size - 5000  # work, in entries read
        witness = (rows >= level) & (so_far < level)
        rows, pairs = rows[witness.any(1)], witness.any(0)
        totals = np.where(pairs & (so_far + rows < level), so_far + rows, level).round(12)
        left = (totals < level).sum(1)  # a pair can be the witness only once
        for i in np.argsort(-left, kind="stable"):
            if budget < 0 or length + min(len(rows), 1 + left[i]) <= longest:
                return
            if (key := totals[i].tobytes() + length.to_bytes(2)) not in seen:
                seen.add(key)
                extend(rows, totals[i], length + 1, level, seen)

    for level in np.unique(gaps[gaps > alpha**2])[::-1]:
        if budget >= 0:
            extend(gaps, np.zeros(len(first)), 0, level, set())
    return longest, budget >= 0


# ---- The algorithm ----


def first_best(scores: np.ndarray) -> np.ndarray:
    """An argmax that rounding error cannot sway."""
    return (scores >= scores.max(-1, keepdims=True) - TIE).argmax(-1)


def draw(weights: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """An index along the last axis, with chance in proportion to its weight."""
    total = weights.cumsum(-1)
    return (total > uniform[..., None] * total[..., -1:]).argmax(-1)


def near_optimal(optimism: np.ndarray) -> np.ndarray:
    """S_k: the policies that may beat or tie every other or, if a scale below 1 leaves none, that come closest."""
    worst = optimism.min(2)
    return worst >= worst.max(1, keepdims=True).clip(max=0.5) - TIE


def uncertainty(bonus: np.ndarray, kept: np.ndarray, tuples: np.ndarray) -> np.ndarray:
    """For each tuple of kept policies, the sum of the bonuses of its pairs."""
    bonus = np.where(kept[:, :, None] & kept[:, None], bonus, -np.inf)
    return np.sum([bonus[:, i, j] for i, j in itertools.combinations(tuples.T, 2)], axis=0)


def width(args: Args) -> int:
    """Policies played in a round."""
    return {"once": 1, "pbop-plus": args.n}.get(args.algorithm, 2)


def regrets(args: Args, instance: Instance) -> np.ndarray:
    """What playing each policy once costs. A score g = 1/2 + 2u has twice the gaps of the linear preference."""
    return instance.gaps * (2 if args.algorithm in ("once", "reduction") else 1)


def models(args: Args, instance: Instance) -> tuple[Any, Any]:
    if args.algorithm == "finite":
        return FinitePreference(args, instance), FiniteTransition(args, instance)
    preference = LinearPreference if args.link == "linear" else LogisticPreference
    return (LinearScore if args.algorithm == "once" else preference)(args, instance), LinearTransition(args, instance)


def rounds(args: Args, instance: Instance, baseline: str = "") -> Iterator[dict[str, np.ndarray]]:
    """Algorithm 1 and its relatives, without end. Yields each seed's figures for a round."""
    n, seeds, cost = width(args), np.arange(args.num_seeds)[:, None], regrets(args, instance)
    feedback, transition = models(args, instance)
    use_t, use_p = (baseline not in ("greedy", f"no-{name}-bonus") for name in ("preference", "transition"))
    tuples = np.array(list(itertools.combinations_with_replacement(range(len(cost)), n)))
    left, right = np.triu_indices(n, 1)
    rngs = [np.random.default_rng(args.seed + i) for i in range(args.num_seeds)]
    blocks = (np.stack([rng.random((64, n, n + 4)) for rng in rngs], axis=1) for _ in itertools.count())
    for luck in itertools.chain.from_iterable(blocks):
        (estimate, b_t), (kernel, b_p) = feedback.predict(), transition.predict()
        occupancy = instance.distribution(kernel)
        b_p = use_p * np.einsum("bpt,bt->bp", occupancy, b_p[:, instance.path].sum(2))
        if args.algorithm == "once":  # Appendix B: plain optimism
            value, b_t = (np.einsum("bpt,bt->bp", occupancy, x) for x in (estimate, use_t * b_t))
            score = value + b_t + b_p
            kept = score >= (value - b_t - b_p).max(1, keepdims=True) - TIE  # for the logs
        else:
            duels, b_t = (occupancy @ x @ occupancy.swapaxes(1, 2) for x in (estimate, use_t * b_t))
            bonus = b_t + b_p[:, :, None] + b_p[:, None]
            kept = near_optimal(duels + bonus)
            score = uncertainty(bonus, kept, tuples)
        policies = tuples[draw(score >= score.max(1, keepdims=True) - TIE, luck[:, 0, 0])]
        if baseline == "uniform":
            policies, kept = (luck[..., 0] * len(cost)).astype(int), np.ones_like(kept)
        played = b_t[seeds, policies] if n == 1 else b_t[seeds, policies[:, left], policies[:, right]]
        yield {
            "regret": cost[policies].sum(1),
            "preference_bonus": played.mean(1),
            "transition_bonus": b_p[seeds, policies].mean(1),
            "set_size": kept.sum(1),
            "model_covered": feedback.covers() & transition.covers(),
            "best_kept": kept[:, instance.best],
        }

        # The world answers: a trajectory for each policy, the state that its last step leads to, and the feedback.
        taus = draw(instance.occupancy[policies], luck[..., 1])
        last = draw(instance.kernel[instance.path[taus, -1]], luck[..., 2])
        landed = np.concatenate([instance.visited[taus, 1:], last[..., None]], axis=2)
        transition.update(instance.path[taus].reshape(len(seeds), -1), landed.reshape(len(seeds), -1))
        y, coin = luck[..., 3] < 0.5 + 2 * instance.utility[taus], luck[:, left, 4 + right]
        if args.algorithm == "once":
            feedback.add(instance.psi[taus], y - 0.5)
        elif args.algorithm == "reduction":  # Algorithm 2
            feedback.update(taus[:, left], taus[:, right], np.where(y[:, left] == y[:, right], coin < 0.5, y[:, left]))
        else:
            feedback.update(taus[:, left], taus[:, right], coin < instance.preference[taus[:, left], taus[:, right]])


# ---- Running and reporting ----

Curves = dict[str, np.ndarray]


def simulate(args: Args, instance: Instance, baseline: str = "", tick: Callable[[int], object] = int) -> Curves:
    """Each figure as (recorded round, seed). Regret adds up, and a set counts as right only if it always was."""
    marks = {*np.geomspace(1, args.episodes, 200).round().astype(int).tolist(), args.episodes // 4}
    marks |= {*np.linspace(0, args.episodes, 201).astype(int).tolist()} - {0}
    cells = max(instance.follows.shape) ** 2 * args.class_size + instance.targets().size
    cells += math.comb(len(instance.gaps) + width(args) - 1, width(args)) * width(args) ** 2
    batch, parts = max(1, 2**23 // cells), []  # seeds at a time, to bound memory
    for done in range(0, args.num_seeds, batch):
        some = replace(args, seed=args.seed + done, num_seeds=min(batch, args.num_seeds - done))
        rows, total = [], {"regret": np.zeros(1), "model_covered": np.ones(1, bool), "best_kept": np.ones(1, bool)}
        for k, row in zip(range(1, args.episodes + 1), rounds(some, instance, baseline), strict=False):
            total = {name: x + row[name] if name == "regret" else x & row[name] for name, x in total.items()}
            if k in marks:
                rows.append(row | total)
            tick(some.num_seeds)
        parts.append({name: np.stack([row[name] for row in rows]) for name in rows[0]})
    return {"round": np.array(sorted(marks))} | {name: np.hstack([part[name] for part in parts]) for name in parts[0]}


def summarise(curves: Curves) -> dict[str, Any]:
    k = curves["round"]
    early, final = curves["regret"][k == k[-1] // 4][0], curves["regret"][-1]
    return {
        "median_regret": float(np.median(final)),
        "mean_regret": float(final.mean()),
        "slope": math.log(np.median(final) / np.median(early), 4) if np.median(early) > 0 else None,
        "stuck_share": float(((final >= 3.48 * early) & (final > 0)).mean()),  # a slope of 0.9 or more
        "model_covered_share": float(curves["model_covered"][-1].mean()),
        "best_kept_share": float(curves["best_kept"][-1].mean()),
    }


def across_seeds(curves: Curves) -> Curves:
    regret = curves["regret"]
    margin = 1.96 * regret.std(1) / math.sqrt(max(1, regret.shape[1] - 1))
    low, median, high = np.quantile(regret, [0.025, 0.5, 0.975], axis=1)
    columns = {"round": curves["round"], "median_regret": median, "seeds_low": low, "seeds_high": high}
    columns |= {
        "mean_regret": regret.mean(1),
        "mean_low": regret.mean(1) - margin,
        "mean_high": regret.mean(1) + margin,
    }
    return columns | {name: x.mean(1) for name, x in curves.items() if name not in ("round", "regret")}


def plot(results: dict[str, Curves], uniform: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(7, 8), layout="constrained")
    regret, bonus, size = figure.subplots(3, sharex=True, height_ratios=[3, 1, 1])
    main = next(iter(results.values()))
    k = main["round"]
    regret.fill_between(k, main["seeds_low"], main["seeds_high"], color="C0", alpha=0.12, label="95% of seeds")
    regret.plot(k, main["median_regret"], "C0--", label="median")
    for i, (name, x) in enumerate(results.items()):
        regret.plot(k, x["mean_regret"], f"C{i}", label=f"{name}: mean, 95% interval")
        regret.fill_between(k, x["mean_low"], x["mean_high"], color=f"C{i}", alpha=0.3, linewidth=0)
        size.plot(k, x["set_size"], f"C{i}")
    regret.plot(k, main["median_regret"][-1] * np.sqrt(k / k[-1]), "k:", label="√K, through the last median")
    regret.plot(k, uniform * k / k[-1], "grey", linewidth=0.8, label="uniform play, exact")
    regret.set(xscale="log", xlim=(1, k[-1]), ylabel="regret")
    regret.set_yscale("symlog", linthresh=1, linscale=0.3)
    regret.set_ylim(bottom=0)
    regret.set_title(title, parse_math=False)
    regret.legend(fontsize="small")
    bonus.plot(k, main["preference_bonus"], "C0", label="$b_T$")
    bonus.plot(k, main["transition_bonus"], "C0:", label="$b_P$")
    bonus.set(ylabel="bonuses played", ylim=(0, None))
    bonus.legend(fontsize="small")
    size.set(xlabel="round", ylabel="near-optimal set", ylim=(0, None))
    figure.savefig(path, dpi=110)


def report(args: Args, instance: Instance) -> tuple[dict[str, Any], dict[str, Curves]]:
    names = list(dict.fromkeys([args.algorithm, *BASELINES * args.baselines]))
    with tqdm(total=len(names) * args.num_seeds * args.episodes, unit="round", unit_scale=True) as bar:
        runs = {name: simulate(args, instance, name if name in BASELINES else "", bar.update) for name in names}
    summary = summarise(runs[args.algorithm])
    summary["uniform_regret"] = args.episodes * width(args) * float(regrets(args, instance).mean())
    summary["policies"], summary["trajectories"] = instance.follows.shape
    if args.baselines:
        summary["baselines"] = {name: summarise(runs[name]) for name in BASELINES}
    if args.algorithm == "finite":
        for name, model in zip(("preference", "transition"), models(args, instance), strict=True):
            dimension, exact = eluder_dimension(model.values, 1 / args.episodes)
            summary |= {f"{name}_eluder_dimension": dimension, f"{name}_eluder_is_exact": exact}
    return summary, {name: across_seeds(curves) for name, curves in runs.items()}


def run(args: Args) -> dict[str, Any]:
    args = checked(args)
    instance, folder = load_instance(args), Path(args.run_dir)
    require_few("tuples of policies", math.log10(math.comb(len(instance.gaps) + width(args) - 1, width(args))))
    inputs = max(len(instance.path) ** 2, instance.targets()[..., 0].size)
    if args.algorithm == "finite":
        require_few("differences within the finite class", math.log10(math.comb(args.class_size, 2) * inputs))
    if args.track:
        with blame("--track needs `wandb login` or WANDB_MODE=offline"):
            import wandb  # slow to import

            if wandb.setup().settings.mode == "online":
                wandb.login(verify=False)
    files = {"script": __file__} | ({} if args.instance in INSTANCES else {"instance": args.instance})
    hashes = {name: hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest() for name, file in files.items()}
    config = {"format_version": FORMAT_VERSION, "algorithm": "theory", "args": asdict(args), "hashes": hashes}
    with blame(f"cannot use {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        require(not os.listdir(folder), "it is not empty; choose another --run-dir")
        with open(folder / "config.json", "x") as file:
            json.dump(config | {"versions": {"numpy": version("numpy")}}, file, indent=2)
    try:
        summary, results = report(args, instance)
    except KeyboardInterrupt:
        (folder / "config.json").unlink()  # so that the same command can be run again
        raise
    print(json.dumps(summary, indent=2))
    with blame(f"cannot write to {folder}"):
        (folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        lines = [["algorithm", *results[args.algorithm]]]
        for name, columns in results.items():
            lines += [[name, *(f"{x:.8g}" for x in row)] for row in zip(*columns.values(), strict=True)]
        (folder / "curves.csv").write_text("".join(",".join(line) + "\n" for line in lines))
        title = f"{Path(args.instance).name}, {args.link}: {args.num_seeds} seeds at scale {args.scale:g}"
        plot(results, summary["uniform_regret"], title, folder / "regret.png")
    if args.track:
        place = args.wandb_entity, args.wandb_project_name, folder
        with blame("--track"), wandb.init(*place, name=folder.name, config=asdict(args)) as tracker:
            for i, k in enumerate(results[args.algorithm]["round"]):
                tracker.log({f"{a}/{name}": x[i] for a in results for name, x in results[a].items()}, step=int(k))
            tracker.summary.update(summary)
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
