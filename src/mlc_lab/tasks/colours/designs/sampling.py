"""From conditions to episodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from random import Random
from typing import Any, Literal

from tqdm import tqdm

from mlc_lab.base.errors import naming
from mlc_lab.base.randomness import stream
from mlc_lab.core.conditions import BATTERY, Condition, Sample
from mlc_lab.core.episodes import Episode
from mlc_lab.core.limits import check_experiment
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.designs.design import design_of
from mlc_lab.tasks.colours.designs.entries import check_room, plant
from mlc_lab.tasks.colours.designs.plain_episodes import plain_episode
from mlc_lab.tasks.colours.designs.planted_episodes import Misreadings, PlantedEpisode, Standards
from mlc_lab.tasks.colours.designs.population import common_population
from mlc_lab.tasks.colours.grammar.rules import Rule
from mlc_lab.tasks.colours.samplers.conflicts import check_vocabulary
from mlc_lab.tasks.colours.samplers.fast_sampler import sample_grammar
from mlc_lab.tasks.colours.samplers.pairs import Effort, PairDrawer, Wanted
from mlc_lab.tasks.colours.samplers.rejection import (
    Drawn,
    Excluded,
    ShortfallError,
    first_admissible,
    share_redrawn,
)

_PILOT_GRAMMARS, _PILOT_PAIRS, _PILOT_DRAWS = 60, 25, 100_000


@dataclass(frozen=True)
class Sampling:
    """All that an episode depends on, besides its condition and its index."""

    seed: int = 0
    sampler: Literal["fast", "original"] = "fast"
    vocabulary: Vocabulary = DEFAULT_VOCABULARY
    excluded: Excluded = ()


def check_size(conditions: Sequence[Condition], episodes: int) -> None:
    sizes = (d.support.nsupport + d.query.nquery for d in map(design_of, conditions))
    check_experiment(episodes * len(conditions), pairs=episodes * sum(sizes))


def sample_conditions(
    conditions: Sequence[Condition], episodes: int, sampling: Sampling
) -> dict[Condition, Sample]:
    check_size(conditions, episodes)
    total = episodes * len(conditions)
    samplers = [ConditionSampler(condition, sampling) for condition in conditions]
    # One of each first, so that a condition that cannot be met fails before the long work.
    drawn = [[sampler.draw(0)] for sampler in samplers]
    bar = tqdm(desc="Sampling", total=total, initial=len(drawn), leave=False, disable=None)
    with bar:
        for sampler, group in zip(samplers, drawn, strict=True):
            for index in range(1, episodes):
                group.append(sampler.draw(index))
                bar.update()
    return {
        sampler.condition: Sample([d.episode for d in group], sampler.record(group))
        for sampler, group in zip(samplers, drawn, strict=True)
    }


class ConditionSampler:
    def __init__(self, condition: Condition, sampling: Sampling, name: str = "") -> None:
        self.condition, self._design, self._sampling = condition, design_of(condition), sampling
        is_probe = condition.experiment == BATTERY
        self._name = name or (
            f"The probe {condition.label!r}"
            if is_probe
            else f"The sweep {condition.experiment!r}, cell {condition.label}"
        )
        self._id = condition.label if is_probe else f"{condition.experiment}_{condition.label}"
        design, vocabulary = self._design, sampling.vocabulary
        with naming(self._name):
            check_vocabulary(design.support, vocabulary)
            if design.planting:
                check_room(design.planting, design.support, vocabulary)
            self._population = common_population(design.peers, vocabulary) if design.peers else None

    def draw(self, index: int) -> Drawn:
        condition, sampling = self.condition, self._sampling
        label = "" if self._design.is_paired else condition.label
        # A stream for each attempt keeps paired cells in step after a grammar fails in one.
        streams = (stream(sampling.seed, condition.experiment, label, index, n) for n in count())
        drawn = self.draw_from(streams, is_first=not index)
        episode = replace(drawn.episode, id=f"{self._id}_{index + 1:04}", designed=True)
        return drawn._replace(episode=episode)

    def draw_from(self, streams: Iterator[Random], *, is_first: bool) -> Drawn:
        with naming(self._name):
            return first_admissible(
                lambda effort: self._attempt(next(streams), effort),
                self._sampling.excluded,
                is_first=is_first,
            )

    def record(self, drawn: Sequence[Drawn]) -> dict[str, Any]:
        design = self._design
        record: dict[str, Any] = {
            **design.record(),
            "share_redrawn": share_redrawn(sum(d.redrawn for d in drawn), len(drawn)),
            "grammars_left_out": sum(d.left_out for d in drawn),
        }
        if design.peers:
            record["population"] = "common" if self._population else "cell by cell"
        if design.planting:
            record["misreadings_ruled_out"] = {
                side: {str(entry): list(names) for entry, names in misreadings.items()}
                for side, misreadings in self._standards._asdict().items()
            }
        return record

    def _attempt(self, rng: Random, effort: Effort) -> Episode:
        aims = self._sampling.sampler == "fast"
        if self._design.planting:
            return self._plant(rng, effort, aims=aims)[0].draw(self._standards)
        grammar = sample_grammar(rng, self._design.support, self._sampling.vocabulary)
        if prior := self._design.prior:
            grammar = prior.widen(grammar, self._sampling.vocabulary.colours, rng)
        if self._population and grammar not in self._population:
            raise ShortfallError("could not meet every cell of the sweep")
        return plain_episode(PairDrawer(rng, grammar, effort, aims=aims), self._design)

    def _plant(
        self, rng: Random, effort: Effort, *, aims: bool
    ) -> tuple[PlantedEpisode, PairDrawer]:
        design, vocabulary = self._design, self._sampling.vocabulary
        assert design.planting is not None
        grammar = sample_grammar(rng, design.support, vocabulary)
        planted = plant(design.planting, grammar, vocabulary, rng)
        drawer = PairDrawer(rng, planted.grammar, effort, aims=aims)
        return PlantedEpisode(drawer, planted, design), drawer

    @cached_property
    def _standards(self) -> Standards:
        return Standards(
            support=self._tellable(lambda episode, entry: episode.uses_in_support(entry, {})),
            query=self._tellable(lambda episode, _: episode.queries({})),
        )

    def _tellable(self, candidates: Callable[[PlantedEpisode, Rule], Wanted]) -> Misreadings:
        """The misreadings that some pair within the constraints can rule out, by a fixed pilot."""
        assert self._design.planting is not None
        told: Mapping[Rule, set[str]] = {entry: set() for entry in self._design.planting.operators}
        effort = Effort()
        for number in range(_PILOT_GRAMMARS):
            try:
                episode, drawer = self._plant(stream(0, "pilot", number), effort, aims=True)
            except ShortfallError:
                continue
            for entry, names in told.items():
                witness = episode.witnesses[entry]
                if untold := set(witness.misreadings) - names:
                    pairs = drawer.take(candidates(episode, entry), _PILOT_PAIRS)
                    names |= {m for m in untold if any(witness.is_telling(p, [m]) for p in pairs)}
            if effort.draws > _PILOT_DRAWS:
                break
        return {entry: sorted(names) for entry, names in told.items()}
