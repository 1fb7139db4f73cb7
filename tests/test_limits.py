import json
import os
import re
import subprocess
import sys

import at_the_limits
import pytest
from at_the_limits import HUGE, ROWS, work_at_limits

from mlc_lab.base.text import MIB
from mlc_lab.models.contract import MAX_TENSORS, MAX_WEIGHTS
from mlc_lab.studies.support.checks import MAX_ENTRIES
from mlc_lab.studies.support.networks import _MAX_GIB


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
@pytest.mark.parametrize("pace", ["quick", pytest.param("slow", marks=pytest.mark.slow)])
def test_work_at_a_limit_is_taken_on_and_more_is_refused_within_capped_memory_and_time(pace):
    child = subprocess.run(
        [sys.executable, at_the_limits.__file__, pace],
        # Each thread's stack and buffers would count against the cap.
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    refusals = json.loads(child.stdout)
    for (row, limit, work), (at, past) in zip(work_at_limits(pace), refusals["edges"], strict=True):
        assert at is None, (row, work)
        named = {"Nesting": [limit + 1]}.get(row, [limit, f"{limit:,}", f"{limit // MIB} MiB"])
        expected = ["unknown"] if "searched" in row else named
        assert any(str(words) in (past or "") for words in expected), (row, work, past)
    for (work, words), refusal in zip(HUGE[pace], refusals["huge"], strict=True):
        assert words in (refusal or "") if words else refusal is None, (work, refusal)


def test_the_manual_states_the_limits_that_the_code_has(root):
    page = (root / "docs/reference/limits.md").read_text().partition("## Time and memory")[0]
    rows = re.findall(r"^\| ([^|]+) \| ([\d,]+)( MiB)? \|", page, re.MULTILINE)
    stated = {row: int(n.replace(",", "")) * (MIB if unit else 1) for row, n, unit in rows}
    # The tests of the support conditions pass these two.
    others = {"Entries of a Jacobian": MAX_ENTRIES, "Images of a support study": _MAX_GIB * 2**30}
    # And those of training these.
    others |= {"Weights of a network": MAX_WEIGHTS, "Tensors of a network": MAX_TENSORS}
    assert stated == {row: limit for row, (limit, _, _) in ROWS.items()} | others
