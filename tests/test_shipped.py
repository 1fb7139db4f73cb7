import csv
import json
import lzma
import re
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread
from mlc_lab.scripts import figures
from mlc_lab.scripts.eval.score import main as score

import mlc_lab.experiments
from mlc_lab.base.store import file_hash, lineage
from mlc_lab.evaluation.kinds import ABILITIES, THRESHOLD
from mlc_lab.models.checkpoints import build_network, read_checkpoint
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.reporting.contents import gather

MODELS = ("transformer", "lstm", "relational")
IN_THE_SUITE = (
    *MODELS,
    "transformer_plain",
    "recursive",
    "recursive_wide",
    "decoder",
    "decoder_wide",
)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def hashes(root):
    return {name: file_hash(root / "out_models" / f"{name}.pt") for name in MODELS}


def test_shipped_results_name_the_shipped_checkpoints_and_no_others(root, hashes):
    runs = [json.loads(path.read_text())["models"] for path in root.glob("results/**/run.json")]
    for name, digest in hashes.items():
        assert [models[name]["identity"]["sha256"] for models in runs if name in models] == [
            digest
        ] * 23
    transfer = (root / "results/studies/transfer/study.json").read_text()
    assert set(re.findall(r'"parent_sha256": "(\w+)"', transfer)) == {hashes["transformer"]}
    text = lzma.decompress((root / "results/report/index.html.xz").read_bytes()).decode()
    assert all(hashes[name][:12] in text for name in MODELS)


@pytest.mark.parametrize("name", ["transformer_plain", "decoder", "word_by_word", "nearest"])
def test_the_findings_quote_the_shipped_validation_scores(root, name):
    (row,) = (r for r in table(root / "results/suite/validation/summary.csv") if r["model"] == name)
    low, high = (100 * float(row[end]) for end in ("ci_low", "ci_high"))
    said = f"| `{name}` | {float(row['accuracy']):.2%} | {low:.1f} to {high:.1f} |"
    assert said in (root / "docs/findings/behaviour.md").read_text()


def test_the_report_has_every_shipped_network(root):
    runs = [json.loads(path.read_text()) for path in root.glob("results/suite/*/run.json")]
    for name in IN_THE_SUITE:
        records = [run["models"][name] for run in runs]
        digest = file_hash(root / "out_models" / f"{name}.pt")
        assert {record["identity"]["sha256"] for record in records} == {digest}


@pytest.mark.slow
def test_the_profiles_in_the_readme_are_those_of_the_suite(root):
    names = {name for own in ABILITIES for name in (*own.conditions, *own.control)}
    results = [mlc_lab.Result(root / "results/suite" / name) for name in names]
    (profile,) = gather(results, THRESHOLD, failures=0).profiles
    readme = (root / "README.md").read_text()
    for name in IN_THE_SUITE:
        scores = [100 * standing.score.value for standing in profile.standings[name]]
        row = readme.split(f"\n| `{name}` | ")[1].split(" | ")
        assert row[: len(scores)] == [f"{score:.0f}" for score in scores]


@pytest.mark.parametrize("split", ["mcd1", "length", "cogs_varfree"])
def test_the_profiles_on_splits_are_those_of_the_shipped_tables(root, split):
    rows = table(root / "results/splits" / split / "profile.csv")
    for name in {row["model"] for row in rows} - {"word_by_word", "nearest"}:
        scores = [row["accuracy"] for row in rows if row["model"] == name]
        cells = [f"{100 * float(score):.1f}" if score else "\N{EN DASH}" for score in scores]
        line = " | ".join([f"`{split}`", f"`{name}`", *cells])
        assert f"| {line} |" in (root / "docs/findings/splits.md").read_text()


@pytest.mark.parametrize("name", MODELS)
def test_a_card_and_the_findings_tell_the_truth_about_a_checkpoint(root, hashes, name):
    card = (root / "out_models/README.md").read_text().split(f"## `{name}`")[1].split("\n## ")[0]
    checkpoint = read_checkpoint(root / "out_models" / f"{name}.pt")
    stages = lineage(checkpoint.training)
    (accuracy,) = (
        f"{float(row['accuracy']):.2%}"
        for row in table(root / "results/suite/validation/summary.csv")
        if row["model"] == name
    )
    facts = [hashes[name], accuracy, *(f"{stage['episodes']:,}" for stage in stages)]
    assert [fact for fact in facts if fact not in card] == []
    assert f"| `{name}` | {accuracy} |" in (root / "docs/findings/behaviour.md").read_text()
    assert checkpoint.model_config.get("support_sees_query", True)


@pytest.mark.release
def test_the_shipped_checkpoints_give_the_shipped_scores(root):
    controls = ["ideal_open", "word_by_word", "nearest"]
    score(["validation", "--models", *IN_THE_SUITE, *controls, "--out-dir", "out"])
    now, then = (
        {row["model"]: float(row["accuracy"]) for row in table(folder / "summary.csv")}
        for folder in (Path("out"), root / "results/suite/validation")
    )
    # Another processor rounds differently, which can turn a near tie.
    assert now == pytest.approx(then, abs=0.002)
    assert now["transformer"] >= 0.925
    assert now["relational"] >= 0.945
    assert now["lstm"] >= 0.70
    assert now["transformer_plain"] >= 0.85
    assert now["decoder"] >= 0.965


@pytest.mark.parametrize("name", ["decoder", "decoder_wide"])
def test_a_decoder_is_one_run_from_random_weights_and_its_card_is_true(root, name):
    path = root / "out_models" / f"{name}.pt"
    (stage,) = lineage(read_checkpoint(path).training)
    assert (stage["episodes"], stage["finished"]) == (1_200_000, True)
    assert stage["planted_heads"] is stage["learned_from_parse"] is False
    (row,) = (r for r in table(root / "results/suite/validation/summary.csv") if r["model"] == name)
    facts = f"{stage['held_out_accuracy']:.2%} | {float(row['accuracy']):.2%} | `{file_hash(path)}`"
    assert facts in (root / "out_models/README.md").read_text()


@pytest.mark.parametrize("name", ["recursive", "recursive_wide"])
def test_the_recursive_results_and_card_are_of_the_shipped_checkpoint(root, name):
    digest = file_hash(root / "out_models" / f"{name}.pt")
    runs = [json.loads(path.read_text()) for path in root.glob("results/recursive/*/run.json")]
    assert [run["models"][name]["identity"]["sha256"] for run in runs] == [digest] * 7
    assert "learned from the parse" in " ".join(runs[0]["models"][name]["caveats"])
    rows = table(root / "results/recursive/validation/summary.csv")
    (accuracy,) = (f"{float(row['accuracy']):.2%}" for row in rows if row["model"] == name)
    assert f"| {accuracy} | `{digest}` |" in (root / "out_models/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "folder", "options"),
    [
        ("relational_edits", "edits", {"task": "edits"}),
        ("transformer_plain", "suite", {}),
    ],
)
def test_the_validation_results_are_what_the_checkpoint_answers(root, name, folder, options):
    shipped = mlc_lab.Result(root / "results" / folder / "validation")
    digest = file_hash(root / "out_models" / f"{name}.pt")
    assert shipped.run["models"][name]["identity"]["sha256"] == digest
    (accuracy,) = (summary.accuracy for summary in shipped.summaries if summary.model == name)
    card = f"{accuracy:.2%}.**\nSHA-256: `{digest}`"
    assert card in (root / "out_models/README.md").read_text()
    now = mlc_lab.evaluate([name], limit=5, **options).predictions["prediction"]
    then = shipped.predictions.query("model == @name")["prediction"][:50]
    assert (now.to_numpy() == then.to_numpy()).sum() >= 49


def test_the_plain_transformer_is_one_run_from_random_weights(root):
    name, results = "transformer_plain", root / "results"
    path = root / "out_models" / f"{name}.pt"
    (stage,) = lineage(read_checkpoint(path).training)
    files = (results / folder / "run.json" for folder in ("suite/validation", "mechanism"))
    runs = [json.loads(file.read_text())["models"][name] for file in files]
    assert {run["identity"]["sha256"] for run in runs} == {file_hash(path)}
    assert "hand-initialised" not in " ".join(runs[0]["caveats"])
    assert f"{stage['episodes']:,} episodes" in (root / "out_models/README.md").read_text()


def test_the_human_results_and_card_are_of_the_shipped_checkpoint(root):
    name, results = "transformer_human", root / "results/transformer_human"
    digest = file_hash(root / "out_models" / f"{name}.pt")
    runs = [json.loads(path.read_text())["models"][name] for path in results.glob("*/run.json")]
    assert [run["identity"]["sha256"] for run in runs] == [digest] * 2
    assert digest in (root / "out_models/README.md").read_text()
    likelihood = table(results / "human/people.csv")[-1]["log_likelihood"]
    assert (
        likelihood.replace("-", "\N{MINUS SIGN}")
        in (root / "docs/findings/behaviour.md").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "folder", "condition"),
    [
        ("recursive", "long_queries", "24"),
        ("recursive", "nesting_deep", "6"),
        ("recursive_wide", "battery", "rotate_three"),
    ],
)
def test_the_recursive_checkpoints_give_the_shipped_answers(root, name, folder, condition):
    result = mlc_lab.experiments.Result(root / "results/recursive" / folder)
    episodes = result.episodes()[condition][:20]
    path = root / "out_models" / f"{name}.pt"
    learner = NetworkLearner(build_network(read_checkpoint(path), path, None))
    answers = learner.answer_tasks([episode.task for episode in episodes], 100)
    now = [
        answer.is_right(query.output)
        for episode, own in zip(episodes, answers, strict=True)
        for query, answer in zip(episode.queries, own, strict=True)
    ]
    rows = (row for row in result.table() if (row["model"], row["condition"]) == (name, condition))
    then = [row["correct"] == "1" for row in rows][: len(now)]
    # Another processor rounds differently, which can turn a near tie.
    assert sum(a != b for a, b in zip(now, then, strict=True)) <= 4
    assert sum(now) > 0.7 * len(now)


@pytest.mark.slow
def test_figures_are_redrawn_from_the_results(root):
    figures.main(["--results", str(root / "results"), "--out-dir", "drawn"])
    drawn = {path.name for path in Path("drawn").iterdir()}
    assert drawn == {path.name for path in (root / "figures").iterdir()} - {
        "README.md",
        "report.png",
    }
    for path in Path("drawn").glob("*.png"):
        now, then = imread(path), imread(root / "figures" / path.name)
        assert now.shape == then.shape, path.name
        # One mark that moves changes more pixels than this.
        assert (abs(now - then).max(-1) > 0.25).sum() < 30, path.name


@pytest.mark.parametrize(
    "command",
    [
        "train --help",
        "eval.score validation --help",
        "eval.score validation --models oracle --out-dir out",
        "eval.battery --preview --probes swap_span --exclude none",
        "eval.sweep --preview --sweep nprims --exclude none",
        "eval.report --help",
        "eval.inspect --help",
        "study --list",
        "generate --data_dir d --nsamp_train 2 --nsamp_val 2",
    ],
)
@pytest.mark.slow
def test_what_needs_no_network_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", *f"mlc_lab.scripts.{command}".split()]
    report = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "mlc_lab" in imported
    assert "torch" not in imported


def test_shipped_probe_episodes_are_what_the_sampler_gives(root):
    shipped = mlc_lab.experiments.Result(root / "results/suite/battery").episodes()
    drawing = mlc_lab.experiments.Drawing(exclude="none")
    for name, episodes in shipped.items():
        assert mlc_lab.experiments.sample_probe(name, 2, drawing=drawing) == episodes[:2]


@pytest.mark.slow
def test_the_notebook_runs_without_data_or_checkpoints(root):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(root / "sweeps_and_probes_demo.ipynb", as_version=4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("import sys; assert 'torch' not in sys.modules")
    )
    # Over files, so that the kernel opens no port.
    client = NotebookClient(notebook, timeout=120)
    client.km = client.create_kernel_manager()
    client.km.transport = "ipc"
    client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 4
    assert not Path("datasets").exists()
