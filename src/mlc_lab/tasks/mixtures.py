"""A mixture: weighted sources of episodes, as users write them and as training draws from them."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, find_config, read_json, read_object, validate
from mlc_lab.base.store import lineage
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import SamplingDesign, Source, Stored, check_name
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.conditions import (
    Design,
    DesignOptions,
    Probe,
    probe_named,
    read_probe_file,
    read_probes,
    read_sweep,
)
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.drawing import Sampling
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.colours.sampler import Drawn, Excluded
from mlc_lab.tasks.colours.structure import Tally
from mlc_lab.tasks.colours.wide_prior import WidePrior
from mlc_lab.tasks.datasets import (
    FORMAT_VERSION,
    DatasetPlan,
    Draw,
    check_is_for_training,
    description_of,
    is_benchmark,
    load_split,
)
from mlc_lab.tasks.family import Definition, Family

# The items of a mixture, as users write them.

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
    """A design or a dataset, with its share. Each cell of a sweep is an item of its own."""

    name: str
    share: float
    design: SamplingDesign | None = None
    data_dir: str | None = None
    family: Family = COLOURS


def read_mixture_file(name: str | Path, family: Family = COLOURS) -> list[MixtureItem]:
    """Read a mixture from a dataset config, or from a file that holds just the list."""
    path = find_config(name)
    content = read_json(path)
    with naming(str(path)):
        if isinstance(content, dict):
            if unknown := sorted(content.keys() - {"mixture", "condition"}):
                raise UserError(f"Unknown key {unknown[0]!r}. {suggest(unknown[0], ['mixture'])}")
            content = content.get("mixture")
        return read_mixture(content, family)


def read_mixture(written: object, family: Family = COLOURS) -> list[MixtureItem]:
    """Check a mixture as written, and give its items with shares that add up to one.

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
    """Move a probe's keys under `probe`, where they were written beside the weight."""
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
        designs = _probe(item.probe, item, layers, family, f"probe {number}")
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


def _probe(
    probe: str | Definition,
    item: _Written,
    layers: Sequence[DesignOptions],
    family: Family,
    unnamed: str,
) -> dict[str, SamplingDesign | None]:
    if item.file and isinstance(probe, str):
        probe = probe_named(read_probes(read_probe_file(Path(item.file))), probe).model_dump()
    if isinstance(probe, str):
        return {probe: family.probe_conditions([probe], layers)[0].design}
    (name,) = read_probes([{"name": unnamed, **probe}])
    # Training may change a built-in probe under its name, which a test may not.
    own = {**probe, "name": unnamed if name in family.probe_names else name}
    return {name: family.probe_conditions([own], layers)[0].design}


def _cells(
    name: str, item: _Written, layers: Sequence[DesignOptions], family: Family
) -> dict[str, SamplingDesign | None]:
    own = None
    if item.file:
        own = read_sweep(read_object(Path(item.file).expanduser()), name).model_dump()
    cells = [family.cell(name, str(value), layers, own) for value in item.values or ()]
    cells = cells or family.sweep_cells(name, layers, own).conditions
    return {f"{name} {cell.label}": _without_peers(cell.design) for cell in cells}


def _without_peers(design: SamplingDesign | None) -> SamplingDesign | None:
    """Drop what ties a cell to the others of its sweep, which only a curve needs."""
    return replace(design, peers=(), nested_around=None) if isinstance(design, Design) else design


# A training distribution as checkpoints and datasets record it: a list of designs with shares.

Component: TypeAlias = Mapping[str, Any]
"""A name, a share and the keys of `Design.record`, which it lacks if its design is unknown."""


def distribution_of(items: Sequence[MixtureItem]) -> list[Component]:
    components: list[Component] = []
    for item in items:
        if item.design:
            components.append({"name": item.name, "share": item.share, **item.design.record()})
        else:
            own = dataset_distribution(str(item.data_dir))
            components += [{**part, "share": part["share"] * item.share} for part in own]
    return components


def dataset_distribution(dataset: str | Path) -> list[Component]:
    name = paths.portable(dataset)
    described = description_of(dataset).get("train", {})
    if "distribution" in described:
        return [{**p, "name": f"{name}: {p['name']}"} for p in described["distribution"]]
    given = {key: described[key] for key in Parameters.model_fields if key in described}
    if not given and not is_benchmark(Path(dataset), "train"):
        return [{"name": name, "share": 1.0}]
    return [_plain_component(name, validate(Parameters, given, f"The description of {name}"))]


def whole_distribution(training: Mapping[str, Any]) -> list[Component]:
    """Give all that a checkpoint trained on, its parents included, from its record."""
    components: list[Component] = []
    for run in lineage(training):
        # A checkpoint without the record still names its dataset.
        dataset = run.get("dataset_config", {})
        name = dataset.get("data_dir", "unknown")
        is_usual = is_benchmark(Path(name), "train")
        named = (
            _plain_component(BENCHMARK, Parameters()) if is_usual else {"name": name, "share": 1.0}
        )
        # Under `retrieve`, no query is ever trained on.
        if dataset.get("condition") != "retrieve":
            components += run.get("distribution", [named])
    return components


def _plain_component(name: str, parameters: Parameters) -> Component:
    return {"name": name, "share": 1.0, **Design(parameters, parameters).record()}


# Mixtures


class Part(NamedTuple):
    name: str
    share: float
    source: Source


@dataclass(frozen=True)
class Mixture:
    parts: Sequence[Part]

    @staticmethod
    def of(source: Source) -> "Mixture":
        return Mixture([Part("", 1.0, source)])

    def part_at(self, seed: int, position: int) -> Part:
        if len(self.parts) == 1:
            return self.parts[0]
        shares = [part.share for part in self.parts]
        return stream(seed, "item", position).choices(self.parts, shares)[0]

    def drawn(self, seed: int, episodes: int) -> set[str]:
        """Name the parts that gave any of the first so many episodes."""
        names: set[str] = set()
        for position in range(episodes):
            names.add(self.part_at(seed, position).name)
            if len(names) == len(self.parts):
                break
        return names

    def at(self, seed: int, position: int) -> tuple[str, Episode]:
        """Give an episode, with the name of the item that it came from."""
        part = self.part_at(seed, position)
        return part.name, part.source.at(seed, position)


def open_mixture(
    items: Sequence[MixtureItem], split: str, sampling: Sampling, stored: Callable[[str], Source]
) -> Mixture:
    """Open each item's source, a dataset's by `stored`. Each `split` has its own episodes."""

    def source(item: MixtureItem) -> Source:
        if item.design:
            return item.family.source(item.name, item.design, split, sampling)
        with naming(about_item(item.name)):
            return stored(str(item.data_dir))

    return Mixture([Part(item.name, item.share, source(item)) for item in items])


def about_item(name: str) -> str:
    return f"The mixture's item {name!r}"


# A mixture as a dataset on disk.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MixedPlan(DatasetPlan):
    items: Sequence[MixtureItem] = ()

    def check(self) -> None:
        if self.sampler != "fast":
            raise UserError("A mixture is drawn by the fast sampler. Drop --sampler.")
        for name in filter(None, (item.data_dir for item in self.items)):
            self._check_dataset(name)

    def drawing(self, split: str, excluded: Excluded) -> Draw:
        sampling = Sampling(excluded=excluded)
        mixture = open_mixture(
            self.items, split, sampling, lambda dataset: Stored(load_split(dataset, split))
        )

        def draw(index: int) -> tuple[str, Drawn]:
            name, episode = mixture.at(self.seed, index)
            next(item for item in self.items if item.name == name).family.check_fits_a_file(episode)
            return name, Drawn(episode, 0, 0)

        return draw

    def describe(self, redrawn: Mapping[str, int], tally: Tally) -> dict[str, Any]:
        drawn = tally.items
        for name in (item.name for item in self.items if item.name not in drawn):
            _log.warning("No training episode is of the item %r. Raise its weight.", name)
        distribution = distribution_of([item for item in self.items if item.name in drawn])
        return {
            **{"format_version": FORMAT_VERSION, "sampler": self.sampler, "seed": self.seed},
            "train": {"episodes": self.training_episodes, "distribution": distribution},
            "val": {"episodes": self.validation_episodes},
        }

    def _check_dataset(self, name: str) -> None:
        with naming(about_item(name)):
            train = load_split(name, "train")
            validation = load_split(name, "val") if self.validation_episodes else ()
        if validation and validation[0].source == train[0].source:
            raise UserError(
                f"{about_item(name)} has no val/ of its own, so training episodes would "
                "stand in validation. Name a dataset's folder, or give --nsamp_val 0."
            )
        if len(train) < self.training_episodes:
            _log.warning(
                "%s has only %d episodes, so some may be written twice. Those that mlc-train sets "
                "aside would then be trained on too; streaming the mixture avoids that.",
                *(name, len(train)),
            )
