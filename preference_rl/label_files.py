"""The files of a run's questions: games.jsonl, labels.jsonl and pending.jsonl."""

import json
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LONGEST = 10**6  # steps in a game


class StoredGame(NamedTuple):
    place: str  # the file and line that it came from
    game: Any  # without its rewards, which a replay gives back


class Answer(NamedTuple):
    a: StoredGame
    b: StoredGame
    verdict: float | None


def game_key(game: Any) -> tuple[int, ...]:
    return game.env_seed, game.resets, game.length, game.checksum, zlib.crc32(game.actions.tobytes())


def json_lines(script: Any, records: list[dict]) -> str:
    stamped = ({"format_version": script.FORMAT_VERSION} | record for record in records)
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in stamped)


def read_int(record: dict, name: str, low: int, high: int = 2**32 - 1) -> int:
    value = record.get(name)
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.40}")
    return value


def read_lines(script: Any, path: Path, key: str, parse: Callable, mend: bool = False) -> dict[int, Any]:
    """A JSON Lines file, by each line's number under `key`. To `mend` it is to make it safe to add to."""
    with script.as_run_error(f"cannot read {path}"):
        lines = path.read_text("utf-8-sig", "replace").split("\n")
    unended = bool(lines[-1])
    found = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        with script.as_run_error(place):
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                if number < len(lines):
                    raise ValueError(f"damaged at column {error.colno}: {error.msg}") from None
                warnings.warn(f"{place} was cut short, and is skipped")
                lines[-1] = ""
                break
            if not isinstance(record, dict):
                raise ValueError("it is not a JSON object")
            if read_int(record, "format_version", 1) > script.FORMAT_VERSION:
                raise ValueError("a later release wrote it")
            if read_int(record, key, 1) in found:
                raise ValueError(f"{key} {record[key]} is on an earlier line too")
            try:
                found[record[key]] = parse(place, record)
            except KeyError as error:
                raise ValueError(f"it has no {error}") from None
    if mend and unended:
        script.write(path, "".join(line + "\n" for line in lines if line))
    return found


def game_record(game: Any, number: int, num_actions: int) -> dict:
    record = {"game": number, "num_actions": num_actions, "sticky_actions": game.inputs.shape[1] == 4}
    record |= {name: value for name, value in vars(game).items() if np.isscalar(value)}
    return record | {"actions": game.actions.tolist(), "inputs": game.inputs.ravel().tolist()}


def read_games(script: Any, path: Path, env_id: str, num_actions: int, mend: bool = False) -> dict[int, StoredGame]:
    def parse(place: str, record: dict) -> StoredGame:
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
        game = script.Game(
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
        )
        return StoredGame(place, game)

    return read_lines(script, path, "game", parse, mend)


def read_labels(script: Any, path: Path, games: dict[int, StoredGame], mend: bool = False) -> dict[int, Answer]:
    def parse(place: str, record: dict) -> Answer:
        verdict = record["verdict"]
        if verdict not in (0, 0.5, 1, None):
            raise ValueError(f"the verdict is {verdict!r:.40}, not 1, 0, 0.5 or null")
        for side in "ab":
            if read_int(record, side, 1) not in games:
                raise ValueError(f"games.jsonl has no game {record[side]}")
        return Answer(games[record["a"]], games[record["b"]], None if verdict is None else float(verdict))

    return read_lines(script, path, "question", parse, mend)


def count_actions(script: Any, args: Any) -> int:
    return int(script.make_pool(args, [0]).action_space.n)


def earlier_answers(script: Any, args: Any, runs: Sequence[str]) -> list[Answer]:
    """Those in the run folders, less the passes."""
    answers: list[Answer] = []
    for run in runs:
        games = read_games(script, Path(run, "games.jsonl"), args.env_id, count_actions(script, args))
        answers += read_labels(script, Path(run, "labels.jsonl"), games).values()
    return [answer for answer in answers if answer.verdict is not None]
