"""Fixed splits into training and test pairs, and where they come from."""

import hashlib
import logging
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.store import cache_folder, file_hash
from mlc_lab.core.episodes import Episode, Example, Vocabulary, spare_pairs
from mlc_lab.core.trees import Node
from mlc_lab.tasks.pairs import cogs, scan
from mlc_lab.tasks.pairs.pair_files import (
    ADD_A_HEADER,
    Item,
    is_named_by_language,
    items_by_line,
    other_sides,
)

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
    """Pairs that measure progress and are not trained on, unless an augmentation remakes one."""
    lines: Mapping[Path, Mapping[int, Item]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """What was read from each file, so that a message can say where a pair stands."""
    dev: Sequence[Example] = ()
    """For choosing settings. Those of a file may stand among the test items too, as COGS's do."""
    is_altered: bool = False
    """Whether it has a published split's name, but its files differ from the published ones."""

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
        return vocabulary_of(self.pairs)

    @cached_property
    def sha256(self) -> str:
        tested = [(*item.pair, item.case) for item in self.test]
        parts = (self.train, self.held_out, tested, *filter(None, [self.dev]))
        return hashlib.sha256(repr([list(map(tuple, part)) for part in parts]).encode()).hexdigest()

    @cached_property
    def language(self) -> Literal["scan", "cogs", "cogs_varfree", "recogs"] | None:
        """Recognise SCAN or a notation of COGS by the pairs alone. It decides the trees."""
        distinct = set(self.pairs)
        if not (strays := distinct - scan.pairs()):
            return "scan"
        if 2 * len(strays) < len(distinct):
            self._warn_of(strays, "no pair of SCAN")
        # A form needs a role to count as COGS's, whose tree of `red ( ball )` would lose `ball`.
        elif any("(" in output and {*output} & {",", "="} for _, output in self.train):
            if not (strays := {pair for pair in distinct if not cogs.dependency_tree(pair.output)}):
                return cogs.notation_of([pair.output for pair in self.train])
            if sum("(" in pair.output for pair in distinct - strays) > len(strays):
                self._warn_of(strays, "no logical form of COGS, ReCOGS or SLOG")
        return None

    @property
    def primitives(self) -> frozenset[str] | None:
        """Give the output tokens that carry content, or None if the language is unknown."""
        if self.language == "scan":
            return frozenset(scan.ACTIONS.values())
        return self.language and frozenset(filter(cogs.is_lexical, self.vocabulary.colours))

    def tree(self, pair: Example) -> Node[str] | None:
        """Give the derivation of a command of SCAN, or the dependency tree of a logical form."""
        if self.language == "scan":
            return command.tree if (command := scan.commands().get(pair.input)) else None
        return cogs.dependency_tree(pair.output) if self.language else None

    def depth(self, pair: Example) -> int | None:
        if not (tree := self.tree(pair)):
            return None
        return scan.commands()[pair.input].depth if self.language == "scan" else cogs.depth_of(tree)

    def overlap(self) -> str:
        """Describe what the test set shares with training, and what else limits its score."""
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
    """Tell whether two files hold the same pairs, whichever side each takes as the input."""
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


def vocabulary_of(pairs: Sequence[Example]) -> Vocabulary:
    return Vocabulary(*(tuple(sorted(tokens)) for tokens in tokens_of(pairs)))


# Where a split's pairs come from: SCAN's grammar, the published files, or a user's folder.

GENERATED = {"add_jump": scan.add_jump, "length": scan.length, "around_right": scan.around_right}
_COGS = {
    **{"train": "cogs/train.tsv", "test": "cogs/gen.tsv", "dev": "cogs/gen_dev.tsv"},
    **{"watched": "cogs/dev.tsv", "in_distribution": "cogs/test.tsv"},
}
FILES = {
    **{
        f"mcd{n}": {part: f"scan/tasks_{part}_mcd{n}.txt" for part in ("train", "test")}
        for n in (1, 2, 3)
    },
    "cogs": _COGS,
    "cogs_varfree": _COGS,
    "slog": {
        **{"train": "slog/train.tsv", "test": "slog/generalization_sets.zip"},
        **{"watched": "slog/dev.tsv", "in_distribution": "slog/test.tsv"},
    },
}
"""Each part's file in the data folder. `watched` pairs show the progress of training."""
NAMES = (*GENERATED, *FILES)

# The repositories, at fixed commits.
_SCAN_AT = "SegwangKim/SCAN/9da9c8af84509a66e10dfbdfefb3d1e83f3d0bea/mcd_split"
_COGS_AT = "najoungkim/COGS/86c9be5929c3b86b510afdfe56a4df9d5d341ab9/data"
_CONKLIN_AT = "berlino/tensor2struct-public/e7492d41af342263d7d0ffe55720abb6b7a4d683/data"
_SLOG_AT = "bingzhilee/SLOG/1c55df85006d58b842520c79dcb8e1b43df2836f/data"
_FOLDERS_THERE = {"scan": _SCAN_AT, "cogs": _COGS_AT, "slog": f"{_SLOG_AT}/varfree_LF"}
_ELSEWHERE = {
    "cogs/gen_dev.tsv": f"{_CONKLIN_AT}/cogs/raw/cogs/gen_samples.tsv",
    "slog/generalization_sets.zip": f"{_SLOG_AT}/generalization_sets.zip",
}
_HOST = "https://raw.githubusercontent.com"
SHA256 = {
    "scan/tasks_test_mcd1.txt": "3f447ddb0154f72ea8149d33ff18e3ccd16f639842d86936eb73d214e2b18deb",
    "scan/tasks_test_mcd2.txt": "d11596d89367d6e827659a1e69abc377dd67cbf5622f7c949807b4d4120ccfed",
    "scan/tasks_test_mcd3.txt": "329c37df660295c7cc2725e838dbe3ac22f4ce2d7d7804135c94a82bb4dbf956",
    "scan/tasks_train_mcd1.txt": (
        "ed923d807d0d5892b58728f57872e935029368c03fc21b6748b41b7e1e20edfe"
    ),
    "scan/tasks_train_mcd2.txt": (
        "7e771bd0f8abe0867ededffba39136ead7a73259149952af65d66c106e2b2602"
    ),
    "scan/tasks_train_mcd3.txt": (
        "06975756776dd2916c25db0f80d06cc4678a708fd72adbfc18384b2bdc9301cb"
    ),
    "cogs/dev.tsv": "ab66388a309c7ac1ad210c781a6a0ce12281a9ef24619a12422a752cef61bc21",
    "cogs/gen.tsv": "410369d993e7cf3af9bb75835a77b1a332b56e60985a8bf1e7d75c30e91d4828",
    "cogs/gen_dev.tsv": "a87994edec339c2941b6092de115841d26331b3d6f304e5112d4594f005522c5",
    "cogs/test.tsv": "68f8e51e9f6d9cd22d64efe68dd21d7ea5ba327e9a2359481030161aea757035",
    "cogs/train.tsv": "220b3804b562c0156ee986eff1bdd15c27e52142549362a64f57baf86e304c78",
    "slog/dev.tsv": "8677b6b92f9649e74f9e99c2affc9a8a0c4810a612dd32fcd1b45448ca3647f9",
    "slog/test.tsv": "2f2942a345507ef6af5885ccde48f08bf32a1dd2ba0e19da371d4bbd40b90644",
    "slog/train.tsv": "0afc442d1cfca446a3c356c58e979df631d19f863b62edd2c4d6cc70a34e0778",
    "slog/generalization_sets.zip": (
        "99a13618b033b9f5721107f4c163d035d92a2fee340b217a5a1f6abc63842647"
    ),
}
# SLOG's authors lock its test set, so that language models do not train on it.
_SLOG_TEST, _SLOG_PASSWORD = "generalization_sets/gen_varfreeLF.tsv", b"SLOG"


def split_named(task: str | Path, data: Path | None = None) -> FixedSplit:
    """Load the split that `--task` names. A name wins over a folder, and `./mcd1` is a folder."""
    if task in NAMES or not (folder := Path(task).expanduser()).is_dir():
        return load_fixed_split(str(task), data)
    name = folder.resolve().name
    return read_folder(folder, f"{name} (folder)" if name in (*NAMES, "colours") else name)


def load_fixed_split(name: str, data: Path | None = None) -> FixedSplit:
    """Load a split by its name. `data` takes the place of the folder `MLC_DATA`."""
    if name in GENERATED:
        return _generated(name)
    if name not in FILES:
        raise UserError(f"There is no split {name!r}. {suggest(name, NAMES)}")
    parts = [part for part in ("train", "test", "dev") if part in FILES[name]]
    files = {FILES[name][part]: locate(FILES[name][part], data) for part in parts}
    with TemporaryDirectory() as folder:
        split = read_fixed_split(name, *(_unpacked(path, Path(folder)) for path in files.values()))
    # The parts that only some commands read are not downloaded for this check.
    further = {file: _places(file, data)[0] for file in FILES[name].values()}
    for file, path in (further | files).items():
        if path.is_file() and file_hash(path) != SHA256[file]:
            _log.warning("%s is not the published file, and results will say so.", path)
            split = replace(split, is_altered=True)
    return split.converted(_without_variables) if name == "cogs_varfree" else split


def further_pairs(name: str, part: str) -> list[Example]:
    """Read a part of a published split that only some have, or give no pairs."""
    if part not in FILES.get(name, ()):
        return []
    pairs = [item.pair for item in items_by_line(locate(FILES[name][part])).values()]
    return [*map(_without_variables, pairs)] if name == "cogs_varfree" else pairs


def read_folder(folder: Path, name: str) -> FixedSplit:
    """Read `train.*`, `test.*` and perhaps `dev.*`."""
    train, test, dev = (_part_in(folder, part) for part in ("train", "test", "dev"))
    if not (train and test):
        raise UserError(
            f"{folder} has no file {'test' if train else 'train'}.*. A split's folder holds its "
            "pairs in files such as train.tsv and test.tsv, and perhaps dev.tsv."
        )
    split = read_fixed_split(name, train, test, dev)
    _check_is_not_swapped(split, train, test)
    return split


def locate(file: str, data: Path | None = None) -> Path:
    """Find a published file in the data folder or the user's cache, or else download it."""
    places = _places(file, data)
    return next((path for path in places if path.is_file()), None) or _download(file, places)


def _places(file: str, data: Path | None) -> list[Path]:
    given = data or os.environ.get("MLC_DATA")
    return [Path(folder).expanduser() / file for folder in (given, cache_folder()) if folder]


def _download(file: str, places: list[Path]) -> Path:
    import pooch

    folder, _, name = file.partition("/")
    there = _ELSEWHERE.get(file, f"{_FOLDERS_THERE[folder]}/{name}")
    address = f"{os.environ.get('MLC_DATA_HOST', _HOST).rstrip('/')}/{there}"
    _log.info("Downloading %s", address)
    pooch.get_logger().setLevel(logging.WARNING)
    remedy = f"Try again, or fetch it yourself and put it at {places[0]}."
    try:
        return Path(
            pooch.retrieve(address, SHA256[file], name, places[-1].parent, progressbar=True)
        )
    except ValueError:
        raise UserError(
            f"{address} gave a file with a wrong SHA-256 hash, which was deleted. {remedy}"
        ) from None
    except OSError as error:
        raise UserError(f"The download of {address} failed: {error!s:.200}. {remedy}") from None


@cache
def _generated(name: str) -> FixedSplit:
    train, test = GENERATED[name]()
    return FixedSplit(name, train, list(map(Item, test)))


def _unpacked(path: Path, folder: Path) -> Path:
    if path.suffix != ".zip":
        return path
    try:
        with zipfile.ZipFile(path) as archive:
            return Path(archive.extract(_SLOG_TEST, folder, _SLOG_PASSWORD))
    except (zipfile.BadZipFile, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is not SLOG's archive: {error}. Delete it.") from None


def _without_variables(pair: Example) -> Example:
    if (form := cogs.without_variables(pair.output)) is None:
        raise UserError(f"'{pair}' has no logical form of COGS. Restore the published files.")
    return pair._replace(output=form)


def _part_in(folder: Path, part: str) -> Path | None:
    found = sorted(p for p in folder.iterdir() if p.is_file() and _stem(p) == part)
    # Two parallel files are one part, and either names it.
    if rivals := [path for path in found[1:] if path not in other_sides(found[0])]:
        raise UserError(f"{found[0]} and {rivals[0]} might each be the {part} set. Keep one there.")
    if found[1:] and is_named_by_language(found[0]):
        raise UserError(
            f"{found[0]} or {found[1]} might hold the inputs. Call them {part}.src and {part}.tgt."
        )
    return found[0] if found else None


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]


def _check_is_not_swapped(split: FixedSplit, train: Path, test: Path) -> None:
    """Refuse a test file that is a published training set, or that equals the training file."""
    trained, tested = {*split.train}, {item.pair for item in split.test}
    is_swapped = False
    if split.language == "scan":
        known = map(_generated, GENERATED)
        is_swapped = any(
            {*s.train} == tested and {i.pair for i in s.test} == trained for s in known
        )
    hashes = {sha256: file for file, sha256 in SHA256.items()}
    is_swapped |= "train" in hashes.get(file_hash(test), "")
    if is_swapped:
        raise UserError(
            f"{test} holds the training set of a published split. If it and {train} are swapped, "
            "exchange their names."
        )
    if trained == tested:
        raise UserError(f"{train} and {test} hold the same pairs, so nothing would be tested.")
