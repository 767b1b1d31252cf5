"""B-Pref's imperfect teachers (Lee et al. 2021), as judges of whole games or clips.

    python errl_ppo_atari.py --label-budget 1000 --judge mistaken

B-Pref sets its thresholds in units of reward, which mean nothing across games, or where scores are negative. Here they
are in units of standing: the share of the latest games shown that a game beats under the true rule. Where many games
are equal, as clips are, standings bunch. So each question is ranked among the latest ones, and gets the standings that
a question of its rank has among games of distinct merit. A teacher then errs as often on any games.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from preference_rl.games import Game
from preference_rl.runs import SCRIPTS, load_script


@dataclass
class Teacher:
    rule: Callable | None = None  # the true preference; by default the paper's for the game
    beta: float = math.inf  # the better game wins with probability sigmoid(beta * the gap in standing)
    mistake: float = 0  # the chance that an answer is flipped
    skip: float = 0  # no answer if both standings are below this
    equal: float = 0  # a draw if the gap in standing is below this
    memory: float = 1  # the weight of a game's first reward, where its last has 1

    def prepare(self, args: Any) -> None:
        errl = load_script(SCRIPTS["errl"])
        self.rule_used = self.rule or errl.load_judge(replace(args, judge=errl.PAPER_JUDGES.get(args.env_id, "score")))
        self.rng = np.random.default_rng([args.seed, 1, 1])
        self.shown: deque[Game] = deque(maxlen=100)  # the pairs of the latest questions that had a right answer
        self.beats = np.zeros((0, 0))  # the rule's verdicts among them
        self.counted = self.differed = 0

    @property
    def metrics(self) -> dict[str, float]:
        return {"judge/differs_from_rule": self.differed / self.counted} if self.counted else {}

    def truth(self, a: Game, b: Game) -> float | None:
        verdict = self.rule_used(a, b)
        if isinstance(verdict, bool | np.bool_):  # the same answer both ways round is a draw
            return (1 + float(verdict) - float(self.rule_used(b, a))) / 2
        return verdict

    def show(self, game: Game) -> None:
        self.shown.append(game)
        verdicts = np.nan_to_num(np.array([self.truth(game, other) for other in self.shown], float), nan=0.5)
        self.beats = np.pad(self.beats, (0, 1))[-100:, -100:]
        self.beats[:, -1] = 1 - verdicts
        self.beats[-1] = verdicts

    def recalled(self, game: Game) -> Game:
        weights = self.memory ** np.linspace(1, 0, game.length)
        rewards = game.rewards * weights / weights.mean()
        return replace(game, rewards=rewards, score=float(rewards.sum()))

    def spread_standings(self, a: Game, b: Game) -> tuple[float, float]:
        """The gap, and the higher of the two. Of two uniform standings, those are 1 - sqrt(1 - rank) and sqrt(rank)."""
        self.show(a)
        self.show(b)
        standings = self.beats.sum(1).reshape(-1, 2)
        questions = np.c_[np.ptp(standings, 1), standings.max(1)]
        below, equal = (questions < questions[-1]).sum(0), (questions == questions[-1]).sum(0)
        gap_rank, best_rank = (below + self.rng.random(2) * equal) / len(questions)
        return 1 - math.sqrt(1 - gap_rank), math.sqrt(best_rank)

    def answer(self, a: Game, b: Game, truth: float | None) -> float | None:
        """In B-Pref's order: skip, draw, discount, choose, flip. What the rule calls a draw has no wrong side."""
        verdict = self.truth(self.recalled(a), self.recalled(b)) if self.memory < 1 else truth
        if verdict is None or verdict == 0.5:
            return verdict
        if self.skip or self.equal or self.beta < math.inf:
            gap, best = self.spread_standings(a, b)
            if best < self.skip:
                return None
            if gap < self.equal:
                return 0.5
            if self.rng.logistic() > self.beta * gap:
                verdict = 1 - verdict
        return 1 - verdict if self.rng.random() < self.mistake else verdict

    def __call__(self, a: Game, b: Game) -> float | None:
        truth = self.truth(a, b)
        verdict = self.answer(a, b, truth)
        if truth in (0, 1) or verdict != truth:
            self.counted += 1
            self.differed += verdict != truth
        return verdict


# Where the rule has a preference, each of the first four departs from it about one time in ten.
stochastic = Teacher(beta=12)
mistaken = Teacher(mistake=0.1)
skipping = Teacher(skip=0.32)
indifferent = Teacher(equal=0.055)
myopic = Teacher(memory=0.9**49)  # B-Pref's 0.9 a step over 50 steps, stretched over the game
