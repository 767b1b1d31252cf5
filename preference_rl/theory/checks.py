"""What an instance must satisfy. A fault is a ValueError that names its cause."""

import math
from typing import Any

import numpy as np

Spec = dict[str, Any]
TIE = 1e-9
LARGEST = 1000  # of a feature; beyond it, the Gram matrix loses its ridge to rounding
MOST = {
    "policies": 2048,
    "trajectories": 2048,
    "uncertain next states of a step": 12,
    "differences within the finite class": 20_000_000,
}


def require(condition: object, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


def require_few(things: str, log10_count: float) -> None:
    size = f"{round(10**log10_count):,}" if log10_count < 9 else f"about 10^{log10_count:.3g}"
    fits = log10_count <= math.log10(MOST[things]) + TIE
    require(fits, f"too large to enumerate: {size} {things}, and the limit is {MOST[things]:,}")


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


def features(value: Any, name: str, size: int) -> np.ndarray:
    found = array(value, name, size)
    advice = "measure it in larger units, and scale its weight to match"
    require(np.abs(found).max(initial=0) <= LARGEST, f"{name} has a number beyond ±{LARGEST:,}: {advice}")
    return found


def next_states(name: str, step: Spec, state: str, spec: Spec) -> tuple[list[str], int]:
    """Checks a step. Returns where it may lead, and how many of those chances are uncertain."""
    states, w = spec["states"], spec["w"]
    table(step, name, ["p0", "phi", "psi"])
    if "psi" in step:
        features(step["psi"], f"{name}.psi", len(spec["theta"]))
    known = table(step.get("p0", {state: 1}), f"{name}.p0", states)
    p0 = {s: array(x, f"{name}.p0.{s}") for s, x in known.items()}
    phi = {
        s: features(x, f"{name}.phi.{s}", len(w)) for s, x in table(step.get("phi", {}), f"{name}.phi", states).items()
    }
    row = np.array([p0.get(s, 0) + (phi[s] @ w if s in phi else 0) for s in states])
    cause = f"{name}: p0 + phi . w is not a distribution: its sum is {row.sum():.7g}, its least {row.min():.7g}"
    require(abs(row.sum() - 1) < 1e-5 and row.min() > -TIE, cause)
    require(np.allclose(sum(phi.values()), 0, atol=1e-5), f"{name}: phi must sum to 0 over the next states")
    uncertain = [s for s, x in phi.items() if x.any()]
    return [s for s in states if p0.get(s, 0) != 0 or s in uncertain], len(uncertain)


def check_size(leads_to: dict[str, dict[str, list[str]]], start: str, horizon: int) -> None:
    """Counts, by their logarithms, the trajectories and policies from each state."""
    paths = policies = {s: math.log(len(actions)) for s, actions in leads_to.items()}
    total = np.logaddexp.reduce
    for _ in range(horizon - 1):
        paths = {s: total([paths[t] for onward in leads_to[s].values() for t in onward]) for s in leads_to}
        policies = {s: total([sum(policies[t] for t in onward) for onward in leads_to[s].values()]) for s in leads_to}
    require_few("policies", policies[start] / math.log(10))
    require_few("trajectories", paths[start] / math.log(10))


def trajectory_names(leads_to: dict[str, dict[str, list[str]]], state: str, horizon: int) -> list[str]:
    if horizon == 1:
        return [f"{state} {a}" for a in leads_to[state]]
    onward = ((a, t) for a, targets in leads_to[state].items() for t in targets)
    return [f"{state} {a} {rest}" for a, t in onward for rest in trajectory_names(leads_to, t, horizon - 1)]


def checked_spec(spec: Spec) -> Spec:
    """The same, with each trajectory's name spelt as the script spells it."""
    needs = "horizon start states theta theta_bound"
    table(spec, "the instance", [*needs.split(), "w", "w_bound", "trajectories"], needs + " w_bound" * ("w" in spec))
    horizon = spec["horizon"]
    require(type(horizon) is int and 1 <= horizon <= 100, "horizon must be a whole number from 1 to 100")
    spec = spec | {name: array(spec.get(name, []), name, -1) for name in ("w", "theta")}
    for name in "w", "theta":
        norm, bound = np.linalg.norm(spec[name]), float(array(spec.get(f"{name}_bound", 0), f"{name}_bound"))
        require(norm <= bound + TIE, f"the norm of {name} is {norm:.6g}, above {name}_bound = {bound:g}")
    leads_to: dict[str, dict[str, list[str]]] = {}
    most_uncertain = 1
    for state, actions in table(spec["states"], "states").items():
        require(table(actions, f"state {state}"), f"state {state} has no action")
        leads_to[state] = {}
        for action, step in actions.items():
            leads_to[state][action], uncertain = next_states(f"{state}.{action}", step, state, spec)
            most_uncertain = max(most_uncertain, uncertain)
    require(spec["start"] in list(leads_to), f"start must be one of the states, not {spec['start']!r}")
    check_size(leads_to, spec["start"], horizon)
    require_few("uncertain next states of a step", math.log10(most_uncertain))
    names = trajectory_names(leads_to, spec["start"], horizon)
    extra = {}
    for name, psi in table(spec.get("trajectories", {}), "trajectories").items():
        matches = [known for known in names if known.split() == name.split()]
        require(matches, f"'{name}' is not a trajectory; one that is: '{names[0]}'")
        require(len(matches) == 1, f"'{name}' could be either of two trajectories: take the spaces out of the names")
        require(matches[0] not in extra, f"the trajectory '{matches[0]}' is named twice")
        extra[matches[0]] = features(psi, f"trajectory '{name}'", len(spec["theta"]))
    return spec | {"trajectories": extra}


def check_instance(instance: Any) -> None:
    worst = np.abs(instance.utility).argmax()
    cause = f"trajectory '{instance.names[worst]}' has utility {instance.utility[worst]:.6g}, outside -0.25 to 0.25"
    require(abs(instance.utility[worst]) <= 0.25 + TIE, cause)
    margin = instance.duels.min(1).max()
    cause = f"no policy beats or ties all others: each wins at most {margin:.6f} of the time against some other"
    require(margin >= 0.5 - TIE, cause)
