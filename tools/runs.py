"""What the tools share: opening a run folder, and reporting a user's mistake."""

import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import tyro

from errl_ppo_atari import RunError, blame, warn

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = {
    "errl": ROOT / "errl_ppo_atari.py",
    "pbrl": ROOT / "pbrl_ppo_atari.py",
    "ppo": ROOT / "benchmark/baselines/ppo_atari.py",
    "rrd": ROOT / "benchmark/baselines/rrd_ppo_atari.py",
}


def command(main: Callable[..., object]) -> None:
    try:
        tyro.cli(main)
    except RunError as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def load_script(path: Path) -> ModuleType:
    if path.stem not in sys.modules:
        with blame(f"cannot load {path}"):
            spec: Any = importlib.util.spec_from_file_location(path.stem, path)
            spec.loader.exec_module(sys.modules.setdefault(path.stem, importlib.util.module_from_spec(spec)))
    return sys.modules[path.stem]


class SavedRun:
    """A run's script, settings and checkpoint. It takes no lock, so the run may still be training."""

    def __init__(self, run_dir: Path, script: Path | None = None):
        self.dir = run_dir
        with blame(f"no Atari run in {run_dir}"):
            config = json.loads((run_dir / "config.json").read_bytes())
            path = script or SCRIPTS[config["algorithm"]]
        if config.get("script", path.name) != path.name:
            warn(f"{config['script']} made this run; if its networks differ from {path.name}'s, give it as --script")
        self.script: Any = load_script(path)
        with blame(f"cannot open {run_dir}"):
            self.args = replace(self.script.read_config(str(run_dir))["args"], run_dir=str(run_dir), num_threads=0)
            self.checkpoint = self.script.load_checkpoint(run_dir / "checkpoint.pt")
        torch.set_num_threads(1)

    def start(self, seed: int, **changes: Any) -> tuple[Any, Any]:
        """New games, from seeds that training does not draw, and the agent."""
        with blame("cannot play"):
            args = self.script.checked(replace(self.args, resume=True, overlap=False, compile=False, **changes))
        envs = self.script.Atari(args, np.random.default_rng(seed))
        return envs, self.restore(self.script.Agent(args.obs, envs.num_actions), self.checkpoint["agent"])

    def restore(self, network: Any, weights: dict[str, Any]) -> Any:
        with blame(f"the checkpoint does not fit {self.script.__file__}"):
            network.load_state_dict(weights)
        return network
