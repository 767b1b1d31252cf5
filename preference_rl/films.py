"""Games as sheets of frames, made in the background, which a page can show as they come."""

import threading
from collections import OrderedDict
from io import BytesIO

import numpy as np
from PIL import Image

from preference_rl.console import consoles
from preference_rl.games import Game

SHEET = 32  # frames, one under another, in a PNG
KEPT = 32  # films
WORKERS = 2


class Film:
    def __init__(self, game: Game):
        self.game = game
        self.sheets: list[bytes] = []
        self.started = False
        self.error: Exception | None = None

    @property
    def done(self) -> bool:
        return len(self.sheets) > self.game.length // SHEET

    @property
    def ready(self) -> bool:
        """Whether it can start without a wait."""
        return len(self.game.inputs) == self.game.length or bool(self.sheets or self.error)


class Studio:
    """Makes the films that are wanted, the first ones first, and drops one that nobody waits for."""

    def __init__(self) -> None:
        self.films: OrderedDict[str, Film] = OrderedDict()
        self.wanted: list[Film] = []
        self.changed = threading.Condition()
        self.closed = False
        self.threads = [threading.Thread(target=self.work, daemon=True) for _ in range(WORKERS)]
        for thread in self.threads:
            thread.start()

    def want(self, games: dict[str, Game]) -> None:
        with self.changed:
            for name, game in games.items():
                self.films.setdefault(name, Film(game))
                self.films.move_to_end(name)
            while len(self.films) > KEPT:
                self.films.popitem(last=False)
            self.wanted = [self.films[name] for name in games]
            self.changed.notify_all()

    def sheet(self, name: str, number: int) -> bytes | None:
        """Waits a while for it."""
        with self.changed:
            film = self.films[name]
            self.changed.wait_for(lambda: number < len(film.sheets) or film.error or self.closed, 5)
        if film.error:
            raise film.error
        return film.sheets[number] if number < len(film.sheets) else None

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        for thread in self.threads:
            thread.join()

    def work(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.closed or any(not film.started for film in self.wanted))
                if self.closed:
                    return
                film = next(film for film in self.wanted if not film.started)
                film.started = True
            try:
                self.make(film)
            except Exception as error:
                film.error = error
            with self.changed:
                film.started = film.done or bool(film.error)
                self.changed.notify_all()

    def make(self, film: Film) -> None:
        console = consoles.of(film.game)
        pictures = []
        for t, picture in enumerate(console.pictures(film.game)):
            pictures.append(picture)
            if len(pictures) == SHEET or t == film.game.length:
                if t // SHEET == len(film.sheets):  # one that was dropped and is wanted again has its first sheets
                    image = Image.fromarray(np.vstack(pictures))
                    image.putpalette(console.palette.tobytes())
                    image.save(png := BytesIO(), "png", compress_level=1)
                    film.sheets.append(png.getvalue())
                pictures = []
                with self.changed:
                    self.changed.notify_all()
                    if self.closed or film not in self.wanted:
                        return
