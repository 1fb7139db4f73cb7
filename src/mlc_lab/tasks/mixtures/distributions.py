"""A training distribution as checkpoints and datasets record it: a list of designs with shares."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from mlc_lab.base import paths
from mlc_lab.base.provenance import lineage
from mlc_lab.base.settings import validate
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.designs.design import Design
from mlc_lab.tasks.files.datasets import BENCHMARK, description_of, is_benchmark
from mlc_lab.tasks.mixtures.items import Item

Component: TypeAlias = Mapping[str, Any]
"""A name, a share and the keys of `Design.record`, which it lacks if its design is unknown."""


def distribution_of(items: Sequence[Item]) -> list[Component]:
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
