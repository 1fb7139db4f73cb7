"""How a network names its activations, and says which token each position stands for."""

from typing import Literal, NamedTuple, TypeAlias

from mlc_lab.models.attention import Attend, HookPoint

Layout: TypeAlias = tuple[str, ...]
"""What lies along a token axis, from left to right, as names from `SEGMENTS`."""

SEGMENTS = {
    "query": "the query's words",
    "mark": "one token that is no word or colour",
    "support": "`input IO output SOS` for each pair, then `EOS`",
    "sorted_support": "the same, with the pairs in order of their input's length",
    "unmarked_support": "each pair's input and then its output",
    "pairs": "one vector for each pair",
    "answer": "the prefix: `SOS`, then the colours so far",
}


class Site(NamedTuple):
    """An activation, as it is when each task has one query: a row a task, padded on the right.

    `states` is (row, token, width), `heads` is (row, head, token, width), and `pattern` is
    (row, head, token, seen).
    """

    point: HookPoint
    layout: Layout
    kind: Literal["states", "heads", "pattern"] = "states"
    seen: Layout = ()
    """What a pattern attends to."""
    call: int | None = None
    """For a point that is passed more than once: which time this name stands for, from 0."""


def attention_sites(
    name: str, attend: Attend, layout: Layout, seen: Layout, call: int | None = None
) -> dict[str, Site]:
    return {
        f"{name}.pattern": Site(attend.pattern, layout, "pattern", seen, call),
        f"{name}.heads": Site(attend.heads, layout, "heads", call=call),
    }
