"""What both samplers share: drawing grammars and inputs until an episode meets its parameters."""

from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.data.datasets_grammar import Parameters
from mlc_lab.data.episodes import Episode
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.grammar.examples import Example, Words
from mlc_lab.grammar.grammars import Grammar, Interpreter, NoParseError, TooLongError
from mlc_lab.grammar.prior import has_human_study_rules
from mlc_lab.grammar.rules import Rule

Excluded: TypeAlias = Container[frozenset[Rule]]
"""The exact keys of grammars to leave out."""

# Budgets count draws and not seconds, so that a seed gives the same episodes on every machine.
_DRAWS_WITHOUT_A_NEW_PAIR = 5000
_GRAMMARS_PER_EPISODE = 200


def check_vocabulary(parameters: Parameters, vocabulary: Vocabulary) -> None:
    if parameters.nprims + parameters.nrules > len(vocabulary.words):
        raise UserError(
            f"nprims {parameters.nprims} and nrules {parameters.nrules} need more than the "
            f"vocabulary's {len(vocabulary.words)} words. Lower one of them."
        )
    if parameters.nprims > len(vocabulary.colours):
        raise UserError(
            f"nprims {parameters.nprims} needs more than the vocabulary's "
            f"{len(vocabulary.colours)} colours. Lower it."
        )


def distinct_pairs(
    grammar: Grammar,
    draw_input: Callable[[], Words],
    parameters: Parameters,
    used: Iterable[Words] = (),
) -> list[Example]:
    """Pairs in the order of first draw; fewer than an episode needs if new ones run out."""
    interpreter = Interpreter(grammar)
    input_lengths, output_lengths = parameters.input_lengths, parameters.output_lengths
    wanted = parameters.nsupport + parameters.nquery
    pairs: list[Example] = []
    tried = set(used)
    fruitless = 0
    while len(pairs) < wanted and fruitless < _DRAWS_WITHOUT_A_NEW_PAIR:
        fruitless += 1
        words = draw_input()
        if words in tried or len(words) not in input_lengths:
            continue
        tried.add(words)
        try:
            output = interpreter.interpret(words)
        except (NoParseError, TooLongError):
            continue
        if len(output) in output_lengths:
            pairs.append(Example(words, output))
            fruitless = 0
    return pairs


def first_admissible(
    attempt: Callable[[], tuple[Grammar, list[Example]]], parameters: Parameters, excluded: Excluded
) -> Episode:
    """Repeat `attempt` until it gives enough pairs from a grammar that is not left out."""
    wanted = parameters.nsupport + parameters.nquery
    most = 0
    for _ in range(_GRAMMARS_PER_EPISODE):
        grammar, pairs = attempt()
        most = max(most, len(pairs))
        if len(pairs) < wanted or has_human_study_rules(grammar) or grammar.exact_key() in excluded:
            continue
        cut = parameters.nsupport
        return Episode(tuple(pairs[:cut]), tuple(pairs[cut:]), grammar)
    if most == wanted:
        raise UserError(
            "The grammars that these parameters allow are all in the validation split. "
            "Raise nprims or nrules, or ask for fewer validation episodes."
        )
    inputs, outputs = parameters.input_lengths, parameters.output_lengths
    raise UserError(
        f"nsupport {parameters.nsupport} and nquery {parameters.nquery} need {wanted} distinct "
        f"pairs, but with nprims {parameters.nprims}, nrules {parameters.nrules}, inputs of "
        f"{inputs[0]} to {inputs[-1]} tokens and outputs of {outputs[0]} to {outputs[-1]}, the "
        f"best of {_GRAMMARS_PER_EPISODE} grammars gave {most}. "
        "Ask for fewer pairs, or widen minlen and maxlen."
    )
