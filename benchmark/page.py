"""A program answers at the labelling page as the rule would, and times each key until the next pair is playing.

    python benchmark/page.py --training "errl_ppo_atari.py --label-budget 100"

It needs requirements-dev.txt and Chromium. Leave the machine otherwise idle.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl.commands import RunError, command
from preference_rl.runs import SCRIPTS, load_script

KEYS = {1: "ArrowLeft", 0: "ArrowRight", 0.5: "ArrowUp"}
NEXT = """seen => {
    const playing = Number(document.body.dataset.playing);
    return playing && playing !== seen ? playing : state && (state.ending || !state.left) && -1;
}"""


def by_key(path: Path, key: str) -> dict[int, Any]:
    return {line[key]: line for line in map(json.loads, path.read_text().splitlines())}


def answer_all(address: str, run_dir: Path, look: float) -> list[float]:
    """Returns the waits within rounds."""
    errl = load_script(SCRIPTS["errl"])
    env_id = json.loads((run_dir / "config.json").read_bytes())["args"]["env_id"]
    rule = errl.load_judge(errl.Args(judge=errl.PAPER_JUDGES.get(env_id, "score")))
    waits = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address)
        number, pressed, round_goes_on = 0, 0.0, False
        while (number := page.wait_for_function(NEXT, arg=number, timeout=0, polling=10).json_value()) > 0:
            if round_goes_on:
                waits.append(time.perf_counter() - pressed)
            questions = by_key(run_dir / "pending.jsonl", "question")
            games = by_key(run_dir / "games.jsonl", "game")
            verdict = rule(*(SimpleNamespace(**games[questions[number][side]]) for side in "ab"))
            round_goes_on = number + 1 in questions
            time.sleep(look)
            pressed = time.perf_counter()
            page.keyboard.press(KEYS[verdict])
    return waits


def main(training: str, run_dir: Path = Path("runs/page"), look: float = 2) -> None:
    """Print the waits, and the minutes that the run took.

    Args:
        training: a script and its flags, with a --label-budget
        run_dir: a new folder for the run
        look: seconds that each pair is watched
    """
    words = [sys.executable, *shlex.split(training), "--judge", "person", "--run-dir", str(run_dir)]
    log = run_dir.with_name(f"{run_dir.name}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with open(log, "w") as file, subprocess.Popen(words, env=os.environ | {"LABEL_PORT": "0"}, stderr=file) as process:
        try:
            while "labelling page: " not in log.read_text():
                if process.poll() is not None:
                    raise RunError(f"the run did not start: {log.read_text()}")
                time.sleep(0.2)
            waits = answer_all(log.read_text().split("labelling page: ")[1].split()[0], run_dir, look)
        except BaseException:
            process.terminate()
            raise
        print(f"the last answer was given after {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
        for name, part in ("all", waits), ("the last quarter", waits[-len(waits) // 4 :]):
            print(f"{name}: {len(part)} waits, median {np.median(part):.2f} s, longest {max(part):.2f} s", flush=True)
    print(f"the run ended after {(time.monotonic() - started) / 60:.1f} minutes")


if __name__ == "__main__":
    command(main)
