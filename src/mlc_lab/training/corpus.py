"""What a run learns from: a dataset or a mixture, checked, and with some episodes set aside."""

import hashlib
import json
import logging
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from mlc_lab.base.errors import UserError, naming
from mlc_lab.core.episodes import Episode, Vocabulary, case_matches, check_source
from mlc_lab.core.task import Longest, Stored
from mlc_lab.tasks.colours.benchmark import training_survey
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.drawing import Sampling
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.colours.sampler import Exclusion
from mlc_lab.tasks.colours.structure import Tally
from mlc_lab.tasks.datasets import (
    LazyEpisodes,
    check_is_for_training,
    content_hash,
    is_benchmark,
    is_drawn_on_demand,
    load_split,
)
from mlc_lab.tasks.episode_files import format_episode
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.mixtures import (
    Component,
    Mixture,
    MixtureItem,
    about_item,
    dataset_distribution,
    distribution_of,
    open_mixture,
    read_mixture,
)
from mlc_lab.training.config import DatasetConfig, TrainConfig

_EPISODES_TALLIED, _EPISODES_WITH_EVERY_TOKEN = 1000, 100
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    mixture: Mixture
    held_out: Sequence[Episode]
    """The episodes set aside to choose a checkpoint. They never come from the `val/` split."""
    vocabulary: Vocabulary
    sha256: str
    components: Mapping[str, Sequence[Component]] = field(default_factory=dict)
    """The recorded distribution of each part of the mixture, by the part's name."""
    came_out: Mapping[str, Any] = field(default_factory=dict)
    primitives: frozenset[str] | None = None
    """The output tokens that a composite reward counts as primitives. None is all."""
    held_out_name: str = "dev episodes"
    content_keys: Collection[int] = ()
    """The content keys of the datasets other than the benchmark, and of a sampler's first draws."""
    also_logged_as: Sequence[str] = ()
    """Further keys under which the log holds the accuracy on `held_out`."""

    @cached_property
    def has_fixed_names(self) -> bool:
        """Whether training must not rename tokens. A task other than the colours does its own."""
        return any("task" in part for part in self.distribution())

    def distribution(self, seed: int = 0, episodes: int | None = None) -> list[Component]:
        """Give what was trained on, less the items that so many episodes never drew."""
        names = self.components if episodes is None else self.mixture.drawn(seed, episodes)
        return [part for name, own in self.components.items() if name in names for part in own]


class Survey(NamedTuple):
    """What reading a whole training split shows."""

    words: Collection[str]
    colours: Collection[str]
    sha256: str
    came_out: Mapping[str, Any]
    longest: Sequence[int]
    """The most tokens on each side of a pair. Empty if all episodes are designed."""
    has_designed: bool
    content_keys: Collection[int]


class _Dataset(NamedTuple):
    trained: Stored
    aside: Sequence[Episode]
    survey: Survey


def _if_unchanged(
    name: str, episodes: Sequence[Episode], checksums: Sequence[int], index: int
) -> Episode:
    """Read an episode again, and refuse it if it has changed since the run began."""
    try:
        episode = episodes[index]
        if _checksum(episode) != checksums[index]:
            raise UserError(f"{episode.where} holds another episode.")
    except UserError as error:
        raise UserError(
            f"The dataset {name} changed during the run. Any checkpoint saved before is "
            f"kept. Restore the data and give --resume, or start a new run. {error}"
        ) from None
    return episode


def _checksum(episode: Episode) -> int:
    return zlib.crc32(format_episode(episode).encode())


def load_corpus(
    config: DatasetConfig,
    train: TrainConfig,
    seed: int = 0,
    known: Vocabulary | None = None,
    family: Family = COLOURS,
) -> Corpus:
    """Load and check a run's data. `known` is the vocabulary of the run's parent, if any."""
    if config.mixture is None:
        trained, aside, found = _open(config.data_dir, config.condition, train, known)
        corpus = Corpus(
            Mixture.of(trained),
            aside,
            known or _vocabulary({*found.words}, {*found.colours}, aside),
            found.sha256,
            {"": dataset_distribution(config.data_dir)},
            found.came_out,
            content_keys=found.content_keys,
        )
    else:
        corpus = _load_mixture(config, train, seed, known, family)
    aside = [corpus.vocabulary.respell(episode, "the network") for episode in corpus.held_out]
    words, colours = corpus.vocabulary.words, corpus.vocabulary.colours
    if train.rename and not corpus.has_fixed_names and (shared := sorted({*words} & {*colours})):
        _log.warning(
            "%r stands in inputs and in outputs, and the recipe renames those apart. If the task "
            'is to copy tokens, set "rename" to false.',
            shared[0],
        )
    if config.condition == "retrieve":
        aside = [replace(episode, queries=episode.support, tags=()) for episode in aside]
    return replace(corpus, held_out=aside)


def _load_mixture(
    config: DatasetConfig, train: TrainConfig, seed: int, known: Vocabulary | None, family: Family
) -> Corpus:
    items, datasets = read_mixture(config.mixture, family), {}
    for item in items:
        if item.data_dir:
            with naming(about_item(item.name)):
                found = _open(item.data_dir, config.condition, train, known)
            datasets[item.data_dir] = found
    reported = load_split(family.benchmark, "val") if family.benchmark else ()
    vocabulary = known or family.vocabulary_for(item.design for item in items if item.design)
    excluded = Exclusion(episode.grammar for episode in reported if episode.grammar)
    sampling = Sampling(vocabulary=vocabulary, excluded=excluded)
    mixture = open_mixture(items, "train", sampling, lambda name: datasets[name].trained)
    others = open_mixture(items, "aside", sampling, lambda name: Stored(datasets[name].aside))
    aside = [others.at(0, position)[1] for position in range(train.held_out_episodes)]
    aside = aside if family.has_supports else list(dict.fromkeys(aside))
    surveys = [dataset.survey for dataset in datasets.values()]
    used: list[Survey | Vocabulary] = [*surveys]
    if len(datasets) < len(items):
        used.append(sampling.vocabulary)
    words = {word for source in used for word in source.words}
    colours = {colour for source in used for colour in source.colours}
    tally, keys = Tally(), {key for found in surveys for key in found.content_keys}
    keys.update(episode.content_key() for episode in family.stored_episodes())
    for position in range(min(_EPISODES_TALLIED, train.total_steps * train.batch_size)):
        name, episode = mixture.at(seed, position)
        with naming(about_item(name)):
            _check_episode(episode, config.condition)
        tally.count(episode, name)
        keys.add(episode.content_key())
    return Corpus(
        mixture,
        aside,
        known or (_vocabulary(words, colours, aside) if family.has_supports else vocabulary),
        _mixture_hash(items, surveys, aside),
        {item.name: distribution_of([item]) for item in items},
        tally.record(),
        family.primitives,
        family.held_out_name,
        keys,
    )


def _mixture_hash(
    items: Sequence[MixtureItem], datasets: Iterable[Survey], aside: Sequence[Episode]
) -> str:
    contents = [
        (item.share, (item.name, item.design.record()) if item.design else None) for item in items
    ]
    hashes = [dataset.sha256 for dataset in datasets]
    # An object in memory has no hash of its own, so what it draws stands for one.
    if any("object" in item.family.record.get("task", ()) for item in items):
        hashes.append(content_hash(aside))
    return hashlib.sha256(json.dumps([contents, hashes]).encode()).hexdigest()


def _open(data_dir: str, condition: str, train: TrainConfig, known: Vocabulary | None) -> _Dataset:
    check_is_for_training(data_dir)
    episodes = load_split(data_dir, "train")
    if len(episodes) < 2:
        raise UserError(
            f"{data_dir} has one training episode. Give it two or more, so that one can "
            "be set aside."
        )
    if is_drawn_on_demand(data_dir, "train"):
        found = Survey(**training_survey())
        survey(episodes[:_EPISODES_WITH_EVERY_TOKEN], condition, known)  # For its refusals.
    else:
        found, checksums = survey(episodes, condition, known)
        checked = partial(_if_unchanged, data_dir, episodes, checksums)
        episodes = LazyEpisodes(checked, range(len(episodes)))
    if is_benchmark(Path(data_dir), "train"):  # Its keys ship with it.
        found = found._replace(content_keys=())
    cut = len(episodes) - min(train.held_out_episodes, max(1, len(episodes) // 10))
    longest = Longest(*found.longest) if found.longest else None
    return _Dataset(Stored(episodes[:cut], longest, found.has_designed), episodes[cut:], found)


def survey(
    episodes: Sequence[Episode], condition: str, known: Vocabulary | None = None
) -> tuple[Survey, list[int]]:
    """Read every episode, so that a bad file stops a run at once. Also give their checksums."""
    words: set[str] = set()
    colours: set[str] = set()
    shapes: set[tuple[int, int]] = set()
    designed: set[bool] = set()
    checksums: list[int] = []
    tally, keys = Tally(), set[int]()

    def checked() -> Iterator[Episode]:
        for episode in tqdm(episodes, "Checking", unit=" episodes", leave=False, disable=None):
            _check_episode(episode, condition)
            if known:
                known.respell(episode, "the checkpoint of --init-from")
            words.update(episode.words())
            colours.update(episode.colours())
            tally.count(episode)
            designed.add(episode.designed)
            if not episode.designed:
                shapes.update([(len(i), len(o)) for i, o in episode.support + episode.queries])
            keys.add(episode.content_key())
            checksums.append(_checksum(episode))
            yield episode

    sha256 = content_hash(checked())
    longest = [*map(max, zip(*shapes, strict=True))]
    found = sorted(words), sorted(colours), sha256, tally.record(), longest, any(designed), keys
    return Survey(*found), checksums


def _vocabulary(words: set[str], colours: set[str], aside: Sequence[Episode]) -> Vocabulary:
    def tokens(used: set[str], default: tuple[str, ...]) -> tuple[str, ...]:
        is_default = used.issubset({*default, *(case_matches(used, default) if respells else ())})
        return default if is_default else tuple(sorted(used))

    usual, respells = DEFAULT_VOCABULARY, all(episode.support for episode in aside)
    return Vocabulary(tokens(words, usual.words), tokens(colours, usual.colours))


def _check_episode(episode: Episode, condition: str) -> None:
    check_source(episode, "training")
    if condition == "retrieve" and not episode.support:
        lacking = "support"
    elif condition == "algebraic+biases" and episode.grammar is None:
        lacking = "grammar"
    else:
        return
    raise UserError(
        f"{episode.where} has no {lacking}, which the training condition {condition} "
        'needs. Add one, or set "condition" to "algebraic".'
    )
