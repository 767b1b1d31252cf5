"""From run folders or stored curves to learning curves, a table of final scores, and interquartile means.

python benchmark/report.py runs/sweeps --out runs/report
"""

import csv
import math
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl import curves
from preference_rl.commands import RunError, as_run_error, command, replace_file
from preference_rl.groups import Method, description, methods
from preference_rl.intervals import interquartile_mean, mean_and_interval, protocol

PANELS = {"score": (2, "charts/episodic_return"), "length": (3, "charts/episodic_length")}  # in a point, and in W&B
with open(Path(__file__).with_name("human_scores.csv")) as file:
    RANDOM_AND_HUMAN = {row["env_id"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(file)}


def games_of(found: list[Method]) -> list[str]:
    unfinished = {curve.args["env_id"] for method in found for curve, _ in method.left_out}
    return sorted(unfinished.union(*(method.runs for method in found)))


def draw(found: list[Method], path: Path) -> None:
    """A row for each game. Thin lines are seeds, dashed ones are left out, and a band is the mean's 95% interval."""
    games, colours = games_of(found), [colormaps["tab20"](2 * i % 20 + i // 10 % 2) for i in range(len(found))]
    names = [textwrap.fill(method.name, 60).replace("$", r"\$") for method in found]
    legend_rows = math.ceil(len(found) / 2) * max(name.count("\n") + 1 for name in names)
    figure = Figure(figsize=(9, 2.9 * len(games) + 0.25 * legend_rows), layout="constrained")
    for game, row in zip(games, figure.subplots(len(games), 2, squeeze=False), strict=True):
        for axes, (name, (column, _)) in zip(row, PANELS.items(), strict=True):
            axes.set(title=game, xlabel="million steps", ylabel=f"{name}, last {curves.WINDOW} games")
            axes.grid(alpha=0.3)
            bands = []
            for method, colour in zip(found, colours, strict=True):
                runs = method.runs.get(game, [])
                for curve in runs + [curve for curve, _ in method.left_out if curve.args["env_id"] == game]:
                    x, y = np.reshape(curve.points, (-1, 4)).T[[0, column]]
                    axes.plot(x / 1e6, y, "-" if curve in runs else "--", color=colour, linewidth=0.6, alpha=0.7)
                if runs:
                    shared = np.array([curve.points[-min(len(run.points) for run in runs) :] for curve in runs])
                    x, (mean, margin) = shared[0, :, 0] / 1e6, mean_and_interval(shared[..., column])
                    axes.plot(x, mean, color=colour, linewidth=1.8)
                    bands.append((x, mean - margin, mean + margin, colour))
            axes.set_ylim(axes.get_ylim())  # two seeds make a band so wide that it would flatten the curves
            for x, low, high, colour in bands:
                axes.fill_between(x, low, high, color=colour, alpha=0.13, linewidth=0)
    lines = [Line2D([], [], color=colour) for colour in colours]
    figure.legend(lines, names, loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)


def escaped(text: object) -> str:
    return re.sub(r"([\\`*_|<>\[\]&~$!])", r"\\\1", " ".join(str(text).split()))


def table(header: str, rows: list[list[Any]]) -> str:
    lines = [header.split(", "), ["---"] * len(rows[0]), *([escaped(cell) for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_interval(values: list[float], digits: int) -> str:
    mean, margin = mean_and_interval(values)
    return f"{mean:.{digits}f}" + ("" if np.isnan(margin) else f" ± {margin:.{digits}f}")


def outcome(curve: curves.Curve, fresh: bool) -> tuple[str, float, float]:
    """The protocol, the score and the length."""
    if fresh and (e := curve.evaluation):
        games = f"{len(e['scores'])} fresh games of each run's last checkpoint"
        return protocol(games, e["max_episode_steps"], e["sticky_actions"]), np.mean(e["scores"]), np.mean(e["lengths"])
    rules = curve.args["max_episode_steps"], curve.args["sticky_actions"]
    return protocol(f"each run's last {curves.WINDOW} training games", *rules), curve.points[-1][2], curve.points[-1][3]


def portable(text: str) -> str:
    """A report is for sharing, so a path keeps only its run's folder and its file."""
    return re.sub(r"^/(?:[^:]*/)?([^/:]+/[^/:]+)", r"\1", text)


def summary(found: list[Method], fresh: bool) -> str:
    """A pair of tables for each protocol, so that no table mixes two."""
    results: dict[str, dict[str, dict[str, list[Any]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    notes = [(method.name, curve, reason) for method in found for curve, reason in method.left_out]
    for method in found:
        for game, runs in method.runs.items():
            for curve in runs:
                if fresh and not curve.evaluation:
                    notes.append((method.name, curve, "not evaluated: run tools/evaluate.py on it"))
                else:
                    rules, score, length = outcome(curve, fresh)
                    results[rules][method.name][game].append((score, length, curve))
    parts = []
    for rules, by_method in results.items():
        finals, means = [], []
        for name, by_game in by_method.items():
            normalised = {}
            for game, seeds in sorted(by_game.items()):
                scores, lengths, runs = map(list, zip(*seeds, strict=True))
                each = ", ".join(f"{run.args['seed']}: {score:.1f}" for score, _, run in seeds)
                cost: list[list[Any]] = [[run.questions for run in runs], [run.minutes_judged for run in runs]]
                costs = ["" if None in values else f"{np.mean(values):,.0f}" for values in cost]
                finals.append([game, name, with_interval(scores, 1), with_interval(lengths, 0), each, *costs])
                if game in RANDOM_AND_HUMAN:
                    random, human = RANDOM_AND_HUMAN[game]
                    normalised[game] = [(score - random) / (human - random) for score in scores]
            if normalised:
                mean, low, high = interquartile_mean(list(normalised.values()))
                interval = "needs 2 seeds of each game" if np.isnan(low) else f"{low:.2f} to {high:.2f}"
                means.append([name, f"{mean:.2f}", interval, sum(map(len, normalised.values())), ", ".join(normalised)])
        parts += [
            "## Final scores\n",
            table("Game, Method, Score, Length, By seed, Questions, Minutes judged", sorted(finals)),
        ]
        parts += [f"{rules} ± is a 95% Student interval over seeds.\n"]
        if means:
            parts += [
                "## Human-normalised scores\n",
                table("Method, Interquartile mean, 95% interval, Runs, Games", means),
            ]
            parts += [f"{rules} Random play is 0 and a human tester 1. Compare only rows with the same games.\n"]
    if notes:
        rows = [[curve.args["env_id"], name, curve.args["seed"], reason] for name, curve, reason in notes]
        parts += ["## Left out\n", table("Game, Method, Seed, Why", rows)]
    return "\n".join(parts)


def wandb_report(found: list[Method], text: str, project: str, entity: str) -> Any:
    """The same panels, with one set of runs for each method, chosen by id."""
    import wandb_workspaces.reports.v2 as wr

    blocks: list[Any] = [wr.MarkdownBlock(text)]
    for game in games_of(found):
        sets = [
            wr.Runset(
                name=method.name, filters=f"Metric('ID') in {[run.id for run in runs]}", groupby=["config.env_id"]
            )
            for method in found
            if (runs := method.runs.get(game))
        ]
        panels = [wr.LinePlot(name, "global_step", [y], groupby_rangefunc="stderr") for name, (_, y) in PANELS.items()]
        blocks += [wr.H2(game), wr.PanelGrid(runsets=sets, panels=panels)] if sets else []
    return wr.Report(project=project, entity=entity, title="Learning from preferences", blocks=blocks)


def main(
    paths: list[Path],
    /,
    out: Path = Path("runs/report"),
    only: str = "",
    fresh: bool = False,
    store: Path | None = None,
    track: bool = False,
    wandb_project_name: str = "preference-rl",
    wandb_entity: str = "",
) -> None:
    """Write OUT.md and OUT.png.

    Args:
        paths: run folders, stored curves, or folders that hold them
        out: the report's path, without its ending
        only: keep the runs whose "game method" matches this regular expression
        fresh: take final scores from tools/evaluate.py, not from the last training games
        store: also keep each run's curve in this folder, small enough to commit
        track: also publish a Weights & Biases report of the runs that were tracked
        wandb_project_name: the W&B project
        wandb_entity: the W&B team or user
    """
    if track and not wandb_entity:
        raise RunError("--track needs --wandb-entity")
    damaged: list[str] = []
    loaded = curves.load(paths, damaged)
    with as_run_error("--only"):
        loaded = [curve for curve in loaded if re.search(only, f"{curve.args['env_id']} {description(curve)}")]
    if not loaded:
        raise RunError("no runs: give their folders, and check --only")
    found = methods(loaded)
    text = summary(found, fresh)
    if damaged:
        text += "\n## Damaged, and left out\n\n" + table("File and cause", [[portable(cause)] for cause in damaged])
    print(text)
    page, figure = (out.with_name(out.name + ending) for ending in (".md", ".png"))
    with as_run_error(f"cannot write {figure}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        draw(found, figure)
    replace_file(page, f"![Learning curves]({quote(figure.name)})\n\n{text}".encode())
    print(f"wrote {page} and {figure}")
    if store:
        with as_run_error(f"cannot write {store}"):
            store.mkdir(parents=True, exist_ok=True)
        for curve in loaded:
            curves.store(curve, store)
    if track:
        with as_run_error("cannot publish the W&B report"):
            print(wandb_report(found, text, wandb_project_name, wandb_entity).save().url)


def console() -> None:
    command(main)


if __name__ == "__main__":
    console()
