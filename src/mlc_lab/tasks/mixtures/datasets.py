"""A mixture as a dataset on disk."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlc_lab.base.errors import UserError, naming
from mlc_lab.core.episodes import Episode
from mlc_lab.core.sources import Stored
from mlc_lab.tasks.colours.designs.sampling import Sampling
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.colours.samplers.rejection import Drawn, Excluded
from mlc_lab.tasks.colours.tally import Tally
from mlc_lab.tasks.files.datasets import load_split
from mlc_lab.tasks.files.episode_text import format_episode, parse_episode
from mlc_lab.tasks.files.generation import DatasetPlan, Draw
from mlc_lab.tasks.files.splits import FORMAT_VERSION
from mlc_lab.tasks.mixtures.distributions import distribution_of
from mlc_lab.tasks.mixtures.items import Item
from mlc_lab.tasks.mixtures.streams import about_item, open_mixture

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MixedPlan(DatasetPlan):
    items: Sequence[Item] = ()

    def check(self) -> None:
        if self.sampler != "fast":
            raise UserError("A mixture is drawn by the fast sampler. Drop --sampler.")
        for name in filter(None, (item.data_dir for item in self.items)):
            self._check_dataset(name)

    def drawing(self, split: str, excluded: Excluded) -> Draw:
        sampling = Sampling(excluded=excluded)
        mixture = open_mixture(
            self.items, split, sampling, lambda dataset: Stored(load_split(dataset, split))
        )

        def draw(index: int) -> tuple[str, Drawn]:
            name, episode = mixture.at(self.seed, index)
            if any(item.family is not COLOURS for item in self.items):
                _check_fits_a_file(episode)
            return name, Drawn(episode, 0, 0)

        return draw

    def describe(self, redrawn: Mapping[str, int], tally: Tally) -> dict[str, Any]:
        drawn = tally.items
        for name in (item.name for item in self.items if item.name not in drawn):
            _log.warning("No training episode is of the item %r. Raise its weight.", name)
        distribution = distribution_of([item for item in self.items if item.name in drawn])
        return {
            **{"format_version": FORMAT_VERSION, "sampler": self.sampler, "seed": self.seed},
            "train": {"episodes": self.training_episodes, "distribution": distribution},
            "val": {"episodes": self.validation_episodes},
        }

    def _check_dataset(self, name: str) -> None:
        with naming(about_item(name)):
            train = load_split(name, "train")
            validation = load_split(name, "val") if self.validation_episodes else ()
        if validation and validation[0].source == train[0].source:
            raise UserError(
                f"{about_item(name)} has no val/ of its own, so training episodes would "
                "stand in validation. Name a dataset's folder, or give --nsamp_val 0."
            )
        if len(train) < self.training_episodes:
            _log.warning(
                "%s has only %d episodes, so some may be written twice. Those that mlc-train sets "
                "aside would then be trained on too; streaming the mixture avoids that.",
                *(name, len(train)),
            )


def _check_fits_a_file(episode: Episode) -> None:
    with naming(f"{episode.where} does not fit the format of an episode's file"):
        read = parse_episode(format_episode(episode), id=episode.id, source="as written")
        if read != replace(episode, tags=()):
            raise UserError(
                "a note is blank, has several lines, or looks like a rule or a comment."
            )
    if episode.tags or episode.condition:
        raise UserError(
            f"{episode.where} has tags or a condition, for which an episode's file has no room. "
            "Give them as the task's measures, or train and score with --task itself."
        )
