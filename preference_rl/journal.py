"""The label journal: questions go to disk before they are asked, and each answer before the next question."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from preference_rl import label_files
from preference_rl.label_files import Answer, game_key, json_lines
from preference_rl.replay import Replayer
from preference_rl.waiting import interruptible

Verdicts = Iterator[tuple[Any, Any, float | None]]  # two of the learner's entries, each with a `game`, and the verdict
FIRST_SHARE = 0.2  # of ERRL's budget, due at once
SPENT_BY = 0.4  # of the run; the actor must get its reward while it can still change its ways


def questions_due(progress: float, budget: int) -> int:
    share = FIRST_SHARE + (1 - FIRST_SHARE) * progress / SPENT_BY
    return min(budget, math.ceil(round(budget * share, 6)))


class Journal:
    """`kept` is the learner's part of the checkpoint. `entry(game, frames)` makes what it needs of a replayed game."""

    def __init__(self, script_globals: dict, args: Any, judge: Callable, kept: Any, entry: Callable):
        self.script = SimpleNamespace(**script_globals)
        self.args = args
        self.judge = judge
        self.entry = entry
        self.kept = kept
        kept.asked = 0  # of this run's journal, the questions that the learner has taken in
        kept.borrowed = False  # and whether it has those of --labels-from
        self.dir = Path(args.run_dir)
        self.num_actions = label_files.count_actions(self.script, args)
        self.numbers: dict[tuple, int] = {}  # of the games on disk
        self.last_game = 0
        self.caught_up = False

    def read(self) -> tuple[dict[int, Answer], dict[int, Answer]]:
        """The answers on disk and the pending questions, by number."""
        games_path, labels_path, pending_path = (self.dir / f"{name}.jsonl" for name in ("games", "labels", "pending"))
        if not games_path.exists() and not labels_path.exists():
            return {}, {}
        games = label_files.read_games(self.script, games_path, self.args.env_id, self.num_actions, mend=True)
        self.numbers = {game_key(stored.game): number for number, stored in games.items()}
        self.last_game = max(games, default=0)
        answers = label_files.read_labels(self.script, labels_path, games, mend=True) if labels_path.exists() else {}
        pending = label_files.read_labels(self.script, pending_path, games) if pending_path.exists() else {}
        return answers, pending

    def replayed(self, answers: list[Answer], skip_faulty: bool = False) -> Verdicts:
        games = [stored for answer in answers for stored in (answer.a, answer.b)]
        entries = Replayer(self.script, self.args).entries(games, self.entry, skip_faulty)
        for a, b, verdict in answers:
            if a.place in entries and b.place in entries:
                yield entries[a.place], entries[b.place], verdict

    def count(self, asked: int) -> None:
        self.kept.questions += asked - self.kept.asked
        self.kept.asked = asked

    def recall(self, lenders: Sequence[str], skip_faulty: bool = False) -> Verdicts:
        """The answers that the checkpoint lacks, of earlier runs and of this one."""
        answers, self.pending = self.read()
        borrowing = lenders and not self.kept.borrowed
        borrowed = label_files.earlier_answers(self.script, self.args, lenders) if borrowing else []
        missed = [answer for n, answer in answers.items() if n > self.kept.asked and answer.verdict is not None]
        yield from self.replayed(borrowed + missed, skip_faulty)
        if borrowing:
            tqdm.write(f"loaded {len(borrowed)} answers from {', '.join(lenders)}", sys.stderr)
        self.count(max([self.kept.asked, *answers]))
        self.kept.borrowed = True

    def catch_up(self) -> Verdicts:
        """Once, as the run starts: those answers, and then new ones to the questions that were pending."""
        if not self.caught_up:
            self.caught_up = True
            yield from self.recall(self.args.labels_from)
            numbers = range(self.kept.asked + 1, (self.args.label_budget or 0) + 1)
            waiting = [question for number, question in self.pending.items() if number in numbers]
            yield from self.ask([(a, b) for a, b, _ in self.replayed(waiting)])

    def store(self, games: list) -> list[int]:
        """Writes the games that are not yet on disk, and returns each one's number."""
        records = []
        for game in games:
            if game_key(game) not in self.numbers:
                self.last_game = self.numbers[game_key(game)] = self.last_game + 1
                records.append(label_files.game_record(game, self.last_game, self.num_actions))
        self.script.write(self.dir / "games.jsonl", json_lines(self.script, records), "ab")
        return [self.numbers[game_key(game)] for game in games]

    def ask(self, pairs: list) -> Verdicts:
        if not pairs:
            return
        write = self.script.write
        numbers = self.store([entry.game for pair in pairs for entry in pair])
        questions = [
            {"question": number, "a": a, "b": b, "verdict": None}
            for number, (a, b) in enumerate(zip(numbers[::2], numbers[1::2], strict=True), self.kept.asked + 1)
        ]
        write(self.dir / "pending.jsonl", json_lines(self.script, questions))
        for question, (a, b) in zip(questions, pairs, strict=True):
            with interruptible(self.script):
                verdict = self.judge(a.game, b.game)
            answer = question | {"verdict": verdict, "judge": Path(self.args.judge).name}
            write(self.dir / "labels.jsonl", json_lines(self.script, [answer]), "ab")
            self.count(self.kept.asked + 1)
            yield a, b, verdict
        (self.dir / "pending.jsonl").unlink()

    def ask_round(self, progress: float, choose_pairs: Callable[[int], list]) -> Verdicts:
        """ERRL's pace: what is due, in rounds of at least --round-size."""
        yield from self.catch_up()
        budget = self.args.label_budget
        if budget is None:
            return
        due = questions_due(progress, budget) - self.kept.asked
        if due > 0:
            count = max(self.args.round_size, min(due, self.script.ROUND_QUESTIONS))
            yield from self.ask(choose_pairs(min(count, budget - self.kept.asked)))
        if self.kept.asked >= budget and not self.kept.held_out:
            raise self.script.RunError("the budget went on draws and passes: resume with a larger --label-budget")
