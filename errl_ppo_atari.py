"""ERRL: learn an Atari game from nothing but verdicts on which of two whole games was better.

    python errl_ppo_atari.py --env-id Pong-v5 --eta 0.01

1. Play, and keep a sample of the states of each finished game.
2. Pair stored games by a shuffle, and ask the judge for each pair's result S.
3. A critic G rates the games (equation 13), and Elo's curve gives the expected result E (equation 10).
4. Move G by each step's share of K(S - E) (equation 14).
5. Train the actor with PPO on the change in G.

Equations are numbered as in "ELO-Rated Sequence Rewards"; docs/errl.md lists every departure from that paper.
For the method, read "The method's equations", "Rating" and `train`. The sections between PPO and the loop are storage.
"""

import copy
import difflib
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
from collections import defaultdict, deque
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
    """Learn an Atari game from a judge who says which of two whole games was better."""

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

    label_budget: int | None = None  # the most questions that the run may ask; a resume may change it
    labels_from: list[str] = field(default_factory=list)  # run folders whose answers to learn from as well
    round_size: int = 25  # under a budget, questions asked at a sitting
    eta: float = 0.01  # Elo's temperature, per step of the mean game
    k_factor: float = 0.04  # K as a fraction of the temperature
    rating: Literal["state", "game"] = "state"  # rate each state on its own, or whole games as the paper does
    rating_passes: int = 4  # passes an iteration
    rating_games: int = 256  # games drawn for a pass: the paper's N
    rating_states: int = 8  # states drawn from each of them
    rating_learning_rate: float = 1e-3  # AdamW's, for G
    smoothness: float = 4.0  # weight of the penalty on G's change from one frame to the next
    sparsity: float = 6e-4  # weight of the penalty on each input that G uses
    linear_step: int | None = None  # at this step G's head gives way to a new, linear one
    rating_average: float = 0.9  # the actor follows a moving average of G, which decays by this each iteration
    replay_games: int = 512  # finished games kept
    kept_states: int = 128  # states kept of each

    num_envs: int = 32  # games in play
    num_steps: int = 128  # steps of each in an iteration
    learning_rate: float = 1e-3  # Adam's, for PPO
    anneal_lr: bool = True  # lower it in a line to 0 at the last step
    restart_step: int = 0  # at this step PPO starts afresh, on the reward learned so far; 0 is never
    gamma: float = 0.99  # the discount, in PPO and in equation 13
    gae_lambda: float = 0.95  # the advantage estimate's lambda
    update_epochs: int = 3  # PPO's passes over a rollout
    num_minibatches: int = 8  # gradient steps in each
    clip_coef: float = 0.2  # PPO's clip on the probability ratio
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the baseline's loss
    max_grad_norm: float = 0.5  # PPO's gradient is scaled down to this norm


ALGORITHM = "errl"
PIXEL_DEFAULTS = Args(learning_rate=5e-4, num_minibatches=16, rating_states=4, kept_states=32)
METHOD_LIMITS = {
    "eta k_factor rating_learning_rate": (1e-6, 1000),
    "smoothness sparsity": (0, 1000),
    "rating_average": (0, 0.9999),
    "label_budget": (0, 10**5),
    "linear_step": (0, 10**12),
    "rating_passes round_size": (1, 10**4),
    "rating_states kept_states": (3, 10**4),
    "rating_games replay_games": (8, 10**5),
}
JUMP = 0.03  # a change in G much above this is cheap for its size
SURE = 0.2  # the mean of |2E - 1| from which G's penalties apply in full
FIRST_RATING = 8  # games finished before the first rating pass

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
MAY_CHANGE += ["wandb_project_name", "wandb_entity", "label_budget", "round_size"]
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
    if (args.linear_step or 0) >= args.total_timesteps and not args.resume:
        raise RunError(f"--linear-step must be below --total-timesteps, which is {args.total_timesteps}")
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


class EloCritic(nn.Module):
    """G, from a frame and its time in the game."""

    def __init__(self, obs: str, linear: bool = False):
        super().__init__()
        self.normalise = Normalise(128 + 1 if obs == "ram" else 84 * 84 + 1)
        self.trunk = nn.Identity() if obs == "ram" else nn.Sequential(nn.Unflatten(1, (1, 84, 84)), cnn(1, 16, 128))
        self.head = mlp(128 + 1, 1, gain=0.01) if linear else mlp(128 + 1, 64, 64, 1, gain=0.01)

    def inputs(self, states: np.ndarray) -> Tensor:
        frame, time = (tensor(states[name], self.normalise.mean) for name in ("frame", "time"))
        return torch.cat([frame.flatten(1), time[:, None] / 1000], dim=1)

    def forward(self, states: np.ndarray) -> Tensor:
        x = self.normalise(self.inputs(states.ravel()))
        return self.head(torch.cat([self.trunk(x[:, :-1]), x[:, -1:]], dim=1)).view(states.shape)


# ---- The method's equations. A game's row of g holds G at its first state, its last, and a sample of the rest ----


def expected_result(rating: Tensor, opponent: Tensor, temperature: float) -> Tensor:
    """Equation 10: 1 / (1 + 10^((opponent - rating) / temperature)), in a form that cannot overflow."""
    return torch.sigmoid((rating - opponent) * math.log(10) / temperature)


def game_rating(g: Tensor, length: Tensor, gamma: float) -> Tensor:
    """Equation 13: the sum of G(s) - gamma G(s') over a game, which telescopes."""
    return g[:, :1] + (1 - gamma) * (length - 1) * g[:, 2:].mean(1, keepdim=True) - gamma * g[:, 1:2]


def state_rating(g: Tensor, mean_length: float, gamma: float) -> Tensor:
    """Equation 13 for a game of mean length spent wholly in one state."""
    return (1 - gamma) * mean_length * g


def elo_loss(g: Tensor, result: Tensor, expected: Tensor, length: Tensor, k: float) -> Tensor:
    """Equation 14 as a value loss. Each of m sampled states stands for length / m, so a game weighs K(S - E)."""
    error = g - g.detach() - k * (result - expected.detach()) / length  # G less its target; a tiny share stays exact
    return (length * error**2 / 2).mean()


def roughness(change: Tensor) -> Tensor:
    """Concave, so that one jump when something happens costs less than a drift, which would pay the actor to stall."""
    return (JUMP * (change.abs() / JUMP).log1p()).mean()


def penalty_share(expected: Tensor) -> Tensor:
    """The penalties ease off while G calls every match even. On noisy games they would flatten it for good."""
    return ((2 * expected.detach() - 1).abs().mean() / SURE).clamp(max=1)


def questions_due(progress: float, budget: int) -> int:
    """An eleventh at once, then a rate that falls as 1 / (1 + 10 progress), until nine tenths of the run."""
    return min(budget, math.ceil(budget * (1 + 10 * math.log(1 + 10 * progress, 10)) / 11))


def actor_reward(change: Tensor) -> Tensor:
    """G's change, at a fixed scale. It is not centred: the mean is what a judge's taste for length comes to."""
    return (0.15 * change / (change.square().mean().sqrt() + 1e-12)).clamp(-1, 1)


def habits(rollout: "Rollout") -> tuple[np.ndarray, np.ndarray]:
    """For each step: which action it was and whether it repeated the last; and the policy's chances of those."""
    chances, steps = torch.from_numpy(rollout.logits).flatten(0, 1).softmax(1).numpy(), np.arange(rollout.after.size)
    both = np.stack([np.eye(chances.shape[1])[rollout.actions.ravel()], chances])
    taken, expected = np.concatenate([both, both[:, steps, rollout.states["action"][steps], None]], axis=2)
    return taken, expected


def habit_fit(verdict: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, float]:
    """Ridge regression of verdicts on the gaps in two games' luck, and its leave-one-out accuracy."""
    x, y = gaps / (np.linalg.norm(gaps, axis=1, keepdims=True) + 1e-12), 2 * verdict - 1
    solver = np.linalg.solve(x.T @ x + 0.1 * np.eye(x.shape[1]), x.T)
    weights, leverage = solver @ y, (x * solver.T).sum(1)
    return weights, float(np.mean(y * (x @ weights - leverage * y) > 0))


def habit_share(accuracy: float, pairs: int) -> float:
    """0 unless luck clearly explains the verdicts: a slight reward for a habit is enough to end exploration."""
    return float(np.clip((accuracy - 1 / pairs**0.5 - 0.6) / 0.1, 0, 1))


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


# ---- Rating ----


def pack(steps: np.ndarray) -> bytes:
    return zlib.compress(steps.tobytes(), 1)  # one step is much like the next


def unpack(packed: bytes, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), dtype)


class Rater:
    """The replay of finished games, and the Elo critic that learns from the judge's verdicts on them."""

    def __init__(self, args: Args, judge: Judge, envs: Atari, device: torch.device):
        self.args, self.judge, self.device, self.dtype = args, judge, device, envs.states.dtype
        self.luck: dict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(envs.num_actions + 1))
        self.start(EloCritic(args.obs).to(device))
        self.kept = np.zeros((args.num_envs, args.kept_states), self.dtype)  # of the games in play
        self.replay: list[tuple[Game, np.ndarray]] = []
        self.waiting: list[tuple[Game, np.ndarray]] = []
        self.labels = Labels(args, judge, envs.num_actions)
        self.matches: list[tuple[np.ndarray, float, bytes]] = []  # two games' states, the verdict, the states packed
        self.held_out: deque[list[float]] = deque(maxlen=100)  # a pair's verdict; its gaps in rating, score and luck
        self.step = self.games = self.games_at_round = self.questions = self.decided = 0

    def start(self, critic: EloCritic) -> None:
        self.critic, self.average = critic, copy.deepcopy(critic)
        self.average.normalise = critic.normalise
        self.optimizer = torch.optim.AdamW(critic.parameters(), self.args.rating_learning_rate, eps=1e-12, fused=True)

    def straighten(self) -> None:
        """A linear G gives a point the same worth all through a game, whichever policy plays it."""
        self.critic.head = EloCritic(self.args.obs, linear=True).head.to(self.device)
        self.start(self.critic)
        self.held_out.clear()  # they tested the old G, and a restarted actor has other habits

    def keep(self, rollout: Rollout, rng: np.random.Generator) -> Iterator[tuple[Game, np.ndarray]]:
        """Each game that finished, with its first state, its last, and a uniform sample of those between."""
        for stretch in rollout.stretches:
            kept, length = self.kept[stretch.env], stretch.game.length
            times = rng.integers(min(1, length - 1), length, len(kept))
            times[0] = 0
            new = times >= length - len(stretch.rows)  # a slot that draws an earlier time keeps its earlier state
            kept[new] = rollout.states[stretch.rows[times[new] - length]]
            kept[1] = rollout.states[rollout.after.flat[stretch.rows[-1]]]
            if stretch.over:
                yield stretch.game, kept.copy()

    def count_luck(self, rollout: Rollout) -> None:
        """A game's luck is its habits less the policy's chances. Habits may merely go with good games; luck cannot."""
        luck = np.subtract(*habits(rollout))
        for stretch in rollout.stretches:
            self.luck[stretch.game.env_seed, stretch.game.resets] += luck[stretch.rows].sum(0)
        if len(self.luck) > 2 * (room := 10_000 + len(rollout.stretches)):
            for key in list(self.luck)[:-room]:
                del self.luck[key]

    def sample(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What `keep` takes, of a game whose states are all at hand."""
        last = len(states) - 1
        return states[[0, last, *rng.integers(min(1, last - 1), last, self.args.kept_states - 2)]]

    def test(self, a: tuple[Game, np.ndarray], b: tuple[Game, np.ndarray], verdict: float) -> None:
        """Note a verdict that G has not trained on."""
        g = in_batches(self.average, np.stack([a[1], b[1]]))
        summed = game_rating(g, tensor([[a[0].length], [b[0].length]], g), self.args.gamma)[:, 0]
        ratings = summed if self.args.rating == "game" else g[:, 2:].mean(1)
        of_a, of_b = (self.luck[game.env_seed, game.resets] / game.length for game, _ in (a, b))
        gaps = (ratings[0] - ratings[1]).item(), a[0].score - b[0].score, *(of_a - of_b).tolist()
        self.held_out.append([verdict, *gaps])

    def add(self, finished: list[tuple[Game, np.ndarray]], rng: np.random.Generator) -> None:
        """Games join the replay in twos. If questions are free, G is first tested on them."""
        self.waiting += finished
        while len(self.waiting) >= 2:
            if self.args.label_budget is None:
                a, b = self.waiting[:2]
                self.questions += 1
                if (verdict := ask(self.judge, a[0], b[0])) is not None:
                    self.test(a, b, verdict)
            self.store(self.waiting.pop(0), rng)
            self.store(self.waiting.pop(0), rng)

    def store(self, game: tuple[Game, np.ndarray], rng: np.random.Generator) -> None:
        """Half the replay is the newest games. Half is a sample of all before, so G recalls what it took to improve."""
        self.replay.append(game)
        self.games += 1
        if len(self.replay) > self.args.replay_games:
            older = self.replay.pop(half := self.args.replay_games // 2)
            if (slot := rng.integers(self.games - len(self.replay) + half)) < half:
                self.replay[slot] = older

    def remember(self, a: tuple[Game, np.ndarray], b: tuple[Game, np.ndarray], verdict: float) -> None:
        self.test(a, b, verdict)
        self.matches.append((states := np.stack([a[1], b[1]]), verdict, pack(states)))
        self.decided += verdict != 0.5

    def ask_round(self, budget: int, progress: float, rng: np.random.Generator) -> None:
        """Once a round is due and enough games are new, pair off the newest. If they are few, each plays twice."""
        size, new = min(self.args.round_size, budget - self.labels.asked), self.games - self.games_at_round
        if self.labels.asked >= questions_due(progress, budget) or new < size:
            return
        self.games_at_round, newest = self.games, self.replay[-max(3, min(new, 2 * size)) :]
        ring = [newest[i] for i in rng.permutation(len(newest))]
        pairs = [(ring[i - 1], ring[i]) for i in [*range(1, len(ring), 2), *range(0, len(ring), 2)][:size]]
        for i, verdict in self.labels.ask([(a[0], b[0]) for a, b in pairs]):
            a, b = pairs[i]
            self.remember(a, b, verdict)

    def draw(self, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray, float]]:
        """Stored matches and, if questions are free, new ones between games paired by a shuffle."""
        stored = [self.matches[i] for i in rng.permutation(len(self.matches))[: self.args.rating_games // 2]]
        matches = [(states[0], states[1], verdict) for states, verdict, _ in stored]
        if self.args.label_budget is None:
            drawn = [self.replay[i] for i in rng.permutation(len(self.replay))[: self.args.rating_games]]
            for (a, kept_a), (b, kept_b) in zip(drawn[::2], drawn[1::2], strict=False):
                self.questions += 1
                if (verdict := ask(self.judge, a, b)) is not None:
                    matches.append((kept_a, kept_b, verdict))
                    self.decided += verdict != 0.5
        return matches

    def rating_pass(self, rollout: Rollout, rng: np.random.Generator) -> Metrics:
        """Algorithm 1, lines 4 to 9."""
        args = self.args
        if not (sides := [side for a, b, s in self.draw(rng) for side in ((a, s), (b, 1 - s))]):
            return {}
        games, results = zip(*sides, strict=True)
        opponent = np.arange(len(games)) ^ 1
        start, end = np.array([states["time"][:2] for states in games]).T
        m = args.rating_states * max(1, args.rating_games // len(games) // 2)  # few games: more states of each
        slots = rng.integers(2, args.kept_states, (len(games), m))
        if args.rating == "game":
            slots[:, :2] = 0, 1
        else:
            slots[rng.random(slots.shape) < 1 / 8] = 1  # a game's last state says most about its result
        g = self.critic(np.stack([states[slot] for states, slot in zip(games, slots, strict=True)]))
        if start.any():  # a verdict on clips, from PBRL, is about what changed in them
            g = g - self.critic(np.stack([states[:1] for states in games]))
        result, length = tensor([results, end - start], g, np.float32)[..., None]
        mean_length = float((end - start).mean())
        temperature = args.eta * mean_length
        if args.rating == "game":
            rating, g = game_rating(g, length, args.gamma), g[:, 2:]
        else:
            rating = state_rating(g, mean_length, args.gamma)
        expected = expected_result(rating, rating[tensor(opponent, g)], temperature)
        k = args.k_factor * temperature
        penalty = penalty_share(expected) * self.penalty(slots.size // 4, rollout, rng)
        loss = elo_loss(g, result, expected, length, k) + k * penalty
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        error = (result - expected).detach().abs().mean()
        return {"losses/elo_error": error, "elo/draws": results.count(0.5) / len(games)}

    def penalty(self, sampled: int, rollout: Rollout, rng: np.random.Generator) -> Tensor:
        """Many a G fits the verdicts. Prefer one that holds still until something happens, and reads few inputs."""
        steps = rng.integers(rollout.after.size, size=sampled)
        before, after = self.critic(rollout.states[np.stack([steps, rollout.after.ravel()[steps]])])
        inputs_used = self.critic.head.get_parameter("0.weight").norm(dim=0).sum()
        return self.args.smoothness * roughness(after - before) + self.args.sparsity * inputs_used

    def update(self, rollout: Rollout, rng: np.random.Generator) -> Metrics:
        if self.args.linear_step is not None and self.step >= self.args.linear_step and len(self.critic.head) > 1:
            self.straighten()
        progress, self.step = self.step / self.args.total_timesteps, self.step + rollout.after.size
        self.critic.normalise.update(self.critic.inputs(rollout.states[::7]))
        self.count_luck(rollout)
        self.add(list(self.keep(rollout, rng)), rng)
        for match in self.labels.catch_up(lambda game, states: (game, self.sample(states, rng))):
            self.remember(*match)
        if len(self.replay) < FIRST_RATING:
            return {}
        if self.args.label_budget is not None:
            self.ask_round(self.args.label_budget, progress, rng)
        if not self.decided:
            self.labels.check_budget()
        for _ in range(self.args.rating_passes):
            metrics = self.rating_pass(rollout, rng)
        for slow, fast in zip(self.average.parameters(), self.critic.parameters(), strict=True):
            slow.data.lerp_(fast.data, 1 - self.args.rating_average)
        metrics |= {"elo/questions": self.questions + self.labels.asked} | getattr(self.judge, "metrics", {})
        metrics["elo/habit_share"] = self.taste_for_habits()[1]
        return metrics | soundness(np.array([pair[:3] for pair in self.held_out]).reshape(-1, 3))

    def waits_for(self) -> str:
        if len(self.replay) < FIRST_RATING:
            return f"rating starts once {FIRST_RATING} games have finished"
        if not (self.decided or self.questions or self.labels.asked):
            return "the first round starts once --round-size games have finished"
        return "" if self.decided else "the judge has only drawn or passed so far"

    def taste_for_habits(self) -> tuple[np.ndarray, float]:
        """What the judge makes of actions that leave no trace in the state, and its share of the actor's reward."""
        if not len(pairs := np.array([pair for pair in self.held_out if pair[0] != 0.5 and any(pair[3:])])):
            return np.zeros(0), 0
        weights, accuracy = habit_fit(pairs[:, 0], pairs[:, 3:])
        return weights, habit_share(accuracy, len(pairs))

    def rewards(self, rollout: Rollout) -> Tensor:
        g, (weights, share) = in_batches(self.average, rollout.states), self.taste_for_habits()
        reward = actor_reward(g[tensor(rollout.after.ravel(), g)] - g[: rollout.after.size])
        if share:
            liked = habits(rollout)[0] @ weights
            reward = reward.lerp(actor_reward(tensor(liked - liked.mean(), g, np.float32)), share)
        return reward.view(rollout.after.shape)

    def state_dict(self) -> dict[str, Any]:
        games = [
            ({k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in vars(game).items()}, kept)
            for game, kept in [*self.replay, *self.waiting]
        ]
        return {name: getattr(self, name).state_dict() for name in ("critic", "average", "optimizer")} | {
            "games": [(game, torch.from_numpy(kept.view(np.uint8))) for game, kept in games],
            "matches": [(packed, verdict) for _, verdict, packed in self.matches],
            "counts": (len(self.replay), self.step, self.games, self.games_at_round, self.questions, self.decided),
            "labels": (self.labels.asked, self.labels.borrowed),
            "held_out": list(self.held_out),
            "linear": len(self.critic.head) == 1,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved.get("linear"):
            self.straighten()
        for name in "critic", "average", "optimizer":
            getattr(self, name).load_state_dict(saved[name])
        in_replay, self.step, self.games, self.games_at_round, self.questions, self.decided = saved["counts"]
        self.labels.asked, self.labels.borrowed = saved["labels"]
        self.matches += [(unpack(packed, self.dtype).reshape(2, -1), s, packed) for packed, s in saved["matches"]]
        for i, (game, kept) in enumerate(saved["games"]):
            fields: dict[str, Any] = {k: v.numpy() if isinstance(v, Tensor) else v for k, v in game.items()}
            (self.replay if i < in_replay else self.waiting).append((Game(**fields), kept.numpy().view(self.dtype)))
        self.held_out += saved["held_out"]


def soundness(held_out: np.ndarray) -> dict[str, float]:
    """How G did on pairs that it had not trained on. A figure that the pairs do not define is left out."""
    verdict, rating_gap, score_gap = held_out.T  # gaps, since G's level is free to drift
    metrics = {}
    if (decided := verdict != 0.5).any():
        metrics["elo/held_out_accuracy"] = float(((rating_gap > 0) == verdict)[decided].mean())
    if norms := np.linalg.norm(rating_gap) * np.linalg.norm(score_gap):
        metrics["elo/score_correlation"] = float(rating_gap @ score_gap / norms)
    return metrics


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
    learner = Rater(args, judge, envs, device)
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
    """The flags, over the defaults for the kind of observation or, on a resume, over the run's own settings."""
    args = tyro.cli(Args, args=argv)
    if not args.resume:
        return tyro.cli(Args, args=argv, default=PIXEL_DEFAULTS) if args.obs == "pixels" else args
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
