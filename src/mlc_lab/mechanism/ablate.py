"""Which heads each kind of query needs. Taking a head away shows cause."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from mlc_lab.base.randomness import stream
from mlc_lab.core.trees import measure
from mlc_lab.mechanism.findings import CHOOSING, REPORTING, TRAINED, UNTRAINED, EpisodeSums, Tables
from mlc_lab.mechanism.passes import Batch, Case, PassResult, Subject, as_mask, sites_of
from mlc_lab.models.architecture import Architecture

KINDS = ("no operator", "unary operator", "binary operator", "nested operators", "any query")
ALONE, CHOSEN, RANDOM, INTACT = "one head", "chosen heads", "random heads", "right when intact"
_HEADS_CHOSEN = 3
_RANDOM_DRAWS = 4


class Head(NamedTuple):
    site: str
    number: int


def kind_of(case: Case) -> str:
    if case.episode.grammar is None:
        return KINDS[4]
    tree = case.episode.grammar.parse(case.query.input)
    if measure(tree).nesting > 1:
        return KINDS[3]
    arities = [len(node.children) for node in tree.walk() if node.rule.is_operator]
    return KINDS[min(max(arities, default=0), 2)]


class _Lesions:
    """A network in which heads give their mean output, whatever they see.

    Zeros would also take away a constant that later layers count on.
    """

    def __init__(self, subject: Subject, network: Architecture) -> None:
        self._subject, self._network = subject, network
        self._means = _mean_outputs(subject, network)
        self.heads = [Head(site, i) for site, mean in self._means.items() for i in range(len(mean))]

    def right_cases(self, half: str) -> tuple[list[Case], dict[str, EpisodeSums]]:
        """Give the cases that the intact network answers rightly, and its accuracy on each kind."""
        right, accuracy = [], defaultdict[str, EpisodeSums](EpisodeSums)
        for batch in self._subject.batches(self._network, self._subject.half(half)):
            for case, is_right in zip(batch.cases, batch.run().right, strict=True):
                accuracy[kind_of(case)].add(case.episode_index, is_right)
                right += [case] if is_right else []
        return right, accuracy

    def without(self, batch: Batch, heads_by_row: Sequence[Sequence[Head]]) -> PassResult:
        def replace(site: str, outputs: Tensor) -> Tensor:
            count = outputs.shape[1]
            gone = [[(site, i) in heads for i in range(count)] for heads in heads_by_row]
            mask = as_mask(gone, count, outputs.device)[:, :, None, None]
            return torch.where(mask, self._means[site][:, None].to(outputs), outputs)

        sites = {head.site for heads in heads_by_row for head in heads}
        return batch.run({site: partial(replace, site) for site in sites})

    def lost(
        self, cases: Sequence[Case], draws: Sequence[Callable[[Case], Sequence[Head]]]
    ) -> dict[str, EpisodeSums]:
        """Give by kind the share of these right answers that go wrong, as a mean over the draws."""
        lost = defaultdict[str, EpisodeSums](EpisodeSums)
        for batch in self._subject.batches(self._network, cases):
            right = [self.without(batch, list(map(draw, batch.cases))).right for draw in draws]
            for case, own in zip(batch.cases, zip(*right, strict=True), strict=True):
                lost[kind_of(case)].add(case.episode_index, 1 - fmean(own))
        return lost


def ablate(subject: Subject) -> Tables:
    tables, lesions = Tables(), _Lesions(subject, subject.network)
    chosen = _choose(subject, lesions, tables)
    lost = {}
    for series, own in ((TRAINED, lesions), (UNTRAINED, _Lesions(subject, subject.untrained))):
        right, accuracy = own.right_cases(REPORTING)
        for kind in KINDS:
            tables.estimate(kind, f"{INTACT}, {series}", accuracy[kind])
        right = [case for case in right if kind_of(case) in chosen]
        lost[series] = own.lost(right, [lambda case: chosen[kind_of(case)]])
        if series == TRAINED:
            lost[RANDOM] = _lost_at_random(lesions, right, chosen, subject.seed)
    for kind, heads in chosen.items():
        where = ", ".join(f"{head.site} {head.number}" for head in heads)
        for series, key in ((CHOSEN, TRAINED), (RANDOM, RANDOM), (UNTRAINED, UNTRAINED)):
            tables.estimate(kind, series, lost[key][kind])
        controls = {RANDOM: lost[RANDOM][kind]}
        tables.finding(kind, where, lost[TRAINED][kind], controls, lost[UNTRAINED][kind])
    return tables


def _choose(subject: Subject, lesions: _Lesions, tables: Tables) -> dict[str, list[Head]]:
    """Choose for each kind the heads that cost most when each is taken away alone."""
    lost = defaultdict[tuple[str, Head], EpisodeSums](EpisodeSums)
    chance_left = defaultdict[tuple[str, Head], float](float)
    right, _ = lesions.right_cases(CHOOSING)
    for batch in subject.batches(subject.network, right):
        kinds = list(map(kind_of, batch.cases))
        for head in lesions.heads:
            outcome = lesions.without(batch, [[head]] * len(kinds))
            for row, is_right in enumerate(outcome.right):
                lost[kinds[row], head].add(batch.cases[row].episode_index, not is_right)
                chance_left[kinds[row], head] += outcome.chance[row]
    # At most half, so that as many others are left to draw from.
    count = max(1, min(_HEADS_CHOSEN, len(lesions.heads) // 2))
    chosen = {}
    for kind in sorted({kind for kind, _ in lost}, key=KINDS.index):
        for head in lesions.heads:
            tables.estimate(kind, ALONE, lost[kind, head], (head.site, str(head.number)), CHOOSING)
        harm = {head: (-lost[kind, head].mean, chance_left[kind, head]) for head in lesions.heads}
        chosen[kind] = sorted(harm, key=harm.__getitem__)[:count]
    return chosen


def _lost_at_random(
    lesions: _Lesions, cases: Sequence[Case], chosen: Mapping[str, Sequence[Head]], seed: int
) -> dict[str, EpisodeSums]:
    """Each query draws its own heads, so that the interval covers the luck of the draw."""

    def draw(number: int, case: Case) -> list[Head]:
        taken = chosen[kind_of(case)]
        rng = stream(seed, "ablate", case.episode.id, case.query_index, number)
        return rng.sample([head for head in lesions.heads if head not in taken], len(taken))

    if len(lesions.heads) == 1:
        return defaultdict(EpisodeSums)
    return lesions.lost(cases, [partial(draw, number) for number in range(_RANDOM_DRAWS)])


def _mean_outputs(subject: Subject, network: Architecture) -> dict[str, Tensor]:
    """(head, width) for each site, over the tokens of the choosing half."""
    sites = sites_of(network, "heads", subject.cases)
    sums: dict[str, Tensor] = {}
    counts = dict.fromkeys(sites, 0)
    for batch in subject.batches(network, subject.half(CHOOSING)):
        for site, outputs in batch.read(sites)[0].items():
            for row, tokens in zip(outputs, batch.tokens(sites[site].layout), strict=True):
                sums[site] = row[:, : len(tokens)].float().sum(1) + sums.get(site, 0)
                counts[site] += len(tokens)
    return {site: sums[site] / counts[site] for site in sites}
