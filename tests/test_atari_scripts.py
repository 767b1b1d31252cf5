"""What the four Atari scripts have in common. Shared code is the same text, so ERRL's tests of it hold for all."""

import ast
import itertools
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from toy import checkpoint, episodes, metrics, same_weights

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd

MEANT_TO_DIFFER = {"Args", "ALGORITHM", "PIXEL_DEFAULTS", "METHOD_LIMITS", "checked_method", "actor_reward"}
PAIRS = list(itertools.combinations([errl, pbrl, ppo, rrd], 2))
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


def definitions(script):
    """Each top-level name's text, less the two lines of `train` that make the judge and the learner."""
    source = Path(script.__file__).read_text()
    lines, found = source.splitlines(), {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            text = lines[
                min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1 : node.end_lineno
            ]
            found[name] = [x for x in text if name != "train" or not x.startswith(("    judge =", "    learner ="))]
    return found


@pytest.mark.parametrize("first, second", PAIRS, ids=lambda script: script.ALGORITHM)
def test_one_name_is_one_text_and_they_come_in_one_order(first, second):
    a, b = definitions(first), definitions(second)
    differ = MEANT_TO_DIFFER | ({"parse_args"} if pbrl in (first, second) else set())  # it has a third set of defaults
    shared = [name for name in a if name in b and name not in differ]
    assert {"Atari", "Agent", "play", "ppo_update", "Run", "train", "main"} <= set(shared)
    assert [(name, a[name]) for name in shared] == [item for item in b.items() if item[0] in shared]


@pytest.mark.parametrize("script", [pbrl, rrd], ids=lambda script: script.ALGORITHM)
def test_the_game_and_ppo_have_the_same_defaults_everywhere(script):
    for other in errl, script:
        assert asdict(other.Args()).items() >= asdict(ppo.Args()).items() - {("reward", "dense")}
        assert asdict(other.PIXEL_DEFAULTS).items() >= asdict(ppo.PIXEL_DEFAULTS).items() - {("reward", "dense")}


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


@every_variant
def test_a_resume_restores_the_learner_and_carries_on(toy, script, changes):
    script.train(toy(script, **changes))
    before = checkpoint()
    script.train(script.parse_args(["--resume", "--run-dir", "run"]))
    after = checkpoint()
    assert str(before["learner"]) == str(after["learner"]) and same_weights(before["agent"], after["agent"])
    script.train(script.parse_args(["--resume", "--run-dir", "run", "--total-timesteps", "5120"]))
    assert [line["global_step"] for line in metrics()] == list(range(512, 5121, 512))
    assert all("losses/policy_loss" in line for line in metrics()[8:])


@every_variant
def test_the_same_seed_gives_the_same_weights(toy, script, changes):
    for run_dir, seed in ("a", 1), ("b", 1), ("c", 2):
        script.train(toy(script, run_dir=run_dir, seed=seed, total_timesteps=2048, **changes))
    a, b, c = (checkpoint(run_dir)["agent"] for run_dir in "abc")
    assert same_weights(a, b) and not same_weights(a, c)


@every_variant
def test_a_run_too_short_for_a_game_to_finish_ends_and_says_what_it_lacked(toy, capsys, script, changes):
    script.train(toy(script, num_envs=1, num_steps=5, total_timesteps=5, **changes))
    assert episodes() == []
    assert ("the actor is untrained" in capsys.readouterr().err) == (script is not ppo or bool(changes))


@every_variant
def test_it_trains_from_pixels_on_games_longer_than_a_rollout(script, changes):
    small = dict(env_id="Breakout-v5", obs="pixels", num_envs=8, num_steps=25, max_episode_steps=60, device="cpu")
    small |= dict(total_timesteps=800, update_epochs=1, num_minibatches=2, num_threads=1, run_dir="run")
    if script is not ppo:
        small |= dict(reward_passes=1, kept_steps=16)
    small |= {pbrl: dict(reward_batch=50, judge="score"), rrd: dict(reward_games=2), ppo: {}}[script]
    script.train(script.Args(**small | changes))
    assert len(episodes()) == 8 and metrics()[-1]["losses/approx_kl"] > 0


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        (pbrl, "--label-budget 0", "no answers to learn from"),
        (pbrl, "--label-budget -1", "--label-budget must be"),
        (pbrl, "--segment-length 129", "a clip must fit"),
        (pbrl, "--max-episode-steps 24", "a clip must fit"),
        (pbrl, "--label-noise nan", "--label-noise must be"),
        (pbrl, "--judge kind", "unknown judge"),
        (ppo, "--env-id Pnog-v5", "nearest is Pong-v5"),
        (rrd, "--unbiased --sampled-steps 1", "--unbiased needs"),
        (rrd, "--unbiased --method ircr", "--unbiased needs"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(script, flags, cause):
    with pytest.raises(script.RunError, match=cause):
        script.train(script.parse_args(flags.split()))
    assert not list(Path().iterdir())


@pytest.mark.parametrize("script", [pbrl, ppo, rrd], ids=lambda script: script.ALGORITHM)
def test_copied_alone_it_runs_and_refuses_another_scripts_folder(toy, script):
    errl.train(toy(total_timesteps=512))
    command = [sys.executable, shutil.copy(script.__file__, "alone.py"), "--resume", "--run-dir", "run"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2 and "another script" in result.stderr and len(result.stderr.splitlines()) == 1
