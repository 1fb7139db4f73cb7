"""The runs of colours in a reply that could be its answer, and how firmly each is offered."""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from itertools import groupby, takewhile, zip_longest
from typing import NamedTuple

from mlc_lab.core.examples import Words
from mlc_lab.core.vocabulary import case_matches
from mlc_lab.learners.language.clauses import MARK, SIGNS, Clause

_LEADS_ON = {*SIGNS, MARK, "is", "be", "gives", "get", "becomes", "therefore", "so", "thus"}
_ANNOUNCES = {"answer", "output", "result"}
_DENIES = {"not", "never", "cannot", "rather", "instead", "if", "whether", "wrong", "incorrect"}
_GIVE_A_REASON = {"since", "because", "as"}
_INTRODUCES = {"for", "of", "in", "input"}
_ARTICLES = {"a", "an", "the"}
_MULTIPLIES = re.compile(r"x?\d+x?|x|times|twice|thrice|copies|repeat\w*|revers\w*")


class Firmness(IntEnum):
    MENTIONED = 0
    GIVEN = 1
    """It stands alone, or is called an output or a result, or what the query gives."""
    ANSWER = 2
    FINAL = 3
    """It is called final, or stands in a mark."""


class Candidate(NamedTuple):
    words: Words
    firmness: Firmness
    clause: int
    is_first: bool
    """Nothing but a label or the query comes before it."""
    is_spelled_out: bool
    """No count or instruction goes with it, as in `RED (x3)`."""


class _Context(NamedTuple):
    """What a heading, a question or the line before says about the next clause."""

    subject: Words = ()
    lead: Sequence[str] = ()
    is_asked: bool = False


def find_candidates(
    clauses: Sequence[Clause], query: Words, words: Collection[str], colours: Collection[str]
) -> Iterator[Candidate]:
    """Not those that are denied, asked about, or said of another input."""
    context, is_first = _Context(), True
    for index, (clause, following) in enumerate(zip_longest(clauses, clauses[1:])):
        tokens = {*clause.tokens}
        spellings = case_matches(tokens - {*colours}, words) | case_matches(
            tokens - {*words}, colours
        )
        known = {*colours, *(token for token, own in spellings.items() if own in colours)}
        goes_on = following is not None and following.line == clause.line
        aside = following.tokens if goes_on and len(following.tokens) <= 3 else []
        for lead, given in _statements(clause.tokens, known):
            said = [token.casefold() for token in lead]
            before, run, after = _without_prose(given, known) if given else ([], [], [])
            inputs = _subjects([spellings.get(t, t) for t in (*lead, *before)], query, words)
            subject = query if query in inputs else inputs[-1] if inputs else context.subject
            announces = bool(_ANNOUNCES.intersection(said))
            if given:
                prose = [token.casefold() for token in (*before, *after)]
                is_denied = _denies([*context.lead, *said, *prose]) or (
                    lead and "?" in clause.ending
                )
                firmness = _firmness([*context.lead, *said], prose, query in inputs)
                is_answer = firmness > Firmness.GIVEN or 2 * sum(t in known for t in run) > len(run)
                if MARK in lead and subject not in ((), query):
                    subject, firmness = query, Firmness.MENTIONED
                if is_answer and subject in ((), query) and not is_denied:
                    near = (token.casefold() for token in (*prose, *aside) if token not in known)
                    spelled_out = not any(map(_MULTIPLIES.fullmatch, near))
                    answer = tuple(spellings.get(token, token) for token in run)
                    yield Candidate(answer, firmness, index, is_first, spelled_out)
                context = _Context()
            elif context.is_asked or ("what" in said and inputs):
                context = _Context(subject, is_asked=True)
            elif said[-1] in _LEADS_ON or said[0] in ("in", "input"):
                context = _Context(subject, [*context.lead, *said])
            elif len(said) <= 2 or (len(said) <= 3 and said[-1] in _ANNOUNCES):
                context = _Context(subject if goes_on else (), said if announces else ())
            else:
                context = _Context()
            is_first = is_first and not given and (announces or subject == query or len(said) == 1)


def _subjects(lead: Sequence[str], query: Words, words: Collection[str]) -> list[Words]:
    """The inputs that the lead is about, and not those that it names in passing.

    >>> _subjects("as fep binds first the output is".split(), ("dax", "fep"), ["dax", "fep"])
    []
    """
    runs = [(), *(tuple(run) for _, run in groupby(lead, words.__contains__)), ()]
    found = []
    for place, (before, run, after) in enumerate(zip(runs, runs[1:], runs[2:], strict=False)):
        between = [token.casefold() for token in after if token not in SIGNS]
        is_near = place >= len(runs) - 4 and len(between) < (2 if _ANNOUNCES & {*between} else 4)
        is_introduced = _INTRODUCES & {token.casefold() for token in before[-2:]}
        if run[0] in words and (run == query or is_near or is_introduced):
            found.append(run)
    return found


def _denies(said: Sequence[str]) -> bool:
    if said and said[0] in _GIVE_A_REASON:
        # In `since fep does not swap, we get`, the denial belongs to the reason.
        said = [*takewhile(lambda token: token not in (*_ANNOUNCES, "we"), reversed(said))][::-1]
    # `My mistake: RED` is a correction, and `A mistake is to answer RED` a warning.
    since_a_sign = takewhile(lambda token: token not in SIGNS, reversed(said))
    return bool(_DENIES.intersection(said)) or "mistake" in since_a_sign


def _firmness(lead: Sequence[str], prose: Sequence[str], follows_query: bool) -> Firmness:
    said = {*lead, *prose}
    if MARK in said or "final" in said:
        return Firmness.FINAL
    if "answer" in said:
        return Firmness.ANSWER
    stands_alone = not prose and len(lead) <= 2 and "is" not in said
    is_given = stands_alone or follows_query or _ANNOUNCES & said
    return Firmness.GIVEN if is_given else Firmness.MENTIONED


def _statements(
    tokens: list[str], colours: Collection[str]
) -> Iterator[tuple[list[str], list[str]]]:
    """Each lead, and what follows it. Of a chain such as `dax = RED + RED = RED RED`, the end."""
    places = [place for place, token in enumerate(tokens) if token in colours]
    if not places:
        yield tokens, []
        return
    cuts = [
        place + 1
        for place, token in enumerate(tokens[: places[-1]])
        if token.casefold() in _LEADS_ON
        and (token not in colours or tokens[place - 1] in _ANNOUNCES.difference(colours))
    ]
    lead: list[str] = []
    for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        last = max((place for place in places if start <= place < end), default=None)
        if last is None:
            lead += tokens[start:end]
        elif last == places[-1]:
            yield lead, tokens[start:]
        elif end - last > 2:
            yield lead, tokens[start : last + 1]
            lead = tokens[last + 1 : end]


def _without_prose(given: list[str], colours: Collection[str]) -> tuple[list[str], ...]:
    """The prose before the colours, their run with all that could be part of it, and the rest."""
    places = [place for place, token in enumerate(given) if token in colours]
    start, end = places[0], places[-1] + 1
    # Only capitals set the colours off from the words before them.
    in_capitals = all(given[place].isupper() for place in places)
    while start and (
        given[start - 1].isupper() if in_capitals else given[start - 1].casefold() not in _ARTICLES
    ):
        start -= 1
    after = [token.casefold() for token in given[end:]]
    if not after or after[-1] not in _ANNOUNCES or _DENIES.intersection(after):
        end, after = len(given), []
    run = given[start:end]
    if run[-2:-1] == ["and"] and "and" not in colours:
        del run[-2]
    return given[:start], run, after
