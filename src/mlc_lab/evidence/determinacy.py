"""Whether a support settles a query, which tells a learner's failure from an unfair question."""

from mlc_lab.data.episodes import Episode
from mlc_lab.grammar.families import is_searchable
from mlc_lab.grammar.induction import fitting_grammars
from mlc_lab.learners.ideal import training_family


def determined(episode: Episode) -> list[bool | None]:
    """For each query. None is unknown: no grammar gives the support, or the search cannot tell."""
    grammar = episode.grammar
    if grammar is None or not is_searchable(grammar) or not grammar.gives(episode.support):
        return [None] * len(episode.queries)
    family = training_family()
    if not family.holds(grammar):
        family = family.widened().extended_to(grammar)
    fits = fitting_grammars(frozenset(episode.support), family)
    return [fits.agree_on(query.input) for query in episode.queries]
