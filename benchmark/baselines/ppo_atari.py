"""PPO on an Atari game's true reward: the ceiling for any learner of rewards, and the floor with --reward terminal.

    python benchmark/baselines/ppo_atari.py --env-id Pong-v5 --reward dense

1. Play.
2. Pay each step the sign of its reward (dense), or pay the last step the game's score (terminal).
3. Train the actor with PPO.

The terminal form is the "vanilla PPO" of "ELO-Rated Sequence Rewards"; docs/baselines.md has the details.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import torch

sys.path.append(str(Path(__file__).resolve().parents[2]))
import pbrl_ppo_atari as shared


@dataclass(init=False)
class Args(shared.RunArgs):
    """Learn an Atari game from its true reward, paid at every step or at the game's end."""

    reward: Literal["dense", "terminal"] = "dense"  # when the actor is paid

    algorithm = "ppo"
    judge, label_budget, labels_from = "", None, ()  # this script is told the score
    presets = {("obs", "pixels"): shared.PIXELS}
    limits = dict[str, tuple]()


def dense_rewards(rollout: shared.Rollout) -> np.ndarray:
    rewards = np.zeros(len(rollout.obs))
    for _, rows, game, _ in rollout.stretches:
        rewards[rows] = np.sign(game.rewards[-len(rows) :])
    return rewards


def terminal_rewards(rollout: shared.Rollout, scores: list[float]) -> np.ndarray:
    """Scaled by the recent `scores`, which run from 21 in one game to thousands in another."""
    rewards = np.zeros(len(rollout.obs))
    for _, rows, game, over in rollout.stretches:
        if over:
            rewards[rows[-1]] = game.score / (np.square(scores).mean() ** 0.5 or 1)
            game.cut = False  # a cut game is paid too, so to bootstrap it would pay it twice
    return rewards


def train(args: Args, stopping: Callable = lambda: shared.STOP.signals) -> shared.Agent:
    args = shared.checked(args)
    run = shared.Run(args)
    with run.training(SimpleNamespace(parts={}, kept=SimpleNamespace())):
        while run.step < args.total_timesteps and not stopping():
            rollout = run.play()
            scores = [score for score, _, _ in run.state["recent"]]
            metrics = {}
            if args.reward == "dense" or scores:
                rewards = dense_rewards(rollout) if args.reward == "dense" else terminal_rewards(rollout, scores)
                metrics = shared.ppo_update(run, rollout, torch.from_numpy(rewards))
            run.log(rollout, metrics)
    if args.reward == "terminal" and not run.state["recent"]:
        warnings.warn("the actor is untrained: no game has finished")
    return run.agent


if __name__ == "__main__":
    shared.main(train, Args)
