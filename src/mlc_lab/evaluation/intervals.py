"""Gaffke's interval and the test that goes with it, with episodes as the unit.

docs/reference/scoring.md describes the method.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from math import nan
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

Array: TypeAlias = NDArray[np.float64]

_TAIL = 0.025
# The interval narrows as episodes are added, and its Monte Carlo error with it, so a fixed number
# of random weights keeps that error near a few ten-thousandths.
_RANDOM_WEIGHTS = 10_000_000
_FEWEST_DRAWS, _MOST_DRAWS = 2000, 500_000
_WEIGHTS_AT_ONCE, _SUMS_AT_ONCE = 1_000_000, 10_000_000
_PIECES_OF_A_BLOCK = 64
"""Products this small stay in the processor's cache."""
_MOST_REMEMBERED, _THINNING = 20_000, 100
_DRAWS_FOR_A_COMPARISON = 20_000
_MOST_WEIGHED_APART = 1000
_THREADS = ThreadpoolController()


class Sums(NamedTuple):
    """What an interval is computed from."""

    sums: tuple[float, ...]
    """In each episode, the right answers, or one model's lead over another."""
    asked: tuple[float, ...]
    seeds: tuple[tuple[float, ...], ...] = ()
    """For each model whose sums are a mean over seeds, the accuracies of those."""
    of_templates: bool = False
    """Whether the units are a fixed split's templates. Any sample of its items would have the
    largest, so the imaginary one has the size that an item's own template has on average.
    """


Estimate: TypeAlias = tuple[float, float, float]
"""The ends of the 95% interval, and for a lead the level at which it would just reach 0."""
_remembered: dict[tuple[Sums, bool], Estimate] = {}


def accuracy_interval(right: Sequence[float], asked: Sequence[float]) -> tuple[float, float]:
    """Give the 95% interval, from the number of right answers and of queries in each episode.

    >>> [round(end, 2) for end in accuracy_interval([10] * 10 + [0] * 10, [10] * 20)]
    [0.27, 0.73]
    """
    return estimates([Sums((*right,), (*asked,))])[0][:2]


def difference_test(
    lead: Sequence[float], asked: Sequence[int], seeds: Sequence[Sequence[float]] = ()
) -> Estimate:
    """Give the interval of one model's lead over another, and its two-sided p-value.

    >>> round(difference_test([10, 10, 10], [10] * 3)[2], 1)  # Three wins of three.
    0.3
    """
    return estimates([Sums((*lead,), (*asked,), (*map(tuple, seeds),))], are_leads=True)[0]


def estimates(wanted: Sequence[Sums], *, are_leads: bool = False) -> list[Estimate]:
    """Compute many intervals at once, which is far faster than one by one.

    Each episode gets an exponential weight, and so does an imaginary one, which is at its worst
    for the lower end and at its best for the upper.
    """
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.clear()
    by_size = defaultdict(list)
    for own in dict.fromkeys(wanted):
        if (own, are_leads) not in _remembered:
            by_size[len(own.asked)].append(own)
    for size, alike in by_size.items():
        draws = min(max(_RANDOM_WEIGHTS // size, _FEWEST_DRAWS), _MOST_DRAWS)
        draws = _DRAWS_FOR_A_COMPARISON if are_leads else draws
        alike.sort(key=attrgetter("asked"))
        step = max(1, _SUMS_AT_ONCE // draws) if size <= _MOST_WEIGHED_APART else 1
        for some in (alike[start : start + step] for start in range(0, len(alike), step)):
            # Most share their numbers of queries.
            rows = [*dict.fromkeys(side for own in some for side in own[:2])]
            # Between products, further threads would spin on the cores that other processes need.
            with _THREADS.limit(limits=1, user_api="blas"):
                sums = _weighted_sums(np.array(rows, float), draws)
            weighted = dict(zip(rows, sums, strict=True))
            for (asked, of_templates), same in groupby(some, attrgetter("asked", "of_templates")):
                imaginary = _imaginary_weights(draws) * _imaginary_size(asked, of_templates)
                total = weighted[asked] + imaginary
                for own in same:
                    found = _estimate(weighted[own.sums], imaginary, total, own.seeds, are_leads)
                    _remembered[own, are_leads] = found
    return [_remembered[own, are_leads] for own in wanted]


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for the number of tests, by Holm's step-down method.

    >>> holm([0.04, 0.01, 0.5])
    [0.08, 0.03, 0.5]
    """
    corrected, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = corrected[index] = min(1.0, max(floor, (len(p_values) - rank) * p_values[index]))
    return corrected


def _imaginary_size(asked: Sequence[float], of_templates: bool) -> float:
    """Give the imaginary episode's queries. One that the sample missed may be the largest."""
    mean = fmean(asked)
    return float(np.square(asked).mean() / mean) if of_templates else max(mean, max(asked) - mean)


def _estimate(
    hits: Array, imaginary: Array, total: Array, seeds: Sequence[Sequence[float]], is_lead: bool
) -> Estimate:
    lows, highs = (hits - imaginary if is_lead else hits) / total, (hits + imaginary) / total
    for noise in _seed_noise(seeds, len(hits)):
        lows, highs = lows + noise, highs + noise
    p_value = nan
    if is_lead:
        past_zero = int(min(np.count_nonzero(lows <= 0), np.count_nonzero(highs >= 0)))
        p_value = min(1.0, 2 * (1 + past_zero) / (1 + len(hits)))
    low, high = _quantile(lows, _TAIL), 0.0 - _quantile(np.negative(highs, out=highs), _TAIL)
    return max(low, -1.0 if is_lead else 0.0), min(high, 1.0), p_value


def _quantile(values: Array, share: float) -> float:
    """Give what `np.quantile` does for a small share, by looking at little more than that tail."""
    place, fraction = divmod(share * (len(values) - 1), 1)
    at, few = int(place), np.sort(values[::_THINNING])
    tail = values.compress(values <= few[int(1.5 * share * len(few))])
    tail = np.partition(tail if len(tail) > at + 1 else values, at)
    return float(tail[at] + fraction * (tail[at + 1 :].min() - tail[at]))


def _weighted_sums(counts: Array, draws: int) -> Array:
    """Give each row's sum over the episodes, under each draw of their weights."""
    if (size := counts.shape[1]) <= _MOST_WEIGHED_APART:
        sums, done = np.empty((len(counts), draws)), 0
        for block in _weights(size, draws):
            np.matmul(counts, block.T, out=sums[:, done : done + len(block)])
            done += len(block)
        return sums
    # The exponential weights of equal episodes add up to one gamma weight.
    kinds, sizes = np.unique(counts, axis=1, return_counts=True)
    rng, rows = np.random.default_rng(2), max(1, _WEIGHTS_AT_ONCE // len(sizes))
    shapes = ((min(rows, draws - start), len(sizes)) for start in range(0, draws, rows))
    return np.concatenate([kinds @ rng.standard_gamma(sizes, s).T for s in shapes], axis=1)


@lru_cache(maxsize=4)
def _imaginary_weights(draws: int) -> Array:
    """Give the imaginary episode's weights. They matter most, so they are even quantiles."""
    return -np.log((np.arange(draws) + 0.5) / draws)


def _weights(episodes: int, draws: int) -> Iterator[Array]:
    """Yield the episodes' weights. They are fixed, so a mended answer never lowers an end."""
    rows = max(1, _WEIGHTS_AT_ONCE // episodes)
    for number, start in enumerate(range(0, draws, rows)):
        size = min(rows, draws - start) * episodes
        block = _block(number, max(episodes, _WEIGHTS_AT_ONCE))[:size].reshape(-1, episodes)
        yield from np.array_split(block, _PIECES_OF_A_BLOCK)


@lru_cache(maxsize=_RANDOM_WEIGHTS // _WEIGHTS_AT_ONCE + 1)
def _block(number: int, size: int) -> Array:
    return np.random.default_rng([0, number]).standard_exponential(size)


def _seed_noise(models: Sequence[Sequence[float]], draws: int) -> Iterator[Array]:
    """Draw how far each model's mean over seeds may be off.

    From Student's t: drawing two or three seeds with replacement would be far too sure.
    """
    rng = np.random.default_rng(1) if any(seeds[1:] for seeds in models) else None
    for seeds in models:
        if rng and seeds[1:]:
            yield (
                np.std(seeds, ddof=1) / np.sqrt(len(seeds)) * rng.standard_t(len(seeds) - 1, draws)
            )
