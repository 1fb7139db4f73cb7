"""One episode as a text file, in the format of the published MLC code."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import MIB, numbered_lines, read_text
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import ARROW, Example, make_example
from mlc_lab.core.limits import check_episode
from mlc_lab.tasks.colours.rule_lines import checked_rule, with_rules

MAX_EPISODE_BYTES = 16 * MIB
DESIGNED = ".designed"
"""Before `.txt`, it marks an episode whose cut training must keep. The text has no room."""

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
    return with_rules(episode, rules) if rules else episode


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
    return checked_rule(line)


def _parse_each(parse: Callable[[str], _Parsed], lines: _Lines, source: str) -> tuple[_Parsed, ...]:
    parsed = []
    for number, line in lines:
        try:  # Not `naming`, which would take longer than the parsing does.
            parsed.append(parse(line))
        except UserError as error:
            raise UserError(f"{source}, line {number}: {error}") from None
    return tuple(parsed)


def _sections(text: str, source: str) -> dict[str, _Lines]:
    """The numbered lines under each heading, less blanks, comments and a title."""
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
