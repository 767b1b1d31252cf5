"""Store a later game of every title, and check that ale-py plays it again step for step.

python benchmark/replay.py
"""

import sys
from pathlib import Path

import envpool
import numpy as np

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl.commands import command
from preference_rl.console import Console
from preference_rl.games import Game, from_play, from_record, to_record
from preference_rl.runs import SCRIPTS, load_script


def later_game(env_id: str, steps: int, **settings: object) -> tuple[Game, np.ndarray]:
    """The third that one environment plays at random, through games.jsonl's form, and the frames that it showed."""
    errl = load_script(SCRIPTS["errl"])
    rng = np.random.default_rng(0)
    envs = errl.Atari(errl.Args(env_id=env_id, num_envs=1, num_threads=1, **settings), rng)
    for number in range(3):
        if number:
            envs.frames[:] = envs.reset(envs.ids)
        frames = [envs.frames[0, -1].copy()]
        ended = False
        while len(frames) <= steps and not ended:
            (ended,) = envs.step(rng.integers(envs.num_actions, size=1))
            frames.append(envs.frames[0, -1].copy())
    game = from_play(envs.game(0, cut=not ended), envs)
    return from_record(to_record(game), env_id, envs.num_actions), np.array(frames)


def main(steps: int = 100) -> None:
    """Print each title whose RAM had to be put right from the record, with plain and with sticky actions.

    Args:
        steps: in a game
    """
    titles = [name for name, spec in envpool.registration.registry.specs.items() if "envpool.atari" in spec]
    exact = 0
    for env_id in titles:
        console = Console(env_id)
        for sticky in False, True:
            game, _ = later_game(env_id, steps, sticky_actions=sticky)
            console.corrections = 0
            pictures = sum(1 for _ in console.pictures(game))
            if console.corrections or pictures != game.length + 1:
                print(f"{env_id}, sticky {sticky}: {pictures} pictures, {console.corrections} corrected", flush=True)
            else:
                exact += 1
    print(f"{exact} of {2 * len(titles)} games, of {len(titles)} titles, needed no correction")


if __name__ == "__main__":
    command(main)
