"""A grid of settings, written as lists of values under dotted keys."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Annotated, Any, TypeAlias

from pydantic import Field, JsonValue

from mlc_lab.base.settings import merged, nested

Grid: TypeAlias = dict[str, Annotated[list[JsonValue], Field(min_length=1)]]


def points(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Every combination of the values, as nested changes, by a label.

    >>> points({"train.epochs": [1, 2]})
    {'train.epochs=1': {'train': {'epochs': 1}}, 'train.epochs=2': {'train': {'epochs': 2}}}
    """
    return {
        label: merged(*(nested(key.split("."), value) for key, value in own.items()))
        for label, own in combinations(grid).items()
    }


def combinations(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Every combination of the values, under the keys as they are written, by a label."""
    found = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    return {" ".join(f"{key}={value}" for key, value in own.items()): own for own in found}
