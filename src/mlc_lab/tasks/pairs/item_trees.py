"""Labelled trees, which SCAN commands and COGS logical forms both have."""

from typing import NamedTuple


class Tree(NamedTuple):
    label: str
    children: tuple["Tree", ...] = ()
