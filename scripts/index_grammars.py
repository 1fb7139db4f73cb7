"""Write the index of training grammars that ships with datasets/data_algebraic."""

from collections.abc import Sequence
from pathlib import Path

from mlc_lab.tasks.colours.grammar_index import INDEX_FILE, write_index
from mlc_lab.tasks.files.datasets import BENCHMARK, load_split

from .command_line import Parser, reporting


def main(argv: Sequence[str] | None = None) -> None:
    Parser(prog="python -m scripts.index_grammars", description=__doc__).parse_args(argv)
    path = Path("datasets", BENCHMARK, INDEX_FILE)
    with reporting("index_grammars"):
        episodes = load_split(BENCHMARK, "train")
        write_index(path, (episode.grammar for episode in episodes if episode.grammar))
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
