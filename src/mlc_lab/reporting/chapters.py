"""What a report says of one experiment: its verdicts, and the tables beside them."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, log
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import pandas

from mlc_lab.evaluation.identity import EPISODE_WARNINGS, seed_warnings
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.kinds import ALL, DETERMINED, THRESHOLD, Kind
from mlc_lab.evaluation.scoring import IDEALS, SHORTCUTS, is_shortcut
from mlc_lab.evaluation.summaries import (
    LEVEL,
    Comparison,
    Marks,
    Score,
    Summary,
    by_model_and_condition,
    compare,
    error_types_in,
    model_of,
    scores_by_case,
    seed_groups,
    strict_scores,
    where,
)
from mlc_lab.evaluation.tables import Frame, Record, records
from mlc_lab.reporting import figures
from mlc_lab.reporting.sections import Answers, Labels, Section, counted
from mlc_lab.reporting.tables import Table, case_table, percent, score_columns, with_interval
from mlc_lab.tasks.colours.structure import are_ordinary, limits_only_sizes

# From a score on determined queries to one word.


class Verdict(NamedTuple):
    word: Literal["holds", "fails", "unclear"]
    why: str = ""


def judge(
    determined: Score | None, threshold: float = THRESHOLD, at_best: Score | None = None
) -> Verdict:
    """Judge a score. `at_best` is what it would be if every unread reply were right.

    >>> judge(Score(20, 200, 1.0, 0.83, 1.0))
    Verdict(word='unclear', why='too few episodes: 20, and a perfect score needs 36')
    """
    if determined is None:
        return Verdict("unclear", "no determined queries")
    if determined.low > threshold:
        return Verdict("holds")
    if determined.high < threshold:
        if at_best and at_best.high >= threshold:
            unread = at_best.value - determined.value
            return Verdict("unclear", f"unread replies could add {100 * unread:.0f} points")
        return Verdict("fails")
    needed = ceil(log(0.025) / log(threshold))
    reason = (
        f"a perfect score needs {needed}"
        if determined.episodes < needed
        else "the score is near the threshold"
    )
    return Verdict("unclear", f"too few episodes: {determined.episodes}, and {reason}")


# Each learner's score and verdict on each test.


class JudgedScore(NamedTuple):
    model: str
    overall: Score
    determined: Score | None
    verdict: Verdict
    seeds: int
    trained_on: str | None = None
    judged_on: str = DETERMINED
    """Or `all` queries, by choice or because nothing tells which are determined."""

    @property
    def score(self) -> Score | None:
        return self.overall if self.judged_on == ALL else self.determined

    @property
    def shown(self) -> Score:
        return self.score or self.overall


@dataclass(frozen=True)
class Test:
    condition: str
    expect: str | None
    outcomes: Mapping[str, JudgedScore]

    @property
    def ideal(self) -> JudgedScore | None:
        return self._best(IDEALS[::-1])

    @property
    def shortcut(self) -> JudgedScore | None:
        return self._best([*SHORTCUTS, *filter(is_shortcut, self.outcomes)])

    def _best(self, models: Sequence[str]) -> JudgedScore | None:
        present = [self.outcomes[model] for model in models if model in self.outcomes]
        return max(present, key=lambda o: (o.shown.value, o.overall.value), default=None)


def judge_section(
    answers: Answers, learners: Collection[str], queries: str, threshold: float
) -> list[Test]:
    grouped = by_model_and_condition(answers.scored, pool_seeds=True)

    def name(model: str) -> str:
        """A seed that is alone here may have others in another section."""
        return model_of(model) if model_of(model) in learners else model

    def outcome(model: str, condition: str) -> JudgedScore:
        seeds = grouped[model][condition]
        on_all, determined = Marks.of(seeds), Marks.of(where(seeds, "determined"))
        overall, count = on_all.score(), seeds["model"].nunique()
        assert overall is not None
        judged_on = queries if seeds["determined"].notna().any() else ALL
        judged = on_all if judged_on == ALL else determined
        best = None
        if answers.at_best:
            rows = answers.at_best.rows_of(model, condition)
            best = Marks.of(rows if judged_on == ALL else where(rows, "determined")).score()
        verdict = judge(judged.score(), threshold, best)
        if verdict.why and not judge(replace(judged, seeds=()).score(), threshold, best).why:
            verdict = verdict._replace(why=f"too few seeds: {count}, and they differ")
        training = answers.training.get(model, {}).get(condition)
        return JudgedScore(
            name(model), overall, determined.score(), verdict, count, training, judged_on
        )

    tests = [
        Test(
            c, settings.get("expect"), {name(m): outcome(m, c) for m in grouped if c in grouped[m]}
        )
        for c, settings in answers.section.run["settings"].items()
    ]
    return [test for test in tests if test.outcomes]


def drop(outcome: JudgedScore, baselines: Mapping[str, JudgedScore]) -> float | None:
    """How far it lies below the learner's own validation score, on the same kind of queries."""
    baseline = baselines.get(outcome.model)
    if baseline is None or baseline is outcome or baseline.judged_on != outcome.judged_on:
        return None
    return baseline.score.value - outcome.score.value if baseline.score and outcome.score else None


def verdict_rows(
    title: str, tests: Sequence[Test], baselines: Mapping[str, JudgedScore]
) -> list[dict[str, object]]:
    return [
        {
            **{"experiment": title, "condition": test.condition, "model": outcome.model},
            **{"verdict": outcome.verdict.word, "why": outcome.verdict.why, "expect": test.expect},
            **score_columns(outcome.determined, "determined_"),
            **score_columns(outcome.overall, "all_"),
            "seeds": outcome.seeds,
            "drop": drop(outcome, baselines),
            "trained_on": outcome.trained_on,
            "judged_on": outcome.judged_on,
        }
        for test in tests
        for outcome in test.outcomes.values()
    ]


# Each probe's matched control: the learner on ordinary queries of the same lengths and nesting.
#
# Those come from the report's other results, weighted to the probe's mix of sizes.

_SIZES = ["input_length", "output_length", "nesting"]
# With fewer, one lucky episode could stand for much of a probe.
_FEWEST_EPISODES = 5


class MatchedControl(NamedTuple):
    share: float
    """Of the probe's queries, those whose sizes enough ordinary ones have."""
    probe: Score | None = None
    """On that share alone."""
    ordinary: Score | None = None


def ordinary_conditions(everything: Sequence[Answers]) -> list[tuple[Answers, str]]:
    def is_ordinary(answers: Answers, label: str) -> bool:
        if Kind.of(answers.section.run) is Kind.BENCHMARK:
            return are_ordinary(answers.episodes[label])
        settings = answers.section.run["settings"][label]
        return answers.section.kind is Kind.SWEEP and limits_only_sizes(settings)

    of_colours = (answers for answers in everything if not answers.section.task)
    return [(own, label) for own in of_colours for label in own.episodes if is_ordinary(own, label)]


def matches_for(
    probes: Answers,
    ordinary: Sequence[tuple[Answers, str]],
    learners: Collection[str],
    queries: str,
) -> dict[tuple[str, str], MatchedControl]:
    def names(answers: Answers) -> object:
        return answers.section.run.get("design", {}).get("names")

    if probes.section.kind is not Kind.PROBES or probes.section.task:
        return {}
    alike = [(answers, label) for answers, label in ordinary if names(answers) == names(probes)]
    if not alike:
        return {}
    # Places are the units, so each must hold about as much of the pool as any other.
    units = min(len(answers.episodes[label]) for answers, label in alike)
    parts = []
    for answers, label in alike:
        rows = counted(answers.rows[answers.rows["condition"] == label], queries)
        unit = rows["episode"].map(answers.places(label)).astype(int) % units
        parts.append(rows[["model", "correct", *_SIZES]].assign(unit=unit))
    pool, rows = pandas.concat(parts, ignore_index=True), counted(probes.rows, queries)
    owners = rows["model"].map(lambda label: label if label in learners else model_of(label))
    return {
        (str(model), str(probe)): _match(own, pool[pool["model"].isin(own["model"].unique())])
        for (model, probe), own in rows.groupby([owners, "condition"], sort=False)
        if model in learners
    }


def _match(probe: Frame, pool: Frame) -> MatchedControl:
    # Each seed must have answered each size, or the two scores would be of different seeds.
    episodes = pool.groupby([*_SIZES, "model"])["unit"].nunique()
    enough = (episodes >= _FEWEST_EPISODES).groupby(_SIZES).sum() == probe["model"].nunique()
    matched = probe[probe.set_index(_SIZES).index.isin(enough.index[enough])]
    if not len(matched):
        return MatchedControl(0.0)
    shares = matched.groupby(_SIZES).size().rename("share") / len(matched)
    pool = pool.join(shares, on=_SIZES, how="inner")
    weights = pool["share"] / pool.groupby([*_SIZES, "model"])["share"].transform("size")
    weighted = pool.assign(asked=weights, right=weights * pool["correct"])
    by_unit = weighted.groupby("unit")[["right", "asked"]].sum()
    seeds = weighted.groupby("model")["right"].sum().tolist()
    low, high = accuracy_interval(by_unit["right"].tolist(), by_unit["asked"].tolist(), seeds)
    value = round(sum(seeds) / len(seeds), 12)
    ordinary = Score(len(by_unit), len(pool) // len(seeds), value, round(low, 4), round(high, 4))
    return MatchedControl(len(matched) / len(probe), Marks.of(matched).score(), ordinary)


def match_table(matches: Mapping[tuple[str, str], MatchedControl], judged_on: str) -> Table:
    def cell(score: Score | None) -> str:
        return with_interval(*score[2:]) if score else ""

    rows = [
        [probe, model, percent(match.share, 0), cell(match.probe), cell(match.ordinary)]
        for (model, probe), match in matches.items()
    ]
    data = [
        {"condition": probe, "model": model, "share_matched": match.share}
        | score_columns(match.probe, "probe_")
        | score_columns(match.ordinary, "ordinary_")
        for (model, probe), match in matches.items()
    ]
    header = ("probe", "model", "queries with a match", "the probe, on those", "ordinary episodes")
    caption = "Matched controls: ordinary queries of the same lengths and nesting"
    return Table("matched", caption, header, rows, 2, judged_on, data)


# The tables that stand beside a section's verdicts.


def side_tables(answers: Answers, learners: Collection[str], queries: str) -> list[Table]:
    def of_learners(rows: Frame) -> Frame:
        labels = rows["model"].unique()
        own = [label for label in labels if label in learners or model_of(label) in learners]
        return counted(rows[rows["model"].isin(own)], queries)

    scored = of_learners(answers.scored)
    tables = [
        *(() if answers.changed is None else [_same(counted(answers.changed, queries))]),
        case_table(scores_by_case(answers.rows)),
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
    """Make a table of the rows of `biases.csv`."""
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
