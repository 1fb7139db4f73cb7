"""An episode's twin, whose grammar differs in one rule and whose tokens line up with its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter
from mlc_lab.tasks.colours.grammar.rules import Rule

COLOUR, RULE = CHANGES = "colour", "rule"


class Twin(NamedTuple):
    episode: Episode
    word: str
    """The primitive or the operator whose meaning differs."""


def twin_of(episode: Episode, change: str, colours: Sequence[str], rng: Random) -> Twin | None:
    """One whose support shows the change and in which an answer moves, if there is any.

    A primitive gets an unused colour, or an operator another order of its right side. Neither
    changes the length of an output.

    >>> grammar = Grammar.from_rules(["a -> A", "b -> B", "u1 f u2 -> [u1] [u2]"])
    >>> pair = Example(("a", "f", "b"), ("A", "B"))
    >>> print(twin_of(Episode((pair,), (pair,), grammar), RULE, [], Random(0)).episode.queries[0])
    IN: a f b OUT: B A
    """
    assert episode.grammar is not None
    rules = episode.grammar.rules
    candidates = list(_recoloured(rules, colours) if change == COLOUR else _reordered(rules, rng))
    rng.shuffle(candidates)
    for old, new in candidates:
        twin = _under(episode, Grammar(tuple(new if rule == old else rule for rule in rules)))
        if twin.support != episode.support and twin.queries != episode.queries:
            return Twin(twin, old.words[0])
    return None


def _recoloured(rules: Sequence[Rule], colours: Sequence[str]) -> Iterator[tuple[Rule, Rule]]:
    unused = sorted(set(colours).difference(*(rule.colours for rule in rules)))
    for rule in rules:
        for colour in unused if rule.is_primitive else ():
            yield rule, Rule(rule.pattern, (colour, *rule.template[1:]))


def _reordered(rules: Sequence[Rule], rng: Random) -> Iterator[tuple[Rule, Rule]]:
    for rule in rules:
        if rule.is_operator and len(set(rule.template)) > 1:
            template = list(rule.template)
            while tuple(template) == rule.template:
                rng.shuffle(template)
            yield rule, Rule(rule.pattern, tuple(template))


def _under(episode: Episode, grammar: Grammar) -> Episode:
    interpreter = Interpreter(grammar)
    support, queries = (
        tuple(Example(pair.input, interpreter.interpret(pair.input)) for pair in pairs)
        for pairs in (episode.support, episode.queries)
    )
    return replace(episode, support=support, queries=queries, grammar=grammar)
