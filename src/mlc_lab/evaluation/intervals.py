"""Gaffke's interval and the sign-flip test, with episodes as the unit."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]

_TAIL = 0.025
# The interval narrows as episodes are added, and its Monte Carlo error with it, so a fixed number
# of random weights keeps that error near a few ten-thousandths.
_RANDOM_WEIGHTS = 10_000_000
_FEWEST_DRAWS, _MOST_DRAWS = 2000, 500_000
_WEIGHTS_AT_ONCE = 1_000_000
_DRAWS_FOR_A_COMPARISON = 20_000


def accuracy_interval(
    right: Sequence[float], asked: Sequence[int], seeds: Sequence[float] = ()
) -> tuple[float, float]:
    """The 95% interval, from the number of right answers and of queries in each episode.

    Each episode gets an exponential weight, and so does an imaginary one of average size. That
    one is all wrong for the lower end, and all right for the upper. Where `right` is a mean over
    seeds, `seeds` holds their accuracies.

    >>> [round(end, 2) for end in accuracy_interval([10] * 10 + [0] * 10, [10] * 20)]
    [0.27, 0.73]
    """
    draws = min(max(_RANDOM_WEIGHTS // len(asked), _FEWEST_DRAWS), _MOST_DRAWS)
    return _interval(tuple(right), tuple(asked), (tuple(seeds),), 0, draws)


def difference_interval(
    lead: Sequence[float], asked: Sequence[int], seeds: Sequence[Sequence[float]] = ()
) -> tuple[float, float]:
    """The same for one model's lead over another, which in an episode runs from -1 to 1."""
    return _interval(
        tuple(lead), tuple(asked), tuple(map(tuple, seeds)), -1, _DRAWS_FOR_A_COMPARISON
    )


def sign_flip_test(
    lead: Sequence[float], asked: Sequence[int], seeds: Sequence[Sequence[float]] = ()
) -> float:
    """The two-sided p-value of a lead, were the two models' scores in an episode exchangeable.

    >>> round(sign_flip_test([1, 2, 3], [10] * 3), 2)
    0.25
    """
    leads, draws = np.array(lead, dtype=np.float64) / sum(asked), _DRAWS_FOR_A_COMPARISON
    blocks = _weights(len(leads), draws)
    null = np.concatenate([np.where(block < np.log(2), 1.0, -1.0) @ leads for block in blocks])
    as_large = np.abs(null + _seed_noise(seeds, draws)) >= abs(leads.sum()) - 1e-12
    return float((1 + as_large.sum()) / (1 + draws))


def holm(p_values: Sequence[float]) -> list[float]:
    """
    >>> holm([0.04, 0.01, 0.5])
    [0.08, 0.03, 0.5]
    """
    corrected, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = corrected[index] = min(1.0, max(floor, (len(p_values) - rank) * p_values[index]))
    return corrected


@lru_cache(maxsize=2**10)
def _interval(
    sums: tuple[float, ...],
    asked: tuple[int, ...],
    seeds: tuple[tuple[float, ...], ...],
    least: int,
    draws: int,
) -> tuple[float, float]:
    counts = np.array([sums, asked], dtype=np.float64).T / np.mean(asked)
    # Evenly spaced quantiles stand in for random draws of this weight, which matters most.
    imaginary = -np.log((np.arange(draws) + 0.5) / draws)
    hits, total = np.concatenate([block @ counts for block in _weights(len(asked), draws)]).T
    noise = _seed_noise(seeds, draws)
    low = np.quantile((hits + least * imaginary) / (total + imaginary) + noise, _TAIL)
    high = np.quantile((hits + imaginary) / (total + imaginary) + noise, 1 - _TAIL)
    return float(max(low, least)), float(min(high, 1))


def _weights(episodes: int, draws: int) -> Iterator[Array]:
    """The same weights whatever the answers, so that mending an answer never lowers an end."""
    rows = max(1, _WEIGHTS_AT_ONCE // episodes)
    for number, start in enumerate(range(0, draws, rows)):
        size = min(rows, draws - start) * episodes
        yield _block(number, max(episodes, _WEIGHTS_AT_ONCE))[:size].reshape(-1, episodes)


@lru_cache(maxsize=_RANDOM_WEIGHTS // _WEIGHTS_AT_ONCE + 1)
def _block(number: int, size: int) -> Array:
    return np.random.default_rng([0, number]).standard_exponential(size)


def _seed_noise(models: Sequence[Sequence[float]], draws: int) -> Array:
    """How far each model's mean over seeds may be off.

    From Student's t: drawing two or three seeds with replacement would be far too sure.
    """
    rng, noise = np.random.default_rng(1), np.zeros(1)
    for seeds in models:
        if len(seeds) > 1:
            error = np.std(seeds, ddof=1) / np.sqrt(len(seeds))
            noise = noise + error * rng.standard_t(len(seeds) - 1, draws)
    return noise
