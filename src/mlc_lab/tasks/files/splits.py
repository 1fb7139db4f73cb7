"""Opening a split of a dataset: a folder of episode files, one, `episodes.jsonl`, or pairs."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import overload

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming
from mlc_lab.base.settings import read_object
from mlc_lab.base.store import check_format_version
from mlc_lab.base.table_files import PARQUET
from mlc_lab.base.text import read_text, stored, suffix_of
from mlc_lab.core.episodes import Episode
from mlc_lab.tasks.files.episode_files import as_read_back, has_headings, read_episode, read_lines
from mlc_lab.tasks.pairs.pair_files import MAX_PAIR_FILE_BYTES, items_by_line

FORMAT_VERSION = 2
"""Version 2 adds designed episodes. A dataset without them is written as version 1."""
DESCRIPTION_FILE = "dataset.json"

_log = logging.getLogger(__name__)
_EPISODE_KEY = re.compile(r"""["']support["']\s*:""")
_CLUTTER = (".", "~$", "__macosx", "readme.", "thumbs.db", "desktop.ini")


class EpisodeFolder(Sequence[Episode]):
    """Reads an episode when it is asked for, so that a large split need not fit in memory."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._folder = folder
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Episode]:
        return (read_episode(self._folder / name) for name in self._names)

    def files(self) -> Iterator[Path]:
        return (self._folder / name for name in self._names)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "EpisodeFolder": ...
    def __getitem__(self, index: int | slice) -> "Episode | EpisodeFolder":
        if isinstance(index, slice):
            return EpisodeFolder(self._folder, self._names[index])
        return read_episode(self._folder / self._names[index])


def locate_split(path: Path, split: str) -> Path:
    """The folder or the file that `open_split` reads."""
    if (path / split).is_dir():
        return path / split
    lines = stored(paths.as_saved(path / "episodes.jsonl"))
    return lines if lines.is_file() and not any(map(_is_episode_file, _names(path))) else path


def open_split(path: Path, split: str, *, by_condition: bool = False) -> Sequence[Episode]:
    """The episodes at `path`, or in its folder `split` if `path` is a whole dataset.

    With `by_condition`, episodes of different conditions may share an id.
    """
    path = locate_split(path, split)
    description = path.parent / DESCRIPTION_FILE
    if path.name in ("train", "val") and description.is_file():
        version = read_object(description).get("format_version", FORMAT_VERSION)
        check_format_version(version, FORMAT_VERSION, description)
    episodes: Sequence[Episode]
    if path.is_dir():
        episodes = EpisodeFolder(path, _episode_file_names(path))
    elif holds_pairs(path):
        episodes = [
            Episode(
                (),
                (pair,),
                id=str(line),
                designed=True,
                source=f"{path}, line {line}",
                line=line,
                condition=case,
            )
            for line, (pair, case) in items_by_line(path).items()
        ]
    elif suffix_of(path) == ".jsonl":
        episodes = [episode for _, episode in read_lines(path)]
        _check_ids(episodes, path, by_condition)
    else:
        episodes = [read_episode(path)]
    if not episodes:
        raise UserError(
            f"{path} holds no episodes. Name a folder of .txt episode files, a dataset with a "
            f"{split}/ folder, or an episodes.jsonl; mlc-generate writes a dataset."
        )
    return episodes


def holds_pairs(path: Path) -> bool:
    """Whether it is a file of single pairs, such as SCAN's or COGS's, and not of episodes."""
    if not path.is_file():
        return False
    if suffix_of(path) == ".jsonl":
        return not _EPISODE_KEY.search(read_text(path))
    return suffix_of(path) == PARQUET or not has_headings(read_text(path, MAX_PAIR_FILE_BYTES))


def checked_list(given: Iterable[Episode], *, by_condition: bool = True) -> list[Episode]:
    """Episodes from memory, as a file would give them. One without an id is named by its place."""
    episodes = []
    for place, episode in enumerate([given] if isinstance(given, Episode) else given, start=1):
        source = f"Item {place} of the episodes"
        if not isinstance(episode, Episode):
            raise UserError(f"{source} is {episode!r:.80}. Make each by Episode.from_pairs.")
        with naming(source):
            named = replace(episode, id=episode.id or f"{place:06}")
            episodes.append(as_read_back(named, source))
    if not episodes:
        raise UserError("The list of episodes is empty. Give one or more.")
    _check_ids(episodes, "The list", by_condition)
    return episodes


def _check_ids(episodes: Sequence[Episode], where: object, by_condition: bool) -> None:
    ids = defaultdict(list)
    for episode in episodes:
        ids[episode.condition * by_condition].append(episode.id)
    for own in ids.values():
        _check_unique(own, where)


def _names(folder: Path) -> list[str]:
    names = (path.name for path in folder.iterdir())
    return sorted(name for name in names if not f"{name.lower()}.".startswith(_CLUTTER))


def _is_episode_file(name: str) -> bool:
    return name.lower().endswith(".txt")


def _episode_file_names(folder: Path) -> list[str]:
    names = _names(folder)
    episodes = list(filter(_is_episode_file, names))
    others = sorted(set(names).difference(episodes))
    if others and episodes:
        shown = ", ".join(others[:5]) + (f" and {len(others) - 5} more" if others[5:] else "")
        _log.warning("Only .txt files in %s are episodes. Passing over %s.", folder, shown)
    _check_unique([name[: -len(".txt")] for name in episodes], folder)
    return episodes


def _check_unique(ids: Sequence[str], path: object) -> None:
    for name, count in Counter(ids).most_common(1):
        if count > 1:
            raise UserError(f"{path} has {count} episodes named {name!r}. Give each its own name.")
