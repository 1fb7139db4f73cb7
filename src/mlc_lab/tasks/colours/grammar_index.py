"""A split's grammars in one small file, so that they are at hand without its episodes.

The file is xz-compressed text: a grammar a line, with tabs between its rules.
"""

import lzma
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlc_lab.base import atomic
from mlc_lab.base.text import read_text
from mlc_lab.tasks.colours.grammar.grammars import Grammar

INDEX_FILE = "train_grammars.txt.xz"


def write_index(path: Path, grammars: Iterable[Grammar]) -> None:
    lines = ("\t".join(map(str, grammar.rules)) + "\n" for grammar in grammars)
    atomic.write_bytes(path, lzma.compress("".join(lines).encode()))


def read_index(path: Path) -> Iterator[Grammar]:
    return (Grammar.from_rules(line.split("\t")) for line in read_text(path).splitlines())
