"""The report, on run folders whose scores are known."""

import json
import os
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from toy import prefers, resume, stop_after

import errl_ppo_atari as errl
from benchmark import budget_figure, report
from preference_rl import curves, groups
from preference_rl.commands import RunError
from preference_rl.intervals import interquartile_mean, mean_and_interval

ROOT = Path(errl.__file__).parent


def run(score, seed, steps=200_000, script="errl_ppo_atari.py", digest="aaaaaaaa", **changes):
    """200 games, of which the last 100 have this mean score."""
    (folder := Path("runs", name := os.urandom(8).hex())).mkdir(parents=True)
    args = errl.checked(errl.Args(seed=seed, total_timesteps=200_000, run_dir=str(folder), num_threads=seed, **changes))
    config = {"id": name, "algorithm": "errl", "script": script, "hashes": {"script": digest}, "args": asdict(args)}
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 2}))
    games = [f"{1000 * i},{i},{score + i - 150.5},{10 * seed},0\n" for i in range(1, steps // 1000 + 1)]
    (folder / "episodes.csv").write_text("step,seconds,score,length,cut\n" + "".join(games) + "2000")
    (folder / "metrics.jsonl").write_text(json.dumps({"global_step": steps, "elo/questions": 1000 * seed}) + '\n{"gl')
    return folder


def rows(**options):
    report.main([Path("runs")], Path("out"), **options)
    return [line.strip("| ").split(" | ") for line in Path("out.md").read_text().splitlines() if "-v5" in line]


def test_intervals_match_worked_values():
    assert mean_and_interval([1, 2, 6]) == pytest.approx((3, 4.303 * 7**0.5 / 3**0.5), abs=1e-3)
    assert interquartile_mean([[-99, 1, 2, 3], [0, 4, 5, 99]])[0] == 2.5
    assert interquartile_mean([[0, 0], [1, 1]]) == (0.5, 0.5, 0.5)  # each game is resampled on its own
    assert interquartile_mean([[0, 1]]) == (0.5, 0, 1)


def test_final_scores_and_the_interquartile_mean_over_games():
    for seed, score in (1, 14.6), (2, -20.7):
        run(score, seed)
        run(30.5 + (seed - 1) * 28.8, seed, env_id="Breakout-v5")
    breakout, pong, mean = rows()
    assert breakout == ["Breakout-v5", "errl, 0.2M", "44.9 ± 183.0", "15 ± 64", "1: 30.5, 2: 59.3", "1,500"]
    assert mean == ["errl, 0.2M", "1.00", "0.50 to 1.50", "4", "Breakout-v5, Pong-v5"]  # of 0, 1, 1 and 2
    assert Path("out.md").read_text().count("last 100 training games, cut at 5,000 steps, no sticky actions") == 2
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_other_settings_forks_repeats_and_unfinished_runs_are_never_averaged_in():
    run(1, 1), run(1, 1), run(50, 2, steps=120_000)
    (
        run(2, 2, eta=0.1),
        run(3, 2, digest="bbbbbbbb"),
        run(4, 2, script="my|fork<b>$x^$.py"),
        run(5, 2, sticky_actions=True),
    )
    table = rows()
    names = {row[2]: row[1] for row in table if row[-1] in ("1,000", "2,000")}
    assert names["1.0"] != names["3.0"] and {score: name.split(" (version ")[0] for score, name in names.items()} == {
        "1.0": "errl, 0.2M",
        "2.0": "errl eta=0.1, 0.2M",
        "3.0": "errl, 0.2M",
        "4.0": r"my\|fork\<b\>\$x^\$, 0.2M",
        "5.0": "errl sticky-actions, 0.2M",
    }
    assert [row[2:] for row in table[-2:]] == [["1", "a repeat of another run"], ["2", "unfinished, at 120,000 steps"]]
    assert Path("out.md").read_text().count("## Final scores") == 2
    assert len(rows(only="eta=")) == 2


def test_fresh_scores_come_from_an_evaluation_of_the_last_checkpoint():
    evaluation = {"scores": [7, 9], "lengths": [5, 5], "max_episode_steps": 27_000, "sticky_actions": True}
    for seed, step in (1, 200_000), (2, 100_000):
        (run(1, seed) / "evaluations.jsonl").write_text(json.dumps(evaluation | {"step": step}) + "\n")
    final, _, left_out = rows(fresh=True)
    assert final[2:5] == ["8.0", "5", "1: 8.0"] and left_out[3].startswith("not evaluated")
    assert "2 fresh games of each run's last checkpoint, cut at 27,000 steps, with sticky" in Path("out.md").read_text()


def test_stored_curves_give_the_same_report_and_count_once_beside_their_runs():
    folders = run(1, 1), run(3, 2)
    before, picture = rows(store=Path("runs/kept")), Path("out.png").read_bytes()
    assert rows() == before
    for folder in folders:
        shutil.rmtree(folder)
    assert rows() == before and Path("out.png").read_bytes() == picture
    curve = min(curves.load([Path("runs")]), key=lambda curve: curve.args["seed"])
    assert curve.points[24] == [50_000, 50, 1 + 25.5 - 150.5, 10] and len(curve.points) == 100


def test_the_wandb_report_has_each_games_panels_over_exactly_the_runs_averaged():
    kept, cut = [run(1, 1), run(3, 2)], run(9, 3, steps=1000)
    found = groups.methods(curves.load([Path("runs")]))
    model = report.wandb_report(found, "the table", "project", "team")._to_model()
    (grid,) = (
        block
        for block in json.loads(model.model_dump_json(by_alias=True))["spec"]["blocks"]
        if block["type"] == "panel-grid"
    )
    (runs,) = grid["metadata"]["runSets"]
    (condition,) = runs["filters"]["filters"]
    assert (condition["key"]["name"], condition["op"]) == ("name", "IN")  # W&B's own word for a run's id
    assert condition["value"] == [folder.name for folder in kept] and cut.name not in str(grid)
    assert "charts/episodic_return" in str(grid) and "charts/episodic_length" in str(grid)


def test_publishing_sends_the_report_to_the_project(monkeypatch, capsys):
    sent = []

    def execute(_, variables):
        sent.append(variables)
        return {"upsertView": {"view": {"id": "abc", "spec": variables["spec"]}}}

    run(1, 1), run(3, 2)
    api = Mock(default_entity="team", **{"projects.return_value": []})
    api._service_api = Mock(execute_graphql=execute, app_url="https://wandb.invalid/")
    monkeypatch.setattr("wandb.Api", lambda *_, **__: api)
    rows(track=True, wandb_entity="team", wandb_project_name="project")
    assert (sent[-1]["entityName"], sent[-1]["projectName"]) == ("team", "project")
    assert "charts/episodic_return" in sent[-1]["spec"] and "wandb.invalid/team/project/" in capsys.readouterr().out


def test_an_exp_name_is_the_methods_name_and_never_joins_unlike_runs():
    run(1, 1, exp_name="hot", eta=0.1), run(3, 2, exp_name="hot", eta=0.1)
    assert rows()[0][1:3] == ["hot, 0.2M", "2.0 ± 12.7"]
    run(5, 3, exp_name="hot", eta=0.2)
    assert [row[1] for row in rows()[:2]] == ["hot eta=0.1, 0.2M", "hot eta=0.2, 0.2M"]


def seeds_by_name():
    found = groups.methods(curves.load([Path("runs")]))
    names = (
        re.sub(r" (num-envs|ent-coef|rating-|replay-|num-|judge=score(?=.*M))\S*?(?=[ ,])", "", x.name) for x in found
    )
    return {name: [run.args["seed"] for run in x.runs.get("Pong-v5", [])] for name, x in zip(names, found, strict=True)}


def test_a_run_is_credited_with_what_it_really_did(toy, monkeypatch):
    for seed in 1, 2, 3, 4, 5:
        if seed in (2, 5):
            stop_after(monkeypatch, errl, 2)
        errl.train(toy(run_dir=f"runs/{seed}", seed=seed, total_timesteps=1024 if seed == 4 else 2048))
        errl.STOP.signals.clear()
    resume(errl, "--num-threads", "2", run="runs/2")  # only stopped
    resume(errl, "--judge", "aggressive", "--total-timesteps", "1024", run="runs/3")  # trains nothing
    resume(errl, "--total-timesteps", "2048", run="runs/4")
    resume(errl, "--judge", "reward", run="runs/5")
    shutil.copytree("runs/1", "runs/copy")
    shutil.copytree("runs/1", "runs/longer")
    resume(errl, "--total-timesteps", "2560", run="runs/longer")
    assert seeds_by_name() == {
        "errl, 0.002048M": [1, 2, 3],
        "errl, 0.002048M (until step 1,024: total-timesteps=1024)": [4],
        "errl judge=reward, 0.002048M (until step 1,024: judge=score another-judge)": [5],
        "errl, 0.00256M (until step 2,048: total-timesteps=2048)": [1],
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episodes.csv", "config.json", "metrics.jsonl", "games.jsonl"])
def test_a_damaged_run_is_named_by_its_file_and_stops_no_other_and_no_path_is_published(toy, name):
    judge = prefers("lambda g: g.score")
    errl.train(toy(run_dir="lender", label_budget=5, total_timesteps=512))
    for seed in 1, 2:
        errl.train(toy(run_dir=f"runs/{seed}", seed=seed, judge=judge, labels_from=["lender"], label_budget=9))
    text = Path("runs/2", name).read_text().splitlines(keepends=True)
    Path("runs/2", name).write_text("".join(text[:-3]) + "{oops\n" * (name == "metrics.jsonl"))
    report.main([Path("runs").resolve()], Path("out"), store=Path("kept"))
    page, (stored,) = Path("out.md").read_text(), Path("kept").iterdir()
    assert f"| 2/{name}" in page and "| 1: " in page and "2: " not in page.split("Damaged")[0]
    assert os.getcwd() not in page.replace("\\", "") + stored.read_text() and "labels-from=lender" in page


def test_no_runs_or_a_damaged_one_is_named():
    with pytest.raises(RunError, match="no Atari runs or stored curves in runs"):
        rows()
    (folder := run(1, 1)).joinpath("episodes.csv").write_text("step,seconds,score,length\n1,2,many,4\n")
    with pytest.raises(RunError, match=f"{folder}/episodes.csv.*many"):
        rows()


def test_the_committed_curves_open_and_are_finite():
    stored = curves.load([ROOT / "benchmark/results/curves"])
    assert all(np.isfinite(curve.points).all() for curve in stored) and groups.methods(stored)


def test_a_curve_that_format_1_stored_still_opens():
    (curve,) = curves.load([ROOT / "tests/data/format1/pbrl.curve.json"])
    assert groups.description(curve) == "pbrl label-budget=100, 5M, format 1"
    assert curve.questions == 100 and round(curve.points[-1][2], 1) == 20.7


def test_the_budget_figure_joins_a_methods_budgets_in_order_and_keeps_other_settings_apart():
    run(10, 1, label_budget=3000), run(20, 3, label_budget=3000)  # a run asks 1,000 questions for each unit of its seed
    run(-5, 1, label_budget=900), run(21, 9), run(3, 4, eta=0.1), run(99, 5, steps=150_000)
    found = groups.methods(curves.load([Path("runs")]))
    lines = {
        line.get_label(): line.get_xydata().tolist() for line in budget_figure.draw(found, "Pong-v5").axes[0].lines
    }
    assert lines == {"errl, 0.2M": [[1000, -5], [2000, 15], [9000, 21]], "errl eta=0.1, 0.2M": [[4000, 3]]}
    with pytest.raises(RunError, match="no finished run on Breakout-v5 asked a question"):
        budget_figure.main([Path("runs")], "Breakout-v5")


def test_the_budget_figure_counts_both_games_of_each_question_in_minutes():
    folder = run(7, 1, label_budget=2)
    (folder / "games.jsonl").write_text('{"game": 1, "length": 900}\n{"game": 2, "length": 1800}\n')
    (folder / "labels.jsonl").write_text('{"a": 1, "b": 2}\n{"a": 2, "b": 1}\n')
    figure = budget_figure.draw(groups.methods(curves.load([folder])), "Pong-v5")
    assert figure.axes[1].lines[0].get_xydata().tolist() == [[6, 7]]  # 900 steps are a minute
    budget_figure.main([folder], out=Path("new folder/budgets.png"))
    assert Path("new folder/budgets.png").read_bytes().startswith(b"\x89PNG")
