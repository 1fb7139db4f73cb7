"""The recursive network's two learned parts, and the labels that they learn from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Example, Task, Words
from mlc_lab.core.trees import Node
from mlc_lab.models.architecture import TargetSymbols, TrainingEpisode
from mlc_lab.models.layers import HookPoint, MultiHeadAttention, additive_mask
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

# From an episode's parses to labels: the steps, and the role of each token in the support.

MOST_ARGUMENTS = 3
IGNORED = -100
"""No label, to torch's cross-entropy."""

# The role of a token under one word's rule. 1 to 3: it starts a copy of that argument.
OUTSIDE, OWN_COLOUR = 0, MOST_ARGUMENTS + 1
INSIDE = OWN_COLOUR
"""Plus an argument's number: a word of that argument, or a later token of a copy of it."""
ROLES = INSIDE + MOST_ARGUMENTS + 1


class Split(NamedTuple):
    """How the outermost rule divides a span."""

    head: int
    """The place of the rule's word, counted from 1. It is 0 for a concatenation."""
    arguments: tuple[int, ...]
    """For each word, the argument that it belongs to, counted from 1, or else 0."""


class Hints(NamedTuple):
    """Labels for the support's tokens: a mark, then each pair's input and its output."""

    colour: Int[Tensor, "task token"]
    """A primitive's first colour. Other words have the end mark."""
    argument: Int[Tensor, "task token"]
    """The argument of its pair's outermost rule that the token belongs to, or else 0."""


def split_of(node: Node) -> Split:
    if len(node.children) > MOST_ARGUMENTS:
        raise UserError(
            f"The rule '{node.rule}' has more than {MOST_ARGUMENTS} arguments, which is the most "
            "that a step can be taught. Train on other grammars, or another architecture."
        )
    start, end = node.input_span
    arguments = [0] * (end - start)
    for number, child in enumerate(node.children, start=1):
        left, right = child.input_span
        arguments[left - start : right - start] = [number] * (right - left)
    return Split(arguments.index(0) + 1 if node.rule.words else 0, tuple(arguments))


def steps_of(episode: TrainingEpisode) -> dict[Words, Node]:
    """Each span of two words or more, outside the support, whose words the support shows."""
    shown = {pair.input for pair in episode.support}
    seen = {word for words in shown for word in words}
    steps = {}
    for words, root in episode.parses.items():
        for node in () if words in shown else root.walk():
            span = words[slice(*node.input_span)]
            if span[1:] and seen.issuperset(span):
                steps[span] = node
    return steps


def hints_of(episodes: Sequence[TrainingEpisode], target: TargetSymbols, width: int) -> Hints:
    colour, argument = np.full((2, len(episodes), width), IGNORED)
    for row, episode in enumerate(episodes):
        for at, pair, root in _placed(episode.support, episode.parses):
            outputs = at + len(pair.input)
            colour[row, at:outputs] = target.end
            argument[row, at:outputs] = split_of(root).arguments
            argument[row, outputs : outputs + len(pair.output)] = 0
            for number, child in enumerate(root.children, start=1):
                for start, end in child.output_spans:
                    argument[row, outputs + start : outputs + end] = number
            for node in root.walk():
                if node.rule.is_primitive:
                    (colour[row, at + node.input_span[0]],) = target.ids(node.rule.colours[:1])
    return Hints(torch.from_numpy(colour), torch.from_numpy(argument))


def roles_of(episodes: Sequence[TrainingEpisode], width: int) -> Int[Tensor, "task token token"]:
    """Label, for each word in the support, each token of its pair with its role in that rule.

    Where the rule's output is copied, only the first copy has roles.
    """
    roles = np.full((len(episodes), width, width), OUTSIDE, dtype=np.int8)
    for table, episode in zip(roles, episodes, strict=True):
        for at, pair, root in _placed(episode.support, episode.parses):
            for node in root.walk():
                if node.rule.words:
                    own = table[at + node.input_span[0] + split_of(node).head - 1]
                    _write_roles(node, own[at:], own[at + len(pair.input) :])
    return torch.from_numpy(roles)


def _write_roles(node: Node, words: np.ndarray, colours: np.ndarray) -> None:
    for number, child in enumerate(node.children, start=1):
        words[slice(*child.input_span)] = INSIDE + number
    if not node.output_spans:
        return
    first, last = node.output_spans[0]
    colours[first:last] = OWN_COLOUR
    for number, child in enumerate(node.children, start=1):
        for start, end in child.output_spans:
            if first <= start < last:
                colours[start:end] = INSIDE + number
                colours[start] = number


def _placed(
    support: Sequence[Example], parses: Mapping[Words, Node]
) -> Iterator[tuple[int, Example, Node]]:
    at = 1
    for pair in support:
        yield at, pair, parses[pair.input]
        at += len(pair.input) + len(pair.output)


def summed_loss(scores: Tensor, labels: Tensor) -> Float[Tensor, ""]:
    return functional.cross_entropy(
        scores.float().flatten(0, -2), labels.flatten(), reduction="sum"
    )


def mean_loss(scores: Tensor, labels: Tensor) -> Float[Tensor, ""]:
    return summed_loss(scores, labels) / (labels != IGNORED).sum().clamp(min=1)


# The two parts of the recursive network: one reads the support, and one takes a step.

PADDING = -1
_FARTHEST_NEIGHBOUR = 2
_FARTHEST_FROM_HEAD = 3


class RecursiveConfig(RelationalConfig):
    positions: int = Field(default=8, ge=2)
    shared_symbols: Literal[False] = False
    step_width: int = Field(default=64, ge=4, multiple_of=4)
    step_layers: int = Field(default=2, ge=1)
    step_positions: int = Field(default=4, ge=1)
    """Words farther from an end of their span share the last embedding, which hides its length."""
    hint_weight: float = Field(default=1.0, ge=0)
    """Of the losses on the support's own tokens."""
    readings: int = Field(default=8, ge=1, le=256)
    """The most readings of a support to try when answering. It does not affect training."""


class Supports(NamedTuple):
    tokens: Tokens
    uses: Bool[Tensor, "task word token"]
    """Where each word stands."""
    pairs: Int[Tensor, "2 pair"]
    """Each word with each token of its example, as places among all the batch's tokens."""


class SupportStates(NamedTuple):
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

    def forward(self, supports: Supports) -> SupportStates:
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
        return SupportStates(per_layer, self.vector(means), roles, choices)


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
        at, present = torch.arange(words.shape[1], device=words.device), words != PADDING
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


def _feedforward(width: int, out: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, out))


def supports_of(tasks: Sequence[Task], target: TargetSymbols) -> Supports:
    tokens = tokenise(tasks, target).support
    words = torch.arange(max(1, *(len(words_of(task)) for task in tasks))) + target.size
    same_example = tokens.example[:, None] == tokens.example[:, :, None]
    task, word, token = (same_example & (tokens.side == SUPPORT_INPUT)[..., None]).nonzero().T
    pairs = torch.stack([word, token]) + task * tokens.symbol.shape[1]
    return Supports(tokens, tokens.symbol[:, None] == words[:, None], pairs)


def slot_scores(roles: Float[Tensor, "pair role"]) -> Float[Tensor, "pair slot"]:
    """A token inside a copy adds no more to a template than one outside the rule's output."""
    nothing = torch.cat([roles[:, :1], roles[:, INSIDE + 1 :]], 1).logsumexp(1, keepdim=True)
    return torch.cat([nothing, roles[:, 1 : OWN_COLOUR + 1]], 1)


def is_output(supports: Supports) -> Bool[Tensor, " pair"]:
    return supports.tokens.side.flatten()[supports.pairs[1]] == SUPPORT_OUTPUT


def by_use(values: Float[Tensor, " pair"], supports: Supports) -> Float[Tensor, "task token"]:
    """Sum, for each use of a word, over its example's output."""
    shape = supports.tokens.symbol.shape
    sums = values.new_zeros(shape.numel())
    return sums.index_add(0, supports.pairs[0], values * is_output(supports)).view(shape)
