"""Vary one thing about the episodes from cell to cell, and score learners in each."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..command_line import Parser
from . import design_commands, flags


def _cells(side: str, keys: Sequence[str], values: Iterable[int]) -> list[dict[str, Any]]:
    """Make cells in which each of the keys takes the cell's value."""
    return [{"value": value, side: dict.fromkeys(keys, value)} for value in values]


_INPUT_LENGTH = ("minlen_input", "maxlen_input")
_OUTPUT_LENGTH = ("minlen_output", "maxlen_output")
_NESTING = ("min_nesting", "max_nesting")
_ROOM_TO_NEST = {"min_nquery": 1, "maxlen_input": 16, "maxlen_output": 64}

# At the ends of a range, some grammars allow only a few queries; min_nquery keeps them in.
SWEEPS: dict[str, dict[str, Any]] = {
    "length_x": {
        "about": "Tokens in the query",
        "query": {"min_nquery": 1},
        "cells": _cells("query", _INPUT_LENGTH, range(1, 16)),
        "max_len": 12,
        "training_range": [1, 8],
    },
    "length_x_free": {
        "about": "Tokens in the query (answers of up to 32)",
        "query": {"min_nquery": 1, "maxlen_output": 32},
        "cells": _cells("query", _INPUT_LENGTH, range(1, 16)),
        "max_len": 12,
        "training_range": [1, 8],
    },
    "length_y": {
        "about": "Tokens in the answer",
        "query": {"min_nquery": 1},
        "cells": _cells("query", _OUTPUT_LENGTH, range(1, 16)),
        "max_len": 12,
        "training_range": [1, 8],
    },
    "length_x_long": {
        "about": "Tokens in the query (up to 5 operators, nesting of up to 4, answers of up to 64)",
        "query": {
            "nquery": 5,
            "min_nquery": 1,
            "func_count": [1, 5],
            "max_nesting": 4,
            "maxlen_output": 64,
        },
        "cells": _cells("query", _INPUT_LENGTH, (12, 16, 24)),
        "training_range": [1, 8],
    },
    "length_y_long": {
        "about": "Tokens in the answer (nesting of up to 4)",
        "query": {"nquery": 5, "min_nquery": 1, "max_nesting": 4},
        "cells": _cells("query", _OUTPUT_LENGTH, (12, 16, 24)),
        "training_range": [1, 8],
    },
    "length_by_nesting": {
        "about": "Tokens in the query, by its nesting (answers of up to 8)",
        "grid": ["Tokens in the query", "Nesting"],
        "query": {"nquery": 5, "min_nquery": 1},
        "cells": [
            {
                "value": f"{length}x{depth}",
                "query": dict.fromkeys(_INPUT_LENGTH, length) | dict.fromkeys(_NESTING, depth),
            }
            # The other nestings are too rare at these lengths, or impossible.
            for length, depths in {6: (1, 2, 3), 8: (2, 3, 4), 10: (2, 3, 4, 5), 12: (4, 5)}.items()
            for depth in depths
        ],
    },
    "nesting": {
        "about": "Nesting of operators",
        "query": {"min_nquery": 1},
        "cells": _cells("query", _NESTING, range(5)),
        "training_range": [0, 4],
    },
    "nesting_deep": {
        "about": "Nesting (queries of up to 16, answers of up to 64)",
        "query": _ROOM_TO_NEST,
        "cells": _cells("query", _NESTING, range(7)),
        "training_range": [0, 4],
    },
    "nesting_control": {
        "about": "Nesting of the queries whose lengths these have (their own is at most 4)",
        "query": _ROOM_TO_NEST,
        "cells": _cells("query", _NESTING, (5, 6)),
        "flattens": "nesting_deep",
    },
    "func_count": {
        "about": "Operator applications",
        "query": {"min_nquery": 1},
        "cells": _cells("query", ["func_count"], range(6)),
        "training_range": [0, 5],
    },
    "concat_count": {
        "about": "Concatenations",
        "query": {"min_nquery": 1},
        "cells": _cells("query", ["concat_count"], range(8)),
        "training_range": [0, 7],
    },
    "distinct_funcs": {
        "about": "Different operators",
        "query": {"min_nquery": 1},
        "cells": _cells("query", ["distinct_func_count"], range(4)),
        "training_range": [0, 3],
    },
    "support_size": {
        "about": "Support pairs",
        "cells": _cells("support", ["nsupport"], range(2, 25)),
        "training_range": [14, 14],
    },
    "support_length": {
        "about": "Tokens in each support input (outputs of up to 16)",
        "support": {"maxlen_output": 16},
        "cells": _cells("support", _INPUT_LENGTH, (8, 10, 12)),
        "training_range": [1, 8],
    },
    "nprims": {
        "about": "Primitives",
        "cells": _cells("params", ["nprims"], range(2, 7)),
        "training_range": [4, 4],
    },
    "nrules": {
        "about": "Operator rules",
        "cells": _cells("params", ["nrules"], range(6)),
        "training_range": [3, 3],
    },
    "repeat": {
        "about": "Copies made by the rule",
        "support": {"demonstrations": 2},
        "query": {"nquery": 2},
        "cells": [
            {"value": n, "entries": [["u1 f1", "[u1] " * n]], "query": {"maxlen_output": max(8, n)}}
            for n in range(1, 11)
        ],
        "training_range": [2, 8],
    },
}

# Add your own here, as SWEEPS["name"] = {...}. docs/reference/probes.md describes the keys.


def build_parser() -> Parser:
    return design_commands.sweep_parser(__doc__)


def main(argv: Sequence[str] | None = None) -> None:
    args = design_commands.parse(build_parser(), argv)
    with flags.running("mlc-sweep"):
        design_commands.run_sweep(args)


if __name__ == "__main__":
    main()
