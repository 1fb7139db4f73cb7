"""Names, tokens and replies stay text wherever they are written, and tables stay what they were."""

import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from matplotlib.text import Text
from mlc_lab.scripts.eval.battery_accuracy import main as battery_accuracy
from mlc_lab.scripts.eval.report import main as report

from mlc_lab import UserError, experiments
from mlc_lab.base.text import read_text, stored
from mlc_lab.core.learner import Answer
from mlc_lab.evaluation.results import FINDINGS, table_of
from mlc_lab.evaluation.summaries import Summary, accuracy_table
from mlc_lab.evaluation.tables import format_csv, read_csv
from mlc_lab.reporting.contents import gather
from mlc_lab.reporting.figures import TABLES, experiment_figure, structure_figure
from mlc_lab.reporting.mechanism import TITLES, analysis_figure
from mlc_lab.reporting.tables import Table, latex_table

# Between two dollars stands what matplotlib would fail to read as mathematics.
MARKUP = "<script>window.ran=1</script>$x_$"
MODELS = [f"=1+1{MARKUP}", f"_/../../{MARKUP}"]
REPLY = f'=HYPERLINK("x"),\n<!--{MARKUP}'


class Chatty:
    def answer(self, support, queries):
        raise AssertionError("It answers in batches.")

    def answer_tasks(self, tasks, cap):
        answer = Answer(("=2+2", MARKUP), reply=REPLY)
        return [[answer] * len(task.queries) for task in tasks]


@pytest.fixture(scope="module")
def written(tmp_path_factory, drawing):
    """A sweep in which everything that a user can name is markup, and its report."""
    top = tmp_path_factory.mktemp("escaping")
    names = {"words": [f"{sign}1+1{MARKUP}" for sign in ("=", "+", "-", "@", *"abcde")]}
    (top / "names.json").write_text(json.dumps(names))
    cells = [{"value": f"@{MARKUP}"}, {"value": f"../{MARKUP}"}]
    experiments.sweep(
        {model: Chatty() for model in MODELS},
        top / "one/two/result",
        name=f"../../{MARKUP}",
        definition={"about": MARKUP, "cells": cells, "query": {"nquery": 2}},
        episodes=1,
        drawing=drawing,
        vocabulary=top / "names.json",
    )
    report([str(top / "one/two/result"), "--out-dir", str(top / "one/two/report")])
    return top / "one/two"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.ids, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, text):
        self.texts.append(text)


def test_no_name_leads_a_file_out_of_its_folder(written):
    top = written.parents[1]
    files = {path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file()}
    inside = r"one/two/(result|report|report/figures|report/tables)/\w[\w.]*"
    assert {name for name in files if not re.fullmatch(inside, name)} == {"names.json"}


def test_the_page_holds_names_tokens_and_replies_as_text(written, packed):
    page = Page(written / "report/index.html")
    assert page.tags.count("script") == 2
    assert {*MODELS, f"../../{MARKUP}"} <= set(page.texts)
    data = packed(written / "report/index.html")
    assert {(c["reply"], c["prediction"]) for c in data["cases"]} == {(REPLY, f"=2+2 {MARKUP}")}
    assert all(MARKUP in case["input"] for case in data["cases"])


def test_no_sweep_takes_the_id_of_an_element_that_the_page_needs(written):
    result = experiments.Result(written / "result")
    (chapter,) = gather([result], 0.9, 0).chapters
    own = set(Page(written / "report/index.html").ids) - {chapter.name}
    assert {"data", "position"} < own
    for name in own:
        result.run["experiment"] = name
        assert gather([result], 0.9, 0).chapters[0].name not in own


def test_no_cell_of_any_table_is_a_formula(written):
    cells = set()
    for path in written.rglob("*.csv"):
        with path.open(newline="") as file:
            cells.update(cell for row in csv.reader(file) for cell in row)
    assert {f"'{MODELS[0]}", f"'{MODELS[0]}_ci_low", f"'{REPLY}"} < cells
    signed = {cell for cell in cells if cell.startswith(("=", "+", "-", "@"))}
    assert all(re.fullmatch(r"-[\d.]+", cell) for cell in signed)


def test_escaped_cells_and_headings_read_back():
    cells = ["=1+1", "+a", "-", "@b", "'=1", "'a", 'a,"b"', "plain"]
    row = {cell: cell for cell in cells}
    Path("t.csv").write_text(format_csv(cells, [row]))
    assert list(read_csv(Path("t.csv"))) == [row]


def test_a_label_never_takes_the_column_of_another_models_interval():
    scores = {"a": 0.5, "a_ci_low": 0.75, "probe": 1.0}
    (row,) = accuracy_table([Summary("battery", m, "p", 1, 4, s, 0, 1) for m, s in scores.items()])
    found = [row[key] for key in ("probe", "a", "a_ci_low", "a_ci_low (model)", "probe (model)")]
    assert found == ["p", 0.5, 0, 0.75, 1.0]


def test_latex_has_no_sign_left_that_it_would_obey(written):
    line = latex_table(Table("", "", [r"\input{a}%#&$_^~", "[*"], [])).splitlines()[2]
    assert line == (
        r"\textbackslash{}input\{a\}\%\#\&\$\_\textasciicircum{}\textasciitilde{} & {[}{*} \\"
    )
    tables = [path.read_text() for path in written.glob("report/tables/*.tex")]
    assert len(tables) == 4
    for table in tables:
        assert r"\textless{}/script\textgreater{}\$x\_\$" in table
        for cells in re.findall(r"\\toprule(.*?)\\end{tabular}", table, re.DOTALL):
            assert not re.search(r"(?<!\\)[$_%#]|[<>]", cells)


def test_latex_joins_no_two_signs_of_a_label_into_another():
    line = latex_table(Table("", "", ["a---b-c", "what?`"], [])).splitlines()[2]
    assert line == r"a-{}-{}-b-c & what?\textasciigrave{} \\"


def assert_written_as_typed(figure, *labels):
    texts = [text for text in figure.findobj(Text) if MARKUP in text.get_text()]
    assert set(labels) <= {text.get_text() for text in texts}
    assert not any(text.get_parse_math() for text in texts)


def test_a_drawn_figure_holds_its_labels_as_typed(written):
    (path,) = (p for p in written.glob("report/figures/*.svg") if p.stem != "profile")
    drawn = Page(path)
    assert {*MODELS, MARKUP, f"@{MARKUP}"} <= set(drawn.texts)
    assert "script" not in drawn.tags


@pytest.mark.parametrize("experiment", ["validation", "battery", "consistency"])
def test_figures_of_scores_hold_labels_as_typed(experiment):
    scores = dict.fromkeys(("consistency", "consistency_ci_low", "consistency_ci_high"), 1)
    summaries = [Summary(experiment, model, MARKUP, 1, 1, 1, 0, 1, **scores) for model in MODELS]
    figure = experiment_figure({"experiment": experiment, "settings": {}}, summaries)
    assert_written_as_typed(figure, *MODELS)


def test_the_figures_of_a_dataset_and_an_episode_hold_labels_as_typed(root, written):
    tables = [
        experiments.Result(root / "results/benchmark_analysis").frame(f"{n}.csv") for n in TABLES
    ]
    tables[-1] = tables[-1][: len(MODELS)].assign(model=MODELS)
    assert_written_as_typed(structure_figure(*tables), *MODELS)
    episode = experiments.Result(written / "result").episodes()[f"@{MARKUP}"][0]
    figure = experiments.episode_figure(episode)
    assert_written_as_typed(figure, " ".join(episode.support[0].input))


@pytest.mark.parametrize("analysis", TITLES)
def test_the_figures_of_an_inspection_hold_labels_as_typed(root, analysis):
    shipped = experiments.Result(root / "results/mechanism").frame(f"{analysis}.csv")
    first = shipped[shipped["question"].str.contains("whole" if analysis == "patch" else "")][:1]
    row = first.assign(model=MODELS[1], condition=MARKUP, site=MARKUP)
    assert_written_as_typed(analysis_figure(analysis, row), MODELS[1])


def resave(path, change):
    rows = list(csv.reader(io.StringIO(read_text(stored(Path(path))))))
    with Path(path).open("w", newline="", encoding="utf-8-sig") as file:
        change(file, rows)


def sorted_rows(file, rows):
    csv.writer(file).writerows([rows[0], *reversed(rows[1:])])


def filtered_rows(file, rows):
    csv.writer(file).writerows(rows[:-1])


def semicolons(file, rows):
    csv.writer(file, delimiter=";").writerows([[c.replace(".", ",") for c in r] for r in rows])


def points_taken_for_thousands(file, rows):
    csv.writer(file).writerows([[re.sub(r"^0\.", "", c) for c in row] for row in rows])


def rounded(file, rows):
    csv.writer(file).writerows([[re.sub(r"^(0\.\d)\d+", r"\1", c) for c in r] for r in rows])


def test_windows_line_ends_give_the_same_report(written):
    for path in shutil.copytree(written / "result", Path("result")).iterdir():
        if path.suffix in (".csv", ".json", ".jsonl"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    ours, theirs = (gather([experiments.Result(f)], 0.9, 3) for f in ("result", written / "result"))
    assert ours.chapters[0].tests == theirs.chapters[0].tests
    assert ours.failures.as_data() == theirs.failures.as_data()


@pytest.mark.parametrize("change", [sorted_rows, filtered_rows, semicolons])
def test_predictions_that_a_spreadsheet_changed_give_no_number(written, refusal, change):
    shutil.copytree(written / "result", "result")
    resave("result/predictions.csv", change)
    for command, *arguments in (
        (report, "result", "--out-dir=out"),
        (battery_accuracy, "--dir=result"),
    ):
        assert "predictions.csv has been edited" in refusal(command, *arguments)
    assert not Path("out").exists()


def test_a_rounded_summary_does_not_reach_the_table_of_accuracies(written):
    shutil.copytree(written / "result", "result")
    resave("result/summary.csv", rounded)
    battery_accuracy(["--dir=result"])
    assert Path("result/accuracy.csv").read_text() == (written / "result/accuracy.csv").read_text()


@pytest.mark.parametrize(
    ("folder", "name", "change"),
    [
        ("suite/human", "people.csv", semicolons),
        ("suite/human", "people.csv", points_taken_for_thousands),
        ("suite/human", "biases.csv", semicolons),
        ("suite/human", "summary.csv", points_taken_for_thousands),
        ("benchmark_analysis", "overlap.csv", semicolons),
        ("benchmark_analysis", "distributions.csv", points_taken_for_thousands),
        ("benchmark_analysis", "accuracy_by_group.csv", points_taken_for_thousands),
    ],
)
def test_side_tables_with_other_separators_are_named(root, folder, name, change):
    result = experiments.Result(shutil.copytree(root / "results" / folder, "result"))
    assert result.table(name)
    resave(f"result/{name}", change)
    with pytest.raises(UserError, match=f"{name}, row 2: .* spreadsheet"):
        experiments.Result("result").table(name)


def test_findings_that_a_spreadsheet_changed_give_no_verdict(root):
    result = experiments.Result(shutil.copytree(root / "results/mechanism", "result"))
    assert len(table_of(result, FINDINGS))
    resave(f"result/{FINDINGS}", rounded)
    with pytest.raises(UserError, match=r"findings\.csv has been edited"):
        table_of(experiments.Result("result"), FINDINGS)
