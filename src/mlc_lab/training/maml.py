"""Similarity-driven meta-learning (Conklin et al., 2021), with exact second derivatives."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import combinations, count
from math import comb, exp
from random import Random
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from pydantic import Field
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from scipy import sparse
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import trange

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings
from mlc_lab.base.store import cached
from mlc_lab.core.episodes import Episode, Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit
from mlc_lab.training.objectives import Objective, Turn

# The loss

Pairing: TypeAlias = Callable[
    [Sequence[Episode], Turn], tuple[Sequence[Episode], Sequence[Episode]]
]
"""Gives the episodes for the inner step, and the episodes of their neighbours."""


class Batches(NamedTuple):
    members: Any
    neighbours: Any
    inner_rate: float
    """The size of the inner step, for a loss that is a mean over tokens."""


class MetaLoss(Objective):
    """The loss on a batch, plus that on its neighbours after one SGD step on the batch."""

    def __init__(
        self, supervised: Objective, pairing: Pairing, inner_rate: float, *, per_pair: bool = False
    ) -> None:
        self._supervised, self._pairing = supervised, pairing
        self._inner_rate, self._per_pair = inner_rate, per_pair
        self.is_second_order = bool(inner_rate)

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> Batches:
        own, near = self._pairing(episodes, turn)
        members, neighbours = (self._supervised.prepare(group, turn) for group in (own, near))
        tokens = fmean(len(query.output) + 1 for episode in own for query in episode.queries)
        return Batches(members, neighbours, self._inner_rate * (tokens if self._per_pair else 1))

    def loss(self, network: nn.Module, prepared: Batches) -> Float[Tensor, ""]:
        loss_of = self._supervised.loss
        if not self.is_second_order:
            return loss_of(network, prepared.members) + loss_of(network, prepared.neighbours)
        weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        # Only this pass is differentiated twice, so the other may use the fused kernels.
        with _twice_differentiable():
            before = loss_of(network, prepared.members)
            gradients = torch.autograd.grad(
                before, list(weights.values()), create_graph=True, materialize_grads=True
            )
        stepped = {
            name: weight - prepared.inner_rate * gradient
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        after = loss_of(lambda *x: functional_call(network, stepped, x), prepared.neighbours)
        return before + after


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Turn off the fused attention and LSTM kernels, which lack a second derivative."""
    backends: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cudnn
    were_enabled = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        for backend, was_enabled in zip(backends, were_enabled, strict=True):
            backend.enabled = was_enabled


# Neighbours within an episode


class MetaOptions(Settings):
    inner_rate: float = Field(default=1e-3, ge=0)
    temperature: float = Field(default=1.0, gt=0)


def within_episodes(
    temperature: float, seed: int, episodes: Sequence[Episode], turn: Turn
) -> tuple[list[Episode], list[Episode]]:
    """Take half of each episode's queries for the inner step, and neighbours from the rest."""
    rng = stream(seed, "neighbours", turn.step, 0)

    def near(query: Example, others: Sequence[Example]) -> Example:
        distances = [Levenshtein.distance(query.input, other.input) for other in others]
        return rng.choices(others, [exp((min(distances) - d) / temperature) for d in distances])[0]

    members, neighbours = [], []
    for episode in episodes:
        own, others = episode.queries[::2], episode.queries[1::2] or episode.queries
        members.append(replace(episode, queries=own, tags=()))
        neighbours.append(replace(episode, queries=tuple(near(q, others) for q in own), tags=()))
    return members, neighbours


# String and tree kernels, each as counts of features whose dot product is the kernel.

_LONGEST_SUBSEQUENCE = 4
_MOST_FEATURES = 30_000_000
_MOST_FRAGMENTS_AT_A_NODE = 200_000
_MOST_WORDS = 50_000  # Four words must fit one 64-bit key.
_TOO_MANY = "Use the Levenshtein similarity."


def subsequence_features(inputs: Sequence[Words]) -> Any:
    """Count how often each gapped subsequence of one to four words occurs in each input."""
    ids = {word: i for i, word in enumerate(sorted({w for words in inputs for w in words}), 1)}
    sizes = range(1, _LONGEST_SUBSEQUENCE + 1)
    total = sum(comb(len(words), size) for words in inputs for size in sizes)
    if total > _MOST_FEATURES or len(ids) > _MOST_WORDS:
        raise UserError(
            f"The inputs have {total:,} subsequences of {len(ids):,} words, and the string kernel "
            f"takes {_MOST_FEATURES:,} of {_MOST_WORDS:,}. {_TOO_MANY}"
        )
    by_length = defaultdict(list)
    for row, words in enumerate(inputs):
        by_length[len(words)].append(row)
    rows, keys = [], []
    for length, members in by_length.items():
        table = np.array([[ids[word] for word in inputs[row]] for row in members])
        for size in sizes[:length]:
            places = np.array(list(combinations(range(length), size)))
            keys.append((table[:, places] @ (len(ids) + 1) ** np.arange(size)).ravel())
            rows.append(np.repeat(np.array(members, dtype=np.int32), len(places)))
    _, columns = np.unique(np.concatenate(keys), return_inverse=True)
    return sparse.csr_array((np.ones(len(columns), np.float32), (np.concatenate(rows), columns)))


def tree_features(trees: Sequence[Node[str]], *, keeps_places: bool) -> Any:
    """Count each tree's fragments.

    With `keeps_places` they are Collins & Duffy's: a production, each of whose children may be
    expanded. Without, they are Moschitti's: a label, above fragments of any subsequence of its
    children.
    """
    ids: dict[tuple[object, ...], int] = defaultdict(count().__next__)
    left_out = (None,) if keeps_places else ()

    @cache
    def rooted_at(node: Node[str]) -> Counter[int]:
        fragments = Counter[tuple[object, ...]]({(node.rule,): 1})
        for child in node.children:
            choices = [(left_out, 1), *(((f,), n) for f, n in rooted_at(child).items())]
            if (
                len(fragments) * len(choices) > _MOST_FRAGMENTS_AT_A_NODE
                or len(ids) > _MOST_FEATURES / 5
            ):
                raise UserError(f"The trees have too many fragments for the kernel. {_TOO_MANY}")
            grown = Counter[tuple[object, ...]]()
            for start, ways in fragments.items():
                for more, more_ways in choices:
                    grown[start + more] += ways * more_ways
            fragments = grown
        return Counter({ids[fragment]: ways for fragment, ways in fragments.items()})

    def anywhere_in(node: Node[str]) -> Counter[int]:
        return sum(map(anywhere_in, node.children), rooted_at(node))

    return _as_matrix(map(anywhere_in, trees))


def _as_matrix(rows: Iterable[Counter[int]]) -> Any:
    values, columns, ends = [], [], [0]
    for row in rows:
        values.append(np.fromiter(row.values(), np.float32))
        columns.append(np.fromiter(row, np.int32))
        ends.append(ends[-1] + len(row))
    return sparse.csr_array((np.concatenate(values), np.concatenate(columns), ends))


def kernel(features: Any, *, normalised: bool) -> Callable[[slice], Any]:
    """Make a function that gives some rows of the kernel's matrix, which is never held whole."""
    if normalised:
        features = sparse.diags_array(features.power(2).sum(1) ** -0.5) @ features
    transposed = features.T.tocsr()
    return lambda rows: (features[rows] @ transposed).toarray()


# A training pair's neighbours in a fixed split

_CELLS_AT_ONCE = 4_000_000
_Tables = tuple[NDArray[np.int32], NDArray[np.float32]]
Similarity = Callable[[slice], Any]
"""A function from some rows to their similarities with all the pairs."""


class MAMLConfig(Settings):
    similarity: Literal["uniform", "levenshtein", "string", "tree"] = "levenshtein"
    inner_rate: float = Field(default=1e-3, ge=0)
    inner_loss: Literal["per_token", "per_pair"] = "per_token"
    """Conklin et al.'s is per pair: summed over a pair's tokens. It sets the unit of the rate."""
    neighbours: int = Field(default=100, ge=1, le=10_000)
    temperature: float = Field(default=1.0, ge=1e-30)  # The scores are in float32.
    uniform_share: float = Field(default=0.5, ge=0, le=1)


class Neighbours:
    def __init__(self, split: FixedSplit, config: MAMLConfig) -> None:
        self._train, self._config = split.train, config
        pairs = self._pairs = list(dict.fromkeys(split.train))
        self._row = {pair: row for row, pair in enumerate(pairs)}
        kind, count = config.similarity, config.neighbours
        self._nearest = None
        if kind != "uniform":
            key = "neighbours", kind, count, split.language, pairs
            self._nearest = cached(key, lambda: nearest(pairs, similarity(kind, split), count))

    def pairing(
        self, seed: int, episodes: Sequence[Episode], turn: Turn
    ) -> tuple[Sequence[Episode], list[Episode]]:
        rng = stream(seed, "neighbours", turn.step)
        near = [replace(e, queries=tuple(self(q, rng) for q in e.queries)) for e in episodes]
        return episodes, near

    def __call__(self, pair: Example, rng: Random) -> Example:
        if self._nearest is not None and rng.random() >= self._config.uniform_share:
            others, scores = (table[self._row[pair]] for table in self._nearest)
            if np.isfinite(best := scores.max()):
                weights = np.exp((scores - best) / self._config.temperature)
                return self._pairs[int(rng.choices(others, weights.tolist())[0])]
        return rng.choice(self._train)


def similarity(kind: str, split: FixedSplit) -> Similarity:
    """Make the function that gives the similarities among the distinct training pairs."""
    pairs = list(dict.fromkeys(split.train))
    inputs = [pair.input for pair in pairs]
    if kind == "string":
        return kernel(subsequence_features(inputs), normalised=True)
    if kind == "tree":
        trees, is_scan = [*filter(None, map(split.tree, pairs))], split.language == "scan"
        assert len(trees) == len(pairs)
        return kernel(tree_features(trees, keeps_places=is_scan), normalised=not is_scan)
    ids = {word: index for index, word in enumerate(split.vocabulary.words)}
    rows = [[ids[word] for word in words] for words in inputs]
    return lambda some: (
        -process.cdist(rows[some], rows, scorer=Levenshtein.distance, dtype=np.int32)
    )


def nearest(pairs: Sequence[Example], scores_of: Similarity, count: int) -> _Tables:
    """Find each pair's nearest others and their scores. One with the same input scores -inf."""
    total, rng = len(pairs), np.random.default_rng(0)
    count, size = min(count, total), max(1, _CELLS_AT_ONCE // total)
    ids = {pair.input: index for index, pair in enumerate(pairs)}
    inputs = np.array([ids[pair.input] for pair in pairs])
    others, scores = np.empty((total, count), np.int32), np.empty((total, count), np.float32)
    for start in trange(0, total, size, desc="Neighbours", leave=False, disable=None):
        rows = slice(start, start + size)
        block = scores_of(rows).astype(np.float32)
        block[inputs[rows, None] == inputs] = -np.inf
        # Ties are many, and the order of the file must not decide them.
        jittered = block + 1e-9 * rng.random(block.shape)
        others[rows] = np.argpartition(jittered, -count)[:, -count:]
        scores[rows] = np.take_along_axis(block, others[rows], axis=1)
    return others, scores
