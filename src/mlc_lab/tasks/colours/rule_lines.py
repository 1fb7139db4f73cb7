"""A grammar as the lines that an episode's file holds."""

from collections.abc import Iterable
from dataclasses import replace

from mlc_lab.core.episodes import Episode, case_matches
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule


def checked_rule(line: str) -> str:
    Rule.parse(line)
    return line


def with_rules(episode: Episode, lines: Iterable[str]) -> Episode:
    """With their grammar, in whose spelling it is where the pairs differ in letter case alone."""
    grammar = Grammar.from_rules(lines)
    words = case_matches(episode.words(), {w for rule in grammar.rules for w in rule.words})
    colours = case_matches(episode.colours(), {c for rule in grammar.rules for c in rule.colours})
    return replace(episode.rename(words, colours) if words or colours else episode, grammar=grammar)
