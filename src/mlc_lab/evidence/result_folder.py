"""The four files of a result, and the rules for writing into a folder that is in use.

A run in progress keeps to `.progress/`, so the last finished result stays whole until the new
one is. Pieces there outlive a kill, and the same command picks them up.
"""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import check_format_version
from mlc_lab.base.text import read_text
from mlc_lab.data.episode_lines import format_line, read_lines
from mlc_lab.data.episodes import Episode
from mlc_lab.evidence.tables import (
    PREDICTION_COLUMNS,
    Row,
    Summary,
    format_csv,
    read_csv,
    summarise,
)
from mlc_lab.learners.protocol import OK

FORMAT_VERSION = 1
EPISODES, PREDICTIONS, SUMMARY, RUN = FILES = (
    "episodes.jsonl",
    "predictions.csv",
    "summary.csv",
    "run.json",
)
_PROGRESS, _READY = ".progress", "ready"
_REMEDY = "Choose another --out-dir, or give --overwrite to replace it."


class ResultFolder:
    def __init__(
        self, path: Path, run: Mapping[str, Any], episodes: Mapping[str, Sequence[Episode]]
    ) -> None:
        self._path, self._progress = path, path / _PROGRESS
        self._run: dict[str, Any] = {"format_version": FORMAT_VERSION, **run}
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

    def add(self, rows: Sequence[Row]) -> None:
        """All the rows of some episodes."""
        self._pieces += 1
        piece = self._progress / f"piece-{self._pieces}.csv"
        atomic.write_text(piece, format_csv(PREDICTION_COLUMNS, rows))
        self._remember(rows)

    def finish(self) -> list[Summary]:
        rows = [
            row
            for model in self._run["models"]
            for condition, episodes in self._episodes.items()
            for episode in episodes
            for row in self._rows[model, condition, episode.id]
        ]
        summaries = summarise(rows)
        predictions = format_csv(PREDICTION_COLUMNS, rows)
        self._run["predictions_sha256"] = _text_hash(predictions)
        texts = {
            EPISODES: self._episode_lines(),
            PREDICTIONS: predictions,
            SUMMARY: format_csv(Summary._fields, (summary._asdict() for summary in summaries)),
            RUN: self._run_text(),
        }
        with atomic.new_folder(self._progress / _READY) as draft:
            for name, text in texts.items():
                atomic.write_text(draft / name, text)
        self._publish()
        return summaries

    def _publish(self) -> None:
        """Renames need no space, and if a kill falls between two, the next run completes them."""
        ready = self._progress / _READY
        if ready.exists():
            for name in FILES:
                if (ready / name).exists():
                    (ready / name).replace(self._path / name)
            (self._progress / RUN).unlink(missing_ok=True)
            shutil.rmtree(self._progress)

    def _take_over_finished_run(self) -> None:
        present = [name for name in FILES if (self._path / name).exists()]
        if not present:
            return
        if missing := [name for name in (RUN, EPISODES, PREDICTIONS) if name not in present]:
            raise UserError(f"{self._path} holds {present[0]} but no {missing[0]}. {_REMEDY}")
        earlier = read_run(self._path)
        self._check_is_extended(earlier, self._path)
        if _text_hash(read_text(self._path / PREDICTIONS)) != earlier.get("predictions_sha256"):
            raise UserError(f"{self._path / PREDICTIONS} has been edited. {_REMEDY}")
        named = self._run["models"]
        self._run["models"] = earlier["models"] | named
        if self._would_answer_alike(earlier):
            self._remember(read_csv(self._path / PREDICTIONS))
        for model in earlier["models"].keys() - named.keys():
            groups = self._episodes.items()
            if not all(self.has(model, label, e) for label, group in groups for e in group):
                raise UserError(
                    f"{self._path} also holds the model {model!r}, which would lack answers. "
                    "Add it to --models, or choose another --out-dir."
                )

    def _resume_or_start(self, overwrite: bool) -> None:
        pieces = sorted(self._progress.glob("piece-*.csv"))
        if (self._progress / RUN).exists() and pieces:
            earlier = read_run(self._progress)
            if _same_work(earlier, self._run):
                for piece in pieces:
                    self._remember(read_csv(piece))
                self._pieces = len(pieces)
                return
            if not overwrite:
                self._check_is_extended(earlier, self._progress)
        shutil.rmtree(self._progress, ignore_errors=True)
        atomic.write_text(self._progress / EPISODES, self._episode_lines())
        atomic.write_text(self._progress / RUN, self._run_text())

    def _check_is_extended(self, earlier: Mapping[str, Any], folder: Path) -> None:
        """Raise unless this run is the earlier one, perhaps with more models or episodes."""
        what = "a result" if folder == self._path else "an unfinished run"
        for reason in self._conflicts(earlier, folder):
            raise UserError(f"{self._path} holds {what} {reason}. {_REMEDY}")

    def _conflicts(self, earlier: Mapping[str, Any], folder: Path) -> Iterator[str]:
        for key in ("experiment", "seed"):
            if earlier[key] != self._run[key]:
                yield f"with the {key} {earlier[key]!r}, not {self._run[key]!r}"
        for label, model in self._run["models"].items():
            if earlier["models"].get(label, model)["identity"] != model["identity"]:
                yield f"of other weights under the name {label!r}"
        now = {(label, e.id): e for label, group in self._episodes.items() for e in group}
        for label, episode in read_lines(folder / EPISODES):
            if now.get((label, episode.id)) != episode:
                yield f"whose episode {episode.id} is now missing or different"
        for label, was in earlier["settings"].items():
            settings = self._run["settings"][label]
            # More episodes can hold a longer target, which moves the default cap.
            is_same_data = was["episodes"] == settings["episodes"]
            if is_same_data and was["decoder_cap"] != settings["decoder_cap"]:
                yield f"with decoder_cap {was['decoder_cap']}, not {settings['decoder_cap']}"

    def _would_answer_alike(self, earlier: Mapping[str, Any]) -> bool:
        """Another release may have corrected a result, and another cap cuts answers elsewhere."""
        now, was = self._run["settings"], earlier["settings"]
        same_caps = all(was[label]["decoder_cap"] == now[label]["decoder_cap"] for label in was)
        return same_caps and earlier["versions"]["mlc-lab"] == self._run["versions"]["mlc-lab"]

    def _remember(self, rows: Iterable[Row]) -> None:
        for key, group in groupby(rows, itemgetter("model", "condition", "episode")):
            self._rows[key] = list(group)

    def _episode_lines(self) -> str:
        groups = self._episodes.items()
        return "".join(format_line(label, episode) for label, group in groups for episode in group)

    def _run_text(self) -> str:
        return json.dumps(self._run, indent=2, ensure_ascii=False) + "\n"


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / RUN
    try:
        run: dict[str, Any] = json.loads(read_text(path))
        check_format_version(run["format_version"], FORMAT_VERSION, path)
        if run.keys() >= {"experiment", "seed", "settings", "models", "versions"}:
            return run
    except (ValueError, KeyError, TypeError):
        pass
    raise UserError(f"{path} is damaged, or mlc-lab did not write it. {_REMEDY}")


def read_summaries(folder: Path) -> list[Summary]:
    read_run(folder)
    kinds = Summary.__annotations__
    try:
        rows = read_csv(folder / SUMMARY)
        return [Summary(**{key: kind(row[key]) for key, kind in kinds.items()}) for row in rows]
    except (ValueError, KeyError):
        raise UserError(f"{folder / SUMMARY} is damaged. Run its command again.") from None


def read_caveats(folder: Path) -> dict[str, list[str]]:
    """For each model, what its accuracy alone does not say."""
    caveats = {name: list(m.get("caveats", ())) for name, m in read_run(folder)["models"].items()}
    statuses = Counter((row["model"], row["status"]) for row in read_csv(folder / PREDICTIONS))
    for (model, status), count in statuses.items():
        if status != OK:
            caveats[model].append(f"the status of {count} of its wrong answers is {status}")
    return caveats


def _text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _same_work(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    def work(run: Mapping[str, Any]) -> object:
        identities = {label: model["identity"] for label, model in run["models"].items()}
        return run["experiment"], run["seed"], run["settings"], run["versions"], identities

    return work(one) == work(other)
