"""Stored games, played again in a script's own environment."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from preference_rl.label_files import LONGEST, StoredGame
from preference_rl.waiting import interruptible


class OneSeed:
    """Stands in for the generator that an Atari draws its seeds from."""

    def __init__(self, seed: int):
        self.seed = seed

    def choice(self, *_: Any, **__: Any) -> np.ndarray:
        return np.array([self.seed])


class Replayer:
    """A game or clip that follows the last one in the same environment carries on from it."""

    def __init__(self, script: Any, args: Any):
        self.script = script
        self.args = args
        self.envs: Any = None

    def can_carry_on(self, game: Any) -> bool:
        """Whether the environment has played nothing that the game or clip had not when it began."""
        envs = self.envs
        if not envs or envs.seeds != [game.env_seed] or envs.args.sticky_actions != (game.inputs.shape[1] == 4):
            return False
        so_far = envs.game(0, cut=False)
        lead_in = game.inputs[: -game.length]
        on_course = so_far.resets == game.resets and np.array_equal(so_far.inputs, lead_in[: so_far.length])
        return on_course or so_far.resets < game.resets

    def play(self, game: Any) -> Iterator[Any]:
        """The environment at the game's or clip's first state, and after each of its steps."""
        sticky = game.inputs.shape[1] == 4
        if not self.can_carry_on(game):
            args = replace(self.args, num_envs=1, num_threads=1, max_episode_steps=LONGEST, sticky_actions=sticky)
            args.env_id = game.env_id
            self.envs = self.script.Atari(args, OneSeed(game.env_seed))
        envs = self.envs
        while envs.finished[0] + 1 < game.resets:
            envs.reset(envs.ids)
        for t in range(envs.lengths[0], len(game.inputs)):
            if t >= len(game.inputs) - game.length:
                yield envs
            if sticky:
                envs.pool.replayed = game.inputs[t]
            envs.step(game.inputs[t, -1:].astype(np.int32))
        if envs.checksums[0] != game.checksum:
            raise ValueError("the replay does not match the stored checksum")
        yield envs

    def rebuild(self, place: str, game: Any) -> tuple[Any, np.ndarray]:
        """A stored game with its rewards, and the frame of each of its states."""
        with self.script.as_run_error(place), interruptible(self.script):
            frames = np.stack([envs.frames[0, -1] for envs in self.play(game)])
        return replace(game, rewards=self.envs.game(0, game.cut).rewards[-game.length :]), frames

    def entries(self, games: list[StoredGame], entry: Callable, skip_faulty: bool = False) -> dict[str, Any]:
        """`entry(game, frames)` for each game, by its place. None is played twice as the lead-in of another."""
        order = sorted(dict(games).items(), key=lambda item: (item[1].env_seed, item[1].resets, len(item[1].inputs)))
        found = {}
        for place, game in tqdm(order, "replaying", unit="game", leave=False, delay=1):
            try:
                found[place] = entry(*self.rebuild(place, game))
            except self.script.RunError as error:
                if not skip_faulty:
                    raise
                warnings.warn(f"{error}; that game is left out")
        return found
