"""A condition: one row of a result, whether validation, a probe or a sweep's cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlc_lab.base.errors import UserError
from mlc_lab.data.datasets_grammar import Parameters
from mlc_lab.data.episodes import Episode
from mlc_lab.designs.entries import Planting
from mlc_lab.designs.wide_prior import WidePrior
from mlc_lab.grammar.examples import MAX_OUTPUT_TOKENS

_CAP_MARGIN = 2
MAX_DECODER_CAP = MAX_OUTPUT_TOKENS + _CAP_MARGIN
_PLAIN_OPTIONS = ("mode", "depth", "host_arity", "only_bare", "hold_out_bare", "demonstrations")


@dataclass(frozen=True, slots=True)
class Design:
    """How a condition's episodes are sampled."""

    support: Parameters
    query: Parameters
    planting: Planting | None = None
    is_paired: bool = False
    """The conditions of its experiment draw their grammars and supports from one stream."""
    peers: tuple[Parameters, ...] = ()
    """The query constraints of every cell, in a sweep that varies nothing else."""
    nested_around: int | None = None
    """The usual support size, in a sweep that varies the size alone."""
    prior: WidePrior | None = None
    """None is the benchmark's."""

    def record(self) -> dict[str, Any]:
        """As results and checkpoints keep it."""
        record: dict[str, Any] = {
            "support": self.support.model_dump(mode="json", exclude_none=True),
            "query": self.query.model_dump(mode="json", exclude_none=True),
        }
        if planting := self.planting:
            record["planting"] = {
                "entries": list(map(str, planting.entries)),
                "templates": list(map(" ".join, planting.templates)),
                **{key: getattr(planting, key) for key in _PLAIN_OPTIONS},
            }
        if self.prior:
            record["prior"] = self.prior.model_dump(mode="json")
        return record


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
            possible = self.design.query.output_lengths[-1] if self.design else 0
            return _CAP_MARGIN + max(longest, possible)
        if not longest <= self.decoder_cap <= MAX_DECODER_CAP:
            raise UserError(
                f"decoder_cap is {self.decoder_cap}, and {where} has a target of {longest} tokens. "
                f"Set it between {longest} and {MAX_DECODER_CAP}, or leave it out."
            )
        return self.decoder_cap
