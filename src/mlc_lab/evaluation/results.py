"""Reading a result folder, or an inspection's."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlc_lab.base.errors import UserError
from mlc_lab.base.store import DamagedError, read_manifest
from mlc_lab.base.text import read_text, stored
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import OK
from mlc_lab.evaluation.identity import (
    COMPUTED_BY,
    EPISODE_WARNINGS,
    describe_code,
    seed_warnings,
)
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.scoring import parse_predictions
from mlc_lab.evaluation.summaries import Summary, without_models
from mlc_lab.evaluation.tables import (
    Frame,
    Record,
    parse_csv,
    parse_table,
    plausible,
    records,
    text_hash,
    unedited,
)
from mlc_lab.tasks.episode_files import read_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
EPISODES, PREDICTIONS, SUMMARY, RUN = FILES = (
    "episodes.jsonl",
    "predictions.csv",
    "summary.csv",
    "run.json",
)
CASES, PROGRESS = "cases.csv", ".progress"
_PICTURES = (".png", ".pdf", ".svg")
STUDY_RECORD, STUDY_RUNS, STUDY_RESULT = "study.json", "runs", "result"
"""A study's folder has a result folder in that of each run."""


class Result:
    """A result folder. `predictions` and `summary` are DataFrames of its two main files.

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
            return [Summary(**row) for row in records(self.summary)]
        except (ValueError, TypeError):
            raise UserError(f"{self.path / SUMMARY} is damaged. Run its command again.") from None

    @cached_property
    def predictions(self) -> Frame:
        table = self.frame(PREDICTIONS)
        # An empty prediction is an answer, and no missing value.
        return _with_unknowns_missing(table).assign(prediction=table["prediction"])

    @cached_property
    def summary(self) -> Frame:
        return _with_unknowns_missing(self.frame(SUMMARY))

    def plot(self) -> "Figure":
        from mlc_lab.reporting.figures import experiment_figure
        from mlc_lab.reporting.plots import showing_itself

        return showing_itself(experiment_figure(self.run, self.summaries))

    def table(self, name: str = PREDICTIONS) -> list[dict[str, str]]:
        """Give the rows of one of its CSV files, with every cell as text."""
        return list(parse_csv(self._checked(name)))

    def frame(self, name: str) -> Frame:
        """Give one of its tables, with numbers as numbers."""
        return self._predictions.copy() if name == PREDICTIONS else parse_table(self._checked(name))

    @cached_property
    def _predictions(self) -> Frame:
        return parse_predictions(self._checked(PREDICTIONS), self.run)

    def _checked(self, name: str) -> str:
        if name == PREDICTIONS:
            return self.text(name, self.run.get("predictions_sha256", ""))
        return plausible(self.path / name, self.text(name))

    def text(self, name: str, sha256: str | None = None) -> str:
        """Give one of its files as it was when this was opened, and check any hash on record."""
        path, content = self._held.get(name, (self.path / name, None))
        text = read_text(path, held=content)
        return text if sha256 is None else unedited(path, text, sha256)

    def episodes(self) -> dict[str, list[Episode]]:
        """Give the episodes of each condition."""
        episodes: dict[str, list[Episode]] = {}
        for condition, episode in self._episodes:
            episodes.setdefault(condition, []).append(episode)
        return episodes

    @cached_property
    def _episodes(self) -> list[tuple[str, Episode]]:
        return read_lines(stored(self.path / EPISODES), self.text(EPISODES))

    def caveats(self) -> dict[str, list[str]]:
        """Give for each model what its accuracy alone does not say."""
        caveats: dict[str, list[str]] = {}
        for name, record in self.run["models"].items():
            caveats[name] = [*record.get(EPISODE_WARNINGS, ()), *record.get("caveats", ())]
            if code := record.get(COMPUTED_BY):
                caveats[name].append(f"its answers are from other code ({describe_code(code)})")
        caveats |= {model: [said] for model, said in seed_warnings(self.run["models"]).items()}
        statuses = self.frame(PREDICTIONS).groupby(["model", "status"], sort=False).size()
        totals = statuses.groupby("model").sum()
        for (model, status), count in zip(statuses.index, statuses, strict=True):
            if status != OK:
                share = count / totals[model]
                caveats[model].append(
                    f"{count} of its answers ({share:.1%}) have the status {status!r}"
                )
        return caveats


def _with_unknowns_missing(table: Frame) -> Frame:
    texts = (name for name, column in table.items() if column.dtype == "str")
    return table.assign(**{str(name): table[name].mask(table[name] == "") for name in texts})


def finished_predictions(result: Result) -> Frame:
    """Give the predictions of the models that answered everything."""
    return without_models(result.frame(PREDICTIONS), result.run.get("incomplete", ()))


def waiting_analyses(progress: Path, model: str) -> Path:
    """Give the folder in a run's `.progress/` that holds a model's finished analyses."""
    return progress / f"analyses-{text_hash(model)[:16]}"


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


# Reading what `mlc-inspect` adds to a result folder, which needs no torch.

INDEX, FINDINGS, ANSWERS = "analyses.json", "findings.csv", "attribute_answers.csv"

SHOWN, ALSO_UNTRAINED, NOT_SHOWN = "shown", "untrained too", "not shown"


def is_inspection(result: Result) -> bool:
    return Kind.of(result.run) is Kind.INSPECTION


def read_index(folder: Path, text: str | None = None) -> dict[str, Any]:
    path, remedy = folder / INDEX, "Run its command again with --overwrite."
    keys = {"model", "condition", "analysis", "key", "notes"}
    match index := read_manifest(path, FORMAT_VERSION, (), remedy, text):
        case {"sha256": {}, "pieces": [*pieces]}:
            if all(isinstance(piece, dict) and keys <= piece.keys() for piece in pieces):
                return index
    raise DamagedError(path, remedy)


def _index_of(result: Result) -> dict[str, Any]:
    if INDEX not in result.run.get("more_files", ()):
        return {"sha256": {}, "pieces": []}
    return read_index(result.path, result.text(INDEX))


def table_of(result: Result, name: str) -> "Frame | None":
    """Give a table of an inspection, unless no learner had anything to put in it."""
    hashes = _index_of(result)["sha256"]
    return parse_table(result.text(name, hashes[name])) if name in hashes else None


def notes_of(result: Result) -> list[tuple[str, str]]:
    """List each model's notes once. A note that holds for only some conditions names them."""
    conditions: dict[tuple[str, str], dict[str, None]] = {}
    for piece in _index_of(result)["pieces"]:
        for note in piece["notes"]:
            conditions.setdefault((piece["model"], note), {})[piece["condition"]] = None
    return [
        (model, note if len(own) == len(result.run["settings"]) else f"on {', '.join(own)}, {note}")
        for (model, note), own in conditions.items()
    ]


def verdict(finding: Record) -> str:
    """Tell whether the whole interval of a lead is above 0, over the control and over no training.

    >>> verdict({"control_lead_low": 0.2, "untrained_lead_low": -0.1})
    'untrained too'
    """
    over_control, over_untrained = finding["control_lead_low"], finding["untrained_lead_low"]
    if (over_control or 0) <= 0:
        return NOT_SHOWN
    return SHOWN if over_untrained is None or over_untrained > 0 else ALSO_UNTRAINED
