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
import mlc_lab.models
from mlc_lab.base.provenance import file_hash

MODELS = ("transformer", "lstm", "relational")


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_shipped_results_are_those_of_the_shipped_checkpoints(root):
    shipped = root / "results" / "validation"
    score(["validation", "--models", *MODELS, "oracle", "--out-dir", "out"])
    models = json.loads((shipped / "run.json").read_text())["models"]
    for name in MODELS:
        assert models[name]["identity"]["sha256"] == file_hash(root / "out_models" / f"{name}.pt")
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
    assert all(f"{accuracy:.2%}" in readme for accuracy in then.values())


def test_figures_are_redrawn_from_the_results(root):
    figures.main(["--results", str(root / "results"), "--out-dir", "drawn"])
    drawn = {path.name for path in Path("drawn").iterdir()}
    assert drawn == {path.name for path in (root / "figures").iterdir()} - {"README.md"}


@pytest.mark.parametrize(
    "command",
    [
        "train --help",
        "eval.score validation --help",
        "eval.score validation --models oracle --out-dir out",
        "generate --data_dir d --nsamp_train 2 --nsamp_val 2",
    ],
)
def test_what_needs_no_network_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", *f"mlc_lab.scripts.{command}".split()]
    report = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "mlc_lab" in imported
    assert "torch" not in imported


def test_the_public_names():
    assert " ".join(mlc_lab.__all__) == "Example Learner NoAnswer Task UserError Vocabulary Words"
    assert " ".join(mlc_lab.models.__all__) == "Architecture ModelConfig padded"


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
