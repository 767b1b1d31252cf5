"""Run commands on every game and seed, here or on a Slurm cluster. Run it again to finish what is left.

    python benchmark/launch.py --commands "python errl_ppo_atari.py --eta 0.1" --env-ids Pong-v5 --seeds 1 2 3

A command gets --env-id, --seed, --run-dir and, if its folder has a config.json, --resume. Exit code 0 means finished.
"""

import contextlib
import fcntl
import getpass
import hashlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import submitit
import tyro
from tqdm import tqdm

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Args:
    """Run commands on every game and seed. Started again, it skips what is finished or queued, and resumes the rest."""

    commands: list[str]  # each is split into words as a shell would, and run without one
    env_ids: list[str] = field(default_factory=lambda: ["Pong-v5"])  # the games
    seeds: list[int] = field(default_factory=lambda: [1, 2, 3])  # the seeds
    total_timesteps: int = 2_000_000  # the length of each run
    out: Path = Path("runs/sweeps")  # where the run folders go; sweeps that share it share their runs
    workers: int = 2  # runs at a time on this machine
    cores: int = 0  # for each run; 0 shares out those that this process may use, or asks Slurm for 2
    dry_run: bool = False  # list the runs and their steps, and start nothing
    track: bool = False  # send the runs to Weights & Biases
    name: str = "sweep"  # the runs' group and tag there
    slurm: bool = False  # submit a job for each run
    partition: str | None = None  # Slurm's
    account: str | None = None  # Slurm's
    gpus: int = 0  # for each job
    memory_gb: int = 8  # for each job
    minutes: int = 240  # a job's time limit; one that nears it is saved and requeued
    wait: bool = True  # follow the Slurm jobs to their end


@dataclass
class Job:
    words: list[str]
    dir: Path
    env: dict[str, str]
    process: Any = field(default=None, init=False)

    def beside(self, suffix: str) -> Path:
        """A new run's folder must be empty, so its log and lock lie outside it."""
        return self.dir.parent / "logs" / f"{self.dir.name}.{suffix}"

    def finished(self) -> bool:
        return (self.dir / "finished").exists()

    def step(self) -> int:
        with contextlib.suppress(OSError, ValueError, LookupError):  # not yet written, or in the middle of a line
            with open(self.dir / "metrics.jsonl", "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 10_000))
                return json.loads(file.read().split(b"\n")[-2])["global_step"]
        return 0

    def __call__(self) -> None:
        """As a job of submitit's, which takes one that does not raise to have succeeded."""
        self.run()
        if not self.finished():
            raise RuntimeError(f"the run failed: see {self.beside('log')}")

    def run(self, stopping: Callable[[], bool] = lambda: False) -> None:
        with open(self.beside("log"), "ab", buffering=0) as log:
            while not locked(log) and not stopping():  # a run that outlived its launcher still holds the log
                time.sleep(0.2)
            if self.finished() or stopping():
                return
            words = [*self.words, "--run-dir", str(self.dir), *["--resume"] * (self.dir / "config.json").exists()]
            # Slurm warns every process of the time limit with SIGUSR2, which would kill the run unsaved.
            shield = ["sh", "-c", 'trap "" USR2; exec "$@"', "sh"]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen([*shield, *words], env=os.environ | self.env, **streams)
            while self.process.poll() is None:
                if stopping():
                    self.stop()
                time.sleep(0.2)
            if self.process.returncode == 0:
                self.dir.mkdir(exist_ok=True)
                (self.dir / "finished").touch()
            else:
                log.write(b"exit code %d\n" % self.process.returncode)

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(60)
            self.process.kill()

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this before it requeues a job that is preempted or out of time."""
        self.stop()
        return submitit.helpers.DelayedSubmission(replace(self))


def locked(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some cluster file systems have no locks; there, the queue keeps a run from starting twice
        pass
    return True


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def plan(args: Args) -> list[Job]:
    """Seed by seed, so that a sweep cut short has every setting. One command, game, length and seed is one folder."""
    cores = args.cores or (2 if args.slurm else max(1, CORES // args.workers))
    jobs = {}
    for seed in args.seeds:
        for env_id in args.env_ids:
            for words in map(shlex.split, args.commands):
                if not words or {"--env-id", "--seed", "--total-timesteps", "--run-dir"} & {
                    word.split("=")[0].replace("_", "-") for word in words
                }:
                    raise ValueError("a command must not be empty, nor set the game, seed, length or run folder")
                python = words[0] in ("python", "python3")
                method = re.sub(r"\W+", "-", " ".join(Path(word).name.removesuffix(".py") for word in words[python:]))
                method = f"{method[:50]}-{digest(shlex.join(words[python:]))}"
                env_id = env_id.removeprefix("ALE/")
                name = f"{env_id.replace('/', '-')}__{method}__{args.total_timesteps}__{seed}"
                flags = ["--env-id", env_id, "--seed", str(seed), "--total-timesteps", str(args.total_timesteps)]
                flags += ["--num-threads", str(cores), *["--track"] * args.track]
                env = {"WANDB_RUN_GROUP": args.name, "WANDB_JOB_TYPE": method, "WANDB_TAGS": f"{args.name},{env_id}"}
                words = [*[sys.executable] * python, *words[python:], *flags]
                folder = args.out.resolve() / name
                if files_changed(folder, words):  # its runs are another method's, so they stay, and we start afresh
                    folder = folder.with_name(f"{name}__{digest(json.dumps(file_hashes(words)))}")
                jobs[name] = Job(words, folder, env if args.track else {})
    return list(jobs.values())


def file_hashes(words: list[str]) -> dict[str, str]:
    """Of the script and the judge's file that a command names."""
    files = {"script": next((word for word in words if word.endswith(".py")), "")}
    for word, following in itertools.pairwise([*words, ""]):
        flag, _, value = word.partition("=")
        if flag == "--judge":
            files["judge"] = (value or following).rpartition(":")[0]
    paths = {name: Path(file).expanduser() for name, file in files.items()}
    return {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in paths.items() if path.is_file()}


def files_changed(folder: Path, words: list[str]) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError):  # not yet started, or a command that keeps no hashes
        stored = json.loads((folder / "config.json").read_bytes())["hashes"]
        return any(not stored[name].startswith(now) for name, now in file_hashes(words).items())
    return False


def slurm_name(job: Job) -> str:
    return f"sweep-{digest(str(job.dir))}"


def queued(jobs: list[Job]) -> list[Job]:
    listing = ["squeue", "--noheader", "--format=%j", f"--user={getpass.getuser()}"]
    names = subprocess.run(listing, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    return [job for job in jobs if slurm_name(job) in names]


def submit(args: Args, job: Job, cluster: str = "slurm") -> submitit.Job:
    executor = submitit.AutoExecutor(job.beside("jobs"), cluster, slurm_max_num_timeout=10**6)
    executor.update_parameters(name=slurm_name(job), timeout_min=args.minutes, mem_gb=args.memory_gb)
    executor.update_parameters(cpus_per_task=args.cores or 2, **({"gpus_per_node": args.gpus} if args.gpus else {}))
    executor.update_parameters(slurm_partition=args.partition, slurm_account=args.account)
    executor.update_parameters(slurm_srun_args=[f"--cpus-per-task={args.cores or 2}"])  # some srun inherit none
    return executor.submit(job)


def follow(args: Args, jobs: list[Job], busy: Callable[[], object], stop: threading.Event, seconds: float) -> None:
    def steps() -> int:
        return sum(args.total_timesteps if job.finished() else min(job.step(), args.total_timesteps) for job in jobs)

    with tqdm(total=len(jobs) * args.total_timesteps, initial=steps(), unit="step", unit_scale=True) as bar:
        while True:
            over = stop.wait(seconds) or not busy()
            bar.set_postfix(finished=f"{sum(job.finished() for job in jobs)}/{len(jobs)}", refresh=False)
            bar.update(steps() - bar.n)
            if over:
                return


def launch(args: Args, stop: threading.Event) -> int:
    if min(args.workers, args.total_timesteps, args.memory_gb, args.minutes - 2, args.cores + 1, args.gpus + 1) < 1:
        raise ValueError("--workers, --total-timesteps and --memory-gb must be positive, and --minutes 3 or more")
    if not (jobs := plan(args)):
        raise ValueError("give at least one command, game and seed")
    in_queue = queued(jobs) if args.slurm else []
    todo = [job for job in jobs if not job.finished() and job not in in_queue]
    for job in jobs:
        if job in todo and re.search(r"__\d+__\d+__[0-9a-f]{8}$", job.dir.name):
            print(f"the script or judge has changed, so this run gets a new folder: {job.dir}", file=sys.stderr)
        if args.dry_run:
            state = "finished" if job.finished() else "queued" if job in in_queue else "cut" if job.step() else "new"
            print(f"{state:8} {shlex.join([*job.words, '--run-dir', str(job.dir)])}")
    left = sum(max(0, args.total_timesteps - job.step()) for job in todo)
    print(
        f"{len(jobs)} runs, {len(jobs) * args.total_timesteps:,} steps; to start or resume: {len(todo)}, {left:,} steps"
    )
    if args.dry_run:
        return 0
    (args.out / "logs").mkdir(parents=True, exist_ok=True)
    if args.slurm:
        for job in todo:
            if not stop.is_set():
                submit(args, job)
        if not args.wait:
            return 0
        follow(args, jobs, lambda: queued(jobs), stop, 10)
    else:
        with ThreadPoolExecutor(args.workers) as pool:
            futures = [pool.submit(job.run, stop.is_set) for job in todo]
            follow(args, jobs, lambda: not all(future.done() for future in futures), stop, 0.5)
        for future in futures:
            future.result()
    if stop.is_set():
        print("stopped; Slurm's jobs go on" if args.slurm else "stopped; run this again to carry on", file=sys.stderr)
        return 130
    for job in (failed := [job for job in jobs if not job.finished()]):
        print(f"failed: {job.dir.name}; see {job.beside('log')}", file=sys.stderr)
        with contextlib.suppress(OSError):
            print(*job.beside("log").read_text(errors="replace").splitlines()[-2:], sep="\n", file=sys.stderr)
    return int(bool(failed))


def main() -> None:
    args, stop = tyro.cli(Args), threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())  # this thread may hold its lock
    try:
        sys.exit(launch(args, stop))
    except (ValueError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
