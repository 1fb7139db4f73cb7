"""What a report says of one experiment: its verdicts, and the tables beside them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from math import ceil, log
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas

from mlc_lab.base.errors import UserError
from mlc_lab.core.task import BATTERY, STANDARD_TESTS
from mlc_lab.evaluation.identity import EPISODE_WARNINGS, seed_warnings
from mlc_lab.evaluation.kinds import ALL, DETERMINED, THRESHOLD, Kind
from mlc_lab.evaluation.scoring import IDEALS, SHORTCUTS, is_shortcut
from mlc_lab.evaluation.summaries import (
    LEVEL,
    Comparison,
    Marks,
    Places,
    Score,
    Summary,
    accuracy,
    compare,
    error_types_in,
    groups_of,
    marks_of,
    model_of,
    scores_by_case,
    scores_of,
    seed_groups,
    strict_scores,
)
from mlc_lab.evaluation.tables import Frame, Record, records
from mlc_lab.reporting import figures
from mlc_lab.reporting.sections import Answers, Labels, Section, counted, is_counted
from mlc_lab.reporting.tables import Table, case_table, percent, score_columns, with_interval
from mlc_lab.tasks.colours.conditions import design_of
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.colours.structure import are_ordinary, is_same_design, limits_only_sizes
from mlc_lab.tasks.mixtures import whole_distribution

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
    rows = answers.scored
    groups, is_known = groups_of(rows, pool_seeds=True), rows["determined"].notna().to_numpy()
    marks = {ALL: answers.marks(ALL), DETERMINED: marks_of(rows, groups, only=rows["determined"])}
    scores = {basis: scores_of(own) for basis, own in marks.items()}
    outcomes: dict[str, dict[str, JudgedScore]] = defaultdict(dict)
    for group, places in groups.items():
        model, condition = group
        judged_on = queries if is_known[places].any() else ALL
        overall, count = scores[ALL][group], len(marks[ALL][group].labels)
        assert overall is not None
        best = answers.at_best.marks(judged_on)[group].score() if answers.at_best else None
        verdict = judge(scores[judged_on][group], threshold, best)
        one_seed = replace(marks[judged_on][group], seeds=())
        if count > 1 and verdict.why and not judge(one_seed.score(), threshold, best).why:
            verdict = verdict._replace(why=f"too few seeds: {count}, and they differ")
        training = answers.training.get(model, {}).get(condition)
        # A seed that is alone here may have others in another section.
        name = model_of(model) if model_of(model) in learners else model
        outcomes[condition][name] = JudgedScore(
            name, overall, scores[DETERMINED][group], verdict, count, training, judged_on
        )
    settings = answers.section.run["settings"]
    return [Test(c, settings[c].get("expect"), outcomes[c]) for c in settings if c in outcomes]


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
        rows = answers.rows[["model", "condition", "episode", "correct", "determined", *_SIZES]]
        rows = counted(rows[rows["condition"] == label], queries)
        unit = rows["episode"].map(answers.places(label)).astype(int) % units
        parts.append(rows[["model", "correct", *_SIZES]].assign(unit=unit))
    pool, rows = pandas.concat(parts, ignore_index=True), counted(probes.rows, queries)
    sizes = pandas.concat([pool[_SIZES], rows[_SIZES]]).groupby(_SIZES).ngroup()
    # A query without a parse has no nesting, and so no size.
    numbers = sizes.fillna(-1).to_numpy(int) + 1
    pool, rows = pool.assign(size=numbers[: len(pool)]), rows.assign(size=numbers[len(pool) :])
    # For each seed, the queries and the right answers of each size in each unit.
    labels = rows["model"].unique()
    tallies = np.zeros((len(labels), 2, numbers.max() + 1, units))
    for label, (asked, right) in zip(labels, tallies, strict=True):
        own = pool[(pool["model"] == label) & (pool["size"] > 0)]
        np.add.at(asked, (own["size"], own["unit"]), 1)
        np.add.at(right, (own["size"], own["unit"]), own["correct"])
    groups = {
        (model if model in learners else model_of(model), probe): places
        for (model, probe), places in groups_of(rows, pool_seeds=True).items()
        if model in learners or model_of(model) in learners
    }
    label_of, size = rows["model"].factorize()[0], rows["size"].to_numpy()
    seeds = {group: tallies[pandas.unique(label_of[places])] for group, places in groups.items()}
    # Each seed must have answered each size, or the two scores would be of different seeds.
    is_usable = {g: ((own[:, 0] > 0).sum(2) >= _FEWEST_EPISODES).all(0) for g, own in seeds.items()}
    matched = {g: places[is_usable[g][size[places]]] for g, places in groups.items()}
    on_probes = scores_of(marks_of(rows, matched))
    pools = {g: _weighted(seeds[g], size[own]) for g, own in matched.items() if len(own)}
    ordinaries = scores_of({g: marks for g, (marks, _) in pools.items()})
    return {
        g: MatchedControl(
            len(own) / len(groups[g]),
            on_probes[g],
            score._replace(queries=pools[g][1], value=round(score.value, 12))
            if (score := ordinaries.get(g))
            else None,
        )
        for g, own in matched.items()
    }


def _weighted(tallies: Any, sizes: Places) -> tuple[Marks, int]:
    """Weigh each size of the pool by its share of these. Also count the pool's queries."""
    kinds, counts = np.unique(sizes, return_counts=True)
    asked, right = tallies[:, 0, kinds], tallies[:, 1, kinds]
    weights = (counts / len(sizes))[:, None] / asked.sum(2, keepdims=True)
    units = np.flatnonzero(asked.any((0, 1)))
    sums = ((weights * own).sum((0, 1))[units].tolist() for own in (right, asked))
    hits, total = (dict(zip(map(str, units), own, strict=True)) for own in sums)
    seeds = (weights * right).sum((1, 2)).tolist()
    return Marks(hits, total, seeds), int(asked.sum()) // len(seeds)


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
        return rows[rows["model"].isin(own) & is_counted(rows, queries)]

    asked = of_learners(answers.rows)
    scored = asked if answers.changed is None else of_learners(answers.scored)
    tables = [
        *(() if answers.changed is None else [_same(counted(answers.changed, queries))]),
        _strict(asked, answers.labels),
        _seeds(scored),
        _errors(asked, with_unseen=not answers.section.task),
        _comparisons(scored),
    ]
    judged_on = answers.judged_on(queries)
    named = [table._replace(judged_on=judged_on) for table in tables]
    # These are on all queries, whatever the choice.
    unchosen = [*_people(answers.section, answers.labels), case_table(scores_by_case(answers.rows))]
    return [*unchosen, *named]


def _strict(rows: Frame, labels: Labels) -> Table:
    scores = strict_scores(rows, labels.models)
    body = [[condition, model, with_interval(*s[2:])] for (model, condition), s in scores.items()]
    data = [
        {"condition": c, "model": m} | score_columns(s, "strict_") for (m, c), s in scores.items()
    ]
    caption = "Strict accuracy: only what stands between <answer> and </answer> counts"
    return Table("strict", caption, ["condition", "model", "strict"], body, 2, data=data)


def _errors(rows: Frame, *, with_unseen: bool) -> Table:
    counts = Counter(rows[rows["error_type"] != ""].value_counts(["model", "error_type"]).to_dict())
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
    labels, body = seed_groups(rows["model"].unique()), []
    rows = rows[rows["model"].isin([s for own in labels.values() if own[1:] for s in own])]
    for (model, condition), own in marks_of(rows, groups_of(rows, pool_seeds=True)).items():
        if seeds := own.seeds:
            by_label = dict(zip(own.labels, seeds, strict=True))
            each = ", ".join(percent(by_label.get(s)) or "not run" for s in labels[model])
            body.append([model, condition, percent(fmean(seeds)), percent(stdev(seeds)), each])
    header = ("model", "condition", "mean", "SD", "seeds")
    return Table("seeds", "Accuracy across seeds", header, body, 2)


def _same(changed: Frame) -> Table:
    scores = {(change, model): own for (model, change), own in accuracy(changed, "same").items()}
    grouped = seed_groups(changed["model"].unique())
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
            row | {"model": labels.in_table(r, row["model"])}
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
        _structure(section, labels),
        warnings + episode_warnings(section, labels),
        judged_on,
        matches,
        answers,
    )


def is_standard(chapter: Chapter, label: str) -> bool:
    """A built-in name with other parameters, or on other episodes, is another test."""
    section = chapter.section
    if section.kind in (Kind.BENCHMARK, Kind.CHANGES):
        return section.is_on_the_benchmark
    if section.kind not in (Kind.PROBES, Kind.SWEEP):
        return False
    settings, declared = section.run["settings"][label], section.run["design"].get(STANDARD_TESTS)
    if section.task:
        return not declared or declared[section.experiment][label] == settings["parameters"]
    built_in = _built_in(section.experiment).get(label)
    return bool(built_in and is_same_design(built_in, settings))


@cache
def _built_in(experiment: str) -> dict[str, dict[str, Any]]:
    with suppress(UserError):
        conditions = (
            COLOURS.probe_conditions(COLOURS.probe_names)
            if experiment == BATTERY
            else COLOURS.sweep_cells(experiment).conditions
        )
        return {condition.label: design_of(condition).record() for condition in conditions}
    return {}


def episode_warnings(section: Section, labels: Labels) -> list[tuple[str, str]]:
    warnings = (
        (model_of(labels.of(result, label)), said)
        for result in section.results
        for label, model in result.run["models"].items()
        for said in model.get(EPISODE_WARNINGS, ())
    )
    return list(dict.fromkeys(warnings))


def help_given(model: str, models: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Name each kind of help that a model had, in a word or two. Its caveats say more."""
    short = {
        "hand-initialised heads": "hand-initialised heads",
        "planted heads": "hand-initialised heads",  # As older result folders have it.
        "fine-tuned": "pretrained",
        "began with look-ups": "curriculum",
        "renamed episodes": "renaming",
        "practice episodes": "extra practice",
        "sorts its support": "sorted support",
        "learned from the parse": "taught the parse",
        "free steps": "free steps",
        "readings": "search at test time",
    }
    own = [record for label, record in models.items() if model in (label, model_of(label))]
    caveats = " ".join(caveat for record in own for caveat in record.get("caveats", ()))
    parts = whole_distribution(own[0].get("training", {}))
    facts = {
        "recursion built in": own[0].get("architecture") == "mlc_recursive",
        "many shapes of rule in training": any(part.get("prior") for part in parts),
    }
    given = (name for phrase, name in short.items() if phrase in caveats)
    return [*(fact for fact, holds in facts.items() if holds), *dict.fromkeys(given)]


def _structure(section: Section, labels: Labels) -> dict[str, Frame]:
    """Give the first benchmark analysis, with the learners of all that are of its dataset."""
    analyses = [r for r in section.results if "overlap.csv" in r.run.get("more_files", ())]
    if not analyses:
        return {}
    tables = {name: analyses[0].frame(f"{name}.csv") for name in figures.TABLES}
    dataset, parts = analyses[0].run["design"]["datasets"][0], []
    for result in (r for r in analyses if r.run["design"]["datasets"][0] == dataset):
        rows = result.frame("accuracy_by_group.csv")
        parts.append(rows.assign(model=[labels.in_table(result, name) for name in rows["model"]]))
    accuracies = pandas.concat(parts).drop_duplicates(["model", "by", "group"])
    return tables | {"accuracy_by_group": accuracies}
