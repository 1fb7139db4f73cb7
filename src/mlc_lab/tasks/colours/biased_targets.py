"""Query targets with the slips and biases that people show (Lake & Baroni, 2023)."""

from collections.abc import Sequence
from contextlib import suppress
from random import Random

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example, Words
from mlc_lab.tasks.colours.grammar.grammars import Grammar, NoParseError, TooLongError
from mlc_lab.tasks.colours.grammar.rules import Rule

NOISE_PROBABILITY = 0.01
BIAS_PROBABILITY = 0.2
_LONGEST_BIASED_OUTPUT = 8


def target_under(
    condition: str, query: Example, episode: Episode, colours: Words, rng: Random
) -> Words:
    target = query.output
    if condition == "algebraic+biases" and rng.random() < BIAS_PROBABILITY:
        if rng.random() < 0.5:
            target = word_by_word(query.input, episode.support, colours, rng)
        else:
            assert episode.grammar is not None
            target = with_exchanged_arguments(query, episode.grammar, rng)
    if condition in ("algebraic_noise", "algebraic+biases"):
        target = with_noise(target, colours, rng)
    return target


def with_noise(target: Words, colours: Words, rng: Random) -> Words:
    noisy: list[str] = []
    for colour in target:
        if rng.random() >= NOISE_PROBABILITY:
            noisy.append(colour)
        elif (slip := rng.choice([*colours, None] if noisy else colours)) is not None:
            noisy.append(slip)
        else:
            break
    return tuple(noisy)


def word_by_word(words: Words, support: Sequence[Example], colours: Words, rng: Random) -> Words:
    shown = {pair.input[0]: pair.output for pair in support if len(pair.input) == 1}
    return tuple(c for word in words for c in shown.get(word) or (rng.choice(colours),))


def with_exchanged_arguments(query: Example, grammar: Grammar, rng: Random) -> Words:
    rules = tuple(
        _exchanged(rule)
        if rule.is_operator and len(rule.variables) == 2 and rng.random() < 0.5
        else rule
        for rule in grammar.rules
    )
    with suppress(NoParseError, TooLongError):
        if len(output := Grammar(rules).interpret(query.input)) <= _LONGEST_BIASED_OUTPUT:
            return output
    return query.output


def _exchanged(rule: Rule) -> Rule:
    template = (f"[{rule.variables[1 - s]}]" if isinstance(s, int) else s for s in rule.slots)
    return Rule(rule.pattern, tuple(template))
