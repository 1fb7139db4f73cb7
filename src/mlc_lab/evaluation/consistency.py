"""Whether answers stay the same under changes that must not change them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from mlc_lab.core.episodes import ORIGINAL, Episode, Words, case_matches
from mlc_lab.core.learner import OK
from mlc_lab.core.task import CLUSTER, CONSISTENCY
from mlc_lab.evaluation.summaries import (
    Summary,
    by_model_and_condition,
    groups_of,
    marks_of,
    scores_of,
)
from mlc_lab.evaluation.tables import Frame
from mlc_lab.tasks.family import PART, QUERY, TEMPLATE, TOKENS_BACK

EXPERIMENT, UNCHANGED = CONSISTENCY, "original"
_OF_THE_QUERY = ("episode", "input", "target", "determined", CLUSTER)


class _Trial(NamedTuple):
    """One original query under one variant."""

    episode: str
    query: int
    answer: Words
    status: str
    is_right: bool


def consistency_rows(rows: Frame, episodes: Mapping[str, Sequence[Episode]]) -> Frame:
    """Make a row for each model, change, original query and variant."""
    import pandas

    originals = {episode.id: episode for episode in episodes[UNCHANGED]}
    variants = {e.id: e for label, group in episodes.items() if label != UNCHANGED for e in group}
    colours = {colour for group in episodes.values() for e in group for colour in e.colours()}
    table: list[dict[str, object]] = []
    for model, conditions in by_model_and_condition(rows).items():
        before = _by_episode(conditions[UNCHANGED])
        for change in (condition for condition in conditions if condition != UNCHANGED):
            trials: dict[tuple[str, int], list[_Trial]] = defaultdict(list)
            for name, own in _by_episode(conditions[change]).items():
                for trial in _trials(variants[name], own, originals, colours):
                    trials[trial.episode, trial.query].append(trial)
            names = {"experiment": EXPERIMENT, "model": model, "condition": change}
            for (episode, query), tried in trials.items():
                table += (names | row for row in _compared(before[episode][query], tried, colours))
    return pandas.DataFrame(table).astype({"determined": "boolean"}).assign(**{ORIGINAL: ""})


def _by_episode(rows: Frame) -> dict[str, list[Any]]:
    records = rows.filter([*_OF_THE_QUERY, "prediction", "status", "correct"])
    return {str(e): [*own] for e, own in groupby(records.itertuples(), attrgetter("episode"))}


def _compared(was: Any, trials: Sequence[_Trial], colours: set[str]) -> Iterator[dict[str, object]]:
    """Give a row for each variant of one query, with its answer beside the original answer."""
    query = {key: getattr(was, key) for key in _OF_THE_QUERY if hasattr(was, key)}
    answered = _words(was, colours), was.status
    is_always_right = was.correct and all(trial.is_right for trial in trials)
    for number, trial in enumerate(trials, start=1):
        yield {
            **query,
            "variant": number,
            "original_prediction": was.prediction,
            "prediction_mapped_back": " ".join(trial.answer),
            "same": (trial.answer, trial.status) == answered,
            "always_right": is_always_right,
        }


def once_per_query(table: Frame) -> Frame:
    return table[table["variant"] == 1]


def with_consistency(summaries: Sequence[Summary], table: Frame) -> list[Summary]:
    groups = groups_of(table) | groups_of(table, pool_seeds=True)
    stays_same = scores_of(marks_of(table, groups, "same"))
    stays_right = scores_of(marks_of(table, groups, "always_right", only=table["variant"] == 1))

    def extended(summary: Summary) -> Summary:
        if summary.condition == UNCHANGED:
            return summary
        same, always = (own[summary.model, summary.condition] for own in (stays_same, stays_right))
        assert same is not None
        assert always is not None
        return summary._replace(
            consistency=same.value,
            consistency_ci_low=same.low,
            consistency_ci_high=same.high,
            always_right=always.value,
        )

    return list(map(extended, summaries))


def _trials(
    variant: Episode, rows: Sequence[Any], originals: Mapping[str, Episode], colours: set[str]
) -> Iterator[_Trial]:
    original = originals[variant.tags[0][ORIGINAL]]
    tagged = zip(variant.tags, rows, strict=True)
    for query, group in groupby(tagged, lambda pair: int(pair[0][QUERY])):
        tags, own = zip(*group, strict=True)
        is_right = all(row.correct for row in own)
        if PART not in tags[0]:
            back = json.loads(tags[0].get(TOKENS_BACK, "{}"))
            answer = tuple(back.get(colour, colour) for colour in _words(own[0], colours))
            yield _Trial(original.id, query, answer, own[0].status, is_right)
            continue
        parts = {int(tag[PART]): _words(row, colours) for tag, row in zip(tags, own, strict=True)}
        if original.grammar:
            slots = original.grammar.parse(original.queries[query].input).rule.slots
        else:
            slots = json.loads(tags[0][TEMPLATE])
        answer = tuple(c for s in slots for c in (parts[s] if isinstance(s, int) else [s]))
        status = OK if all(row.status == OK for row in own) else "a part is unanswered"
        yield _Trial(original.id, query, answer, status, is_right)


def _words(row: Any, colours: set[str]) -> Words:
    """Give a row's answer in the episodes' letter case, which may not be the model's."""
    words = tuple(row.prediction.split())
    if colours.issuperset(words):
        return words
    return tuple(map(case_matches(words, colours).get, words, words))
