"""Probes and sweeps, as users write them, and the conditions that they become."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import Settings, read_json, validate
from mlc_lab.core.task import BATTERY, Condition, check_name, check_sweep_name
from mlc_lab.tasks.colours.datasets_grammar import EPISODE_WIDE, Parameters
from mlc_lab.tasks.colours.designs.design import (
    Design,
    DesignOptions,
    design_of,
    last_given,
    merge,
    resolve,
)

# Probes, as users write them, and the conditions that they become.


class Probe(Settings):
    name: str
    entries: list[Any] = Field(default=[])
    options: dict[str, Any] = Field(default={})
    expect: Literal["holds", "fails"] | None = None
    about: str = ""


def read_probe_file(path: Path) -> list[Any]:
    content = read_json(path.expanduser())
    probes = [content] if isinstance(content, dict) else content
    if not isinstance(probes, list) or not probes:
        raise UserError(
            f'{path} must hold a list of probes, as in [{{"name": ..., "entries": ...}}].'
        )
    with naming(str(path)):
        read_probes(probes)
    return probes


def read_probes(definitions: Sequence[object]) -> dict[str, Probe]:
    probes = []
    for number, definition in enumerate(definitions, start=1):
        name = definition.get("name") if isinstance(definition, Mapping) else None
        probes.append(validate(Probe, definition, f"The probe {name or number!r}"))
        check_name(probes[-1].name)
    for name, count in Counter(probe.name for probe in probes).items():
        if count > 1:
            raise UserError(f"{count} probes are named {name!r}. Give each its own name.")
    return {probe.name: probe for probe in probes}


def probe_named(probes: Mapping[str, Probe], name: str) -> Probe:
    if name not in probes:
        raise UserError(f"There is no probe {name!r}. {suggest(name, probes)}")
    return probes[name]


def probe_conditions(
    probes: Mapping[str, Probe], names: Sequence[str], overrides: Sequence[DesignOptions] = ()
) -> list[Condition]:
    conditions = []
    for name in dict.fromkeys(names):
        probe = probe_named(probes, name)
        with naming(f"The probe {name!r}"):
            layers = [validate(DesignOptions, probe.options, "options"), *overrides]
            design, cap = resolve(probe.entries, layers), last_given(layers, "decoder_cap")
        conditions.append(Condition(BATTERY, name, design, cap, probe.expect))
    return conditions


# Sweeps, as users write them, and the conditions that their cells become.

_log = logging.getLogger(__name__)


class Cell(DesignOptions):
    value: Any
    entries: list[Any] = Field(default=[])
    expect: Literal["holds", "fails"] | None = None


class Sweep(DesignOptions):
    cells: list[dict[str, Any]] = Field(min_length=1)
    about: str = ""
    """What the cells' values are, for the figure's axis."""
    training_range: tuple[float, float] | None = None
    max_len: int | None = Field(default=None, ge=1)
    """The last value to run unless --max-len says otherwise."""
    grid: tuple[str, str] | None = None
    """The two things that vary, if the cells' values are pairs such as `8x2`."""


def read_sweep(definitions: Mapping[str, object], name: str) -> Sweep:
    if name not in definitions:
        raise UserError(f"There is no sweep {name!r}. {suggest(name, definitions)}")
    check_sweep_name(name)
    return validate(Sweep, definitions[name], f"The sweep {name!r}")


def sweep_conditions(
    name: str, sweep: Sweep, overrides: Sequence[DesignOptions] = (), max_len: int | None = None
) -> list[Condition]:
    with naming(f"The sweep {name!r}"):
        cells = _up_to(_read_cells(sweep), sweep, max_len)
        _check_cells_keep_their_values(cells, overrides)
    designs = []
    for cell in cells:
        with naming(f"The sweep {name!r}, cell {cell.value}"):
            designs.append(resolve(cell.entries, [sweep, cell, *overrides]))
    shared = _what_cells_share(designs, usual_size=_usual_support_size(sweep))
    return [
        Condition(
            name,
            str(cell.value),
            replace(design, is_paired=True, **shared),
            last_given([sweep, cell, *overrides], "decoder_cap"),
            cell.expect,
        )
        for cell, design in zip(cells, designs, strict=True)
    ]


def cells_for_training(
    sweep: Sweep, name: str, overrides: Sequence[DesignOptions], *, every: bool
) -> dict[str, Design]:
    """A curve needs one population of grammars in all its cells; training has no use for that."""
    sweep = sweep.model_copy(update={"max_len": None}) if every else sweep
    cells = sweep_conditions(name, sweep, overrides)
    return {cell.label: replace(design_of(cell), peers=(), nested_around=None) for cell in cells}


def _read_cells(sweep: Sweep) -> list[Cell]:
    cells = [validate(Cell, cell, f"cell number {n}") for n, cell in enumerate(sweep.cells, 1)]
    for cell in cells:
        if type(cell.value) not in (int, float, str):
            raise UserError(f"A cell's value is {cell.value!r}. Give a number or a short text.")
        check_name(str(cell.value))
        if sweep.grid and not re.fullmatch(r"[0-9]+x[0-9]+", str(cell.value)):
            raise UserError(
                f'A cell\'s value is {cell.value!r}. In a grid, give two whole numbers as in "8x2".'
            )
    for label, count in Counter(str(cell.value) for cell in cells).items():
        if count > 1:
            raise UserError(f"{count} cells have the value {label}. Give each its own.")
    return cells


def _up_to(cells: Sequence[Cell], sweep: Sweep, max_len: int | None) -> Sequence[Cell]:
    if sweep.max_len is None:
        if max_len is not None:
            _log.warning("This sweep has no max_len, so --max-len does not change it.")
        return cells
    values = [cell.value for cell in cells]
    if any(isinstance(value, str) for value in values):
        raise UserError("max_len needs cells whose values are numbers. Drop it.")
    last = max_len or sweep.max_len
    if not min(values) <= last <= max(values):
        raise UserError(f"--max-len is {last}. Give {min(values)} to {max(values)}.")
    return [cell for cell in cells if cell.value <= last]


def _check_cells_keep_their_values(
    cells: Sequence[Cell], overrides: Sequence[DesignOptions]
) -> None:
    for side, given in merge(overrides).items():
        own = [merge([cell])[side] for cell in cells]
        for key in given:
            if any(values.get(key) != own[0].get(key) for values in own):
                raise UserError(
                    f"Its cells vary {key}, so setting that for all would mislabel them. "
                    "Drop it, or write a sweep of your own."
                )


def _usual_support_size(sweep: Sweep) -> int:
    size = {**sweep.params, **sweep.support, **sweep.query}.get("nsupport")
    return size if isinstance(size, int) else Parameters().nsupport


def _what_cells_share(designs: Sequence[Design], usual_size: int) -> dict[str, Any]:
    def differing(sides: Sequence[Parameters]) -> set[str]:
        return {key for key in Parameters.model_fields if len({getattr(s, key) for s in sides}) > 1}

    if any(design.planting for design in designs):
        return {}
    in_support = differing([design.support for design in designs]) - {"nquery", "min_nquery"}
    in_query = differing([design.query for design in designs])
    if in_support == in_query == {"nsupport"}:
        return {"nested_around": usual_size}
    if not in_support and in_query.difference(EPISODE_WIDE):
        return {"peers": tuple(design.query for design in designs)}
    return {}


# The built-in probes and sweeps. Users edit them in the commands' files, which are thus data.


def built_in_probes() -> Sequence[object]:
    probes: Sequence[object] = import_module("mlc_lab.scripts.eval.battery").PROBES
    return probes


def built_in_sweeps() -> Mapping[str, object]:
    sweeps: Mapping[str, object] = import_module("mlc_lab.scripts.eval.sweep").SWEEPS
    return sweeps
