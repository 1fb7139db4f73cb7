"""The rows of `predictions.csv`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from rapidfuzz.distance import Levenshtein

from mlc_lab.data.episodes import Episode
from mlc_lab.designs.conditions import Condition
from mlc_lab.evidence.errors import constituent_score, error_type
from mlc_lab.evidence.scoring import Prediction
from mlc_lab.evidence.tables import Row
from mlc_lab.grammar.examples import Example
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
    interpreter = Interpreter(episode.grammar) if episode.grammar else None
    tags: Sequence[Mapping[str, str]] = episode.tags or [{}] * len(predictions)
    for prediction, is_determined, tag in zip(predictions, determined, tags, strict=True):
        (words, target), answer = prediction
        tree, is_true = _parse(interpreter, prediction.query)
        true_tree = tree if is_true else None
        # A capped answer went on, so it is not the target even where its tokens are.
        given = answer.words if answer.status == OK else (*answer.words, "")
        values = (
            *(condition.experiment, model, condition.label, episode.id),
            *map(" ".join, (words, target, answer.words)),
            *(int(prediction.correct), answer.status, len(words), len(target)),
            *(measure(tree) if tree else [""] * len(Measures._fields)),
            "" if is_determined is None else int(is_determined),
            int(seen.issuperset(words)),
            ""
            if prediction.correct
            else error_type(answer, target, words, episode.grammar, true_tree),
            _decimal(Levenshtein.normalized_similarity(given, target)),
            _decimal(constituent_score(given, target, true_tree)) if true_tree else "",
            tag.get(ORIGINAL, ""),
            answer.reply.replace("\r\n", "\n").replace("\r", "\n").replace("\0", ""),
        )
        yield dict(zip(COLUMNS, map(str, values), strict=True))


def _parse(interpreter: Interpreter | None, query: Example) -> tuple[Node | None, bool]:
    """The query's parse, and whether that gives its target, as a person's answer may not."""
    with suppress(NoParseError, TooLongError):
        if interpreter:
            return interpreter.parse(query.input), interpreter.interpret(
                query.input
            ) == query.output
    return None, False


def _decimal(share: float) -> str:
    return f"{round(share, 4):g}"
