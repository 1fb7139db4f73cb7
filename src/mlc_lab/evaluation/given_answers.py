"""Answers that were made elsewhere, and are read from a file."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.json_text import parse_json_lines
from mlc_lab.base.text import read_text
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Words, split_tokens
from mlc_lab.core.learner import CAPPED, OK, UNASKED, Answer
from mlc_lab.evaluation.harness_logs import from_inspect, from_lm_eval, is_inspect_log
from mlc_lab.evaluation.tables import SURPLUS, parse_csv
from mlc_lab.learners.language.clauses import MARK
from mlc_lab.learners.language.learner import read_reply
from mlc_lab.learners.language.replies import Reply

PREFIX = "answers:"
_NEEDED = "episode, input, and prediction or reply"
_log = logging.getLogger(__name__)


class _Key(NamedTuple):
    condition: str
    """Empty if the file has no such column."""
    episode: str
    input: Words

    def __str__(self) -> str:
        where = f" of {self.condition!r}" * bool(self.condition)
        return f"'{' '.join(self.input)}' in the episode {self.episode}{where}"


class GivenAnswers:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[_Key, list[tuple[int, Mapping[str, str]]]] = defaultdict(list)
        for number, row in _rows(path):
            with naming(f"{path}, row {number}"):
                if not _has_columns(row):
                    raise UserError(f"It needs {_NEEDED}, but has {', '.join(row)}.")
                if SURPLUS in row:
                    raise UserError("It has more cells than the header. Quote a cell with commas.")
                condition, words = row.get("condition", "").strip(), split_tokens(row["input"])
                self._rows[_Key(condition, _id(row["episode"]), words)].append((number, row))
        self._has_conditions = any(key.condition for key in self._rows)

    def check_covers(self, episodes: Sequence[Episode]) -> None:
        """Each query needs a row of its own. An episode may ask one input several times."""
        owners = Counter(self._key(episode, ()) for episode in episodes)
        for key, count in owners.most_common(1):
            if count > 1:
                raise UserError(
                    f"{count} episodes are called {key.episode}, and {self._path} does not tell "
                    "them apart. Add a column condition, or give them other ids."
                )
        asked = Counter(self._key(e, query.input) for e in episodes for query in e.queries)
        extra = [key for key in self._rows if key not in asked]
        unasked = f"{self._path}, row {self._rows[extra[0]][0][0]} has {extra[0]}" if extra else ""
        if missing := [key for key in asked if key not in self._rows]:
            raise UserError(
                f"{self._path} lacks answers to {len(missing)} of the {len(asked)} queries, such "
                f"as {missing[0]}. Give the flags that the queries were made with, such as "
                "--episodes and --seed, or add a row for each; an empty prediction counts as wrong."
                + (f" {unasked}, which is not asked." if extra else "")
            )
        for key, count in asked.items():
            if len(rows := self._rows[key]) not in (1, count):
                numbers = " and ".join(str(number) for number, _ in rows[:2])
                raise UserError(f"{self._path}, rows {numbers} both answer {key}. Keep one.")
        if extra:
            _log.warning("%s, which is not asked. %d such are ignored.", unasked, len(extra))

    def answer_episode(self, episode: Episode, cap: int) -> list[Answer]:
        answers, used = [], Counter[_Key]()
        for query in episode.queries:
            key = self._key(episode, query.input)
            if not (rows := self._rows.get(key)):
                raise UserError(f"{self._path} has no answer to {key}.")
            number, row = rows[used[key] % len(rows)]
            used[key] += 1
            with naming(f"{self._path}, row {number}"):
                answers.append(_answer(row, episode, query.input, cap))
        return answers

    def _key(self, episode: Episode, words: Words) -> _Key:
        return _Key(episode.condition * self._has_conditions, _id(episode.id), words)


def _answer(row: Mapping[str, str], episode: Episode, query: Words, cap: int) -> Answer:
    reply = row.get("reply", "")
    if "prediction" not in row:
        return read_reply(Reply(reply, _is_cut_off(row)), episode.support, query, cap)
    # Our own predictions.csv has a status, and a capped answer is wrong whatever its tokens.
    words, status = split_tokens(row["prediction"]), row.get("status", "").strip() or OK
    if MARK in row["prediction"]:
        raise UserError(f"Its prediction holds {MARK}. For a model's text, name the column reply.")
    if status == UNASKED:
        raise UserError(f"Its status is {UNASKED}, so it is no answer. Ask it, and mend the row.")
    return Answer(words[:cap], CAPPED if len(words) > cap else status, reply)


def _id(text: str) -> str:
    """A spreadsheet turns 000012 into 12."""
    text = text.strip()
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def _has_columns(row: Mapping[str, str]) -> bool:
    return row.keys() >= {"episode", "input"} and not row.keys().isdisjoint(("prediction", "reply"))


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    text = "" if is_inspect_log(path) else read_text(path)
    if is_inspect_log(path, text):
        yield from enumerate(map(_as_row, from_inspect(path)), start=1)
        return
    if text.lstrip().startswith("{"):
        for number, record in parse_json_lines(text, path):
            if not isinstance(record, dict):
                raise UserError(f"{path}, line {number} is no object with {_NEEDED}. Mend it.")
            with naming(f"{path}, line {number}"):
                row = _as_row(from_lm_eval(record))
            yield number, row
        return
    for delimiter in ",\t;":
        rows = list(map(_plain, parse_csv(text.lstrip("\n"), delimiter)))
        if rows and _has_columns(rows[0]):
            yield from ((n, row) for n, row in enumerate(rows, start=2) if any(row.values()))
            return
    raise UserError(f"{path} holds no answers under a header with {_NEEDED}. Add them.")


def _as_row(record: Mapping[str, object]) -> dict[str, str]:
    row = _plain({key: _as_text(value) for key, value in record.items()})
    if record.get("reply", "") is None and "prediction" not in row and not _is_cut_off(row):
        raise UserError(
            'Its reply is null, as after a failed request. Ask it again, or write "" for no answer.'
        )
    return row


def _is_cut_off(row: Mapping[str, str]) -> bool:
    return row.get("cut_off", "").strip().casefold() in ("1", "1.0", "true")


def _plain(row: Mapping[str, str]) -> dict[str, str]:
    return {column.strip().casefold(): cell for column, cell in row.items()}


def _as_text(value: object) -> str:
    tokens = value if isinstance(value, list) else [] if value is None else [value]
    return " ".join(map(str, tokens))
