import gc
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from mlc_lab.scripts.ask import main as ask
from mlc_lab.scripts.eval.score import main as score

import mlc_lab
from mlc_lab import Episode, NoAnswer, UserError, experiments
from mlc_lab.evaluation.identity import why_not_seeds
from mlc_lab.reporting.contents import gather
from mlc_lab.training.plan import make_plan

SUPPORT = {"dax": "RED", "lug": "BLUE", "dax fep": "RED RED RED"}


class Reverser:
    def answer(self, support, queries):
        return [query[::-1] if len(query) < 4 else () for query in queries]


def reversals(count=2):
    return [
        Episode.from_pairs(
            {"a b": "b a"},
            [(words, words[::-1])],
            f"length {length}",
            id=f"{number:03}",
            tags=[{"first": words[0], "correct": "no"}],
        )
        for length in (2, 4)
        for number in range(count)
        for words in [[f"w{number}", *"abc"][:length]]
    ]


def test_importing_the_package_loads_no_heavy_library():
    code = "import mlc_lab, sys; mlc_lab.evaluate, mlc_lab.report; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"torch", "pandas", "matplotlib"}.isdisjoint(loaded.stdout.split())


def test_a_learner_is_asked_in_plain_text(caplog):
    ideal, net = mlc_lab.load("ideal"), mlc_lab.load("lstm")
    assert ideal.ask(SUPPORT, "lug fep") == "BLUE BLUE BLUE"
    assert ideal.ask([*SUPPORT.items()], ["lug", "lug dax"]) == ["BLUE", "BLUE RED"]
    assert not caplog.text
    assert isinstance(ideal.ask(SUPPORT, "zup"), str | NoAnswer)
    assert "lacks 'zup'" in caplog.text
    with pytest.raises(UserError, match="does not know the word 'xyz'"):
        net.ask(SUPPORT, "xyz")
    with pytest.raises(UserError, match="only whole episodes"):
        mlc_lab.load("oracle").ask(SUPPORT, "lug")


@pytest.mark.parametrize(
    "saved",
    [None, "# mine\r\ndax → RED\r\nlug->BLUE\r\nIN: dax fep OUT: RED RED RED\r\n"],
)
def test_mlc_ask_takes_lines_or_a_file_of_them(capsys, saved):
    support = "; ".join(map(" -> ".join, SUPPORT.items()))
    if saved:
        Path(support := "support.txt").write_text(saved, encoding="utf-8-sig")
    ask(["--models", "ideal", "nearest", "--support", support, "lug fep"])
    assert [line.split()[2:] for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["ideal", "BLUE", "BLUE", "BLUE"],
        ["nearest", "BLUE"],
    ]


def test_mlc_ask_takes_an_episodes_own_queries_and_names_mistakes(root, capsys, refusal):
    episode = min((root / "datasets/data_algebraic/val").iterdir())
    ask(["--models", "nearest", "--support", str(episode)])
    assert len(capsys.readouterr().out.splitlines()) == 11
    assert "no file mine.txt" in refusal(ask, "--models=ideal", "--support=mine.txt", "dax")
    assert "line 2" in refusal(ask, "--models=ideal", "--support=dax -> RED; lug", "dax")
    assert "give a query" in refusal(ask, "--models=ideal", "--support=dax -> RED")


def test_sample_gives_what_the_commands_ask_and_takes_parameters(drawing):
    probed = mlc_lab.sample(2, probe="keep_left", drawing=drawing)
    assert probed == experiments.sample_probe("keep_left", 2, drawing=drawing)
    assert {episode.condition for episode in probed} == {"keep_left"}
    small = mlc_lab.sample(3, nrules=2, drawing=drawing)
    assert {(len(e.grammar.operators), e.condition) for e in small} == {(2, "nrules=2")}
    one, other = (mlc_lab.sample(seed=seed, drawing=drawing)[0] for seed in (0, 1))
    assert one.grammar != other.grammar
    assert one._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="Did you mean 'nrules'"):
        mlc_lab.sample(n_rules=2)


def test_tables_have_real_types_and_a_loaded_network_keeps_its_identity(validation):
    net = mlc_lab.load("lstm")
    result = mlc_lab.evaluate([net, "nearest"], validation[:3])
    table, summary = result.predictions, result.summary.set_index("model")
    assert table.correct.dtype == bool
    assert table.correct.sum() == sum(row["correct"] == "1" for row in result.table()) > 0
    assert table.groupby("model").correct.mean().to_dict() == pytest.approx(
        summary.accuracy.to_dict(), abs=1e-4
    )
    assert (table.episode[0], table.nesting.max() + 0 > 1) == (validation[0].id, True)
    assert table[table.correct].error_type.isna().all()
    assert summary.trained_on.isna().to_dict() == {"lstm": False, "nearest": True}
    by_name = mlc_lab.evaluate("lstm", limit=3, out_dir="out")
    assert result.run["models"]["lstm"]["identity"] == by_name.run["models"]["lstm"]["identity"]
    pd.testing.assert_frame_equal(mlc_lab.Result("out").predictions, table[table.model == "lstm"])
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    folder = result.path
    del result
    gc.collect()
    assert not folder.exists()


def test_own_episodes_keep_their_conditions_and_tags_and_get_verdicts():
    result = mlc_lab.evaluate([Reverser()], reversals(40), out_dir="out")
    assert result.summary.set_index("condition").accuracy.to_dict() == {
        "length 2": 1,
        "length 4": 0,
    }
    first = result.predictions.iloc[0]
    assert (first.episode, first["first"], first.tag_correct) == ("000", "w0", "no")
    assert first.correct
    assert result.predictions.determined.isna().all()
    assert result.predictions.prediction.iloc[-1] == ""
    page = mlc_lab.report([result], "report").page.read_text()
    verdicts = pd.read_csv("report/tables/verdicts.csv")
    own = verdicts[verdicts.model == "Reverser"]
    assert [*own.verdict, *{*own.judged_on}] == ["holds", "fails", "all"]
    assert own["drop"].isna().all()
    assert "ideal_open" not in {*verdicts.model}
    assert "judged on all 40 queries" in page
    assert "training distribution" not in page
    score(["validation", "--validation=out", "--models=nearest", "--episodes=3", "--out-dir=few"])
    assert [*mlc_lab.Result("few").summary.episodes] == [3, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "is empty"),
        (lambda: [{"support": []}], "Item 1 of the episodes is {"),
        (lambda: reversals() * 2, "2 episodes named '000'"),
        (lambda: [Episode.from_pairs({}, ["ab"])], "Give an input and an output"),
        (lambda: [Episode.from_pairs({}, {"a": 1})], "1 is no text"),
        (lambda: [Episode.from_pairs({}, {"a": ""})], "output is empty"),
        (lambda: [Episode.from_pairs({"a": "A"}, {})], "needs a query"),
        (lambda: [Episode.from_pairs({}, {"a": "A"}, "x\ny")], "cannot name a condition"),
    ],
)
def test_bad_episodes_are_named(make, message):
    with pytest.raises(UserError, match=re.escape(message)):
        mlc_lab.evaluate([Reverser()], make(), out_dir="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "option",
    [{"seed": 1.0}, {"seed": None}, {"language": {"dry_run": True}}, {"decoder_cap": 20.5}],
    ids=str,
)
def test_an_option_of_the_wrong_type_is_named(option):
    with pytest.raises(UserError, match=f"^{min(option)} is "):
        mlc_lab.evaluate(["nearest"], limit=1, **option)


def test_a_device_may_be_torchs_own_and_none_is_refused():
    result = mlc_lab.evaluate(["lstm"], limit=1, device=torch.device("cpu"))
    assert result.run["models"]["lstm"]["device"] == "cpu"
    with pytest.raises(UserError, match="no device 'None'"):
        mlc_lab.load("lstm", device=None)


def test_a_seed_that_only_looks_whole_never_gives_other_episodes():
    with pytest.raises(UserError, match=r"seed is 1\.0"):
        mlc_lab.sample(seed=1.0)


def test_an_empty_list_of_changes_is_refused():
    with pytest.raises(UserError, match="list of changes is empty"):
        experiments.consistency(["nearest"], "out", limit=1, changes=[])


@pytest.mark.slow
def test_a_table_of_pairs_is_scored_by_its_cases():
    Path("pairs.tsv").write_text("a b\tb a\tshort\nb c\tc b\tshort\na b c d\td c b a\tlong\n")
    summary = mlc_lab.evaluate([Reverser()], "pairs.tsv").summary
    assert summary[["condition", "episodes", "accuracy"]].to_numpy().tolist() == [
        ["short", 2, 1],
        ["long", 1, 0],
    ]
    Path("mixed.json").write_text('{"mixture": [{"data_dir": "pairs.tsv", "weight": 1}]}')
    for data in ({"data_dir": "pairs.tsv"}, {"dataset_config_file": "mixed.json"}):
        assert not make_plan(model_name="mlc_lstm", **data).train.rename
    recipe = {"train_config_file": "train_config_pairs.json", "max_steps": 1}
    checkpoint = mlc_lab.train("mlc_lstm", out_dir="out", data="pairs.tsv", **recipe)
    assert len(mlc_lab.evaluate([checkpoint], "pairs.tsv").predictions) == 3


def test_checkpoints_that_differ_in_a_setting_left_at_its_default_are_not_seeds():
    def record(seed, **settings):
        identity, training = {"sha256": seed}, {"seed": seed}
        return {"checkpoint": "", "identity": identity, "training": training} | {
            "model_config": {"width": 8, **settings}
        }

    assert why_not_seeds(record(0), record(1)) is None
    assert why_not_seeds(record(0), record(1, input_feeding=True)) == "differ in model_config"


@pytest.mark.slow
def test_the_python_page_runs_as_written(root, capsys):
    blocks = re.findall(
        r"```python\n(.*?)```", (root / "docs/guides/python.md").read_text(), re.DOTALL
    )
    names = {}
    exec("\n".join(blocks), names)
    assert capsys.readouterr().out.startswith("BLUE BLUE BLUE\n")
    assert [*names["mine"].summary.accuracy] == [1, 1]
    assert Path("results_new/from_python/index.html").exists()


def test_a_loaded_control_is_that_of_the_task_unless_it_was_loaded_for_another():
    for folder, outputs in (("one", "XYZ"), ("two", "ZXY")):
        Path(folder).mkdir()
        words = dict(zip("abc", outputs, strict=True))
        pairs = [f"{w} twice,{t} {t}" for w, t in words.items()]
        train = ["input,output", *map(",".join, words.items()), *pairs[:2]]
        Path(folder, "train.csv").write_text("\n".join(train))
        Path(folder, "test.csv").write_text(f"input,output\n{pairs[2]}")

    def accuracy(model):
        return mlc_lab.evaluate([model], task="./one").summaries[0].accuracy

    assert accuracy(mlc_lab.load("induced", task="./two")) == 0
    assert accuracy(mlc_lab.load("induced")) == accuracy("induced") == 1


def test_the_controls_that_a_report_adds_are_scored_by_each_querys_own_case():
    support, queries = [("a", "X"), ("b", "Y")], [("a b", "X Y"), ("b a", "X X")]
    tags = [{"case": "easy"}, {"case": "hard"}]
    result = mlc_lab.evaluate(["nearest"], [mlc_lab.Episode(support, queries, tags=tags)])
    (chapter,) = gather([result], 0.9, 0).chapters
    (cases,) = (table.data for table in chapter.tables if table.name == "cases")
    own = {row["case"]: row["accuracy"] for row in cases if row["model"] == "word_by_word"}
    assert own == {"easy": 1, "hard": 0, "(all)": 0.5}
