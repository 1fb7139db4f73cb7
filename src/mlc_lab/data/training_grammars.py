"""The grammars of a training split, which probes leave out and analyses compare with."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError
from mlc_lab.data.datasets import BENCHMARK, is_unbuilt, load_split
from mlc_lab.data.grammar_index import INDEX_FILE, read_index
from mlc_lab.data.splits import EpisodeFolder
from mlc_lab.data.vocabulary import Vocabulary, case_matches
from mlc_lab.grammar.grammars import Grammar, shape
from mlc_lab.grammar.rules import Rule

_log = logging.getLogger(__name__)


def load_training_grammars(dataset: str | Path) -> list[Grammar]:
    if is_unbuilt(dataset, "train") and (
        index := paths.find(Path(BENCHMARK, INDEX_FILE), "datasets")
    ):
        return list(read_index(index))
    split = load_split(dataset, "train")
    found = split.grammars() if isinstance(split, EpisodeFolder) else (e.grammar for e in split)
    bar = tqdm(found, "Reading training grammars", len(split), leave=False, disable=None)
    grammars = [grammar for grammar in bar if grammar]
    if not grammars:
        raise UserError(
            f"No training episode of {dataset} has rules under *GRAMMAR*, so its grammars cannot "
            "be left out or compared. Name a dataset that has them."
        )
    if lacking := len(split) - len(grammars):
        _log.warning("%d training episodes of %s have no grammar to go by.", lacking, dataset)
    return grammars


def in_spelling_of(vocabulary: Vocabulary, grammars: Sequence[Grammar]) -> Sequence[Grammar]:
    """Or a dataset typed in another letter case would match nothing, and leave nothing out."""
    rules = {rule for grammar in grammars for rule in grammar.rules}
    words = case_matches({word for rule in rules for word in rule.words}, vocabulary.words)
    colours = case_matches({c for rule in rules for c in rule.colours}, vocabulary.colours)
    return (
        [grammar.rename(words, colours) for grammar in grammars] if words or colours else grammars
    )


def count_like(entries: Sequence[Rule], grammars: Sequence[Grammar], shapes: Counter[str]) -> int:
    """How many training rules have the shape of the rarest entry; 0 for what training never has."""
    count = min(shapes[shape(entry)] for entry in entries)
    return (
        min(count, sum(map(_has_synonyms, (g.rules for g in grammars))))
        if _has_synonyms(entries)
        else count
    )


def count_shapes(grammars: Iterable[Grammar]) -> Counter[str]:
    shapes = Counter[str]()
    for rule, count in Counter(rule for grammar in grammars for rule in grammar.rules).items():
        shapes[shape(rule)] += count
    return shapes


def _has_synonyms(rules: Sequence[Rule]) -> bool:
    meanings = [rule.template for rule in rules if rule.is_primitive]
    return len(set(meanings)) < len(meanings)
