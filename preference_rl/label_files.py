"""The files of a run's questions: games.jsonl, labels.jsonl and pending.jsonl."""

import codecs
import json
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preference_rl.games import Game, from_record, read_int, to_record
from preference_rl.paths import relocated


class StoredGame(NamedTuple):
    """Where a game lies. It is read when needed, since a run's games may not fit in memory."""

    path: Path
    line: int
    offset: int
    number: int
    key: tuple

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def load(self) -> Game:
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            record = json.loads(file.readline())
        return from_record(record, record["env_id"], record["num_actions"])


class Answer(NamedTuple):
    a: StoredGame
    b: StoredGame
    verdict: float | None = None
    judge: str = ""

    @property
    def key(self) -> tuple:
        return self.a.key, self.b.key, self.verdict, self.judge


class Shelf:
    """The games and answers in one folder. Only their owner may `mend` the files, which makes them safe to add to."""

    def __init__(self, script: Any, folder: Path, env_id: str, num_actions: int, mend: bool = False):
        self.script = script
        self.dir = folder
        self.mend = mend
        self.lines = 0  # in the file that was read last

        def stored(record: dict, *where: Any) -> StoredGame:
            return StoredGame(*where, record["game"], from_record(record, env_id, num_actions).key)  # type: ignore

        self.games: dict[int, StoredGame] = self.read("games", "game", stored)
        self.game_lines = self.lines
        self.by_key = {game.key: game for game in self.games.values()}
        self.answers: dict[int, Answer] = self.read("labels", "question", self.parse_answer)

    def parse_answer(self, record: dict, *_: Any) -> Answer:
        verdict = record["verdict"]
        if verdict not in (0, 0.5, 1, None):
            raise ValueError(f"the verdict is {verdict!r:.40}, not 1, 0, 0.5 or null")
        for side in "ab":
            if read_int(record, side, 1) not in self.games:
                raise ValueError(f"games.jsonl has no game {record[side]}")
        a, b = (self.games[record[side]] for side in "ab")
        return Answer(a, b, None if verdict is None else float(verdict), str(record.get("judge", "")))

    def read(self, name: str, key: str, parse: Callable) -> dict[int, Any]:
        """A JSON Lines file, by each line's number under `key`."""
        path = self.dir / f"{name}.jsonl"
        found: dict[int, Any] = {}
        self.lines = offset = 0
        if not path.exists():
            return found
        with self.script.as_run_error(f"cannot read {path}"), open(path, "r+b" if self.mend else "rb") as file:
            line = b"\n"
            for number, line in enumerate(file, 1):
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    with self.script.as_run_error(f"{path}, line {number}"):
                        record = self.parse_line(line, key, found)
                        if record is None:
                            warnings.warn(f"{path}, line {number} was cut short, and is skipped")
                            if self.mend:
                                file.truncate(offset)
                            return found
                        try:
                            found[record[key]] = parse(record, path, number, offset)
                        except KeyError as error:
                            raise ValueError(f"it has no {error}") from None
                offset += len(line)
                self.lines = number
            if self.mend and not line.endswith(b"\n"):
                file.write(b"\n")
        return found

    def parse_line(self, line: bytes, key: str, found: dict) -> dict | None:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            if line.endswith(b"\n"):
                raise ValueError(f"damaged at column {error.colno}: {error.msg}") from None
            return None
        if not isinstance(record, dict):
            raise ValueError("it is not a JSON object")
        if read_int(record, "format_version", 1) > self.script.FORMAT_VERSION:
            raise ValueError("a later release wrote it")
        if read_int(record, key, 1) in found:
            raise ValueError(f"{key} {record[key]} is on an earlier line too")
        return record

    def line(self, record: dict) -> bytes:
        stamped = {"format_version": self.script.FORMAT_VERSION} | record
        return json.dumps(stamped, separators=(",", ":")).encode() + b"\n"

    def add_games(self, games: Iterable[Game]) -> None:
        """Those that are not yet here."""
        path = self.dir / "games.jsonl"
        number = max(self.games, default=0)
        with self.script.as_run_error(f"cannot write {path}"), open(path, "ab") as file:
            for game in games:
                if game.key not in self.by_key:
                    number += 1
                    self.game_lines += 1
                    stored = StoredGame(path, self.game_lines, file.tell(), number, game.key)
                    file.write(self.line({"game": number} | to_record(game)))
                    self.games[number] = self.by_key[game.key] = stored
            file.flush()
            os.fsync(file)

    def write(self, name: str, answers: dict[int, Answer], mode: str = "wb") -> None:
        records = (
            {"question": number, "a": a.number, "b": b.number, "verdict": verdict, "judge": judge}
            for number, (a, b, verdict, judge) in answers.items()
        )
        self.script.write(self.dir / f"{name}.jsonl", b"".join(map(self.line, records)), mode)

    def add_answers(self, answers: dict[int, Answer]) -> None:
        self.write("labels", answers, "ab")
        self.answers |= answers

    def remove_answer(self, number: int) -> None:
        self.write("labels", {n: answer for n, answer in self.answers.items() if n != number})
        del self.answers[number]


def lenders_of(run: Path) -> list[Path]:
    """Formats 1 and 2 kept no copy of what a run borrowed, so its settings must say where that is."""
    if (run / "borrowed").exists() or not (run / "config.json").exists():
        return []
    named = json.loads((run / "config.json").read_bytes())["args"].get("labels_from", [])
    found = [relocated(Path(lender), run, Path.is_dir) for lender in named]
    for lender in found:
        if not lender.is_dir():
            warnings.warn(f"{run} learned from {lender}, which is gone: those answers are left out")
    return [lender for lender in found if lender.is_dir()]


def earlier_answers(script: Any, runs: Sequence[str], env_id: str, num_actions: int) -> list[Answer]:
    """Each answer that those runs were given or borrowed, once, less the passes."""
    answers: dict[tuple, Answer] = {}
    folders = [Path(run) for run in runs]
    for run in folders:
        with script.as_run_error(f"cannot read {run}"):
            lenders = lenders_of(run)
        if not (lenders or (run / "labels.jsonl").exists() or (run / "borrowed").exists()):
            raise script.RunError(f"--labels-from {run}: it has no labels.jsonl; only a run with a budget keeps one")
        folders += [lender for lender in lenders if lender not in folders]
        for folder in run / "borrowed", run:
            answers |= {x.key: x for x in Shelf(script, folder, env_id, num_actions).answers.values()}
    return [answer for answer in answers.values() if answer.verdict is not None]
