"""Opening a run folder with the script that made it."""

import hashlib
import importlib.util
import json
import sys
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from preference_rl import HERE, ROOT, migrate
from preference_rl.commands import RunError, as_run_error
from preference_rl.games import Game, from_play
from preference_rl.label_files import Shelf
from preference_rl.paths import relocated
from preference_rl.replay import Replayer
from preference_rl.rules import as_shown

SCRIPTS = {
    "errl": HERE.parent / "errl_ppo_atari.py",
    "pbrl": HERE.parent / "pbrl_ppo_atari.py",
    "ppo": ROOT / "benchmark/baselines/ppo_atari.py",
    "rrd": ROOT / "benchmark/baselines/rrd_ppo_atari.py",
}


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def load_script(path: Path) -> Any:
    """Once for each version of it, and under a name of its own, since a fork may keep its parent's."""
    with as_run_error(f"cannot load {path}"):
        name = f"script_{digest(path)}_{abs(hash(path.resolve()))}"
        if name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            sys.path += [str(folder) for folder in (HERE.parent, path.parent) if str(folder) not in sys.path]
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
    return sys.modules[name]


def find_script(run_dir: Path, config: dict) -> Path:
    """The file that made the run, unchanged. Never the folder's own copy, which whoever sent the folder wrote."""

    def made_it(path: Path) -> bool:
        return path.is_file() and digest(path) == config["hashes"]["script"]

    recorded = Path(config["script"])
    shipped = SCRIPTS.get(config["algorithm"])
    if shipped and made_it(shipped):
        return shipped
    if config["format_version"] > 2:  # earlier scripts do not fit today's package
        for path in recorded, Path(recorded.name), ROOT / recorded.name, relocated(recorded, run_dir, made_it):
            if made_it(path) and not path.resolve().is_relative_to(run_dir.resolve()):
                print(f"using {path.resolve()}, which made this run", file=sys.stderr)
                return path.resolve()
    if shipped and (shipped.name == recorded.name or config["format_version"] <= 2):
        print(f"using {shipped}; another version of it made this run", file=sys.stderr)
        return shipped
    advice = f"if you trust the run's own copy, give --script {run_dir / 'script.py'}"
    raise RunError(f"{recorded} made this run, and has changed or is gone: {advice}")


def fresh_games(script: Any, envs: Any, agent: Any, count: int) -> list[Game]:
    """The first games to start. The first to finish would be the short ones."""
    games = []
    counted = set(envs.ids.tolist())
    with tqdm(total=count, unit="game", leave=False, disable=None) as bar:
        while counted:
            for stretch in script.play(envs, agent, 32).stretches:
                if stretch.over and stretch.env in counted:
                    games.append(from_play(stretch.game, envs))
                    bar.update()
                    if len(games) + len(counted) > count:
                        counted.remove(stretch.env)
    return games


class SavedRun:
    """A run's script, settings and checkpoint. It takes no lock, so the run may still be training."""

    def __init__(self, run_dir: str | PathLike, script: str | PathLike | None = None):
        self.dir = Path(run_dir).expanduser()
        with as_run_error(f"no Atari run in {self.dir}"):
            config = json.loads((self.dir / "config.json").read_bytes())
            if "env_id" not in config["args"]:
                raise ValueError("its settings name no game")
            self.path = Path(script).expanduser() if script else find_script(self.dir, config)
        module = load_script(self.path)
        self.script = getattr(module, "shared", module)  # a baseline imports its games and networks
        with as_run_error(f"cannot open {self.dir} with {self.path}"):
            stored = self.script.read_config(module.Args(run_dir=str(self.dir)))["args"]
            self.args = module.Args(**stored | {"run_dir": str(self.dir), "num_threads": 0})
            self.checkpoint = migrate.checkpoint(self.script.load_checkpoint(self.dir / "checkpoint.pt"))
        self.rng = np.random.default_rng(self.args.seed)

    def make_envs(self, num_envs: int = 1, seed: int = 0, **changes: Any) -> Any:
        """New games, from seeds that training does not draw. Their `frames` are the agent's observations."""
        args = replace(self.args, num_envs=num_envs, **changes)
        return self.script.Atari(args, np.random.default_rng(seed))

    @cached_property
    def num_actions(self) -> int:
        return int(self.make_envs().num_actions)

    def restore(self, network: Any, part: str) -> Any:
        advice = f"if you trust the run's own copy, give --script {self.dir / 'script.py'}"
        with as_run_error(f"the checkpoint does not fit {self.path}; {advice}"):
            network.load_state_dict(self.checkpoint[part])
        return network

    @cached_property
    def agent(self) -> Any:
        return self.restore(self.script.Agent(self.args, self.num_actions), "agent")

    @torch.no_grad()
    def act(self, observations: ArrayLike) -> np.ndarray:
        """An action for each stack of frames, sampled as in training."""
        obs = np.asarray(observations)
        shape = (self.args.stacked_frames, *([128] if self.args.obs == "ram" else [84, 84]))
        if obs.shape[1:] != shape or obs.dtype != np.uint8:
            raise RunError(f"observations must be uint8 of shape (n, {str(shape)[1:]}, not {obs.dtype} {obs.shape}")
        if self.args.hide_score and self.args.obs == "ram":
            obs = as_shown(self.args, None, {"ram": obs.reshape(-1, 128)})[1]["seen_ram"].reshape(obs.shape)
        elif self.args.hide_score:
            obs = as_shown(self.args, obs.copy(), {"ram": np.zeros((0, 128))})[0]
        logprobs = self.agent(self.agent.inputs(np.ascontiguousarray(obs)))[0].numpy()
        return (logprobs + self.rng.gumbel(size=logprobs.shape)).argmax(1)

    def play(self, seed: int = 0) -> Game:
        """A new game by the agent."""
        return fresh_games(self.script, self.make_envs(seed=seed), self.agent, 1)[0]

    def game(self, number: int) -> Game:
        """One from games.jsonl."""
        games = Shelf(self.script, self.dir, self.args.env_id, self.num_actions).games
        if number not in games:
            raise RunError(f"{self.dir / 'games.jsonl'} has no game {number}; its last is {max(games, default=0)}")
        game = games[number].load()
        with as_run_error(games[number].place):
            return game if game.ram is not None else Replayer(self.script, self.args).replay(game)[0]

    @torch.no_grad()
    def beliefs(self, game: Game) -> tuple[str, np.ndarray]:
        """A name, and a value for each state: ERRL's rating or a model's reward so far, G, or else PPO's value."""
        script, args = self.script, self.args
        if game.env_id != args.env_id:
            raise RunError(f"that is a game of {game.env_id}, and this run played {args.env_id}")
        _, states = Replayer(script, args).restore(game)
        chunks = np.array_split(np.arange(game.length), game.length // 256 + 1)

        def stacks(times: np.ndarray) -> np.ndarray:
            return states[(times[:, None] + np.arange(1 - args.stacked_frames, 1)).clip(0)]

        if "critic" in self.checkpoint:
            kind = script.TallyCritic if args.rating == "tally" else script.DeepCritic
            critic = self.restore(kind(args, self.num_actions), "critic")
            steps = ((script.cells(stacks(t)), game.actions[t], script.cells(states[t + 1])) for t in chunks)
            ratings = torch.cat([critic.step_ratings(*step) for step in steps]).tolist()
            if args.rating == "tally":
                return "learned rating so far", np.cumsum([0, *ratings])
            return "learned G", np.array([*ratings, ratings[-1]])
        if "model" in self.checkpoint:
            model = self.restore(script.RewardModel(args, self.num_actions, getattr(args, "ensemble_size", 1)), "model")
            r = torch.cat([model(model.steps(stacks(t + 1), game.actions[t])) for t in chunks]).mean(1).numpy()
            return "learned reward so far", np.cumsum([0, *r])
        values = [self.agent(self.agent.inputs(stacks(t)))[1] for t in [*chunks, np.array([game.length])]]
        return "PPO's value", torch.cat(values).numpy()

    def rate(self, game: Game) -> float:
        """ERRL's rating of the game, or the sum of a model's reward. Only the order among games has a meaning."""
        if not self.checkpoint.keys() & {"critic", "model"}:
            raise RunError(f"{self.dir} holds no rating: it is plain PPO's, or ERRL's of format 1 and needs a resume")
        name, values = self.beliefs(game)
        if name == "learned G":
            return float(self.script.game_rating(values[:-1], self.args.gamma))
        return float(values[-1])
