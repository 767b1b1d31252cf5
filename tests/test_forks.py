"""A copy of a script with another name, a flag, a layer and an environment of its own, through every tool."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest
from toy import judge_file, lines

import errl_ppo_atari as errl
from benchmark import launch, report
from preference_rl import open_run
from preference_rl.commands import RunError
from preference_rl.runs import load_script
from tools import evaluate, watch

ROOT = Path(errl.__file__).parent
CHANGES = {
    'algorithm = "errl"': 'algorithm = "deeper"',
    "    eta: float": "    extra_width: int = 24  # of a third layer\n    eta: float",
    "[128 * frames, 128, 128]": "[128 * frames, 128, 128, args.extra_width]",
    "        stack_num=1,\n": "        stack_num=1,\n        frame_skip=2,\n        full_action_space=True,\n",
}


def fork(path="deeper.py"):
    source = Path(errl.__file__).read_text()
    for old, new in CHANGES.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    Path(path).write_text(source)


@pytest.mark.slow
def test_a_fork_is_launched_reported_evaluated_and_filmed_with_no_further_flag():
    fork()
    judge_file("1")
    flags = "--num-envs 16 --max-episode-steps 32 --label-budget 5 --judge judge.py:judge --extra-width 16"
    words = ["--commands", f"python deeper.py {flags}", "--seeds", "1", "--total-timesteps", "1024"]
    subprocess.run([sys.executable, launch.__file__, *words], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    (run,) = Path("runs/sweeps").glob("Pong*")
    config = json.loads((run / "config.json").read_text())
    assert (config["frame_skip"], config["action_set"]) == (2, "full")
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    evaluate.main(run, games=2, max_episode_steps=10)
    watch.main(run, game=1, out=Path("game.mp4"))
    report.main([run], Path("out"), fresh=True)
    name = "deeper max-episode-steps=32 num-envs=16 judge=judge.py:judge label-budget=5 extra-width=16, 0.001024M"
    assert f"| {name} | 0.0 | 10 |" in Path("out.md").read_text()
    assert len(list(av.open("game.mp4").decode())) == 33 and lines("games", run)[0]["num_actions"] == 18
    opened = open_run(run)
    console = watch.consoles.of(game := opened.game(1))
    corrections = console.corrections
    assert len(game.screens[:]) == 33 and console.corrections == corrections  # so at the fork's frame skip


def test_code_that_came_in_a_runs_folder_runs_only_if_it_is_asked_for(toy, monkeypatch):
    fork()
    with open("deeper.py", "a") as file:
        file.write(f"open({str(Path('ran').resolve())!r}, 'w')\n")
    script = load_script(Path("deeper.py"))
    script.train(script.Args(run_dir="run", num_envs=2, total_timesteps=1))
    del sys.modules[script.__name__]
    shutil.move("deeper.py", "run/deeper.py")
    Path("ran").unlink()
    config = json.loads(Path("run/config.json").read_text())
    Path("run/config.json").write_text(json.dumps(config | {"script": str(Path("run/deeper.py").resolve())}))
    monkeypatch.chdir("run")
    with pytest.raises(RunError, match="if you trust the run's own copy, give --script script.py"):
        open_run(".")
    report.main([Path()], Path("out"))
    assert not Path("../ran").exists()
    assert open_run(".", script="script.py").agent.actor[-1].in_features == 24 and Path("../ran").exists()


def test_a_fork_that_has_changed_since_is_not_taken_for_the_runs_script(toy):
    fork()
    script = load_script(Path("deeper.py"))
    script.train(script.Args(run_dir="run", num_envs=2, total_timesteps=1))
    assert open_run("run").path == Path("deeper.py").resolve()
    Path("deeper.py").write_text(Path("deeper.py").read_text().replace("nn.ReLU(True))", "nn.Tanh())"))
    with pytest.raises(RunError, match="deeper.py made this run, and has changed or is gone"):
        open_run("run")


def test_the_python_examples_in_the_docs_run(toy, capsys):
    train, use = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec(train.replace("250_000", "6144"), {})
    capsys.readouterr()
    exec(use, names := {})
    assert names["actions"].shape == (8,) and float(capsys.readouterr().out) == names["run"].rate(names["game"]) != 0
    assert len(use.splitlines()) == 5
