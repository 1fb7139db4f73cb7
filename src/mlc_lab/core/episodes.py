"""An episode: a few-shot task, with the grammar behind it if that is known."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError, naming
from mlc_lab.core.examples import Example, Words, make_example
from mlc_lab.core.trees import Node

if TYPE_CHECKING:
    from mlc_lab.tasks.colours.grammar.grammars import Grammar

Pairs: TypeAlias = Mapping[str, str] | Iterable[Sequence[str | Sequence[str]]]
"""Each side is a text, or its tokens."""
ORIGINAL = "original_episode"
"""The tag, and the column, that names the episode which a variant was made from."""


def examples_of(pairs: Pairs) -> tuple[Example, ...]:
    examples = []
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        with naming(f"The pair {pair!r:.80}"):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise UserError("Give an input and an output, as in ('dax fep', 'RED RED').")
            examples.append(make_example(*map(_as_text, pair)))
    return tuple(examples)


def _as_text(side: object) -> str:
    tokens = side if isinstance(side, tuple | list) else [side]
    if not all(isinstance(token, str) for token in tokens):
        raise UserError(f"{side!r} is no text or list of tokens. Turn numbers into text with str.")
    return " ".join(map(str, tokens))


class Task(NamedTuple):
    """All that a learner may see of an episode."""

    support: tuple[Example, ...]
    queries: tuple[Words, ...]


@dataclass(frozen=True, slots=True)
class Episode:
    """The support may be empty, and queries may repeat, with different outputs too.

    >>> episode = Episode(support=(), queries=(Example(("a",), ("a",)),))
    >>> print(episode.rename(words={"a": "dax"}, colours={"a": "RED"}).queries[0])
    IN: dax OUT: RED
    """

    support: tuple[Example, ...]
    queries: tuple[Example, ...]
    grammar: "Grammar | None" = None
    id: str = ""
    tags: tuple[Mapping[str, str], ...] = ()
    """Labels for each query, or none at all."""
    notes: tuple[str, ...] = ()
    """Lines of text in place of rules, which files and results keep and no learner sees."""
    designed: bool = field(default=False, compare=False)
    """Its cut into support and queries is part of an experiment, and training must keep it."""
    source: str = field(default="", compare=False)
    """The file that it came from, for messages."""
    condition: str = field(default="", compare=False)
    """The row of a summary that it counts in. Empty is the experiment's usual one."""
    drawn_by: Any = field(default=None, compare=False, repr=False)
    """The task, other than the colours, that gave it to `mlc_lab.sample`."""
    line: int = field(default=0, compare=False)
    """Where it stood in its file, if that holds several."""

    @staticmethod
    def from_pairs(
        support: Pairs,
        queries: Pairs,
        condition: str = "",
        *,
        id: str = "",
        tags: Sequence[Mapping[str, object]] = (),
        notes: Sequence[str] | Mapping[str, object] = (),
    ) -> "Episode":
        """
        >>> print(*Episode.from_pairs({"dax": "RED"}, [("dax dax", "RED RED")]).queries)
        IN: dax dax OUT: RED RED
        """
        shown, asked = examples_of(support), examples_of(queries)
        if not asked or (tags and len(tags) != len(asked)):
            raise UserError("An episode needs a query or more, and tags for each or for none.")
        texts = tuple({str(key): str(value) for key, value in own.items()} for own in tags)
        if isinstance(notes, Mapping):
            notes = [f"{key}: {value}" for key, value in notes.items()]
        lines = (notes,) if isinstance(notes, str) else tuple(map(str, notes))
        return Episode(shown, asked, None, str(id), texts, lines, True, condition=str(condition))

    def __post_init__(self) -> None:
        if self.tags and len(self.tags) != len(self.queries):
            raise ValueError("An episode needs tags for every query or for none.")

    @property
    def task(self) -> Task:
        return Task(self.support, tuple(query.input for query in self.queries))

    @property
    def where(self) -> str:
        return self.source or f"episode {self.id}"

    def content_key(self) -> int:
        """Give 63 bits that depend on its pairs alone, and not on their order."""
        text = repr([sorted(map(tuple, pairs)) for pairs in (self.support, self.queries)])
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    def words(self) -> set[str]:
        return {word for pair in self.support + self.queries for word in pair.input}

    def colours(self) -> set[str]:
        return {colour for pair in self.support + self.queries for colour in pair.output}

    def tokens(self) -> tuple[set[str], set[str]]:
        """The words and the colours, with those that only the grammar has."""
        rules = self.grammar.rules if self.grammar else ()
        return (
            self.words().union(*(rule.words for rule in rules)),
            self.colours().union(*(rule.colours for rule in rules)),
        )

    def parse_of(self, pair: Example) -> Node | None:
        """None unless its grammar gives this pair, which a person's answer need not be."""
        grammar = self.grammar
        return grammar.parse(pair.input) if grammar and grammar.gives([pair]) else None

    def parse_steps(self, words: Words) -> list[tuple[int, Words, Words]]:
        """The depth, input and output of each node of a parse. Empty without a grammar for it."""

        def below(node: Node, depth: int) -> list[tuple[int, Words, Words]]:
            assert self.grammar is not None
            span = words[slice(*node.input_span)]
            own = depth, span, self.grammar.interpret(span)
            return [own, *(step for child in node.children for step in below(child, depth + 1))]

        with suppress(UserError):
            return below(self.grammar.parse(words), 0) if self.grammar else []
        return []

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Episode":
        """Two maps, since one token can be both a word and a colour."""
        return replace(
            self,
            support=tuple(pair.rename(words, colours) for pair in self.support),
            queries=tuple(pair.rename(words, colours) for pair in self.queries),
            grammar=self.grammar.rename(words, colours) if self.grammar else None,
        )


def in_file_order(episodes: Iterable[Episode]) -> list[Episode]:
    """Undo the grouping by condition of episodes that came from one file."""
    return sorted(episodes, key=lambda episode: episode.line)
