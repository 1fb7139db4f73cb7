"""Examples, the episodes that are made of them, and the limits on their size."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError, naming
from mlc_lab.core.trees import Node

if TYPE_CHECKING:
    from mlc_lab.tasks.colours.grammar.grammars import Grammar

# The pairs that a learner sees.

Words: TypeAlias = tuple[str, ...]

ARROW = re.compile("--?>|→")
MAX_INPUT_TOKENS = 256
MAX_OUTPUT_TOKENS = 4096
HELD_OUT_PAIRS = 300
_USES_THAT_SPARE_ONE = 5

# Controls, halves of characters and spaces of no width. Joiners are part of many scripts' words.
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\u2060\ufeff\ud800-\udfff]")


def split_tokens(text: str) -> Words:
    """Split a text into tokens, normalised so that those which look the same are the same.

    >>> split_tokens("zoe\\N{COMBINING DIAERESIS}\\N{NO-BREAK SPACE} fep") == ("zoë", "fep")
    True
    """
    if not text.isprintable() and (found := _INVISIBLE.search(text)):
        raise UserError(
            f"A token has the invisible character U+{ord(found[0]):04X}. "
            "Delete it, or save the file as UTF-8."
        )
    return tuple(unicodedata.normalize("NFC", text).split())


class Example(NamedTuple):
    """An input and its output.

    >>> print(Example(("dax", "fep"), ("RED", "RED")))
    IN: dax fep OUT: RED RED
    """

    input: Words
    output: Words

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Example":
        return Example(
            tuple(map(words.get, self.input, self.input)),
            tuple(map(colours.get, self.output, self.output)),
        )

    def __str__(self) -> str:
        return f"IN: {' '.join(self.input)} OUT: {' '.join(self.output)}"


def shortest_first(pairs: Sequence[Example]) -> list[int]:
    """Sort the pairs' indices by the length of their input. Ties keep their order."""
    return sorted(range(len(pairs)), key=lambda index: len(pairs[index].input))


def spare_pairs(pairs: Collection[Example]) -> list[Example]:
    """Give the pairs that training can do without: those of several words, of which none is rare.

    Nothing else may show what a lone or a rare word means.
    """
    uses = Counter(word for pair in set(pairs) for word in set(pair.input))
    common = {word for word, count in uses.items() if count >= _USES_THAT_SPARE_ONE}
    return [pair for pair in pairs if pair.input[1:] and common.issuperset(pair.input)]


def make_example(input_text: str, output_text: str) -> Example:
    words, colours = split_tokens(input_text), split_tokens(output_text)
    if not words or not colours:
        raise UserError(f"The {'output' if words else 'input'} is empty. Give it a token or more.")
    if len(words) > MAX_INPUT_TOKENS or len(colours) > MAX_OUTPUT_TOKENS:
        raise UserError(
            f"The pair passes the limit of {MAX_INPUT_TOKENS} input or {MAX_OUTPUT_TOKENS} "
            "output tokens. Shorten it."
        )
    return Example(words, colours)


# An episode: a few-shot task, with the grammar behind it if that is known.

Pairs: TypeAlias = Mapping[str, str] | Iterable[Sequence[str | Sequence[str]]]
"""Each side is a text, or its tokens."""
ORIGINAL = "original_episode"
"""The tag, and the column, that names the episode which a variant was made from."""


def examples_of(pairs: Pairs) -> tuple[Example, ...]:
    if not isinstance(pairs, Iterable):
        raise UserError(f"{pairs!r:.80} holds no pairs. Give a dict or a list, which may be empty.")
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
    """All that a learner may see of one episode. What `--task` names is a `Family`."""

    support: tuple[Example, ...]
    queries: tuple[Words, ...]


@dataclass(frozen=True, slots=True)
class Episode:
    """A support of examples to learn from, and queries to answer.

    The support may be empty, and queries may repeat, with different outputs too.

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
    """Whether training must keep its cut into support and queries, as for a probe's episode."""
    source: str = field(default="", compare=False)
    """The file that it came from, for messages."""
    condition: str = field(default="", compare=False)
    """The row of a summary that it counts in. If empty, the experiment names the row."""
    drawn_by: Any = field(default=None, compare=False, repr=False)
    """The task, other than the colours, that gave it to `mlc_lab.sample`."""
    line: int = field(default=0, compare=False)
    """Its line in a file of several episodes, or 0."""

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
        """Make an episode from texts or lists of tokens, and check them.

        >>> print(*Episode.from_pairs({"dax": "RED"}, [("dax dax", "RED RED")]).queries)
        IN: dax dax OUT: RED RED
        """
        shown, asked = examples_of(support), examples_of(queries)
        if not asked or (tags and len(tags) != len(asked)):
            raise UserError("An episode needs a query or more, and tags for each or for none.")
        if not all(isinstance(own, Mapping) for own in tags):
            raise UserError("Give tags as a list with a dict for each query.")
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
        """Give the words and the colours, including those that only the grammar has."""
        rules = self.grammar.rules if self.grammar else ()
        return (
            self.words().union(*(rule.words for rule in rules)),
            self.colours().union(*(rule.colours for rule in rules)),
        )

    def parse_of(self, pair: Example) -> Node | None:
        """Give the pair's parse, or None unless its grammar gives this very pair."""
        grammar = self.grammar
        return grammar.parse(pair.input) if grammar and grammar.gives([pair]) else None

    def parse_steps(self, words: Words) -> list[tuple[int, Words, Words]]:
        """List the depth, input and output of each node of the parse, if the input has one."""
        if grammar := self.grammar:
            with suppress(UserError):
                nodes = grammar.parse(words).with_depths()
                spans = ((depth, words[slice(*node.input_span)]) for depth, node in nodes)
                return [(depth, span, grammar.interpret(span)) for depth, span in spans]
        return []

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Episode":
        """Rename words and colours. Each has its own map, since a token can be both."""
        return replace(
            self,
            support=tuple(pair.rename(words, colours) for pair in self.support),
            queries=tuple(pair.rename(words, colours) for pair in self.queries),
            grammar=self.grammar.rename(words, colours) if self.grammar else None,
        )


def in_file_order(episodes: Iterable[Episode]) -> list[Episode]:
    """Undo the grouping by condition of episodes that came from one file."""
    return sorted(episodes, key=lambda episode: episode.line)


# The words and colours that a dataset uses or a network knows.


@dataclass(frozen=True)
class Vocabulary:
    words: Words
    colours: Words

    def has(self, pair: Example) -> bool:
        return self._sets[0].issuperset(pair.input) and self._sets[1].issuperset(pair.output)

    @cached_property
    def _sets(self) -> tuple[set[str], set[str]]:
        return {*self.words}, {*self.colours}

    def respell(self, episode: Episode, owner: str, *, any_words: bool = False) -> Episode:
        """Put the episode into this vocabulary's letter case. An unknown token is an error."""
        words = {} if any_words else self._spellings(episode, "word", owner)
        colours = self._spellings(episode, "colour", owner)
        return episode.rename(words, colours) if words or colours else episode

    def permutation(self, rng: Random) -> tuple[dict[str, str], dict[str, str]]:
        """Draw a permutation of the words and one of the colours, for `Episode.rename`."""
        words, colours = (
            dict(zip(tokens, rng.sample(tokens, len(tokens)), strict=True))
            for tokens in (self.words, self.colours)
        )
        return words, colours

    def _spellings(self, episode: Episode, kind: str, owner: str) -> dict[str, str]:
        used = episode.words() if kind == "word" else episode.colours()
        known = self.words if kind == "word" else self.colours
        if used <= self._sets[kind != "word"]:
            return {}
        rules = episode.grammar.rules if episode.grammar else ()
        in_rules = {t for rule in rules for t in (rule.words if kind == "word" else rule.colours)}
        # Without a support a token's meaning is fixed, and `US` need not be `us`.
        spellings = case_matches(used | in_rules, known) if episode.support else {}
        if unknown := sorted(used.difference(known, spellings)):
            raise UserError(
                f"{episode.where}: {owner} does not know the {kind} {unknown[0]!r}. "
                f"Use its {kind}s ({' '.join(known)}), or train on data that has this one."
            )
        if len({spellings.get(token, token) for token in in_rules}) < len(in_rules):
            raise UserError(
                f"{episode.where}: its grammar has {kind}s that differ only in letter case, "
                f"which {owner} cannot tell apart. Rename one of them."
            )
        return spellings


def case_matches(tokens: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Map each unknown token to the known one that differs only in letter case, if just one does.

    >>> case_matches(["red", "BLUE", "Dax"], ["RED", "BLUE", "dax", "DAX"])
    {'red': 'RED'}
    """
    if not (unknown := set(tokens).difference(known)):
        return {}
    alike = defaultdict(list)
    for token in known:
        alike[token.casefold()].append(token)
    spellings = {token: alike[token.casefold()] for token in sorted(unknown)}
    return {token: found[0] for token, found in spellings.items() if len(found) == 1}


# How large an episode and an experiment may be. docs/reference/limits.md has every limit.

MAX_SUPPORT_PAIRS = 10_000
MAX_QUERIES = 100_000
MAX_RULES = 1000

MAX_SAMPLED_PAIRS = 1000
"""In a support, and among the queries."""
MAX_SAMPLED_RULES = 12
MAX_SAMPLED_SLOTS = 64
MAX_GENERATED_EPISODES = 999_999
"""File names have six digits, and their order is the episodes' order."""

# An experiment keeps its episodes and answers in memory.
MAX_EPISODES = 200_000
MAX_PAIRS = 5_000_000
MAX_TRAINING_BATCH = 10_000

# Attention takes time, and its masks memory, in the square of these.
MAX_SOURCE_TOKENS = 8192
MAX_INSPECTED_TOKENS = 2048


def check_episode(subject: str, support: int, queries: int, rules: int) -> None:
    for what, count, most in (
        ("support pairs", support, MAX_SUPPORT_PAIRS),
        ("queries", queries, MAX_QUERIES),
        ("rules", rules, MAX_RULES),
    ):
        if count > most:
            raise UserError(f"{subject} has {count:,} {what}, and the limit is {most:,}. Split it.")


def check_experiment(episodes: int, pairs: int) -> None:
    """Refuse an experiment whose episodes or pairs, over all conditions, pass the limits."""
    for what, count, most in (("episodes", episodes, MAX_EPISODES), ("pairs", pairs, MAX_PAIRS)):
        if count > most:
            raise UserError(
                f"The experiment passes the limit of {most:,} {what}, over all its conditions. "
                "Lower --episodes, or run fewer conditions at a time."
            )


def in_memory(episodes: Sequence[Episode]) -> list[Episode]:
    """Read a split for an experiment, and stop as soon as it proves too large."""
    read, pairs = [], 0
    for episode in episodes:
        pairs += len(episode.support) + len(episode.queries)
        check_experiment(len(episodes), pairs)
        read.append(episode)
    return read


def check_source(episode: Episode, reader: str, most: int = MAX_SOURCE_TOKENS) -> None:
    """Refuse an episode if its support and a query, with separators, pass `most` tokens."""
    query = max((len(pair.input) for pair in episode.queries), default=0)
    tokens = query + sum(len(pair.input) + len(pair.output) + 2 for pair in episode.support)
    if tokens > most:
        raise UserError(
            f"{episode.where}: its support and a query come to {tokens:,} tokens, and the limit "
            f"for {reader} is {most:,}. Give it a smaller support."
        )


def check_count(name: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_EPISODES:
        raise UserError(f"{name} is {count!r}. Give a whole number from 1 to {MAX_EPISODES:,}.")
