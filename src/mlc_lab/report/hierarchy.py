"""Each learner's score and verdict on each test."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlc_lab.evaluation import consistency
from mlc_lab.evaluation.episode_scores import (
    Marks,
    Score,
    by_model_and_condition,
    model_of,
    where,
)
from mlc_lab.evaluation.model_spec import IDEALS, SHORTCUTS, is_shortcut
from mlc_lab.evaluation.tables import Frame
from mlc_lab.report.sections import Section
from mlc_lab.report.verdicts import Verdict, judge


class Outcome(NamedTuple):
    model: str
    overall: Score
    determined: Score | None
    verdict: Verdict
    seeds: int
    trained_on: str | None = None
    judged_on: str = "determined"
    """Or `all` queries, where nothing tells which are determined."""

    @property
    def shown(self) -> Score:
        return self.determined or self.overall


@dataclass(frozen=True)
class Test:
    condition: str
    expect: str | None
    outcomes: Mapping[str, Outcome]

    @property
    def ideal(self) -> Outcome | None:
        return self._best(IDEALS[::-1])

    @property
    def shortcut(self) -> Outcome | None:
        return self._best([*SHORTCUTS, *filter(is_shortcut, self.outcomes)])

    def _best(self, models: Sequence[str]) -> Outcome | None:
        present = [self.outcomes[model] for model in models if model in self.outcomes]
        return max(present, key=lambda o: (o.shown.value, o.overall.value), default=None)


def judge_section(
    section: Section,
    rows: Frame,
    consistency_rows: "Frame | None",
    learners: Collection[str],
    threshold: float,
    trained_on: Mapping[str, Mapping[str, str]],
) -> list[Test]:
    """Under a change, a query counts as right only if it is so before and in every variant."""
    grouped = by_model_and_condition(rows, pool_seeds=True)
    changed = (
        {}
        if consistency_rows is None
        else by_model_and_condition(consistency_rows, pool_seeds=True)
    )

    def name(model: str) -> str:
        """A seed that is alone here may have others in another section."""
        return model_of(model) if model_of(model) in learners else model

    def outcome(model: str, condition: str) -> Outcome:
        seeds, column = grouped[model][condition], "correct"
        if condition in changed.get(model, ()):
            seeds, column = consistency.once_per_query(changed[model][condition]), "always_right"
        overall = Marks.of(seeds, column).score()
        assert overall is not None
        marks = Marks.of(where(seeds, "determined"), column)
        is_known = seeds["determined"].notna().any()
        count = seeds["model"].nunique()
        judged = marks if is_known else Marks.of(seeds, column)
        verdict = judge(judged.score(), threshold)
        if verdict.why and not judge(replace(judged, seeds=()).score(), threshold).why:
            verdict = verdict._replace(why=f"too few seeds: {count}, and they differ")
        training = trained_on.get(model, {}).get(condition)
        found = Outcome(name(model), overall, marks.score(), verdict, count, training)
        return found if is_known else found._replace(judged_on="all")

    tests = [
        Test(
            c, settings.get("expect"), {name(m): outcome(m, c) for m in grouped if c in grouped[m]}
        )
        for c, settings in section.run["settings"].items()
    ]
    return [test for test in tests if test.outcomes]


def drop(outcome: Outcome, baselines: Mapping[str, Outcome]) -> float | None:
    """How far it lies below the learner's own validation score, on determined queries."""
    baseline = baselines.get(outcome.model)
    if baseline is None or baseline is outcome or not (baseline.determined and outcome.determined):
        return None
    return baseline.determined.value - outcome.determined.value


def verdict_rows(
    title: str, tests: Sequence[Test], baselines: Mapping[str, Outcome]
) -> list[dict[str, object]]:
    def numbers(score: Score | None, prefix: str) -> dict[str, object]:
        names = ("episodes", "queries", "score", "ci_low", "ci_high")
        return {prefix + name: score and score[index] for index, name in enumerate(names)}

    return [
        {
            **{"experiment": title, "condition": test.condition, "model": outcome.model},
            **{"verdict": outcome.verdict.word, "why": outcome.verdict.why, "expect": test.expect},
            **numbers(outcome.determined, "determined_"),
            **numbers(outcome.overall, "all_"),
            "seeds": outcome.seeds,
            "drop": drop(outcome, baselines),
            "trained_on": outcome.trained_on,
            "judged_on": outcome.judged_on,
        }
        for test in tests
        for outcome in test.outcomes.values()
    ]
