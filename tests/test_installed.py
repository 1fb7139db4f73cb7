"""The README and three guides, line by line, as a newcomer runs them. They install the last commit.

Flags are added that make the long commands small. MLC_LAB_FULL_SIZE=1 leaves those out.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SMALLER = {
    "mlc-score": "--episodes 5",
    "mlc-report --models": "--episodes 1",
    "mlc-battery": "--episodes 2",
    "mlc-train": "--max-steps 2",
    "mlc-inspect": "--episodes 4",
}
PINNED = "--exclude-newer=2026-12-01T00:00:00Z"


def shell(line, folder="."):
    # Or uv would find the environment that runs this test, and a command would use one core.
    ours = ("VIRTUAL_ENV", "OMP_NUM_THREADS", "PYTEST_XDIST_WORKER")
    environment = {key: value for key, value in os.environ.items() if key not in ours}
    done = subprocess.run(
        line, shell=True, cwd=folder, env=environment, text=True, capture_output=True, check=False
    )
    assert done.returncode == 0, f"{line}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def install(source, python, root):
    """Leaves a folder `work`, in which `uv run` finds mlc-lab."""
    if source == "clone":
        shell(f"git clone -q {root.as_uri()} work")
        Path("work/.python-version").write_text(python)
        return
    requirement = f"git+{root.as_uri()}"
    if source == "wheel":
        shell(f"git clone -q {root.as_uri()} clone")
        Path("clone/out_models/mine.pt").write_text("a user's own run")
        shell("uv build -q --wheel --out-dir dist clone")
        (wheel,) = Path("dist").resolve().glob("*.whl")
        assert wheel.stat().st_size < 35e6
        assert b"mine.pt" not in wheel.read_bytes()
        requirement = wheel.as_uri()
    shell(f"uv venv -q --python {python} work/.venv")
    shell(f"uv pip install -q {PINNED} {requirement}", "work")


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    return [line for block in blocks for line in block.splitlines()]


def smaller(line):
    added = [flags for start, flags in SMALLER.items() if line.startswith(f"uv run {start}")]
    return line if os.environ.get("MLC_LAB_FULL_SIZE") else " ".join([line, *added])


def follow(page):
    """Saves the files that the page gives, and runs its commands in the folder `work`."""
    for name, content in re.findall(r"`(\w+\.\w+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        Path("work", name).write_text(content)
    builds = set()
    for line in commands(page):
        shell(smaller(line), "work")
        (record,) = Path("work/.venv").glob("lib/python*/*/torch-*.dist-info/RECORD")
        builds.add((record, record.stat().st_mtime_ns))
    return builds


def check_the_tutorial():
    page = Path("work/results_new/tutorial/report/index.html").read_text()
    # Below the profile, and once for each choice of queries.
    tests = page.partition('id="verdicts"')[2]
    assert (tests.count("<small>trained on<"), tests.count("<small>not trained on<")) == (2, 6)


def check_the_learner():
    assert "Lookup" in Path("work/results_new/lookup_report/index.html").read_text()


def check_the_inspection():
    findings = Path("work/results_new/inside_report/tables/mechanism.findings.csv").read_text()
    assert all(name in findings for name in ("decode", "attention", "ablate", "patch", "attribute"))


GUIDES = {
    "write-a-probe": check_the_tutorial,
    "test-a-learner": check_the_learner,
    "look-inside": check_the_inspection,
}


# Each way to install and each Python, though not each pair of them, which takes twice as long.
@pytest.mark.parametrize(
    ("source", "is_this_python", "guides"),
    [
        pytest.param("clone", False, ["write-a-probe"], marks=pytest.mark.release),
        pytest.param("wheel", True, [], marks=pytest.mark.slow),
        pytest.param("wheel", True, ["write-a-probe", "test-a-learner"], marks=pytest.mark.release),
        pytest.param("git", False, ["look-inside"], marks=pytest.mark.release),
    ],
)
def test_the_readme_and_the_guides_work_as_typed(root, source, is_this_python, guides):
    if not shutil.which("uv") or not (root / ".git").exists():
        pytest.skip("This needs uv and a git checkout.")
    this, other = ("3.11", "3.12") if sys.version_info[:2] == (3, 11) else ("3.12", "3.11")
    python = this if is_this_python else other
    install(source, python, root)
    readme = (root / "README.md").read_text()
    # Only a clone has the tests.
    torch_builds = follow(readme if source == "clone" else readme.replace("uv run pytest\n", ""))
    assert "swap_span" in Path("work/results_new/report/index.html").read_text()
    (snippet,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    if source == "wheel":
        Path("work/snippet.py").write_text(snippet)
        assert shell("uv run python snippet.py", "work").startswith("BLUE BLUE BLUE\n")
        assert Path("work/length.png").exists()

    for guide in guides:
        torch_builds |= follow((root / f"docs/guides/{guide}.md").read_text())
        GUIDES[guide]()

    ((record, _),) = torch_builds
    assert f"python{python}" in record.parts
    if source == "clone":
        changed = shell("git status --porcelain", "work").split()[1::2]
        assert changed == [".python-version", "my_mixture.json", "my_probes.json"]
