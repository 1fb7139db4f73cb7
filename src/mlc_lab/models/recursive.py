"""A network that takes one step of a parse, and is called again on each argument.

It reads the support into a vector and a template for each word. A step points at the word whose
rule applies outermost in a span, and tags the other words with their arguments.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.core.episodes import Task, Vocabulary, Words
from mlc_lab.core.learner import Answer
from mlc_lab.models import recursion
from mlc_lab.models.architecture import Architecture, TrainingEpisode, padded, to_device
from mlc_lab.models.layers import Site, additive_mask, attention_sites
from mlc_lab.models.recursion import Reading, Span, Step, Template, best_readings
from mlc_lab.models.recursive_layers import (
    IGNORED,
    MOST_ARGUMENTS,
    OUTSIDE,
    OWN_COLOUR,
    PADDING,
    ROLES,
    Hints,
    Reader,
    RecursiveConfig,
    StepBlock,
    Stepper,
    Supports,
    SupportStates,
    by_use,
    hints_of,
    is_output,
    mean_loss,
    roles_of,
    slot_scores,
    split_of,
    steps_of,
    summed_loss,
    supports_of,
)
from mlc_lab.models.relational import (
    Block,
    words_of,
)

# Spans up to this length go through a step apart from the longer ones, to spare padding.
_SHORT_SPAN = 4
# The temperatures at which further readings are sampled.
_ROLE_NOISE, _USE_NOISE, _HEAD_NOISE = 1.0, 2.0, 2.0
_NOISE_KEYS = 8191
_RULED_OUT = -1e8


class RecursiveBatch(NamedTuple):
    supports: Supports
    queries: list[Span]
    examples: list[list[tuple[tuple[int, ...], Words]]]
    """Each task's support, with the words by their numbers."""


class TaughtSteps(NamedTuple):
    task: Int[Tensor, " span"]
    words: Int[Tensor, "span word"]
    head: Int[Tensor, " span"]
    tags: Int[Tensor, "span word"]


class TrainingBatch(NamedTuple):
    supports: Supports
    hints: Hints
    roles: Int[Tensor, " pair"]
    steps: list[TaughtSteps]
    concatenations: Int[Tensor, "template slot"]


class Recursive(Architecture):
    Config = RecursiveConfig
    config: RecursiveConfig
    takes_any_words = takes_any_outputs = True
    learns_from_parse = True

    def __init__(self, config: RecursiveConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.reader, self.stepper = Reader(config, self.target.size), Stepper(config)
        # Concatenation has no word, so its template is the same for every support.
        self.concatenation = nn.Parameter(torch.zeros(MOST_ARGUMENTS, MOST_ARGUMENTS + 1))
        self.colour_hint, self.argument_hint = (
            nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, labels))
            for labels in (self.target.size, MOST_ARGUMENTS + 1)
        )

    def make_batch(self, tasks: Sequence[Task]) -> RecursiveBatch:
        spans, examples = [], []
        for index, task in enumerate(tasks):
            number = words_of(task).index
            spans += [Span(index, tuple(map(number, query))) for query in task.queries]
            examples.append([(tuple(map(number, i)), o) for i, o in task.support])
        return RecursiveBatch(supports_of(tasks, self.target), spans, examples)

    def make_training_batch(self, episodes: Sequence[TrainingEpisode]) -> TrainingBatch:
        tasks = [Task(episode.support, ()) for episode in episodes]
        supports = supports_of(tasks, self.target)
        by_size, concatenations = defaultdict(list), set()
        for index, (episode, task) in enumerate(zip(episodes, tasks, strict=True)):
            number = words_of(task).index
            for span, node in steps_of(episode).items():
                by_size[len(span) > _SHORT_SPAN].append(
                    (index, [*map(number, span)], *split_of(node))
                )
                if node.rule.is_concatenation:
                    concatenations.add(tuple(s + 1 for s in node.rule.slots if isinstance(s, int)))
        steps = [
            TaughtSteps(
                torch.tensor(task),
                padded(words, PADDING),
                torch.tensor(head),
                padded(tags, IGNORED),
            )
            for task, words, head, tags in (zip(*group, strict=True) for group in by_size.values())
        ]
        width = supports.uses.shape[2]
        word, token = supports.pairs
        return TrainingBatch(
            supports,
            hints_of(episodes, self.target, width),
            roles_of(episodes, width).flatten(0, 1)[word, token % width].long(),
            steps,
            padded(sorted(concatenations), OUTSIDE, MOST_ARGUMENTS)[:, :MOST_ARGUMENTS],
        )

    def losses(self, batch: TrainingBatch) -> dict[str, Float[Tensor, ""]]:
        read: SupportStates = self.reader(batch.supports)
        splits = torch.zeros((), device=self.device)
        for steps in batch.steps:
            states, pointer = self.stepper(read.vectors, steps.task, steps.words)
            splits = splits + summed_loss(pointer, steps.head)
            splits = splits + summed_loss(self.stepper.tags(states, steps.head), steps.tags)
        joined = self.concatenation.expand(len(batch.concatenations), -1, -1)
        layers = len(read.per_layer)
        colours = self.colour_hint(read.per_layer[(layers - 1) // 3])
        arguments = self.argument_hint(read.per_layer[(2 * layers - 1) // 3])
        hints = (
            mean_loss(colours, batch.hints.colour)
            + 2 * mean_loss(arguments, batch.hints.argument)
            + 3 * mean_loss(read.roles, batch.roles)
        )
        return {
            "split_loss": 2 * splits / max(1, sum(len(steps.head) for steps in batch.steps)),
            "template_loss": _template_loss(read, batch) + mean_loss(joined, batch.concatenations),
            "hint_loss": self.config.hint_weight * hints,
        }

    def decode(self, batch: RecursiveBatch, cap: int) -> list[Answer]:
        answers = recursion.answers_from(self._take_steps(batch), cap)
        return [answers[span] for span in batch.queries]

    def explain(self, task: Task, cap: int) -> list[str]:
        batch = to_device(self.make_batch([task]), self.device)
        steps, names = self._take_steps(batch), words_of(task)
        return ["\n".join(recursion.describe(span, steps, names, cap)) for span in batch.queries]

    def sites(self) -> dict[str, Site]:
        """Name the outermost step's activations. For another step, ask its span as a query."""
        support, step = ("mark", "unmarked_support"), ("mark", "query")
        sites = {"support.embedding": Site(self.reader.embedded, support)}
        for index, block in enumerate(b for b in self.reader.blocks if isinstance(b, Block)):
            name, own, same = f"support.{index}", block.within_example, block.same_symbol
            sites |= attention_sites(f"{name}.example", own.attend, support, support)
            sites |= attention_sites(f"{name}.symbol", same.attend, support, support)
            sites[f"{name}.residual"] = Site(block.residual, support)
        sites["first_step.embedding"] = Site(self.stepper.embedded, step, call=0)
        for index, layer in enumerate(b for b in self.stepper.blocks if isinstance(b, StepBlock)):
            name = f"first_step.{index}"
            sites |= attention_sites(name, layer.attention.attend, step, step, call=0)
            sites[f"{name}.residual"] = Site(layer.residual, step, call=0)
        return sites

    def as_inspected(self) -> Architecture:
        """Give the network with one reading, as a second would hide what a lesion did."""
        view = copy.copy(self)
        view.config = self.config.model_copy(update={"readings": 1})
        return view

    def _take_steps(self, batch: RecursiveBatch) -> recursion.Steps:
        read: SupportStates = self.reader(batch.supports)

        def steps_under(readings: Sequence[Reading], spans: Sequence[Span]) -> recursion.Steps:
            return recursion.take_steps(spans, partial(self._step, read.vectors, readings))

        def count_wrong(readings: Sequence[Reading]) -> list[int]:
            asked = [
                [(Span(index, words), output) for words, output in batch.examples[reading.task]]
                for index, reading in enumerate(readings)
            ]
            spans = [span for pairs in asked for span, _ in pairs]
            cap = max((len(output) for pairs in asked for _, output in pairs), default=0)
            answers = recursion.answers_from(steps_under(readings, spans), cap)
            return [sum(not answers[span].is_right(out) for span, out in pairs) for pairs in asked]

        sample = partial(self._sample_readings, read, batch.supports)
        return steps_under(best_readings(sample, count_wrong, self.config.readings), batch.queries)

    def _step(
        self, vectors: Tensor, readings: Sequence[Reading], spans: Sequence[Span]
    ) -> list[Step]:
        """A span's `task` is its place among the readings."""
        device = self.device
        own = torch.tensor([span.task for span in spans], device=device)
        task = torch.tensor([reading.task for reading in readings], device=device)[own]
        bonus = torch.tensor([reading.head_bonus for reading in readings], device=device)[own]
        words = padded([span.words for span in spans], PADDING).to(device)
        states, pointer = self.stepper(vectors, task, words)
        heads = (pointer + bonus.gather(1, functional.pad(words + 1, (1, 0)))).argmax(1)
        tags = self.stepper.tags(states, heads).argmax(-1)
        joined = tuple(slot for slot in self.concatenation.argmax(1).tolist() if slot != OUTSIDE)
        steps = []
        for span, head, tagged in zip(spans, heads.tolist(), tags.tolist(), strict=True):
            if len(span.words) == 1:
                head, tagged = 1, [0]
            template = readings[span.task].templates[span.words[head - 1]] if head else joined
            steps.append(Step(tuple(tagged[: len(span.words)]), template))
        return steps

    def _sample_readings(
        self, read: SupportStates, supports: Supports, number: int
    ) -> list[Reading]:
        tokens, noise = supports.tokens, _gumbel_noise(number).to(self.device)
        # Noise goes by a token's place in its pair, and so not by names, order or the batch.
        in_pair = (tokens.example[:, None] == tokens.example[:, :, None]).sum(-1)
        key = tokens.from_start * 17 + tokens.from_end * 307 + tokens.side * 2003 + in_pair * 5101
        use, token = key.flatten()[supports.pairs]
        roles = read.roles + _ROLE_NOISE * noise[(use * 131 + token) % _NOISE_KEYS]
        choices = read.choices + _USE_NOISE * noise[key % _NOISE_KEYS, 0][:, None]
        of_word = functional.pad((supports.uses * key[:, None]).sum(-1), (1, 0), value=1)
        bonus = (_HEAD_NOISE * noise[of_word % _NOISE_KEYS, 1]).tolist()
        templates = self._templates(roles, choices, supports)
        return [Reading(task, own, tuple(bonus[task])) for task, own in enumerate(templates)]

    def _templates(
        self, roles: Tensor, choices: Tensor, supports: Supports
    ) -> list[tuple[Template, ...]]:
        """Find for each word of each task the likeliest template that is copied from one of its
        uses.
        """
        chances, slots = slot_scores(roles.log_softmax(-1)).max(-1)
        slots = slots * is_output(supports)
        scores = choices + by_use(chances, supports)[:, None]
        scores = scores + additive_mask(by_use(slots.float(), supports) > 0)[:, None]
        tasks, width = supports.tokens.symbol.shape
        best = scores.argmax(-1) + width * torch.arange(tasks, device=self.device)[:, None]
        best = best.where((supports.uses & (scores > _RULED_OUT)).any(-1), PADDING)
        use, token = supports.pairs
        written = torch.stack([use, slots, supports.tokens.symbol.flatten()[token]], 1)
        templates = defaultdict(list)
        for place, slot, symbol in written[slots != OUTSIDE].tolist():
            templates[place].append(self.target.names[symbol] if slot == OWN_COLOUR else slot)
        return [tuple(tuple(templates[place]) for place in row) for row in best.tolist()]


@cache
def _gumbel_noise(number: int) -> Float[Tensor, "key role"]:
    """Give noise that makes the highest score a sample, or zeros for the first reading."""
    drawn = np.random.RandomState(number).gumbel(size=(_NOISE_KEYS, ROLES))
    return torch.from_numpy(drawn if number else np.zeros_like(drawn)).float()


def _template_loss(read: SupportStates, batch: TrainingBatch) -> Float[Tensor, ""]:
    """Any use of a word will do, so the network learns to copy from one that it can read."""
    slots = batch.roles.where(batch.roles <= OWN_COLOUR, OUTSIDE)
    chances = slot_scores(read.roles).gather(1, slots[:, None])[:, 0]
    # A use inside an argument that is dropped shows nothing.
    showing = batch.supports.uses & (by_use(slots.float(), batch.supports) > 0)[:, None]
    joint = read.choices + by_use(chances, batch.supports)[:, None] + additive_mask(showing)
    is_shown = showing.any(-1)
    return -joint.logsumexp(-1).where(is_shown, 0).sum() / is_shown.sum().clamp(min=1)
