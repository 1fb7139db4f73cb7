"""The error for mistakes that a user can mend."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class UserError(Exception):
    """A mistake whose message names the cause and the remedy. Commands exit with status 2."""


class IncompleteError(Exception):
    """Some requests failed or were not made. The same command goes on; it exits with status 1."""


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Put the subject before the message of any `UserError` from this block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{subject}: {error}") from error.__cause__


def suggest(name: str, known: Iterable[str]) -> str:
    """Give a sentence that points from a wrong name to the right ones.

    >>> suggest("lsmt", ["lstm", "transformer"])
    "Did you mean 'lstm'? The choices are: lstm, transformer."
    """
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}The choices are: {', '.join(choices)}."


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise UserError(
            f"{extra}: models need the package {package}. In the clone, run "
            f"`uv sync --extra {extra}` or `pip install '.[{extra}]'`."
        )
