"""Running a batch in groups of similar length: the same loss, with less padding.

Sorting whole batches by length saves as much, but each step then sees one length alone, which
changes what the network learns.
"""

from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mlc_lab.core.episodes import Episode
from mlc_lab.training.objectives import NextTokenLoss, Objective, Supervised, Turn


class InLengthGroups(Objective):
    def __init__(self, supervised: NextTokenLoss, groups: int) -> None:
        self._supervised, self._groups = supervised, groups

    def prepare(self, episodes: Sequence[Episode], turn: Turn) -> list[Supervised]:
        ordered = sorted(episodes, key=_steps)
        cuts = least_padding([*map(_steps, ordered)], self._groups)
        groups = [self._supervised.prepare(ordered[a:b], turn) for a, b in pairwise(cuts)]
        tokens = sum(group.tokens_per_process for group in groups)
        return [group._replace(tokens_per_process=tokens) for group in groups]

    def loss(self, network: Any, prepared: list[Supervised]) -> Float[Tensor, ""]:
        return torch.stack([self._supervised.loss(network, group) for group in prepared]).sum()


def least_padding(lengths: Sequence[int], groups: int) -> tuple[int, ...]:
    """Where to cut lengths that are in ascending order.

    >>> least_padding([1, 2, 2, 9, 10], 2), least_padding([3, 3], 2)
    ((0, 3, 5), (0, 2))
    """
    rises = [at for at in range(1, len(lengths)) if lengths[at] > lengths[at - 1]]
    ways = ((0, *cuts, len(lengths)) for cuts in combinations(rises, min(groups - 1, len(rises))))
    return min(ways, key=lambda cuts: sum((b - a) * lengths[b - 1] for a, b in pairwise(cuts)))


def _steps(episode: Episode) -> int:
    return max(len(query.output) for query in episode.queries) + 1
