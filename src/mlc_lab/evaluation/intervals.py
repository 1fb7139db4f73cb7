"""Gaffke's interval and the test that goes with it, with episodes as the unit.

docs/reference/scoring.md describes the method.
"""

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
_MOST_WEIGHED_APART = 1000


def accuracy_interval(
    right: Sequence[float],
    asked: Sequence[float],
    seeds: Sequence[float] = (),
    of_templates: bool = False,
) -> tuple[float, float]:
    """The 95% interval, from the number of right answers and of queries in each episode.

    Each episode gets an exponential weight, and so does an imaginary one, which is all wrong for
    the lower end and all right for the upper. Its size is the average, or the largest less the
    average if that is more. Where `right` is a mean over seeds, `seeds` holds their accuracies.

    `of_templates` is for the templates of a fixed split. Any sample of its items would have the
    largest, so the imaginary one has the size that an item's own template has on average.

    >>> [round(end, 2) for end in accuracy_interval([10] * 10 + [0] * 10, [10] * 20)]
    [0.27, 0.73]
    """
    draws = min(max(_RANDOM_WEIGHTS // len(asked), _FEWEST_DRAWS), _MOST_DRAWS)
    return _interval(tuple(right), tuple(asked), (tuple(seeds),), 0, draws, of_templates)


def difference_interval(
    lead: Sequence[float], asked: Sequence[int], seeds: Sequence[Sequence[float]] = ()
) -> tuple[float, float]:
    """The same for one model's lead over another, which in an episode runs from -1 to 1."""
    return _interval(
        tuple(lead), tuple(asked), tuple(map(tuple, seeds)), -1, _DRAWS_FOR_A_COMPARISON
    )


def difference_test(
    lead: Sequence[float],
    asked: Sequence[int],
    seeds: Sequence[Sequence[float]] = (),
    of_templates: bool = False,
) -> tuple[float, float, float]:
    """`difference_interval`, and the two-sided p-value: the level at which it would just reach 0.

    >>> round(difference_test([10, 10, 10], [10] * 3)[2], 1)  # Three wins of three.
    0.3
    """
    lows, highs = _ends(lead, asked, seeds, -1, _DRAWS_FOR_A_COMPARISON, of_templates)
    past_zero = min((lows <= 0).sum(), (highs >= 0).sum())
    p_value = min(1.0, 2 * float(1 + past_zero) / (1 + _DRAWS_FOR_A_COMPARISON))
    return *_quantiles(lows, highs, -1), p_value


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for the number of tests, by Holm's step-down method.

    >>> holm([0.04, 0.01, 0.5])
    [0.08, 0.03, 0.5]
    """
    corrected, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = corrected[index] = min(1.0, max(floor, (len(p_values) - rank) * p_values[index]))
    return corrected


@lru_cache(maxsize=2**12)
def _interval(
    sums: tuple[float, ...],
    asked: tuple[float, ...],
    seeds: tuple[tuple[float, ...], ...],
    least: int,
    draws: int,
    of_templates: bool = False,
) -> tuple[float, float]:
    return _quantiles(*_ends(sums, asked, seeds, least, draws, of_templates), least)


def _quantiles(lows: Array, highs: Array, least: int) -> tuple[float, float]:
    return float(max(np.quantile(lows, _TAIL), least)), float(min(np.quantile(highs, 1 - _TAIL), 1))


def _ends(
    sums: Sequence[float],
    asked: Sequence[float],
    seeds: Sequence[Sequence[float]],
    least: int,
    draws: int,
    of_templates: bool,
) -> tuple[Array, Array]:
    """Draws of the weighted mean, with the imaginary episode at its worst and at its best."""
    counts = np.array([sums, asked], dtype=np.float64).T / np.mean(asked)
    # An accuracy is a ratio, and an episode that the sample missed may be as large as its largest.
    size = np.square(counts[:, 1]).mean() if of_templates else max(1, counts[:, 1].max() - 1)
    imaginary = _imaginary_weights(draws) * size
    hits, total = _weighted_sums(counts, draws).T
    noise = _seed_noise(seeds, draws)
    total += imaginary
    return (hits + least * imaginary) / total + noise, (hits + imaginary) / total + noise


def _weighted_sums(counts: Array, draws: int) -> Array:
    if len(counts) <= _MOST_WEIGHED_APART:
        return np.concatenate([block @ counts for block in _weights(len(counts), draws)])
    # The exponential weights of equal episodes add up to one gamma weight.
    kinds, sizes = np.unique(counts, axis=0, return_counts=True)
    rng, rows = np.random.default_rng(2), max(1, _WEIGHTS_AT_ONCE // len(kinds))
    shapes = ((min(rows, draws - start), len(kinds)) for start in range(0, draws, rows))
    return np.concatenate([rng.standard_gamma(sizes, shape) @ kinds for shape in shapes])


@lru_cache(maxsize=4)
def _imaginary_weights(draws: int) -> Array:
    """Evenly spaced quantiles stand in for random draws of this weight, which matters most."""
    return -np.log((np.arange(draws) + 0.5) / draws)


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
