"""The tables that stand beside a section's verdicts."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from mlc_lab.evaluation.comparisons import compare
from mlc_lab.evaluation.episode_scores import model_of, seed_groups
from mlc_lab.evaluation.summaries import Summary, error_types_in
from mlc_lab.evaluation.tables import Frame, Row
from mlc_lab.report.labels import Labels
from mlc_lab.report.sections import Section
from mlc_lab.report.tables import Table, percent, with_interval


def side_tables(
    section: Section,
    labels: Labels,
    rows: Frame,
    summaries: Sequence[Summary],
    learners: Collection[str],
) -> list[Table]:
    own = rows[rows["model"].isin(learners) | rows["model"].map(model_of).isin(learners)]
    tables = [
        *_consistency(summaries),
        *_people(section, labels),
        _seeds(summaries),
        _errors(own, with_unseen=not section.task),
        _comparisons(own),
    ]
    return [table for table in tables if table.rows]


def _errors(rows: Frame, *, with_unseen: bool) -> Table:
    counts = Counter(
        pair for pair in zip(rows["model"], rows["error_type"], strict=True) if pair[1]
    )
    models = list(dict.fromkeys(model for model, _ in counts))
    body = [
        [kind.replace("_", " "), *(f"{counts[m, kind]:,}" for m in models)]
        for kind in error_types_in(rows)
        if with_unseen or any(counts[m, kind] for m in models)
    ]
    return Table("errors", "Wrong answers by kind", ["error", *models], body if models else [])


def _comparisons(rows: Frame) -> Table:
    body = [
        [
            *(c.condition, f"{c.model_a} less {c.model_b}"),
            f"{100 * c.difference:+.1f} ({100 * c.ci_low:+.1f} to {100 * c.ci_high:+.1f})",
            f"{c.p_holm:.2g}" if c.p_holm >= 0.001 else "<0.001",
        ]
        for c in compare(rows)
    ]
    header = ("condition", "models", "points (95% interval)", "p, after Holm")
    return Table("comparisons", "Differences in accuracy, paired by episode", header, body, 2)


def _seeds(summaries: Sequence[Summary]) -> Table:
    accuracies = {(s.model, s.condition): s.accuracy for s in summaries}
    groups = seed_groups(s.model for s in summaries if s.seeds == 1)
    body = [
        [
            *(s.model, s.condition, percent(s.accuracy), percent(s.seed_sd)),
            ", ".join(
                percent(accuracies.get((label, s.condition))) or "not run"
                for label in groups[s.model]
            ),
        ]
        for s in summaries
        if s.seed_sd is not None
    ]
    return Table(
        "seeds", "Accuracy across seeds", ("model", "condition", "mean", "SD", "seeds"), body, 2
    )


def _consistency(summaries: Sequence[Summary]) -> Iterator[Table]:
    cells = {
        (s.condition, s.model): with_interval(
            s.consistency, s.consistency_ci_low, s.consistency_ci_high
        )
        for s in summaries
        if s.consistency is not None
    }
    changes, models = (list(dict.fromkeys(key[side] for key in cells)) for side in (0, 1))
    body = [[change, *(cells.get((change, model), "") for model in models)] for change in changes]
    yield Table("same", "Answers that stay the same, right or wrong", ["change", *models], body)


def _people(section: Section, labels: Labels) -> Iterator[Table]:
    def merged(name: str) -> list[Row]:
        return [
            row | {"model": labels.of(r, row["model"])} if row["model"] in r.run["models"] else row
            for r in section.results
            if name in r.run.get("more_files", ())
            for row in r.table(name)
        ]

    def decimal(text: str, digits: int) -> str:
        return text and f"{float(text):.{digits}f}"

    by_model = {
        row["model"]: [
            *(row["model"], percent(row["accuracy"]), decimal(row["correlation"], 2)),
            *(percent(row["sampled_accuracy"]), decimal(row["lapse"], 3)),
            decimal(row["log_likelihood"], 1),
        ]
        for row in merged("people.csv")
    }
    header = ("", "accuracy", "r by item", "sampling", "lapse", "log-likelihood")
    yield Table(
        "people", "Beside the participants of Lake & Baroni (2023)", header, list(by_model.values())
    )
    yield bias_table(merged("biases.csv"))


def bias_table(rows: Sequence[Row]) -> Table:
    """From the rows of `biases.csv`."""
    counts = {(r["task"], r["bias"], r["model"]): f"{r['shown']} of {r['of']}" for r in rows}
    models = list(dict.fromkeys(model for *_, model in counts))
    tasks = dict.fromkeys(key[:2] for key in counts)
    body = [[*task, *(counts.get((*task, model), "") for model in models)] for task in tasks]
    return Table("biases", "Answers that show a human bias", ["task", "bias", *models], body, 2)
