"""New training pairs from old ones: by recombining fragments, or swapping words or spans."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from hashlib import blake2b
from itertools import accumulate, combinations, groupby, product
from math import gcd
from random import Random
from typing import NamedTuple, TypeAlias, TypeGuard

from rapidfuzz import fuzz

from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Example, Words

# New pairs from old, by exchanging fragments that fill the same template (Andreas, 2020).

_HOLE = " "
_MOST_EXCHANGES = 500_000

Fragment = tuple[str, str]
"""A word with an output token. Every use of each is exchanged."""


def recombine(train: Sequence[Example], avoided: Collection[Words] = ()) -> list[Example]:
    """Make new pairs by exchanging fragments. Inputs in `train` or `avoided` are left out.

    >>> train = [Example(("walk",), ("W",)), Example(("jump",), ("J",)),
    ...          Example(("walk", "twice"), ("W", "W"))]
    >>> print(*recombine(train))
    IN: jump twice OUT: J J
    """
    fillers: dict[bytes, list[Fragment]] = defaultdict(list)
    hosts: dict[Fragment, list[Example]] = defaultdict(list)
    for pair in dict.fromkeys(train):
        for fragment in product(dict.fromkeys(pair.input), dict.fromkeys(pair.output)):
            template = repr(_exchanged(pair, fragment, (_HOLE, _HOLE)))
            fillers[blake2b(template.encode(), digest_size=12).digest()].append(fragment)
            hosts[fragment].append(pair)
    partners: dict[Fragment, set[Fragment]] = defaultdict(set)
    for alike in {frozenset(group) for group in fillers.values() if group[1:]}:
        for fragment in alike:
            partners[fragment] |= alike - {fragment}
    exchanges = [(old, new) for old in sorted(partners) for new in sorted(partners[old])]
    ends = list(accumulate(len(hosts[old]) for old, _ in exchanges))
    if ends and ends[-1] > _MOST_EXCHANGES:
        rng = stream(0, "recombination")
        drawn = rng.choices(exchanges, cum_weights=ends, k=_MOST_EXCHANGES)
        made = (_exchanged(rng.choice(hosts[old]), old, new) for old, new in drawn)
    else:
        made = (_exchanged(pair, old, new) for old, new in exchanges for pair in hosts[old])
    known = {*avoided, *(pair.input for pair in train)}
    return [pair for pair in dict.fromkeys(made) if pair.input not in known]


def _exchanged(pair: Example, old: Fragment, new: Fragment) -> Example:
    return pair.rename({old[0]: new[0]}, {old[1]: new[1]})


# New pairs by swapping aligned words (Akyürek & Andreas, 2023) or spans (Li et al., 2023).
#
# The alignment, and what may take whose place, are learned from the training pairs alone.

_LONGEST_SPAN = 5
_SUBSTITUTIONS_IN_A_PAIR = 2

Lexicon: TypeAlias = Mapping[str, str]
"""Each aligned word's output token."""
Slots: TypeAlias = tuple[int, ...]
"""Output tokens, each named by the place of its word in a span."""


def align(train: Iterable[Example]) -> Lexicon:
    """Align each word with a token that it always brings, and that only such words bring.

    >>> align([Example(("ate",), ("eat", ".")), Example(("was", "eaten"), ("eat", "!")),
    ...        Example(("was", "seen"), ("see", "!")), Example(("saw",), ("see", "."))])
    {'ate': 'eat', 'eaten': 'eat', 'saw': 'see', 'seen': 'see', 'was': '!'}
    """
    with_word, with_token = defaultdict(set), defaultdict(set)
    brought: dict[str, set[str]] = {}
    for index, (words, output) in enumerate(set(train)):
        for word in words:
            with_word[word].add(index)
            brought[word] = brought.get(word, {*output}) & {*output}
        for token in output:
            with_token[token].add(index)

    exact = {
        word: same
        for word, tokens in brought.items()
        if (same := {token for token in tokens if with_token[token] == with_word[word]})
    }
    taken = set().union(*exact.values())
    candidates = {word: exact.get(word, tokens - taken) for word, tokens in brought.items()}
    claims = Counter(token for tokens in candidates.values() for token in tokens)
    words_of = defaultdict(list)
    for word, tokens in candidates.items():
        # Few words bring a lemma, and many a bracket. Spelling only breaks ties.
        ranks = [
            (claims[token], len(with_token[token]), -fuzz.ratio(word, token), token)
            for token in tokens
        ]
        if ranks:
            words_of[min(ranks)[-1]].append(word)
    lexicon = {
        word: token
        for token, words in words_of.items()
        if set().union(*map(with_word.__getitem__, words)) == with_token[token]
        for word in words
    }
    return dict(sorted(lexicon.items()))


class WordSwaps:
    """Replaces each aligned word by any of its class, and its tokens with it.

    A skeleton is a pair with its aligned words and their tokens blanked out, and words that fill
    one slot of a skeleton are of one class. Where the word in a slot decides the output's skeleton,
    as in `the cat ate` and `the cup broke`, it is replaced only by words that decide alike.
    """

    def __init__(self, train: Sequence[Example]) -> None:
        from scipy.cluster.hierarchy import DisjointSet  # Here, as it would slow every command.

        self.lexicon = align(train)
        self._pairs = [(pair, self.free_words(pair.input)) for pair in set(train)]
        first_filler: dict[tuple[Example, int], str] = {}
        classes = DisjointSet(self.lexicon)
        for pair, free in self._pairs:
            skeleton = self.blanked(pair, free)
            for index, word in enumerate(free):
                classes.merge(word, first_filler.setdefault((skeleton, index), word))
        self._class = {word: own for own in map(sorted, classes.subsets()) for word in own}

    @cached_property
    def _fillers(self) -> dict[Hashable, dict[Words, set[str]]]:
        """Gather the words seen in each slot, by the output's skeleton."""
        fillers: dict[Hashable, dict[Words, set[str]]] = defaultdict(dict)
        for pair, free in self._pairs:
            for word, slot, output in self._slots(pair, free):
                fillers[slot].setdefault(output, set()).add(word)
        return fillers

    def __call__(self, pair: Example, rng: Random) -> Example:
        words = {word: rng.choice(others) for word, others in self.alternatives(pair).items()}
        return pair.rename(words, {self.lexicon[a]: self.lexicon[b] for a, b in words.items()})

    def alternatives(self, pair: Example) -> dict[str, list[str]]:
        """Give for each free word those that could take its place, itself among them."""
        found = {}
        for word, slot, output in self._slots(pair, self.free_words(pair.input)):
            by_output = self._fillers.get(slot, {})
            own = by_output.get(output, {word})
            decides = any(own.isdisjoint(others) for others in by_output.values())
            found[word] = sorted(own) if decides else self._class[word]
        return found

    def pattern(self, words: Words) -> Words:
        """Replace each aligned word by the first word of its class."""
        return tuple(self._class.get(word, [word])[0] for word in words)

    def free_words(self, words: Words) -> list[str]:
        """Give the aligned words that share their token with no other word of this input."""
        aligned = [word for word in dict.fromkeys(words) if word in self.lexicon]
        tokens = [self.lexicon[word] for word in aligned]
        return [word for word in aligned if tokens.count(self.lexicon[word]) == 1]

    def blanked(self, pair: Example, words: Sequence[str]) -> Example:
        # No token holds a space.
        blanks = {word: f" {slot}" for slot, word in enumerate(words)}
        return pair.rename(blanks, {self.lexicon[word]: blank for word, blank in blanks.items()})

    def _slots(self, pair: Example, free: Sequence[str]) -> Iterator[tuple[str, Hashable, Words]]:
        """Yield each word, its slot in inputs of this pattern, and the output's skeleton."""
        skeleton, pattern = self.blanked(pair, free), self.pattern(pair.input)
        for index, word in enumerate(free):
            yield word, (skeleton.input, pattern, index), skeleton.output


class _Use(NamedTuple):
    """A span in a pair, whose aligned words stand nowhere else in that pair."""

    start: int
    end: int
    pattern: Words
    """The span, with each word's class in its place."""
    runs: list[Slots | Words]
    """The output, cut into the stretches that the span's words give and those between."""


class SpanSwaps:
    """Swaps spans that share a context, never conflict, and have like words at their ends.

    A span's output is the longest sequence of which each stretch that its words give is a
    repetition: `walk left` gives `LEFT WALK`, whether or not `twice` follows. A span without one,
    such as `left and run`, is no phrase. All this is judged of patterns, not of single spans.
    """

    def __init__(self, train: Sequence[Example]) -> None:
        self._words = WordSwaps(train)
        uses = [(pair, use) for pair in dict.fromkeys(train) for use in self._uses(pair)]
        stretches: dict[Words, set[Slots]] = defaultdict(set)
        for _, use in uses:
            stretches[use.pattern].update(filter(_is_slots, use.runs))
        self._output = {
            pattern: unit for pattern, own in stretches.items() if (unit := reduce(_unit, own))
        }
        contexts: dict[Words, dict[Hashable, Hashable]] = defaultdict(dict)
        spans: dict[Words, dict[Words, None]] = defaultdict(dict)
        for pair, use in uses:
            # Any two inputs share the empty context, so that is no evidence.
            if use.pattern in self._output and len(use.pattern) < len(pair.input):
                rest = self._replaced(pair, use, Example((" ",), (" ",)))
                free = self._words.free_words(rest.input)
                around, output = self._words.blanked(rest, free)
                contexts[use.pattern][around, self._words.pattern(tuple(free))] = output
                spans[use.pattern][pair.input[use.start : use.end]] = None
        self._spans = {pattern: [*own] for pattern, own in spans.items()}
        by_ends = defaultdict(list)
        for pattern in contexts:
            by_ends[pattern[0], pattern[-1]].append(pattern)
        self.partners = {pattern: [pattern] for pattern in contexts}
        for one, other in (two for alike in by_ends.values() for two in combinations(alike, 2)):
            ours, theirs = contexts[one], contexts[other]
            if ours.keys() & theirs.keys() and not _conflict(ours, theirs):
                self.partners[one].append(other)
                self.partners[other].append(one)

    def __call__(self, pair: Example, rng: Random) -> Example:
        """Swap up to two spans, and then the words."""
        for _ in range(_SUBSTITUTIONS_IN_A_PAIR):
            if uses := [use for use in self._uses(pair) if self._can_be_replaced(use)]:
                use = rng.choice(uses)
                pattern = rng.choice(self.partners[use.pattern])
                span = rng.choice(self._spans[pattern])
                output = tuple(self._words.lexicon[span[at]] for at in self._output[pattern])
                pair = self._replaced(pair, use, Example(span, output))
        return self._words(pair, rng)

    def _can_be_replaced(self, use: _Use) -> bool:
        if not self.partners.get(use.pattern, [])[1:]:
            return False
        unit = self._output[use.pattern]
        return all(_unit(run, unit) == unit for run in filter(_is_slots, use.runs))

    def _uses(self, pair: Example) -> Iterator[_Use]:
        tokens = [self._words.lexicon.get(word) for word in pair.input]
        for start, end in combinations(range(len(tokens) + 1), 2):
            own = {token: at for at, token in enumerate(tokens[start:end]) if token}
            if own and end - start <= _LONGEST_SPAN and all(tokens.count(t) == 1 for t in own):
                runs = [
                    tuple(map(own.__getitem__, run)) if is_own else tuple(run)
                    for is_own, run in groupby(pair.output, own.__contains__)
                ]
                yield _Use(start, end, self._words.pattern(pair.input[start:end]), runs)

    def _replaced(self, pair: Example, use: _Use, new: Example) -> Example:
        size, output = len(self._output[use.pattern]), list[str]()
        for run in use.runs:
            output += new.output * (len(run) // size) if _is_slots(run) else map(str, run)
        words = (*pair.input[: use.start], *new.input, *pair.input[use.end :])
        return Example(words, tuple(output))


def _is_slots(run: Slots | Words) -> TypeGuard[Slots]:
    return isinstance(run[0], int)


def _unit(one: Slots, other: Slots) -> Slots:
    """Give the longest sequence of which both are repetitions, or an empty one.

    >>> _unit((1, 0) * 4, (1, 0) * 6), _unit((1, 0), (0, 1))
    ((1, 0, 1, 0), ())
    """
    if not (one and other) or one + other != other + one:
        return ()
    return one[: gcd(len(one), len(other))]


def _conflict(one: Mapping[Hashable, Hashable], other: Mapping[Hashable, Hashable]) -> bool:
    """Tell whether a context that both share has different outputs in them."""
    return any(one[context] != other[context] for context in one.keys() & other.keys())
