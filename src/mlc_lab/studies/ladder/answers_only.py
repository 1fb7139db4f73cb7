"""The recursive network, taught by expert iteration from answers alone: recursion, but no parse.

It samples templates for each word. A search then finds the ways in which those, and its own splits,
give a query's answer. One way is drawn by its probability, and taught as if it were the parse.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from math import prod
from random import Random
from typing import Any, NamedTuple, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from mlc_lab.data.episodes import Task
from mlc_lab.grammar.examples import Words
from mlc_lab.models.architecture import TrainingEpisode
from mlc_lab.models.parse_targets import IGNORED, OUTSIDE, OWN_COLOUR, summed_loss
from mlc_lab.models.recursion import Span, Template
from mlc_lab.models.recursive import Recursive
from mlc_lab.models.recursive_layers import (
    PADDING,
    Supports,
    SupportStates,
    by_use,
    is_output,
    slot_scores,
    supports_of,
)
from mlc_lab.models.relational import words_of
from mlc_lab.models.symbols import padded

_SAMPLES_OF_A_USE = 16
_CONCATENATION = -1
"""Stands where a word's number would."""

Templates: TypeAlias = Mapping[tuple[int, int], Mapping[Template, float]]
"""Their chances, by task and word."""


class Split(NamedTuple):
    """The search tries only these: a word with an argument on either side, or two arguments."""

    head: int
    """A word's place, from 1. It is 0 for a concatenation."""
    parts: tuple[tuple[int, ...], ...]

    @property
    def tags(self) -> list[int]:
        tags = [number for number, part in enumerate(self.parts, start=1) for _ in part]
        return [*tags[: self.head - 1], 0, *tags[self.head - 1 :]] if self.head else tags


class Way(NamedTuple):
    span: Span
    split: Split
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
    def __init__(self, splits: Mapping[Span, Mapping[Split, float]], templates: Templates) -> None:
        self._splits, self._templates = splits, templates
        self._ways = cache(self._find_ways)

    def draw(self, span: Span, output: Words, rng: Random) -> Iterator[Way]:
        """The steps of one way to this output, or nothing if there is none."""
        if ways := self._ways(span, output):
            (way,) = rng.choices([*ways], [*ways.values()])
            yield way
            for argument in way.arguments:
                yield from self.draw(*argument, rng)

    def _find_ways(self, span: Span, output: Words) -> dict[Way, float]:
        ways = {}
        splits = self._splits[span] if span.words[1:] else {Split(1, ()): 1.0}
        for split, of_split in splits.items():
            word = span.words[split.head - 1] if split.head else _CONCATENATION
            parts = [Span(span.task, part) for part in split.parts]
            for template, of_template in self._templates.get((span.task, word), {}).items():
                for outputs in _fillings(template, len(parts), output):
                    arguments = tuple(zip(parts, outputs, strict=True))
                    inner = prod(sum(self._ways(*argument).values()) for argument in arguments)
                    if chance := of_split * of_template * inner:
                        ways[Way(span, split, word, template, arguments)] = chance
        return ways


def _fillings(template: Template, arity: int, output: Words) -> Iterator[tuple[Words, ...]]:
    """The arguments' outputs under which a template that uses them all gives this output.

    >>> [*_fillings((2, 1, "RED", 2), 2, ("A", "B", "C", "RED", "A"))]
    [(('B', 'C'), ('A',))]
    """
    if len(template) > len(output) or _arguments_of(template) != {*range(1, arity + 1)}:
        return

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

    yield from match(0, 0, {})


def _arguments_of(template: Template) -> set[int]:
    return {slot for slot in template if isinstance(slot, int)}


class AnswersOnly(Recursive):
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
        of_sample, sources = self._sample_templates(read, supports)
        chances = of_sample.sampling_chance.tolist()
        templates: dict[tuple[int, int], Mapping[Template, float]] = {
            word: {template: sum(chances[i] for i in own) for template, own in found.items()}
            for word, found in sources.items()
        }
        joining = {template: float(score.detach().exp()) for template, score in of_joining.items()}
        templates |= {(task, _CONCATENATION): joining for task in range(len(read.vectors))}
        search = Search(self._split_chances(read, asked.spans), templates)
        ways = [way for span, output in asked.pairs for way in search.draw(span, output, rng)]
        drawn = [
            rng.choices(own, [chances[i] for i in own])[0]
            for way in ways
            if way.word != _CONCATENATION
            for own in [sources[way.span.task, way.word][way.template]]
        ]
        template_score = of_sample.log_chance[drawn].sum() + sum(
            of_joining[way.template] for way in ways if way.word == _CONCATENATION
        )
        splits = self._split_loss(read, [way for way in ways if way.split.parts])
        steps = max(1, len(ways))
        return {"split_loss": splits / steps, "template_loss": -template_score / steps}

    def _sample_templates(
        self, read: SupportStates, supports: Supports
    ) -> tuple["_Samples", dict[tuple[int, int], dict[Template, list[int]]]]:
        """Several from each use of a word. For each word and template, which samples gave it."""
        scores = slot_scores(read.roles)
        slots = scores.detach().exp().multinomial(_SAMPLES_OF_A_USE, replacement=True).T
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
        return _Samples((of_use + of_slots[:, task, place]).flatten(), chance), sources

    @torch.no_grad()
    def _split_chances(
        self, read: SupportStates, spans: Sequence[Span]
    ) -> dict[Span, dict[Split, float]]:
        if not spans:
            return {}
        states, pointer = self._point(read, spans)
        tags = self.stepper.tags(states, torch.zeros_like(pointer[:, 0], dtype=torch.long))
        # The score of a cut is that of tagging the words before it as the first argument.
        of_cuts = (tags[..., 1] - tags[..., 2]).cumsum(1)
        lengths = torch.tensor([len(span.words) for span in spans], device=self.device)
        is_cut = torch.arange(of_cuts.shape[1], device=self.device) < lengths[:, None] - 1
        cuts, heads = of_cuts.where(is_cut, -torch.inf).softmax(1), pointer.softmax(1)
        chances: dict[Span, dict[Split, float]] = {}
        for span, of_head, of_cut in zip(spans, heads.tolist(), cuts.tolist(), strict=True):
            words, own = span.words, chances.setdefault(span, {})
            for at in range(len(words)):
                sides = tuple(filter(None, (words[:at], words[at + 1 :])))
                own[Split(at + 1, sides)] = of_head[at + 1]
                if at:
                    own[Split(0, (words[:at], words[at:]))] = of_head[0] * of_cut[at - 1]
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
    """Of its use and its slots, with the gradient."""
    sampling_chance: Float[Tensor, " sample"]
    """Its weight in an estimate of its template's chance."""
