"""A run in small form: its settings, its learning curve and its evaluations."""

import csv
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from preference_rl import migrate
from preference_rl.commands import RunError, as_run_error, replace_file

POINTS = 100
WINDOW = 100  # games
INCIDENTAL = "run_dir resume device num_threads compile track wandb_project_name wandb_entity".split()


@dataclass
class Curve:
    id: str  # W&B's too
    algorithm: str
    script: str
    hashes: dict[str, str | None]
    args: dict[str, Any]  # those of the last start that trained
    steps: int  # reached
    questions: int | None
    minutes_judged: float | None  # of play, in the questions that labels.jsonl holds
    points: list[list[float]]  # step, seconds, and the mean score and length of the last 100 games
    evaluation: dict[str, Any] | None  # the latest of the last checkpoint
    format_version: int = 1  # of the release that started the run
    earlier: list[dict[str, Any]] = field(default_factory=list)  # what differed before a resume, and `until` which step

    def __post_init__(self) -> None:
        self.script = Path(self.script).name
        self.args = portable(self.args)

    @property
    def finished(self) -> bool:
        return self.steps >= self.args["total_timesteps"] and bool(self.points)

    @property
    def recipe(self) -> str:
        return json.dumps([self.script, self.hashes, self.args, self.earlier], sort_keys=True)


def portable(value: Any) -> Any:
    """Settings without those that change no result, and without this machine's folders. Hashes tell files apart."""
    if isinstance(value, dict):
        return {name: portable(x) for name, x in value.items() if name not in INCIDENTAL}
    if isinstance(value, list):
        return [portable(x) for x in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def whole_lines(path: Path) -> Iterator[str]:
    """A run that is still going may be in the middle of the last."""
    if path.exists():
        with open(path, encoding="utf-8-sig") as file:
            yield from (line for line in file if line.endswith("\n") and line.strip())


def columns(path: Path, *names: str) -> list[list[Any]]:
    """Of a JSON Lines file. What a line lacks is None."""
    with as_run_error(path):
        return [list(map(json.loads(line).get, names)) for line in whole_lines(path)]


def finished_games(run: Path) -> np.ndarray:
    """Checked against the means that the run logged, since a file that lost its end still looks whole."""
    logged = columns(run / "metrics.jsonl", "global_step", "charts/episodic_return", "charts/episodic_length")
    with as_run_error(run / "episodes.csv"):
        rows = csv.DictReader(whole_lines(run / "episodes.csv"))
        games = np.array([[float(row[name]) for name in ("step", "seconds", "score", "length")] for row in rows])
        games = games.reshape(-1, 4)
        for step, *means in logged:
            last = games[: games[:, 0].searchsorted(step, "right")][-WINDOW:, 2:]
            if None not in means and not (len(last) and np.allclose(last.mean(0), means, rtol=2e-6, atol=1e-3)):
                raise ValueError(f"it lacks games that metrics.jsonl had counted by step {step:,.0f}")
    return games


def points(games: np.ndarray, total: int) -> list[list[float]]:
    step, seconds, score, length = games.T
    found = []
    for mark in sorted({round(total * (i + 1) / POINTS) for i in range(POINTS)}):
        end = len(step) if mark == total else step.searchsorted(mark, "right")
        if end:
            last = slice(max(0, end - WINDOW), end)
            found.append([mark, round(seconds[end - 1]), round(score[last].mean(), 2), round(length[last].mean())])
    return found


def minutes_judged(run: Path) -> float | None:
    lengths = {game: length for game, length in columns(run / "games.jsonl", "game", "length")}
    pairs = columns(run / "labels.jsonl", "a", "b")
    with as_run_error(f"{run / 'games.jsonl'} lacks a game of labels.jsonl"):
        return round(sum(lengths[a] + lengths[b] for a, b in pairs) / 15 / 60, 1) if pairs else None


def history(starts: list[dict], steps: int) -> tuple[dict, list[dict]]:
    """The last start that trained, and how each earlier one that trained differed from it."""
    ends = [start["step"] for start in starts[1:]] + [steps]
    *earlier, (last, _) = [(x, end) for x, end in zip(starts, ends, strict=True) if end > x["step"]] or [
        (starts[-1], 0)
    ]
    now = portable(last["args"])
    phases: list[dict] = []
    for start, end in [*earlier, (last, 0)]:
        differed = {name: x for name, x in portable(start["args"]).items() if x != now.get(name, x)}
        differed |= {f"{name}_hash": x for name, x in start["hashes"].items() if x != last["hashes"].get(name)}
        for name in "exp_name", "labels_from":  # a name, and folders that may have moved: see `borrowed_answers`
            differed.pop(name, None)
        if phases and phases[-1] == differed | {"until": phases[-1]["until"]}:
            phases.pop()
        phases.append(differed | {"until": end})
    return last, phases[:-1]


def borrowed_answers(run: Path) -> dict[str, str]:
    path = run / "borrowed/labels.jsonl"
    return {"answers": hashlib.sha256(path.read_bytes()).hexdigest()} if path.exists() else {}


def from_folder(run: Path, config: dict) -> Curve:
    logged = columns(run / "metrics.jsonl", "global_step", "elo/questions", "reward/questions")
    steps, *counts = logged[-1] if logged else [0]
    starts = config.get("starts") or [migrate.first_start(config)]
    last, earlier = history(starts, steps)
    args = last["args"]
    if steps >= args["total_timesteps"] + args["num_envs"] * args["num_steps"]:
        raise RunError(f"{run / 'config.json'}: a resume rewrote it, since the run's {steps:,} steps pass its length")
    with as_run_error(run / "evaluations.jsonl"):
        evaluations = [e for e in map(json.loads, whole_lines(run / "evaluations.jsonl")) if e["step"] == steps]
    return Curve(
        id=config["id"],
        algorithm=config["algorithm"],
        script=config["script"],
        hashes=last["hashes"] | borrowed_answers(run),
        args=args,
        steps=steps,
        questions=next((int(count) for count in counts if count is not None), None),
        minutes_judged=minutes_judged(run),
        points=[point for point in points(finished_games(run), args["total_timesteps"]) if point[0] <= steps],
        evaluation=evaluations[-1] if evaluations else None,
        format_version=last.get("format_version", config["format_version"]),
        earlier=earlier,
    )


def read(file: Path) -> Curve | None:
    with as_run_error(file):
        record = json.loads(file.read_bytes())
        if file.name == "config.json" and "env_id" not in record.get("args", {}):  # PbOP's, or another program's
            return None
        if record.get("format_version", 1) > migrate.LATEST:
            raise ValueError("a later release wrote it")
        if file.name == "config.json":
            return from_folder(file.parent, record)
        curve = Curve(**record)
        if curve.format_version < 3:  # name its judge as its folder would
            curve.hashes = migrate.first_start(record | {"format_version": 1})["hashes"]
        return curve


def load(paths: list[Path], damaged: list[str] | None = None) -> list[Curve]:
    """Run folders and stored curves, at any depth. What cannot be read is added to `damaged`, and stops no other.

    A run that is found twice counts once, at its furthest; a copy that was then trained differently is another run.
    """
    curves: list[Curve] = []
    damaged = [] if damaged is None else damaged
    for path in paths:
        before = len(curves) + len(damaged)
        for file in [path] if path.is_file() else sorted([*path.rglob("config.json"), *path.rglob("*.curve.json")]):
            try:
                curves += filter(None, [read(file)])
            except RunError as error:
                damaged.append(str(error))
        if len(curves) + len(damaged) == before:
            raise RunError(f"no Atari runs or stored curves in {path}")
    if damaged and not curves:
        raise RunError("; ".join(damaged))
    curves.sort(key=lambda curve: (curve.steps, bool(curve.evaluation)))
    return list({(curve.id, curve.recipe): curve for curve in curves}.values())


def store(curve: Curve, folder: Path) -> None:
    tag = curve.id[:8] + (f"-{hashlib.sha256(curve.recipe.encode()).hexdigest()[:4]}" if curve.earlier else "")
    name = f"{curve.args['env_id']}__{curve.algorithm}__{curve.args['seed']}__{tag}.curve.json"
    record = asdict(curve)
    if curve.format_version < 3:  # as those releases wrote it
        record["hashes"]["judge"] = record["hashes"]["judge"].rpartition(":")[0] or None
    fields = ",\n".join(f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in record.items())
    replace_file(folder / Path(name).name, f"{{{fields}}}\n".encode())
