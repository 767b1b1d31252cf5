"""Return decomposition: learn an Atari game from one number a game, its score.

    python benchmark/baselines/rrd_ppo_atari.py --env-id Pong-v5 --method rrd

1. Play, and keep the steps and the score of each finished game.
2. Fit a reward model so that its sum over a game is the score (least-squares: equation 3),
   or so that its mean over a few sampled steps is the score for each step (rrd: Ren et al. 2022),
   or so that every step gets the game's score, scaled from 0 to 1 (ircr: Gangwani et al. 2020).
3. Train the actor with PPO on the model's reward.

Equations are numbered as in "ELO-Rated Sequence Rewards"; docs/baselines.md lists every departure from the papers.
"""

import sys
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[2]))
import pbrl_ppo_atari as shared
from preference_rl.extras import reward_correlation
from preference_rl.store import WholeGames

FIRST_FIT = 8  # games finished before the first fit
UNIT = 0.02  # scores are scaled to this root mean square for each step, whatever the game pays


@dataclass(init=False)
class Args(shared.RunArgs):
    """Learn an Atari game from one number a game, by spreading the score over the game's steps."""

    method: Literal["least-squares", "rrd", "ircr"] = "rrd"  # how the score is spread
    sampled_steps: int = 512  # steps drawn from a game by rrd (its K) and by ircr
    unbiased: bool = False  # take the sample's variance off rrd's loss, which leaves least squares on average
    reward_inputs: Literal["all", "change"] = "change"  # from RAM, the bytes and their change, or the change alone
    reward_passes: int = 4  # gradient steps an iteration
    reward_games: int = 4  # games drawn for each
    reward_learning_rate: float = 3e-3  # AdamW's, for the reward model
    sparsity: float = 5e-4  # weight of the penalty on each input that the model uses
    replay_games: int = 256  # finished games kept
    kept_steps: int = 5000  # steps kept of each; a longer game is sampled

    algorithm = "rrd"
    judge = "score"  # never asked: this script is told the score
    presets = {("obs", "pixels"): shared.PIXELS | dict(reward_passes=2, reward_learning_rate=1e-3, kept_steps=128)}
    limits = {
        "reward_learning_rate": (1e-6, 1000),
        "sparsity": (0, 1000),
        "reward_passes reward_games": (1, 10_000),
        "sampled_steps kept_steps": (1, 1_000_000),
        "replay_games": (FIRST_FIT, 100_000),
    }


# In these losses for one game, r holds the model's reward for its steps, or for a sample of them.


def least_squares_loss(r: Tensor, score: float, length: int) -> Tensor:
    """Equation 3, with the square that the paper omits."""
    return (score - length * r.mean()) ** 2


def rrd_loss(r: Tensor, score: float, length: int, unbiased: bool) -> Tensor:
    """On average, least squares / length^2 plus the variance of the sample's mean, which `unbiased` takes off."""
    variance = (1 - len(r) / length) * r.var() / len(r) if unbiased and len(r) < length else 0
    return (score / length - r.mean()) ** 2 - variance


def ircr_loss(r: Tensor, score: float, lowest: float, highest: float) -> Tensor:
    """Least when a step's reward is the mean guidance reward of the games that pass through it."""
    guidance = (score - lowest) / (highest - lowest) if highest > lowest else 0.5
    return (r - guidance).square().mean()


class Decomposer:
    """The replay of finished games, and the reward model that learns from their scores."""

    def __init__(self, run: shared.Run):
        self.args = args = run.args
        self.rng = run.rng
        self.model = shared.RewardModel(args, run.envs.num_actions, members=1).to(run.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), args.reward_learning_rate, fused=True)
        self.whole_games = WholeGames(run, self.model.dtype)
        self.parts = {"model": self.model, "model_optimizer": self.optimizer}
        self.kept = SimpleNamespace(games=[])  # each one's score, length and compressed steps

    def add_games(self, rollout: shared.Rollout, steps: np.ndarray) -> None:
        self.model.normalise.update(self.model.inputs(steps[::7]))
        for game, kept in self.whole_games.finished(rollout, steps):
            self.kept.games.append((game.score, game.length, zlib.compress(kept.tobytes(), 1)))
        del self.kept.games[: -self.args.replay_games]

    def fit(self) -> dict:
        args, rng = self.args, self.rng
        scores, lengths = np.array([game[:2] for game in self.kept.games]).T
        scores *= UNIT / (np.square(scores / lengths).mean() ** 0.5 or 1)
        drawn = rng.choice(len(scores), args.reward_games, p=lengths / lengths.sum() if args.method == "rrd" else None)
        samples = [np.frombuffer(zlib.decompress(self.kept.games[i][2]), self.model.dtype) for i in drawn]
        if args.method != "least-squares":
            samples = [rng.choice(steps, min(args.sampled_steps, len(steps)), replace=False) for steps in samples]
        rewards = self.model(np.concatenate(samples))[:, 0]
        losses = []
        for i, r in zip(drawn, rewards.split([len(steps) for steps in samples]), strict=True):
            if args.method == "least-squares":  # each loss is brought to about 1, so that one penalty suits them all
                losses.append(least_squares_loss(r, scores[i], lengths[i]) / (UNIT * lengths.mean()) ** 2)
            elif args.method == "rrd":
                losses.append(rrd_loss(r, scores[i], lengths[i], args.unbiased) / UNIT**2)
            else:
                losses.append(ircr_loss(r, scores[i], scores.min(), scores.max()))
        loss = torch.stack(losses).mean()
        self.optimizer.zero_grad()
        (loss + args.sparsity * self.model.inputs_read()).backward()
        self.optimizer.step()
        return {"losses/reward_loss": loss}

    def rewards(self, steps: np.ndarray) -> Tensor:
        """IRCR's is centred, since its level only pays for staying alive."""
        return shared.actor_reward(self.model.predict(steps), centre=self.args.method == "ircr")


def train(args: Args) -> shared.Agent:
    if args.unbiased and (args.method != "rrd" or min(args.sampled_steps, args.kept_steps) < 2):
        raise shared.RunError("--unbiased needs --method rrd, and 2 or more of --sampled-steps and --kept-steps")
    run = shared.Run(args)
    learner = Decomposer(run)
    with run.training(learner):
        while run.progress < 1 and not shared.STOP.signals:
            rollout = run.play()
            steps = learner.model.steps(rollout.next_obs, rollout.actions)
            learner.add_games(rollout, steps)
            metrics = {}
            if len(learner.kept.games) >= FIRST_FIT:
                for _ in range(args.reward_passes):
                    metrics = learner.fit()
                rewards = learner.rewards(steps)
                metrics |= reward_correlation(rollout, rewards) | shared.ppo_update(run, rollout, rewards)
            run.log(rollout, metrics)
    if len(learner.kept.games) < FIRST_FIT:
        warnings.warn(f"the actor is untrained: fitting starts once {FIRST_FIT} games have finished")
    return run.agent


if __name__ == "__main__":
    shared.main(train, Args)
