"""Which runs may be averaged, and what to call them."""

import hashlib
import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from preference_rl import migrate
from preference_rl.curves import Curve
from preference_rl.runs import SCRIPTS, load_script

UNSAID = "env_id", "seed", "total_timesteps", "exp_name"


@dataclass
class Method:
    """One version of one script with one set of settings. Its runs differ in game and seed alone."""

    name: str
    runs: dict[str, list[Curve]] = field(default_factory=dict)  # finished, by game
    left_out: list[tuple[Curve, str]] = field(default_factory=list)  # with the reason


@cache
def shipped(algorithm: str) -> Any:
    return load_script(SCRIPTS[algorithm])


def usual_judge(curve: Curve) -> str:
    return shipped("errl").PAPER_JUDGES.get(curve.args["env_id"], "score")


def settings(curve: Curve) -> dict[str, Any]:
    args = {name: value for name, value in curve.args.items() if name not in ("env_id", "seed")}
    if args.get("judge") == usual_judge(curve):
        args["judge"] = "auto"
    return args


def versions(curve: Curve) -> list[str]:
    """The hashes of its script, its judge's code and its borrowed answers. A built-in judge has only a name."""
    return [x for name, x in sorted(curve.hashes.items()) if x and x != curve.args.get(name, "score")]


def defaults_of(curve: Curve) -> dict[str, Any]:
    """Those of the shipped script whose settings are most like the run's, which for a fork is its parent."""
    parent = min(SCRIPTS, key=lambda name: len(asdict(shipped(name).Args()).keys() ^ curve.args.keys()))
    args = shipped(parent).Args
    defaults: dict[str, Any] = asdict(args()) | {"labels_from": []}
    for (name, value), preset in args.presets.items():
        if curve.args.get(name) == value:
            defaults |= preset
    if curve.format_version == 1:
        defaults |= migrate.defaults(parent, curve.args["obs"])
    return {name: value for name, value in defaults.items() if name not in ("method", "reward")}  # always worth saying


def flags(values: dict[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        value = "+".join(map(str, value)) if isinstance(value, list) else value
        flag = name.replace("_", "-")
        words.append(f"another-{flag[:-5]}" if name.endswith("_hash") else flag if value is True else f"{flag}={value}")
    return words


def description(curve: Curve, brief: bool = False) -> str:
    """The method, the flags that are not defaults, the length, and what a resume changed. In brief, a method that
    has an --exp-name goes without its flags."""
    name = curve.algorithm
    if name in SCRIPTS and curve.script != SCRIPTS[name].name:
        name = Path(curve.script).stem
    defaults = defaults_of(curve)
    changed = {k: v for k, v in settings(curve).items() if v != defaults.get(k) and k not in UNSAID}
    if curve.args.get("exp_name"):
        name = curve.args["exp_name"]
        changed = {} if brief else changed
    text = f"{' '.join([name, *flags(changed)])}, {curve.args['total_timesteps'] / 1e6:g}M"
    for phase in curve.earlier:
        differed = flags({name: value for name, value in phase.items() if name != "until"})
        text += f" (until step {phase['until']:,}: {' '.join(differed)})"
    return text + (", format 1" if curve.format_version == 1 else "")


def methods(curves: list[Curve]) -> list[Method]:
    groups = defaultdict(list)
    for curve in sorted(curves, key=lambda curve: (curve.args["seed"], curve.id)):
        groups[json.dumps([curve.script, versions(curve), settings(curve), curve.earlier], sort_keys=True)].append(
            curve
        )
    brief = [description(runs[0], brief=True) for runs in groups.values()]
    names = [description(runs[0], brief.count(name) == 1) for name, runs in zip(brief, groups.values(), strict=True)]
    found = []
    for name, (key, runs) in zip(names, groups.items(), strict=True):
        if names.count(name) > 1:
            name += f" (version {hashlib.sha256(key.encode()).hexdigest()[:7]})"
        method = Method(name)
        found.append(method)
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
