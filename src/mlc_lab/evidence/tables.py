"""The rows of `predictions.csv` and `summary.csv`, and those tables as text."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from mlc_lab.base.text import read_text
from mlc_lab.data.episodes import Episode
from mlc_lab.designs.conditions import Condition
from mlc_lab.evidence.intervals import accuracy_interval
from mlc_lab.evidence.scoring import Prediction
from mlc_lab.grammar.examples import Words
from mlc_lab.grammar.grammars import NoParseError, TooLongError
from mlc_lab.grammar.trees import Measures, measure

Row: TypeAlias = dict[str, str]

PREDICTION_COLUMNS = (
    *("experiment", "model", "condition", "episode"),
    *("input", "target", "prediction", "correct", "status"),
    *("input_length", "output_length", *Measures._fields),
)
# What a spreadsheet would run as a formula, and what would read back as an escaped one.
_FORMULA = re.compile(r"'*[=+\-@]")


class Summary(NamedTuple):
    experiment: str
    model: str
    condition: str
    episodes: int
    queries: int
    accuracy: float
    ci_low: float
    ci_high: float


def prediction_rows(
    model: str, condition: Condition, episode: Episode, predictions: Sequence[Prediction]
) -> Iterator[Row]:
    for prediction in predictions:
        query, answer = prediction
        values = (
            *(condition.experiment, model, condition.label, episode.id),
            *map(" ".join, (query.input, query.output, answer.words)),
            *(int(prediction.correct), answer.status, len(query.input), len(query.output)),
            *_measures(episode, query.input),
        )
        yield dict(zip(PREDICTION_COLUMNS, map(str, values), strict=True))


def _measures(episode: Episode, words: Words) -> Sequence[int | str]:
    with suppress(NoParseError, TooLongError):
        if episode.grammar:
            return measure(episode.grammar.parse(words))
    return [""] * len(Measures._fields)


def summarise(rows: Iterable[Row]) -> list[Summary]:
    marks: dict[tuple[str, str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        group = row["experiment"], row["model"], row["condition"]
        marks[group][row["episode"]].append(int(row["correct"]))
    summaries = []
    for group, episodes in marks.items():
        right, asked = ([count(e) for e in episodes.values()] for count in (sum, len))
        low, high = (round(end, 4) for end in accuracy_interval(right, asked))
        summaries.append(
            Summary(*group, len(asked), sum(asked), sum(right) / sum(asked), low, high)
        )
    return summaries


def format_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    def as_text(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([as_text(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def read_csv(path: Path) -> Iterator[Row]:
    for row in csv.DictReader(io.StringIO(read_text(path)), restval=""):
        row.pop(None, None)
        yield {k: v.removeprefix("'") if _FORMULA.match(v) else v for k, v in row.items()}
