"""Reading what `mlc-inspect` adds to a result folder, which needs no torch."""

from pathlib import Path
from typing import Any

from mlc_lab.base.store import DamagedError, read_manifest
from mlc_lab.evaluation.kinds import Kind
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.tables import Row, parse_csv

FORMAT_VERSION = 1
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
