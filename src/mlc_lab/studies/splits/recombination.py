"""New pairs from old, by exchanging fragments that fill the same template (Andreas, 2020)."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from hashlib import blake2b
from itertools import accumulate, product

from mlc_lab.base.randomness import stream
from mlc_lab.core.examples import Example, Words

_HOLE = " "
_MOST_EXCHANGES = 500_000

Fragment = tuple[str, str]
"""A word with an output token. Every use of each is exchanged."""


def recombine(train: Sequence[Example], avoided: Collection[Words] = ()) -> list[Example]:
    """The pairs whose inputs are neither in `train` nor `avoided`.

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
