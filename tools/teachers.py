"""B-Pref's imperfect teachers (Lee et al. 2021), as judges of whole games or clips.

    python errl_ppo_atari.py --label-budget 1000 --judge tools/teachers.py:mistaken

B-Pref sets its thresholds in units of reward, which mean nothing across games, or where scores are negative. Here they
are in units of standing: the share of the latest games shown that a game beats under the true rule.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from errl_ppo_atari import PAPER_JUDGES, Game, load_judge


@dataclass
class Teacher:
    rule: Callable | None = None  # the true preference; by default the paper's for the game
    beta: float = math.inf  # a wins with probability sigmoid(beta * the gap in standing)
    mistake: float = 0  # the chance that an answer is flipped
    skip: float = 0  # no answer if both standings are below this
    equal: float = 0  # a draw if the gap in standing is below this
    memory: float = 1  # the weight of a game's first reward, where its last has 1

    def prepare(self, args: Any) -> None:
        self.truth = self.rule or load_judge(replace(args, judge=PAPER_JUDGES.get(args.env_id, "score")))
        self.rng = np.random.default_rng([args.seed, 1, 1])
        self.shown: deque[Game] = deque(maxlen=100)
        self.asked = self.differed = 0

    @property
    def metrics(self) -> dict[str, float]:
        return {"judge/differs_from_rule": self.differed / self.asked} if self.asked else {}

    def standing(self, game: Game) -> float:
        verdicts = [self.truth(game, other) for other in self.shown]
        return sum(0.5 if verdict is None else verdict for verdict in verdicts) / len(verdicts)

    def recalled(self, game: Game) -> Game:
        weights = self.memory ** np.linspace(1, 0, game.length)
        rewards = game.rewards * weights / weights.mean()
        return replace(game, rewards=rewards, score=float(rewards.sum()))

    def answer(self, a: Game, b: Game) -> float | None:
        """In B-Pref's order: skip, draw, discount, choose, flip."""
        if self.skip or self.equal or self.beta < math.inf:
            self.shown += [a, b]
            of_a, of_b = self.standing(a), self.standing(b)
            if max(of_a, of_b) < self.skip:
                return None
            if abs(of_a - of_b) < self.equal:
                return 0.5
        if self.beta < math.inf:
            verdict: float | None = float(self.rng.logistic() < self.beta * (of_a - of_b))
        else:
            verdict = self.truth(self.recalled(a), self.recalled(b)) if self.memory < 1 else self.truth(a, b)
        return 1 - verdict if verdict is not None and self.rng.random() < self.mistake else verdict

    def __call__(self, a: Game, b: Game) -> float | None:
        verdict = self.answer(a, b)
        self.asked += 1
        self.differed += bool(verdict != self.truth(a, b))
        return verdict


# Among games of distinct merit, each of the first four departs from the rule about one time in ten.
stochastic = Teacher(beta=12)
mistaken = Teacher(mistake=0.1)
skipping = Teacher(skip=0.32)
indifferent = Teacher(equal=0.055)
myopic = Teacher(memory=0.9**49)  # B-Pref's 0.9 a step over 50 steps, stretched over the game
