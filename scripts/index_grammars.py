"""Write the indices of training grammars and episodes that ship with datasets/data_algebraic."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlc_lab.tasks.colours.drawing import INDEX_FILE, write_index
from mlc_lab.tasks.datasets import BENCHMARK, KEYS_FILE, load_split

from .command_line import Parser, reporting


def main(argv: Sequence[str] | None = None) -> None:
    Parser(prog="python -m scripts.index_grammars", description=__doc__).parse_args(argv)
    path = Path("datasets", BENCHMARK, INDEX_FILE)
    with reporting("index_grammars"):
        episodes = load_split(BENCHMARK, "train")
        write_index(path, (episode.grammar for episode in episodes if episode.grammar))
        np.save(path.with_name(KEYS_FILE), sorted(episode.content_key() for episode in episodes))
    print(f"Wrote {path} and {KEYS_FILE}")


if __name__ == "__main__":
    main()
