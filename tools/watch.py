"""A video of a checkpoint playing, or of a stored game, over a plot of what the run believes is good.

python tools/watch.py runs/NAME
python tools/watch.py runs/NAME --game 12 --out game.mp4
"""

import itertools
import sys
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from errl_ppo_atari import RunError, as_run_error, write
from preference_rl.label_files import read_games
from preference_rl.replay import Replayer
from tools.evaluate import fresh_games
from tools.runs import SavedRun, command
from tools.video import STEPS_A_SECOND, encode

LONGEST_GIF = 1500  # frames; a GIF is built in memory


@torch.no_grad()
def belief(run: SavedRun, game: Any, states: np.ndarray, num_actions: int) -> tuple[str, np.ndarray]:
    """A name, and a value for each state: ERRL's rating or a model's reward so far, the paper's G, or PPO's value."""
    script, args = run.script, run.args
    chunks = np.array_split(np.arange(game.length), game.length // 256 + 1)

    def stacks(times: np.ndarray) -> np.ndarray:
        return states[(times[:, None] + np.arange(1 - args.stacked_frames, 1)).clip(0)]

    if "critic" in run.checkpoint:
        kind = script.TallyCritic if args.rating == "tally" else script.DeepCritic
        critic = run.restore(kind(args, num_actions), run.checkpoint["critic"])
        steps = [(script.cells(stacks(t)), game.actions[t], script.cells(states[t + 1])) for t in chunks]
        ratings = torch.cat([critic.step_ratings(*step) for step in steps]).tolist()
        if args.rating == "tally":
            return "learned rating so far", np.cumsum([0, *ratings])
        return "learned G", np.array([*ratings, ratings[-1]])
    if "model" in run.checkpoint:
        model = script.RewardModel(args, num_actions, getattr(args, "ensemble_size", 1))
        run.restore(model, run.checkpoint["model"])
        r = torch.cat([model(model.steps(stacks(t + 1), game.actions[t])) for t in chunks]).mean(1).numpy()
        level = np.median(r) if getattr(args, "segment_length", 0) else 0  # clips leave it open
        return "learned reward so far", np.cumsum([0, *(r - level)])
    agent = run.restore(script.Agent(args, num_actions), run.checkpoint["agent"])
    values = [agent(agent.inputs(stacks(t)))[1] for t in [*chunks, np.array([game.length])]]
    return "PPO's value", torch.cat(values).numpy()


def frames(screens: Iterator[np.ndarray], name: str, values: np.ndarray, times: range) -> Iterator[np.ndarray]:
    """Each screen at twice its size, over the plot with a cursor at its step."""
    canvas = FigureCanvasAgg(figure := Figure(figsize=(3.2, 1.3), dpi=100, layout="constrained"))
    axes = figure.subplots()
    axes.plot(range(times.start, times.stop), values[times.start : times.stop], linewidth=1)
    axes.set_title(f"{name}, by step", fontsize=8)
    axes.tick_params(labelsize=7)
    canvas.draw()
    plot, (top, bottom) = np.asarray(canvas.buffer_rgba())[..., :3], (130 - axes.bbox.intervaly[::-1]).astype(int)
    for t, screen in zip(times, itertools.islice(screens, times.start, times.stop, times.step), strict=True):
        marked = plot.copy()
        marked[top:bottom, int(axes.transData.transform((t, 0))[0])] = 220, 40, 40
        yield np.concatenate([screen.repeat(2, 0).repeat(2, 1), marked])


def chosen_game(run: SavedRun, number: int | None, envs: Any, agent: Any) -> tuple[str, Any]:
    if number is None:
        return "the new game", fresh_games(run.script, envs, agent, 1)[0]
    with as_run_error("cannot film it"):
        games = read_games(run.script, run.dir / "games.jsonl", run.args.env_id, envs.num_actions)
    if number not in games:
        raise RunError(f"{run.dir / 'games.jsonl'} has no game {number}; its last is {max(games, default=0)}")
    return games[number]


def main(
    run_dir: Path,
    /,
    game: int | None = None,
    out: Path | None = None,
    start: int = 0,
    steps: int | None = None,
    speed: int = 1,
    seed: int = 0,
    script: Path | None = None,
) -> None:
    """Film a game, with the run's learned rating or reward beneath it.

    Args:
        run_dir: the run folder
        game: a number from games.jsonl; by default the checkpoint plays a new game
        out: a .webm, .mp4 or .gif file; by default a .webm in the run folder
        start: the first step to show
        steps: how many to show; by default all
        speed: show every nth step
        seed: seeds the new game
        script: your fork of a script, if it made the run
    """
    out = out or run_dir / (f"watch-{seed}.webm" if game is None else f"game-{game}.webm")
    if (kind := out.suffix[1:].lower()) not in ("webm", "mp4", "gif") or not out.parent.is_dir():
        raise RunError(f"{out} must end in .webm, .mp4 or .gif, in a folder that exists")
    if min(start, seed, speed - 1, 0 if steps is None else steps - 1) < 0:
        raise RunError("--start and --seed must be 0 or more, and --steps and --speed 1 or more")
    run = SavedRun(run_dir, script)
    envs, agent = run.start(seed, num_envs=1)
    place, shown = chosen_game(run, game, envs, agent)
    times = range(start, min(start + (steps or shown.length), shown.length) + 1, speed)
    if start >= shown.length or kind == "gif" and len(times) > LONGEST_GIF:
        raise RunError(f"the game has {shown.length} steps: --start must lie in it, and a GIF holds {LONGEST_GIF}")
    with as_run_error("cannot film it"):
        _, states = Replayer(run.script, run.args).rebuild(place, shown)
    name, values = belief(run, shown, states, envs.num_actions)
    screens = (now.pool.render()[0] for now in Replayer(run.script, run.args).play(shown))
    film, buffer = frames(screens, name, values, times), BytesIO()
    with as_run_error(f"cannot make {out}"):
        if kind == "gif":
            first, *rest = (Image.fromarray(frame).quantize(64) for frame in film)
            first.save(
                buffer, "gif", save_all=True, append_images=rest, duration=round(1000 / STEPS_A_SECOND, -1), loop=0
            )
        else:
            encode(film, buffer, kind)
    write(out, buffer.getvalue())
    print(f"{out}: a score of {shown.score:g} in {shown.length} steps")


if __name__ == "__main__":
    command(main)
