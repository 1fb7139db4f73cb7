"""String and tree kernels, each as counts of features whose dot product is the kernel."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import combinations, count
from math import comb
from typing import Any

import numpy as np
from scipy import sparse

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import Words
from mlc_lab.tasks.pairs.item_trees import Tree

_LONGEST_SUBSEQUENCE = 4
_MOST_FEATURES = 30_000_000
_MOST_FRAGMENTS_AT_A_NODE = 200_000
_MOST_WORDS = 50_000  # Four words must fit one 64-bit key.
_TOO_MANY = "Use the Levenshtein similarity."


def subsequence_features(inputs: Sequence[Words]) -> Any:
    """How often each gapped subsequence of one to four words occurs in each input."""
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


def subset_tree_features(trees: Sequence[Tree]) -> Any:
    """Collins & Duffy's fragments: a production, each of whose children may be expanded."""
    return _fragment_features(trees, keeps_places=True)


def partial_tree_features(trees: Sequence[Tree]) -> Any:
    """Moschitti's fragments: a label, above fragments of any subsequence of its children."""
    return _fragment_features(trees, keeps_places=False)


def _fragment_features(trees: Sequence[Tree], *, keeps_places: bool) -> Any:
    ids: dict[tuple[object, ...], int] = defaultdict(count().__next__)
    left_out = (None,) if keeps_places else ()

    @cache
    def rooted_at(node: Tree) -> Counter[int]:
        fragments = Counter[tuple[object, ...]]({(node.label,): 1})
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

    def anywhere_in(node: Tree) -> Counter[int]:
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
    """Gives some rows of the matrix, so that the whole of it is never in memory."""
    if normalised:
        features = sparse.diags_array(features.power(2).sum(1) ** -0.5) @ features
    transposed = features.T.tocsr()
    return lambda rows: (features[rows] @ transposed).toarray()
