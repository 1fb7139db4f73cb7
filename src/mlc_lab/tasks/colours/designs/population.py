"""The grammars that can meet every cell of a sweep, so that its curve keeps one population."""

from collections.abc import Hashable
from functools import lru_cache

from mlc_lab.base.randomness import stream
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.samplers.fast_sampler import sample_grammar
from mlc_lab.tasks.colours.samplers.pairs import PairDrawer

_PILOT_GRAMMARS = 200
_LEAST_SHARE = 0.05


class Population:
    def __init__(self, cells: tuple[Parameters, ...]) -> None:
        # The cell that failed last is asked first: the order changes only the time.
        self._cells = list(reversed(cells))
        self._known: dict[Hashable, bool] = {}

    def __contains__(self, grammar: Grammar) -> bool:
        # Lengths and counts depend on neither names nor the order within a right side.
        key = tuple((rule.variables, *sorted(rule.template)) for rule in grammar.operators)
        if key not in self._known:
            drawer = PairDrawer(stream(0), grammar)
            unmet = next((c for c in self._cells if not drawer.has(c, c.fewest_queries)), None)
            self._cells.sort(key=lambda cell: cell is not unmet)
            self._known[key] = unmet is None
        return self._known[key]


@lru_cache(maxsize=16)
def common_population(cells: tuple[Parameters, ...], vocabulary: Vocabulary) -> Population | None:
    """None if too few grammars are in it. A fixed pilot decides, whatever the seed."""
    population, rng = Population(cells), stream(0, "pilot")
    members = 0
    for _ in range(_PILOT_GRAMMARS):
        members += sample_grammar(rng, cells[0], vocabulary) in population
        if members >= _LEAST_SHARE * _PILOT_GRAMMARS:
            return population
    return None
