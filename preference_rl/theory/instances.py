"""PbOP's instances other than ring, menu and doors, and the rivals of the truth in a finite class."""

import itertools
import math
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from preference_rl.theory.checks import TIE, Spec, check_instance, checked_spec, require, require_few


def random_mixture(_: Any, args: Any) -> Spec:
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


def hard(script: Any, args: Any) -> Spec:
    """Guess d signs, each worth a little. They hide in the preferences or, in hard-transition, in the dynamics."""
    d = args.dimension
    require_few("policies", d * math.log10(2))
    gap = min(args.episodes**-0.5, 1 / (4 * d)) if args.gap is None else args.gap
    signs, bound = gap * np.random.default_rng(args.instance_seed).choice([-1, 1], d), gap * d**0.5
    corners = {f"a{i}": corner for i, corner in enumerate(itertools.product([-1, 1], repeat=d))}
    if args.instance == "hard":
        hall = {name: {"psi": corner} for name, corner in corners.items()}
        return {"horizon": 1, "start": "hall", "states": {"hall": hall}, "theta": signs, "theta_bound": bound}
    spec = script.doors() | {"w": signs, "w_bound": bound}
    spec["states"]["hall"] = {name: script.fork(0.5, corner) for name, corner in corners.items()}
    return spec


FAMILIES = {"random": random_mixture, "hard": hard, "hard-transition": hard}


def build(spec: Spec, link: str, kind: Any) -> Any:
    """`kind` is the script's Instance."""
    spec = checked_spec(spec)
    instance = kind(spec, link)
    check_instance(instance)
    return instance


def load(script: Any, args: Any) -> Any:
    if args.instance in FAMILIES:
        return build(FAMILIES[args.instance](script, args), args.link, script.Instance)
    path = Path(args.instance).expanduser()
    require(path.exists(), f"neither a file nor one of ring, menu, doors, {', '.join(FAMILIES)}")
    return build(tomllib.loads(path.read_text("utf-8-sig")), args.link, script.Instance)


def check_class_size(args: Any, instance: Any) -> None:
    inputs = max(len(instance.path) ** 2, instance.targets()[..., 0].size)
    require_few("differences within the finite class", math.log10(math.comb(args.class_size, 2) * inputs))


def rival_utilities(args: Any, instance: Any) -> np.ndarray:
    """The true utilities dealt out to the wrong trajectories, and last the truth."""
    rng = np.random.default_rng([args.instance_seed, 1])
    utilities = rng.permuted(np.tile(instance.utility, (args.class_size, 1)), axis=1)
    utilities[-1] = instance.utility
    return utilities


def rival_kernels(args: Any, instance: Any) -> np.ndarray:
    """The true kernel's uncertain probabilities shared out at random, and last the truth."""
    rng = np.random.default_rng([args.instance_seed, 2])
    uncertain = instance.phi.any(2)
    shares = rng.exponential(size=(args.class_size, *uncertain.shape)) * uncertain
    shares *= (instance.kernel * uncertain).sum(1, keepdims=True) / shares.sum(2, keepdims=True).clip(TIE)
    kernels = np.where(uncertain, shares, instance.kernel)
    kernels[-1] = instance.kernel
    return kernels
