"""The launcher, on a small stand-in for a training script and on a real one."""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import submitit
from toy import metrics

from benchmark import launch

ROOT = Path(launch.__file__).parents[1]
AWKWARD = """it's a "word" $HOME; `id` %j"""
STAND_IN = """
import json, os, pathlib, sys, time
flags = dict(zip(sys.argv[1:], sys.argv[2:]))
run = pathlib.Path(flags["--run-dir"])
run.mkdir(exist_ok=True)
(run / "config.json").write_text("{}")
with open(run / "starts", "a") as file:
    print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}), file=file)
if flags["--seed"] == "13":
    sys.exit("error: unlucky")
while flags["--seed"] != "1" and os.path.exists("hold"):
    time.sleep(0.05)
"""
OUT = Path("""my "runs" aren't here""")


def command(*flags):
    Path("my script.py").write_text(STAND_IN)
    words = shlex.join(["python", "my script.py", "--note", AWKWARD])
    return [sys.executable, launch.__file__, "--commands", words, "--out", str(OUT), *flags]


def sweep(*flags):
    return subprocess.run(command(*flags), capture_output=True, text=True, timeout=300)


def starts(seed):
    return [json.loads(line) for path in OUT.glob(f"*__{seed}/starts") for line in path.read_text().split("\n")[:-1]]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_dry_run_lists_each_run_once_and_starts_nothing():
    said = sweep(
        *"--dry-run --env-ids Pong-v5 ALE/Pong-v5 Qbert-v5 --seeds 1 2 2 --total-timesteps 1_000".split()
    ).stdout
    *runs, total = said.splitlines()
    assert total.startswith("4 runs, 4,000 steps") and not OUT.exists()
    assert len(runs) == 4 and all(AWKWARD in shlex.split(run) for run in runs)


def test_words_arrive_intact_and_a_failure_stops_no_other_and_is_named():
    result = sweep(*"--seeds 13 1 2 --workers 1 --cores 3 --track --name mine".split())
    assert result.returncode == 1 and result.stderr.count("failed: ") == 1
    assert "__13; see" in result.stderr and "error: unlucky" in result.stderr
    (start,) = starts(2)
    flags = "--env-id Pong-v5 --seed 2 --total-timesteps 2000000 --num-threads 3 --track --run-dir".split()
    assert start["argv"][:-1] == ["--note", AWKWARD, *flags] and Path(start["argv"][-1]).parent == OUT.resolve()
    assert (start["env"]["WANDB_RUN_GROUP"], start["env"]["WANDB_TAGS"]) == ("mine", "mine,Pong-v5")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["all killed", "launcher killed", "Ctrl-C"])
def test_a_sweep_cut_halfway_finishes_with_each_run_once(how):
    Path("hold").touch()
    flags = "--seeds 1 2 3 4 --workers 2".split()
    with subprocess.Popen(command(*flags), start_new_session=True, stderr=subprocess.DEVNULL) as first:
        until(lambda: starts(2) and starts(3))
        assert not starts(4)
        (os.kill if how == "launcher killed" else os.killpg)(first.pid, 2 if how == "Ctrl-C" else 9)
    assert first.returncode == (130 if how == "Ctrl-C" else -9)
    with subprocess.Popen(command(*flags), stderr=subprocess.DEVNULL) as second:
        if how == "launcher killed":
            time.sleep(3)
            assert len(starts(2)) == 1  # it is still running, so it is not started beside itself
        Path("hold").unlink()
    assert second.returncode == sweep(*flags).returncode == 0 and len(list(OUT.glob("*/finished"))) == 4
    resumed = [["--resume" in start["argv"] for start in starts(seed)] for seed in (1, 2, 3, 4)]
    assert resumed == [[False], [False, True], [False, True], [False]]


@pytest.mark.parametrize("changed", ["script.py", "judge.py"])
def test_after_its_script_or_judge_has_changed_a_sweep_starts_afresh_and_keeps_the_old_runs(changed):
    for name in "script.py", "judge.py":
        Path(name).write_text(name)
    args = launch.Args(["python script.py --judge=judge.py:judge"], seeds=[1], out=OUT)
    (old,) = launch.plan(args)
    old.dir.mkdir(parents=True)
    hashes = {name: hashlib.sha256(f"{name}.py".encode()).hexdigest() for name in ("script", "judge")}
    (old.dir / "config.json").write_text(json.dumps({"hashes": hashes | {"judge": hashes["judge"] + ":judge"}}))
    (old.dir / "finished").touch()
    assert launch.plan(args)[0].finished()
    Path(changed).write_text("mended")
    (new,) = launch.plan(args)
    assert not new.finished() and old.finished() and launch.plan(args)[0].dir == new.dir


def test_a_failed_run_fails_its_job_and_srun_is_told_the_cores(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    args = launch.Args(["python -c exit(3)"], seeds=[1], out=OUT, cores=5)
    (job,) = launch.plan(args)
    job.beside("log").parent.mkdir(parents=True)
    with pytest.raises(submitit.core.utils.FailedJobError, match="the run failed"):
        launch.submit(args, job, "local").result()
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(submitit.SlurmExecutor, "submit", lambda self, _: self._make_submission_file_text("run", "1"))
    monkeypatch.setattr(submitit.AutoExecutor, "submit", lambda self, job: self._executor.submit(job))
    assert re.search(r"^srun .*--cpus-per-task=5 ", launch.submit(args, job), re.MULTILINE)


@pytest.mark.slow
def test_a_job_out_of_time_is_saved_requeued_and_resumed_by_submitits_local_executor(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    words = ["python", str(ROOT / "benchmark/baselines/ppo_atari.py"), "--num-envs", "4", "--num-steps", "64"]
    args = launch.Args([shlex.join(words)], seeds=[1], total_timesteps=5120, out=OUT, cores=1)
    (job,) = launch.plan(args)
    job.beside("log").parent.mkdir(parents=True)
    submitted = launch.submit(args, job, "local")
    until(job.step)
    (task,) = Path(f"/proc/{submitted.job_id}/task/{submitted.job_id}/children").read_text().split()
    os.kill(int(task), signal.SIGUSR2)  # as Slurm does before a time limit
    submitted.result()
    said = job.beside("log").read_text()
    assert job.finished() and said.count("run folder:") == 2 and "stopped: add --resume" in said
    assert [line["global_step"] for line in metrics(job.dir)] == list(range(256, 5121, 256))


@pytest.mark.skipif("TEST_SLURM_PARTITION" not in os.environ, reason="set TEST_SLURM_PARTITION to use a real Slurm")
def test_a_real_slurm_gets_the_resources_and_requeues_and_a_second_launch_submits_nothing():
    Path("hold").touch()
    partition = os.environ["TEST_SLURM_PARTITION"]
    flags = f"--slurm --partition {partition} --account lab --cores 1 --memory-gb 1 --minutes 3 --seeds 2".split()
    assert "to start or resume: 1" in sweep(*flags, "--no-wait").stdout
    assert "to start or resume: 0" in sweep(*flags, "--no-wait").stdout
    until(lambda: starts(2))
    job = subprocess.check_output(["scontrol", "show", "job", starts(2)[0]["env"]["SLURM_JOB_ID"]], text=True)
    assert {f"Partition={partition}", "Account=lab", "CPUs/Task=1", "MinMemoryNode=1G", "TimeLimit=00:03:00"} <= set(
        job.split()
    )
    until(lambda: len(starts(2)) == 2, 600)  # Slurm's own warning, and its wait before a requeued job starts
    Path("hold").unlink()
    assert sweep(*flags).returncode == 0
    first, second = starts(2)
    assert second["argv"] == [*first["argv"], "--resume"] and second["env"]["SLURM_RESTART_COUNT"] == "1"


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--workers", "0"], "--workers"),
        (["--commands", "python 'a.py"], "closing quotation"),
        (["--commands", "python a.py --seed=3"], "nor set the game, seed"),
        (["--seeds"], "at least one"),
    ],
)
def test_bad_input_is_one_line(flags, cause):
    result = sweep(*flags)
    assert result.returncode == 2 and cause in result.stderr and len(result.stderr.splitlines()) == 1


def test_the_sweeps_have_their_runs_and_share_those_that_are_the_same():
    env, folders = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}, {}
    for path in set(ROOT.glob("benchmark/*.sh")) - {ROOT / "benchmark/gpu.sh"}:
        said = subprocess.check_output(
            [shutil.which("bash"), path, "--dry-run", "--out", OUT.resolve()], env=env, text=True
        )
        runs = [shlex.split(line) for line in said.splitlines() if line.startswith("new")]
        folders[path.stem] = {words[-1] for words in runs}
        assert all((ROOT / words[2]).exists() for words in runs)
    sizes = dict(figure2=60, ceilings=24, atari5=20, hidden_score=12, pixels=1, sticky=1, budgets=18, tastes=12)
    assert {name: len(runs) for name, runs in folders.items()} == sizes | dict(figure3=30, figure4=30, parts=36)
    assert len(folders["figure2"] & folders["figure4"] & folders["hidden_score"]) == 3
    original, fork = ((ROOT / name).read_text().splitlines() for name in ("errl_ppo_atari.py", "runs/whole_games.py"))
    assert [new.strip() for old, new in zip(original, fork, strict=True) if new != old] == ["times = np.array(lengths)"]
