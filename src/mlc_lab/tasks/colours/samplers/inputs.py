"""Inputs as the prior grows them, with no regard to constraints other than a length limit."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from random import Random

from mlc_lab.core.examples import Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.grammar import prior
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter, NoParseError, TooLongError
from mlc_lab.tasks.colours.grammar.prior import ANY_INPUT, ANY_PRIMITIVE

ANY_FRAME = ((ANY_INPUT,),)
"""A frame is what an input grows from: words, `ANY_INPUT` and `ANY_PRIMITIVE`."""


def input_sampler(
    rng: Random, grammar: Grammar, longest: int, frames: Sequence[Words] = ANY_FRAME
) -> Callable[[], Words]:
    """A function that draws inputs of at most `longest` tokens. No frame may be longer."""
    primitives = prior.lone_words(grammar)
    expansions = [(len(symbols) - 1, symbols[::-1]) for symbols in prior.input_expansions(grammar)]
    random = rng.random

    def start() -> tuple[list[str], list[str], int]:
        frame = rng.choice(frames) if len(frames) > 1 else frames[0]
        return [], list(frame[::-1]), longest - len(frame)

    def draw() -> Words:
        words, waiting, room = start()
        while waiting:
            symbol = waiting.pop()
            if symbol is ANY_PRIMITIVE:
                words.append(primitives[int(random() * len(primitives))])
            elif symbol is not ANY_INPUT:
                words.append(symbol)
            else:
                growth, symbols = expansions[int(random() * len(expansions))]
                waiting += symbols
                room -= growth
                # Symbols never vanish, so starting over now is the same as rejecting at the end.
                if room < 0:
                    words, waiting, room = start()
        return tuple(words)

    return draw


_DRAWS_FOR_A_FREE_INPUT = 6


def parses_to_teach(
    grammar: Grammar, pairs: Iterable[Example], count: int, rng: Random
) -> dict[Words, Node]:
    """Of the pairs, and of `count` inputs no longer than theirs, whose outputs may be any length.

    With short outputs alone, an operator that copies never gets a long argument, and a network
    learns that it cannot have one. The longer inputs are taken, as those show precedence.
    """
    interpreter = Interpreter(grammar)
    parses = {pair.input: interpreter.parse(pair.input) for pair in pairs}
    longest, wanted = max(map(len, parses)), len(parses) + count
    draw = input_sampler(rng, grammar, longest)
    for _ in range(count * _DRAWS_FOR_A_FREE_INPUT):
        if len(parses) == wanted:
            break
        if len(words := draw()) > longest // 2 and words not in parses:
            with suppress(NoParseError, TooLongError):
                parses[words] = interpreter.parse(words)
    return parses
