"""Reading back a result's tables, which a spreadsheet may have saved in the meantime.

It turns the id 000001 into 1, and may sort rows, round numbers, or take 0.807 for 807.
"""

import hashlib
from collections.abc import Iterator
from math import inf
from pathlib import Path

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import stored
from mlc_lab.evaluation.tables import Row, parse_csv

_SHARE, _COUNT = (0.0, 1.0), (0.0, inf)
_SCORE = dict.fromkeys(("accuracy", "ci_low", "ci_high"), _SHARE)
# Of the tables that are read back and have no hash on record: what their numbers can be.
_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "summary.csv": _SCORE,
    "accuracy_by_group.csv": _SCORE,
    "overlap.csv": {"seen": _COUNT, "of": _COUNT},
    "distributions.csv": {"share": _SHARE},
    "biases.csv": {"shown": _COUNT, "of": _COUNT},
    "people.csv": {
        **dict.fromkeys(("accuracy", "sampled_accuracy", "lapse"), _SHARE),
        "correlation": (-1, 1),
        "log_likelihood": (-inf, 0),
    },
}
_ROUNDING = 1e-9
_REMEDY = "Restore it, or run its command again with --overwrite."


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def unedited(path: Path, text: str, sha256: str | None) -> str:
    """Give back the text of a table that must have this hash. Other line ends are no edit."""
    if text_hash(text) != sha256:
        raise UserError(
            f"{stored(path)} has been edited, or saved again by a spreadsheet. {_REMEDY}"
        )
    return text


def plausible_rows(path: Path, text: str) -> Iterator[Row]:
    """Give the rows of a table whose numbers must lie where those of its kind can."""
    for number, row in enumerate(parse_csv(text), start=2):
        for column, (low, high) in _RANGES.get(path.name, {}).items():
            if not _is_empty_or_within(row.get(column), low, high):
                fault = f"{column} is {row[column]!r}" if column in row else f"{column} is missing"
                raise UserError(
                    f"{stored(path)}, row {number}: {fault}. A spreadsheet may have saved the "
                    f"file with other separators. {_REMEDY}"
                )
        yield row


def _is_empty_or_within(cell: str | None, low: float, high: float) -> bool:
    try:
        return cell is not None and (not cell or low - _ROUNDING <= float(cell) <= high + _ROUNDING)
    except ValueError:
        return False
