"""A result as a notebook wants it: typed tables, and its figure."""

from functools import cached_property
from typing import TYPE_CHECKING

from mlc_lab.core.trees import Measures
from mlc_lab.evaluation import results
from mlc_lab.evaluation.predictions import COLUMNS
from mlc_lab.evaluation.summaries import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# The types with capitals have a missing value. Every other column is text.
_PREDICTIONS = {
    **dict.fromkeys(("correct", "determined", "words_seen"), "boolean"),
    **dict.fromkeys(("input_length", "output_length", *Measures._fields), "Int64"),
    **dict.fromkeys(("edit_similarity", "constituent_score"), "Float64"),
}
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
        numbers = {
            name: kind for name, kind in self.run.get("columns", {}).items() if kind != "str"
        }
        table = self._typed(results.PREDICTIONS, _PREDICTIONS | numbers)
        # An empty answer is known, and a mask with no missing value can select rows.
        known = {"prediction": table["prediction"].fillna(""), "correct": table["correct"] == 1}
        return table.assign(**known).astype({"correct": bool})

    @cached_property
    def summary(self) -> "DataFrame":
        return self._typed(results.SUMMARY, _SUMMARY)

    def plot(self) -> "Figure":
        from mlc_lab.report.figures import experiment_figure
        from mlc_lab.report.images import showing_itself

        return showing_itself(experiment_figure(self.run, self.summaries))

    def _typed(self, name: str, types: dict[str, str]) -> "DataFrame":
        import pandas

        columns = COLUMNS if name == results.PREDICTIONS else Summary._fields
        rows = self.table(name)
        text = pandas.DataFrame(rows, columns=None if rows else columns, dtype="str")
        text = text.mask(text == "")
        present = {column: kind for column, kind in types.items() if column in text}
        return text.astype(dict.fromkeys(present, float)).astype(present)
