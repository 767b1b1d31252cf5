"""PbOP's curves, to Weights & Biases."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import wandb


def log_in() -> None:
    if wandb.setup().settings.mode == "online":
        wandb.login(verify=False)


def send(args: Any, summary: dict, results: dict) -> None:
    folder = Path(args.run_dir)
    with wandb.init(args.wandb_entity, args.wandb_project_name, folder, name=folder.name, config=asdict(args)) as run:
        for i, k in enumerate(results[args.algorithm]["round"]):
            run.log({f"{a}/{name}": x[i] for a in results for name, x in results[a].items()}, step=int(k))
        run.summary.update(summary)
