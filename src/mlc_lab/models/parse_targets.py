"""From an episode's parses to labels: the steps, and the role of each token in the support."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.models.architecture import TrainingEpisode
from mlc_lab.models.symbols import TargetSymbols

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
    """For each word in the support, the role of each token of its pair under that word's rule.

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
