"""Whether a pair tells a planted rule from the rules that are nearly the same."""

from collections.abc import Collection, Iterator
from itertools import combinations

from mlc_lab.core.examples import Example
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter, NoParseError, TooLongError
from mlc_lab.tasks.colours.grammar.rules import Rule

_SOME_COLOUR = "\0"


class Witness:
    """Judges pairs for one rule of one grammar.

    >>> grammar = Grammar.from_rules(["a -> A", "b -> B", "u1 f u2 -> [u2] [u1]"])
    >>> witness = Witness(grammar, grammar.rules[-1])
    >>> witness.misreadings
    ['u1 and u2 exchanged', 'the operator as a primitive']
    >>> witness.rules_out(Example(("a", "f", "a"), ("A", "A")), "u1 and u2 exchanged")
    False
    """

    def __init__(self, grammar: Grammar, rule: Rule) -> None:
        self._rule, self._interpreter = rule, Interpreter(grammar)
        self._misread = {name: Interpreter(other) for name, other in _misreadings(grammar, rule)}
        self.misreadings = list(self._misread)

    def is_telling(self, pair: Example, misreadings: Collection[str]) -> bool:
        """It uses the rule, and each of these misreadings gets it wrong."""
        if any(word not in pair.input for word in self._rule.words):
            return False
        if not all(self.rules_out(pair, misreading) for misreading in misreadings):
            return False
        nodes = self._interpreter.parse(pair.input).walk()
        return any(node.rule == self._rule and node.output_spans for node in nodes)

    def rules_out(self, pair: Example, misreading: str) -> bool:
        try:
            output = self._misread[misreading].interpret(pair.input)
        except (NoParseError, TooLongError):
            return True
        if len(output) != len(pair.output):
            return True
        changes = {
            (one, other) for one, other in zip(output, pair.output, strict=True) if one != other
        }
        return len(changes) > 1 or any(colour != _SOME_COLOUR for colour, _ in changes)


def _misreadings(grammar: Grammar, rule: Rule) -> Iterator[tuple[str, Grammar]]:
    def with_rule(other: Rule) -> Grammar:
        return Grammar(tuple(other if r == rule else r for r in grammar.rules))

    for one, other in combinations(rule.variables, 2):
        swap = {f"[{one}]": f"[{other}]", f"[{other}]": f"[{one}]"}
        template = tuple(map(swap.get, rule.template, rule.template))
        yield f"{one} and {other} exchanged", with_rule(Rule(rule.pattern, template))
    for variable in rule.variables:
        if variable[0] == "x":
            single = "u" + "0" * max(map(len, rule.variables))
            pattern = tuple(single if token == variable else token for token in rule.pattern)
            template = tuple(f"[{single}]" if t == f"[{variable}]" else t for t in rule.template)
            yield f"{variable} as a single token", with_rule(Rule(pattern, template))
    primitives = {r.pattern[0] for r in grammar.rules if len(r.pattern) == 1}
    if operators := [word for word in dict.fromkeys(rule.words) if word not in primitives]:
        as_primitives = (Rule((word,), (_SOME_COLOUR,)) for word in operators)
        others = (r for r in grammar.rules if r != rule)
        yield "the operator as a primitive", Grammar((*as_primitives, *others))
