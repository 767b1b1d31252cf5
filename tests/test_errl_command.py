"""The command line: bad input, defaults and W&B."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from toy import metrics

import errl_ppo_atari as errl


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--env-id Pnog-v5", "nearest is Pong-v5"),
        ("--env-id pong", "nearest is Pong-v5"),
        ("--env-id BreakoutNoFrameskip-v4", "nearest is Breakout-v5"),
        ("--env-id Ant-v5", "not one of EnvPool's Atari games"),
        ("--env-id Qbert-v5 --hide-score", "only in Pong-v5"),
        ("--eta 0", "--eta must be"),
        ("--eta -1", "--eta must be"),
        ("--eta nan", "--eta must be"),
        ("--eta inf", "--eta must be"),
        ("--num-envs 0", "--num-envs must be"),
        ("--judge kind", "unknown judge 'kind'"),
        ("--judge judge.py", "give file.py:function"),
        ("--judge missing.py:judge", "No such file"),
        ("--judge judge.py:other", "no attribute 'other'"),
        ("--judge judge.py:judge", "is not a function"),
        ("--device cuda:99", "--device cuda:99 is not available"),
        ("--device gpu", "--device gpu is not available"),
        ("--resume", "no run to resume"),
        ("--run-dir judge.py", "cannot use judge.py"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(monkeypatch, capsys, flags, cause):
    Path("judge.py").write_text("judge = 3")
    monkeypatch.setattr(sys, "argv", ["errl", *flags.split()])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as stopped:
        errl.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and cause in line and os.listdir() == ["judge.py"]


def test_the_defaults_are_the_papers_and_a_flag_beats_a_pixel_default():
    args = errl.parse_args([])
    assert (args.eta, args.k_factor, args.gamma, args.max_episode_steps, args.obs) == (0.01, 0.04, 0.99, 5000, "ram")
    args = errl.parse_args(["--obs", "pixels", "--kept-states", "128"])
    assert (args.kept_states, args.learning_rate) == (128, errl.PIXEL_DEFAULTS.learning_rate)


def tracked(**variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("WANDB")}
    env |= {"HOME": os.getcwd(), "WANDB_ERROR_REPORTING": "false"} | variables
    flags = "--track --run-dir run --env-id Breakout-v5 --num-envs 4 --max-episode-steps 60 --total-timesteps 1024"
    command = [sys.executable, errl.__file__, *flags.split()]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)


def test_track_with_no_login_and_no_terminal():
    result = tracked()
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "wandb login" in line and not Path("run").exists()


def test_track_offline_records_every_metric():
    assert tracked(WANDB_MODE="offline").returncode == 0
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(name.encode() in record.read_bytes() for name in metrics()[-1])
    assert repr(metrics()[-1]["losses/entropy"]).encode() in record.read_bytes()
