"""SCAN (Lake & Baroni, 2018), generated from its grammar, and the splits that follow from it."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

from mlc_lab.core.episodes import Example, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter

ACTIONS = {"walk": "I_WALK", "look": "I_LOOK", "run": "I_RUN", "jump": "I_JUMP"}
TURNS = {"left": "I_TURN_LEFT", "right": "I_TURN_RIGHT"}

_RULES = (
    "x1 after x2 -> [x2] [x1]",
    "x1 and x2 -> [x1] [x2]",
    "x1 twice -> [x1] [x1]",
    "x1 thrice -> [x1] [x1] [x1]",
    "turn opposite u1 -> [u1] [u1]",
    "turn around u1 -> [u1] [u1] [u1] [u1]",
    "turn u1 -> [u1]",
    "u1 opposite u2 -> [u2] [u2] [u1]",
    "u1 around u2 -> [u2] [u1] [u2] [u1] [u2] [u1] [u2] [u1]",
    "u1 u2 -> [u2] [u1]",
)
_REPEATS = {"twice": 2, "thrice": 3}
_LONGEST_TRAINING_OUTPUT = 22
# The published file repeats the bare command until it is a tenth of the training set.
_OTHERS_FOR_EACH_BARE_JUMP = 9


class Command(NamedTuple):
    pair: Example
    tree: Node[str]
    """Each node is labelled with its production."""
    depth: int
    """How many modifiers and conjunctions stand above its deepest verb."""


@cache
def commands() -> Mapping[Words, Command]:
    """Generate every command of SCAN, and index it by its words.

    >>> print(commands()["jump", "opposite", "left", "after", "walk"].pair)
    IN: jump opposite left after walk OUT: I_WALK I_TURN_LEFT I_TURN_LEFT I_JUMP
    """
    clauses = []
    for phrase in _verb_phrases():
        words, actions = phrase.pair
        clauses.append(_command("S -> V", words, actions, phrase))
        for word, times in _REPEATS.items():
            clauses.append(_command(f"S -> V {word}", (*words, word), actions * times, phrase))
    whole = [_command("C -> S", *clause.pair, clause) for clause in clauses]
    for one, two in product(clauses, repeat=2):
        (first, does_first), (second, does_second) = one.pair, two.pair
        for word, actions in (
            ("and", does_first + does_second),
            ("after", does_second + does_first),
        ):
            whole.append(_command(f"C -> S {word} S", (*first, word, *second), actions, one, two))
    return {command.pair.input: command for command in whole}


def parse(pair: Example) -> Node | None:
    """Give a tree whose nodes know their places in the pair, or None if that is not SCAN's."""
    is_known = pair.input in commands() and commands()[pair.input].pair == pair
    return _interpreter().parse(pair.input) if is_known else None


@cache
def _interpreter() -> Interpreter:
    primitives = (f"{word} -> {action}" for word, action in (ACTIONS | TURNS).items())
    return Interpreter(Grammar.from_rules([*primitives, *_RULES]))


def pairs() -> set[Example]:
    return {command.pair for command in commands().values()}


def _verb_phrases() -> list[Command]:
    verbs = [_command(f"U -> {word}", (word,), (action,)) for word, action in ACTIONS.items()]
    phrases = [_command("V -> U", *verb.pair, verb) for verb in verbs]
    for verb, (side, turn) in product([*verbs, None], TURNS.items()):
        words, action = verb.pair if verb else (("turn",), ())
        left, below = ("U", [verb]) if verb else ("turn", [])
        directed = _command(f"D -> {left} {side}", (*words, side), (turn, *action), *below)
        phrases.append(_command("V -> D", *directed.pair, directed))
        for word, actions in (("opposite", (turn, turn, *action)), ("around", (turn, *action) * 4)):
            production = f"V -> D[1] {word} D[2]"
            phrases.append(_command(production, (*words, word, side), actions, directed))
    return phrases


def _command(production: str, words: Words, actions: Words, *parts: Command) -> Command:
    has_operator = len(production.split()) > 3
    depth = has_operator + max((part.depth for part in parts), default=0)
    return Command(Example(words, actions), Node(production, tuple(p.tree for p in parts)), depth)


def add_jump() -> tuple[list[Example], list[Example]]:
    bare = commands()["jump",].pair
    train, test = _cut(lambda pair: "jump" in pair.input)
    test.remove(bare)
    return train + [bare] * (len(train) // _OTHERS_FOR_EACH_BARE_JUMP), test


def length() -> tuple[list[Example], list[Example]]:
    return _cut(lambda pair: len(pair.output) > _LONGEST_TRAINING_OUTPUT)


def around_right() -> tuple[list[Example], list[Example]]:
    """Test on the commands with `around right`. Those with `turn around right` are dropped."""
    train, test = _cut(lambda pair: "around right" in " ".join(pair.input))
    return train, [pair for pair in test if "turn around right" not in " ".join(pair.input)]


def _cut(is_test: Callable[[Example], bool]) -> tuple[list[Example], list[Example]]:
    every = [command.pair for command in commands().values()]
    return [pair for pair in every if not is_test(pair)], list(filter(is_test, every))
