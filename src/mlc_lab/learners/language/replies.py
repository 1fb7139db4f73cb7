"""Reading an answer from what a language model wrote. It never sees the target."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from mlc_lab.grammar.examples import Words
from mlc_lab.learners.language.clauses import Clause, read_clauses, without_reasoning
from mlc_lab.learners.protocol import CAPPED, OK, Answer

CUT_OFF, EMPTY, UNREADABLE = "cut_off", "empty_reply", "no_answer_found"


_LEADS_ON = {":", "=", "->", "→", "is", "be", "gives", "get", "becomes", "therefore", "so", "thus"}
_ANNOUNCES = {"answer", "output", "result"}
_SECOND_THOUGHTS = {"wait", "wrong", "actually", "however", "but"}


class Reply(NamedTuple):
    text: str
    is_cut_off: bool = False


class _Context(NamedTuple):
    """What a heading, a question or the line before says about the next clause."""

    subject: Words = ()
    is_announced: bool = False
    is_asked: bool = False
    follows_colours: bool = False


class _Candidate(NamedTuple):
    words: Words
    is_announced: bool
    """As an answer, output or result, or as what the query gives."""
    is_first: bool
    line: int
    is_ended: bool


def read_answer(
    reply: Reply, query: Words, words: Collection[str], colours: Collection[str], cap: int
) -> Answer:
    """The last announced answer about the query, or else the last colours that stand alone.

    >>> text = "lug gives PINK.\\n**Answer:** red, Blue. For lug, the output is PINK."
    >>> read_answer(Reply(text), ("dax",), ["dax", "lug"], ["RED", "BLUE", "PINK"], 8).words
    ('RED', 'BLUE')
    """
    text = without_reasoning(reply.text)
    clauses = read_clauses(text, {*words, *query}, colours)
    candidates = list(_candidates(clauses, query, {*words, *query}.difference(colours), colours))
    # What stands in the middle of unfinished reasoning is no answer yet.
    if not candidates or (reply.is_cut_off and not candidates[0].is_first):
        status = CUT_OFF if reply.is_cut_off else UNREADABLE if text.strip() else EMPTY
        return Answer((), status, reply.text)
    chosen = ([c for c in candidates if c.is_announced] or candidates)[-1]
    if len(chosen.words) > cap:
        return Answer(chosen.words[:cap], CAPPED, reply.text)
    afterwards = {token.casefold() for c in clauses if c.line >= chosen.line for token in c.tokens}
    is_unfinished = not chosen.is_ended or _SECOND_THOUGHTS & afterwards
    return Answer(chosen.words, CUT_OFF if reply.is_cut_off and is_unfinished else OK, reply.text)


def _candidates(
    clauses: Sequence[Clause], query: Words, words: Collection[str], colours: Collection[str]
) -> Iterator[_Candidate]:
    context, is_first = _Context(), True
    for clause, following in zip_longest(clauses, clauses[1:]):
        lead, given = _split(clause.tokens, colours)
        said = [token.casefold() for token in lead]
        inputs = [tuple(run) for is_word, run in groupby(lead, words.__contains__) if is_word]
        subject = query if query in inputs else inputs[-1] if inputs else context.subject
        announces = bool(_ANNOUNCES.intersection(said)) or said[:2] == ["out", ":"]
        is_announced = announces or context.is_announced
        if given:
            is_answer = 2 * sum(token in colours for token in given) > len(given)
            stands_alone = len(lead) <= 2 and "is" not in said and not context.follows_colours
            if is_answer and subject in ((), query) and (is_announced or subject or stands_alone):
                is_announced = is_announced or bool(inputs)
                yield _Candidate(tuple(given), is_announced, is_first, clause.line, clause.is_ended)
            context = _Context(follows_colours=is_answer and not lead)
        elif context.is_asked or ("what" in said and inputs):
            context = _Context(subject, is_announced, is_asked=True)
        elif said[-1] in _LEADS_ON or said[0] in ("in", "input"):
            context = _Context(subject, is_announced)
        elif len(said) <= 2:
            goes_on = following is not None and following.line == clause.line
            context = _Context(subject if goes_on else (), announces)
        else:
            context = _Context()
        is_first = is_first and not given and (announces or subject == query or len(said) == 1)


def _split(tokens: list[str], colours: Collection[str]) -> tuple[list[str], list[str]]:
    """What leads up to the colours, and all from there on. `ORANGE RED` has no lead."""
    first = next((index for index, token in enumerate(tokens) if token in colours), None)
    if first is None:
        return tokens, []
    start = max((i + 1 for i in range(first) if tokens[i].casefold() in _LEADS_ON), default=0)
    return tokens[:start], tokens[start:]
