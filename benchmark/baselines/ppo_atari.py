"""PPO on an Atari game's true reward: the ceiling for any learner of rewards, and the floor with --reward terminal.

    python benchmark/baselines/ppo_atari.py --env-id Pong-v5 --reward dense

1. Play.
2. Pay each step the sign of its reward (dense), or pay the last step the game's score (terminal).
3. Train the actor with PPO.

The terminal form is the "vanilla PPO" of "ELO-Rated Sequence Rewards"; docs/baselines.md has the details.
"""

import sys
import warnings
from dataclasses import dataclass, replace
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
    judge = "score"  # never asked: this script is told the score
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
    return rewards


def uncut(rollout: shared.Rollout) -> shared.Rollout:
    """A cut game is paid its score too, so to bootstrap it would pay it twice."""
    return replace(rollout, stretches=[x._replace(game=replace(x.game, cut=False)) for x in rollout.stretches])


def train(args: Args) -> shared.Agent:
    run = shared.Run(args)
    with run.training(SimpleNamespace(parts={}, kept=SimpleNamespace())):
        while run.progress < 1 and not shared.STOP.signals:
            rollout = run.play()
            scores = [score for score, _, _ in run.state["recent"]]
            scores += [game.score for _, _, game, over in rollout.stretches if over]
            metrics = {}
            if args.reward == "dense":
                metrics = shared.ppo_update(run, rollout, torch.from_numpy(dense_rewards(rollout)))
            elif scores:
                rewards = terminal_rewards(rollout, scores[-100:])
                metrics = shared.ppo_update(run, uncut(rollout), torch.from_numpy(rewards))
            run.log(rollout, metrics)
    if args.reward == "terminal" and not run.state["recent"]:
        warnings.warn("the actor is untrained: no game has finished")
    return run.agent


if __name__ == "__main__":
    shared.main(train, Args)
