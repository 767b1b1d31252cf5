"""A checkpoint's mean score and its 95% interval over fresh games.

    python tools/evaluate.py runs/NAME

The scores are also added to the run's evaluations.jsonl, where `benchmark/report.py --fresh` finds them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from errl_ppo_atari import RunError, write
from tools.intervals import mean_and_interval, protocol
from tools.runs import SavedRun, command


def fresh_games(script: Any, envs: Any, agent: Any, count: int) -> list[Any]:
    """The first games to start. The first to finish would be the short ones."""
    games, counted = [], set(envs.ids.tolist())
    with tqdm(total=count, unit="game", leave=False, disable=None) as bar:
        while counted:
            for stretch in script.play(envs, agent, 32).stretches:
                if stretch.over and stretch.env in counted:
                    games.append(stretch.game)
                    bar.update()
                    if len(games) + len(counted) > count:
                        counted.remove(stretch.env)
    return games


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
        script: your fork of a script, if it made the run
    """
    if not 2 <= games <= 10**6 or seed < 0:
        raise RunError("--games must be from 2 to 1000000, and --seed 0 or more")
    run = SavedRun(run_dir, script)
    sticky = run.args.sticky_actions if sticky_actions is None else sticky_actions
    rules: dict[str, Any] = {"max_episode_steps": max_episode_steps, "sticky_actions": sticky}
    played = fresh_games(run.script, *run.start(seed, num_envs=min(games, 8), **rules), games)
    scores, lengths = [game.score for game in played], [game.length for game in played]
    (score, margin), step = mean_and_interval(scores), run.checkpoint["step"]
    interval = f"95% interval {score - margin:.1f} to {score + margin:.1f}"
    print(f"{run.args.env_id} after {step:,} steps: {score:.1f} ({interval})")
    print(f"mean length {np.mean(lengths):.0f} steps; {sum(game.cut for game in played)} games were cut")
    print(protocol(f"{games} fresh games", **rules) + " Sudden death ends a game." * (run.args.judge == "sudden-death"))
    record = {"format_version": 1, "step": step, "seed": seed, **rules, "scores": scores, "lengths": lengths}
    write(run_dir / "evaluations.jsonl", json.dumps(record) + "\n", "ab")


if __name__ == "__main__":
    command(main)
