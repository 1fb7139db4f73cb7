"""The baseline: a stock `torch.nn.Transformer`, each query with its own copy of the support."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlc_lab import Task, Vocabulary
from mlc_lab.models import Architecture, padded
from mlc_lab.models.layers import sinusoids
from mlc_lab.models.transformer import TransformerConfig


class StockTransformer(Architecture):
    Config = TransformerConfig

    def __init__(self, config: TransformerConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.input_embedding = nn.Embedding(self.source.size, config.width)
        self.output_embedding = nn.Embedding(self.target.size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.transformer = nn.Transformer(
            *(config.width, config.heads, config.encoder_layers, config.decoder_layers),
            *(config.feedforward_width, config.dropout, config.activation),
            batch_first=True,
        )
        # Nested tensors are a prototype that warns on every call.
        self.transformer.encoder.use_nested_tensor = False
        self.out = nn.Linear(config.width, self.target.size)

    def make_batch(self, tasks: Sequence[Task]) -> Tensor:
        source, rows = self.source, []
        for task in tasks:
            support = source.support(task.support)
            rows += [[*source.ids(query), source.start, *support] for query in task.queries]
        return padded(rows, source.pad)

    def encode(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        padding = batch == self.source.pad
        embedded = self._placed(self.input_embedding(batch))
        return self.transformer.encoder(embedded, src_key_padding_mask=padding), padding

    def next_token_logits(self, encoded: tuple[Tensor, Tensor], prefixes: Tensor) -> Tensor:
        memory, padding = encoded
        causal = nn.Transformer.generate_square_subsequent_mask(prefixes.shape[1], prefixes.device)
        embedded = self._placed(self.output_embedding(prefixes))
        states = self.transformer.decoder(embedded, memory, causal, memory_key_padding_mask=padding)
        logits: Tensor = self.out(states)
        return logits

    def _placed(self, embedded: Tensor) -> Tensor:
        placed = embedded + sinusoids(torch.arange(embedded.shape[1]), embedded.shape[2]).to(
            embedded
        )
        return torch.as_tensor(self.dropout(placed))
