"""A checkpoint's mean score and its 95% interval over fresh games.

    python tools/evaluate.py runs/NAME

The scores are also added to the run's evaluations.jsonl, where `benchmark/report.py --fresh` finds them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl.commands import RunError, command
from preference_rl.games import LONGEST
from preference_rl.intervals import mean_and_interval, protocol
from preference_rl.runs import SavedRun, fresh_games


def main(
    run_dir: Path,
    /,
    games: int = 30,
    max_episode_steps: int = 27_000,
    sticky_actions: bool | None = None,
    seed: int = 0,
    script: Path | None = None,
) -> None:
    """Play fresh games with a run's checkpoint, sampling actions as in training.

    Args:
        run_dir: the run folder
        games: how many to play
        max_episode_steps: cut a game here; 27,000 steps is the half hour of published scores
        sticky_actions: True or False; by default, as in training
        seed: seeds the games
        script: the code to use, if the script that made the run has changed or is gone
    """
    if not 2 <= games <= 10_000 or not 1 <= max_episode_steps <= LONGEST or seed < 0:
        raise RunError(f"--games must be from 2 to 10000, --max-episode-steps from 1 to {LONGEST}, --seed 0 or more")
    torch.set_num_threads(1)
    run = SavedRun(run_dir, script)
    sticky = run.args.sticky_actions if sticky_actions is None else sticky_actions
    rules: dict[str, Any] = {"max_episode_steps": max_episode_steps, "sticky_actions": sticky}
    played = fresh_games(run.script, run.make_envs(min(games, 8), seed, **rules), run.agent, games)
    scores = [game.score for game in played]
    lengths = [game.length for game in played]
    score, margin = mean_and_interval(scores)
    step = run.checkpoint["step"]
    interval = f"95% interval {score - margin:.1f} to {score + margin:.1f}"
    print(f"{run.args.env_id} after {step:,} steps: {score:.1f} ({interval})")
    print(f"mean length {np.mean(lengths):.0f} steps; {sum(game.cut for game in played)} games were cut")
    print(protocol(f"{games} fresh games", **rules) + " Sudden death ends a game." * (run.args.judge == "sudden-death"))
    record = {"format_version": 1, "step": step, "seed": seed, **rules, "scores": scores, "lengths": lengths}
    run.script.write(run.dir / "evaluations.jsonl", json.dumps(record) + "\n", "ab")


def console() -> None:
    command(main)


if __name__ == "__main__":
    console()
