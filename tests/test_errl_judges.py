"""Each judge against the rules in the paper's Appendices B and C, and a user's own judge."""

import itertools
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from toy import by, checkpoint, lines, metrics, recent, resume, same, verdicts_learned

import errl_ppo_atari as errl
import pbrl_ppo_atari as pbrl


@pytest.fixture
def games(toy):
    """Two of the toy game that differ in score, and a loader of judges for them."""
    run = errl.Run(toy())
    played = sorted((x.game for x in run.play().stretches if x.over), key=lambda game: game.score)

    def load(judge):
        if callable(judge):
            loaded = errl.load_judge(errl.Args(), judge)
        else:
            loaded = errl.load_judge(errl.checked(errl.Args(judge=judge)))
        loaded.envs = run.envs
        return loaded

    return played[0], played[-1], load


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
    return Goût(SIGN).sign * a.score > Goût(SIGN).sign * b.score
"""


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_judge_file_loads_as_editors_save_it(games, encoding, newline):
    Path("my judges").mkdir()
    Path("my judges/neighbour.py").write_text("SIGN = -1")
    Path("my judges/low-score.py").write_text(SOURCE, encoding=encoding, newline=newline)
    low, high, load = games
    judge = load("my judges/low-score.py:judge")
    assert [judge(low, high), judge(high, low)] == [1, 0]


@pytest.mark.parametrize("verdict, read", [(1, 1), (np.int8(0), 0), (np.float32(0.5), 0.5), (None, None)])
def test_verdicts_of_any_number_type(games, verdict, read):
    a, b, load = games
    assert load(lambda a, b: verdict)(a, b) == read


@pytest.mark.parametrize("verdict", [-1, 2, 0.7, float("nan"), "1", [1], np.ones(2)])
def test_nonsense_is_refused(games, verdict):
    a, b, load = games
    with pytest.raises(errl.RunError, match="the judge returned"):
        load(lambda a, b: verdict)(a, b)


@pytest.mark.parametrize("compare", [lambda x, y: x > y, lambda x, y: x >= y, np.greater])
def test_a_judge_that_says_true_or_false_draws_equal_games(games, compare):
    low, high, load = games
    judge = load(lambda a, b: compare(a.score, b.score))
    assert [judge(high, low), judge(low, high), judge(low, low)] == [1, 0, 0.5]


@pytest.mark.parametrize(
    "fault, cause", [("helper(a)", "line 3: IndexError"), ("sys.exit()", "line 5: it called sys.exit")]
)
def test_a_judges_fault_is_a_failure_that_names_its_file_and_line(games, fault, cause):
    Path("judge.py").write_text(f"import sys\ndef helper(a):\n    return a.rewards[99]\ndef judge(a, b):\n    {fault}")
    a, b, load = games
    with pytest.raises(errl.RunError, match=f"judge.py, {cause}"):
        load("judge.py:judge")(a, b)


def test_a_judges_numpy_metrics_are_logged_a_nan_is_left_out_and_an_array_is_named(toy):
    def judge(a, b):
        return 1

    judge.metrics = {"judge/points": np.float32(2.5), "judge/none": np.nan, "global_step": -1}
    errl.train(toy(total_timesteps=512), judge)
    assert metrics()[-1].items() >= {"judge/points": 2.5, "global_step": 512}.items()
    assert "judge/none" not in metrics()[-1]
    judge.metrics = {"judge/points": np.ones(2)}
    with pytest.raises(errl.RunError, match="metrics must map names to single numbers"):
        errl.train(toy(run_dir="other"), judge)


@pytest.mark.slow
@pytest.mark.parametrize("script, budget", [(errl, None), (errl, 60), (pbrl, 60)])
def test_nothing_that_a_judge_does_to_its_games_or_settings_reaches_the_run(toy, script, budget):
    plain = by(lambda game: game.score)

    def vandal(a, b):
        verdict = plain(a, b)
        for game in a, b:
            assert not hasattr(game, "merit")
            game.merit = game.score = game.length = 7
            for array in game.actions, game.rewards, game.inputs, game.ram, game.lives:
                array[:] = 1
        return verdict

    vandal.prepare = lambda args: setattr(args, "gamma", 0)
    for run_dir, judge in ("plain", plain), ("vandal", vandal):
        script.train(toy(script, run_dir=run_dir, label_budget=budget, total_timesteps=2048), judge)
    assert same(checkpoint("plain") | {"seconds": 0}, checkpoint("vandal") | {"seconds": 0})
    assert budget is None or lines("games", "plain") == lines("games", "vandal")


@pytest.mark.slow
@pytest.mark.parametrize("script", [errl, pbrl])
def test_a_function_that_reads_ram_teaches_and_a_resume_must_name_a_judge(toy, script):
    def misses(a, b):
        assert a.ram.shape == (a.length + 1, 128) and a.lives.shape == (a.length + 1,)
        return by(lambda game: game.ram[-1, 2] - game.ram[0, 2])(a, b)

    script.train(toy(script, total_timesteps=8192), misses)
    assert recent("score") < -4
    with pytest.raises(script.RunError, match="judge was the function misses: pass it to train"):
        resume(script, "--total-timesteps", "9000")


def test_functions_that_differ_in_what_is_bound_into_them_are_different_judges():
    def digest(judge):
        errl.load_judge(args := errl.Args(), judge)
        return args.judge_hash

    def scaled(sign):
        return by(lambda game: sign * game.score)

    judges = scaled(1), scaled(1), scaled(-1), partial(more, b=1), partial(more, b=2)
    assert [digest(judge) for judge in judges].count(digest(scaled(1))) == 2 and len(set(map(digest, judges))) == 4


class Slow:
    """Takes a round at once, answers it backwards, and fails after `lasts` answers."""

    def __init__(self, lasts):
        self.lasts, self.rounds, self.answered = lasts, [], []

    def many(self, pairs):
        self.rounds.append(len(pairs))
        for index, (a, b) in reversed(list(enumerate(pairs))):
            assert len(lines("labels") if self.answered else []) == len(self.answered)  # each is on disk already
            if len(self.answered) == self.lasts:
                self.lasts = None
                raise TimeoutError("the model is busy")
            self.answered.append(frozenset([a.key, b.key]))
            yield index, by(lambda game: game.score)(a, b)


@pytest.mark.parametrize("script, first_round", [(errl, 24), (pbrl, 11)])
def test_a_slow_judge_takes_whole_rounds_in_any_order_and_never_sees_a_pair_twice(toy, script, first_round):
    judge = Slow(lasts=4)
    with pytest.raises(script.RunError, match="the model is busy"):
        script.train(toy(script, label_budget=120), judge)
    script.train(toy(script, label_budget=120, resume=True), judge)
    assert judge.rounds[:2] == [first_round, first_round - 4] and len(set(judge.answered)) == len(judge.answered)
    assert sorted(line["question"] for line in lines("labels")) == list(range(1, len(judge.answered) + 1))
    score = {line["game"]: line["score"] for line in lines("games")}
    assert verdicts_learned() == [more(score[x["a"]], score[x["b"]]) for x in lines("labels")]


@pytest.mark.slow
def test_with_large_rounds_earlier_games_still_never_meet_twice(toy):
    errl.train(toy(label_budget=2400, round_size=120, total_timesteps=10_240, update_epochs=1, rating_passes=1))
    assert len({frozenset([x["a"], x["b"]]) for x in lines("labels")}) == len(lines("labels")) > 2000


@pytest.mark.parametrize(
    "many, cause",
    [(lambda pairs: [], "pairs unanswered"), (lambda pairs: [(0, 1), (0, 1)], "not the index of an unanswered pair")],
)
def test_a_round_that_is_answered_wrongly_is_named(toy, many, cause):
    with pytest.raises(errl.RunError, match=cause):
        errl.train(toy(label_budget=20), SimpleNamespace(many=many))
