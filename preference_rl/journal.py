"""The label journal: questions go to disk before they are asked, and each answer as it is given."""

import math
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from preference_rl.games import Game, from_play
from preference_rl.label_files import Answer, Shelf, StoredGame, earlier_answers
from preference_rl.replay import DoesNotReplay, Replayer, in_order_of_play
from preference_rl.store import Store
from preference_rl.waiting import interruptible

FIRST_SHARE = 0.2  # of ERRL's budget, due at once
SPENT_BY = 0.4  # of the run; the actor must get its reward while it can still change its ways
SITTING = 10  # the fewest questions in a round of PBRL's, for a judge who takes whole rounds
BATCH = 100  # answers whose games are in memory at once


def questions_due(progress: float, budget: int) -> int:
    share = FIRST_SHARE + (1 - FIRST_SHARE) * progress / SPENT_BY
    return min(budget, math.ceil(round(budget * share, 6)))


class Journal:
    """Keeps the learner's `kept.answers` equal to those on disk. Its keys are question numbers, or "borrowed N".

    `learner.match(a, b, verdict)` makes one of two entries. An entry is what the learner needs of a game.
    Any thread may call `record` and `take_back`; the rest belongs to the training loop.
    """

    def __init__(self, script: Any, run: Any, learner: Any):
        self.script = script
        self.run = run
        self.args = run.args
        self.learner = learner
        self.kept = learner.kept
        self.kept.asked = 0  # the questions answered in this run's journal
        self.kept.lenders = []  # the runs whose answers have been copied
        self.replayer = Replayer(script, run.args)
        self.store = Store(script, run, learner) if hasattr(run.args, "store_megabytes") else None
        self.lock = threading.RLock()
        self.entries: dict[StoredGame, Any] = {}  # of the games in this round
        self.changed: dict[Any, Answer] = {}  # the answers that the learner has yet to take in
        self.pending: dict[int, Answer] = {}

    def shelf(self, folder: Path) -> Shelf:
        return Shelf(self.script, folder, self.args.env_id, self.run.envs.num_actions, mend=True)

    @cached_property
    def own(self) -> Shelf:
        """Read at first use, which is after the checkpoint is restored."""
        own = self.shelf(self.run.dir)
        pending = own.read("pending", "question", own.parse_answer)
        self.pending = {number: question for number, question in pending.items() if number not in own.answers}
        self.last_number = max([self.kept.asked, *own.answers, *pending])
        self.pairs = {frozenset([x.a.key, x.b.key]) for x in (*own.answers.values(), *pending.values())}
        if self.store:
            self.store.forget_lost()
        borrowed = self.borrow()
        self.pairs |= {frozenset([x.a.key, x.b.key]) for x in borrowed.values() if x.judge == self.judge_name}
        self.changed = {f"borrowed {number}": answer for number, answer in borrowed.items()} | own.answers  # type: ignore
        return own

    @property
    def judge_name(self) -> str:
        return Path(self.args.judge).name

    def restored(self, games: list[StoredGame], frames: bool = True) -> Iterator[tuple[StoredGame, Game, Any]]:
        """In an order in which none is played twice as the lead-in of another. One that does not replay is named."""
        order = sorted(dict.fromkeys(games), key=lambda stored: in_order_of_play(stored.load()))
        for stored in tqdm(order, "loading", unit="game", leave=False, delay=2):
            game = stored.load()
            try:
                yield stored, *(self.replayer.restore(game) if frames else (game, None))
            except DoesNotReplay as error:
                warnings.warn(f"{stored.place}: {error}, so the questions about that game are left out")

    def borrow(self) -> dict[int, Answer]:
        """Copies the answers of --labels-from, so that this run needs them no more and can lend them on."""
        shelf = self.shelf(self.run.dir / "borrowed")
        lenders = [run for run in self.args.labels_from if run not in self.kept.lenders]
        for run in lenders:
            if not Path(run).exists() and not shelf.answers:
                warnings.warn(f"{run} is gone, so its answers are left out")
        lenders = [run for run in lenders if Path(run).exists()]
        if lenders:
            here = {answer.key for answer in shelf.answers.values()}
            offered = earlier_answers(self.script, lenders, self.args.env_id, self.run.envs.num_actions)
            new = [answer for answer in offered if answer.key not in here]
            shelf.dir.mkdir(exist_ok=True)
            games = [game for answer in new for game in (answer.a, answer.b)]
            shelf.add_games(game for _, game, _ in self.restored(games, frames=self.args.obs == "ram"))
            copied = shelf.by_key
            new = [x._replace(a=copied[x.a.key], b=copied[x.b.key]) for x in new if {x.a.key, x.b.key} <= copied.keys()]
            shelf.add_answers(dict(enumerate(new, max(shelf.answers, default=0) + 1)))
            tqdm.write(f"loaded {len(new)} answers from {', '.join(lenders)}", sys.stderr)
            self.kept.lenders += lenders
        return shelf.answers

    def entries_of(self, answers: list[Answer]) -> dict[StoredGame, Any]:
        absent = [game for answer in answers for game in (answer.a, answer.b) if game not in self.entries]
        entry = (self.store or self.learner).entry
        return self.entries | {stored: entry(game, frames) for stored, game, frames in self.restored(absent)}

    def sync(self) -> None:
        """The learner takes in the answers that are new or changed, and drops those that were taken back."""
        learned = self.kept.answers
        with self.lock:
            assert self.own
            changed, self.changed = self.changed, {}
            for number in self.pending:
                learned.pop(number, None)
            asked = self.last_number - len(self.pending)
        self.kept.questions += asked - self.kept.asked
        self.kept.asked = asked
        for key in changed.keys() & learned.keys():
            if learned[key][2] != changed[key].verdict:
                del learned[key]
        new = [key for key, answer in changed.items() if answer.verdict is not None and key not in learned]
        for start in range(0, len(new), BATCH):
            keys = new[start : start + BATCH]
            entries = self.entries_of([changed[key] for key in keys])
            for key in keys:
                a, b, verdict, _ = changed[key]
                if a in entries and b in entries:
                    match = self.learner.match(entries[a], entries[b], verdict)
                    learned[key] = self.store.placed(match) if self.store else match

    def record(self, number: int, verdict: float | None) -> None:
        with self.lock:
            answer = self.pending[number]._replace(verdict=verdict, judge=self.judge_name)
            self.own.add_answers({number: answer})
            del self.pending[number]
            self.changed[number] = answer

    def take_back(self, number: int) -> None:
        """The question is pending again. Were we killed between the two writes, the answer would stand."""
        with self.lock:
            question = self.own.answers[number]._replace(verdict=None)
            pending = dict(sorted((self.pending | {number: question}).items()))
            self.own.write("pending", pending)
            self.own.remove_answer(number)
            self.pending = pending
            self.changed.pop(number, None)

    @property
    def spent(self) -> int:
        """What ERRL asked without a budget does not count against a later one; all that PBRL asks does."""
        with self.lock:
            earlier = self.kept.questions - self.kept.asked if self.store else 0
            return earlier + self.last_number - len(self.pending)

    def open_questions(self) -> dict[int, Answer]:
        """Those pending that the budget, which a resume may have lowered, still allows."""
        with self.lock:
            return dict(list(self.pending.items())[: max(0, (self.args.label_budget or 0) - self.spent)])

    def add_questions(self, pairs: list, most: int) -> None:
        """Of pairs of entries, those that this judge has not seen."""
        games = {id(entry): from_play(entry.game, self.run.envs) for pair in pairs for entry in pair}
        new: list = []
        for a, b in pairs:
            pair = frozenset([games[id(a)].key, games[id(b)].key])
            if pair not in self.pairs and len(new) < most:
                self.pairs.add(pair)
                new.append((a, b))
        if new:
            with self.lock:
                self.own.add_games(games[id(entry)] for pair in new for entry in pair)
                stored = {id(entry): self.own.by_key[games[id(entry)].key] for pair in new for entry in pair}
                questions = [Answer(stored[id(a)], stored[id(b)]) for a, b in new]
                pending = self.pending | dict(enumerate(questions, self.last_number + 1))
                self.own.write("pending", pending)
                self.pending = pending
                self.last_number += len(new)
            self.entries = {stored[id(entry)]: entry for pair in new for entry in pair}

    def ask_pending(self) -> None:
        questions = self.open_questions()
        if not questions:
            return
        self.entries = entries = self.entries_of(list(questions.values()))
        for number, question in list(questions.items()):
            if question.a not in entries or question.b not in entries:  # nobody can be shown it
                self.record(number, None)
                del questions[number]
        numbers = list(questions)
        pairs = [(entries[question.a].game, entries[question.b].game) for question in questions.values()]
        judge = self.run.judge
        answers = judge.answers(pairs) if hasattr(judge, "answers") else enumerate(judge(a, b) for a, b in pairs)
        try:
            while True:
                with interruptible(self.script):
                    index, verdict = next(answers, (None, None))
                if index is None:
                    break
                self.record(numbers[index], verdict)
        finally:
            self.sync()
            self.entries = {}
        with self.lock:
            if not self.pending:
                (self.run.dir / "pending.jsonl").unlink(missing_ok=True)

    def due(self, progress: float) -> int:
        """The questions that the schedule wants answered by then."""
        return getattr(self.script, "questions_due", questions_due)(progress, self.args.label_budget)

    def ask_round(self, progress: float, choose_pairs: Callable[[int], list]) -> None:
        """What is pending, and then what is due."""
        self.sync()
        self.ask_pending()
        budget = self.args.label_budget
        if budget is None:
            return
        count = self.due(progress) - self.spent
        if count > 0:
            count = min(count, getattr(self.script, "ROUND_QUESTIONS", count))
            fewest = getattr(self.args, "round_size", SITTING if getattr(self.run.judge, "takes_rounds", 0) else 1)
            count = min(max(count, fewest), budget - self.spent)
            self.add_questions(choose_pairs(count), count)
            self.ask_pending()
        if self.spent >= budget and all(match[2] == 0.5 for match in self.kept.answers.values()):
            raise self.script.RunError("the budget went on draws and passes: resume with a larger --label-budget")
