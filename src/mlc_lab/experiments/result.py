"""A result as a notebook wants it: typed tables, and its figure."""

from functools import cached_property
from typing import TYPE_CHECKING

from mlc_lab.evaluation import results
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.evaluation.tables import format_csv, parse_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_COUNTS = ("episodes", "queries", "determined_queries", "seen_queries", "seeds")
_NAMES = ("experiment", "model", "condition", "trained_on")
_SUMMARY = {
    name: "Int64" if name in _COUNTS else "Float64"
    for name in Summary._fields
    if name not in _NAMES
}


class Result(results.Result):
    """A result folder. `predictions` and `summary` are DataFrames of its two main files."""

    @cached_property
    def predictions(self) -> "DataFrame":
        table = self._typed()
        # An empty answer is known.
        return _with_unknowns_missing(table).assign(prediction=table["prediction"])

    @cached_property
    def summary(self) -> "DataFrame":
        rows = self.table(results.SUMMARY)
        text = format_csv([*rows[0]] if rows else Summary._fields, rows)
        return _with_unknowns_missing(parse_frame(text, _SUMMARY))

    def plot(self) -> "Figure":
        from mlc_lab.report.figures import experiment_figure
        from mlc_lab.report.images import showing_itself

        return showing_itself(experiment_figure(self.run, self.summaries))


def _with_unknowns_missing(table: "DataFrame") -> "DataFrame":
    texts = (name for name, column in table.items() if column.dtype == "str")
    return table.assign(**{str(name): table[name].mask(table[name] == "") for name in texts})
