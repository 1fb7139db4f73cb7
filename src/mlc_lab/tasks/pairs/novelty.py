"""The trees of a split's pairs, and what a pair has that no training pair has."""

import zlib
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from random import Random
from typing import Any, NamedTuple

from mlc_lab.base.store import cached
from mlc_lab.core.episodes import Example, Words
from mlc_lab.core.task import CLUSTER, DEEPER, LONGER, NEW_COMBINATION, NEW_ROLE
from mlc_lab.core.trees import Node
from mlc_lab.induction import Fit, InducedGrammar, held_out_fit, induce
from mlc_lab.tasks.pairs import cogs, scan
from mlc_lab.tasks.pairs.augmentation import WordSwaps
from mlc_lab.tasks.pairs.fixed_splits import FixedSplit

LEAST_FIT = 0.95
_FROM_SCAN, _FROM_INDUCTION = "SCAN's grammar", "a grammar that was induced from the training pairs"
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_MOST_DEPTH = 100
_TRIES_FOR_A_SWAP = 20


class Links(NamedTuple):
    """What stands together in a pair."""

    combinations: set[tuple[Hashable, ...]]
    """A rule, one of its arguments, and the rule that fills it."""
    roles: set[Hashable]
    """A rule, one of its arguments, and the word that fills it."""


class Swap(NamedTuple):
    """Two words that change places, and their output tokens."""

    words: dict[str, str]
    tokens: dict[str, str]


class Novelty:
    """Measures pairs against a split's training set."""

    def __init__(self, split: FixedSplit) -> None:
        self.split, self._train = split, list(dict.fromkeys(split.train))
        self.facts = cache(self._facts)

    @cached_property
    def words(self) -> WordSwaps:
        return WordSwaps(self._train)

    @cached_property
    def grammar(self) -> InducedGrammar:
        return cached(("grammar", self._train), lambda: induce(self._train))

    @cached_property
    def fit(self) -> Fit:
        """Induce a grammar without some pairs, and score it on those. Only it may give trees."""
        if len(self._inputs) < 2:
            return Fit(self.grammar, 0.0)
        return cached(("held-out fit", self._train), lambda: held_out_fit(self._train))

    @property
    def grammar_fits(self) -> bool:
        return self.fit.accuracy >= LEAST_FIT

    @property
    def source(self) -> str | None:
        """Say where the trees come from. Without any, runs of two words stand in for them."""
        return self._parser[0]

    @property
    def has_parses(self) -> bool:
        """Tell whether every node of a tree has its place in the input and the output."""
        return self.source in (_FROM_SCAN, _FROM_INDUCTION)

    def tree(self, pair: Example) -> Node[Any] | None:
        """Give the pair's tree, with as many nodes placed in the input and the output as can be."""
        tree = self._parser[1](pair)
        return tree and (tree if tree.output_spans else self._placed(tree, pair))

    def depth(self, pair: Example) -> int | None:
        if self.split.language:
            return self.split.depth(pair)
        return _depth(tree, self._half_rules) if (tree := self._parser[1](pair)) else None

    def swaps(self, pair: Example, rng: Random) -> Iterator[Swap]:
        """Yield swaps of interchangeable words that give a new pair with nothing newer in it."""
        lexicon, choices = self.words.lexicon, self.words.alternatives(pair)
        if not choices or (self.source and not self._parser[1](pair)):
            return
        allowed = self._contexts(pair)
        for _ in range(_TRIES_FOR_A_SWAP):
            word = rng.choice([*choices])
            other = rng.choice(choices[word])
            is_taken = other in pair.input or lexicon[other] in pair.output
            if lexicon[word] == lexicon[other] or (is_taken and word not in choices.get(other, ())):
                continue
            swap = Swap(
                {word: other, other: word},
                {lexicon[word]: lexicon[other], lexicon[other]: lexicon[word]},
            )
            new = pair.rename(*swap)
            if new.input in self._inputs or not self._are_built_alike(pair, new):
                continue
            if self._contexts(new) - allowed <= self._known_contexts:
                yield swap

    def stands_alone(self, node: Node[Any]) -> bool:
        """Tell whether training has a whole input that is built as this part is."""
        return node.rule in self._roots

    def _are_built_alike(self, pair: Example, other: Example) -> bool:
        """Tell whether both pairs have trees, and of one shape if the grammar is induced.

        An induced grammar derives ill-formed pairs too, but by a tree of another shape.
        """
        trees = [*filter(None, map(self._parser[1], (pair, other)))]
        if self.source != _FROM_INDUCTION:
            return not self.source or len(trees) == 2
        shapes = [[node.input_span for node in tree.walk()] for tree in trees]
        return len(shapes) == 2 and shapes[0] == shapes[1]

    def _facts(self, pair: Example) -> dict[str, int | None]:
        """Tag what is new in a pair. A longer or deeper one has no new combination or role."""
        depth, links, known = self.depth(pair), self._links(pair), self._known_links
        is_longer = any(len(side) > most for side, most in zip(pair, self._longest, strict=True))
        is_deeper = depth is not None and depth > self._deepest
        is_usual = not (is_longer or is_deeper)
        return {
            "depth": depth,
            LONGER: int(is_longer),
            DEEPER: None if depth is None else int(is_deeper),
            NEW_COMBINATION: int(is_usual and not links.combinations <= known.combinations),
            NEW_ROLE: int(is_usual and not links.roles <= known.roles),
            CLUSTER: zlib.crc32(" ".join(self.words.pattern(pair.input)).encode()),
        }

    @cached_property
    def _parser(self) -> tuple[str | None, Callable[[Example], Node[Any] | None]]:
        """Choose the source of trees. Give its description, and the function that parses."""
        split = self.split
        if split.language == "scan":
            return _FROM_SCAN, cache(scan.parse)
        if split.language:
            return "the logical forms", self._rules_of_form
        trees = [bracket_tree(pair.output) for pair in self._train]
        if all(trees) and 2 * sum(bool(tree and tree.children) for tree in trees) > len(trees):
            return "the outputs' brackets", lambda pair: bracket_tree(pair.output)
        if self.grammar_fits:
            return _FROM_INDUCTION, cache(self.fit.grammar.tree)
        return None, lambda pair: None

    def _rules_of_form(self, pair: Example) -> Node[str] | None:
        """Turn a logical form into a tree of rules. A lone word is a leaf, whatever its roles."""
        tree = self.split.tree(pair)
        return tree and (cogs.as_rules(tree) if pair.input[1:] else Node(tree.rule))

    def _links(self, pair: Example) -> Links:
        if not self.source:
            return self._neighbours(pair.input)
        links = Links(set(), set())
        # SCAN's directions are part of its rules, as in `around right`, and only verbs are words.
        is_scan = self.split.language == "scan"
        for node in tree.walk() if (tree := self._parser[1](pair)) else ():
            for place, child in enumerate(node.children):
                is_rule = child.children or (is_scan and child.rule.words[0] in scan.TURNS)
                (links.combinations if is_rule else links.roles).add((node.rule, place, child.rule))
        return links

    def _neighbours(self, words: Words) -> Links:
        """Link the classes of words that stand side by side, and each word to its neighbours."""
        classes = ("", *self.words.pattern(words), "")
        roles: set[Hashable] = set()
        for word, before, after in zip(words, classes, classes[2:], strict=False):
            if word in self.words.lexicon:
                roles |= {(before, "before", word), (after, "after", word)}
        return Links({*pairwise(classes)}, roles)

    def _contexts(self, pair: Example) -> set[Hashable]:
        """Give a pair's links and neighbours. A tree alone confuses `ate` and `was eaten`."""
        return set().union(*self._links(pair), self._neighbours(pair.input).roles)

    def _placed(self, node: Node[Any], pair: Example) -> Node[Any]:
        """Place each leaf whose token is aligned with just one word of the input."""
        if node.children:
            return replace(node, children=tuple(self._placed(c, pair) for c in node.children))
        tokens = [self.words.lexicon.get(word) for word in pair.input]
        if tokens.count(node.rule) != 1:
            return node
        start = tokens.index(node.rule)
        spans = tuple((at, at + 1) for at, token in enumerate(pair.output) if token == node.rule)
        return replace(node, input_span=(start, start + 1), output_spans=spans)

    @cached_property
    def _inputs(self) -> set[Words]:
        return {pair.input for pair in self._train}

    @cached_property
    def _longest(self) -> list[int]:
        return [max(map(len, side)) for side in zip(*self._train, strict=True)]

    @cached_property
    def _deepest(self) -> int:
        return max(self.depth(pair) or 0 for pair in self._train)

    @cached_property
    def _roots(self) -> set[object]:
        return {tree.rule for tree in map(self._parser[1], self._train) if tree}

    @cached_property
    def _half_rules(self) -> set[object]:
        """Find the induced rules that only ever fill one argument of one other.

        Induction may cut `1 and 2` into `1 2` and `and 1`, which together are one level of depth.
        """
        if self.source != _FROM_INDUCTION:
            return set()
        places = Counter(child for _, _, child in self._known_links.combinations)
        return {rule for rule, count in places.items() if count == 1} - self._roots

    @cached_property
    def _known_links(self) -> Links:
        known = Links(set(), set())
        for links in map(self._links, self._train):
            known.combinations.update(links.combinations)
            known.roles.update(links.roles)
        return known

    @cached_property
    def _known_contexts(self) -> set[Hashable]:
        return set().union(*self._known_links, *(self._neighbours(w).roles for w in self._inputs))


def bracket_tree(tokens: Words) -> Node[str] | None:
    """Read `f ( a , b )` or `( f a b )` as a tree. None if the brackets do not match.

    >>> one, other = "f ( a , g ( b ) )", "[ f a ( g b ) ]"
    >>> bracket_tree(tuple(one.split())) == bracket_tree(tuple(other.split()))
    True
    """
    names_first = tokens[0] not in _BRACKETS
    levels: list[list[Node[str]]] = [[]]
    closers: list[str] = []
    for token in tokens:
        if token in _BRACKETS:
            closers.append(_BRACKETS[token])
            levels.append([])
        elif token in _BRACKETS.values():
            if closers[-1:] != [token] or len(closers) > _MOST_DEPTH:
                return None
            closers.pop()
            inner, outer = levels.pop(), levels[-1]
            if names_first and outer and not outer[-1].children and outer[-1].rule != ",":
                inner.insert(0, outer.pop())
            outer.append(_applied(inner, token))
        else:
            levels[-1].append(Node(token))
    if closers:
        return None
    (top,) = levels
    return Node("", tuple(top)) if top[1:] and any(node.children for node in top) else top[0]


def _applied(parts: list[Node[str]], bracket: str) -> Node[str]:
    """Apply the first part to the others, if it is a name. Otherwise the bracket is the rule."""
    parts = [part for part in parts if part.children or part.rule != ","]
    if parts and not parts[0].children:
        return Node(parts[0].rule, tuple(parts[1:]))
    return Node(bracket, tuple(parts))


def _depth(node: Node[Any], uncounted: Container[object]) -> int:
    below = [_depth(child, uncounted) for child in node.children]
    return max(below) + (node.rule not in uncounted) if below else 0
