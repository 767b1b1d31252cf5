def height(game):
    return -game.ram[:, 51].mean()  # byte 51 is the agent's paddle, from 38 at the top to 203 at the bottom


def judge(a, b):  # 1: a is better; 0: b is; 0.5: a draw; None: cannot say
    return 0.5 if height(a) == height(b) else float(height(a) > height(b))
