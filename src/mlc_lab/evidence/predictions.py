"""The rows of `predictions.csv`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from rapidfuzz.distance import Levenshtein

from mlc_lab.data.episodes import Episode
from mlc_lab.designs.conditions import Condition
from mlc_lab.evidence.errors import constituent_score, error_type
from mlc_lab.evidence.scoring import Prediction
from mlc_lab.evidence.tables import Row
from mlc_lab.grammar.examples import Words
from mlc_lab.grammar.grammars import Interpreter, NoParseError, TooLongError
from mlc_lab.grammar.trees import Measures, Node, measure

ORIGINAL = "original_episode"
"""The tag, and the column, that names the episode which a variant was made from."""
COLUMNS = (
    *("experiment", "model", "condition", "episode"),
    *("input", "target", "prediction", "correct", "status"),
    *("input_length", "output_length", *Measures._fields),
    *("determined", "words_seen", "error_type", "edit_similarity", "constituent_score"),
    *(ORIGINAL, "reply"),
)


def prediction_rows(
    model: str,
    condition: Condition,
    episode: Episode,
    predictions: Sequence[Prediction],
    determined: Sequence[bool | None],
) -> Iterator[Row]:
    seen = {word for pair in episode.support for word in pair.input}
    grammar = episode.grammar
    interpreter = Interpreter(grammar) if grammar else None
    tags: Sequence[Mapping[str, str]] = episode.tags or [{}] * len(predictions)
    for prediction, is_determined, tag in zip(predictions, determined, tags, strict=True):
        (words, target), answer = prediction
        tree = _parse(interpreter, words)
        # A target that is a person's answer may not be what the parse gives.
        true_tree = tree if grammar and grammar.gives([prediction.query]) else None
        given = answer.as_compared
        values = (
            *(condition.experiment, model, condition.label, episode.id),
            *map(" ".join, (words, target, answer.words)),
            *(int(prediction.correct), answer.status, len(words), len(target)),
            *(measure(tree) if tree else [""] * len(Measures._fields)),
            "" if is_determined is None else int(is_determined),
            int(seen.issuperset(words)),
            "" if prediction.correct else error_type(answer, target, words, grammar, true_tree),
            _decimal(Levenshtein.normalized_similarity(given, target)),
            _decimal(constituent_score(given, target, true_tree)) if true_tree else "",
            tag.get(ORIGINAL, ""),
            answer.reply.replace("\r\n", "\n").replace("\r", "\n").replace("\0", ""),
        )
        yield dict(zip(COLUMNS, map(str, values), strict=True)) | _as_columns(tag)


def columns_for(episodes: Iterable[Episode]) -> list[str]:
    """The usual ones, and then one for each name of a tag."""
    tags = (name for episode in episodes for tag in episode.tags for name in _as_columns(tag))
    return [*COLUMNS, *dict.fromkeys(tags)]


def _as_columns(tags: Mapping[str, str]) -> Row:
    """A variant's tags are the experiment's own. A user's must not replace a usual column."""
    if ORIGINAL in tags:
        return {}
    return {
        f"tag_{name}" if re.sub("^(tag_)*", "", name) in ("", *COLUMNS) else name: value
        for name, value in tags.items()
    }


def _parse(interpreter: Interpreter | None, words: Words) -> Node | None:
    with suppress(NoParseError, TooLongError):
        return interpreter.parse(words) if interpreter else None
    return None


def _decimal(share: float) -> str:
    return f"{round(share, 4):g}"
