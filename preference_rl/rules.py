"""Changes to a game's rules, as a wrapper of EnvPool: the score hidden, sticky actions and sudden death."""

from typing import Any

import numpy as np

SCORE_AT = {  # RAM bytes (the score, and what the game derives from it to draw the digits) and screen rows
    "Pong-v5": ([7, 13, 14, 69, 71, 73, 75], range(0, 9)),
    "SpaceInvaders-v5": ([102, 104], range(4, 8)),
    "BeamRider-v5": ([9, 10, 11], range(4, 8)),
    "Breakout-v5": ([76, 77, 80, 82, 84], range(2, 6)),
}
STICKINESS = 0.25
SUDDEN_DEATH = -5


class ChangedPool:
    """A step's `info` gains `true_ram`, which the checksum covers, and with sticky actions each frame's `inputs`."""

    def __init__(self, args: Any, pool: Any, seeds: list[int]):
        self.args = args
        self.pool = pool  # with sticky actions, it steps one frame at a time
        self.action_space = pool.action_space
        self.rng = np.random.default_rng(seeds)
        self.held = np.zeros(len(seeds), np.int32)
        self.scores = np.zeros(len(seeds))
        self.replayed: np.ndarray | None = None  # the next step's inputs, in place of chance

    def render(self) -> np.ndarray:
        return self.pool.render()

    def reset(self, ids: np.ndarray) -> tuple[np.ndarray, dict]:
        self.held[ids] = self.scores[ids] = 0
        return self.shown(*self.pool.reset(ids))

    def step(self, actions: np.ndarray, ids: np.ndarray) -> tuple:
        step = self.sticky_step if self.args.sticky_actions else self.pool.step
        screen, rewards, ended, truncated, info = step(actions, ids)
        self.scores[ids] += rewards
        if self.args.judge == "sudden-death":
            ended = ended | (self.scores[ids] <= SUDDEN_DEATH)
        screen, info = self.shown(screen, info)
        return screen, rewards, ended, truncated, info

    def shown(self, screen: np.ndarray, info: dict) -> tuple[np.ndarray, dict]:
        info = {"true_ram": info["ram"]} | info
        if self.args.hide_score:
            ram_bytes, rows = SCORE_AT[self.args.env_id]
            if self.args.obs == "ram":
                info["ram"] = info["ram"].copy()
                info["ram"][:, ram_bytes] = 0
            else:
                screen[:, :, rows] = 0
        return screen, info

    def sticky_step(self, actions: np.ndarray, ids: np.ndarray) -> tuple:
        """Four frames, each of which may repeat the input of the one before. A game that ends sits out the rest."""
        inputs = np.zeros((len(ids), 4), np.int8)
        rewards = np.zeros(len(ids), np.float32)
        ended = np.zeros(len(ids), bool)
        screen = np.zeros((len(ids), 1, 84, 84) if self.args.obs == "pixels" else 0, np.uint8)
        rams: list[list[np.ndarray]] = [[] for _ in ids]
        for frame in range(4):
            sticks = self.rng.random(len(ids)) < STICKINESS
            chosen = np.where(sticks, self.held[ids], actions) if self.replayed is None else self.replayed[frame]
            self.held[ids] = inputs[:, frame] = chosen
            live = np.flatnonzero(~ended)
            if len(live):
                seen, gains, ended[live], _, info = self.pool.step(self.held[ids[live]], ids[live])
                rewards[live] += gains
                for i, ram in zip(live, info["ram"], strict=True):
                    rams[i].append(ram)
                if self.args.obs == "pixels":  # sprites flicker, so a screen is the brighter of the last two frames
                    screen[live] = np.maximum(screen[live], seen) if frame == 3 else seen
        info = {"ram": np.stack([ram[-1] for ram in rams]), "true_ram": list(map(np.stack, rams)), "inputs": inputs}
        return screen, rewards, ended, None, info
