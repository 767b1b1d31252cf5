"""The command line: bad input, defaults and W&B."""

import os
import re
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from toy import checkpoint, metrics, resume

import errl_ppo_atari as errl


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--env-id Pnog-v5", "nearest is Pong-v5"),
        ("--env-id pong", "nearest is Pong-v5"),
        ("--env-id BreakoutNoFrameskip-v4", "nearest is Breakout-v5"),
        ("--env-id Ant-v5", "only Atari is supported"),
        ("--env-id CartPole-v1", "only Atari is supported"),
        ("--num-envs 10000 --num-steps 10000 --stacked-frames 16", "GiB of memory"),
        ("--num-envs 10000 --max-episode-steps 1000000", "lower --num-envs x --max-episode-steps"),
        ("--rating game --rating-games 100000", "lower --rating-games"),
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


def test_a_sweeps_spelling_of_a_switch_is_understood():
    args = errl.parse_args(["--hide_score=True", "--anneal_lr=False", "--overlap=false", "--exp_name=True"])
    assert (args.hide_score, args.anneal_lr, args.overlap, args.exp_name) == (True, False, False, "True")


@pytest.mark.slow
def test_what_cannot_fit_under_a_memory_cap_is_refused_at_once_with_its_size():
    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, 8 * 2**30))

    flags = "--num-envs 32 --num-steps 10000 --obs pixels".split()
    result = subprocess.run([sys.executable, errl.__file__, *flags], preexec_fn=capped, capture_output=True, text=True)
    assert result.returncode == 2 and not os.listdir()
    assert re.search(r"need about 3\d\.\d GiB .* may have [0-7]\.\d: lower --num-envs x --num-steps", result.stderr)


@pytest.mark.slow
def test_the_cores_are_those_that_the_process_may_use():
    program = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import errl_ppo_atari as e; "
    program += "print(e.make_pool(e.Args(), [1, 2]).config['num_threads'])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=Path(errl.__file__).parent) == b"1\n"


class Tracker:
    def __init__(self, monkeypatch):
        self.logged, self.exit_codes = [], []
        monkeypatch.setenv("WANDB_MODE", "offline")
        monkeypatch.setattr("preference_rl.settings.check_login", lambda _: None)
        monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda *_, **__: self))

    def define_metric(self, name, step_metric):
        assert (name, step_metric) == ("*", "global_step")

    def log_code(self, root, include_fn):
        self.code = [path.read_bytes() for path in Path(root).iterdir() if include_fn(str(path), root)]

    def log(self, line):
        assert line["global_step"] <= checkpoint()["step"]  # so that no kill can abandon it
        self.logged.append(line)

    def finish(self, exit_code):
        self.exit_codes.append(exit_code)


def test_wandb_gets_the_code_only_steps_that_are_saved_and_how_the_run_ended(toy, monkeypatch):
    tracker = Tracker(monkeypatch)
    with pytest.raises(errl.RunError, match="ZeroDivisionError"):
        errl.train(toy(track=True), lambda a, b: 1 // (a.resets < 10))
    resume(errl, "--judge", "score")
    assert tracker.exit_codes == [1, 0] and tracker.logged == metrics()
    assert tracker.code == [Path(errl.__file__).read_bytes()]


def tracked(**variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("WANDB")}
    env |= {"HOME": os.getcwd(), "WANDB_ERROR_REPORTING": "false"} | variables
    flags = "--track --run-dir run --env-id Breakout-v5 --num-envs 16 --max-episode-steps 64 --total-timesteps 1024"
    command = [sys.executable, errl.__file__, *flags.split()]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_track_with_no_login_and_no_terminal():
    result = tracked()
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "wandb login" in line and not Path("run").exists()


@pytest.mark.slow
def test_track_offline_records_every_metric():
    assert tracked(WANDB_MODE="offline").returncode == 0
    (record,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(name.encode() in record.read_bytes() for name in metrics()[-1])
    assert b"script.py" in record.read_bytes()
    assert repr(metrics()[-1]["losses/entropy"]).encode() in record.read_bytes()


def test_paper_has_the_settings_of_table_1():
    args = errl.parse_args(["--paper"])
    assert (args.gamma, args.stacked_frames, args.obs, args.num_envs, args.rating) == (0.99, 4, "ram", 60, "game")
    assert (args.learning_rate, args.rating_learning_rate, args.eta, args.k_factor) == (1e-4, 1e-4, 0.01, 0.04)
    assert not (args.anneal_lr or args.input_coef or args.layer_norm)


@pytest.mark.parametrize(
    "flags, settings",
    [
        ("--obs pixels --stacked-frames 4", {"obs": "pixels", "stacked_frames": 4}),
        ("--paper --num-envs 32", {"paper": True, "num_envs": 32}),
        ("--rating game --obs pixels --learning-rate 0.001", dict(rating="game", obs="pixels", learning_rate=1e-3)),
    ],
)
def test_flags_and_python_bring_the_same_defaults_and_beat_them(flags, settings):
    args = errl.checked(errl.parse_args(["--run-dir", "run", *flags.split()]))
    assert args == errl.checked(errl.Args(run_dir="run", **settings))
    assert args.num_minibatches == (32 if args.paper else 8)
    assert args.stacked_frames == 4 and all(getattr(args, name) == value for name, value in settings.items())


def test_an_unknown_setting_is_refused_in_python():
    with pytest.raises(TypeError, match="no setting smoothness"):
        errl.Args(smoothness=0)
