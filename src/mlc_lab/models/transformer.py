"""The MLC Transformer of Lake & Baroni (2023): a standard post-norm encoder-decoder."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int
from pydantic import Field
from torch import Tensor, nn

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Task, Vocabulary
from mlc_lab.models.architecture import WIDTH_STEP, Architecture, ModelConfig, Packing, padded
from mlc_lab.models.devices import on_cpu, send
from mlc_lab.models.layers import (
    HookPoint,
    KeysValues,
    MultiHeadAttention,
    Site,
    additive_mask,
    attention_sites,
    frequencies,
    sinusoids,
)

# Owners of source tokens, besides a query's index.
SUPPORT_OWNER, _NOBODY = -2, -3
# Where a query of the median length and its SOS would push the support.
_USUAL_SUPPORT_START = 4
# Below this, a call of oneDNN costs more than it gains.
_FEWEST_ROWS_FOR_ONEDNN = 256
# From here on, a step reads the encoder's states sooner than three layers' keys and values.
_FEWEST_TOKENS_UNPROJECTED = 48


class TransformerConfig(ModelConfig):
    width: int = Field(default=128, ge=2, multiple_of=2)
    heads: int = Field(default=8, ge=1)
    encoder_layers: int = Field(default=3, ge=1)
    decoder_layers: int = Field(default=3, ge=1)
    feedforward_width: int = Field(default=512, ge=1)
    activation: Literal["gelu", "relu"] = "gelu"
    dropout: float = Field(default=0.1, ge=0, lt=1)
    support_sees_query: bool = True
    """True is the published way. False lets answering, too, encode a support only once."""

    # Where the Transformers of Conklin et al. (2021) and Csordás et al. (2021) differ.
    norm_first: bool = False
    decoder_positions: bool = True
    small_embeddings: bool = False
    """Tokens and positions both start at 1 / √width of their usual size."""
    tied_readout: bool = False

    def model_post_init(self, context: object) -> None:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")


class Sources(NamedTuple):
    """A row holds one support and one or more of its queries."""

    tokens: Int[Tensor, "row token"]
    positions: Int[Tensor, "row token"]
    owners: Int[Tensor, "row token"]
    row_of_query: Int[Tensor, " query"]


class Memory(NamedTuple):
    states: Float[Tensor, "row token width"]
    per_layer: list[KeysValues]
    """The decoder's keys and values of those, once something has needed them."""
    sources: Sources


class Past(NamedTuple):
    """What decoding keeps from step to step, for the queries that it still follows."""

    queries: Int[Tensor, " row"]
    own: list[KeysValues | None]
    memory: list[KeysValues] | Tensor
    """Each layer's keys and values, or the encoder's states for all."""
    memory_mask: Float[Tensor, "row 1 1 seen"]

    def of(self, rows: Tensor) -> "Past":
        own = [layer and layer.of(rows) for layer in self.own]
        seen = self.memory
        memory = seen[rows] if isinstance(seen, Tensor) else [layer.of(rows) for layer in seen]
        return Past(self.queries[rows], own, memory, self.memory_mask[rows])


@cache
def _onednn_multiplies_faster() -> bool:
    """Tell whether this is an AMD processor with AVX-512, which torch's usual library ignores."""
    has = torch.cpu.get_capabilities()
    is_amd = "AMD" in str(has.get("cpu_name"))
    return is_amd and bool(has.get("avx512_f")) and torch.backends.mkldnn.is_available()


class Linear(nn.Linear):
    """`nn.Linear`, which answers through oneDNN where that is faster. Narrower networks lose."""

    def forward(self, input: Tensor) -> Tensor:
        is_answering = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        if is_answering and input.is_cpu and input.dtype == torch.float32:
            is_large = input.numel() >= _FEWEST_ROWS_FOR_ONEDNN * self.in_features
            if is_large and _onednn_multiplies_faster():
                return self._as_convolution(input)
        return super().forward(input)

    def _as_convolution(self, states: Tensor) -> Tensor:
        """oneDNN convolves a picture whose channels come last as it lies, without a copy."""
        picture = states.reshape(1, -1, 1, self.in_features).movedim(-1, 1)
        # A dilation does nothing to a kernel of one pixel, but makes torch choose oneDNN.
        mixed = torch.conv2d(picture, self.weight[:, :, None, None], self.bias, dilation=2)
        return mixed.movedim(1, -1).reshape(*states.shape[:-1], self.out_features)


class Layer(nn.Module):
    def __init__(self, config: TransformerConfig, *, reads_memory: bool) -> None:
        super().__init__()
        width, dropout = config.width, config.dropout
        self.attention = MultiHeadAttention(width, config.heads, dropout, linear=Linear)
        self.attention_norm = nn.LayerNorm(width)
        if reads_memory:
            self.cross_attention = MultiHeadAttention(width, config.heads, dropout, linear=Linear)
            self.cross_norm = nn.LayerNorm(width)
        self.expand = Linear(width, config.feedforward_width)
        self.activation = nn.GELU() if config.activation == "gelu" else nn.ReLU()
        self.contract = Linear(config.feedforward_width, width)
        self.feedforward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.residual = HookPoint()
        self._norm_first = config.norm_first

    def forward(
        self,
        x: Float[Tensor, "row token width"],
        mask: Float[Tensor, "row 1 #token token"],
        memory: KeysValues | None = None,
        memory_mask: Float[Tensor, "row 1 token seen"] | None = None,
    ) -> Float[Tensor, "row token width"]:
        return self._apply_with(self.attention.project, x, mask, memory, memory_mask)

    def step(
        self, x: Tensor, past: KeysValues | None, memory: KeysValues | Tensor, memory_mask: Tensor
    ) -> tuple[Tensor, KeysValues | None]:
        """Take one more token in each row, after those whose keys and values are `past`."""

        def with_past(states: Tensor) -> KeysValues:
            nonlocal past
            new = self.attention.project(states)
            past = past.followed_by(new) if past else new
            return past

        x = self._apply_with(with_past, x, x.new_zeros(len(x), 1, 1, 1), memory, memory_mask)
        return x, past

    def _apply_with(
        self,
        seen: Callable[[Tensor], KeysValues],
        x: Tensor,
        mask: Tensor,
        memory: KeysValues | Tensor | None,
        memory_mask: Tensor | None,
    ) -> Tensor:
        def add(x: Tensor, norm: nn.Module, change: Callable[[Tensor], Tensor]) -> Tensor:
            drop = self.dropout
            added: Tensor = (
                x + drop(change(norm(x))) if self._norm_first else norm(x + drop(change(x)))
            )
            return added

        x = add(x, self.attention_norm, lambda x: self.attention(x, seen(x), mask))
        if memory is not None:
            x = add(x, self.cross_norm, lambda x: self.cross_attention(x, memory, memory_mask))
        x = self.residual(add(x, self.feedforward_norm, self._feedforward))
        return x

    def _feedforward(self, x: Tensor) -> Tensor:
        contracted: Tensor = self.contract(self.dropout(self.activation(self.expand(x))))
        return contracted


class Transformer(Architecture):
    Config = TransformerConfig
    config: TransformerConfig

    def __init__(self, config: TransformerConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.source_embedding = nn.Embedding(self.source.size, config.width)
        self.target_embedding = nn.Embedding(self.target.size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.embedded_source, self.embedded_target = HookPoint(), HookPoint()
        self.encoder = nn.ModuleList(
            Layer(config, reads_memory=False) for _ in range(config.encoder_layers)
        )
        self.encoder_norm = nn.LayerNorm(config.width)
        self.decoder = nn.ModuleList(
            Layer(config, reads_memory=True) for _ in range(config.decoder_layers)
        )
        self.decoder_norm = nn.LayerNorm(config.width)
        self.readout = Linear(config.width, self.target.size)
        self.encodes_each_query_alone = config.support_sees_query
        self._initialise_as_torch_does()
        self._scale = config.width**-0.5 if config.small_embeddings else 1.0
        for embedding in (self.source_embedding, self.target_embedding):
            embedding.weight.data *= self._scale
        if config.tied_readout:
            self.readout.weight = self.target_embedding.weight

    def make_batch(self, tasks: Sequence[Task]) -> Sources:
        if self.config.support_sees_query:
            alone = [Task(task.support, (query,)) for task in tasks for query in task.queries]
            return self.make_shared_batch(alone)
        return self._sources(tasks, support_start=_USUAL_SUPPORT_START)

    def make_shared_batch(self, tasks: Sequence[Task]) -> Sources:
        """The first query and the support form the published sequence; the others ride along.

        They see themselves and that support, which has not seen them. So one query in each task
        trains the published computation exactly, and the rest cost about a tenth as much.
        """
        return self._sources(tasks, support_start=None)

    def encode(self, batch: Sources) -> Memory:
        owners = batch.owners
        seen, seeing = owners[:, None, :], owners[:, :, None]
        if len(batch.row_of_query) == len(owners) and self.config.support_sees_query:
            allowed = seen != _NOBODY
        else:
            allowed = (seen == SUPPORT_OWNER) | (seen == seeing)
            if self.config.support_sees_query:
                allowed |= (seeing == SUPPORT_OWNER) & (seen == owners[:, :1, None])
        mask = additive_mask(allowed[:, None])
        length = int(on_cpu(batch.positions).max()) + 1
        x = self._embed(self.source_embedding, batch.tokens, batch.positions, length)
        x = self.embedded_source(x)
        for layer in self.encoder:
            x = layer(x, mask)
        memory = Memory(self.encoder_norm(x), [], batch)
        if torch.is_grad_enabled():  # Now, or a first use without gradients would cut them off.
            self._projected(memory)
        return memory

    def next_token_logits(
        self, encoded: Memory, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
        packing = Packing(on_cpu(prefixes) != self.target.pad, encoded.sources.row_of_query)
        query, step = packing.query[:, :, None], packing.step[:, :, None]
        own_past = additive_mask(((query.mT == query) & (step.mT <= step))[:, None])
        owners = packing.remaining(encoded.sources.owners)[:, None]
        own_source = additive_mask(((owners == SUPPORT_OWNER) | (owners == query))[:, None])
        tokens = packing.pack(prefixes, self.target.pad)
        x = self._embed_answers(tokens, packing.step, prefixes.shape[1])
        for layer, memory in zip(self.decoder, self._projected(encoded), strict=True):
            x = layer(x, own_past, KeysValues(*map(packing.remaining, memory)), own_source)
        return packing.unpack(self.readout(self.decoder_norm(x)))

    def continue_decoding(
        self, encoded: Memory, prefixes: Int[Tensor, "query step"], state: Past | None
    ) -> tuple[Float[Tensor, "query symbol"], Past | None]:
        owners, (count, steps) = encoded.sources.owners, prefixes.shape
        if len(owners) < count:  # Queries that share a row are packed anew at each step.
            return super().continue_decoding(encoded, prefixes, None)
        is_long = owners.shape[1] >= _FEWEST_TOKENS_UNPROJECTED
        past = state or Past(
            torch.arange(count, device=prefixes.device),
            [None] * len(self.decoder),
            encoded.states if is_long else self._projected(encoded),
            additive_mask((owners != _NOBODY)[:, None, None]),
        )
        (going,) = on_cpu(prefixes[past.queries, -1] != self.target.pad).nonzero(as_tuple=True)
        # Dropping the finished copies the memory, which pays only when many are.
        if 0 < len(going) <= len(past.queries) // 2:
            past = past.of(send(going, prefixes.device))
        tokens = prefixes[past.queries, -1:]
        x, own = self._embed_answers(tokens, torch.full_like(tokens, steps - 1), steps), []
        for depth, layer in enumerate(self._decoder_layers):
            memory = past.memory if isinstance(past.memory, Tensor) else past.memory[depth]
            x, seen = layer.step(x, past.own[depth], memory, past.memory_mask)
            own.append(seen)
        logits = self.readout(self.decoder_norm(x))[:, 0]
        everyones = logits.new_zeros(count, self.target.size).index_put((past.queries,), logits)
        return everyones, past._replace(own=own)

    def plant_heads(self, *, carry_tokens: bool) -> bool:
        config = self.config
        if config.norm_first or config.small_embeddings or not config.decoder_positions:
            raise UserError(
                "Hand-initialised heads need the published norms, embeddings and positions. "
                'Set "plant_heads": false in the training config, or use train_config_plain.json.'
            )
        encoder = self._encoder_layers
        plant(
            embeddings=(self.source_embedding, self.target_embedding),
            encoder=[layer.attention for layer in encoder],
            decoder=[layer.attention for layer in self._decoder_layers],
            cross=[layer.cross_attention for layer in self._decoder_layers],
            feedforward_outputs=[layer.contract for layer in encoder + self._decoder_layers],
            carry_tokens=carry_tokens,
        )
        return True

    def sites(self) -> dict[str, Site]:
        source = ("query", "mark", "support" if self.config.additional_context else "mark")
        sites = {}
        for stack, embedded, layers, layout in (
            ("encoder", self.embedded_source, self._encoder_layers, source),
            ("decoder", self.embedded_target, self._decoder_layers, ("answer",)),
        ):
            sites[f"{stack}.embedding"] = Site(embedded, layout)
            for index, layer in enumerate(layers):
                name = f"{stack}.{index}"
                sites |= attention_sites(f"{name}.self", layer.attention.attend, layout, layout)
                if stack == "decoder":
                    cross = layer.cross_attention.attend
                    sites |= attention_sites(f"{name}.cross", cross, layout, source)
                sites[f"{name}.residual"] = Site(layer.residual, layout)
        return sites

    @property
    def _encoder_layers(self) -> list[Layer]:
        return [layer for layer in self.encoder if isinstance(layer, Layer)]

    @property
    def _decoder_layers(self) -> list[Layer]:
        return [layer for layer in self.decoder if isinstance(layer, Layer)]

    def _projected(self, memory: Memory) -> list[KeysValues]:
        if not memory.per_layer:
            layers = self._decoder_layers
            memory.per_layer.extend(own.cross_attention.project(memory.states) for own in layers)
        return memory.per_layer

    def _embed(
        self, embedding: nn.Embedding, tokens: Tensor, positions: Tensor, length: int
    ) -> Tensor:
        table = send(
            sinusoids(torch.arange(length), self.config.width).to(embedding.weight.dtype),
            tokens.device,
        )
        embedded: Tensor = self.dropout(embedding(tokens) + (self._scale * table)[positions])
        return embedded

    def _embed_answers(self, tokens: Tensor, positions: Tensor, length: int) -> Tensor:
        if self.config.decoder_positions:
            x = self._embed(self.target_embedding, tokens, positions, length)
        else:
            x = self.dropout(self.target_embedding(tokens))
        embedded: Tensor = self.embedded_target(x)
        return embedded

    def _sources(self, tasks: Sequence[Task], support_start: int | None) -> Sources:
        tokens: list[list[int]] = [[] for _ in tasks]
        positions: list[list[int]] = [[] for _ in tasks]
        owners: list[list[int]] = [[] for _ in tasks]
        row_of_query: list[int] = []
        for row, task in enumerate(tasks):
            for query in task.queries:
                tokens[row] += (*self.source.ids(query), self.source.start)
                positions[row] += range(len(query) + 1)
                owners[row] += [len(row_of_query)] * (len(query) + 1)
                row_of_query.append(row)
            support = self.source.support(task.support if self.config.additional_context else ())
            start = support_start or len(task.queries[0]) + 1
            tokens[row] += support
            positions[row] += range(start, start + len(support))
            owners[row] += [SUPPORT_OWNER] * len(support)
        return Sources(
            padded(tokens, self.source.pad, WIDTH_STEP),
            padded(positions, 0, WIDTH_STEP),
            padded(owners, _NOBODY, WIDTH_STEP),
            torch.tensor(row_of_query),
        )

    def _initialise_as_torch_does(self) -> None:
        """`nn.Transformer` uses Xavier, and treats query, key and value as one matrix."""
        for name, weight in [*self.encoder.named_parameters(), *self.decoder.named_parameters()]:
            if weight.ndim == 2:
                is_stacked = name.split(".")[-2] in ("query", "key", "value")
                nn.init.xavier_uniform_(weight, gain=0.5**0.5 if is_stacked else 1.0)


# Starting a Transformer's heads where training would take them only after a long plateau.
#
# The network must first learn to look at neighbours and to match equal tokens, and neither pays
# until both work. Planting changes the initial weights alone.

_WIDTH, _HEADS, _HEAD_WIDTH = 128, 8, 16
# Channels below this are left to the fast position frequencies; tokens get the others.
_FIRST_TOKEN_CHANNEL = 56
_TOKEN_CHANNELS = _WIDTH - _FIRST_TOKEN_CHANNEL
# Spread out, so that the frequencies agree at one offset only.
_FREQUENCY_PAIRS = (0, 2, 4, 7, 10, 14, 19, 25)
_LOOK_GAIN = 3.0
_CARRY_GAIN = 0.8

_ENCODER_OFFSETS = ((-3, -2, -1, 1, 2, 3, 4, 5), (-2, -1, 1, 2))
_DECODER_OFFSETS = (-1, -2, -3)
_CROSS_OFFSETS = (0, 1)
_MATCHING_HEADS = range(4, 8)


@torch.no_grad()
def plant(
    *,
    embeddings: Iterable[nn.Embedding],
    encoder: Sequence[MultiHeadAttention],
    decoder: Sequence[MultiHeadAttention],
    cross: Sequence[MultiHeadAttention],
    feedforward_outputs: Sequence[nn.Linear],
    carry_tokens: bool,
) -> None:
    if (encoder[0].query.in_features, encoder[0].head_count) != (_WIDTH, _HEADS):
        raise UserError(
            f"Hand-initialised heads need width {_WIDTH} and {_HEADS} heads. For another size, "
            'set "plant_heads": false in the training config, or use train_config_plain.json.'
        )
    attentions = [*encoder, *decoder, *cross]
    projections = [p for a in attentions for p in (a.query, a.key, a.value, a.output)]
    for linear in (*projections, *feedforward_outputs):
        # Smaller than Xavier's weights, which would drown the planted ones.
        nn.init.kaiming_uniform_(linear.weight, a=math.sqrt(5))
    for linear in (*(attention.output for attention in attentions), *feedforward_outputs):
        linear.weight *= 0.5
    for embedding in embeddings:
        _separate_tokens_from_positions(embedding)

    for attention, offsets in zip(encoder, _ENCODER_OFFSETS, strict=False):
        _look_at(attention, offsets)
    _look_at(decoder[0], _DECODER_OFFSETS)
    for attention in cross:
        _look_at(attention, _CROSS_OFFSETS)
    for attention in encoder[1:]:
        _match_tokens(attention, _MATCHING_HEADS)

    if carry_tokens:
        _carry_tokens(encoder[0], range(_HEADS))
        for attention in encoder[1:]:
            _carry_tokens(attention, _MATCHING_HEADS)
        for attention in cross:
            _carry_tokens(attention, range(len(_CROSS_OFFSETS)))


def _channels(head: int) -> slice:
    return slice(head * _HEAD_WIDTH, (head + 1) * _HEAD_WIDTH)


def _separate_tokens_from_positions(embedding: nn.Embedding) -> None:
    # The slow frequencies hardly change along a sequence, so their mean is most of them.
    embedding.weight -= sinusoids(torch.arange(100), _WIDTH).mean(0)
    embedding.weight[:, :_FIRST_TOKEN_CHANNEL] = 0


def _look_at(attention: MultiHeadAttention, offsets: Sequence[int]) -> None:
    """Keys read the position, and queries read it turned forward by each head's offset."""
    for head, offset in enumerate(offsets):
        query = attention.query.weight[_channels(head)].mul_(0.2)
        key = attention.key.weight[_channels(head)].mul_(0.2)
        for row, pair in enumerate(_FREQUENCY_PAIRS):
            angle = float(frequencies(_WIDTH)[pair]) * offset
            cos, sin = math.cos(angle), math.sin(angle)
            block = slice(2 * row, 2 * row + 2), slice(2 * pair, 2 * pair + 2)
            key[block] += _LOOK_GAIN * torch.eye(2)
            query[block] += _LOOK_GAIN * torch.tensor([[cos, sin], [-sin, cos]])


def _match_tokens(attention: MultiHeadAttention, heads: Iterable[int]) -> None:
    for head in heads:
        shared = 0.13 * torch.randn(_HEAD_WIDTH, _WIDTH)
        shared[:, :_FIRST_TOKEN_CHANNEL] = 0
        attention.query.weight[_channels(head)] = shared
        attention.key.weight[_channels(head)] = shared


def _carry_tokens(attention: MultiHeadAttention, heads: Iterable[int]) -> None:
    for head in heads:
        value = attention.value.weight[_channels(head)].zero_()
        output = attention.output.weight[:, _channels(head)].zero_()
        value[:, _FIRST_TOKEN_CHANNEL:] = _orthonormal(_HEAD_WIDTH, _TOKEN_CHANNELS)
        output[_FIRST_TOKEN_CHANNEL:] = _CARRY_GAIN * _orthonormal(_TOKEN_CHANNELS, _HEAD_WIDTH)


def _orthonormal(rows: int, columns: int) -> torch.Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns))
