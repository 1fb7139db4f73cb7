"""Level 3 of the report: the findings of `mlc-inspect`, with correlation and cause kept apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlc_lab.evaluation.episode_scores import model_of
from mlc_lab.evaluation.inspection_files import FINDINGS, SHOWN, notes_of, table_of, verdict
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.summaries import Summary, summarise
from mlc_lab.evaluation.tables import Row
from mlc_lab.report.labels import Labels
from mlc_lab.report.mechanism_figures import TITLES
from mlc_lab.report.sections import as_one_table, merged_predictions
from mlc_lab.report.tables import Table, percent, with_interval

CONTROL_ONLY = "shown against its control only"


class Evidence(NamedTuple):
    title: str
    meaning: str


EVIDENCE = {
    "correlation": Evidence(
        "Correlation",
        "What can be read from a network, and where its heads look. It may use neither.",
    ),
    "cause": Evidence("Cause", "What happens to its answers when its activations are changed."),
    "input": Evidence(
        "Input only", "Which support pairs its answers rest on. This says nothing of its inside."
    ),
}


@dataclass(frozen=True)
class Inspection:
    """The folders of `mlc-inspect` that agree on their episodes, under the report's labels."""

    title: str
    name: str
    findings: Sequence[Row]
    """With their verdicts."""
    estimates: Mapping[str, Sequence[Row]]
    accuracies: Sequence[Summary]
    notes: Sequence[tuple[str, str]]

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(s.model for s in self.accuracies))

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(s.condition for s in self.accuracies))

    def analyses(self, evidence: str) -> list[str]:
        found = {row["analysis"] for row in self.findings if row["evidence"] == evidence}
        return [analysis for analysis in TITLES if analysis in found]

    def of(self, analysis: str, condition: str, model: str) -> list[Row]:
        """Seeds are different networks, so each keeps its own findings."""
        return [
            row
            for row in self.findings
            if (row["analysis"], row["condition"]) == (analysis, condition)
            and model in (row["model"], model_of(row["model"]))
        ]

    def accuracy_table(self) -> Table:
        cells = {
            (s.model, s.condition): with_interval(s.accuracy, s.ci_low, s.ci_high)
            for s in self.accuracies
        }
        rows = [[m, *(cells.get((m, c), "") for c in self.conditions)] for m in self.models]
        return Table(
            "accuracy", "Accuracy on all the inspected queries", ["", *self.conditions], rows
        )

    def table(self, analysis: str) -> Table:
        own = [row for row in self.findings if row["analysis"] == analysis]
        questions = list(dict.fromkeys(row["question"] for row in own))
        rows = [
            [
                *(row["question"], row["model"], row["condition"], row["where"], row["control"]),
                *(mark_of_finding(row), row["episodes"], _value(row)),
                *(percent(row["control_value"]), percent(row["untrained_value"])),
            ]
            for row in sorted(own, key=lambda row: questions.index(row["question"]))
        ]
        header = ["question", "model", "condition", "where", "hardest control", "verdict"]
        header += ["episodes", "share (95% interval)", "control", "untrained"]
        return Table(
            analysis, f"The findings of {analysis}", header, rows, text_columns=6, judged_on=""
        )


def merge(results: Sequence[Result], labels: Labels, title: str, name: str) -> Inspection:
    def merged(file: str) -> list[Row]:
        """What several folders hold of one model and condition counts once."""
        groups: dict[tuple[str, ...], list[Row]] = {}
        for result in results:
            own: dict[tuple[str, ...], list[Row]] = {}
            for row in table_of(result, file):
                row["model"] = labels.of(result, row["model"])
                key = tuple(row.get(k, "") for k in ("model", "condition", "analysis"))
                own.setdefault(key, []).append(row)
            groups |= own
        return [row for rows in groups.values() for row in rows]

    notes = {(labels.of(r, model), note): None for r in results for model, note in notes_of(r)}
    predictions = as_one_table(merged_predictions(results, labels))
    return Inspection(
        title,
        name,
        findings=[row | {"verdict": verdict(row)} for row in merged(FINDINGS)],
        estimates={analysis: rows for analysis in TITLES if (rows := merged(f"{analysis}.csv"))},
        # A mean over seeds belongs to no one network.
        accuracies=[s for s in summarise(predictions) if s.seeds == 1],
        notes=list(notes),
    )


def mark_of_finding(row: Row) -> str:
    """Its verdict, unless that would suggest a comparison with the untrained network."""
    return (
        CONTROL_ONLY
        if row["verdict"] == SHOWN and not row["untrained_lead_low"]
        else row["verdict"]
    )


def _value(row: Row) -> str:
    return with_interval(*(float(row[key]) for key in ("value", "ci_low", "ci_high")))
