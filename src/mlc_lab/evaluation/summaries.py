"""The rows of `summary.csv` and `errors.csv`."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from mlc_lab.core.conditions import BATTERY
from mlc_lab.core.learner import OK
from mlc_lab.evaluation.episode_scores import (
    Marks,
    Score,
    by_model_and_condition,
    seeds_by_condition,
    where,
)
from mlc_lab.evaluation.tables import Row
from mlc_lab.tasks.colours.errors import ERROR_TYPES


class Summary(NamedTuple):
    """One model in one condition. results/README.md describes the fields; None is not known."""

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


def summarise(rows: Sequence[Row]) -> list[Summary]:
    """A row for each label, and then one for each model that has several seeds."""
    grouped = by_model_and_condition(rows)
    alone = [summary(label, [own]) for label, group in grouped.items() for own in group.values()]
    pooled = seeds_by_condition(rows).items()
    return alone + [
        summary(m, seeds) for m, group in pooled for seeds in group.values() if seeds[1:]
    ]


def summary(model: str, seeds: Sequence[Sequence[Row]]) -> Summary:
    rows, marks = [row for own in seeds for row in own], Marks.of(seeds)
    score = marks.score()
    assert score is not None
    determined, seen = (Marks.of(where(seeds, key)).score() for key in ("determined", "words_seen"))
    names = rows[0]["experiment"], model, rows[0]["condition"]
    scores: tuple[Any, ...] = (*names, *score, *_on_a_part(determined), *_on_a_part(seen))
    return Summary(*scores)._replace(
        edit_similarity=_mean(rows, "edit_similarity"),
        constituent_score=_mean(rows, "constituent_score"),
        unanswered=round(fmean(row["status"] != OK for row in rows), 4),
        seeds=len(seeds),
        seed_sd=round(stdev(marks.seeds), 4) if marks.seeds else None,
    )


def _on_a_part(score: Score | None) -> tuple[int, float | None, float | None, float | None]:
    return (score.queries, score.value, score.low, score.high) if score else (0, None, None, None)


def _mean(rows: Sequence[Row], column: str) -> float | None:
    values = [float(row[column]) for row in rows if row.get(column)]
    return round(fmean(values), 4) if values else None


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


def error_types_in(rows: Sequence[Row]) -> list[str]:
    """The usual ones, and then a task's own."""
    return [*ERROR_TYPES, *sorted({row.get("error_type", "") for row in rows} - {"", *ERROR_TYPES})]


def count_errors(rows: Sequence[Row]) -> list[dict[str, object]]:
    table: list[dict[str, object]] = []
    kinds = error_types_in(rows)
    for model, conditions in by_model_and_condition(rows).items():
        for condition, own in conditions.items():
            counts = Counter(row["error_type"] for row in own)
            names = {"experiment": own[0]["experiment"], "model": model, "condition": condition}
            wrong = {"queries": len(own), "wrong": len(own) - counts[""]}
            table.append(
                {
                    **names,
                    **wrong,
                    **{(f"error_{k}" if k in names | wrong else k): counts[k] for k in kinds},
                }
            )
    return table
