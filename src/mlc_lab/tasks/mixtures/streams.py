"""A mixture: weighted sources of episodes, streamed into training or written to disk."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import validate
from mlc_lab.base.store import lineage
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import Source, Stored
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.designs.design import Design
from mlc_lab.tasks.colours.designs.sampling import Sampling
from mlc_lab.tasks.colours.samplers.episodes import Drawn, Excluded
from mlc_lab.tasks.colours.structure import Tally
from mlc_lab.tasks.files.datasets import (
    BENCHMARK,
    DatasetPlan,
    Draw,
    description_of,
    is_benchmark,
    load_split,
)
from mlc_lab.tasks.files.splits import FORMAT_VERSION
from mlc_lab.tasks.mixtures.items import MixtureItem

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
    return [_plain(name, validate(Parameters, given, f"The description of {name}"))]


def whole_distribution(training: Mapping[str, Any]) -> list[Component]:
    """From a checkpoint's record of its training, that of its parents included."""
    components: list[Component] = []
    for run in lineage(training):
        # A checkpoint without the record still names its dataset.
        dataset = run.get("dataset_config", {})
        name = dataset.get("data_dir", "unknown")
        is_usual = is_benchmark(Path(name), "train")
        named = _plain(BENCHMARK, Parameters()) if is_usual else {"name": name, "share": 1.0}
        # Under `retrieve`, no query is ever trained on.
        if dataset.get("condition") != "retrieve":
            components += run.get("distribution", [named])
    return components


def _plain(name: str, parameters: Parameters) -> Component:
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
        """The names of the parts that gave any of the first episodes."""
        names: set[str] = set()
        for position in range(episodes):
            names.add(self.part_at(seed, position).name)
            if len(names) == len(self.parts):
                break
        return names

    def at(self, seed: int, position: int) -> tuple[str, Episode]:
        """With the name of the item that gave it."""
        part = self.part_at(seed, position)
        return part.name, part.source.at(seed, position)


def open_mixture(
    items: Sequence[MixtureItem], split: str, sampling: Sampling, stored: Callable[[str], Source]
) -> Mixture:
    """`stored` opens a dataset. Different values of `split` give different episodes."""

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
