"""The command: what it writes, a user's instance, and bad input."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread
from pytest import approx

import preference_ucb_theory as theory
from preference_rl.theory import instances

EXAMPLE = (Path(theory.__file__).parent / "docs/instance.toml").read_text()


def refusal(monkeypatch, capsys, flags):
    monkeypatch.setattr(sys, "argv", ["theory", *flags.split()])
    with pytest.raises(SystemExit) as stopped:
        theory.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and not Path("runs").exists()
    return line


@pytest.mark.slow
def test_without_torch_it_writes_its_results_alone_and_tracks_offline():
    Path("alone.py").write_bytes(Path(theory.__file__).read_bytes())
    for name in "torch", "envpool":
        Path(f"{name}.py").write_text("raise ModuleNotFoundError")
    flags = "--instance doors --episodes 402 --num-seeds 5 --baselines --run-dir run --track".split()
    env = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": os.getcwd()}
    env.pop("PYTHONPATH", None)
    subprocess.run([sys.executable, "alone.py", *flags[:-1]], env=env, check=True, timeout=120)
    flags = "--instance hard --episodes 8 --baselines --run-dir tracked --track".split()
    subprocess.run([sys.executable, theory.__file__, *flags], env=env | {"PYTHONPATH": "."}, check=True, timeout=120)
    summary = json.loads(Path("run/summary.json").read_text())
    with open("run/curves.csv") as file:
        median = {(row["algorithm"], int(row["round"])): float(row["median_regret"]) for row in csv.DictReader(file)}
    assert summary["uniform_regret"] == approx(402 * 2 * 1.05 / 4)
    assert median["pbop", 402] == approx(summary["median_regret"])
    assert median["pbop", 402] / median["pbop", 100] == approx(4 ** summary["slope"])
    assert median["uniform", 402] == approx(summary["uniform_regret"], rel=0.05)
    assert median["greedy", 402] == approx(summary["baselines"]["greedy"]["median_regret"])
    assert imread("run/regret.png").std() > 0
    (record,) = Path("tracked/wandb").glob("offline-run-*/*.wandb")
    assert b"greedy/median_regret" in record.read_bytes()


def test_results_are_never_overwritten():
    args = theory.Args(episodes=8, num_seeds=1, run_dir="run")
    theory.run(args)
    with pytest.raises(theory.RunError, match="not empty"):
        theory.run(args)


@pytest.mark.slow
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_example_file_as_editors_save_it(encoding, newline):
    Path("$my_{walk$.toml").write_text(EXAMPLE, encoding=encoding, newline=newline)
    args = theory.Args("$my_{walk$.toml", episodes=2000, num_seeds=5)
    # The road is worth -0.15; the ford, flooded one time in five, -0.04 by wading and -0.03 by waiting.
    assert theory.load_instance(args).gaps == approx([0.12, 0.01, 0])
    summary = theory.run(args)
    assert summary["median_regret"] < summary["uniform_regret"] / 2
    assert summary["best_policy"] == ["home ford dry walk", "home ford flooded wait"]
    assert summary["learned_policy"][0] == "home ford dry walk"


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["pbop", "once", "finite"])
@pytest.mark.parametrize("flags", [{"instance": "hard"}, {"instance": "random", "states": 1, "actions": 1}])
def test_known_transitions_and_a_single_policy_run(algorithm, flags):
    summary = theory.run(theory.Args(**flags, algorithm=algorithm, episodes=8, num_seeds=2))
    assert (summary["uniform_regret"] == 0) == (summary["slope"] is None) == (summary["policies"] == 1)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("dry = 0.5,", "dry = 0.6,", "home.ford: p0 + phi . w is not a distribution: its sum is 1.1"),
        ("dry = [1], flooded = [-1]", "dry = [2], flooded = [-2]", "its least -0.1"),
        ("dry = [1],", "dry = [1, 0],", "home.ford.phi.dry must be a list of 1 numbers"),
        ("psi = [0, 1]", "psi = [0]", "flooded.wade.psi must be a list of 2 numbers"),
        ("psi = [0, 1]", "psi = [0, nan]", "flooded.wade.psi must be"),
        ("psi = [0, 1]", 'psi = [0, "1"]', "flooded.wade.psi must be"),
        ("psi = [0, 1]", "psi = [0, 2]", "'home ford flooded wade' has utility -0.4"),
        ("psi = [0, 1]", "pis = [0, 1]", "flooded.wade has 'pis', which is not one of: p0, phi, psi"),
        ("bridge = 1", "brigde = 1", "home.road.p0 has 'brigde'"),
        ("[states.dry.walk]", "[states.dry]", "state dry has no action"),
        ("w_bound = 0.5", "w_bound = 0.1", "the norm of w is 0.3"),
        ("theta_bound = 0.25", "", "lacks 'theta_bound'"),
        ("horizon = 2", "horizon = 0", "horizon must be"),
        ("horizon = 2", "horizon = 40", "too large to enumerate: about 10^11.7 policies, and the limit is 2,048"),
        ('start = "home"', 'start = "work"', "start must be one of the states"),
        ('flooded wait"', 'flooded swim"', "is not a trajectory"),
        ("dry = 0.5,", "dry = 0,5,", "line 20"),
        ("psi = [0, 1]", "psi = [0, 1e9]", "flooded.wade.psi has a number beyond ±1,000"),
        ("[trajectories]", '[trajectories]\n"home  ford flooded wait" = [0, 0]', "is named twice"),
    ],
)
def test_a_bad_instance_is_refused_with_its_cause(monkeypatch, capsys, old, new, cause):
    assert EXAMPLE.count(old) == 1
    Path("bad.toml").write_text(EXAMPLE.replace(old, new))
    line = refusal(monkeypatch, capsys, "--instance bad.toml")
    assert "bad.toml" in line and cause in line


def test_dice_that_beat_each_other_in_a_circle_are_refused():
    dice = {"a": {"-4": 0.45, "0": 0.55}, "b": {"-2": 0.8, "-1": 0.2}, "c": {"-4": 0.7, "4": 0.3}}
    states = {"hand": {die: {"p0": faces} for die, faces in dice.items()}}
    states |= {str(face): {"show": {"psi": [face]}} for face in range(-4, 5)}
    spec = {"horizon": 2, "start": "hand", "states": states, "theta": [1 / 16], "theta_bound": 1}
    assert instances.build(spec, "linear", theory.Instance).gaps == approx(
        [0.2 / 16, 0.2 / 16, 0]
    )  # only the means count
    with pytest.raises(ValueError, match="no policy beats or ties all others"):
        instances.build(spec, "logistic", theory.Instance)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--instance rnig", "neither a file nor one of ring"),
        ("--instance random --states 11", "4,096 policies, and the limit is 2,048"),
        ("--instance random --states 100 --actions 100 --horizon 100", "too large to enumerate"),
        ("--instance random --actions 1 --horizon 9", "6,561 trajectories"),
        ("--instance random --states 13 --actions 1", "13 uncertain next states"),
        ("--instance hard --dimension 50", "about 10^15.1 policies"),
        ("--instance hard --gap 0.2", "outside -0.25 to 0.25"),
        ("--instance hard --dimension 11 --algorithm finite", "differences within the finite class"),
        ("--algorithm pbop-plus --n 12", "tuples of policies"),
        ("--algorithm once --link logistic", "has no --link"),
        ("--scale nan", "--scale must be"),
        ("--episodes 0", "--episodes must be"),
    ],
)
def test_bad_flags_get_one_line_and_exit_code_2(monkeypatch, capsys, flags, cause):
    assert cause in refusal(monkeypatch, capsys, flags)
