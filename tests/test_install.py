"""Installed away from the checkout, the commands work. Dependencies come from the current environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from toy import lines, metrics

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "-q"]
ALONE = ["--no-deps", "--no-build-isolation", "--no-index"]
FLAGS = "--env-id Breakout-v5 --num-envs 16 --max-episode-steps 32 --total-timesteps 1024 --label-budget 50".split()
ENV = os.environ | {"PYTHONPATH": "site", "LABEL_PORT": "0"}


def call(*command, **options):
    return subprocess.run(command, check=True, timeout=300, stdout=subprocess.PIPE, text=True, **options).stdout


def installed(name, *words):
    return call(f"site/bin/{name}", *words, env=ENV)


def test_every_pin_lies_in_the_packages_range_and_only_envpool_is_exact():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {
        x.name: x.specifier
        for x in map(Requirement, project["dependencies"] + project["optional-dependencies"]["tools"])
    }
    text = (ROOT / "requirements.txt").read_text() + (ROOT / "requirements-tools.txt").read_text()
    pins = dict(re.findall(r"^([\w-]+).*==(.*)", text, re.MULTILINE))
    assert pins.keys() == ranges.keys() and all(pins[name] in ranges[name] for name in pins)
    assert [name for name, allowed in ranges.items() if "==" in str(allowed)] == ["envpool"]


def test_the_readmes_first_command_installs_the_tools_that_a_finished_run_points_to():
    name = re.search(r"-r (\S+) && .venv/bin/python errl", (ROOT / "README.md").read_text())[1]
    assert {"-r requirements.txt", "av", "flask"} <= set(re.findall(r"^[^=\n]+", (ROOT / name).read_text(), re.M))


@pytest.mark.slow
def test_from_a_wheel_and_from_git_the_same_files_are_installed_and_every_command_works():
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "results", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, "copy", ignore=ignored)
    for words in "init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test":
        call("git", *words.split(), cwd="copy")
    call(*PIP, "install", *ALONE, "--no-compile", "--target", "site", f"git+{Path('copy').resolve().as_uri()}")
    call(*PIP, "wheel", *ALONE, "./copy")
    call(*PIP, "install", *ALONE, "--no-compile", "--target", "other", *Path().glob("*.whl"))
    shutil.rmtree("copy")
    from_git, from_wheel = (
        {x.relative_to(site): x.read_bytes() for x in Path(site).rglob("*.*") if "dist-info" not in str(x)}
        for site in ("site", "other")
    )
    assert from_git == from_wheel and not {"tools", "benchmark"} & set(os.listdir("site"))

    said = installed("errl-ppo-atari", "--run-dir", "errl", "--judge", "mistaken", *FLAGS)
    assert said.endswith("next: preference-rl-watch errl\n") and len(lines("labels", "errl")) == 10
    assert metrics("errl")[-1]["losses/approx_kl"] > 0
    assert "in 32 steps" in installed("preference-rl-watch", "errl")
    assert "2 fresh games" in installed("preference-rl-evaluate", "errl", "--games", "2", "--max-episode-steps", "9")
    assert "judge=mistaken" in installed("preference-rl-report", "errl")
    assert "3 runs" in installed("preference-rl-launch", "--commands", "errl-ppo-atari", "--dry-run")
    assert json.loads(installed("preference-ucb-theory", *"--instance hard --episodes 8".split()))["policies"] == 8

    words = ["site/bin/pbrl-ppo-atari", "--judge", "person", *FLAGS]
    with subprocess.Popen(words, env=ENV, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "labelling page" in line)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"class Player" in direct.open(f"{address}/player.js").read()
            assert json.load(direct.open(f"{address}/state"))["resume"].startswith("pbrl-ppo-atari --resume")
        finally:
            process.kill()
