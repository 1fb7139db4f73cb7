"""What a task gives: conditions to test, and endless supplies of episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, Protocol

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Episode

# What a task needs, to be trained on and tested. docs/reference/tasks.md describes it.


class TaskFamily(Protocol):
    """A task as a user writes it. Only `sample` is required.

    Optional attributes: `sweeps`, `probes`, `training_ranges`, `vocabulary`, `ideal`, `shortcuts`.
    Optional methods of an episode and one of its queries: `measures`, `determined`, `steps`, and,
    with a wrong answer too, `error_type`.
    """

    def sample(self, rng: Random, /, *args: Any, **parameters: Any) -> Episode:
        """Draw an episode from `rng` and the parameters alone. Each parameter has a default."""
        ...


# A condition: one row of a result, whether validation, a probe or a sweep's cell.

_CAP_MARGIN = 2
MAX_DECODER_CAP = MAX_OUTPUT_TOKENS + _CAP_MARGIN


VALIDATION, BATTERY, CONSISTENCY, HUMAN = _NOT_SWEEPS = (
    "validation",
    "battery",
    "consistency",
    "human",
)
MECHANISM = "mechanism"
"""The names of experiments. A sweep's is its own."""
STANDARD_TESTS = "standard_tests"
"""A key of the design: by experiment and condition, the parameters that a task declares."""
IN_DISTRIBUTION = "in_distribution"
"""The probe of a fixed split: pairs like those of training."""
LONGER, DEEPER, NEW_COMBINATION, NEW_ROLE = "longer", "deeper", "new_combination", "new_role"
"""The columns that say what is new in an item of a fixed split."""
CASE, CLUSTER, SEMANTIC_MATCH = "case", "template_cluster", "semantic_match"
"""The further columns of a fixed split. Items that share a template are one unit in an interval."""
YES, IN_RANGE, PARTLY, NO, UNKNOWN = "yes", "in_range", "partly", "no", "unknown"
"""Whether training held a condition. docs/reference/mixtures.md defines them."""


class SamplingDesign(Protocol):
    """How a condition's episodes are sampled, which only its task can read."""

    @property
    def longest_output(self) -> int:
        """Give the longest output that it allows a query, or 0 if it does not say."""

    def record(self) -> dict[str, Any]:
        """Give the design as results and checkpoints keep it."""


@dataclass(frozen=True, slots=True)
class Condition:
    experiment: str
    label: str
    design: SamplingDesign | None = None
    """None where its episodes come from files."""
    decoder_cap: int | None = None
    expect: str | None = None
    """The verdict that was stated beforehand."""

    def cap_for(self, episodes: Sequence[Episode]) -> int:
        """Give the most tokens that an answer to these episodes may have."""
        longest, where = max((len(q.output), e.where) for e in episodes for q in e.queries)
        if self.decoder_cap is None:
            possible = self.design.longest_output if self.design else 0
            return _CAP_MARGIN + max(longest, possible)
        if type(cap := self.decoder_cap) is not int or not longest <= cap <= MAX_DECODER_CAP:
            raise UserError(
                f"decoder_cap is {cap!r}, and {where} has a target of {longest} tokens. "
                f"Give a whole number between {longest} and {MAX_DECODER_CAP}, or leave it out."
            )
        return cap


class Sample(NamedTuple):
    episodes: list[Episode]
    record: dict[str, Any]
    """How they were drawn, for `run.json`."""


def check_name(name: str) -> None:
    if not name or name != name.strip() or not name.isprintable() or len(name) > 100:
        raise UserError(
            f"{name!r} cannot be a name. Give up to 100 printable characters, without spaces "
            "at the ends."
        )


def check_sweep_name(name: str) -> None:
    check_name(name)
    if name in _NOT_SWEEPS:
        raise UserError(f"{name!r} is the name of another experiment. Rename the sweep.")


# Endless supplies of episodes, in which each depends on the seed and its position alone.


class Longest(NamedTuple):
    """The most tokens on each side of a pair."""

    input: int
    output: int


class Source(Protocol):
    @property
    def longest(self) -> Longest | None:
        """Give the limits on pairs that training adds. None if every episode is designed."""

    @property
    def has_designed(self) -> bool: ...

    def at(self, seed: int, position: int) -> Episode: ...

    def anywhere(self, rng: Random) -> Episode: ...


class Stored:
    """A source that cycles through fixed episodes, in a new order on each lap."""

    def __init__(
        self, episodes: Sequence[Episode], longest: Longest | None = None, has_designed: bool = True
    ) -> None:
        self.episodes, self.longest, self.has_designed = episodes, longest, has_designed
        # Only the latest lap's order is kept, since positions are asked for in order.
        self._orders: dict[tuple[int, int], list[int]] = {}

    def at(self, seed: int, position: int) -> Episode:
        count = len(self.episodes)
        lap, index = divmod(position, count)
        if (seed, lap) not in self._orders:
            self._orders = {(seed, lap): stream(seed, "lap", lap).sample(range(count), count)}
        return self.episodes[self._orders[seed, lap][index]]

    def anywhere(self, rng: Random) -> Episode:
        return self.episodes[rng.randrange(len(self.episodes))]
