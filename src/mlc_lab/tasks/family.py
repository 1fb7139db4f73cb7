"""What evaluation and training ask of a task, and the changes that apply to any task."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import cached
from mlc_lab.core.episodes import ORIGINAL, Episode, Example, Vocabulary
from mlc_lab.core.learner import Answer
from mlc_lab.core.task import Condition, Sample, SamplingDesign, Source
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.conditions import DesignOptions
from mlc_lab.tasks.colours.datasets_grammar import VALIDATION_EPISODES
from mlc_lab.tasks.colours.drawing import Drawing, Sampling
from mlc_lab.tasks.colours.wide_prior import WidePrior
from mlc_lab.tasks.episode_files import format_line

# Changes to an episode that must not change its answers. These two apply to any task.

QUERY, TOKENS_BACK, PART, TEMPLATE = "original_query", "colours_back", "part", "template"
"""Tags: the index of the original query; how to map an answer back; which argument this is; and
how the arguments' outputs make up the whole, where no grammar says so.
"""
STEPS = "steps"
"""The column of a query's parse, where its episode has no grammar."""


class Original(NamedTuple):
    """An episode, and what a change may use."""

    episode: Episode
    vocabulary: Vocabulary
    rng: Random
    determined: Callable[[Episode], list[bool | None]]


Change: TypeAlias = Callable[[Original], Episode | None]
"""Gives a variant of the episode, or None where the change does not apply."""


def asking(
    changed: Episode,
    original: Episode,
    queries: Iterable[tuple[int, Example]],
    back: Mapping[str, str] | None = None,
) -> Episode | None:
    """Give `changed` these queries, each tagged with the index of the one that it stands for."""
    pairs = list(queries)
    shared = {ORIGINAL: original.id} | ({TOKENS_BACK: json.dumps(back)} if back else {})
    tags = tuple({**shared, QUERY: str(index)} for index, _ in pairs)
    return replace(changed, queries=tuple(q for _, q in pairs), tags=tags) if pairs else None


def with_support(original: Original, support: tuple[Example, ...]) -> Episode | None:
    """Swap the support, and keep the queries that both supports determine."""
    episode = original.episode
    changed = replace(episode, support=support)
    both = zip(original.determined(episode), original.determined(changed), strict=True)
    kept = [(i, episode.queries[i]) for i, verdicts in enumerate(both) if all(verdicts)]
    return asking(changed, episode, kept)


def reorder(original: Original) -> Episode | None:
    episode = original.episode
    support = tuple(original.rng.sample(episode.support, len(episode.support)))
    return asking(replace(episode, support=support), episode, enumerate(episode.queries))


def remove(original: Original) -> Episode | None:
    if not (support := original.episode.support):
        return None
    at = original.rng.randrange(len(support))
    return with_support(original, support[:at] + support[at + 1 :])


class Twin(NamedTuple):
    """An episode that differs in one word or its meaning, and whose pairs keep their lengths."""

    episode: Episode
    word: str


TwinMaker: TypeAlias = Callable[[Episode, Vocabulary, Random], Twin | None]
"""Gives a twin in a network's tokens, if there is one in which an answer moves."""


# What evaluation and training ask of a task, whether that is the colours or a `TaskFamily`.

_T = TypeVar("_T")
Definition: TypeAlias = Mapping[str, Any]
"""A probe or a sweep, as users write it."""


class Cells(NamedTuple):
    conditions: list[Condition]
    axis: Mapping[str, Any]
    """`about` and `training_range`, for the figure."""


class Family(ABC):
    """A task. The methods that are not abstract do nothing, or refuse what the task lacks."""

    name: str
    record: Mapping[str, Any]
    """What it adds to the identity of a result or a run. The colours add nothing."""
    controls: Mapping[str, Callable[[], Any]]
    """Its ideal learners and shortcuts, by their names in `--models`."""
    usual_controls: Sequence[str]
    """The controls that the standard suite adds."""
    benchmark: str | None = None
    """The dataset that holds its fixed episodes for training and testing. Without one, both are
    drawn.
    """
    further_tests: Collection[str] = ()
    """The experiments that the standard suite runs besides validation, probes and sweeps."""
    changes: Mapping[str, Change] = MappingProxyType({"reorder": reorder, "remove": remove})
    twins: Mapping[str, TwinMaker] = MappingProxyType({})
    cache_key: str | None = None
    """What its controls and verdicts depend on besides our code. None turns caching off."""
    has_supports = True
    """False for a fixed split, whose learners learn from its training pairs."""
    test_episodes = VALIDATION_EPISODES
    """How many of each case validation draws by default."""
    held_out_name = "dev episodes"
    primitives: frozenset[str] | None = None
    """The output tokens that carry content, unlike brackets or roles. None means all."""
    parameters: Collection[str] = ()
    """The names that `params` may set. If empty, the task itself checks the names."""
    has_arbitrary_names = False
    """Whether other words and output tokens leave an episode's meaning as it is."""
    is_cheap_to_share = False
    """Whether other processes can use it without running a user's code again."""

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

    def cell(
        self, name: str, value: str, overrides: Sequence[DesignOptions], own: Definition | None
    ) -> Condition:
        """Give one cell of a sweep, which may lie past its usual end."""
        last = self.end_for(name, value, own)
        cells = {c.label: c for c in self.sweep_cells(name, overrides, own, last).conditions}
        if value not in cells:
            raise UserError(f"The sweep {name!r} has no cell {value!r}. It has {', '.join(cells)}.")
        return cells[value]

    def end_for(self, name: str, value: str, own: Definition | None) -> int | None:
        """Give the `max_len` that takes in a cell past the sweep's usual end."""
        return None

    def widened(self, prior: WidePrior, overrides: Sequence[DesignOptions]) -> SamplingDesign:
        raise self.lacks("prior")

    def lacks(self, what: str) -> UserError:
        return UserError(f"{what} is for the colours, and not for the task {self.name}. Drop it.")

    def refuse_options(self, overrides: Sequence[DesignOptions], *but: str) -> None:
        for layer in overrides:
            if keys := layer.model_dump(exclude_defaults=True).keys() - {"decoder_cap", *but}:
                raise self.lacks(f"The option {min(keys)!r}")

    def refuse_drawing(self, drawing: Drawing) -> None:
        if replace(drawing, overrides=None) != Drawing():
            raise self.lacks("Each of --sampler, --exclude and --training-data")

    def count_drawn(self, condition: Condition, episodes: int) -> int:
        """Tell how many episodes `draw` gives when it is asked for so many."""
        return episodes

    def remembered(
        self, what: object, episodes: Sequence[Episode], compute: Callable[[], _T]
    ) -> _T:
        """Compute what follows from these episodes alone, or take it from the machine's cache."""
        if self.cache_key is None or not episodes:
            return compute()
        lines = hashlib.sha256("".join(format_line(e.condition, e) for e in episodes).encode())
        return cached((self.cache_key, what, lines.hexdigest()), compute)

    def units(self, episodes: Sequence[Episode]) -> list[int]:
        """Number the episodes. Those that are not independent get the same number."""
        return [*range(len(episodes))]

    def whole_test(self) -> list[Episode]:
        """Give all of a fixed test set, which a file of answers may cover though few are asked."""
        return []

    def stored_episodes(self) -> list[Episode]:
        """Give all of a fixed training set, so that a checkpoint can tell what it has seen."""
        return []

    def reply_tokens(self) -> int | None:
        """Give the tokens that a language model needs for an answer, if the usual are too few."""
        return None

    def tree(self, episode: Episode, pair: Example) -> Node[Any] | None:
        """Give the true parse of one of the episode's pairs, if it is known."""
        return episode.parse_of(pair)

    def check_can_draw(
        self, conditions: Sequence[Condition], episodes: int, sampling: Sampling, knows_names: bool
    ) -> None:
        """Refuse early what cannot be drawn. `knows_names` says that the vocabulary is final."""
        return

    def describe(
        self, samples: Mapping[Condition, Sample], drawing: Drawing, vocabulary: Vocabulary
    ) -> tuple[dict[str, Any], list[dict[str, object]]]:
        """Give what `run.json` says of how these were drawn, and the rows of `measures.csv`."""
        return {}, []

    def check_fits_a_file(self, episode: Episode) -> None:
        """Raise if a dataset's text file would lose something of one of its episodes."""
        return

    def ideal_for(self, episode: Episode) -> str | None:
        """Name the control that does as well on it as its support allows."""
        return "ideal" if "ideal" in self.controls else None

    @abstractmethod
    def draw(
        self,
        conditions: Sequence[Condition],
        episodes: int,
        seed: int,
        drawing: Drawing,
        vocabulary: Vocabulary,
    ) -> dict[Condition, Sample]:
        """Draw the first episodes of each condition, to test on."""

    @abstractmethod
    def source(self, name: str, design: SamplingDesign, split: str, sampling: Sampling) -> Source:
        """Give episodes to train on, from streams that no test uses."""

    @abstractmethod
    def vocabulary_for(self, designs: Iterable[SamplingDesign]) -> Vocabulary:
        """Give the tokens that a new network needs to train on these designs."""

    @abstractmethod
    def determined(self, episode: Episode) -> list[bool | None]:
        """Tell for each query whether the support settles it. None is unknown."""

    @abstractmethod
    def analyse(self, episode: Episode, answers: Sequence[Answer]) -> list[dict[str, object]]:
        """Give for each query the columns of `predictions.csv` that only the task can fill."""

    def columns(self, episodes: Iterable[Episode]) -> dict[str, str]:
        """Give the columns that `analyse` adds to the usual ones, with their types in pandas."""
        return {}
