"""Installed away from the checkout, the console commands train. Dependencies come from the current environment."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from toy import metrics

ROOT = Path(__file__).parent.parent


def call(*command, **options):
    subprocess.run(command, check=True, timeout=300, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_commands_train(source):
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    pip, alone = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        call(*pip, "wheel", *alone, "./copy")
        (package,) = Path().glob("*.whl")
    else:
        for words in "init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test":
            call("git", *words.split(), cwd="copy")
        package = f"git+{Path('copy').resolve().as_uri()}"
    call(*pip, "install", *alone, "--target", "site", package)
    shutil.rmtree("copy")
    (metadata,) = Path("site").glob("*.dist-info/METADATA")
    assert all(
        f"Requires-Dist: {pin}" in metadata.read_text() for pin in (ROOT / "requirements.txt").read_text().split()
    )

    env = os.environ | {"PYTHONPATH": "site"}
    flags = "--env-id Breakout-v5 --num-envs 8 --max-episode-steps 128 --total-timesteps 2048 --label-budget 100"
    for method in "errl", "pbrl":
        call(f"site/bin/{method}-ppo-atari", "--run-dir", method, *flags.split(), env=env)
        assert Path(method, "labels.jsonl").exists()  # so the package was installed too
        assert metrics(method)[-1]["global_step"] == 2048 and metrics(method)[-1]["losses/approx_kl"] > 0
    call("site/bin/preference-ucb-theory", *"--run-dir theory --instance doors --episodes 200".split(), env=env)
    assert json.loads(Path("theory/summary.json").read_text())["median_regret"] < 40
