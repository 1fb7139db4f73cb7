"""Write the indices that ship in place of the training split of datasets/data_algebraic."""

import lzma
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from mlc_lab.base.store import manifest_text
from mlc_lab.core.episodes import Episode
from mlc_lab.tasks.colours import benchmark
from mlc_lab.tasks.colours.benchmark import OriginalSampler, shipped_file
from mlc_lab.tasks.datasets import DatasetPlan, original_episodes
from mlc_lab.training.corpus import survey

from .command_line import Parser, reporting

_DRAWS_IN_A_BLOCK = 624


class _Watched(OriginalSampler):
    latest_start: ClassVar[list[Any]] = []

    def attempt(self, *arguments: Any) -> Episode:
        self.latest_start[:] = self.states
        return super().attempt(*arguments)


def _draws_between(earlier: Any, later: Any) -> int:
    generator = np.random.MT19937()
    generator.state = earlier
    draws = (later["state"]["pos"] - earlier["state"]["pos"]) % _DRAWS_IN_A_BLOCK
    generator.random_raw(draws, output=False)
    while not np.array_equal(generator.state["state"]["key"], later["state"]["key"]):
        generator.random_raw(_DRAWS_IN_A_BLOCK, output=False)
        draws += _DRAWS_IN_A_BLOCK
    return int(draws)


def main(argv: Sequence[str] | None = None) -> None:
    Parser(prog="python -m scripts.index_grammars", description=__doc__).parse_args(argv)
    with reporting("index_grammars"):
        episodes, draws, start = [], [], OriginalSampler(0).states
        for split, _, drawn in original_episodes(DatasetPlan(sampler="original"), _Watched):
            if split == "train":
                episodes.append(drawn.episode)
                draws.append([*map(_draws_between, start, _Watched.latest_start)])
                start = [*_Watched.latest_start]
        rules = ("\t".join(map(str, e.grammar.rules)) + "\n" for e in episodes if e.grammar)
        shipped_file(benchmark.GRAMMARS).write_bytes(lzma.compress("".join(rules).encode()))
        np.savez_compressed(
            shipped_file(benchmark.DRAWS), draws=np.array(draws, np.uint32).T.copy()
        )
        found, _ = survey(episodes, "algebraic")
        np.save(shipped_file(benchmark.KEYS), sorted(found.content_keys))
        text = manifest_text(found._replace(content_keys=())._asdict())
        shipped_file(benchmark.SURVEY).write_text(text)
    print(f"Wrote the indices to {shipped_file('')}")


if __name__ == "__main__":
    main()
