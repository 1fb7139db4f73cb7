import csv
import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from mlc_lab.scripts.eval.report import main as report

from mlc_lab import Episode, Example, Grammar, UserError, experiments
from mlc_lab.base.text import read_text
from mlc_lab.evaluation.summaries import Score, model_of, seed_groups
from mlc_lab.evaluation.tables import read_csv, text_hash
from mlc_lab.reporting.chapters import judge
from mlc_lab.reporting.contents import gather
from mlc_lab.reporting.figures import Scores, by_condition, experiment_figure
from mlc_lab.reporting.plots import Point, series_figure
from mlc_lab.reporting.sections import Labels
from mlc_lab.tasks.colours.family import IdealOpen
from mlc_lab.tasks.shortcuts import Nearest, WordByWord

HOSTILE = "<script>window.ran=1</script>$x_=1+1"


class Strange:
    def answer(self, support, queries):
        return [("<img/src=x/onerror=window.ran=1>", "</script>")] * len(queries)


@pytest.fixture(scope="module")
def written(tmp_path_factory, drawing):
    folder = tmp_path_factory.mktemp("report")
    probe = {"name": f"../{HOSTILE}", "entries": [["p1", "c1 c2"]], "expect": "fails"}
    cells = [{"value": "$a_"}, {"value": "_b", "query": {"minlen": 3}}]
    experiments.validation({"good": IdealOpen(), HOSTILE: Strange()}, folder / "in/a", limit=40)
    for seed, learner in enumerate([Nearest(), WordByWord()]):
        experiments.validation({f"seeded@{seed}": learner}, folder / f"in/seed{seed}", limit=40)
    experiments.validation(
        {"good": IdealOpen()}, folder / "in/shuffled", limit=40, shuffle_support=True
    )
    few = {"episodes": 5, "drawing": drawing}
    experiments.battery(
        {"good": IdealOpen(), HOSTILE: Strange()}, folder / "in/b", probes=[probe], **few
    )
    experiments.sweep(
        {"good": IdealOpen()}, folder / "in/c", name="../$up_", definition={"cells": cells}, **few
    )
    experiments.consistency({"good": IdealOpen()}, folder / "in/d", limit=2, changes=["rename"])
    report([str(folder / "in"), "--out-dir", str(folder / "out")])
    return folder


@pytest.mark.parametrize(
    ("score", "word", "why"),
    [
        (Score(36, 360, 1, 0.9026, 1), "holds", ""),
        (Score(5, 50, 0.1, 0, 0.899), "fails", ""),
        (Score(35, 350, 1, 0.9, 1), "unclear", "needs 36"),
        (Score(99, 990, 0.9, 0.85, 0.94), "unclear", "near the threshold"),
        (None, "unclear", "no determined queries"),
    ],
)
def test_verdicts(score, word, why):
    assert judge(score).word == word
    assert why in judge(score).why


def test_folders_merge_and_each_score_stands_beside_the_controls_and_its_drop(written):
    rows = {(r["experiment"], r["model"]): r for r in read_csv(written / "out/tables/verdicts.csv")}
    verdicts = {
        model: row["verdict"]
        for (experiment, model), row in rows.items()
        if experiment == "validation"
    }
    failing = [HOSTILE, "good, shuffled support", "word_by_word", "nearest"]
    assert verdicts.pop("seeded") == "unclear"
    assert "too few seeds: 2" in rows["validation", "seeded"]["why"]
    assert verdicts == {"good": "holds", "ideal_open": "holds", **dict.fromkeys(failing, "fails")}
    probed = rows["battery", "good"]
    assert (probed["verdict"], probed["expect"], probed["drop"]) == ("unclear", "fails", "0.0")
    assert "a perfect score needs 36" in probed["why"]
    own, there = (
        float(rows[e, "word_by_word"]["determined_score"]) for e in ("validation", "battery")
    )
    assert float(rows["battery", "word_by_word"]["drop"]) == pytest.approx(own - there)


@pytest.mark.slow
def test_seeds_are_drawn_as_one_model_and_count_wherever_they_ran(drawing):
    few = {"episodes": 2, "drawing": drawing}
    seeds = {"m@0": WordByWord(), "m@1": Nearest()}
    both = experiments.battery(seeds, "both", probes=["identity"], **few)
    (axes,) = experiment_figure(both.run, both.summaries).axes
    assert [line.get_label() for line in axes.lines if line.get_marker() != "None"] == ["m"]
    experiments.battery({"m@1": Nearest()}, "one", probes=["keep_left"], **few)
    experiments.validation(["oracle"], "first", limit=1)
    experiments.validation({"m@0": WordByWord()}, "second", limit=2)
    experiments.write_report(["both", "one", "first", "second"], "out", failures=0)
    rows = [row for row in read_csv(Path("out/tables/verdicts.csv")) if row["model"] == "m"]
    found = [(row["condition"], row["seeds"], bool(row["drop"])) for row in rows]
    assert found == [("validation", "1", False), ("identity", "2", True), ("keep_left", "1", True)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_is_never_taken_for_one_more_seed_of_its_namesake(written, order):
    namesake = experiments.Result(written / "in/a")
    namesake.run["models"] = {"seeded": namesake.run["models"]["good"]}
    seeds = [experiments.Result(written / f"in/seed{seed}") for seed in (0, 1)]
    groups = seed_groups(Labels([*seeds, namesake][::order]).models)
    assert sorted(map(len, groups.values())) == [1, 2]


def test_two_objects_under_one_label_are_never_taken_for_one():
    learner = Nearest()
    experiments.validation([learner], "a", limit=2)
    learner.answer = WordByWord().answer
    experiments.validation([learner], "b", limit=2)
    with pytest.raises(UserError, match="different answers under the label 'Nearest'"):
        experiments.write_report(["a", "b"], "out")


def test_other_episodes_are_kept_apart_and_old_or_zipped_folders_open(written):
    experiments.validation(["lstm"], "few", limit=3)
    rows = list(read_csv(Path("few/predictions.csv")))
    with gzip.open("few/predictions.csv.gz", "wt", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0])[:17], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    Path("few/predictions.csv").unlink()
    run = json.loads(Path("few/run.json").read_text())
    run["predictions_sha256"] = text_hash(read_text(Path("few/predictions.csv.gz")))
    Path("few/run.json").write_text(json.dumps(run))
    made = experiments.write_report([written / "in/a", "few"], "out", threshold=0.5)
    assert [chapter.section.title for chapter in made.chapters] == ["validation", "validation (2)"]
    determined = made.chapters[1].tests[0].outcomes["lstm"].determined
    assert determined.queries == sum(row["determined"] == "1" for row in rows)
    experiments.write_report(["few"], "out")
    assert not Path("out/figures/validation_2.png").exists()


def test_level_3_is_not_tested_without_an_inspection(written):
    assert "Not tested. Answers alone cannot show this" in (written / "out/index.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ("nowhere --out-dir out", "no result folder"),
        ("--out-dir out", "result folders or --models"),
        ("nowhere --models lstm --out-dir out", "no result folder"),
        ("nowhere --dry-run --out-dir out", "requests of --models"),
        ("--models lstm --out-dir out --threshold 90", "between 0 and 1"),
        ("nowhere --quick --out-dir out", "needs --models"),
        ("--models lstm --quick --human-data x --out-dir out", "leaves out the human study"),
        ("--models lstm --out-dir site", "--overwrite"),
    ],
)
def test_bad_input_is_refused_before_any_work(refusal, arguments, part):
    Path("site").mkdir()
    Path("site/index.html").write_text("mine")
    assert part in refusal(report, *arguments.split())
    assert Path("site/index.html").read_text() == "mine"
    assert not Path("out").exists()


@pytest.mark.slow
def test_models_alone_run_the_standard_suite(small_dataset, capsys):
    report(["--models=lstm", "--episodes=1", f"--training-data={small_dataset}", "--out-dir=out"])
    rows = [row for row in read_csv(Path("out/tables/verdicts.csv")) if row["model"] == "lstm"]
    assert len({row["experiment"] for row in rows}) == 21
    assert len(rows) == 1 + 20 + 133 + 8 + 1
    assert "21 of 21" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_works_offline_in_a_real_browser(written, width):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("This needs chromium on the PATH.")
    quiet = (
        "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
    )
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet.split())
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((written / "out/index.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        assert page.locator("#profile").bounding_box()["y"] < 800
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
            == [True] * 10
        )
        assert HOSTILE in page.locator("#verdicts thead:visible").inner_text()
        page.select_option("#pick-model", HOSTILE)
        page.select_option("#pick-test", "battery")
        first = page.locator("#case").inner_text()
        page.click("#next")
        assert page.locator("#position").inner_text() == "2 of 3"
        assert page.locator("#case").inner_text() != first
        assert "</script>" in first
        assert page.locator("#case .circle").count() > 20
        assert (page.evaluate("window.ran"), problems) == (None, [])
        browser.close()


def test_a_legend_of_long_names_stays_within_its_figure():
    marks = [Point(f"recursive_wide_one_reading_{n}", "probe", 0.5, 0.4, 0.6) for n in range(5)]
    figure = by_condition(Scores(marks, "Accuracy"), "Probes")
    (legend,) = figure.legends
    assert len(legend.get_texts()) == 5
    assert legend.get_window_extent().width <= figure.bbox.width


def test_the_table_of_cases_says_that_it_is_on_all_queries(validation):
    tags = tuple({"case": "ab"[place % 2]} for place in range(10))
    episodes = [replace(e, support=e.support[:6], tags=tags) for e in validation[:2]]
    result = experiments.validation(["ideal_open"], "cases", data=episodes, with_figures=False)
    (chapter,) = gather([result], 0.9, 0).chapters
    (table,) = (own for own in chapter.tables if own.name == "cases")
    assert 0 < result.predictions["determined"].sum() < 20
    assert (chapter.judged_on, table.rows[-1][1], table.judged_on) == ("determined", "20", "all")


def test_accuracy_by_group_holds_each_folders_learners_under_the_reports_labels(small_dataset):
    models = {"a": {"m": WordByWord()}, "b": {"n": Nearest()}, "c": {"n@0": Nearest()}}
    models["c"]["n@1"] = WordByWord()
    results = [
        experiments.structure(own, folder, dataset=small_dataset, with_figures=False)
        for folder, own in models.items()
    ]
    (chapter,) = gather(results, 0.9, 0).chapters
    shown = chapter.structure["accuracy_by_group"]
    assert set(map(model_of, shown["model"])) == {"m", "n (b)", "n"}


def test_a_failure_has_its_own_parse_where_two_queries_differ_only_in_case():
    grammar = Grammar.from_rules(["a -> RED", "A -> BLUE"])
    pairs = (Example(("a",), ("RED",)), Example(("A",), ("BLUE",)))
    episodes = [Episode(pairs, pairs, grammar, "0")]
    result = experiments.validation({"m": Strange()}, "out", data=episodes, with_figures=False)
    cases = gather([result], 0.9, 2).failures.as_data()["cases"]
    assert [own["parse"] for own in cases] == [[(0, "a", "RED")], [(0, "A", "BLUE")]]


def test_a_line_has_one_colour_in_every_panel_and_stands_in_the_legend():
    line = {"1": [0.5], "2": [0.6]}
    panels = {"first": {"a": line, "b": line}, "second": {"b": line, "c": line}}
    figure = series_figure(panels, "x", "y", [])
    drawn = (own for axes in figure.axes for own in axes.lines if own.get_label()[0] != "_")
    colours = {(own.get_label(), own.get_color()) for own in drawn}
    assert len(colours) == len({colour for _, colour in colours}) == 3
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["a", "b", "c"]
