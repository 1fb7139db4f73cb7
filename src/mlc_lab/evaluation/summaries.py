"""From predictions to scores: for each model, between models, and by the strict reading."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from mlc_lab.core.episodes import ORIGINAL, split_tokens
from mlc_lab.core.learner import OK, UNREAD
from mlc_lab.core.task import BATTERY, CASE, CLUSTER, SEMANTIC_MATCH
from mlc_lab.evaluation.intervals import accuracy_interval, difference_test, holm
from mlc_lab.evaluation.kinds import STORED_DIGITS
from mlc_lab.evaluation.tables import Frame
from mlc_lab.learners.prompts import asks_for_mark, read_mark
from mlc_lab.tasks.colours.errors import ERROR_TYPES

# Right answers counted by episode, for one model or for the seeds of one.

ALL_CASES = "(all)"
_SEED = re.compile(r"(.+)@[0-9]+")


class Score(NamedTuple):
    episodes: int
    queries: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Marks:
    right: Mapping[str, float]
    """By episode, as a mean over the seeds."""
    asked: Mapping[str, int]
    seeds: Sequence[float] = ()
    """The accuracy of each seed, if there are several."""
    of_templates: bool = False

    @staticmethod
    def of(rows: Frame, column: str = "correct") -> "Marks":
        """Each label is a seed. A unit is an episode with its variants, or a split's template."""
        units = rows[CLUSTER] if CLUSTER in rows else _originals(rows)
        (episode, names), (seed, labels) = units.factorize(), rows["model"].factorize()
        right, asked = np.zeros((2, len(labels), len(names)), dtype=int)
        np.add.at(right, (seed, episode), rows[column].to_numpy(int))
        np.add.at(asked, (seed, episode), 1)
        shared = np.flatnonzero(asked.all(0))
        sizes = asked[:1, shared].flatten().tolist()
        marks = Marks.pooled(right[:, shared].tolist(), sizes, names[shared])
        return replace(marks, of_templates=CLUSTER in rows)

    @staticmethod
    def pooled(
        seeds: Sequence[Sequence[int]], asked: Sequence[int], episodes: Iterable[str] | None = None
    ) -> "Marks":
        """Pool each seed's number of right answers in each episode.

        >>> marks = Marks.pooled([[2, 0], [1, 0]], asked=[2, 2])
        >>> marks.right, marks.seeds
        ({'0': 1.5, '1': 0.0}, [0.5, 0.25])
        """
        names = list(map(str, range(len(asked))) if episodes is None else episodes)
        right = dict(zip(names, map(fmean, zip(*seeds, strict=True)), strict=True))
        accuracies = [sum(own) / (sum(asked) or 1) for own in seeds] if seeds[1:] else ()
        return Marks(right, dict(zip(names, asked, strict=True)), accuracies)

    def score(self) -> Score | None:
        if not self.asked:
            return None
        right, asked = list(self.right.values()), list(self.asked.values())
        ends = accuracy_interval(right, asked, self.seeds, self.of_templates)
        low, high = (round(end, 4) for end in ends)
        return Score(len(asked), sum(asked), sum(right) / sum(asked), low, high)


def _originals(rows: Frame) -> Any:
    return rows[ORIGINAL].where(rows[ORIGINAL] != "", rows["episode"])


def model_of(label: str) -> str:
    """
    >>> model_of("mine@1"), model_of("me@home")
    ('mine', 'me@home')
    """
    return match[1] if (match := _SEED.fullmatch(label)) else label


def seed_groups(labels: Iterable[str]) -> dict[str, list[str]]:
    """The labels of each model. A lone seed keeps its own label."""
    groups: dict[str, list[str]] = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[model_of(label)].append(label)
    return {model if len(own) > 1 else own[0]: own for model, own in groups.items()}


def by_model_and_condition(rows: Frame, *, pool_seeds: bool = False) -> dict[str, dict[str, Frame]]:
    """Group the rows, in the table's order. `pool_seeds` puts a model's seeds together."""
    models = rows["model"]
    if pool_seeds:
        groups = seed_groups(models.unique()).items()
        models = models.map({label: model for model, labels in groups for label in labels})
    return {
        str(model): {str(name): part for name, part in own.groupby("condition", sort=False)}
        for model, own in rows.groupby(models, sort=False)
    }


def where(rows: Frame, column: str) -> Frame:
    """The rows for which it is known to be true."""
    return rows[rows[column].to_numpy(bool, na_value=False)]


def without_models(rows: Frame, labels: Iterable[str]) -> Frame:
    return rows[~rows["model"].isin([*labels])]


# The rows of `summary.csv` and `errors.csv`.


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
        episodes=_originals(rows).nunique() if CLUSTER in rows else score.episodes,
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


def scores_by_case(rows: Frame) -> list[dict[str, object]]:
    """Score each case of a fixed split, and the whole by any looser match that it has."""
    if CASE not in rows or (rows[ORIGINAL] != "").any():
        return []
    matches = {"exact": "correct"} | (
        {"semantic": SEMANTIC_MATCH} if SEMANTIC_MATCH in rows else {}
    )
    table: list[dict[str, object]] = []
    for model, conditions in by_model_and_condition(rows, pool_seeds=True).items():
        for own in conditions.values():
            cases = dict([*own.groupby(CASE)]) if own[CASE].nunique() > 1 else {}
            groups = [*cases.items(), (ALL_CASES, own)] if cases or len(matches) > 1 else []
            for (case, part), (match, column) in product(groups, matches.items()):
                score = Marks.of(part, column).score()
                assert score is not None
                cells = zip(("queries", "accuracy", "ci_low", "ci_high"), score[1:], strict=True)
                table.append({"model": model, CASE: case, "match": match, **dict(cells)})
    return table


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


# The rows of `comparisons.csv`: each two models, paired by episode.

LEVEL = 0.05


class Comparison(NamedTuple):
    experiment: str
    condition: str
    model_a: str
    model_b: str
    episodes: int
    difference: float
    """The accuracy of a, less that of b."""
    ci_low: float
    ci_high: float
    p_value: float
    p_holm: float


def compare(rows: Frame) -> list[Comparison]:
    marks = {
        model: {condition: Marks.of(seeds) for condition, seeds in conditions.items()}
        for model, conditions in by_model_and_condition(rows, pool_seeds=True).items()
    }
    comparisons = []
    for a, b in combinations(marks, 2):
        shared = [condition for condition in marks[a] if condition in marks[b]]
        tests = [difference(marks[a][condition], marks[b][condition]) for condition in shared]
        corrected = holm([test[-1] for test in tests])
        for condition, test, p_holm in zip(shared, tests, corrected, strict=True):
            row = (str(rows["experiment"].iloc[0]), condition, a, b, *test)
            comparisons.append(Comparison._make([*row, _rounded(p_holm, p_holm < LEVEL)]))
    return comparisons


def difference(a: Marks, b: Marks) -> tuple[int, float, float, float, float]:
    """Episodes, a's lead, its interval and p. Rounding never moves one across 0 or 0.05."""
    leads = [a.right[episode] - b.right[episode] for episode in a.asked]
    asked = list(a.asked.values())
    low, high, p_value = difference_test(leads, asked, (a.seeds, b.seeds), a.of_templates)
    ends = (
        max(round(low, 3), 0.001) if low > 0 else round(low, 3) + 0.0,
        min(round(high, 3), -0.001) if high < 0 else round(high, 3),
    )
    lead = round(sum(leads) / sum(asked), STORED_DIGITS)
    return len(asked), lead, *ends, _rounded(p_value, low > 0 or high < 0)


def _rounded(p_value: float, is_significant: bool) -> float:
    rounded = float(f"{p_value:.2g}")
    return min(rounded, 0.049) if is_significant else max(rounded, LEVEL)


# The strict score of a language model: from the mark that its prompt asks for, alone.


def strict_scores(
    rows: Frame, models: Mapping[str, Mapping[str, Any]]
) -> dict[tuple[str, str], Score]:
    """Score by the mark alone each model that was asked for one, in each condition."""

    def was_asked(label: str) -> bool:
        if "prompt" in (model := models.get(label, {})):
            return asks_for_mark(model["prompt"]) and not model["identity"].get("constrain")
        # The prompt behind answers from elsewhere is unknown.
        return any(map(asks_for_mark, rows["reply"][rows["model"] == label]))

    rows = rows[rows["model"].isin([*filter(was_asked, rows["model"].unique())])]
    pairs = zip(rows["reply"], rows["target"], strict=True)
    rows = rows.assign(correct=[read_mark(r).is_right(split_tokens(t)) for r, t in pairs])
    grouped = by_model_and_condition(rows) | by_model_and_condition(rows, pool_seeds=True)
    return {
        (model, condition): score
        for model, conditions in grouped.items()
        for condition, own in conditions.items()
        if (score := Marks.of(own).score())
    }


def with_strict(
    summaries: Sequence[Summary], scores: Mapping[tuple[str, str], Score]
) -> list[Summary]:
    return [
        s._replace(strict_accuracy=own.value, strict_ci_low=own.low, strict_ci_high=own.high)
        if (own := scores.get((s.model, s.condition)))
        else s
        for s in summaries
    ]
