"""Writing a result, and the rules for doing so in a folder that is in use.

A run in progress keeps to `.progress/`, so the last finished result stays whole until the new
one is. Pieces there outlive a kill, and the next run picks up those that still hold.
"""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from mlc_lab.base import atomic, store
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import differences
from mlc_lab.base.text import compressed_names, stored
from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.identity import (
    COMPUTED_BY,
    code_of,
    describe_code,
    is_users_task,
    may_have_changed,
)
from mlc_lab.evaluation.kinds import task_of
from mlc_lab.evaluation.results import (
    EPISODES,
    FILES,
    FORMAT_VERSION,
    PREDICTIONS,
    PROGRESS,
    RUN,
    SUMMARY,
    Result,
    read_run,
)
from mlc_lab.evaluation.scoring import columns_for
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.evaluation.tables import Record, format_csv, read_csv, text_hash
from mlc_lab.tasks.files.episode_files import format_line, read_lines

_READY = "ready"
_REPLACING = "replacing"
"""A file in `.progress/`, while a run that `--overwrite` started is unfinished."""
_REMEDY = "Choose another --out-dir, or give --overwrite to drop all that this one holds."
_KEY = itemgetter("model", "condition", "episode")
_log = logging.getLogger(__name__)


def check_can_join(path: Path, planned: Mapping[str, Any]) -> None:
    """Refuse at once what `ResultFolder.open` would, by a part of the run's record."""
    if not (path / RUN).exists() or (path / PROGRESS / _REPLACING).exists():
        return
    if not (path / PROGRESS / _READY).exists():
        for reason in _other_plans(read_run(path), json.loads(json.dumps(planned))):
            raise UserError(f"{path} holds a result {reason}. {_REMEDY}")


def _other_plans(earlier: Mapping[str, Any], planned: Mapping[str, Any]) -> Iterator[str]:
    for key in ("experiment", "seed"):
        if earlier[key] != planned.get(key, earlier[key]):
            yield f"with the {key} {earlier[key]!r}, not {planned[key]!r}"
    for label, identity in planned.get("identities", {}).items():
        if label in earlier["models"] and _changes(earlier["models"][label]["identity"], identity):
            yield _other_model(label)
    for label, was in earlier["settings"].items() if "settings" in planned else ():
        now = planned["settings"].get(label)
        if now is None or now["episodes"] < was["episodes"]:
            yield f"with {was['episodes']} episodes of {label!r}, some of which would be missing"
        elif changes := _changes(was, now["design"]):
            yield f"whose episodes of {label!r} are different: {changes[0]}"
        elif now["episodes"] == was["episodes"] and now["cap"] not in (None, was["decoder_cap"]):
            yield f"with decoder_cap {was['decoder_cap']}, not {now['cap']}"
    if task_of(earlier) != planned.get("design", {}).get("task", task_of(earlier)):
        yield "of another task, or of other code for this one"
    for change in _changes(earlier.get("design", {}), planned.get("design", {})):
        yield f"whose episodes are different: {change}"


def _changes(was: Mapping[str, Any], part: Mapping[str, Any]) -> list[str]:
    return differences({key: was.get(key) for key in part}, part)


def _other_model(label: str) -> str:
    return f"of other weights, code or settings under the name {label!r}"


class ResultFolder:
    def __init__(
        self,
        path: Path,
        run: Mapping[str, Any],
        episodes: Mapping[str, Sequence[Episode]],
        resume: bool,
    ) -> None:
        self._path, self._progress = path, path / PROGRESS
        self.run: dict[str, Any] = {"format_version": FORMAT_VERSION, **run}
        self._episodes = episodes
        self._columns = columns_for(chain(*episodes.values()), run.get("columns", ()))
        self._rows: dict[tuple[str, str, str], list[Record]] = {}
        self._pieces = 0
        self._named = list(run["models"])
        self.is_replacing = False
        self._resumed: list[Record] = []
        self._resume, self._unused = resume, set[str]()
        self.afresh = {m for m in self._named if not resume and may_have_changed(run, m)}
        """The models whose stored answers are never used, since a user's code is behind them."""
        self._outdated_code: dict[str, str] = {}
        self._outdated: set[tuple[str, str, str]] = set()

    @classmethod
    @contextmanager
    def open(
        cls,
        path: Path,
        run: Mapping[str, Any],
        episodes: Mapping[str, Sequence[Episode]],
        *,
        overwrite: bool,
        resume: bool = False,
    ) -> Iterator["ResultFolder"]:
        """`episodes` are by the label of their condition. Nothing is dropped before `start`."""
        folder = cls(path, run, episodes, resume)
        with atomic.sole_writer(path / RUN):
            folder._publish()
            folder.is_replacing = overwrite or folder._goes_on_replacing()
            if not folder.is_replacing:
                folder._take_over_finished_run()
            if not overwrite:
                folder._take_over_unfinished_run()
            yield folder

    def start(self) -> None:
        """Say what is reused and what is not, and begin this run's `.progress/`."""
        for label in self._named:
            self._announce(label)
        with atomic.new_folder(self._progress) as draft:
            atomic.write_text(draft / EPISODES, self._episode_lines())
            atomic.write_text(draft / RUN, store.manifest_text(self.run))
            if self.is_replacing:
                (draft / _REPLACING).touch()
            if self._resumed:
                atomic.write_text(draft / "piece-0.csv", format_csv(self._columns, self._resumed))

    def is_outdated(self, model: str, condition: str, episode: Episode) -> bool:
        """Whether other code answered it, so that it is about to be answered again."""
        key = model, condition, episode.id
        return key in self._outdated and key not in self._rows

    def has(self, model: str, condition: str, episode: Episode) -> bool:
        return len(self._rows.get((model, condition, episode.id), ())) == len(episode.queries)

    def lacking(self, model: str) -> int:
        """How many episodes the model has not answered."""
        groups = self._episodes.items()
        return sum(not self.has(model, label, e) for label, group in groups for e in group)

    def add(self, rows: Sequence[Record]) -> None:
        """All the rows of some episodes."""
        if rows:
            self._pieces += 1
            piece = self._progress / f"piece-{self._pieces}.csv"
            atomic.write_text(piece, format_csv(self._columns, rows))
            self._remember(rows)

    @cached_property
    def predictions(self) -> str:
        """The text of their file, once all have been added."""
        asked = [(label, e.id) for label, group in self._episodes.items() for e in group]
        found = (self._rows.get((model, *key), ()) for model in self.run["models"] for key in asked)
        return format_csv(self._columns, chain.from_iterable(found))

    def finish(self, summaries: Sequence[Summary], more_files: Mapping[str, bytes]) -> None:
        predictions = self.predictions
        self.run |= {
            "predictions_sha256": text_hash(predictions),
            "more_files": sorted(more_files),
        }
        texts = {
            EPISODES: self._episode_lines(),
            PREDICTIONS: predictions,
            SUMMARY: format_csv(Summary._fields, (summary._asdict() for summary in summaries)),
            RUN: store.manifest_text(self.run),
        }
        files = {name: text.encode() for name, text in texts.items()} | dict(more_files)
        with atomic.new_folder(self._progress / _READY) as draft:
            for name, content in files.items():
                atomic.write_bytes(draft / name, content)
        self._publish()

    def _publish(self) -> None:
        """Renames need no space, and if a kill falls between two, the next run completes them."""
        ready = self._progress / _READY
        if not ready.exists():
            return
        if (ready / RUN).exists():
            outdated = {copy for name in FILES for copy in compressed_names(name)}
            with suppress(UserError):
                outdated |= set(read_run(self._path).get("more_files", ()))
            store.remove(self._path, outdated.difference(read_run(ready)["more_files"]))
        for file in sorted(ready.iterdir(), key=lambda file: file.name == RUN):
            file.replace(self._path / file.name)
        (self._progress / RUN).unlink(missing_ok=True)
        shutil.rmtree(self._progress)

    def _take_over_finished_run(self) -> None:
        present = [name for name in FILES if stored(self._path / name).exists()]
        if not present:
            return
        if missing := [name for name in (RUN, EPISODES, PREDICTIONS) if name not in present]:
            raise UserError(f"{self._path} holds {present[0]} but no {missing[0]}. {_REMEDY}")
        earlier, named = read_run(self._path), self.run["models"]
        changed = map(_other_model, named.keys() & earlier["models"].keys() - self._same(earlier))
        for reason in [*self._conflicts(earlier, self._path), *sorted(changed)]:
            raise UserError(f"{self._path} holds a result {reason}. {_REMEDY}")
        self.run["models"] = earlier["models"] | named
        for label in sorted(earlier["models"].keys() - named.keys()):
            if is_users_task(earlier) and not self._resume:
                raise UserError(
                    f"{self._path} also holds the model {label!r}, which your task's code judged. "
                    "Add it to --models, or give --resume if the task has not changed."
                )
            # A model that is not named keeps its answers, and with them the code that gave them.
            if (code := code_of(earlier, label)) != code_of(self.run, label):
                self.run["models"][label] = earlier["models"][label] | {COMPUTED_BY: code}
        self._remember(self._reusable(earlier, self._path, Result(self._path).table()))
        for model in earlier["models"].keys() - named.keys():
            if self.lacking(model) > earlier.get("incomplete", {}).get(model, 0):
                raise UserError(
                    f"{self._path} also holds the model {model!r}, which would lack answers. "
                    "Add it to --models, or choose another --out-dir."
                )

    def _goes_on_replacing(self) -> bool:
        """Whether this is the run that `--overwrite` started, given again without that flag."""
        if not (self._progress / _REPLACING).exists():
            return False
        earlier = read_run(self._progress)
        is_same = earlier["models"].keys() == self.run["models"].keys()
        return is_same and not any(self._conflicts(earlier, self._progress))

    def _take_over_unfinished_run(self) -> None:
        pieces = sorted(self._progress.glob("piece-*.csv"))
        if not (pieces and (self._progress / RUN).exists()):
            return
        if (self._progress / _REPLACING).exists() and not self.is_replacing and self._rows:
            raise UserError(
                f"{self._path} holds a result, and an unfinished run that was to replace it. "
                f"Give that run's command again without --overwrite. Or: {_REMEDY}"
            )
        earlier = read_run(self._progress)
        for conflict in self._conflicts(earlier, self._progress):
            raise UserError(f"{self._path} holds an unfinished run {conflict}. {_REMEDY}")
        rows = (row for piece in pieces for row in read_csv(piece))
        self._resumed = self._reusable(earlier, self._progress, rows)
        self._remember(self._resumed)

    def _same(self, earlier: Mapping[str, Any]) -> set[str]:
        was, now = earlier["models"], self.run["models"]
        return {m for m in was.keys() & now.keys() if was[m]["identity"] == now[m]["identity"]}

    def _reusable(
        self, earlier: Mapping[str, Any], folder: Path, rows: Iterable[Record]
    ) -> list[Record]:
        """Those whose learner, code and cap are this run's. A mended learner starts again."""
        now, was = self.run["settings"], earlier["settings"]
        same_caps = all(was[label]["decoder_cap"] == now[label]["decoder_cap"] for label in was)
        same = self._same(earlier)
        outdated = {m for m in same if code_of(earlier, m) != code_of(self.run, m)}
        self._outdated_code |= {m: describe_code(code_of(earlier, m)) for m in outdated}
        kept = []
        for row in rows:
            if row["model"] in outdated:
                self._outdated.add(_KEY(row))
            elif row["model"] in self.afresh:
                self._unused.add(row["model"])
            elif row["model"] in same and same_caps:
                kept.append(row)
        return kept

    def _announce(self, label: str) -> None:
        if outdated := sum(key[0] == label for key in self._outdated - self._rows.keys()):
            _log.warning(
                "%s: its stored answers to %d episodes are from other code (%s), and are computed "
                "again. To keep a finished score, stop and leave the model out of --models.",
                *(label, outdated, self._outdated_code[label]),
            )
        if label in self._unused:
            _log.info(
                "%s: answering again, since your code may have changed. If it has not, --resume "
                "uses the stored answers.",
                label,
            )

    def _conflicts(self, earlier: Mapping[str, Any], folder: Path) -> Iterator[str]:
        """How this run is not the earlier one, perhaps with more conditions or episodes."""
        planned = {key: self.run[key] for key in ("experiment", "seed")}
        yield from _other_plans(earlier, planned | {"design": {"task": task_of(self.run)}})
        for key, value in earlier.get("design", {}).items():
            if value and folder == self._path and not self.run["design"].get(key):
                yield f"of a wider analysis ({key}: {value}), whose files this run would drop"
        now = {(label, e.id): e for label, group in self._episodes.items() for e in group}
        for label, episode in read_lines(stored(folder / EPISODES)):
            if now.get((label, episode.id)) != episode:
                yield f"whose episode {episode.id} is now missing or different"
        for label, was in earlier["settings"].items():
            settings = self.run["settings"].get(label, was)
            # More episodes can hold a longer target, which moves the default cap.
            is_same_data = was["episodes"] == settings["episodes"]
            if is_same_data and was["decoder_cap"] != settings["decoder_cap"]:
                yield f"with decoder_cap {was['decoder_cap']}, not {settings['decoder_cap']}"

    def _remember(self, rows: Iterable[Record]) -> None:
        for key, group in groupby(rows, _KEY):
            self._rows[key] = list(group)

    def _episode_lines(self) -> str:
        groups = self._episodes.items()
        return "".join(format_line(label, episode) for label, group in groups for episode in group)
