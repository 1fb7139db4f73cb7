"""The grammars of training splits, which probes leave out and are compared with."""

import logging
import lzma
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from mlc_lab.base import atomic, paths
from mlc_lab.base.errors import UserError
from mlc_lab.base.text import read_text
from mlc_lab.core.episodes import Vocabulary, case_matches
from mlc_lab.tasks.colours.grammar.grammars import Grammar, Rule, has_synonyms, shape
from mlc_lab.tasks.colours.samplers.episodes import Exclusion, Strictness
from mlc_lab.tasks.files.datasets import BENCHMARK, check_is_for_training, is_unbuilt, load_split
from mlc_lab.tasks.files.episode_files import MAX_EPISODE_BYTES, parse_episode
from mlc_lab.tasks.files.splits import EpisodeFolder

# A split's grammars in one small file, so that they are at hand without its episodes.
#
# The file is xz-compressed text: a grammar a line, with tabs between its rules.

INDEX_FILE = "train_grammars.txt.xz"


def write_index(path: Path, grammars: Iterable[Grammar]) -> None:
    lines = ("\t".join(map(str, grammar.rules)) + "\n" for grammar in grammars)
    atomic.write_bytes(path, lzma.compress("".join(lines).encode()))


def read_index(path: Path) -> Iterator[Grammar]:
    return (Grammar.from_rules(line.split("\t")) for line in read_text(path).splitlines())


# The grammars of a split

_log = logging.getLogger(__name__)


class TrainingGrammars:
    def __init__(self, grammars: Sequence[Grammar]) -> None:
        self.grammars = grammars
        self._exclusions: dict[tuple[Strictness, Vocabulary], Exclusion] = {}

    @staticmethod
    def of(datasets: Sequence[str | Path]) -> "TrainingGrammars":
        return TrainingGrammars([g for name in dict.fromkeys(datasets) for g in _load(name)])

    def exclusion(self, strictness: Strictness, vocabulary: Vocabulary) -> Exclusion:
        if (strictness, vocabulary) not in self._exclusions:
            # A dataset typed in another letter case would match nothing, and leave nothing out.
            words = case_matches({w for rule in self._rules for w in rule.words}, vocabulary.words)
            colours = case_matches({c for r in self._rules for c in r.colours}, vocabulary.colours)
            spelt = (g.rename(words, colours) if words or colours else g for g in self.grammars)
            self._exclusions[strictness, vocabulary] = Exclusion(spelt, strictness)
        return self._exclusions[strictness, vocabulary]

    def count_like(self, entries: Sequence[Rule]) -> int:
        """How many training rules have the rarest entry's shape; 0 for what training never has."""
        counts = [
            sum(n for rule, n in self._rules.items() if shape(rule) == shape(e)) for e in entries
        ]
        if has_synonyms(entries):
            counts.append(sum(has_synonyms(grammar.rules) for grammar in self.grammars))
        return min(counts)

    @cached_property
    def _rules(self) -> Counter[Rule]:
        return Counter(rule for grammar in self.grammars for rule in grammar.rules)


def _load(dataset: str | Path) -> list[Grammar]:
    check_is_for_training(dataset)
    index = paths.find(Path(BENCHMARK, INDEX_FILE), "datasets")
    if index and is_unbuilt(dataset, "train"):
        return list(read_index(index))
    split = load_split(dataset, "train")
    found = (
        map(read_grammar, split.files())
        if isinstance(split, EpisodeFolder)
        else (e.grammar for e in split)
    )
    bar = tqdm(found, "Reading training grammars", len(split), leave=False, disable=None)
    grammars = [grammar for grammar in bar if grammar]
    if not grammars:
        raise UserError(
            f"No training episode of {dataset} has rules under *GRAMMAR*, so its grammars cannot "
            "be left out. Name a dataset that has them."
        )
    if lacking := len(split) - len(grammars):
        _log.warning("%d training episodes of %s have no grammar to leave out.", lacking, dataset)
    return grammars


def read_grammar(path: Path) -> Grammar | None:
    """The grammar alone, which is several times quicker than reading the pairs too."""
    text = read_text(path, MAX_EPISODE_BYTES)
    _, heading, rules = text.partition("\n*GRAMMAR*\n")
    if heading and "*" not in rules and "#" not in rules:
        with suppress(UserError):
            if lines := [line for line in rules.split("\n") if line.strip()]:
                return Grammar.from_rules(lines)
    return parse_episode(text, id=path.stem, source=str(path)).grammar
