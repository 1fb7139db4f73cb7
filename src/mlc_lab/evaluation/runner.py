"""An evaluation: learners meet episodes, and a result folder fills piece by piece."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import own_code_hash, package_versions
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import Condition
from mlc_lab.evaluation.given_answers import GivenAnswers
from mlc_lab.evaluation.identity import check_seeds
from mlc_lab.evaluation.overlap import trained_on, with_training
from mlc_lab.evaluation.result_folder import ResultFolder
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.scoring import ModelSpec, answer_rows, as_shown_to, parse_predictions
from mlc_lab.evaluation.summaries import (
    Summary,
    accuracy_table,
    compare,
    count_errors,
    strict_scores,
    summarise,
    with_strict,
    without_models,
)
from mlc_lab.evaluation.tables import Frame, Record, as_csv
from mlc_lab.learners.language.learner import LanguageLearner
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.files.datasets import content_hash

_SECONDS_BETWEEN_SAVES = 2.0


class Findings(NamedTuple):
    """Of the models that answered everything."""

    run: Mapping[str, Any]
    rows: Frame
    summaries: Sequence[Summary]
    files: Mapping[str, bytes]
    is_replacing: bool = False
    """Nothing that the folder held before may be used."""
    afresh: Collection[str] = ()
    """Nothing that it held of these models may be used."""

    def with_files(self, files: Mapping[str, bytes]) -> "Findings":
        return self._replace(files={**self.files, **files})


@dataclass(frozen=True)
class Experiment:
    episodes: Mapping[Condition, Sequence[Episode]]
    seed: int = 0
    design: Mapping[str, Any] = field(default_factory=dict)
    records: Mapping[Condition, Mapping[str, Any]] = field(default_factory=dict)
    """`design` and these, for the whole and for each condition, go into `run.json`."""
    analyse: Callable[[Findings], Findings] = lambda findings: findings
    further_queries: int = 0
    """At most this many that the analysis asks of each learner, for a dry run to count."""
    family: Family = COLOURS


def evaluate(
    specs: Sequence[ModelSpec],
    experiment: Experiment,
    out_dir: Path,
    *,
    command: Sequence[str] = (),
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Score what `out_dir` still lacks, and summarise all that it then holds."""
    episodes = {
        condition: [replace(episode, condition=condition.label) for episode in group]
        for condition, group in experiment.episodes.items()
    }
    for spec in specs:
        if isinstance(spec.learner, GivenAnswers | LanguageLearner):
            spec.learner.expect([e for group in episodes.values() for e in group])
    caps = {condition: condition.cap_for(group) for condition, group in episodes.items()}
    # Every unknown token is found before the first answer is computed.
    shown = [{c: as_shown_to(spec, group) for c, group in episodes.items()} for spec in specs]
    run = _describe(specs, experiment, caps, command)
    by_label = {condition.label: group for condition, group in episodes.items()}
    check_seeds(run, run["models"])
    with ResultFolder.open(out_dir, run, by_label, overwrite=overwrite, resume=resume) as folder:
        check_seeds(folder.run, run["models"])
        for spec, groups in zip(specs, shown, strict=True):
            _check_nothing_is_asked_twice(folder, spec, groups)
        folder.start()
        verdicts = _determine(folder, specs, episodes, experiment.family)
        for spec, groups in zip(specs, shown, strict=True):
            _score_missing(folder, spec, groups, caps, verdicts, experiment.family)
        _finish(folder, experiment, by_label)
    return Result(out_dir)


def _describe(
    specs: Sequence[ModelSpec],
    experiment: Experiment,
    caps: Mapping[Condition, int],
    command: Sequence[str],
) -> dict[str, Any]:
    (name,) = {condition.experiment for condition in experiment.episodes}
    columns = experiment.family.columns(chain.from_iterable(experiment.episodes.values()))
    return {
        "command": list(command),
        "experiment": name,
        "seed": experiment.seed,
        "design": {**experiment.design, **experiment.family.record},
        **({"columns": columns} if columns else {}),
        "settings": {
            condition.label: {
                "episodes": len(group),
                "data_sha256": content_hash(group),
                "decoder_cap": caps[condition],
                **({"expect": condition.expect} if condition.expect else {}),
                **experiment.records.get(condition, {}),
            }
            for condition, group in experiment.episodes.items()
        },
        "models": {e.label: {"identity": dict(e.identity), **e.details} for e in specs},
        "versions": package_versions(),
        "code_sha256": own_code_hash(),
    }


def _check_nothing_is_asked_twice(
    folder: ResultFolder,
    spec: ModelSpec,
    groups: Mapping[Condition, Sequence[tuple[Episode, Episode]]],
) -> None:
    """Other code reads a language model's stored replies again, which is free if all are there."""
    if not isinstance(spec.learner, LanguageLearner):
        return
    tasks = [
        given.task
        for condition, group in groups.items()
        for episode, given in group
        if folder.is_outdated(spec.label, condition.label, episode)
    ]
    if requests := sum(map(len, spec.learner.missing(tasks))):
        raise UserError(
            f"The folder's answers of {spec.label!r} are from other code of mlc-lab, and "
            f"scoring it again would repeat {requests} requests whose replies are not stored. "
            "To keep its score, leave it out of --models; mlc-report reads the folder as it is. "
            "Or name the file of its replies with --replies, or give --overwrite to ask again."
        )


def _determine(
    folder: ResultFolder,
    specs: Sequence[ModelSpec],
    episodes: Mapping[Condition, Sequence[Episode]],
    family: Family,
) -> dict[Condition, dict[str, list[bool | None]]]:
    waiting = [
        (condition, episode)
        for condition, group in episodes.items()
        for episode in group
        if not all(folder.has(spec.label, condition.label, episode) for spec in specs)
    ]
    verdicts: dict[Condition, dict[str, list[bool | None]]] = {c: {} for c in episodes}
    for condition, episode in tqdm(
        waiting, "Determined?", unit=" episodes", leave=False, disable=None
    ):
        verdicts[condition][episode.id] = family.determined(episode)
    return verdicts


def _score_missing(
    folder: ResultFolder,
    spec: ModelSpec,
    groups: Mapping[Condition, Sequence[tuple[Episode, Episode]]],
    caps: Mapping[Condition, int],
    verdicts: Mapping[Condition, Mapping[str, Sequence[bool | None]]],
    family: Family,
) -> None:
    label, total = spec.label, sum(map(len, groups.values()))
    done = total - folder.lacking(label)
    bar = tqdm(desc=label, total=total, initial=done, unit=" episodes", leave=False, disable=None)
    unsaved: list[Record] = []
    saved_at = time.monotonic()
    try:
        for condition, group in groups.items():
            missing = [pair for pair in group if not folder.has(label, condition.label, pair[0])]
            for rows in answer_rows(
                spec, condition, missing, caps[condition], verdicts[condition], family
            ):
                unsaved += rows
                bar.update()
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    folder.add(unsaved)
                    unsaved, saved_at = [], time.monotonic()
    finally:
        bar.close()
        folder.add(unsaved)


def _finish(
    folder: ResultFolder, experiment: Experiment, episodes: Mapping[str, Sequence[Episode]]
) -> None:
    models = folder.run["models"]
    if lacking := {model: count for model in models if (count := folder.lacking(model))}:
        folder.run["incomplete"] = lacking
    rows = without_models(parse_predictions(folder.predictions, folder.run), lacking)
    findings = _findings(folder.run, rows)._replace(
        is_replacing=folder.is_replacing, afresh=folder.afresh
    )
    marks = trained_on(models, folder.run["settings"], episodes)
    findings = findings._replace(summaries=with_training(findings.summaries, marks))
    findings = experiment.analyse(findings) if len(rows) else findings
    folder.finish(findings.summaries, findings.files)


def _findings(run: Mapping[str, Any], rows: Frame) -> Findings:
    summaries, files = with_strict(summarise(rows), strict_scores(rows, run["models"])), {}
    if len(rows):
        files["errors.csv"] = as_csv(count_errors(rows))
        files["accuracy.csv"] = as_csv(accuracy_table(summaries))
    if comparisons := compare(rows):
        files["comparisons.csv"] = as_csv(comparisons)
    return Findings(run, rows, summaries, files)
