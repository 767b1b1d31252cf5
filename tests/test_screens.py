"""Stored games on the real emulators: they replay whatever was played before, and show what a player would see."""

from dataclasses import replace

import numpy as np
import pytest

import errl_ppo_atari as errl
from benchmark.replay import later_game
from preference_rl.console import as_seen, consoles
from preference_rl.games import from_play
from preference_rl.replay import DoesNotReplay, Replayer


def standing_still(env_id, seed, steps):
    envs = errl.Atari(errl.Args(env_id=env_id, num_envs=1, num_threads=1), np.random.default_rng(seed))
    while not envs.step(np.array([0])) and envs.lengths[0] < steps:
        pass
    return envs


@pytest.mark.slow
@pytest.mark.parametrize("env_id, sticky", [("IceHockey-v5", False), ("TimePilot-v5", True)])
def test_a_game_whose_start_depends_on_earlier_play_gives_the_frames_that_the_learner_saw(env_id, sticky):
    game, seen = later_game(env_id, 60, obs="pixels", sticky_actions=sticky)
    replayer = Replayer(errl, errl.Args(env_id=env_id, obs="pixels"))
    with pytest.raises(DoesNotReplay):  # from its seed and inputs alone
        replayer.replay(game)
    corrections = consoles.of(game).corrections
    _, frames = replayer.restore(game)
    assert np.abs(frames[1:].astype(int) - seen[1:]).max() <= 1 and seen[1:].std(0).max() > 10
    assert consoles.of(game).corrections == corrections


def test_a_clip_shows_the_same_pictures_as_that_part_of_its_game():
    envs = standing_still("Pong-v5", 0, 80)
    whole = envs.game(0, True)
    game, clip = from_play(whole, envs), from_play(replace(whole, length=25), envs)
    assert len(clip.screens) == 26 and (clip.screens[:] == game.screens[-26:]).all()
    assert game.screens[-1].shape == (210, 160, 3) and game.screens[::40, 34:194].shape == (3, 160, 160, 3)


@pytest.mark.slow
def test_a_game_lost_by_21_ends_on_screen_at_21():
    envs = standing_still("Pong-v5", 0, 1000)
    game = from_play(envs.game(0, False), envs)
    digits = game.screens[:, :21, :80]
    changes = np.flatnonzero((digits[2:] != digits[1:-1]).any((1, 2, 3)))
    one = digits[np.flatnonzero(game.ram[:, 13] == 1)[5]][:, 32:]  # the units of a score of 1
    assert game.score == -21 and len(changes) >= 21 and (digits[-1][:, 32:] == one).all()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_what_is_drawn_on_alternate_frames_is_shown_whatever_the_start(seed):
    invaders, asteroids = (standing_still(env_id, seed, 100) for env_id in ("SpaceInvaders-v5", "Asteroids-v5"))
    shots = (from_play(invaders.game(0, True), invaders).screens[:, 20:195] == 142).all(-1).any((1, 2))
    rocks = from_play(asteroids.game(0, True), asteroids).screens[:, 20:].any(-1).sum((1, 2)) > 100
    assert shots.sum() > 50 and rocks.sum() >= 100


def test_a_sprite_of_one_frame_in_four_is_shown_and_a_moving_one_leaves_no_long_trail():
    frames = np.zeros((4, 210, 160), np.uint8)
    frames[0, 100:108, 20:28] = 6
    for t, frame in enumerate(frames):
        frame[50 + 4 * t : 54 + 4 * t, 90] = 8
    picture = as_seen(list(frames))
    assert (picture == 6).sum() == 64 and np.flatnonzero(picture[:, 90]).tolist() == list(range(58, 66))
