"""What the package adds to a run: its record, its ending, and --compile, --overlap and --track."""

import copy
import json
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from preference_rl import ending

ON_BAR = {"score": "episodic_return", "accuracy": "held_out_accuracy"}


@contextmanager
def added(script: Any, run: Any, learner: Any) -> Iterator[None]:
    """Entered once the checkpoint is restored, and left once the last is saved."""
    args = run.args
    run.judge.envs = run.envs
    if run.progress < 1:
        record(script, run)
    run.listeners.append(lambda _, metrics: show_on_bar(run, metrics))
    with ExitStack() as stack:
        if args.compile:
            with script.as_run_error("--compile does not work here; resume with --no-compile"):
                torch.compile(lambda x: x + 1)(torch.zeros(1, device=run.device))
            run.agent.compile(mode="reduce-overhead")
        if args.overlap:
            run.play = stack.enter_context(closing(overlapped(script, run))).__next__
        if args.track:
            stack.enter_context(tracked(script, run))
        if run.progress < 1 and getattr(learner, "journal", None):
            learner.journal.sync()
        if hasattr(getattr(run.judge, "judge", None), "attach_to_run"):
            stack.enter_context(run.judge.judge.attach_to_run(script, run, learner))
        yield
        ending.announce(script, run)


def record(script: Any, run: Any) -> None:
    config = run.envs.pool.config
    run.config["versions"] = {name: version(name) for name in ("torch", "envpool", "numpy")}
    run.config["frame_skip"] = config["frame_skip"]
    run.config["action_set"] = "full" if config["full_action_space"] else "minimal"
    script.write(run.dir / "config.json", json.dumps(run.config, indent=2))


def show_on_bar(run: Any, metrics: dict) -> None:
    shown = {label: x for label, end in ON_BAR.items() for name, x in metrics.items() if name.endswith(f"/{end}")}
    run.bar.set_postfix(shown, refresh=False)


def reward_correlation(rollout: Any, learned: torch.Tensor) -> dict:
    """Of a learned reward with the true one: for the logs alone."""
    true = np.zeros(len(learned))
    for _, rows, game, _ in rollout.stretches:
        true[rows] = game.rewards[-len(rows) :]
    return {"reward/correlation": torch.stack([learned, learned.new_tensor(true)]).corrcoef()[0, 1]}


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


@contextmanager
def tracked(script: Any, run: Any) -> Iterator[None]:
    """W&B cannot take a figure back, so it gets each only once a checkpoint holds its step."""
    import wandb  # slow to import

    args = run.args
    with script.as_run_error("--track"):
        place = args.wandb_entity, args.wandb_project_name, run.dir
        name = f"{args.exp_name}__{run.dir.name}" if args.exp_name else run.dir.name
        tracker = wandb.init(*place, id=run.config["id"], name=name, resume="allow", config=asdict(args))
        tracker.define_metric("*", step_metric="global_step")
        tracker.log_code(str(run.dir), include_fn=lambda path, _: Path(path).name == "script.py")
    waiting: list[dict] = []
    save = run.save

    def save_and_send() -> None:
        save()
        while waiting:
            tracker.log(waiting.pop(0))

    run.listeners.append(lambda _, metrics: waiting.append(metrics))
    run.save = save_and_send
    finished = False
    try:
        yield
        finished = run.progress >= 1
    finally:
        tracker.finish(exit_code=0 if finished else 1)
