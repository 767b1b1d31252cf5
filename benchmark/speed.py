"""Steps a second of the emulator alone and of each Atari script, where the time goes, and peak memory.

    python benchmark/speed.py

Each subject lives in a process of its own. All warm up, and then take turns, so that a slow minute falls on all alike.
"""

import itertools
import multiprocessing
import os
import resource
import shlex
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl.commands import RunError, command
from preference_rl.runs import SCRIPTS, load_script

STAGES = "emulating", "acting", "rating", "updating"
RATING = {
    "errl": ["Rater.add_games", "Rater.ask_round", "Rater.rating_pass", "Rater.rewards"],
    "pbrl": ["RewardLearner.segments", "RewardLearner.ask", "RewardLearner.update", "RewardLearner.rewards"],
    "rrd": ["Decomposer.add_games", "Decomposer.fit", "Decomposer.rewards"],
    "ppo": [],
}


class Turns:
    """A subject's side: called before each iteration, it reports a finished turn and waits for the next."""

    def __init__(self, pipe: Connection, iterations: int):
        self.pipe, self.iterations, self.done = pipe, iterations, 0
        self.spent: Counter[str] = Counter()  # nanoseconds
        self.warm, self.started = False, 0
        self.running = {stage: threading.RLock() for stage in (*STAGES, "playing")}

    def timed(self, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            with self.running[stage]:
                before, start = self.spent[stage], time.perf_counter_ns()
                result = function(*args)
                if stage != "emulating" and torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                self.spent[stage] = before + time.perf_counter_ns() - start  # so a nested call counts once
            return result

        return wrapper

    def __call__(self, steps: int) -> bool:
        self.warm |= "updating" in self.spent  # the actor trains only once rating has begun
        self.done += self.warm
        if self.done <= self.iterations:
            return False
        with self.running["playing"]:  # with --overlap, the rollout in flight belongs to this turn
            total = time.perf_counter_ns() - self.started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.pipe.send(dict(self.spent, steps=steps * self.iterations, total=total, peak=peak))
        stop = not self.pipe.recv()
        self.spent.clear()
        self.done, self.started = 1, time.perf_counter_ns()
        return stop


def emulate(script: Any, args: Any, turns: Turns) -> None:
    pool = script.make_pool(args, list(range(args.num_envs)))
    rng, ids = np.random.default_rng(0), np.arange(args.num_envs)
    pool.reset(ids)
    step, turns.warm = turns.timed("emulating", pool.step), True
    while not turns(args.num_envs * args.num_steps):
        for actions in rng.integers(pool.action_space.n, size=(args.num_steps, args.num_envs), dtype=np.int32):
            step(actions, ids)


def train(module: Any, script: Any, args: Any, turns: Turns) -> None:
    make_pool = script.make_pool

    def timed_pool(*arguments: Any) -> SimpleNamespace:
        pool = make_pool(*arguments)
        step, reset = (turns.timed("emulating", function) for function in (pool.step, pool.reset))
        return SimpleNamespace(step=step, reset=reset, action_space=pool.action_space, config=pool.config)

    script.make_pool, script.play = timed_pool, turns.timed("playing", script.play)
    script.ppo_update = turns.timed("updating", script.ppo_update)
    for name in RATING[args.algorithm]:
        owner, method = name.split(".")
        learner = getattr(module, owner)
        setattr(learner, method, turns.timed("rating", getattr(learner, method)))
    log = script.Run.log

    def log_and_take_turns(run: Any, *arguments: Any) -> None:
        log(run, *arguments)
        if turns(args.num_envs * args.num_steps):
            script.STOP.signals.append(0)

    script.Run.log = log_and_take_turns
    module.train(args)


def subject(name: str, flags: list[str], iterations: int, pipe: Connection) -> None:
    module: Any = load_script(SCRIPTS.get(name, SCRIPTS["ppo"]))
    script = getattr(module, "shared", module)  # a baseline imports its games and PPO
    with tempfile.TemporaryDirectory() as folder:
        try:
            args = script.checked(script.parse_args([*flags, "--run-dir", folder], module.Args))
            sys.stdout = sys.stderr = open(os.devnull, "w")  # the progress bar, and what was learned
            if name == "emulator":
                emulate(script, args, Turns(pipe, iterations))
            else:
                train(module, script, args, Turns(pipe, iterations))
        except script.RunError as error:
            pipe.send(str(error))


def measure(subjects: list[str], obs: str, flags: str, iterations: int, repeats: int) -> list[list[dict[str, int]]]:
    context, processes = multiprocessing.get_context("spawn"), []
    pipes: list[Connection] = []

    def receive(i: int) -> dict[str, int]:
        try:
            message = pipes[i].recv()
        except EOFError:
            message = "it ended before its turns did"
        if isinstance(message, str):
            raise RunError(f"{subjects[i]}: {message}")
        return message

    for name, *own in map(shlex.split, subjects):
        pipe, theirs = context.Pipe()
        words = ["--obs", obs, *shlex.split(flags), *own]
        processes.append(context.Process(target=subject, args=(name, words, iterations, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(pipe)
        receive(len(pipes) - 1)  # the warm-up
    turns: list[list[dict[str, int]]] = [[] for _ in subjects]
    for _, i in itertools.product(range(repeats), range(len(subjects))):
        pipes[i].send(True)
        turns[i].append(receive(i))
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(False)
        process.join()
    return turns


def row(turns: list[dict[str, int]], first: list[dict[str, int]]) -> list[str]:
    """The median speed and its range, the median ratio to the first subject's turn, the shares, and peak memory."""
    speeds, theirs = (np.array([1e9 * turn["steps"] / turn["total"] for turn in each]) for each in (turns, first))
    spent = sum(map(Counter, turns), Counter[str]())
    spent["acting"] = max(0, spent["playing"] - spent["emulating"])
    speed = f"{np.median(speeds):,.0f} ({speeds.min():,.0f} to {speeds.max():,.0f})"
    shares = [f"{spent[stage] / spent['total']:.0%}" for stage in STAGES]
    return [speed, f"{np.median(speeds / theirs):.0%}", *shares, f"{turns[-1]['peak'] / 2**30:.1f} GiB"]


def main(
    subjects: tuple[str, ...] = ("emulator", *SCRIPTS),
    obs: tuple[Literal["ram", "pixels"], ...] = ("ram", "pixels"),
    flags: str = "",
    iterations: int = 6,
    repeats: int = 5,
) -> None:
    """Print a Markdown table. Leave the machine otherwise idle.

    Args:
        subjects: emulator, errl, pbrl, ppo or rrd, each with any flags of its own, as in "errl --overlap"
        obs: the kinds of observation
        flags: for every subject, as in --flags="--num-envs 64"
        iterations: in each turn
        repeats: turns of each subject
    """
    names = {(text.split() or [""])[0] for text in subjects}
    if not names or names - {"emulator", *SCRIPTS} or min(iterations, repeats) < 1:
        raise RunError(f"subjects are emulator, {', '.join(SCRIPTS)}; --iterations and --repeats must be positive")
    print(f"| From | Subject | Steps a second | Of the first | {' | '.join(map(str.title, STAGES))} | Peak memory |")
    print("|---" * 9 + "|")
    for kind in obs:
        turns = measure(list(subjects), kind, flags, iterations, repeats)
        for name, own in zip(subjects, turns, strict=True):
            print(f"| {' | '.join([kind, name, *row(own, turns[0])])} |", flush=True)


if __name__ == "__main__":
    command(main)
