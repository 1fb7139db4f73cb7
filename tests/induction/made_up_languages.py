"""Small languages to learn. A rule reads the table's keys as arguments, and writes digits."""

from random import Random

from mlc_lab.core.episodes import Example


def words(prefix, count):
    return [(f"{prefix}{n}", f"{prefix}{n}".upper()) for n in range(count)]


COMMANDS = {
    "S": [("P", "1"), ("P then S", "1 2"), ("P after S", "2 1")],
    "P": [("A", "1"), ("A mirror A", "1 2 2 1"), ("A thrice", "1 1 1")],
    "A": words("a", 4),
}
ARITHMETIC = {
    "S": [("T", "1"), ("T", "1"), ("S plus T", "ADD 1 2"), ("S minus T", "SUB 1 2")],
    "T": [("F", "1"), ("F", "1"), ("T times F", "MUL 1 2")],
    "F": [*words("n", 8), ("open S close", "1"), ("neg F", "NEG 1")],
}
CLAUSES = {
    "S": [
        ("N I", "2 < who = 1 >"),
        ("N V O", "2 < who = 1 ; what = 3 >"),
        ("N D O for N", "2 < who = 1 ; what = 3 ; whom = 4 >"),
        ("N C that S", "2 < who = 1 ; claim = 3 >"),
    ],
    "N": [("M", "1"), ("the M", "DEF 1")],
    "O": [("N", "1"), ("N", "1"), ("N near O", "1 < place = 2 >")],
    "M": words("n", 10),
    "V": words("v", 7),
    "D": words("d", 7),
    "I": words("i", 7),
    "C": words("c", 7),
}
RELATIVES = CLAUSES | {
    "O": [
        *[("N", "1")] * 4,
        ("N which I", "1 < about = 2 < who = 1 > >"),
        ("N which V N", "1 < about = 2 < who = 1 ; what = 3 > >"),
        ("N which N V", "1 < about = 3 < who = 2 ; what = 1 > >"),
        ("N which N D for N", "1 < about = 3 < who = 2 ; what = 1 ; whom = 4 > >"),
    ]
}


def draw(language, count, lengths, seed=0):
    """Draw up to `count` distinct pairs whose inputs have one of these lengths."""
    rng, pairs = Random(seed), {}

    def expand(symbol, depth):
        if depth > 15:
            raise RecursionError
        read, written = (side.split() for side in rng.choice(language[symbol]))
        parts = [expand(own, depth + 1) for own in read if own in language]
        inputs = (part.input for part in parts)
        return Example(
            tuple(w for own in read for w in (next(inputs) if own in language else [own])),
            tuple(t for y in written for t in (parts[int(y) - 1].output if y.isdigit() else [y])),
        )

    for _ in range(50 * count):
        try:
            pair = expand("S", 0)
        except RecursionError:
            continue
        if len(pair.input) in lengths:
            pairs[pair] = None
        if len(pairs) == count:
            break
    return list(pairs)


def accuracy(grammar, pairs):
    return sum(grammar.answer(pair.input) == pair.output for pair in pairs) / len(pairs)
