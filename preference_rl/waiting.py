"""Waits that may last hours, such as for a person's answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def interruptible(script: Any) -> Iterator[None]:
    """A signal, which as a rule lets the iteration end, ends this wait at once."""
    try:
        script.STOP.at_once = True
        if script.STOP.signals:
            raise KeyboardInterrupt
        yield
    finally:
        script.STOP.at_once = False
