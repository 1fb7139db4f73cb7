"""What a report says: its verdicts, tables and failures, before any of it is drawn."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.core.conditions import VALIDATION
from mlc_lab.evaluation.defaults import ALL, DETERMINED
from mlc_lab.evaluation.episode_scores import seed_groups
from mlc_lab.evaluation.identity import seed_warnings
from mlc_lab.evaluation.inspection_files import is_inspection
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.model_spec import is_reference
from mlc_lab.evaluation.results import Result
from mlc_lab.report import mechanism
from mlc_lab.report.answers import Answers
from mlc_lab.report.chapters import Chapter, chapter_of, episode_warnings
from mlc_lab.report.failures import Failures
from mlc_lab.report.hierarchy import Outcome
from mlc_lab.report.labels import Labels
from mlc_lab.report.matched import ordinary_conditions
from mlc_lab.report.mechanism import Inspection
from mlc_lab.report.profile import Profile, profile_of
from mlc_lab.report.sections import group_into_sections, load
from mlc_lab.tasks.sampled_family import STEPS

# A chapter with one of these as its anchor would take that element's place in the page's script.
_IDS_OF_THE_PAGE = (
    *("verdicts", "failures", "learners", "data", "case", "position", "previous", "next"),
    *("pick-model", "pick-test", "pick-condition", "pick-error"),
    *("profile", "edges", "choices", "terms", "sources"),
)


@dataclass(frozen=True)
class Contents:
    threshold: float
    learners: Sequence[str]
    models: Mapping[str, Mapping[str, Any]]
    """What `run.json` says of each label, those of the controls too."""
    results: Sequence[Result]
    inspections: Sequence[Inspection]
    failures: Failures
    incomplete: Sequence[tuple[str, str]]
    """Each model that has not finished an experiment, with its name."""
    warnings: Sequence[str]
    queries: str = DETERMINED
    chapters: Sequence[Chapter] = ()
    profiles: Sequence[Profile] = ()
    """One for each task."""
    other: "Contents | None" = None
    """The same on the other choice of queries, unless nothing tells them apart."""

    def baselines(self, chapter: Chapter) -> dict[str, Outcome]:
        """Each model's outcome in the largest validation of that chapter's task that has it."""
        own = [c for c in self.chapters if c.section.task == chapter.section.task]
        validations = [c for c in own if c.section.kind is Kind.BENCHMARK]
        validations.sort(key=lambda c: c.section.run["settings"][VALIDATION]["episodes"])
        return {m: own for c in validations for m, own in c.tests[0].outcomes.items()}


def gather(
    results: Sequence[Result],
    threshold: float,
    failures: int,
    left_out: Sequence[str] = (),
    queries: str = DETERMINED,
) -> Contents:
    labels, browsed, names = Labels(results), Failures(failures), set(_IDS_OF_THE_PAGE)
    named = [label for label in labels.models if not is_reference(label)]
    named = named or list(labels.models)
    learners = list(seed_groups(named))
    answered: dict[str, Answers] = {}
    sections = group_into_sections([result for result in results if not is_inspection(result)])
    for section in tqdm(sections, "Reading", leave=False, disable=None):
        episodes, rows = load(section, labels)
        if len(rows):
            answered[_claim_name(section.title, names)] = Answers(section, labels, episodes, rows)
            has_steps = all(STEPS in r.run.get("columns", ()) for r in section.results)
            browsed.add(section.title, episodes, rows, named, has_steps)
    inspected = group_into_sections(list(filter(is_inspection, results)))
    merged = [
        mechanism.merge(section.results, labels, section.title, _claim_name(section.title, names))
        for section in inspected
    ]
    inspections = [inspection for inspection in merged if inspection.accuracies]
    if not answered and not inspections:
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
        for model, said in episode_warnings(section, labels)
    ]
    shared = Contents(
        threshold, learners, labels.models, results, inspections, browsed, incomplete, warnings
    )
    is_known = any(answers.judged_on(DETERMINED) != ALL for answers in answered.values())
    choices = dict.fromkeys([queries, DETERMINED, ALL] if is_known else [ALL])
    ordinary = ordinary_conditions(list(answered.values()))
    chosen, *other = (_judged(shared, answered, ordinary, own, names) for own in choices)
    return replace(chosen, other=other[0] if other else None)


def _judged(
    contents: Contents,
    answered: Mapping[str, Answers],
    ordinary: Sequence[tuple[Answers, str]],
    queries: str,
    names: set[str],
) -> Contents:
    standard = contents.learners, queries, contents.threshold
    bar = tqdm(answered.items(), "Verdicts", leave=False, disable=None)
    chapters = [chapter_of(answers, name, ordinary, *standard) for name, answers in bar]
    by_task: dict[str, list[Chapter]] = {}
    for chapter in chapters:
        by_task.setdefault(repr(chapter.section.task), []).append(chapter)
    taken = names - {"profile"}
    profiles = [
        profile_of(own, _claim_name("profile", taken), *standard) for own in by_task.values()
    ]
    return replace(contents, queries=queries, chapters=chapters, profiles=profiles)


def _claim_name(title: str, taken: set[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9-]+", "_", title).strip("_").lower() or "sweep"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
