"""What a language model is asked, and how its reply is read."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple, TypeAlias, get_args
from unicodedata import normalize

from pydantic import Field

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.settings import Settings
from mlc_lab.base.text import MIB, read_text
from mlc_lab.core.episodes import Example, Words
from mlc_lab.core.learner import AMBIGUOUS, CAPPED, CUT_OFF, EMPTY, OK, UNREADABLE, Answer
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

# Reading an answer from what a language model wrote, by one rule for every task and language.
#
# Outside its reasoning, a reply's answer is what its last `<answer>` mark holds. Without a mark it
# is the last line that has an output token, if that line has nothing else but a label and markup,
# and no other such line gives another answer. Any other reply is unread.

MARK, _MARK_END = "<answer>", "</answer>"

_QUOTED_REQUEST = re.compile(rf"{MARK}\W{{1,4}}and\W{{1,4}}{_MARK_END}")
_THOUGHT = r"(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]▷|]>?"
_THOUGHT_STARTS = re.compile(
    rf"(?i)(?:[<\[◁]|<\|(?:start|begin_of)_){_THOUGHT}|<\|channel\|?>\s*(?:analysis|thought)"
)
_THOUGHT_ENDS = re.compile(
    rf"(?i)(?:[<\[◁]/|<\|end_(?:of_)?){_THOUGHT}|<channel\|>|<\|channel\|>\s*final\s*<\|message\|>"
)
_LABEL_ENDS = re.compile(r"[:\N{FULLWIDTH COLON}→⇒]|[-=]>")
# Only what cannot change the meaning. `<s>`, `~~`, `?` and most symbols may take an answer back.
_TAGS = re.compile(
    r"<(?!s>|del>|strike>)(\w+)>(?=.{0,2000}</\1>)|</\w+>|```\w*\n|<[|\uff5c][^\s<>]{1,40}>"
)
_MARKUP = re.compile(
    r"\\(?:boxed|text\w*|math\w+|[;,()\[\]]|$)|(?<!~)~(?!~)|^_+|_+$|[.!。](?![^\W_]|\.)"
    r"""|[*`"'\u2018-\u201e«»「」${}\[\],\N{FULLWIDTH COMMA}、]"""
)


class Reply(NamedTuple):
    text: str
    is_cut_off: bool = False


class OutputTokens:
    """The tokens that a task's outputs are made of, by which an answer is told from prose."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._exact = {*tokens}
        folded = {token.casefold() for token in self._exact}
        # A wrong colour is an answer too, though these episodes may lack it.
        if folded <= {colour.casefold() for colour in DEFAULT_VOCABULARY.colours}:
            self._exact |= {c for c in DEFAULT_VOCABULARY.colours if c.casefold() not in folded}
        self._takes_numbers = bool(folded) and all(token.isdecimal() for token in folded)
        self._by_letters: dict[str, str | None] = {}
        for token in self._exact:
            letters = token.casefold()
            self._by_letters[letters] = None if letters in self._by_letters else token

    @classmethod
    def of(cls, pairs: Iterable[Example]) -> "OutputTokens":
        return cls(token for pair in pairs for token in pair.output)

    def appear_in(self, text: str) -> bool:
        pieces = [*text.split(), *re.split(r"[\W_]+", text), *self._without_markup(text)]
        return any(map(self._known_spelling, pieces))

    def alone_in(self, text: str) -> Words:
        """Give the text's tokens, in the task's letter case. Empty if it holds anything else."""
        tokens = [*map(self._known_spelling, self._without_markup(text))]
        return tuple(filter(None, tokens)) if all(tokens) else ()

    def in_mark(self, text: str) -> Words:
        """Give whatever tokens a mark holds. A sign that stands alone there is one of them."""
        has_lone_sign = any(
            len(p) == 1 and not (p.isalnum() or self._known_spelling(p)) for p in text.split()
        )
        return (not has_lone_sign and self.alone_in(text)) or tuple(text.split())

    def _known_spelling(self, token: str) -> str | None:
        is_known = token in self._exact or (self._takes_numbers and token.isdecimal())
        return token if is_known else self._by_letters.get(token.casefold())

    def _without_markup(self, text: str) -> list[str]:
        """Split the text, without its markup. A sign that is an output token is no markup."""

        def blank(markup: re.Match[str]) -> str:
            return markup[0] if markup[0] in self._exact else " "

        pieces = _TAGS.sub(blank, text).split()
        return " ".join(
            p if self._known_spelling(p) else _MARKUP.sub(blank, p) for p in pieces
        ).split()


def asks_for_mark(template: str) -> bool:
    return MARK in template


def in_mark(answer: Words, template: str) -> str:
    """Give the reply that a prompt asks for."""
    return MARK + " ".join(answer) + _MARK_END if asks_for_mark(template) else " ".join(answer)


def without_reasoning(reply: str) -> str:
    """Remove reasoning, even if a chat template opened it or the token limit ended it."""
    *ended, last = _THOUGHT_ENDS.split(reply)
    said = ""
    for part in ended:
        before, *thought = _THOUGHT_STARTS.split(part)
        said = f"{said}{before}\n" if thought else ""
    return said + _THOUGHT_STARTS.split(last)[0]


def open_reasoning(text: str) -> str:
    """Give the tag that began reasoning which the text does not end, if there is one.

    >>> open_reasoning("Assistant: <think>\\n"), open_reasoning("<think></think>")
    ('<think>', '')
    """
    found = _THOUGHT_STARTS.search(_THOUGHT_ENDS.split(text)[-1])
    return found[0] if found else ""


def text_of(reply: object) -> str | None:
    """Give the text of a reply that may be a chat message or a chat. None if the model gave none.

    >>> text_of([{"role": "assistant", "content": [{"text": "RED"}]}, {"role": "tool"}])
    'RED'
    """
    match reply:
        case str(text) | {"content": str(text)}:
            return text
        case None | {"content": None} | []:
            return None
        case {"content": [*parts]} if all(isinstance(part, Mapping) for part in parts):
            said = (part for part in parts if part.get("type") in (None, "text", "output_text"))
            return "".join(part.get("text") or "" for part in said)
        case [*earlier, {"role": "system" | "user" | "tool"}]:
            return text_of(earlier)
        case [*_, {} as message]:
            return text_of(message)
    raise UserError(f"A reply must be a text or a chat message, and not {reply!r:.80}.")


def read_mark(reply: str) -> Answer:
    """Read strictly: the tokens in the last mark, which must be closed, exactly as they stand.

    >>> read_mark("Not <answer>RED</answer>, but <answer>RED BLUE</answer>").words
    ('RED', 'BLUE')
    """
    marked, is_closed = _last_mark(_visible_text(reply))
    words = tuple(marked.split()) if marked and is_closed else ()
    return Answer(words, OK if words else UNREADABLE, reply)


def read_answer(
    reply: Reply, support: Iterable[Example], query: Words, tokens: OutputTokens, cap: int
) -> Answer:
    """Read a reply by the rule at the top of this file. The target plays no part.

    >>> text = "It doubles.\\n**Output:** red, Red."
    >>> read_answer(Reply(text), (), ("dax", "fep"), OutputTokens(["RED"]), cap=8).words
    ('RED', 'RED')
    """
    said = re.sub(r"(?i)</?answer>", lambda m: m[0].lower(), _visible_text(reply.text))
    status = UNREADABLE
    marked, is_closed = _last_mark(said)
    if marked is not None:
        words = tokens.in_mark(marked)
        # Such a mark may be one that the reply only speaks of.
        if said.count(MARK) > 1 and not tokens.appear_in(marked):
            words, status = (), AMBIGUOUS
    elif words := listed_answer(said):
        words = tokens.in_mark(" ".join(words))
    else:
        inputs = {*query, *(word for pair in support for word in pair.input)}
        lines = [*filter(tokens.appear_in, said.splitlines())]
        readings = [_read_line(line, query, inputs, tokens) for line in lines]
        words = readings[-1] if readings else ()
        is_a_column = len(lines) > 1 and all(len(tokens.alone_in(own)) == 1 for own in lines[-2:])
        if words and (is_a_column or {*readings} - {words, ()}):
            words, status = (), AMBIGUOUS
    if len(words) > cap:
        return Answer(words[:cap], CAPPED, reply.text)
    if reply.is_cut_off and not is_closed:
        return Answer((), CUT_OFF, reply.text)
    return Answer(words, OK if words else status if said.strip() else EMPTY, reply.text)


def listed_answer(reply: str) -> Words:
    """Read the JSON that a server writes under `--constrain`. Empty for any other text."""
    with suppress(ValueError, RecursionError):
        match json.loads(without_reasoning(reply)):
            case {"answer": [*tokens]} if all(isinstance(token, str) for token in tokens):
                return tuple(" ".join(tokens).encode(errors="replace").decode().split())
    return ()


def _visible_text(reply: str) -> str:
    """Leave out the reasoning, and the marks of our own request if the reply repeats that."""
    return normalize("NFC", _QUOTED_REQUEST.sub(" ", without_reasoning(reply)))


def _last_mark(said: str) -> tuple[str | None, bool]:
    """Give what follows the last opening mark, if there is one, and whether that is closed."""
    _, opening, rest = said.rpartition(MARK)
    marked, closing, _ = rest.partition(_MARK_END)
    return (marked, bool(closing)) if opening else (None, False)


def _read_line(line: str, query: Words, inputs: Collection[str], tokens: OutputTokens) -> Words:
    """Give the tokens of a line that holds nothing else but perhaps a leading label.

    A label may repeat the query, but holds no other input word and no output token.
    """
    if words := tokens.alone_in(line):
        return words
    line = line.replace(" ".join(query), " ", 1) if _precedes_a_label_end(query, line) else line
    *label, rest = _LABEL_ENDS.split(line)
    said = " ".join(label)
    is_label = not tokens.appear_in(said) and {*re.findall(r"\w+", said)}.isdisjoint(inputs)
    return tokens.alone_in(rest) if is_label else ()


def _precedes_a_label_end(query: Words, line: str) -> bool:
    return bool(_LABEL_ENDS.search(line.partition(" ".join(query))[2]))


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


def read_template(name: str | Path | None, has_supports: bool = True) -> str:
    """Read a prompt. Without supports the default is the bare input, as for a tuned model."""
    if not name:
        return DEFAULT_TEMPLATE if has_supports else "{query}"
    path = paths.find(name, "configs", skip_folders=True)
    if path is None and name == PLAIN:
        return PLAIN_TEMPLATE
    if path is None:
        raise UserError(f"There is no prompt file {name}. Check the path.")
    template = read_text(path, MAX_TEMPLATE_BYTES).strip()
    fields = _FIELD.findall(template)
    for key in fields:
        if key not in _FIELDS:
            raise UserError(f"{path} has the field {{{key}}}. {suggest(key, _FIELDS)}")
    for key in ("support", "query") if has_supports else ("query",):
        if key not in fields:
            raise UserError(f"{path} lacks the field {{{key}}}. Add it.")
    return template


def make_prompt(
    template: str, support: Sequence[Example], query: Words, order: SupportOrder
) -> str:
    """Fill a template with a support and one query.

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
    """The flags of the same names, which hold for all the language models of a run."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Keys of an entry in `configs/models.json`, which win over the entry's."""
    max_requests: int | None = None
    dry_run: bool = False
    replies: str | Path | None = None
    """Where replies are kept, by default in the result folder."""
    requests: int = field(default=0, init=False)
    """The number of requests made so far."""
