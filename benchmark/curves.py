"""Learning curves of Atari runs, small enough to commit.

    python -m benchmark.curves benchmark/results/errl_pong.csv runs/a runs/b

stores the runs' curves in the CSV file and draws them beside it. With no runs, it draws what the file holds.
"""

import csv
import json
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

EVERY = 50_000
WINDOW = 100


def curve(run: Path) -> list[list[object]]:
    """The mean score and length of the last 100 games, at every 50,000th step and at the last game."""
    config = json.loads((run / "config.json").read_text())
    args = config["args"]
    method = args.get("method") or f"{config['algorithm']} {args.get('reward', '')}".strip()
    name = f"{method}, {args['env_id']} from {args['obs']}{', score hidden' * args['hide_score']}, seed {args['seed']}"
    step, seconds, score, length = np.loadtxt(run / "episodes.csv", delimiter=",", skiprows=1, ndmin=2).T[:4]
    rows: list[list[object]] = []
    for mark in [*range(EVERY, int(step[-1]), EVERY), int(step[-1])]:
        if len(last := np.flatnonzero(step <= mark)[-WINDOW:]):
            rows.append([name, mark, round(seconds[last[-1]]), score[last].mean().round(2), round(length[last].mean())])
    return rows


def main(table: Path, runs: list[Path] = [], /) -> None:  # noqa: B006
    if rows := [row for run in runs for row in curve(run)]:
        with open(table, "w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([["run", "step", "seconds", "score", "length"], *rows])
    with open(table) as file:
        points = list(csv.DictReader(file))
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "million steps", "ylabel": f"score, last {WINDOW} games"})
    for name in dict.fromkeys(point["run"] for point in points):
        x, y = np.array([(point["step"], point["score"]) for point in points if point["run"] == name], float).T
        axes.plot(x / 1e6, y, label=name)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(table.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
