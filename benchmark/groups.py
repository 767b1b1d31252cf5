"""Which runs may be averaged, and what to call them."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmark.curves import Curve
from errl_ppo_atari import PAPER_JUDGES
from preference_rl import migrate
from tools.runs import SCRIPTS, load_script


@dataclass
class Method:
    """One version of one script with one set of settings. Its runs differ in game and seed alone."""

    name: str
    runs: dict[str, list[Curve]] = field(default_factory=dict)  # finished, by game
    left_out: list[tuple[Curve, str]] = field(default_factory=list)  # with the reason


def settings(curve: Curve) -> dict[str, Any]:
    args = {name: value for name, value in curve.args.items() if name not in ("env_id", "seed")}
    if args.get("judge") == PAPER_JUDGES.get(curve.args["env_id"], "score"):
        args["judge"] = "auto"
    return args


def defaults_of(curve: Curve) -> dict[str, Any]:
    """The script's, with those that the run's own settings bring."""
    args = load_script(SCRIPTS[curve.algorithm]).Args
    defaults = asdict(args())
    for (name, value), preset in args.presets.items():
        if curve.args.get(name) == value:
            defaults |= preset
    if curve.format_version == 1:
        defaults |= migrate.defaults(curve.algorithm, curve.args["obs"])
    return {name: value for name, value in defaults.items() if name not in ("method", "reward")}  # always worth saying


def description(curve: Curve) -> str:
    """The script, the flags that are not its defaults, the length, and the format if it is an older one."""
    defaults: dict[str, Any] = {}
    name = curve.script
    if curve.algorithm in SCRIPTS:
        defaults = defaults_of(curve) | {"labels_from": []}
        name = curve.algorithm if name == SCRIPTS[curve.algorithm].name else name
    changed = {k: v for k, v in settings(curve).items() if v != defaults.get(k) and k != "total_timesteps"}
    flags = [key.replace("_", "-") + ("" if value is True else f"={value}") for key, value in changed.items()]
    older = ", format 1" if curve.format_version == 1 else ""
    return f"{' '.join([name, *flags])}, {curve.args['total_timesteps'] / 1e6:g}M{older}"


def methods(curves: list[Curve]) -> list[Method]:
    groups = defaultdict(list)
    for curve in sorted(curves, key=lambda curve: (curve.args["seed"], curve.id)):
        groups[json.dumps([curve.script, curve.hashes, settings(curve)], sort_keys=True)].append(curve)
    names, found = [description(runs[0]) for runs in groups.values()], []
    for name, runs in zip(names, groups.values(), strict=True):
        if names.count(name) > 1:
            name += f" (version {'/'.join(digest[:7] for digest in runs[0].hashes.values() if digest)})"
        found.append(method := Method(name))
        for curve in runs:
            env_id = curve.args["env_id"]
            if not curve.finished:
                reason = f"unfinished, at {curve.steps:,} steps" if curve.points or not curve.steps else "no game ended"
                method.left_out.append((curve, reason))
            elif any(other.args["seed"] == curve.args["seed"] for other in method.runs.get(env_id, [])):
                method.left_out.append((curve, "a repeat of another run"))
            else:
                method.runs.setdefault(env_id, []).append(curve)
    return sorted(found, key=lambda method: method.name)
