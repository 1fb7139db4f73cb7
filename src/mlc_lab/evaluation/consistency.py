"""Whether answers stay the same under changes that must not change them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from mlc_lab.core.episodes import ORIGINAL, Episode
from mlc_lab.core.examples import Words
from mlc_lab.core.learner import OK
from mlc_lab.core.vocabulary import case_matches
from mlc_lab.evaluation.episode_scores import Marks, by_model_and_condition, seed_groups
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.evaluation.tables import Row
from mlc_lab.tasks.colours.variants import COLOURS, PART, QUERY

EXPERIMENT, UNCHANGED = "consistency", "original"


class _Trial(NamedTuple):
    """One original query under one variant."""

    episode: str
    query: int
    answer: Words
    status: str
    is_right: bool


def consistency_rows(rows: Sequence[Row], episodes: Mapping[str, Sequence[Episode]]) -> list[Row]:
    """A row for each model, change, original query and variant."""
    originals = {episode.id: episode for episode in episodes[UNCHANGED]}
    variants = {e.id: e for label, group in episodes.items() if label != UNCHANGED for e in group}
    colours = {colour for group in episodes.values() for e in group for colour in e.colours()}
    table: list[Row] = []
    for model, conditions in by_model_and_condition(rows).items():
        before = {e: list(own) for e, own in groupby(conditions[UNCHANGED], itemgetter("episode"))}
        for change in (condition for condition in conditions if condition != UNCHANGED):
            trials: dict[tuple[str, int], list[_Trial]] = defaultdict(list)
            for name, own in groupby(conditions[change], itemgetter("episode")):
                for trial in _trials(variants[name], list(own), originals, colours):
                    trials[trial.episode, trial.query].append(trial)
            names = {"experiment": EXPERIMENT, "model": model, "condition": change}
            for (episode, query), tried in trials.items():
                table += (names | row for row in _compared(before[episode][query], tried, colours))
    return table


def _compared(was: Row, trials: Sequence[_Trial], colours: set[str]) -> Iterator[Row]:
    """The answer to one query under each variant, beside the original answer."""
    always = was["correct"] == "1" and all(trial.is_right for trial in trials)
    for number, trial in enumerate(trials, start=1):
        same = (trial.answer, trial.status) == (_words(was, colours), was["status"])
        yield {
            **{key: was[key] for key in ("episode", "input", "target", "determined")},
            "variant": str(number),
            "original_prediction": was["prediction"],
            "prediction_mapped_back": " ".join(trial.answer),
            "same": str(int(same)),
            "always_right": str(int(always)),
        }


def once_per_query(seeds: Sequence[Sequence[Row]]) -> list[list[Row]]:
    return [[row for row in rows if row["variant"] == "1"] for rows in seeds]


def with_consistency(summaries: Sequence[Summary], table: Sequence[Row]) -> list[Summary]:
    grouped = by_model_and_condition(table)
    labels = {label: [label] for label in grouped} | seed_groups(grouped)

    def extended(summary: Summary) -> Summary:
        if summary.condition == UNCHANGED:
            return summary
        each = (grouped[label].get(summary.condition) for label in labels[summary.model])
        seeds = list(filter(None, each))
        same = Marks.of(seeds, "same").score()
        always = Marks.of(once_per_query(seeds), "always_right").score()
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
    variant: Episode, rows: Sequence[Row], originals: Mapping[str, Episode], colours: set[str]
) -> Iterator[_Trial]:
    original = originals[variant.tags[0][ORIGINAL]]
    tagged = zip(variant.tags, rows, strict=True)
    for query, group in groupby(tagged, lambda pair: int(pair[0][QUERY])):
        tags, own = zip(*group, strict=True)
        is_right = all(row["correct"] == "1" for row in own)
        if PART not in tags[0]:
            back = json.loads(tags[0].get(COLOURS, "{}"))
            answer = tuple(back.get(colour, colour) for colour in _words(own[0], colours))
            yield _Trial(original.id, query, answer, own[0]["status"], is_right)
            continue
        assert original.grammar is not None
        parts = {int(tag[PART]): _words(row, colours) for tag, row in zip(tags, own, strict=True)}
        slots = original.grammar.parse(original.queries[query].input).rule.slots
        answer = tuple(c for s in slots for c in (parts[s] if isinstance(s, int) else [s]))
        status = OK if all(row["status"] == OK for row in own) else "a part is unanswered"
        yield _Trial(original.id, query, answer, status, is_right)


def _words(row: Row, colours: set[str]) -> Words:
    """In the episodes' letter case, which may not be the model's."""
    words = row["prediction"].split()
    return tuple(map(case_matches(words, colours).get, words, words))
