"""Tuning on people's open-ended answers, scored by cross-validation over the participants."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from random import Random
from statistics import fmean
from typing import Any

import torch
from pydantic import Field

from mlc_lab.base.errors import UserError
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings
from mlc_lab.core.episodes import Episode, Example, Vocabulary, Words
from mlc_lab.core.learner import OK
from mlc_lab.models import decoding
from mlc_lab.models.architecture import Architecture, to_device
from mlc_lab.models.decoding import NetworkLearner
from mlc_lab.models.devices import choose_device
from mlc_lab.reporting.plots import arms_figure, image_files
from mlc_lab.studies.networks import CHECKPOINT, train_to_the_end, trained_network
from mlc_lab.studies.study import (
    Job,
    Mean,
    Measurement,
    Outcome,
    Study,
    StudyConfig,
    StudyRequest,
    by_measure,
)
from mlc_lab.tasks.colours.people import (
    OPEN_ENDED_BIASES,
    OPEN_ENDED_TASK,
    People,
    draw_naming,
    few_shot_episode,
    few_shot_namings,
    fit_lapse,
    open_ended_marks,
)
from mlc_lab.tasks.datasets import content_hash
from mlc_lab.tasks.mixtures import Mixture, Part, whole_distribution
from mlc_lab.training.config import DatasetConfig, TrainConfig
from mlc_lab.training.corpus import Corpus, load_corpus
from mlc_lab.training.plan import make_plan

_LIKELIHOOD = "log_likelihood"


class TuningArm(Settings):
    open_ended_share: float = Field(ge=0, le=1)
    """The share of episodes that are people's answers. The others come from the dataset."""


class OpenEndedConfig(StudyConfig):
    arms: dict[str, TuningArm] = Field(min_length=1)
    init_from: str = "transformer_human"
    train: TrainConfig
    dataset: DatasetConfig = DatasetConfig(condition="algebraic+biases")
    folds: int = Field(default=5, ge=2)
    namings: int = Field(default=20, ge=1, le=1000)


class OpenEndedEpisodes:
    """One person's answers under a random naming: some as the support, and all as the queries."""

    longest, has_designed = None, True

    def __init__(self, answers: Sequence[Episode], vocabulary: Vocabulary) -> None:
        self._answers, self._vocabulary = answers, vocabulary

    def at(self, seed: int, position: int) -> Episode:
        return self.anywhere(stream(seed, OPEN_ENDED_TASK, position))

    def anywhere(self, rng: Random) -> Episode:
        pairs = _named_and_shuffled(rng.choice(self._answers), self._vocabulary, rng)
        return Episode(pairs[: rng.randrange(len(pairs))], pairs, designed=True)


class OpenEndedStudy(Study):
    Config = OpenEndedConfig
    config: OpenEndedConfig
    flags = ("data", "init_from")

    def __init__(self, config: OpenEndedConfig, request: StudyRequest) -> None:
        super().__init__(config, request)
        if request.data is None:
            raise UserError("This study needs the participants' answers. Give --data data_human.")
        self._device, self._people = choose_device(request.device), People.read(request.data)
        if config.folds > len(self._people.open_ended):
            raise UserError(f"'folds' is more than the {len(self._people.open_ended)} people.")
        start = make_plan(
            init_from=request.init_from or config.init_from, train_config_file=config.train
        )
        if start.architecture.defines("decode"):
            raise UserError(f"{start.model_name} gives no probabilities. Change --init-from.")
        assert start.parent is not None
        self._start, self._parent = replace(start, dataset=config.dataset), start.parent
        self._vocabulary = start.parent.checkpoint.vocabulary
        seen = whole_distribution(self._parent.checkpoint.training)
        if any(part.get("name") == OPEN_ENDED_TASK for part in seen):
            raise UserError(
                f"{self._parent.path} was trained on people's open-ended answers, so none would "
                "be held out. Change --init-from."
            )

    def identity(self, job: Job) -> Mapping[str, Any]:
        answers = Episode((), tuple(Counter(self._people.answers).elements()))
        return {
            **{key: value for key, value in super().identity(job).items() if key != "init_from"},
            "parent_sha256": self._parent.sha256,
            "data_sha256": self._corpus.sha256,
            "people_sha256": content_hash([answers, *self._people.open_ended]),
            **self._start.user_code(),
        }

    def run(self, job: Job) -> Outcome:
        share, answers = self.config.arms[job.arm].open_ended_share, self._people.open_ended
        # An arm that sees no one's answers can be scored on everyone's.
        folds = folds_of(answers, self.config.folds) if share else [([], answers)]
        chances, by_fold, efforts = [], [], []
        for number, (seen, held_out) in enumerate(folds, start=1):
            folder = self.folder_of(job) / f"fold_{number}"
            plan = replace(self._start, seed=job.seed, corpus=self._mixed(seen, share))
            trained = train_to_the_end(plan, folder, self._device)
            efforts.append((trained.steps, trained.seconds, trained.cpu_seconds))
            network = trained_network(plan, folder / CHECKPOINT, self._device)
            chances += [p for person in held_out for p in self._open_ended_chances(network, person)]
            by_fold.append([*self._measure(network, job.seed * len(folds) + number)])
        _, likelihood = fit_lapse(chances, [1 / self.config.namings] * len(chances))
        means = [
            alike[0]._replace(value=fmean(m.value for m in alike))
            for alike in zip(*by_fold, strict=True)
        ]
        steps, seconds, cpu_seconds = map(sum, zip(*efforts, strict=True))
        found = [Measurement(OPEN_ENDED_TASK, _LIKELIHOOD, likelihood), *means]
        return Outcome(found, steps, seconds, cpu_seconds)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        panels = {
            f"{s}\n{m}".replace("_", " "): own for (s, m), own in by_measure(outcomes).items()
        }
        people = {
            f"{OPEN_ENDED_TASK}\n{bias}".replace("_", " "): dict.fromkeys(
                self.config.arms, fmean(self._people.biases[OPEN_ENDED_TASK, bias])
            )
            for bias in OPEN_ENDED_BIASES
        }
        key = "Blue is the mean, a dot a seed, and a cross the share of people with that bias."
        return image_files(arms_figure(panels, [key], people, shares=[*people]), "people")

    @cached_property
    def _corpus(self) -> Corpus:
        return load_corpus(self.config.dataset, self.config.train, known=self._vocabulary)

    def _mixed(self, answers: Sequence[Episode], share: float) -> Corpus:
        corpus = self._corpus
        if not share:
            return corpus
        parts = [part._replace(share=part.share * (1 - share)) for part in corpus.mixture.parts]
        parts.append(Part(OPEN_ENDED_TASK, share, OpenEndedEpisodes(answers, self._vocabulary)))
        own = {OPEN_ENDED_TASK: [{"name": OPEN_ENDED_TASK, "share": share}]}
        return replace(corpus, mixture=Mixture(parts), components={**corpus.components, **own})

    def _open_ended_chances(self, network: Architecture, person: Episode) -> list[float]:
        """Give each symbol's chance after the person's earlier answers, in random orders."""
        episodes = []
        for naming in range(self.config.namings):
            rng = stream(0, OPEN_ENDED_TASK, "scored", person.id, naming)
            pairs = _named_and_shuffled(person, self._vocabulary, rng)
            episodes += [Episode(pairs[:place], (pair,)) for place, pair in enumerate(pairs)]
        return [chance for answer in _chances(network, episodes) for chance in answer]

    def _measure(self, network: Architecture, seed: int) -> Iterator[Measurement]:
        asking = replace(few_shot_episode(), queries=tuple(self._people.answers))
        namings = few_shot_namings(self._vocabulary, self.config.namings, seed=0)
        chances = [_chances(network, [asking.rename(*naming)]) for naming in namings]
        yield Measurement("few_shot", _LIKELIHOOD, self._people.fit_lapse(chances)[1])
        torch.manual_seed(stream(seed, "samples").getrandbits(63))
        count = self.config.namings * self.config.folds
        cap = max(len(pair.output) for one in self._people.open_ended for pair in one.queries)
        marks = open_ended_marks(partial(_sample, network, cap), self._vocabulary, count, seed)
        for bias, shown in marks.items():
            yield Measurement(OPEN_ENDED_TASK, bias, fmean(shown))


def folds_of(people: Sequence[Episode], count: int) -> list[tuple[Sequence[Episode], ...]]:
    """Split people into those trained on and those held out, so that each is held out once."""
    order = stream(0, "folds").sample(people, len(people))
    return [
        ([p for place, p in enumerate(order) if place % count != fold], order[fold::count])
        for fold in range(count)
    ]


def _named_and_shuffled(person: Episode, known: Vocabulary, rng: Random) -> tuple[Example, ...]:
    naming = draw_naming(sorted(person.words()), sorted(person.colours()), known, rng)
    return tuple(rng.sample(person.rename(*naming).queries, len(person.queries)))


def _chances(network: Architecture, episodes: Sequence[Episode]) -> list[list[float]]:
    outputs = [query.output for episode in episodes for query in episode.queries]
    return NetworkLearner(network).symbol_probabilities([e.task for e in episodes], outputs)


def _sample(
    network: Architecture, cap: int, episodes: Sequence[Episode]
) -> list[tuple[Episode, Words | None]]:
    batch = to_device(network.make_batch([episode.task for episode in episodes]), network.device)
    answers = decoding.sample(network, batch, len(episodes), cap).answers
    return [
        (e, a.words if a.status == OK else None) for e, a in zip(episodes, answers, strict=True)
    ]
