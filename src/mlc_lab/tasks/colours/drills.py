"""Tiny episodes about one operator, which teach a network the order of arguments.

In a full episode few tokens depend on which argument goes where, and the evidence lies buried
among other pairs. So that order is the last thing that a network learns.
"""

from dataclasses import replace
from itertools import permutations
from random import Random

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.tasks.colours.grammar.grammars import NoParseError, TooLongError
from mlc_lab.tasks.colours.grammar.rules import Rule

_MOST_SHOWN = 3
_MOST_ASKED = 6
_MOST_BYSTANDERS = 3
# Most rules have two slots, and are learnt first. Longer ones are rare and hard.
_CHANCE_BY_SLOTS = {2: 0.15, 3: 0.6}


def drill(
    episode: Episode, longest_output: int, rng: Random, *, unary: bool = False
) -> Episode | None:
    """The lone primitives, and an operator applied to them; None if none suits."""
    grammar = episode.grammar
    assert grammar is not None
    rules = [
        rule
        for rule in grammar.operators
        if len(rule.variables) in ((1, 2) if unary else (2,))
        and rng.random() < _CHANCE_BY_SLOTS.get(len(rule.slots), 1)
    ]
    if not rules:
        return None
    rule = rng.choice(rules)
    lone = [Example(rule.pattern, rule.template) for rule in grammar.primitives]
    inputs = [_filled(rule, *own) for own in permutations(lone, len(rule.variables))]
    try:
        uses = [Example(w, grammar.interpret(w)) for w in rng.sample(inputs, len(inputs))]
    except (NoParseError, TooLongError):
        return None
    uses = [use for use in uses if len(use.output) <= longest_output]
    shown = rng.randint(1, _MOST_SHOWN)
    if len(uses) <= shown:
        return None
    others = [pair for pair in episode.support if pair not in lone and pair not in uses]
    bystanders = rng.sample(others, min(len(others), rng.randint(0, _MOST_BYSTANDERS)))
    support = lone + uses[:shown] + bystanders
    rng.shuffle(support)
    return replace(episode, support=tuple(support), queries=tuple(uses[shown:][:_MOST_ASKED]))


def _filled(rule: Rule, *arguments: Example) -> tuple[str, ...]:
    filling = {v: argument.input for v, argument in zip(rule.variables, arguments, strict=True)}
    return tuple(word for token in rule.pattern for word in filling.get(token, (token,)))
