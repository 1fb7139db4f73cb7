"""Each probe's matched control: the learner on ordinary queries of the same lengths and nesting.

Those come from the report's other results, weighted to the probe's mix of sizes.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pandas

from mlc_lab.evaluation.episode_scores import Marks, Score, model_of
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.tables import Frame
from mlc_lab.report.answers import Answers, counted
from mlc_lab.report.tables import Table, percent, score_columns, with_interval
from mlc_lab.tasks.colours.coverage import are_ordinary, limits_only_sizes

_SIZES = ["input_length", "output_length", "nesting"]
# With fewer, one lucky episode could stand for much of a probe.
_FEWEST_EPISODES = 5


class Match(NamedTuple):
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
) -> dict[tuple[str, str], Match]:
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


def _match(probe: Frame, pool: Frame) -> Match:
    # Each seed must have answered each size, or the two scores would be of different seeds.
    episodes = pool.groupby([*_SIZES, "model"])["unit"].nunique()
    enough = (episodes >= _FEWEST_EPISODES).groupby(_SIZES).sum() == probe["model"].nunique()
    matched = probe[probe.set_index(_SIZES).index.isin(enough.index[enough])]
    if not len(matched):
        return Match(0.0)
    shares = matched.groupby(_SIZES).size().rename("share") / len(matched)
    pool = pool.join(shares, on=_SIZES, how="inner")
    weights = pool["share"] / pool.groupby([*_SIZES, "model"])["share"].transform("size")
    weighted = pool.assign(asked=weights, right=weights * pool["correct"])
    by_unit = weighted.groupby("unit")[["right", "asked"]].sum()
    seeds = weighted.groupby("model")["right"].sum().tolist()
    low, high = accuracy_interval(by_unit["right"].tolist(), by_unit["asked"].tolist(), seeds)
    value = round(sum(seeds) / len(seeds), 12)
    ordinary = Score(len(by_unit), len(pool) // len(seeds), value, round(low, 4), round(high, 4))
    return Match(len(matched) / len(probe), Marks.of(matched).score(), ordinary)


def match_table(matches: Mapping[tuple[str, str], Match], judged_on: str) -> Table:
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
