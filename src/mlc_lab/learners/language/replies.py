"""Reading an answer from what a language model wrote. It never sees the target."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mlc_lab.data.vocabulary import case_matches
from mlc_lab.grammar.examples import Words
from mlc_lab.learners.protocol import CAPPED, OK, Answer

CUT_OFF, EMPTY, UNREADABLE = "cut_off", "empty_reply", "no_answer_found"

_INPUT = re.compile(r"\b(?:in|input)[ *_`]{0,9}:", re.IGNORECASE)
_OUTPUT = re.compile(r"\b(?:out|output)[ *_`]{0,9}:", re.IGNORECASE)
_ANNOUNCED = re.compile(r"\b(?:answer|output|out)[ *_`]{0,9}:|\banswer is\b|\\boxed", re.IGNORECASE)
_MENTIONED = re.compile(
    r"\b(?:output|result)[ *_`]{0,9}(?::|is\b|would be|should be)|->|→", re.IGNORECASE
)
_FENCE = re.compile(r"\s*```\w*\s*")
_SEPARATORS = re.compile(r"[\s,]+|\\text\{")
_DECORATION = "*_`'\"“”‘’.;:!()[]{}<>$\\#-"  # noqa: RUF001


class Reply(NamedTuple):
    text: str
    is_cut_off: bool = False


class _Candidate(NamedTuple):
    words: Words
    is_announced: bool
    is_first: bool
    reaches_the_end: bool


def read_answer(reply: Reply, query: Words, colours: Collection[str], cap: int) -> Answer:
    """The last announced answer; else one that opens the reply; else the last line of colours.

    >>> read_answer(Reply("Let me see.\\n**Answer:** red, Blue."), ("a",), ["RED", "BLUE"], 8).words
    ('RED', 'BLUE')
    """
    text = reply.text.rpartition("</think>")[2].partition("<think>")[0]
    candidates = list(_candidates(text, query, colours))
    if reply.is_cut_off:
        # What stands in the middle of unfinished reasoning is no answer yet.
        candidates = [c for c in candidates if c.is_first]
    announced = [candidate for candidate in candidates if candidate.is_announced]
    first = [candidate for candidate in candidates if candidate.is_first]
    if not candidates:
        status = CUT_OFF if reply.is_cut_off else UNREADABLE if text.strip() else EMPTY
        return Answer((), status, reply.text)
    chosen = (announced or first or candidates)[-1]
    if len(chosen.words) > cap:
        return Answer(chosen.words[:cap], CAPPED, reply.text)
    is_unfinished = reply.is_cut_off and chosen.reaches_the_end
    return Answer(chosen.words, CUT_OFF if is_unfinished else OK, reply.text)


def _candidates(text: str, query: Words, colours: Collection[str]) -> Iterator[_Candidate]:
    lines = list(_lines_about(query, text))
    is_announced, is_first, index = False, True, 0
    while index < len(lines):
        line, is_ended = lines[index]
        *announcements, rest = _ANNOUNCED.split(line)
        *subjects, rest = _MENTIONED.split(rest)
        words = _tokens(rest, colours)
        is_column, index = len(words) == 1, index + 1
        while is_column and index < len(lines) and _is_one_of(colours, lines[index][0]):
            words, is_ended = words + _tokens(lines[index][0], colours), lines[index][1]
            index += 1
        is_announced = is_announced or bool(announcements)
        if _looks_like_an_answer(words, colours):
            yield _Candidate(words, is_announced, is_first and not subjects, not is_ended)
        # A heading such as "Answer:" is about the next line.
        is_announced, is_first = is_announced and not words, is_first and not words


def _is_one_of(colours: Collection[str], line: str) -> bool:
    words = _tokens(line, colours)
    return len(words) == 1 and words[0] in colours


def _lines_about(query: Words, text: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether anything ends it, without examples that are about other inputs."""
    quoted = rf"""["'`*]*{re.escape(" ".join(query))}["'`*]*"""
    restated = rf"^.{{0,80}}\boutput for (?:the input )?{quoted} (?:is|would be)\b"
    lines = re.sub(restated, "OUT:", text, flags=re.IGNORECASE | re.MULTILINE).split("\n")
    is_about_another = False
    for number, line in enumerate(lines, start=1):
        head, *examples = _INPUT.split(line)
        is_ended = number < len(lines)
        if is_about_another and _OUTPUT.search(head):
            is_about_another = False
        elif head.strip() and not _FENCE.fullmatch(head):
            yield head, is_ended or bool(examples)
        for place, example in enumerate(examples, start=1):
            asked, *given = _OUTPUT.split(example.replace("->", "OUT:"), maxsplit=1)
            is_ours = [w.casefold() for w in _tokens(asked, query)] == [w.casefold() for w in query]
            is_about_another = not is_ours and not given
            if is_ours and given:
                yield f"OUT: {given[0]}", is_ended or place < len(examples)


def _tokens(text: str, known: Collection[str]) -> Words:
    """A known token keeps its own punctuation, and any other loses it."""
    pieces = [p if p in known else p.strip(_DECORATION) for p in _SEPARATORS.split(text)]
    pieces = list(filter(None, pieces))
    spellings = case_matches(set(pieces), known)
    return tuple(map(spellings.get, pieces, pieces))


def _looks_like_an_answer(words: Sequence[str], colours: Collection[str]) -> bool:
    """Mostly colours, or tokens in capitals: `RED ORANGE` is a wrong answer, and prose is none."""
    known = sum(word in colours for word in words)
    shouted = all(word in colours or (word.isupper() and len(word) > 1) for word in words)
    return bool({*words} - {"IN", "OUT"}) and (2 * known > len(words) or shouted)
