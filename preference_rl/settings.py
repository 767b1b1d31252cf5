"""Checks on the settings that bring this package in. They run before anything is written."""

import hashlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from preference_rl.label_files import earlier_answers
from preference_rl.rules import SCORE_AT
from preference_rl.waiting import interruptible


def check(script_globals: dict, args: Any) -> None:
    """Paths in `args` become absolute, so that a resume finds them from any folder."""
    script = SimpleNamespace(**script_globals)
    if args.hide_score and args.env_id not in SCORE_AT:
        raise script.RunError(f"--hide-score knows where the score is only in {', '.join(SCORE_AT)}")
    if args.track:
        check_login(script)
    if "judge" in args.__dataclass_fields__:
        check_judge(script, args)
        check_answers(script, args)


def check_login(script: Any) -> None:
    with script.as_run_error("--track needs `wandb login` or WANDB_MODE=offline"), interruptible(script):
        import wandb  # slow to import

        if wandb.setup().settings.mode == "online":
            wandb.login(verify=False)


def check_judge(script: Any, args: Any) -> None:
    file, _, function = args.judge.rpartition(":")
    if file:
        path = Path(file).expanduser().resolve()
        args.judge = f"{path}:{function}"
        with script.as_run_error(f"cannot load the judge {args.judge}"):
            args.judge_hash = hashlib.sha256(path.read_bytes()).hexdigest()
    else:
        args.judge = args.judge.replace("_", "-")
        if args.judge not in script.RANKS:
            rules = ", ".join(script.RANKS)
            raise script.RunError(f"unknown judge {args.judge!r}: give file.py:function or one of {rules}")


def check_answers(script: Any, args: Any) -> None:
    if args.labels_from:
        args.labels_from = list(dict.fromkeys(str(Path(run).expanduser().resolve()) for run in args.labels_from))
    if not args.resume:
        verdicts = {answer.verdict for answer in earlier_answers(script, args, args.labels_from)}
        if args.label_budget == 0 and verdicts <= {0.5}:
            raise script.RunError(
                "--label-budget 0 leaves no answers to learn from, unless --labels-from has one that is no draw"
            )
