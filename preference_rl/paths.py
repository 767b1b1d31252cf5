"""Finding what a run's settings name, after the folder around them has moved."""

from collections.abc import Callable
from pathlib import Path


def relocated(path: Path, run_dir: Path, is_it: Callable[[Path], bool]) -> Path:
    """If `path` is gone, the longest tail of it that lies under one of the run's parents. Never inside the run."""
    if path.exists():
        return path
    run_dir = run_dir.resolve()
    for start in range(1, len(path.parts)):
        for parent in run_dir.parents:
            candidate = parent.joinpath(*path.parts[start:]).resolve()
            if candidate.exists() and not candidate.is_relative_to(run_dir) and is_it(candidate):
                return candidate
    return path
