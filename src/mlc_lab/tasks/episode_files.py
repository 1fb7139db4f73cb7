"""An episode as a text file, as a line of JSON, or as a support that someone types."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.text import MIB, numbered_lines, parse_json_lines, read_text
from mlc_lab.core.episodes import (
    ARROW,
    Episode,
    Example,
    Task,
    case_matches,
    check_episode,
    examples_of,
    make_example,
)
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule

# One episode as a text file, in the format of the published MLC code.

MAX_EPISODE_BYTES = 16 * MIB
DESIGNED = ".designed"
"""Stands before `.txt` in the name of a designed episode, since the format has no such field."""

_HEADING = re.compile(r"\*+\s*(support|query|grammar|hypothesis)\s*\*+", re.IGNORECASE)
_IN = re.compile(r"IN\s*:", re.IGNORECASE)
_OUT = re.compile(r"OUT\s*:", re.IGNORECASE)
# With other arrows and a variable, so that mistyped rules are refused and not taken for notes.
_RULE_LIKE = re.compile(rf"{ARROW.pattern}|[=\N{{EN DASH}}\N{{EM DASH}}]>|[⇒⟶➔]|\[[ux][0-9]*\]")
_TOKEN_OR_COMMENT = "This '#' may be a token or start a comment. Give a comment its own line."

_Lines = list[tuple[int, str]]
_Parsed = TypeVar("_Parsed")


def format_episode(episode: Episode) -> str:
    rules = episode.grammar.rules if episode.grammar else episode.notes
    lines = ["*SUPPORT*", *episode.support, "", "*QUERY*", *episode.queries, "", "*GRAMMAR*"]
    return "\n".join(map(str, [*lines, *rules])) + "\n"


def read_episode(path: Path) -> Episode:
    episode = parse_episode(read_text(path, MAX_EPISODE_BYTES), id=path.stem, source=str(path))
    return replace(episode, designed=True) if path.stem.lower().endswith(DESIGNED) else episode


def parse_episode(text: str, *, id: str, source: str) -> Episode:
    sections = _sections(text, source)
    support = _parse_each(parse_pair, sections.get("support", []), source)
    queries = _parse_each(parse_pair, sections.get("query", []), source)
    below = sections.get("grammar", [])
    has_rules = any(_RULE_LIKE.search(line) or _IN.match(line) for _, line in below)
    rules = _parse_each(_parse_rule, below, source) if has_rules else ()
    if not queries:
        raise UserError(
            f"{source} has no queries. An episode needs a *QUERY* heading, followed by lines "
            "such as 'IN: dax OUT: RED'. If the file is no episode, move it out of the folder."
        )
    check_episode(source, len(support), len(queries), len(rules))
    notes = () if rules else tuple(line for _, line in below)
    episode = Episode(support, queries, id=id, notes=notes, source=source)
    return _with_rules(episode, rules) if rules else episode


def has_headings(text: str) -> bool:
    return any(_HEADING.fullmatch(line) for _, line in numbered_lines(text) if line[0] == "*")


@lru_cache(maxsize=2**16)  # Short pairs recur throughout a dataset.
def parse_pair(line: str) -> Example:
    start = _IN.match(line)
    sides = _OUT.split(line[start.end() :]) if start else []
    if len(sides) != 2 or "IN:" in " ".join(sides).split():
        raise UserError(f"Expected one pair such as 'IN: dax OUT: RED', but found {line[:80]!r}.")
    pair = make_example(*sides)
    if "#" in pair.output:
        raise UserError(_TOKEN_OR_COMMENT)
    return pair


def _parse_rule(line: str) -> str:
    if _IN.match(line):
        raise UserError("A pair stands among the rules. Move it under *QUERY*.")
    if "#" in line.split():
        raise UserError(_TOKEN_OR_COMMENT)
    Rule.parse(line)  # Here, so that an error names its line.
    return line


def _parse_each(parse: Callable[[str], _Parsed], lines: _Lines, source: str) -> tuple[_Parsed, ...]:
    parsed = []
    for number, line in lines:
        try:  # Not `naming`, which would take longer than the parsing does.
            parsed.append(parse(line))
        except UserError as error:
            raise UserError(f"{source}, line {number}: {error}") from None
    return tuple(parsed)


def _sections(text: str, source: str) -> dict[str, _Lines]:
    """Give the numbered lines under each heading, less blanks, comments and a title."""
    sections: dict[str, _Lines] = {}
    current = None
    for number, line in numbered_lines(text):
        if line[0] == "*" and (heading := _HEADING.fullmatch(line)):
            name = heading[1].casefold().replace("hypothesis", "grammar")
            if name in sections:
                raise UserError(
                    f"{source}, line {number}: a second {line} heading. Keep one episode a file."
                )
            current = sections[name] = []
        elif current is not None:
            current.append((number, line))
        elif _IN.match(line) or (_IN.search(line) and _OUT.search(line)):
            raise UserError(
                f"{source}, line {number}: a pair stands above the first heading. "
                "Put *SUPPORT* or *QUERY* on a line before it."
            )
        elif ARROW.search(line):
            raise UserError(
                f"{source}, line {number}: this might be a rule or a title. "
                "Put *GRAMMAR* on a line before it, or start it with #."
            )
    return sections


# Episodes as JSON Lines: the `episodes.jsonl` of a result folder.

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
    """Write the episode as JSON and read it back, so that what is scored is what is stored."""
    support, queries = map(examples_of, (episode.support, episode.queries))
    line = format_line(episode.condition, replace(episode, support=support, queries=queries))
    return _episode(_record(json.loads(line)), source)


def read_lines(path: Path, text: str | None = None) -> list[tuple[str, Episode]]:
    """Read JSON Lines of episodes, and give each after the label of its condition."""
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
    return _with_rules(episode, record.grammar) if record.grammar else episode


# A support as someone types it for one question.


def read_support(given: str) -> Task:
    """Read a support from a file or from typed pairs. An episode's file gives its queries too.

    >>> print(*read_support("dax -> RED; dax fep -> RED RED").support, sep=", ")
    IN: dax OUT: RED, IN: dax fep OUT: RED RED
    """
    # Not `Path.is_file`, which raises on a text that is too long for a name.
    if os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
        text, source = read_text(Path(path), MAX_EPISODE_BYTES), given
    elif ARROW.search(given):
        text, source = given.replace(";", "\n"), "--support"
    else:
        raise UserError(f"There is no file {given}. Name one, or give pairs such as 'dax -> RED'.")
    if has_headings(text):
        return parse_episode(text, id="", source=source).task
    pairs = []
    for number, line in numbered_lines(text):
        with naming(f"{source}, line {number}"):
            pairs.append(_pair(line))
    if not pairs:
        raise UserError(f"{source} holds no pairs. Write lines such as 'dax -> RED'.")
    return Task(tuple(pairs), ())


def _pair(line: str) -> Example:
    if line.upper().startswith("IN:"):
        return parse_pair(line)
    if len(sides := ARROW.split(line)) != 2:
        raise UserError(f"Expected one pair such as 'dax -> RED', but found {line[:80]!r}.")
    return make_example(*sides)


def _with_rules(episode: Episode, lines: Iterable[str]) -> Episode:
    """Give the episode this grammar, and its spelling where the two differ in letter case alone."""
    grammar = Grammar.from_rules(lines)
    words = case_matches(episode.words(), {w for rule in grammar.rules for w in rule.words})
    colours = case_matches(episode.colours(), {c for rule in grammar.rules for c in rule.colours})
    return replace(episode.rename(words, colours) if words or colours else episode, grammar=grammar)
