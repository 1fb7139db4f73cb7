import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlc_lab.scripts import figures
from mlc_lab.scripts.eval.score import main as score

import mlc_lab
import mlc_lab.experiments
import mlc_lab.mechanism
import mlc_lab.models
from mlc_lab.base.provenance import file_hash

MODELS = ("transformer", "lstm", "relational")


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.slow
def test_shipped_results_are_those_of_the_shipped_checkpoints(root):
    shipped = root / "results" / "suite" / "validation"
    score(
        [
            "validation",
            "--models",
            *MODELS,
            "ideal_open",
            "word_by_word",
            "nearest",
            "--out-dir",
            "out",
        ]
    )
    hashes = {name: file_hash(root / "out_models" / f"{name}.pt") for name in MODELS}
    runs = [*root.glob("results/suite/*/run.json"), root / "results/benchmark_analysis/run.json"]
    runs.append(root / "results/mechanism/run.json")
    assert len(runs) == 18
    for run in runs:
        models = json.loads(run.read_text())["models"]
        assert {name: models[name]["identity"]["sha256"] for name in MODELS} == hashes
    page = (root / "results/report/index.html").read_text()
    assert all(digest[:12] in page for digest in hashes.values())
    assert models["transformer"]["model_config"]["support_sees_query"]
    now, then = (
        {row["model"]: float(row["accuracy"]) for row in table(folder / "summary.csv")}
        for folder in (Path("out"), shipped)
    )
    # Another processor rounds differently, which can turn a near tie.
    assert now == pytest.approx(then, abs=0.002)
    assert now["transformer"] >= 0.85
    assert now["relational"] >= 0.90
    assert now["lstm"] >= 0.55
    readme = (root / "README.md").read_text()
    assert all(f"{accuracy:.2%}" in readme for accuracy in (then[name] for name in MODELS))


@pytest.mark.slow
def test_figures_are_redrawn_from_the_results(root):
    figures.main(["--results", str(root / "results"), "--out-dir", "drawn"])
    drawn = {path.name for path in Path("drawn").iterdir()}
    assert drawn == {path.name for path in (root / "figures").iterdir()} - {
        "README.md",
        "report.png",
    }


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


def test_the_public_names():
    assert " ".join(mlc_lab.__all__) == "Example Learner NoAnswer Task UserError Vocabulary Words"
    assert " ".join(mlc_lab.models.__all__) == "Architecture HookPoint ModelConfig Site padded"
    assert " ".join(mlc_lab.mechanism.__all__) == "Activation Inspector Token"
    assert " ".join(mlc_lab.experiments.__all__) == (
        "Drawing DryRun LanguageOptions Result battery consistency episode_figure human inspect "
        "sample_probe sample_sweep structure suite sweep validation write_report"
    )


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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_scores_in_an_empty_folder(root, tmp_path, source):
    if not shutil.which("uv") or not (root / ".git").exists():
        pytest.skip("This needs uv and a git checkout.")

    def run(*command, **options):
        return subprocess.run(list(map(str, command)), check=True, text=True, **options)

    requirement = f"git+{root.as_uri()}"
    if source == "wheel":
        run("git", "clone", "-q", root, "clone")
        Path("clone/out_models/mine.pt").write_text("a user's own run")
        run("uv", "build", "-q", "--wheel", "--out-dir", "dist", "clone")
        (requirement,) = Path("dist").resolve().glob("*.whl")
        assert requirement.stat().st_size < 50e6
        assert b"mine.pt" not in requirement.read_bytes()
    run("uv", "venv", "-q", "--python", sys.executable, "env")
    pin = "--exclude-newer=2026-12-01T00:00:00Z"
    run("uv", "pip", "install", "-q", "--python", "env", pin, requirement)
    Path("empty").mkdir()
    arguments = ["validation", "--models", "transformer", "lstm", "--out-dir", "out"]
    run(tmp_path / "env/bin/mlc-score", *arguments, cwd="empty")
    assert [row["queries"] for row in table("empty/out/summary.csv")] == ["2000", "2000"]
    arguments = [
        "--probes",
        "keep_left",
        "--episodes",
        "3",
        "--models",
        "lstm",
        "--out-dir",
        "probed",
    ]
    run(tmp_path / "env/bin/mlc-battery", *arguments, cwd="empty")
    run(tmp_path / "env/bin/mlc-report", "out", "probed", "--out-dir", "report", cwd="empty")
    assert "keep_left" in Path("empty/report/index.html").read_text()
