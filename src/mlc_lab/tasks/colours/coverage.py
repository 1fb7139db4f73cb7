"""Whether episodes lie inside the designs that a network was trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.core.task import IN_RANGE, NO, PARTLY, UNKNOWN, YES
from mlc_lab.core.trees import measure
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.designs.wide_prior import WidePrior
from mlc_lab.tasks.colours.grammar.grammars import (
    Grammar,
    NoParseError,
    Rule,
    TooLongError,
    has_synonyms,
    is_usual,
    shape,
)

_ORDINARY: Mapping[str, Any] = {"support": {}, "query": {}}


def covered(
    components: Sequence[Mapping[str, Any]], design: Mapping[str, Any], episodes: Sequence[Episode]
) -> str:
    """`design` has the keys of `Design.record`, unless the episodes came from files."""
    known = [component for component in components if "query" in component]
    if "query" in design and any(is_same_design(c, design) for c in known):
        return YES
    if any(episode.grammar is None for episode in episodes):
        return UNKNOWN
    ranges = list(map(_Range, known))
    inside: list[bool] = []
    for episode in episodes:
        fitting = [r for r in ranges if r.holds_task(episode)]
        inside += [any(r.holds_query(q, episode) for r in fitting) for q in episode.queries]
    if all(inside):
        return IN_RANGE
    if len(known) < len(components):
        return UNKNOWN
    return PARTLY if any(inside) else NO


def is_same_design(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return _essence(one) == _essence(other)


def are_ordinary(episodes: Sequence[Episode]) -> bool:
    return covered([_ORDINARY], {}, episodes) == IN_RANGE


def limits_only_sizes(design: Mapping[str, Any]) -> bool:
    """Whether it is the benchmark's design, but for the lengths and nesting of its queries."""
    counts = Parameters(**design["query"]).measure_ranges.keys() - {"nesting"}
    return not counts and is_same_design({**design, "query": {}}, _ORDINARY)


def _essence(design: Mapping[str, Any]) -> object:
    """Without what changes only how many queries there are, or how they are found."""
    sides = [Parameters(**design[side]) for side in ("support", "query")]
    planting = {**design.get("planting", {}), "mode": None}
    planting["entries"] = [shape(Rule.parse(entry)) for entry in planting.get("entries", ())]
    grammars = sides[0].model_dump(include={"nsupport", "nprims", "minlen_rules", "maxlen_rules"})
    pairs = [(p.input_lengths, p.output_lengths, p.measure_ranges) for p in sides]
    return (
        planting,
        grammars,
        sides[0].nrules,
        sides[0].unary_rule_counts,
        pairs,
        design.get("prior"),
    )


class _Range:
    """The sizes, rule shapes, lengths and counts that one design allows."""

    def __init__(self, design: Mapping[str, Any]) -> None:
        self._support, self._query = Parameters(**design["support"]), Parameters(**design["query"])
        self._entries = list(map(Rule.parse, design.get("planting", {}).get("entries", ())))
        self._prior = WidePrior(**design["prior"]) if "prior" in design else None
        self._allows = cache(self._allows_rule)

    def holds_task(self, episode: Episode) -> bool:
        grammar, limits = episode.grammar, self._support
        assert grammar is not None
        operators = {rule.words[0] for rule in grammar.operators}
        unary = sum(len(rule.variables) == 1 for rule in grammar.operators)
        return (
            (len(episode.support), len(grammar.primitives)) == (limits.nsupport, limits.nprims)
            and len(operators) == limits.nrules
            and (bool(self._entries or self._prior) or unary in limits.unary_rule_counts)
            and all(map(self._allows, grammar.rules))
            and has_synonyms(grammar.rules) <= has_synonyms(self._entries)
            and all(_fits(pair, limits, grammar) for pair in episode.support)
        )

    def holds_query(self, query: Example, episode: Episode) -> bool:
        assert episode.grammar is not None
        return _fits(query, self._query, episode.grammar)

    def _allows_rule(self, rule: Rule) -> bool:
        if shape(rule) in map(shape, self._entries):
            return True
        if self._prior and (self._prior.adds(rule) or self._prior.holds_out(rule)):
            return self._prior.adds(rule)
        limits = self._support
        has_size = limits.minlen_rules <= len(rule.slots) <= limits.maxlen_rules
        return is_usual(rule) and (has_size or not rule.is_operator)


def _fits(pair: Example, limits: Parameters, grammar: Grammar) -> bool:
    if len(pair.input) not in limits.input_lengths or len(pair.output) not in limits.output_lengths:
        return False
    if not limits.measure_ranges:
        return True
    with suppress(NoParseError, TooLongError):
        measures = measure(grammar.parse(pair.input))
        return all(getattr(measures, name) in r for name, r in limits.measure_ranges.items())
    return False
