"""What the scripts load only when a setting asks for it, and what the tools share.

No module here imports a script. Each is handed the script that it serves, so a fork's games are replayed in the
fork's environment, and a fault is raised as that script's RunError.
"""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from preference_rl.runs import SavedRun

HERE = Path(__file__).resolve().parent
ROOT = HERE if (HERE / "tools").is_dir() else HERE.parent  # a wheel holds tools/ and benchmark/ inside the package


def open_run(run_dir: str | PathLike, script: str | PathLike | None = None) -> "SavedRun":
    """A run's agent and rating. `script` is the code to use, if the run's own is not where it was."""
    from preference_rl.runs import SavedRun  # PbOP must be able to import this package without torch

    return SavedRun(run_dir, script)
