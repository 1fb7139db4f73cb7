"""A grammar: ordered rules that give each input one parse and one output."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby, permutations, product
from math import factorial, prod

from mlc_lab.base.errors import UserError
from mlc_lab.core.examples import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, Example, Span, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.grammar.rules import Rule, number_variables

MOST_ORDERS = 40_320
_LONGEST_PART_WORTH_KEEPING = 12


class NoParseError(UserError):
    def __init__(self, span: Words) -> None:
        super().__init__(span)
        self.span = span

    def __str__(self) -> str:
        return f"No rule matches '{' '.join(self.span)}'."


class TooLongError(UserError):
    pass


@dataclass(frozen=True, slots=True)
class Grammar:
    """Rules in order of precedence.

    >>> grammar = Grammar.from_rules(["dax -> RED", "lug -> BLUE", "x1 fep -> [x1] [x1]",
    ...                               "u1 kiki x1 -> [x1] [u1]"])
    >>> grammar.interpret(("dax", "kiki", "lug", "fep"))
    ('BLUE', 'RED', 'BLUE', 'RED')
    >>> grammar.parse(("dax", "fep")).children[0].output_spans
    ((0, 1), (1, 2))
    """

    rules: tuple[Rule, ...]

    @staticmethod
    def from_rules(lines: Iterable[str]) -> "Grammar":
        return Grammar(tuple(map(Rule.parse, lines)))

    def __str__(self) -> str:
        return "\n".join(map(str, self.rules))

    @property
    def primitives(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.is_primitive)

    @property
    def operators(self) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.is_operator)

    def interpret(self, words: Words) -> Words:
        return Interpreter(self).interpret(words)

    def parse(self, words: Words) -> Node:
        return Interpreter(self).parse(words)

    def gives(self, pairs: Iterable[Example]) -> bool:
        interpreter = Interpreter(self)
        try:
            return all(interpreter.interpret(pair.input) == pair.output for pair in pairs)
        except (NoParseError, TooLongError):
            return False

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Grammar":
        return Grammar(tuple(rule.rename(words, colours) for rule in self.rules))

    def exact_key(self) -> frozenset[Rule]:
        """Equal for grammars with the same set of rules, however they number their variables."""
        return frozenset(map(_renumbered, self.rules))

    def structure_key(self, *, ordered: bool = True) -> tuple[str, ...]:
        """Equal for grammars whose operator rules agree after renaming words and colours.

        >>> Grammar.from_rules(["dax -> RED", "x kiki u -> [u] [x]"]).structure_key()
        ('x1 f1 u1 -> [u1] [x1]',)
        """
        if ordered:
            return _anonymous(self.operators)
        return min(map(_anonymous, _orders_by_shape(self.operators)))


def _orders_by_shape(rules: Sequence[Rule]) -> Iterator[list[Rule]]:
    """Rules of one shape come in every order, if they can differ in the names that they share."""
    names = {rule: {*rule.words, *rule.colours} for rule in rules}
    users = Counter(name for own in names.values() for name in own)
    sharing = {rule for rule, own in names.items() if any(users[name] > 1 for name in own)}
    ties = [set(group) for _, group in groupby(sorted(rules, key=shape), key=shape)]
    if prod(factorial(len(tie)) for tie in ties if tie & sharing) > MOST_ORDERS:
        raise UserError(
            f"A grammar has rules that share words or colours, such as '{min(map(str, sharing))}', "
            f"and more than the limit of {MOST_ORDERS:,} ways to order those of one shape. "
            "Leave it out of the comparison of structures."
        )
    for order in product(*(permutations(tie) if tie & sharing else [tuple(tie)] for tie in ties)):
        yield [rule for tie in order for rule in tie]


@lru_cache(maxsize=2**14)
def shape(rule: Rule) -> str:
    """The rule without its names.

    >>> shape(Rule.parse("u2 fep -> [u2] RED"))
    'u1 f1 -> [u1] c1'
    """
    return _anonymous([rule])[0]


@lru_cache(maxsize=2**14)
def _renumbered(rule: Rule) -> Rule:
    numbered = dict(zip(rule.variables, number_variables(rule.variables), strict=True))
    slots = {f"[{old}]": f"[{new}]" for old, new in numbered.items()}
    left, right = (
        map(numbered.get, rule.pattern, rule.pattern),
        map(slots.get, rule.template, rule.template),
    )
    return Rule(tuple(left), tuple(right))


def _anonymous(rules: Iterable[Rule]) -> tuple[str, ...]:
    words: dict[str, str] = {}
    colours: dict[str, str] = {}
    lines = []
    for rule in rules:
        numbered = number_variables(rule.variables)
        variables = dict(zip(rule.variables, numbered, strict=True))
        left = [variables.get(t) or words.setdefault(t, f"f{len(words) + 1}") for t in rule.pattern]
        right = [
            f"[{numbered[slot]}]"
            if isinstance(slot, int)
            else colours.setdefault(slot, f"c{len(colours) + 1}")
            for slot in rule.slots
        ]
        lines.append(f"{' '.join(left)} -> {' '.join(right)}")
    return tuple(lines)


class Interpreter:
    """Interprets with one grammar and remembers the parts, which a sampler meets many times."""

    def __init__(self, grammar: Grammar) -> None:
        self._rules = grammar.rules
        self._rules_for_phrases = [rule for rule in grammar.rules if len(rule.pattern) > 1]
        self._outputs: dict[Words, Words] = {}
        self._lengths: dict[Words, int] = {}
        self._nestings: dict[Words, int] = {}

    def interpret(self, words: Words) -> Words:
        if len(words) > MAX_INPUT_TOKENS:
            raise TooLongError(f"An input may have {MAX_INPUT_TOKENS} tokens, not {len(words)}.")
        return self._outputs.get(words) or self._rewrite(words)

    def parse(self, words: Words) -> Node:
        return self._node(words, 0, [0], len(self.interpret(words)))

    def output_length(self, words: Words, most: int) -> int | None:
        """None past `most`. For a sampler, whose many rejected outputs would fill the memory.

        >>> doubling = Interpreter(Grammar.from_rules(["dax -> RED", "x1 fep -> [x1] [x1]"]))
        >>> [doubling.output_length(("dax", *["fep"] * 3), most) for most in (8, 7)]
        [8, None]
        """
        if (length := self._lengths.get(words)) is None:
            rule, spans = self._outermost(words)
            length = sum(isinstance(slot, str) for slot in rule.slots)
            for index, (start, end) in enumerate(spans):
                copies = rule.slots.count(index)
                room = (most - length) // copies if copies else MAX_OUTPUT_TOKENS
                part = self.output_length(words[start:end], room) if room > 0 else None
                if part is None:
                    return None
                length += copies * part
            if len(words) <= _LONGEST_PART_WORTH_KEEPING:
                self._lengths[words] = length
        return length if length <= most else None

    def nesting(self, words: Words) -> int:
        """That measure of the parse, at a fraction of the cost of building it."""
        if words not in self._nestings:
            rule, spans = self._outermost(words)
            below = [self.nesting(words[start:end]) for start, end in spans]
            self._nestings[words] = rule.is_operator + max(below, default=0)
        return self._nestings[words]

    def _outermost(self, words: Words) -> tuple[Rule, list[Span]]:
        # Order is precedence: the first matching rule applies outermost.
        for rule in self._rules_for_phrases if len(words) > 1 else self._rules:
            # Looking for the rule's word first spares most of the matching.
            if rule.words and rule.words[0] not in words:
                continue
            if (spans := rule.match(words)) is not None:
                return rule, spans
        raise NoParseError(words)

    def _rewrite(self, words: Words) -> Words:
        rule, spans = self._outermost(words)
        arguments = []
        for start, end in spans:
            part = words[start:end]
            arguments.append(self._outputs.get(part) or self._rewrite(part))
        output: Words = ()
        for slot in rule.slots:
            output += arguments[slot] if isinstance(slot, int) else (slot,)
            if len(output) > MAX_OUTPUT_TOKENS:
                raise TooLongError(
                    f"The output of '{' '.join(words)}' passes the limit of "
                    f"{MAX_OUTPUT_TOKENS} tokens."
                )
        self._outputs[words] = output
        return output

    def _node(self, words: Words, start: int, output_starts: list[int], size: int) -> Node:
        rule, spans = self._outermost(words)
        sizes = [len(self._outputs[words[left:right]]) for left, right in spans]
        widths = (sizes[slot] if isinstance(slot, int) else 1 for slot in rule.slots)
        placed = list(zip(rule.slots, accumulate(widths, initial=0), strict=False))
        children = []
        for index, (left, right) in enumerate(spans):
            copies = [at + offset for at in output_starts for s, offset in placed if s == index]
            children.append(self._node(words[left:right], start + left, copies, sizes[index]))
        output_spans = tuple((at, at + size) for at in output_starts)
        return Node(rule, tuple(children), (start, start + len(words)), output_spans)
