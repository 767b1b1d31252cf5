"""A tool's command line: its faults, and the files that it writes."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import tyro


class RunError(Exception):
    """A fault that the user can mend. Each script has a class of this name too, since it must run alone."""


def is_run_error(error: BaseException | None) -> bool:
    return type(error).__name__ == "RunError"


class as_run_error(AbstractContextManager):
    """Names the subject of whatever goes wrong inside."""

    def __init__(self, subject: object):
        self.subject = subject

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if is_run_error(error):
            raise RunError(error) from error
        if isinstance(error, Exception):
            raise RunError(f"{self.subject}: {kind.__name__}: {error}") from error


def replace_file(path: Path, data: bytes) -> None:
    """In one move, so that a failure leaves the old file whole."""
    draft = path.with_name(f".{path.name}.tmp")
    with as_run_error(f"cannot write {path}"):
        draft.write_bytes(data)
        draft.replace(path)


def command(main: Callable[..., object]) -> None:
    try:
        tyro.cli(main)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not is_run_error(error):
            raise
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)
