"""Other names than the published ones, which language models have read."""

from collections.abc import Iterable
from itertools import product
from pathlib import Path
from random import Random

from pydantic import Field

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, read_object, validate
from mlc_lab.base.text import read_text
from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.data.episodes import Episode
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.grammar.rules import ARROW, is_variable

FRESH = "fresh"
_FRESH_WORDS = 2000


class _VocabularyFile(Settings):
    words: list[str] = Field(min_length=1)
    colours: list[str] = Field(default=list(DEFAULT_VOCABULARY.colours), min_length=1)


class Names:
    """What `--vocabulary` asks for. Without it, everything keeps the reference vocabulary."""

    def __init__(
        self, choice: str | Path | None, seed: int, reference: Vocabulary = DEFAULT_VOCABULARY
    ) -> None:
        self._choice, self.seed = choice, seed
        self.vocabulary = reference if choice is None else _load(choice)
        # Fresh words go into the usual episodes, so that a score can be set beside the usual one.
        self.for_sampling = reference if choice == FRESH else self.vocabulary

    def given_to(self, episodes: Iterable[Episode]) -> list[Episode]:
        if self._choice is None:
            return list(episodes)
        return [_renamed(e, self.vocabulary, stream(self.seed, "names", e.id)) for e in episodes]


def _load(name: str | Path) -> Vocabulary:
    """`fresh`, a JSON file with `words` and perhaps `colours`, or a text file of words."""
    if name == FRESH:
        # Endings that English words hardly have.
        parts = product("bdfgklmnprstvz", "aeiou", "bdfgklmnprstvz", "aeiou", "jvz")
        words = Random(0).sample(["".join(letters) for letters in parts], _FRESH_WORDS)
        return Vocabulary(tuple(words), DEFAULT_VOCABULARY.colours)
    path = Path(name).expanduser()
    is_json = path.suffix.lower() == ".json"
    values = read_object(path) if is_json else {"words": _listed(read_text(path))}
    given = validate(_VocabularyFile, values, path)
    for tokens in (given.words, given.colours):
        for index, token in enumerate(tokens):
            if token.casefold() in map(str.casefold, tokens[:index]):
                raise UserError(f"{path} lists {token!r} twice. Drop one.")
            if (
                token.split() != [token]
                or is_variable(token)
                or ARROW.search(token)
                or {*token} & {*"[]#"}
            ):
                raise UserError(f"{path} lists {token!r}, which a rule could not hold. Replace it.")
    return Vocabulary(tuple(given.words), tuple(given.colours))


def _renamed(episode: Episode, vocabulary: Vocabulary, rng: Random) -> Episode:
    """Words and colours are each drawn anew, unless the vocabulary has all the episode's own."""
    rules = episode.grammar.rules if episode.grammar else ()
    maps = []
    for kind, own, known in (
        ("words", episode.words().union(*(rule.words for rule in rules)), vocabulary.words),
        ("colours", episode.colours().union(*(r.colours for r in rules)), vocabulary.colours),
    ):
        if len(own) > len(known):
            raise UserError(
                f"{episode.where} has {len(own)} {kind}, and --vocabulary only {len(known)}. "
                "Add some."
            )
        new = sorted(own) if own.issubset(known) else rng.sample(known, len(own))
        maps.append(dict(zip(sorted(own), new, strict=True)))
    return episode.rename(*maps)


def _listed(text: str) -> list[str]:
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    return " ".join(lines).replace(",", " ").replace(";", " ").split()
