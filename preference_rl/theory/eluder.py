"""The Eluder dimension of a finite class, which bounds PbOP's regret."""

from typing import Any

import numpy as np


def eluder_dimension(values: np.ndarray, alpha: float, budget: int = 10**9) -> tuple[int, bool]:
    """The longest sequence of inputs in which each is epsilon-independent of those before, for one epsilon >= alpha.

    An input is independent if two functions within epsilon of each other so far differ on it by more. It is enough
    to try an epsilon just under each difference. Returns the longest found, and whether the search was complete.
    """
    first, second = np.triu_indices(len(values), 1)
    gaps = np.unique(np.square(values[first] - values[second]).round(12).T, axis=0)  # input, pair of functions
    longest = 0

    def extend(rows: np.ndarray, so_far: np.ndarray, length: int, level: float, seen: set[bytes]) -> None:
        nonlocal longest, budget
        longest, budget = max(longest, length), budget - rows.size - 5000  # work, in entries read
        witness = (rows >= level) & (so_far < level)
        rows, pairs = rows[witness.any(1)], witness.any(0)
        totals = np.where(pairs & (so_far + rows < level), so_far + rows, level).round(12)
        left = (totals < level).sum(1)  # a pair can be the witness only once
        for i in np.argsort(-left, kind="stable"):
            if budget < 0 or length + min(len(rows), 1 + left[i]) <= longest:
                return
            if (key := totals[i].tobytes() + length.to_bytes(2)) not in seen:
                seen.add(key)
                extend(rows, totals[i], length + 1, level, seen)

    for level in np.unique(gaps[gaps > alpha**2])[::-1]:
        if budget >= 0:
            extend(gaps, np.zeros(len(first)), 0, level, set())
    return longest, budget >= 0


def dimensions(preference: Any, transition: Any, alpha: float) -> dict[str, int | bool]:
    found: dict[str, int | bool] = {}
    for name, model in ("preference", preference), ("transition", transition):
        found[f"{name}_eluder_dimension"], found[f"{name}_eluder_is_exact"] = eluder_dimension(model.values, alpha)
    return found
