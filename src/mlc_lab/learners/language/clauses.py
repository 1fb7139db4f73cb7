"""A reply as clauses of plain tokens, without its reasoning and its markup."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from mlc_lab.data.vocabulary import case_matches


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_THOUGHT_ENDS = _pattern(r"[<\[]/(?:think|thinking|thought|reasoning)[>\]]")
_THOUGHT_STARTS = _pattern(r"[<\[](?:think|thinking|thought|reasoning)[>\]]")
_WRAPPED_ANSWER = _pattern(r"<answer>|\\boxed")
_MARKUP = _pattern(r"<\|\w+\|>|</\w+>|\\[a-z]+|```[a-z]*(?=\n)|[*`\"“”$#{}\[\]]")
_NEXT_EXAMPLE = _pattern(r"(?<=\s)(?=in:)")
_CLAUSE_ENDS = _pattern(r"[.!?;](?:\s|$)|[()]|\s(?:because|since|which|where|[-–—])\s")  # noqa: RUF001
_TOKEN = re.compile(r"->|[→=:]|[^\s,→=:]+?(?=->|[\s,→=:]|$)")
_DECORATION = "_'‘’.;!?<>\\-✅✔️"  # noqa: RUF001
_FIRST_STAND_IN = 0xF0000


class Clause(NamedTuple):
    line: int
    tokens: list[str]
    is_ended: bool
    """By punctuation or a line break, and not just by the end of the reply."""


def without_reasoning(reply: str) -> str:
    return _THOUGHT_STARTS.split(_THOUGHT_ENDS.split(reply)[-1])[0]


def read_clauses(text: str, words: Collection[str], colours: Collection[str]) -> list[Clause]:
    """Known tokens get their own letter case, and colours given as a column become one clause."""
    return _join_columns(_clauses(_NEXT_EXAMPLE.sub("\n", text), words, colours), colours)


def _join_columns(clauses: Iterable[Clause], colours: Collection[str]) -> list[Clause]:
    joined: list[Clause] = []
    is_column = False
    for clause in clauses:
        token, *more = clause.tokens
        is_colour_like = token in colours or (token.isupper() and token not in ("IN", "OUT"))
        if is_column and is_colour_like and not more and clause.line == joined[-1].line + 1:
            joined[-1].tokens.append(token)
            joined[-1] = clause._replace(tokens=joined[-1].tokens)
        else:
            joined.append(clause)
            is_column = [t for t in clause.tokens if t in colours] == clause.tokens[-1:]
    return joined


def _clauses(text: str, words: Collection[str], colours: Collection[str]) -> Iterator[Clause]:
    # Known tokens with punctuation of their own must come through the cleaning whole.
    odd = sorted((token for token in {*words, *colours} if not token.isalnum()), key=len)[::-1]
    originals = {chr(_FIRST_STAND_IN + index): token for index, token in enumerate(odd)}
    for stand_in, token in originals.items():
        text = re.sub(rf"(?<!\w){re.escape(token)}(?!\w)", f" {stand_in} ", text)
    lines = _MARKUP.sub(" ", _WRAPPED_ANSWER.sub(" answer: ", text)).split("\n")
    for number, line in enumerate(lines):
        parts = _CLAUSE_ENDS.split(line)
        for place, part in enumerate(parts, start=1):
            pieces = (t if t == "->" else t.strip(_DECORATION) for t in _TOKEN.findall(part))
            tokens = [originals.get(piece, piece) for piece in pieces if piece]
            spellings = case_matches({*tokens} - {*colours}, words) | case_matches(
                {*tokens} - {*words}, colours
            )
            if tokens:
                is_ended = place < len(parts) or number < len(lines) - 1
                yield Clause(number, list(map(spellings.get, tokens, tokens)), is_ended)
