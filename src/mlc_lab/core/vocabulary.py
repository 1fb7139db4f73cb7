"""The words and colours that a dataset uses or a network knows."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from random import Random

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Episode
from mlc_lab.core.examples import Words


@dataclass(frozen=True, slots=True)
class Vocabulary:
    words: Words
    colours: Words

    def respell(self, episode: Episode, owner: str, *, any_words: bool = False) -> Episode:
        """The episode in this vocabulary's letter case. A token that it lacks is an error."""
        words = {} if any_words else self._spellings(episode, "word", owner)
        colours = self._spellings(episode, "colour", owner)
        return episode.rename(words, colours) if words or colours else episode

    def permutation(self, rng: Random) -> tuple[dict[str, str], dict[str, str]]:
        """New names for the words, and for the colours, as `Episode.rename` takes them."""
        words, colours = (
            dict(zip(tokens, rng.sample(tokens, len(tokens)), strict=True))
            for tokens in (self.words, self.colours)
        )
        return words, colours

    def _spellings(self, episode: Episode, kind: str, owner: str) -> dict[str, str]:
        used = episode.words() if kind == "word" else episode.colours()
        known = self.words if kind == "word" else self.colours
        if used.issubset(known):
            return {}
        rules = episode.grammar.rules if episode.grammar else ()
        in_rules = {t for rule in rules for t in (rule.words if kind == "word" else rule.colours)}
        # Without a support a token's meaning is fixed, and `US` need not be `us`.
        spellings = case_matches(used | in_rules, known) if episode.support else {}
        if unknown := sorted(used.difference(known, spellings)):
            raise UserError(
                f"{episode.where}: {owner} does not know the {kind} {unknown[0]!r}. "
                f"Use its {kind}s ({' '.join(known)}), or train on data that has this one."
            )
        if len({spellings.get(token, token) for token in in_rules}) < len(in_rules):
            raise UserError(
                f"{episode.where}: its grammar has {kind}s that differ only in letter case, "
                f"which {owner} cannot tell apart. Rename one of them."
            )
        return spellings


def case_matches(tokens: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """The unknown tokens that differ from exactly one known token in letter case alone.

    >>> case_matches(["red", "BLUE", "Dax"], ["RED", "BLUE", "dax", "DAX"])
    {'red': 'RED'}
    """
    if not (unknown := set(tokens).difference(known)):
        return {}
    alike = defaultdict(list)
    for token in known:
        alike[token.casefold()].append(token)
    spellings = {token: alike[token.casefold()] for token in sorted(unknown)}
    return {token: found[0] for token, found in spellings.items() if len(found) == 1}
