"""A game or clip as a judge sees it, and as games.jsonl holds it."""

import base64
import zlib
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from preference_rl.console import Screens

LONGEST = 10**6  # steps in a game


@dataclass(eq=False)
class Game:
    """To replay it, seed one environment, reset it `resets` times and feed it `inputs`."""

    score: float
    length: int
    rewards: np.ndarray
    actions: np.ndarray
    cut: bool  # stopped by the cap
    env_id: str
    env_seed: int
    resets: int
    inputs: np.ndarray  # since the reset, a row for each step: its action or, if sticky, that of each of its frames
    checksum: int  # the CRC-32 of the RAM after each input
    num_actions: int = 0
    frame_skip: int = 4
    ram: Any = None  # a row for each state. Formats 1 and 2 stored neither this, nor the next two, nor the rewards
    lives: Any = None
    first_ram: Any = None  # just after the reset, which in some games depends on earlier play

    @property
    def screens(self) -> Screens:
        return Screens(self)

    @property
    def sticky(self) -> bool:
        return self.inputs.shape[1] > 1

    @property
    def key(self) -> tuple[int, ...]:
        return self.env_seed, self.resets, self.length, self.checksum, zlib.crc32(self.actions.tobytes())

    def copy(self) -> "Game":
        values = (getattr(self, field.name) for field in fields(self))
        return Game(*(np.copy(x) if isinstance(x, np.ndarray) else x for x in values))  # type: ignore[arg-type]


def from_play(played: Any, envs: Any) -> Game:
    """Of a script's own Game, which `envs` played. The two share no memory."""
    if isinstance(played, Game):
        return played.copy()
    steps, shown = played.steps, played.steps[-played.length - 1 :]
    sticky = envs.args.sticky_actions
    return Game(
        score=played.score,
        length=played.length,
        rewards=played.rewards.copy(),
        actions=played.actions.copy(),
        cut=bool(played.cut),
        env_id=envs.args.env_id,
        env_seed=played.env_seed,
        resets=int(played.resets),
        inputs=(steps["inputs"][1:] if sticky else steps["actions"][1:, None]).copy(),
        checksum=int(steps["checksum"][-1]) if sticky else zlib.crc32(steps["ram"][1:].tobytes()),
        num_actions=int(envs.num_actions),
        frame_skip=envs.pool.config["frame_skip"],
        ram=shown["ram"].copy(),
        lives=shown["lives"].copy(),
        first_ram=steps["ram"][0].copy(),
    )


def pack(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(zlib.compress(values.astype(dtype).tobytes())).decode()


def unpack(record: dict, name: str, dtype: str, *shape: int) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(record[name])), dtype).reshape(shape).copy()
    except (ValueError, TypeError, zlib.error):
        raise ValueError(f"its {name} is damaged") from None


def to_record(game: Game) -> dict:
    record = {name: value for name, value in vars(game).items() if np.isscalar(value)}
    record |= {"sticky_actions": game.sticky, "actions": game.actions.tolist(), "inputs": game.inputs.ravel().tolist()}
    if game.ram is not None:
        changes = np.diff(np.vstack([game.first_ram, game.ram]), axis=0, prepend=np.uint8(0))
        record |= {"ram": pack(changes.T, "u1"), "lives": pack(game.lives, "<i2"), "rewards": pack(game.rewards, "<f4")}
    return record


def read_int(record: dict, name: str, low: int, high: int = 2**32 - 1) -> int:
    value = record.get(name)
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.40}")
    return value


def from_record(record: dict, env_id: str, num_actions: int) -> Game:
    theirs = record["env_id"], record["num_actions"]
    if theirs != (env_id, num_actions):
        raise ValueError("it is {} with {} actions, not {} with {}".format(*theirs, env_id, num_actions))
    inputs = np.array(record["inputs"])
    actions = np.array(record["actions"])
    for values in inputs, actions:  # EnvPool takes a bad action in silence, or crashes
        if values.ndim != 1 or values.dtype != int or values.min() < 0 or values.max() >= num_actions:
            raise ValueError(f"an action is out of range: {env_id} has 0 to {num_actions - 1}")
    inputs = inputs.astype(np.int8).reshape(-1, 4 if record["sticky_actions"] else 1)
    length = read_int(record, "length", 1, min(len(inputs), LONGEST))
    if length != len(actions):
        raise ValueError(f"its length is {length}, but it has {len(actions)} actions")
    game = Game(
        score=float(record["score"]),
        length=length,
        rewards=np.zeros(0),
        actions=actions.astype(np.int8),
        cut=bool(record["cut"]),
        env_id=env_id,
        env_seed=read_int(record, "env_seed", 0, 2**31 - 1),
        resets=read_int(record, "resets", 1, 10**6),
        inputs=inputs,
        checksum=read_int(record, "checksum", 0),
        num_actions=num_actions,
        frame_skip=read_int({"frame_skip": 4} | record, "frame_skip", 1, 100),
    )
    if "ram" in record:
        rows = unpack(record, "ram", "u1", 128, length + 2).T.cumsum(0, np.uint8)
        game.first_ram, game.ram = rows[0].copy(), np.ascontiguousarray(rows[1:])
        game.lives = unpack(record, "lives", "<i2", length + 1)
        game.rewards = unpack(record, "rewards", "<f4", length)
    return game
