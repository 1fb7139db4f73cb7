"""The items of a mixture, as users write them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import Settings, find_config, read_json, validate
from mlc_lab.core.task import SamplingDesign, check_name
from mlc_lab.tasks.colours.designs.conditions import (
    Probe,
)
from mlc_lab.tasks.colours.designs.design import DesignOptions
from mlc_lab.tasks.colours.designs.wide_prior import WidePrior
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.files.datasets import check_is_for_training

ORDINARY = ({"weight": 1, "default": True},)
"""The mixture of a task's ordinary episodes alone."""
_OPTION_KEYS = ("params", "support", "query")


class _Written(Settings):
    weight: float = Field(ge=0, le=1e12, strict=True)
    name: str | None = None
    default: Literal[True] | None = None
    sweep: str | None = None
    values: list[int | float | str] | None = Field(default=None, min_length=1)
    probe: str | dict[str, Any] | None = None
    file: str | None = None
    data_dir: str | None = Field(default=None, min_length=1)
    prior: WidePrior | None = None
    params: dict[str, Any] | None = None
    support: dict[str, Any] | None = None
    query: dict[str, Any] | None = None


@dataclass(frozen=True)
class MixtureItem:
    """One cell of a sweep is one item. Each has a design or a dataset."""

    name: str
    share: float
    design: SamplingDesign | None = None
    data_dir: str | None = None
    family: Family = COLOURS


def read_mixture_file(name: str | Path, family: Family = COLOURS) -> list[MixtureItem]:
    """A dataset config that holds a mixture, or the bare list."""
    path = find_config(name)
    content = read_json(path)
    with naming(str(path)):
        if isinstance(content, dict):
            for key in sorted(content.keys() - {"mixture", "condition"}):
                raise UserError(f"Unknown key {key!r}. {suggest(key, ['mixture'])}")
            content = content.get("mixture")
        return read_mixture(content, family)


def read_mixture(written: object, family: Family = COLOURS) -> list[MixtureItem]:
    """
    >>> mixture = [{"weight": 2, "default": True},
    ...            {"weight": 2, "sweep": "length_x", "values": [9, 10]}]
    >>> [(item.name, item.share) for item in read_mixture(mixture)]
    [('default', 0.5), ('length_x 9', 0.25), ('length_x 10', 0.25)]
    """
    if not isinstance(written, list) or not written:
        raise UserError('A mixture is a list of items, as in [{"weight": 1, "default": true}].')
    items: dict[str, MixtureItem] = {}
    for number, values in enumerate(written, start=1):
        subject = f"Item {number} of the mixture, {json.dumps(values, default=str)[:80]}"
        item = validate(_Written, _with_probe_nested(values), subject)
        with naming(subject):
            for part in _named(_read(item, number, family), item.name):
                if part.name in items:
                    raise UserError(f"{part.name!r} stands in it twice. Add up their weights.")
                items[part.name] = part
    total = sum(item.share for item in items.values())
    if not total:
        raise UserError("Every weight of the mixture is 0. Raise one.")
    return [replace(item, share=item.share / total) for item in items.values() if item.share]


def _named(parts: list[MixtureItem], name: str | None) -> list[MixtureItem]:
    if name is None:
        return parts
    check_name(name)
    if parts[1:]:
        raise UserError("A name is for one cell, and this has several. Drop it.")
    return [replace(parts[0], name=name)]


def _with_probe_nested(values: object) -> object:
    """A probe that is written in place may have its keys beside the weight."""
    if not isinstance(values, Mapping) or "probe" in values or "entries" not in values:
        return values
    probe = {key: value for key, value in values.items() if key in Probe.model_fields}
    return {key: value for key, value in values.items() if key not in probe} | {"probe": probe}


def _read(item: _Written, number: int, family: Family) -> list[MixtureItem]:
    given = item.model_dump(exclude_none=True)
    _check_keys_go_together(given)
    if item.data_dir:
        check_is_for_training(item.data_dir)
        return [MixtureItem(paths.portable(item.data_dir), item.weight, data_dir=item.data_dir)]
    options = {key: given[key] for key in _OPTION_KEYS if key in given}
    layers = [DesignOptions(**options)]
    changes = ", ".join(
        f"{side} {key} {value}".removeprefix("params ")
        for side, values in options.items()
        for key, value in values.items()
    )
    if item.sweep is not None:
        designs = _cells(item.sweep, item, layers, family)
    elif item.probe is not None:
        named = {"name": f"probe {number}"}
        own = item.probe if isinstance(item.probe, str) else named | item.probe
        probe = family.probe_to_train_on(own, layers, item.file)
        assert probe.design
        designs = {probe.label: probe.design}
    elif item.prior is not None:
        designs = {"wide prior": family.widened(item.prior, layers)}
    else:
        designs = {"" if changes else "default": family.ordinary(layers)}
    return [
        MixtureItem(
            ", ".join(filter(None, (name, changes))),
            item.weight / len(designs),
            design,
            None,
            family,
        )
        for name, design in designs.items()
    ]


def _check_keys_go_together(given: Mapping[str, object]) -> None:
    options = [key for key in _OPTION_KEYS if key in given]
    kinds = [key for key in ("default", "sweep", "probe", "prior", "data_dir") if key in given]
    if kinds[1:] or not (kinds or options):
        raise UserError("Give it one of default, sweep, probe, prior, params and data_dir.")
    homes = {"values": ["sweep"], "file": ["sweep", "probe"]}
    if kinds:
        homes |= {key: ["sweep", "probe", "prior"] for key in options}
    for key, own in homes.items():
        if key in given and not {*kinds} & {*own}:
            raise UserError(f"{key} goes with {' or '.join(own)}, and not here. Drop it.")
    if given.get("file") and isinstance(given.get("probe"), dict):
        raise UserError("This probe is written in place, and needs no file. Drop it.")


def _cells(
    name: str, item: _Written, layers: Sequence[DesignOptions], family: Family
) -> dict[str, SamplingDesign]:
    cells = family.cells_to_train_on(name, layers, item.file, every=bool(item.values))
    labels = list(map(str, item.values or cells))
    for label in labels:
        if label not in cells:
            raise UserError(f"The sweep {name!r} has no cell {label}. {suggest(label, cells)}")
    return {f"{name} {label}": cells[label] for label in labels}
