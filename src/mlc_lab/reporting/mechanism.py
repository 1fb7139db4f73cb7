"""Level 3 of the report: the findings of `mlc-inspect`, with correlation and cause kept apart."""

import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mlc_lab.evaluation.results import FINDINGS, SHOWN, Result, notes_of, table_of, verdict
from mlc_lab.evaluation.summaries import Summary, model_of, summarise
from mlc_lab.evaluation.tables import Frame, Record, records
from mlc_lab.reporting.plots import (
    COLOURS,
    Share,
    Style,
    add_legend,
    draw_profile,
    label_places,
    model_styles,
)
from mlc_lab.reporting.sections import Labels, as_one_table, merged_predictions
from mlc_lab.reporting.tables import Table, percent, with_interval

# The figure of each analysis of `mlc-inspect`, from the rows of its table.

TITLES = {
    "decode": "Labels that a linear classifier reads rightly (correlation)",
    "attention": "Each head's attention that falls on the target (correlation)",
    "ablate": "Right answers that are lost without a head (cause)",
    "patch": "Answers that follow the twin (cause)",
    "attribute": "Answers that change when a support pair is left out (input only)",
}
_GREY = "#666666"
_TRAINED = Style(_GREY, "o")
_UNTRAINED = Style(_GREY, "s", "--", is_control=True)
_LEVELS = {
    "nothing": Style(_GREY, "", ":", is_control=True),
    "everything": Style(_GREY, "", "--", is_control=True),
}
_CHOSEN = ("chosen heads", "random heads", "untrained")
_OVERVIEW = "the chosen heads together"


def analysis_figure(analysis: str, rows: Frame) -> Figure:
    figure, legend = _DRAWINGS[analysis](rows)
    figure.suptitle(f"{TITLES[analysis]}, with 95% intervals", fontsize="medium")
    lines = [
        Line2D(
            [],
            [],
            label=label,
            color=style.colour,
            marker=style.marker,
            ls=style.line,
            mfc="none" if style.is_control else None,
        )
        for label, style in legend.items()
    ]
    columns = max(2, int(figure.get_figwidth() / 1.6))
    add_legend(figure, lines, loc="outside lower center", ncols=columns)
    return figure


def _decode(rows: Frame) -> tuple[Figure, dict[str, Style]]:
    styles = {
        "trained": _TRAINED,
        "untrained": _UNTRAINED,
        "shuffled labels": Style(_GREY, "", ":", is_control=True),
    }
    return _by_condition(rows, styles, width=1.7, size=3.5)


def _attention(rows: Frame) -> tuple[Figure, dict[str, Style]]:
    styles = {
        "uniform attention": Style(_GREY, "_", "", is_control=True),
        "untrained": _UNTRAINED._replace(line=""),
        "trained": _TRAINED._replace(line=""),
    }
    return _by_condition(rows, styles, width=4.4, size=3)


def _by_condition(
    rows: Frame, styles: Mapping[str, Style], width: float, size: float
) -> tuple[Figure, dict[str, Style]]:
    """A panel for each model and question, and a colour for each condition."""
    colours = _colours(rows, "condition")
    figure, panels = _grid(rows[rows["series"].isin(styles)], "question", width)
    for axes, own in panels:
        places = _label(axes, own)
        for shift, (condition, colour) in zip(_shifts(colours), colours.items(), strict=True):
            for series, style in styles.items():
                shares = _shares(_where(own, condition=condition, series=series), places)
                draw_profile(axes, shares, style._replace(colour=colour), shift=shift, size=size)
    return figure, {**styles, **{c: Style(colour, "") for c, colour in colours.items()}}


def _ablate(rows: Frame) -> tuple[Figure, dict[str, Style]]:
    styles = {
        "one head": _TRAINED._replace(line=""),
        "chosen heads": Style(_GREY, "D", ""),
        "random heads": Style(_GREY, "x", "", is_control=True),
        "untrained": _UNTRAINED._replace(line=""),
    }
    alone = _where(rows, series="one head")
    alone = alone.assign(question=alone["question"] + " (choosing half)")
    together = rows[rows["series"].isin(_CHOSEN)]
    together = together.assign(site=together["question"], question=_OVERVIEW)
    return _by_condition(pandas.concat([alone, together]), styles, width=2.8, size=3)


def _patch(rows: Frame) -> tuple[Figure, dict[str, Style]]:
    panel = rows["question"].str.replace(":", " changed:") + ", " + rows["condition"]
    whole = rows.assign(panel=panel)[rows["question"].str.endswith("whole answer")]
    colours = _colours(_where(whole, series="trained"), "part")
    controls = {
        "trained": _TRAINED,
        "random place": Style(_GREY, "x", "", is_control=True),
        "untrained": _UNTRAINED._replace(line=""),
    }
    figure, panels = _grid(whole, "panel", width=3.2)
    for axes, own in panels:
        places = _label(axes, _where(own, series="trained").assign(part=""))
        for shift, (group, colour) in zip(_shifts(colours), colours.items(), strict=True):
            for series, style in controls.items():
                marks = _where(own, series=series, part=group).assign(part="")
                draw_profile(
                    axes, _shares(marks, places), style._replace(colour=colour), shift=shift
                )
        for series, value in zip(own["series"], own["value"], strict=True):
            if level := _LEVELS.get(series):
                axes.axhline(value, color=level.colour, linestyle=level.line, linewidth=0.9)
    return figure, {
        **{g: Style(colour, "") for g, colour in colours.items()},
        **controls,
        **_LEVELS,
    }


def _attribute(rows: Frame) -> tuple[Figure, dict[str, Style]]:
    colours = {name: own.colour for name, own in model_styles(rows["model"]).items()}
    marks = rows.assign(learner=rows["model"], model="", site=rows["part"])
    figure, panels = _grid(marks, "condition", width=3.2, height=2.4)
    styles = {model: Style(colour, "o", "") for model, colour in colours.items()}
    for axes, own in panels:
        places = _label(axes, own)
        for shift, (model, style) in zip(_shifts(colours), styles.items(), strict=True):
            draw_profile(axes, _shares(_where(own, learner=model), places), style, shift=shift)
    return figure, styles


_DRAWINGS: dict[str, Callable[[Frame], tuple[Figure, dict[str, Style]]]] = {
    "decode": _decode,
    "attention": _attention,
    "ablate": _ablate,
    "patch": _patch,
    "attribute": _attribute,
}


def _grid(
    rows: Frame, column: str, width: float, height: float = 1.9
) -> tuple[Figure, list[tuple[Axes, Frame]]]:
    """A row of panels for each model, and the rows of the table that belong in each panel."""
    models, titles = _distinct(rows, "model") or [""], _distinct(rows, column) or [""]
    size = max(7, 0.8 + width * len(titles)), 1.1 + height * len(models)
    figure, panels = Figure(figsize=size, layout="constrained"), []
    grid = figure.subplots(len(models), len(titles), squeeze=False)
    for model, line in zip(models, grid, strict=True):
        for title, axes in zip(titles, line, strict=True):
            if model == models[0]:
                wrapped = textwrap.fill(title, int(13 * width))
                axes.set_title(wrapped, fontsize="small", parse_math=False)
            if len(own := _where(rows, model=model, **{column: title})):
                panels.append((axes, own))
            else:
                axes.set(xticks=(), yticks=(), frame_on=False)
                axes.text(0.5, 0.5, "not measured", ha="center", color=_GREY, fontsize="small")
        line[0].set_ylabel(model, parse_math=False)
    return figure, panels


def _label(axes: Axes, rows: Frame) -> list[tuple[str, str]]:
    places = list(dict.fromkeys(zip(rows["site"], rows["part"], strict=True)))
    label_places(axes, [re.sub(r"\.(residual|pattern|heads)$", "", site) for site, _ in places])
    return places


def _shares(rows: Frame, places: Sequence[tuple[str, str]]) -> dict[float, Share]:
    cells = rows[["site", "part", "value", "ci_low", "ci_high"]].itertuples(index=False)
    return {places.index(row[:2]): Share(*row[2:]) for row in cells}


def _where(rows: Frame, **cells: str) -> Frame:
    matches = [rows[column].to_numpy() == cell for column, cell in cells.items()]
    return rows.iloc[np.flatnonzero(np.all(matches, axis=0))]


def _distinct(rows: Frame, column: str) -> list[str]:
    return list(rows[column].unique())


def _colours(rows: Frame, column: str) -> dict[str, str]:
    return {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(_distinct(rows, column))}


def _shifts(series: Mapping[str, str]) -> Iterator[float]:
    """Offset each series, so that marks at one place do not hide each other."""
    return (0.5 * ((index + 0.5) / len(series) - 0.5) for index in range(len(series)))


# The findings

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
    findings: Sequence[Record]
    """With their verdicts."""
    estimates: Mapping[str, Frame]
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

    def of(self, analysis: str, condition: str, model: str) -> list[Record]:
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
                *(
                    mark_of_finding(row),
                    str(row["episodes"]),
                    with_interval(row["value"], row["ci_low"], row["ci_high"]),
                ),
                *(percent(row["control_value"]), percent(row["untrained_value"])),
            ]
            for row in sorted(own, key=lambda row: questions.index(row["question"]))
        ]
        header = ["question", "model", "condition", "where", "hardest control", "verdict"]
        header += ["episodes", "share (95% interval)", "control", "untrained"]
        caption = f"The findings of {analysis}"
        return Table(analysis, caption, header, rows, text_columns=6, judged_on="", is_grouped=True)


def merge(results: Sequence[Result], labels: Labels, title: str, name: str) -> Inspection:
    def merged(file: str) -> Frame:
        """Join the folders' tables. What several hold of one model and condition counts once."""
        groups: dict[object, Frame] = {}
        for result in results:
            if (rows := table_of(result, file)) is not None:
                rows["model"] = [labels.of(result, model) for model in rows["model"]]
                groups |= iter(rows.groupby(["model", "condition", "analysis"], sort=False))
        return pandas.concat(groups.values()) if groups else pandas.DataFrame()

    notes = {(labels.of(r, model), note): None for r in results for model, note in notes_of(r)}
    predictions = as_one_table(merged_predictions(results, labels))
    return Inspection(
        title,
        name,
        findings=[row | {"verdict": verdict(row)} for row in records(merged(FINDINGS))],
        estimates={analysis: rows for analysis in TITLES if len(rows := merged(f"{analysis}.csv"))},
        # A mean over seeds belongs to no one network.
        accuracies=[s for s in summarise(predictions) if s.seeds == 1],
        notes=list(notes),
    )


def mark_of_finding(row: Record) -> str:
    """Give its verdict, unless that would suggest a comparison with the untrained network."""
    is_uncompared = row["verdict"] == SHOWN and row["untrained_lead_low"] is None
    return CONTROL_ONLY if is_uncompared else str(row["verdict"])
