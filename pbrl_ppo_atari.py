"""PBRL: learn an Atari game from a few thousand verdicts on which of two short clips, or whole games, was better.

    python pbrl_ppo_atari.py --env-id Pong-v5 --label-budget 5500

1. Play, and cut the play into segments: clips, or whole games.
2. As the budget allows, ask the judge about the pairs of segments that an ensemble disagrees on.
3. Each member gives every step a reward, and the sums give the chance that a segment is preferred (equation 8).
4. Fit the members to the stored answers by cross-entropy (equation 9).
5. Train the actor with PPO on the ensemble's normalised reward.

The method is that of Christiano et al. 2017, with equations numbered as in "ELO-Rated Sequence Rewards": docs/pbrl.md.
"""

import hashlib
import importlib.util
import inspect
import io
import json
import math
import os
import signal
import sys
import time
import warnings
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import envpool
import filelock
import numpy as np
import torch
import tyro
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

PACKAGE = importlib.util.find_spec("preference_rl")  # the default command can do without it
PIXELS = dict(num_minibatches=8, input_coef=0.0)  # the defaults from pixels


@dataclass(init=False)
class RunArgs:
    env_id: str = "Pong-v5"  # any of EnvPool's Atari games
    obs: Literal["ram", "pixels"] = "ram"  # what the networks see; pixels has some defaults of its own
    stacked_frames: int = 2  # frames that the actor sees; its CNN grows with them
    hide_score: bool = False  # blank the score in RAM and pixels
    sticky_actions: bool = False  # on each frame, repeat the last frame's action with probability 0.25
    max_episode_steps: int = 5000  # cut a game at this length
    total_timesteps: int = 2_000_000  # agent steps of four frames; a larger number extends a resumed run
    seed: int = 1  # seeds the networks, the sampling and every environment
    device: str = "auto"  # a torch device; auto is the GPU when there is one
    num_threads: int = 0  # cores to use; 0 is all that the process may use
    overlap: bool = False  # play the next rollout while learning from this one
    compile: bool = False  # torch.compile the agent, with CUDA graphs on a GPU
    run_dir: str = ""  # where the run is kept; by default a new folder under runs/
    exp_name: str = ""  # the method's name in reports
    resume: bool = False  # carry on the run in --run-dir, with its settings
    track: bool = False  # send the metrics to Weights & Biases
    wandb_project_name: str = "preference-rl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    layer_norm: bool = True  # in the agent's hidden layers, from RAM
    num_envs: int = 32  # games in play
    num_steps: int = 64  # steps of each in an iteration
    learning_rate: float = 1e-3  # Adam's, for PPO
    anneal_lr: bool = True  # lower it in a line to 0 at the last step
    gamma: float = 0.99  # the discount
    gae_lambda: float = 0.8  # the advantage estimate's lambda
    update_epochs: int = 3  # PPO's passes over a rollout
    num_minibatches: int = 4  # gradient steps in each
    clip_coef: float = 0.2  # PPO's clip on the probability ratio
    ent_coef: float = 0.02  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the baseline's loss
    input_coef: float = 3e-4  # weight of the penalty on each input that the agent reads
    max_grad_norm: float = 0.5  # PPO's gradient is scaled down to this norm
    judge_hash = None  # not a setting: the SHA-256 of the judge's code, if it is not built in

    def __init__(self: Any, **given: Any):
        for name in given.keys() - asdict(self):
            raise TypeError(f"there is no setting {name}")
        vars(self).update(given)
        for (name, value), defaults in 2 * [*self.presets.items()]:  # twice, as one may bring another
            if getattr(self, name) == value:
                vars(self).update(defaults | given)


@dataclass(init=False)
class Args(RunArgs):
    """Learn an Atari game from a judge who says which of two clips, or whole games, was better."""

    judge: str = "auto"  # a rule, person, a teacher or file.py:function; auto is the paper's rule for the game
    total_timesteps: int = 5_000_000  # agent steps of four frames; a larger number extends a resumed run
    segment_length: int = 25  # steps in a clip; 0 asks about whole games, which have some defaults of their own
    label_budget: int = 5500  # the most questions that the run may ask; a resume may change it
    labels_from: Sequence[str] = ()  # run folders whose answers to learn from as well
    queries: Literal["disagreement", "uniform"] = "disagreement"  # how pairs are chosen
    label_noise: float = 0.1  # the share of answers that the loss takes to be random
    ensemble_size: int = 3  # reward models, each fitted to its own resample of the answers
    reward_inputs: Literal["all", "change"] = "all"  # from RAM, the bytes and their change, or the change alone
    reward_passes: int = 4  # gradient steps an iteration
    reward_batch: int = 1600  # each draws answered pairs until they hold this many steps
    reward_learning_rate: float = 1e-3  # AdamW's, for the reward model
    sparsity: float = 1e-3  # weight of the penalty on each input that the model uses
    kept_steps: int = 5000  # steps kept of a whole game; a longer game is sampled
    store_megabytes: float = 200  # room in memory for answered pairs, compressed; the rest stay on disk

    algorithm = "pbrl"
    presets = {  # a setting that brings other defaults with it
        ("segment_length", 0): dict(sparsity=1e-4, gae_lambda=0.95),  # a game's rare events are faint, and ill timed
        ("obs", "pixels"): PIXELS | dict(reward_passes=2, reward_batch=400, kept_steps=128, sparsity=1e-3),
    }
    limits = {
        "reward_learning_rate": (1e-6, 1000),
        "sparsity": (0, 1000),
        "label_noise": (0, 0.99),
        "label_budget": (0, 10**9),
        "segment_length": (0, 10_000),
        "ensemble_size": (1, 100),
        "reward_passes": (1, 10_000),
        "reward_batch kept_steps": (1, 1_000_000),
        "store_megabytes": (0.001, 1_000_000),
    }


CLIP = 25  # steps: the scale at which equation 8 works well
CANDIDATES = 10  # pairs drawn for each that is asked by disagreement
REWARD_SCALE = 0.15  # about the root mean square of Pong's true reward


def segment_totals(means: Tensor, lengths: Any, mean_length: float) -> Tensor:
    """The sums in equation 8, a column for each member. Long ones are scaled down, or one step would saturate it."""
    return means * means.new_tensor(lengths)[:, None] * min(1, CLIP / mean_length)


def preference(total_a: Tensor, total_b: Tensor, label_noise: float) -> Tensor:
    """Equation 8, for a judge who sometimes answers at random."""
    return (1 - label_noise) * torch.sigmoid(total_a - total_b) + label_noise / 2


def preference_loss(total_a: Tensor, total_b: Tensor, verdict: Tensor, label_noise: float) -> Tensor:
    """Equation 9, for each pair. A draw is half a win for each side."""
    a_wins = preference(total_a, total_b, label_noise)
    b_wins = preference(total_b, total_a, label_noise)
    return -verdict * (a_wins + 1e-12).log() - (1 - verdict) * (b_wins + 1e-12).log()


def questions_due(progress: float, budget: int) -> int:
    """An eleventh at once, then a rate that falls as 1 / (1 + 10 progress), until nine tenths of the run."""
    return min(budget, math.ceil(budget * (1 + 10 * math.log(1 + 10 * progress, 10)) / 11))


def normalised(x: Tensor, centre: bool) -> Tensor:
    if centre:
        x = x - x.mean(0)
    return x / (x.square().mean(0).sqrt() + 1e-12)


def actor_reward(r: Tensor, centre: bool) -> Tensor:
    """Normalise each member, average, and set the scale. Clips leave the reward's level open; whole games fix it."""
    mean = normalised(r, centre).mean(1)
    return (REWARD_SCALE * normalised(mean, centre)).clamp(-1, 1)


class RewardModel(nn.Module):  # an ensemble: each member rewards a step from its two frames and its action
    def __init__(self, args: Any, num_actions: int, members: int):
        super().__init__()
        self.ram = args.obs == "ram"
        self.num_actions = num_actions
        self.width = 128 if self.ram and args.reward_inputs == "change" else 256
        self.normalise = Normalise(self.width) if self.ram else Normalise(2, 84, 84)
        self.trunks = nn.ModuleList()
        self.heads = nn.ModuleList()
        for _ in range(members):
            self.trunks.append(nn.Identity() if self.ram else cnn(2, 16, 256))
            self.heads.append(mlp(self.width + num_actions, 64, 64, 1, gain=0.01))
        self.dtype = np.dtype("(2,128)u1,i1" if self.ram else "(2,84,84)u1,i1")
        self.dtype.names = "frames", "action"

    def steps(self, frames: NDArray, actions: NDArray) -> NDArray:
        steps = np.empty(len(actions), self.dtype)
        steps["frames"] = frames[:, -2:]
        steps["action"] = actions
        return steps

    def inputs(self, steps: NDArray) -> Tensor:
        frames = steps["frames"]
        if self.ram:  # the newest bytes and their change, or the change alone
            before, after = frames.swapaxes(0, 1)
            frames = np.c_[after, (after - before).view("i1")][:, -self.width :]
        return torch.as_tensor(frames.copy(), device=self.normalise.mean.device)

    def forward(self, steps: NDArray) -> Tensor:
        x = self.normalise(self.inputs(steps))
        action = x.new_tensor(np.eye(self.num_actions)[steps["action"]])
        members = zip(self.trunks, self.heads, strict=True)
        return torch.cat([head(torch.cat([trunk(x), action], 1)) for trunk, head in members], 1)

    @torch.no_grad()
    def predict(self, steps: NDArray) -> Tensor:
        return torch.cat([self(steps[i : i + 512]) for i in range(0, len(steps), 512)])

    def inputs_read(self) -> Tensor:  # a group lasso: many rewards fit the answers, so prefer one that reads little
        first_layers = torch.stack([head.get_parameter("0.weight") for head in self.heads])
        return first_layers.norm(dim=1).sum(1).mean()


def clips(rollout: "Rollout", length: int, rng: Any) -> Iterator:  # that neither overlap nor leave their game
    for _, rows, game, _ in rollout.stretches:
        offset = rng.integers(len(rows) % length + 1)
        for last in range(offset + length, len(rows) + 1, length):
            end = game.length - len(rows) + last
            clip = replace(game, steps=game.steps[: end + 1], length=length, cut=game.cut and end == game.length)
            yield clip, rows[last - length : last]


@dataclass
class Segment:
    game: "Game"
    steps: NDArray
    rewards: Any = None  # each member's mean over the steps, from before it was trained on them

    @cached_property
    def stored(self) -> tuple[int, bytes]:
        return self.game.length, zlib.compress(self.steps.tobytes(), 1)  # one step is much like the next


class RewardLearner:  # asks about segments, keeps the answers, and fits the ensemble to them
    def __init__(self, run: "Run"):
        self.args = args = run.args
        self.judge = run.judge
        self.rng = run.rng
        self.model = RewardModel(args, run.envs.num_actions, args.ensemble_size).to(run.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), args.reward_learning_rate, fused=True)
        if not args.segment_length:
            self.whole_games = package("store").WholeGames(run, self.model.dtype)
        self.recent: deque = deque(maxlen=16)  # partners for new segments, since whole games come singly
        self.parts = {"model": self.model, "model_optimizer": self.optimizer}  # these and `kept` are checkpointed
        self.kept = SimpleNamespace(answers={}, held_out=[], questions=0)
        self.store: list = []  # those answers, as `match` makes them
        self.decided = False  # whether any is no draw
        self.journal: Any = None
        if PACKAGE or args.labels_from:
            self.journal = package("journal").Journal(THIS, run, self)
        else:
            warnings.warn("without the package preference_rl, answers are kept only in the checkpoint")

    def segments(self, rollout: "Rollout") -> list[Segment]:
        steps = self.model.steps(rollout.next_obs, rollout.actions)
        self.model.normalise.update(self.model.inputs(steps[::7]))
        self.predicted = self.model.predict(steps)
        if not self.args.segment_length:
            games = self.whole_games.finished(rollout, steps)
            return [Segment(game, kept, self.model.predict(kept).mean(0).numpy(force=True)) for game, kept in games]
        predicted = self.predicted.numpy(force=True)
        cut = clips(rollout, self.args.segment_length, self.rng)
        return [Segment(clip, steps[rows], predicted[rows].mean(0)) for clip, rows in cut]

    def choose(self, new: list[Segment], count: int) -> list:  # pairs of a new segment and an earlier one, none twice
        count = min(count, 2 * len(new))
        pool = [*self.recent, *new]
        old_pairs = math.comb(len(self.recent), 2)
        pairs = np.argwhere(np.tri(len(pool), k=-1))[old_pairs:]
        drawn = self.rng.choice(pairs, min(len(pairs), CANDIDATES * count), replace=False)
        if self.args.queries == "disagreement" and self.decided:
            lengths = np.array([segment.game.length for segment in pool])
            means = torch.from_numpy(np.stack([segment.rewards for segment in pool]))
            totals = segment_totals(means, lengths, lengths.mean())
            later, earlier = drawn.T
            spread = preference(totals[later], totals[earlier], 0).var(1, correction=0)
            drawn = drawn[np.argsort(-spread.numpy(), kind="stable")]
        return [(pool[i], pool[j]) for i, j in drawn[:count]]

    def match(self, a: Segment, b: Segment, verdict: float) -> tuple:
        size = self.args.ensemble_size
        weights = self.rng.poisson(size=size).tolist() if size > 1 else [1]  # its count in each member's resample
        if verdict != 0.5 and a.rewards is not None and b.rewards is not None:
            gap = a.game.length * a.rewards - b.game.length * b.rewards
            self.kept.held_out.append(bool(gap.sum() > 0) == verdict)
            del self.kept.held_out[:-100]
        return a.stored, b.stored, verdict, weights

    def ask(self, new: list[Segment], progress: float) -> None:
        kept = self.kept
        due = questions_due(progress, self.args.label_budget) - kept.questions
        if self.journal:
            self.journal.ask_round(progress, lambda count: new and self.choose(new, count))
        elif new and due > 0:
            for a, b in self.choose(new, due):
                kept.questions += 1
                verdict = self.judge(a.game, b.game)
                kept.answers[-kept.questions] = self.match(a, b, verdict)
        self.recent += new
        self.store = list(kept.answers.values())
        self.decided = any(verdict != 0.5 for _, _, verdict, _ in self.store)

    def fit(self, mean_length: Any) -> dict:
        args = self.args
        longest = max(args.kept_steps, args.segment_length)
        pairs = math.ceil(args.reward_batch / 2 / min(mean_length, longest))
        drawn = [self.store[i] for i in self.rng.integers(len(self.store), size=pairs)]
        a, b, verdicts, weights = zip(*drawn, strict=True)
        lengths, packed = zip(*a, *b, strict=True)
        if self.journal:
            packed = tuple(map(self.journal.store.read, packed))
        steps = [np.frombuffer(zlib.decompress(x), self.model.dtype) for x in packed]
        r = self.model(np.concatenate(steps))
        sizes = list(map(len, steps))
        means = torch.stack([part.mean(0) for part in r.split(sizes)])
        total_a, total_b = segment_totals(means, lengths, mean_length).chunk(2)
        losses = preference_loss(total_a, total_b, r.new_tensor(verdicts)[:, None], args.label_noise)
        loss = (r.new_tensor(weights) * losses).mean()
        self.optimizer.zero_grad()
        (loss + args.sparsity * self.model.inputs_read()).backward()
        self.optimizer.step()
        return {"losses/reward_loss": loss}

    def update(self) -> dict:
        mean_length = np.mean([a[0] + b[0] for a, b, _, _ in self.store]) / 2
        for _ in range(self.args.reward_passes):
            metrics = self.fit(mean_length)
        return metrics | {
            "reward/draws": np.mean([verdict == 0.5 for _, _, verdict, _ in self.store]),
            "reward/held_out_accuracy": torch.tensor(self.kept.held_out).float().mean(),
        }

    def rewards(self) -> Tensor:
        level_is_open = all(a[0] == b[0] for a, b, _, _ in self.store)  # a constant in r then changes no verdict
        return actor_reward(self.predicted, centre=level_is_open)


def train(args: Args, judge: Callable | None = None) -> "Agent":
    if args.segment_length > args.max_episode_steps:
        raise RunError("a clip must fit in a game: raise --max-episode-steps, or lower --segment-length")
    args = replace(args, num_steps=max(args.num_steps, args.segment_length))  # and in a rollout
    run = Run(args, judge)
    learner = RewardLearner(run)
    with run.training(learner):
        while run.progress < 1 and not STOP.signals:
            rollout = run.play()
            learner.ask(learner.segments(rollout), run.progress)
            metrics = {
                "reward/questions": learner.kept.questions,
                "reward/stored": len(learner.store),
            }
            if learner.decided:
                rewards = learner.rewards()
                metrics |= learner.update()
                metrics |= ppo_update(run, rollout, rewards)
                if PACKAGE:
                    metrics |= package("extras").reward_correlation(rollout, rewards)
            elif learner.kept.questions:
                warnings.warn("the actor waits: the judge has only drawn or passed so far")
            run.log(rollout, metrics)
    if not learner.kept.questions and not learner.kept.answers:
        warnings.warn("the actor is untrained: no two games have finished, or lasted a clip")
    return run.agent


# ======== From here on, the ERRL and PBRL scripts are the same: judges, games, PPO and the run folder ========
FORMAT_VERSION = 3
CHECKPOINT_SECONDS = 20
THIS = sys.modules[__name__]
CORES: Any = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
STEP: Any = np.dtype(  # a state and the step that led to it. The last two are filled only with sticky actions
    [("ram", "128u1"), ("lives", "i2"), ("rewards", "f4"), ("actions", "i1"), ("inputs", "4i1"), ("checksum", "u4")]
)
STOP: Any = SimpleNamespace(signals=[], at_once=False)  # as a rule, a signal lets the iteration end
RANKS: dict = {  # the built-in judges prefer the higher rank. In a tuple, each entry breaks the ties of the one before
    "score": lambda game: game.score,
    "reward": lambda game: game.score,
    "normal": lambda game: (game.score, game.length * (game.score <= 0)),
    "sudden-death": lambda game: RANKS["normal"](game),  # and a game ends at a score of -5
    "ball-control": lambda game: (game.score, game.length),
    "aggressive": lambda game: (game.score, -np.sign(game.score) * game.length),
    "space-invaders": lambda game: (game.length, game.score),
    "beam-rider": lambda game: game.score + game.length,
}
PAPER_JUDGES = {"Pong-v5": "normal", "SpaceInvaders-v5": "space-invaders", "BeamRider-v5": "beam-rider"}


class RunError(Exception):
    """A fault that the user can mend: shown as one line, with exit code 2."""


@contextmanager
def as_run_error(subject: object) -> Iterator:
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"{subject}: {type(error).__name__}: {error}") from error


def package(name: str) -> Any:
    with as_run_error("these settings need the package preference_rl: put it beside this script, or install it"):
        return importlib.import_module(f"preference_rl.{name}")


def checked(args: Any) -> Any:  # spells out the game, folder and judge; the package refuses what cannot work
    args = replace(args, env_id=args.env_id.removeprefix("ALE/"))
    name = f"{args.env_id}__{args.algorithm}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    args.run_dir = os.path.expanduser(args.run_dir or f"runs/{name}")
    if args.judge == "auto":
        args.judge = PAPER_JUDGES.get(args.env_id, "score")
    if PACKAGE:
        package("settings").check(THIS, args)
    return args


def load_judge(args: Args, judge: Callable | None = None) -> Callable:  # 1: a is better; 0: b is; 0.5; None: a pass
    if judge or args.judge not in RANKS:
        return package("judges").Judge(THIS, args, judge)
    rank = RANKS[args.judge]
    return lambda a, b: 0.5 if rank(a) == rank(b) else float(rank(a) > rank(b))


@dataclass
class Game:  # or a clip, which is the last `length` of its steps
    steps: NDArray  # a STEP for each state since the last reset
    length: int
    cut: bool  # stopped by the cap
    env_seed: int
    resets: int  # of its environment so far

    def __post_init__(self) -> None:
        own = self.steps[-self.length :]
        self.actions = own["actions"]
        self.rewards = own["rewards"]
        self.score = float(self.rewards.sum())


def make_pool(args: Any, seeds: list) -> Any:
    options = dict(
        num_envs=len(seeds),
        seed=seeds,
        num_threads=args.num_threads or CORES,
        stack_num=1,
        max_episode_steps=2**30,  # `play` applies the cap
    )
    if args.obs == "ram":
        options.update(img_height=1, img_width=1, use_inter_area_resize=False)
    new_rules = args.hide_score or args.sticky_actions or args.judge == "sudden-death"
    if new_rules or PACKAGE and args.obs == "pixels":
        return package("rules").ChangedPool(args, options)
    with as_run_error(f"--env-id {args.env_id} is not one of EnvPool's Atari games"):
        return envpool.make_gymnasium(args.env_id, **options)


class Atari:  # the games in play. The caller resets a finished one at once, so EnvPool's late reset never happens
    def __init__(self, args: Any, rng: Any):
        self.args = args
        self.rng = rng
        self.ids = np.arange(args.num_envs)
        self.seeds = rng.choice(2**31, args.num_envs, replace=False).tolist()  # one number would share games among runs
        self.pool = make_pool(args, self.seeds)
        self.num_actions = self.pool.action_space.n
        self.steps = np.zeros((args.num_envs, args.max_episode_steps + 1), STEP)
        self.lengths, self.resets = np.zeros((2, args.num_envs), int)
        self.frames = self.reset(self.ids).repeat(args.stacked_frames, 1)

    def observe(self, screen: NDArray, info: dict) -> NDArray:
        if self.args.obs == "pixels":
            return screen
        return info.get("seen_ram", info["ram"])[:, None]  # --hide-score gives the first

    def record(self, ids: NDArray, info: dict) -> None:  # for judges and logs alone
        for name in info.keys() & STEP.fields:
            self.steps[name][ids, self.lengths[ids]] = info[name]

    def reset(self, ids: NDArray) -> NDArray:
        screen, info = self.pool.reset(ids)
        self.lengths[ids] = 0
        self.resets[ids] += 1
        self.record(ids, info)
        return self.observe(screen, info)

    def step(self, actions: NDArray) -> NDArray:
        screen, rewards, ended, _, info = self.pool.step(actions, self.ids)
        newest = self.observe(screen, info)
        self.frames = np.hstack([self.frames[:, 1:], newest])
        self.lengths += 1
        self.record(self.ids, info | dict(rewards=rewards, actions=actions))
        return ended

    def game(self, i: int, cut: bool) -> Game:
        steps = self.steps[i, : self.lengths[i] + 1].copy()
        return Game(steps, len(steps) - 1, cut, self.seeds[i], self.resets[i])


class Normalise(nn.Module):  # standardises each input by its running mean and variance
    def __init__(self, *shape: int):
        super().__init__()
        self.count = nn.Buffer(torch.zeros(()))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_((self.var + 0.01) ** -0.5).clamp_(-5, 5)

    def update(self, x: Tensor) -> None:
        weight = 1 / self.count.add_(1)
        offset = x - self.mean
        shift = offset.mean(0)
        self.var.lerp_(offset.square().mean(0) - weight * shift**2, weight)
        self.mean.add_(weight * shift)


def layer_init(layer: Any, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, *sizes: int, gain: float, layer_norm: bool = False) -> Any:
    layers = []
    for size in sizes[:-1]:
        layers.append(layer_init(nn.Linear(inputs, size)))
        if layer_norm:
            layers.append(nn.LayerNorm(size, elementwise_affine=False))
        layers.append(nn.ReLU(True))
        inputs = size
    return nn.Sequential(*layers, layer_init(nn.Linear(inputs, sizes[-1]), gain))


def cnn(frames: int, width: int, outputs: int) -> Any:
    layers = []
    wide = 2 * width
    for shape in (frames, width, 8, 4), (width, wide, 4, 2), (wide, wide, 3, 1):
        layers += [layer_init(nn.Conv2d(*shape)), nn.ReLU(True)]
    layers += [nn.Flatten(), layer_init(nn.Linear(98 * width, outputs)), nn.ReLU(True)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore


class Agent(nn.Module):  # PPO's policy and its value baseline
    def __init__(self, args: RunArgs, num_actions: int):
        super().__init__()
        frames = args.stacked_frames
        self.ram = args.obs == "ram"
        self.low_precision = not self.ram and torch.cpu._is_avx512_bf16_supported()
        self.normalise = Normalise(128 * frames) if self.ram else Normalise(frames, 84, 84)
        self.trunk = nn.Identity() if self.ram else cnn(frames, 8 * frames, 128 * frames)  # 4 frames: DQN's network
        sizes = [128 * frames, 128, 128] if self.ram else [128 * frames]
        self.actor = mlp(*sizes, num_actions, gain=0.01, layer_norm=args.layer_norm)
        self.value = mlp(*sizes, 1, gain=1, layer_norm=args.layer_norm)

    def inputs(self, obs: NDArray) -> Tensor:
        if self.ram:  # the newest bytes, and their changes
            changes = np.diff(obs, axis=1).view("i1")
            obs = np.c_[obs[:, -1], changes.reshape(len(obs), -1)]
        return torch.as_tensor(obs, device=self.normalise.mean.device)

    def forward(self, x: Tensor) -> tuple:
        with torch.autocast("cpu", enabled=self.low_precision):
            features = self.trunk(self.normalise(x)).float()
        return self.actor(features).log_softmax(1), self.value(features)[:, 0]


class Stretch(NamedTuple):  # the part of one game that lies in a rollout
    env: int
    rows: NDArray
    game: Game  # from its first step, which may lie in an earlier rollout
    over: bool


@dataclass
class Rollout:  # each array has a row for each step of each environment
    stretches: list[Stretch]
    obs: NDArray
    actions: NDArray
    logprobs: NDArray
    values: NDArray
    next_obs: NDArray


@torch.no_grad()
def play(envs: Atari, agent: Agent, num_steps: int) -> Rollout:
    steps = []
    stretches = []
    for t in range(1, num_steps + 1):
        obs = envs.frames
        logprobs, values = (x.numpy(force=True) for x in agent(agent.inputs(obs)))
        actions = (logprobs + envs.rng.gumbel(size=logprobs.shape)).argmax(1)  # a draw from the softmax
        ended = envs.step(actions)
        over = ended | (envs.lengths == envs.args.max_episode_steps)
        steps.append((obs, actions, logprobs[envs.ids, actions], values, envs.frames.copy()))
        for i in envs.ids[over | (t == num_steps)]:
            game = envs.game(i, cut=over.item(i) and not ended[i])
            rows = i + len(obs) * np.arange(t)[-game.length :]
            stretches.append(Stretch(i, rows, game, over[i]))
        if any(over):
            envs.frames[over] = envs.reset(envs.ids[over])
    return Rollout(stretches, *map(np.concatenate, zip(*steps, strict=True)))


def advantages(args: RunArgs, rollout: Rollout, rewards: list, last_values: list) -> NDArray:  # GAE
    gae = 0 * rollout.values
    for (_, rows, game, over), last_value in zip(rollout.stretches, last_values, strict=True):
        onward = 0 if over and not game.cut else last_value  # a game that was cut is bootstrapped too
        for row in rows[::-1]:
            gae[row] = rewards[row] + args.gamma * onward - rollout.values[row]
            onward = rollout.values[row] + args.gae_lambda * gae[row]
    return gae


def ppo_update(run: "Run", rollout: Rollout, rewards: Tensor) -> dict:
    args = run.args
    agent = run.agent
    rate = args.learning_rate
    if args.anneal_lr:
        rate *= 1 - run.progress
    run.optimizer.param_groups[0]["lr"] = rate
    last_rows = [stretch.rows[-1] for stretch in rollout.stretches]
    _, last_values = agent.forward(agent.inputs(rollout.next_obs[last_rows]))  # not compiled: its size varies
    gae = advantages(args, rollout, rewards.tolist(), last_values.tolist())
    standardised = (gae - gae.mean()) / (gae.std() + 1e-8)
    columns = rollout.actions, rollout.logprobs, standardised, gae + rollout.values
    data = [torch.as_tensor(column, device=run.device) for column in columns]
    inputs = agent.inputs(rollout.obs)
    for _ in range(args.update_epochs):
        for batch in torch.randperm(len(gae)).chunk(args.num_minibatches):
            actions, old_logprobs, advantage, returns = (column[batch] for column in data)
            logprobs, values = agent(inputs[batch])
            log_ratio = logprobs.gather(1, actions[:, None])[:, 0] - old_logprobs
            ratio = log_ratio.exp()
            clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            policy_loss = -torch.min(ratio * advantage, clipped * advantage).mean()
            value_loss = (values - returns).square().mean() / 2
            entropy = -(logprobs.exp() * logprobs).sum(1).mean()
            inputs_read = sum(net[0].weight.norm(dim=0).sum() for net in (agent.actor, agent.value))  # a group lasso
            loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy + args.input_coef * inputs_read
            run.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            run.optimizer.step()
    return {
        "charts/learning_rate": rate,
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
    }


def write(path: Path, data: Any, mode: str = "wb") -> None:
    target = path if mode == "ab" else path.with_suffix(".tmp")  # so a crash or a full disk leaves the old file whole
    with as_run_error(f"cannot write {path}"):
        with open(target, mode) as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file)
        target.replace(path)


def read_config(args: Any) -> dict:
    with as_run_error(f"no run to resume in --run-dir '{args.run_dir}'"):
        config = json.loads(Path(args.run_dir, "config.json").expanduser().read_bytes())
        if config["format_version"] > FORMAT_VERSION or config["algorithm"] != args.algorithm:
            raise ValueError("another script or a later release wrote it")
        if config["format_version"] < FORMAT_VERSION:
            return package("migrate").config(config)
        return config


def load_checkpoint(path: Path) -> dict:
    with as_run_error(f"{path} is damaged or missing"):
        if zipfile.ZipFile(path).testzip():  # torch.load does not check the sums
            raise ValueError("a checksum does not match")
        return torch.load(path, "cpu")  # tensors and plain values only: it runs no code


class Run:  # the judge, the games, the agent, and a locked folder that holds the settings, the logs and the checkpoint
    def __init__(self, args: Any, judge: Callable | None = None):
        self.args = args = checked(args)
        self.judge = load_judge(args, judge)
        self.dir = Path(args.run_dir)
        with as_run_error(f"--device {args.device} is not available"):
            self.device = args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
            torch.zeros(1, device=self.device).item()
        with as_run_error(f"another process is writing to {self.dir}, or it cannot be used"):
            self.lock = filelock.FileLock(self.dir / ".lock").acquire(blocking=False)
        files = set(os.listdir(self.dir)) - {".lock", "config.tmp"}
        if files and not args.resume:
            raise RunError(f"{self.dir} is not empty: add --resume, or choose another --run-dir")
        self.config: dict = {"id": os.urandom(8).hex(), "starts": []}
        if args.resume:
            self.config = read_config(args)
        self.state: dict = {
            "format_version": FORMAT_VERSION,
            "step": 0,
            "seconds": 0,
            "recent": [],  # games
            "sizes": {},  # of the logs
        }
        if files & {"checkpoint.pt", "episodes.csv"}:
            self.state = load_checkpoint(self.dir / "checkpoint.pt")
        self.step = self.state["step"]
        self.rng = np.random.default_rng([args.seed, len(self.config["starts"])])  # each start plays new games
        torch.manual_seed(self.rng.integers(2**63))
        torch.set_num_threads(1 if args.obs == "ram" else args.num_threads or CORES)
        torch.set_flush_denormal(True)  # weights that a penalty drives to zero would slow the CPU
        self.envs = Atari(args, *self.rng.spawn(1))
        self.agent = Agent(args, self.envs.num_actions).to(self.device)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self.play = lambda: play(self.envs, self.agent, args.num_steps)
        self.listeners: list = []
        self.changed: list = []  # of "script" and "judge", since the last start

    @property
    def progress(self) -> float:
        return self.step / self.args.total_timesteps

    def record_start(self) -> None:
        args = self.args
        script = Path(inspect.getfile(type(args))).resolve()
        source = script.read_bytes()
        hashes = dict(script=hashlib.sha256(source).hexdigest(), judge=args.judge_hash or args.judge)
        self.changed = [name for name, old in self.config.get("hashes", {}).items() if old != hashes[name]]
        for name in self.changed:
            warnings.warn(f"the {name} has changed since this run last started")
        start = {
            "step": self.step,
            "device": self.device,
            "args": asdict(args),
            "hashes": hashes,
        }
        self.config["starts"].append(start)
        self.config |= start
        self.config.update(format_version=FORMAT_VERSION, algorithm=args.algorithm, script=str(script))
        write(self.dir / "config.json", json.dumps(self.config, indent=2))
        write(self.dir / "script.py", source)

    @contextmanager
    def training(self, learner: Any) -> Iterator:  # restores the checkpoint; on the way out saves it, whatever happened
        args = self.args
        with self.lock, ExitStack() as closing:
            self.parts = dict(agent=self.agent, optimizer=self.optimizer) | learner.parts
            with as_run_error(f"the checkpoint in {self.dir} does not fit this script"):
                if self.state["format_version"] < FORMAT_VERSION:
                    package("migrate").resume(THIS, self, learner)
                for name in self.parts.keys() & self.state:
                    self.parts[name].load_state_dict(self.state[name])
            vars(learner.kept).update(self.state.get("kept", {}))
            self.state["kept"] = vars(learner.kept)
            if self.progress < 1:  # a start that trains nothing leaves the record as it was
                self.record_start()
            self.save()
            self.sizes = self.state["sizes"]
            for name in "episodes.csv", "metrics.jsonl":  # the logs are cut back to the checkpoint
                with open(self.dir / name, "ab") as file:
                    size = min(self.sizes.get(name, 0), file.tell())
                    self.sizes[name] = file.truncate(size)
            if not self.sizes["episodes.csv"]:
                self.append("episodes.csv", "step,seconds,score,length,cut\n")
            print(f"run folder: {self.dir}; device: {self.device}", file=sys.stderr)
            if PACKAGE or args.track or args.overlap or args.compile:
                closing.enter_context(package("extras").added(THIS, self, learner))
            closing.callback(self.save)
            self.started = time.monotonic() - self.state["seconds"]
            with tqdm(total=args.total_timesteps, initial=self.step, unit="step", unit_scale=True) as self.bar:
                yield

    def save(self) -> None:
        self.state["step"] = self.step
        for name, part in self.parts.items():
            self.state[name] = part.state_dict()
        buffer = io.BytesIO()
        torch.save(self.state, buffer)
        write(self.dir / "checkpoint.pt", buffer.getvalue())
        self.saved_at = time.monotonic()

    def append(self, name: str, text: str) -> None:
        write(self.dir / name, text, "ab")
        self.sizes[name] += len(text)

    @torch.no_grad()
    def log(self, rollout: Rollout, metrics: dict) -> None:  # only now do the iteration's steps count
        self.agent.normalise.update(self.agent.inputs(rollout.obs[::7]))
        self.state["seconds"] = seconds = time.monotonic() - self.started
        recent = self.state["recent"]
        lines = ""
        for env, rows, game, over in rollout.stretches:
            if over:
                step = self.step + rows[-1] - env + self.args.num_envs
                lines += f"{step},{seconds:.2f},{game.score:.0f},{game.length},{game.cut:d}\n"
                recent.append((game.score, game.length, game.cut))
        del recent[:-100]
        self.append("episodes.csv", lines)
        self.step += len(rollout.obs)
        score, length, cut = torch.tensor(recent).view(-1, 3).mean(0)
        if cut == 1:
            warnings.warn("every recent game hit the cap, so all have one length: consider --max-episode-steps")
        metrics = getattr(self.judge, "metrics", {}) | metrics
        metrics |= {
            "charts/episodic_return": score,
            "charts/episodic_length": length,
            "charts/cut_share": cut,
            "charts/SPS": self.step // seconds,
        }
        metrics = {name: float(x) for name, x in metrics.items() if math.isfinite(x)}
        metrics["global_step"] = self.step
        self.append("metrics.jsonl", json.dumps(metrics) + "\n")
        self.bar.set_postfix(score=float(score), refresh=False)
        for listener in self.listeners:
            listener(rollout, metrics)
        self.bar.update(len(rollout.obs))
        if time.monotonic() - self.saved_at > CHECKPOINT_SECONDS:
            self.save()


def parse_args(argv: list, settings: Any = Args) -> Any:  # over the defaults or, on a resume, the run's own settings
    if PACKAGE:
        argv = package("settings").flags(THIS, argv, settings)
    args = tyro.cli(settings, args=argv)
    given = {name: value for name, value in asdict(args).items() if value != getattr(settings, name)}
    if args.resume:
        given = read_config(args)["args"]
    return tyro.cli(settings, args=argv, default=settings(**given))


def main(train: Callable = train, settings: type = Args) -> None:
    def stop(number: int, _: object) -> None:
        STOP.signals.append(number)
        if STOP.at_once or STOP.signals.count(signal.SIGINT) > 1:  # a second Ctrl-C does not wait either
            raise KeyboardInterrupt

    for number in signal.Signals:  # under nohup, SIGHUP stays ignored
        if number.name in "SIGINT SIGTERM" or number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    warnings.showwarning = lambda message, *_: tqdm.write(f"warning: {message}", sys.stderr)  # type: ignore
    try:
        with suppress(KeyboardInterrupt):
            train(parse_args(sys.argv[1:], settings))
    except RunError as error:
        print("error:", *str(error).split(), file=sys.stderr)
        sys.exit(2)
    if STOP.signals:
        print("stopped: add --resume and the run folder as --run-dir to carry on", file=sys.stderr)
        sys.exit(128 + STOP.signals[0])


if __name__ == "__main__":
    main()
