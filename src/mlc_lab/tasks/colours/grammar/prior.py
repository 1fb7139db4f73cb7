"""The distribution of grammars that networks are meta-trained on."""

from collections.abc import Sequence
from random import Random

from mlc_lab.core.examples import Words
from mlc_lab.tasks.colours.grammar.grammars import Grammar, shape
from mlc_lab.tasks.colours.grammar.rules import Rule, is_variable, number_variables

UNARY_PROBABILITY = 0.5
SINGLE_TOKEN_PROBABILITY = 0.5
STOP_PROBABILITY = 0.6

CONCATENATION = Rule(("u1", "x1"), ("[u1]", "[x1]"))
_HUMAN_STUDY_SHAPES = frozenset(
    {"u1 f1 -> [u1] [u1] [u1]", "u1 f1 u2 -> [u1] [u2] [u1]", "x1 f1 x2 -> [x2] [x1]"}
)


def sample_operator(rng: Random, word: str, fewest_slots: int, most_slots: int) -> Rule:
    arity = 1 if rng.random() < UNARY_PROBABILITY else 2
    kinds = ["u" if rng.random() < SINGLE_TOKEN_PROBABILITY else "x" for _ in range(arity)]
    variables = number_variables(kinds)
    slots = grow_slots(rng, variables, fewest_slots, most_slots)
    rng.shuffle(slots)
    return operator_rule(word, variables, slots)


def grow_slots(rng: Random, variables: Sequence[str], fewest: int, most: int) -> list[str]:
    """A right side before it is shuffled. The `original` sampler relies on this order of draws."""
    slots = list(variables)
    while len(slots) < most and not (len(slots) >= fewest and rng.random() < STOP_PROBABILITY):
        slots.append(rng.choice(variables))
    return slots


def operator_rule(word: str, variables: Sequence[str], slots: Sequence[str]) -> Rule:
    """
    >>> print(operator_rule("fep", ["u1", "x1"], ["x1", "u1"]))
    u1 fep x1 -> [x1] [u1]
    """
    left = " ".join([variables[0], word, *variables[1:]])
    return Rule.parse(f"{left} -> [{'] ['.join(slots)}]")


def assemble(words: Sequence[str], colours: Sequence[str], operators: Sequence[Rule]) -> Grammar:
    primitives = (Rule.parse(f"{w} -> {c}") for w, c in zip(words, colours, strict=True))
    return Grammar((*primitives, *operators, CONCATENATION))


def count_unary(operators: Sequence[Rule]) -> int:
    return sum(len(rule.variables) == 1 for rule in operators)


def is_usual(rule: Rule) -> bool:
    """Whether the prior has rules of this form. It says nothing of a long right side.

    >>> [is_usual(Rule.parse(r)) for r in ("x1 f u1 -> [u1] [x1]", "x1 f u1 -> [u1] [u1]")]
    [True, False]
    """
    if rule.is_primitive:
        return len(rule.pattern) == len(rule.template) == 1
    if rule.is_concatenation:
        return shape(rule) == shape(CONCATENATION)
    is_infix = rule.words == rule.pattern[1:2] and len(rule.pattern) <= 3
    return is_infix and len(rule.slots) > 1 and {*rule.slots} == {*range(len(rule.variables))}


def has_synonyms(rules: Sequence[Rule]) -> bool:
    meanings = [rule.template for rule in rules if rule.is_primitive]
    return len(set(meanings)) < len(meanings)


def has_human_study_rules(grammar: Grammar) -> bool:
    return _HUMAN_STUDY_SHAPES.issubset(map(shape, grammar.operators))


ANY_INPUT = " X"
ANY_PRIMITIVE = " U"
"""The two symbols that inputs grow from. The space keeps them apart from every word."""


def input_expansions(grammar: Grammar) -> list[Words]:
    """What `ANY_INPUT` may become, each as likely as the others."""
    phrases = (rule.pattern for rule in grammar.rules if len(rule.pattern) > 1)
    return [(ANY_PRIMITIVE,), *map(as_frame, phrases)]


def as_frame(pattern: Words) -> Words:
    """The pattern with the symbol that each variable grows from."""
    symbols = {"u": ANY_PRIMITIVE, "x": ANY_INPUT}
    return tuple(symbols[token[0]] if is_variable(token) else token for token in pattern)


def lone_words(grammar: Grammar) -> list[str]:
    """What `ANY_PRIMITIVE` may become, each as likely as the others."""
    return [rule.pattern[0] for rule in grammar.rules if len(rule.pattern) == 1]
