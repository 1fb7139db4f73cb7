"""A Transformer in which words have no identity, only the relation of being the same word.

Up to rounding, it is indifferent to the words' names and to the support's order.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from pydantic import Field
from torch import Tensor, nn

from mlc_lab.core.episodes import Task, Vocabulary, Words
from mlc_lab.models.architecture import (
    WIDTH_STEP,
    Architecture,
    ModelConfig,
    Packing,
    TargetSymbols,
    padded,
)
from mlc_lab.models.devices import on_cpu, send
from mlc_lab.models.layers import (
    HookPoint,
    KeysValues,
    MultiHeadAttention,
    Site,
    additive_mask,
    attention_sites,
)

SUPPORT_INPUT, SUPPORT_OUTPUT, _QUERY_INPUT, _ANSWER = _SIDES = range(4)
_PADDING = -1
_UNMOVED_LIKENESS = 1 - 1e-5


class RelationalConfig(ModelConfig):
    width: int = Field(default=96, ge=1)
    layers: int = Field(default=6, ge=1)
    example_heads: int = Field(default=3, ge=1)
    """Heads that attend within their own example."""
    symbol_heads: int = Field(default=2, ge=1)
    """Heads that attend to the support's tokens of the same symbol."""
    head_width: int = Field(default=24, ge=1)
    feedforward_width: int = Field(default=192, ge=1)
    positions: int = Field(default=64, ge=2)
    """Later positions in an example share the last embedding, or the last that was trained."""
    shared_symbols: bool = False
    """A word that is also an output token is that token, so that it can be copied."""

    def model_post_init(self, context: object) -> None:
        if not self.additional_context:
            raise ValueError(
                "mlc_relational has no other way to its support than the additional context. "
                "Leave out --no-additional-context"
            )


class Tokens(NamedTuple):
    symbol: Int[Tensor, "row token"]
    """A target id for a colour or a mark; for a word, a higher number that only its task knows."""
    side: Int[Tensor, "row token"]
    from_start: Int[Tensor, "row token"]
    from_end: Int[Tensor, "row token"]
    example: Int[Tensor, "row token"]


class RelationalBatch(NamedTuple):
    support: Tokens
    queries: Int[Tensor, "query word"]
    task_of_query: Int[Tensor, " query"]


class EncodedSupport(NamedTuple):
    per_layer: list[KeysValues]
    batch: RelationalBatch


class Block(nn.Module):
    def __init__(self, config: RelationalConfig) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.within_example, self.same_symbol = (
            MultiHeadAttention(config.width, heads, config.dropout, config.head_width)
            for heads in (config.example_heads, config.symbol_heads)
        )
        self.feedforward = nn.Sequential(
            nn.LayerNorm(config.width),
            nn.Linear(config.width, config.feedforward_width),
            nn.GELU(),
            nn.Linear(config.feedforward_width, config.width),
        )
        self.dropout = nn.Dropout(config.dropout)
        self.residual = HookPoint()

    def forward(
        self,
        x: Float[Tensor, "row token width"],
        own_example: Float[Tensor, "row 1 token token"],
        same_symbol: Float[Tensor, "row 1 token seen"],
        support: KeysValues | None = None,
    ) -> tuple[Float[Tensor, "row token width"], KeysValues]:
        """Without `support`, `x` is the support. It also returns what queries see of that."""
        normed = self.attention_norm(x)
        x = x + self.dropout(
            self.within_example(normed, self.within_example.project(normed), own_example)
        )
        # After the example's heads, so that one block reads an example and passes that on.
        normed = self.attention_norm(x)
        support = support or self.same_symbol.project(normed)
        x = x + self.dropout(self.same_symbol(normed, support, same_symbol))
        return self.residual(x + self.dropout(self.feedforward(x))), support


class Relational(Architecture):
    Config = RelationalConfig
    config: RelationalConfig
    takes_any_words = True
    has_lookup_built_in = True

    def __init__(self, config: RelationalConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self._first_word = self.target.size
        self._shared = vocabulary.colours if config.shared_symbols else ()
        self._sizes = (self._first_word + 1, len(_SIDES), config.positions, config.positions)
        self._last_start = config.positions - 1
        self.embeddings = nn.ModuleList(nn.Embedding(size, config.width) for size in self._sizes)
        for weight in self.embeddings.parameters():
            nn.init.normal_(weight, std=0.5)
        self.embedded = HookPoint()
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.final_norm = nn.LayerNorm(config.width)
        self.readout = nn.Linear(config.width, self.target.size)

    def make_batch(self, tasks: Sequence[Task]) -> RelationalBatch:
        return tokenise(tasks, self.target, self._shared)

    def encode(self, batch: RelationalBatch) -> EncodedSupport:
        x, masks = self._embed(batch.support), attention_masks(batch.support, batch.support.symbol)
        per_layer = []
        for block in self.blocks:
            x, seen = block(x, *masks)
            per_layer.append(seen)
        return EncodedSupport(per_layer, batch)

    def next_token_logits(
        self, encoded: EncodedSupport, prefixes: Int[Tensor, "query step"]
    ) -> Float[Tensor, "query step symbol"]:
        packing, states = self.query_states(encoded, prefixes)
        return packing.unpack(self.readout(states))[:, encoded.batch.queries.shape[1] :]

    def query_states(
        self, encoded: EncodedSupport, prefixes: Int[Tensor, "query step"]
    ) -> tuple[Packing, Float[Tensor, "row token width"]]:
        """The last states of each query's words, and then of its prefix."""
        words = encoded.batch.queries
        answering = on_cpu(prefixes) != self.target.pad
        asking = (on_cpu(words) != _PADDING) & answering[:, :1]
        packing = Packing(torch.cat([asking, answering], dim=1), encoded.batch.task_of_query)
        in_answer = packing.step >= words.shape[1]
        tokens = Tokens(
            symbol=packing.pack(torch.cat([words, prefixes], dim=1), _PADDING),
            side=torch.where(in_answer, _ANSWER, _QUERY_INPUT),
            from_start=packing.step - in_answer * words.shape[1],
            from_end=(send(asking.sum(1), words.device)[packing.query] - packing.step) * ~in_answer,
            example=packing.query,
        )
        x = self._embed(tokens)
        masks = attention_masks(tokens, packing.remaining(encoded.batch.support.symbol))
        for block, support in zip(self.blocks, encoded.per_layer, strict=True):
            x, _ = block(x, *masks, KeysValues(*map(packing.remaining, support)))
        return packing, self.final_norm(x)

    def keep_to_trained_positions(self, initial: Mapping[str, Tensor]) -> None:
        """An untrained embedding is noise. Later positions take the last trained one instead."""
        symbols, sides, *_ = self._sizes
        trained = []
        for name in ("embeddings.2.weight", "embeddings.3.weight"):
            # By direction, since weight decay shrinks the untrained rows too.
            likeness = torch.cosine_similarity(self.get_parameter(name), initial[name])
            moved = (likeness < _UNMOVED_LIKENESS).nonzero()
            trained.append(int(moved.max()) + 1 if len(moved) else self.config.positions)
        self._sizes = (symbols, sides, trained[0], trained[1])
        if trained[1] < self.config.positions:
            # `from_end` counts from 1, so it tells the longest side. Only answers, which open with
            # a mark, have trained the start after that side's last.
            self._last_start = trained[1] - 2

    def sites(self) -> dict[str, Site]:
        """The same blocks read the support and then the query, so each point has two names."""
        support = ("mark", "unmarked_support")
        sites = {}
        for side, layout in (("support", support), ("query", ("query", "answer"))):
            sites[f"{side}.embedding"] = Site(self.embedded, layout)
            for index, block in enumerate(b for b in self.blocks if isinstance(b, Block)):
                name, own, same = f"{side}.{index}", block.within_example, block.same_symbol
                sites |= attention_sites(f"{name}.example", own.attend, layout, layout)
                sites |= attention_sites(f"{name}.symbol", same.attend, layout, support)
                sites[f"{name}.residual"] = Site(block.residual, layout)
        return sites

    def _embed(self, tokens: Tokens) -> Tensor:
        starts = tokens.from_start.where(
            tokens.side == _ANSWER, tokens.from_start.clamp(max=self._last_start)
        )
        tokens = tokens._replace(from_start=starts)
        # Clamping is what gives every word the same embedding.
        features = zip(self.embeddings, self._sizes, tokens[: len(self._sizes)], strict=True)
        parts = [e(ids.clamp(0, size - 1)) for e, size, ids in features]
        embedded: Tensor = self.embedded(torch.stack(parts).sum(0))
        return embedded


def tokenise(tasks: Sequence[Task], target: TargetSymbols, shared: Words = ()) -> RelationalBatch:
    supports, queries, as_outputs = [], [], dict(zip(shared, target.ids(shared), strict=True))
    for task in tasks:
        numbers = {word: target.size + i for i, word in enumerate(words_of(task))} | as_outputs
        # A first token that every symbol may attend to, for when the support lacks its own.
        tokens = [(target.end, SUPPORT_OUTPUT, 0, 0, len(task.support))]
        for index, pair in enumerate(task.support):
            for side, ids in (
                (SUPPORT_INPUT, [numbers[word] for word in pair.input]),
                (SUPPORT_OUTPUT, target.ids(pair.output)),
            ):
                tokens += [(id_, side, i, len(ids) - i, index) for i, id_ in enumerate(ids)]
        supports.append(tuple(zip(*tokens, strict=True)))
        queries += [[numbers[word] for word in query] for query in task.queries]
    support = Tokens(*(padded(f, _PADDING, WIDTH_STEP) for f in zip(*supports, strict=True)))
    task_of_query = torch.tensor([i for i, task in enumerate(tasks) for _ in task.queries])
    return RelationalBatch(support, padded(queries, _PADDING), task_of_query)


def words_of(task: Task) -> list[str]:
    """List a task's words as they first appear, which is how a batch numbers them."""
    inputs = (*(pair.input for pair in task.support), *task.queries)
    return list(dict.fromkeys(word for words in inputs for word in words))


def attention_masks(tokens: Tokens, support_symbol: Tensor) -> tuple[Tensor, Tensor]:
    """Make the masks of the heads within an example, and of those that follow a symbol."""
    order = torch.arange(tokens.symbol.shape[1], device=support_symbol.device)
    is_known = (tokens.side[:, None] != _ANSWER) | (order <= order[:, None])
    own_example = (tokens.example[:, None] == tokens.example[:, :, None]) & is_known
    same_symbol = support_symbol[:, None] == tokens.symbol[:, :, None]
    same_symbol[:, :, 0] = True
    return additive_mask(own_example[:, None]), additive_mask(same_symbol[:, None])
