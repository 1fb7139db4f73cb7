"""The LSTM with an episodic memory of Lake (2019), and by its settings that of Conklin et al."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from mlc_lab.core.episodes import Task, Vocabulary
from mlc_lab.models.architecture import Architecture, ModelConfig, Packing, padded, round_up
from mlc_lab.models.devices import keep_recurrent_layers_unmixed, on_cpu, send
from mlc_lab.models.layers import Attend, HookPoint, Layout, Site, additive_mask, attention_sites

# The LSTM's settings, and the layers that they choose between.

_ADDITIVE_WIDTH, _GATES = 50, 4


class LSTMConfig(ModelConfig):
    width: int = Field(default=128, ge=1)
    layers: int = Field(default=1, ge=1)
    dropout: float = Field(default=0.5, ge=0, lt=1)
    memory: bool = True
    decoder_attention: bool = True

    # Where the LSTM of Conklin et al. (2021) differs from Lake's.
    decoder_layers: int | None = Field(default=None, ge=1)
    """None is as many as `layers`."""
    start_mark: bool = False
    directions: Literal["summed", "concatenated"] = "summed"
    decoder_start: Literal["last_context", "final_states"] = "last_context"
    attention: Literal["dot_product", "additive"] = "dot_product"
    input_feeding: bool = False
    variational_dropout: bool = False
    orthogonal_weights: bool = False
    """With a forget bias of 1."""
    separate_gates: bool = False
    """Each gate of the decoder has its own orthogonal matrices and variational dropout."""

    def model_post_init(self, context: object) -> None:
        if self.directions == "concatenated" and self.width % 2:
            raise ValueError(f"width {self.width} must be even, as each direction gets half")
        if not self.decoder_attention and (self.input_feeding or self.attention == "additive"):
            raise ValueError("input_feeding and additive attention need decoder_attention")
        if self.separate_gates and not self.input_feeding:
            raise ValueError("separate_gates needs input_feeding, which decodes step by step")


class Bucket(NamedTuple):
    """Sequences of similar length."""

    tokens: Int[Tensor, "sequence token"]
    lengths: Int[Tensor, " sequence"]


class SequenceDropout(nn.Dropout):
    """Dropout in which, if it is variational, a sequence loses the same channels at every step."""

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config.dropout)
        self._is_variational = config.variational_dropout

    def forward(self, input: Tensor) -> Tensor:
        if self._is_variational and self.training:
            return input * functional.dropout(torch.ones_like(input[:, :1]), self.p)
        return super().forward(input)


class TwoWayReader(nn.Module):
    """A bidirectional LSTM.

    It reverses padded sequences itself, as `PackedSequence` bypasses the CPU's fast kernel.
    """

    def __init__(self, symbols: int, config: LSTMConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, config.width)
        self.dropout = SequenceDropout(config)
        self._sums = config.directions == "summed"
        own = config.width if self._sums else config.width // 2
        self.forwards, self.backwards = (
            nn.ModuleList(
                nn.LSTM(2 * own if layer else config.width, own, batch_first=True)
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

        def join(one: Tensor, other: Tensor) -> Tensor:
            return one + other if self._sums else torch.cat([one, other], dim=-1)

        directions = [self.embedding(tokens)]
        for forwards, backwards in zip(self.forwards, self.backwards, strict=True):
            x = self.dropout(torch.cat(directions, dim=-1))
            directions = [forwards(x)[0], reverse(backwards(reverse(x))[0])]
        rightward, leftward = directions
        return join(rightward, leftward), join(rightward[sequence, lengths - 1], leftward[:, 0])

    def final_states(self, buckets: Sequence[Bucket]) -> Float[Tensor, "sequence width"]:
        return torch.cat([self(bucket)[1] for bucket in buckets])


class AdditiveAttend(Attend):
    """The attention of Bahdanau et al. (2015). Pass the keys through `key` first, and only once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Linear(width, _ADDITIVE_WIDTH) for _ in range(2))
        self.score = nn.Linear(_ADDITIVE_WIDTH, 1, bias=False)

    def forward(
        self,
        queries: Float[Tensor, "row head token dim"],
        keys: Float[Tensor, "row head seen key"],
        values: Float[Tensor, "row head seen dim"],
        mask: Float[Tensor, " row #head #token seen"],
    ) -> Float[Tensor, "row head token dim"]:
        hidden = (self.query(queries)[..., None, :] + keys[:, :, None]).tanh()
        pattern = self.pattern((self.score(hidden)[..., 0] + mask).softmax(-1))
        heads: Tensor = self.heads(pattern.to(values.dtype) @ values)
        return heads


class SeparateGates(nn.Module):
    """An LSTM cell whose four gates each see their own dropout of its input and its state."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        gates = [
            torch.cat([nn.init.orthogonal_(torch.empty(rows, width)) for rows in (inputs, width)])
            for _ in range(_GATES)
        ]
        self.weight = nn.Parameter(torch.stack(gates))
        # The second is the forget gate, which starts open.
        self.bias = nn.Parameter(torch.tensor([0.0, 1, 0, 0])[:, None, None].repeat(1, 1, width))

    def forward(
        self, x: Tensor, past: tuple[Tensor, Tensor], kept: Float[Tensor, "gate row channel"]
    ) -> tuple[Tensor, Tensor]:
        state, memory = past
        seen = torch.cat([x, state], dim=-1) * kept
        write, forget, new, read = torch.baddbmm(self.bias, seen, self.weight).unbind()
        memory = forget.sigmoid() * memory + write.sigmoid() * new.tanh()
        return read.sigmoid() * memory.tanh(), memory


@torch.no_grad()
def start_orthogonal(network: nn.Module) -> None:
    """Orthogonal matrices in every LSTM, and forget gates that start open."""
    for layer in network.modules():
        if isinstance(layer, nn.LSTM | nn.LSTMCell):
            for name, weight in layer.named_parameters():
                if weight.ndim == 2:
                    nn.init.orthogonal_(weight)
                else:
                    _, forget, _, _ = weight.zero_().chunk(4)
                    forget.fill_(name.startswith("bias_hh"))


# The network

_NO_PAIR = -1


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
    keys: Float[Tensor, "query token key"]
    start: Float[Tensor, "query width"]
    """The decoder's first state."""


class MemoryLSTM(Architecture):
    Config = LSTMConfig
    config: LSTMConfig
    has_lookup_built_in = True

    def __init__(self, config: LSTMConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        width = config.width
        self.input_reader = TwoWayReader(self.source.size, config)
        self.reader_states = HookPoint()
        if config.memory:
            self.output_reader = TwoWayReader(self.target.size, config)
            self.stored_keys, self.stored_values = HookPoint(), HookPoint()
            self.recall = Attend()
            self.mix = nn.Linear(2 * width, width)
        self.contexts = HookPoint()
        self.target_embedding = nn.Embedding(self.target.size, width)
        self.dropout = SequenceDropout(config)
        layers = self._decoder_layers = config.decoder_layers or config.layers
        if config.input_feeding:
            cell = SeparateGates if config.separate_gates else nn.LSTMCell
            self.cells = nn.ModuleList(
                cell(width if layer else 2 * width, width) for layer in range(layers)
            )
        else:
            between_layers = config.dropout if layers > 1 else 0.0
            self.decoder = nn.LSTM(width, width, layers, batch_first=True, dropout=between_layers)
        self.decoder_states = HookPoint()
        if config.decoder_attention:
            self.look_back = AdditiveAttend(width) if config.attention == "additive" else Attend()
            self.emit = nn.Linear(2 * width, width)
        self.readout = nn.Linear(width, self.target.size)
        if config.orthogonal_weights:
            start_orthogonal(self)
        keep_recurrent_layers_unmixed(self)

    def make_batch(self, tasks: Sequence[Task]) -> LSTMBatch:
        source, target = self.source, self.target
        sources = []
        for task in tasks:
            tail = [source.end]
            if self.config.additional_context:
                tail = [source.start, *source.support(task.support)]
            head = [source.start] * self.config.start_mark
            sources += [(*head, *source.ids(query), *tail) for query in task.queries]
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
        states, finals = zip(*map(self.input_reader, batch.sources), strict=True)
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
        steps = self.contexts(steps)
        if self.config.decoder_start == "final_states":
            start = torch.cat(finals).index_select(0, batch.source_of_query)
        else:
            start = steps[torch.arange(len(steps), device=steps.device), present.sum(1) - 1]
        is_additive = self.config.attention == "additive"
        keys = self.get_submodule("look_back.key")(steps) if is_additive else steps
        return Contexts(steps, present, keys, start)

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
        embedded = self.target_embedding(tokens)
        embedded = embedded if self.config.separate_gates else self.dropout(embedded)
        start = encoded.start.to(embedded.dtype)
        mask = additive_mask(encoded.present[:, None, None])
        if self.config.input_feeding:
            state = state or ([(start, start)] * self._decoder_layers, torch.zeros_like(start))
            lengths = (on_cpu(tokens) != self.target.pad).sum(1).clamp(min=1)
            states, state = self._feed(encoded, mask, embedded, lengths, *state)
        else:
            state = state or (start.expand(self._decoder_layers, -1, -1).contiguous(),) * 2
            states, state = self.decoder(embedded, state)
            states = self._attend(encoded, mask, self.decoder_states(states))
        return self.readout(states), state

    def _attend(self, encoded: Contexts, mask: Tensor, states: Tensor) -> Tensor:
        if not self.config.decoder_attention:
            return states
        keys, seen = (part.to(states.dtype)[:, None] for part in (encoded.keys, encoded.steps))
        attended = self.look_back(states[:, None], keys, seen, mask)[:, 0]
        emitted: Tensor = self.emit(torch.cat([states, attended], dim=-1)).tanh()
        return emitted

    def _feed(
        self,
        encoded: Contexts,
        mask: Tensor,
        embedded: Tensor,
        lengths: Int[Tensor, " query"],
        layers: Any,
        fed: Tensor,
    ) -> tuple[Tensor, Any]:
        """Step by step, since each step reads what the one before attended to (Luong et al.).

        The longest answers come first, and one that has ended drops out. So the state is fit to go
        on from only after a single step, which keeps every row in its place.
        """
        lengths, order = lengths.sort(descending=True, stable=True)
        order, back = (send(rows, fed.device) for rows in (order, order.argsort()))
        going = (lengths[:, None] > torch.arange(int(lengths[0]))).sum(0).tolist()
        masks = self._masks(embedded)
        encoded, mask = Contexts(*(part[order] for part in encoded)), mask[order]
        layers, fed = [(state[order], memory[order]) for state, memory in layers], fed[order]
        emitted = []
        for step, (token, rows) in enumerate(zip(embedded[order].unbind(1), going, strict=False)):
            if rows < len(fed):
                encoded, mask = Contexts(*(part[:rows] for part in encoded)), mask[:rows]
                layers, fed = (
                    [(state[:rows], memory[:rows]) for state, memory in layers],
                    fed[:rows],
                )
            for index, (cell, kept) in enumerate(zip(self.cells, masks, strict=True)):
                below, (state, memory) = layers[index - 1][0] if index else fed, layers[index]
                of_gates = [kept[:, :rows]] if self.config.separate_gates else []
                if not of_gates:
                    below, state = below * kept[0][step][:rows], state * kept[1][:rows]
                x = below if index else torch.cat([token[:rows], below], dim=-1)
                layers[index] = cell(x, (state, memory), *of_gates)
            fed = self._attend(encoded, mask, layers[-1][0][:, None])[:, 0]
            # The gradient of `pad_sequence` would copy the whole batch once for each step.
            emitted.append(functional.pad(fed, (0, 0, 0, len(order) - rows)))
        states = torch.stack(emitted, dim=1)[back]
        return functional.pad(states, (0, 0, 0, embedded.shape[1] - len(going))), (layers, fed)

    def _masks(self, embedded: Tensor) -> list[Any]:
        """Draw a batch's dropout for each layer of the decoder."""
        if self.config.separate_gates:
            sizes = (c.weight.shape[1] for c in self.cells if isinstance(c, SeparateGates))
            ones = (embedded.new_ones(_GATES, len(embedded), size) for size in sizes)
            return [functional.dropout(own, self.dropout.p, self.training) for own in ones]
        of_inputs = [self.dropout(torch.ones_like(embedded)).unbind(1) for _ in self.cells]
        of_states = [torch.ones_like(embedded[:, :1]) for _ in self.cells]
        if self.config.variational_dropout:
            of_states = [*map(self.dropout, of_states)]
        return [(own, ones[:, 0]) for own, ones in zip(of_inputs, of_states, strict=True)]

    def sites(self) -> dict[str, Site]:
        source: Layout = ("mark",) * self.config.start_mark + ("query", "mark")
        source += ("support",) if self.config.additional_context else ()
        sites = {"encoder.states": Site(self.reader_states, source)}
        if self.config.memory:
            sites["memory.keys"] = Site(self.stored_keys, ("pairs",))
            sites["memory.values"] = Site(self.stored_values, ("pairs",))
            sites |= attention_sites("memory", self.recall, source, ("pairs",))
        sites["encoder.contexts"] = Site(self.contexts, source)
        if self.config.input_feeding:  # Its decoder's points are passed once for each step.
            return sites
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
