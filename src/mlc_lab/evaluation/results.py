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
    Row,
    format_csv,
    parse_csv,
    parse_frame,
    plausible_rows,
    unedited,
)
from mlc_lab.tasks.files.episode_files import read_lines

# Reading a result folder.

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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


_COUNTS = ("episodes", "queries", "determined_queries", "seen_queries", "seeds")
_NAMES = ("experiment", "model", "condition", "trained_on")
_SUMMARY = {
    name: "Int64" if name in _COUNTS else "Float64"
    for name in Summary._fields
    if name not in _NAMES
}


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
            return list(map(Summary.from_row, self.table(SUMMARY)))
        except (ValueError, KeyError):
            raise UserError(f"{self.path / SUMMARY} is damaged. Run its command again.") from None

    @cached_property
    def predictions(self) -> Frame:
        table = self._typed()
        # An empty answer is known.
        return _with_unknowns_missing(table).assign(prediction=table["prediction"])

    @cached_property
    def summary(self) -> Frame:
        rows = self.table(SUMMARY)
        text = format_csv([*rows[0]] if rows else Summary._fields, rows)
        return _with_unknowns_missing(parse_frame(text, _SUMMARY))

    def plot(self) -> "Figure":
        from mlc_lab.reporting.figures import experiment_figure
        from mlc_lab.reporting.style import showing_itself

        return showing_itself(experiment_figure(self.run, self.summaries))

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


def _with_unknowns_missing(table: Frame) -> Frame:
    texts = (name for name, column in table.items() if column.dtype == "str")
    return table.assign(**{str(name): table[name].mask(table[name] == "") for name in texts})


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


def table_of(result: Result, name: str) -> list[Row]:
    """Empty if no learner had anything to put in it."""
    if INDEX not in result.run.get("more_files", ()):
        return []
    hashes = read_index(result.path, result.text(INDEX))["sha256"]
    return list(parse_csv(result.text(name, hashes[name]))) if name in hashes else []


def with_signed_leads(row: Row) -> dict[str, object]:
    """For writing a row again: as text, a negative number would be escaped like a formula."""
    return {key: float(cell) if cell and "_lead" in key else cell for key, cell in row.items()}


def notes_of(result: Result) -> list[tuple[str, str]]:
    """Each model's notes, once. One that holds for only some conditions names them."""
    conditions: dict[tuple[str, str], dict[str, None]] = {}
    is_analysed = INDEX in result.run.get("more_files", ())
    for piece in read_index(result.path, result.text(INDEX))["pieces"] if is_analysed else ():
        for note in piece["notes"]:
            conditions.setdefault((piece["model"], note), {})[piece["condition"]] = None
    return [
        (model, note if len(own) == len(result.run["settings"]) else f"on {', '.join(own)}, {note}")
        for (model, note), own in conditions.items()
    ]


def verdict(finding: Row) -> str:
    """Whether the whole interval of its lead is above 0, over the control and over no training.

    >>> verdict({"control_lead_low": "0.2", "untrained_lead_low": "-0.1"})
    'untrained too'
    """
    over_control, over_untrained = finding["control_lead_low"], finding["untrained_lead_low"]
    if not over_control or float(over_control) <= 0:
        return NOT_SHOWN
    return ALSO_UNTRAINED if over_untrained and float(over_untrained) <= 0 else SHOWN
