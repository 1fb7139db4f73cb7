"""What really came out of a sampler, which its parameters alone do not tell."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlc_lab.core.episodes import Episode
from mlc_lab.tasks.colours.grammar.grammars import shape
from mlc_lab.tasks.colours.grammar.prior import is_usual
from mlc_lab.tasks.colours.grammar.rules import Rule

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
        """Shares: of episodes, of queries, of operator rules, and how many an episode has."""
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
    """Lines to print."""
    titles = {
        "items": "Episodes by item",
        "input_lengths": "Queries by tokens",
        "output_lengths": "Answers by tokens",
        "left_sides": "Operator rules",
        "unusual_rules": "Episodes with a rule of an unusual shape",
    }
    lines = []
    for key, title in titles.items():
        shares = [f"{name}: {share:.1%}" for name, share in record[key].items()]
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
