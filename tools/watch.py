"""A video of a checkpoint playing, or of a stored game, over a plot of what the run believes is good.

python tools/watch.py runs/NAME
python tools/watch.py runs/NAME --game 12 --out game.mp4
"""

import itertools
import sys
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

if not __package__:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from preference_rl.commands import RunError, as_run_error, command, replace_file
from preference_rl.console import consoles
from preference_rl.runs import SavedRun
from preference_rl.video import STEPS_A_SECOND, encode

LONGEST_GIF = 1500  # frames; a GIF is built in memory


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
        script: the code to use, if the script that made the run has changed or is gone
    """
    out = out or run_dir / (f"watch-{seed}.webm" if game is None else f"game-{game}.webm")
    if (kind := out.suffix[1:].lower()) not in ("webm", "mp4", "gif") or not out.parent.is_dir():
        raise RunError(f"{out} must end in .webm, .mp4 or .gif, in a folder that exists")
    if min(start, seed, speed - 1, 0 if steps is None else steps - 1) < 0:
        raise RunError("--start and --seed must be 0 or more, and --steps and --speed 1 or more")
    torch.set_num_threads(1)
    run = SavedRun(run_dir, script)
    shown = run.play(seed) if game is None else run.game(game)
    times = range(start, min(start + (steps or shown.length), shown.length) + 1, speed)
    if start >= shown.length or kind == "gif" and len(times) > LONGEST_GIF:
        raise RunError(f"the game has {shown.length} steps: --start must lie in it, and a GIF holds {LONGEST_GIF}")
    name, values = run.beliefs(shown)
    if getattr(run.args, "segment_length", 0):  # clips leave the reward's level open
        values = values - np.median(np.diff(values)) * np.arange(len(values))
    player = consoles.of(shown)
    screens = (player.palette[picture] for picture in player.pictures(shown))
    film, buffer = frames(screens, name, values, times), BytesIO()
    with as_run_error(f"cannot make {out}"):
        if kind == "gif":
            first, *rest = (Image.fromarray(frame).quantize(64) for frame in film)
            first.save(
                buffer, "gif", save_all=True, append_images=rest, duration=round(1000 / STEPS_A_SECOND, -1), loop=0
            )
        else:
            encode(film, buffer, kind)
    replace_file(out, buffer.getvalue())
    print(f"{out}: a score of {shown.score:g} in {shown.length} steps")


def console() -> None:
    command(main)


if __name__ == "__main__":
    console()
