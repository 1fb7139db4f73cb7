"""What every experiment shares: its options, its learners, and a dry run."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypedDict, Unpack

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.store import own_code_hash
from mlc_lab.core.episodes import Episode, Vocabulary, check_count, in_memory
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.identity import EPISODE_WARNINGS, check_seeds, overlap_warnings
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.runner import Experiment, Findings, check_can_join, evaluate
from mlc_lab.evaluation.scoring import SHUFFLED, ModelSpec, as_shown_to
from mlc_lab.learners.language import LanguageLearner
from mlc_lab.learners.prompts import LanguageOptions
from mlc_lab.loading import Models, find_models, load_pending, replies_file
from mlc_lab.tasks.choosing import TaskChoice, load_task, task_behind
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.colours.drawing import Drawing
from mlc_lab.tasks.colours.variants import Names
from mlc_lab.tasks.datasets import LazyEpisodes, checked_list, is_benchmark, load_split
from mlc_lab.tasks.family import Family

# A dry run: what an experiment would ask of its language models.

_CHARACTERS_PER_TOKEN = 3


class Cost(NamedTuple):
    experiment: str
    model: str
    requests: int
    prompt_tokens: int
    """An estimate, from the number of characters."""
    most_reply_tokens: int
    first_prompt: str


class Demand(NamedTuple):
    """What one model lacks in one experiment."""

    experiment: str
    model: str
    prompt_lengths: Mapping[tuple[Path, str], int]
    """By the file that would keep the reply, and its key there."""
    further_queries: int
    token_limit: int
    first_prompt: str


class DryRun(Exception):  # noqa: N818 (it is the run's outcome, and no error)
    """Raised in place of a result when `dry_run` is set. Nothing was asked or written."""

    demands: Sequence[Demand] = ()

    def __init__(self, costs: Sequence[Cost]) -> None:
        super().__init__(f"{sum(cost.requests for cost in costs)} requests would be made.")
        self.costs = list(costs)

    @staticmethod
    def of(demands: Sequence[Demand]) -> "DryRun":
        """Count the demands' costs. A request that several share counts for the first alone."""
        costs, counted = [], set[tuple[Path, str]]()
        for experiment, model, prompt_lengths, further, token_limit, first in demands:
            lengths = [length for key, length in prompt_lengths.items() if key not in counted]
            counted.update(prompt_lengths)
            requests = len(lengths) + further
            tokens = (sum(lengths) + further * len(first)) // _CHARACTERS_PER_TOKEN
            costs.append(Cost(experiment, model, requests, tokens, requests * token_limit, first))
        dry_run = DryRun(costs)
        dry_run.demands = demands
        return dry_run


def demands_of(
    specs: Sequence[ModelSpec], experiment: Experiment, replies: Path
) -> Iterator[Demand]:
    name = next(iter(experiment.episodes)).experiment
    for spec in specs:
        if isinstance(learner := spec.learner, LanguageLearner):
            groups = experiment.episodes.values()
            tasks = [given.task for group in groups for _, given in as_shown_to(spec, group)]
            lengths = {
                (replies, r.key): len(r.prompt) for own in learner.missing(tasks) for r in own
            }
            first = learner.prompt(tasks[0].support, tasks[0].queries[0])
            further = experiment.further_queries
            yield Demand(name, spec.label, lengths, further, learner.token_limit, first)


# An experiment's options, learners and episodes.

_USUAL_REFERENCE = "transformer"
_log = logging.getLogger(__name__)

Episodes: TypeAlias = str | Path | Sequence[Episode]
"""A dataset, a folder or a file, or the episodes themselves."""


class Options(TypedDict, total=False):
    """The flags of the same names, and whether a result folder gets its figures."""

    seed: int
    device: str
    batch_size: int | None
    architecture: str | None
    reference_model: str | None
    vocabulary: str | Path | None
    language: LanguageOptions
    shuffle_support: bool
    overwrite: bool
    resume: bool
    command: Sequence[str]
    task: TaskChoice
    with_figures: bool


class Evaluation:
    """The learners, the folder and the options of one experiment.

    Networks load at the first use of `specs` or `names`, so that mistakes show first.
    """

    def __init__(self, models: Models, out_dir: str | Path, **options: Unpack[Options]) -> None:
        for key in options.keys() - Options.__optional_keys__:
            raise UserError(
                f"There is no option {key!r}. {suggest(key, Options.__optional_keys__)}"
            )
        self._options, self.out_dir = options, Path(out_dir).expanduser()
        self.seed, self.with_figures = options.get("seed", 0), options.get("with_figures", True)
        self._language = options.get("language") or LanguageOptions()
        if not isinstance(self._language, LanguageOptions):
            raise UserError(f"language is {self._language!r}. Give a LanguageOptions.")
        if any(path.is_file() for path in (self.out_dir, *self.out_dir.parents)):
            raise UserError(
                f"{self.out_dir} is a file, or lies below one. Give --out-dir a folder."
            )
        own_code_hash()  # Cache it now, since the files may be edited during a long run.
        self.family = load_task(options.get("task"))
        self.usual_names = names_for(self.family, options.get("vocabulary"), self.seed)
        self._pending = find_models(
            models,
            device=options.get("device", "auto"),
            batch_size=options.get("batch_size"),
            architecture=options.get("architecture"),
            language=self._language,
            out_dir=self.out_dir,
            seed=self.seed,
            family=self.family,
        )
        reference = options.get("reference_model")
        if reference is not None and reference not in self._pending:
            raise UserError(
                f"--reference-model {reference!r} is not one of --models. "
                f"{suggest(reference, self._pending)}"
            )
        self._reference = reference or _USUAL_REFERENCE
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
        task = {"task": self.family.record.get("task")}
        self.check_can_join({"seed": self.seed, "design": task, "identities": identities})

    @cached_property
    def specs(self) -> list[ModelSpec]:
        specs = load_pending(self._pending, self._options.get("device", "auto"))
        if self._options.get("shuffle_support"):
            return [spec.with_shuffled_support() for spec in specs]
        return specs

    @cached_property
    def names(self) -> Names:
        own = next((e.vocabulary for e in self.specs if e.label == self._reference), None)
        return Names(self._options.get("vocabulary"), self.seed, _in_order(own))

    @property
    def has_usual_names(self) -> bool:
        """Whether `names` is known to be `usual_names`, without loading a network."""
        reference = self._pending.get(self._reference)
        return not (reference and reference.is_checkpoint)

    def check_can_join(self, planned: Mapping[str, Any]) -> None:
        if not (self._options.get("overwrite") or self._language.dry_run):
            check_can_join(self.out_dir, planned)

    def warn_of_overlap(self, episodes: Sequence[Episode], condition: str = "") -> None:
        """Record copies and training episodes beside each score. Give them before renaming."""
        where = f"in the condition {condition}, " if condition else ""
        for place, spec in enumerate(self.specs):
            training = spec.details.get("training", {})
            if found := [*overlap_warnings(episodes, training, spec.trained_episodes)]:
                said = [*spec.details.get(EPISODE_WARNINGS, ()), *(where + one for one in found)]
                self.specs[place] = replace(spec, details={**spec.details, EPISODE_WARNINGS: said})

    def evaluate(self, experiment: Experiment) -> Result:
        if self._language.dry_run:
            replies = replies_file(self._language, self.out_dir)
            raise DryRun.of(list(demands_of(self.specs, experiment, replies)))
        if named := self._options.get("vocabulary"):
            experiment = replace(
                experiment, design={**experiment.design, "names": paths.portable(named)}
            )

        from mlc_lab.reporting.figures import result_figures
        from mlc_lab.reporting.plots import image_files

        def analyse(findings: Findings) -> Findings:
            findings = experiment.analyse(findings)
            if self.with_figures:
                for name, figure in result_figures(findings).items():
                    findings = findings.with_files(image_files(figure, name))
            return findings

        return evaluate(
            self.specs,
            replace(experiment, seed=self.seed, analyse=analyse, family=self.family),
            self.out_dir,
            command=self._options.get("command", ()),
            overwrite=self._options.get("overwrite", False),
            resume=self._options.get("resume", False),
        )


def names_for(family: Family, vocabulary: str | Path | None, seed: int) -> Names:
    """Give the names that `--vocabulary` asks for, if the task and the seed allow them."""
    # A stream goes by its seed as text, so 1.0 would give other episodes than 1.
    if type(seed) is not int:
        raise UserError(f"seed is {seed!r}. Give a whole number.")
    if vocabulary is not None and not family.has_arbitrary_names:
        raise UserError(
            f"Other names could change what the episodes of {family.name} mean. Drop --vocabulary."
        )
    return Names(vocabulary, seed)


def settle_task(options: Options, data: Episodes) -> Family:
    """Load the named task, or else the one that drew `data`, and keep it in `options`."""
    family = options["task"] = load_task(options.get("task") or task_behind(data))
    return family


def is_drawn(family: Family, data: Episodes) -> bool:
    """Tell whether `data` is the default, which for a task with no benchmark means new episodes."""
    return not family.benchmark and isinstance(data, str | Path) and is_benchmark(Path(data), "val")


def record_of(family: Family, data: Episodes) -> dict[str, Any]:
    """Give the design of `held_out`'s episodes, if they are drawn. `trained_on` needs it."""
    return family.ordinary().record() if is_drawn(family, data) else {}


def held_out(
    family: Family, data: Episodes, limit: int | None, seed: int, *, by_condition: bool = False
) -> list[Episode]:
    """Read the first episodes of `data`, or draw those of a task that has no benchmark."""
    if not is_drawn(family, data):
        return first_episodes(data, limit, by_condition=by_condition)
    ordinary = Condition(VALIDATION, VALIDATION, family.ordinary())
    count = family.test_episodes if limit is None else limit
    check_count("limit", count)
    return family.draw([ordinary], count, seed, Drawing(), DEFAULT_VOCABULARY)[ordinary].episodes


def first_episodes(
    data: Episodes, limit: int | None, *, by_condition: bool = False
) -> list[Episode]:
    """Read `limit` episodes: with `by_condition`, of each condition, and ids may then repeat."""
    if limit is not None:
        check_count("limit", limit)
    if isinstance(data, str | Path):
        split = load_split(data, "val", by_condition=by_condition)
    else:
        split = checked_list(data, by_condition=by_condition)
    # A folder's files have no conditions, and are not all read to find that out.
    if not by_condition or isinstance(split, LazyEpisodes):
        first = in_memory(split[:limit])
        if len({episode.condition for episode in first}) > 1:
            _log.warning("This experiment pools the conditions of its episodes.")
        return first
    places = defaultdict[str, Iterator[int]](count)
    return in_memory([e for e in split if next(places[e.condition]) < (limit or inf)])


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
