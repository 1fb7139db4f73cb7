"""Faults of evaluation tools that no other file tests. README.md in this folder lists them all."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mlc_lab.scripts.eval.battery import main as battery
from mlc_lab.scripts.generate import main as generate

from mlc_lab.base import atomic
from mlc_lab.tasks.datasets import open_split

TINY_GRAMMAR = (
    "--data_dir d --nsamp_train 1 --nsamp_val 20 --nprims_grammar_val 2 --maxlen_grammar_val 2"
)
KILLED_WHILE_SAVING = """
import os, pathlib, signal
from mlc_lab.base import atomic
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
atomic.write_bytes(pathlib.Path("net.pt"), b"new")
"""


@pytest.mark.parametrize("sampler", ["fast", "original"])
def test_few_possible_pairs_stay_disjoint_or_are_refused(refusal, sampler):
    flags = [*TINY_GRAMMAR.split(), "--sampler", sampler]
    assert "need 24 distinct pairs" in refusal(generate, *flags)
    generate([*flags, "--nsupport_grammar_val=4", "--nquery_grammar_val=2"])
    for episode in open_split(Path("d"), "val"):
        assert len({pair.input for pair in episode.support + episode.queries}) == 6


def test_three_operators_in_two_tokens_are_refused_with_the_conflict(refusal):
    probe = {"name": "p", "options": {"query": {"maxlen_input": 2, "min_func_count": 3}}}
    Path("p.json").write_text(json.dumps([probe]))
    message = refusal(battery, "--probe-file=p.json", "--preview", "--exclude=none")
    assert "maxlen_input" in message
    assert "func_count" in message


def test_a_kill_while_saving_leaves_the_previous_file_and_the_next_save_tidies_up():
    Path("net.pt").write_bytes(b"old")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING], check=False)
    assert (killed.returncode, Path("net.pt").read_bytes()) == (-signal.SIGKILL, b"old")
    atomic.write_bytes(Path("net.pt"), b"new")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"net.pt": b"new"}


def test_every_listed_fault_names_tests_that_exist(root):
    rows = re.findall(r"^\| (?!Case).*", (root / "tests/README.md").read_text(), re.MULTILINE)
    source = "".join(path.read_text() for path in root.glob("tests/**/test_*.py"))
    assert len(rows) >= 22
    for row in rows:
        names = re.findall(r"`(test_\w+)`", row)
        assert names, row
        assert [name for name in names if f"def {name}(" not in source] == []
