"""An episode: a few-shot task, with the grammar behind it if that is known."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mlc_lab.grammar.examples import Example, Words
from mlc_lab.grammar.grammars import Grammar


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
    grammar: Grammar | None = None
    id: str = ""
    tags: tuple[Mapping[str, str], ...] = ()
    """Labels for each query, or none at all."""
    notes: tuple[str, ...] = ()
    """Prose that a file holds in place of rules."""
    designed: bool = field(default=False, compare=False)
    """Its cut into support and queries is part of an experiment, and training must keep it."""
    source: str = field(default="", compare=False)
    """The file that it came from, for messages."""

    def __post_init__(self) -> None:
        if self.tags and len(self.tags) != len(self.queries):
            raise ValueError("An episode needs tags for every query or for none.")

    @property
    def task(self) -> Task:
        return Task(self.support, tuple(query.input for query in self.queries))

    @property
    def where(self) -> str:
        return self.source or f"episode {self.id}"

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

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Episode":
        """Two maps, since one token can be both a word and a colour."""
        return replace(
            self,
            support=tuple(pair.rename(words, colours) for pair in self.support),
            queries=tuple(pair.rename(words, colours) for pair in self.queries),
            grammar=self.grammar.rename(words, colours) if self.grammar else None,
        )
