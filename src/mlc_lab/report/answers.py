"""A section's answers, and those of them that count under the report's choice of queries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas

from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import UNREAD
from mlc_lab.evaluation import consistency
from mlc_lab.evaluation.defaults import ALL, DETERMINED
from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.summaries import Summary, summarise
from mlc_lab.evaluation.tables import Frame
from mlc_lab.evaluation.trained_on import trained_on, with_training
from mlc_lab.report.labels import Labels
from mlc_lab.report.sections import Section

MIXED = "determined where known"
QUERIES = {
    DETERMINED: "determined queries",
    ALL: "all queries",
    MIXED: "determined queries, or all where nothing tells which those are",
}


@dataclass(frozen=True)
class Answers:
    section: Section
    labels: Labels
    episodes: Mapping[str, Sequence[Episode]]
    rows: Frame

    @cached_property
    def changed(self) -> "Frame | None":
        is_of_changes = self.section.kind is Kind.CHANGES
        return consistency.consistency_rows(self.rows, self.episodes) if is_of_changes else None

    @cached_property
    def training(self) -> dict[str, dict[str, str]]:
        return trained_on(self.labels.models, self.section.run["settings"], self.episodes)

    @cached_property
    def summaries(self) -> list[Summary]:
        summaries = with_training(summarise(self.rows), self.training)
        if self.changed is None:
            return summaries
        return consistency.with_consistency(summaries, self.changed)

    @cached_property
    def scored(self) -> Frame:
        """Under a change, a query is `correct` only if it is so before and in every variant."""
        if self.changed is None:
            return self.rows
        once = consistency.once_per_query(self.changed)
        before = self.rows[self.rows["condition"] == consistency.UNCHANGED]
        parts = [before, once.rename(columns={"always_right": "correct"})]
        return pandas.concat(parts, join="inner", ignore_index=True)

    @cached_property
    def at_best(self) -> "Answers | None":
        """The same with every unread reply taken for right. None if all were read."""
        is_unread = self.rows["status"].isin(UNREAD)
        rows = self.rows.assign(correct=self.rows["correct"] | is_unread)
        return replace(self, rows=rows) if is_unread.any() else None

    def rows_of(self, model: str, condition: str) -> Frame:
        """Give a model's scored rows, with those of its seeds."""
        own = self.scored[self.scored["condition"] == condition]
        labels = [label for label in own["model"].unique() if model in (label, model_of(label))]
        return own[own["model"].isin(labels)]

    def judged_on(self, queries: str) -> str:
        """A key of `QUERIES`."""
        known = _is_known(self.scored)
        return ALL if queries == ALL or not known.any() else DETERMINED if known.all() else MIXED

    def places(self, condition: str) -> dict[str, int]:
        """The cells of a sweep give their episodes of one place the same grammar."""
        return {episode.id: place for place, episode in enumerate(self.episodes[condition])}


def counted(rows: Frame, queries: str) -> Frame:
    if queries == ALL:
        return rows
    return rows[rows["determined"].to_numpy(bool, na_value=False) | ~_is_known(rows)]


def _is_known(rows: Frame) -> "pandas.Series[bool]":
    """Whether anything tells which queries of that row's condition are determined."""
    return rows["determined"].notna().groupby(rows["condition"]).transform("any")
