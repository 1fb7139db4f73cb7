"""The suite in several processes."""

import os
import subprocess
import sys
from multiprocessing import active_children
from pathlib import Path

import pytest

from mlc_lab import UserError, experiments
from mlc_lab.experiments.standard import usual_jobs
from mlc_lab.tasks.shortcuts import Nearest


@pytest.mark.slow
def test_two_jobs_write_what_one_does_and_a_refusal_ends_them_all():
    few = {
        "episodes": 1,
        "quick": True,
        "drawing": experiments.Drawing(exclude="none", training_data=[]),
    }
    alone, shared = (experiments.suite(["nearest"], f"{n}", jobs=n, **few) for n in (1, 2))
    assert [r.path.name for r in shared] == [r.path.name for r in alone]
    assert [r.table() for r in shared] == [r.table() for r in alone]
    with pytest.raises(UserError, match="with the seed 0, not 1"):
        experiments.suite(["nearest"], "2", jobs=2, seed=1, **few)
    assert not active_children()


FORKED = """
import functools, os
from mlc_lab.base.workers import import_for_workers, parallel_map
import_for_workers("colorsys")
os.environ["SET_LATER"] = "seen"
asked = "__import__('os').environ['SET_LATER'], 'colorsys' in __import__('sys').modules"
print(*next(parallel_map([functools.partial(eval, asked)], 2, "--jobs")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Workers are forks on Linux alone.")
@pytest.mark.parametrize(("depth", "is_imported"), [(0, True), (80, False)])
def test_workers_share_imports_where_they_can_and_get_the_present_environment(depth, is_imported):
    folder = Path("t" * depth).resolve() if depth else Path("/tmp")
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"TMPDIR": str(folder)}
    said = subprocess.check_output([sys.executable, "-c", FORKED], env=environment, text=True)
    assert said == f"seen {is_imported}\n"


def test_a_users_class_gets_one_process_unless_more_are_asked_for():
    assert usual_jobs({"m": "mine.py:Mine"}, "cpu") == 1


@pytest.mark.parametrize("model", [Nearest(), "openai:any"])
def test_what_may_not_bear_a_second_process_gets_none(model):
    assert usual_jobs({"m": model}, "cpu") == 1
    with pytest.raises(UserError, match="--jobs is for"):
        experiments.suite([model], "out", jobs=2)
    assert not Path("out").exists()


@pytest.mark.slow
def test_training_and_the_workers_server_end_without_a_word(train_arguments):
    for command in (["train", *train_arguments(), "--max-steps=1"], ["eval.preload"]):
        line = [sys.executable, "-m", f"mlc_lab.scripts.{command[0]}", *command[1:]]
        assert "leak" not in subprocess.run(line, check=True, capture_output=True, text=True).stderr


LOGGING = """
class Logs:
    log = open("asked.txt", "w")

    def answer(self, support, queries):
        self.log.write("asked")
        return queries
"""


def test_a_file_that_a_learner_leaves_open_is_written_out_at_exit():
    Path("mine.py").write_text(LOGGING)
    command = ["mlc_lab.scripts.ask", "--models", "mine.py:Logs", "--support", "a->A", "a"]
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    assert Path("asked.txt").read_text() == "asked"
