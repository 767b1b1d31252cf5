"""A wrapper of EnvPool: the score hidden, sticky actions, sudden death, and from pixels a game's true last screen."""

import zlib
from typing import Any

import envpool
import numpy as np

SCORE_AT = {  # RAM bytes (the score, and what the game derives from it to draw the digits) and screen rows
    "Pong-v5": ([7, 13, 14, 69, 71, 73, 75], range(0, 9)),
    "SpaceInvaders-v5": ([102, 104], range(4, 8)),
    "BeamRider-v5": ([9, 10, 11], range(4, 8)),
    "Breakout-v5": ([76, 77, 80, 82, 84], range(2, 6)),
}
STICKINESS = 0.25
SUDDEN_DEATH = -5
HEIGHT, WIDTH = 210, 160  # of the screen that EnvPool shrinks; it crops a taller one


def grey(rgb: np.ndarray) -> np.ndarray:
    return (rgb @ np.array([0.2989, 0.587, 0.114])).round().astype(np.uint8)


def shrink(screens: np.ndarray) -> np.ndarray:
    """To 84 x 84, by the mean over each new pixel's area. A matrix product would wake BLAS's threads."""
    rows = screens[..., :HEIGHT, :].astype(np.uint16).repeat(2, -2)
    rows = rows.reshape(*screens.shape[:-2], 84, 5, WIDTH).sum(-2, np.int32)
    edges, parts = np.divmod(np.arange(85) * 40, 21)  # a new pixel is 40/21 old ones wide
    rows = np.concatenate([rows, 0 * rows[..., :1]], -1)
    so_far = 21 * (rows.cumsum(-1, np.int32) - rows)[..., edges] + parts * rows[..., edges]
    return ((np.diff(so_far) + 100) // 200).astype(np.uint8)


def as_shown(args: Any, screen: Any, info: dict) -> tuple[Any, dict]:
    """What the networks may see. The true RAM stays in `info`, for the judge."""
    if args.hide_score:
        ram_bytes, rows = SCORE_AT[args.env_id]
        info["seen_ram"] = info["ram"].copy()
        info["seen_ram"][:, ram_bytes] = 0
        if args.obs == "pixels":
            screen[:, :, rows] = 0
    return screen, info


class ChangedPool:
    """With sticky actions, a step's `info` gains each frame's `inputs` and the `checksum` of each frame's RAM."""

    def __init__(self, args: Any, options: dict):
        self.args = args
        self.pixels = args.obs == "pixels"
        if args.sticky_actions:
            options = options | {"frame_skip": 1} | ({"img_height": HEIGHT, "img_width": WIDTH} if self.pixels else {})
        self.pool = envpool.make_gymnasium(args.env_id, render_mode="rgb_array", **options)
        self.action_space = self.pool.action_space
        self.config = self.pool.config | ({"frame_skip": 4} if args.sticky_actions else {})
        self.rng = np.random.default_rng(options["seed"])
        self.held = np.zeros(options["num_envs"], np.int32)
        self.scores = np.zeros(options["num_envs"])
        self.checksums = np.zeros(options["num_envs"], np.uint32)
        self.replayed: np.ndarray | None = None  # the next step's inputs, in place of chance

    def reset(self, ids: np.ndarray) -> tuple[np.ndarray, dict]:
        self.held[ids] = self.scores[ids] = self.checksums[ids] = 0
        screen, info = self.pool.reset(ids)
        return as_shown(self.args, shrink(screen) if self.pixels and self.args.sticky_actions else screen, info)

    def step(self, actions: np.ndarray, ids: np.ndarray) -> tuple:
        step = self.sticky_step if self.args.sticky_actions else self.pool.step
        screen, rewards, ended, truncated, info = step(actions, ids)
        if self.pixels and ended.any():  # if a game ends early in a step, EnvPool gives the screen of the step before
            screen[ended, 0] = shrink(grey(self.pool.render(ids[ended])))
        self.scores[ids] += rewards
        if self.args.judge == "sudden-death":
            ended = ended | (self.scores[ids] <= SUDDEN_DEATH)
        screen, info = as_shown(self.args, screen, info)
        return screen, rewards, ended, truncated, info

    def sticky_step(self, actions: np.ndarray, ids: np.ndarray) -> tuple:
        """Four frames, each of which may repeat the input of the one before. A game that ends sits out the rest."""
        inputs = np.zeros((len(ids), 4), np.int8)
        rewards = np.zeros(len(ids), np.float32)
        ended = np.zeros(len(ids), bool)
        ram = np.zeros((len(ids), 128), np.uint8)
        lives = np.zeros(len(ids), int)
        screen = np.zeros((len(ids), 1, HEIGHT, WIDTH) if self.pixels else 0, np.uint8)
        for frame in range(4):
            sticks = self.rng.random(len(ids)) < STICKINESS
            chosen = np.where(sticks, self.held[ids], actions) if self.replayed is None else self.replayed[frame]
            self.held[ids] = inputs[:, frame] = chosen
            live = np.flatnonzero(~ended)
            if len(live):
                seen, gains, ended[live], _, info = self.pool.step(self.held[ids[live]], ids[live])
                rewards[live] += gains
                ram[live] = info["ram"]
                lives[live] = info["lives"]
                self.checksums[ids[live]] = list(map(zlib.crc32, info["ram"], self.checksums[ids[live]].tolist()))
                if self.pixels and frame >= 2:  # sprites flicker, so a screen is the brighter of the last two frames
                    screen[live] = np.maximum(screen[live], seen)
        info = {"ram": ram, "lives": lives, "inputs": inputs, "checksum": self.checksums[ids]}
        return shrink(screen) if self.pixels else screen, rewards, ended, None, info
