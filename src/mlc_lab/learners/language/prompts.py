"""From a support and one query to a prompt."""

import re
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Literal, TypeAlias, get_args

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.text import MIB, read_text
from mlc_lab.core.examples import Example, Words

SupportOrder: TypeAlias = Literal["given", "sorted", "shuffled"]
ORDERS: tuple[str, ...] = get_args(SupportOrder)

_QUESTION = """\
Each input below is turned into its output by the same hidden rules.

{support}

What is the output for the input "{query}"? """
DEFAULT_TEMPLATE = _QUESTION + "Give that output between <answer> and </answer>."
PLAIN, PLAIN_TEMPLATE = "plain", _QUESTION + "Reply with that output alone."
"""The default of release 1.0, which asks for no mark."""

MAX_TEMPLATE_BYTES = MIB

_FIELD = re.compile(r"\{(\w+)\}")
_FIELDS = ("support", "query", "colours")


def read_template(name: str | Path | None) -> str:
    if not name:
        return DEFAULT_TEMPLATE
    path = paths.find(name, "configs")
    if path is None and name == PLAIN:
        return PLAIN_TEMPLATE
    if path is None:
        raise UserError(f"There is no prompt file {name}. Check the path.")
    template = read_text(path, MAX_TEMPLATE_BYTES).strip()
    fields = _FIELD.findall(template)
    for field in fields:
        if field not in _FIELDS:
            raise UserError(f"{path} has the field {{{field}}}. {suggest(field, _FIELDS)}")
    for field in ("support", "query"):
        if field not in fields:
            raise UserError(f"{path} lacks the field {{{field}}}. Add it.")
    return template


def make_prompt(
    template: str, support: Sequence[Example], query: Words, order: SupportOrder
) -> str:
    """
    >>> support = [Example(("dax", "fep"), ("RED", "RED")), Example(("dax",), ("RED",))]
    >>> print(make_prompt("{support}\\n{query}: {colours}?", support, ("lug",), "sorted"))
    IN: dax OUT: RED
    IN: dax fep OUT: RED RED
    lug: RED?
    """
    pairs = list(support)
    if order == "sorted":
        pairs.sort(key=lambda pair: (len(pair.input), len(pair.output)))
    elif order == "shuffled":
        # By the support itself, so that its queries share one prefix, and a run can resume.
        Random(str(pairs)).shuffle(pairs)
    values = {
        "support": "\n".join(map(str, pairs)),
        "query": " ".join(query),
        "colours": " ".join(shown_colours(support)),
    }
    return _FIELD.sub(lambda match: values[match[1]], template)


def shown_colours(support: Sequence[Example]) -> Words:
    return tuple(sorted({colour for pair in support for colour in pair.output}))
