"""Plant chosen rules in random grammars, and score learners on queries that use them."""

from collections.abc import Sequence
from typing import Any

from ..command_line import Parser
from . import design_commands, flags

_FEW_QUERIES = {"query": {"min_nquery": 1}}

# Add your own here. docs/reference/probes.md describes entries and options.
PROBES: list[dict[str, Any]] = [
    {"name": "swap_span", "entries": [["x1 f1 x2", "[x2] [x1]"]]},
    {"name": "swap_token", "entries": [["u1 f1 u2", "[u2] [u1]"]], "options": _FEW_QUERIES},
    {"name": "repeat_span", "entries": [["x1 f1", "[x1] [x1]"]]},
    {"name": "sandwich_span", "entries": [["x1 f1 x2", "[x1] [x2] [x1]"]]},
    {
        "name": "swap_span_nested",
        "entries": [["x1 f1 x2", "[x2] [x1]"]],
        "options": {"query": {"depth": 1}},
    },
    {"name": "identity", "entries": [["x1 f1", "[x1]"]]},
    {"name": "keep_left", "entries": [["x1 f1 x2", "[x1]"]]},
    {"name": "keep_right", "entries": [["x1 f1 x2", "[x2]"]]},
    {"name": "prefix_repeat", "entries": [["f1 x1", "[x1] [x1]"]]},
    {"name": "postfix_swap", "entries": [["u1 u2 f1", "[u2] [u1]"]], "options": _FEW_QUERIES},
    {"name": "rotate_three", "entries": [["u1 f1 u2 u3", "[u3] [u1] [u2]"]]},
    {"name": "append_colour", "entries": [["x1 f1", "[x1] c1"]]},
    {"name": "two_words", "entries": [["f1 x1 f2 x2", "[x2] [x1]"]]},
    {"name": "reverse_four", "entries": [["u1 u2 f1 u3 u4", "[u4] [u3] [u2] [u1]"]]},
    {"name": "synonyms", "entries": [["p1", "c1"], ["p2", "c1"]]},
    {"name": "prim_w2", "entries": [["p1", "c1 c2"]], "options": {"support": {"only_bare": True}}},
    {
        "name": "prim_w3",
        "entries": [["p1", "c1 c2 c3"]],
        "options": {"support": {"only_bare": True}},
    },
    {"name": "holdout_prim_w1", "entries": [["p1", "c1"]], "options": {"hold_out_bare": True}},
    {"name": "holdout_prim_w2", "entries": [["p1", "c1 c2"]], "options": {"hold_out_bare": True}},
    {
        "name": "holdout_prim_w3",
        "entries": [["p1", "c1 c2 c3"]],
        "options": {"hold_out_bare": True},
    },
]


def build_parser() -> Parser:
    return design_commands.battery_parser(__doc__)


def main(argv: Sequence[str] | None = None) -> None:
    args = design_commands.parse(build_parser(), argv)
    with flags.running("mlc-battery"):
        design_commands.run_battery(args)


if __name__ == "__main__":
    main()
