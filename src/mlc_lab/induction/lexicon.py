"""Link words to the tokens that they bring, and turn each pair into a template."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mlc_lab.induction.chart import GAP, Production, renumbered

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Links: TypeAlias = dict[str, str]
"""For one pair, the run of tokens that each of its linked words stands for."""
_Meanings: TypeAlias = dict[str, list[str]]
"""The tokens that each word may stand for, the surest first."""

_LEAST_CORRELATION = 0.3
_MOST_ROUNDS = 30
_RIVALS_TRIED = 3
_MOSTLY = 0.7
_USUALLY = 0.8
_NEARLY_ALWAYS = 0.9
_LONGEST_MEANING = 4


def link_words(pairs: Sequence[Production], brackets: Collection[str]) -> list[Links]:
    """Give each pair's links. Words without one are left to the rules."""
    structure = {*brackets, *_ever_present(pairs)}
    meanings = _dependable(_correlated(pairs, structure), pairs)
    meanings = _with_better_rivals(meanings, pairs)
    links = [_links(pair, meanings) for pair in pairs]
    for _ in range(_LONGEST_MEANING - 1):
        widened = [_widen(links, pairs, structure, side) for side in (-1, 1)]
        if not any(widened):
            break
    return links


def template(pair: Production, links: Links) -> Production:
    """Replace linked words and their tokens by variables. Synonyms share one."""
    output, names = pair.output, dict[str, str]()
    for meaning in sorted(dict.fromkeys(links.values()), key=len, reverse=True)[: ord(GAP) - 1]:
        if meaning in output:
            names[meaning] = chr(len(names))
            output = output.replace(meaning, names[meaning])
    words = "".join(names.get(links.get(word, ""), word) for word in pair.input)
    # No rule reads a lone argument, so a single word whose output has more to it stays as it is.
    return pair if len(words) == 1 < len(output) else renumbered(words, output)


def _ever_present(pairs: Sequence[Production]) -> set[str]:
    """Find the tokens that even short pairs nearly always have, which no word accounts for."""
    short = sorted(pairs, key=lambda pair: len(pair.input))[: len(pairs) // 2]
    counts = Counter(token for pair in short for token in set(pair.output))
    alone = {pair.output for pair in pairs if len(pair.input) == 1}
    return {t for t, count in counts.items() if count > _NEARLY_ALWAYS * len(short) + 2} - alone


def _correlated(pairs: Sequence[Production], structure: Collection[str]) -> _Meanings:
    """Link each word and token that are each other's best match, set them aside, and repeat.

    This is competitive linking. What is explained is no longer evidence, so a rare word finds
    its token once the commoner words of that token are out of the way.
    """
    words = _incidence([set(pair.input) for pair in pairs])
    tokens = every_token = _incidence([set(pair.output).difference(structure) for pair in pairs])
    meanings, total = defaultdict(list), len(pairs) + 1
    for _ in range(_MOST_ROUNDS):
        both = (words.T @ tokens).tocoo()
        n_word, n_token = words.sum(0)[both.row], tokens.sum(0)[both.col]
        spread = np.sqrt(n_word * (total - n_word) * n_token * (total - n_token))
        correlation = (total * both.data - n_word * n_token) / spread
        order = np.lexsort((both.col, both.row, -correlation))
        order = order[correlation[order] >= _LEAST_CORRELATION]
        bests = (order[np.unique(side[order], return_index=True)[1]] for side in both.coords)
        if not len(mutual := np.intersect1d(*bests)):
            break
        rows, columns = both.row[mutual], both.col[mutual]
        for word, token in zip(rows, columns, strict=True):
            meanings[chr(word)].append(chr(token))
        chosen = _ones(len(mutual), (rows, columns), shape=both.shape)
        words, tokens = words - words * (every_token @ chosen.T), tokens - tokens * (words @ chosen)
    return meanings


def _incidence(sets: Sequence[set[str]]) -> "csr_array":
    """Make a matrix with a row for each set, and a one in the column of each of its symbols."""
    columns = [ord(symbol) for symbols in sets for symbol in sorted(symbols)]
    starts = np.cumsum([0, *map(len, sets)])
    shape = len(sets), max(columns, default=0) + 1
    return _ones(len(columns), columns, starts, shape=shape)


def _ones(count: int, *places: Any, shape: tuple[int, ...]) -> "csr_array":
    from scipy.sparse import csr_array  # Here, as it would slow every command.

    return csr_array((np.ones(count), *places), shape=shape)


def _links(pair: Production, meanings: _Meanings) -> Links:
    links: Links = {}
    for word in dict.fromkeys(pair.input):
        if present := [token for token in meanings.get(word, ()) if token in pair.output]:
            links[word] = min(present, key=lambda token: token in links.values())
    return links


def _dependable(meanings: _Meanings, pairs: Sequence[Production]) -> _Meanings:
    """Keep the links whose word usually has a token, and whose token usually has a word."""
    words = Counter(word for pair in pairs for word in set(pair.input))
    tokens = Counter(token for pair in pairs for token in set(pair.output))
    while True:
        links = [_links(pair, meanings) for pair in pairs]
        linked_words = Counter(word for own in links for word in own)
        linked_tokens = Counter(token for own in links for token in set(own.values()))
        kept = {
            word: sure
            for word, own in meanings.items()
            if linked_words[word] >= _MOSTLY * words[word]
            and (sure := [t for t in own if linked_tokens[t] >= _USUALLY * tokens[t]])
        }
        if kept == meanings:
            return kept
        meanings = kept


def _with_better_rivals(meanings: _Meanings, pairs: Sequence[Production]) -> _Meanings:
    """Hand a token to other words that account for it fully, if that leaves fewer templates.

    Counts cannot tell whether a question's token belongs to its mark or to its question words.
    """
    holders, free, brings = defaultdict(list), defaultdict(set), dict[str, set[str]]()
    for pair in pairs:
        for token in set(pair.output):
            holders[token].append(pair)
        for word in set(pair.input).difference(meanings):
            free[word].add(pair)
            brings[word] = brings.get(word, set(pair.output)).intersection(pair.output)
    bringers = defaultdict(list)
    for word in sorted(free, key=lambda word: (-len(free[word]), word)):
        for token in brings[word]:
            bringers[token].append(word)
    for token in sorted(bringers.keys() & {t for own in meanings.values() for t in own}):
        for first in range(min(len(bringers[token]), _RIVALS_TRIED)):
            left, rivals = set(holders[token]), {}
            for word in bringers[token][first:]:
                if word not in meanings and free[word] <= left:
                    left -= free[word]
                    rivals[word] = [token]
            if not left:
                other = {word: own for word, own in meanings.items() if token not in own} | rivals
                meanings = min(meanings, other, key=lambda m: _template_length(holders[token], m))
    return meanings


def _template_length(pairs: Sequence[Production], meanings: _Meanings) -> int:
    templates = {template(pair, _links(pair, meanings)) for pair in pairs}
    return sum(len(own.input) for own in templates if len(own.input) > 1)


def _widen(
    links: Sequence[Links], pairs: Sequence[Production], structure: Collection[str], side: int
) -> bool:
    """Add to meanings the unlinked tokens that cling to one side of them. Tell if any did."""
    seen, meant, beside = Counter[str](), Counter[str](), defaultdict(list)
    for own, pair in zip(links, pairs, strict=True):
        loose = set(pair.output).difference(structure, *own.values())
        seen.update(loose)
        meant.update(own.values())
        for word, meaning in own.items() if loose else ():
            at = pair.output.index(meaning) + (len(meaning) if side > 0 else -1)
            if 0 <= at < len(pair.output) and pair.output[at] in loose:
                beside[pair.output[at]].append((own, word, meaning))
    widened = False
    for token, places in beside.items():
        hosts = {meaning for _, _, meaning in places}
        if len(places) >= _USUALLY * max(seen[token], sum(meant[host] for host in hosts)):
            widened = True
            for own, word, meaning in places:
                own[word] = meaning + token if side > 0 else token + meaning
    return widened
