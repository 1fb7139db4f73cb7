"""A probe's entries, and how they are planted in a grammar and shown in an episode."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.core.episodes import ARROW, Episode, Example, Vocabulary, Words
from mlc_lab.core.trees import Node
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import (
    ANY_INPUT,
    ANY_PRIMITIVE,
    CONCATENATION,
    SLOT,
    Grammar,
    Interpreter,
    NoParseError,
    Rule,
    TooLongError,
    as_frame,
    is_variable,
    lone_words,
)
from mlc_lab.tasks.colours.inputs import ANY_FRAME
from mlc_lab.tasks.colours.sampler import PairDrawer, ShortfallError, Wanted, cut

if TYPE_CHECKING:
    from mlc_lab.tasks.colours.conditions import Design

# Entries: rules with placeholders for names, and how they are planted in a sampled grammar.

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
    """Read an entry, given as its two sides or as one text with an arrow.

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
    entries, hosted = planting.entries, _replacing_entries(planting)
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


def _replacing_entries(planting: Planting) -> list[Rule]:
    """Give the operator entries that replace a sampled rule: those whose first operator is new."""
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
    for entry in _replacing_entries(planting):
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


def frames_of(
    templates: Sequence[Words],
    depth: int,
    grammar: Grammar,
    planted: Collection[Rule],
    longest: int,
    rng: Random,
) -> list[Words]:
    """Wrap the templates in `depth` other rules. Precedence can still move them in the parse."""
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


def fits(node: Node, words: Words, template: Words) -> bool:
    """Tell whether the node's span matches the template, and its own words are the template's.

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


# Whether a pair tells a planted rule from the rules that are nearly the same.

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
        """Tell whether the pair uses the rule, and each of these misreadings gets it wrong."""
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
    for one, other in combinations(rule.variables, 2):
        yield f"{one} and {other} exchanged", grammar.replacing(rule, rule.exchanging(one, other))
    for variable in rule.variables:
        if variable[0] == "x":
            unused_name = "u" + "0" * max(map(len, rule.variables))
            narrowed = rule.with_variables({variable: unused_name})
            yield f"{variable} as a single token", grammar.replacing(rule, narrowed)
    primitives = lone_words(grammar)
    if operators := [word for word in dict.fromkeys(rule.words) if word not in primitives]:
        as_primitives = (Rule((word,), (_SOME_COLOUR,)) for word in operators)
        others = (r for r in grammar.rules if r != rule)
        yield "the operator as a primitive", Grammar((*as_primitives, *others))


# An episode of one grammar in which nothing is planted.

# Short inputs run out, so a support is a random part of as many pairs as a usual episode has.
_SPARE_PAIRS = 10


def plain_episode(drawer: PairDrawer, design: "Design") -> Episode:
    support, query = design.support, design.query
    if design.nested_around is not None:
        return _nested(drawer, design, design.nested_around)
    if support.admits_the_same_pairs_as(query):
        pairs = drawer.shuffled(Wanted(support), support.nsupport + query.nquery)
        return cut(drawer.grammar, pairs, query)
    shown = draw_support(drawer, support)
    asked = drawer.take(Wanted(query), query.nquery, used=shown)
    return Episode(tuple(shown), enough_queries(asked, query), drawer.grammar)


def draw_support(
    drawer: PairDrawer,
    parameters: Parameters,
    keeps: Callable[[Example], bool] | None = None,
    used: Sequence[Example] = (),
    spare: int = _SPARE_PAIRS,
) -> list[Example]:
    pairs = drawer.shuffled(Wanted(parameters, keeps=keeps), parameters.nsupport + spare, used)
    return _enough_support(pairs, parameters)


def enough_queries(pairs: Sequence[Example], parameters: Parameters) -> tuple[Example, ...]:
    if len(pairs) < parameters.fewest_queries:
        remedy = "Set min_nquery lower, or widen" if pairs else "Widen"
        raise ShortfallError(
            f"had {'too few' if pairs else 'no'} queries outside the support, where "
            f"{parameters.fewest_queries} are needed with {parameters.describe_pairs()}. "
            f"{remedy} these limits"
        )
    return tuple(pairs)


def _enough_support(pairs: list[Example], parameters: Parameters) -> list[Example]:
    if len(pairs) < parameters.nsupport:
        raise ShortfallError(
            f"had too few pairs for nsupport {parameters.nsupport} with "
            f"{parameters.describe_pairs()}. Lower nsupport, or widen these limits"
        )
    return pairs[: parameters.nsupport]


def _nested(drawer: PairDrawer, design: "Design", usual_size: int) -> Episode:
    """Draw an episode whose queries are the same at every size, and whose supports are nested."""
    support, query = design.support, design.query
    if support.admits_the_same_pairs_as(query):
        pairs = drawer.shuffled(Wanted(support), usual_size + query.nquery)
        asked, shown = pairs[: query.nquery], pairs[query.nquery :]
    else:
        asked = drawer.take(Wanted(query), query.nquery)
        shown = drawer.shuffled(Wanted(support), usual_size + _SPARE_PAIRS, asked)
    shown += drawer.take(Wanted(support), max(0, support.nsupport - len(shown)), asked + shown)
    return Episode(
        tuple(_enough_support(shown, support)), enough_queries(asked, query), drawer.grammar
    )


# An episode of one grammar with planted entries, in which support and queries are fair.

_TELLING_PAIRS = 2
_WAYS_OF_NESTING = 2

Misreadings: TypeAlias = Mapping[Rule, Sequence[str]]
"""For each entry, the misreadings that a telling pair must rule out."""


class Standards(NamedTuple):
    support: Misreadings
    query: Misreadings


class PlantedEpisode:
    """The pairs that one planted grammar offers, and the episode made of them."""

    def __init__(self, drawer: PairDrawer, planted: Planted, design: "Design") -> None:
        assert design.planting is not None
        self.drawer, self._planted, self._design = drawer, planted, design
        self._planting: Planting = design.planting
        self.witnesses = {e: Witness(planted.grammar, rule) for e, rule in planted.rules.items()}

    def draw(self, standards: Standards) -> Episode:
        planting, query = self._planting, self._design.query
        lone = [self._alone(entry) for entry in planting.primitives]
        if planting.hold_out_bare:
            support = self._support(lone, standards.support)
            support.remove(lone[0])
            return Episode(tuple(support), (lone[0],), self._planted.grammar)
        wanted = self.queries(standards.query)
        demonstrated = []
        if planting.demonstrations:
            demonstrated = self.drawer.take(wanted, planting.demonstrations)
        elif planting.depth and not is_lone(asked_entries(planting)[0]):
            demonstrated, wanted = self._show_precedence(wanted)
        support = self._support(lone + demonstrated, standards.support)
        queries = self.drawer.take(wanted, query.nquery, used=support)
        try:
            return Episode(tuple(support), enough_queries(queries, query), self._planted.grammar)
        except ShortfallError as shortfall:
            note = "A query must also fit a template at its depth, and be diagnostic"
            raise ShortfallError(f"{shortfall}. {note}") from None

    def queries(self, misreadings: Misreadings) -> Wanted:
        planting, planted, parameters = self._planting, self._planted, self._design.query
        asked = asked_entries(planting)
        rules, depth = [planted.rules[entry] for entry in asked], planting.depth
        is_about_operators = not is_lone(asked[0])
        forms = [tuple(map(planted.words.get, form, form)) for form in planting.templates]
        if not forms and (is_about_operators or depth):
            forms = [rule.pattern for rule in rules]

        def is_deep_enough(tree: Node) -> bool:
            shallowest = min((d for d, n in tree.with_depths() if n.rule in rules), default=None)
            if shallowest is None:
                return False
            return shallowest >= depth if planting.templates or not forms else shallowest == depth

        def keeps(pair: Example) -> bool:
            if len(pair.input) == 1 or not any(
                self._is_telling(e, pair, misreadings) for e in asked
            ):
                return False
            tree = self.drawer.interpreter.parse(pair.input)
            if not is_deep_enough(tree):
                return False
            nodes = (node for own, node in tree.with_depths() if own == depth)
            return not forms or any(fits(n, pair.input, f) for n in nodes for f in forms)

        frames: Sequence[tuple[str, ...]] = ANY_FRAME
        if forms and planting.mode == "construct":
            longest, rng = parameters.input_lengths[-1], self.drawer.rng
            frames = frames_of(forms, depth, planted.grammar, rules, longest, rng)
        return Wanted(parameters, frames, keeps, is_deep_enough if is_about_operators else None)

    def uses_in_support(self, entry: Rule, misreadings: Misreadings) -> Wanted:
        frames = ANY_FRAME if is_lone(entry) else [as_frame(self._planted.rules[entry].pattern)]
        return Wanted(
            self._design.support,
            frames,
            lambda pair: self._may_be_shown(pair) and self._is_telling(entry, pair, misreadings),
        )

    def _show_precedence(self, wanted: Wanted) -> tuple[list[Example], Wanted]:
        """Draw a support pair for each nesting that queries use, to show which rule wins."""
        shown: list[Example] = []
        frames = []
        for frame in self.drawer.rng.sample(wanted.frames, len(wanted.frames)):
            alike = replace(wanted, parameters=self._design.support, frames=[frame])
            found = self.drawer.take(alike, 1, shown)
            shown += found
            frames += [frame] * len(found)
            if len(frames) == _WAYS_OF_NESTING:
                break
        if not frames:
            raise ShortfallError(
                f"had no diagnostic pair at depth {self._planting.depth} with "
                f"{self._design.support.describe_pairs()}, which the support needs to show the "
                "rules' order. Lower depth, or widen the support's limits"
            )
        return shown, replace(wanted, frames=frames)

    def _support(self, fixed: list[Example], misreadings: Misreadings) -> list[Example]:
        """Draw an ordinary support, and replace as few pairs as possible by the needed ones."""
        ordinary = draw_support(self.drawer, self._design.support, self._may_be_shown)
        needed = list(fixed)
        for entry in self._planting.entries:
            count = self._telling_pairs_needed(entry)
            have = [
                p
                for p in dict.fromkeys(needed + ordinary)
                if self._is_telling(entry, p, misreadings)
            ]
            wanted = self.uses_in_support(entry, misreadings)
            have += self.drawer.take(wanted, max(0, count - len(have)), needed + ordinary)
            if len(have) < count:
                raise ShortfallError(
                    f"had no {count} diagnostic support pairs for '{entry}' with "
                    f"{self._design.support.describe_pairs()}. Widen these limits, or "
                    "move the entry up if an earlier one matches all that it does"
                )
            needed += have[:count]
        needed = list(dict.fromkeys(needed))
        if len(needed) > len(ordinary):
            raise ShortfallError(
                f"needed {len(needed)} support pairs to show the entries. Raise nsupport"
            )
        others = [pair for pair in ordinary if pair not in needed]
        support = needed + others[: len(ordinary) - len(needed)]
        self.drawer.rng.shuffle(support)
        return support

    def _telling_pairs_needed(self, entry: Rule) -> int:
        planting = self._planting
        if not is_lone(entry):
            return 0 if planting.demonstrations else _TELLING_PAIRS
        if planting.only_bare:
            return 1
        is_held_out = planting.hold_out_bare and entry == planting.primitives[0]
        return _TELLING_PAIRS + is_held_out

    def _may_be_shown(self, pair: Example) -> bool:
        planting, rules = self._planting, self._planted.rules
        bare = [rules[entry].pattern[0] for entry in planting.primitives if planting.only_bare]
        if len(pair.input) > 1 and any(word in pair.input for word in bare):
            return False
        if planting.demonstrations:
            nodes = self.drawer.interpreter.parse(pair.input).walk()
            return {n.rule for n in nodes}.isdisjoint(rules[entry] for entry in planting.operators)
        return True

    def _is_telling(self, entry: Rule, pair: Example, misreadings: Misreadings) -> bool:
        return self.witnesses[entry].is_telling(pair, misreadings.get(entry, ()))

    def _alone(self, entry: Rule) -> Example:
        rule = self._planted.rules[entry]
        return Example(rule.pattern, rule.template)


def asked_entries(planting: Planting) -> list[Rule]:
    """Give the entries that queries are about: the operators, unless the templates name none."""
    named = {token for template in planting.templates for token in template}
    only_primitives = any(e.pattern[0] in named for e in planting.primitives) and not any(
        token[0] == "f" for token in named
    )
    return planting.primitives if only_primitives or not planting.operators else planting.operators
