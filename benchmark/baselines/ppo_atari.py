"""PPO on an Atari game's true reward: the ceiling for any learner of rewards, and the floor with --reward terminal.

    python benchmark/baselines/ppo_atari.py --env-id Pong-v5 --reward dense

1. Play.
2. Pay each step the sign of its reward (dense), or pay the last step the game's score (terminal).
3. Train the actor with PPO.

The terminal form is the "vanilla PPO" of "ELO-Rated Sequence Rewards"; docs/baselines.md has the details.
"""

import copy
import difflib
import hashlib
import io
import json
import math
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
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Literal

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
    """Learn an Atari game from its true reward, paid at every step or at the game's end."""

    env_id: str = "Pong-v5"  # any of EnvPool's Atari games
    judge: ClassVar[str] = ""  # none: this script is told the score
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

    reward: Literal["dense", "terminal"] = "dense"  # when the actor is paid

    num_envs: int = 32  # games in play
    num_steps: int = 128  # steps of each in an iteration
    learning_rate: float = 1e-3  # Adam's, for PPO
    anneal_lr: bool = True  # lower it in a line to 0 at the last step
    restart_step: int = 0  # at this step PPO starts afresh; 0 is never
    gamma: float = 0.99  # PPO's discount
    gae_lambda: float = 0.95  # the advantage estimate's lambda
    update_epochs: int = 3  # PPO's passes over a rollout
    num_minibatches: int = 8  # gradient steps in each
    clip_coef: float = 0.2  # PPO's clip on the probability ratio
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the baseline's loss
    max_grad_norm: float = 0.5  # PPO's gradient is scaled down to this norm


ALGORITHM = "ppo"
PIXEL_DEFAULTS = Args(learning_rate=5e-4, num_minibatches=16)
METHOD_LIMITS: dict[str, tuple[float, float]] = {}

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
MAY_CHANGE += ["wandb_project_name", "wandb_entity"]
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
    return args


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


# ---- Paying ----


class TrueReward:
    """Stands where the other scripts learn a reward."""

    def __init__(self, args: Args, device: torch.device):
        self.args, self.device = args, device
        self.scores: deque[float] = deque(maxlen=100)

    def update(self, rollout: Rollout, rng: np.random.Generator) -> Metrics:
        self.scores += [stretch.game.score for stretch in rollout.stretches if stretch.over]
        if self.args.reward == "terminal":
            rollout.ended |= rollout.cut  # a cut game is paid too, so to bootstrap it would pay it twice
        return {}

    def waits_for(self) -> str:
        return "no game has finished" if self.args.reward == "terminal" and not self.scores else ""

    def rewards(self, rollout: Rollout) -> Tensor:
        rewards = np.zeros(rollout.after.shape, np.float32)
        for stretch in rollout.stretches:
            if self.args.reward == "dense":
                rewards.flat[stretch.rows] = np.sign(stretch.game.rewards[-len(stretch.rows) :])
            elif stretch.over:  # scaled, since scores run from 21 in one game to thousands in another
                rewards.flat[stretch.rows[-1]] = stretch.game.score / (np.square(self.scores).mean() ** 0.5 or 1)
        return torch.as_tensor(rewards, device=self.device)

    def state_dict(self) -> dict[str, Any]:
        return {"scores": list(self.scores)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.scores += saved["scores"]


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


# ---- The loop ----


def train(args: Args, stopping: Callable[[], object] = lambda: STOP.signals) -> Agent:
    args = checked(args)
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
    learner = TrueReward(args, device)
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
