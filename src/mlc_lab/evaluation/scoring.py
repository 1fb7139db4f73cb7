"""Putting episodes to a learner, and marking its answers as the rows of `predictions.csv`."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from rapidfuzz.distance import Levenshtein

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.core.episodes import ORIGINAL, Episode, Example, Vocabulary
from mlc_lab.core.learner import (
    SHORTCUT_PREFIX,
    UNASKED,
    UNKNOWN_TOKEN,
    Answer,
    BatchedLearner,
    HasVocabulary,
    Learner,
    ask,
)
from mlc_lab.core.task import Condition
from mlc_lab.core.trees import Measures
from mlc_lab.evaluation.given_answers import GivenAnswers
from mlc_lab.evaluation.tables import Frame, Record, parse_frame
from mlc_lab.induction import Induced
from mlc_lab.tasks.colours.family import COLOURS, Oracle
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.mixtures import whole_distribution
from mlc_lab.tasks.shortcuts import Nearest, WordByWord

NeedsEpisodes: TypeAlias = Oracle | GivenAnswers
"""These two get whole episodes, targets included, which no other learner may see."""
Scorable: TypeAlias = Learner | NeedsEpisodes


class Prediction(NamedTuple):
    query: Example
    answer: Answer

    @property
    def correct(self) -> bool:
        return self.answer.is_right(self.query.output)


def as_seen_by(learner: Scorable, episodes: Sequence[Episode], label: str) -> Sequence[Episode]:
    """Put the episodes in the learner's spelling, and refuse a token that it does not know."""
    if isinstance(learner, HasVocabulary):
        return [learner.respell(episode, f"the model {label!r}") for episode in episodes]
    return episodes


def within_vocabulary(spec: "ModelSpec", episodes: Sequence[Episode]) -> list[Episode]:
    """Leave out the items of a fixed split that have a token which the network lacks."""
    if not isinstance(learner := spec.learner, HasVocabulary):
        return [*episodes]
    return [e for e in episodes if e.support or e.queries[1:] or learner.knows(e.queries[0])]


def score(learner: Scorable, episodes: Sequence[Episode], cap: int) -> list[list[Prediction]]:
    """Give a prediction for each query of each episode."""
    if isinstance(learner, NeedsEpisodes):
        answers = [learner.answer_episode(episode, cap) for episode in episodes]
    else:
        answers = ask(learner, [episode.task for episode in episodes], cap)
    return [
        [Prediction(*pair) for pair in zip(episode.queries, given, strict=True)]
        for episode, given in zip(episodes, answers, strict=True)
    ]


# A learner as a result knows it, and the controls that need no loading.

IDEALS, SHORTCUTS = ("ideal", "ideal_open"), ("word_by_word", "nearest")
INDUCED = "induced"
_OF_ANY_TASK: Mapping[str, Callable[[], Learner]] = {
    "word_by_word": WordByWord,
    "nearest": Nearest,
    INDUCED: Induced,
}
CONTROLS: Mapping[str, Callable[[], Scorable]] = {**COLOURS.controls, **_OF_ANY_TASK}
SHUFFLED = "shuffle_support"


@dataclass(frozen=True)
class ModelSpec:
    label: str
    learner: Scorable
    identity: Mapping[str, Any]
    """What its answers depend on. Stored answers are reused only while this stays the same."""
    details: Mapping[str, Any] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    trained_episodes: Collection[int] = ()

    def with_shuffled_support(self) -> "ModelSpec":
        caveats = [*self.details.get("caveats", ()), "it was given another episode's support"]
        identity, details = {**self.identity, SHUFFLED: True}, {**self.details, "caveats": caveats}
        return replace(self, identity=identity, details=details)


def control(name: str, label: str | None = None, family: Family = COLOURS) -> ModelSpec:
    known: dict[str, Callable[[], Scorable]] = {**_OF_ANY_TASK, **family.controls}
    if name not in known:
        raise UserError(f"The task {family.name} has no control {name!r}. {suggest(name, known)}")
    return ModelSpec(label or name, known[name](), {"control": name})


def is_shortcut(name: str) -> bool:
    return name in SHORTCUTS or re.fullmatch(rf"{SHORTCUT_PREFIX}\w+", name) is not None


def is_reference(name: str) -> bool:
    """Tell whether a report shows this control beside the learners, and not among them."""
    return name in IDEALS or is_shortcut(name)


def control_behind(model: Mapping[str, Any]) -> str | None:
    """Name the control that a model in `run.json` is, if it is one and saw its own support."""
    return None if model["identity"].get(SHUFFLED) else model["identity"].get("control")


# The rows of `predictions.csv`.

COLUMNS = (
    *("experiment", "model", "condition", "episode"),
    *("input", "target", "prediction", "correct", "status"),
    *("input_length", "output_length", *Measures._fields),
    *("determined", "words_seen", "error_type", "edit_similarity", "constituent_score"),
    *(ORIGINAL, "reply"),
)


# `boolean`, `Int64` and `Float64` are pandas' types that can hold a missing value.
_TYPES = {
    "correct": "bool",
    **dict.fromkeys(("determined", "words_seen"), "boolean"),
    **dict.fromkeys(("input_length", "output_length", *Measures._fields), "Int64"),
    **dict.fromkeys(("edit_similarity", "constituent_score"), "Float64"),
}


def parse_predictions(text: str, run: Mapping[str, Any]) -> Frame:
    """Parse `predictions.csv`, from which summaries, comparisons and reports are computed."""
    own = {name: kind for name, kind in run.get("columns", {}).items() if kind != "str"}
    return parse_frame(text, _TYPES | own, COLUMNS)


def prediction_rows(
    model: str,
    condition: Condition,
    episode: Episode,
    predictions: Sequence[Prediction],
    determined: Sequence[bool | None],
    family: Family,
) -> Iterator[Record]:
    seen = {word for pair in episode.support for word in pair.input}
    tags: Sequence[Mapping[str, str]] = episode.tags or [{}] * len(predictions)
    found = family.analyse(episode, [prediction.answer for prediction in predictions])
    for prediction, is_determined, tag, own in zip(
        predictions, determined, tags, found, strict=True
    ):
        (words, target), answer = prediction
        values = (
            *(condition.experiment, model, condition.label, episode.id),
            *map(" ".join, (words, target, answer.words)),
            *(int(prediction.correct), answer.status, len(words), len(target)),
            *(own.pop(name, None) for name in Measures._fields),
            None if is_determined is None else int(is_determined),
            int(seen.issuperset(words)),
            own.pop("error_type", ""),
            _decimal(Levenshtein.normalized_similarity(answer.as_compared, target)),
            _decimal(own.pop("constituent_score", None)),
            tag.get(ORIGINAL, ""),
            answer.reply,
        )
        yield {**dict(zip(COLUMNS, values, strict=True)), **_as_columns(tag), **own}


def columns_for(episodes: Iterable[Episode], of_task: Collection[str] = ()) -> list[str]:
    """List the usual columns, one for each name of a tag, and the task's own."""
    tags = (name for episode in episodes for tag in episode.tags for name in _as_columns(tag))
    columns = [*COLUMNS, *dict.fromkeys(tags)]
    for name in filter(columns.__contains__, of_task):
        raise UserError(
            f"The task's measure {name!r} has the name of a column or a tag. Rename it."
        )
    return [*columns, *of_task]


def _as_columns(tags: Mapping[str, str]) -> Record:
    """Turn a user's tags into columns, with `tag_` before a taken name. A variant has none."""
    if ORIGINAL in tags:
        return {}
    return {
        f"tag_{name}" if re.sub("^(tag_)*", "", name) in ("", *COLUMNS) else name: value
        for name, value in tags.items()
    }


def _decimal(share: object) -> str:
    return f"{round(share, 4):g}" if isinstance(share, float) else ""


# One spec answers episodes, a batch at a time.

_EPISODES_PER_BATCH, _EPISODES_FOR_A_NETWORK, _ITEMS_PER_BATCH = 50, 200, 512
_NOT_ASKED = Answer((), UNKNOWN_TOKEN)


def as_shown_to(spec: ModelSpec, episodes: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Give each episode in the learner's spelling, with its own support and as it is shown."""
    known, outputs = within_vocabulary(spec, episodes), spec.vocabulary and spec.vocabulary.colours
    # A network that has none of the output tokens is for another task.
    if not known and not any(e.colours() & {*(outputs or ())} for e in episodes):
        known = [*episodes]
    try:
        respelt = dict(
            zip(map(id, known), as_seen_by(spec.learner, known, spec.label), strict=True)
        )
    except UserError as error:
        parts = whole_distribution(spec.details.get("training", {}))
        for task in (part["task"] for part in parts if "task" in part):
            raise UserError(
                f"{error} It trained on the task {task['name']}; check --task."
            ) from None
        raise
    spelt = [respelt.get(id(episode), episode) for episode in episodes]
    if not spec.identity.get(SHUFFLED):
        return [(episode, episode) for episode in spelt]
    # The variants of one episode have much the same support, and must not lend it to each other.
    alike = [[*own] for _, own in groupby(spelt, _original_of)]
    if len(alike) < 2 or not any(episode.support for episode in spelt):
        raise UserError("--shuffle-support needs two episodes with supports in each condition.")
    # Each borrows from the one before, so that more episodes leave the earlier ones unchanged.
    lenders = zip(alike, [alike[1], *alike[:-1]], strict=True)
    return [(e, replace(e, support=other[0].support)) for own, other in lenders for e in own]


def _original_of(episode: Episode) -> str:
    return episode.tags[0].get(ORIGINAL, episode.id) if episode.tags else episode.id


def answer_rows(
    spec: ModelSpec,
    condition: Condition,
    episodes: Sequence[tuple[Episode, Episode]],
    cap: int,
    verdicts: Mapping[str, Sequence[bool | None]],
    family: Family = COLOURS,
) -> Iterable[list[Record]]:
    """Give each episode's rows in turn, and none for one in which a query could not be asked."""

    def rows() -> Iterator[list[Record]]:
        scored = score_in_turn(spec, [given for _, given in episodes], cap)
        for (episode, _), predictions in zip(episodes, scored, strict=True):
            if any(prediction.answer.status == UNASKED for prediction in predictions):
                yield []
            else:
                own = verdicts[episode.id]
                yield [*prediction_rows(spec.label, condition, episode, predictions, own, family)]

    # On a split, storing a shortcut's rows takes about as long as making them.
    is_cheap = not family.has_supports and spec.identity.get("control") in SHORTCUTS
    if is_cheap or spec.identity.keys() != {"control"}:
        return rows()
    what = spec.identity, spec.label, condition.experiment, condition.label, cap
    known = [verdicts[episode.id] for episode, _ in episodes]
    return family.remembered((what, known), [episode for episode, _ in episodes], lambda: [*rows()])


def score_in_turn(
    spec: ModelSpec, episodes: Sequence[Episode], cap: int
) -> Iterator[list[Prediction]]:
    size = _EPISODES_PER_BATCH if isinstance(spec.learner, BatchedLearner) else 1
    if spec.vocabulary:
        size = _EPISODES_FOR_A_NETWORK
    is_ours = isinstance(spec.learner, BatchedLearner | NeedsEpisodes)
    if is_ours and not any(episode.support for episode in episodes):
        size = _ITEMS_PER_BATCH
    for start in range(0, len(episodes), size):
        batch = episodes[start : start + size]
        known = within_vocabulary(spec, batch)
        try:
            scored = dict(zip(map(id, known), score(spec.learner, known, cap), strict=True))
        except UserError as error:
            place = batch[0].where + (" or one of the next" if batch[1:] else "")
            raise UserError(
                f"The model {spec.label!r} failed on {place}: {error} Finished work is kept: "
                "mend this, and run the same command again, with --resume if no earlier answer "
                "would change."
            ) from error.__cause__
        for episode in batch:
            yield scored.get(id(episode), [Prediction(episode.queries[0], _NOT_ASKED)])
