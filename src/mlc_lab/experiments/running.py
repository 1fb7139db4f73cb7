"""What every experiment shares: its options, its learners, their vocabulary and its figure."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.data.datasets import load_split
from mlc_lab.data.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.data.episodes import Episode
from mlc_lab.data.limits import MAX_EPISODES, in_memory
from mlc_lab.data.other_names import Names
from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.evidence.entrants import Entrant
from mlc_lab.evidence.evaluation import Experiment, Findings, evaluate
from mlc_lab.evidence.results import Result
from mlc_lab.experiments.costs import DryRun, demands_of
from mlc_lab.learners.language.settings import LanguageOptions
from mlc_lab.learners.protocol import DEFAULT_BATCH_SIZE
from mlc_lab.loading.entrants import Models, load_entrants
from mlc_lab.loading.language_models import replies_file

_USUAL_REFERENCE = "transformer"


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
    def __init__(self, models: Models, out_dir: str | Path, **options: Unpack[Options]) -> None:
        for key in options.keys() - Options.__optional_keys__:
            raise UserError(
                f"There is no option {key!r}. {suggest(key, Options.__optional_keys__)}"
            )
        self._options, self.out_dir = options, Path(out_dir).expanduser()
        self.seed = options.get("seed", 0)
        self._language = options.get("language", LanguageOptions())
        self.entrants = load_entrants(
            models,
            device=options.get("device", "auto"),
            batch_size=options.get("batch_size", DEFAULT_BATCH_SIZE),
            architecture=options.get("architecture"),
            language=self._language,
            out_dir=self.out_dir,
            seed=self.seed,
        )
        if options.get("shuffle_support"):
            self.entrants = [entrant.with_shuffled_support() for entrant in self.entrants]
        reference = _reference_vocabulary(self.entrants, options.get("reference_model"))
        self.names = Names(options.get("vocabulary"), self.seed, reference)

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

        return evaluate(
            self.entrants,
            replace(experiment, seed=self.seed, analyse=analyse),
            self.out_dir,
            command=self._options.get("command", ()),
            overwrite=self._options.get("overwrite", False),
        )


def check_count(name: str, count: object) -> None:
    if type(count) is not int or not 1 <= count <= MAX_EPISODES:
        raise UserError(f"{name} is {count!r}. Give a whole number from 1 to {MAX_EPISODES:,}.")


def first_episodes(data: str | Path, limit: int | None) -> list[Episode]:
    if limit is not None:
        check_count("limit", limit)
    return in_memory(load_split(data, "val")[:limit])


def _reference_vocabulary(entrants: Sequence[Entrant], reference: str | None) -> Vocabulary:
    vocabularies = {entrant.label: entrant.vocabulary for entrant in entrants}
    if reference is not None and reference not in vocabularies:
        raise UserError(
            f"--reference-model {reference!r} is not one of --models. "
            f"{suggest(reference, vocabularies)}"
        )
    own = vocabularies.get(reference or _USUAL_REFERENCE) or DEFAULT_VOCABULARY
    # In one order, so that models with the same tokens get the same episodes.
    words, colours = (
        usual if set(tokens) == set(usual) else tuple(sorted(tokens))
        for tokens, usual in (
            (own.words, DEFAULT_VOCABULARY.words),
            (own.colours, DEFAULT_VOCABULARY.colours),
        )
    )
    return Vocabulary(words, colours)
