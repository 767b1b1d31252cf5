"""The docs name only what exists, and stay short."""

import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl
import preference_ucb_theory as theory
from benchmark.baselines import ppo_atari as ppo
from benchmark.baselines import rrd_ppo_atari as rrd
from preference_rl.theory import eluder

ROOT = Path(errl.__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCES = [
    path for glob in ("*.py", "preference_rl/**/*.py", "tools/*.py", "benchmark/**/*.py") for path in ROOT.glob(glob)
]
SCRIPTS = {Path(script.__file__).name: script for script in (errl, pbrl, theory, ppo, rrd)}
MODULES = {"errl.md": [errl], "pbrl.md": [pbrl], "baselines.md": [rrd], "theory.md": [theory, eluder]}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def flags_of(path):
    """A script's settings, or the parameters of a tool's `main` or `Args`."""
    if path.name in SCRIPTS:
        names = [field.name for field in fields(SCRIPTS[path.name].Args)]
    else:
        top = {getattr(node, "name", None): node for node in ast.parse(path.read_text()).body}
        names = [x.arg for x in top["main"].args.args] if "main" in top else []
        names += [x.target.id for x in top["Args"].body if isinstance(x, ast.AnnAssign)] if "Args" in top else []
    return {"help", *names, *(f"no_{name}" for name in names)}


def flags_in(text):
    return {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--([a-z][\w-]*)", text)}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_flag_exists(page):
    assert flags_in(page.read_text()) <= set().union(*map(flags_of, SOURCES))


@each_page
def test_every_command_names_a_file_that_takes_its_flags(page):
    for name, rest in re.findall(r"python ([\w/]+\.py)([^`#\n]*)", page.read_text()):
        assert flags_in(re.sub(r'"[^"]*"', "", rest)) <= flags_of(ROOT / name)


@pytest.mark.parametrize("name", MODULES)
def test_every_function_in_a_table_of_equations_exists(name):
    table = (ROOT / "docs" / name).read_text().split("## From equation to function\n\n")[1].split("\n\n")[0]
    functions = [x for row in table.splitlines() for x in re.findall(r"`([\w.]+)`", row.split("|")[2])]
    assert len(functions) >= 3
    for function in functions:
        owner, _, method = function.partition(".")
        found = [getattr(module, owner) for module in MODULES[name] if hasattr(module, owner)]
        assert found and (not method or hasattr(found[0], method)), function


@pytest.mark.parametrize("name", ["errl.md", "pbrl.md", "running.md"])
def test_every_default_is_the_scripts(name):
    script = MODULES.get(name, [errl])[0]
    cells = re.findall(r"(?m)^\| (`--.*?) \|", (ROOT / "docs" / name).read_text().split("| Why |")[1].split("\n\n")[0])
    assert len(cells) >= 3
    assert script.parse_args(re.sub("[`,]", "", " ".join(cells)).split(), script.Args) == script.Args()


@each_page
def test_every_other_name_is_in_the_source(page):
    """Metrics, fields, constants and environment variables."""
    source = "".join(path.read_text() for path in [*SOURCES, *ROOT.glob("benchmark/*.sh")])
    names = re.findall(r"`((?:elo|reward|losses|charts|judge)/\w+|\w+)(?:\(\w*\))?`", page.read_text())
    assert [name for name in names if not re.search(rf"\b{name}\b", source)] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_and_sweep_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
    assert all(any(ROOT.glob(f"benchmark/**/{name}")) for name in re.findall(r"\w+\.sh\b", page.read_text()))


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 9000
