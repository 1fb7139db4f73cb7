"""What all samplers share: drawing grammars until one gives an episode that is not left out."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple, TypeAlias

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Example
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.grammar.prior import has_human_study_rules
from mlc_lab.tasks.colours.samplers.pairs import Effort

Excluded: TypeAlias = Container[Grammar]

# A few seconds, so that the impossible fails soon. Once a first episode has shown that the
# constraints can be met, a later one gets far more, so that bad luck does not end a long run.
_DRAWS_FOR_A_FIRST_EPISODE = 400_000
_DRAWS_FOR_A_LATER_EPISODE = 10_000_000
_COST_OF_A_GRAMMAR = 50
_LEFT_OUT = (
    "were left out, as grammars of the other split or of training. Raise nprims or nrules, or "
    "leave out fewer"
)


class ShortfallError(Exception):
    """A grammar gave no episode. The message goes on from a number of grammars."""


class Drawn(NamedTuple):
    episode: Episode
    redrawn: int
    """Grammars before it that could not meet the constraints."""
    left_out: int


def share_redrawn(redrawn: int, episodes: int) -> float:
    return round(redrawn / (redrawn + episodes), 4) if redrawn else 0.0


def first_admissible(
    attempt: Callable[[Effort], Episode], excluded: Excluded, *, is_first: bool = True
) -> Drawn:
    effort, reasons = Effort(), Counter[str]()
    while effort.draws < (_DRAWS_FOR_A_FIRST_EPISODE if is_first else _DRAWS_FOR_A_LATER_EPISODE):
        effort.draws += _COST_OF_A_GRAMMAR
        try:
            episode = attempt(effort)
        except ShortfallError as shortfall:
            reasons[str(shortfall)] += 1
            continue
        assert episode.grammar is not None
        if not has_human_study_rules(episode.grammar) and episode.grammar not in excluded:
            return Drawn(episode, reasons.total() - reasons[_LEFT_OUT], reasons[_LEFT_OUT])
        reasons[_LEFT_OUT] += 1
    ((reason, count),) = reasons.most_common(1)
    raise UserError(f"None of {reasons.total()} grammars gave an episode: {count} {reason}.")


def cut(grammar: Grammar, pairs: Sequence[Example], parameters: Parameters) -> Episode:
    """The first pairs as the support, and the rest as queries."""
    nsupport, needed = parameters.nsupport, parameters.nsupport + parameters.fewest_queries
    if len(pairs) < needed:
        raise ShortfallError(
            f"had too few pairs. nsupport {nsupport} and nquery {parameters.fewest_queries} need "
            f"{needed} distinct pairs with {parameters.describe_pairs()}, from nprims "
            f"{parameters.nprims} and nrules {parameters.nrules}. Ask for fewer pairs, or widen "
            "these limits"
        )
    return Episode(tuple(pairs[:nsupport]), tuple(pairs[nsupport:]), grammar)
