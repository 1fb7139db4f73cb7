"""Answers that were made elsewhere, and are read from a table or from another tool's log."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from math import sqrt
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream
from mlc_lab.base.text import NumberedRow, read_table, read_text, suffix_of, tokens_text
from mlc_lab.core.episodes import Episode, Example, Words, examples_of, in_file_order, split_tokens
from mlc_lab.core.learner import CAPPED, CUT_OFF, OK, UNASKED, UNREAD, Answer
from mlc_lab.evaluation.tables import unescaped
from mlc_lab.learners.prompts import MARK, OutputTokens, Reply, read_answer, text_of
from mlc_lab.tasks.pairs.pair_files import candidate_columns

# The logs of Inspect and lm-evaluation-harness, as rows of answers.

# The columns of an exported row that say which query it is.
_OF_THE_QUERY = ("episode", "condition", "input", "target", "support")
_SAMPLES_NAMED = 5


def from_lm_eval(cells: dict[str, Any]) -> dict[str, Any]:
    """Translate a line of a `--log_samples` file. Any other row is left as it is."""
    match cells:
        case {"doc": dict(row), "resps": [[reply]]}:
            return _query_of(row) | {"reply": reply}
        case {"doc": _, "resps": _}:
            raise UserError("It must hold one reply. Run a task of mlc-export, without repeats.")
    return cells


def is_inspect_log(path: Path) -> bool:
    """Tell by its suffix, or for Inspect's other format by its first keys."""
    return path.suffix == ".eval" or (
        path.suffix == ".json" and '"eval": {' in read_text(path)[:200]
    )


def failure_of(output: Any) -> str | None:
    """Say why an output of Inspect is no reply of the model, and what to do about that."""
    reasons = [choice.stop_reason for choice in output.choices]
    if "model_length" in reasons:
        return "passed the model's context. Shorten the prompt, or lower --max-tokens"
    if "content_filter" in reasons:
        return "met a content filter. Ask a server without one, or use other --vocabulary"
    if output.error or not reasons:
        return "got an error in place of a reply. Run the evaluation again"
    return None


def is_cut_off(output: Any) -> bool:
    return any(choice.stop_reason == "max_tokens" for choice in output.choices)


def from_inspect(path: Path) -> list[NumberedRow]:
    if find_spec("inspect_ai") is None:
        raise UserError(f"{path} is a log of Inspect. Install the extra inspect to read it.")
    from inspect_ai.log import read_eval_log

    try:
        log = read_eval_log(path.resolve(), resolve_attachments=True)
    except Exception as error:  # It raises those of zipfile, json and pydantic alike.
        raise UserError(f"Inspect cannot read {path}: {error!r:.200}. Copy it again.") from error
    if (log.eval.config.epochs or 1) > 1:
        raise UserError(f"{path} has several epochs. Run each alone, and name the logs as seeds.")
    failed, records = defaultdict(list), []
    for number, sample in enumerate(log.samples or (), start=1):
        if sample.limit:
            cause = f"hit Inspect's {sample.limit.type} limit. Raise it, and run again"
        elif sample.error and not sample.output.choices:
            cause = "failed. Ask again by `inspect eval-retry`"
        else:
            cause = failure_of(sample.output) or ""
        failed[cause].append(str(sample.id))
        reply = {"reply": sample.output.completion, "cut_off": is_cut_off(sample.output)}
        records.append(NumberedRow(number, _query_of(sample.metadata) | reply))
    if causes := [
        f"{len(ids)} sample(s) ({', '.join(ids[:_SAMPLES_NAMED])}) {cause}."
        for cause, ids in failed.items()
        if cause
    ]:
        raise UserError(f"In {path}, {' '.join(causes)} Such a request is no wrong answer.")
    return records


def _query_of(row: dict[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in _OF_THE_QUERY if name in row}


# Matching a file's rows to the queries.

PREFIX = "answers:"

_ANSWER_COLUMNS = {"prediction", "reply"}
_FEWEST_TO_TELL_ORDER, _STANDARD_ERRORS = 20, 4
_SUCCEEDED = ("", OK, "success", "completed", "200", "200.0")
_WRONG_ANSWERS = (CAPPED, "no_answer", *UNREAD)
_MISSING_VALUES = ("nan", "null", "none", "<na>", "na", "#n/a", "#value!")
_MESSAGE_AS_TEXT = re.compile(r"""\[?(\{|\w+\().*?\b(role|content)(["']:|=)""")
# What a decoder, a tokenizer or a saved list adds to the same tokens.
_PACKAGING = re.compile(r"""</?[A-Za-z_|]+>|\[(?:PAD|CLS|SEP)\]|^[\[(](?=['"])|(?<=['"]),?[\])]$""")
_log = logging.getLogger(__name__)


class _Row(NamedTuple):
    number: int
    condition: str
    episode: str | None
    input: Words | None
    given: Answer | Reply
    cells: dict[str, Any]


class _Query(NamedTuple):
    episode: Episode
    place: int

    @property
    def pair(self) -> Example:
        return self.episode.queries[self.place]

    def __str__(self) -> str:
        where = f" of {self.episode.condition!r}" if self.episode.condition else ""
        return f"'{' '.join(self.pair.input)}' in the episode {self.episode.id}{where}"


class GivenAnswers:
    """A file of answers. Rows are matched by any condition, episode and input, or by order."""

    def __init__(self, path: Path) -> None:
        self._path, self._rows = path, list[_Row]()
        for number, cells in _records(path):
            with naming(f"{path}, row {number}"):
                self._rows.append(_row(number, from_lm_eval(cells)))
        if not self._rows:
            raise UserError(f"{path} holds no answers. Add them.")
        self._matched: dict[tuple[str, str, int], _Row] = {}
        self._tokens = OutputTokens(())

    def __len__(self) -> int:
        return len(self._rows)

    def check_names_its_inputs(self) -> None:
        """Refuse rows without inputs for a part of a test set, as they may be for any items."""
        if any(row.input is None and "prompt" not in row.cells for row in self._rows):
            raise UserError(
                f"{self._path} has {len(self)} answers, and does not say for which of the test "
                "items. Give one for each item, or add a column input."
            )

    def expect(self, episodes: Sequence[Episode]) -> None:
        """Find each query's row, and refuse a file that is for other queries or is misread."""
        queries = [_Query(e, i) for e in in_file_order(episodes) for i in range(len(e.queries))]
        pairs = [pair for episode in episodes for pair in episode.support + episode.queries]
        self._tokens = OutputTokens.of(pairs)
        matched = list(zip(queries, self._rows_for(queries), strict=True))
        for query, row in matched:
            with naming(f"{self._path}, row {row.number}"):
                _check_is_about(row, query)
        self._check_predictions(matched, {token for pair in pairs for token in pair.output})
        self._matched = {(q.episode.condition, q.episode.id, q.place): row for q, row in matched}

    def answer_episode(self, episode: Episode, cap: int) -> list[Answer]:
        answers = []
        for place, query in enumerate(episode.queries):
            if not (row := self._matched.get((episode.condition, episode.id, place))):
                raise UserError(f"{self._path} has no answer to {_Query(episode, place)}.")
            if isinstance(given := row.given, Reply):
                given = read_answer(given, episode.support, query.input, self._tokens, cap)
            is_long = len(given.words) > cap
            answers.append(Answer(given.words[:cap], CAPPED, given.reply) if is_long else given)
        return answers

    def _rows_for(self, queries: Sequence[_Query]) -> list[_Row]:
        rows = self._rows
        inputs = {" ".join(query.pair.input): query.pair.input for query in queries}
        if all(row.input is None and str(row.cells.get("prompt")) in inputs for row in rows):
            rows = [row._replace(input=inputs[row.cells["prompt"]]) for row in rows]
        has_ids = all(row.episode is not None for row in rows)
        misplaced = self._first_misplaced(rows, queries)
        names_inputs = all(row.input is not None for row in rows)
        if names_inputs and not (has_ids or misplaced) and len(rows) == len(queries):
            return rows
        if not names_inputs:
            if has_ids or len(rows) != len(queries):
                raise UserError(
                    f"{self._path} has {len(rows)} answers for {len(queries)} queries, and does "
                    "not name their inputs. Give one a line in the order of the test file, or add "
                    "a column input."
                )
            if misplaced:
                raise UserError(f"{misplaced}. Give every row an input.")
            ids = [int(own) for row in rows if (own := str(row.cells.get("id"))).isdecimal()]
            if ids != sorted(ids):
                raise UserError(f"{self._path} is not in the order of its ids. Add a column input.")
            self._check_is_in_order(queries)
            return rows
        has_conditions = any(row.condition for row in rows)
        by_key, asked = defaultdict(list), defaultdict(list)
        for row in rows:
            by_key[row.condition, row.episode if has_ids else None, row.input].append(row)
        for query in queries:
            condition = query.episode.condition if has_conditions else ""
            name = _plain_id(query.episode.id) if has_ids else None
            asked[condition, name, query.pair.input].append(query)
        self._check_covers(asked, by_key)
        found: dict[int, _Row] = {}
        for key, same in asked.items():
            found |= zip(map(id, same), self._one_each(by_key[key], same), strict=True)
        return [found[id(query)] for query in queries]

    def _first_misplaced(self, rows: Sequence[_Row], queries: Sequence[_Query]) -> str | None:
        """Describe the first row that names another input or condition than its place has."""
        conditions = {query.episode.condition for query in queries}
        for row, query in zip(rows, queries, strict=False):
            is_elsewhere = row.condition in conditions and row.condition != query.episode.condition
            if is_elsewhere or row.input not in (None, query.pair.input):
                return f"{self._path}, row {row.number} stands in the place of {query}"
        return None

    def _check_is_in_order(self, queries: Sequence[_Query]) -> None:
        """Refuse answers that hold many of the targets, but are no closer to their own."""
        given = [_tokens_of(row.given) for row in self._rows]
        targets = [query.pair.output for query in queries]
        if len({*given} & {*targets}) < _FEWEST_TO_TELL_ORDER:
            return
        others = stream(0, "order").sample(targets, len(targets))
        similarity = Levenshtein.normalized_similarity
        gains = [
            similarity(*own) - similarity(own[0], other)
            for *own, other in zip(given, targets, others, strict=True)
        ]
        if fmean(gains) <= _STANDARD_ERRORS * pstdev(gains) / sqrt(len(gains)):
            raise UserError(
                f"The answers in {self._path} seem to be in another order than the test items: "
                "they are no more like their own targets than like others. Add a column input, "
                "or name the folder of the files that they were made for as --task."
            )

    def _check_covers(self, asked: dict[Any, list[_Query]], by_key: dict[Any, list[_Row]]) -> None:
        extra = [rows[0] for key, rows in by_key.items() if key not in asked]
        unasked = f"{self._path}, row {extra[0].number} is not asked." if extra else ""
        if missing := [queries[0] for key, queries in asked.items() if key not in by_key]:
            raise UserError(
                f"{self._path} lacks answers to {len(missing)} of the {len(asked)} queries, such "
                f"as {missing[0]}. Give the flags that the queries were made with, such as "
                "--episodes and --seed, or add a row for each; an empty prediction counts as "
                f"wrong. {unasked}".strip()
            )
        if extra:
            _log.warning("%s %d such are ignored.", unasked, len(extra))

    def _one_each(self, rows: list[_Row], same: list[_Query]) -> list[_Row]:
        """Give rows for queries that share a key. Equal rows, as of several filters, are one."""
        if len({query.episode.support for query in same}) > 1:
            raise UserError(
                f"{self._path} does not tell {same[0]} from {same[-1]}. Add the columns episode "
                "and condition, or give the episodes other ids."
            )
        if len(rows) == len(same):
            return rows
        if len({row.given for row in rows}) > 1:
            numbers = " and ".join(str(row.number) for row in rows[:2])
            raise UserError(f"{self._path}, rows {numbers} both answer {same[0]}. Keep one.")
        return rows[:1] * len(same)

    def _check_predictions(self, matched: Sequence[tuple[_Query, _Row]], known: set[str]) -> None:
        """Refuse predictions whose form, more often than not, is all that makes them wrong."""
        counts, example = Counter[str](), ""
        for query, row in matched:
            if isinstance(row.given, Reply):
                continue
            words, target = row.given.words, query.pair.output
            given, where = " ".join(words), f"{self._path}, row {row.number}"
            is_foreign = not known.issuperset(words)
            if is_foreign and given.casefold() in _MISSING_VALUES:
                raise UserError(f"{where}: {_no_answer(given)}")
            counts.update(right=words == target, foreign=is_foreign)
            if is_foreign and _letters(given) == _letters(" ".join(target)):
                counts["nearly"] += 1
                example = example or f"{where} has {given!r:.80} for {' '.join(target)!r:.80}"
        is_mostly_foreign = 2 * counts["foreign"] > len(matched)
        if counts["nearly"]:
            said = (
                f"{example}, and {counts['nearly']} in all differ from their target only in letter "
                "case, spaces, a decoder's marks or the signs of a list."
            )
            if counts["nearly"] > counts["right"] and is_mostly_foreign:
                raise UserError(f"{said} Write them as the targets are written.")
            _log.warning("%s They count as wrong.", said)
        elif is_mostly_foreign and not counts["right"]:
            given_tokens = (t for _, row in matched for t in getattr(row.given, "words", ()))
            commonest = Counter(t for t in given_tokens if t not in known).most_common(3)
            _log.warning(
                "Most predictions in %s hold tokens that no output has, such as %s. Check that "
                "they are written as the targets are.",
                *(self._path, " ".join(token for token, _ in commonest)),
            )


def _tokens_of(given: Answer | Reply) -> Words:
    return given.words if isinstance(given, Answer) else tuple(given.text.split())


def _records(path: Path) -> list[NumberedRow]:
    if is_inspect_log(path):
        return from_inspect(path)
    records = read_table(path, lambda names: {*map(_column, names)} & _ANSWER_COLUMNS)
    if records is not None:
        return records
    text = read_text(path)
    if "\t" in text or suffix_of(path) in (".csv", ".tsv"):
        raise UserError(
            f"{path} holds no answers under a header with prediction or reply. Name the columns, "
            "as in episode, input and prediction."
        )
    # A blank line is an empty prediction, and dropping it would shift all later ones.
    lines = text.removesuffix("\n").split("\n") if text else []
    return [NumberedRow(number, {"prediction": line}) for number, line in enumerate(lines, start=1)]


def _column(name: str) -> str:
    return name.strip(" #").casefold().replace("predictions", "prediction")


def _row(number: int, written: dict[str, Any]) -> _Row:
    cells: dict[str, Any] = {}
    for name, cell in zip(map(_column, written), written.values(), strict=True):
        if name in cells and name in _ANSWER_COLUMNS:
            raise UserError(f"It has two columns for {name}. Keep one.")
        cells[name] = unescaped(cell) if isinstance(cell, str) else cell
    condition = cells.get("condition")
    # A prompt holds the input among much else.
    names = candidate_columns([name for name in cells if name != "prompt"])["input"]
    return _Row(
        number,
        "" if condition is None else str(condition).strip(),
        _plain_id(str(cells["episode"])) if "episode" in cells else None,
        split_tokens(tokens_text(cells[names[0]])) if names else None,
        _given(cells),
        cells,
    )


def _given(cells: dict[str, Any]) -> Answer | Reply:
    status = str(cells.get("status") or "").strip()
    prediction, reply = cells.get("prediction"), cells.get("reply")
    is_cut_off = str(cells.get("cut_off")).strip().casefold() in ("1", "1.0", "true")
    is_cut_off |= status == CUT_OFF
    # In our own predictions.csv, a status is whatever reason a learner gave for not answering.
    is_ours = cells.keys() >= {"experiment", "model", "correct"} and status != UNASKED
    if status.casefold() in _SUCCEEDED:
        status = OK
    has_error = str(cells.get("error") or "").casefold() not in ("", "0", "false", *_MISSING_VALUES)
    if has_error or not (status in (OK, *_WRONG_ANSWERS) or is_ours):
        raise UserError(
            f"It has the error or status {cells.get('error') or status!r:.80}, and a failed "
            "request is no wrong answer. Ask it again. For a learner that gave no answer, write "
            "the status no_answer."
        )
    if cells.keys().isdisjoint(_ANSWER_COLUMNS):
        raise UserError(f"It needs a prediction or a reply, but has {', '.join(cells)}.")
    if isinstance(reply, str) and _MESSAGE_AS_TEXT.match(reply):
        raise UserError("Its reply is a chat message, saved as text. Give its content alone.")
    text = text_of(reply)
    # A reply that an earlier reading found no answer in is read again. Any other status stands.
    if prediction is None and status != OK and (text is None or status not in UNREAD):
        return Answer((), status, text or "")
    # An empty cell is unread, since pandas writes a missing value so.
    if prediction is None or (prediction == "" and status == OK and not is_ours):
        if text is None and prediction is None and not is_cut_off:
            raise UserError(_no_answer("null"))
        return Reply(text or "", is_cut_off)
    if MARK in (written := tokens_text(prediction)):
        raise UserError(f"Its prediction holds {MARK}. For a model's text, name the column reply.")
    return Answer(split_tokens(written), status, text or "")


def _no_answer(value: str) -> str:
    return f'Its answer is {value}, as after a failed request. Ask it again, or write "" for none.'


def _check_is_about(row: _Row, query: _Query) -> None:
    """Refuse a row whose own target or support is not the query's, as under another seed."""
    target, support = row.cells.get("target"), row.cells.get("support")
    # People may give one input several outputs.
    targets = (pair.output for pair in query.episode.queries if pair.input == query.pair.input)
    said = _letters(tokens_text(target)) if target else None
    is_other = said is not None and all(said != _letters(" ".join(own)) for own in targets)
    if isinstance(support, list) and all(isinstance(pair, list) for pair in support):
        is_other |= {*examples_of(support)} != {*query.episode.support}
    if is_other:
        raise UserError(
            f"Its target or support is not that of {query}. Give the flags that the queries were "
            "made with, such as --seed, --task and --vocabulary."
        )


def _letters(text: str) -> str:
    """Reduce tokens to what no way of writing them down changes.

    >>> _letters("<pad> Pour POUR</s>") == _letters("['pour', 'pour']") == "pourpour"
    True
    """
    return re.sub(r"""[\s'",▁]""", "", _PACKAGING.sub("", text.strip())).casefold()


def _plain_id(text: str) -> str:
    """Drop an id's leading zeros, as a spreadsheet does."""
    text = text.strip()
    return (text.lstrip("0") or "0") if text.isdecimal() else text
