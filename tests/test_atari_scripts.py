"""What the four Atari scripts have in common. ERRL and PBRL have the same text, and the baselines import it."""

import inspect
import os
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

import pytest
from toy import PixelToyPool, ToyPool, checkpoint, episodes, metrics, resume, same, shared

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
import preference_ucb_theory as theory
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd

VARIANTS = {
    "clips": (pbrl, {}),
    "whole games": (pbrl, {"segment_length": 0}),
    "dense": (ppo, {}),
    "terminal": (ppo, {"reward": "terminal"}),
    "least-squares": (rrd, {"method": "least-squares"}),
    "rrd": (rrd, {"method": "rrd"}),
    "ircr": (rrd, {"method": "ircr"}),
}
every_variant = pytest.mark.parametrize("script, changes", VARIANTS.values(), ids=VARIANTS)


@pytest.mark.parametrize(
    "flags, sparsity, kept_steps",
    [
        ("", 1e-3, 5000),
        ("--segment-length 0", 1e-4, 5000),
        ("--segment-length 0 --sparsity 0.001", 1e-3, 5000),
        ("--segment-length 0 --obs pixels", 1e-3, 128),
    ],
)
def test_pbrl_s_defaults_follow_what_it_asks_about_and_a_flag_beats_them(flags, sparsity, kept_steps):
    args = pbrl.parse_args(flags.split())
    assert (args.sparsity, args.kept_steps) == (sparsity, kept_steps)
    assert args.gae_lambda == (0.8 if args.segment_length else 0.95)


@pytest.mark.slow
@every_variant
def test_the_same_seed_gives_the_same(toy, script, changes):
    for run_dir, seed in ("a", 1), ("b", 1), ("c", 2):
        script.train(toy(script, run_dir=run_dir, seed=seed, total_timesteps=2048, **changes))
    a, b, c = (checkpoint(run_dir)["agent"] for run_dir in "abc")
    assert same(a, b) and not same(a, c)


@pytest.mark.slow
@every_variant
def test_it_trains_from_pixels_on_games_longer_than_a_rollout(use_game, script, changes):
    use_game(PixelToyPool)
    small = dict(obs="pixels", num_envs=8, num_steps=5, device="cpu")
    small |= dict(total_timesteps=160, update_epochs=1, num_minibatches=2, num_threads=1, run_dir="run")
    if script is not ppo:
        small |= dict(reward_passes=1, kept_steps=8)
    small |= {pbrl: dict(reward_batch=20, judge="score", segment_length=5), rrd: dict(reward_games=2), ppo: {}}[script]
    script.train(script.Args(**small | changes))
    assert len(episodes()) == 8 and metrics()[-1]["losses/approx_kl"] > 0


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        (pbrl, "--label-budget 0", "no answers to learn from"),
        (pbrl, "--label-budget -1", "--label-budget must be"),
        (pbrl, "--max-episode-steps 24", "a clip must fit"),
        (pbrl, "--label-noise nan", "--label-noise must be"),
        (pbrl, "--judge kind", "unknown judge"),
        (pbrl, "--restart-step 5", "--restart-step is no longer needed: leave it out"),
        (ppo, "--restart_step=5", "is no longer needed"),
        (rrd, "--restart-step 5", "is no longer needed"),
        (ppo, "--env-id Pnog-v5", "nearest is Pong-v5"),
        (rrd, "--unbiased --sampled-steps 1", "--unbiased needs"),
        (rrd, "--unbiased --method ircr", "--unbiased needs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(script, flags, cause):
    with pytest.raises(shared(script).RunError, match=cause):
        script.train(shared(script).parse_args(flags.split(), script.Args))
    assert not list(Path().iterdir())


def test_a_rollout_grows_to_hold_a_clip(toy, use_game):
    use_game(ToyPool, quitting=True)
    pbrl.train(toy(pbrl, num_steps=8, segment_length=20, total_timesteps=640))
    assert [line["global_step"] for line in metrics()] == [320, 640] and metrics()[-1]["reward/questions"] > 0


def code_size(script):
    """Lines; tokens, which are names, operators and numbers; and tokens to a line of code."""
    with open(script.__file__, "rb") as file:
        tokens = list(tokenize.tokenize(file.readline))
    code = [token.start[0] for token in tokens if token.type in (tokenize.NAME, tokenize.OP, tokenize.NUMBER)]
    return tokens[-1].start[0] - 1, len(code), len(code) / len(set(code))


def test_the_scripts_stay_small():
    for lines, tokens, density in map(code_size, (errl, pbrl, theory)):
        assert lines <= 850 and tokens <= 8000 and density <= 11
    assert code_size(ppo)[0] + code_size(rrd)[0] <= 400


def test_errl_and_pbrl_share_their_settings_games_ppo_and_run_folder_word_for_word():
    a, b = (Path(script.__file__).read_text().split("# ======== ")[1] for script in (errl, pbrl))
    assert a == b and all(name in a for name in ("class Atari", "class Agent", "def ppo_update", "class Run"))
    assert inspect.getsource(errl.RunArgs) == inspect.getsource(pbrl.RunArgs) and errl.PIXELS == pbrl.PIXELS


@pytest.mark.slow
@pytest.mark.parametrize("script, changes", [(errl, {}), (errl, {"rating": "game"}), *VARIANTS.values()])
def test_a_resume_restores_the_learner_and_carries_on(toy, script, changes):
    script.train(toy(script, **changes))
    before = checkpoint()
    resume(script)
    assert same(before, checkpoint())
    resume(script, "--total-timesteps", "5120")
    assert [line["global_step"] for line in metrics()] == list(range(512, 5121, 512))
    assert all("losses/policy_loss" in line for line in metrics()[8:])


@every_variant
def test_a_run_too_short_for_a_game_to_finish_ends_and_says_what_it_lacked(toy, recwarn, script, changes):
    script.train(toy(script, num_envs=1, num_steps=5, total_timesteps=5, **changes))
    warned = any("the actor is untrained" in str(warning.message) for warning in recwarn)
    assert episodes() == [] and warned == (script is not ppo or bool(changes))


@pytest.mark.slow
@pytest.mark.parametrize("script, other", [(errl, pbrl), (pbrl, errl)], ids=["errl", "pbrl"])
def test_copied_alone_it_trains_and_resumes_and_names_what_needs_the_package(script, other):
    def alone(flags):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.run([sys.executable, "alone.py", *flags.split()], capture_output=True, text=True, env=env)

    shutil.copy(script.__file__, "alone.py")
    flags = "--env-id Breakout-v5 --num-envs 16 --num-steps 64 --max-episode-steps 64 --num-threads 1"
    first = alone(f"{flags} --run-dir run --total-timesteps 1024")
    assert first.returncode == 0 and ("only in the checkpoint" in first.stderr) == (script is pbrl)
    assert alone("--resume --run-dir run --total-timesteps 2048").returncode == 0
    assert [line["global_step"] for line in metrics()] == [1024, 2048] and metrics()[-1]["losses/approx_kl"] > 0
    refused = alone("--run-dir other --sticky-actions")
    assert refused.returncode == 2 and "need the package preference_rl" in refused.stderr
    with pytest.raises(other.RunError, match="another script"):
        resume(other)
