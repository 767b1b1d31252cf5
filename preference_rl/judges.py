"""A judge of the user's own: a function, or one in a file. Nothing that it does reaches the run but its verdicts."""

import copy
import dataclasses
import functools
import hashlib
import inspect
import numbers
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from preference_rl import ROOT
from preference_rl.commands import is_run_error
from preference_rl.games import from_play

TEACHERS = "stochastic", "mistaken", "skipping", "indifferent", "myopic"
SHIPPED = {"person": ROOT / "tools/label.py"} | dict.fromkeys(TEACHERS, ROOT / "tools/teachers.py")
FUNCTION = "function "  # how a run's settings name a judge that was passed to `train`


def file_hash(path: Path, function: str) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}:{function}"


def fingerprint(x: Any, depth: int = 4) -> Any:
    """A function's source, and the numbers and functions bound into it, so that reports keep unlike judges apart."""
    if isinstance(x, numbers.Number | str | None):
        return x
    kind = x if inspect.isroutine(x) else type(x)
    source = kind.__qualname__
    with suppress(OSError, TypeError):  # built in, or typed at a prompt
        source = inspect.getsource(kind)
    bound: list = list(x) if isinstance(x, tuple) else []
    if isinstance(x, functools.partial):
        bound = [x.func, *x.args, *x.keywords.items()]
    elif inspect.isfunction(x):
        bound = [x.__defaults__, *inspect.getclosurevars(x).nonlocals.values()]
    elif dataclasses.is_dataclass(x):
        bound = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    return source, [fingerprint(part, depth - 1) for part in bound if depth]


class Judge:
    """Turns a judge's faults, and any nonsense that it returns, into a RunError that says where."""

    def __init__(self, script: Any, args: Any, function: Callable | None = None):
        self.script = script
        self.envs: Any = None  # the run's, once it has them
        self.judge: Any = self.given(args, function) if function else self.loaded(args)
        self.takes_rounds = hasattr(self.judge, "many")
        if self.takes_rounds and args.label_budget is None:
            raise script.RunError(f"the judge {args.judge} takes whole rounds, so it needs a --label-budget")
        if not callable(self.judge) and not self.takes_rounds:
            raise script.RunError(f"cannot load the judge {args.judge}: it is not a function")
        if hasattr(self.judge, "prepare"):
            with self.guarded(f"cannot load the judge {args.judge}"):
                self.judge.prepare(copy.deepcopy(args))

    def given(self, args: Any, function: Any) -> Any:
        kind = function if inspect.isroutine(function) else type(function)
        self.file = inspect.getfile(kind) if inspect.isfunction(kind) else ""
        args.judge = FUNCTION + kind.__name__
        args.judge_hash = hashlib.sha256(repr(fingerprint(function)).encode()).hexdigest()
        return function

    def loaded(self, args: Any) -> Any:
        if args.judge.startswith(FUNCTION):
            raise self.script.RunError(f"this run's judge was the {args.judge}: pass it to train, or give --judge")
        file, _, function = args.judge.rpartition(":")
        path = Path(file) if file else SHIPPED[function]
        self.file = str(path)
        module = sys.modules["user_judge"] = ModuleType("user_judge")
        module.__file__ = self.file
        if file:
            sys.path.append(str(path.parent))  # a judge may import its neighbours
        with self.guarded(f"cannot load the judge {args.judge}"):
            args.judge_hash = file_hash(path, function)
            exec(compile(path.read_bytes(), self.file, "exec"), vars(module))
            return getattr(module, function)

    @contextmanager
    def guarded(self, subject: str = "the judge failed") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if is_run_error(error):
                raise self.script.RunError(error) from error
            frames = traceback.extract_tb(error.__traceback__)[2:]  # less this function and its caller
            frames = [frame for frame in frames if frame.filename == self.file] or frames  # type: ignore
            where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
            what = "it called sys.exit" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
            raise self.script.RunError(f"{subject}{where}: {what}") from error

    @property
    def metrics(self) -> dict[str, float]:
        with self.guarded("the judge's metrics must map names to single numbers"):
            return {str(name): float(x) for name, x in getattr(self.judge, "metrics", {}).items() if x is not None}

    def verdict(self, answer: Any) -> float | None:
        if answer is None:
            return None
        if isinstance(answer, bool) or not isinstance(answer, numbers.Real) or answer not in (0, 0.5, 1):
            raise self.script.RunError(f"the judge returned {answer!r:.80}, not 1, 0, 0.5 or None")
        return float(answer)

    def answer(self, a: Any, b: Any) -> Any:
        copies = from_play(a, self.envs), from_play(b, self.envs)
        with self.guarded():
            return self.judge(*copies)

    def __call__(self, a: Any, b: Any) -> float | None:
        answer = self.answer(a, b)
        if not isinstance(answer, bool | np.bool_):
            return self.verdict(answer)
        reverse = self.answer(b, a)  # True or False cannot say "a draw", but the same answer both ways round does
        reverse = self.verdict(int(reverse) if isinstance(reverse, bool | np.bool_) else reverse)
        return None if reverse is None else 0.5 if reverse in (0.5, answer) else float(answer)

    def answers(self, pairs: list) -> Iterator[tuple[int, float | None]]:
        """Each pair's index and verdict, as soon as it is given."""
        if not self.takes_rounds:
            yield from enumerate(self(a, b) for a, b in pairs)
            return
        unanswered = set(range(len(pairs)))
        copies = [(from_play(a, self.envs), from_play(b, self.envs)) for a, b in pairs]
        with self.guarded():
            for index, answer in self.judge.many(copies):
                if index not in unanswered:
                    raise ValueError(f"many() gave {index!r:.40}, which is not the index of an unanswered pair")
                unanswered.remove(index)
                yield int(index), self.verdict(answer)
            if unanswered and not hasattr(self.judge, "attach_to_run"):  # the page writes to the journal itself
                raise ValueError(f"many() ended with {len(unanswered)} of its {len(pairs)} pairs unanswered")
