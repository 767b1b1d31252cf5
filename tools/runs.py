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

from errl_ppo_atari import RunError, as_run_error
from preference_rl import migrate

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
        with as_run_error(f"cannot load {path}"):
            spec: Any = importlib.util.spec_from_file_location(path.stem, path)
            spec.loader.exec_module(sys.modules.setdefault(path.stem, importlib.util.module_from_spec(spec)))
    return sys.modules[path.stem]


class SavedRun:
    """A run's script, settings and checkpoint. It takes no lock, so the run may still be training."""

    def __init__(self, run_dir: Path, script: Path | None = None):
        self.dir = run_dir
        with as_run_error(f"no Atari run in {run_dir}"):
            config = json.loads((run_dir / "config.json").read_bytes())
            path = script or SCRIPTS[config["algorithm"]]
        if config.get("script", path.name) != path.name:
            advice = f"if its networks differ from {path.name}'s, give it as --script"
            print(f"warning: {config['script']} made this run; {advice}", file=sys.stderr)
        module: Any = load_script(path)
        self.script = getattr(module, "shared", module)  # a baseline imports its games and networks
        with as_run_error(f"cannot open {run_dir}"):
            stored = self.script.read_config(module.Args(run_dir=str(run_dir)))["args"]
            self.args = module.Args(**stored | {"run_dir": str(run_dir), "num_threads": 0})
            self.checkpoint = self.script.load_checkpoint(run_dir / "checkpoint.pt")
            if self.checkpoint["format_version"] == 1:
                self.checkpoint = migrate.checkpoint(self.checkpoint)
        torch.set_num_threads(1)

    def start(self, seed: int, **changes: Any) -> tuple[Any, Any]:
        """New games, from seeds that training does not draw, and the agent."""
        args = replace(self.args, resume=True, track=False, compile=False, **changes)
        if ":" in args.judge:
            args.judge = "score"  # playing needs no judge, and its file may be gone
        with as_run_error("cannot play"):
            self.script.checked(args)
        envs = self.script.Atari(args, np.random.default_rng(seed))
        return envs, self.restore(self.script.Agent(args, envs.num_actions), self.checkpoint["agent"])

    def restore(self, network: Any, weights: dict[str, Any]) -> Any:
        with as_run_error(f"the checkpoint does not fit {self.script.__file__}"):
            network.load_state_dict(weights)
        return network
