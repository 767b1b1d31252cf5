"""Each judge against the rules in the paper's Appendices B and C, and a user's own judge."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toy import judge_file

import errl_ppo_atari as errl


def parrot():
    return errl.load_judge(errl.checked(errl.Args(judge=judge_file("a"))))


def more(a, b):
    return 1 if a > b else 0 if a < b else 0.5


def normal(ra, ka, rb, kb):
    if ra != rb:
        return more(ra, rb)
    return 0.5 if ra > 0 and rb > 0 else more(ka, kb)


def aggressive(ra, ka, rb, kb):
    if ra != rb:
        return more(ra, rb)
    return more(kb, ka) if ra > 0 else more(ka, kb) if ra < 0 else 0.5


RULES = {
    "normal": normal,
    "sudden-death": normal,
    "aggressive": aggressive,
    "score": lambda ra, ka, rb, kb: more(ra, rb),
    "reward": lambda ra, ka, rb, kb: more(ra, rb),
    "ball-control": lambda ra, ka, rb, kb: more(ra, rb) if ra != rb else more(ka, kb),
    "space-invaders": lambda ra, ka, rb, kb: more(ka, kb) if ka != kb else more(ra, rb),
    "beam-rider": lambda ra, ka, rb, kb: more(ra + ka, rb + kb),
}


@pytest.mark.parametrize("name", errl.RANKS)
def test_judge_follows_the_paper(name):
    games = [SimpleNamespace(score=float(r), length=k) for r in (-21, -1, 0, 1, 21) for k in (800, 801, 5000)]
    for a, b in itertools.product(games, repeat=2):
        assert errl.load_judge(errl.Args(judge=name))(a, b) == RULES[name](a.score, a.length, b.score, b.length)


@pytest.mark.parametrize(
    "game, judge",
    [("Pong", "normal"), ("SpaceInvaders", "space-invaders"), ("BeamRider", "beam-rider"), ("Qbert", "score")],
)
def test_default_judge(game, judge):
    args = errl.checked(errl.Args(env_id=f"ALE/{game}-v5"))
    assert (args.env_id, args.judge) == (f"{game}-v5", judge)


SOURCE = """from __future__ import annotations
from dataclasses import dataclass
from neighbour import SIGN

@dataclass
class Goût:
    sign: int

def judge(a, b):
    return Goût(SIGN).sign * a > Goût(SIGN).sign * b
"""


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_judge_file_loads_as_editors_save_it(encoding, newline):
    Path("my judges").mkdir()
    Path("my judges/neighbour.py").write_text("SIGN = -1")
    Path("my judges/low-score.py").write_text(SOURCE, encoding=encoding, newline=newline)
    judge = errl.load_judge(errl.checked(errl.Args(judge="my judges/low-score.py:judge")))
    assert [judge(1, 2), judge(2, 1)] == [1, 0]


@pytest.mark.parametrize("verdict, read", [(True, 1), (np.False_, 0), (np.float32(0.5), 0.5), (None, None)])
def test_verdicts_of_any_number_type(verdict, read):
    assert parrot()(verdict, None) == read


@pytest.mark.parametrize("verdict", [-1, 2, 0.7, float("nan"), "1", [1], np.ones(2)])
def test_nonsense_is_refused(verdict):
    with pytest.raises(errl.RunError, match="the judge returned"):
        parrot()(verdict, None)
