"""Writing a result, and the rules for doing so in a folder that is in use.

A run in progress keeps to `.progress/`, so the last finished result stays whole until the new
one is. Pieces there outlive a kill, and the next run picks up those that still hold.
"""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.text import stored
from mlc_lab.data.episode_lines import format_line, read_lines
from mlc_lab.data.episodes import Episode
from mlc_lab.evidence.predictions import COLUMNS
from mlc_lab.evidence.results import (
    EPISODES,
    FILES,
    FORMAT_VERSION,
    PREDICTIONS,
    PROGRESS,
    RUN,
    SUMMARY,
    read_predictions,
    read_run,
)
from mlc_lab.evidence.saved_tables import text_hash
from mlc_lab.evidence.summaries import Summary
from mlc_lab.evidence.tables import Row, format_csv, read_csv

_READY = "ready"
_REMEDY = "Choose another --out-dir, or give --overwrite to replace it."


class ResultFolder:
    def __init__(
        self, path: Path, run: Mapping[str, Any], episodes: Mapping[str, Sequence[Episode]]
    ) -> None:
        self._path, self._progress = path, path / PROGRESS
        self.run: dict[str, Any] = {"format_version": FORMAT_VERSION, **run}
        self._episodes = episodes
        self._rows: dict[tuple[str, str, str], list[Row]] = {}
        self._pieces = 0

    @classmethod
    @contextmanager
    def open(
        cls,
        path: Path,
        run: Mapping[str, Any],
        episodes: Mapping[str, Sequence[Episode]],
        *,
        overwrite: bool,
    ) -> Iterator["ResultFolder"]:
        """`episodes` are by the label of their condition."""
        if path.exists() and not path.is_dir():
            raise UserError(f"{path} is a file. Give --out-dir a folder.")
        folder = cls(path, run, episodes)
        with atomic.sole_writer(path / RUN):
            folder._publish()
            if not overwrite:
                folder._take_over_finished_run()
            folder._resume_or_start(overwrite)
            yield folder

    def has(self, model: str, condition: str, episode: Episode) -> bool:
        return len(self._rows.get((model, condition, episode.id), ())) == len(episode.queries)

    def lacking(self, model: str) -> int:
        """How many episodes the model has not answered."""
        groups = self._episodes.items()
        return sum(not self.has(model, label, e) for label, group in groups for e in group)

    def forget(self, models: Collection[str]) -> None:
        self._rows = {key: rows for key, rows in self._rows.items() if key[0] not in models}

    def add(self, rows: Sequence[Row]) -> None:
        """All the rows of some episodes."""
        if rows:
            self._pieces += 1
            piece = self._progress / f"piece-{self._pieces}.csv"
            atomic.write_text(piece, format_csv(COLUMNS, rows))
            self._remember(rows)

    def rows(self, models: Iterable[str]) -> list[Row]:
        return [
            row
            for model in models
            for condition, episodes in self._episodes.items()
            for episode in episodes
            for row in self._rows.get((model, condition, episode.id), ())
        ]

    def finish(self, summaries: Sequence[Summary], more_files: Mapping[str, bytes]) -> None:
        predictions = format_csv(COLUMNS, self.rows(self.run["models"]))
        self.run |= {
            "predictions_sha256": text_hash(predictions),
            "more_files": sorted(more_files),
        }
        texts = {
            EPISODES: self._episode_lines(),
            PREDICTIONS: predictions,
            SUMMARY: format_csv(Summary._fields, (summary._asdict() for summary in summaries)),
            RUN: self._run_text(),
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
            outdated = {f"{name}.gz" for name in FILES}
            with suppress(UserError):
                outdated |= set(read_run(self._path).get("more_files", ()))
            for name in outdated.difference(read_run(ready)["more_files"]):
                (self._path / Path(name).name).unlink(missing_ok=True)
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
        changed = [
            f"of other weights, code or settings under the name {label!r}"
            for label in named.keys() & earlier["models"].keys() - self._unchanged_models(earlier)
        ]
        for reason in [*self._conflicts(earlier, self._path), *sorted(changed)]:
            raise UserError(f"{self._path} holds a result {reason}. {_REMEDY}")
        predictions = read_predictions(self._path)
        self.run["models"] = earlier["models"] | named
        if self._would_answer_alike(earlier):
            self._remember(predictions)
        for model in earlier["models"].keys() - named.keys():
            if self.lacking(model) > earlier.get("incomplete", {}).get(model, 0):
                raise UserError(
                    f"{self._path} also holds the model {model!r}, which would lack answers. "
                    "Add it to --models, or choose another --out-dir."
                )

    def _resume_or_start(self, overwrite: bool) -> None:
        pieces = sorted(self._progress.glob("piece-*.csv"))
        kept: list[Row] = []
        if (self._progress / RUN).exists() and pieces:
            earlier = read_run(self._progress)
            conflict = next(self._conflicts(earlier, self._progress), None)
            if conflict and not overwrite:
                raise UserError(f"{self._path} holds an unfinished run {conflict}. {_REMEDY}")
            if not conflict and self._would_answer_alike(earlier):
                # A learner that was mended after it failed starts again; the others go on.
                models = self._unchanged_models(earlier)
                kept = [row for p in pieces for row in read_csv(p) if row["model"] in models]
        self._remember(kept)
        with atomic.new_folder(self._progress) as draft:
            atomic.write_text(draft / EPISODES, self._episode_lines())
            atomic.write_text(draft / RUN, self._run_text())
            if kept:
                atomic.write_text(draft / "piece-0.csv", format_csv(COLUMNS, kept))

    def _unchanged_models(self, earlier: Mapping[str, Any]) -> set[str]:
        was, now = earlier["models"], self.run["models"]
        return {m for m in was.keys() & now.keys() if was[m]["identity"] == now[m]["identity"]}

    def _conflicts(self, earlier: Mapping[str, Any], folder: Path) -> Iterator[str]:
        """How this run is not the earlier one, perhaps with more conditions or episodes."""
        for key in ("experiment", "seed"):
            if earlier[key] != self.run[key]:
                yield f"with the {key} {earlier[key]!r}, not {self.run[key]!r}"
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

    def _would_answer_alike(self, earlier: Mapping[str, Any]) -> bool:
        """Another release may have corrected a result, and another cap cuts answers elsewhere."""
        now, was = self.run["settings"], earlier["settings"]
        same_caps = all(was[label]["decoder_cap"] == now[label]["decoder_cap"] for label in was)
        return same_caps and earlier["versions"]["mlc-lab"] == self.run["versions"]["mlc-lab"]

    def _remember(self, rows: Iterable[Row]) -> None:
        for key, group in groupby(rows, itemgetter("model", "condition", "episode")):
            self._rows[key] = list(group)

    def _episode_lines(self) -> str:
        groups = self._episodes.items()
        return "".join(format_line(label, episode) for label, group in groups for episode in group)

    def _run_text(self) -> str:
        return json.dumps(self.run, indent=2, ensure_ascii=False) + "\n"
