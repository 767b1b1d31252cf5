"""The end of a run: its score, its cost, a plot of its curve, and what to type next."""

import json
import os
import shlex
import sys
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from preference_rl import HERE, ROOT


def short(path: Path) -> str:
    """Relative to the working folder, if it lies in it."""
    path = path.resolve()
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def watch_command(run: Any) -> str:
    tool = ["preference-rl-watch"] if ROOT == HERE else ["python", short(ROOT / "tools/watch.py")]
    return shlex.join([*tool, str(run.dir)])


def resume_command(run: Any) -> str:
    script = Path(sys.modules[type(run.args).__module__].__file__ or "")
    installed = ROOT == HERE and script.parent == HERE.parent
    program = [script.stem.replace("_", "-")] if installed else ["python", short(script)]
    return shlex.join([*program, "--resume", "--run-dir", str(run.dir)])


def logged(run: Any) -> list[dict]:
    """The lines of metrics.jsonl that are whole."""
    lines = (run.dir / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines if line.endswith("}") and line.count("{") == 1]


def plot(lines: list[dict], title: str) -> bytes:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(8, 3), layout="constrained")
    steps = np.array([line["global_step"] for line in lines]) / 1e6
    for axes, name, label in zip(figure.subplots(1, 2), ("return", "length"), ("score", "length"), strict=True):
        axes.plot(steps, [line.get(f"charts/episodic_{name}", np.nan) for line in lines])
        axes.set(xlabel="million steps", ylabel=f"{label}, last 100 games")
        axes.grid(alpha=0.3)
    figure.suptitle(title, parse_math=False)
    figure.savefig(picture := BytesIO(), format="png", dpi=100)
    return picture.getvalue()


def announce(script: Any, run: Any) -> None:
    lines = logged(run)
    if not lines:
        return
    args = run.args
    script.write(run.dir / "curve.png", plot(lines, f"{args.env_id}, {args.exp_name or args.algorithm}"))
    scores = [score for score, _, _ in run.state["recent"]]
    score = f"{np.mean(scores):.1f}, the mean of the last {len(scores)} games" if scores else "no game has ended"
    print(f"score after {run.step:,} steps: {score}")
    if "questions" in run.state["kept"]:
        print(f"questions asked: {run.state['kept']['questions']:,}")
    print(f"folder: {run.dir}, with the curve in curve.png")
    print(f"next: {watch_command(run) if run.progress >= 1 else resume_command(run)}")
