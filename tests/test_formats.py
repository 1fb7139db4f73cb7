"""What a release wrote opens, whole, in every later one. `formats/` is never rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from mlc_lab.scripts.eval.inspect import main as inspect
from mlc_lab.scripts.eval.report import main as report
from mlc_lab.scripts.eval.score import main as score
from mlc_lab.scripts.study import main as study
from mlc_lab.scripts.train import main as train

import mlc_lab
from mlc_lab.evaluation.results import FINDINGS, table_of
from mlc_lab.experiments import Result
from mlc_lab.models.checkpoints import build_network, read_checkpoint
from mlc_lab.models.decoding import symbol_log_likelihoods
from mlc_lab.reporting import plots
from mlc_lab.tasks.datasets import open_split
from mlc_lab.training import loop

RESUME = (
    "--model_name mlc_lstm --model_config_file tiny_lstm.json --train_config_file tiny_train.json "
    "--dataset_config_file tiny_data.json --dir_model . --fn_out_model lstm.pt "
    "--device cpu --resume"
)
STUDY = "tiny_study.json --train pairs.csv --test pairs.csv --out-dir study --device cpu"
SCORE = "validation --validation dataset --models"

first_release = pytest.mark.parametrize("release", ["1.0.0"], indirect=True)
since_1_1 = pytest.mark.parametrize("release", ["1.1.0", "1.2.0"], indirect=True)
since_1_2 = pytest.mark.parametrize("release", ["1.2.0"], indirect=True)


@pytest.fixture(autouse=True, params=["1.0.0", "1.1.0", "1.2.0"])
def release(request, root, empty_working_directory):
    shutil.copytree(root / "tests/formats" / request.param, ".", dirs_exist_ok=True)


def files():
    return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and p.suffix != ".lock"}


def test_a_dataset_opens_whole():
    for split, count in (("train", 5), ("val", 4)):
        episodes = list(open_split(Path("dataset"), split))
        assert [(len(e.support), len(e.queries)) for e in episodes] == [(14, 10)] * count
        for episode in episodes:
            pairs = episode.support + episode.queries
            assert all(episode.grammar.interpret(pair.input) == pair.output for pair in pairs)


def test_a_dataset_from_a_mixture_keeps_its_designs():
    episodes = open_split(Path("mixed_dataset"), "train")
    assert [episode.designed for episode in episodes] == [True, False, False, True]


@pytest.mark.parametrize(
    ("name", "expected"), [("transformer", -75.9036), ("lstm", -85.4034), ("relational", -66.2820)]
)
def test_a_checkpoint_computes_what_it_did(name, expected):
    assert log_likelihood(name) == pytest.approx(expected, abs=1e-3)


@since_1_2
def test_a_decoder_computes_what_it_did():
    assert log_likelihood("decoder") == pytest.approx(-77.1283, abs=1e-3)


def log_likelihood(name):
    path, episode = Path(f"{name}.pt"), open_split(Path("dataset"), "val")[0]
    network = build_network(read_checkpoint(path), path, None).eval()
    targets = [query.output for query in episode.queries]
    return sum(map(sum, symbol_log_likelihoods(network, [episode.task], targets)))


@since_1_1
def test_a_recursive_checkpoint_answers_what_it_did():
    episode = open_split(Path("dataset"), "val")[0]
    answers = mlc_lab.evaluate(["recursive.pt"], [episode]).predictions["prediction"]
    assert list(answers[:3]) == ["YELLOW YELLOW", "RED", "GREEN GREEN GREEN"]


@since_1_1
def test_another_tasks_checkpoint_and_results_open_whole():
    then = Result("edits_result")
    assert [(s.model, s.queries, s.accuracy) for s in then.summaries] == [
        ("edits", 20, 0),
        ("ideal", 20, 1),
    ]
    now = mlc_lab.evaluate(["edits.pt", "ideal"], task="edits", limit=2)
    columns = ["input", "target", "prediction", "status"]
    assert now.predictions[columns].equals(then.predictions[columns])


@since_1_2
def test_a_splits_checkpoint_and_results_open_whole():
    then = Result("split_result")
    scores = [(s.model, s.queries, s.accuracy) for s in then.summaries]
    assert scores == [("split", 5, 0), ("induced", 5, 1)]
    now = mlc_lab.evaluate(["split.pt"], task="add_jump", limit=5)
    columns = ["input", "target", "prediction", "status"]
    assert now.predictions[columns].equals(then.predictions[columns][:5])


@pytest.mark.slow
def test_a_stopped_run_goes_on(monkeypatch):
    monkeypatch.setattr(plots, "save_training_curve", lambda *_, **__: None)
    train(RESUME.split())
    records = list(map(json.loads, Path("lstm.log.jsonl").read_text().splitlines()))
    assert [r["step"] for r in records if "held_out_accuracy" in r] == [50, 98, 100]
    assert read_checkpoint(Path("lstm.pt")).training["finished"]


def test_a_result_folder_opens_whole():
    result = Result("result")
    assert [(s.model, s.queries) for s in result.summaries] == [
        (model, 40) for model in ("t", "l", "r", "word_by_word")
    ]
    for summary in result.summaries:
        marks = [int(row["correct"]) for row in result.table() if row["model"] == summary.model]
        assert summary.accuracy == sum(marks) / 40
    assert result.summaries[-1].accuracy == 0.35
    assert result.episodes() == {"validation": list(open_split(Path("dataset"), "val"))}
    assert "its training was stopped early" in result.caveats()["t"]


def test_an_inspection_keeps_its_findings():
    findings = table_of(Result("inspection"), FINDINGS)
    assert len(findings) == 7
    assert {*findings["model"]} == {"r"}


@pytest.mark.slow
def test_old_folders_make_a_report():
    report(["result", "inspection", "--out-dir", "report"])
    assert "word_by_word" in Path("report/tables/verdicts.csv").read_text()
    assert "decode" in Path("report/tables/mechanism.findings.csv").read_text()


def test_a_finished_study_is_summarised_without_training(monkeypatch):
    monkeypatch.setattr(loop, "train", None)
    before = Path("study/runs.csv").read_text()
    Path("study/runs.csv").unlink()
    study(STUDY.split())
    assert Path("study/runs.csv").read_text() == before


@pytest.mark.slow
@since_1_1
def test_a_study_of_episodes_keeps_its_runs_and_its_choice(monkeypatch):
    monkeypatch.setattr(loop, "train", None)
    tables = [Path("episodes_study", name) for name in ("runs.csv", "tuning.csv")]
    before = [table.read_text() for table in tables]
    for table in tables:
        table.unlink()
    study(["tiny_episodes.json", "--out-dir", "episodes_study", "--device", "cpu"])
    assert [table.read_text() for table in tables] == before


@first_release
@pytest.mark.parametrize("name", ["maml", "maml_published", "grpo", "augmentation"])
def test_a_built_in_study_keeps_the_settings_that_began_its_folder(root, monkeypatch, caplog, name):
    monkeypatch.setattr(loop, "train", None)
    shutil.copytree(root / "tests/formats/1.0.0_built_in_studies" / name, name)
    command = json.loads(Path(name, "study.json").read_text())["command"][1:]
    before = Path(name, "runs.csv").read_text()
    # The second time, the folder's record is this release's.
    for _ in range(2):
        Path(name, "runs.csv").unlink()
        study(command)
        assert Path(name, "runs.csv").read_text() == before
    assert "settings that release 1.0.0 gave it" in caplog.text


@first_release
@pytest.mark.parametrize(
    ("name", "command", "arguments"),
    [
        ("dataset/dataset.json", score, f"{SCORE} oracle --out-dir out"),
        ("dataset/dataset.json", train, RESUME),
        ("lstm.pt", score, f"{SCORE} lstm.pt --out-dir out"),
        ("lstm.state", train, RESUME),
        ("result/run.json", score, f"{SCORE} oracle --out-dir result"),
        ("result/run.json", report, "result --out-dir out"),
        ("inspection/analyses.json", report, "inspection --out-dir out"),
        (
            "inspection/analyses.json",
            inspect,
            "--validation dataset --models r=relational.pt --out-dir inspection",
        ),
        ("study/study.json", study, STUDY),
        ("out/report.json", report, "result --out-dir out"),
    ],
)
def test_a_newer_format_asks_for_an_upgrade_and_is_left_alone(refusal, name, command, arguments):
    path, newer = Path(name), {"format_version": 99}
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".json":
        path.write_text(json.dumps(newer))
    else:
        torch.save(newer, path)
    before = files()
    message = refusal(command, *arguments.split())
    assert f"{path.name} has format version 99" in message
    assert "Upgrade mlc-lab" in message
    assert files() == before
