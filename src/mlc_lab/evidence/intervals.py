"""Gaffke's interval for an accuracy, with episodes as the unit."""

from collections.abc import Sequence

import numpy as np

_TAIL = 0.025
# The interval narrows as episodes are added, and its Monte Carlo error with it, so a fixed number
# of random weights keeps that error near a few ten-thousandths.
_RANDOM_WEIGHTS = 10_000_000
_FEWEST_DRAWS, _MOST_DRAWS = 2000, 500_000
_WEIGHTS_AT_ONCE = 1_000_000


def accuracy_interval(right: Sequence[int], asked: Sequence[int]) -> tuple[float, float]:
    """The 95% interval, from the number of right answers and of queries in each episode.

    Each episode gets an exponential weight, and so does an imaginary one of average size. That
    one is all wrong for the lower end, and all right for the upper.

    >>> [round(end, 2) for end in accuracy_interval([10] * 10 + [0] * 10, [10] * 20)]
    [0.27, 0.73]
    """
    counts = np.array([right, asked], dtype=np.float64).T / np.mean(asked)
    episodes = len(counts)
    draws = min(max(_RANDOM_WEIGHTS // episodes, _FEWEST_DRAWS), _MOST_DRAWS)
    # The same weights whatever the answers, so that mending an answer never lowers an end.
    rng = np.random.default_rng(0)
    # Evenly spaced quantiles stand in for random draws of this weight, which matters most.
    imaginary = -np.log((np.arange(draws) + 0.5) / draws)
    rows = max(1, _WEIGHTS_AT_ONCE // episodes)
    shapes = ((min(rows, draws - start), episodes) for start in range(0, draws, rows))
    hits, total = np.concatenate([rng.standard_exponential(s) @ counts for s in shapes]).T
    low = np.quantile(hits / (total + imaginary), _TAIL)
    high = np.quantile((hits + imaginary) / (total + imaginary), 1 - _TAIL)
    return float(low), float(high)
