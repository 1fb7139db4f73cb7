"""Reading a result folder."""

from functools import cached_property
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import read_manifest
from mlc_lab.base.text import read_text, stored
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import OK
from mlc_lab.evaluation.episode_scores import without_models
from mlc_lab.evaluation.identity import (
    COMPUTED_BY,
    EPISODE_WARNINGS,
    describe_code,
    seed_warnings,
)
from mlc_lab.evaluation.predictions import parse_predictions
from mlc_lab.evaluation.saved_tables import plausible_rows, unedited
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.evaluation.tables import Frame, Row, parse_csv
from mlc_lab.tasks.files.episode_lines import read_lines

FORMAT_VERSION = 1
EPISODES, PREDICTIONS, SUMMARY, RUN = FILES = (
    "episodes.jsonl",
    "predictions.csv",
    "summary.csv",
    "run.json",
)
PROGRESS = ".progress"
_PICTURES = (".png", ".pdf", ".svg")
STUDY_RECORD, STUDY_RUNS, STUDY_RESULT = "study.json", "runs", "result"
"""A study's folder has a result folder in that of each run."""


class Result:
    """A result folder. `pandas.DataFrame` takes its `summaries` and any `table` as they are.

    It holds the folder's tables from the start, so a later run into that folder cannot change it.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.run = read_run(self.path)
        names = (*FILES, *self.run.get("more_files", ()))
        files = {n: stored(self.path / n) for n in names if not n.endswith(_PICTURES)}
        self._held = {name: (f, f.read_bytes()) for name, f in files.items() if f.is_file()}

    def __repr__(self) -> str:
        return f"Result({str(self.path)!r})"

    @cached_property
    def summaries(self) -> list[Summary]:
        try:
            return list(map(Summary.from_row, self.table(SUMMARY)))
        except (ValueError, KeyError):
            raise UserError(f"{self.path / SUMMARY} is damaged. Run its command again.") from None

    def table(self, name: str = PREDICTIONS) -> list[Row]:
        """The rows of one of its CSV files, with every cell as text."""
        if name == PREDICTIONS:
            return list(parse_csv(self.text(name, self.run.get("predictions_sha256", ""))))
        return list(plausible_rows(self.path / name, self.text(name)))

    def text(self, name: str, sha256: str | None = None) -> str:
        """Give one of its files as it was when this was opened, and check any hash on record."""
        path, content = self._held.get(name, (self.path / name, None))
        text = read_text(path, held=content)
        return text if sha256 is None else unedited(path, text, sha256)

    def _typed(self) -> Frame:
        text = self.text(PREDICTIONS, self.run.get("predictions_sha256", ""))
        return parse_predictions(text, self.run)

    def episodes(self) -> dict[str, list[Episode]]:
        """By condition."""
        episodes: dict[str, list[Episode]] = {}
        for condition, episode in self._episodes:
            episodes.setdefault(condition, []).append(episode)
        return episodes

    @cached_property
    def _episodes(self) -> list[tuple[str, Episode]]:
        return read_lines(stored(self.path / EPISODES), self.text(EPISODES))

    def caveats(self) -> dict[str, list[str]]:
        """For each model, what its accuracy alone does not say."""
        caveats: dict[str, list[str]] = {}
        for name, record in self.run["models"].items():
            caveats[name] = [*record.get(EPISODE_WARNINGS, ()), *record.get("caveats", ())]
            if code := record.get(COMPUTED_BY):
                caveats[name].append(f"its answers are from other code ({describe_code(code)})")
        caveats |= {model: [said] for model, said in seed_warnings(self.run["models"]).items()}
        statuses = self._typed().groupby(["model", "status"], sort=False).size()
        totals = statuses.groupby("model").sum()
        for (model, status), count in zip(statuses.index, statuses, strict=True):
            if status != OK:
                share = count / totals[model]
                caveats[model].append(
                    f"the status of {count} of its answers ({share:.1%}) is {status}"
                )
        return caveats


def finished_predictions(result: Result) -> Frame:
    """Of the models that answered everything."""
    return without_models(result._typed(), result.run.get("incomplete", ()))


def read_run(folder: Path) -> dict[str, Any]:
    path = folder / RUN
    if not path.exists() and (folder / PROGRESS).exists():
        raise UserError(f"{folder} holds an unfinished run. Run its command again.")
    if not path.exists():
        raise UserError(
            f"{folder} is no result folder, as it has no {RUN}. Name the --out-dir of an "
            "evaluation."
        )
    keys = "experiment", "seed", "settings", "models", "versions"
    remedy = "Run its command again with --overwrite, or choose another folder."
    return read_manifest(path, FORMAT_VERSION, keys, remedy)
