"""The rows of `predictions.csv`."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rapidfuzz.distance import Levenshtein

from mlc_lab.base.errors import UserError
from mlc_lab.core.conditions import Condition
from mlc_lab.core.episodes import ORIGINAL, Episode
from mlc_lab.core.trees import Measures
from mlc_lab.evaluation.scoring import Prediction
from mlc_lab.evaluation.tables import Frame, Row, parse_frame
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family

COLUMNS = (
    *("experiment", "model", "condition", "episode"),
    *("input", "target", "prediction", "correct", "status"),
    *("input_length", "output_length", *Measures._fields),
    *("determined", "words_seen", "error_type", "edit_similarity", "constituent_score"),
    *(ORIGINAL, "reply"),
)


# The types with capitals, and `boolean`, have a missing value.
_TYPES = {
    "correct": "bool",
    **dict.fromkeys(("determined", "words_seen"), "boolean"),
    **dict.fromkeys(("input_length", "output_length", *Measures._fields), "Int64"),
    **dict.fromkeys(("edit_similarity", "constituent_score"), "Float64"),
}


def parse_predictions(text: str, run: Mapping[str, Any]) -> Frame:
    """The one table that summaries, comparisons and reports are computed from."""
    own = {name: kind for name, kind in run.get("columns", {}).items() if kind != "str"}
    return parse_frame(text, _TYPES | own, COLUMNS)


def prediction_rows(
    model: str,
    condition: Condition,
    episode: Episode,
    predictions: Sequence[Prediction],
    determined: Sequence[bool | None],
    family: Family = COLOURS,
) -> Iterator[Row]:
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
            *(own.pop(name, "") for name in Measures._fields),
            "" if is_determined is None else int(is_determined),
            int(seen.issuperset(words)),
            own.pop("error_type", ""),
            _decimal(Levenshtein.normalized_similarity(answer.as_compared, target)),
            _decimal(own.pop("constituent_score", None)),
            tag.get(ORIGINAL, ""),
            answer.reply,
        )
        row = dict(zip(COLUMNS, map(str, values), strict=True)) | _as_columns(tag)
        yield row | {name: str(value) for name, value in own.items()}


def columns_for(episodes: Iterable[Episode], of_task: Collection[str] = ()) -> list[str]:
    """The usual ones, one for each name of a tag, and the task's own."""
    tags = (name for episode in episodes for tag in episode.tags for name in _as_columns(tag))
    columns = [*COLUMNS, *dict.fromkeys(tags)]
    for name in filter(columns.__contains__, of_task):
        raise UserError(
            f"The task's measure {name!r} has the name of a column or a tag. Rename it."
        )
    return [*columns, *of_task]


def _as_columns(tags: Mapping[str, str]) -> Row:
    """A variant's tags are the experiment's own. A user's must not replace a usual column."""
    if ORIGINAL in tags:
        return {}
    return {
        f"tag_{name}" if re.sub("^(tag_)*", "", name) in ("", *COLUMNS) else name: value
        for name, value in tags.items()
    }


def _decimal(share: object) -> str:
    return f"{round(share, 4):g}" if isinstance(share, float) else ""
