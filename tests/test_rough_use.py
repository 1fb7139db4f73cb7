"""Kills, pipes, locales, odd answers and odd labels end well, and mistakes end at once."""

import itertools
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from mlc_lab.scripts.eval.battery import main as battery
from mlc_lab.scripts.generate import main as generate
from mlc_lab.scripts.study import main as study
from mlc_lab.scripts.train import main as train

from mlc_lab import Example, NoAnswer, UserError, experiments
from mlc_lab.base.randomness import stream
from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation import scoring
from mlc_lab.reporting import plots
from mlc_lab.reporting.tables import Table, latex_table
from mlc_lab.tasks.colours.datasets_grammar import Parameters
from mlc_lab.tasks.colours.grammar.grammars import Grammar
from mlc_lab.tasks.colours.sampler import PairDrawer, Wanted

EPISODE = Episode((), (Example(("dax",), ("RED",)),), id="e")
LABELS = ["λόγος Ω", "模型", "Привет", "łąka é"]
# Runs mlc-battery with each line of arguments, and says what took seconds.
REFUSALS = """
import contextlib, io, sys
from mlc_lab.tasks.colours import drawing
from mlc_lab.scripts.eval.battery import main
drawing.training_grammars = None
for line in sys.stdin:
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(SystemExit):
        main(["--out-dir=out", "--models=transformer", *line.split()])
    print(sorted(sys.modules.keys() & {"torch", "matplotlib", "transformers"}), said.getvalue())
"""
MISTAKES = {
    "--probes nope": "no probe",
    "--models nope": "no model",
    "--models text.txt": "no checkpoint",
    "--models nope.py:L": "no file",
    "--models hf:some/model --prompt nope": "no prompt file",
    "--models m@0=lstm m@1=lstm": "the same checkpoint",
    "--training-data nope": "no dataset",
    "--decoder-cap 2": "decoder_cap is 2",
    "--device gpu": "no device",
    "--reference-model nope": "not one of --models",
    "--vocabulary nope.txt": "Cannot read",
    "--episodes 200000": "passes the limit",
    "--query maxlen_input=2 func_count=3": "No pair can have",
    "--models lstm --reference-model=lstm --out-dir text.txt": "is a file",
    "--out-dir used --seed 1": "seed 0, not 1",
    "--out-dir used --models nearest=lstm": "other weights",
    "--out-dir used --probes identity": "would be missing",
    "--out-dir used --query nquery=3": "was 10 and is now 3",
    "--out-dir used": "exclude was 'none'",
}


class Says:
    def __init__(self, replies):
        self.answer = lambda support, queries: replies


def command(name, *arguments):
    return [sys.executable, "-m", f"mlc_lab.scripts.{name}", *arguments]


def test_an_endless_answer_is_capped_and_endless_answers_are_refused():
    for token in ("RED", ""):
        ((prediction,),) = scoring.score(Says([itertools.repeat(token)]), [EPISODE], cap=1)
        assert (prediction.correct, prediction.answer.status) == (False, "capped")
    with pytest.raises(UserError, match="each of the 1 queries, but returned more"):
        scoring.score(Says(itertools.repeat(("RED",))), [EPISODE], cap=1)
    with pytest.raises(UserError, match="raised ZeroDivisionError"):
        scoring.score(Says([(1 / 0 for _ in "a")]), [EPISODE], cap=1)


def test_half_a_character_is_a_wrong_answer():
    Path("e.txt").write_text("*QUERY*\nIN: dax OUT: RED\nIN: lug OUT: RED")
    learner = Says([("\ud83d",), NoAnswer("\ud83d")])
    rows = experiments.validation([learner], "out", data="e.txt").table()
    found = [(row["prediction"], row["status"], row["correct"]) for row in rows]
    assert found == [(r"\ud83d", "ok", "0"), ("", r"\ud83d", "0")]


def test_without_exclusion_no_training_data_is_needed():
    drawing = experiments.Drawing(exclude="none", training_data=())
    result = experiments.battery(["oracle"], "out", probes="identity", episodes=1, drawing=drawing)
    assert result.summaries[0].accuracy == 1
    assert "rules_like_it_in_training" not in result.run["settings"]["identity"]


@pytest.mark.parametrize("item", ["hf:some/model", "oracle", "lsmt"])
def test_only_checkpoints_are_advised_for_training_further(refusal, item):
    for main, more in ((train, []), (study, ["transfer", "--quick", "--out-dir=out"])):
        message = refusal(main, *more, "--init-from", item)
        assert "only a checkpoint can be trained further" in message
        assert "lstm, " in message
        assert [own for own in ("hf:MODEL", "file.py", "nearest") if own in message] == []


def test_a_study_advises_only_its_own_flags(root, refusal):
    shutil.copytree(root / "tests/formats/1.0.0", ".", dirs_exist_ok=True)
    run = Path("study/runs/own/plain/seed_0")
    (run / "outcome.json").rename(run / "net.pt")
    arguments = ["tiny_study.json", "--train=pairs.csv", "--test=pairs.csv", "--out-dir=study"]
    message = refusal(study, *arguments)
    assert "net.pt exists" in message
    assert message.endswith("start it in another --out-dir.\n")
    assert "--fn_out_model" not in message


@pytest.mark.slow
def test_long_queries_are_drawn_without_keeping_the_rejected_outputs():
    rules = ["dax -> RED", "lug -> BLUE", "x1 kiki x2 -> [x1] [x2] [x1]", "u1 x1 -> [u1] [x1]"]
    drawer = PairDrawer(stream(0), Grammar.from_rules(rules))
    wanted = Wanted(Parameters(minlen_input=60, maxlen_input=60, maxlen_output=200))
    tracemalloc.start()
    try:
        pairs = drawer.take(wanted, 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert pairs == []
    assert peak < 10 * 2**20


def test_latex_spells_greek_and_leaves_other_scripts_to_the_font():
    definition, *_, header, _, _, _ = latex_table(Table("", "", LABELS[:2], [])).splitlines()[1:]
    assert definition.startswith(r"\providecommand{\mlcchar}")
    assert header == (
        r"$\lambda$$\acute{\mathrm{o}}$$\gamma$$\mathrm{o}$$\varsigma$ $\Omega$ & "
        r"\mlcchar{6A21}{模}\mlcchar{578B}{型} \\"
    )


@pytest.mark.slow
def test_pdflatex_takes_a_table_in_any_script():
    if not shutil.which("pdflatex"):
        pytest.skip("This needs pdflatex on the PATH.")
    rows = [[chr(code), "1"] for code in (*range(0xA0, 0x190), *range(0x380, 0x3D0))]
    Path("table.tex").write_text(latex_table(Table("", "", [" ".join(LABELS), ""], rows)))
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, check=True)
    assert b"Missing character" not in Path("paper.log").read_bytes()


def test_a_character_that_no_font_has_is_drawn_as_its_code_point(monkeypatch):
    def drawn(label, kind):
        figure = Figure(figsize=(2, 1))
        axes = figure.subplots()
        axes.set_title(label)
        axes.set_yticks([0], [label])
        with warnings.catch_warnings(action="error"):
            return [plots.render(figure, own) for own in ("png", kind)][1]

    monkeypatch.setattr(
        fontManager, "ttflist", [f for f in fontManager.ttflist if "DejaVu" in f.name]
    )
    plots._font_with.cache_clear()
    assert drawn("λ模", "png") == drawn("λ[U+6A21]", "png")
    assert drawn("λ模", "svg").decode().count(">λ模<") == 2


@pytest.mark.slow
def test_a_battery_refuses_before_it_loads_torch_or_the_training_grammars(small_dataset):
    Path("text.txt").write_text("no weights")
    first = ["--probes=swap_span", "--episodes=2", f"--training-data={small_dataset}"]
    battery([*first, "--exclude=none", "--models=nearest", "--out-dir=used"])
    printed = subprocess.run(
        [sys.executable, "-c", REFUSALS],
        input="\n".join(MISTAKES),
        capture_output=True,
        text=True,
        check=True,
    )
    for line, part in zip(printed.stdout.split("\n\n")[:-1], MISTAKES.values(), strict=True):
        assert line.startswith("[] mlc-battery: error: ")
        assert part in line


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "eval.battery --list",
        "eval.battery --preview --exclude none --probes identity --episodes 20",
        "eval.battery --help",
        "generate --data_dir d --nsamp_train 1 --nsamp_val 1",
    ],
)
def test_a_closed_pipe_ends_a_command_in_silence(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    done = subprocess.run(
        command(*arguments.split()), stdout=writer, stderr=subprocess.PIPE, env=environment
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_an_ascii_locale_takes_any_label_and_path_once_it_is_given_what_it_asks_for():
    Path("é.txt").write_text("*QUERY*\nIN: λ OUT: RED")
    arguments = ["validation", "--validation=é.txt", "--models", "模型=oracle", "--out-dir=où"]

    def run(**locale):
        locale |= {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": "ascii"}
        line = command("eval.score", *arguments)
        return subprocess.run(line, env=os.environ | locale, capture_output=True)

    refused = run(PYTHONUTF8="0")
    assert refused.returncode == 2
    assert b"PYTHONUTF8=1" in refused.stderr
    done = run(PYTHONUTF8="1")
    assert (done.returncode, done.stderr) == (0, b"")
    (row,) = experiments.Result("où").table()
    assert (row["model"], row["episode"], row["input"]) == ("模型", "é", "λ")


@pytest.mark.slow
def test_workers_end_with_a_killed_generation_and_the_rerun_works():
    arguments = ["--data_dir=d", "--nsamp_val=1", "--workers=2"]
    with subprocess.Popen(command("generate", *arguments), stderr=subprocess.PIPE) as process:
        while process.poll() is None and not Path("d/.train.partial/000002.txt").exists():
            time.sleep(0.05)
        process.kill()
        # The workers hold the pipe too, so this returns only once they have ended.
        process.communicate(timeout=60)
    generate([*arguments, "--nsamp_train=3"])
    assert len(list(Path("d/train").iterdir())) == 3
