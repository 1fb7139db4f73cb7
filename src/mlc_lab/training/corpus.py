"""A dataset's training split, checked and with some episodes set aside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.data.datasets import content_hash, load_split
from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.data.episodes import Episode
from mlc_lab.data.vocabulary import Vocabulary, case_matches
from mlc_lab.training.config import DatasetConfig


@dataclass(frozen=True)
class Corpus:
    episodes: Sequence[Episode]
    held_out: Sequence[Episode]
    """For choosing a checkpoint. The `val/` split, which gets reported, is never read."""
    vocabulary: Vocabulary
    sha256: str
    longest_input: int
    longest_output: int


def load_corpus(config: DatasetConfig, held_out: int, known: Vocabulary | None = None) -> Corpus:
    """Reads every episode once, so that a bad file stops the run now and not hours later."""
    if Path(config.data_dir).name == "val":
        raise UserError(
            f"data_dir is {config.data_dir}, a validation split, and scores on it would mean "
            "nothing after training on it. Name the dataset's folder instead."
        )
    episodes = load_split(config.data_dir, "train")
    if len(episodes) < 2:
        raise UserError(
            f"{config.data_dir} has one training episode. Give it two or more, so that one can "
            "be set aside."
        )
    words: set[str] = set()
    colours: set[str] = set()
    shapes: set[tuple[int, int]] = set()

    def checked() -> Iterator[Episode]:
        for episode in tqdm(episodes, "Checking", unit=" episodes", leave=False, disable=None):
            _check_condition(episode, config)
            if known:
                known.respell(episode, "the checkpoint of --init-from")
            words.update(episode.words())
            colours.update(episode.colours())
            shapes.update([(len(i), len(o)) for i, o in episode.support + episode.queries])
            yield episode

    sha256 = content_hash(checked())
    vocabulary = known or Vocabulary(
        _tokens(words, DEFAULT_VOCABULARY.words), _tokens(colours, DEFAULT_VOCABULARY.colours)
    )
    cut = len(episodes) - min(held_out, max(1, len(episodes) // 10))
    aside = [vocabulary.respell(episode, "the network") for episode in episodes[cut:]]
    if config.condition == "retrieve":
        aside = [replace(episode, queries=episode.support, tags=()) for episode in aside]
    longest_input, longest_output = map(max, zip(*shapes, strict=True))
    return Corpus(episodes[:cut], aside, vocabulary, sha256, longest_input, longest_output)


def _tokens(used: set[str], default: tuple[str, ...]) -> tuple[str, ...]:
    is_default = used.issubset({*default, *case_matches(used, default)})
    return default if is_default else tuple(sorted(used))


def _check_condition(episode: Episode, config: DatasetConfig) -> None:
    if config.condition == "retrieve" and not episode.support:
        lacking = "support"
    elif config.condition == "algebraic+biases" and episode.grammar is None:
        lacking = "grammar"
    else:
        return
    raise UserError(
        f"{episode.where} has no {lacking}, which the training condition {config.condition} "
        'needs. Add one, or set "condition" to "algebraic".'
    )
