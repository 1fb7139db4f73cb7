"""A condition: one row of a result, whether validation, a probe or a sweep's cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import MAX_OUTPUT_TOKENS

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
YES, IN_RANGE, PARTLY, NO, UNKNOWN = "yes", "in_range", "partly", "no", "unknown"
"""Whether training held a condition. docs/reference/mixtures.md defines them."""


class Design(Protocol):
    """How a condition's episodes are sampled, which only its task can read."""

    @property
    def longest_output(self) -> int:
        """That it allows a query, or 0 if it does not say."""

    def record(self) -> dict[str, Any]:
        """As results and checkpoints keep it."""


@dataclass(frozen=True, slots=True)
class Condition:
    experiment: str
    label: str
    design: Design | None = None
    """None where its episodes come from files."""
    decoder_cap: int | None = None
    expect: str | None = None
    """The verdict that was stated beforehand."""

    def cap_for(self, episodes: Sequence[Episode]) -> int:
        """The most tokens that an answer may have."""
        longest, where = max((len(q.output), e.where) for e in episodes for q in e.queries)
        if self.decoder_cap is None:
            possible = self.design.longest_output if self.design else 0
            return _CAP_MARGIN + max(longest, possible)
        if not longest <= self.decoder_cap <= MAX_DECODER_CAP:
            raise UserError(
                f"decoder_cap is {self.decoder_cap}, and {where} has a target of {longest} tokens. "
                f"Set it between {longest} and {MAX_DECODER_CAP}, or leave it out."
            )
        return self.decoder_cap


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
