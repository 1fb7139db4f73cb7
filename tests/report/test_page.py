"""One meaning for each number, and what a reader does with the page in a real browser."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from mlc_lab.scripts.eval.report import main as report

from mlc_lab import experiments
from mlc_lab.evaluation.tables import read_csv
from mlc_lab.reporting.contents import gather
from mlc_lab.reporting.mechanism import CONTROL_ONLY, mark_of_finding
from mlc_lab.reporting.page import figures_of
from mlc_lab.reporting.plots import mark_of
from mlc_lab.reporting.tables import Table, latex_table
from mlc_lab.tasks.colours.family import IdealOpen
from mlc_lab.tasks.shortcuts import Nearest, WordByWord

pytestmark = pytest.mark.slow
GREEK = "λ-βέλτιστος"
UNFOLD = "document.querySelectorAll('details').forEach(part => part.open = true)"
QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"


@pytest.fixture(scope="module")
def top(tmp_path_factory, drawing):
    top = tmp_path_factory.mktemp("page")
    models = {GREEK: IdealOpen(), "lstm": "lstm", "weak@0": Nearest(), "weak@1": WordByWord()}
    few = {"episodes": 8, "drawing": drawing, "command": ["mlc-battery", "--models", "a b"]}
    experiments.validation(models, top / "in/validation", limit=30)
    experiments.battery(models, top / "in/battery", probes=["swap_span", "holdout_prim_w1"], **few)
    experiments.sweep(models, top / "in/nesting", name="nesting", **few)
    experiments.consistency(models, top / "in/changes", limit=6, changes=["rename"], variants=2)
    for queries in ("determined", "all"):
        report([str(top / "in"), "--queries", queries, "--out-dir", str(top / queries)])
    return top


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.\d", text)]


def percents(row, *keys):
    return [float(f"{float(row[key]):.1%}"[:-1]) for key in keys]


def latex_rows(path):
    """Join the parts of a table that is too wide for a page."""
    rows = {}
    for part in path.read_text().split("\\midrule\n")[1:]:
        for line in part.partition("\\bottomrule")[0].splitlines():
            name, *cells = line.replace("\\_", "_").split(" & ")
            rows.setdefault(name, [name]).extend(cells)
    return rows.values()


@pytest.mark.parametrize("queries", ["determined", "all"])
def test_every_number_of_a_table_is_that_of_its_figure(top, queries):
    folder, compared = top / queries, 0
    verdicts = list(read_csv(folder / "tables/verdicts.csv"))
    for name in ("validation", "battery", "nesting", "consistency"):
        drawn = {(r["model"], r["condition"]): r for r in read_csv(folder / f"figures/{name}.csv")}
        assert {row["judged_on"] for row in drawn.values()} == {queries}
        assert f"{queries} queries" in (folder / f"figures/{name}.svg").read_text()
        for row in (row for row in verdicts if row["experiment"] == name):
            own = drawn[row["model"], row["condition"]]
            ours = [row[f"{queries}_{key}"] for key in ("score", "ci_low", "ci_high")]
            assert ours == [own[key] for key in ("drawn", "drawn_ci_low", "drawn_ci_high")]
            assert row["trained_on"] == own["trained_on"]
            assert bool(row["trained_on"]) == (row["model"] == "lstm")
        for condition, *cells in latex_rows(folder / f"tables/{name}.verdicts.tex"):
            for model, cell in zip((GREEK, "lstm", "weak", "ideal_open"), cells, strict=False):
                own = drawn[model, condition]
                assert numbers(cell) == percents(own, "drawn", "drawn_ci_low", "drawn_ci_high")
                compared += 1
        for row in read_csv(folder / f"tables/{name}.comparisons.csv"):
            a, b = (float(drawn[row[m], row["condition"]]["drawn"]) for m in ("model_a", "model_b"))
            assert float(row["difference"]) == pytest.approx(a - b, abs=1e-6)
            includes_zero = float(row["ci_low"]) <= 0 <= float(row["ci_high"])
            assert includes_zero == (row["finding"] == "no difference shown")
        for row in read_csv(folder / f"tables/{name}.seeds.csv"):
            assert numbers(row["mean"]) == percents(drawn["weak", row["condition"]], "drawn")
    assert compared == 4 * (1 + 2 + 5 + 2)
    profile = {(r["model"], r["ability"]): r for r in read_csv(folder / "figures/profile.csv")}
    for ability, _, cell, *_ in latex_rows(folder / "tables/profile.tex"):
        own = profile["lstm", ability]
        assert numbers(cell) == (
            percents(own, "accuracy", "ci_low", "ci_high") if own["accuracy"] else []
        )
    for table in folder.glob("tables/*.tex"):
        assert f"On {queries} queries" in table.read_text()


def test_other_processes_draw_the_same_report(top, monkeypatch):
    monkeypatch.setattr("mlc_lab.reporting.page._FEWEST_TO_SHARE", 1)
    report([str(top / "in"), "--jobs", "3", "--out-dir", "shared"])
    shared, alone = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in (Path("shared"), top / "determined")
    )
    assert Path("figures/nesting.png") in shared
    assert shared == alone


def test_a_figure_draws_its_csv_and_shades_what_the_table_calls_trained_on(top):
    (chapter,) = gather([experiments.Result(top / "in/battery")], 0.9, 0).chapters
    (axes,) = figures_of(chapter)["battery"]().axes
    rows = [r for r in read_csv(top / "determined/figures/battery.csv") if r["model"] == "lstm"]
    (line,) = (line for line in axes.lines if line.get_label() == "lstm")
    assert list(line.get_xdata()) == [float(row["drawn"]) for row in rows]
    assert [row["drawn"] for row in rows] != [row["accuracy"] for row in rows]
    assert [row["trained_on"] for row in rows] == ["in_range", "no"]
    assert [patch.get_y() for patch in axes.patches] == [-0.5]


def test_a_finding_without_an_untrained_network_has_a_mark_of_its_own():
    marks = [mark_of_finding({"verdict": "shown", "untrained_lead_low": x}) for x in (0.1, None)]
    assert marks == ["shown", CONTROL_ONLY]


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_every_table_compiles_with_a_greek_label_and_can_fit_the_page(top, packages):
    if not shutil.which("pdflatex"):
        pytest.skip("This needs pdflatex on the PATH.")
    tables = "".join(path.read_text() + "\n" for path in top.glob("determined/tables/*.tex"))
    tables += latex_table(Table("wordy", "", [*"abcdef"], [["many words " * 5] * 5 + ["1"]], 5))
    tables += latex_table(Table("tall", "", [*"ab"], [[f"row {n}", "1"] for n in range(99)]))
    assert r"$\lambda$" in tables
    start = rf"\documentclass{{article}}\usepackage{{{packages}}}\parindent=0pt\begin{{document}}"
    Path("paper.tex").write_text(start + tables + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, check=True)
    log = Path("paper.log").read_bytes()
    assert b"Missing character" not in log
    assert rb"Overfull \vbox" not in log
    assert (rb"Overfull \hbox" in log) == (packages == "booktabs")


def test_a_wide_table_is_parted_to_fit_a_page():
    wide = Table(
        "wide", "", ["ability", *"abcdefgh"], [["Length", *["100.0% (92.9 to 100.0)"] * 8]]
    )
    Path("wide.tex").write_text(text := latex_table(wide))
    assert text.count("begin{tabular}") == 3
    assert [len(row) for row in latex_rows(Path("wide.tex"))] == [9]


def test_each_part_of_a_grouped_table_names_its_group_and_rows_and_keeps_the_numbers_together():
    rows = [[q, "lstm", c, "x" * 26, "y" * 26, "1", f"{q}{c}" * 12] for q in "AB" for c in "cd"]
    header = ["question", "model", "condition", "where", "how", "n", "share"]
    text = latex_table(Table("", "", header, rows, text_columns=5, is_grouped=True))
    assert re.findall(r"\{(\w)\} ..\n.toprule\n(.*) ", text) == [
        (question, f"model & condition & {rest}")
        for question in "AB"
        for rest in ("where & how", "n & share")
    ]
    assert f"lstm & d & 1 & {'Bd' * 12} " in text


@pytest.fixture
def page(top):
    """Alone in a folder, as if it had been mailed."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("This needs chromium on the PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET.split())
        page, problems = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.goto(Path(shutil.copy(top / "determined/index.html", ".")).resolve().as_uri())
        page.wait_for_selector("body[data-ready]")
        yield page
        browser.close()
    assert problems == []


def test_a_learner_can_be_hidden_everywhere_and_stays_so_after_a_reload(page):
    parts = "#profile, #verdicts, #validation, #battery, #nesting, #consistency, #pick-model"
    page.evaluate(UNFOLD)
    assert all("lstm" in text for text in page.locator(parts).all_inner_texts())
    figure = page.locator("#battery img:visible")
    before = figure.screenshot()
    page.get_by_label("lstm", exact=True).uncheck()
    page.reload()
    page.wait_for_selector("body[data-ready]")
    page.evaluate(UNFOLD)
    assert not any("lstm" in text for text in page.locator(parts).all_inner_texts())
    assert "weak" in page.locator("#profile").inner_text()
    assert f"{mark_of('lstm')}%22%20visibility%3D%22hidden" in figure.get_attribute("src")
    assert figure.evaluate("image => image.naturalWidth") > 0
    assert figure.screenshot() != before


@pytest.mark.parametrize(("queries", "other"), [("determined", "all"), ("all", "determined")])
def test_the_switch_changes_every_number_and_download(top, page, queries, other):
    page.evaluate(UNFOLD)
    page.get_by_label(f"{queries} queries", exact=True).check()
    assert f"on {other} queries" not in "".join(page.locator("section").all_inner_texts())
    (row,) = (r for r in read_csv(top / queries / "figures/validation.csv") if r["model"] == "lstm")
    page.locator(f".profile:visible tr[data-of={mark_of('lstm')}] button").first.click()
    for place in ("#validation .scores:visible td", ":popover-open"):
        cell = page.locator(place, has_text=f"{float(row['drawn']):.1%}").first
        assert numbers(cell.inner_text())[:3] == percents(
            row, "drawn", "drawn_ci_low", "drawn_ci_high"
        )
    page.keyboard.press("Escape")
    files = [
        "figures/battery.svg",
        "figures/battery.csv",
        "tables/battery.verdicts.csv",
        "tables/battery.verdicts.tex",
    ]
    for link, name in zip(page.locator("#battery a[download]:visible").all(), files, strict=False):
        with page.expect_download() as download:
            link.click()
        ours, theirs = (Path(p).read_text() for p in (download.value.path(), top / queries / name))
        # A figure's layout depends a little on the format that was drawn first.
        assert f"on {queries} queries" in ours if name.endswith("svg") else ours == theirs


def test_a_score_leads_to_its_failures_and_a_failure_has_an_address(page):
    cell = f"#battery .scores:visible tr:has-text('swap_span') td[data-of={mark_of('weak')}]"
    page.evaluate(UNFOLD)
    page.locator(cell).get_by_text("failures").click()
    page.wait_for_function("document.getElementById('pick-condition').value === 'swap_span'")
    first = page.locator("#case").inner_text()
    assert "by weak@0 in battery, episode swap_span_" in first
    assert abs(page.locator("#failures").bounding_box()["y"]) < 150
    page.click("#next")
    second = page.locator("#case").inner_text()
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert page.locator("#case").inner_text() == second != first
    page.go_back()
    page.wait_for_function("document.getElementById('position').textContent.startsWith('1 of 6')")
    assert page.locator("#case").inner_text() == first


def test_a_probe_leads_to_its_row_under_a_header_that_stays_in_view(page):
    page.locator("#verdicts a:visible", has_text="holdout_prim_w1").click()
    page.wait_for_selector("tr:target")
    row, header = page.locator("tr:target"), page.locator("#battery .scores:visible thead th").first
    assert row.inner_text().startswith("holdout_prim_w1")
    assert 0 < header.bounding_box()["y"] < row.bounding_box()["y"] < 200


def test_a_link_into_a_table_that_scrolls_shows_its_header_and_works_twice(page):
    page.set_viewport_size({"width": 400, "height": 600})
    header = page.locator("#battery .scores:visible thead th").first
    for _ in range(2):
        page.locator("#verdicts a:visible", has_text="holdout_prim_w1").click()
        page.wait_for_function("document.querySelector('tr:target').checkVisibility()")
        assert 0 <= header.bounding_box()["y"] < page.locator("tr:target").bounding_box()["y"] < 500
        page.evaluate("document.getElementById('battery').closest('details').open = false")


def test_the_profile_rounds_as_its_sentences_do_and_marks_what_was_trained_on(top, page):
    rows = (r for r in read_csv(top / "determined/tables/profile.csv") if r["model"] == "lstm")
    cell = page.locator(f".profile:visible tr[data-of={mark_of('lstm')}] button").first
    assert cell.inner_text() == f"{float(next(rows)['accuracy']):.0%}".replace("%", "*! ✗")
    assert "lstm (fails " in page.inner_text(".answers:visible")


def test_failures_and_back_follow_the_choice_of_queries(page):
    def count():
        return int(page.locator("#position").inner_text().split()[-1])

    determined = count()
    page.click("#next")
    page.get_by_label("all queries", exact=True).check()
    assert count() > determined
    page.go_back()
    page.wait_for_function("document.querySelector('[value=determined]').checked")
    assert count() == determined
    page.evaluate("location.hash = 'model=lstm&test=battery&condition=nope'")
    page.wait_for_function("document.getElementById('position').textContent.startsWith('No fail')")


def test_on_a_phone_nothing_overflows_figures_can_be_read_and_headers_stay(page):
    page.set_viewport_size({"width": 400, "height": 300})
    page.evaluate(UNFOLD)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    for image in page.locator("img:visible").all():
        assert image.bounding_box()["width"] > 0.7 * image.evaluate("image => image.naturalWidth")
    box = page.locator("#verdicts .scroll:visible")
    assert box.evaluate("box => (box.scrollTop = 100, box.scrollTop)") == 100
    assert box.locator("thead th").first.bounding_box()["y"] == pytest.approx(
        box.bounding_box()["y"], abs=2
    )


def test_the_first_screen_answers_the_title_and_the_navigation_comes_first(page):
    assert "Fails even on the benchmark: lstm" in page.inner_text(".answers:visible")
    picture = page.locator(".profile:visible").bounding_box()
    assert picture["y"] + picture["height"] < 800
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.parentElement.tagName") == "NAV"


def test_another_test_clears_the_condition(page):
    for key, value in (("test", "battery"), ("condition", "swap_span"), ("test", "nesting")):
        page.select_option(f"#pick-{key}", value)
    assert " in nesting, " in page.inner_text("#case")


def test_switching_the_queries_keeps_the_place(page):
    page.evaluate(UNFOLD)
    page.evaluate("document.getElementById('nesting').scrollIntoView(); scrollBy(0, 200)")
    before = page.locator("#nesting").bounding_box()["y"]
    # Playwright's own check() would first scroll to the control.
    choice = page.get_by_label("all queries", exact=True)
    page.mouse.click(*(choice.bounding_box()[axis] + 5 for axis in "xy"))
    assert choice.is_checked()
    assert page.locator("#nesting").bounding_box()["y"] == pytest.approx(before, abs=2)


def test_a_print_is_short_and_has_each_command_once(page):
    assert page.pdf(prefer_css_page_size=True).count(b"/Type /Page\n") <= 4
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 1030, "height": 720})
    assert page.inner_text("#sources").count("mlc-battery --models 'a b'") == 1
    page.evaluate(UNFOLD)
    assert page.evaluate("document.documentElement.scrollWidth") <= 1030
    boxes = page.locator(".scroll:visible")
    assert not boxes.evaluate_all("all => all.some(box => box.scrollHeight > box.clientHeight + 1)")
