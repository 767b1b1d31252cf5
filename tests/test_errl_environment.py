"""Our loop over the real emulator, checked against Gymnasium with ale-py."""

import ale_py
import envpool
import gymnasium
import numpy as np
import pytest
import torch
from toy import episodes

import errl_ppo_atari as errl
from preference_rl.games import from_play
from preference_rl.rules import SCORE_AT, as_shown, grey, shrink

gymnasium.register_envs(ale_py)


def start(**settings):
    args = errl.checked(errl.Args(**{"num_envs": 2, "num_threads": 1} | settings))
    return errl.Atari(args, np.random.default_rng(args.seed))


def rollout_of(envs, steps):
    torch.manual_seed(0)
    rollout = errl.play(envs, errl.Agent(envs.args, envs.num_actions), steps)
    rollout.envs = envs
    return rollout


def finished(rollout):
    return [from_play(stretch.game, rollout.envs) for stretch in rollout.stretches if stretch.over]


def last_ram(rollout):
    return [rollout.next_obs[stretch.rows[-1], -1] for stretch in rollout.stretches if stretch.over]


def gymnasium_at(env_id, ram):
    """A Gymnasium game at our start, which is up to 30 frames of no-ops and then a frame of FIRE."""
    env = gymnasium.make(f"ALE/{env_id}", obs_type="ram", frameskip=1, repeat_action_probability=0).unwrapped
    for resets in range(1, 4):
        for noops in range(32):
            env.reset(seed=0)
            for _ in range(resets - 1):
                env.reset()
            for action in [0] * noops + [1]:
                seen = env.step(action)[0]
            if (seen == ram).all():
                return env
    raise AssertionError("ale-py has no such start")


@pytest.mark.slow
@pytest.mark.parametrize("sticky", [False, True])
@pytest.mark.parametrize("env_id", ["Pong-v5", "Breakout-v5"])
def test_a_whole_game_matches_ale_py(env_id, sticky):
    envs = start(env_id=env_id, num_envs=1, sticky_actions=sticky, seed=5)
    rollout = rollout_of(envs, 1300)
    game = finished(rollout)[0]
    ram = [rollout.obs[0, -1], *rollout.next_obs[: game.length, -1]]
    env, rewards, over = gymnasium_at(env_id, ram[0]), [], False
    for t, inputs in enumerate(game.inputs):
        assert not over
        rewards.append(0)
        for action in np.resize(inputs, 4):
            if not over:
                seen, reward, over, _, _ = env.step(action)
                rewards[-1] += reward
        assert (seen == ram[t + 1]).all() and (seen == game.ram[t + 1]).all() and env.ale.lives() == game.lives[t + 1]
    assert over and not game.cut
    assert game.rewards.tolist() == rewards and game.score == sum(rewards) != 0


@pytest.mark.slow
@pytest.mark.parametrize("sticky", [False, True])
def test_every_game_replays_from_its_record(sticky):
    envs = start(max_episode_steps=120, sticky_actions=sticky)
    rollout = rollout_of(envs, 360)
    assert [game.resets for game in finished(rollout)] == [1, 1, 2, 2, 3, 3]
    for game, last in zip(finished(rollout), last_ram(rollout), strict=True):
        pool = envpool.make_gymnasium("Pong-v5", seed=[game.env_seed], frame_skip=1 if sticky else 4)
        for _ in range(game.resets):
            pool.reset()
        steps = [pool.step(np.array([action], np.int32)) for action in game.inputs.ravel()]
        assert (steps[-1][4]["ram"][0] == last).all()
        assert sum(step[1][0] for step in steps) == game.score


def test_a_sticky_frame_repeats_the_one_before_a_quarter_of_the_time():
    games = finished(rollout_of(start(max_episode_steps=700, sticky_actions=True), 700))
    chosen = np.concatenate([game.actions.repeat(4)[1:] for game in games])
    previous = np.concatenate([game.inputs.ravel()[:-1] for game in games])
    done = np.concatenate([game.inputs.ravel()[1:] for game in games])
    assert ((done == chosen) | (done == previous)).all()
    assert (done != chosen)[previous != chosen].mean() == pytest.approx(0.25, abs=0.035)


def test_a_cut_game_counts_once_with_its_own_score_and_last_state():
    rollout = rollout_of(start(max_episode_steps=150), 460)
    assert len(finished(rollout)) == 6
    for game, ram in zip(finished(rollout), last_ram(rollout), strict=True):
        assert game.cut and game.length == 150 and game.score == int(ram[14]) - int(ram[13])
    assert sum(game.score for game in finished(rollout)) < 0


def test_no_step_joins_two_games():
    rollout = rollout_of(start(env_id="Breakout-v5"), 900)
    assert len(finished(rollout)) >= 4 and (rollout.next_obs[:, 0] == rollout.obs[:, 1]).all()
    assert (rollout.next_obs[:, -1, 57] <= rollout.obs[:, -1, 57]).all()  # lives never come back
    assert sum(stretch.game.length for stretch in rollout.stretches) == 1800


def test_stretches_share_out_a_rollout_and_match_their_games(toy):
    envs = errl.Atari(toy(), np.random.default_rng(0))
    for rollout in [rollout_of(envs, steps) for steps in (5, 7, 30)]:
        assert sorted(np.concatenate([s.rows for s in rollout.stretches])) == list(range(len(rollout.obs)))
        for s in rollout.stretches:
            assert (rollout.obs[s.rows[1:]] == rollout.next_obs[s.rows[:-1]]).all()
            assert (rollout.actions.flat[s.rows] == s.game.actions[-len(s.rows) :]).all()
            assert s.over == (s.game.length == 12) and (s.rows % 16 == s.env).all()


@pytest.mark.slow
def test_sudden_death_ends_a_game_five_points_behind():
    games = finished(rollout_of(start(judge="sudden-death"), 700))
    assert len(games) >= 3
    for game in games:
        assert game.score == -5 and not game.cut and game.rewards[:-1].cumsum().min() == -4


@pytest.mark.parametrize("env_id", SCORE_AT)
def test_hide_score_leaves_no_ram_that_depends_on_the_score(env_id):
    score_bytes = {"Pong": [13, 14], "SpaceInvaders": [102, 104], "BeamRider": [9, 10], "Breakout": [76, 77]}
    env, seen = gymnasium.make(f"ALE/{env_id}", obs_type="ram", repeat_action_probability=0).unwrapped, []
    env.reset(seed=0)
    for _ in range(150):
        env.step(1)
    state = env.ale.cloneState()
    for score in 1, 2:
        env.ale.restoreState(state)
        for index in score_bytes[env_id[:-3]]:
            env.ale.setRAM(index, score)
        seen.append({"ram": np.array([env.step(0)[0] for _ in range(3)])})
    hidden = [as_shown(errl.Args(env_id=env_id, hide_score=True), None, info)[1]["seen_ram"] for info in seen]
    assert (seen[0]["ram"] != seen[1]["ram"]).any() and (hidden[0] == hidden[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("env_id", SCORE_AT)
def test_hide_score_blanks_the_digits_and_nothing_else(env_id):
    shown, hidden = (rollout_of(start(env_id=env_id, obs="pixels", num_envs=1, hide_score=hide), 1) for hide in (0, 1))
    rows = SCORE_AT[env_id][1]
    assert shown.obs[0, :, rows].std() > 0
    assert not hidden.obs[:, :, rows].any() and not hidden.next_obs[:, :, rows].any()
    assert (np.delete(shown.obs[0], rows, 1) == np.delete(hidden.obs[0], rows, 1)).all()


def test_seeds_1_and_2_share_no_environment_and_a_resume_plays_new_ones(toy, monkeypatch):
    seeds, make_pool = [], errl.make_pool
    monkeypatch.setattr(errl, "make_pool", lambda args, these: seeds.extend(these) or make_pool(args, these))
    for seed, steps in (1, 8), (2, 8), (2, 16):
        errl.train(
            errl.Args(seed=seed, run_dir=str(seed), num_envs=8, num_steps=1, total_timesteps=steps, resume=steps > 8)
        )
    assert len(set(seeds)) == 24


@pytest.mark.slow
@pytest.mark.parametrize("obs, steps", [("ram", 1024), ("pixels", 1024)])
def test_the_same_seed_gives_the_same_games(obs, steps):
    def games(run_dir, seed):
        small = dict(num_envs=16, num_steps=32, update_epochs=1, rating_games=16, rating_passes=1, device="cpu")
        small |= dict(env_id="Breakout-v5", max_episode_steps=60, obs=obs, total_timesteps=steps)
        weights = errl.train(errl.Args(run_dir=run_dir, seed=seed, **small)).actor[-1].bias.tolist()
        return [row | {"seconds": 0} for row in episodes(run_dir)], weights

    first = games("a", 1)
    assert any(first[1]) and games("b", 1) == first and games("c", 2)[0] != first[0]


def test_hiding_the_score_changes_neither_the_game_nor_its_checksum():
    plain, hidden = (start(hide_score=hide) for hide in (False, True))
    for actions in np.random.default_rng(0).integers(6, size=(150, 2)):
        plain.step(actions), hidden.step(actions)
    assert plain.frames[:, -1, 13].all() and not hidden.frames[:, :, 13].any()
    a, b = (from_play(envs.game(0, False), envs) for envs in (plain, hidden))
    assert a.checksum == b.checksum and a.score == b.score == int(b.ram[-1, 14]) - int(b.ram[-1, 13]) < 0


@pytest.mark.slow
@pytest.mark.parametrize("sticky", [False, True])
def test_from_pixels_a_games_last_screen_is_its_last_frame(sticky):
    """Some of these games end in the first two frames of a step, where EnvPool repeats the step before."""
    envs = start(env_id="Breakout-v5", obs="pixels", num_envs=1, sticky_actions=sticky)
    rng, games = np.random.default_rng(0), 0
    while games < 6:
        if envs.step(rng.integers(4, size=1)):
            last = envs.pool.pool.render()
            assert (envs.frames[:, -1] == shrink(grey(last))).all()
            envs.frames[:] = envs.reset(envs.ids)
            games += 1


def test_with_sticky_actions_screens_are_pooled_before_they_shrink_as_envpools_are():
    plain, sticky = (start(env_id="SpaceInvaders-v5", obs="pixels", num_envs=1, sticky_actions=x) for x in (0, 1))
    for action in np.random.default_rng(0).integers(6, size=(150, 1)):
        sticky.pool.replayed = action.repeat(4)
        plain.step(action), sticky.step(action)
        assert np.abs(plain.frames[:, -1].astype(int) - sticky.frames[:, -1]).max() <= 1
