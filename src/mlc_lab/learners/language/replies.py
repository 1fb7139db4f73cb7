"""Reading an answer from what a language model wrote. It never sees the target."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple
from unicodedata import normalize

from mlc_lab.core.examples import Words
from mlc_lab.core.learner import CAPPED, OK, Answer
from mlc_lab.core.vocabulary import case_matches
from mlc_lab.learners.language.candidates import Candidate, Firmness, find_candidates
from mlc_lab.learners.language.clauses import MARK, SIGNS, Clause, read_clauses, without_reasoning

CUT_OFF, EMPTY, UNREADABLE, AMBIGUOUS = "cut_off", "empty_reply", "no_answer_found", "ambiguous"

_MARK_END = "</answer>"
_MARKED = re.compile(f"{MARK}((?:(?!{MARK}).)*?){_MARK_END}", re.DOTALL)
_QUOTED_REQUEST = re.compile(rf"{MARK}\W{{0,4}}and\W{{0,4}}{_MARK_END}")
_OPEN_A_SECOND_THOUGHT = {"wait", "actually", "no", "hmm", "oops", "sorry", "scratch", "correction"}
_FIND_FAULT = {"wrong", "incorrect", "mistake", "mistaken", "error", "disregard"}
_DENY = {"right", "correct", "it"}
"""After `not`."""
_EXPLAIN = {"explanation", "because", "since", "where", "reasoning", "breakdown"}
_OPEN_A_DOUBT = {"but", "however"}
_LABELS = {"", *SIGNS, "in", "input", "out", "output", "result"}
"""The blank is any word or colour of the episode."""
_OFFER_A_CHOICE = {"or", "alternatively", "otherwise", "maybe", "perhaps", "possibly"}


class Reply(NamedTuple):
    text: str
    is_cut_off: bool = False


def asks_for_mark(template: str) -> bool:
    return MARK in template


def in_mark(answer: Words, template: str) -> str:
    """The reply that a prompt asks for."""
    return MARK + " ".join(answer) + _MARK_END if asks_for_mark(template) else " ".join(answer)


def read_mark(reply: str) -> Answer:
    """The strict reading: the tokens in the mark, exactly as they stand, outside any reasoning.

    >>> read_mark("So: <answer>RED BLUE</answer>").words
    ('RED', 'BLUE')
    >>> read_mark("<answer>RED</answer> or <answer>BLUE</answer>").status
    'ambiguous'
    """
    said = normalize("NFC", _addressed(reply))
    marked = {tuple(text.split()) for text in _MARKED.findall(said)}
    if marked and said.rfind(MARK) > said.rfind(_MARK_END):
        return Answer((), AMBIGUOUS, reply)
    if len(marked) != 1:
        return Answer((), AMBIGUOUS if marked else UNREADABLE, reply)
    return Answer(marked.pop(), OK, reply)


def read_answer(
    reply: Reply, query: Words, words: Collection[str], colours: Collection[str], cap: int
) -> Answer:
    """The answer about the query that is offered most firmly, and not taken back.

    >>> text = "lug gives PINK.\\n**Answer:** red, Blue. For lug, the output is PINK."
    >>> read_answer(Reply(text), ("dax",), ["dax", "lug"], ["RED", "BLUE", "PINK"], 8).words
    ('RED', 'BLUE')
    """
    text, known = _addressed(reply.text), {*words, *query, *colours}
    # A reply that marks an answer has said that the working before it is none.
    if (marks := list(_MARKED.finditer(text))) and not reply.is_cut_off:
        last = read_clauses(marks[-1][1], {*words, *query}, colours)
        tokens = {token for clause in last for token in clause.tokens}
        if tokens.isdisjoint(colours) and not case_matches(tokens, colours):
            return Answer((), UNREADABLE, reply.text)
        text = text[marks[0].start() :]
    clauses = read_clauses(text, {*words, *query}, colours)
    candidates = list(find_candidates(clauses, query, known.difference(colours), colours))
    # What stands in the middle of unfinished reasoning is no answer yet.
    if not candidates or (reply.is_cut_off and not candidates[0].is_first):
        status = CUT_OFF if reply.is_cut_off else UNREADABLE if text.strip() else EMPTY
        return Answer((), status, reply.text)
    prose = [_prose(clause, known) for clause in clauses]
    chosen = _settled(_standing(candidates, prose), prose)
    if chosen is None or _is_a_step(chosen, prose):
        return Answer((), CUT_OFF if reply.is_cut_off else AMBIGUOUS, reply.text)
    if len(chosen.words) > cap:
        return Answer(chosen.words[:cap], CAPPED, reply.text)
    doubts = any(_OPEN_A_DOUBT.intersection(said) for said in prose[chosen.clause :])
    is_unfinished = doubts or not clauses[chosen.clause].ending
    return Answer(chosen.words, CUT_OFF if reply.is_cut_off and is_unfinished else OK, reply.text)


def _addressed(reply: str) -> str:
    """Without its reasoning, and without the marks of our own request, if it repeats that."""
    return _QUOTED_REQUEST.sub(" ", without_reasoning(reply))


def _prose(clause: Clause, known: Collection[str]) -> list[str]:
    """Its words in lower case, with a blank for each that belongs to the episode."""
    return ["" if token in known else token.casefold() for token in clause.tokens]


def _standing(candidates: Sequence[Candidate], prose: Sequence[Sequence[str]]) -> list[Candidate]:
    """Those that no later clause takes back."""

    def takes_back(said: Sequence[str], firmness: Firmness) -> bool:
        denies = "not" in said and said[-1] in _DENY
        doubts = firmness == Firmness.MENTIONED and said[0] in _OPEN_A_DOUBT
        return said[0] in _OPEN_A_SECOND_THOUGHT or bool(_FIND_FAULT & {*said}) or denies or doubts

    return [
        candidate
        for candidate in candidates
        if not any(takes_back(said, candidate.firmness) for said in prose[candidate.clause + 1 :])
    ]


def _is_a_step(chosen: Candidate, prose: Sequence[Sequence[str]]) -> bool:
    """Whether it stands in a sentence that calls it nothing, and the working then goes on."""
    own = prose[chosen.clause]
    is_named = chosen.firmness > Firmness.GIVEN or _names_more(chosen, prose)
    if is_named or not any(own) or _LABELS & {*own} - {"", "in"}:
        return False
    later = takewhile(_EXPLAIN.isdisjoint, prose[chosen.clause + 1 :])
    return any("" in said and len({*said} - _LABELS) > 1 for said in later)


def _names_more(part: Candidate, prose: Sequence[Sequence[str]]) -> bool:
    """Whether its clause says what it comes from, as in `fep makes BLUE BLUE`."""
    return prose[part.clause].count("") > len(part.words)


def _settled(candidates: Sequence[Candidate], prose: Sequence[Sequence[str]]) -> Candidate | None:
    """The firmest. Its equals, and all that follow it, must be the same or parts of it."""
    if not candidates:
        return None
    most = max(candidate.firmness for candidate in candidates)
    firmest = [candidate for candidate in candidates if candidate.firmness == most]
    chosen = max(reversed(firmest), key=lambda candidate: len(candidate.words))
    later = [c for c in candidates if c.clause > chosen.clause and c.words != chosen.words]
    whole = f" {' '.join(chosen.words)} "
    has_parts = all(f" {' '.join(candidate.words)} " in whole for candidate in (*firmest, *later))
    # A shorter run that follows may as well be a new answer.
    has_place = all(
        (most > Firmness.GIVEN and part.firmness < most and _names_more(part, prose))
        or any(_EXPLAIN & {*said} for said in prose[chosen.clause + 1 : part.clause + 1])
        for part in later
    )
    # Doubts on the way to an answer that is called so do not count.
    offered = [c for c in candidates if most <= Firmness.GIVEN or c.clause >= firmest[0].clause]
    has_alternative = any(
        first.words != second.words
        and any(_OFFER_A_CHOICE & {*said} for said in prose[first.clause + 1 : second.clause + 1])
        for first, second in pairwise(offered)
    )
    is_settled = has_place and has_parts and chosen.is_spelled_out and not has_alternative
    return chosen if is_settled else None
