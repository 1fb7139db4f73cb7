"""Entries: rules with placeholders for names, and how they are planted in a sampled grammar."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.core.episodes import Vocabulary
from mlc_lab.core.examples import ARROW, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_INPUT,
    ANY_PRIMITIVE,
    CONCATENATION,
    SLOT,
    Grammar,
    Rule,
    as_frame,
    is_variable,
    lone_words,
)
from mlc_lab.tasks.colours.samplers.episodes import ShortfallError

_WORD, _COLOUR = re.compile(r"[fp][0-9]+"), re.compile(r"c[0-9]+")


@dataclass(frozen=True, slots=True)
class Planting:
    """What a probe plants, and how its episodes show and ask it."""

    entries: tuple[Rule, ...]
    host_arity: int | None = None
    mode: Literal["construct", "filter"] = "construct"
    templates: tuple[Words, ...] = ()
    depth: int = 0
    only_bare: bool = False
    hold_out_bare: bool = False
    demonstrations: int | None = None

    @property
    def primitives(self) -> list[Rule]:
        return [entry for entry in self.entries if is_lone(entry)]

    @property
    def operators(self) -> list[Rule]:
        return [entry for entry in self.entries if not is_lone(entry)]


@dataclass(frozen=True, slots=True)
class Planted:
    grammar: Grammar
    rules: Mapping[Rule, Rule]
    """The rule that each entry became."""
    words: Mapping[str, str]
    """The word that each placeholder became."""


def is_lone(rule: Rule) -> bool:
    return len(rule.pattern) == 1


def parse_entry(entry: object) -> Rule:
    """
    >>> print(parse_entry(["u1 f1 u2", "[u2] c1"]))
    u1 f1 u2 -> [u2] c1
    """
    try:
        return _parse_entry(entry)
    except UserError as error:
        raise UserError(f"The entry {repr(entry)[:200]} is malformed. {error}") from None


def _parse_entry(entry: object) -> Rule:
    if isinstance(entry, list | tuple) and [type(side) for side in entry] == [str, str]:
        entry = " -> ".join(entry)
    if not isinstance(entry, str):
        raise UserError('Give a left and a right side, as in ["u1 f1 u2", "[u2] [u1]"].')
    left, *right = ARROW.split(entry)
    for token in left.split():
        if not is_variable(token) and not _WORD.fullmatch(token):
            known = ["u1", "u2", "x1", "x2", "f1", "f2", "p1", "p2"]
            raise UserError(f"Its left side has {token!r}. {suggest(token, known)}")
    variables = dict.fromkeys(filter(is_variable, left.split()))
    for name in SLOT.findall(" ".join(right)):
        if name not in variables:
            remedy = suggest(name, variables) if variables else "Write colours, as in c1 c2."
            raise UserError(f"Its left side has no variable {name!r}. {remedy}")
    rule = Rule.parse(entry)
    for colour in rule.colours:
        if not _COLOUR.fullmatch(colour):
            known = ["c1", "c2", "c3", *(f"[{variable}]" for variable in variables)]
            raise UserError(f"Its right side has {colour!r}. {suggest(colour, known)}")
    if is_lone(rule) and rule.pattern[0][0] == "f":
        raise UserError("A word on its own is a primitive: write p1, p2 and so on.")
    return rule


def placeholders(rules: Sequence[Rule], kind: Literal["f", "p", "c"]) -> list[str]:
    tokens = (token for rule in rules for token in (*rule.words, *rule.colours))
    return list(dict.fromkeys(token for token in tokens if token[0] == kind))


def check_room(planting: Planting, parameters: Parameters, vocabulary: Vocabulary) -> None:
    """Raise unless grammars of this size, and the vocabulary, can hold the entries."""
    entries, hosted = planting.entries, _hosted(planting)
    primitives, colours = placeholders(entries, "p"), placeholders(entries, "c")
    if len(primitives) > parameters.nprims:
        raise UserError(
            f"The entries name {len(primitives)} primitives, and nprims is {parameters.nprims}. "
            "Raise nprims."
        )
    arities = [_host_arity(entry, planting) for entry in hosted]
    if not any(
        arities.count(1) <= unary and arities.count(2) <= parameters.nrules - unary
        for unary in parameters.unary_rule_counts
    ):
        raise UserError(
            f"The entries take the places of {arities.count(1)} unary and {arities.count(2)} "
            f"binary rules, which nrules {parameters.nrules}, n_unary_rules and n_binary_rules "
            "do not leave. Raise them, or change host_arity."
        )
    further_words = len(placeholders(entries, "f")) - sum(map(_has_operator, hosted))
    for kind, needed, there in (
        ("words", parameters.nprims + parameters.nrules + further_words, vocabulary.words),
        (
            "colours",
            parameters.nprims - len(planting.primitives) + len(colours),
            vocabulary.colours,
        ),
    ):
        if needed > len(there):
            raise UserError(
                f"With nprims {parameters.nprims} and nrules {parameters.nrules}, the entries need "
                f"{needed} {kind}, and the vocabulary has {len(there)}. Lower one of them."
            )


def plant(planting: Planting, grammar: Grammar, vocabulary: Vocabulary, rng: Random) -> Planted:
    entries = planting.entries
    names = placeholders(entries, "p")
    words = dict(zip(names, rng.sample(lone_words(grammar), len(names)), strict=True))
    hosts = _choose_hosts(planting, grammar, rng)
    taken = {word for rule in grammar.rules for word in rule.words}
    spare_words = [word for word in vocabulary.words if word not in taken]
    rng.shuffle(spare_words)
    for entry in planting.operators:
        unnamed = [name for name in placeholders([entry], "f") if name not in words]
        own = list(hosts[entry].words) if entry in hosts else []
        words |= {name: (own or spare_words).pop() for name in unnamed}

    by_word = {rule.pattern[0]: rule for rule in grammar.primitives}
    hosts |= {entry: by_word[words[entry.pattern[0]]] for entry in planting.primitives}
    in_use = {c for rule in grammar.rules if rule not in hosts.values() for c in rule.colours}
    names = placeholders(entries, "c")
    free = [colour for colour in vocabulary.colours if colour not in in_use]
    colours = dict(zip(names, rng.sample(free, len(names)), strict=True))

    planted = {entry: entry.rename(words, colours) for entry in entries}
    in_place = {host: planted[entry] for entry, host in hosts.items()}
    rules = [in_place.get(rule, rule) for rule in grammar.rules]
    for index, entry in enumerate(entries):
        if entry not in hosts:
            # It uses an earlier entry's operator, and so follows that entry.
            word = placeholders([entry], "f")[0]
            last = max(rules.index(planted[e]) for e in entries[:index] if word in e.words)
            rules.insert(last + 1, planted[entry])
    assert rules[-1] == CONCATENATION
    return Planted(Grammar(tuple(rules)), planted, words)


def _has_operator(entry: Rule) -> bool:
    return bool(placeholders([entry], "f"))


def _hosted(planting: Planting) -> list[Rule]:
    """The operator entries that replace a sampled rule: those whose first operator is new."""
    entries = planting.operators
    return [
        entry
        for index, entry in enumerate(entries)
        if not {*placeholders([entry], "f")[:1]} & {*placeholders(entries[:index], "f")}
    ]


def _host_arity(entry: Rule, planting: Planting) -> int:
    return planting.host_arity or min(2, max(1, len(entry.variables)))


def _choose_hosts(planting: Planting, grammar: Grammar, rng: Random) -> dict[Rule, Rule]:
    hosts: dict[Rule, Rule] = {}
    for entry in _hosted(planting):
        arity = _host_arity(entry, planting)
        free = [
            r for r in grammar.operators if len(r.variables) == arity and r not in hosts.values()
        ]
        if not free:
            raise ShortfallError(f"had no rule with {arity} arguments to replace. Raise nrules")
        hosts[entry] = rng.choice(free)
    return hosts


# Templates: the forms of a probe's queries, as frames to fill and as tests of a parse.

_MOST_FRAMES = 64


def frames(
    templates: Sequence[Words],
    depth: int,
    grammar: Grammar,
    planted: Collection[Rule],
    longest: int,
    rng: Random,
) -> list[Words]:
    """The templates inside `depth` other rules. Precedence can still move them in the parse."""
    wrappers = [as_frame(r.pattern) for r in grammar.rules if r.variables and r not in planted]
    found = list(map(as_frame, templates))
    for _ in range(depth):
        wrapped = (
            (*wrapper[:at], *inner, *wrapper[at + 1 :])
            for inner in found
            for wrapper in wrappers
            for at, symbol in enumerate(wrapper)
            if symbol is ANY_INPUT or (symbol is ANY_PRIMITIVE and len(inner) == 1)
        )
        found = [frame for frame in dict.fromkeys(wrapped) if len(frame) <= longest]
        if len(found) > _MOST_FRAMES:
            found = rng.sample(found, _MOST_FRAMES)
    return [frame for frame in found if len(frame) <= longest]


def levels(tree: Node) -> Iterator[list[Node]]:
    """The nodes at depth 0, 1 and so on."""
    level = [tree]
    while level:
        yield level
        level = [child for node in level for child in node.children]


def shallowest_use(tree: Node, rules: Collection[Rule]) -> int | None:
    depths = (d for d, level in enumerate(levels(tree)) if any(n.rule in rules for n in level))
    return next(depths, None)


def fits(node: Node, words: Words, template: Words) -> bool:
    """The node's span has the template's form, and the node's own words are the template's.

    >>> grammar = Grammar.from_rules(["a -> A", "x1 f x2 -> [x2] [x1]"])
    >>> words = ("a", "f", "a", "f", "a")
    >>> [fits(grammar.parse(words), words, t) for t in [("x1", "f", "u1"), ("u1", "f", "x1")]]
    [True, False]
    """
    start, end = node.input_span
    if len(template) == 1 and as_frame(template) != template:
        return template[0][0] == "x" or end - start == 1
    spans = Rule(template, ("",)).match(words[start:end])
    if spans is None:
        return False
    filled = {start + at for left, right in spans for at in range(left, right)}
    below = {at for child in node.children for at in range(*child.input_span)}
    return filled <= below
