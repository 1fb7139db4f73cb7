"""Inputs as the prior grows them, with no regard to constraints other than a length limit."""

from collections.abc import Callable, Sequence
from random import Random

from mlc_lab.grammar import prior
from mlc_lab.grammar.examples import Words
from mlc_lab.grammar.grammars import Grammar
from mlc_lab.grammar.prior import ANY_INPUT, ANY_PRIMITIVE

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
