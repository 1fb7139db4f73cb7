"""What a report says of one experiment, on one choice of queries."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from mlc_lab.evaluation.identity import EPISODE_WARNINGS, seed_warnings
from mlc_lab.evaluation.summaries import (
    LEVEL,
    Comparison,
    Marks,
    Summary,
    by_model_and_condition,
    compare,
    error_types_in,
    model_of,
    seed_groups,
    strict_scores,
)
from mlc_lab.evaluation.tables import Frame, Record, records
from mlc_lab.reporting import figures
from mlc_lab.reporting.labels import Labels
from mlc_lab.reporting.sections import Answers, Section, counted
from mlc_lab.reporting.tables import Table, percent, score_columns, with_interval
from mlc_lab.reporting.verdicts import MatchedControl, Test, judge_section, match_table, matches_for

# The tables that stand beside a section's verdicts.


def side_tables(answers: Answers, learners: Collection[str], queries: str) -> list[Table]:
    def of_learners(rows: Frame) -> Frame:
        labels = rows["model"].unique()
        own = [label for label in labels if label in learners or model_of(label) in learners]
        return counted(rows[rows["model"].isin(own)], queries)

    scored = of_learners(answers.scored)
    tables = [
        *(() if answers.changed is None else [_same(counted(answers.changed, queries))]),
        _strict(of_learners(answers.rows), answers.labels),
        _seeds(scored),
        _errors(of_learners(answers.rows), with_unseen=not answers.section.task),
        _comparisons(scored),
    ]
    named = [table._replace(judged_on=answers.judged_on(queries)) for table in tables]
    return [*_people(answers.section, answers.labels), *named]


def _strict(rows: Frame, labels: Labels) -> Table:
    scores = strict_scores(rows, labels.models)
    body = [[condition, model, with_interval(*s[2:])] for (model, condition), s in scores.items()]
    data = [
        {"condition": c, "model": m} | score_columns(s, "strict_") for (m, c), s in scores.items()
    ]
    caption = "Strict accuracy: only what stands between <answer> and </answer> counts"
    return Table("strict", caption, ["condition", "model", "strict"], body, 2, data=data)


def _errors(rows: Frame, *, with_unseen: bool) -> Table:
    counts = Counter(
        pair for pair in zip(rows["model"], rows["error_type"], strict=True) if pair[1]
    )
    models = list(rows["model"].unique())
    body = [
        [kind.replace("_", " "), *(str(counts[m, kind]) for m in models)]
        for kind in error_types_in(rows)
        if with_unseen or any(counts[m, kind] for m in models)
    ]
    return Table("errors", "Wrong answers by kind", ["error", *models], body if counts else [])


def _comparisons(rows: Frame) -> Table:
    found = compare(rows)
    counts = Counter((c.model_a, c.model_b) for c in found)
    findings = [_in_words(c, counts[c.model_a, c.model_b]) for c in found]
    body = [
        [
            *(c.condition, c.model_a, c.model_b, finding),
            f"{100 * c.difference:+.1f} ({100 * c.ci_low:+.1f} to {100 * c.ci_high:+.1f})",
            f"{c.p_value:.2g}" if c.p_value >= 0.001 else "<0.001",
        ]
        for c, finding in zip(found, findings, strict=True)
    ]
    header = ("condition", "A", "B", "finding", "A less B, in points (95% interval)", "p")
    data = [c._asdict() | {"finding": finding} for c, finding in zip(found, findings, strict=True)]
    caption = "Differences between these scores, paired by episode"
    return Table("comparisons", caption, header, body, 4, data=data)


def _in_words(comparison: Comparison, conditions: int) -> str:
    if comparison.p_value >= LEVEL:
        return "no difference shown"
    ahead = f"{comparison.model_a if comparison.difference > 0 else comparison.model_b} is ahead"
    if conditions == 1:
        return ahead
    still = "also" if comparison.p_holm < LEVEL else "but not"
    return f"{ahead}, {still} after Holm's correction for {conditions} conditions"


def _seeds(rows: Frame) -> Table:
    groups, body = seed_groups(rows["model"].unique()), []
    for model, conditions in by_model_and_condition(rows, pool_seeds=True).items():
        for condition, own in conditions.items():
            if seeds := Marks.of(own).seeds:
                by_label = dict(zip(own["model"].unique(), seeds, strict=True))
                each = ", ".join(percent(by_label.get(s)) or "not run" for s in groups[model])
                body.append([model, condition, percent(fmean(seeds)), percent(stdev(seeds)), each])
    header = ("model", "condition", "mean", "SD", "seeds")
    return Table("seeds", "Accuracy across seeds", header, body, 2)


def _same(changed: Frame) -> Table:
    grouped = by_model_and_condition(changed, pool_seeds=True)
    scores = {
        (change, model): score
        for model, changes in grouped.items()
        for change, rows in changes.items()
        if (score := Marks.of(rows, "same").score())
    }
    cells = {key: with_interval(*score[2:]) for key, score in scores.items()}
    body = [
        [change, *(cells.get((change, model), "") for model in grouped)]
        for change in changed["condition"].unique()
    ]
    data = [
        {"condition": c, "model": m} | score_columns(s, "same_") for (c, m), s in scores.items()
    ]
    caption = "Answers that stay the same, right or wrong"
    return Table("same", caption, ["change", *grouped], body, data=data)


def _people(section: Section, labels: Labels) -> Iterator[Table]:
    def merged(name: str) -> list[Record]:
        return [
            row | {"model": labels.of(r, row["model"])} if row["model"] in r.run["models"] else row
            for r in section.results
            if name in r.run.get("more_files", ())
            for row in records(r.frame(name))
        ]

    def decimal(value: float | None, digits: int) -> str:
        return "" if value is None else f"{value:.{digits}f}"

    by_model = {
        row["model"]: [
            *(row["model"], percent(row["accuracy"]), decimal(row["correlation"], 2)),
            *(percent(row["sampled_accuracy"]), decimal(row["lapse"], 3)),
            decimal(row["log_likelihood"], 1),
        ]
        for row in merged("people.csv")
    }
    header = ("", "accuracy", "r by item", "sampling", "lapse", "log-likelihood")
    yield Table(
        "people", "Beside the participants of Lake & Baroni (2023)", header, list(by_model.values())
    )
    yield bias_table(merged("biases.csv"))


def bias_table(rows: Sequence[Record]) -> Table:
    """From the rows of `biases.csv`."""
    counts = {(r["task"], r["bias"], r["model"]): f"{r['shown']} of {r['of']}" for r in rows}
    models = list(dict.fromkeys(model for *_, model in counts))
    tasks = dict.fromkeys(key[:2] for key in counts)
    body = [[*task, *(counts.get((*task, model), "") for model in models)] for task in tasks]
    header = ["task", "bias", *models]
    return Table("biases", "Answers that show a human bias", header, body, 2, judged_on="")


# The chapter


@dataclass(frozen=True)
class Chapter:
    section: Section
    name: str
    """Safe as a file name and as an anchor."""
    tests: Sequence[Test]
    tables: Sequence[Table]
    summaries: Sequence[Summary]
    structure: Mapping[str, Frame]
    """The tables of a benchmark analysis, if one of its folders holds one."""
    warnings: Sequence[tuple[str, str]]
    """A learner, and why its scores here are not what they seem."""
    judged_on: str
    matches: Mapping[tuple[str, str], MatchedControl]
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


def _structure(section: Section) -> dict[str, Frame]:
    for result in section.results:
        if "overlap.csv" in result.run.get("more_files", ()):
            return {name: result.frame(f"{name}.csv") for name in figures.TABLES}
    return {}
