"""Final score against what the judge was asked: questions, and minutes of play.

python benchmark/budget_figure.py runs/sweeps --env-id Pong-v5 --out runs/budgets.png
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl import curves
from preference_rl.commands import RunError, as_run_error, command
from preference_rl.groups import Method, methods

PANELS = {"questions": "questions asked", "minutes_judged": "minutes of play in them"}


def draw(found: list[Method], env_id: str) -> Figure:
    """A line for each method, through its mean at each budget, and a dot for each seed."""
    lines = defaultdict(list)
    for method in found:
        if (runs := method.runs.get(env_id)) and all(run.questions for run in runs):
            lines[re.sub(r" label-budget=\d+| \(version .*\)", "", method.name)].append(runs)
    if not lines:
        raise RunError(f"no finished run on {env_id} asked a question: check --env-id and --only")
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (cost, label) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        axes.set(title=env_id, xlabel=label, ylabel=f"score, last {curves.WINDOW} games", xscale="log")
        axes.grid(alpha=0.3)
        for name, budgets in sorted(lines.items()):
            # Without a budget no game is stored, so the minutes are unknown: nan, which is not drawn.
            seeds = [np.array([(getattr(run, cost), run.points[-1][2]) for run in runs], float) for runs in budgets]
            means = np.array([points.mean(0) for points in seeds])
            (line,) = axes.plot(*means[means[:, 0].argsort()].T, "o-", label=name.replace("$", r"\$"))
            axes.scatter(*np.concatenate(seeds).T, s=10, color=line.get_color(), alpha=0.6)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    return figure


def main(paths: list[Path], /, env_id: str = "Pong-v5", out: Path = Path("runs/budgets.png"), only: str = "") -> None:
    """Draw score against budget.

    Args:
        paths: run folders, stored curves, or folders that hold them
        env_id: the game
        out: the figure's path
        only: keep the methods whose name in the report matches this regular expression
    """
    damaged: list[str] = []
    found = methods(curves.load(paths, damaged))
    for cause in damaged:
        print(f"left out: {cause}", file=sys.stderr)
    with as_run_error("--only"):
        found = [method for method in found if re.search(only, method.name)]
    figure = draw(found, env_id)
    with as_run_error(f"cannot write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=100)
    print(f"wrote {out}")


if __name__ == "__main__":
    command(main)
