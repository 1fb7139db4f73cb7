"""Level 1: the score on held-out episodes, and how new those episodes are."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Unpack

from tqdm import tqdm

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.core.episodes import Episode, in_memory
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.runner import Experiment, Findings
from mlc_lab.evaluation.summaries import accuracy, seed_groups
from mlc_lab.evaluation.tables import Frame, as_csv, parse_table
from mlc_lab.experiments.designed import evaluate_drawn
from mlc_lab.experiments.running import (
    Episodes,
    Evaluation,
    Options,
    first_episodes,
    is_drawn,
    settle_task,
)
from mlc_lab.loading import Models
from mlc_lab.tasks.choosing import task_behind
from mlc_lab.tasks.colours.benchmark import BENCHMARK
from mlc_lab.tasks.colours.drawing import Drawing
from mlc_lab.tasks.colours.structure import Census
from mlc_lab.tasks.datasets import description_of, load_split
from mlc_lab.tasks.family import Family

_log = logging.getLogger(__name__)
_GROUP_COLUMNS = ("model", "by", "group", "episodes", "queries", "accuracy", "ci_low", "ci_high")


@with_plain_arguments
def validation(
    models: Models,
    out_dir: str | Path,
    *,
    data: Episodes = BENCHMARK,
    limit: int | None = None,
    decoder_cap: int | None = None,
    **options: Unpack[Options],
) -> Result:
    """`mlc-score validation`. `data` is its `--validation`, and `limit` its `--episodes`."""
    data = data if isinstance(data, str | Path | Episode) else list(data)
    family = settle_task(options, data)
    if is_drawn(family, data):
        drawn = [Condition(VALIDATION, VALIDATION, family.ordinary(), decoder_cap)]
        count = family.test_episodes if limit is None else limit
        return evaluate_drawn(Evaluation(models, out_dir, **options), drawn, count, Drawing(), {})
    episodes = first_episodes(data, limit, by_condition=True)
    run = Evaluation(models, out_dir, **options)
    check_is_their_task(family, data, {spec.identity.get("control") for spec in run.specs})
    run.warn_of_overlap(episodes)
    groups = {
        Condition(VALIDATION, label, decoder_cap=decoder_cap): group
        for label, group in by_condition(run.names.given_to(episodes)).items()
    }
    return run.evaluate(Experiment(groups))


def by_condition(episodes: Iterable[Episode]) -> dict[str, list[Episode]]:
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.condition or VALIDATION, []).append(episode)
    for label, group in groups.items():
        if not label.isprintable() or len({e.id for e in group}) < len(group):
            raise UserError(
                f"{group[0].where}: {label!r} cannot name a condition. Give printable "
                f"characters, and do not use {VALIDATION!r} beside episodes that have none."
            )
    return groups


def _tasks_of_dataset(data: Episodes) -> set[str]:
    """Name the tasks that `mlc-generate` recorded for a dataset."""
    if not isinstance(data, str | Path):
        return set()
    described = description_of(Path(data).parent if Path(data).name == "val" else data)
    parts = described.get("train", {}).get("distribution", ())
    return {part["task"]["name"] for part in parts if "task" in part}


def check_is_their_task(family: Family, data: Episodes, controls: Iterable[object] = ()) -> None:
    """Refuse episodes of another task, whose 0% from this one's ideal learner would mislead."""
    drawer = task_behind(data)
    drawers = {drawer.name} if drawer else _tasks_of_dataset(data)
    if not drawers or family.name in drawers:
        return
    said = f"These episodes are of the task {min(drawers)}"
    if family.record or not family.controls.keys().isdisjoint(controls):
        raise UserError(f"{said}, and not of {family.name}. Name theirs with --task.")
    _log.warning("%s. Without --task, nothing tells which queries are determined.", said)


@with_plain_arguments
def structure(
    models: Models,
    out_dir: str | Path,
    *,
    dataset: str | Path = BENCHMARK,
    against: str | Path | None = None,
    **options: Unpack[Options],
) -> Result:
    """`benchmark_analysis structure`: a validation result, and the dataset's analysis."""
    from mlc_lab.reporting.figures import TABLES, structure_figure
    from mlc_lab.reporting.plots import image_files

    run = Evaluation(models, out_dir, **options)
    if not run.family.benchmark:
        raise run.family.lacks("structure")
    names = [paths.portable(name) for name in (dataset, against) if name is not None]
    splits = [_both_splits(name) for name in (dataset, against) if name is not None]
    episodes = in_memory(splits[0]["val"])
    run.warn_of_overlap(episodes)
    censuses = list(map(_censuses, splits))
    training, tables = censuses[0]["train"], _dataset_tables(names, censuses)

    def analyse(findings: Findings) -> Findings:
        accuracies = list(_accuracy_by_group(findings.rows, episodes, training))
        files = {
            f"{n}.csv": as_csv(t) for n, t in {**tables, "accuracy_by_group": accuracies}.items()
        }
        if run.with_figures:
            figure = structure_figure(*(parse_table(files[f"{n}.csv"].decode()) for n in TABLES))
            files |= image_files(figure, "structure")
        return findings.with_files(files)

    design = {"datasets": names, "training_episodes": training.episodes}
    condition = Condition(VALIDATION, VALIDATION)
    return run.evaluate(
        Experiment({condition: run.names.given_to(episodes)}, design=design, analyse=analyse)
    )


def _both_splits(dataset: str | Path) -> dict[str, Sequence[Episode]]:
    """Load a dataset's `train` and `val`. The folder of either stands for the whole dataset."""
    name = Path(dataset)
    name = name.parent if name.name in ("train", "val") else name
    folder = paths.find(name, "datasets")
    if folder and name.name != BENCHMARK:
        for split in ("train", "val"):
            if not (folder / split).is_dir():
                raise UserError(f"{folder} has no {split}/. Name a dataset with train/ and val/.")
    return {split: load_split(name, split) for split in ("train", "val")}


def _censuses(splits: Mapping[str, Sequence[Episode]]) -> dict[str, Census]:
    validation = Census.of(splits["val"])
    training = tqdm(splits["train"], "Reading train/", unit=" episodes", leave=False, disable=None)
    return {"train": Census.of(training, sought=validation), "val": validation}


def _dataset_tables(
    names: Sequence[str], censuses: Sequence[Mapping[str, Census]]
) -> dict[str, list[dict[str, object]]]:
    """Make the tables that describe the first dataset, by the names of their files."""
    ours = censuses[0]
    pairs = {"train against val": (ours["train"], ours["val"])}
    for theirs in censuses[1:]:
        pairs |= {f"{split} against the other's": (ours[split], theirs[split]) for split in ours}
    return {
        "overlap": ours["train"].overlap(ours["val"]),
        "distributions": [
            {"dataset": name, "split": split, **row}
            for name, both in zip(names, censuses, strict=True)
            for split, census in both.items()
            for row in census.rows()
        ],
        "distances": [
            {"between": between, "feature": feature, "total_variation": round(distance, 4)}
            for between, (one, other) in pairs.items()
            for feature, distance in one.distances(other).items()
        ],
    }


def _accuracy_by_group(
    rows: Frame, episodes: Sequence[Episode], training: Census
) -> Iterator[dict[str, object]]:
    known = training.keys["structure_ordered"]
    structures = {
        e.id: "seen" if e.grammar.structure_key() in known else "unseen"
        for e in episodes
        if e.grammar
    }
    groups = {
        ("structure", kind): rows["episode"].map(structures) == kind for kind in ("seen", "unseen")
    }
    for depth in sorted(rows["nesting"].dropna().unique()):
        groups["nesting", str(depth)] = (rows["nesting"] == depth).fillna(False)
    scores = {group: accuracy(rows, only=is_member) for group, is_member in groups.items()}
    for model in seed_groups(rows["model"].unique()):
        for group, own in scores.items():
            if score := own.get((model, VALIDATION)):
                yield dict(zip(_GROUP_COLUMNS, (model, *group, *score), strict=True))
