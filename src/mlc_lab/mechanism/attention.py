"""Where heads look. This shows correlation: a head may look at something and make no use of it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from mlc_lab.mechanism.findings import TRAINED, UNTRAINED, EpisodeSums, Tables, best_of
from mlc_lab.mechanism.passes import ANSWER, QUERY, Batch, Case, Subject, Token, sites_of
from mlc_lab.models.architecture import Architecture
from mlc_lab.models.layers import Layout

UNIFORM = "uniform attention"

_Tallies: TypeAlias = dict[str, dict[tuple[str, str], EpisodeSums]]
"""By question, and then by site and head."""


def _word_that_gives(token: Token, seen: Sequence[Token], _case: Case) -> list[int]:
    if token.part != ANSWER or not token.path:
        return []
    return [i for i, other in enumerate(seen) if other.part == QUERY and other.node == token.node]


def _pairs_with_the_rule(token: Token, seen: Sequence[Token], case: Case) -> list[int]:
    """Find the pairs that show the innermost operator above the next colour."""
    if token.part != ANSWER or not case.episode.grammar:
        return []
    operators = [node for node in token.path if node.rule.is_operator]
    return _in_pairs_with(operators[-1].rule.words[0], seen, case) if operators else []


def _pairs_with_the_word(token: Token, seen: Sequence[Token], case: Case) -> list[int]:
    return _in_pairs_with(token.text, seen, case) if token.part == QUERY else []


def _in_pairs_with(word: str, seen: Sequence[Token], case: Case) -> list[int]:
    pairs = {index for index, pair in enumerate(case.episode.support) if word in pair.input}
    return [i for i, other in enumerate(seen) if other.pair in pairs]


# For each question: where a token should look. Nowhere means that it is not asked of this token.
QUESTIONS: dict[str, Callable[[Token, Sequence[Token], Case], list[int]]] = {
    "next colour to its word": _word_that_gives,
    "next colour to its rule's pairs": _pairs_with_the_rule,
    "query word to its pairs": _pairs_with_the_word,
}


def attention(subject: Subject) -> Tables:
    tables = Tables()
    trained, untrained = _measure(subject, subject.network), _measure(subject, subject.untrained)
    uniform = _measure(subject, _without_weights(subject.network), flatten=True)
    for question in QUESTIONS:
        for series, tallies in ((TRAINED, trained), (UNTRAINED, untrained), (UNIFORM, uniform)):
            for place, tally in tallies[question].items():
                tables.estimate(question, series, tally, place)
        best, best_untrained = best_of(trained[question]), best_of(untrained[question])
        if best and best_untrained:
            tables.finding(
                question,
                f"{best[0]} {best[1]}",
                trained[question][best],
                {UNIFORM: uniform[question][best]},
                untrained[question][best_untrained],
            )
    return tables


def _without_weights(network: Architecture) -> Architecture:
    """Copy the network with all scores equal, so that its patterns show only its masks."""
    blank = copy.deepcopy(network)
    for weight in blank.parameters():
        weight.detach().zero_()
    return blank


def _measure(subject: Subject, network: Architecture, *, flatten: bool = False) -> _Tallies:
    """The share of each head's attention that falls where it should."""
    tallies: _Tallies = {question: defaultdict(EpisodeSums) for question in QUESTIONS}

    def count(batch: Batch, aims: "_Aims", name: str, pattern: Tensor) -> None:
        site = batch.sites[name]
        if flatten:
            allowed = (pattern != 0).float()
            pattern = allowed / allowed.sum(-1, keepdim=True).clamp(min=1)
        for question in QUESTIONS:
            aim = aims.of(question, site.layout, site.seen).to(pattern.device)
            if not aim.any():
                continue
            within = pattern[:, :, : aim.shape[1], : aim.shape[2]].float()
            hits = within.where(aim[:, None], 0).sum((2, 3)).tolist()
            asked = aim.any(2).sum(1).tolist()
            for case, by_head, looks in zip(batch.cases, hits, asked, strict=True):
                for head, hit in enumerate(by_head):
                    tallies[question][name, str(head)].add(case.episode_index, hit, looks)

    sites = sites_of(network, "pattern", subject.cases)
    for batch in subject.batches(network, subject.cases):
        aims = _Aims(batch)
        batch.run({name: partial(count, batch, aims, name) for name in sites})
    return tallies


class _Aims:
    """The places that each token of a batch should look at, as (row, token, seen)."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._known: dict[tuple[str, Layout, Layout], Tensor] = {}

    def of(self, question: str, layout: Layout, seen: Layout) -> Tensor:
        key = question, tuple(layout), tuple(seen)
        if key not in self._known:
            rows, seen_rows = self._batch.tokens(layout), self._batch.tokens(seen)
            shape = len(rows), max(map(len, rows)), max(map(len, seen_rows))
            aim = self._known[key] = torch.zeros(shape, dtype=torch.bool)
            for row, case in enumerate(self._batch.cases):
                for column, token in enumerate(rows[row]):
                    if targets := QUESTIONS[question](token, seen_rows[row], case):
                        aim[row, column, targets] = True
        return self._known[key]
