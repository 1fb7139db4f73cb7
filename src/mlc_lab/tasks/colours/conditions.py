"""Probes and sweeps, from their definitions to the resolved design of each condition."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import Settings, read_json, validate
from mlc_lab.core.episodes import MAX_INPUT_TOKENS, MAX_SAMPLED_PAIRS, Words
from mlc_lab.core.task import BATTERY, Condition, check_name, check_sweep_name
from mlc_lab.tasks.colours.datasets_grammar import EPISODE_WIDE, Parameters
from mlc_lab.tasks.colours.grammar.grammars import Rule, is_variable
from mlc_lab.tasks.colours.planting import Planting, parse_entry, placeholders
from mlc_lab.tasks.colours.sampler import check_constraints
from mlc_lab.tasks.colours.wide_prior import WidePrior

# How the episodes of a probe, a cell or an item of a mixture are sampled.

_PLAIN_OPTIONS = ("mode", "depth", "host_arity", "only_bare", "hold_out_bare", "demonstrations")


@dataclass(frozen=True, slots=True)
class Design:
    support: Parameters
    query: Parameters
    planting: Planting | None = None
    is_paired: bool = False
    """Whether its experiment's conditions draw their grammars and supports from one stream."""
    peers: tuple[Parameters, ...] = ()
    """The query constraints of every cell, in a sweep that varies nothing else."""
    nested_around: int | None = None
    """The usual support size, in a sweep that varies the size alone."""
    prior: WidePrior | None = None
    """The prior over grammars. None means the benchmark's."""
    flattens: str | None = None
    """The sweep whose episodes it takes, with shallow queries of the same lengths."""

    @property
    def longest_output(self) -> int:
        return self.query.output_lengths[-1]

    def record(self) -> dict[str, Any]:
        """Give the design as results and checkpoints keep it."""
        record: dict[str, Any] = {
            "support": self.support.model_dump(mode="json", exclude_none=True),
            "query": self.query.model_dump(mode="json", exclude_none=True),
        }
        if planting := self.planting:
            record["planting"] = {
                "entries": list(map(str, planting.entries)),
                "templates": list(map(" ".join, planting.templates)),
                **{key: getattr(planting, key) for key in _PLAIN_OPTIONS},
            }
        if self.prior:
            record["prior"] = self.prior.model_dump(mode="json")
        return record | ({"flattens": self.flattens} if self.flattens else {})


def design_of(condition: Condition) -> Design:
    assert isinstance(condition.design, Design)
    return condition.design


# From layers of options, of which the later win, to a design.


class DesignOptions(Settings):
    """One layer: a probe's options, a sweep's, a cell's, or those of the command line."""

    params: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    support: dict[str, Any] = {}  # noqa: RUF012
    query: dict[str, Any] = {}  # noqa: RUF012
    host_arity: Literal[1, 2] | None = None
    hold_out_bare: bool | None = None
    decoder_cap: int | None = Field(default=None, ge=1)


class _SupportOptions(Settings):
    only_bare: bool = False
    demonstrations: int | None = Field(default=None, ge=1, le=MAX_SAMPLED_PAIRS)


class _QueryOptions(Settings):
    mode: Literal["construct", "filter"] = "construct"
    templates: list[str] = Field(default=[], min_length=1)
    depth: int = Field(default=0, ge=0, lt=MAX_INPUT_TOKENS)


_OWN_KEYS = {
    "params": (),
    "support": _SupportOptions.model_fields,
    "query": _QueryOptions.model_fields,
}


def last_given(layers: Sequence[DesignOptions], key: str) -> Any:
    return next((v for layer in reversed(layers) if (v := getattr(layer, key)) is not None), None)


def resolve(entries: Sequence[object], layers: Sequence[DesignOptions]) -> Design:
    """Merge the layers of options into a checked design. Later layers win.

    >>> layers = DesignOptions(params={"maxlen_input": 5}), DesignOptions(query={"maxlen": 12})
    >>> design = resolve([], layers)
    >>> design.support.input_lengths[-1], design.query.input_lengths[-1]
    (5, 12)
    """
    sides = merge(layers)
    own = {
        side: {k: sides[side].pop(k) for k in _OWN_KEYS[side] if k in sides[side]} for side in sides
    }
    support, query = (validate(Parameters, sides[side], side) for side in ("support", "query"))
    shown = validate(_SupportOptions, own["support"], "support")
    asked = validate(_QueryOptions, own["query"], "query")
    for side, parameters in (("support", support), ("query", query)):
        with naming(side):
            check_constraints(parameters, any_rule_shapes=bool(entries))
    if not entries:
        idle = [*own["support"], *own["query"]]
        idle += [key for key in ("host_arity", "hold_out_bare") if last_given(layers, key)]
        if idle:
            raise UserError(
                f"{idle[0]} applies to entries, and there are none. Add one, or drop it."
            )
        return Design(support, query)
    rules = tuple(map(parse_entry, entries))
    planting = Planting(
        rules,
        host_arity=last_given(layers, "host_arity"),
        mode=asked.mode,
        templates=tuple(_parse_template(template, rules) for template in asked.templates),
        depth=asked.depth,
        only_bare=shown.only_bare,
        hold_out_bare=bool(last_given(layers, "hold_out_bare")),
        demonstrations=shown.demonstrations,
    )
    _check_planting(planting, support, query)
    return Design(support, query, planting)


def merge(layers: Sequence[DesignOptions]) -> dict[str, dict[str, Any]]:
    sides: dict[str, dict[str, Any]] = {"support": {}, "query": {}}
    shared: dict[str, Any] = {}
    for layer, name in product(layers, _OWN_KEYS):
        values = _with_lengths_spelt_out(getattr(layer, name), name)
        _update_shared(shared, values)
        if name in sides:
            sides[name] |= values
        else:
            # An episode-wide key under params settles what the two sides said of it.
            settled = values.keys() & EPISODE_WIDE
            for side, own in sides.items():
                sides[side] = {k: v for k, v in (own | values).items() if k not in settled}
    _check_sides_agree(sides["support"], sides["query"])
    return {side: own | shared for side, own in sides.items()}


def _update_shared(shared: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Copy the episode-wide keys. Asking fewer queries lowers an earlier `min_nquery`."""
    shared |= {key: value for key, value in values.items() if key in EPISODE_WIDE}
    fewest, wanted = shared.get("min_nquery"), values.get("nquery")
    if type(fewest) is type(wanted) is int and "min_nquery" not in values:
        shared["min_nquery"] = min(fewest, wanted)


def _check_sides_agree(support: Mapping[str, Any], query: Mapping[str, Any]) -> None:
    for key in EPISODE_WIDE:
        if key in support and key in query and support[key] != query[key]:
            raise UserError(
                f"{key} is {support[key]!r} for the support and {query[key]!r} for the queries, "
                "but they share one episode and its grammar. Give it once, under params."
            )


def _with_lengths_spelt_out(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Check a layer's keys, and write `minlen` and `maxlen` as limits on input and output.

    Otherwise an earlier layer's `maxlen_input` would win over a later layer's `maxlen`.
    """
    known = [*Parameters.model_fields, *_OWN_KEYS[name]]
    for key in values:
        if key not in known:
            homes = [other for other, keys in _OWN_KEYS.items() if key in keys]
            homes += ["options"] if key in DesignOptions.model_fields else []
            remedy = f"It belongs under {homes[0]}." if homes else suggest(key, known)
            raise UserError(f"{name}: Unknown key {key!r}. {remedy}")
    both = {key: values[key] for key in ("minlen", "maxlen") if key in values}
    spelt = {f"{key}_{side}": value for key, value in both.items() for side in ("input", "output")}
    return spelt | {key: value for key, value in values.items() if key not in both}


def _parse_template(template: str, entries: Sequence[Rule]) -> Words:
    tokens = tuple(template.split())
    named = [*placeholders(entries, "f"), *placeholders(entries, "p")]
    for token in tokens:
        if not is_variable(token) and token not in named:
            known = [*named, "u1", "u2", "x1", "x2"]
            raise UserError(f"The template {template!r} has {token!r}. {suggest(token, known)}")
    variables = list(filter(is_variable, tokens))
    if not tokens or len(set(variables)) < len(variables):
        raise UserError(
            f"The template {template!r} is empty or repeats a variable. Write it as 'u1 f1 u2'."
        )
    return tokens


def _check_planting(planting: Planting, support: Parameters, query: Parameters) -> None:
    lefts = [entry.pattern for entry in planting.entries]
    asked = planting.templates or [entry.pattern for entry in planting.operators] or lefts
    shortest = min(map(len, asked)) + planting.depth
    longest_entry = max(planting.entries, key=lambda entry: len(entry.pattern))
    held_out = planting.primitives[0] if planting.hold_out_bare and planting.primitives else None
    problems = {
        "hold_out_bare asks a lone primitive, which cannot have the queries' "
        f"{query.describe_pairs()}. Set these for the support alone.": (
            held_out
            and not (
                1 in query.input_lengths
                and len(held_out.template) in query.output_lengths
                and all(0 in values for values in query.measure_ranges.values())
            )
        ),
        "Two entries have the same left side. Drop one.": len(set(lefts)) < len(lefts),
        "only_bare and hold_out_bare apply to an entry for a primitive, such as "
        '["p1", "c1 c2"]. Add one.': (
            (planting.only_bare or planting.hold_out_bare) and not planting.primitives
        ),
        "only_bare shows a primitive alone, and hold_out_bare never does. Drop one.": (
            planting.only_bare and planting.hold_out_bare
        ),
        "demonstrations applies to an entry for an operator. Add one.": (
            planting.demonstrations and not planting.operators
        ),
        "hold_out_bare asks one query, the lone primitive. Drop templates, depth and "
        "demonstrations.": (
            planting.hold_out_bare
            and (planting.templates or planting.depth or planting.demonstrations)
        ),
        f"At depth {planting.depth} the shortest template needs {shortest} tokens, and the "
        f"queries' maxlen_input is {query.input_lengths[-1]}. Raise it.": (
            shortest > query.input_lengths[-1]
        ),
        f"The support must show '{longest_entry}', and its maxlen_input is "
        f"{support.input_lengths[-1]}. Raise it.": (
            len(longest_entry.pattern) > support.input_lengths[-1] and not planting.demonstrations
        ),
    }
    for message, is_the_case in problems.items():
        if is_the_case:
            raise UserError(message)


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
    flattens: str | None = None
    """The sweep that it is a control for. Each query gives way to a shallow one of its lengths."""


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
            replace(design, is_paired=True, flattens=sweep.flattens, **shared),
            last_given([sweep, cell, *overrides], "decoder_cap"),
            cell.expect,
        )
        for cell, design in zip(cells, designs, strict=True)
    ]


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
