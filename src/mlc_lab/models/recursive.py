"""A network that takes one step of a parse, and is called again on each argument.

It reads the support into a vector and a template for each word. A step points at the word whose
rule applies outermost in a span, and tags the other words with their arguments.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.data.episodes import Task
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.learners.protocol import Answer
from mlc_lab.models import recursion
from mlc_lab.models.architecture import Architecture, TrainingEpisode
from mlc_lab.models.attention import HookPoint, MultiHeadAttention, additive_mask
from mlc_lab.models.parse_targets import (
    IGNORED,
    INSIDE,
    MOST_ARGUMENTS,
    OUTSIDE,
    OWN_COLOUR,
    ROLES,
    Hints,
    hints_of,
    roles_of,
    split_of,
    steps_of,
)
from mlc_lab.models.recursion import Span, Step
from mlc_lab.models.relational import (
    SUPPORT_INPUT,
    SUPPORT_OUTPUT,
    Block,
    RelationalConfig,
    Tokens,
    attention_masks,
    tokenise,
    words_of,
)
from mlc_lab.models.symbols import padded

_PADDING = -1
_FARTHEST_NEIGHBOUR = 2
_FARTHEST_FROM_HEAD = 3
# Spans up to this length go through a step apart from the longer ones, to spare padding.
_SHORT_SPAN = 4


class RecursiveConfig(RelationalConfig):
    positions: int = Field(default=8, ge=2)
    step_width: int = Field(default=64, ge=4, multiple_of=4)
    step_layers: int = Field(default=2, ge=1)
    step_positions: int = Field(default=4, ge=1)
    """Words farther from an end of their span share the last embedding, which hides its length."""
    hint_weight: float = Field(default=1.0, ge=0)
    """Of the losses on the support's own tokens."""


class Supports(NamedTuple):
    tokens: Tokens
    uses: Bool[Tensor, "task word token"]
    """Where each word stands."""
    pairs: Int[Tensor, "2 pair"]
    """Each word with each token of its example, as places among all the batch's tokens."""


class RecursiveBatch(NamedTuple):
    supports: Supports
    queries: list[Span]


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


class Reading(NamedTuple):
    per_layer: list[Float[Tensor, "task token width"]]
    vectors: Float[Tensor, "task word step_width"]
    roles: Float[Tensor, "pair role"]
    choices: Float[Tensor, "task word token"]
    """The log-probability of copying a word's template from each of its uses."""


class Reader(nn.Module):
    """The relational blocks, with each token's two neighbours mixed in before every block."""

    def __init__(self, config: RecursiveConfig, symbols: int) -> None:
        super().__init__()
        width = config.width
        self._sizes = (symbols + 1, 2, config.positions, config.positions + 1)
        self.embeddings = nn.ModuleList(nn.Embedding(size, width) for size in self._sizes)
        for weight in self.embeddings.parameters():
            nn.init.normal_(weight, std=0.5)
        self.embedded = HookPoint()
        self.neighbours = nn.Parameter(0.1 * torch.randn(config.layers, 2, width))
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        self.as_word, self.as_token = nn.Linear(width, width), nn.Linear(width, width)
        self.role, self.choice = nn.Linear(width, ROLES), nn.Linear(width, 1)
        self.vector = _feedforward(width, config.step_width)

    def forward(self, supports: Supports) -> Reading:
        tokens, uses = supports.tokens, supports.uses
        # Clamping is what gives every word the same embedding.
        features = zip(self.embeddings, self._sizes, tokens[: len(self._sizes)], strict=True)
        x = self.embedded(sum(e(ids.clamp(0, size - 1)) for e, size, ids in features))
        masks = attention_masks(tokens, tokens.symbol)
        has_left, has_right = (tokens.from_start > 0)[..., None], (tokens.from_end > 1)[..., None]
        per_layer = []
        for block, (left, right) in zip(self.blocks, self.neighbours, strict=True):
            x = x.addcmul(x.roll(1, 1) * has_left, left).addcmul(x.roll(-1, 1) * has_right, right)
            x, _ = block(x, *masks)
            per_layer.append(x)
        x = self.norm(x)
        word, token = (
            project(x).flatten(0, 1).index_select(0, places)
            for project, places in zip((self.as_word, self.as_token), supports.pairs, strict=True)
        )
        roles = self.role(functional.gelu(word + token)).float().log_softmax(-1)
        choices = (self.choice(x).mT.float() + additive_mask(uses)).log_softmax(-1)
        means = (uses / uses.sum(-1, keepdim=True).clamp(min=1)) @ x
        return Reading(per_layer, self.vector(means), roles, choices)


class StepBlock(nn.Module):
    """Attention that knows how far off a word is, up to two places, and whether it is the same."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = MultiHeadAttention(width, 4, dropout)
        bias = torch.zeros(4, 2, 2 * _FARTHEST_NEIGHBOUR + 1)
        # One head starts by looking left, and one by looking right.
        bias[0, :, _FARTHEST_NEIGHBOUR + 1 :] = bias[1, :, :_FARTHEST_NEIGHBOUR] = -1
        self.bias = nn.Parameter(bias)
        self.feedforward = nn.Sequential(nn.LayerNorm(width), _feedforward(width, width))
        self.residual = HookPoint()

    def forward(
        self,
        x: Float[Tensor, "span token width"],
        relations: Float[Tensor, "span token token relation"],
        mask: Float[Tensor, "span 1 1 token"],
    ) -> Float[Tensor, "span token width"]:
        # Scaled up, as Adam moves each number by about its rate, and these have far to go.
        bias = (relations @ (5 * self.bias.flatten(1).T)).permute(0, 3, 1, 2)
        normed = self.norm(x)
        x = x + self.attention(normed, self.attention.project(normed), bias + mask)
        residual: Tensor = self.residual(x + self.feedforward(x))
        return residual


class Stepper(nn.Module):
    """Reads a mark and then a span's words. Pointing at the mark means concatenation."""

    def __init__(self, config: RecursiveConfig) -> None:
        super().__init__()
        width, self._last = config.step_width, config.step_positions
        self.from_start, self.from_end = (nn.Embedding(self._last + 1, width) for _ in range(2))
        self.from_head = nn.Embedding(2 * _FARTHEST_FROM_HEAD + 1, width)
        for embedding in (self.from_start, self.from_end, self.from_head):
            nn.init.normal_(embedding.weight, std=0.5)
        self.embedded = HookPoint()
        self.blocks = nn.ModuleList(
            StepBlock(width, config.dropout) for _ in range(config.step_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.pointer = nn.Linear(width, 1)
        self.as_word, self.as_head = nn.Linear(width, width), nn.Linear(width, width)
        self.tag = nn.Linear(width, MOST_ARGUMENTS + 1)

    def forward(
        self,
        vectors: Float[Tensor, "task known width"],
        task: Int[Tensor, " span"],
        words: Int[Tensor, "span word"],
    ) -> tuple[Float[Tensor, "span token width"], Float[Tensor, "span token"]]:
        """The states, and each token's score for being the head."""
        places = (task[:, None] * vectors.shape[1] + words.clamp(min=0)).flatten()
        x = vectors.flatten(0, 1).index_select(0, places).unflatten(0, words.shape)
        x, words = functional.pad(x, (0, 0, 1, 0)), functional.pad(words, (1, 0), value=-2)
        at, present = torch.arange(words.shape[1], device=words.device), words != _PADDING
        from_end = (present.sum(1, keepdim=True) - at) * (at > 0)
        x = x + self.from_start(at.clamp(max=self._last))
        x = self.embedded(x + self.from_end(from_end.clamp(0, self._last)))
        distances = 2 * _FARTHEST_NEIGHBOUR + 1
        distance = (at - at[:, None] + _FARTHEST_NEIGHBOUR).clamp(0, distances - 1)
        relation = distance + distances * (words[:, None] == words[:, :, None])
        relations = (relation[..., None] == torch.arange(2 * distances, device=at.device)).float()
        mask = additive_mask(present)
        for block in self.blocks:
            x = block(x, relations, mask[:, None, None])
        x = self.norm(x)
        return x, self.pointer(x)[..., 0].float() + mask

    def tags(
        self, states: Float[Tensor, "span token width"], head: Int[Tensor, " span"]
    ) -> Float[Tensor, "span word tag"]:
        at = torch.arange(1, states.shape[1], device=head.device)
        offset = (at - head[:, None]).clamp(-_FARTHEST_FROM_HEAD, _FARTHEST_FROM_HEAD)
        at_head = states.take_along_dim(head[:, None, None], 1)
        x = self.as_word(states[:, 1:]) + self.as_head(at_head)
        scores: Tensor = self.tag(functional.gelu(x + self.from_head(offset + _FARTHEST_FROM_HEAD)))
        return scores.float()


class Recursive(Architecture):
    Config = RecursiveConfig
    config: RecursiveConfig
    takes_any_words = True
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
        spans = []
        for index, task in enumerate(tasks):
            number = words_of(task).index
            spans += [Span(index, tuple(map(number, query))) for query in task.queries]
        return RecursiveBatch(self._supports(tasks), spans)

    def make_training_batch(self, episodes: Sequence[TrainingEpisode]) -> TrainingBatch:
        tasks = [Task(episode.support, ()) for episode in episodes]
        supports = self._supports(tasks)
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
                padded(words, _PADDING),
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
        reading: Reading = self.reader(batch.supports)
        splits = torch.zeros((), device=self.device)
        for steps in batch.steps:
            states, pointer = self.stepper(reading.vectors, steps.task, steps.words)
            splits = splits + _summed_loss(pointer, steps.head)
            splits = splits + _summed_loss(self.stepper.tags(states, steps.head), steps.tags)
        joined = self.concatenation.expand(len(batch.concatenations), -1, -1)
        layers = len(reading.per_layer)
        colours = self.colour_hint(reading.per_layer[(layers - 1) // 3])
        arguments = self.argument_hint(reading.per_layer[(2 * layers - 1) // 3])
        hints = (
            _mean_loss(colours, batch.hints.colour)
            + 2 * _mean_loss(arguments, batch.hints.argument)
            + 3 * _mean_loss(reading.roles, batch.roles)
        )
        return {
            "split_loss": 2 * splits / max(1, sum(len(steps.head) for steps in batch.steps)),
            "template_loss": _template_loss(reading, batch)
            + _mean_loss(joined, batch.concatenations),
            "hint_loss": self.config.hint_weight * hints,
        }

    def decode(self, batch: RecursiveBatch, cap: int) -> list[Answer]:
        answers = recursion.answers_from(self._take_steps(batch), cap)
        return [answers[span] for span in batch.queries]

    def _take_steps(self, batch: RecursiveBatch) -> recursion.Steps:
        reading: Reading = self.reader(batch.supports)
        templates = self._templates(reading, batch.supports)
        return recursion.take_steps(batch.queries, partial(self._step, reading.vectors, templates))

    def _step(
        self, vectors: Tensor, templates: list[list[tuple[int | str, ...]]], spans: Sequence[Span]
    ) -> list[Step]:
        task = torch.tensor([span.task for span in spans], device=self.device)
        words = padded([span.words for span in spans], _PADDING).to(self.device)
        states, pointer = self.stepper(vectors, task, words)
        heads = pointer.argmax(1)
        tags = self.stepper.tags(states, heads).argmax(-1)
        joined = tuple(slot for slot in self.concatenation.argmax(1).tolist() if slot != OUTSIDE)
        steps = []
        for span, head, own in zip(spans, heads.tolist(), tags.tolist(), strict=True):
            if len(span.words) == 1:
                head, own = 1, [0]
            template = templates[span.task][span.words[head - 1]] if head else joined
            steps.append(Step(tuple(own[: len(span.words)]), template))
        return steps

    def _templates(self, reading: Reading, supports: Supports) -> list[list[tuple[int | str, ...]]]:
        """For each word of each task, the likeliest that is copied from one of its uses."""
        chances, slots = _slot_scores(reading.roles).max(-1)
        slots = slots * _is_output(supports)
        scores = reading.choices + _by_use(chances, supports)[:, None]
        scores = scores + additive_mask(_by_use(slots.float(), supports) > 0)[:, None]
        tasks, width = supports.tokens.symbol.shape
        best = scores.argmax(-1) + width * torch.arange(tasks, device=self.device)[:, None]
        best = best.where(supports.uses.any(-1), _PADDING)
        use, token = supports.pairs
        written = torch.stack([use, slots, supports.tokens.symbol.flatten()[token]], 1)
        templates = defaultdict(list)
        for place, slot, symbol in written[slots != OUTSIDE].tolist():
            templates[place].append(self.target.names[symbol] if slot == OWN_COLOUR else slot)
        return [[tuple(templates[place]) for place in row] for row in best.tolist()]

    def _supports(self, tasks: Sequence[Task]) -> Supports:
        tokens = tokenise(tasks, self.target).support
        words = torch.arange(max(1, *(len(words_of(task)) for task in tasks))) + self.target.size
        same_example = tokens.example[:, None] == tokens.example[:, :, None]
        task, word, token = (same_example & (tokens.side == SUPPORT_INPUT)[..., None]).nonzero().T
        pairs = torch.stack([word, token]) + task * tokens.symbol.shape[1]
        return Supports(tokens, tokens.symbol[:, None] == words[:, None], pairs)


def _feedforward(width: int, out: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, out))


def _slot_scores(roles: Float[Tensor, "pair role"]) -> Float[Tensor, "pair slot"]:
    """A token inside a copy adds no more to a template than one outside the rule's output."""
    nothing = torch.cat([roles[:, :1], roles[:, INSIDE + 1 :]], 1).logsumexp(1, keepdim=True)
    return torch.cat([nothing, roles[:, 1 : OWN_COLOUR + 1]], 1)


def _is_output(supports: Supports) -> Bool[Tensor, " pair"]:
    return supports.tokens.side.flatten()[supports.pairs[1]] == SUPPORT_OUTPUT


def _by_use(values: Float[Tensor, " pair"], supports: Supports) -> Float[Tensor, "task token"]:
    """For each use of a word, the sum over its example's output."""
    shape = supports.tokens.symbol.shape
    sums = values.new_zeros(shape.numel())
    return sums.index_add(0, supports.pairs[0], values * _is_output(supports)).view(shape)


def _template_loss(reading: Reading, batch: TrainingBatch) -> Float[Tensor, ""]:
    """Any use of a word will do, so the network learns to copy from one that it can read."""
    slots = batch.roles.where(batch.roles <= OWN_COLOUR, OUTSIDE)
    chances = _slot_scores(reading.roles).gather(1, slots[:, None])[:, 0]
    # A use inside an argument that is dropped shows nothing.
    showing = batch.supports.uses & (_by_use(slots.float(), batch.supports) > 0)[:, None]
    joint = reading.choices + _by_use(chances, batch.supports)[:, None] + additive_mask(showing)
    is_shown = showing.any(-1)
    return -joint.logsumexp(-1).where(is_shown, 0).sum() / is_shown.sum().clamp(min=1)


def _summed_loss(scores: Tensor, labels: Tensor) -> Float[Tensor, ""]:
    return functional.cross_entropy(
        scores.float().flatten(0, -2), labels.flatten(), reduction="sum"
    )


def _mean_loss(scores: Tensor, labels: Tensor) -> Float[Tensor, ""]:
    return _summed_loss(scores, labels) / (labels != IGNORED).sum().clamp(min=1)
