"""Two judges of length for tastes.sh, and how the agents of that sweep behave on fresh games of Pong.

python benchmark/tastes.py runs/sweeps/*judge*250000*
"""

import sys
from pathlib import Path

import numpy as np

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl.commands import command
from preference_rl.games import Game
from preference_rl.runs import SavedRun, fresh_games

GAMES = 8
PADDLE = 51  # the byte of the agent's, from 38 at the top to 203 at the bottom


def long(a: Game, b: Game) -> bool:
    return a.length > b.length


def short(a: Game, b: Game) -> bool:
    return a.length < b.length


def habits(games: list[Game]) -> str:
    actions = np.concatenate([game.actions for game in games])
    paddle = np.concatenate([game.ram[1:, PADDLE] for game in games])
    return (
        f"at rest {np.mean(actions == 0):.1%}, high {np.mean(paddle < 64):.1%}, {len(actions) / len(games):.0f} steps"
    )


def main(run_dirs: list[Path], /) -> None:
    """Print each run's share of steps at rest and with the paddle high, and its mean length."""
    for run in map(SavedRun, run_dirs):
        games = fresh_games(run.script, run.make_envs(GAMES), run.agent, GAMES)
        print(f"{run.args.judge}, seed {run.args.seed}: {habits(games)}")


if __name__ == "__main__":
    command(main)
