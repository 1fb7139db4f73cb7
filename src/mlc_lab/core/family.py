"""What a task needs, to be trained on and tested. docs/reference/tasks.md describes it."""

from random import Random
from typing import Any, Protocol

from mlc_lab.core.episodes import Episode


class TaskFamily(Protocol):
    """Only `sample` is required.

    Optional attributes: `sweeps`, `probes`, `training_ranges`, `vocabulary`, `ideal`, `shortcuts`.
    Optional methods of an episode and one of its queries: `measures`, `determined`, `steps`, and,
    with a wrong answer too, `error_type`.
    """

    def sample(self, rng: Random, /, *args: Any, **parameters: Any) -> Episode:
        """An episode that depends on `rng` and the parameters alone. Each has a default."""
        ...
