"""What evaluation and training ask of a task, whether that is the colours or a `TaskFamily`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from mlc_lab.core.episodes import Episode, Vocabulary
from mlc_lab.core.learner import Answer
from mlc_lab.core.task import Condition, Sample, SamplingDesign, Source
from mlc_lab.tasks.colours.designs.design import DesignOptions
from mlc_lab.tasks.colours.designs.sampling import Drawing, Sampling

Definition: TypeAlias = Mapping[str, Any]
"""A probe or a sweep, as users write it."""


class Cells(NamedTuple):
    conditions: list[Condition]
    axis: Mapping[str, Any]
    """`about` and `training_range`, for the figure."""


class Family(ABC):
    name: str
    record: Mapping[str, Any]
    """What it adds to the identity of a result or a run. The colours add nothing."""
    controls: Mapping[str, Callable[[], Any]]
    """Its ideal learners and shortcuts, by their names in `--models`."""
    usual_controls: Sequence[str]
    """Those that the standard suite adds."""

    @property
    @abstractmethod
    def probe_names(self) -> Sequence[str]: ...

    @property
    @abstractmethod
    def sweep_names(self) -> Sequence[str]: ...

    @abstractmethod
    def ordinary(self, overrides: Sequence[DesignOptions] = ()) -> SamplingDesign: ...

    @abstractmethod
    def probe_conditions(
        self, probes: Sequence[str | Definition], overrides: Sequence[DesignOptions] = ()
    ) -> list[Condition]: ...

    @abstractmethod
    def sweep_cells(
        self,
        name: str,
        overrides: Sequence[DesignOptions] = (),
        definition: Definition | None = None,
        max_len: int | None = None,
    ) -> Cells: ...

    @abstractmethod
    def draw(
        self,
        conditions: Sequence[Condition],
        episodes: int,
        seed: int,
        drawing: Drawing,
        vocabulary: Vocabulary,
    ) -> dict[Condition, Sample]:
        """The first episodes of each condition, to test on."""

    @abstractmethod
    def source(self, name: str, design: SamplingDesign, split: str, sampling: Sampling) -> Source:
        """Episodes to train on, from streams that no test uses."""

    @abstractmethod
    def vocabulary_for(self, designs: Iterable[SamplingDesign]) -> Vocabulary:
        """The tokens that a new network needs, to train on these."""

    @abstractmethod
    def determined(self, episode: Episode) -> list[bool | None]:
        """For each query, whether the support settles it. None is unknown."""

    @abstractmethod
    def analyse(self, episode: Episode, answers: Sequence[Answer]) -> list[dict[str, object]]:
        """For each query, the columns of `predictions.csv` that only the task can fill."""

    def columns(self, episodes: Iterable[Episode]) -> dict[str, str]:
        """Those that `analyse` adds to the usual ones, with their types in pandas."""
        return {}
