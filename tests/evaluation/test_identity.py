"""Whatever decides an answer is part of its identity, and only like is pooled with like."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from mlc_lab.scripts.eval.report import main as report
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.study import main as study
from mlc_lab.scripts.train import main as train

from mlc_lab import Episode, UserError, evaluate, experiments
from mlc_lab.base import atomic
from mlc_lab.evaluation import intervals
from mlc_lab.evaluation import runner as evaluation
from mlc_lab.evaluation.results import FINDINGS, table_of
from mlc_lab.evaluation.tables import read_csv
from mlc_lab.experiments import Result
from mlc_lab.models.checkpoints import read_checkpoint, write_checkpoint
from mlc_lab.reporting import figures, page, plots
from mlc_lab.reporting.contents import gather
from mlc_lab.reporting.sections import Labels
from mlc_lab.tasks.datasets import DatasetPlan, generate_dataset
from mlc_lab.tasks.shortcuts import Nearest

# Episode n has the one query `wn`. The learner is right on as many as its data file says.
LEARNER = """
from pathlib import Path

class L:
    {extra}
    def __init__(self):
        self.right = int(Path("data.txt").read_text())

    def answer(self, support, queries):
        number = int(queries[0][0][1:])
        if number == 21 and Path("stop").exists():
            Path("stop").unlink()
            raise KeyboardInterrupt
        return [("RED" if number <= self.right else "BLUE",)]
"""
BY_ITS_CORE = """
class L:
    def answer(self, support, queries):
        {statement}
        return [(core.COLOUR,)]
"""


@pytest.fixture(autouse=True)
def forty_episodes(empty_working_directory, monkeypatch):
    Path("val").mkdir()
    for number in range(1, 41):
        Path(f"val/{number:02}.txt").write_text(f"*QUERY*\nIN: w{number} OUT: RED\n")
    Path("L.py").write_text(LEARNER.format(extra=""))
    # Pictures and precise intervals would take most of the time.
    for module in (plots, page):
        monkeypatch.setattr(
            module,
            "render_all",
            lambda _, kinds: dict.fromkeys(kinds, os.urandom(4).hex().encode()),
        )
    monkeypatch.setattr(page, "profile_figure", lambda profile: dict)
    for module in (figures, page):
        monkeypatch.setattr(module, "experiment_figure", lambda *scores: dict)
    monkeypatch.setattr(intervals, "_DRAWS_FOR_A_COMPARISON", 200)
    monkeypatch.setattr(intervals, "_MOST_DRAWS", 2000)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mypkg", "core")]:
        del sys.modules[name]


@pytest.fixture
def release(root):
    shutil.copytree(root / "tests/formats/1.0.0", ".", dirs_exist_ok=True)


def run(folder="out", right=None, models=("L.py:L",), data="val", **options):
    if right is not None:
        Path("data.txt").write_text(str(right))
    return experiments.validation(list(models), folder, data=data, **options)


def accuracy(*arguments, **options):
    return run(*arguments, **options).summaries[0].accuracy


def interrupted(**options):
    Path("stop").touch()
    with pytest.raises(KeyboardInterrupt):
        run(**options)


def seeds(*numbers, item="L.py:L"):
    return [f"mine@{number}={item}" for number in numbers]


def outcomes(*folders):
    (chapter,) = gather(list(map(Result, folders)), 0.9, 0).chapters
    found = chapter.tests[0].outcomes
    controls = ("ideal_open", "word_by_word", "nearest")
    return {m: (o.seeds, round(o.overall.value, 4)) for m, o in found.items() if m not in controls}


def with_other_code(monkeypatch):
    monkeypatch.setattr(evaluation, "own_code_hash", lambda: "0ther c0de")


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_overwrite_keeps_no_answer_of_an_interrupted_run():
    interrupted(right=0)
    assert accuracy(right=39, overwrite=True) == 0.975


def test_an_interrupted_overwrite_goes_on_without_the_result_that_it_replaces():
    run(right=0)
    interrupted(right=39, overwrite=True)
    assert Result("out").summaries[0].accuracy == 0
    with pytest.raises(UserError, match="was to replace it"):
        run(models=["L.py:L", "nearest"], resume=True)
    assert accuracy(right=0, resume=True) == 0.5


def test_a_users_answers_are_reused_only_on_their_word():
    run(right=1)
    assert [accuracy(right=39, resume=True), accuracy()] == [0.025, 0.975]
    interrupted(folder="stopped", right=0)
    assert accuracy("stopped", right=40) == 1


@pytest.mark.parametrize("stops", [1, 2])
def test_an_interrupted_run_never_mixes_its_answers_with_the_finished_ones(stops):
    run(right=40)
    interrupted(right=0)
    shutil.copytree("out", "left")
    assert accuracy("left", models=["nearest"]) == 1
    if stops == 2:
        Path("out/.progress/piece-1.csv").write_text(
            "".join(Path("out/.progress/piece-1.csv").read_text().splitlines(True)[:3])
        )
        interrupted(resume=True)
    assert accuracy(resume=True) == 0


def test_a_mended_task_is_asked_again():
    class Mine:
        is_determined = False

        def sample(self, rng):
            return Episode.from_pairs({"a": "A"}, {f"w{rng.random()}": "A"})

        def determined(self, episode, query):
            return self.is_determined

    def determined(*models, **options):
        result = evaluate(models, task=task, limit=2, out_dir="out", **options)
        return {*result.predictions.determined}

    task = Mine()
    assert determined("nearest", "word_by_word") == {False}
    task.is_determined = True
    with pytest.raises(UserError, match="also holds the model 'word_by_word'"):
        determined("nearest")
    assert determined("nearest", "word_by_word", resume=True) == {False}
    assert determined("nearest", "word_by_word") == {True}


def test_a_result_never_changes_under_its_holder():
    good = run(right=40)
    assert accuracy(right=0) == 0
    assert (good.summary.accuracy[0], good.predictions.correct.all()) == (1, True)


def test_a_helper_that_was_imported_before_its_edit_leaves_nothing_stale():
    Path("core.py").write_text("COLOUR = 'BLUE'")
    Path("mine.py").write_text(BY_ITS_CORE.format(statement="import core"))
    sys.path.insert(0, str(Path.cwd()))
    __import__("core")
    Path("core.py").write_text("COLOUR = 'RED'")
    run(models=["mine.py:L"])
    sys.modules.pop("core", None)
    assert accuracy(models=["mine.py:L"]) == 1


@pytest.mark.parametrize("named", ['"data.txt"', '[Path("data.txt"), "folder"]'])
def test_a_learner_can_name_the_files_that_it_depends_on(named):
    Path("folder").mkdir()
    Path("L.py").write_text(LEARNER.format(extra=f"depends_on = {named}"))
    interrupted(right=0)
    assert accuracy(right=39) == 0.975
    Path("folder/new.txt" if "folder" in named else "data.txt").write_text("1")
    with pytest.raises(UserError, match="other weights, code or settings under the name 'L'"):
        run()


@pytest.mark.parametrize(("named", "message"), [('["gone.txt"]', "names gone.txt"), (3, "is 3")])
def test_a_named_file_must_exist(named, message):
    Path("L.py").write_text(LEARNER.format(extra=f"depends_on = {named}"))
    with pytest.raises(UserError, match=f"L.depends_on {message}"):
        run(right=0)


@pytest.mark.parametrize(
    ("item", "statement", "core"),
    [
        ("mine.py:L", "import mypkg.middle as core", "mypkg/deep/core.py"),
        ("mine.py:L", "core = __import__('importlib').import_module('core')", "core.py"),
        ("mypkg/learner.py:L", "import core", "mypkg/core.py"),
    ],
)
@pytest.mark.parametrize("as_in_a_notebook", [False, True])
def test_an_edit_to_what_a_learner_imports_is_never_scored_stale(
    item, statement, core, as_in_a_notebook
):
    sys.path[:0] = [str(Path.cwd())] if as_in_a_notebook else []
    Path("mypkg/deep").mkdir(parents=True)
    Path("mypkg/__init__.py").touch()
    Path("mypkg/middle.py").write_text("from .deep.core import COLOUR")
    Path(item.partition(":")[0]).write_text(BY_ITS_CORE.format(statement=statement))
    Path(core).write_text("COLOUR = 'BLUE'")
    assert accuracy(models=[item]) == 0
    Path(core).write_text("COLOUR = 'RED'")
    assert accuracy(models=[item]) == 1


def test_a_class_from_a_factory_is_known_by_the_file_and_the_name_that_were_given():
    Path("core.py").write_text(
        "def make(colour): return type('Made', (), {'answer': lambda *_: [colour]})"
    )
    Path("made.py").write_text("from core import make\nA, B = make('BLUE'), make('RED')")
    assert accuracy(models=["m=made.py:A"]) == 0
    with pytest.raises(UserError, match="other weights, code or settings"):
        run(models=["m=made.py:B"])
    Path("made.py").write_text("from core import make\nA = make('RED')")
    with pytest.raises(UserError, match="other weights, code or settings"):
        run(models=["m=made.py:A"])


@pytest.mark.slow
def test_an_edit_to_our_own_code_is_never_scored_stale(root):
    shutil.copytree(root / "src/mlc_lab", "clone/mlc_lab")
    shutil.copytree(root / "scripts", "clone/mlc_lab/scripts")
    command = "-m mlc_lab.scripts.eval.score validation --validation val --models nearest"

    def scored():
        arguments = [sys.executable, *command.split(), "--out-dir=out"]
        environment = os.environ | {"PYTHONPATH": "clone"}
        done = subprocess.run(arguments, env=environment, capture_output=True, check=True)
        return Result("out").summaries[0].accuracy, b"computed again" in done.stderr

    assert scored() == (0, False)
    with Path("clone/mlc_lab/scripts/eval/battery.py").open("a") as probes:
        probes.write("PROBES.pop()\n")
    assert scored() == (0, False)
    path = Path("clone/mlc_lab/tasks/shortcuts.py")
    path.write_text(path.read_text().replace('NoAnswer("no_support")', '("RED",)'))
    assert scored() == (1, True)


def test_other_code_answers_again_for_the_named_models_and_keeps_the_others(monkeypatch, caplog):
    run(right=1, models=["L=L.py:L", "kept=L.py:L"])
    with_other_code(monkeypatch)
    result = run(right=39)
    assert [s.accuracy for s in result.summaries] == [0.975, 0.025]
    assert "L: its stored answers to 40 episodes are from other code" in caplog.text
    assert ["other code" in str(result.caveats()[m]) for m in ("L", "kept")] == [False, True]
    assert [s.accuracy for s in run(models=["kept=L.py:L"]).summaries] == [0.975, 0.975]


def test_a_released_folder_takes_a_new_model_and_keeps_its_numbers(release):
    before = Result("result")
    scores, rows = [s[:6] for s in before.summaries], before.table()
    after = run("result", models=["new=nearest"], data="dataset")
    assert ([s[:6] for s in after.summaries[:4]], after.table()[: len(rows)]) == (scores, rows)
    assert "its answers are from other code (mlc-lab 1.0.0)" in after.caveats()["t"]


@pytest.mark.slow
def test_a_released_inspection_takes_a_new_model_and_keeps_its_findings(release):
    before = table_of(Result("inspection"), FINDINGS)
    asked = {"data": "dataset", "analyses": ["decode", "attribute"]}
    after = table_of(experiments.inspect(["new=lstm.pt"], "inspection", **asked), FINDINGS)
    assert after[after["model"] == "r"].equals(before)


def test_an_objects_analyses_are_never_reused(release):
    def findings(learner, folder):
        asked = {"data": "dataset", "analyses": ["attribute"], "episodes": 2, "queries": 2}
        return experiments.inspect([learner], folder, **asked).table("attribute_answers.csv")

    learner = Nearest()
    first = findings(learner, "out")
    learner.answer = lambda support, queries: [("RED",)] * len(queries)
    assert findings(learner, "out") == findings(learner, "fresh") != first


def test_released_results_are_reported_with_those_of_later_code(release):
    alone = outcomes("result")
    run("later", models=["t=transformer.pt", "new=lstm.pt", "word_by_word"], data="dataset")
    assert outcomes("result", "later") == alone | {"new": alone["l"]}
    (warning,) = Labels([Result("result"), Result("later")]).warnings
    assert "mlc-lab 1.0.0 for t, l, r, word_by_word; mlc-lab " in warning


@pytest.mark.slow
def test_a_study_says_which_runs_other_code_trained(release, capsys):
    arguments = "tiny_study.json --train pairs.csv --test pairs.csv --out-dir study --device cpu"
    study([*arguments.split(), "--seeds", "0", "1"])
    assert "1 of the 2 runs, such as own/plain/seed_0, are reused" in capsys.readouterr().out


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", ["L.py:L", "M.py:L"])
def test_namesakes_keep_their_own_seeds(order, other):
    Path("M.py").write_text(LEARNER.format(extra="# another"))
    run("a", 39, seeds(0, 1))
    run("b", 1, seeds(0, 1, 2, item=other))
    found = outcomes(*"ab"[::order])
    assert list(found) == ["mine", f"mine ({'ab'[::order][1]})"]
    assert list(found.values())[::order] == [(2, 0.975), (3, 0.025)]


def test_different_answers_to_the_same_episodes_are_two_learners():
    run("a", 39)
    run("same", 39)
    run("b", 1)
    assert outcomes("a", "same", "b") == {"L": (1, 0.975), "L (b)": (1, 0.025)}
    run("fewer", 1, limit=5)
    assert Labels([Result("a"), Result("fewer")]).warnings == [
        "L (fewer) is kept apart from L in a: they give different answers to the same episodes."
    ]


def test_answers_are_compared_by_the_episodes_content_whatever_its_name():
    run("a", 39)
    Path("renamed").mkdir()
    shutil.copy("val/40.txt", "renamed/01.txt")
    run("agrees", 39, data="renamed")
    run("differs", 40, data="renamed")
    assert not Labels([Result("a"), Result("agrees")]).warnings
    (warning,) = Labels([Result("a"), Result("differs")]).warnings
    assert "they give different answers" in warning


def test_an_answer_that_only_a_lower_cap_cut_off_is_no_other_answer():
    Path("L.py").write_text("class L:\n def answer(self, _, queries): return [('RED',) * 3]")
    assert {*run("cut", decoder_cap=2).predictions["status"]} == {"capped"}
    assert {*run("whole", decoder_cap=3).predictions["status"]} == {"ok"}
    assert not Labels([Result("cut"), Result("whole")]).warnings


@pytest.mark.parametrize("folders", ["abc", "acb", "cab"])
def test_a_folder_that_fits_two_namesakes_is_given_to_neither(folders):
    run("a", 39, seeds(0))
    run("b", 1, seeds(0))
    run("c", 1, seeds(1))
    with pytest.raises(UserError, match="that of c fits both"):
        outcomes(*folders)


def test_seeds_that_different_code_answered_are_never_pooled(monkeypatch):
    run("a", 40, seeds(0))
    run("b", 20, seeds(1))
    with_other_code(monkeypatch)
    run("c", 0, seeds(2))
    assert outcomes("a", "b", "c") == {"mine": (2, 0.75), "mine (c)@2": (1, 0)}
    with pytest.raises(UserError, match="seed 'mine@0' was answered by other code"):
        run("a", 0, seeds(2))


def test_different_classes_as_seeds_are_said_beside_the_number(capsys):
    Path("L.py").write_text(LEARNER.format(extra="") + "class M(L): pass")
    run("a", 40, seeds(0, 1))
    run("b", 40, seeds(2, item="L.py:M"))
    report(["a", "b", "--out-dir=report"])
    assert "mine@0 and mine@2 are different classes" in capsys.readouterr().out


def two_checkouts(statement, core):
    for folder, colour in ((".", "RED"), ("old", "BLUE")):
        Path(folder, core).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, core).write_text(f"COLOUR = {colour!r}")
        Path(folder, "mine.py").write_text(BY_ITS_CORE.format(statement=statement))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("new", ["mine:L", "mine.py:L"])
@pytest.mark.parametrize(
    ("statement", "core"),
    [
        ("import core", "core.py"),
        ("from mypkg import core", "mypkg/core.py"),
        ("import sys; sys.path.insert(0, __file__[:-7] + 'lib'); import core", "lib/core.py"),
    ],
)
def test_two_checkouts_of_a_learner_each_run_their_own_modules(statement, core, new, order):
    two_checkouts(statement, core)
    result = run(models=[f"new={new}", "old=old/mine.py:L"][::order])
    assert {row.model: row.accuracy for row in result.summaries} == {"new": 1, "old": 0}


def test_a_neighbour_that_the_working_directory_hides_is_refused():
    two_checkouts("import core", "core.py")
    sys.path.insert(0, "")
    with pytest.raises(UserError, match=r"would import .*core.py, and not .*old.core.py"):
        run(models=["old/mine.py:L"])


def test_a_named_folder_counts_with_the_folders_that_it_links_to():
    Path("L.py").write_text(LEARNER.format(extra="depends_on = ['tables']"))
    for name in ("tables", "real"):
        Path(name).mkdir()
    Path("tables/current").symlink_to("../real")
    run(right=1)
    Path("real/weights.txt").touch()
    with pytest.raises(UserError, match=r"other weights, code or settings.*drop all"):
        run()


OWN_NETWORK = "from mlc_lab.models.lstm import MemoryLSTM\nclass Net(MemoryLSTM): pass\n"


@pytest.mark.slow
def test_a_study_never_pools_runs_of_an_edited_architecture(release, refusal):
    Path("net.py").write_text(OWN_NETWORK)
    config = Path("tiny_study.json")
    own = config.read_text().replace("mlc_lstm", "net.py:Net")
    config.write_text(own.replace('"models"', '"model_name": "net.py:Net", "models"'))
    arguments = "tiny_study.json --train pairs.csv --test pairs.csv --out-dir own --seeds 0"
    study(arguments.split())
    assert "Give --resume" in refusal(study, *arguments.split(), "1")
    arguments = f"--resume {arguments}"
    study([*arguments.split(), "1"])
    Path("net.py").write_text(OWN_NETWORK + "Net.edited = True")
    assert "hash of your own code" in refusal(study, *arguments.split(), "1", "2")


@pytest.mark.slow
def test_a_run_that_is_resumed_after_an_edit_says_so(train_arguments):
    Path("net.py").write_text(OWN_NETWORK)
    arguments = [*train_arguments("own", model="mlc_lstm"), "--model_name=net.py:Net", "--resume"]
    for steps, was_edited in enumerate((False, False, True, True), start=1):
        Path("net.py").write_text(OWN_NETWORK + "Net.edited = True" * was_edited)
        train([*arguments, f"--max-steps={steps}"])
        caveats = read_checkpoint(Path("runs/own.pt")).caveats()
        assert ("its code was edited while it trained" in caveats) == was_edited


def test_another_decoder_cap_gets_a_section_of_its_own():
    results = [run(f"cap{cap}", 1, decoder_cap=cap) for cap in (1, 2)]
    assert len(gather(results, 0.9, 0).chapters) == 2


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("copy.pt", "are the same checkpoint"),
        ("relational.pt", "differ in architecture"),
        ("faster.pt", "differ in train_config"),
        ("oracle", "are a checkpoint and another kind of learner"),
        ("child.pt", "differ in earlier stages, the number of stages"),
        ("freer.pt", "differ in train_config"),
        ("later.pt", "were trained with the same seed and data"),
        ("stopped.pt", "differ in being finished"),
        ("seed.pt", None),
    ],
)
@pytest.mark.slow
def test_only_different_checkpoints_of_one_recipe_are_seeds(release, other, reason):
    checkpoint = read_checkpoint(shutil.copy("lstm.pt", Path("copy.pt")))
    recipe = checkpoint.training["train_config"]
    changes = {
        "faster": {"train_config": recipe | {"learning_rate": 1}},
        "seed": {},
        "freer": {"train_config": recipe | {"free_steps": 8}},
        "child": {"parent": {"sha256": "", "training": checkpoint.training}},
        "later": {"seed": checkpoint.training["seed"], "step": 100},
        "stopped": {"finished": not checkpoint.training["finished"]},
    }
    for name, change in changes.items():
        training = checkpoint.training | {"seed": 1} | change
        write_checkpoint(Path(f"{name}.pt"), replace(checkpoint, training=training))
    models = ["mine@0=lstm.pt", f"mine@1={other}"]
    for folder, model in zip("ab", models, strict=True):
        run(folder, models=[model], data="dataset")
    assert [count for count, _ in outcomes("a", "b").values()] == ([1, 1] if reason else [2])
    for folder, named in (("together", models), ("a", models[1:])) if reason else ():
        with pytest.raises(UserError, match=f"'mine@0' and 'mine@1' {reason}"):
            run(folder, models=named, data="dataset")


def test_copies_of_an_episode_or_a_learner_are_said_beside_the_number(capsys):
    for path in Path("val").iterdir():
        path.write_text("*QUERY*\nIN: w1 OUT: RED\n")
    Path("data.txt").write_text("1")
    score(["validation", "--validation=val", "--out-dir=out", "--models", *seeds(0, 1)])
    scored = capsys.readouterr().out
    report(["out", "--out-dir=report"])
    verdict = next(read_csv(Path("report/tables/verdicts.csv")))
    page = Path("report/index.html").read_text()
    for text in (scored, capsys.readouterr().out, page, verdict["warning"]):
        assert "only 1 of the 40 episodes differ" in text
        assert "mine@0 and mine@1 have the same code, files and settings" in text


def test_a_checkpoint_on_its_own_training_split_is_said_beside_the_number(release):
    def said(data, **options):
        result = run(models=["lstm=lstm.pt", "oracle"], data=data, overwrite=True, **options)
        assert result.caveats()["oracle"] == []
        return [caveat for caveat in result.caveats()["lstm"] if "training split" in caveat]

    assert said("dataset") == []
    shutil.copy("dataset/train/000002.txt", "dataset/val")
    assert said("dataset") == ["1 of the 4 episodes are from its training split"]
    shutil.copytree("dataset/train", "copied")
    assert said("copied", limit=3) == ["3 of the 3 episodes are from its training split"]


def test_an_unfinished_folder_is_named_in_the_terminal_and_on_the_page(capsys, refusal):
    interrupted(folder="all/stopped", right=1)
    assert "all/stopped holds an unfinished run" in refusal(report, "all", "--out-dir=report")
    for folder in ("all/done", "all/deeper/done", "all/again"):
        run(folder)
    interrupted(folder="all/again", overwrite=True)
    report(["all", "--out-dir=report"])
    for text in (capsys.readouterr().out, Path("report/index.html").read_text()):
        assert "all/stopped holds an unfinished run" in text
        assert "all/again also holds an unfinished run" in text
        assert "all/deeper holds further result folders" in text


@pytest.mark.parametrize("when", ["import", "start", "answer"])
def test_a_learner_that_changes_directory_moves_no_result(when):
    go = "os.chdir(Path(__file__).parent)"
    steps = dict.fromkeys(("import", "start", "answer"), "pass") | {when: go}
    Path("elsewhere").mkdir()
    Path("elsewhere/colour.txt").write_text("RED")
    Path("elsewhere/L.py").write_text(
        f"import os\nfrom pathlib import Path\n{steps['import']}\n"
        f"class L:\n    def __init__(self): {steps['start']}\n"
        f"    def answer(self, support, queries):\n        {steps['answer']}\n"
        "        return [Path('colour.txt').read_text()]"
    )
    here = Path.cwd()
    Path("data.txt").write_text("1")
    run(models=["moves=elsewhere/L.py:L", "L.py:L"])
    assert Path.cwd() == here
    assert [s.accuracy for s in Result(here / "out").summaries] == [1, 0.025]


def fill_the_disk(monkeypatch, after):
    room = iter(range(after))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_leaves_the_previous_report_whole(monkeypatch, refusal):
    run("a", 1)
    run("b", 39)
    report(["a", "--out-dir=report"])
    before = files("report")
    with atomic.sole_writer(Path("report/report.json")):
        assert "Another process" in refusal(report, "b", "--out-dir=report")
    fill_the_disk(monkeypatch, after=len(before) - 1)
    assert "unchanged" in refusal(report, "b", "--out-dir=report")
    assert files("report") == before


def test_a_full_disk_leaves_a_dataset_with_its_own_description(monkeypatch):
    plan = DatasetPlan(training_episodes=1, validation_episodes=1)
    generate_dataset(Path("data"), plan)
    before = files("data")
    fill_the_disk(monkeypatch, after=0)
    with pytest.raises(UserError, match="unchanged"):
        generate_dataset(Path("data"), replace(plan, seed=1), overwrite=True)
    assert files("data") == before


@pytest.mark.slow
def test_the_shipped_folders_keep_their_learners_beside_new_results(root):
    shipped = [Result(path.parent) for path in sorted(root.glob("results/**/run.json"))]
    new = experiments.validation(["lstm", "new=relational", "nearest"], "new", limit=5)
    labels = Labels([*shipped, new])
    assert sorted(labels.models) == sorted(
        {label for result in shipped for label in result.run["models"]} | {"new"}
    )
    assert [warning for warning in labels.warnings if "kept apart" in warning] == []
