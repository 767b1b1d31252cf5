"""What a script's networks saw in a stored game."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from preference_rl.console import consoles
from preference_rl.games import LONGEST, Game, from_play
from preference_rl.rules import as_shown, grey, shrink
from preference_rl.waiting import interruptible


class DoesNotReplay(ValueError):
    pass


class OneSeed:
    """Stands in for the generator that an Atari draws its seeds from."""

    def __init__(self, seed: int):
        self.seed = seed

    def choice(self, *_: Any, **__: Any) -> np.ndarray:
        return np.array([self.seed])


def in_order_of_play(game: Game) -> tuple[int, ...]:
    return game.env_seed, game.resets, len(game.inputs)


class Replayer:
    """Uses the script's own environment. A game or clip that follows the last one there carries on from it."""

    def __init__(self, script: Any, args: Any):
        self.script = script
        self.args = replace(args, num_envs=1, num_threads=1, max_episode_steps=LONGEST)
        self.envs: Any = None

    def can_carry_on(self, game: Game) -> bool:
        """Whether the environment has played nothing that the game or clip had not when it began."""
        envs = self.envs
        if not envs or envs.seeds != [game.env_seed] or envs.args.sticky_actions != game.sticky:
            return False
        if envs.resets[0] != game.resets:
            return envs.resets[0] < game.resets
        played = envs.lengths[0]
        lead_in = game.inputs[: -game.length]
        return not played or np.array_equal(from_play(envs.game(0, False), envs).inputs, lead_in[:played])

    def new_envs(self, game: Game) -> None:
        self.envs = self.script.Atari(replace(self.args, sticky_actions=game.sticky), OneSeed(game.env_seed))

    def play(self, game: Game) -> Iterator[np.ndarray]:
        if not self.can_carry_on(game):
            self.new_envs(game)
        envs = self.envs
        while envs.resets[0] < game.resets:
            envs.frames[:] = envs.reset(envs.ids)
        if game.first_ram is not None and (envs.steps["ram"][0, 0] != game.first_ram).any():
            raise DoesNotReplay("the replay starts from other RAM")
        for t in range(envs.lengths[0], len(game.inputs)):
            if t >= len(game.inputs) - game.length:
                yield envs.frames[0, -1]
            if game.sticky:
                envs.pool.replayed = game.inputs[t]
            envs.step(game.inputs[t, -1:].astype(np.int32))
        yield envs.frames[0, -1]

    def replay(self, game: Game) -> tuple[Game, np.ndarray]:
        """From its seed and inputs alone: the game with all its fields, and the frame of each state."""
        with interruptible(self.script):
            frames = np.stack([frame.copy() for frame in self.play(game)])
        again = from_play(replace(self.envs.game(0, game.cut), length=game.length), self.envs)
        if again.checksum != game.checksum:
            raise DoesNotReplay("the replay does not match the stored checksum")
        return replace(again, actions=game.actions), frames

    def restore(self, game: Game) -> tuple[Game, np.ndarray]:
        """The same, by the quickest way that the game's record allows."""
        if game.ram is None:
            return self.replay(game)
        screens = None
        if self.args.obs == "pixels":
            try:
                return self.replay(game)
            except DoesNotReplay:  # in some games, what follows a reset depends on earlier play
                screens = self.screens_from_ram(game)
        if not self.envs:
            self.new_envs(game)
        return game, self.envs.observe(*as_shown(self.args, screens, {"ram": game.ram, "lives": game.lives}))[:, 0]

    def screens_from_ram(self, game: Game) -> np.ndarray:
        console = consoles.of(game)
        screens = []
        with interruptible(self.script):
            for frames in console.play(game):
                last = frames[-1:] if console.ale.game_over() else frames[-2:]
                screens.append(shrink(grey(console.palette)[np.array(last)].max(0)))
        return np.array(screens)[:, None]
