"""A reply as clauses of plain tokens, without its reasoning and its markup."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from mlc_lab.core.vocabulary import case_matches


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


MARK = "<answer>"
"""The token that stands for any mark around an answer."""
SIGNS = {":", "=", "->"}

_THOUGHT = r"(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]▷]"
_THOUGHT_ENDS = _pattern(rf"[<\[◁]/{_THOUGHT}|<channel\|>|<\|channel\|>\s*final\s*<\|message\|>")
_THOUGHT_STARTS = _pattern(rf"[<\[◁]{_THOUGHT}|<\|channel\|?>\s*(?:analysis|thought)")
_MARK_STAND_IN, _FIRST_STAND_IN = chr(0xF0000), 0xF0001
# Lookbehinds and bounds keep a long run of one character from taking quadratic time.
_CLEANING = [
    (_pattern(text), replacement)
    for text, replacement in (
        (r"~~.*?~~|<(s|del)>.{0,500}?</\1>", " "),
        (r"<(?:answer|output)>\s*|\\boxed", f" {_MARK_STAND_IN} "),
        (r'(?<!\s)\s*</(?:answer|output)>|,(?=\s*"\w+"\s*:)', "; "),
        (r"<?(?<![-=])[-=]+>", " -> "),
        (r"[→⇒⟶⟹➡↦]|\\(?:to|mapsto|implies|(?:long)?rightarrow)\b", " -> "),
        (r"\\times\b|×", " times "),  # noqa: RUF001
        (r"[❌✗✘]", " wrong "),
        (r"n['’]t\b|≠|!=|\\neq?\b", " not "),  # noqa: RUF001
        (r"\s/\s", " or "),
        (r"：", ":"),  # noqa: RUF001
        (r"(?m)^\s{0,40}?\d+[.)] ", ""),
        (r"(?<=\s)(?=in:)", "\n"),
        (r"<[^\s<>]+>|\\[a-z]+|```[a-z]*(?=\n)|[*`\"“”$#{}\[\]~\\，、]", " "),  # noqa: RUF001
    )
]
_CLAUSE_ENDS = _pattern(r"((?<!\\)[.!?;](?:\s|$)|[()—。]|\s[-–]\s)")  # noqa: RUF001
_TOKEN = re.compile(r"->|[=:]|[^\s,=:]+")
_DECORATION = re.compile(r"^[\W_]+|(?<![\W_])[\W_]+$")
_OPEN_A_CLAUSE = {
    *("because", "since", "which", "where", "so"),
    *("but", "though", "although", "or", "rather", "instead"),
}


class Clause(NamedTuple):
    line: int
    tokens: list[str]
    ending: str
    """The punctuation or line break after it. Empty at the end of the reply."""


def without_reasoning(reply: str) -> str:
    return _THOUGHT_STARTS.split(_THOUGHT_ENDS.split(reply)[-1])[0]


def open_reasoning(text: str) -> str:
    """The mark that began reasoning which the text does not end, if there is one.

    >>> open_reasoning("Assistant: <think>\\n"), open_reasoning("<think></think>")
    ('<think>', '')
    """
    found = _THOUGHT_STARTS.search(_THOUGHT_ENDS.split(text)[-1])
    return found[0] if found else ""


def read_clauses(text: str, words: Collection[str], colours: Collection[str]) -> list[Clause]:
    """Tokens keep their letter case, and colours given as a column become one clause."""
    return _join_columns(_clauses(text, {*words, *colours}), colours)


def _join_columns(clauses: Iterable[Clause], colours: Collection[str]) -> list[Clause]:
    joined: list[Clause] = []
    is_column = False
    for clause in clauses:
        token, *more = clause.tokens
        known = {*colours, *case_matches({*clause.tokens}, colours)}
        is_colour_like = token in known or (token.isupper() and token not in ("IN", "OUT"))
        if is_column and is_colour_like and not more and clause.line == joined[-1].line + 1:
            joined[-1].tokens.append(token)
            joined[-1] = clause._replace(tokens=joined[-1].tokens)
        else:
            joined.append(clause)
            is_column = [t for t in clause.tokens if t in known] == clause.tokens[-1:]
    return joined


def _clauses(text: str, known: Collection[str]) -> Iterator[Clause]:
    # Known tokens that look like punctuation, or like the numbers of a list, must stay whole.
    odd = sorted((token for token in known if not token.isalnum() or token.isdigit()), key=len)
    originals = {chr(_FIRST_STAND_IN + index): token for index, token in enumerate(odd[::-1])}
    for stand_in, token in originals.items():
        text = re.sub(rf"(?<!\w){re.escape(token)}(?!\w)", f" {stand_in} ", text)
    originals |= {_MARK_STAND_IN: MARK} | {sign: sign for sign in SIGNS}
    for pattern, replacement in _CLEANING:
        text = pattern.sub(replacement, text.replace("\\;", " "))
    lines = text.split("\n")
    for number, line in enumerate(lines):
        parts = [*_CLAUSE_ENDS.split(line), "\n" * (number < len(lines) - 1)]
        for part, ending in zip(parts[::2], parts[1::2], strict=True):
            tokens: list[str] = []
            for piece in _TOKEN.findall(part.replace(", not ", " rather ")):
                token = originals.get(piece) or _DECORATION.sub("", piece)
                if tokens and token not in known and token.casefold() in _OPEN_A_CLAUSE:
                    yield Clause(number, tokens, ",")
                    tokens = []
                tokens += [token] * bool(token)
            if tokens:
                yield Clause(number, tokens, ending)
