"""PBRL: learn an Atari game from a few thousand verdicts on which of two short clips, or whole games, was better.

    python pbrl_ppo_atari.py --env-id Pong-v5 --label-budget 5500

1. Play, and cut the play into segments: clips, or whole games.
2. As the budget allows, ask the judge about the pairs of segments that an ensemble disagrees on.
3. Each member gives every step a reward, and the sums give the chance that a segment is preferred (equation 8).
4. Fit the members to the stored answers by cross-entropy (equation 9).
5. Train the actor with PPO on the ensemble's normalised reward.

The method is that of Christiano et al. 2017, with equations numbered as in "ELO-Rated Sequence Rewards";
docs/pbrl.md lists every departure from those papers.
For the method, read "The method's equations", "Learning the reward" and `train`.
The sections between PPO and the loop are storage.
"""

import copy
import difflib
import functools
import hashlib
import io
import json
import math
import numbers
import os
import signal
import sys
import time
import types
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import envpool
import filelock
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

# ---- Settings ----


@dataclass
class Args:
    """Learn an Atari game from a judge who says which of two clips, or whole games, was better."""

    env_id: str = "Pong-v5"  # any of EnvPool's Atari games
    judge: str = "auto"  # a built-in rule or file.py:function; auto is the paper's rule for the game, else score
    obs: Literal["ram", "pixels"] = "ram"  # what the networks see; pixels has some defaults of its own
    hide_score: bool = False  # blank the score in RAM and pixels
    sticky_actions: bool = False  # on each frame, repeat the last frame's action with probability 0.25
    max_episode_steps: int = 5000  # cut a game at this length
    total_timesteps: int = 5_000_000  # agent steps of four frames; a larger number extends a resumed run
    seed: int = 1  # seeds the networks, the sampling and every environment
    device: str = "auto"  # a torch device; auto is the GPU when there is one
    num_threads: int = 0  # cores to use; 0 is all of them
    overlap: bool = False  # play the next rollout while learning from this one
    compile: bool = False  # torch.compile the policy and PPO's loss, with CUDA graphs on a GPU
    run_dir: str = ""  # where the run is kept; by default a new folder under runs/
    resume: bool = False  # carry on the run in --run-dir, with its settings
    track: bool = False  # send the metrics to Weights & Biases
    wandb_project_name: str = "preference-rl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team

    segment_length: int = 25  # steps in a clip; 0 asks about whole games, which from RAM lowers the default --sparsity
    label_budget: int = 5500  # the most questions that the run may ask; a resume may change it
    labels_from: list[str] = field(default_factory=list)  # run folders whose answers to learn from as well
    queries: Literal["disagreement", "uniform"] = "disagreement"  # how pairs are chosen
    label_noise: float = 0.1  # the share of answers that the loss takes to be random
    ensemble_size: int = 3  # reward models, each fitted to its own resample of the answers
    reward_inputs: Literal["all", "change"] = "all"  # from RAM, the bytes and their change, or the change alone
    reward_passes: int = 8  # gradient steps an iteration
    reward_batch: int = 1600  # each draws answered pairs until they hold this many steps
    reward_learning_rate: float = 1e-3  # AdamW's, for the reward model
    sparsity: float = 1e-3  # weight of the penalty on each input that the model uses
    kept_steps: int = 5000  # steps kept of a whole game; a longer game is sampled
    store_megabytes: float = 200  # room for answered pairs, compressed; past it, the oldest go

    num_envs: int = 32  # games in play
    num_steps: int = 128  # steps of each in an iteration
    learning_rate: float = 1e-3  # Adam's, for PPO
    anneal_lr: bool = True  # lower it in a line to 0 at the last step
    restart_step: int = 0  # at this step PPO starts afresh, on the reward learned so far; 0 is never
    gamma: float = 0.99  # PPO's discount
    gae_lambda: float = 0.95  # the advantage estimate's lambda
    update_epochs: int = 3  # PPO's passes over a rollout
    num_minibatches: int = 8  # gradient steps in each
    clip_coef: float = 0.2  # PPO's clip on the probability ratio
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the baseline's loss
    max_grad_norm: float = 0.5  # PPO's gradient is scaled down to this norm


ALGORITHM = "pbrl"
PIXEL_DEFAULTS = Args(learning_rate=5e-4, num_minibatches=16, reward_passes=4, reward_batch=400, kept_steps=128)
GAME_DEFAULTS = Args(sparsity=1e-4)  # a game's sum is scaled down, so the same penalty would drown its rare events
METHOD_LIMITS = {
    "reward_learning_rate": (1e-6, 1000),
    "sparsity": (0, 1000),
    "label_noise": (0, 0.99),
    "label_budget": (0, 10**9),
    "segment_length": (0, 10**4),
    "ensemble_size": (1, 100),
    "reward_passes": (1, 10**4),
    "reward_batch kept_steps": (1, 10**6),
    "store_megabytes": (0.001, 10**6),
}
CANDIDATES = 10  # pairs drawn for each that is asked by disagreement

LONGEST = 10**6  # steps in a game
LIMITS = METHOD_LIMITS | {
    "learning_rate clip_coef max_grad_norm": (1e-6, 1000),
    "ent_coef vf_coef num_threads": (0, 1000),
    "gamma": (0, 0.9999),
    "gae_lambda": (0, 1),
    "seed": (0, 2**63),
    "total_timesteps": (1, 10**12),
    "restart_step": (0, 10**12),
    "max_episode_steps": (1, LONGEST),
    "num_envs num_steps num_minibatches update_epochs": (1, 10**4),
}
MAY_CHANGE = ["total_timesteps", "judge", "device", "num_threads", "overlap", "compile", "run_dir", "resume", "track"]
MAY_CHANGE += ["wandb_project_name", "wandb_entity", "label_budget"]
FORMAT_VERSION = 1
CHECKPOINT_SECONDS = 20
WARN_AFTER = 8  # finished games
STOP = types.SimpleNamespace(signals=[], at_once=False)  # as a rule, a signal lets the iteration end


Metrics = dict[str, Any]  # numbers, or tensors that stay on their device until they are logged


class RunError(Exception):
    """A fault that the user can mend: shown as one line, with exit code 2."""


@contextmanager
def blame(subject: object) -> Iterator[None]:
    """Turn whatever goes wrong with a user's file, judge or device into a RunError that names it."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"{subject}: {type(error).__name__}: {error}") from error


@contextmanager
def interruptible() -> Iterator[None]:
    """For a wait that may last hours: a signal ends it at once."""
    try:
        STOP.at_once = True
        if STOP.signals:
            raise KeyboardInterrupt
        yield
    finally:
        STOP.at_once = False


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def checked(args: Args) -> Args:
    """Refuse settings that cannot work, and spell out the game and the run folder."""
    for names, (low, high) in LIMITS.items():
        for name in names.split():
            if (value := getattr(args, name)) is not None and not low <= value <= high:
                raise RunError(f"--{name.replace('_', '-')} must be from {low} to {high}, not {value}")
    if args.restart_step >= args.total_timesteps and not args.resume:
        raise RunError(f"--restart-step must be below --total-timesteps, which is {args.total_timesteps}")
    games = [name for name, spec in envpool.registration.registry.specs.items() if spec[0] == "envpool.atari"]
    env_id = args.env_id.removeprefix("ALE/")
    if env_id not in games:
        nearest = difflib.get_close_matches(env_id.replace("NoFrameskip", "").title(), games, 1, cutoff=0)[0]
        raise RunError(f"--env-id {args.env_id} is not one of EnvPool's Atari games; the nearest is {nearest}")
    if args.hide_score and env_id not in SCORE_AT:
        raise RunError(f"--hide-score knows where the score is only in {', '.join(SCORE_AT)}")
    name = f"{env_id}__{ALGORITHM}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return checked_method(replace(args, env_id=env_id, run_dir=os.path.expanduser(args.run_dir or f"runs/{name}")))


def checked_method(args: Args) -> Args:
    if args.segment_length > min(args.num_steps, args.max_episode_steps):
        raise RunError("a clip must fit in --num-steps and --max-episode-steps: raise them, or lower --segment-length")
    return checked_labels(args)


@dataclass
class Game:
    """A game's record. To replay it, seed one environment, reset it `resets` times and feed it `inputs`."""

    score: float
    length: int
    rewards: np.ndarray
    actions: np.ndarray
    cut: bool  # stopped by the cap
    env_id: str
    env_seed: int
    resets: int
    inputs: np.ndarray  # a row for each step: its action or, with sticky actions, that of each of its four frames
    checksum: int  # the CRC-32 of the RAM after each input


# ---- Judges: 1 if game a is better, 0 if b is, 0.5 for a draw, None for "cannot say" ----

Judge = Callable[[Game, Game], float | None]


def higher(rank: Callable[[Game], Any]) -> Judge:
    """The judge who prefers the higher rank. In a tuple, each entry breaks the ties of the one before."""
    return lambda a, b: 0.5 if rank(a) == rank(b) else float(rank(a) > rank(b))


JUDGES = {
    "score": higher(lambda game: game.score),
    "reward": higher(lambda game: game.score),  # the paper's name for it
    "normal": higher(lambda game: (game.score, game.length if game.score <= 0 else 0)),
    "ball-control": higher(lambda game: (game.score, game.length)),
    "aggressive": higher(lambda game: (game.score, -np.sign(game.score) * game.length)),
    "space-invaders": higher(lambda game: (game.length, game.score)),
    "beam-rider": higher(lambda game: game.score + game.length),
}
JUDGES["sudden-death"] = JUDGES["normal"]  # and Atari.step ends the game at a score of -5
PAPER_JUDGES = {"Pong-v5": "normal", "SpaceInvaders-v5": "space-invaders", "BeamRider-v5": "beam-rider"}


def judge_name(args: Args) -> str:
    """The rule's own name, or the file's full path, so that a resume finds it from any folder."""
    judge = PAPER_JUDGES.get(args.env_id, "score") if args.judge == "auto" else args.judge
    file, _, function = judge.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{function}" if file else judge.replace("_", "-")


def load_judge(args: Args) -> Judge:
    if (name := args.judge) in JUDGES:
        return JUDGES[name]
    file, _, function = name.rpartition(":")
    if not file:
        raise RunError(f"unknown judge {name!r}: give file.py:function or one of {', '.join(JUDGES)}")
    module = sys.modules["user_judge"] = types.ModuleType("user_judge")
    module.__file__ = file
    sys.path.append(str(Path(file).parent))  # a judge may import its neighbours
    with blame(f"cannot load the judge {name}"):
        exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
        if not callable(judge := getattr(module, function)):
            raise TypeError(f"{function} is not a function")
        if hasattr(judge, "prepare"):
            judge.prepare(args)
    return judge


def ask(judge: Judge, a: Game, b: Game) -> float | None:
    with blame("the judge failed"):
        verdict = judge(a, b)
    if verdict is not None and not (isinstance(verdict, numbers.Real | np.bool_) and verdict in (0, 0.5, 1)):
        raise RunError(f"the judge returned {verdict!r:.80}, not 1, 0, 0.5 or None")
    return None if verdict is None else float(verdict)


# ---- Environment ----

SCORE_AT = {  # RAM bytes (the score, and what the game derives from it to draw the digits) and screen rows
    "Pong-v5": ([7, 13, 14, 69, 71, 73, 75], range(0, 9)),
    "SpaceInvaders-v5": ([102, 104], range(4, 8)),
    "BeamRider-v5": ([9, 10, 11], range(4, 8)),
    "Breakout-v5": ([76, 77, 80, 82, 84], range(2, 6)),
}


def make_pool(args: Args, seeds: list[int]) -> Any:
    frame_skip = 1 if args.sticky_actions else 4
    no_screen = {"img_height": 1, "img_width": 1, "use_inter_area_resize": False} if args.obs == "ram" else {}
    return envpool.make_gymnasium(
        args.env_id,
        num_envs=len(seeds),
        seed=seeds,
        num_threads=args.num_threads,
        frame_skip=frame_skip,
        stack_num=1,
        max_episode_steps=2**30,  # Atari.step applies the cap
        render_mode="rgb_array",  # costs nothing until a tool asks for the screen
        **no_screen,
    )


class Atari:
    """The games in play. The caller resets a finished one at once, so EnvPool's late reset step never happens."""

    def __init__(self, args: Args, rng: np.random.Generator, seeds: list[int] | None = None):
        n, cap = args.num_envs, args.max_episode_steps
        self.args, self.rng, self.ids = args, rng, np.arange(n, dtype=np.int32)
        self.seeds = seeds or rng.choice(2**31, n, replace=False).tolist()  # one integer gives run 2 run 1's games
        self.pool = make_pool(args, self.seeds)
        self.num_actions = int(self.pool.action_space.n)
        self.frames = np.zeros((n, 2, 128) if args.obs == "ram" else (n, 4, 84, 84), np.uint8)  # the actor's view
        frame = "frame", "u1", self.frames.shape[2:]
        self.states = np.zeros(n, [frame, ("action", "i4"), ("time", "i4"), ("checksum", "u4")])
        self.score, self.resets, self.held = np.zeros(n), np.zeros(n, int), np.zeros(n, np.int32)
        self.rewards, self.actions = np.zeros((n, cap), np.float32), np.zeros((n, cap), np.int8)
        self.inputs = np.zeros((n, cap, 4 if args.sticky_actions else 1), np.int8)
        self.reset(self.ids)

    def observe(self, screen: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        frame = (info["ram"] if self.args.obs == "ram" else screen[:, 0]).copy()
        if self.args.hide_score:
            frame[:, SCORE_AT[self.args.env_id][self.args.obs == "pixels"]] = 0
        return frame

    def reset(self, ids: np.ndarray) -> None:
        frame = self.observe(*self.pool.reset(ids))
        self.states[ids] = self.score[ids] = self.held[ids] = 0
        self.frames[ids], self.states["frame"][ids] = frame[:, None], frame
        self.resets[ids] += 1

    def step(self, actions: np.ndarray, inputs: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns which games ended and which were cut. The reward goes into the game's record and nowhere else."""
        now, frame, checksum = self.states["time"].copy(), self.states["frame"], self.states["checksum"]
        reward, ended = np.zeros(len(now), np.float32), np.zeros(len(now), bool)
        for part in range(self.inputs.shape[2]):
            sticks = self.args.sticky_actions and self.rng.random(len(now)) < 0.25
            self.held = (np.where(sticks, self.held, actions) if inputs is None else inputs[:, part]).astype(np.int32)
            self.inputs[self.ids, now, part] = self.held
            if len(live := self.ids[~ended]):
                screen, gain, ended[live], _, info = self.pool.step(self.held[live], live)
                seen = self.observe(screen, info)
                # Sprites flicker, so a screen is the brighter of the last two frames, as EnvPool's own is.
                frame[live] = np.maximum(frame[live], seen) if part == 3 and self.args.obs == "pixels" else seen
                reward[live] += gain
                checksum[live] = list(map(zlib.crc32, info["ram"], checksum[live].tolist()))
        self.frames = np.concatenate([self.frames[:, 1:], frame[:, None]], axis=1)
        self.states["action"], self.states["time"] = actions, now + 1
        self.rewards[self.ids, now], self.actions[self.ids, now] = reward, actions
        self.score += reward
        if self.args.judge == "sudden-death":
            ended |= self.score <= -5
        return ended, ~ended & (now + 1 >= self.args.max_episode_steps)

    def game(self, i: int, cut: bool) -> Game:
        k = int(self.states["time"][i])
        rewards, actions, inputs = (record[i, :k].copy() for record in (self.rewards, self.actions, self.inputs))
        origin = self.args.env_id, self.seeds[i], int(self.resets[i])
        return Game(
            float(self.score[i]), k, rewards, actions, bool(cut), *origin, inputs, int(self.states["checksum"][i])
        )


# ---- Networks ----


def tensor(values: Any, beside: Tensor, dtype: type | None = None) -> Tensor:
    """The values on another tensor's device. The copy does not wait for a GPU to finish its queue."""
    return torch.from_numpy(np.ascontiguousarray(values, dtype)).to(beside.device, non_blocking=True)


def compiled(function: Callable[..., Any], wanted: bool) -> Callable[..., Any]:
    return torch.compile(function, mode="reduce-overhead") if wanted else function


class Normalise(nn.Module):
    """Standardises each input by its running mean and variance."""

    def __init__(self, *shape: int):
        super().__init__()
        self.mean, self.var = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.count, self.scale = nn.Buffer(torch.zeros(())), nn.Buffer(torch.ones(shape))

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        x = x.to(dtype, copy=True).sub_(self.mean.to(dtype)).mul_(self.scale.to(dtype)).clamp_(-5, 5)
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x  # or the CNN converts it twice

    def update(self, x: Tensor) -> None:
        x, weight = x.to(torch.float32, copy=True), 1 / self.count.add_(1)
        shift = (mean := x.mean(0)) - self.mean
        self.var.lerp_(x.sub_(mean).square_().mean(0) + (1 - weight) * shift**2, weight)  # x.var(0) is far slower
        self.mean.add_(weight * shift)
        self.scale.copy_((self.var + 0.01).rsqrt())


def layer_init(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def mlp(*sizes: int, gain: float) -> nn.Sequential:
    hidden = [(layer_init(nn.Linear(i, o)), nn.ReLU(True)) for i, o in zip(sizes[:-2], sizes[1:-1], strict=True)]
    return nn.Sequential(*sum(hidden, ()), layer_init(nn.Linear(sizes[-2], sizes[-1]), gain))


def cnn(frames: int, width: int, outputs: int) -> nn.Sequential:
    shapes = (frames, width, 8, 4), (width, 2 * width, 4, 2), (2 * width, 2 * width, 3, 1)
    convs = [layer_init(nn.Conv2d(*shape)).to(memory_format=torch.channels_last) for shape in shapes]  # type: ignore
    layers = [part for conv in convs for part in (conv, nn.ReLU(True))]
    return nn.Sequential(*layers, nn.Flatten(), layer_init(nn.Linear(2 * width * 7 * 7, outputs)), nn.ReLU(True))


class Agent(nn.Module):
    """PPO's policy and its value baseline."""

    def __init__(self, obs: str, num_actions: int):
        super().__init__()
        self.ram = obs == "ram"
        self.low_precision = not self.ram and torch.cpu.get_capabilities().get("avx512_bf16", False)
        self.normalise = Normalise(256) if self.ram else Normalise(4, 84, 84)
        self.trunk = nn.Identity() if self.ram else cnn(4, 32, 512)
        sizes = (256, 128, 128) if self.ram else (512,)
        self.actor, self.value = mlp(*sizes, num_actions, gain=0.01), mlp(*sizes, 1, gain=1)

    def inputs(self, frames: np.ndarray) -> Tensor:
        if self.ram:  # the bytes, and their change since the last step
            frames = np.concatenate([frames[:, 1], (frames[:, 1] - frames[:, 0]).view(np.int8)], axis=1)
        return tensor(frames, self.normalise.mean)

    def features(self, x: Tensor) -> Tensor:
        if self.low_precision and x.is_cpu:
            with torch.autocast("cpu"):
                return self.trunk(self.normalise(x, torch.bfloat16)).float()
        return self.trunk(self.normalise(x))

    def logits(self, x: Tensor) -> Tensor:
        return self.actor(self.features(x))

    def forward(self, x: Tensor) -> Tensor:
        """A column for each action's log probability, and one for the value."""
        features = self.features(x)
        return torch.cat([self.actor(features).log_softmax(1), self.value(features)], dim=1)


class RewardModel(nn.Module):
    """An ensemble. Each member gives a step a reward from the frames before and after it, and the action between."""

    def __init__(self, args: Args, num_actions: int, members: int):
        super().__init__()
        self.ram, self.num_actions = args.obs == "ram", num_actions
        self.width = 128 if self.ram and args.reward_inputs == "change" else 256
        self.normalise = Normalise(self.width) if self.ram else Normalise(2, 84, 84)
        self.trunks = nn.ModuleList(cnn(2, 16, 256) for _ in range(0 if self.ram else members))
        self.heads = nn.ModuleList(mlp(self.width + num_actions, 64, 64, 1, gain=0.01) for _ in range(members))

    def inputs(self, steps: np.ndarray) -> Tensor:
        frames = steps["frames"]
        if self.ram:
            change = (frames[:, 1] - frames[:, 0]).view(np.int8)
            frames = change if self.width == 128 else np.concatenate([frames[:, 1], change], axis=1)
        return tensor(frames, self.normalise.mean)

    def forward(self, steps: np.ndarray) -> Tensor:
        x = self.normalise(self.inputs(steps))
        action = tensor(np.eye(self.num_actions, dtype=np.float32)[steps["action"]], x)
        if self.ram:  # the members share one input
            x = torch.cat([x, action], dim=1)
            return torch.cat([head(x) for head in self.heads], dim=1)
        members = zip(self.trunks, self.heads, strict=True)
        return torch.cat([head(torch.cat([trunk(x), action], dim=1)) for trunk, head in members], dim=1)

    def inputs_used(self) -> Tensor:
        """A group lasso. Many a reward fits the feedback; prefer one that reads few inputs."""
        return torch.stack([head.get_parameter("0.weight").norm(dim=0).sum() for head in self.heads]).mean()


# ---- The method's equations. A column holds one member's figures ----


def segment_totals(means: Tensor, lengths: np.ndarray, mean_length: float) -> Tensor:
    """The sums in equation 8. Long ones are scaled to a clip of 25 steps, or one gradient step would saturate it."""
    return means * tensor(lengths, means)[:, None] * min(1, 25 / mean_length)


def preference(total_a: Tensor, total_b: Tensor, label_noise: float) -> Tensor:
    """Equation 8, for a judge who sometimes answers at random."""
    return (1 - label_noise) * torch.sigmoid(total_a - total_b) + label_noise / 2


def preference_loss(total_a: Tensor, total_b: Tensor, verdict: Tensor, label_noise: float) -> Tensor:
    """Equation 9, for each pair. A draw is half a win for each side."""
    a_wins, b_wins = preference(total_a, total_b, label_noise), preference(total_b, total_a, label_noise)
    return -verdict * (a_wins + 1e-12).log() - (1 - verdict) * (b_wins + 1e-12).log()


def questions_due(progress: float, budget: int) -> int:
    """An eleventh at once, then a rate that falls as 1 / (1 + 10 progress), until nine tenths of the run."""
    return min(budget, math.ceil(budget * (1 + 10 * math.log(1 + 10 * progress, 10)) / 11))


def actor_reward(r: Tensor, centre: bool) -> Tensor:
    """Normalise each member, average, and set the scale. Clips leave the reward's level open; whole games fix it."""

    def normalised(x: Tensor) -> Tensor:
        x = x - centre * x.mean(0)
        return x / (x.square().mean(0).sqrt() + 1e-12)

    return (0.15 * normalised(normalised(r).mean(1))).clamp(-1, 1)


# ---- Playing ----


@dataclass
class Stretch:
    """The part of one game that lies in a rollout."""

    env: int
    rows: np.ndarray
    game: Game  # from its first step, which may lie in an earlier rollout
    over: bool


@dataclass
class Rollout:
    frames: np.ndarray  # a row for each step, then for each state that play stopped in and each final state
    states: np.ndarray
    after: np.ndarray  # (steps, envs): the row that each step led to
    actions: np.ndarray
    logits: np.ndarray  # that the actions were drawn from
    ended: np.ndarray
    cut: np.ndarray
    stretches: list[Stretch]  # in the order of their last steps


@torch.no_grad()
def play(envs: Atari, agent: Agent, num_steps: int) -> Rollout:
    n, policy = len(envs.ids), compiled(agent.logits, envs.args.compile and not envs.args.overlap)
    after = np.arange(n, (num_steps + 1) * n).reshape(num_steps, n)
    frames, states = (np.empty((2 * after.size + n, *x.shape[1:]), x.dtype) for x in (envs.frames, envs.states))
    record, stretches, first_row, used = [], [], np.arange(n), after.size + n  # unused rows take no memory
    frames[:n], states[:n] = envs.frames, envs.states
    for t in range(num_steps):
        logits = policy(agent.inputs(envs.frames)).cpu().numpy()
        actions = (logits + envs.rng.gumbel(size=logits.shape)).argmax(1)  # a draw from the softmax, outside any graph
        ended, cut = envs.step(actions)
        record.append((actions, logits, ended, cut))
        for i in envs.ids[ended | cut | (t == num_steps - 1)].tolist():
            rows = np.arange(first_row[i], (t + 1) * n, n)
            stretches.append(Stretch(i, rows, envs.game(i, cut[i]), bool(ended[i] | cut[i])))
        if len(over := envs.ids[ended | cut]):
            final, used = used + np.arange(len(over)), used + len(over)
            frames[final], states[final] = envs.frames[over], envs.states[over]
            first_row[over], after[t, over] = after[t, over], final
            envs.reset(over)
        frames[(t + 1) * n : (t + 2) * n], states[(t + 1) * n : (t + 2) * n] = envs.frames, envs.states
    actions, logits, ended, cut = map(np.stack, zip(*record, strict=True))
    return Rollout(frames[:used], states[:used], after, actions, logits, ended, cut, stretches)


def rollouts(args: Args, envs: Atari, agent: Agent) -> Generator[Rollout, None, None]:
    """With --overlap, a copy of the agent plays the next rollout while the caller learns from this one."""
    while not args.overlap:
        yield play(envs, agent, args.num_steps)
    player = copy.deepcopy(agent)
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(torch.get_num_threads(),)) as thread:
        rollout = play(envs, player, args.num_steps)
        while True:
            player.load_state_dict(agent.state_dict())
            upcoming = thread.submit(play, envs, player, args.num_steps)
            yield rollout
            rollout = upcoming.result()


@torch.no_grad()
def in_batches(function: Callable[[Any], Tensor], rows: np.ndarray | Tensor) -> Tensor:
    size = 2048 if rows[:1].nbytes < 1000 else 256  # small enough that the allocator reuses its memory
    return torch.cat([function(rows[i : i + size]) for i in range(0, len(rows), size)])


# ---- Learning the reward ----


def step_dtype(envs: Atari) -> np.dtype:
    return np.dtype([("frames", "u1", (2, *envs.frames.shape[2:])), ("action", "i1")])


def steps_of(rollout: Rollout, dtype: np.dtype) -> np.ndarray:
    """What the reward model sees of each row."""
    steps = np.empty(rollout.after.size, dtype)
    steps["frames"], steps["action"] = rollout.frames[rollout.after.ravel(), -2:], rollout.actions.ravel()
    return steps


def finished_games(
    rollout: Rollout, steps: np.ndarray, kept: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Game, np.ndarray]]:
    """Each finished game with its steps or, if its row of `kept` cannot hold them all, a sample without repeats."""
    room = kept.shape[1]
    for stretch in rollout.stretches:
        times = np.arange(stretch.game.length - len(stretch.rows), stretch.game.length)
        slots = np.where(times < room, times, rng.integers(times + 1))  # a reservoir
        kept[stretch.env, slots[slots < room]] = steps[stretch.rows[slots < room]]
        if stretch.over:
            yield stretch.game, kept[stretch.env, : stretch.game.length].copy()


def pack(steps: np.ndarray) -> bytes:
    return zlib.compress(steps.tobytes(), 1)  # one step is much like the next


def unpack(packed: bytes, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), dtype)


def reward_correlation(rollout: Rollout, predicted: Tensor) -> dict[str, float]:
    """For the logs alone. Left out where either reward is constant."""
    true = np.zeros(rollout.after.size)
    for stretch in rollout.stretches:
        true[stretch.rows] = stretch.game.rewards[-len(stretch.rows) :]
    guess = predicted.cpu().numpy().ravel()
    return {"reward/correlation": np.corrcoef(true, guess)[0, 1].item()} if np.ptp(true) and np.ptp(guess) else {}


def clips(rollout: Rollout, k: int, rng: np.random.Generator) -> Iterator[tuple[Game, np.ndarray]]:
    """Clips that neither overlap nor leave their game, with their rows. A clip is the last k steps of its `inputs`."""
    for stretch in rollout.stretches:
        game, size = stretch.game, len(stretch.rows)
        for last in range(k + rng.integers(size % k + 1), size + 1, k):
            end = game.length - size + last
            rewards, actions, inputs = game.rewards[end - k : end], game.actions[end - k : end], game.inputs[:end]
            clip = replace(game, score=float(rewards.sum()), length=k, rewards=rewards, actions=actions, inputs=inputs)
            rows = stretch.rows[last - k : last]
            checksum = int(rollout.states["checksum"][rollout.after.flat[rows[-1]]])
            yield replace(clip, cut=game.cut and end == game.length, checksum=checksum), rows


Stored = tuple[int, bytes]  # a segment's length, and its packed steps


@dataclass
class Segment:
    game: Game
    steps: np.ndarray
    rewards: np.ndarray  # each member's mean over the steps, from before it was trained on them

    @functools.cached_property
    def stored(self) -> Stored:
        return self.game.length, pack(self.steps)


class RewardLearner:
    """The store of answered pairs, and the ensemble that learns from them."""

    def __init__(self, args: Args, judge: Judge, envs: Atari, device: torch.device):
        self.args, self.judge, self.dtype = args, judge, step_dtype(envs)
        self.model = RewardModel(args, envs.num_actions, args.ensemble_size).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), args.reward_learning_rate, fused=True)
        room = 0 if args.segment_length else min(args.kept_steps, args.max_episode_steps)
        self.kept = np.zeros((args.num_envs, room), self.dtype)  # of the games in play
        self.recent: deque[Segment] = deque(maxlen=16)  # partners for new segments, since whole games come singly
        self.labels = Labels(args, judge, envs.num_actions)
        self.store: deque[tuple[Stored, Stored, float, list[int]]] = deque()  # a, b, the verdict, members' weights
        self.held_out: deque[bool] = deque(maxlen=100)
        self.step = self.decided = 0

    def choose(self, new: list[Segment], count: int, rng: np.random.Generator) -> list[tuple[Segment, Segment]]:
        """Pairs of a new segment and an earlier one, none twice."""
        pool = [*self.recent, *new]
        first = np.arange(len(pool)).cumsum() - np.arange(len(pool))  # segment i's pairs are numbered from first[i]
        pairs = range(first[len(self.recent)], math.comb(len(pool), 2))
        drawn = pairs.start + rng.choice(len(pairs), min(len(pairs), CANDIDATES * count), replace=False)
        later = first.searchsorted(drawn, "right") - 1
        earlier = drawn - first[later]
        if self.args.queries == "disagreement" and self.decided:
            lengths = np.array([segment.game.length for segment in pool])
            totals = segment_totals(torch.from_numpy(np.stack([s.rewards for s in pool])), lengths, lengths.mean())
            spread = preference(totals[later], totals[earlier], 0).var(1, correction=0).numpy()
            later, earlier = np.stack([later, earlier])[:, np.argsort(-spread, kind="stable")]
        return [(pool[i], pool[j]) for i, j in zip(later[:count], earlier[:count], strict=True)]

    def query(self, pairs: list[tuple[Segment, Segment]], rng: np.random.Generator) -> None:
        for i, verdict in self.labels.ask([(a.game, b.game) for a, b in pairs]):
            a, b = pairs[i]
            self.remember(a.stored, b.stored, verdict, rng)
            if verdict != 0.5:
                gap = (a.game.length * a.rewards - b.game.length * b.rewards).sum()
                self.held_out.append(bool(gap > 0) == verdict)

    def replayed(self, game: Game, states: np.ndarray, rng: np.random.Generator) -> Stored:
        times = np.sort(rng.permutation(game.length)[: self.args.kept_steps])
        steps = np.empty(len(times), self.dtype)
        steps["frames"], steps["action"] = states["frame"][np.stack([times, times + 1], 1)], game.actions[times]
        return game.length, pack(steps)

    def remember(self, a: Stored, b: Stored, verdict: float, rng: np.random.Generator) -> None:
        size = self.args.ensemble_size
        weights = rng.poisson(size=size).tolist() if size > 1 else [1]  # its count in each member's resample
        self.store.append((a, b, verdict, weights))
        self.decided += verdict != 0.5

    def forget(self) -> None:
        size = sum(len(a[1]) + len(b[1]) for a, b, _, _ in self.store)
        while size > self.args.store_megabytes * 1e6 and len(self.store) > 1:
            size -= sum(len(packed) for _, packed in self.store.popleft()[:2])

    def fit(self, mean_length: float, rng: np.random.Generator) -> Metrics:
        args = self.args
        pairs = math.ceil(args.reward_batch / (2 * min(mean_length, max(args.kept_steps, args.segment_length))))
        drawn = [self.store[i] for i in rng.integers(len(self.store), size=pairs)]
        a, b, verdicts, weights = zip(*drawn, strict=True)
        steps = [unpack(packed, self.dtype) for _, packed in a + b]
        r = self.model(np.concatenate(steps))
        sizes = np.array([len(part) for part in steps])
        owner = tensor(np.arange(len(steps)).repeat(sizes), r)
        means = r.new_zeros(len(steps), r.shape[1]).index_add(0, owner, r) / tensor(sizes, r)[:, None]
        total_a, total_b = segment_totals(means, np.array([length for length, _ in a + b]), mean_length).chunk(2)
        losses = preference_loss(total_a, total_b, tensor(verdicts, r, np.float32)[:, None], args.label_noise)
        loss = (tensor(weights, r) * losses).mean()
        self.optimizer.zero_grad()
        (loss + args.sparsity * self.model.inputs_used()).backward()
        self.optimizer.step()
        return {"losses/reward_loss": loss.detach()}

    def update(self, rollout: Rollout, rng: np.random.Generator) -> Metrics:
        args, steps = self.args, steps_of(rollout, self.dtype)
        self.step += len(steps)
        self.model.normalise.update(self.model.inputs(steps[::7]))
        self.predicted = in_batches(self.model, steps)
        if args.segment_length:
            cut, predicted = clips(rollout, args.segment_length, rng), self.predicted.cpu().numpy()
            new = [Segment(clip, steps[rows], predicted[rows].mean(0)) for clip, rows in cut]
        else:
            games = finished_games(rollout, steps, self.kept, rng)
            new = [Segment(game, kept, in_batches(self.model, kept).mean(0).cpu().numpy()) for game, kept in games]
        for answer in self.labels.catch_up(lambda game, states: self.replayed(game, states, rng)):
            self.remember(*answer, rng)
        due = questions_due((self.step - len(steps)) / args.total_timesteps, args.label_budget) - self.labels.asked
        if due > 0 and new:
            self.query(self.choose(new, min(due, 2 * len(new)), rng), rng)
        self.recent += new
        self.forget()
        metrics: Metrics = {"reward/questions": self.labels.asked, "reward/stored": len(self.store)}
        metrics |= getattr(self.judge, "metrics", {})
        if not self.decided:
            self.labels.check_budget()
            return metrics
        mean_length = sum(a[0] + b[0] for a, b, _, _ in self.store) / (2 * len(self.store))
        for _ in range(args.reward_passes):
            metrics |= self.fit(mean_length, rng)
        metrics["reward/draws"] = sum(label[2] == 0.5 for label in self.store) / len(self.store)
        if self.held_out:
            metrics["reward/held_out_accuracy"] = sum(self.held_out) / len(self.held_out)
        return metrics | reward_correlation(rollout, self.rewards(rollout))

    def waits_for(self) -> str:
        if not (self.decided or self.labels.asked):
            return "no two games have lasted a clip" if self.args.segment_length else "no two games have finished"
        return "" if self.decided else "the judge has only drawn or passed so far"

    def rewards(self, rollout: Rollout) -> Tensor:
        level_is_open = all(a[0] == b[0] for a, b, _, _ in self.store)  # a constant added to r then changes no verdict
        return actor_reward(self.predicted, centre=level_is_open).view(rollout.after.shape)

    def state_dict(self) -> dict[str, Any]:
        lists = {"store": list(self.store), "held_out": list(self.held_out)}
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return (
            state | lists | {"counts": (self.step, self.decided), "labels": (self.labels.asked, self.labels.borrowed)}
        )

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.store += saved["store"]
        self.held_out += saved["held_out"]
        self.step, self.decided = saved["counts"]
        self.labels.asked, self.labels.borrowed = saved["labels"]


# ---- PPO ----


def advantages(rollout: Rollout, rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE, from a value for each row. A cut game is bootstrapped from its last state, and an ended one is not."""
    next_value = tensor(~rollout.ended, values) * values[tensor(rollout.after, values)]
    advantage = rewards + gamma * next_value - values[: rewards.numel()].view_as(rewards)
    decay = gamma * gae_lambda * tensor(~rollout.ended & ~rollout.cut, values)
    for t in reversed(range(len(advantage) - 1)):
        advantage[t].addcmul_(decay[t], advantage[t + 1])
    return advantage.ravel()


def ppo_loss(args: Args, agent: Agent, x: Tensor, action: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A minibatch's loss, and its parts for the logs."""
    new = agent(x)
    logprobs, value, (old_logprob, advantage, returns) = new[:, :-1], new[:, -1], targets.T
    log_ratio = logprobs.gather(1, action)[:, 0] - old_logprob
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
    value_loss = (value - returns).square().mean() / 2
    entropy = -(logprobs.exp() * logprobs).sum(1).mean()
    parts = torch.stack([policy_loss, value_loss, entropy, (ratio - 1 - log_ratio).mean()])
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, parts.detach()


def follow_schedule(args: Args, agent: Agent, optimizer: torch.optim.Optimizer, step: int, num_actions: int) -> float:
    """Set the learning rate. A restart, which sheds the habits that an early reward taught, begins its line again."""
    start = args.restart_step if step >= args.restart_step else 0
    if start and step - start < args.num_envs * args.num_steps:
        agent.load_state_dict(dict(Agent(args.obs, num_actions).named_parameters()), strict=False)  # not the buffers
        optimizer.state.clear()
    rate = args.learning_rate * (1 - args.anneal_lr * (step - start) / (args.total_timesteps - start))
    optimizer.param_groups[0]["lr"] = rate
    return rate


def ppo_update(
    args: Args, agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, rewards: Tensor
) -> Metrics:
    size, x = rewards.numel(), agent.inputs(rollout.frames)
    old, actions = in_batches(agent, x), tensor(rollout.actions.reshape(-1, 1), x)
    advantage = advantages(rollout, rewards, old[:, -1], args.gamma, args.gae_lambda)
    standardised = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
    played = tensor(rollout.logits, x).flatten(0, 1).log_softmax(1)
    old_logprob, played_logprob = old.gather(1, actions)[:, 0], played.gather(1, actions)[:, 0]
    weight = (old_logprob - played_logprob).exp().clamp(max=2)  # 1, unless --overlap played one update behind
    targets = torch.stack([old_logprob, weight * standardised, advantage + old[:size, -1]], dim=1)
    parameters, loss_of = list(agent.parameters()), compiled(ppo_loss, args.compile)
    for _ in range(args.update_epochs):
        for batch in tensor(torch.randperm(size).numpy(), x).chunk(args.num_minibatches):
            optimizer.zero_grad()
            loss, parts = loss_of(args, agent, x.index_select(0, batch), actions[batch], targets[batch])
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()
    names = "losses/policy_loss", "losses/value_loss", "losses/entropy", "losses/approx_kl"
    return dict(zip(names, parts.clone(), strict=True))


# ---- The run folder ----


def write(path: Path, data: bytes, append: bool = False) -> None:
    """Add to a file, or replace it in one move, so that a crash or a full disk leaves the old one whole."""
    target = path if append else path.with_suffix(".tmp")
    with blame(f"cannot write {path}"):
        try:
            with open(target, "ab" if append else "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            target.replace(path)
        finally:
            path.with_suffix(".tmp").unlink(missing_ok=True)


def read_config(run_dir: str) -> dict[str, Any]:
    with blame(f"no run to resume in --run-dir '{run_dir}'"):
        config = json.loads(Path(run_dir, "config.json").expanduser().read_bytes())
        if config["format_version"] > FORMAT_VERSION or config["algorithm"] != ALGORITHM:
            raise ValueError("another script or a later release wrote it")
        return config | {"args": Args(**config["args"])}


def load_checkpoint(path: Path) -> dict[str, Any]:
    with blame(f"{path} is damaged or missing"):
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not check the sums
                raise ValueError("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)


class Run:
    """A locked run folder. A checkpoint records each log's size, and a resume cuts the logs back to that."""

    HEADERS = {"episodes.csv": b"step,seconds,score,length,cut\n", "metrics.jsonl": b""}

    def __init__(self, args: Args):
        self.dir, self.step, self.seconds, self.saved_at = Path(args.run_dir), 0, 0.0, time.monotonic()
        self.recent: deque[tuple[float, int, bool]] = deque(maxlen=100)
        self.warned: set[str] = set()
        self.lock = filelock.FileLock(self.dir / ".lock")
        with blame(f"cannot use {self.dir}"):
            self.dir.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(blocking=False)
            except filelock.Timeout:
                raise RunError(f"another process is writing to {self.dir}") from None
            if not args.resume and set(os.listdir(self.dir)) - {".lock", "config.tmp"}:
                raise RunError(f"{self.dir} is not empty: add --resume, or choose another --run-dir")
        files = {"script": __file__, "judge": args.judge.rpartition(":")[0]}
        hashes = {k: hashlib.sha256(Path(v).read_bytes()).hexdigest() if v else None for k, v in files.items()}
        self.id, self.checkpoint = os.urandom(8).hex(), None
        if args.resume:
            old = read_config(args.run_dir)
            if old["hashes"]["script"] != hashes["script"]:
                warn("the script has changed since this run last started")
            if (old["args"].judge, old["hashes"]["judge"]) != (args.judge, hashes["judge"]):
                warn("the judge has changed since this run last started")
            self.id, self.checkpoint = old["id"], self.read_checkpoint()
        versions = {name: version(name) for name in ("torch", "envpool", "numpy")}
        config = {"format_version": FORMAT_VERSION, "algorithm": ALGORITHM, "id": self.id, "args": asdict(args)}
        config |= {"script": Path(__file__).name, "hashes": hashes, "versions": versions}
        write(self.dir / "config.json", json.dumps(config, indent=2).encode())

    def read_checkpoint(self) -> dict[str, Any] | None:
        path = self.dir / "checkpoint.pt"
        if not path.exists() and not (self.dir / "episodes.csv").exists():
            return None  # the run was stopped as it started
        with blame(f"{path} is damaged or missing"):
            saved = load_checkpoint(path)
            self.step, self.seconds = saved["step"], saved["seconds"]
            self.recent += saved["recent"]
        return saved

    def attach(self, **parts: Any) -> None:
        """Name what a checkpoint holds, and restore it on a resume."""
        self.parts = parts
        if self.checkpoint:
            with blame(f"{self.dir / 'checkpoint.pt'} does not fit this run"):
                for name, part in parts.items():
                    part.load_state_dict(self.checkpoint[name])
            self.sizes, self.checkpoint = self.checkpoint["sizes"], None
        else:
            self.sizes = dict.fromkeys(self.HEADERS, 0)
            self.save()
        for name, header in self.HEADERS.items():
            with blame(f"cannot write {self.dir / name}"), open(self.dir / name, "ab") as file:
                if file.tell() < self.sizes[name]:
                    warn(f"{self.dir / name} has lost lines since the checkpoint")
                self.sizes[name] = file.truncate(min(file.tell(), self.sizes[name]))
            self.append(name, b"" if self.sizes[name] else header)

    def append(self, name: str, data: bytes) -> None:
        write(self.dir / name, data, append=True)
        self.sizes[name] += len(data)

    def log_games(self, rollout: Rollout, seconds: float) -> None:
        n = rollout.after.shape[1]
        finished = [(self.step + (s.rows[-1] // n + 1) * n, s.game) for s in rollout.stretches if s.over]
        rows = [f"{step},{seconds:.2f},{game.score:.0f},{game.length},{game.cut:d}\n" for step, game in finished]
        self.append("episodes.csv", "".join(rows).encode())
        self.recent += [(game.score, game.length, game.cut) for _, game in finished]
        self.step, self.seconds = self.step + rollout.after.size, seconds
        if len(self.recent) >= WARN_AFTER and all(cut for _, _, cut in self.recent):
            self.warn_once("every recent game hit the cap, so all have one length: consider --max-episode-steps")

    def log_metrics(self, metrics: Metrics) -> dict[str, float]:
        metrics = {name: value.item() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        metrics = {"global_step": self.step, "charts/SPS": round(self.step / self.seconds)} | metrics
        if self.recent:
            names = "charts/episodic_return", "charts/episodic_length", "charts/cut_share"
            metrics |= zip(names, np.mean(self.recent, axis=0).tolist(), strict=True)
        self.append("metrics.jsonl", json.dumps(metrics).encode() + b"\n")
        return metrics

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warn(message)

    def save(self) -> None:
        state = {"format_version": FORMAT_VERSION, "step": self.step, "seconds": self.seconds, "sizes": self.sizes}
        state |= {"recent": list(self.recent)} | {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state, buffer := io.BytesIO())
        write(self.dir / "checkpoint.pt", buffer.getvalue())
        self.saved_at = time.monotonic()


# ---- Questions and answers on disk ----

Pair = tuple[Game, Game]
Line = tuple[str, Game]  # a stored game, and the file and line that it came from


def json_lines(*records: dict[str, Any]) -> bytes:
    lines = [json.dumps({"format_version": FORMAT_VERSION} | record, separators=(",", ":")) for record in records]
    return "".join(line + "\n" for line in lines).encode()


def read_lines(path: Path, key: str, parse: Callable[[str, Any], Any], mend: bool = False) -> dict[int, Any]:
    """A JSON Lines file, by each line's number under `key`. To `mend` it is to make it safe to add to."""
    with blame(f"cannot read {path}"):
        lines, found = path.read_text("utf-8-sig", "replace").split("\n"), {}
    unended = bool(lines[-1])
    for number, line in enumerate(lines, 1):
        if line.strip():
            with blame(place := f"{path}, line {number}"):
                try:
                    record = json.loads(line)
                except json.JSONDecodeError as error:
                    if number < len(lines):
                        raise ValueError(f"damaged at column {error.colno}: {error.msg}") from None
                    warn(f"{place} was cut short, and is skipped")
                    lines[-1] = ""
                    break
                if whole(record, "format_version", 1) > FORMAT_VERSION:
                    raise ValueError("a later release wrote it")
                if whole(record, key, 1) in found:
                    raise ValueError(f"{key} {record[key]} is on an earlier line too")
                found[record[key]] = parse(place, record)
    if mend and unended:
        write(path, "".join(line + "\n" for line in lines if line).encode())
    return found


def whole(record: dict[str, Any], name: str, low: int, high: int = 2**32 - 1) -> int:
    if type(value := record.get(name)) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.40}")
    return value


def read_games(path: Path, env_id: str, num_actions: int, mend: bool = False) -> dict[int, Line]:
    """The games as they are stored: without their rewards, which a replay gives back."""

    def parse(place: str, record: dict[str, Any]) -> Line:
        if (theirs := (record["env_id"], record["num_actions"])) != (env_id, num_actions):
            raise ValueError("it is {} with {} actions, not {} with {}".format(*theirs, env_id, num_actions))
        inputs, actions = np.array(record["inputs"]), np.array(record["actions"])
        for values in inputs, actions:  # EnvPool takes a bad action in silence, or crashes
            if values.ndim != 1 or values.dtype != int or values.min() < 0 or values.max() >= num_actions:
                raise ValueError(f"an action is out of range: {env_id} has 0 to {num_actions - 1}")
        inputs = inputs.astype(np.int8).reshape(-1, 4 if record["sticky_actions"] else 1)
        if (length := whole(record, "length", 1, min(len(inputs), LONGEST))) != len(actions):
            raise ValueError(f"its length is {length}, but it has {len(actions)} actions")
        origin = env_id, whole(record, "env_seed", 0, 2**31 - 1), whole(record, "resets", 1, 10**6), inputs
        played = float(record["score"]), length, np.zeros(0), actions.astype(np.int8), bool(record["cut"])
        return place, Game(*played, *origin, whole(record, "checksum", 0))

    return read_lines(path, "game", parse, mend)


def read_labels(path: Path, games: dict[int, Line], mend: bool = False) -> dict[int, tuple[Line, Line, float | None]]:
    def parse(place: str, record: dict[str, Any]) -> tuple[Line, Line, float | None]:
        if record["verdict"] not in (0, 0.5, 1, None):
            raise ValueError(f"the verdict is {record['verdict']!r:.40}, not 1, 0, 0.5 or null")
        if missing := {whole(record, "a", 1), whole(record, "b", 1)} - games.keys():
            raise ValueError(f"games.jsonl has no game {missing.pop()}")
        return games[record["a"]], games[record["b"]], None if record["verdict"] is None else float(record["verdict"])

    return read_lines(path, "question", parse, mend)


def earlier_answers(args: Args) -> list[tuple[Line, Line, float | None]]:
    """Those of --labels-from, less the passes."""
    answers: list[tuple[Line, Line, float | None]] = []
    for run in args.labels_from:
        games = read_games(Path(run, "games.jsonl"), args.env_id, int(make_pool(args, [0]).action_space.n))
        answers += [label for label in read_labels(Path(run, "labels.jsonl"), games).values() if label[2] is not None]
    return answers


def checked_labels(args: Args) -> Args:
    runs = dict.fromkeys(str(Path(run).expanduser().resolve()) for run in args.labels_from)
    args = replace(args, judge=judge_name(args), labels_from=list(runs))
    if not args.resume and all(verdict == 0.5 for _, _, verdict in earlier_answers(args)) and args.label_budget == 0:
        raise RunError("--label-budget 0 leaves no answers to learn from, unless --labels-from has one that is no draw")
    return args


class Replayer:
    """Plays stored games again. One that follows the last in the same environment carries on from it."""

    def __init__(self, args: Args):
        self.args = replace(args, num_envs=1, num_threads=1, max_episode_steps=LONGEST, judge="")
        self.envs: Atari | None = None

    def before(self, game: Game) -> Atari:
        """An environment that has played nothing that the game or clip had not when it began."""
        if (envs := self.envs) and (envs.seeds, envs.inputs.shape[2]) == ([game.env_seed], game.inputs.shape[1]):
            played, lead_in = envs.inputs[0, : envs.states["time"][0]], game.inputs[: -game.length]
            on_course = envs.resets[0] == game.resets and np.array_equal(played, lead_in[: len(played)])
            if on_course or envs.resets[0] < game.resets:
                return envs
        args = replace(self.args, env_id=game.env_id, sticky_actions=game.inputs.shape[1] == 4)
        return Atari(args, np.random.default_rng(0), [game.env_seed])

    def play(self, game: Game) -> Iterator[Atari]:
        """The environment at the game's or clip's first state, and after each of its steps."""
        envs = self.envs = self.before(game)
        while envs.resets[0] < game.resets:
            envs.reset(envs.ids)
        actions = np.concatenate([game.inputs[: -game.length, -1], game.actions])
        for t in range(envs.states["time"][0], len(actions)):
            if t >= len(actions) - game.length:
                yield envs
            envs.step(actions[t : t + 1], game.inputs[t : t + 1])
        if envs.states["checksum"][0] != game.checksum:
            raise ValueError("the replay does not match the stored checksum")
        yield envs

    def rebuild(self, place: str, game: Game) -> tuple[Game, np.ndarray]:
        """A stored game with its rewards, and every state of it."""
        with blame(place), interruptible():
            states = [(envs := now).states.copy() for now in self.play(game)]
        return replace(game, rewards=envs.game(0, game.cut).rewards[-game.length :]), np.concatenate(states)


class Labels:
    """Questions go to disk before they are asked, and each answer before the next. No resume cuts them back."""

    def __init__(self, args: Args, judge: Judge, num_actions: int):
        self.args, self.judge, self.num_actions, self.dir = args, judge, num_actions, Path(args.run_dir)
        self.asked, self.borrowed = 0, False  # what the learner has taken in, and so what its checkpoint holds
        self.caught_up, self.last_game = False, 0
        self.numbers: dict[tuple[int, ...], int] = {}

    @staticmethod
    def key(game: Game) -> tuple[int, ...]:
        return game.env_seed, game.resets, game.length, game.checksum, zlib.crc32(game.actions.tobytes())

    def catch_up(self, keep: Callable[[Game, np.ndarray], Any]) -> Iterator[tuple[Any, Any, float]]:
        """Answers that the checkpoint lacks, then those to pending questions, with what `keep` takes of each game."""
        if self.caught_up:
            return
        args, replayer, self.caught_up = self.args, Replayer(self.args), True
        games, labels, pending = {}, {}, {}
        if (self.dir / "games.jsonl").exists():
            games = read_games(self.dir / "games.jsonl", args.env_id, self.num_actions, mend=True)
        if (self.dir / "labels.jsonl").exists():
            labels = read_labels(self.dir / "labels.jsonl", games, mend=True)
        if (self.dir / "pending.jsonl").exists() and args.label_budget:
            pending = read_labels(self.dir / "pending.jsonl", games)
        self.numbers, self.last_game = {self.key(game): n for n, (_, game) in games.items()}, max(games, default=0)
        asked, borrowed = max([self.asked, *labels]), [] if self.borrowed else earlier_answers(args)
        missed = borrowed + [label for n, label in labels.items() if n > self.asked and label[2] is not None]
        waiting = [label for n, label in pending.items() if asked < n <= (args.label_budget or 0)]
        needed, kept = dict(line for label in missed + waiting for line in label[:2]), {}
        order = sorted(needed, key=lambda place: ((g := needed[place]).env_seed, g.resets, len(g.inputs)))
        for place in tqdm(order, "replaying", unit="game", leave=False, delay=1):
            needed[place], states = replayer.rebuild(place, needed[place])
            kept[place] = keep(needed[place], states)
        yield from ((kept[a], kept[b], verdict) for (a, _), (b, _), verdict in missed if verdict is not None)
        if args.labels_from and not self.borrowed:
            tqdm.write(f"loaded {len(borrowed)} answers from {', '.join(args.labels_from)}", file=sys.stderr)
        self.asked, self.borrowed = asked, True
        places = [(a, b) for (a, _), (b, _), _ in waiting]
        for i, verdict in self.ask([(needed[a], needed[b]) for a, b in places]):
            yield kept[places[i][0]], kept[places[i][1]], verdict

    def record(self, game: Game) -> dict[str, Any]:
        self.last_game = self.numbers[self.key(game)] = self.last_game + 1
        record = {"game": self.last_game, "num_actions": self.num_actions, "sticky_actions": game.inputs.shape[1] == 4}
        lists = {"actions": game.actions.tolist(), "inputs": game.inputs.ravel().tolist()}
        return record | {name: value for name, value in vars(game).items() if np.isscalar(value)} | lists

    def ask(self, pairs: list[Pair]) -> Iterator[tuple[int, float]]:
        """The place and the verdict of each pair that gets one."""
        if not pairs:
            return
        new = [self.record(game) for pair in pairs for game in pair if self.key(game) not in self.numbers]
        write(self.dir / "games.jsonl", json_lines(*new), append=True)
        questions = [
            {"question": n, "a": self.numbers[self.key(a)], "b": self.numbers[self.key(b)], "verdict": None}
            for n, (a, b) in enumerate(pairs, self.asked + 1)
        ]
        write(self.dir / "pending.jsonl", json_lines(*questions))
        for i, (question, pair) in enumerate(zip(questions, pairs, strict=True)):
            with interruptible():
                verdict = ask(self.judge, *pair)
            answer = question | {"verdict": verdict, "judge": Path(self.args.judge).name}
            write(self.dir / "labels.jsonl", json_lines(answer), append=True)
            self.asked += 1
            if verdict is not None:
                yield i, verdict
        (self.dir / "pending.jsonl").unlink()

    def check_budget(self) -> None:
        """For a learner that has no answer yet but draws."""
        if self.args.label_budget is not None and self.asked >= self.args.label_budget:
            raise RunError("the budget went on draws and passes: resume with a larger --label-budget")


# ---- The loop ----


def train(args: Args, stopping: Callable[[], object] = lambda: STOP.signals) -> Agent:
    args = checked(args)
    judge = load_judge(args)
    with blame(f"--device {args.device} is not available"):
        device = torch.device(args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    with blame("--compile does not work here"):
        compiled(lambda x: x + 1, args.compile)(torch.zeros(1, device=device))
    if args.track:
        with blame("--track needs `wandb login` or WANDB_MODE=offline"), interruptible():
            import wandb  # slow to import

            if wandb.setup().settings.mode == "online":
                wandb.login(verify=False)
    run = Run(args)
    rng = np.random.default_rng([args.seed, run.step])  # a resume must not play the first games again
    torch.manual_seed(int(rng.integers(2**63)))
    torch.set_num_threads(1 if args.obs == "ram" else args.num_threads or torch.get_num_threads())
    torch.set_flush_denormal(True)  # weights that the penalties drive to zero would slow the CPU
    torch.backends.cuda.matmul.allow_tf32 = True
    envs = Atari(args, rng.spawn(1)[0])
    agent = Agent(args.obs, envs.num_actions).to(device)
    learner = RewardLearner(args, judge, envs, device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
    run.attach(agent=agent, optimizer=optimizer, learner=learner)
    if args.track:
        with blame("--track"):
            place = args.wandb_entity, args.wandb_project_name, run.dir
            tracker = wandb.init(*place, id=run.id, name=run.dir.name, resume="allow", config=asdict(args))

    print(f"run folder: {run.dir}", file=sys.stderr)
    bar = tqdm(total=max(args.total_timesteps, run.step), initial=run.step, unit="step", unit_scale=True)
    started, stream = time.monotonic() - run.seconds, rollouts(args, envs, agent)
    try:
        while run.step < args.total_timesteps and not stopping():
            learning_rate = follow_schedule(args, agent, optimizer, run.step, envs.num_actions)
            rollout = next(stream)
            run.log_games(rollout, time.monotonic() - started)
            metrics = learner.update(rollout, rng)
            if not learner.waits_for():
                metrics |= ppo_update(args, agent, optimizer, rollout, learner.rewards(rollout))
            elif len(run.recent) >= WARN_AFTER:
                run.warn_once(f"the actor is untrained: {learner.waits_for()}")
            agent.normalise.update(agent.inputs(rollout.frames[::7]))
            metrics = run.log_metrics(metrics | {"charts/learning_rate": learning_rate})
            if args.track:
                tracker.log(metrics, step=run.step)
            if run.recent:
                bar.set_postfix(score=f"{metrics['charts/episodic_return']:.1f}", refresh=False)
            bar.update(min(run.step, bar.total) - bar.n)
            if time.monotonic() - run.saved_at > CHECKPOINT_SECONDS:
                run.save()
    finally:
        run.save()
        bar.close()
        run.lock.release()
        stream.close()
        if args.track:
            tracker.finish()
    if learner.waits_for():
        run.warn_once(f"the actor is untrained: {learner.waits_for()}")
    return agent


def parse_args(argv: list[str] | None = None) -> Args:
    """The flags, over the defaults for pixels or for whole games or, on a resume, over the run's own settings."""
    args = tyro.cli(Args, args=argv)
    if not args.resume:
        defaults = PIXEL_DEFAULTS if args.obs == "pixels" else Args() if args.segment_length else GAME_DEFAULTS
        return tyro.cli(Args, args=argv, default=defaults)
    stored = read_config(args.run_dir)["args"]
    args = checked(tyro.cli(Args, args=argv, default=stored))
    for name, value in asdict(stored).items():
        if name not in MAY_CHANGE and getattr(args, name) != value:
            raise RunError(f"a resume cannot change --{name.replace('_', '-')}, which was {value}")
    return args


def main() -> None:
    def stop(number: int, _: object) -> None:
        STOP.signals.append(number)
        if STOP.at_once or STOP.signals.count(signal.SIGINT) > 1:  # a second Ctrl-C does not wait either
            raise KeyboardInterrupt

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
        signal.signal(signal.SIGHUP, stop)
    try:
        train(parse_args())
    except RunError as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        pass
    if STOP.signals:
        print("stopped: add --resume and the run folder as --run-dir to carry on", file=sys.stderr)
        sys.exit(128 + STOP.signals[0])


if __name__ == "__main__":
    main()
