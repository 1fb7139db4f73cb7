"""The README and the tutorial, line by line, as a newcomer runs them. They install the last commit.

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
}
PINNED = "--exclude-newer=2026-12-01T00:00:00Z"


def shell(line, folder="."):
    # Or uv would find the environment that runs this test.
    environment = {key: value for key, value in os.environ.items() if key != "VIRTUAL_ENV"}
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
        assert wheel.stat().st_size < 50e6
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


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12"])
@pytest.mark.parametrize("source", ["clone", "wheel", "git"])
def test_the_readme_and_the_tutorial_work_as_typed(root, source, python):
    if not shutil.which("uv") or not (root / ".git").exists():
        pytest.skip("This needs uv and a git checkout.")
    install(source, python, root)
    readme, tutorial = (
        (root / name).read_text() for name in ("README.md", "docs/guides/write-a-probe.md")
    )
    for name, content in re.findall(r"`(\w+\.json)`:\n\n```json\n(.*?)```", tutorial, re.DOTALL):
        Path("work", name).write_text(content)
    lines = commands(readme) + commands(tutorial)
    # Only a clone has the tests, and on this Python they are being run already.
    if source != "clone" or sys.version.startswith(f"{python}."):
        lines.remove("uv run pytest")

    torch_builds = set()
    for line in lines:
        shell(smaller(line), "work")
        (record,) = Path("work/.venv").glob(f"lib/python{python}/*/torch-*.dist-info/RECORD")
        torch_builds.add((record, record.stat().st_mtime_ns))

    assert len(torch_builds) == 1
    assert "swap_span" in Path("work/results_new/report/index.html").read_text()
    page = Path("work/results_new/tutorial/report/index.html").read_text()
    # Below the profile, and once for each choice of queries.
    tests = page.partition('id="verdicts"')[2]
    assert (tests.count("<small>trained on<"), tests.count("<small>not trained on<")) == (2, 6)
    if source == "clone":
        changed = shell("git status --porcelain", "work").split()[1::2]
        assert changed == [".python-version", "my_mixture.json", "my_probes.json"]
