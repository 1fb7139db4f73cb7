"""The rows of `summary.csv` and `errors.csv`."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from mlc_lab.core.conditions import BATTERY
from mlc_lab.core.learner import OK, UNREAD
from mlc_lab.evaluation.defaults import STORED_DIGITS
from mlc_lab.evaluation.episode_scores import (
    Marks,
    Score,
    by_model_and_condition,
    where,
)
from mlc_lab.evaluation.tables import Frame, Row
from mlc_lab.tasks.colours.errors import ERROR_TYPES


class Summary(NamedTuple):
    """One model in one condition. See docs/reference/formats.md; None is not known."""

    experiment: str
    model: str
    condition: str
    episodes: int
    queries: int
    accuracy: float
    ci_low: float
    ci_high: float
    determined_queries: int | None = None
    determined_accuracy: float | None = None
    determined_ci_low: float | None = None
    determined_ci_high: float | None = None
    seen_queries: int | None = None
    seen_accuracy: float | None = None
    seen_ci_low: float | None = None
    seen_ci_high: float | None = None
    edit_similarity: float | None = None
    constituent_score: float | None = None
    unanswered: float | None = None
    seeds: int | None = None
    seed_sd: float | None = None
    consistency: float | None = None
    consistency_ci_low: float | None = None
    consistency_ci_high: float | None = None
    always_right: float | None = None
    trained_on: str | None = None
    strict_accuracy: float | None = None
    strict_ci_low: float | None = None
    strict_ci_high: float | None = None
    unread: float | None = None

    @staticmethod
    def from_row(row: Row) -> "Summary":
        def value(key: str) -> Any:
            if key in ("experiment", "model", "condition"):
                return row[key]
            if key in Summary._field_defaults and not row.get(key):
                return None
            if key == "trained_on":
                return row[key]
            return (int if key.endswith(("queries", "episodes", "seeds")) else float)(row[key])

        return Summary(*map(value, Summary._fields))


def summarise(rows: Frame) -> list[Summary]:
    """A row for each label, and then one for each model that has several seeds."""
    grouped, pooled = by_model_and_condition(rows), by_model_and_condition(rows, pool_seeds=True)
    alone = [summary(label, own) for label, group in grouped.items() for own in group.values()]
    several = ((m, own) for m, group in pooled.items() for own in group.values())
    return alone + [summary(model, own) for model, own in several if own["model"].nunique() > 1]


def summary(model: str, rows: Frame) -> Summary:
    marks = Marks.of(rows)
    score = marks.score()
    assert score is not None
    determined, seen = (Marks.of(where(rows, key)).score() for key in ("determined", "words_seen"))
    names = rows["experiment"].iloc[0], model, rows["condition"].iloc[0]
    scores: tuple[Any, ...] = (*names, *score, *_on_a_part(determined), *_on_a_part(seen))
    return Summary(*scores)._replace(
        edit_similarity=_mean(rows["edit_similarity"].dropna()),
        constituent_score=_mean(rows["constituent_score"].dropna()),
        unanswered=_mean(rows["status"] != OK),
        unread=_mean(rows["status"].isin(UNREAD)) if has_replies(rows) else None,
        seeds=len(marks.seeds) or 1,
        seed_sd=round(stdev(marks.seeds), STORED_DIGITS) if marks.seeds else None,
    )


def has_replies(rows: Frame) -> bool:
    return bool(((rows["reply"] != "") | rows["status"].isin(UNREAD)).any())


def _on_a_part(score: Score | None) -> tuple[int, float | None, float | None, float | None]:
    return (score.queries, score.value, score.low, score.high) if score else (0, None, None, None)


def _mean(values: Any) -> float | None:
    return round(fmean(values.tolist()), 4) if len(values) else None


def accuracy_table(summaries: Sequence[Summary]) -> list[dict[str, object]]:
    """A row for each condition, and a column for each model with two for its interval."""
    first = "probe" if summaries[0].experiment == BATTERY else "condition"
    taken = {first, *(f"{s.model}_ci_{end}" for s in summaries for end in ("low", "high"))}
    rows: dict[str, dict[str, object]] = {}
    for s in summaries:
        name = f"{s.model} (model)" if s.model in taken else s.model
        cells = {name: s.accuracy, f"{name}_ci_low": s.ci_low, f"{name}_ci_high": s.ci_high}
        rows.setdefault(s.condition, {first: s.condition}).update(cells)
    return list(rows.values())


def error_types_in(rows: Frame) -> list[str]:
    """The usual ones, and then a task's own."""
    return [*ERROR_TYPES, *sorted({*rows["error_type"].unique()} - {"", *ERROR_TYPES})]


def count_errors(rows: Frame) -> list[dict[str, object]]:
    table: list[dict[str, object]] = []
    kinds = error_types_in(rows)
    for model, conditions in by_model_and_condition(rows).items():
        for condition, own in conditions.items():
            counts = Counter(own["error_type"].tolist())
            names = {
                "experiment": own["experiment"].iloc[0],
                "model": model,
                "condition": condition,
            }
            wrong = {"queries": len(own), "wrong": len(own) - counts[""]}
            table.append(
                {
                    **names,
                    **wrong,
                    **{(f"error_{k}" if k in names | wrong else k): counts[k] for k in kinds},
                }
            )
    return table
