"""Minutes until 80% on the dev set: the decoder, beside the published architecture."""

import argparse
from pathlib import Path
from typing import Any

from benchmarks.machine import compare, in_fresh_process, save
from benchmarks.timed import TimedRun
from mlc_lab.tasks.colours.benchmark import BENCHMARK

_ACCURACY = 0.8
_SECONDS_BETWEEN_SCORES = 15
_RUNS = {
    "decoder": ("mlc_decoder", "train_config_decoder.json"),
    "transformer with hand-initialised heads": ("mlc_transformer", "train_config.json"),
    "transformer from random weights": ("mlc_transformer", "train_config_random_weights.json"),
}


def _race(model: str, recipe: str, most_minutes: float) -> dict[str, Any]:
    """Train until the accuracy is reached, the time is up or the recipe ends."""
    timed = TimedRun(model, recipe, {}, Path(BENCHMARK))
    while True:
        timed.train_until(timed.run.history.seconds + _SECONDS_BETWEEN_SCORES)
        point = timed.point()
        minutes, accuracy = point["seconds"] / 60, point["held_out_accuracy"]
        has_ended = timed.run.step == timed.run.plan.train.total_steps
        if accuracy >= _ACCURACY or minutes >= most_minutes or has_ended:
            return {"minutes": minutes, "episodes": point["episodes"], "percent": 100 * accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=180, help="the most for each network")
    out = Path("results_new/benchmarks/time_to_accuracy.json")
    parser.add_argument("--out", type=Path, default=out)
    args = parser.parse_args()
    runs = {name: in_fresh_process(_race, *run, args.minutes) for name, run in _RUNS.items()}
    compare(runs, "minutes", "decoder")
    save(args.out, {"runs": runs})


if __name__ == "__main__":
    main()
