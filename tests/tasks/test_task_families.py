import json
import pickle
import random
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import TINY_MODELS, TINY_RECIPE
from mlc_lab.scripts.eval.battery import main as battery
from mlc_lab.scripts.eval.report import main as report
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.eval.sweep import main as sweep
from mlc_lab.scripts.generate import main as generate
from mlc_lab.scripts.study import main as study
from mlc_lab.scripts.train import main as train

import mlc_lab
from mlc_lab import Episode, Result, UserError, experiments
from mlc_lab.evaluation.identity import mark
from mlc_lab.evaluation.tables import read_csv
from mlc_lab.models.checkpoints import read_checkpoint
from mlc_lab.reporting.contents import gather
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.mixtures import ORDINARY
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import load_corpus
from mlc_lab.training.stream import EpisodeStream

CIPHER = "cipher.py:Cipher"


@pytest.fixture
def page(root):
    text = (root / "docs/guides/bring-a-task.md").read_text()
    Path("cipher.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    return text


class Reversal:
    def sample(self, rng, length=3):
        words = rng.sample("abcdefgh", length)
        return Episode.from_pairs({"x y": "y x"}, [(words, words[::-1])])


class Reverser:
    def answer(self, support, queries):
        return [query[::-1] for query in queries]


def reversal(**members):
    return type("Mine", (Reversal,), members)()


@pytest.mark.parametrize(
    "steps", [pytest.param(2, marks=pytest.mark.slow), pytest.param(300, marks=pytest.mark.release)]
)
def test_the_manuals_task_is_trained_on_swept_probed_and_reported(page, steps):
    assert len(Path("cipher.py").read_text().splitlines()) < 60
    mains = {"mlc-sweep": sweep, "mlc-train": train, "mlc-report": report}
    for line in re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        name, *arguments = shlex.split(line.replace("steps 300", f"steps {steps}"))[2:]
        mains[name](arguments)
    rows = read_csv(Path("results_new/cipher/tables/verdicts.csv"))
    found = {(row["condition"], row["model"]): row for row in rows}
    conditions = ["validation", "doubled", "2", "4", "8"]
    assert found.keys() == {(c, model) for c in conditions for model in ("net", "ideal")}
    assert {found[c, "ideal"]["verdict"] for c in conditions} == {"holds"}
    marks = [found[c, "net"]["trained_on"] for c in conditions]
    assert marks == ["yes", "unknown", "no", "yes", "no"]
    # Guessing gets one query in 4,096.
    assert (float(found["validation", "net"]["determined_score"]) > 0.5) == (steps == 300)


def test_a_bare_task_gets_verdicts_on_all_queries_and_no_control():
    result = mlc_lab.evaluate([Reverser()], task=Reversal(), out_dir="out")
    assert result.summary[["episodes", "accuracy"]].to_numpy().tolist() == [[200, 1]]
    assert "of the 200 episodes differ" in result.caveats()["Reverser"][0]
    mlc_lab.report([result], "report")
    (row,) = read_csv(Path("report/tables/verdicts.csv"))
    assert (row["model"], row["verdict"], row["judged_on"]) == ("Reverser", "holds", "all")
    with pytest.raises(UserError, match="Reversal has no control 'ideal'"):
        mlc_lab.evaluate(["ideal"], task=Reversal())


def test_what_a_task_adds_becomes_typed_columns_and_kinds_of_error():
    task = reversal(
        measures=lambda _, episode, query: {"nesting": 1, "half": 0.5, "first": query.input[0]},
        determined=lambda _, episode, query: "a" in query.input,
        error_type=lambda _, episode, query, answer: "unturned" if answer == query.input else None,
        shortcuts={"same": type("Same", (), {"answer": lambda _, support, queries: queries})()},
    )
    result = mlc_lab.evaluate(["shortcut-same"], task=task, limit=30)
    table = result.predictions
    assert (table.nesting.sum(), table.half.sum()) == (30, 15)
    assert [*table["first"]] == [text[0] for text in table.input]
    assert [*table.determined] == ["a" in text for text in table.input]
    assert result.table("errors.csv")[0]["unturned"] == "30"


def constant(_, rng):
    return Episode.from_pairs({"a": "b"}, {"c": "d"})


def unseeded(_, rng):
    return Reversal().sample(random.Random())


def leaking(_, rng):
    word = rng.choice("abcdefgh")
    return Episode.from_pairs({"a": "x"}, {word: "y"})


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"sample": lambda _, rng: 1 / 0},
            r"Mine.sample\(rng\), for the episode trial_1, raised Z",
        ),
        ({"sample": lambda _, rng: [1]}, r"episode trial_1, gave \[1\]. Return Episode"),
        ({"sample": constant}, "ignores its rng"),
        ({"sample": unseeded}, "two different episodes from the same rng"),
        ({"sample": leaking}, r"episode trial_\d+, put the query 'a' into its support"),
        ({"sample": lambda _, rng, size: None}, "a default for each other parameter"),
        (
            {"sample": lambda _, rng: replace(constant(_, rng), condition="a")},
            "gave it a condition",
        ),
        ({"training_ranges": {"length": (4, 2)}}, "runs backwards"),
        ({"sample": None}, "has no method sample"),
        ({"sweeps": {"lenght": [2]}}, "no parameter 'lenght'. Did you mean 'length'"),
        ({"sweeps": {"length": []}}, "sweeps.length"),
        ({"probes": {"long": {"size": 9}}}, "no parameter 'size'"),
        ({"ideal": Reverser}, "Its ideal must be an object with answer"),
        ({"determined": lambda *_: "no"}, "episode validation_0001, gave 'no'"),
        ({"measures": lambda *_: 3}, "measures, on Mine's episode validation_0001, gave 3"),
        ({"measures": lambda *_: {"correct": 1}}, "'correct' has the name of a column"),
        ({"measures": lambda *_: {"nesting": 0.5}}, "whole numbers for 'nesting'"),
        ({"steps": lambda *_: ["x"]}, r"a list of \(depth, input, output\)"),
    ],
)
def test_a_faulty_task_is_named_and_nothing_is_scored(members, message):
    with pytest.raises(UserError, match=message):
        mlc_lab.evaluate([Reverser()], task=reversal(**members), limit=2, out_dir="out")
    assert not Path("out/run.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep nestng", "Did you mean 'nesting'"),
        ("--sweep nesting --params lenght=3", "Did you mean 'length'"),
        ("--sweep nesting --params nesting=3", "would mislabel"),
        ("--sweep nesting --params length=40", "length is 40"),
        ("--sweep nesting --query nquery=3", "'query' is for the colours"),
        ("--sweep nesting --exclude none", "--exclude"),
        ("--sweep nesting --max-len 3", "--max-len is for the colours"),
        ("--sweep nesting --vocabulary fresh", "Drop --vocabulary"),
        ("--task edit", "Did you mean 'edits'"),
    ],
)
def test_no_flag_is_passed_over(refusal, flags, message):
    assert message in refusal(sweep, "--task=edits", "--preview", *flags.split())


def test_values_come_as_people_write_them(caplog, capsys):
    task = reversal(
        sweeps={"length": np.arange(2, 4)},
        measures=lambda *_: {"ways": 10**20},
        is_determined=lambda *_: True,
    )
    table = mlc_lab.evaluate([Reverser()], mlc_lab.sample(task=task, sweep="length")).predictions
    assert ([*table.input_length], [*table.ways]) == ([2, 3], [1e20, 1e20])
    assert "'is_determined' has no effect. Did you mean 'determined'?" in caplog.text
    assert Episode.from_pairs([], {"a": "b"}, notes={"ka": 3}).notes == ("ka: 3",)
    sweep(["--task=edits", "--sweep=length", "--preview", "--params", "new_pair=True"])
    queries = re.findall(r"\*QUERY\*\n(.*?)\n\n", capsys.readouterr().out, re.DOTALL)
    assert {len(re.findall("[a-z]+", line)) for own in queries for line in own.split("\n")} == {2}


def test_episodes_are_never_judged_by_another_tasks_ideal_learner(refusal):
    episodes = mlc_lab.sample(2, task="edits")
    assert mlc_lab.evaluate(["ideal"], episodes).summary.determined_accuracy.tolist() == [1]
    with pytest.raises(UserError, match="of the task edits, and not of Reversal"):
        mlc_lab.evaluate([Reverser()], episodes, task=Reversal())
    with pytest.raises(UserError, match="of Reversal and of edits"):
        mlc_lab.evaluate([Reverser()], episodes + mlc_lab.sample(task=Reversal()))
    generate(["--task=edits", "--data_dir=made", "--nsamp_train=2", "--nsamp_val=2"])
    for data in ("made", "made/val"):
        flags = ["--validation", data, "--models=ideal", "--out-dir=out"]
        assert "Name theirs with --task" in refusal(score, "validation", *flags)


@pytest.mark.slow
def test_a_network_of_a_task_says_only_what_is_true_of_its_training():
    def trained(folder, **options):
        return mlc_lab.train("mlc_relational", out_dir=folder, max_steps=1, **options)

    path = trained("whole", task=Reversal())
    assert read_checkpoint(path).caveats() == ["its training was stopped early"]
    with pytest.raises(UserError, match="It trained on the task Reversal"):
        mlc_lab.evaluate([path], limit=1)
    edited = type("Reversal", (), {"sample": lambda _, rng: Reversal().sample(rng, 4)})
    with pytest.raises(UserError, match="the task's code"):
        trained("whole", task=edited(), resume=True)
    path = trained("listed", data=mlc_lab.sample(5, task=Reversal()))
    assert not read_checkpoint(path).training["train_config"]["rename"]


def test_a_figure_shades_no_cell_outside_the_range_and_draws_tokens_as_they_are():
    task = reversal(
        sample=lambda _, rng, noise=0: Reversal().sample(rng),
        sweeps={"noise": [0, 0.25, 0.5]},
        training_ranges={"noise": (0, 0)},
    )
    result = experiments.sweep([Reverser()], "out", name="noise", episodes=1, task=task)
    (shade,) = result.plot().axes[0].patches
    assert shade.get_x() < 0 < shade.get_x() + shade.get_width() < 0.25
    for output, texts in (("7 0", {"7", "0"}), ("LEFT JUMP", {"Key", "LEFT", "JUMP"})):
        figure = experiments.episode_figure(Episode.from_pairs([], {"a": output}))
        assert texts <= {text.get_text() for text in figure.axes[0].texts}


def test_an_edited_task_is_another_task(page, refusal):
    flags = ["--task", CIPHER, "--models", "ideal", "--episodes", "2", "--out-dir", "out"]
    battery(flags)
    task = load_task(CIPHER)
    assert pickle.loads(pickle.dumps(task)).record == task.record
    trained = [task.ordinary().record()]
    assert mark(trained, load_task(CIPHER).ordinary().record(), []) == "yes"
    Path("cipher.py").write_text(Path("cipher.py").read_text().replace("unseen", "not_seen"))
    assert "other code for this one" in refusal(battery, *flags)
    assert mark(trained, load_task(CIPHER).ordinary().record(), []) == "unknown"


def test_training_gets_a_tasks_episodes_unchanged_and_never_those_of_a_test():
    edits, config = load_task("edits"), TrainConfig(**TINY_RECIPE)
    generate(["--task=edits", "--data_dir=made", "--nsamp_train=40", "--nsamp_val=3"])
    tested = {e.support for e in mlc_lab.evaluate(["nearest"], task=edits).episodes()["validation"]}
    for corpus in (
        load_corpus(DatasetConfig(mixture=[*ORDINARY]), config, family=edits),
        load_corpus(DatasetConfig(data_dir="made"), config),
    ):
        stream = EpisodeStream(corpus, config, "algebraic", seed=0)
        episodes = [episode for step in range(5) for episode in stream.batch(step)]
        assert not {frozenset(e.support) for e in episodes} & set(map(frozenset, tested))
        assert all(all(edits.determined(e)[i] is not None for i in range(10)) for e in episodes)
    score(["validation", "--task=edits", "--validation=made", "--models=ideal", "--out-dir=out"])
    assert Result("out").summary.determined_accuracy.tolist() == [1]


@pytest.mark.slow
def test_two_tasks_in_one_report_keep_their_own_controls_and_baselines(
    packed,
):
    models = {"mine": Reverser()}
    suite = experiments.suite(models, "edits", episodes=2, task="edits")
    other = reversal(sweeps={"length": [2, 4]}, determined=lambda *_: True)
    mlc_lab.report([*suite, *experiments.suite(models, "other", episodes=2, task=other)], "report")
    rows = list(read_csv(Path("report/tables/verdicts.csv")))
    assert {r["model"] for r in rows if r["experiment"] == "edits: length"} == {
        *("mine", "ideal", "shortcut-copy")
    }
    own = [(r["model"], r["drop"]) for r in rows if r["experiment"] == "Mine: length"]
    assert own == [("mine", "0.0")] * 2
    assert packed("report/index.html")["cases"][0]["parse"][0][0] == 0


@pytest.mark.slow
def test_a_study_of_a_task_is_reported_with_its_seeds_pooled(page):
    arm = {"model_name": "mlc_relational", "model": TINY_MODELS["mlc_relational"] | {"dropout": 0}}
    config = {
        **{"kind": "episodes", "arms": {"small": arm}, "seeds": [0, 1], "episodes": 3},
        "for_all": {"epochs": 1, "episodes_per_epoch": 8, "batch_size": 4, "held_out_episodes": 2},
        "tests": [{"default": True}, {"sweep": "length", "values": [2]}, {"probe": "doubled"}],
    }
    Path("mine.json").write_text(json.dumps(config))
    study(["mine.json", "--task", CIPHER, "--out-dir", "study"])
    report(["study", "--out-dir", "report"])
    rows = {row["condition"]: row for row in read_csv(Path("report/tables/verdicts.csv"))}
    assert [(r["model"], r["seeds"]) for r in rows.values()] == [("small", "2")] * 3
    assert [row["trained_on"] for row in rows.values()] == ["yes", "no", "unknown"]
    for mean in read_csv(Path("study/summary.csv")):
        shown = float(rows[mean["split"]]["determined_score"])
        assert float(mean["mean"]) == pytest.approx(shown, abs=1e-4)


class FirstPairOnly:
    """Decodes by the first pair of its support alone."""

    def answer(self, support, queries):
        key = dict(zip(*support[0], strict=True))
        return [[key.get(letter, "A") for letter in query] for query in queries]


def test_consistency_makes_the_changes_that_apply_to_the_manuals_task(page):
    models = {"ideal": "ideal", "first": FirstPairOnly()}
    result = experiments.consistency(models, "out", task=CIPHER, limit=8)
    found = {(s.model, s.condition): s for s in result.summaries}
    assert {condition for _, condition in found} == {"original", "reorder", "remove"}
    assert found["ideal", "reorder"].consistency == found["ideal", "remove"].accuracy == 1
    assert found["first", "reorder"].consistency < 0.5
    assert len(gather([result], 0.9, 0).chapters[0].tests) == 3
    with pytest.raises(UserError, match="Cipher has no change 'rename'"):
        experiments.consistency(["ideal"], "other", task=CIPHER, changes="rename")


def test_consistency_asks_the_episodes_of_validation_on_edits():
    score(
        [
            "consistency",
            "--task",
            "edits",
            "--models",
            "ideal",
            "--episodes",
            "3",
            "--out-dir",
            "out",
        ]
    )
    result, asked = Result("out"), mlc_lab.evaluate(["ideal"], task="edits", limit=3).episodes()
    assert [e.task for e in result.episodes()["original"]] == [e.task for e in asked["validation"]]
    assert {s.consistency for s in result.summaries} == {None, 1}


def test_inspection_traces_answers_by_the_tasks_own_ideal_learner(page):
    result = experiments.inspect(["ideal"], "out", task=CIPHER, episodes=6, cells=["length=2"])
    answers = result.frame("attribute_answers.csv")
    assert {*answers["condition"]} == {"validation", "length=2"}
    solved = answers[answers["correct"] == 1]
    assert (solved["ideal_needs"] != "").any()
    assert [*solved["rests_on"]] == [*solved["ideal_needs"]]


@pytest.mark.slow
def test_inspection_runs_on_edits():
    result = experiments.inspect(["relational_edits"], "out", task="edits", episodes=4, queries=2)
    assert {*result.frame("findings.csv")["analysis"]} >= {"decode", "patch", "ablate"}
    assert len(result.frame("attribute_answers.csv")) == 8
    changed = experiments.consistency(["relational_edits"], "changed", task="edits", limit=2)
    assert result.summaries[0].trained_on == changed.summaries[0].trained_on == "yes"
    assert "does not apply" not in mlc_lab.report([result], "report").page.read_text()
