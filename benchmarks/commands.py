"""Seconds of whole commands, as ratios to an earlier release that runs on the same machine."""

import argparse
import os
import subprocess
import sys
import time
from compileall import compile_dir
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas

from benchmarks.machine import save

_ROOT = Path(__file__).parents[1]
_SHIPPED = " ".join(f"results/{name}" for name in ("benchmark_analysis", "mechanism", "suite"))
_COMMANDS = {
    "validation": "eval.score validation --models transformer lstm --out-dir out",
    "quick": "eval.report --models transformer --quick --out-dir out",
    "standard": "eval.report --models transformer --out-dir out",
    "page": f"eval.report {_SHIPPED} --out-dir out",
    "first_step": "train --max-steps 1",
}
_USE_THE_CACHE = ("validation", "quick", "standard")
# One run of a short command can be a quarter off on a shared machine, so these give medians.
_ROUNDS = {"validation": 9, "quick": 3}


def _unpack(commit: str, folder: Path) -> Path:
    """Lay a commit out as the package that its wheel would install."""
    parts = ["scripts", "configs", "datasets", "out_models"]
    files = subprocess.check_output(["git", "archive", commit, "src", *parts], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True)
    for part in parts:
        (folder / part).rename(folder / "src/mlc_lab" / part)
    compile_dir(folder / "src", quiet=2)
    return folder / "src"


def _seconds(command: str, folder: Path, **environment: str) -> float:
    module, *words = command.split()
    words = [str(_ROOT / word) if word.startswith("results/") else word for word in words]
    line = [sys.executable, "-m", f"mlc_lab.scripts.{module}", *words]
    folder.mkdir()
    start = time.perf_counter()
    subprocess.run(line, env=os.environ | environment, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def _share_of_same_answers(then: Path, now: Path) -> float | None:
    keys, same = ["model", "condition", "episode", "input"], []
    for path in then.rglob("predictions.csv"):
        files = path, now / path.relative_to(then)
        theirs, ours = (pandas.read_csv(file, dtype=str, na_filter=False) for file in files)
        both = theirs.merge(ours, on=keys)
        same += (both["prediction_x"] == both["prediction_y"]).tolist()
    return sum(same) / len(same) if same else None


def _one_round(name: str, against: str) -> dict[str, float]:
    with TemporaryDirectory() as temporary:
        folder, command = Path(temporary), _COMMANDS[name]
        then = _seconds(command, folder / "then", PYTHONPATH=str(_unpack(against, folder)))
        # The first run fills the cache, and the second finds it.
        runs = {"first": command} | ({"later": command} if name in _USE_THE_CACHE else {})
        if name == "standard":
            runs["decoder"] = command.replace("transformer", "decoder")
        cache = str(folder / "cache")
        now = {run: _seconds(own, folder / run, MLC_CACHE=cache) for run, own in runs.items()}
        same = _share_of_same_answers(folder / "then", folder / "first")
    return {"then": then, **now} | ({} if same is None else {"same_answers": same})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", choices=_COMMANDS, default=[*_COMMANDS])
    parser.add_argument("--against", default="1902f2e", help="a commit (default: release 1.1.0)")
    parser.add_argument("--out", type=Path, default=Path("results_new/benchmarks/commands.json"))
    args = parser.parse_args()
    for part in ("src", "scripts"):  # As an installer does, lest every run compile it anew.
        compile_dir(_ROOT / part, quiet=2)
    times = {}
    for name in args.commands:
        rounds = [_one_round(name, args.against) for _ in range(_ROUNDS.get(name, 1))]
        times[name] = {key: median(own[key] for own in rounds) for key in rounds[0]}
        if "same_answers" in rounds[0]:
            times[name]["same_answers"] = min(own["same_answers"] for own in rounds)
        runs = (run for run in ("first", "later", "decoder") if run in rounds[0])
        times[name] |= {f"{run}_ratio": times[name]["then"] / times[name][run] for run in runs}
        print(name, ", ".join(f"{key} {value:.3f}" for key, value in times[name].items()))
        save(args.out, {"against": args.against, "times": times})


if __name__ == "__main__":
    main()
