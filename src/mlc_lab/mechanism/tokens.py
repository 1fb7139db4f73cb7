"""What each position of an activation stands for: a token, and its node in the true parse."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words, shortest_first
from mlc_lab.core.trees import Node
from mlc_lab.models.sites import Layout

QUERY, ANSWER, INPUT, OUTPUT, PAIR, MARK = "query", "answer", "input", "output", "pair", "mark"


class Token(NamedTuple):
    part: str
    """`query`, `answer`, a support pair's `input` or `output`, a whole `pair`, or a `mark`."""
    text: str = ""
    """At a step of the answer, the symbol that it reads."""
    position: int = 0
    """Within its part."""
    pair: int | None = None
    path: tuple[Node, ...] = ()
    """From the root of its example's parse down to `node`. Empty where there is none."""

    @property
    def node(self) -> Node | None:
        """The rule that takes this word, or that gives this colour, or this step's next one."""
        return self.path[-1] if self.path else None

    @property
    def operators_above(self) -> list[Node]:
        return [node for node in self.path[:-1] if node.rule.is_operator]


_Parsed: TypeAlias = tuple[list[Token], list[Token]]
"""The input and the output of an example."""


class Case(NamedTuple):
    """One query of one episode."""

    episode: Episode
    query_index: int
    episode_index: int = 0

    @property
    def query(self) -> Example:
        return self.episode.queries[self.query_index]


def cases_of(episodes: Sequence[Episode]) -> list[Case]:
    return [
        Case(episode, query_index, episode_index)
        for episode_index, episode in enumerate(episodes)
        for query_index in range(len(episode.queries))
    ]


class Alignment:
    """The tokens of one case, while the network reads `answer` as its own.

    >>> from mlc_lab import Grammar
    >>> grammar = Grammar.from_rules(["a -> A", "b -> B", "u1 f u2 -> [u2] [u1]"])
    >>> case = Case(Episode((), (Example(("a", "f", "b"), ("B", "A")),), grammar), 0)
    >>> [(t.text, t.node and str(t.node.rule)) for t in Alignment(case, ("B", "A")).answer]
    [('SOS', 'b -> B'), ('B', 'a -> A'), ('A', None)]
    """

    def __init__(self, case: Case, answer: Words) -> None:
        self._case, self._answer = case, answer

    def tokens(self, layout: Layout) -> list[Token]:
        return [token for segment in layout for token in self._segment(segment)]

    @cached_property
    def query(self) -> list[Token]:
        words, _ = self._query
        return [token._replace(part=QUERY) for token in words]

    @cached_property
    def answer(self) -> list[Token]:
        target, answer = self._case.query.output, self._answer
        _, colours = self._query
        steps = []
        for step, text in enumerate(("SOS", *answer)):
            # Once an answer has gone wrong, the true parse says nothing about its next step.
            is_on_track = step < len(target) and answer[:step] == target[:step]
            steps.append(Token(ANSWER, text, step, None, colours[step].path if is_on_track else ()))
        return steps

    @cached_property
    def _query(self) -> _Parsed:
        return _parsed(self._case.query, self._case.episode)

    @property
    def _support(self) -> list[_Parsed]:
        return _parsed_support(replace(self._case.episode, queries=(), id="", tags=()))

    def _segment(self, name: str) -> Iterator[Token]:
        match name:
            case "query":
                yield from self.query
            case "answer":
                yield from self.answer
            case "mark":
                yield Token(MARK)
            case "pairs":
                for index, pair in enumerate(self._case.episode.support):
                    yield Token(PAIR, str(pair), 0, index)
            case "unmarked_support":
                for words, colours in self._support:
                    yield from (*words, *colours)
            case "support" | "sorted_support":
                pairs, parsed = self._case.episode.support, self._support
                for index in range(len(pairs)) if name == "support" else shortest_first(pairs):
                    words, colours = parsed[index]
                    yield from (*words, Token(MARK, "IO", 0, index))
                    yield from (*colours, Token(MARK, "SOS", 1, index))
                yield Token(MARK, "EOS")


# Every query of an episode brings the same support, to every network and analysis.
@lru_cache(maxsize=2**10)
def _parsed_support(episode: Episode) -> list[_Parsed]:
    return [_parsed(example, episode, pair) for pair, example in enumerate(episode.support)]


def _parsed(example: Example, episode: Episode, pair: int | None = None) -> _Parsed:
    words: list[tuple[Node, ...]] = [()] * len(example.input)
    colours: list[tuple[Node, ...]] = [()] * len(example.output)
    root = episode.parse_of(example)
    # Children come after their parent, which so keeps only the tokens of its own rule.
    for path in _paths((root,)) if root else ():
        node = path[-1]
        for owners, spans in ((words, [node.input_span]), (colours, node.output_spans)):
            for start, end in spans:
                owners[start:end] = [path] * (end - start)
    return (
        [Token(INPUT, text, i, pair, words[i]) for i, text in enumerate(example.input)],
        [Token(OUTPUT, text, i, pair, colours[i]) for i, text in enumerate(example.output)],
    )


def _paths(path: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
    yield path
    for child in path[-1].children:
        yield from _paths((*path, child))
