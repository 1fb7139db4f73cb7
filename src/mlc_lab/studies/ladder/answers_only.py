"""The recursive network, taught by expert iteration from answers alone: recursion, but no parse.

It samples templates for each word. A search then finds the ways in which those, and its own splits,
give a query's answer. One way is drawn by its probability, and taught as if it were the parse.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from random import Random
from typing import Any, NamedTuple, TypeAlias

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from mlc_lab.core.episodes import Task, Words
from mlc_lab.models.architecture import TrainingEpisode, padded
from mlc_lab.models.recursion import Span, Template
from mlc_lab.models.recursive import Recursive
from mlc_lab.models.recursive_layers import (
    IGNORED,
    OUTSIDE,
    OWN_COLOUR,
    PADDING,
    RecursiveConfig,
    Supports,
    SupportStates,
    by_use,
    is_output,
    slot_scores,
    summed_loss,
    supports_of,
)
from mlc_lab.models.relational import words_of

_SAMPLES_OF_A_USE = 8
_LEAST_CHANCE = 0.02
"""Added in the search to each word's chance of being outermost, so that none is ruled out."""
_CONCATENATION = -1
"""The number that stands for concatenation, in place of a word's."""

Templates: TypeAlias = Mapping[tuple[int, int], Mapping[Template, float]]
"""The chance of each template, by task and word."""


class Cut(NamedTuple):
    """A split of a span: a word with an argument on either side, or two joined arguments."""

    head: int
    """A word's place, from 1. It is 0 for a concatenation."""
    parts: tuple[tuple[int, ...], ...]

    @property
    def tags(self) -> list[int]:
        tags = [number for number, part in enumerate(self.parts, start=1) for _ in part]
        return [*tags[: self.head - 1], 0, *tags[self.head - 1 :]] if self.head else tags


class Way(NamedTuple):
    span: Span
    split: Cut
    word: int
    template: Template
    arguments: tuple[tuple[Span, Words], ...]


# No tuple, since torch's data loader would turn the tuples inside it into lists.
@dataclass(frozen=True)
class Asked:
    pairs: list[tuple[Span, Words]]
    spans: list[Span]
    """Each part of an input, of two words or more."""


class Search:
    def __init__(self, splits: Mapping[Span, Mapping[Cut, float]], templates: Templates) -> None:
        self._splits, self._templates = splits, templates
        self._ways, self._steps = cache(self._find_ways), cache(self._find_steps)
        self._chance = cache(lambda span, output: sum(self._ways(span, output).values()))

    def draw(self, span: Span, output: Words, rng: Random) -> Iterator[Way]:
        """Draw one way to this output and yield its steps, or nothing if there is none."""
        if ways := self._ways(span, output):
            (way,) = rng.choices([*ways], [*ways.values()])
            yield way
            for argument in way.arguments:
                yield from self.draw(*argument, rng)

    def _find_ways(self, span: Span, output: Words) -> dict[Way, float]:
        ways = {}
        for split, word, parts, templates in self._steps(span):
            for template, of_step in templates:
                for outputs in _fillings(template, output):
                    chance = of_step
                    for part, own in zip(parts, outputs, strict=True):
                        if not (chance := chance * self._chance(part, own)):
                            break
                    else:
                        arguments = tuple(zip(parts, outputs, strict=True))
                        ways[Way(span, split, word, template, arguments)] = chance
        return ways

    def _find_steps(
        self, span: Span
    ) -> list[tuple[Cut, int, list[Span], list[tuple[Template, float]]]]:
        """List each split, with the templates that use all its arguments and their joint chance."""
        steps = []
        splits = self._splits[span] if span.words[1:] else {Cut(1, ()): 1.0}
        for split, of_split in splits.items():
            word = span.words[split.head - 1] if split.head else _CONCATENATION
            fitting = [
                (template, of_split * chance)
                for template, chance in self._templates.get((span.task, word), {}).items()
                if _arity(template) == len(split.parts)
            ]
            steps.append((split, word, [Span(span.task, part) for part in split.parts], fitting))
        return steps


@lru_cache(maxsize=2**18)
def _fillings(template: Template, output: Words) -> tuple[tuple[Words, ...], ...]:
    """Find the arguments' outputs under which a template gives this output.

    >>> [*_fillings((2, 1, "RED", 2), ("A", "B", "C", "RED", "A"))]
    [(('B', 'C'), ('A',))]
    """

    def match(at: int, start: int, bound: dict[int, Words]) -> Iterator[tuple[Words, ...]]:
        if at == len(template):
            if start == len(output):
                yield tuple(bound[number] for number in sorted(bound))
        elif isinstance(slot := template[at], int) and slot not in bound:
            for end in range(start + 1, len(output) - len(template) + at + 2):
                yield from match(at + 1, end, bound | {slot: output[start:end]})
        else:
            words = bound[slot] if isinstance(slot, int) else (slot,)
            if output[start : start + len(words)] == words:
                yield from match(at + 1, start + len(words), bound)

    return tuple(match(0, 0, {}))


@lru_cache(maxsize=2**16)
def _arity(template: Template) -> int | None:
    """Count a template's arguments, or give None if it passes one over."""
    numbers = {slot for slot in template if isinstance(slot, int)}
    return len(numbers) if max(numbers, default=0) == len(numbers) else None


class AnswersOnlyConfig(RecursiveConfig):
    exploration: float = Field(default=0.8, ge=0, le=1)
    """In the noisiest sample of a template, the share of tokens that get a random slot.

    Without it the second argument is never tried, since the first things learned have none.
    """


class AnswersOnly(Recursive):
    Config = AnswersOnlyConfig
    config: AnswersOnlyConfig
    learns_from_parse = False

    def make_training_batch(self, episodes: Sequence[TrainingEpisode]) -> Any:
        tasks, pairs = [Task(episode.support, ()) for episode in episodes], []
        for index, (episode, task) in enumerate(zip(episodes, tasks, strict=True)):
            known = words_of(task)
            # A longer pair of the support could be explained by copying its own output.
            asked = {*episode.queries} - {*episode.support}
            for words, output in sorted(asked | {p for p in episode.support if not p.input[1:]}):
                if {*words} <= {*known}:
                    pairs.append((Span(index, tuple(map(known.index, words))), output))
        spans = {
            Span(task, words[start:end])
            for (task, words), _ in pairs
            for start, end in combinations(range(len(words) + 1), 2)
            if end - start > 1
        }
        return supports_of(tasks, self.target), Asked(pairs, sorted(spans))

    def losses(self, batch: Any) -> dict[str, Float[Tensor, ""]]:
        supports, asked = batch
        read: SupportStates = self.reader(supports)
        rng = Random(int(torch.randint(2**31, ())))
        joined = self.concatenation.log_softmax(1)
        of_joining: dict[Template, Tensor] = {
            order: joined[range(len(joined)), (*order, OUTSIDE)].sum() for order in ((1, 2), (2, 1))
        }
        joining = {template: float(score.detach().exp()) for template, score in of_joining.items()}
        for_joining = {(task, _CONCATENATION): joining for task in range(len(read.vectors))}
        split_chances = self._split_chances(read, asked.spans)
        ways, unexplained = list[Way](), asked.pairs
        template_score = torch.zeros((), device=self.device)
        # Random slots can explain an answer by chance, so they are tried only where all else fails.
        for noise in (0, self.config.exploration):
            samples = self._sample_templates(read, supports, noise)
            search = Search(split_chances, samples.chances() | for_joining)
            found = [[*search.draw(span, output, rng)] for span, output in unexplained]
            unexplained = [pair for pair, own in zip(unexplained, found, strict=True) if not own]
            new = [way for own in found for way in own]
            drawn = [samples.draw(way, rng) for way in new if way.word != _CONCATENATION]
            template_score = template_score + samples.log_chance[drawn].sum()
            ways += new
        template_score = template_score + sum(
            of_joining[way.template] for way in ways if way.word == _CONCATENATION
        )
        splits = self._split_loss(read, [way for way in ways if way.split.parts])
        steps = max(1, len(ways))
        return {"split_loss": splits / steps, "template_loss": -template_score / steps}

    def _sample_templates(
        self, read: SupportStates, supports: Supports, noise: float
    ) -> "_Samples":
        """Sample templates from each use of a word, with a share of random slots up to `noise`."""
        scores = slot_scores(read.roles)
        slots = scores.detach().exp().multinomial(_SAMPLES_OF_A_USE, replacement=True).T
        shares = torch.linspace(0, noise, _SAMPLES_OF_A_USE, device=self.device)
        is_random = torch.rand_like(slots, dtype=torch.float) < shares[:, None]
        slots = torch.randint_like(slots, 3).where(is_random, slots)
        slots = slots * is_output(supports)
        task, word, place = supports.uses.nonzero().T
        of_use = read.choices[task, word, place]
        of_slots = torch.stack([by_use(row, supports) for row in scores.T.gather(0, slots)])
        use, token = supports.pairs
        symbols = supports.tokens.symbol.flatten()[token].tolist()
        written = defaultdict[tuple[int, int], list[int | str]](list)
        uses, chosen = use.tolist(), slots.tolist()
        for sample, pair in slots.nonzero().tolist():
            slot = chosen[sample][pair]
            written[sample, uses[pair]].append(
                self.target.names[symbols[pair]] if slot == OWN_COLOUR else slot
            )
        sources: dict[tuple[int, int], dict[Template, list[int]]] = defaultdict(dict)
        owners = torch.stack([task, word, task * supports.uses.shape[2] + place], 1).tolist()
        for sample in range(_SAMPLES_OF_A_USE):
            for index, (of_task, of_word, at) in enumerate(owners):
                if template := tuple(written[sample, at]):
                    own = sources[of_task, of_word].setdefault(template, [])
                    own.append(sample * len(owners) + index)
        chance = of_use.detach().exp().repeat(_SAMPLES_OF_A_USE) / _SAMPLES_OF_A_USE
        return _Samples((of_use + of_slots[:, task, place]).flatten(), chance.tolist(), sources)

    @torch.no_grad()
    def _split_chances(
        self, read: SupportStates, spans: Sequence[Span]
    ) -> dict[Span, dict[Cut, float]]:
        if not spans:
            return {}
        states, pointer = self._point(read, spans)
        tags = self.stepper.tags(states, torch.zeros_like(pointer[:, 0], dtype=torch.long))
        # The score of a cut is that of tagging the words before it as the first argument.
        of_cuts = (tags[..., 1] - tags[..., 2]).cumsum(1)
        lengths = torch.tensor([len(span.words) for span in spans], device=self.device)
        is_cut = torch.arange(of_cuts.shape[1], device=self.device) < lengths[:, None] - 1
        cuts, heads = of_cuts.where(is_cut, -torch.inf).softmax(1), pointer.softmax(1)
        heads = heads + _LEAST_CHANCE
        chances: dict[Span, dict[Cut, float]] = {}
        for span, of_head, of_cut in zip(spans, heads.tolist(), cuts.tolist(), strict=True):
            words, own = span.words, chances.setdefault(span, {})
            for at in range(len(words)):
                sides = tuple(filter(None, (words[:at], words[at + 1 :])))
                own[Cut(at + 1, sides)] = of_head[at + 1]
                if at:
                    own[Cut(0, (words[:at], words[at:]))] = of_head[0] * of_cut[at - 1]
        return chances

    def _split_loss(self, read: SupportStates, ways: Sequence[Way]) -> Float[Tensor, ""]:
        if not ways:
            return torch.zeros((), device=self.device)
        states, pointer = self._point(read, [way.span for way in ways])
        heads = torch.tensor([way.split.head for way in ways], device=self.device)
        tags = padded([way.split.tags for way in ways], IGNORED).to(self.device)
        return summed_loss(pointer, heads) + summed_loss(self.stepper.tags(states, heads), tags)

    def _point(self, read: SupportStates, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        task = torch.tensor([span.task for span in spans], device=self.device)
        words = padded([span.words for span in spans], PADDING).to(self.device)
        found: tuple[Tensor, Tensor] = self.stepper(read.vectors, task, words)
        return found


class _Samples(NamedTuple):
    log_chance: Float[Tensor, " sample"]
    """The log-probability of each sample's use and slots, with its gradient."""
    weights: list[float]
    """The weight of each sample in the estimate of its template's chance."""
    sources: Mapping[tuple[int, int], Mapping[Template, list[int]]]
    """For each task, word and template, which samples gave it."""

    def chances(self) -> dict[tuple[int, int], Mapping[Template, float]]:
        return {
            word: {template: sum(self.weights[i] for i in own) for template, own in found.items()}
            for word, found in self.sources.items()
        }

    def draw(self, way: Way, rng: Random) -> int:
        own = self.sources[way.span.task, way.word][way.template]
        return rng.choices(own, [self.weights[i] for i in own])[0]
