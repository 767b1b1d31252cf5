"""A run in small form: its settings, its learning curve and its evaluations."""

import csv
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from errl_ppo_atari import FORMAT_VERSION, RunError, as_run_error, write

POINTS = 100
WINDOW = 100  # games
INCIDENTAL = "run_dir resume device num_threads compile track wandb_project_name wandb_entity".split()


@dataclass
class Curve:
    id: str  # W&B's too
    algorithm: str
    script: str
    hashes: dict[str, str | None]
    args: dict[str, Any]
    steps: int  # reached
    questions: int | None
    minutes_judged: float | None  # of play, in the questions that labels.jsonl holds
    points: list[list[float]]  # step, seconds, and the mean score and length of the last 100 games
    evaluation: dict[str, Any] | None  # the latest of the last checkpoint
    format_version: int = 1  # the run's

    @property
    def finished(self) -> bool:
        return self.steps >= self.args["total_timesteps"] and bool(self.points)


def whole_lines(path: Path) -> list[str]:
    """A run that is still going may be in the middle of the last."""
    return [line for line in path.read_text("utf-8-sig").split("\n")[:-1] if line.strip()] if path.exists() else []


def points(run: Path, total: int) -> list[list[float]]:
    names = "step", "seconds", "score", "length"
    games = [[float(row[name]) for name in names] for row in csv.DictReader(whole_lines(run / "episodes.csv"))]
    if not games:
        return []
    (step, seconds, score, length), found = np.array(games).T, []
    for mark in sorted({round(total * (i + 1) / POINTS) for i in range(POINTS)}):
        if end := len(step) if mark == total else step.searchsorted(mark, "right"):
            last = slice(max(0, end - WINDOW), end)
            found.append([mark, round(seconds[end - 1]), round(score[last].mean(), 2), round(length[last].mean())])
    return found


def minutes_judged(run: Path) -> float | None:
    lengths = {game["game"]: game["length"] for game in map(json.loads, whole_lines(run / "games.jsonl"))}
    labels = [json.loads(line) for line in whole_lines(run / "labels.jsonl")]
    return round(sum(lengths[label[side]] for label in labels for side in "ab") / 15 / 60, 1) if labels else None


def from_folder(run: Path) -> Curve:
    config = json.loads((run / "config.json").read_bytes())
    args = {name: value for name, value in config["args"].items() if name not in INCIDENTAL}
    if "judge" in args:  # the hash tells files apart, and a path would tie the curve to one machine
        args["judge"] = Path(args["judge"]).name
    last = json.loads(["{}", *whole_lines(run / "metrics.jsonl")][-1])
    steps, questions = last.get("global_step", 0), last.get("elo/questions", last.get("reward/questions"))
    evaluations = [e for e in map(json.loads, whole_lines(run / "evaluations.jsonl")) if e["step"] == steps]
    curve = [point for point in points(run, args["total_timesteps"]) if point[0] <= steps]
    made_by = config["id"], config["algorithm"], config["script"], config["hashes"]
    evaluation = evaluations[-1] if evaluations else None
    return Curve(*made_by, args, steps, questions, minutes_judged(run), curve, evaluation, config["format_version"])


def load(paths: list[Path]) -> list[Curve]:
    """Run folders and stored curves, at any depth. A run that is found twice counts once, at its furthest."""
    curves: list[Curve] = []
    for path in paths:
        found = [path] if path.is_file() else sorted([*path.rglob("config.json"), *path.rglob("*.curve.json")])
        before = len(curves)
        for file in found:
            with as_run_error(f"cannot read {file.parent if file.name == 'config.json' else file}"):
                record = json.loads(file.read_bytes())
                if record.get("format_version", 1) > FORMAT_VERSION:
                    raise ValueError("a later release wrote it")
                if file.name != "config.json":
                    curves.append(Curve(**record))
                elif "env_id" in record.get("args", {}):  # not PbOP's, nor another program's
                    curves.append(from_folder(file.parent))
        if len(curves) == before:
            raise RunError(f"no Atari runs or stored curves in {path}")
    return list({curve.id: curve for curve in sorted(curves, key=lambda curve: curve.steps)}.values())


def store(curve: Curve, folder: Path) -> None:
    name = f"{curve.args['env_id']}__{curve.algorithm}__{curve.args['seed']}__{curve.id[:8]}.curve.json"
    fields = ",\n".join(f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in asdict(curve).items())
    write(folder / name, f"{{{fields}}}\n")
