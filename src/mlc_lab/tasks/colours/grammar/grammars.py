"""A grammar: ordered rewrite rules that give each input one parse and one output, and their
prior.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, groupby, permutations, product
from math import factorial, prod
from random import Random
from typing import NamedTuple

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import (
    ARROW,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    Example,
    Words,
    split_tokens,
)
from mlc_lab.core.trees import Node, Span

# Rewrite rules, and how one matches an input.

_VARIABLE = re.compile(r"[ux][0-9]*")
SLOT = re.compile(r"\[\s*+([^\[\]\s]*+)\s*+\]")


def is_variable(token: str) -> bool:
    return _VARIABLE.fullmatch(token) is not None


def number_variables(variables: Sequence[str]) -> list[str]:
    """Number the variables of each kind from the left.

    >>> number_variables(["x", "u7", "x"])
    ['x1', 'u1', 'x2']
    """
    kinds = [variable[0] for variable in variables]
    return [f"{kind}{kinds[: i + 1].count(kind)}" for i, kind in enumerate(kinds)]


@dataclass(frozen=True, slots=True)
class Rule:
    """A rewrite from a pattern of words to an output template.

    A variable `u1` takes one word, and `x1` a span of one or more. `[x1]` is that span's output.

    >>> rule = Rule.parse("u1 fep x1 -> [x1] RED [u1]")
    >>> rule.pattern, rule.variables, rule.slots
    (('u1', 'fep', 'x1'), ('u1', 'x1'), (1, 'RED', 0))
    """

    pattern: Words
    template: Words
    variables: Words = field(init=False, compare=False, repr=False)
    words: Words = field(init=False, compare=False, repr=False)
    """The pattern's literal words: a primitive, or operators."""
    slots: tuple[int | str, ...] = field(init=False, compare=False, repr=False)
    """The template, with each variable as its index in `variables`."""

    def __post_init__(self) -> None:
        variables = tuple(filter(is_variable, self.pattern))
        if not self.pattern or not self.template:
            raise self._invalid("needs something on both sides of the arrow")
        if len(self.pattern) > MAX_INPUT_TOKENS or len(self.template) > MAX_OUTPUT_TOKENS:
            raise self._invalid(
                f"passes the limit of {MAX_INPUT_TOKENS} tokens on its left or "
                f"{MAX_OUTPUT_TOKENS} on its right"
            )
        if len(set(variables)) < len(variables):
            raise self._invalid("repeats a variable on its left; number them apart, as in u1, u2")
        if len(self.pattern) == len(variables) == 1:
            raise self._invalid("would apply to itself for ever; add a word to its left side")
        object.__setattr__(self, "variables", variables)
        object.__setattr__(self, "words", tuple(t for t in self.pattern if t not in variables))
        object.__setattr__(self, "slots", tuple(map(self._slot, self.template)))

    def _slot(self, token: str) -> int | str:
        if token in self.variables:
            raise self._invalid(f"has a bare {token} on its right; write [{token}]")
        if "[" not in token and "]" not in token:
            return token
        if token != f"[{token[1:-1]}]" or token[1:-1] not in self.variables:
            raise self._invalid(f"has {token} on its right, which is no variable of its left side")
        return self.variables.index(token[1:-1])

    def _invalid(self, reason: str) -> UserError:
        return UserError(f"The rule '{str(self)[:200]}' {reason}.")

    @staticmethod
    @lru_cache(maxsize=2**14)  # A dataset repeats a few thousand rules.
    def parse(text: str) -> "Rule":
        sides = ARROW.split(text)
        if len(sides) != 2:
            shown = text.strip()[:200]
            raise UserError(f"The rule {shown!r} needs one arrow, as in 'dax -> RED'.")
        return Rule(split_tokens(sides[0]), split_tokens(SLOT.sub(r" [\1] ", sides[1])))

    def __str__(self) -> str:
        return f"{' '.join(self.pattern)} -> {' '.join(self.template)}"

    @property
    def is_primitive(self) -> bool:
        return not self.variables

    @property
    def is_operator(self) -> bool:
        return bool(self.variables and self.words)

    @property
    def is_concatenation(self) -> bool:
        return not self.words

    @property
    def colours(self) -> Words:
        return tuple(slot for slot in self.slots if isinstance(slot, str))

    def match(self, words: Words) -> list[Span] | None:
        """Give the span that each variable takes, or None unless the pattern covers `words`.

        >>> Rule.parse("x1 f x2 -> [x2] [x1]").match(("a", "f", "b", "f", "c"))
        [(0, 3), (4, 5)]
        """
        spare = len(words) - len(self.pattern)
        if spare < 0:
            return None
        # Placing each run of words as far right as it fits gives the leftmost x the longest
        # span, with no backtracking. `shift` is how many spare tokens lie left of the run.
        spans: list[Span] = []
        shift = spare
        for literals, singles, closing_x, is_first in _runs(self.pattern):
            next_shift = shift
            if is_first:
                if shift and closing_x is None:
                    return None
                shift = 0
            while not _stand_at(literals, words, shift):
                if not shift or closing_x is None:
                    return None
                shift -= 1
            if closing_x is not None:
                spans.append((closing_x + shift, closing_x + next_shift + 1))
            for position in singles:
                spans.append((position + shift, position + shift + 1))
        spans.reverse()
        return spans

    def rename(self, words: Mapping[str, str], colours: Mapping[str, str]) -> "Rule":
        left = (t if t in self.variables else words.get(t, t) for t in self.pattern)
        right = (
            colours.get(token, token) if isinstance(slot, str) else token
            for token, slot in zip(self.template, self.slots, strict=True)
        )
        return Rule.parse(f"{' '.join(left)} -> {' '.join(right)}")

    def with_variables(self, names: Mapping[str, str]) -> "Rule":
        """Rename variables, on both sides."""
        slots = {f"[{old}]": f"[{new}]" for old, new in names.items()}
        return Rule(*Example(self.pattern, self.template).rename(names, slots))

    def exchanging(self, one: str, other: str) -> "Rule":
        """Exchange two variables, on the right side alone."""
        return Rule(self.pattern, self.with_variables({one: other, other: one}).template)


class _Run(NamedTuple):
    """A stretch of a pattern up to an x, or to the pattern's end."""

    literals: list[tuple[int, str]]
    singles: list[int]
    closing_x: int | None
    is_first: bool


@lru_cache(maxsize=2**12)
def _runs(pattern: Words) -> list[_Run]:
    """Cut the pattern after each x, and list the runs from right to left."""
    runs: list[_Run] = []
    literals: list[tuple[int, str]] = []
    singles: list[int] = []
    for position, token in enumerate(pattern):
        if not is_variable(token):
            literals.append((position, token))
        elif token[0] == "u":
            singles.insert(0, position)
        else:
            runs.append(_Run(literals, singles, position, is_first=not runs))
            literals, singles = [], []
    runs.append(_Run(literals, singles, None, is_first=not runs))
    return runs[::-1]


def _stand_at(literals: list[tuple[int, str]], words: Words, shift: int) -> bool:
    for position, word in literals:  # noqa: SIM110 (a generator here slows sampling markedly)
        if words[position + shift] != word:
            return False
    return True


# Grammars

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

    def replacing(self, old: Rule, new: Rule) -> "Grammar":
        return Grammar(tuple(new if rule == old else rule for rule in self.rules))

    def exact_key(self) -> frozenset[Rule]:
        """Give a key that is equal for the same set of rules, however variables are numbered."""
        return frozenset(map(_renumbered, self.rules))

    def structure_key(self, *, ordered: bool = True) -> tuple[str, ...]:
        """Give a key that is equal where the operator rules agree but for their names.

        >>> Grammar.from_rules(["dax -> RED", "x kiki u -> [u] [x]"]).structure_key()
        ('x1 f1 u1 -> [u1] [x1]',)
        """
        if ordered:
            return _anonymous(self.operators)
        return min(map(_anonymous, _orders_by_shape(self.operators)))


def _orders_by_shape(rules: Sequence[Rule]) -> Iterator[list[Rule]]:
    """Yield the rules sorted by shape, with ties in every order where they share names."""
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
    """Write the rule with placeholders for its words and colours.

    >>> shape(Rule.parse("u2 fep -> [u2] RED"))
    'u1 f1 -> [u1] c1'
    """
    return _anonymous([rule])[0]


@lru_cache(maxsize=2**14)
def _renumbered(rule: Rule) -> Rule:
    numbered = number_variables(rule.variables)
    return rule.with_variables(dict(zip(rule.variables, numbered, strict=True)))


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
        """Give an output's length without building it, or None past `most`. It spares memory.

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
        """Measure the nesting of the parse, at a fraction of the cost of building it."""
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


# The distribution of grammars that networks are meta-trained on.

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
    """Draw a right side, unshuffled. The `original` sampler relies on this order of draws."""
    slots = list(variables)
    while len(slots) < most and not (len(slots) >= fewest and rng.random() < STOP_PROBABILITY):
        slots.append(rng.choice(variables))
    return slots


def operator_rule(word: str, variables: Sequence[str], slots: Sequence[str]) -> Rule:
    """Make a rule whose word follows its first variable.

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
    """Tell whether the prior has rules of this form, however long the right side is.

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
    """List what `ANY_INPUT` may become, each as likely as the others."""
    phrases = (rule.pattern for rule in grammar.rules if len(rule.pattern) > 1)
    return [(ANY_PRIMITIVE,), *map(as_frame, phrases)]


def as_frame(pattern: Words) -> Words:
    """Replace each variable of a pattern by the symbol that it grows from."""
    symbols = {"u": ANY_PRIMITIVE, "x": ANY_INPUT}
    return tuple(symbols[token[0]] if is_variable(token) else token for token in pattern)


def lone_words(grammar: Grammar) -> list[str]:
    """List what `ANY_PRIMITIVE` may become, each as likely as the others."""
    return [rule.pattern[0] for rule in grammar.rules if len(rule.pattern) == 1]
