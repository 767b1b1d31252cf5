"""What --compile, --overlap and --track add to a run."""

import copy
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import torch


def add(script_globals: dict, run: Any) -> None:
    script = SimpleNamespace(**script_globals)
    if run.args.compile:
        with script.as_run_error("--compile does not work here; resume with --no-compile"):
            torch.compile(lambda x: x + 1)(torch.zeros(1, device=run.device))
        run.agent.compile(mode="reduce-overhead")
    if run.args.overlap:
        run.next_rollout = run.closing.enter_context(closing(overlapped(script, run))).__next__
    if run.args.track:
        track(script, run)


def overlapped(script: Any, run: Any) -> Generator:
    """A copy of the agent plays the next rollout while the caller learns from this one."""
    player = copy.deepcopy(run.agent)  # the copy is not compiled
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as thread:
        rollout = script.play(run.envs, player, run.args.num_steps)
        while True:
            player.load_state_dict(run.agent.state_dict())
            upcoming = thread.submit(script.play, run.envs, player, run.args.num_steps)
            yield rollout
            rollout = upcoming.result()


def track(script: Any, run: Any) -> None:
    import wandb  # slow to import

    args = run.args
    with script.as_run_error("--track"):
        place = args.wandb_entity, args.wandb_project_name, run.dir
        tracker = wandb.init(*place, id=run.id, name=run.dir.name, resume="allow", config=asdict(args))
    run.closing.callback(tracker.finish)
    run.trackers.append(lambda metrics: tracker.log(metrics, step=run.step))
