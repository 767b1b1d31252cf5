"""A person at a web page, as a judge.

    python errl_ppo_atari.py --label-budget 100 --judge tools/label.py:person

The page is at http://localhost:8765, or at the port in the environment variable LABEL_PORT.
"""

import hashlib
import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import flask
import numpy as np
from PIL import Image
from tqdm import tqdm
from werkzeug.serving import make_server

sys.path.append(str(Path(__file__).resolve().parents[1]))
import errl_ppo_atari as errl
from errl_ppo_atari import Game, as_run_error, write
from preference_rl.label_files import game_key, read_lines
from preference_rl.replay import Replayer
from tools.video import STEPS_A_SECOND, encode

UNDO_SECONDS = 3
STILLS = 8
VERDICTS = {"left": 1.0, "right": 0.0, "draw": 0.5, "pass": None}


class Film(threading.Thread):
    """A game's video and stills, which the page can show while the replay goes on."""

    def __init__(self, args: Any, game: Game):
        super().__init__(daemon=True)
        self.args, self.game, self.wanted = args, game, True
        self.times = sorted(set(np.linspace(0, game.length, STILLS + 1)[1:].round().astype(int).tolist()))
        self.chunks: list[bytes] = []
        self.stills: list[bytes] = []
        self.error: Exception | None = None
        self.start()

    def write(self, data: bytes) -> None:
        self.chunks.append(bytes(data))

    def screens(self) -> Iterator[np.ndarray]:
        for t, envs in enumerate(Replayer(errl, self.args).play(self.game)):
            if not self.wanted:
                return
            yield (screen := envs.pool.render()[0])
            if t in self.times:
                Image.fromarray(screen).save(still := BytesIO(), "png")
                self.stills.append(still.getvalue())

    def run(self) -> None:
        try:
            encode(self.screens(), self, live=True)
        except Exception as error:
            self.error = error

    def stream(self) -> Iterator[bytes]:
        sent = 0
        while self.is_alive() or sent < len(self.chunks):
            if new := self.chunks[sent:]:
                sent += len(new)
                yield b"".join(new)
            time.sleep(0.1)

    def state(self) -> dict[str, Any]:
        stills = [t / STEPS_A_SECOND for t in self.times[: len(self.stills)]]
        return {"seconds": (self.game.length + 1) / STEPS_A_SECOND, "stills": stills}


class Person:
    """Shows a pair and waits. An answer is held, on disk, until the time to take it back has passed."""

    def prepare(self, args: Any) -> None:
        if args.label_budget is None:
            raise ValueError("a person needs a --label-budget")
        self.args, self.dir, self.lock = args, Path(args.run_dir), threading.Lock()
        self.question, self.answer, self.deadline = "", "", 0.0
        self.films: list[Film] = []
        self.left, self.left_in_round = args.label_budget - max(self.numbers("labels"), default=0), 0
        port = os.environ.get("LABEL_PORT", "8765")
        with as_run_error(f"the page cannot use port {port}; set LABEL_PORT to another"):
            listener = socket.create_server(("127.0.0.1", int(port)))
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, make_app(self), threaded=True, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.address = f"http://localhost:{listener.getsockname()[1]}"
        print(f"labelling page: {self.address}", file=sys.stderr)

    def numbers(self, name: str) -> list[int]:
        path = self.dir / f"{name}.jsonl"
        return list(read_lines(errl, path, "question", lambda *_: None)) if path.exists() else []

    def hold(self, answer: str) -> None:
        write(self.dir / "held.json", json.dumps({self.question: answer}))
        self.answer, self.deadline = answer, time.monotonic() + UNDO_SECONDS

    def show(self, a: Game, b: Game) -> None:
        asked = max(self.numbers("labels"), default=0)
        self.left = self.args.label_budget - asked
        self.left_in_round = min(self.left, sum(number > asked for number in self.numbers("pending")))
        self.films = [Film(self.args, game) for game in (a, b)]
        self.question = hashlib.sha256(repr((asked, game_key(a), game_key(b))).encode()).hexdigest()[:16]
        held = json.loads((self.dir / "held.json").read_bytes()) if (self.dir / "held.json").exists() else {}
        self.hold(held.get(self.question, ""))
        tqdm.write(f"waiting for your answer to question {asked + 1} at {self.address}; Ctrl-C saves", sys.stderr)

    def __call__(self, a: Game, b: Game) -> float | None:
        try:
            with self.lock:
                self.show(a, b)
            while True:
                time.sleep(0.05)
                with self.lock:
                    replayed = not any(film.is_alive() for film in self.films)  # and so checked against their sums
                    if errors := [film.error for film in self.films if film.error]:
                        raise RuntimeError(f"the pair cannot be shown, so it takes no answer: {errors[0]}")
                    if replayed and self.answer and time.monotonic() > self.deadline:
                        self.question, self.left = "", self.left - 1
                        self.left_in_round -= 1
                        return VERDICTS[self.answer]
        finally:
            self.question = ""
            for film in self.films:
                film.wanted = False
                film.join()


def make_app(person: Person) -> flask.Flask:
    app = flask.Flask("label", static_folder=Path(__file__).parent / "page", static_url_path="")
    app.config.update(TRUSTED_HOSTS=["localhost", "127.0.0.1"], MAX_CONTENT_LENGTH=1000)  # any port, for ssh -L

    def film(question: str, side: int) -> Film:
        with person.lock:
            return person.films[side] if question == person.question and side < 2 else flask.abort(404)

    @app.after_request
    def keep_to_this_page(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = "default-src 'self' blob: data:; frame-ancestors 'none'"
        response.headers["Cache-Control"] = "no-store"
        return response

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/state")
    def state() -> dict[str, Any]:
        with person.lock:
            shown = {name: getattr(person, name) for name in ("question", "answer", "left", "left_in_round")}
            return shown | {"env_id": person.args.env_id, "films": [film.state() for film in person.films]}

    @app.get("/video/<question>/<int:side>")
    def video(question: str, side: int) -> flask.Response:
        return flask.Response(film(question, side).stream(), mimetype="video/webm")

    @app.get("/still/<question>/<int:side>/<int:number>")
    def still(question: str, side: int, number: int) -> flask.Response:
        stills = film(question, side).stills
        return flask.Response(stills[number], mimetype="image/png") if number < len(stills) else flask.abort(404)

    @app.post("/answer/<question>/<any(left, right, draw, pass, undo):answer>")
    def answer(question: str, answer: str) -> tuple[str, int]:
        if flask.request.origin != flask.request.host_url.rstrip("/"):
            return "only the labelling page may answer", 403
        with person.lock:
            if question != person.question or bool(person.answer) != (answer == "undo"):
                return "that question has its answer already", 409
            person.hold("" if answer == "undo" else answer)
        return "", 204

    return app


person = Person()
