"""What a report says: its verdicts, tables and failures, before any of it is drawn."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation import consistency
from mlc_lab.evaluation.episode_scores import model_of, seed_groups
from mlc_lab.evaluation.identity import EPISODE_WARNINGS, seed_warnings
from mlc_lab.evaluation.inspection_files import is_inspection
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.model_spec import is_reference
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.summaries import Summary, summarise
from mlc_lab.evaluation.tables import Frame, Row
from mlc_lab.evaluation.trained_on import trained_on
from mlc_lab.report import mechanism, structure_figure
from mlc_lab.report.failures import Failures
from mlc_lab.report.hierarchy import Outcome, Test, judge_section
from mlc_lab.report.labels import Labels
from mlc_lab.report.mechanism import Inspection
from mlc_lab.report.sections import Section, group_into_sections, load
from mlc_lab.report.side_tables import side_tables
from mlc_lab.report.tables import Table
from mlc_lab.tasks.sampled_family import STEPS

# A chapter with one of these as its anchor would take that element's place in the page's script.
_IDS_OF_THE_PAGE = (
    *("verdicts", "failures", "learners", "data", "case", "position", "previous", "next"),
    *("pick-model", "pick-test", "pick-condition", "pick-error"),
)


@dataclass(frozen=True)
class Chapter:
    section: Section
    name: str
    """Safe as a file name and as an anchor."""
    tests: Sequence[Test]
    tables: Sequence[Table]
    summaries: Sequence[Summary]
    structure: Mapping[str, Sequence[Row]]
    """The tables of a benchmark analysis, if one of its folders holds one."""
    warnings: Sequence[tuple[str, str]] = ()
    """A learner, and why its scores here are not what they seem."""


@dataclass(frozen=True)
class Contents:
    threshold: float
    learners: Sequence[str]
    models: Mapping[str, Mapping[str, Any]]
    """What `run.json` says of each label, those of the controls too."""
    chapters: Sequence[Chapter]
    inspections: Sequence[Inspection]
    failures: Failures
    incomplete: Sequence[tuple[str, str]]
    """Each model that has not finished an experiment, with its name."""
    warnings: Sequence[str]

    def baselines(self, chapter: Chapter) -> dict[str, Outcome]:
        """Each model's outcome in the first validation of that chapter's task that has it."""
        own = [c for c in self.chapters if c.section.task == chapter.section.task]
        validations = [c for c in own if c.section.kind is Kind.BENCHMARK]
        return {m: own for c in validations[::-1] for m, own in c.tests[0].outcomes.items()}


def gather(
    results: Sequence[Result], threshold: float, failures: int, left_out: Sequence[str] = ()
) -> Contents:
    labels, browsed, names = Labels(results), Failures(failures), set(_IDS_OF_THE_PAGE)
    named = [label for label in labels.models if not is_reference(label)]
    named = named or list(labels.models)
    learners = list(seed_groups(named))
    chapters = []
    sections = group_into_sections([result for result in results if not is_inspection(result)])
    for section in tqdm(sections, "Verdicts", leave=False, disable=None):
        episodes, rows = load(section, labels)
        if len(rows):
            name = _claim_name(section.title, names)
            chapters.append(_chapter(section, name, episodes, rows, labels, learners, threshold))
            has_steps = all(STEPS in r.run.get("columns", ()) for r in section.results)
            browsed.add(section.title, episodes, rows, named, has_steps)
    inspected = group_into_sections(list(filter(is_inspection, results)))
    merged = [
        mechanism.merge(section.results, labels, section.title, _claim_name(section.title, names))
        for section in inspected
    ]
    inspections = [inspection for inspection in merged if inspection.accuracies]
    if not chapters and not inspections:
        raise UserError("No model has finished in these folders. Run their commands again.")
    incomplete = [
        (labels.of(result, label), result.run["experiment"])
        for result in results
        for label in result.run.get("incomplete", ())
    ]
    warnings = [*left_out, *labels.warnings]
    warnings += [f"{model}: {said}." for model, said in seed_warnings(labels.models).items()]
    warnings += [
        f"{model}, in {section.title}: {said}."
        for section in (*sections, *inspected)
        for model, said in _of_episodes(section, labels)
    ]
    return Contents(
        threshold, learners, labels.models, chapters, inspections, browsed, incomplete, warnings
    )


def _chapter(
    section: Section,
    name: str,
    episodes: Mapping[str, Sequence[Episode]],
    rows: Frame,
    labels: Labels,
    learners: Collection[str],
    threshold: float,
) -> Chapter:
    summaries, changed = summarise(rows), None
    if section.kind is Kind.CHANGES:
        changed = consistency.consistency_rows(rows, episodes)
        summaries = consistency.with_consistency(summaries, changed)
    training = trained_on(labels.models, section.run["settings"], episodes)
    tests = judge_section(section, rows, changed, learners, threshold, training)
    tables = side_tables(section, labels, rows, summaries, learners)
    pooled = {s.model for s in summaries if s.seed_sd is not None}
    warnings = [own for own in seed_warnings(labels.models).items() if own[0] in pooled]
    warnings += _of_episodes(section, labels)
    return Chapter(section, name, tests, tables, summaries, _structure(section), warnings)


def _of_episodes(section: Section, labels: Labels) -> list[tuple[str, str]]:
    warnings = (
        (model_of(labels.of(result, label)), said)
        for result in section.results
        for label, model in result.run["models"].items()
        for said in model.get(EPISODE_WARNINGS, ())
    )
    return list(dict.fromkeys(warnings))


def _structure(section: Section) -> dict[str, list[Row]]:
    for result in section.results:
        if "overlap.csv" in result.run.get("more_files", ()):
            return {name: result.table(f"{name}.csv") for name in structure_figure.TABLES}
    return {}


def _claim_name(title: str, taken: set[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9-]+", "_", title).strip("_").lower() or "sweep"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
