"""The LSTM with an episodic memory of Lake (2019)."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.data.episodes import Task
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.models.architecture import Architecture, ModelConfig
from mlc_lab.models.attention import Attend, HookPoint, additive_mask
from mlc_lab.models.devices import keep_recurrent_layers_unmixed, on_cpu, send
from mlc_lab.models.packing import Packing
from mlc_lab.models.sites import Layout, Site, attention_sites
from mlc_lab.models.symbols import padded, round_up

_NO_PAIR = -1


class LSTMConfig(ModelConfig):
    width: int = Field(default=128, ge=1)
    layers: int = Field(default=1, ge=1)
    dropout: float = Field(default=0.5, ge=0, lt=1)
    memory: bool = True
    decoder_attention: bool = True


class Bucket(NamedTuple):
    """Sequences of similar length."""

    tokens: Int[Tensor, "sequence token"]
    lengths: Int[Tensor, " sequence"]


class LSTMBatch(NamedTuple):
    """The sequences to read, and for each pair and query which of them is its own."""

    inputs: list[Bucket]
    outputs: list[Bucket]
    keys: Int[Tensor, "task pair"]
    values: Int[Tensor, "task pair"]
    sources: list[Bucket]
    source_of_query: Int[Tensor, " query"]
    task_of_query: Int[Tensor, " query"]


class Contexts(NamedTuple):
    steps: Float[Tensor, "query token width"]
    present: Bool[Tensor, "query token"]


class Reader(nn.Module):
    """A bidirectional LSTM whose directions are summed.

    It reverses padded sequences itself, as `PackedSequence` bypasses the CPU's fast kernel.
    """

    def __init__(self, symbols: int, config: LSTMConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, config.width)
        self.dropout = nn.Dropout(config.dropout)
        width = config.width
        self.forwards, self.backwards = (
            nn.ModuleList(
                nn.LSTM(2 * width if layer else width, width, batch_first=True)
                for layer in range(config.layers)
            )
            for _ in range(2)
        )

    def forward(
        self, bucket: Bucket
    ) -> tuple[Float[Tensor, "sequence token width"], Float[Tensor, "sequence width"]]:
        """The state at each step, and the final state."""
        tokens, lengths = bucket
        sequence = torch.arange(len(tokens), device=tokens.device)
        position = torch.arange(tokens.shape[1], device=tokens.device)
        mirrored = (lengths[:, None] - 1 - position) % tokens.shape[1]

        def reverse(states: Tensor) -> Tensor:
            return states.gather(1, mirrored[:, :, None].expand_as(states))

        directions = [self.embedding(tokens)]
        for forwards, backwards in zip(self.forwards, self.backwards, strict=True):
            x = self.dropout(torch.cat(directions, dim=-1))
            directions = [forwards(x)[0], reverse(backwards(reverse(x))[0])]
        rightward, leftward = directions
        return rightward + leftward, rightward[sequence, lengths - 1] + leftward[:, 0]

    def final_states(self, buckets: Sequence[Bucket]) -> Float[Tensor, "sequence width"]:
        return torch.cat([self(bucket)[1] for bucket in buckets])


class MemoryLSTM(Architecture):
    Config = LSTMConfig
    config: LSTMConfig

    def __init__(self, config: LSTMConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        width = config.width
        self.input_reader = Reader(self.source.size, config)
        self.reader_states = HookPoint()
        if config.memory:
            self.output_reader = Reader(self.target.size, config)
            self.stored_keys, self.stored_values = HookPoint(), HookPoint()
            self.recall = Attend()
            self.mix = nn.Linear(2 * width, width)
        self.contexts = HookPoint()
        self.target_embedding = nn.Embedding(self.target.size, width)
        self.dropout = nn.Dropout(config.dropout)
        between_layers = config.dropout if config.layers > 1 else 0.0
        self.decoder = nn.LSTM(
            width, width, config.layers, batch_first=True, dropout=between_layers
        )
        self.decoder_states = HookPoint()
        if config.decoder_attention:
            self.look_back = Attend()
            self.emit = nn.Linear(2 * width, width)
        self.readout = nn.Linear(width, self.target.size)
        keep_recurrent_layers_unmixed(self)

    def make_batch(self, tasks: Sequence[Task]) -> LSTMBatch:
        source, target = self.source, self.target
        sources = []
        for task in tasks:
            tail = [source.end]
            if self.config.additional_context:
                tail = [source.start, *source.support(task.support)]
            sources += [(*source.ids(query), *tail) for query in task.queries]
        pairs = [pair for task in tasks for pair in task.support]
        inputs, keys = self._buckets([(*source.ids(p.input), source.end) for p in pairs])
        outputs, values = self._buckets([(*target.ids(p.output), target.end) for p in pairs])
        source_buckets, source_of_query = self._buckets(sources)

        def by_task(indices: list[int]) -> Tensor:
            remaining = iter(indices)
            return padded([[next(remaining) for _ in task.support] for task in tasks], _NO_PAIR)

        task_of_query = [i for i, task in enumerate(tasks) for _ in task.queries]
        return LSTMBatch(
            inputs=inputs,
            outputs=outputs,
            keys=by_task(keys),
            values=by_task(values),
            sources=source_buckets,
            source_of_query=torch.tensor(source_of_query),
            task_of_query=torch.tensor(task_of_query),
        )

    def encode(self, batch: LSTMBatch) -> Contexts:
        longest = batch.sources[-1].tokens.shape[1]
        states = [self.input_reader(bucket)[0] for bucket in batch.sources]
        steps = torch.cat([functional.pad(s, (0, 0, 0, longest - s.shape[1])) for s in states])
        steps = self.reader_states(steps.index_select(0, batch.source_of_query))
        lengths = torch.cat([on_cpu(bucket.lengths) for bucket in batch.sources])
        present = torch.arange(longest) < lengths[on_cpu(batch.source_of_query), None]
        present = send(present, steps.device)
        if self.config.memory:
            packing = Packing(present, batch.task_of_query)
            cues = packing.pack(steps, fill=0)
            recalled = self._recall(cues, batch)
            steps = packing.unpack(self.mix(torch.cat([cues, recalled], dim=-1)).tanh())
        return Contexts(self.contexts(steps), present)

    def next_token_logits(
        self, encoded: Contexts, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
        return self._decode(encoded, prefixes, None)[0]

    def continue_decoding(
        self, encoded: Contexts, prefixes: Int[Tensor, "query step"], state: Any
    ) -> tuple[Float[Tensor, "query symbol"], Any]:
        logits, state = self._decode(encoded, prefixes[:, -1:], state)
        return logits[:, 0], state

    def _decode(self, encoded: Contexts, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        contexts, present = encoded
        embedded = self.dropout(self.target_embedding(tokens))
        if state is None:
            last = contexts[torch.arange(len(contexts), device=contexts.device), present.sum(1) - 1]
            state = (last.to(embedded.dtype).expand(self.config.layers, -1, -1).contiguous(),) * 2
        states, state = self.decoder(embedded, state)
        states = self.decoder_states(states)
        if self.config.decoder_attention:
            seen = contexts.to(states.dtype)[:, None]
            mask = additive_mask(present[:, None, None])
            attended = self.look_back(states[:, None], seen, seen, mask)[:, 0]
            states = self.emit(torch.cat([states, attended], dim=-1)).tanh()
        return self.readout(states), state

    def sites(self) -> dict[str, Site]:
        source: Layout = ("query", "mark")
        source += ("support",) if self.config.additional_context else ()
        sites = {"encoder.states": Site(self.reader_states, source)}
        if self.config.memory:
            sites["memory.keys"] = Site(self.stored_keys, ("pairs",))
            sites["memory.values"] = Site(self.stored_values, ("pairs",))
            sites |= attention_sites("memory", self.recall, source, ("pairs",))
        sites["encoder.contexts"] = Site(self.contexts, source)
        sites["decoder.states"] = Site(self.decoder_states, ("answer",))
        if self.config.decoder_attention:
            sites |= attention_sites("decoder.cross", self.look_back, ("answer",), source)
        return sites

    def _recall(
        self, cues: Float[Tensor, "task token width"], batch: LSTMBatch
    ) -> Float[Tensor, "task token width"]:
        if not batch.inputs:
            return torch.zeros_like(cues)
        stored = (batch.keys != _NO_PAIR)[:, None, None]
        # `embedding` sums its gradient in a fixed order; plain indexing does not on two threads.
        keys, values = (
            point(functional.embedding(indices.clamp(min=0), reader.final_states(buckets)))[:, None]
            for point, indices, reader, buckets in (
                (self.stored_keys, batch.keys, self.input_reader, batch.inputs),
                (self.stored_values, batch.values, self.output_reader, batch.outputs),
            )
        )
        recalled: Tensor = self.recall(cues[:, None], keys, values, additive_mask(stored))
        return (recalled * stored.any(-1, keepdim=True))[:, 0]

    def _buckets(self, sequences: list[tuple[int, ...]]) -> tuple[list[Bucket], list[int]]:
        """The sequences from short to long, and where each one went."""
        # Short inputs and outputs recur in a batch. Under dropout each use needs its own noise.
        repeats_differ = self.config.dropout > 0
        items = [(len(s), s, i * repeats_differ) for i, s in enumerate(sequences)]
        distinct = sorted(set(items))
        buckets = []
        for _, similar in groupby(distinct, key=lambda item: round_up(item[0], 3).bit_length()):
            rows = [sequence for _, sequence, _ in similar]
            buckets.append(Bucket(padded(rows, 0), torch.tensor(list(map(len, rows)))))
        place = {item: index for index, item in enumerate(distinct)}
        return buckets, [place[item] for item in items]
