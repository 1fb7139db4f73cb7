"""Level 3 of the report: the findings of `mlc-inspect`, with correlation and cause kept apart."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mlc_lab.evaluation.results import FINDINGS, SHOWN, Result, notes_of, table_of, verdict
from mlc_lab.evaluation.summaries import Summary, model_of, summarise
from mlc_lab.evaluation.tables import Row
from mlc_lab.reporting.labels import Labels
from mlc_lab.reporting.plots import Share, draw_level, draw_profile, label_places
from mlc_lab.reporting.sections import as_one_table, merged_predictions
from mlc_lab.reporting.style import COLOURS, Style, add_legend
from mlc_lab.reporting.tables import Table, percent, with_interval

# The figure of each analysis of `mlc-inspect`, from the rows of its table.

TITLES = {
    "decode": "Labels that a linear classifier reads rightly (correlation)",
    "attention": "Each head's attention that falls on the target (correlation)",
    "ablate": "Right answers that are lost without a head (cause)",
    "patch": "Answers that follow the changed grammar (cause)",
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


def analysis_figure(analysis: str, rows: Sequence[Row]) -> Figure:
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


def _decode(rows: Sequence[Row]) -> tuple[Figure, dict[str, Style]]:
    styles = {
        "trained": _TRAINED,
        "untrained": _UNTRAINED,
        "shuffled labels": Style(_GREY, "", ":", is_control=True),
    }
    return _by_condition(rows, styles, width=1.7, size=3.5)


def _attention(rows: Sequence[Row]) -> tuple[Figure, dict[str, Style]]:
    styles = {
        "uniform attention": Style(_GREY, "_", "", is_control=True),
        "untrained": _UNTRAINED._replace(line=""),
        "trained": _TRAINED._replace(line=""),
    }
    return _by_condition(rows, styles, width=4.4, size=3)


def _by_condition(
    rows: Sequence[Row], styles: Mapping[str, Style], width: float, size: float
) -> tuple[Figure, dict[str, Style]]:
    """A panel for each model and question, and a colour for each condition."""
    colours = _colours(rows, "condition")
    figure, panels = _grid([row for row in rows if row["series"] in styles], "question", width)
    for axes, own in panels:
        places = _label(axes, own)
        for shift, (condition, colour) in zip(_shifts(colours), colours.items(), strict=True):
            for series, style in styles.items():
                shares = _shares(_where(own, condition=condition, series=series), places)
                draw_profile(axes, shares, style._replace(colour=colour), shift=shift, size=size)
    return figure, {**styles, **{c: Style(colour, "") for c, colour in colours.items()}}


def _ablate(rows: Sequence[Row]) -> tuple[Figure, dict[str, Style]]:
    styles = {
        "one head": _TRAINED._replace(line=""),
        "chosen heads": Style(_GREY, "D", ""),
        "random heads": Style(_GREY, "x", "", is_control=True),
        "untrained": _UNTRAINED._replace(line=""),
    }
    alone = [
        row | {"question": f"{row['question']} (choosing half)"}
        for row in _where(rows, series="one head")
    ]
    together = [
        row | {"question": _OVERVIEW, "site": row["question"]}
        for row in rows
        if row["series"] in _CHOSEN
    ]
    return _by_condition([*alone, *together], styles, width=2.8, size=3)


def _patch(rows: Sequence[Row]) -> tuple[Figure, dict[str, Style]]:
    whole = [
        row | {"panel": f"{row['question'].replace(':', ' changed:')}, {row['condition']}"}
        for row in rows
        if row["question"].endswith("whole answer")
    ]
    colours = _colours(_where(whole, series="trained"), "part")
    controls = {
        "trained": _TRAINED,
        "random place": Style(_GREY, "x", "", is_control=True),
        "untrained": _UNTRAINED._replace(line=""),
    }
    figure, panels = _grid(whole, "panel", width=3.2)
    for axes, own in panels:
        places = _label(axes, [row | {"part": ""} for row in _where(own, series="trained")])
        for shift, (group, colour) in zip(_shifts(colours), colours.items(), strict=True):
            for series, style in controls.items():
                marks = [row | {"part": ""} for row in _where(own, series=series, part=group)]
                draw_profile(
                    axes, _shares(marks, places), style._replace(colour=colour), shift=shift
                )
        for row in own:
            if row["series"] in _LEVELS:
                draw_level(axes, _share(row), _LEVELS[row["series"]])
    return figure, {
        **{g: Style(colour, "") for g, colour in colours.items()},
        **controls,
        **_LEVELS,
    }


def _attribute(rows: Sequence[Row]) -> tuple[Figure, dict[str, Style]]:
    colours = _colours(rows, "model")
    marks = [row | {"learner": row["model"], "model": "", "site": row["part"]} for row in rows]
    figure, panels = _grid(marks, "condition", width=3.2, height=2.4)
    styles = {model: Style(colour, "o", "") for model, colour in colours.items()}
    for axes, own in panels:
        places = _label(axes, own)
        for shift, (model, style) in zip(_shifts(colours), styles.items(), strict=True):
            draw_profile(axes, _shares(_where(own, learner=model), places), style, shift=shift)
    return figure, styles


_DRAWINGS: dict[str, Callable[[Sequence[Row]], tuple[Figure, dict[str, Style]]]] = {
    "decode": _decode,
    "attention": _attention,
    "ablate": _ablate,
    "patch": _patch,
    "attribute": _attribute,
}


def _grid(
    rows: Sequence[Row], column: str, width: float, height: float = 1.9
) -> tuple[Figure, list[tuple[Axes, list[Row]]]]:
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
            if own := _where(rows, model=model, **{column: title}):
                panels.append((axes, own))
            else:
                axes.set(xticks=(), yticks=(), frame_on=False)
                axes.text(0.5, 0.5, "not measured", ha="center", color=_GREY, fontsize="small")
        line[0].set_ylabel(model, parse_math=False)
    return figure, panels


def _label(axes: Axes, rows: Sequence[Row]) -> list[tuple[str, str]]:
    places = list(dict.fromkeys((row["site"], row["part"]) for row in rows))
    label_places(axes, [re.sub(r"\.(residual|pattern|heads)$", "", site) for site, _ in places])
    return places


def _shares(rows: Iterable[Row], places: Sequence[tuple[str, str]]) -> dict[float, Share]:
    return {places.index((row["site"], row["part"])): _share(row) for row in rows}


def _share(row: Row) -> Share:
    return Share(*(float(row[key]) for key in ("value", "ci_low", "ci_high")))


def _where(rows: Iterable[Row], **cells: str) -> list[Row]:
    return [row for row in rows if all(row[key] == cell for key, cell in cells.items())]


def _distinct(rows: Iterable[Row], column: str) -> list[str]:
    return list(dict.fromkeys(row[column] for row in rows))


def _colours(rows: Iterable[Row], column: str) -> dict[str, str]:
    return {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(_distinct(rows, column))}


def _shifts(series: Mapping[str, str]) -> Iterator[float]:
    """So that marks at one place do not hide each other."""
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
