"""The figure of an episode and of each kind of experiment, and the one that opens the README."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil
from textwrap import fill
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mlc_lab.core.episodes import Episode, Example, Words
from mlc_lab.core.task import IN_RANGE, YES
from mlc_lab.core.trees import Node
from mlc_lab.evaluation.kinds import Kind, as_numbers, task_of
from mlc_lab.evaluation.results import CASES, Result
from mlc_lab.evaluation.runner import Findings
from mlc_lab.evaluation.scoring import CONTROLS, IDEALS, is_shortcut
from mlc_lab.evaluation.summaries import Summary, model_of
from mlc_lab.evaluation.tables import Frame, Record, parse_table, records
from mlc_lab.reporting.plots import (
    COLOURS,
    Point,
    TokenLook,
    add_legend,
    add_legend_below,
    draw_accuracies,
    draw_by_condition,
    draw_curves,
    draw_grid,
    labelled_artists,
    mark_of,
    mark_training_range,
    model_styles,
    showing_itself,
    tidy,
    token_styles,
)

# Episodes as coloured circles, and parses as trees. Both count in lines of text.

INCHES_PER_LINE = 0.22
CHARACTER_WIDTH = 0.31
"""Of the monospaced text, in lines."""
_FONT_SIZE = 8


def write(axes: Axes, x: float, y: float, text: str, **style: object) -> None:
    options = {"family": "monospace", "fontsize": _FONT_SIZE, "va": "center", "parse_math": False}
    axes.text(x, y, text, None, **(options | style))


def draw_colours(
    axes: Axes, x: float, y: float, output: Words, tokens: Mapping[str, TokenLook]
) -> None:
    for index, colour in enumerate(output):
        fill, ink, letter = tokens[colour]
        centre = x + 0.45 + 0.9 * index, y
        axes.add_patch(Circle(centre, 0.41, facecolor=fill, edgecolor="#444444", linewidth=0.4))
        write(
            axes, centre[0], y + 0.03, letter, ha="center", color=ink, fontsize=6.5, weight="bold"
        )


def draw_pairs(
    axes: Axes, x: float, y: float, pairs: Sequence[Example], tokens: Mapping[str, TokenLook]
) -> float:
    """One under another, from the top left. Returns the right edge."""
    circles = x + 0.4 + CHARACTER_WIDTH * max((len(" ".join(p.input)) for p in pairs), default=0)
    for row, pair in enumerate(pairs):
        write(axes, circles - 0.3, y + row, " ".join(pair.input), ha="right")
        draw_colours(axes, circles, y + row, pair.output, tokens)
    return circles + 0.9 * max((len(pair.output) for pair in pairs), default=0)


def draw_parse(
    axes: Axes,
    x: float,
    y: float,
    words: Words,
    tree: Node,
    outputs: Mapping[Words, Words],
    tokens: Mapping[str, TokenLook],
) -> tuple[float, float]:
    """A line for each node, indented under its parent. Returns the right and the lower edge."""
    lines: list[tuple[int, Words]] = []

    def visit(node: Node, depth: int) -> None:
        row = len(lines)
        lines.append((depth, words[slice(*node.input_span)]))
        for child in node.children:
            left, bottom = x + 0.8 * depth + 0.15, y + len(lines)
            corner = [left, left, left + 0.5], [y + row + 0.35, bottom, bottom]
            axes.plot(*corner, color="#888888", linewidth=0.7)
            visit(child, depth + 1)

    visit(tree, 0)
    circles = x + 0.4 + max(0.8 * d + CHARACTER_WIDTH * len(" ".join(span)) for d, span in lines)
    for row, (depth, span) in enumerate(lines):
        write(axes, x + 0.8 * depth, y + row, " ".join(span))
        draw_colours(axes, circles, y + row, outputs[span], tokens)
    return circles + 0.9 * max(len(outputs[span]) for _, span in lines), y + len(lines)


# An episode as a figure: its grammar, its support, and some queries beside their parse.

_NOTATION = ("u1, u2: one word", "x1, x2: any phrase", "[x1]: its colours")


def episode_figure(episode: Episode, queries: int = 2) -> Figure:
    """The episode as coloured circles, with that many of its queries beside their parse."""
    figure = Figure()
    axes = figure.add_axes((0, 0, 1, 1))
    right, bottom = draw_episode(axes, episode, queries)
    fit_to_lines(figure, axes, right, bottom)
    return showing_itself(figure)


def draw_episode(axes: Axes, episode: Episode, queries: int) -> tuple[float, float]:
    grammar, asked = episode.grammar, episode.queries[:queries]
    rules = grammar.rules if grammar else ()
    _, colours = episode.tokens()
    tokens = token_styles(colours)
    x = 0.0
    if rules:
        heading(axes, x, 0, "Hidden grammar")
        for row, rule in enumerate(rules, start=1):
            write(axes, x, row, str(rule))
        for row, line in enumerate(_NOTATION, start=len(rules) + 2):
            write(axes, x, row - 0.4, line, color="#555555")
        x += 1.2 + CHARACTER_WIDTH * max(map(len, (*_NOTATION, *map(str, rules))))
    heading(axes, x, 0, "Support")
    x = 1.2 + max(x + 3, draw_pairs(axes, x, 1, episode.support, tokens))
    heading(axes, x, 0, "Queries, and how the grammar reads them" if grammar else "Queries")
    right, y = x + 14, 1.0
    for query in asked:
        if grammar:
            tree = grammar.parse(query.input)
            parts = {span: output for _, span, output in episode.parse_steps(query.input)}
            edge, y = draw_parse(axes, x, y, query.input, tree, parts, tokens)
        else:
            edge, y = draw_pairs(axes, x, y, [query], tokens), y + 1
        right, y = max(right, edge), y + 0.5
    if numbered := [
        name for name, own in tokens.items() if own.letter.isdigit() and own.letter != name
    ]:
        heading(axes, x, y, "Key")
        key = [Example((name,), (name,)) for name in numbered]
        right, y = max(right, draw_pairs(axes, x, y + 1, key, tokens)), y + len(key) + 1.5
    return right, max(
        y - 0.5, 2 + len(rules) + len(_NOTATION) if rules else 1, 1 + len(episode.support)
    )


def heading(axes: Axes, x: float, y: float, text: str) -> None:
    write(axes, x, y, text, family="sans-serif", weight="bold", fontsize=9)


def fit_to_lines(figure: Figure, axes: Axes, right: float, bottom: float) -> None:
    axes.set(xlim=(-0.5, right + 0.5), ylim=(bottom, -1))
    axes.axis("off")
    figure.set_size_inches((right + 1) * INCHES_PER_LINE, (bottom + 1) * INCHES_PER_LINE)


# The figure of each kind of experiment, from its summaries and its `run.json`.

ON_ALL_QUERIES = "Exact answers, on all queries"
_MOST_CASES = 60


class Scores(NamedTuple):
    points: Sequence[Point]
    measure: str
    """What they are, and on which queries."""


def result_figures(findings: Findings) -> dict[str, Figure]:
    """Draw the figures that every result folder gets, by the names of their files."""
    figures = {"accuracy": experiment_figure(findings.run, findings.summaries)}
    if table := findings.files.get(CASES):
        figures["cases"] = case_figure(records(parse_table(table.decode())))
    return figures


def case_figure(scores: Sequence[Record]) -> Figure:
    """Draw the exact matches among the rows of `cases.csv`."""
    keys = "model", "case", "accuracy", "ci_low", "ci_high"
    marks = [Point(*map(row.__getitem__, keys)) for row in scores if row["match"] == "exact"]
    shown = [*dict.fromkeys(point.condition for point in marks)][-_MOST_CASES:]
    marks = [point for point in _controls_last(marks) if point.condition in shown]
    return by_condition(Scores(marks, ON_ALL_QUERIES), "By case")


def experiment_figure(
    run: Mapping[str, Any], summaries: Sequence[Summary], scores: Scores | None = None
) -> Figure:
    """Draw an experiment's `scores`, or else its summaries, which are on all queries."""
    pooled = {(s.model, s.condition) for s in summaries if s.seed_sd is not None}
    summaries = [
        s
        for s in summaries
        if s.model == model_of(s.model) or (model_of(s.model), s.condition) not in pooled
    ]
    kind = Kind.of(run)
    if scores is None and kind is Kind.CHANGES:
        scores = Scores(points(summaries, "consistency"), "Same answers, on all queries")
    scores = scores or Scores(points(summaries), ON_ALL_QUERIES)
    scores = scores._replace(points=_controls_last(scores.points))
    if kind is Kind.SWEEP:
        return (_grid if run["design"]["sweep"].get("grid") else _sweep)(run, summaries, scores)
    if kind is Kind.CHANGES:
        return by_condition(scores, kind.title)
    if kind not in (Kind.BENCHMARK, Kind.PEOPLE):
        return by_condition(scores, f"{kind.title}: {_size(summaries)}", within_training(summaries))
    figure = Figure(figsize=(6, 1.1 + 0.3 * len(scores.points)), layout="constrained")
    axes = figure.subplots()
    draw_accuracies(axes, scores.points)
    unit = "namings" if kind is Kind.PEOPLE else "episodes"
    title = f"{kind.title}: {summaries[0].episodes:,} {unit}"
    axes.set(title=title, xlabel=f"{scores.measure} (95% interval)")
    return figure


def within_training(summaries: Sequence[Summary]) -> list[str]:
    """The conditions that every network trained on, by the marks that the tables show."""
    marks = [(s.condition, s.trained_on in (YES, IN_RANGE)) for s in summaries if s.trained_on]
    return [c for c in dict(marks) if (c, False) not in marks]


def _controls_last(marks: Sequence[Point]) -> list[Point]:
    return sorted(marks, key=lambda point: point.model in CONTROLS or is_shortcut(point.model))


def points(summaries: Sequence[Summary], measure: str = "accuracy") -> list[Point]:
    prefix = measure.removesuffix("accuracy") if measure.endswith("accuracy") else f"{measure}_"
    keys = measure, f"{prefix}ci_low", f"{prefix}ci_high"
    return [
        Point(s.model, s.condition, *(getattr(s, key) for key in keys))
        for s in summaries
        if getattr(s, measure) is not None
    ]


def by_condition(
    scores: Scores, title: str, shaded: Sequence[str] = (), rows: Sequence[str] = (), note: str = ""
) -> Figure:
    marks = scores.points
    styles = model_styles(point.model for point in marks)
    learners = sum(not style.is_control for style in styles.values())
    count = len({*rows, *(point.condition for point in marks)})
    figure = Figure(figsize=(7, 1.6 + count * max(0.24, 0.1 * learners)), layout="constrained")
    axes = figure.subplots()
    draw_by_condition(axes, marks, styles, shaded, rows)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(f"{scores.measure} (95% interval)\n{note}".strip(), wrap=True)
    add_legend_below(figure, axes, columns=4)
    return figure


def _sweep(run: Mapping[str, Any], summaries: Sequence[Summary], scores: Scores) -> Figure:
    sweep, cells = run["design"]["sweep"], run["settings"]
    styles = model_styles(point.model for point in scores.points)
    values = as_numbers(list(cells))
    frequencies = {label: cell.get("rules_like_it_in_training") for label, cell in cells.items()}
    by_frequency = len(set(frequencies.values())) > 1 and None not in frequencies.values()
    sizes = {cell.get("support", {}).get("nsupport") for cell in cells.values()}
    # A determined query has no unseen word.
    by_seen_words = len(sizes) > 1 and scores.measure == ON_ALL_QUERIES
    panels = 2 if by_frequency or by_seen_words else 1
    figure = Figure(figsize=(3 + 3.2 * panels, 4), layout="constrained")
    first, *others = figure.subplots(1, panels, sharey=True, squeeze=False)[0]

    def draw(axes: Axes, marks: Sequence[Point]) -> None:
        places = values or {label: float(index) for index, label in enumerate(cells)}
        draw_curves(axes, marks, styles, places)
        about = sweep["about"] or run["experiment"]
        axes.set_xlabel(about.replace(" (", "\n(") if len(about) > 50 else about, parse_math=False)
        if not values:
            axes.set_xticks(list(places.values()), list(places), parse_math=False)
        elif sweep["training_range"]:
            low, high = sweep["training_range"]
            gap = min([1, *(b - a for a, b in pairwise(sorted({low, high, *values.values()})))])
            mark_training_range(axes, low, high, gap, "task" if task_of(run) else "benchmark")

    draw(first, scores.points)
    first.set_ylabel(f"{fill(scores.measure, 36)}\n(95% interval)")
    if by_frequency:
        _draw_against_frequency(others[0], scores.points, frequencies)
    elif by_seen_words:
        draw(others[0], points(summaries, "seen_accuracy"))
        first.set_title("All queries", fontsize="medium")
        others[0].set_title("Queries whose words are all in the support", fontsize="medium")
    figure.suptitle(f"{run['experiment']}: {_size(summaries)}", parse_math=False)
    add_legend_below(figure, first, columns=2 + panels)
    return figure


def _draw_against_frequency(
    axes: Axes, marks: Sequence[Point], frequencies: Mapping[str, int]
) -> None:
    for model, style in model_styles(point.model for point in marks).items():
        look: dict[str, Any] = {"color": style.colour, "clip_on": False, "gid": mark_of(model)}
        for point in (p for p in marks if p.model == model and not style.is_control):
            x = frequencies[point.condition]
            axes.vlines(x, point.low, point.high, alpha=0.4, **look)
            axes.plot(x, point.value, style.marker, ms=4, **look)
    for count in set(frequencies.values()):
        labels = ", ".join(label for label, own in frequencies.items() if own == count)
        axes.annotate(
            labels,
            (count, 1),
            (0, 7),
            textcoords="offset points",
            ha="center",
            fontsize="small",
            parse_math=False,
        )
    axes.set_xscale("symlog", linthresh=100, linscale=0.5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlim(-30, 2 * max(frequencies.values()))
    axes.set_xlabel("Rules of that shape in training")
    tidy(axes, "y")


def _grid(run: Mapping[str, Any], summaries: Sequence[Summary], scores: Scores) -> Figure:
    styles = model_styles(point.model for point in scores.points)
    models = [m for m, style in styles.items() if not style.is_control or m in IDEALS] or [*styles]
    columns = max(1, min(len(models), 3))
    rows = max(1, ceil(len(models) / columns))
    figure = Figure(figsize=(1.6 + 2.6 * max(columns, 2), 0.8 + 2.3 * rows), layout="constrained")
    up, across = run["design"]["sweep"]["grid"]
    for place, model in enumerate(models, start=1):
        axes = figure.add_subplot(rows, columns, place, gid=mark_of(model))
        draw_grid(axes, [p for p in scores.points if p.model == model], list(run["settings"]))
        axes.set_title(model, fontsize="medium", parse_math=False)
        axes.set_xlabel(across, parse_math=False)
        axes.set_ylabel(up, parse_math=False)
    title = f"{run['experiment']}: {_size(summaries)}\n{scores.measure}"
    figure.suptitle(title, fontsize="medium", parse_math=False)
    return figure


def _size(summaries: Sequence[Summary]) -> str:
    counts = sorted({summary.episodes for summary in summaries})
    return f"{counts[0]}{f' to {counts[-1]}' if counts[1:] else ''} episodes each"


# The figure of a benchmark analysis, from the rows of its tables.

TABLES = ("overlap", "distributions", "accuracy_by_group")
"""The files, without `.csv`, whose rows `structure_figure` takes."""

_OVERLAPS = {
    "exact": "Grammar, exactly",
    "structure_ordered": "Structure, with order",
    "structure_unordered": "Structure, in any order",
    "query_parse_shape": "A query's parse shape",
}
_FEATURES = {"input_length": "Input tokens", "output_length": "Output tokens", "nesting": "Nesting"}


def structure_figure(overlap: Frame, distributions: Frame, accuracies: Frame) -> Figure:
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    top, bottom = figure.subfigures(2, 1, height_ratios=(3, 2), squeeze=False)[:, 0]
    left, right = top.subplots(1, 2)
    _draw_overlap(left, overlap)
    groups = accuracies["by"].str.replace("_", " ") + " " + accuracies["group"]
    columns = accuracies.assign(group=groups)[["model", "group", "accuracy", "ci_low", "ci_high"]]
    marks = [Point(*row) for row in columns.itertuples(index=False)]
    if marks:
        draw_by_condition(right, marks, model_styles(point.model for point in marks))
        right.set(title="Validation accuracy", xlabel="Queries answered exactly, with 95% interval")
        add_legend(right, labelled_artists(right), fontsize="small", loc="upper left")
    panels = bottom.subplots(1, len(_FEATURES))
    for axes, (feature, label) in zip(panels, _FEATURES.items(), strict=True):
        _draw_distribution(axes, distributions[distributions["feature"] == feature])
        axes.set_xlabel(label)
    panels[0].set_ylabel("Share of pairs")
    panels[0].legend(frameon=False, fontsize="small")
    return figure


def _draw_overlap(axes: Axes, overlap: Frame) -> None:
    rows = overlap[overlap["of"] > 0]
    bars = axes.barh(rows["by"].map(_OVERLAPS), rows["share"], height=0.5, color=COLOURS[0])
    counts = map("{:,} of {:,}".format, rows["seen"], rows["of"])
    axes.bar_label(bars, [*counts], padding=3, fontsize="small")
    axes.set(title="How new is validation?", xlabel="Also found in training", xlim=(0, 1.3))
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)


def _draw_distribution(axes: Axes, rows: Frame) -> None:
    splits = rows.groupby(["dataset", "split"], sort=False)
    for index, ((dataset, split), own) in enumerate(splits):
        width = 0.8 / len(splits)
        xs = own["value"].astype(int) - 0.4 + width * (index + 0.5)
        label = split if dataset == rows["dataset"].iloc[0] else f"{split}, --against"
        axes.bar(xs, own["share"], width, color=COLOURS[index], label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)


# The picture that opens the README: an episode, and a score that does not tell the whole story.

_PROBES = ("swap_span", "keep_right", "prefix_repeat", "rotate_three", "prim_w3")
_LEFT_OUT = ("oracle", "ideal", "nearest", "word_by_word")
_WIDTH, _PLOTS_HEIGHT = 10.5, 3.3


def overview_figure(validation: Result, length: Result, battery: Result) -> Figure:
    def marks(result: Result) -> list[Point]:
        scored = points(result.summaries, "determined_accuracy")
        return _controls_last([point for point in scored if point.model not in _LEFT_OUT])

    episode = _small_example(validation.episodes()["validation"])
    lines = len(episode.support) + 2
    figure = Figure(figsize=(_WIDTH, lines * INCHES_PER_LINE + _PLOTS_HEIGHT), layout="constrained")
    top, bottom = figure.subfigures(
        2, 1, height_ratios=(lines * INCHES_PER_LINE, _PLOTS_HEIGHT), squeeze=False
    )[:, 0]
    axes = top.add_axes((0, 0, 1, 1))
    right, _ = draw_episode(axes, episode, queries=2)
    margin = (_WIDTH / INCHES_PER_LINE - right) / 2
    axes.set(xlim=(-margin, right + margin), ylim=(lines - 1, -1))
    axes.axis("off")

    benchmark, longer, odd = bottom.subplots(1, 3, width_ratios=(3, 4, 4))
    styles = model_styles(point.model for point in marks(length))
    for point in marks(validation):
        own = {point.model: styles[point.model]}
        draw_by_condition(benchmark, [point._replace(condition=point.model)], own, order=[*styles])
    benchmark.set(title="Many pass the benchmark,", xlabel="Determined queries right")
    draw_curves(
        longer, marks(length), styles, {cell: float(cell) for cell in length.run["settings"]}
    )
    mark_training_range(longer, *length.run["design"]["sweep"]["training_range"])
    longer.set(title="but few on longer inputs", xlabel="Tokens in the query")
    chosen = sorted(
        (p for p in marks(battery) if p.condition in _PROBES),
        key=lambda p: _PROBES.index(p.condition),
    )
    draw_by_condition(odd, chosen, styles, within_training(battery.summaries))
    odd.set(title="or on rules of another shape", xlabel="Determined queries right")
    add_legend_below(figure, longer, columns=4)
    return figure


def _small_example(episodes: Sequence[Episode]) -> Episode:
    """Find the first whose rules are short and all differ, with two queries of middling length."""
    for episode in episodes:
        assert episode.grammar is not None
        nested = [q for q in episode.queries if len(q.input) in (4, 5) and len(q.output) <= 6]
        is_short = max(len(rule.slots) for rule in episode.grammar.rules) <= 3
        rules = episode.grammar.operators
        are_distinct = len({(0, 1), *(rule.slots for rule in rules)}) > len(rules)
        if (
            is_short
            and are_distinct
            and len(nested) >= 2
            and max(len(p.input) for p in episode.support) <= 7
        ):
            return Episode(episode.support, tuple(nested[:2]), episode.grammar)
    return episodes[0]
