"""The tables and the figure of docs/theory.md, written to benchmark/results.

python -m benchmark.theory table    regret, stuck runs and coverage on ring, menu and doors
python -m benchmark.theory safety   how often the default keeps the best policy, on instances that it was not tuned on
python -m benchmark.theory hard     the worst regret on the hard family at the theory's radii, by rounds and dimension
python -m benchmark.theory figure   draw what `hard` stored
"""

import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure

import preference_ucb_theory as theory

RESULTS = Path(__file__).parent / "results"
FAMILIES = [("hard", 1.0)]  # and the scale of the radii
ROUNDS = 16_000


def save(name: str, rows: Iterable[dict[str, Any]]) -> None:
    rounded = [{key: round(x, 5) if isinstance(x, float) else x for key, x in row.items()} for row in rows]
    with open(RESULTS / name, "w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rounded for key in row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rounded)


def row(settings: dict[str, Any]) -> dict[str, Any]:
    args = theory.checked(theory.Args(**settings))
    summary, _ = theory.report(args, theory.load_instance(args))
    named = {name: getattr(args, name) for name in ("instance", "algorithm", "link", "scale", "num_seeds")}
    return named | settings | {name: x for name, x in summary.items() if not name.endswith("_policy")}


def table_rows() -> Iterator[dict[str, Any]]:
    relatives = [{"algorithm": name} for name in ("pbop", "pbop-plus", "once", "reduction", "finite")]
    learners: list[dict[str, Any]] = [*relatives, {"link": "logistic"}]
    settings = learners + [{"algorithm": name} for name in theory.BASELINES]
    settings += [{"scale": 1.0}]
    for instance, setting in itertools.product(("ring", "menu", "doors"), settings):
        yield row({"instance": instance} | setting)


def safety_rows() -> Iterator[dict[str, Any]]:
    for family, size in itertools.product(("hard", "hard-transition", "random"), range(2, 6)):
        yield row({"instance": family, "dimension": size})
    for number, (states, actions, horizon) in enumerate(2 * [(1, 2, 1), (1, 5, 1), (2, 2, 2), (2, 3, 2), (4, 2, 2)], 2):
        yield row(dict(instance="random", states=states, actions=actions, horizon=horizon, instance_seed=number))
    for algorithm in "pbop-plus", "once", "reduction", "finite":
        yield row({"instance": "hard", "algorithm": algorithm})
    yield row({"instance": "hard", "link": "logistic"})


def hard_rows() -> Iterator[dict[str, Any]]:
    for (family, scale), d, halvings in itertools.product(FAMILIES, range(1, 6), range(6)):
        gap = 1 / (4 * d) / 2**halvings
        args = theory.checked(theory.Args(family, scale=scale, dimension=d, gap=gap, episodes=ROUNDS, num_seeds=20))
        curves = theory.report(args, theory.load_instance(args))[1]["pbop"]
        at = {
            f"regret_{k}": curves["mean_regret"][curves["round"] == k].item()
            for k in (400, 800, 2000, 4000, 8000, ROUNDS)
        }
        yield {"family": f"{family}, scale {scale:g}", "dimension": d, "gap": gap} | at


def table() -> None:
    save("theory.csv", table_rows())


def safety() -> None:
    save("theory_safety.csv", safety_rows())


def hard() -> None:
    save("theory_hard.csv", hard_rows())
    figure()


def figure() -> None:
    with open(RESULTS / "theory_hard.csv") as file:
        rows = list(csv.DictReader(file))
    k = np.array([int(name.removeprefix("regret_")) for name in rows[0] if name.startswith("regret_")])
    d = np.unique([int(row["dimension"]) for row in rows])
    picture = Figure(figsize=(10, 4.6), layout="constrained")
    by_rounds, by_dimension = picture.subplots(1, 2, sharey=True)
    for colour, family in enumerate(dict.fromkeys(row["family"] for row in rows)):
        regret = np.array([[float(row[f"regret_{n}"]) for n in k] for row in rows if row["family"] == family])
        worst = regret.reshape(len(d), -1, len(k)).max(1)  # a lower bound is about the worst instance of a family
        for axes, x, y in (by_rounds, k, worst[2]), (by_dimension, d, worst[:, -1]):
            slope = np.polyfit(np.log(x), np.log(y), 1)[0]
            axes.loglog(x, y, f"C{colour}o-", label=f"{family}: slope {slope:.2f}")
        if colour == 0:
            rate = worst[2, 0] * np.sqrt(k / k[0])
            by_rounds.plot(k, rate * np.log(k) / np.log(k[0]), "k--", label="upper bound's rate, √K log K")
            by_rounds.plot(k, rate, "k:", label="lower bound's rate, √K")
            by_dimension.plot(d, worst[0, -1] * d, "k:", label="both bounds' rate, d")
    by_rounds.set(xlabel=f"rounds K, at d = {d[2]}", ylabel="mean regret at the worst gap")
    by_dimension.set(xlabel=f"dimension d, at K = {k[-1]:,}")
    for axes, x in (by_rounds, k), (by_dimension, d):
        axes.set_xticks(x, [f"{n:,}" for n in x])
        axes.set_xticks([], minor=True)
        axes.legend(fontsize="small")
    picture.savefig(RESULTS / "theory_hard.png", dpi=100)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"table": table, "safety": safety, "hard": hard, "figure": figure})
