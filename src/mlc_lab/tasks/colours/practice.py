"""Tiny episodes that each teach one thing: a look-up, a simple rule, or one operator's order."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations, product
from random import Random

from mlc_lab.core.episodes import Episode, Example, Vocabulary
from mlc_lab.tasks.colours.grammar.grammars import NoParseError, Rule, TooLongError

# Tiny episodes that each teach one thing: looking words up, and then reading rules.

LOOKUP_LEVELS = 5
_MOST_PRIMITIVES = 4
_CONCATENATED, _AMONG_LONGER = 3, 4

# For each level of rules, the choices of operators. An operator is its arguments and its slots.
_UNARY = [(1, slots) for slots in range(2, 6)]
_RULE_LEVELS = (
    [_UNARY],
    [[(2, 2)]],
    [_UNARY, _UNARY],
    [[(2, 2), (2, 3)]],
    [[(2, 2), (2, 3), (2, 3), (2, 4), (2, 4)]],
    [[(2, 2), (2, 3)], [*_UNARY, *[(2, 2)] * 4]],
)
ALL_LEVELS = LOOKUP_LEVELS + len(_RULE_LEVELS)
_PRIMITIVES_BESIDE_RULES = 3
_QUERIES = 4


def level_episode(level: int, vocabulary: Vocabulary, rng: Random) -> Episode:
    draw = _lookups if level < LOOKUP_LEVELS else _rules
    support, queries = draw(level, vocabulary, rng)
    return Episode(
        tuple(rng.sample(support, len(support))), tuple(rng.sample(queries, len(queries)))
    )


def _lookups(
    level: int, vocabulary: Vocabulary, rng: Random
) -> tuple[list[Example], list[Example]]:
    """Draw a look-up: of two to four lone primitives, of concatenations, or among longer pairs."""
    count = min(2 + level, _MOST_PRIMITIVES, len(vocabulary.words), len(vocabulary.colours))
    words = rng.sample(vocabulary.words, count)
    colour = dict(zip(words, rng.sample(vocabulary.colours, count), strict=True))

    def pair(words: Sequence[str]) -> Example:
        return Example(tuple(words), tuple(map(colour.__getitem__, words)))

    support = queries = [pair([word]) for word in words]
    if level == _AMONG_LONGER:
        support = support[: rng.randint(2, _MOST_PRIMITIVES)]
        support += [pair(rng.choices(words, k=rng.randint(2, 3))) for _ in range(3)]
    if level >= _CONCATENATED:
        shown = [word for word in words if any(word in example.input for example in support)]
        queries = [pair(rng.choices(shown, k=rng.randint(1, 3))) for _ in range(_QUERIES)]
    return support, queries


def _rules(level: int, vocabulary: Vocabulary, rng: Random) -> tuple[list[Example], list[Example]]:
    """Draw a support of the lone primitives and one use of each operator, and other uses to ask.

    No right side is much likelier than another, so that guessing the commonest does not pay.
    """
    operators, count = _RULE_LEVELS[level - LOOKUP_LEVELS], _PRIMITIVES_BESIDE_RULES
    words = rng.sample(vocabulary.words, count + len(operators))
    colour = dict(zip(words[:count], rng.sample(vocabulary.colours, count), strict=True))
    support = [Example((word,), (own,)) for word, own in colour.items()]
    queries = []
    for word, choices in zip(words[count:], operators, strict=True):
        arity, slots = rng.choice(choices)
        sides = [side for side in product(range(arity), repeat=slots) if len({*side}) == arity]
        side = rng.choice(sides)
        uses = [
            Example((own[0], word, *own[1:]), tuple(colour[own[slot]] for slot in side))
            for own in permutations(colour, arity)
        ]
        shown, *others = rng.sample(uses, len(uses))
        support.append(shown)
        queries += others[: _QUERIES // len(operators)]
    return support, queries


# Tiny episodes about one operator, which teach a network the order of arguments.
#
# In a full episode few tokens depend on which argument goes where, and the evidence lies buried
# among other pairs. So that order is the last thing that a network learns.

_MOST_SHOWN = 3
_MOST_ASKED = 6
_MOST_BYSTANDERS = 3
# Most rules have two slots, and are learnt first. Longer ones are rare and hard.
_CHANCE_BY_SLOTS = {2: 0.15, 3: 0.6}


def drill(
    episode: Episode, longest_output: int, rng: Random, *, unary: bool = False
) -> Episode | None:
    """Make an episode of the lone primitives and one operator's uses. None if no operator suits."""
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
