"""Tables for people to read, on the page, in LaTeX or in a terminal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    judged_on: str = "all"
    """The queries that its numbers are on, or empty if they are no accuracies."""
    data: Sequence[Mapping[str, object]] | None = None
    """For its CSV file, where the cells hold several numbers each."""


def score_columns(score: Sequence[float] | None, prefix: str) -> dict[str, object]:
    names = ("episodes", "queries", "score", "ci_low", "ci_high")
    return {prefix + name: score and score[index] for index, name in enumerate(names)}


def percent(share: float | str | None, digits: int = 1) -> str:
    return "" if share is None or share == "" else f"{float(share):.{digits}%}"


def interval(low: float | str, high: float | str) -> str:
    return f"{percent(low)} to {percent(high)}"


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    return (
        ""
        if value is None or low is None or high is None
        else f"{value:.1%} ({100 * low:.1f} to {100 * high:.1f})"
    )
