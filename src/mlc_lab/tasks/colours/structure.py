"""What a set of episodes holds, and whether a test lies within it."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import chain
from typing import Any

from mlc_lab.core.episodes import Episode, Example, Words
from mlc_lab.core.task import IN_RANGE, NO, PARTLY, UNKNOWN, YES
from mlc_lab.core.trees import Measures, Node, measure
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import (
    Grammar,
    NoParseError,
    Rule,
    TooLongError,
    has_synonyms,
    is_usual,
    shape,
)
from mlc_lab.tasks.colours.grammar.hypotheses import is_searchable
from mlc_lab.tasks.colours.wide_prior import WidePrior

# Whether episodes lie inside the designs that a network was trained on.

_ORDINARY: Mapping[str, Any] = {"support": {}, "query": {}}


def covered(
    components: Sequence[Mapping[str, Any]], design: Mapping[str, Any], episodes: Sequence[Episode]
) -> str:
    """Give `trained_on`: whether the components of training hold this design or its episodes.

    `design` has the keys of `Design.record`, unless the episodes came from files.
    """
    known = [component for component in components if "query" in component]
    if "query" in design and any(is_same_design(c, design) for c in known):
        return YES
    if any(episode.grammar is None for episode in episodes):
        return UNKNOWN
    ranges = [_range_of(json.dumps(component)) for component in known]
    inside: set[bool] = set()
    for episode in episodes:
        # Queries are checked first, as that costs far less than checking a whole task.
        holders = [[r for r in ranges if r.holds_query(q, episode)] for q in episode.queries]
        fitting = {r for r in set(chain(*holders)) if r.holds_task(episode)}
        inside.update(not fitting.isdisjoint(own) for own in holders)
        if inside == {True, False}:
            break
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
    """Tell whether it is the benchmark's design, but for the lengths and nesting of its queries."""
    counts = Parameters(**design["query"]).measure_ranges.keys() - {"nesting"}
    return not counts and is_same_design({**design, "query": {}}, _ORDINARY)


def _essence(design: Mapping[str, Any]) -> object:
    """Strip a design of what changes only how many queries there are, or how they are found."""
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
        design.get("flattens"),
    )


class _Range:
    """The sizes, rule shapes, lengths and counts that one design allows."""

    def __init__(self, design: Mapping[str, Any]) -> None:
        self._support = Parameters(**design["support"])
        self._entries = list(map(Rule.parse, design.get("planting", {}).get("entries", ())))
        self._prior = WidePrior(**design["prior"]) if "prior" in design else None
        self._allows = cache(self._allows_rule)
        self._fits_support = _pair_test(self._support)
        self.holds_query = _pair_test(Parameters(**design["query"]))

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
            and all(self._fits_support(pair, episode) for pair in episode.support)
        )

    def _allows_rule(self, rule: Rule) -> bool:
        if shape(rule) in map(shape, self._entries):
            return True
        if self._prior and (self._prior.adds(rule) or self._prior.holds_out(rule)):
            return self._prior.adds(rule)
        limits = self._support
        has_size = limits.minlen_rules <= len(rule.slots) <= limits.maxlen_rules
        return is_usual(rule) and (has_size or not rule.is_operator)


@lru_cache(maxsize=64)  # Every condition of a report asks the same designs about the same rules.
def _range_of(design: str) -> _Range:
    return _Range(json.loads(design))


def _pair_test(limits: Parameters) -> Callable[[Example, Episode], bool]:
    """Make a test of whether a pair of an episode lies within these limits."""
    inputs, outputs, ranges = limits.input_lengths, limits.output_lengths, limits.measure_ranges

    def fits(pair: Example, episode: Episode) -> bool:
        if len(pair.input) not in inputs or len(pair.output) not in outputs:
            return False
        if not ranges:
            return True
        assert episode.grammar is not None
        with suppress(NoParseError, TooLongError):
            measures = measure(episode.grammar.parse(pair.input))
            return all(getattr(measures, name) in values for name, values in ranges.items())
        return False

    return fits


# What really came out of a sampler, which its parameters alone do not tell.

_MOST_SHAPES_SHOWN = 6


@dataclass
class Tally:
    items: Counter[str] = field(default_factory=Counter)
    """Episodes, by the item of a mixture that gave them."""
    input_lengths: Counter[int] = field(default_factory=Counter)
    output_lengths: Counter[int] = field(default_factory=Counter)
    rules: Counter[Rule] = field(default_factory=Counter)

    def count(self, episode: Episode, item: str = "") -> None:
        self.items[item] += 1
        self.input_lengths.update([len(query.input) for query in episode.queries])
        self.output_lengths.update([len(query.output) for query in episode.queries])
        self.rules.update(episode.grammar.rules if episode.grammar else ())

    def absorb(self, other: "Tally") -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)

    def record(self) -> dict[str, Any]:
        """Give the counts as shares, and the unusual rules as a mean for each episode."""
        left_sides, unusual = Counter[str](), Counter[str]()
        for rule, count in self.rules.items():
            if rule.is_operator:
                left_sides[shape(rule).partition(" ->")[0]] += count
            if not is_usual(rule):
                unusual[shape(rule)] += count
        episodes = self.items.total()
        return {
            "episodes": episodes,
            "items": _shares(sorted(self.items.items())) if any(self.items) else {},
            "input_lengths": _shares(sorted(self.input_lengths.items())),
            "output_lengths": _shares(sorted(self.output_lengths.items())),
            "left_sides": _shares(_commonest_first(left_sides)),
            "unusual_rules": {s: round(n / episodes, 6) for s, n in _commonest_first(unusual)},
        }


def describe_tally(record: Mapping[str, Any]) -> list[str]:
    """Turn a tally's record into lines to print."""
    titles = {
        "items": "Episodes by item",
        "input_lengths": "Queries by tokens",
        "output_lengths": "Answers by tokens",
        "left_sides": "Operator rules",
        "unusual_rules": "Rules of an unusual shape, per episode",
    }
    lines = []
    for key, title in titles.items():
        form = ".3f" if key == "unusual_rules" else ".1%"
        shares = [f"{name}: {share:{form}}" for name, share in record[key].items()]
        if key == "unusual_rules" and (more := shares[_MOST_SHAPES_SHOWN:]):
            shares[_MOST_SHAPES_SHOWN:] = [f"and {len(more)} more"]
        if shares:
            lines.append(f"  {title}. {'; '.join(shares)}")
    return lines


def _commonest_first(counts: Counter[str]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _shares(counts: Iterable[tuple[object, int]]) -> dict[str, float]:
    by_name = {str(name): count for name, count in counts}
    total = sum(by_name.values())
    return {name: round(count / total, 6) for name, count in by_name.items()}


# What a split of a dataset is made of, and how much of one split another has seen.

GRAMMAR_KEYS: Mapping[str, Callable[[Grammar], Hashable]] = {
    "exact": Grammar.exact_key,
    "structure_ordered": Grammar.structure_key,
    "structure_unordered": lambda grammar: grammar.structure_key(ordered=False),
}
PARSE_SHAPE, RULE_SHAPE = "query_parse_shape", "rule_shape"


@dataclass
class Census:
    """Counts over a split. With `sought`, only those grammars and parse shapes are remembered."""

    sought: "Census | None" = None
    episodes: int = 0
    features: dict[str, Counter[int | str]] = field(default_factory=lambda: defaultdict(Counter))
    keys: dict[str, Counter[Hashable]] = field(default_factory=lambda: defaultdict(Counter))

    @staticmethod
    def of(episodes: Iterable[Episode], sought: "Census | None" = None) -> "Census":
        census = Census(sought)
        for episode in episodes:
            census._add(episode)
        return census

    def _add(self, episode: Episode) -> None:
        self.episodes += 1
        pairs, features = episode.support + episode.queries, self.features
        features["input_length"].update([len(pair.input) for pair in pairs])
        features["output_length"].update([len(pair.output) for pair in pairs])
        if (grammar := episode.grammar) is None:
            return
        features[RULE_SHAPE].update(map(shape, grammar.operators))
        for name, key in GRAMMAR_KEYS.items():
            self._remember(name, [key(grammar)])
        parses = list(filter(None, parse_shapes(grammar, (pair.input for pair in pairs))))
        for name, values in zip(
            Measures._fields, zip(*(m for _, m in parses), strict=True), strict=False
        ):
            features[name].update(values)
        if self.sought is None:
            parses = list(filter(None, parse_shapes(grammar, episode.task.queries)))
        self._remember(PARSE_SHAPE, [parse_shape for parse_shape, _ in parses])

    def _remember(self, name: str, keys: Iterable[Hashable]) -> None:
        sought = self.sought.keys[name] if self.sought else None
        self.keys[name].update([key for key in keys if sought is None or key in sought])

    def overlap(self, validation: "Census") -> list[dict[str, object]]:
        """Count the grammars and query parse shapes of validation that this split has too."""
        rows: list[dict[str, object]] = []
        for name in (*GRAMMAR_KEYS, PARSE_SHAPE):
            counts = validation.keys[name]
            seen = sum(count for key, count in counts.items() if key in self.keys[name])
            share = seen / counts.total() if counts else None
            rows.append({"by": name, "seen": seen, "of": counts.total(), "share": share})
        return rows

    def rows(self) -> Iterator[dict[str, object]]:
        for feature, counts in self.features.items():
            total = counts.total()
            order = counts.most_common() if feature == RULE_SHAPE else sorted(counts.items())
            for value, count in order:
                yield {"feature": feature, "value": value, "count": count, "share": count / total}

    def distances(self, other: "Census") -> dict[str, float]:
        """Give the total variation distance between the two splits, for each feature."""
        distances = {}
        for feature, ours in self.features.items():
            if ours and (theirs := other.features.get(feature)):
                n, m = ours.total(), theirs.total()
                gaps = sorted(abs(ours[v] / n - theirs[v] / m) for v in ours.keys() | theirs.keys())
                distances[feature] = sum(gaps) / 2
        return distances


def parse_shapes(
    grammar: Grammar, inputs: Iterable[Words]
) -> Iterator[tuple[str, Measures] | None]:
    """Yield each input's parse, as its rules' shapes in prefix order, and its measures."""
    shapes = [shape(rule) for rule in grammar.rules]
    names = {
        word: f"w{i}" for i, word in enumerate(w for rule in grammar.rules for w in rule.words)
    }
    if is_searchable(grammar):
        # Primitives of one shape parse alike, so inputs that differ only in them share the work.
        first = {shape(rule): names[rule.pattern[0]] for rule in reversed(grammar.primitives)}
        same = {rule.pattern[0]: first[shape(rule)] for rule in grammar.primitives}
    else:
        same = {}
    left_sides = tuple(
        " ".join(map(names.get, rule.pattern, rule.pattern)) for rule in grammar.rules
    )
    names |= same
    for words in inputs:
        found = _rules_in_parse(left_sides, tuple([names.get(word, "?") for word in words]))
        yield found and (" | ".join([shapes[index] for index in found[0]]), found[1])


@lru_cache(maxsize=2**18)
def _rules_in_parse(
    left_sides: tuple[str, ...], words: Words
) -> tuple[tuple[int, ...], Measures] | None:
    """Give the indices of a parse's rules, and its measures. Only the left sides decide them."""
    grammar = Grammar.from_rules(f"{left} -> c" for left in left_sides)
    try:
        tree: Node = grammar.parse(words)
    except (NoParseError, TooLongError):
        return None
    return tuple(grammar.rules.index(node.rule) for node in tree.walk()), measure(tree)
