"""Moving activations over from an episode's twin. If the answer follows, that shows cause."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from mlc_lab.base.randomness import stream
from mlc_lab.mechanism.findings import (
    REPORTING,
    TRAINED,
    UNTRAINED,
    EpisodeSums,
    Tables,
    best_of,
    half_of,
)
from mlc_lab.mechanism.passes import (
    ANSWER,
    INPUT,
    MARK,
    OUTPUT,
    PAIR,
    QUERY,
    Alignment,
    Batch,
    Case,
    PassResult,
    Subject,
    Token,
    as_mask,
    in_batches,
    sites_of,
)
from mlc_lab.models.architecture import Architecture
from mlc_lab.tasks.family import Twin, TwinMaker

WORD, CHANGED, STEPS = "word in query", "changed outputs", "answer"
GROUPS = (WORD, "rest of query", "word in support", CHANGED, "rest of support", "marks", STEPS)
NOTHING, EVERYTHING, TWIN, RANDOM = "nothing", "everything", "the twin itself", "random place"
MEASURES = ("whole answer", "first changed colour")
# Moving the changed outputs moves the input itself, and moving the last states moves the answer.
# So a headline is about tokens that read the same in both episodes.
_HEADLINES = {
    "at the word": {WORD},
    "elsewhere": set(GROUPS) - {WORD, CHANGED, STEPS},
}

Place: TypeAlias = tuple[str, str]
"""A site and a group of tokens."""
_Tallies: TypeAlias = dict[tuple[str, str], dict[Place, EpisodeSums]]
"""By measure and series."""
_NO_PLACE = ("", "")


def group_of(token: Token, case: Case, twin: Twin) -> str:
    if token.part in (ANSWER, MARK):
        return STEPS if token.part == ANSWER else "marks"
    if token.part == QUERY:
        return WORD if token.text == twin.word else "rest of query"
    assert token.pair is not None
    differs = case.episode.support[token.pair] != twin.episode.support[token.pair]
    if token.part in (OUTPUT, PAIR) and differs:
        return CHANGED
    is_word = token.part == INPUT and token.text == twin.word
    return "word in support" if is_word else "rest of support"


class _Patcher:
    """Some cases and their twins.

    Both decoders read the twin's target, as they would if the patched network gave it. So one
    pass says whether greedy decoding does.
    """

    def __init__(
        self, network: Architecture, cases: Sequence[Case], twins: Mapping[str, Twin]
    ) -> None:
        self._cases, self._twins = cases, [twins[case.episode.id] for case in cases]
        donors = [c._replace(episode=t.episode) for c, t in zip(cases, self._twins, strict=True)]
        wanted = [donor.query.output for donor in donors]
        self._batch, sites = Batch(network, cases, wanted), sites_of(network, "states", cases)
        self._donated, self.twin = Batch(network, donors).read(sites)
        self._own, self.nothing = self._batch.read(sites)
        layouts = {tuple(site.layout) for site in sites.values()}
        groups = {layout: self._groups(layout) for layout in layouts}
        self._group_rows = {name: groups[tuple(site.layout)] for name, site in sites.items()}
        self._first_changes = [
            next(i for i, colour in enumerate(new) if colour != case.query.output[i])
            for case, new in zip(cases, wanted, strict=True)
        ]

    def at(self, place: Place) -> PassResult:
        site, group = place
        return self._moving({site: [[g == group for g in row] for row in self._group_rows[site]]})

    def everything(self) -> PassResult:
        groups = self._group_rows.items()
        return self._moving({site: [[True] * len(row) for row in rows] for site, rows in groups})

    def at_random(self, place: Place, seed: int) -> PassResult:
        """Patch up to as many tokens of the same site, from outside the group and the answer."""
        site, group = place
        chosen = []
        for case, row in zip(self._cases, self._group_rows[site], strict=True):
            others = [i for i, own in enumerate(row) if own not in (group, STEPS)]
            rng = stream(seed, "patch", case.episode.id, case.query_index, *place)
            drawn = rng.sample(others, min(row.count(group), len(others)))
            chosen.append([i in drawn for i in range(len(row))])
        return self._moving({site: chosen})

    def record(self, tallies: _Tallies, series: str, place: Place, outcome: PassResult) -> None:
        steps = outcome.steps_right.tolist()
        for case, right, first in zip(self._cases, steps, self._first_changes, strict=True):
            for measure, follows in zip(MEASURES, (all(right), right[first]), strict=True):
                tallies[measure, series][place].add(case.episode_index, follows)

    def _groups(self, layout: tuple[str, ...]) -> list[list[str]]:
        rows = zip(self._batch.tokens(layout), self._cases, self._twins, strict=True)
        return [[group_of(token, case, twin) for token in row] for row, case, twin in rows]

    def _moving(self, chosen: Mapping[str, Sequence[Sequence[bool]]]) -> PassResult:
        def move(site: str, states: Tensor) -> Tensor:
            mask = as_mask(chosen[site], states.shape[1], states.device)
            return torch.where(mask[..., None], self._donated[site], states)

        # Before the change has reached these tokens, there is nothing to move.
        if all(torch.equal(move(site, self._own[site]), self._own[site]) for site in chosen):
            return self.nothing
        return self._batch.run({site: partial(move, site) for site in chosen})


def patch(subject: Subject) -> Tables:
    tables = Tables()
    for change, make in subject.cases[0].family.twins.items():
        tallies: _Tallies = defaultdict(lambda: defaultdict(EpisodeSums))
        twins = _twins(subject, change, make)
        cases = [case for case in subject.cases if _answer_moves(case, twins)]
        _try_every_place(subject, cases, twins, tallies)
        chosen = dict(_choose(tallies, any(_changes_query(case, twins) for case in cases)))
        reported = [case for case in cases if half_of(case.episode_index) == REPORTING]
        _try_controls(subject, reported, twins, sorted(set(chosen.values())), tallies)
        for (measure, series), by_place in tallies.items():
            for place, tally in by_place.items():
                tables.estimate(f"{change}: {measure}", series, tally, place)
        for (measure, headline), place in chosen.items():
            controls = {
                RANDOM: tallies[measure, RANDOM][place],
                NOTHING: tallies[measure, NOTHING][_NO_PLACE],
            }
            own, untrained = (tallies[measure, series][place] for series in (TRAINED, UNTRAINED))
            question = f"{change} {headline}: {measure}"
            tables.finding(question, ", ".join(place), own, controls, untrained)
    return tables


def _twins(subject: Subject, change: str, make: TwinMaker) -> dict[str, Twin]:
    twins = {}
    for episode in {case.episode.id: case.episode for case in subject.cases}.values():
        rng = stream(subject.seed, "twin", change, episode.id)
        if twin := make(episode, subject.network.vocabulary, rng):
            twins[episode.id] = twin
    return twins


def _answer_moves(case: Case, twins: Mapping[str, Twin]) -> bool:
    twin = twins.get(case.episode.id)
    return twin is not None and twin.episode.queries[case.query_index].output != case.query.output


def _try_every_place(
    subject: Subject, cases: Sequence[Case], twins: Mapping[str, Twin], tallies: _Tallies
) -> None:
    sites = sites_of(subject.network, "states", subject.cases)
    held = {
        layout: {
            group_of(token, case, twins[case.episode.id])
            for case in cases
            for token in Alignment(case, ()).tokens(layout)
        }
        for layout in {tuple(site.layout) for site in sites.values()}
    }
    places = [(n, g) for n, site in sites.items() for g in GROUPS if g in held[tuple(site.layout)]]
    for rows in in_batches(cases, subject.batch_size):
        patcher = _Patcher(subject.network, rows, twins)
        for place in places:
            patcher.record(tallies, TRAINED, place, patcher.at(place))
        patcher.record(tallies, NOTHING, _NO_PLACE, patcher.nothing)
        patcher.record(tallies, EVERYTHING, _NO_PLACE, patcher.everything())
        patcher.record(tallies, TWIN, _NO_PLACE, patcher.twin)


def _changes_query(case: Case, twins: Mapping[str, Twin]) -> bool:
    return twins[case.episode.id].episode.queries[case.query_index].input != case.query.input


def _choose(tallies: _Tallies, changes_query: bool) -> Iterator[tuple[tuple[str, str], Place]]:
    for measure in MEASURES:
        # Moving a swapped word's embedding only changes the input.
        tried = [
            (place, tally)
            for place, tally in tallies[measure, TRAINED].items()
            if not (changes_query and "embedding" in place[0])
        ]
        for headline, groups in _HEADLINES.items():
            if best := best_of({place: tally for place, tally in tried if place[1] in groups}):
                yield (measure, headline), best


def _try_controls(
    subject: Subject,
    cases: Sequence[Case],
    twins: Mapping[str, Twin],
    places: Sequence[Place],
    tallies: _Tallies,
) -> None:
    for rows in in_batches(cases, subject.batch_size):
        trained = _Patcher(subject.network, rows, twins)
        untrained = _Patcher(subject.untrained, rows, twins)
        for place in places:
            trained.record(tallies, RANDOM, place, trained.at_random(place, subject.seed))
            untrained.record(tallies, UNTRAINED, place, untrained.at(place))
