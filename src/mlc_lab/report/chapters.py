"""What a report says of one experiment, on one choice of queries."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.identity import EPISODE_WARNINGS, seed_warnings
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.evaluation.tables import Row
from mlc_lab.report import structure_figure
from mlc_lab.report.answers import Answers
from mlc_lab.report.hierarchy import Test, judge_section
from mlc_lab.report.labels import Labels
from mlc_lab.report.matched import Match, match_table, matches_for
from mlc_lab.report.sections import Section
from mlc_lab.report.side_tables import side_tables
from mlc_lab.report.tables import Table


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
    warnings: Sequence[tuple[str, str]]
    """A learner, and why its scores here are not what they seem."""
    judged_on: str
    matches: Mapping[tuple[str, str], Match]
    """By learner and probe."""
    answers: Answers = field(repr=False)


def chapter_of(
    answers: Answers,
    name: str,
    ordinary: Sequence[tuple[Answers, str]],
    learners: Collection[str],
    queries: str,
    threshold: float,
) -> Chapter:
    section, labels = answers.section, answers.labels
    judged_on, matches = (
        answers.judged_on(queries),
        matches_for(answers, ordinary, learners, queries),
    )
    tables = [match_table(matches, judged_on), *side_tables(answers, learners, queries)]
    pooled = {s.model for s in answers.summaries if s.seed_sd is not None}
    warnings = [own for own in seed_warnings(labels.models).items() if own[0] in pooled]
    return Chapter(
        section,
        name,
        judge_section(answers, learners, queries, threshold),
        [table for table in tables if table.rows],
        answers.summaries,
        _structure(section),
        warnings + episode_warnings(section, labels),
        judged_on,
        matches,
        answers,
    )


def episode_warnings(section: Section, labels: Labels) -> list[tuple[str, str]]:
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
