"""The two Transformers with a loss on the support's own tokens: hints, but no recursion."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mlc_lab.core.episodes import Task, Vocabulary
from mlc_lab.models.architecture import Architecture, TrainingEpisode
from mlc_lab.models.recursive_layers import IGNORED, MOST_ARGUMENTS, hints_of, mean_loss
from mlc_lab.models.relational import Relational, RelationalBatch
from mlc_lab.models.transformer import SUPPORT_OWNER, Sources, Transformer

# As in the recursive network: colours are asked after the second block, arguments the fourth.
_ASKED_AFTER = (1, 3)


class HintedBatch(NamedTuple):
    tasks: Any
    prefixes: Int[Tensor, "query step"]
    following: Int[Tensor, "query step"]
    places: Int[Tensor, " labelled"]
    """The indices of the support's words and colours, among all the batch's tokens."""
    labels: Int[Tensor, "2 labelled"]


class _Hinted(Architecture):
    learns_from_parse = True

    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.hint_readouts = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, labels))
            for labels in (self.target.size, MOST_ARGUMENTS + 1)
        )

    def support_tokens(self, batch: Any) -> Bool[Tensor, "row token"]:
        raise NotImplementedError

    def make_training_batch(self, episodes: Sequence[TrainingEpisode]) -> HintedBatch:
        tasks = [Task(e.support, tuple(query.input for query in e.queries)) for e in episodes]
        batch = self.make_shared_batch(tasks)
        is_support = self.support_tokens(batch)
        hints = hints_of(episodes, self.target, is_support.shape[1])
        return HintedBatch(
            batch,
            *self.target.teacher_forcing([q.output for e in episodes for q in e.queries]),
            is_support.flatten().nonzero()[:, 0],
            torch.stack(hints)[:, hints.argument != IGNORED],
        )

    def losses(self, batch: HintedBatch) -> dict[str, Float[Tensor, ""]]:
        per_layer: list[Tensor] = []
        with ExitStack() as hooks:
            # `encode` passes only the points of the blocks that read the support.
            for point in {s.point for name, s in self.sites().items() if name.endswith("residual")}:
                hooks.enter_context(point.register_forward_hook(lambda *a: per_layer.append(a[2])))
            encoded = self.encode(batch.tasks)
        colour, argument = (
            mean_loss(readout(per_layer[: block + 1][-1].flatten(0, 1)[batch.places]), labels)
            for block, readout, labels in zip(
                _ASKED_AFTER, self.hint_readouts, batch.labels, strict=True
            )
        )
        following = batch.following.where(batch.following != self.target.pad, IGNORED)
        return {
            "answer_loss": mean_loss(self.next_token_logits(encoded, batch.prefixes), following),
            "hint_loss": (colour + 2 * argument) / 3,
        }


class HintedRelational(_Hinted, Relational):
    def support_tokens(self, batch: RelationalBatch) -> Bool[Tensor, "row token"]:
        return batch.support.from_end > 0


class HintedTransformer(_Hinted, Transformer):
    def support_tokens(self, batch: Sources) -> Bool[Tensor, "row token"]:
        is_mark = (batch.tokens == self.source.separator) | (batch.tokens >= self.source.start)
        return (batch.owners == SUPPORT_OWNER) & ~is_mark
