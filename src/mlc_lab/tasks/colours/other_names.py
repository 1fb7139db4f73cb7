"""Other names than the published ones, which language models have read."""

from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from random import Random

from pydantic import Field

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, read_object, validate
from mlc_lab.base.text import MIB, numbered_lines, read_text
from mlc_lab.core.episodes import ARROW, Episode, Vocabulary, Words, split_tokens
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.grammar.grammars import is_variable

FRESH = "fresh"
MAX_WORD_LIST_BYTES = MIB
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
    values = read_object(path) if path.suffix.lower() == ".json" else {"words": _listed(path)}
    given = validate(_VocabularyFile, values, path)
    return Vocabulary(_checked(given.words, path), _checked(given.colours, path))


def _listed(path: Path) -> list[str]:
    lines = numbered_lines(read_text(path, MAX_WORD_LIST_BYTES))
    return " ".join(line for _, line in lines).replace(",", " ").replace(";", " ").split()


def _checked(names: Sequence[str], path: Path) -> Words:
    tokens: dict[str, str] = {}
    for name in names:
        with naming(str(path)):
            token, *more = split_tokens(name) or [""]
        if more or not token or is_variable(token) or ARROW.search(token) or {*token} & {*"[]#"}:
            raise UserError(f"{path} lists {name!r}, which a rule could not hold. Replace it.")
        if token.casefold() in tokens:
            raise UserError(f"{path} lists {token!r} twice. Drop one.")
        tokens[token.casefold()] = token
    return tuple(tokens.values())


def _renamed(episode: Episode, vocabulary: Vocabulary, rng: Random) -> Episode:
    """Words and colours are each drawn anew, unless the vocabulary has all the episode's own."""
    words, colours = episode.tokens()
    maps = []
    for kind, own, known in (
        ("words", words, vocabulary.words),
        ("colours", colours, vocabulary.colours),
    ):
        if len(own) > len(known):
            raise UserError(
                f"{episode.where} has {len(own)} {kind}, and --vocabulary only {len(known)}. "
                "Add some."
            )
        new = sorted(own) if own.issubset(known) else rng.sample(known, len(own))
        maps.append(dict(zip(sorted(own), new, strict=True)))
    return episode.rename(*maps)
