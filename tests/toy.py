"""A small game behind EnvPool's interface, and helpers for judging and reading a run."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

CONFIG = {"frame_skip": 4, "full_action_space": False}


class ToyPool:
    """Each step shows a cue, 0 or 1. Copying it scores +1 and the other scores -1; action 2 scores nothing.

    RAM holds the cue, the hits and the misses. A game lasts 12 steps or, with `quitting`, until its tenth action 2
    or step 80.
    Stepping a finished game, which is where EnvPool would slip in its late reset, is an error.
    """

    action_space = SimpleNamespace(n=3)
    config = CONFIG

    def __init__(self, seeds, reward=lambda gain: gain, quitting=False):
        self.rngs, self.reward, self.quitting = [np.random.default_rng(seed) for seed in seeds], reward, quitting
        self.cues = np.zeros((len(seeds), 81), int)  # drawn at a reset, so that a game replays as a real one does
        self.ram, self.time = np.zeros((len(seeds), 128), np.uint8), np.zeros(len(seeds), int)
        self.over = np.ones(len(seeds), bool)

    def show(self, ids):
        self.ram[ids, 0] = self.cues[ids, self.time[ids]]
        return None, {"ram": self.ram[ids]}

    def reset(self, ids):
        self.ram[ids] = self.time[ids] = self.over[ids] = 0
        self.cues[ids] = [self.rngs[i].integers(2, size=81) for i in ids]
        return self.show(ids)

    def step(self, actions, ids):
        assert not self.over[ids].any()
        hit, miss = actions == self.ram[ids, 0], actions == 1 - self.ram[ids, 0]
        self.ram[ids, 1] += hit
        self.ram[ids, 2] += miss
        self.time[ids] += 1
        time, passes = self.time[ids], self.time[ids] - self.ram[ids, 1] - self.ram[ids, 2]
        self.over[ids] = (passes == 10) | (time == 80) if self.quitting else time == 12
        screen, info = self.show(ids)
        return screen, self.reward(hit.astype(np.float32) - miss), self.over[ids], None, info


class PixelToyPool(ToyPool):
    """The same, with the cue as the screen's brightness."""

    def show(self, ids):
        _, info = super().show(ids)
        return 100 * info["ram"][:, :1, None, None].repeat(84, 2).repeat(84, 3), info

    def render(self, ids):
        return np.broadcast_to(100 * self.ram[ids, 0, None, None, None], (len(ids), 210, 160, 3))


class LivesPool:
    """Every game loses its three lives: at each step one goes with a chance of 1%, or of 2% after action 1.

    RAM holds the lives in byte 5, and noise in bytes 10 to 19. Nothing scores.
    """

    action_space = SimpleNamespace(n=2)
    config = CONFIG

    def __init__(self, seeds):
        self.rng = np.random.default_rng(seeds)
        self.ram = np.zeros((len(seeds), 128), np.uint8)

    def reset(self, ids):
        self.ram[ids, 5] = 3
        return None, {"ram": self.ram[ids]}

    def step(self, actions, ids):
        self.ram[:, 5] -= self.rng.random(len(ids)) < 0.01 * (1 + actions)
        self.ram[:, 10:20] += self.rng.random((len(ids), 10)) < 0.02
        return None, np.zeros(len(ids)), self.ram[:, 5] == 0, None, {"ram": self.ram[ids]}


def judge_file(body):
    Path("judge.py").write_text(f"def judge(a, b):\n    return {body}\n")
    return "judge.py:judge"


def by(rank):
    return lambda a, b: 0.5 if rank(a) == rank(b) else float(rank(a) > rank(b))


def prefers(rank):
    return judge_file(f"0.5 + ((({rank})(a) > ({rank})(b)) * 1 - (({rank})(a) < ({rank})(b))) / 2")


def recent(column, run="run"):
    return np.mean([row[column] for row in episodes(run)[-100:]])


def episodes(run="run"):
    with open(Path(run, "episodes.csv")) as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def metrics(run="run"):
    def refuse(constant):
        raise AssertionError(f"{constant} in metrics.jsonl")

    return [json.loads(line, parse_constant=refuse) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def lines(name, run="run"):
    return [json.loads(line) for line in Path(run, f"{name}.jsonl").read_text().splitlines()]


def checkpoint(run="run"):
    return torch.load(Path(run, "checkpoint.pt"), weights_only=True)


def same(a, b):
    """Equality of checkpoints and their parts, to the last bit."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return torch.equal(a, b) if torch.is_tensor(a) else a == b


def shared(script):
    """The module that holds a script's games, PPO and run folder."""
    return getattr(script, "shared", script)


def stop_after(monkeypatch, script, iterations):
    """The script's next run gets a signal in that iteration."""
    script, log = shared(script), shared(script).Run.log

    def counted(run, *arguments):
        log(run, *arguments)
        if run.step == iterations * run.args.num_envs * run.args.num_steps:
            script.Run.log = log
            script.STOP.signals.append(2)

    monkeypatch.setattr(script.STOP, "signals", [])
    monkeypatch.setattr(script.Run, "log", counted)


def verdicts_learned(run="run"):
    return [match[2] for match in checkpoint(run)["kept"]["answers"].values()]


def resume(script, *flags, run="run"):
    shared(script).STOP.signals.clear()
    return script.train(shared(script).parse_args(["--resume", "--run-dir", run, *flags], script.Args))
