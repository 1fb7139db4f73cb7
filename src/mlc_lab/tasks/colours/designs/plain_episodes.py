"""An episode of one grammar in which nothing is planted."""

from collections.abc import Callable, Sequence

from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.designs.design import Design
from mlc_lab.tasks.colours.samplers.pairs import PairDrawer, Wanted
from mlc_lab.tasks.colours.samplers.rejection import ShortfallError, cut

# Short inputs run out, so a support is a random part of as many pairs as a usual episode has.
_SPARE_PAIRS = 10


def plain_episode(drawer: PairDrawer, design: Design) -> Episode:
    support, query = design.support, design.query
    if design.nested_around is not None:
        return _nested(drawer, design, design.nested_around)
    if support.admits_the_same_pairs_as(query):
        return cut(
            drawer.grammar, _shuffled(drawer, support, support.nsupport + query.nquery), query
        )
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
    pairs = drawer.take(Wanted(parameters, keeps=keeps), parameters.nsupport + spare, used)
    drawer.rng.shuffle(pairs)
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


def _shuffled(
    drawer: PairDrawer, parameters: Parameters, count: int, used: Sequence[Example] = ()
) -> list[Example]:
    pairs = drawer.take(Wanted(parameters), count, used)
    drawer.rng.shuffle(pairs)
    return pairs


def _nested(drawer: PairDrawer, design: Design, usual_size: int) -> Episode:
    """The queries are the same at every size, and each support starts with the smaller ones."""
    support, query = design.support, design.query
    if support.admits_the_same_pairs_as(query):
        pairs = _shuffled(drawer, support, usual_size + query.nquery)
        asked, shown = pairs[: query.nquery], pairs[query.nquery :]
    else:
        asked = drawer.take(Wanted(query), query.nquery)
        shown = _shuffled(drawer, support, usual_size + _SPARE_PAIRS, asked)
    shown += drawer.take(Wanted(support), max(0, support.nsupport - len(shown)), asked + shown)
    return Episode(
        tuple(_enough_support(shown, support)), enough_queries(asked, query), drawer.grammar
    )
