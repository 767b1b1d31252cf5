from types import SimpleNamespace

import numpy as np

from benchmark import tastes


def game(actions, paddle):
    ram = np.zeros((len(actions) + 1, 128), "u1")
    ram[1:, 51] = paddle
    return SimpleNamespace(actions=np.array(actions), ram=ram, length=len(actions))


def test_habits_count_steps_and_not_games():
    games = [game([0, 0], [38, 63]), game([0, 1, 2, 3, 4, 5], [64, 100, 203, 203, 203, 203])]
    assert tastes.habits(games) == "at rest 37.5%, high 25.0%, 4 steps"
    assert tastes.short(*games) and tastes.long(*games[::-1])
    assert not tastes.long(*games) and not tastes.short(games[0], games[0])
