"""A person at a web page, as a judge.

    python errl_ppo_atari.py --label-budget 100 --judge person

The page is at http://localhost:8765, or at the port in the environment variable LABEL_PORT.
LABEL_QUESTION sets the line that says what to judge.
"""

import hashlib
import logging
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import flask
import numpy as np
from tqdm import tqdm
from werkzeug.serving import make_server

from preference_rl import ROOT, ending
from preference_rl.commands import as_run_error
from preference_rl.films import SHEET, Studio
from preference_rl.games import Game, from_play
from preference_rl.label_files import StoredGame
from preference_rl.replay import Replayer

VERDICTS = {"left": 1.0, "right": 0.0, "draw": 0.5, "pass": None}
AHEAD = 11  # pairs whose films are made before they are shown
AGENTS = {
    "Pong-v5": "the green paddle on the right",
    "Breakout-v5": "the paddle at the bottom",
    "SpaceInvaders-v5": "the green cannon at the bottom",
    "BeamRider-v5": "the ship at the bottom",
    "Boxing-v5": "the white boxer",
    "Freeway-v5": "the chicken on the left",
}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Person:
    """Writes each answer to the run's journal as it comes, and takes it out again on Undo."""

    def prepare(self, args: Any) -> None:
        port = os.environ.get("LABEL_PORT", "8765")
        with as_run_error(f"the page cannot use port {port}; set LABEL_PORT to another"):
            self.listener = socket.create_server(("127.0.0.1", int(port)))
        self.address = f"http://localhost:{self.listener.getsockname()[1]}"

    @contextmanager
    def attach_to_run(self, script: Any, run: Any, learner: Any) -> Iterator[None]:
        """Serves the page while the run trains, and tells it how the run ended."""
        if run.progress >= 1:
            with self.listener:
                yield
            return
        if "LABEL_QUESTION" in os.environ:
            script.write(run.dir / "question.txt", os.environ["LABEL_QUESTION"] + "\n")
        self.desk = desk = Desk(script, run, learner)
        run.listeners.append(desk.note_iteration)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server("127.0.0.1", 0, make_app(desk), threaded=True, fd=self.listener.fileno())
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        print(f"labelling page: {self.address}", file=sys.stderr)
        error = None
        try:
            yield
        except Exception as raised:
            error = raised
            raise
        finally:
            desk.end(error)
            server.shutdown()
            server.server_close()
            self.listener.close()

    def many(self, pairs: list) -> Iterator[tuple[int, float | None]]:
        desk = self.desk
        tqdm.write(f"waiting for {len(pairs)} answers at {self.address}; Ctrl-C saves", sys.stderr)
        desk.announce()
        while desk.journal.open_questions():
            time.sleep(0.02)
        yield from ()


class Desk:
    """What the page shows and may do. Every tab shows this one state, so a reload loses nothing."""

    def __init__(self, script: Any, run: Any, learner: Any):
        self.script = script
        self.run = run
        self.learner = learner
        self.journal = learner.journal
        self.studio = Studio()
        self.changed = threading.Condition(self.journal.lock)
        self.version = time.time_ns() // 1000  # so that it rises across resumes too
        self.polled = -math.inf
        self.ending: dict[str, str] | None = None
        self.curve = [(x["global_step"], x.get("charts/episodic_return")) for x in ending.logged(run)]
        self.paces: list[float] = []  # seconds for an iteration
        self.last_iteration = time.monotonic()
        self.latest: Any = None  # finished game
        self.on_show: Game | None = None  # between rounds
        self.shown_until = 0.0
        self.round_is_open = False
        self.load = lru_cache(2 * AHEAD + 4)(self.load_game)

    def load_game(self, stored: StoredGame) -> Game:
        game = stored.load()
        return game if game.ram is not None else Replayer(self.script, self.run.args).replay(game)[0]

    def announce(self) -> None:
        with self.changed:
            self.version += 1
            self.changed.notify_all()

    def note_iteration(self, rollout: Any, metrics: dict) -> None:
        now = time.monotonic()
        self.paces = [*self.paces[-8:], now - self.last_iteration]
        self.last_iteration = now
        self.curve.append((metrics["global_step"], metrics.get("charts/episodic_return")))
        self.latest = next((game for _, _, game, over in rollout.stretches if over), self.latest)

    def end(self, error: Exception | None) -> None:
        run = self.run
        kind = "failed" if error else "finished" if run.progress >= 1 else "stopped"
        command = ending.watch_command(run) if kind == "finished" else ending.resume_command(run)
        if "larger --label-budget" in str(error):
            command += f" --label-budget {2 * run.args.label_budget}"
        with self.changed:
            self.ending = {"kind": kind, "cause": str(error or ""), "command": command}
            self.announce()
        if time.monotonic() - self.polled < 5:
            time.sleep(1)  # for an open page to hear of it
        self.studio.close()

    def question_id(self, number: int) -> str:
        a, b, *_ = self.journal.pending.get(number) or self.journal.own.answers[number]
        return digest(self.run.config["id"], number, a.key, b.key)

    def is_preparing(self) -> bool:
        return bool(self.journal.open_questions()) and not self.round_is_open

    def last_answered(self) -> int | None:
        return next(reversed(self.journal.own.answers), None)

    def seconds_to_next_round(self) -> float | None:
        """None if no round is left. ERRL also waits for a round's worth of games."""
        args, journal = self.run.args, self.journal
        batch = args.num_envs * args.num_steps
        steps = np.linspace(self.run.step, args.total_timesteps, 500)[:-1]
        due = next((step for step in steps if journal.due(step / args.total_timesteps) > journal.spent), None)
        if due is None:
            return None
        lengths = [length for _, length, _ in self.run.state["recent"]] or [1000]
        games = getattr(self.script, "ROUND_GAMES", 0) - getattr(self.learner, "new_games", 0)
        wait = max(due - self.run.step, games * np.mean(lengths[-16:]), batch)
        return float(wait / batch * np.median(self.paces or [1]))

    def film(self, game: Game, wanted: dict[str, Game]) -> dict[str, Any]:
        name = digest(game.env_id, game.key)
        wanted[name] = game
        return {"name": name, "steps": game.length}

    def between_rounds(self, wanted: dict[str, Game]) -> dict[str, Any]:
        if self.latest and time.monotonic() > self.shown_until:
            self.on_show = from_play(self.latest, self.run.envs)
            self.shown_until = time.monotonic() + max(10, self.on_show.length / 60)
        critic: Any = getattr(self.learner, "critic", None)
        curve = [point for point in self.curve if point[1] is not None]
        return {
            "seconds": 0 if self.journal.open_questions() else self.seconds_to_next_round(),
            "curve": curve[:: len(curve) // 200 + 1],
            "latest": self.on_show and self.film(self.on_show, wanted),
            "events": critic.summary().splitlines() if hasattr(critic, "summary") else None,
        }

    def state(self) -> dict[str, Any]:
        run, args = self.run, self.run.args
        asked = run.dir / "question.txt"
        with self.changed:
            questions = {} if self.ending else self.journal.open_questions()
            wanted: dict[str, Game] = {}
            pairs = [
                {"id": self.question_id(n), "number": n, "films": [self.film(self.load(x), wanted) for x in (a, b)]}
                for n, (a, b, *_) in list(questions.items())[:AHEAD]
            ]
            self.studio.want(wanted)
            # A clip shows nothing until its game has been replayed up to it, so a round waits for its clips.
            ready = all(self.studio.films[name].ready for name in wanted)
            self.round_is_open = bool(pairs) and (self.round_is_open or ready)
            pairs = pairs if self.round_is_open else []
            last = None if self.ending else self.last_answered()
            state = {
                "version": self.version,
                "env_id": args.env_id,
                "agent": AGENTS.get(args.env_id, "the first player"),
                "question": asked.read_text("utf-8-sig", "replace").strip() if asked.exists() else "",
                "folder": str(run.dir.resolve()),
                "resume": ending.resume_command(run),
                "step": run.step,
                "total": args.total_timesteps,
                "left": args.label_budget - self.journal.spent,
                "left_in_round": len(questions),
                "sheet": SHEET,
                "pairs": pairs,
                "undo": last and self.question_id(last),
                "training": None if pairs or self.ending else self.between_rounds(wanted),
                "ending": self.ending,
            }
            self.studio.want(wanted)
        return state

    def act(self, question: str, action: str) -> str | None:
        """Returns why not, if it cannot be done."""
        with self.changed:
            if self.ending:
                return "the run has ended"
            if action == "undo":
                last = self.last_answered()
                if not last or self.question_id(last) != question:
                    return "that is no longer the last answer"
                if self.run.step + self.run.args.num_envs * self.run.args.num_steps >= self.run.args.total_timesteps:
                    if not self.journal.open_questions():
                        return "the run has made its last use of it"
                self.journal.take_back(last)
                self.round_is_open = True
            else:
                number = next(iter(self.journal.open_questions()), None)
                if not number or self.question_id(number) != question:
                    return "that pair has its answer already"
                self.journal.record(number, VERDICTS[action])
            self.announce()
        return None


def make_app(desk: Desk) -> flask.Flask:
    app = flask.Flask("label", static_folder=ROOT / "tools/page", static_url_path="")
    app.config.update(TRUSTED_HOSTS=["localhost", "127.0.0.1"], MAX_CONTENT_LENGTH=1000)  # any port, for ssh -L

    @app.after_request
    def keep_to_this_page(response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = "default-src 'self' data:; frame-ancestors 'none'"
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
        response.headers["Cache-Control"] = "no-store"
        return response

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("index.html")

    @app.get("/state")
    def state() -> dict[str, Any]:
        """Waits for a change, so that even a tab in the background hears of it at once."""
        seen = flask.request.args.get("seen", type=int)
        with desk.changed:
            desk.polled = time.monotonic()
            desk.changed.wait_for(lambda: desk.version != seen, 0.2 if desk.is_preparing() else 1)
        return desk.state()

    @app.get("/film/<name>/<int:number>")
    def sheet(name: str, number: int) -> Any:
        if name not in desk.studio.films:
            flask.abort(404)
        try:
            png = desk.studio.sheet(name, number)
        except Exception as error:
            return flask.Response(f"{type(error).__name__}: {error}", 500, mimetype="text/plain")
        return flask.Response(png, mimetype="image/png") if png else ("", 202)

    @app.post("/answer/<question>/<any(left, right, draw, pass, undo):action>")
    def answer(question: str, action: str) -> Any:
        if flask.request.origin != flask.request.host_url.rstrip("/"):
            return {"refused": "only the labelling page may answer"}, 403
        try:
            refused = desk.act(question, action)
        except desk.script.RunError as error:  # such as a full disk
            return {"refused": str(error)}, 500
        return ({"refused": refused}, 409) if refused else desk.state()

    return app


person = Person()
