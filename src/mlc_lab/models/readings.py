"""Several readings of a support, of which the one that gives most of its outputs is kept."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlc_lab.models.recursion import Template


class Reading(NamedTuple):
    """What the steps take from a support, besides its words' vectors."""

    task: int
    templates: tuple[Template, ...]
    """For each word."""
    head_bonus: tuple[float, ...]
    """Added to the scores for being a span's head: of concatenation, and then of each word."""


def best_readings(
    sample: Callable[[int], Sequence[Reading]],
    count_wrong: Callable[[Sequence[Reading]], Sequence[int]],
    most: int,
) -> list[Reading]:
    """`sample(0)` gives each task's likeliest reading, which stands unless another does better."""
    best = list(sample(0))
    wrong = list(count_wrong(best)) if most > 1 else []
    for number in range(1, most):
        if not any(wrong):
            break
        tried = [
            mixed
            for kept, fresh in zip(best, sample(number), strict=True)
            if wrong[kept.task]
            for mixed in _mixtures(kept, fresh)
        ]
        # Ties go by the templates, as the order of the words must not decide.
        for errors, _, reading in sorted(
            zip(count_wrong(tried), map(_tie_break, tried), tried, strict=True), key=lambda t: t[:2]
        ):
            if errors < wrong[reading.task]:
                best[reading.task], wrong[reading.task] = reading, errors
    return best


def _mixtures(kept: Reading, fresh: Reading) -> Iterator[Reading]:
    """A sample seldom has every word right, so its parts are also tried one at a time."""
    yield fresh
    if kept.templates != fresh.templates:
        yield kept._replace(head_bonus=fresh.head_bonus)
    for word, template in enumerate(fresh.templates):
        if template != kept.templates[word]:
            before, after = kept.templates[:word], kept.templates[word + 1 :]
            yield kept._replace(templates=(*before, template, *after))


def _tie_break(reading: Reading) -> tuple[int, list[str]]:
    templates = [template for template in reading.templates if template]
    return sum(map(len, templates)), sorted(map(repr, templates))
