"""A support as someone types it for one question."""

import os
from pathlib import Path

from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.text import numbered_lines, read_text
from mlc_lab.core.episodes import Task
from mlc_lab.core.examples import ARROW, Example, make_example
from mlc_lab.tasks.files.episode_text import (
    MAX_EPISODE_BYTES,
    has_headings,
    parse_episode,
    parse_pair,
)


def read_support(given: str) -> Task:
    """From an episode's file, a file of lines, or the lines. Only an episode brings queries.

    >>> print(*read_support("dax -> RED; dax fep -> RED RED").support, sep=", ")
    IN: dax OUT: RED, IN: dax fep OUT: RED RED
    """
    # Not `Path.is_file`, which raises on a text that is too long for a name.
    if os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
        text, source = read_text(Path(path), MAX_EPISODE_BYTES), given
    elif ARROW.search(given):
        text, source = given.replace(";", "\n"), "--support"
    else:
        raise UserError(f"There is no file {given}. Name one, or give pairs such as 'dax -> RED'.")
    if has_headings(text):
        return parse_episode(text, id="", source=source).task
    pairs = []
    for number, line in numbered_lines(text):
        with naming(f"{source}, line {number}"):
            pairs.append(_pair(line))
    if not pairs:
        raise UserError(f"{source} holds no pairs. Write lines such as 'dax -> RED'.")
    return Task(tuple(pairs), ())


def _pair(line: str) -> Example:
    if line.upper().startswith("IN:"):
        return parse_pair(line)
    if len(sides := ARROW.split(line)) != 2:
        raise UserError(f"Expected one pair such as 'dax -> RED', but found {line[:80]!r}.")
    return make_example(*sides)
