"""Compositional support: training shows each slot with every value that the test gives it."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from mlc_lab.base.errors import UserError
from mlc_lab.studies.support.arguments import as_latents, as_tolerance, search_tree, slot_values
from mlc_lab.studies.support.verdicts import Unseen, Verdict


def check_compositional_support(
    train: Tensor | ArrayLike, test: Tensor | ArrayLike, *, tolerance: float = 1e-6
) -> Verdict[Unseen]:
    """Whether every value that a slot takes in `test` is one that it takes in `train`.

    Both have the shape (points, slots, latents of a slot). A value counts as seen if one training
    point is within `tolerance` of it in every latent of that slot. Samples of continuous latents
    never coincide, so for those, give the distance over which you trust a model to interpolate.

    >>> check_compositional_support([[[0], [1]], [[1], [0]]], [[[1], [1]], [[0], [3]]])
    Compositional support fails (a value is seen if training comes within 1e-06 in every latent).
      Slot 0: 0 of 2 values fail.
      Slot 1: 1 of 2 values fail.
        (3) is 2 from the nearest training value
    """
    seen, asked = as_latents(train, "train"), as_latents(test, "test")
    tolerance = as_tolerance(tolerance, "tolerance")
    if seen.shape[1:] != asked.shape[1:]:
        raise UserError(
            f"`train` has the shape {tuple(seen.shape)} and `test` {tuple(asked.shape)}. "
            "Give both the same slots and latents; only the number of points may differ."
        )
    counts, failures = [], []
    for slot in range(seen.shape[1]):
        known, values = (np.unique(slot_values(z, slot), axis=0) for z in (seen, asked))
        distances, _ = search_tree(known).query(values, p=np.inf)
        counts.append(len(values))
        failures += [
            Unseen(slot, tuple(values[index].tolist()), float(distances[index]))
            for index in np.argsort(-distances, kind="stable")
            if distances[index] > tolerance
        ]
    return Verdict(
        condition="Compositional support",
        standard=f"a value is seen if training comes within {tolerance:g} in every latent",
        tolerance=tolerance,
        values=tuple(counts),
        examined=tuple(counts),
        failures=tuple(failures),
    )
