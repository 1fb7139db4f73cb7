"""Episodes as JSON Lines: the `episodes.jsonl` of a result folder."""

import json
import logging
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.json_text import parse_json_lines
from mlc_lab.base.text import read_text
from mlc_lab.core.episodes import Episode, examples_of
from mlc_lab.core.examples import Example, make_example
from mlc_lab.core.limits import check_episode
from mlc_lab.tasks.colours.rule_lines import with_rules

_log = logging.getLogger(__name__)


class _Pair(BaseModel, extra="allow", coerce_numbers_to_str=True):
    input: str
    output: str
    tags: dict[str, str] = {}


class _Record(BaseModel, extra="allow", coerce_numbers_to_str=True):
    id: str
    condition: str = ""
    support: list[_Pair]
    query: list[_Pair] = Field(min_length=1)
    grammar: list[str] | None = None
    notes: list[str] = []


def format_line(condition: str, episode: Episode) -> str:
    def pair(example: Example) -> dict[str, object]:
        return {"input": " ".join(example.input), "output": " ".join(example.output)}

    queries = list(map(pair, episode.queries))
    for query, tags in zip(queries, episode.tags, strict=False):
        query["tags"] = dict(tags)
    record = {
        "id": episode.id,
        "condition": condition,
        "support": list(map(pair, episode.support)),
        "query": queries,
        "grammar": list(map(str, episode.grammar.rules)) if episode.grammar else [],
        **({"notes": episode.notes} if episode.notes else {}),
    }
    return json.dumps(record, ensure_ascii=False) + "\n"


def as_read_back(episode: Episode, source: str) -> Episode:
    """Checked as a file's would be, so that what is scored is what a result stores."""
    support, queries = map(examples_of, (episode.support, episode.queries))
    line = format_line(episode.condition, replace(episode, support=support, queries=queries))
    return _episode(_record(json.loads(line)), source)


def read_lines(path: Path, text: str | None = None) -> list[tuple[str, Episode]]:
    """Each episode with the label of its condition."""
    episodes = []
    unknown_keys: set[str] = set()
    for number, values in parse_json_lines(read_text(path) if text is None else text, path):
        source = f"{path}, line {number}"
        with naming(source):
            record = _record(values)
            episodes.append((record.condition, replace(_episode(record, source), line=number)))
        for part in (record, *record.support, *record.query):
            unknown_keys.update(part.model_extra or ())
    if unknown_keys:
        _log.warning(
            "%s: passing over the keys %s. An episode has %s, and a pair input, output and tags.",
            *(path, ", ".join(sorted(unknown_keys)), ", ".join(_Record.model_fields)),
        )
    return episodes


def _record(values: object) -> _Record:
    try:
        return _Record.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        cause = f"{place}: {problem['msg']}. " if place else ""
        raise UserError(
            f"{cause}Each line must be a JSON object with id, support and query."
        ) from None


def _episode(record: _Record, source: str) -> Episode:
    check_episode("The episode", len(record.support), len(record.query), len(record.grammar or ()))
    tags = tuple(query.tags for query in record.query)
    episode = Episode(
        support=tuple(make_example(pair.input, pair.output) for pair in record.support),
        queries=tuple(make_example(pair.input, pair.output) for pair in record.query),
        id=record.id,
        tags=tags if any(tags) else (),
        notes=tuple(record.notes),
        designed=True,
        source=source,
        condition=record.condition,
    )
    return with_rules(episode, record.grammar) if record.grammar else episode
