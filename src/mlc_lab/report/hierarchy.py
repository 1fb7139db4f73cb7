"""Each learner's score and verdict on each test."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlc_lab.evaluation.defaults import ALL, DETERMINED
from mlc_lab.evaluation.episode_scores import (
    Marks,
    Score,
    by_model_and_condition,
    model_of,
    where,
)
from mlc_lab.evaluation.model_spec import IDEALS, SHORTCUTS, is_shortcut
from mlc_lab.report.answers import Answers
from mlc_lab.report.tables import score_columns
from mlc_lab.report.verdicts import Verdict, judge


class Outcome(NamedTuple):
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
    answers: Answers, learners: Collection[str], queries: str, threshold: float
) -> list[Test]:
    grouped = by_model_and_condition(answers.scored, pool_seeds=True)

    def name(model: str) -> str:
        """A seed that is alone here may have others in another section."""
        return model_of(model) if model_of(model) in learners else model

    def outcome(model: str, condition: str) -> Outcome:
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
        return Outcome(
            name(model), overall, determined.score(), verdict, count, training, judged_on
        )

    tests = [
        Test(
            c, settings.get("expect"), {name(m): outcome(m, c) for m in grouped if c in grouped[m]}
        )
        for c, settings in answers.section.run["settings"].items()
    ]
    return [test for test in tests if test.outcomes]


def drop(outcome: Outcome, baselines: Mapping[str, Outcome]) -> float | None:
    """How far it lies below the learner's own validation score, on the same kind of queries."""
    baseline = baselines.get(outcome.model)
    if baseline is None or baseline is outcome or baseline.judged_on != outcome.judged_on:
        return None
    return baseline.score.value - outcome.score.value if baseline.score and outcome.score else None


def verdict_rows(
    title: str, tests: Sequence[Test], baselines: Mapping[str, Outcome]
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
