import numpy as np


def rest(game):
    return np.mean(game.actions == 0)  # action 0 does nothing


def judge(a, b):  # 1: a is better; 0: b is; 0.5: a draw; None: cannot say
    return 0.5 if rest(a) == rest(b) else float(rest(a) > rest(b))
