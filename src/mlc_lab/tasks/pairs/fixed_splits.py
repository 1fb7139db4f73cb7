"""Fixed splits into training and test pairs: SCAN's, COGS's, or a user's."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode, Example, Vocabulary, Words, spare_pairs
from mlc_lab.core.trees import Node
from mlc_lab.tasks.pairs import cogs, scan
from mlc_lab.tasks.pairs.pair_files import ADD_A_HEADER, Item, items_by_line, other_sides

OWN = "own"

_RECOGS_IS_SCORED_STRICTLY = (
    " The outputs are in ReCOGS's notation, and are scored by exact match: an answer that numbers "
    "its variables or orders its terms otherwise is wrong, unlike in ReCOGS's semantic exact match."
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FixedSplit:
    name: str
    train: Sequence[Example]
    test: Sequence[Item]
    held_out: Sequence[Example] = ()
    """Pairs that show how training goes. Only an augmentation can bring one back."""
    lines: Mapping[Path, Mapping[int, Item]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """What was read from each file, so that a message can say where a pair stands."""
    dev: Sequence[Example] = ()
    """For choosing settings. Those of a file may stand among the test items too, as COGS's do."""
    is_altered: bool = False
    """Whether it has a published split's name, and other files."""

    def converted(self, change: Callable[[Example], Example]) -> "FixedSplit":
        tested = [Item(change(pair), case) for pair, case in self.test]
        train, dev = ([*map(change, pairs)] for pairs in (self.train, self.dev))
        return replace(self, train=train, test=tested, dev=dev)

    def apart_from_dev(self) -> "FixedSplit":
        """Take the dev pairs out of the test set."""
        tuned_on = {*self.dev}
        if not (tested := [item for item in self.test if item.pair not in tuned_on]):
            raise UserError(f"Every test item of {self.name} is a dev pair too. Check both files.")
        return replace(self, test=tested)

    def cutting_dev(self, share: float) -> "FixedSplit":
        """Cut a dev set from the test inputs, unless the split has its own."""
        if self.dev:
            return self
        inputs = sorted({item.pair.input for item in self.test})
        if len(inputs) < 2:
            raise UserError("One test input cannot give a dev set. Give more, or drop dev_share.")
        cut = {*stream(0, "dev").sample(inputs, max(1, round(share * len(inputs))))}
        dev = [item.pair for item in self.test if item.pair.input in cut]
        return replace(self, dev=dev, test=[i for i in self.test if i.pair.input not in cut])

    def holding_out(self, count: int) -> "FixedSplit":
        """Set training pairs aside, but none repeated or with a rare word: a split needs those."""
        if self.held_out:
            return self
        inputs = Counter(pair.input for pair in self.train)
        once = [pair for pair in self.train if inputs[pair.input] == 1]
        spare = [pair for pair in spare_pairs(self.train) if inputs[pair.input] == 1]
        if not spare and (spare := once):
            _log.warning("Every pair has a rare word, so those held out may be missed in training.")
        if not spare or len(inputs) < 2:
            raise UserError("No training pair can be set aside. Give more distinct inputs.")
        count = min(count, len(spare), max(1, len(inputs) // 10))
        aside = dict.fromkeys(stream(0, "held out").sample(sorted(spare), count))
        return replace(self, train=[p for p in self.train if p not in aside], held_out=list(aside))

    @cached_property
    def pairs(self) -> list[Example]:
        return [*self.train, *self.held_out, *self.dev, *(item.pair for item in self.test)]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        words, colours = (tuple(sorted(tokens)) for tokens in tokens_of(self.pairs))
        return Vocabulary(words, colours)

    @cached_property
    def sha256(self) -> str:
        tested = [(*item.pair, item.case) for item in self.test]
        parts = (self.train, self.held_out, tested, *filter(None, [self.dev]))
        return hashlib.sha256(repr([list(map(tuple, part)) for part in parts]).encode()).hexdigest()

    @cached_property
    def language(self) -> Literal["scan", "cogs", "cogs_varfree", "recogs"] | None:
        """Whatever the files are called, since it decides what trees and primitives there are."""
        distinct = set(self.pairs)
        if not (strays := distinct - scan.pairs()):
            return "scan"
        if 2 * len(strays) < len(distinct):
            self._warn_of(strays, "no pair of SCAN")
        elif any("(" in pair.output for pair in self.train):
            if not (strays := {pair for pair in distinct if not self._cogs_tree(pair)}):
                return cogs.notation_of([pair.output for pair in self.train])
            if sum("(" in pair.output for pair in distinct - strays) > len(strays):
                self._warn_of(strays, "no logical form of COGS, ReCOGS or SLOG")
        return None

    @property
    def primitives(self) -> frozenset[str] | None:
        """The output tokens that are no mere structure. None if that is not known."""
        if self.language == "scan":
            return frozenset(scan.ACTIONS.values())
        return self.language and frozenset(filter(cogs.is_lexical, self.vocabulary.colours))

    def tree(self, pair: Example) -> Node[str] | None:
        """Give the derivation of a command of SCAN, or the dependency tree of a logical form."""
        if self.language == "scan":
            return command.tree if (command := scan.commands().get(pair.input)) else None
        return self._cogs_tree(pair) if self.language else None

    def depth(self, pair: Example) -> int | None:
        if not (tree := self.tree(pair)):
            return None
        return scan.commands()[pair.input].depth if self.language == "scan" else cogs.depth_of(tree)

    def overlap(self) -> str:
        """A note on what the test set shares with training, and on what else limits its score."""
        trained, tested = set(self.train), [item.pair for item in self.test]
        known = tokens_of(self.train)
        unseen = [tokens - own for tokens, own in zip(tokens_of(tested), known, strict=True)]
        affected = sum(bool({*i} & unseen[0] or {*o} & unseen[1]) for i, o in tested)
        names = [*dict.fromkeys(sorted(unseen[0]) + sorted(unseen[1]))]
        shown = f" ({' '.join(names[:8])}{' …' if names[8:] else ''})" if names else ""
        inputs = {pair.input for pair in trained}
        dev = f", {len(self.dev)} in the dev set" if self.dev else ""
        name = f"{self.name} (not the published files)" if self.is_altered else self.name
        return (
            f"{name}: {len(self.train)} training pairs, {len(self.held_out)} held out{dev} "
            f"and {len(tested)} test items. Test items that also stand in training: "
            f"{sum(pair in trained for pair in tested)}, and with another output there: "
            f"{sum(pair.input in inputs and pair not in trained for pair in tested)}. Test tokens "
            f"never seen in training: {len(names)}{shown}, in {affected} items."
        ) + (_RECOGS_IS_SCORED_STRICTLY if self.language == "recogs" else "")

    def _warn_of(self, strays: set[Example], fault: str) -> None:
        places = (
            f"{path}, line {number}"
            for path, items in self.lines.items()
            for number, item in items.items()
            if item.pair in strays
        )
        _log.warning(
            "%s has %s, unlike most (%d such in all). So the split %s has no depths, trees or "
            "primitives. Mend or remove such lines to get them.",
            *(next(places, f"'{min(strays)}'"), fault, len(strays), self.name),
        )

    def _cogs_tree(self, pair: Example) -> Node[str] | None:
        if pair.output not in self._forms:
            self._forms[pair.output] = cogs.dependency_tree(pair.output)
        return self._forms[pair.output]

    @cached_property
    def _forms(self) -> dict[Words, Node[str] | None]:
        return {}


def as_episodes(pairs: Iterable[Example], support: tuple[Example, ...] = ()) -> list[Episode]:
    return [Episode(support, (pair,), id=str(n), designed=True) for n, pair in enumerate(pairs, 1)]


def read_fixed_split(name: str, train: Path, test: Path, dev: Path | None = None) -> FixedSplit:
    lines = {train: items_by_line(train)}
    if test in other_sides(train) and _are_the_same_pairs(items_by_line(test), lines[train]):
        raise UserError(
            f"{train} and {test} are the two sides of the same pairs. Name one side of the "
            "training pairs and one of the test pairs, such as train.src and test.src."
        )
    trained = [item.pair for item in lines[train].values()]
    for path in filter(None, (dev, test)):
        lines[path] = items_by_line(path)
        _check_no_shared_header(trained, lines[path], path)
        _check_same_columns(trained, lines[path], path)
    tuned_on = dict.fromkeys(item.pair for item in lines[dev].values()) if dev else {}
    return FixedSplit(name, trained, [*lines[test].values()], (), lines, [*tuned_on])


def _are_the_same_pairs(one: Mapping[int, Item], other: Mapping[int, Item]) -> bool:
    """Tell so in either direction, which two languages' files do not fix."""
    return [{*item.pair} for item in one.values()] == [{*item.pair} for item in other.values()]


def _check_no_shared_header(
    trained: Sequence[Example], items: Mapping[int, Item], path: Path
) -> None:
    """Refuse an unknown header, which shows by opening both files and being like no pair."""
    number, (first, _) = next(iter(items.items()))
    others = [*trained[1:], *(item.pair for n, item in items.items() if n != number)]
    if first != trained[0] or first in others:
        return
    words, colours = tokens_of(others)
    recur = len(words) < sum(len(pair.input) for pair in set(others))
    if recur and words.isdisjoint(first.input) and colours.isdisjoint(first.output):
        raise UserError(
            f"{path}, line {number} might be a header: it opens the training file too, and no "
            "other pair has its tokens. Name the columns input and output, or remove the line."
        )


def _check_same_columns(trained: Sequence[Example], items: Mapping[int, Item], path: Path) -> None:
    words, colours = tokens_of(trained)
    own_words, own_colours = tokens_of([item.pair for item in items.values()])
    if own_words.isdisjoint(words) and own_colours & (words - colours):
        raise UserError(
            f"{path} seems to have other columns than the training file: the words of the "
            f"training inputs stand in its outputs, and none in its inputs. {ADD_A_HEADER}"
        )


def tokens_of(pairs: Sequence[Example]) -> tuple[set[str], set[str]]:
    return {w for pair in pairs for w in pair.input}, {c for pair in pairs for c in pair.output}
