"""Random streams addressed by name."""

from random import Random


def stream(seed: int, *names: str | int) -> Random:
    """Give the stream of that name. `seed + index` would make neighbouring seeds share their items.

    >>> stream(0, "train", 1).random() == stream(0, "train", 1).random()
    True
    >>> stream(0, "train", 1).random() == stream(1, "train", 0).random()
    False
    """
    return Random("/".join(map(str, (seed, *names))))
