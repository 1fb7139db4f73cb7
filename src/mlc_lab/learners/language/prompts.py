"""How a language model is asked: its prompt and its settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Literal, TypeAlias, get_args

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import Settings
from mlc_lab.base.text import MIB, read_text
from mlc_lab.core.examples import Example, Words

# From a support and one query to a prompt.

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
    for key in fields:
        if key not in _FIELDS:
            raise UserError(f"{path} has the field {{{key}}}. {suggest(key, _FIELDS)}")
    for key in ("support", "query"):
        if key not in fields:
            raise UserError(f"{path} lacks the field {{{key}}}. Add it.")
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


# What can be set for a language model: in `configs/models.json`, and for a whole run.

LOCAL, SERVED = "hf:", "openai:"
# A hosted model may reason first; a small local one mostly rambles on.
LOCAL_TOKENS, _SERVED_TOKENS = 64, 2048


class LanguageSettings(Settings):
    model: str = Field(pattern=f"^({LOCAL}|{SERVED}).+")
    prompt: str | None = None
    """A template file, or `plain`."""
    support_order: SupportOrder = "given"
    temperature: float | None = Field(default=0, ge=0)
    """None leaves it to a server, as some reasoning models demand."""
    max_tokens: int | None = Field(default=None, ge=1)
    constrain: bool = False
    base_url: str | None = None
    api_key_variable: str = "OPENAI_API_KEY"
    concurrency: int = Field(default=4, ge=1, le=256)
    timeout: float = Field(default=120, gt=0)
    retries: int = Field(default=4, ge=0)
    extra_body: dict[str, Any] = Field(default={})
    template_arguments: dict[str, Any] = Field(default={})
    """For a local model's chat template, such as `enable_thinking`."""

    @property
    def is_local(self) -> bool:
        return self.model.startswith(LOCAL)

    @property
    def name(self) -> str:
        return self.model.partition(":")[2]

    @property
    def token_limit(self) -> int:
        return self.max_tokens or (LOCAL_TOKENS if self.is_local else _SERVED_TOKENS)


@dataclass
class LanguageOptions:
    """For all the language models of a run: the flags of the same names."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Keys of an entry in `configs/models.json`, which win over the entry's."""
    max_requests: int | None = None
    dry_run: bool = False
    replies: str | Path | None = None
    """Where replies are kept, by default in the result folder."""
    requests: int = field(default=0, init=False)
    """How many have been made."""
