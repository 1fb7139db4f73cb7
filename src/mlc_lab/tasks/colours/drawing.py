"""Drawing the episodes of a condition, from grammars that training did not have."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import count
from math import ceil
from pathlib import Path
from random import Random
from typing import Any, Literal, TypeVar

from tqdm import tqdm

from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import validate
from mlc_lab.base.store import cached, file_hash
from mlc_lab.base.text import read_text
from mlc_lab.core.episodes import (
    MAX_OUTPUT_TOKENS,
    Episode,
    Example,
    Vocabulary,
    case_matches,
    check_count,
    check_experiment,
)
from mlc_lab.core.task import BATTERY, Condition, Sample
from mlc_lab.tasks.colours.benchmark import BENCHMARK, GRAMMARS, shipped_file, training_grammars
from mlc_lab.tasks.colours.conditions import DesignOptions, design_of
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule, has_synonyms, shape
from mlc_lab.tasks.colours.planting import (
    Misreadings,
    PlantedEpisode,
    Standards,
    check_room,
    plain_episode,
    plant,
)
from mlc_lab.tasks.colours.sampler import (
    Drawn,
    Effort,
    Excluded,
    Exclusion,
    PairDrawer,
    ShortfallError,
    Strictness,
    Wanted,
    check_vocabulary,
    first_admissible,
    sample_grammar,
    share_redrawn,
)
from mlc_lab.tasks.datasets import (
    LazyEpisodes,
    check_is_for_training,
    is_drawn_on_demand,
    load_split,
)
from mlc_lab.tasks.episode_files import MAX_EPISODE_BYTES, parse_episode

# The grammars of training splits, which probes leave out and are compared with.

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class TrainingGrammars:
    def __init__(self, grammars: Sequence[Grammar]) -> None:
        self.grammars = grammars
        self._exclusions: dict[tuple[Strictness, Vocabulary], Exclusion] = {}

    @staticmethod
    def of(datasets: Sequence[str | Path]) -> "TrainingGrammars":
        names = list(dict.fromkeys(datasets))
        if len(names) == 1 and is_drawn_on_demand(names[0], "train"):
            return _of_the_benchmark()
        return TrainingGrammars([grammar for name in names for grammar in _load(name)])

    def exclusion(self, strictness: Strictness, vocabulary: Vocabulary) -> Exclusion:
        if (strictness, vocabulary) not in self._exclusions:
            # A dataset typed in another letter case would match nothing, and leave nothing out.
            words = case_matches({w for rule in self._rules for w in rule.words}, vocabulary.words)
            colours = case_matches({c for r in self._rules for c in r.colours}, vocabulary.colours)
            spelt = (g.rename(words, colours) if words or colours else g for g in self.grammars)
            self._exclusions[strictness, vocabulary] = Exclusion(spelt, strictness)
        return self._exclusions[strictness, vocabulary]

    def count_like(self, entries: Sequence[Rule]) -> int:
        """Count the training rules of each entry's shape, and give the lowest count."""
        counts = [
            sum(n for rule, n in self._rules.items() if shape(rule) == shape(e)) for e in entries
        ]
        if has_synonyms(entries):
            counts.append(sum(has_synonyms(grammar.rules) for grammar in self.grammars))
        return min(counts)

    @cached_property
    def _rules(self) -> Counter[Rule]:
        return Counter(rule for grammar in self.grammars for rule in grammar.rules)


@cache  # Indexing them takes a second, which each experiment of a suite would spend again.
def _of_the_benchmark() -> TrainingGrammars:
    return TrainingGrammars(list(training_grammars()))


def _load(dataset: str | Path) -> Sequence[Grammar]:
    check_is_for_training(dataset)
    if is_drawn_on_demand(dataset, "train"):
        return _of_the_benchmark().grammars
    split = load_split(dataset, "train")
    found = (
        map(read_grammar, split.keys)
        if isinstance(split, LazyEpisodes)
        else (e.grammar for e in split)
    )
    bar = tqdm(found, "Reading training grammars", len(split), leave=False, disable=None)
    grammars = [grammar for grammar in bar if grammar]
    if not grammars:
        raise UserError(
            f"No training episode of {dataset} has rules under *GRAMMAR*, so its grammars cannot "
            "be left out. Name a dataset that has them."
        )
    if lacking := len(split) - len(grammars):
        _log.warning("%d training episodes of %s have no grammar to leave out.", lacking, dataset)
    return grammars


def read_grammar(path: Path) -> Grammar | None:
    """Read just a file's grammar, which is several times quicker than reading its pairs too."""
    text = read_text(path, MAX_EPISODE_BYTES)
    _, heading, rules = text.partition("\n*GRAMMAR*\n")
    if heading and "*" not in rules and "#" not in rules:
        with suppress(UserError):
            if lines := [line for line in rules.split("\n") if line.strip()]:
                return Grammar.from_rules(lines)
    return parse_episode(text, id=path.stem, source=str(path)).grammar


# The grammars that can meet every cell of a sweep, so that its curve keeps one population.

_POPULATION_PILOT = 200
_LEAST_SHARE = 0.05


class Population:
    def __init__(self, cells: tuple[Parameters, ...]) -> None:
        # The cell that failed last is asked first: the order changes only the time.
        self._cells = list(reversed(cells))
        self._known: dict[Hashable, bool] = {}

    def __contains__(self, grammar: Grammar) -> bool:
        # Lengths and counts depend on neither names nor the order within a right side.
        key = tuple((rule.variables, *sorted(rule.template)) for rule in grammar.operators)
        if key not in self._known:
            drawer = PairDrawer(stream(0), grammar)
            unmet = next((c for c in self._cells if not drawer.has(c, c.fewest_queries)), None)
            self._cells.sort(key=lambda cell: cell is not unmet)
            self._known[key] = unmet is None
        return self._known[key]


@lru_cache(maxsize=16)
def common_population(cells: tuple[Parameters, ...], vocabulary: Vocabulary) -> Population | None:
    """Find the grammars that meet every cell, or None if a fixed pilot finds too few."""
    population, rng = Population(cells), stream(0, "pilot")
    members = 0
    for _ in range(_POPULATION_PILOT):
        members += sample_grammar(rng, cells[0], vocabulary) in population
        if members >= _LEAST_SHARE * _POPULATION_PILOT:
            return population
    return None


# The control for depth: queries of the same lengths that nest no deeper than training's.

_DEEPEST_IN_TRAINING = 4
# The search for one such query costs as much as a whole episode.
_QUERIES_FOR_EACH_TWIN = 4
_SLACKS = (0, 1, 2, 4, 8, 16, MAX_OUTPUT_TOKENS)


def flattened(episode: Episode, drawer: PairDrawer) -> Episode:
    """Replace some of the queries by shallow twins, and drop the others.

    A twin has as many words, and an answer of as nearly the same length as its grammar allows.
    """
    twins: list[Example] = []
    count = ceil(len(episode.queries) / _QUERIES_FOR_EACH_TWIN)
    for words, output in drawer.rng.sample(episode.queries, count):
        for slack in _SLACKS:
            limits = Parameters(
                minlen_input=len(words),
                maxlen_input=len(words),
                minlen_output=max(1, len(output) - slack),
                maxlen_output=min(len(output) + slack, MAX_OUTPUT_TOKENS),
                max_nesting=_DEEPEST_IN_TRAINING,
            )
            if found := drawer.take(Wanted(limits), 1, used=(*episode.support, *twins)):
                twins += found
                break
    if not twins:
        raise ShortfallError("had no shallow query of those lengths")
    return replace(episode, queries=tuple(twins))


# From conditions to episodes.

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
        experiment = self._design.flattens or condition.experiment
        streams = (stream(sampling.seed, experiment, label, index, n) for n in count())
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
            return self._plant(rng, effort, aims=aims).draw(self._standards)
        grammar = sample_grammar(rng, self._design.support, self._sampling.vocabulary)
        if prior := self._design.prior:
            grammar = prior.widen(grammar, self._sampling.vocabulary.colours, rng)
        if self._population and grammar not in self._population:
            raise ShortfallError("could not meet every cell of the sweep")
        drawer = PairDrawer(rng, grammar, effort, aims=aims)
        episode = plain_episode(drawer, self._design)
        return flattened(episode, drawer) if self._design.flattens else episode

    def _plant(self, rng: Random, effort: Effort, *, aims: bool) -> PlantedEpisode:
        design, vocabulary = self._design, self._sampling.vocabulary
        assert design.planting is not None
        grammar = sample_grammar(rng, design.support, vocabulary)
        planted = plant(design.planting, grammar, vocabulary, rng)
        return PlantedEpisode(PairDrawer(rng, planted.grammar, effort, aims=aims), planted, design)

    @cached_property
    def _standards(self) -> Standards:
        return Standards(
            support=self._distinguishable(
                lambda episode, entry: episode.uses_in_support(entry, {})
            ),
            query=self._distinguishable(lambda episode, _: episode.queries({})),
        )

    def _distinguishable(self, candidates: Callable[[PlantedEpisode, Rule], Wanted]) -> Misreadings:
        """Find by a fixed pilot the misreadings that a pair within the limits can rule out."""
        assert self._design.planting is not None
        told: Mapping[Rule, set[str]] = {entry: set() for entry in self._design.planting.operators}
        effort = Effort()
        for number in range(_PILOT_GRAMMARS):
            try:
                episode = self._plant(stream(0, "pilot", number), effort, aims=True)
            except ShortfallError:
                continue
            for entry, names in told.items():
                witness = episode.witnesses[entry]
                if untold := set(witness.misreadings) - names:
                    pairs = episode.drawer.take(candidates(episode, entry), _PILOT_PAIRS)
                    names |= {m for m in untold if any(witness.is_telling(p, [m]) for p in pairs)}
            if effort.draws > _PILOT_DRAWS:
                break
        return {entry: sorted(names) for entry, names in told.items()}


# The choices that hold for all the probes or cells of one command.


@dataclass(frozen=True)
class Drawing:
    """How the episodes of probes and sweeps are drawn: the flags of the same names."""

    sampler: Literal["fast", "original"] = "fast"
    exclude: Strictness = "exact"
    training_data: Sequence[str | Path] = (BENCHMARK,)
    overrides: Mapping[str, Any] | None = None
    """The last layer of options, as in `{"query": {"nquery": 4}, "decoder_cap": 20}`."""

    def __post_init__(self) -> None:
        choices = {"sampler": ("fast", "original"), "exclude": ("exact", "structure", "none")}
        for key, known in choices.items():
            if (value := getattr(self, key)) not in known:
                raise UserError(f"{key} is {value!r}. {suggest(value, known)}")
        if isinstance(self.training_data, str | Path):
            object.__setattr__(self, "training_data", [self.training_data])
        if not self.training_data and self.exclude != "none":
            raise UserError("training_data is empty. Name a dataset, or set exclude to 'none'.")

    @property
    def layers(self) -> list[DesignOptions]:
        return [validate(DesignOptions, self.overrides or {}, "The overrides")]

    @cached_property
    def training(self) -> TrainingGrammars:
        return TrainingGrammars.of(self.training_data)

    def remembered(self, what: object, compute: Callable[[], _T]) -> _T:
        """Take a value from the machine's cache, unless it depends on files that could change."""
        if not all(is_drawn_on_demand(dataset, "train") for dataset in self.training_data):
            return compute()
        index = file_hash(shipped_file(GRAMMARS)) if self.training_data else None
        return cached((self.sampler, self.exclude, index, what), compute)

    def count_like(self, entries: Sequence[Rule]) -> int:
        return self.remembered(entries, lambda: self.training.count_like(entries))

    def sample(
        self, conditions: Sequence[Condition], episodes: int, seed: int, vocabulary: Vocabulary
    ) -> dict[Condition, Sample]:
        check_count("episodes", episodes)
        excluded: Exclusion | tuple[()] = ()
        if self.exclude != "none":
            excluded = self.training.exclusion(self.exclude, vocabulary)
        return sample_conditions(
            conditions, episodes, Sampling(seed, self.sampler, vocabulary, excluded)
        )
