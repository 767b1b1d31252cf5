"""The command line: bad input, defaults and W&B."""

import os
import signal
import subprocess
import sys
import warnings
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
        ("--smoothness 0", "--smoothness is no longer needed: leave it out"),
        ("--rating state", "--rating state is no longer needed"),
        ("--rating-average=0", "--rating-average is no longer needed"),
        ("--rating_states 8", "--rating_states is no longer needed"),
        ("--kept-states 8", "--kept-states is no longer needed"),
        ("--linear-step 5", "--linear-step is no longer needed"),
        ("--restart-step 5", "--restart-step is no longer needed"),
        ("--resume", "no run to resume"),
        ("--run-dir judge.py", "judge.py, or it cannot be used"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(monkeypatch, capsys, flags, cause):
    Path("judge.py").write_text("judge = 3")
    monkeypatch.setattr(sys, "argv", ["errl", *flags.split()])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    with pytest.raises(SystemExit) as stopped:
        errl.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and cause in line and os.listdir() == ["judge.py"]


def tracked(**variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("WANDB")}
    env |= {"HOME": os.getcwd(), "WANDB_ERROR_REPORTING": "false"} | variables
    flags = "--track --run-dir run --env-id Breakout-v5 --num-envs 8 --max-episode-steps 64 --total-timesteps 1024"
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


def test_paper_has_the_settings_of_table_1():
    args = errl.parse_args(["--paper"])
    assert (args.gamma, args.stacked_frames, args.obs, args.num_envs, args.rating) == (0.99, 4, "ram", 60, "game")
    assert (args.learning_rate, args.rating_learning_rate, args.eta, args.k_factor) == (1e-4, 1e-4, 0.01, 0.04)
    assert not (args.anneal_lr or args.input_coef or args.layer_norm)


@pytest.mark.parametrize(
    "flags, settings",
    [
        ("--obs pixels", {"obs": "pixels"}),
        ("--paper --num-envs 32", {"paper": True, "num_envs": 32}),
        ("--rating game --obs pixels --learning-rate 0.001", dict(rating="game", obs="pixels", learning_rate=1e-3)),
    ],
)
def test_flags_and_python_bring_the_same_defaults_and_beat_them(flags, settings):
    args = errl.parse_args(["--run-dir", "run", *flags.split()])
    assert args == errl.checked(errl.Args(run_dir="run", **settings))
    assert args.stacked_frames == 4 and all(getattr(args, name) == value for name, value in settings.items())


def test_an_unknown_setting_is_refused_in_python():
    with pytest.raises(TypeError, match="no setting smoothness"):
        errl.Args(smoothness=0)
