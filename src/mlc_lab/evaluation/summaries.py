"""From predictions to scores: for each model, between models, and by the strict reading."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from statistics import fmean, stdev
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlc_lab.core.episodes import ORIGINAL, split_tokens
from mlc_lab.core.learner import OK, UNREAD
from mlc_lab.core.task import BATTERY, CASE, CLUSTER, SEMANTIC_MATCH
from mlc_lab.evaluation.intervals import Sums, estimates, holm
from mlc_lab.evaluation.kinds import STORED_DIGITS
from mlc_lab.evaluation.tables import Frame
from mlc_lab.learners.prompts import asks_for_mark, read_mark
from mlc_lab.tasks.colours.errors import ERROR_TYPES

# Right answers counted by episode, for one model or for the seeds of one.

Group: TypeAlias = tuple[str, str]
"""A model and a condition."""
Places: TypeAlias = NDArray[np.intp]
_Key = TypeVar("_Key")

ALL_CASES = "(all)"
_PARTIAL = ("edit_similarity", "constituent_score")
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
    labels: Sequence[str] = ()
    """The labels of the seeds, or the model's one label."""
    of_templates: bool = False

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
        right = dict(zip(names, np.mean(seeds, axis=0).tolist() if seeds else (), strict=True))
        accuracies = [sum(own) / (sum(asked) or 1) for own in seeds] if seeds[1:] else ()
        return Marks(right, dict(zip(names, asked, strict=True)), accuracies)

    def score(self) -> Score | None:
        return scores_of({"": self})[""]


def scores_of(marks: Mapping[_Key, Marks]) -> dict[_Key, Score | None]:
    """Give each its accuracy and interval, or None if it has no query."""
    sums = {
        key: Sums(
            (*own.right.values(),), (*own.asked.values(),), ((*own.seeds,),), own.of_templates
        )
        for key, own in marks.items()
        if own.asked
    }
    scores: dict[_Key, Score | None] = dict.fromkeys(marks)
    for key, (low, high, _) in zip(sums, estimates([*sums.values()]), strict=True):
        right, asked = sum(sums[key].sums), sum(marks[key].asked.values())
        scores[key] = Score(
            len(sums[key].asked), asked, right / asked, round(low, 4), round(high, 4)
        )
    return scores


def groups_of(rows: Frame, pool_seeds: bool = False, by: str = "condition") -> dict[Group, Places]:
    """Give the places of each model's rows in each condition, in the table's order."""
    from pandas import unique

    (label, labels), (key, keys) = rows["model"].factorize(), rows[by].factorize()
    seeds = seed_groups(labels) if pool_seeds else {label: [label] for label in labels}
    groups, names = dict[Group, Places](), [*keys]
    for model, own in seeds.items():
        places = np.flatnonzero(np.isin(label, [*map([*labels].index, own)]))
        numbers = key[places]
        groups |= {(model, names[n]): places[numbers == n] for n in unique(numbers)}
    return groups


def marks_of(
    rows: Frame, groups: Mapping[_Key, Places], column: str = "correct", only: Any = None
) -> dict[_Key, Marks]:
    """Count each group's right answers, among the rows for which `only` is known to be true.

    Each label is a seed. A unit is an episode with its variants, or a fixed split's template.
    """
    from pandas import factorize

    unit, names = (rows[CLUSTER] if CLUSTER in rows else _originals(rows)).factorize()
    label, labels = rows["model"].factorize()
    texts = [np.array([*map(str, own)], dtype=object) for own in (names, labels)]
    is_right = rows[column].to_numpy(int)
    counts = np.ones(len(rows), bool) if only is None else only.to_numpy(bool, na_value=False)

    def count(places: Places) -> Marks:
        (episode, episodes), (seed, seeds) = factorize(unit[places]), factorize(label[places])
        right, asked = np.zeros((2, len(seeds), len(episodes)), dtype=int)
        np.add.at(right, (seed, episode), is_right[places])
        np.add.at(asked, (seed, episode), 1)
        shared = np.flatnonzero(asked.all(0))
        sizes = asked[:1, shared].flatten().tolist()
        marks = Marks.pooled(right[:, shared].tolist(), sizes, texts[0][episodes[shared]])
        return replace(marks, labels=[*texts[1][seeds]], of_templates=CLUSTER in rows)

    return {key: count(places[counts[places]]) for key, places in groups.items()}


def accuracy(
    rows: Frame, column: str = "correct", only: Any = None, by: str = "condition"
) -> dict[Group, Score]:
    """Score each model in each condition, with its seeds pooled. Empty groups are left out."""
    scores = scores_of(marks_of(rows, groups_of(rows, True, by), column, only))
    return {group: score for group, score in scores.items() if score}


def _originals(rows: Frame) -> Any:
    is_variant = rows[ORIGINAL] != ""
    return (
        rows[ORIGINAL].where(is_variant, rows["episode"]) if is_variant.any() else rows["episode"]
    )


def model_of(label: str) -> str:
    """Give a label without its seed.

    >>> model_of("mine@1"), model_of("me@home")
    ('mine', 'me@home')
    """
    return match[1] if (match := _SEED.fullmatch(label)) else label


def seed_groups(labels: Iterable[str]) -> dict[str, list[str]]:
    """Group the labels by their model. A lone seed keeps its own label."""
    groups: dict[str, list[str]] = defaultdict(list)
    for label in dict.fromkeys(labels):
        groups[model_of(label)].append(label)
    return {model if len(own) > 1 else own[0]: own for model, own in groups.items()}


def by_model_and_condition(rows: Frame) -> dict[str, dict[str, Frame]]:
    """Split the rows by model and then by condition, in the table's order."""
    parts: dict[str, dict[str, Frame]] = defaultdict(dict)
    for (model, condition), places in groups_of(rows).items():
        is_one_run = places[-1] - places[0] + 1 == len(places)
        parts[model][condition] = rows.iloc[
            slice(places[0], places[-1] + 1) if is_one_run else places
        ]
    return dict(parts)


def alone_and_pooled(rows: Frame) -> dict[Group, Places]:
    """Give a group for each label, and then one for each model that has several seeds there."""
    labels = rows["model"].factorize()[0]
    pooled = groups_of(rows, pool_seeds=True).items()
    return groups_of(rows) | {group: own for group, own in pooled if np.ptp(labels[own])}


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
    """Give a row for each label, and then one for each model that has several seeds."""
    groups = alone_and_pooled(rows)
    parts = {"all": None, "determined": rows["determined"], "seen": rows["words_seen"]}
    marks = {
        (part, group): own
        for part, only in parts.items()
        for group, own in marks_of(rows, groups, only=only).items()
    }
    scores = scores_of(marks)
    similarity, constituents = (rows[key].to_numpy(float, na_value=np.nan) for key in _PARTIAL)
    is_unanswered, is_unread = (
        (rows["status"] != OK).to_numpy(),
        rows["status"].isin(UNREAD).to_numpy(),
    )
    has_reply, episodes = (
        is_unread | (rows["reply"] != "").to_numpy(),
        _originals(rows).factorize()[0],
    )

    def summary(group: Group, own: Places) -> Summary:
        score, seeds = scores["all", group], marks["all", group].seeds
        assert score is not None
        on_parts = *_on_a_part(scores["determined", group]), *_on_a_part(scores["seen", group])
        cells: tuple[Any, ...] = (rows["experiment"].iloc[0], *group, *score, *on_parts)
        return Summary(*cells)._replace(
            episodes=len(np.unique(episodes[own])) if CLUSTER in rows else score.episodes,
            edit_similarity=_mean(similarity[own]),
            constituent_score=_mean(constituents[own]),
            unanswered=_mean(is_unanswered[own]),
            unread=_mean(is_unread[own]) if has_reply[own].any() else None,
            seeds=len(seeds) or 1,
            seed_sd=round(stdev(seeds), STORED_DIGITS) if seeds else None,
        )

    return [summary(*own) for own in groups.items()]


def _on_a_part(score: Score | None) -> tuple[int, float | None, float | None, float | None]:
    return (score.queries, score.value, score.low, score.high) if score else (0, None, None, None)


def _mean(values: Any) -> float | None:
    known = values[~np.isnan(values)].tolist()
    return round(fmean(known), 4) if known else None


def accuracy_table(summaries: Sequence[Summary]) -> list[dict[str, object]]:
    """Make a row for each condition, and a column for each model with two for its interval."""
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
    matches = {"exact": "correct", "semantic": SEMANTIC_MATCH}
    matches = {match: column for match, column in matches.items() if column in rows}
    has_cases = rows[CASE].nunique() > 1
    parts = [rows] if has_cases else []
    parts += [rows.assign(**{CASE: ALL_CASES})] if has_cases or len(matches) > 1 else []
    return [
        {"model": model, CASE: case, "match": match, "queries": score.queries}
        | {"accuracy": score.value, "ci_low": score.low, "ci_high": score.high}
        for part, (match, column) in product(parts, matches.items())
        for (model, case), score in accuracy(part, column, by=CASE).items()
    ]


def error_types_in(rows: Frame) -> list[str]:
    """List the usual error types, and then a task's own."""
    return [*ERROR_TYPES, *sorted({*rows["error_type"].unique()} - {"", *ERROR_TYPES})]


def count_errors(rows: Frame) -> list[dict[str, object]]:
    table: list[dict[str, object]] = []
    kinds, errors = error_types_in(rows), rows["error_type"].to_numpy()
    for (model, condition), own in groups_of(rows).items():
        counts = Counter(errors[own])
        row = {"experiment": rows["experiment"].iloc[0], "model": model, "condition": condition}
        row |= {"queries": len(own), "wrong": len(own) - counts[""]}
        table.append(row | {(f"error_{k}" if k in row else k): counts[k] for k in kinds})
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
    marks: dict[str, dict[str, Marks]] = defaultdict(dict)
    for (model, condition), own in marks_of(rows, groups_of(rows, pool_seeds=True)).items():
        marks[model][condition] = own
    pairs = {
        (a, b): {c: leads_of(marks[a][c], marks[b][c]) for c in marks[a] if c in marks[b]}
        for a, b in combinations(marks, 2)
    }
    estimates([leads for own in pairs.values() for leads in own.values()], are_leads=True)
    comparisons = []
    for models, by_condition in pairs.items():
        tests = [*map(difference, by_condition.values())]
        corrected = holm([test[-1] for test in tests])
        for condition, test, p_holm in zip(by_condition, tests, corrected, strict=True):
            row = (str(rows["experiment"].iloc[0]), condition, *models, *test)
            comparisons.append(Comparison._make([*row, _rounded(p_holm, p_holm < LEVEL)]))
    return comparisons


def leads_of(a: Marks, b: Marks) -> Sums:
    leads = tuple(a.right[episode] - b.right[episode] for episode in a.asked)
    return Sums(leads, (*a.asked.values(),), ((*a.seeds,), (*b.seeds,)), a.of_templates)


def difference(leads: Sums) -> tuple[int, float, float, float, float]:
    """Give the episodes, the lead, its interval and p. Rounding moves none across 0 or 0.05."""
    ((low, high, p_value),) = estimates([leads], are_leads=True)
    ends = (
        max(round(low, 3), 0.001) if low > 0 else round(low, 3) + 0.0,
        min(round(high, 3), -0.001) if high < 0 else round(high, 3),
    )
    lead = round(sum(leads.sums) / sum(leads.asked), STORED_DIGITS)
    return len(leads.asked), lead, *ends, _rounded(p_value, low > 0 or high < 0)


def _rounded(p_value: float, is_significant: bool) -> float:
    rounded = float(f"{p_value:.2g}")
    return min(rounded, 0.049) if is_significant else max(rounded, LEVEL)


# The strict score of a language model: from the mark that its prompt asks for, alone.


def strict_scores(
    rows: Frame, models: Mapping[str, Mapping[str, Any]]
) -> dict[tuple[str, str], Score]:
    """Score by the mark alone each model that was asked for one, in each condition."""
    replied = rows[rows["reply"] != ""]

    def was_asked(label: str) -> bool:
        if "prompt" in (model := models.get(label, {})):
            return asks_for_mark(model["prompt"]) and not model["identity"].get("constrain")
        # The prompt behind answers from elsewhere is unknown.
        return any(map(asks_for_mark, replied["reply"][replied["model"] == label]))

    # All of a model's seeds count, or one that never writes the mark would be left out of the mean.
    by_model = seed_groups(rows["model"].unique()).values()
    asked = [label for seeds in by_model if any(map(was_asked, seeds)) for label in seeds]
    rows = rows[rows["model"].isin(asked)]
    pairs = zip(rows["reply"], rows["target"], strict=True)
    rows = rows.assign(correct=[read_mark(r).is_right(split_tokens(t)) for r, t in pairs])
    scores = scores_of(marks_of(rows, groups_of(rows) | groups_of(rows, pool_seeds=True)))
    return {group: score for group, score in scores.items() if score}


def with_strict(
    summaries: Sequence[Summary], scores: Mapping[tuple[str, str], Score]
) -> list[Summary]:
    return [
        s._replace(strict_accuracy=own.value, strict_ci_low=own.low, strict_ci_high=own.high)
        if (own := scores.get((s.model, s.condition)))
        else s
        for s in summaries
    ]
