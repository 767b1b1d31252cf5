"""The screens of a stored game, from ale-py: unlike EnvPool, it shows every frame and can write RAM."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import ale_py
import envpool
import numpy as np

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
CELL = 16  # pixels: further than a sprite moves in one step


@cache
def envpool_config(env_id: str) -> Any:
    return envpool.make_spec(env_id).config


class Console:
    """Plays one game at a time. A frame is an array of indices into `palette`."""

    def __init__(self, env_id: str):
        self.config = config = envpool_config(env_id)
        self.ale: Any = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0)
        self.ale.loadROM(f"{config.base_path}/atari/roms/{config.task}.bin")
        self.ale.reset_game()
        self.after_reset = self.ale.cloneState()
        self.palette = np.zeros((256, 3), np.uint8)  # filled as colours appear
        self.known = b""
        self.corrections = 0  # steps after which the RAM had to be put right

    def frame(self) -> np.ndarray:
        frame = self.ale.getScreen()
        if frame.tobytes().translate(None, self.known):
            self.palette[frame] = self.ale.getScreenRGB()
            self.known = bytes({*self.known, *np.unique(frame).tolist()})
        return frame

    def set_ram(self, ram: np.ndarray) -> bool:
        wrong = np.flatnonzero(self.ale.getRAM() != ram)
        for index in wrong.tolist():
            self.ale.setRAM(index, ram.item(index))
        return bool(len(wrong))

    def start(self, game: Any) -> list:
        """As EnvPool does: no-ops, counted by the seed's Mersenne twister, and FIRE. Returns the action set."""
        ale = self.ale
        actions = ale.getMinimalActionSet()
        if game.num_actions > len(actions):
            actions = ale.getLegalActionSet()
        draw = np.random.RandomState(game.env_seed).randint(2**32, size=game.resets, dtype=np.uint32)[-1]
        ale.restoreState(self.after_reset)
        for _ in range(int(draw) * self.config.noop_max >> 32):
            ale.act(ale_py.Action.NOOP)
        ale.act(ale_py.Action.FIRE if ale_py.Action.FIRE in actions else ale_py.Action.NOOP)
        self.set_ram(game.first_ram)
        return actions

    def play(self, game: Any) -> Iterator[list[np.ndarray]]:
        """For each state, the frames that led to it. The stored RAM has the last word at every step."""
        actions = self.start(game)
        lead_in = len(game.inputs) - game.length
        if not lead_in:
            yield [self.frame()]
        for t, inputs in enumerate(game.inputs.repeat(game.frame_skip // game.inputs.shape[1], 1).tolist(), 1):
            if t == len(game.inputs):
                self.before_the_end = self.ale.cloneState()
            frames = []
            for action in inputs:
                self.ale.act(actions[action])
                if t >= lead_in:
                    frames.append(self.frame())
                if self.ale.game_over():
                    break
            if t >= lead_in:
                self.corrections += self.set_ram(game.ram[t - lead_in])
                yield frames

    def after_the_end(self) -> list[np.ndarray]:
        """ALE stops as the last point is scored, before it is drawn. So give its RAM to a game that is not over."""
        frames = []
        for _ in range(4):
            ram = self.ale.getRAM()
            self.ale.restoreState(self.before_the_end)
            self.set_ram(ram)
            self.ale.act(ale_py.Action.NOOP)
            frames.append(self.frame())
        return frames[2:]

    def pictures(self, game: Any) -> Iterator[np.ndarray]:
        """What a player sees at each state."""
        for t, frames in enumerate(self.play(game)):
            yield as_seen(self.after_the_end() if t == game.length and self.ale.game_over() else frames)


@cache
def cell_offsets(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Into a table of (cell, colour): for each pixel, and from a cell to the nine around it."""
    across = width // CELL + 3
    rows, columns = np.indices((height, width)) // CELL + 1
    around = np.add.outer(across * np.arange(-1, 2), np.arange(-1, 2))
    return 256 * (across * rows + columns).ravel(), 256 * around.ravel()


def as_seen(frames: list[np.ndarray]) -> np.ndarray:
    """The last frame, with the sprites that only earlier ones drew: many games show each on one frame in two or four.

    A sprite's colour is rarer than its background's. Two or more frames back, a colour that is still near
    has moved and not flickered, and would leave a trail.
    """
    picture = frames[-1].flatten()
    counts = np.bincount(picture, minlength=256)
    cells, around = cell_offsets(*frames[-1].shape)
    present = np.zeros(cells[-1] + around[-1] + 256, bool)
    for age, frame in enumerate(reversed(frames[:-1]), 1):
        if age == 2:
            present[cells + picture] = True
        places = np.flatnonzero(frame.ravel() != picture)
        colours = frame.ravel()[places]
        rarer = (counts + np.bincount(colours, minlength=256))[colours] < counts[picture[places]]
        moved = present[(cells[places] + colours)[:, None] + around].any(1)
        picture[places[rarer & ~moved]] = colours[rarer & ~moved]
    return picture.reshape(frames[-1].shape)


class Consoles(threading.local):
    """One for each thread and title, since a ROM takes a while to load."""

    def of(self, game: Any) -> Console:
        if game.env_id not in vars(self):
            vars(self)[game.env_id] = Console(game.env_id)
        return vars(self)[game.env_id]


consoles = Consoles()
FILMS_KEPT = 64  # a round shows each game several times


class Screens(Sequence):
    """An RGB picture for each state of a game. It is replayed at the first look, and kept compressed."""

    films: dict[tuple, tuple[Console, list[bytes]]] = {}

    def __init__(self, game: Any):
        self.game = game

    def __len__(self) -> int:
        return self.game.length + 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        times = np.arange(len(self))[index]
        key = self.game.env_id, self.game.key
        console, film = self.films.get(key) or (consoles.of(self.game), [])
        film = film or [zlib.compress(picture.data, 1) for picture in console.pictures(self.game)]
        self.films[key] = console, film
        for old in list(self.films)[:-FILMS_KEPT]:
            self.films.pop(old, None)
        indices = np.frombuffer(b"".join(zlib.decompress(film[t]) for t in times.flat), np.uint8)
        return console.palette[indices.reshape(*times.shape, *console.ale.getScreenDims())]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
