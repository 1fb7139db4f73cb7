"""The relational Transformer, writing out its steps before its answer: steps, but no recursion.

For each rule inside the query, innermost first, it writes the span's words, `SOS` and the span's
colours. Then it writes `SOS`, the answer and `EOS`. It writes a word by pointing into the query.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mlc_lab.core.episodes import Example, Task, Vocabulary
from mlc_lab.core.learner import CAPPED, Answer
from mlc_lab.core.trees import Node
from mlc_lab.models.architecture import TrainingEpisode, padded
from mlc_lab.models.layers import additive_mask
from mlc_lab.models.recursive_layers import IGNORED, mean_loss
from mlc_lab.models.relational import (
    EncodedSupport,
    Relational,
    RelationalBatch,
    RelationalConfig,
    words_of,
)

# About twice the longest scratchpad of an input and an output of eight tokens.
_MOST_TOKENS_OF_STEPS = 160


class WrittenOut(NamedTuple):
    tasks: RelationalBatch
    prefixes: Int[Tensor, "query step"]
    following: Int[Tensor, "query step"]


class Scratchpad(Relational):
    learns_from_parse = True

    def __init__(self, config: RelationalConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.pointer = nn.Linear(config.width, config.width, bias=False)

    def make_training_batch(self, episodes: Sequence[TrainingEpisode]) -> WrittenOut:
        tasks = [Task(e.support, tuple(query.input for query in e.queries)) for e in episodes]
        rows = [
            self.written_out(query, episode.parses[query.input], words_of(task))
            for episode, task in zip(episodes, tasks, strict=True)
            for query in episode.queries
        ]
        prefixes = padded([[self.target.start, *row[:-1]] for row in rows], self.target.pad)
        return WrittenOut(self.make_batch(tasks), prefixes, padded(rows, IGNORED))

    def written_out(self, query: Example, root: Node, words: Sequence[str]) -> list[int]:
        target, row = self.target, []
        for node in _innermost_first(root):
            if node is not root and node.children and node.output_spans:
                span = query.input[slice(*node.input_span)]
                row += [target.size + words.index(word) for word in span]
                row += [target.start, *target.ids(query.output[slice(*node.output_spans[0])])]
        return [*row, target.start, *target.ids(query.output), target.end]

    def losses(self, batch: WrittenOut) -> dict[str, Float[Tensor, ""]]:
        scores = self._scores(self.encode(batch.tasks), batch.prefixes)
        return {"scratchpad_loss": mean_loss(scores, batch.following)}

    def decode(self, batch: RelationalBatch, cap: int) -> list[Answer]:
        target, encoded = self.target, self.encode(batch)
        written = torch.full_like(batch.queries[:, :1], target.start)
        going = torch.ones_like(written, dtype=torch.bool)
        for _ in range(_MOST_TOKENS_OF_STEPS + cap):
            choice = self._scores(encoded, written.where(going, target.pad))[:, -1:].argmax(-1)
            written = torch.cat([written, choice], 1)
            going &= (choice != target.end) & (choice != target.pad)
            if not going.any():
                break
        return [self._final_answer(row, cap) for row in written.tolist()]

    def _scores(self, encoded: EncodedSupport, prefixes: Tensor) -> Tensor:
        """Score the colours and marks, and then each word by its number in the task."""
        words = encoded.batch.queries
        packing, packed = self.query_states(encoded, prefixes)
        asked, writing = packing.unpack(packed).tensor_split([words.shape[1]], 1)
        at_place = self.pointer(writing) @ asked.mT / self.config.width**0.5
        numbers = torch.arange(self.target.size, int(words.max()) + 1, device=words.device)
        is_word = additive_mask(words[:, None, :, None] == numbers)
        return torch.cat([self.readout(writing), (at_place[..., None] + is_word).logsumexp(2)], -1)

    def _final_answer(self, row: list[int], cap: int) -> Answer:
        target = self.target
        end = next((i for i, symbol in enumerate(row) if symbol in (target.end, target.pad)), None)
        if end is None:
            return Answer((), CAPPED)
        start = max(i for i, symbol in enumerate(row[:end]) if symbol >= target.start)
        if (row[start], row[end]) != (target.start, target.end):
            return Answer((), "special_token")
        words = tuple(target.names[symbol] for symbol in row[start + 1 : end])
        return Answer(words) if len(words) <= cap else Answer(words[:cap], CAPPED)


def _innermost_first(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from _innermost_first(child)
    yield node
