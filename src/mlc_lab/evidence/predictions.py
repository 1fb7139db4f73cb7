"""The rows of `predictions.csv`."""

from collections.abc import Iterator, Mapping, Sequence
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
from mlc_lab.learners.protocol import OK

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
        # A capped answer went on, so it is not the target even where its tokens are.
        given = answer.words if answer.status == OK else (*answer.words, "")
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
        yield dict(zip(COLUMNS, map(str, values), strict=True))


def _parse(interpreter: Interpreter | None, words: Words) -> Node | None:
    with suppress(NoParseError, TooLongError):
        return interpreter.parse(words) if interpreter else None
    return None


def _decimal(share: float) -> str:
    return f"{round(share, 4):g}"
