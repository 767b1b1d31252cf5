"""A judge from the user's own file."""

import numbers
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np


class FileJudge:
    """Loads `--judge file.py:function`, and turns its faults and any nonsense that it returns into a RunError."""

    def __init__(self, script_globals: dict, args: Any):
        self.script = SimpleNamespace(**script_globals)
        file, _, function = args.judge.rpartition(":")
        module = sys.modules["user_judge"] = ModuleType("user_judge")
        module.__file__ = file
        sys.path.append(str(Path(file).parent))  # a judge may import its neighbours
        with self.script.as_run_error(f"cannot load the judge {args.judge}"):
            exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
            self.judge = getattr(module, function)
            if not callable(self.judge):
                raise TypeError(f"{function} is not a function")
            if hasattr(self.judge, "prepare"):
                self.judge.prepare(args)

    @property
    def metrics(self) -> dict:
        return getattr(self.judge, "metrics", {})

    def __call__(self, a: Any, b: Any) -> float | None:
        with self.script.as_run_error("the judge failed"):
            verdict = self.judge(a, b)
        if verdict is None:
            return None
        if not (isinstance(verdict, numbers.Real | np.bool_) and verdict in (0, 0.5, 1)):
            raise self.script.RunError(f"the judge returned {verdict!r:.80}, not 1, 0, 0.5 or None")
        return float(verdict)
