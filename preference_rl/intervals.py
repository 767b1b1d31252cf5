"""The statistics of scores, and the sentence that says how they were got."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def mean_and_interval(values: ArrayLike) -> tuple[Any, Any]:
    """Along the first axis: the mean, and half the width of its 95% Student interval, which is nan for one value."""
    x = np.asarray(values, float)
    if len(x) < 2:
        return x[0], x[0] * np.nan
    return x.mean(0), stats.t.ppf(0.975, len(x) - 1) * x.std(0, ddof=1) / len(x) ** 0.5


def interquartile_mean(by_game: list[list[float]]) -> tuple[float, float, float]:
    """Of all runs pooled, with a 95% percentile interval from resampling each game's runs (Agarwal et al. 2021)."""

    def statistic(*samples: ArrayLike, axis: int = -1) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    if min(map(len, by_game)) < 2:
        return statistic(*by_game), np.nan, np.nan
    result = stats.bootstrap(by_game, statistic, method="percentile", rng=np.random.default_rng(0))
    return statistic(*by_game), *result.confidence_interval


def protocol(games: str, max_episode_steps: int, sticky_actions: bool) -> str:
    return (
        f"Protocol: {games}, cut at {max_episode_steps:,} steps, {'with' if sticky_actions else 'no'} sticky actions."
    )
