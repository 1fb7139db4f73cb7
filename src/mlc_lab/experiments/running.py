"""What every experiment shares: its options, its learners, their vocabulary and its figure."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import inf
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

from mlc_lab.base import paths
from mlc_lab.base.code_hashes import own_code_hash
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.data.datasets import load_split
from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.data.episodes import Episode
from mlc_lab.data.limits import MAX_EPISODES, in_memory
from mlc_lab.data.other_names import Names
from mlc_lab.data.splits import EpisodeFolder, checked_list
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.evidence.entrants import SHUFFLED, Entrant
from mlc_lab.evidence.evaluation import Experiment, Findings, evaluate
from mlc_lab.evidence.identity import EPISODE_WARNINGS, check_seeds
from mlc_lab.evidence.overlap import overlap_warnings
from mlc_lab.evidence.result_folder import check_can_join
from mlc_lab.experiments.costs import DryRun, demands_of
from mlc_lab.experiments.result import Result
from mlc_lab.learners.language.settings import LanguageOptions
from mlc_lab.learners.protocol import DEFAULT_BATCH_SIZE
from mlc_lab.loading.entrants import Models, find_models, load_pending
from mlc_lab.loading.language_models import replies_file

_USUAL_REFERENCE = "transformer"
_log = logging.getLogger(__name__)

Episodes: TypeAlias = str | Path | Sequence[Episode]
"""A dataset, a folder or a file, or the episodes themselves."""


class Options(TypedDict, total=False):
    """The flags of the same names."""

    seed: int
    device: str
    batch_size: int
    architecture: str | None
    reference_model: str | None
    vocabulary: str | Path | None
    language: LanguageOptions
    shuffle_support: bool
    overwrite: bool
    command: Sequence[str]


class Run:
    """Networks load at the first use of `entrants` or `names`, so that mistakes show first."""

    def __init__(self, models: Models, out_dir: str | Path, **options: Unpack[Options]) -> None:
        for key in options.keys() - Options.__optional_keys__:
            raise UserError(
                f"There is no option {key!r}. {suggest(key, Options.__optional_keys__)}"
            )
        self._options, self.out_dir = options, Path(out_dir).expanduser()
        self.seed = options.get("seed", 0)
        self._language = options.get("language", LanguageOptions())
        if any(path.is_file() for path in (self.out_dir, *self.out_dir.parents)):
            raise UserError(
                f"{self.out_dir} is a file, or lies below one. Give --out-dir a folder."
            )
        own_code_hash()  # Now, as it is kept: the files may be edited while a long run goes on.
        self._pending = find_models(
            models,
            device=options.get("device", "auto"),
            batch_size=options.get("batch_size", DEFAULT_BATCH_SIZE),
            architecture=options.get("architecture"),
            language=self._language,
            out_dir=self.out_dir,
            seed=self.seed,
        )
        reference = options.get("reference_model")
        if reference is not None and reference not in self._pending:
            raise UserError(
                f"--reference-model {reference!r} is not one of --models. "
                f"{suggest(reference, self._pending)}"
            )
        self._reference = reference or _USUAL_REFERENCE
        self.usual_names = Names(options.get("vocabulary"), self.seed)
        if options.get("shuffle_support"):
            for label in (label for label, m in self._pending.items() if "answers" in m.identity):
                raise UserError(f"The answers of {label!r} are given. Drop --shuffle-support.")
        shuffled = {SHUFFLED: options.get("shuffle_support") or None}
        identities = {label: {**m.identity, **shuffled} for label, m in self._pending.items()}
        known = {
            label: {"identity": m.identity, **({"checkpoint": True} if m.is_checkpoint else {})}
            for label, m in self._pending.items()
        }
        check_seeds({"models": known}, known)
        self.check_can_join({"seed": self.seed, "identities": identities})

    @cached_property
    def entrants(self) -> list[Entrant]:
        entrants = load_pending(self._pending, self._options.get("device", "auto"))
        if self._options.get("shuffle_support"):
            return [entrant.with_shuffled_support() for entrant in entrants]
        return entrants

    @cached_property
    def names(self) -> Names:
        own = next((e.vocabulary for e in self.entrants if e.label == self._reference), None)
        return Names(self._options.get("vocabulary"), self.seed, _in_order(own))

    @property
    def has_usual_names(self) -> bool:
        """Whether `names` is known to be `usual_names`, without loading a network."""
        reference = self._pending.get(self._reference)
        return not (reference and reference.is_checkpoint)

    def check_can_join(self, planned: Mapping[str, Any]) -> None:
        if not (self._options.get("overwrite") or self._language.dry_run):
            check_can_join(self.out_dir, planned)

    def warn_of_overlap(self, scored: Sequence[Episode], split: Sequence[Episode]) -> None:
        """Of episodes from files, before they are renamed. `scored` are the first of `split`."""
        trainings = [entrant.details.get("training", {}) for entrant in self.entrants]
        found = zip(self.entrants, overlap_warnings(scored, split, trainings), strict=True)
        self.entrants = [
            replace(e, details={**e.details, EPISODE_WARNINGS: said}) if said else e
            for e, said in found
        ]

    def evaluate(self, experiment: Experiment) -> Result:
        if self._language.dry_run:
            replies = replies_file(self._language, self.out_dir)
            raise DryRun.of(list(demands_of(self.entrants, experiment, replies)))
        if named := self._options.get("vocabulary"):
            experiment = replace(
                experiment, design={**experiment.design, "names": paths.portable(named)}
            )

        from mlc_lab.report.figures import experiment_figure
        from mlc_lab.report.images import image_files

        def analyse(findings: Findings) -> Findings:
            findings = experiment.analyse(findings)
            figure = experiment_figure(findings.run, findings.summaries)
            return findings.with_files(image_files(figure, "accuracy"))

        evaluate(
            self.entrants,
            replace(experiment, seed=self.seed, analyse=analyse),
            self.out_dir,
            command=self._options.get("command", ()),
            overwrite=self._options.get("overwrite", False),
        )
        return Result(self.out_dir)


def check_count(name: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_EPISODES:
        raise UserError(f"{name} is {count!r}. Give a whole number from 1 to {MAX_EPISODES:,}.")


def first_episodes(
    data: Episodes, limit: int | None, *, by_condition: bool = False
) -> tuple[list[Episode], Sequence[Episode]]:
    """With the whole split, which is read only if it is used.

    With `by_condition` the limit is on each condition, and conditions may share ids.
    """
    if limit is not None:
        check_count("limit", limit)
    if isinstance(data, str | Path):
        split = load_split(data, "val", by_condition=by_condition)
    else:
        split = checked_list(data, by_condition=by_condition)
    # A folder's files have no conditions, and are not all read to find that out.
    if not by_condition or isinstance(split, EpisodeFolder):
        first = in_memory(split[:limit])
        if len({episode.condition for episode in first}) > 1:
            _log.warning("This experiment pools the conditions of its episodes.")
        return first, split
    places = defaultdict[str, Iterator[int]](count)
    return in_memory([e for e in split if next(places[e.condition]) < (limit or inf)]), split


def _in_order(vocabulary: Vocabulary | None) -> Vocabulary:
    own = vocabulary or DEFAULT_VOCABULARY
    # In one order, so that models with the same tokens get the same episodes.
    words, colours = (
        usual if set(tokens) == set(usual) else tuple(sorted(tokens))
        for tokens, usual in (
            (own.words, DEFAULT_VOCABULARY.words),
            (own.colours, DEFAULT_VOCABULARY.colours),
        )
    )
    return Vocabulary(words, colours)
