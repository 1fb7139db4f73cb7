"""What an analysis of activations is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlc_lab.mechanism.estimates import ALL, half_of
from mlc_lab.mechanism.passes import Batch, in_batches
from mlc_lab.mechanism.tokens import Case
from mlc_lab.models.architecture import Architecture


@dataclass(frozen=True)
class Subject:
    network: Architecture
    untrained: Architecture
    cases: Sequence[Case]
    seed: int
    batch_size: int

    def half(self, half: str) -> list[Case]:
        return [case for case in self.cases if half in (ALL, half_of(case.episode_index))]

    def batches(self, network: Architecture, cases: Sequence[Case]) -> Iterator[Batch]:
        return (Batch(network, rows) for rows in in_batches(cases, self.batch_size))
