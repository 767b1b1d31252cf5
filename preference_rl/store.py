"""The steps that a reward model learns from, in bounded memory."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np


class WholeGames:
    """Gathers the steps of the games in play: all of them or, past --kept-steps, a sample without repeats."""

    def __init__(self, run: Any, dtype: np.dtype):
        self.rng = run.rng
        self.samples = np.zeros((run.args.num_envs, min(run.args.kept_steps, run.args.max_episode_steps)), dtype)

    def finished(self, rollout: Any, steps: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
        room = self.samples.shape[1]
        for env, rows, game, over in rollout.stretches:
            times = np.arange(game.length - len(rows), game.length)
            slots = np.where(times < room, times, self.rng.integers(times + 1))  # a reservoir
            self.samples[env, slots[slots < room]] = steps[rows[slots < room]]
            if over:
                yield game, self.samples[env, : game.length].copy()


class Store:
    """PBRL's answered segments, compressed. Past --store-megabytes they go to store.bin, and only their places stay."""

    def __init__(self, script: Any, run: Any, learner: Any):
        self.script = script
        self.run = run
        self.learner = learner
        self.path = run.dir / "store.bin"

    def entry(self, game: Any, frames: np.ndarray) -> Any:
        """The segment of a stored game or clip."""
        times = np.sort(self.run.rng.permutation(game.length)[: self.run.args.kept_steps])
        return self.script.Segment(game, self.learner.model.steps(frames[np.c_[times, times + 1]], game.actions[times]))

    @cached_property
    def room(self) -> float:
        segments = (segment for match in self.learner.kept.answers.values() for segment in match[:2])
        return self.run.args.store_megabytes * 1e6 - sum(len(x) for _, x in segments if isinstance(x, bytes))

    def placed(self, match: tuple) -> tuple:
        (a_length, a), (b_length, b), *rest = match
        if len(a) + len(b) <= self.room:
            self.room -= len(a) + len(b)
            return match
        self.script.write(self.path, a + b, "ab")
        start = self.path.stat().st_size - len(a) - len(b)
        return (a_length, (start, len(a))), (b_length, (start + len(a), len(b))), *rest

    def read(self, packed: bytes | tuple[int, int]) -> bytes:
        if isinstance(packed, bytes):
            return packed
        with open(self.path, "rb") as file:
            file.seek(packed[0])
            return file.read(packed[1])

    def forget_lost(self) -> None:
        """If store.bin was deleted or cut short, the journal makes those segments again."""
        size = self.path.stat().st_size if self.path.exists() else 0
        answers = self.learner.kept.answers
        for key, (_, (_, packed), *_) in list(answers.items()):
            if not isinstance(packed, bytes) and sum(packed) > size:
                del answers[key]
