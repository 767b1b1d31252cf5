"""Each imperfect teacher errs in its own way, at the stated rate, whatever the scale of the scores."""

import numpy as np
import pytest
from toy import lines, metrics

import errl_ppo_atari as errl
from preference_rl.games import Game
from tools import teachers


def game(*rewards):
    return Game(float(sum(rewards)), len(rewards), np.array(rewards, float), None, False, "", 0, 1, None, 0)


def answers(teacher, scale=1, shift=0, count=1500):
    teacher.prepare(errl.Args(env_id="Breakout-v5"))
    scores = np.random.default_rng(0).random((count, 2))
    verdicts = [teacher(game(a), game(b)) for a, b in scores * scale + shift]
    return scores, np.array(verdicts, float)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stochastic", "mistaken", "skipping", "indifferent"])
def test_one_answer_in_ten_differs_and_the_log_counts_them(name):
    teacher = getattr(teachers, name)
    scores, verdicts = answers(teacher)
    differs = verdicts != (scores[:, 0] > scores[:, 1])
    assert teacher.metrics["judge/differs_from_rule"] == differs.mean() == pytest.approx(0.1, abs=0.025)
    assert np.array_equal(verdicts, answers(teacher, scale=1000, shift=-5000)[1], equal_nan=True)
    gap, best = np.ptp(scores[differs], axis=1).mean(), scores[differs].max(1).mean()
    if name == "skipping":
        assert np.isnan(verdicts[differs]).all() and best < 0.3
    elif name == "indifferent":
        assert (verdicts[differs] == 0.5).all() and gap < 0.06
    else:  # two uniform scores lie a third apart on average
        assert set(verdicts) == {0, 1} and (gap < 0.13 if name == "stochastic" else gap > 0.28)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stochastic", "mistaken", "skipping", "indifferent"])
@pytest.mark.parametrize("chances", [[0.5, 0.5, 0], [0.15, 0.8, 0.05]])
def test_on_clips_too_one_preference_in_ten_differs_and_a_draw_stays_a_draw(name, chances):
    teacher = getattr(teachers, name)
    teacher.prepare(errl.Args())
    scores = np.random.default_rng(0).choice([-1, 0, 1], (2500, 2), p=chances)
    verdicts = np.array([teacher(game(a), game(b)) for a, b in scores], float)
    decided = scores[:, 0] != scores[:, 1]
    differs = (verdicts != (scores[:, 0] > scores[:, 1]))[decided].mean()
    assert teacher.metrics["judge/differs_from_rule"] == differs == pytest.approx(0.1, abs=0.035)
    assert (verdicts[~decided] == 0.5).all()


@pytest.mark.parametrize("length", [25, 5000])
def test_the_myopic_teacher_prefers_one_late_point_to_ten_early_ones(length):
    teachers.myopic.prepare(errl.Args())
    early, late = game(10, *[0] * (length - 1)), game(*[0] * (length - 1), 1)
    assert teachers.myopic(early, late) == 0 and teachers.myopic(late, late) == 0.5
    assert teachers.myopic.metrics == {"judge/differs_from_rule": 1}


def test_the_true_rule_is_the_papers_for_the_game_or_the_users_own():
    long, rich = game(0, 0, 1), game(9)
    for teacher, env_id, verdict in [
        (teachers.Teacher(), "SpaceInvaders-v5", 1),
        (teachers.Teacher(), "Pong-v5", 0),
        (teachers.Teacher(rule=lambda a, b: None, mistake=1), "Pong-v5", None),
    ]:
        teacher.prepare(errl.Args(env_id=env_id))
        assert teacher(long, rich) == verdict


def test_a_run_logs_how_often_its_teacher_erred(toy):
    errl.train(toy(judge="mistaken", label_budget=150))
    score = {line["game"]: line["score"] for line in lines("games")}
    wrong = [
        abs(x["verdict"] - (score[x["a"]] > score[x["b"]])) == 1
        for x in lines("labels")
        if score[x["a"]] != score[x["b"]]
    ]
    assert 0 < np.mean(wrong) == pytest.approx(metrics()[-1]["judge/differs_from_rule"])
