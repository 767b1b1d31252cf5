"""ERRL: learn an Atari game from nothing but verdicts on which of two whole games was better.

    python errl_ppo_atari.py --env-id Pong-v5 --eta 0.01

1. Play, and keep each finished game's running tally of events, such as "RAM byte 14 rises by 1".
2. Pair new games by a shuffle, and ask the judge for each pair's result S.
3. Rate both games up to one moment (equation 12), and take the expected result E from Elo's curve (equation 10).
4. Move each step's rating by its share of K(S - E) (equation 14).
5. Train the actor with PPO on the steps' ratings.
Equations are those of "ELO-Rated Sequence Rewards". The tally is ours and --paper is the paper's: see docs/errl.md.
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
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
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
    """Learn an Atari game from a judge who says which of two whole games was better."""

    judge: str = "auto"  # a rule, person, a teacher or file.py:function; auto is the paper's rule for the game
    label_budget: int | None = None  # the most questions that the run may ask; a resume may change it
    labels_from: Sequence[str] = ()  # run folders whose answers to learn from as well
    round_size: int = 5  # under a budget, the fewest questions at a sitting
    paper: bool = False  # the method as the paper writes it: --rating game, with the settings of its Table 1
    rating: Literal["tally", "game"] = "tally"  # rate a tally of events so far, or whole games by a deep G(s, a)
    eta: float = 0.01  # Elo's temperature, per step of the mean game
    k_factor: float = 0.04  # K as a fraction of the temperature
    sparsity: float = 0.02  # weight of the penalty on the tally's weights
    rating_passes: int = 4  # passes an iteration
    rating_games: int = 512  # games drawn for a pass: the paper's N
    rating_learning_rate: float = 1.3e-4  # Adam's, for the critic
    replay_games: int = 512  # without a budget, games whose matches are kept
    algorithm = "errl"
    presets = {  # a setting that brings other defaults with it
        ("obs", "pixels"): PIXELS,
        ("rating", "game"): dict(
            stacked_frames=4, rating_passes=1, rating_games=16, replay_games=64, rating_learning_rate=1e-3
        ),
        ("paper", True): dict(
            rating="game",
            num_envs=60,
            num_steps=128,
            update_epochs=10,  # at the paper's learning rate, both networks need many steps
            num_minibatches=32,
            rating_passes=4,
            learning_rate=1e-4,
            rating_learning_rate=1e-4,
            anneal_lr=False,
            layer_norm=False,
            input_coef=0.0,
            gae_lambda=0.95,
            ent_coef=0.01,
        ),
    }
    limits = {
        "eta k_factor rating_learning_rate": (1e-6, 1000),
        "sparsity label_budget": (0, 100_000),
        "rating_passes round_size": (1, 120),
        "rating_games replay_games": (16, 100_000),
    }


def expected_result(rating: Tensor, rival: Tensor, temperature: Tensor) -> Tensor:
    """Equation 10: 1 / (1 + 10^((rival - rating) / temperature)), in a form that cannot overflow."""
    return torch.sigmoid((rating - rival) * math.log(10) / temperature)


def tally_rating(tally: Tensor, weights: Tensor) -> Tensor:
    """Equation 12. A step's rating is the sum of its events' weights, so a game's needs only their counts."""
    return tally @ weights


def game_rating(g: Tensor, gamma: float) -> Tensor:
    """Equation 13: the sum of G(s, a) - gamma G(s', a') over a game, where G is 0 after the last step."""
    return g.sum() - gamma * g[1:].sum()


def elo_loss(g: Tensor, surprise: Tensor, length: Tensor, k: Tensor) -> Tensor:
    """Equation 14 as a value loss. Each step's target is K(S - E) / length above its rating; g is the steps' mean."""
    error = g - g.detach() - k * surprise.detach() / length  # in this order, a tiny share stays exact
    return (length * error**2 / 2).mean()


ROUND_GAMES = 16  # games that are paired off together
ROUND_QUESTIONS = 48  # without a budget; under one, the journal sets the pace
REWARD_SCALE = 0.15  # about the root mean square of Pong's true reward
MOMENT = 64  # steps between the tallies that a game keeps
CELLS = {"ram": ("RAM byte", 128), "pixels": ("screen tile", 196)}
CHANGES = "falls by over 16", "falls by 2 to 16", "falls by 1", "rises by 1", "rises by 2 to 16", "rises by over 16"
STATES = "holds still", "is 0 to 63", "is 64 to 127", "is 128 to 191", "is 192 to 255"
CHANGE_EVENT = np.repeat([6, 3, 4, 5, 0, 1, 2], [1, 1, 15, 111, 112, 15, 1])  # for each difference, modulo 256


def cells(frames: NDArray) -> NDArray:  # what a critic sees: the bytes of RAM, or the brightness of 14 x 14 tiles
    if frames.shape[-1] != 84:
        return frames
    tiles = frames.reshape(-1, 14, 6, 14, 6).sum(2).sum(3) // 36
    return tiles.astype("u1").reshape(*frames.shape[:-2], -1)


class TallyCritic(nn.Module):  # ours: a weight for each event
    def __init__(self, args: Args, num_actions: int):
        super().__init__()
        cell, count = CELLS[args.obs]
        self.names = ["a step passes"] + [f"action {i} is taken" for i in range(num_actions)]
        self.first_event = len(self.names) + 11 * np.arange(count)  # of each cell
        self.names += [f"{cell} {i} {event}" for i in range(count) for event in CHANGES + STATES]
        self.kinds = np.arange(2 + 2 * count).repeat([1, num_actions] + [6, 5] * count)  # a cell's changes are one kind
        self.costs = nn.Buffer(torch.ones(len(self.names)))  # how often each event's kind has happened
        self.stakes = nn.Parameter(0 * self.costs)  # weight x cost: what Adam and the penalty work on

    def weights(self) -> Tensor:
        return self.stakes * self.costs[0] / self.costs

    def events(self, before: NDArray, actions: NDArray, after: NDArray) -> NDArray:
        changes = self.first_event + CHANGE_EVENT[after - before]
        quarters = self.first_event + 7 + after // 64
        return np.c_[0 * actions, 1 + actions, changes, quarters]  # for each step, its events' places in `names`

    def record(self, states: NDArray, actions: NDArray) -> Tensor:  # a game's tally at every 64th step, and at its end
        events = self.events(states[:-1], actions, states[1:])
        parts = np.split(events, range(MOMENT, len(events), MOMENT))
        counts = [np.bincount(part.flat, minlength=len(self.names)) for part in parts]
        tallies = np.cumsum(counts, 0, np.min_scalar_type(~len(events)))  # the smallest type that holds them
        self.costs[:] += self.costs.new_tensor(np.bincount(self.kinds, tallies[-1])[self.kinds] + 2)
        return torch.from_numpy(tallies)

    def forward(self, records: list, moments: NDArray) -> tuple:
        rows = (moments - 1) // MOMENT  # a game that is over stays at its last tally, and its idle steps count
        tallies = [record[min(row, len(record) - 1)] for record, row in zip(records, rows, strict=True)]
        rating = tally_rating(torch.stack(tallies).to(self.stakes), self.weights())
        length = rating.new_tensor(moments)
        return rating, rating / length, length

    def step_ratings(self, before: NDArray, actions: NDArray, after: NDArray) -> Tensor:
        return self.weights()[self.events(before[:, -1], actions, after)].sum(1)

    def summary(self) -> str:
        stakes, top = self.stakes.abs().topk(10)
        return "".join(f"{self.names[i]}: {self.weights()[i]:+.2g}\n" for i in top[stakes > stakes[0] / 10])


class DeepCritic(nn.Module):  # the paper's: G(s, a) on stacked frames, over whole games whatever the moment
    def __init__(self, args: Args, num_actions: int):
        super().__init__()
        self.args = args
        _, width = CELLS[args.obs]
        self.normalise = Normalise(width)
        self.g = mlp(args.stacked_frames * width, 128, 128, num_actions, gain=0.01)

    def record(self, states: NDArray, actions: NDArray) -> Tensor:
        self.normalise.update(self.normalise.mean.new_tensor(states))
        return torch.from_numpy(np.c_[states[:-1], actions.astype("u1")])

    def forward(self, records: list, moments: NDArray) -> tuple:
        rated = []
        for steps in map(np.asarray, records):
            stacks = np.arange(len(steps))[:, None] + range(1 - self.args.stacked_frames, 1)
            g = self.step_ratings(steps[stacks.clip(0), :-1], steps[:, -1])
            rated.append(torch.stack([game_rating(g, self.args.gamma), g.mean(), g.new_tensor(len(g))]))
        return torch.stack(rated).unbind(1)

    def step_ratings(self, stacks: NDArray, actions: NDArray, *_: NDArray) -> Tensor:
        x = self.normalise(self.normalise.mean.new_tensor(stacks)).flatten(1)
        return self.g(x)[range(len(x)), actions.tolist()]


class Rater:  # asks the judge about finished games, keeps the verdicts, and fits the critic to them
    def __init__(self, run: "Run"):
        self.args = args = run.args
        self.judge = run.judge
        self.rng = run.rng
        self.tally = args.rating == "tally"
        kind = TallyCritic if self.tally else DeepCritic
        self.critic: Any = kind(args, run.envs.num_actions).to(run.device)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), args.rating_learning_rate, (0.9, 0.99), 1e-12)
        self.in_play: dict = {}  # the states of each game so far
        self.replay: deque = deque(maxlen=128)  # the newest games
        self.new_games = 0
        self.parts = {"critic": self.critic, "critic_optimizer": self.optimizer}  # these and `kept` are checkpointed
        self.kept = SimpleNamespace(answers={}, free=[], held_out=[], questions=0)  # `free`: matches without a budget
        self.journal: Any = None
        if args.label_budget is not None or args.labels_from:
            self.journal = package("journal").Journal(THIS, run, self)

    def entry(self, game: "Game", states: NDArray) -> Any:
        return SimpleNamespace(game=game, record=self.critic.record(cells(states), game.actions))

    def add_games(self, rollout: "Rollout") -> None:
        for env, rows, game, over in rollout.stretches:
            states = self.in_play.setdefault(env, [cells(rollout.obs[rows[:1], -1])])
            states.append(cells(rollout.next_obs[rows, -1]))
            if over:
                self.replay.append(self.entry(game, np.vstack(self.in_play.pop(env))))
                self.new_games += 1

    def shuffled_pairs(self, count: int) -> list:  # in a ring, each game meets the next, then the next but one, ...
        if self.new_games < ROUND_GAMES:
            return []
        self.new_games = 0
        games = list(self.replay)
        ring = self.rng.choice(games[-ROUND_GAMES:] if self.tally else games, ROUND_GAMES, replace=False)
        if self.tally and len(games) >= 2 * ROUND_GAMES:  # earlier games show up an actor that has got worse
            ring[::4] = self.rng.choice(games[:-ROUND_GAMES], 4, replace=False)
        return [(ring[i % ROUND_GAMES], ring[(i + 1 + i // ROUND_GAMES) % ROUND_GAMES]) for i in range(count)]

    def match(self, a: Any, b: Any, result: float) -> tuple:
        length = max(a.game.length, b.game.length)
        if result != 0.5:
            ratings, _, _ = self.critic([a.record, b.record], np.full(2, length))
            self.kept.held_out.append(ratings.argmin().item() == result)  # the critic has not trained on it yet
            del self.kept.held_out[:-100]
        return a.record, b.record, result, length

    def ask_round(self, progress: float) -> list:  # asks what is due, and returns every match that is kept
        kept = self.kept
        if self.journal:
            self.journal.ask_round(progress, self.shuffled_pairs)
        if self.args.label_budget is None:
            for a, b in self.shuffled_pairs(ROUND_QUESTIONS):
                result = self.judge(a.game, b.game)
                kept.questions += 1
                if result is not None:
                    kept.free.append(self.match(a, b, result))
            half = self.args.replay_games * ROUND_QUESTIONS // ROUND_GAMES // 2
            del kept.free[half:-half]  # the first matches stay, and recall what it took to improve
        return [*kept.answers.values(), *kept.free]

    def rating_pass(self, matches: list) -> dict:
        drawn = [matches[i] for i in self.rng.choice(len(matches), self.args.rating_games // 2)]
        ours, theirs, results, lengths = zip(*drawn, strict=True)
        times = self.rng.power(2, len(drawn)) * lengths  # late ones are likelier, which offsets the 1 / length
        moments = np.minimum(lengths, (times // MOMENT + 1) * MOMENT).astype(int)
        rating, g, length = self.critic(ours, moments)  # equation 12, or 13
        rival, rival_g, rival_length = self.critic(theirs, moments)
        temperature = self.args.eta * (length + rival_length).mean() / 2
        surprise = rating.new_tensor(results) - expected_result(rating, rival, temperature)  # S - E, by equation 10
        k = self.args.k_factor * temperature
        loss = elo_loss(g, surprise, length, k) + elo_loss(rival_g, -surprise, rival_length, k)  # equation 14
        if self.tally:  # many weights fit the verdicts: prefer few, on events of a rare kind
            loss += k * self.args.sparsity / len(matches) ** 0.25 * self.critic.stakes.norm(1)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {
            "losses/elo_error": surprise.abs().mean(),
            "elo/draws": results.count(0.5) / len(results),
            "elo/held_out_accuracy": np.mean(self.kept.held_out),
        }

    def rewards(self, rollout: "Rollout") -> Tensor:
        ratings = self.critic.step_ratings(cells(rollout.obs), rollout.actions, cells(rollout.next_obs[:, -1]))
        return REWARD_SCALE * ratings / (ratings.square().mean() + 1e-24).sqrt()  # not centred: length may matter


def train(args: Args, judge: Callable | None = None) -> "Agent":  # Algorithm 1
    run = Run(args, judge)
    rater = Rater(run)
    with run.training(rater):
        if "judge" in run.changed:  # the old judge's free verdicts would outvote the new one's
            rater.kept.free.clear()
            run.save()
        while run.progress < 1 and not STOP.signals:
            rollout = run.play()  # line 3
            rater.add_games(rollout)
            matches = rater.ask_round(run.progress)
            metrics = {"elo/questions": rater.kept.questions}
            if any(result != 0.5 for _, _, result, _ in matches):
                for _ in range(args.rating_passes):
                    metrics |= rater.rating_pass(matches)  # lines 4 to 9
                metrics |= ppo_update(run, rollout, rater.rewards(rollout))  # line 10
            elif rater.kept.questions:
                warnings.warn("the actor waits: the judge has only drawn or passed so far")
            run.log(rollout, metrics)
        if rater.tally:
            learned = rater.critic.summary() or f"nothing yet: rating waits for {ROUND_GAMES} games and a winner\n"
            tqdm.write(f"the rating values most:\n{learned}")
            write(run.dir / "learned.txt", learned)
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
