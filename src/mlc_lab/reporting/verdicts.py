"""Each learner's score and verdict on each test, and each probe's matched control."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, log
from typing import Literal, NamedTuple

import pandas

from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.kinds import ALL, DETERMINED, THRESHOLD, Kind
from mlc_lab.evaluation.scoring import IDEALS, SHORTCUTS, is_shortcut
from mlc_lab.evaluation.summaries import Marks, Score, by_model_and_condition, model_of, where
from mlc_lab.evaluation.tables import Frame
from mlc_lab.reporting.sections import Answers, counted
from mlc_lab.reporting.tables import Table, percent, score_columns, with_interval
from mlc_lab.tasks.colours.coverage import are_ordinary, limits_only_sizes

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
