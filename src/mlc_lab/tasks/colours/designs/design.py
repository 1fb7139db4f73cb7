"""How the episodes of a probe, a cell or an item of a mixture are sampled."""

from dataclasses import dataclass
from typing import Any

from mlc_lab.core.conditions import Condition
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.designs.entries import Planting
from mlc_lab.tasks.colours.designs.wide_prior import WidePrior

_PLAIN_OPTIONS = ("mode", "depth", "host_arity", "only_bare", "hold_out_bare", "demonstrations")


@dataclass(frozen=True, slots=True)
class Design:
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

    @property
    def longest_output(self) -> int:
        return self.query.output_lengths[-1]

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


def design_of(condition: Condition) -> Design:
    assert isinstance(condition.design, Design)
    return condition.design
