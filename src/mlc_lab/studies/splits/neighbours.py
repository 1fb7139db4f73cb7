"""Each training pair's most similar others, and drawing one of them."""

import hashlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, Literal

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from pydantic import Field
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from tqdm import trange

from mlc_lab.base import atomic
from mlc_lab.base.settings import Settings, unrecorded_default
from mlc_lab.core.examples import Example
from mlc_lab.studies.splits import kernels
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit

_CELLS_AT_ONCE = 4_000_000
_Tables = tuple[NDArray[np.int32], NDArray[np.float32]]
Similarity = Callable[[slice], Any]
"""From some rows to their similarities with all the pairs."""


class MAMLConfig(Settings):
    similarity: Literal["uniform", "levenshtein", "string", "tree"] = "levenshtein"
    inner_rate: float = Field(default=1e-3, ge=0)
    inner_loss: Literal["per_token", "per_pair"] = unrecorded_default("per_token")
    """Conklin et al.'s is per pair: summed over a pair's tokens. It sets the unit of the rate."""
    neighbours: int = Field(default=100, ge=1, le=10_000)
    temperature: float = Field(default=1.0, gt=0)
    uniform_share: float = Field(default=0.5, ge=0, le=1)


class Neighbours:
    def __init__(
        self, split: FixedSplit, config: MAMLConfig, cache: Path, made: Similarity | None = None
    ) -> None:
        """`made` is the similarity of this split and config, if the caller has it already."""
        self._train, self._config = split.train, config
        self._pairs = list(dict.fromkeys(split.train))
        self._row = {pair: row for row, pair in enumerate(self._pairs)}
        is_uniform = config.similarity == "uniform"
        self._nearest = None if is_uniform else self._cached(split, cache, made)

    def __call__(self, pair: Example, rng: Random) -> Example:
        if self._nearest is not None and rng.random() >= self._config.uniform_share:
            others, scores = (table[self._row[pair]] for table in self._nearest)
            if np.isfinite(best := scores.max()):
                weights = np.exp((scores - best) / self._config.temperature)
                return self._pairs[int(rng.choices(others, weights.tolist())[0])]
        return rng.choice(self._train)

    def _cached(self, split: FixedSplit, cache: Path, made: Similarity | None) -> _Tables:
        kind, count = self._config.similarity, self._config.neighbours
        digest = hashlib.sha256(repr((split.language, self._pairs)).encode()).hexdigest()
        path = cache / f"{kind}_{count}_{digest[:16]}.npz"
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f".{path.stem}.lock"):
            if not path.exists():
                content = io.BytesIO()
                np.savez(content, *nearest(self._pairs, made or similarity(kind, split), count))
                atomic.write_bytes(path, content.getvalue())
        with np.load(path) as stored:
            return stored["arr_0"], stored["arr_1"]


def similarity(kind: str, split: FixedSplit) -> Similarity:
    """Among the distinct training pairs."""
    pairs = list(dict.fromkeys(split.train))
    inputs = [pair.input for pair in pairs]
    if kind == "string":
        return kernels.kernel(kernels.subsequence_features(inputs), normalised=True)
    if kind == "tree":
        trees, is_scan = list(map(split.tree, pairs)), split.language == "scan"
        features = kernels.subset_tree_features if is_scan else kernels.partial_tree_features
        return kernels.kernel(features(trees), normalised=not is_scan)
    ids = {word: index for index, word in enumerate(split.vocabulary.words)}
    rows = [[ids[word] for word in words] for words in inputs]
    return lambda some: (
        -process.cdist(rows[some], rows, scorer=Levenshtein.distance, dtype=np.int32)
    )


def nearest(pairs: Sequence[Example], scores_of: Similarity, count: int) -> _Tables:
    """For each pair, the best others and their scores. One with the same input scores -inf."""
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
