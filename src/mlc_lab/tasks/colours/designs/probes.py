"""Probes, as users write them, and the conditions that they become."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.settings import Settings, read_json, validate
from mlc_lab.core.conditions import BATTERY, Condition, check_name
from mlc_lab.tasks.colours.designs.option_merging import Options, last_given, resolve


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
    probes: Mapping[str, Probe], names: Sequence[str], overrides: Sequence[Options] = ()
) -> list[Condition]:
    conditions = []
    for name in dict.fromkeys(names):
        probe = probe_named(probes, name)
        with naming(f"The probe {name!r}"):
            layers = [validate(Options, probe.options, "options"), *overrides]
            design, cap = resolve(probe.entries, layers), last_given(layers, "decoder_cap")
        conditions.append(Condition(BATTERY, name, design, cap, probe.expect))
    return conditions
