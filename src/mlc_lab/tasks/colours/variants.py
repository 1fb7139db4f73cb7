"""Changed episodes: under other names, with the same answers, and with another rule."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from random import Random

from pydantic import Field

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, read_object, validate
from mlc_lab.base.text import MIB, numbered_lines, read_text
from mlc_lab.core.episodes import ARROW, Episode, Example, Vocabulary, Words, split_tokens
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY, Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Interpreter, Rule, is_variable
from mlc_lab.tasks.colours.planting import draw_support
from mlc_lab.tasks.colours.sampler import PairDrawer, ShortfallError
from mlc_lab.tasks.family import PART, Change, Original, Twin, asking, remove, reorder, with_support

# Other names than the published ones, which language models have read.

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
    """Load `fresh`, a JSON file with `words` and perhaps `colours`, or a text file of words."""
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
    """Draw new words and new colours, each unless the vocabulary has all the episode's own."""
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


# Changes that must not change the answers, and that need the colours' grammar.


def _rename(original: Original) -> Episode | None:
    episode, vocabulary, rng, _ = original
    words, colours = vocabulary.permutation(rng)
    renamed = episode.rename(words, colours)
    back = {new: old for old, new in colours.items()}
    # New names need a support that explains them. Without a grammar, a word that it lacks may
    # have a fixed meaning.
    shown = {word for pair in renamed.support for word in pair.input}
    explained = (
        (index, query)
        for index, query in enumerate(renamed.queries)
        if (shown and episode.grammar) or shown.issuperset(query.input)
    )
    return asking(renamed, episode, explained, back)


def _substitute(original: Original) -> Episode | None:
    episode, rng = original.episode, original.rng
    pairs = [
        (a, b)
        for a, b in combinations(_shown_primitives(episode), 2)
        if len(a.template) == len(b.template) == 1 and a.template != b.template
    ]
    if not pairs:
        return None
    a, b = rng.choice(pairs)
    words = {a.pattern[0]: b.pattern[0], b.pattern[0]: a.pattern[0]}
    colours = {a.template[0]: b.template[0], b.template[0]: a.template[0]}
    queries = _new_and_true(episode, episode.rename(words, colours).queries, episode.grammar)
    return asking(episode, episode, queries, colours)


def _synonym(original: Original) -> Episode | None:
    episode, vocabulary, rng, _ = original
    rules = episode.grammar.rules if episode.grammar else ()
    used, _ = episode.tokens()
    unused = [word for word in vocabulary.words if word not in used]
    if not unused or not (primitives := _shown_primitives(episode)):
        return None
    primitive = rng.choice(primitives)
    synonym = Rule((rng.choice(unused),), primitive.template)
    grammar = Grammar((synonym, *rules))
    support = list(episode.support)
    support.insert(rng.randint(0, len(support)), Example(synonym.pattern, synonym.template))
    renamed = episode.rename({primitive.pattern[0]: synonym.pattern[0]}, {})
    changed = replace(episode, support=tuple(support), grammar=grammar)
    return asking(changed, episode, _new_and_true(episode, renamed.queries, grammar))


def _localism(original: Original) -> Episode | None:
    episode, grammar = original.episode, original.episode.grammar
    if grammar is None:
        return None
    parts, places = [], []
    for index, query in enumerate(episode.queries):
        if grammar.gives([query]):
            for place, child in enumerate(grammar.parse(query.input).children):
                if child.output_spans:
                    words = query.input[slice(*child.input_span)]
                    parts.append((index, Example(words, grammar.interpret(words))))
                    places.append(place)
    if not (variant := asking(episode, episode, parts)):
        return None
    tags = ({**tag, PART: str(place)} for tag, place in zip(variant.tags, places, strict=True))
    return replace(variant, tags=tuple(tags))


def _resample(original: Original) -> Episode | None:
    episode, rng = original.episode, original.rng
    if not any(original.determined(episode)) or not episode.support:
        return None
    assert episode.grammar is not None
    usual = Parameters()
    like_the_support = usual.model_copy(
        update={
            "nsupport": len(episode.support),
            "maxlen_input": max(usual.maxlen, *(len(pair.input) for pair in episode.support)),
            "maxlen_output": max(usual.maxlen, *(len(pair.output) for pair in episode.support)),
        }
    )
    with suppress(ShortfallError):
        drawer = PairDrawer(rng, episode.grammar)
        support = draw_support(drawer, like_the_support, used=episode.queries, spare=0)
        return with_support(original, tuple(support))
    return None


def _shown_primitives(episode: Episode) -> list[Rule]:
    shown = {(word,) for pair in episode.support for word in pair.input}
    return [r for r in episode.grammar.primitives if r.pattern in shown] if episode.grammar else []


def _new_and_true(
    episode: Episode, queries: Sequence[Example], grammar: Grammar | None
) -> list[tuple[int, Example]]:
    return [
        (index, query)
        for index, query in enumerate(queries)
        if query.input != episode.queries[index].input and query not in episode.support
        if grammar and grammar.gives([query])
    ]


CHANGES: Mapping[str, Change] = {
    "rename": _rename,
    "reorder": reorder,
    "substitute": _substitute,
    "localism": _localism,
    "synonym": _synonym,
    "remove": remove,
    "resample": _resample,
}


# An episode's twin, whose grammar differs in one rule and whose tokens line up with its own.

COLOUR, RULE = TWIN_CHANGES = "colour", "rule"


def twin_of(change: str, episode: Episode, known: Vocabulary, rng: Random) -> Twin | None:
    """Find a twin whose support shows the change and in which an answer moves, or give None.

    A primitive gets an unused colour, or an operator another order of its right side. Neither
    changes the length of an output.

    >>> grammar = Grammar.from_rules(["a -> A", "b -> B", "u1 f u2 -> [u1] [u2]"])
    >>> pair = Example(("a", "f", "b"), ("A", "B"))
    >>> twin = twin_of(RULE, Episode((pair,), (pair,), grammar), DEFAULT_VOCABULARY, Random(0))
    >>> print(twin.episode.queries[0])
    IN: a f b OUT: B A
    """
    if episode.grammar is None:
        return None
    rules = episode.grammar.rules
    changed = _recoloured(rules, known.colours) if change == COLOUR else _reordered(rules, rng)
    candidates = list(changed)
    rng.shuffle(candidates)
    for old, new in candidates:
        twin = _reinterpreted(episode, episode.grammar.replacing(old, new))
        if twin.support != episode.support and twin.queries != episode.queries:
            return Twin(twin, old.words[0])
    return None


def _recoloured(rules: Sequence[Rule], colours: Sequence[str]) -> Iterator[tuple[Rule, Rule]]:
    unused = sorted(set(colours).difference(*(rule.colours for rule in rules)))
    for rule in rules:
        for colour in unused if rule.is_primitive else ():
            yield rule, Rule(rule.pattern, (colour, *rule.template[1:]))


def _reordered(rules: Sequence[Rule], rng: Random) -> Iterator[tuple[Rule, Rule]]:
    for rule in rules:
        if rule.is_operator and len(set(rule.template)) > 1:
            template = list(rule.template)
            while tuple(template) == rule.template:
                rng.shuffle(template)
            yield rule, Rule(rule.pattern, tuple(template))


def _reinterpreted(episode: Episode, grammar: Grammar) -> Episode:
    interpreter = Interpreter(grammar)
    support, queries = (
        tuple(Example(pair.input, interpreter.interpret(pair.input)) for pair in pairs)
        for pairs in (episode.support, episode.queries)
    )
    return replace(episode, support=support, queries=queries, grammar=grammar)
