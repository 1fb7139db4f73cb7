"""Each arm is a network. All are trained from random weights and tested on the same episodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from mlc_lab import experiments
from mlc_lab.base.errors import UserError, naming
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import Condition
from mlc_lab.evaluation.kinds import THRESHOLD
from mlc_lab.evaluation.results import STUDY_RESULT, Result
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import as_csv
from mlc_lab.models.architecture import ModelConfig
from mlc_lab.models.devices import choose_device
from mlc_lab.reporting.contents import gather
from mlc_lab.reporting.page import write_report
from mlc_lab.reporting.profile import Profile
from mlc_lab.reporting.sections import results_of_run
from mlc_lab.reporting.style import image_files
from mlc_lab.reporting.tables import Table, latex_table
from mlc_lab.studies.episodes.config import (
    EpisodesConfig,
    changed,
    episodes_within,
    of_length,
    rough_cost,
)
from mlc_lab.studies.figures import arms_figure, by_measure, series_figure
from mlc_lab.studies.folder import digest, finish_runs
from mlc_lab.studies.study import (
    DIVERGED,
    Job,
    Mean,
    Measurement,
    Outcome,
    Study,
    StudyRequest,
    sample_tests,
)
from mlc_lab.studies.training import (
    CHECKPOINT,
    Tuning,
    train_to_the_end,
    unless_diverged,
    write_result,
)
from mlc_lab.tasks.choosing import load_task
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY
from mlc_lab.tasks.files.datasets import content_hash
from mlc_lab.training.config import TrainConfig
from mlc_lab.training.corpus import Corpus, load_corpus
from mlc_lab.training.lookups import levels_of, starts_with_lookups
from mlc_lab.training.plan import Plan


def arms_table(means: Sequence[Mean]) -> Table:
    tests = list(dict.fromkeys(mean.split for mean in means))
    rows: dict[str, dict[str, Mean]] = defaultdict(dict)
    for mean in means:
        rows[mean.arm + mean.metric.removeprefix("accuracy")][mean.split] = mean

    def cell(mean: Mean | None) -> str:
        spread = f" ({100 * mean.sd:.1f})" if mean and mean.sd is not None else ""
        return f"{100 * mean.mean:.1f}{spread}" if mean else ""

    def line(name: str, own: Mapping[str, Mean]) -> list[str]:
        first = next(iter(own.values()))
        costs = str(first.seeds), f"{first.cpu_seconds / 60:.1f}"
        return [name, *(cell(own.get(test)) for test in tests), *costs]

    header = ["Arm", *tests, "Seeds", "CPU minutes"]
    return Table("arms", "", header, [line(*row) for row in rows.items()])


# The study

_ACCURACY = "accuracy"
_MATCHED_WITHIN = 0.2
# They name streams of episodes, so the shipped results depend on them.
_TESTS, _DEV = "networks", "dev"


class _Candidate(NamedTuple):
    """One setting of one arm."""

    plan: Plan
    corpus: Corpus

    def identity(self) -> dict[str, Any]:
        own = {key: value for key, value in self.plan.identity().items() if key != "seed"}
        return {**own, **self.plan.user_code(), "data_sha256": self.corpus.sha256}


class EpisodesStudy(Study):
    Config = EpisodesConfig
    config: EpisodesConfig
    flags = ("task",)

    def __init__(self, config: EpisodesConfig, request: StudyRequest) -> None:
        super().__init__(config, request)
        self._device = choose_device(request.device)
        self._family = load_task(request.task or config.task)
        self._candidates = {arm: self._candidates_of(arm) for arm in config.arms}
        tuned = [arm for arm, own in self._candidates.items() if len(own) > 1]
        sample = partial(sample_tests, vocabulary=DEFAULT_VOCABULARY, family=self._family)
        self._tests = sample(config, stream=_TESTS) if config.tests else {}
        dev = config.model_copy(update={"tests": config.dev, "episodes": config.dev_episodes})
        self._dev = sample(dev, stream=_DEV) if tuned else {}
        self._tunings = {arm: self._tuning(arm) for arm in tuned}
        if tuned and self._is_judged and True not in self._verdicts(self._dev.values()):
            raise UserError("The dev set has no determined query. Raise dev_episodes.")

    def identity(self, job: Job) -> Mapping[str, Any]:
        config, own = self.config, self._candidates[job.arm]
        trained: dict[str, Any]
        if job.arm in self._tunings:
            trained = {"settings": {label: c.identity() for label, c in own.items()}}
            trained |= {"tuning_seeds": config.tuning_seeds, "dev": _hashes(self._dev)}
        else:
            trained = next(iter(own.values())).identity()
        suite = {"suite": config.suite, "episodes": config.episodes}
        return {
            **trained,
            **config.model_dump(include={"match"}),
            "also_scored": config.arms[job.arm].also_scored,
            "tests": _hashes(self._tests) or suite | {"training_data": config.training_data},
        }

    def forecast(self, pending: Sequence[Job]) -> str:
        total, tuning = 0.0, 0
        for arm, runs in Counter(job.arm for job in pending).items():
            seconds = {label: self._seconds(own) for label, own in self._candidates[arm].items()}
            total += runs * fmean(seconds.values())
            for label, each in seconds.items():
                left = self._tunings[arm].runs_left(label) if arm in self._tunings else 0
                total, tuning = total + left * each, tuning + left
        more = f"Before them, {tuning} more choose the settings. " if tuning else ""
        scoring = "its tests" if self._tests else f"the {self.config.suite} suite"
        rough = f"{total / 3600:.1f} hours" if total > 5400 else f"{total / 60:.1f} minutes"
        return (
            f"{more}One at a time, their training takes roughly {rough}. Each then takes {scoring}."
        )

    def run(self, job: Job) -> Outcome:
        own, tuning = self._candidates[job.arm], self._tunings.get(job.arm)
        chosen = tuning.chosen if tuning else next(iter(own))
        plan, folder = self._plan(job, own[chosen]), self.folder_of(job)
        outcome = unless_diverged(str(job), partial(self._train, job, plan))
        if DIVERGED in outcome.measurements:
            return outcome
        if not self._tests:
            return outcome._replace(measurements=self._profile(job))
        also = self.config.arms[job.arm].also_scored
        also = {f"{job.arm} with {name}": changes for name, changes in also.items()}
        found = self._accuracies(folder, plan, job.arm, self._tests, also)
        return outcome._replace(measurements=found)

    def files(self, outcomes: Mapping[Job, Outcome], means: Sequence[Mean]) -> Mapping[str, bytes]:
        tuning = [row for own in self._tunings.values() for row in own.rows(_ACCURACY)]
        files = {"tuning.csv": as_csv(tuning)} if tuning else {}
        if not (scored := _without_diverged(outcomes)):
            return files
        queries = "Determined queries" if self._is_judged else "Queries"
        lost = _divergences(outcomes)
        results = [result for job in scored for result in results_of_run(self.folder_of(job))]
        report, profiles = _report(results, lost)
        caveats = lost + ([] if self._tests else _gaps_in(profiles))
        tests: dict[str, dict[str, list[float]]] = defaultdict(dict)
        lines: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(dict)
        for (test, metric), by_arm in by_measure(scored).items():
            for arm, seeds in by_arm.items():
                # What else was changed for scoring stands after the metric's name.
                change = metric.removeprefix(_ACCURACY)
                tests[test][arm + change] = seeds
                if point := self.config.arms[arm].point:
                    lines[test].setdefault(point[0] + change, {})[point[1]] = seeds
        key = f"{queries} right. A bar is the mean, and a dot a seed."
        files |= image_files(arms_figure(tests, [key, *caveats]), "arms")
        if lines:
            series = series_figure(lines, self.config.x_label, f"{queries} right", caveats)
            files |= image_files(series, "series")
        table = arms_table([mean for mean in means if mean.metric != DIVERGED.metric])
        note = f"{queries} right, %: the mean and the standard deviation over the seeds."
        files["arms.tex"] = latex_table(table, "\n".join([note, *caveats])).encode()
        return files | report

    def notes(self) -> list[str]:
        if not self._is_judged:
            return [
                "Accuracy is on all queries: the task does not say which are determined.",
                *super().notes(),
            ]
        empty = [t.label for t, own in self._tests.items() if True not in self._verdicts([own])]
        return [
            "Accuracy is on the queries that their supports determine.",
            *(f"The test {label!r} has none, and is left out." for label in empty),
            *super().notes(),
        ]

    def notes_on(self, outcomes: Mapping[Job, Outcome]) -> list[str]:
        chosen = [tuning.note() for tuning in self._tunings.values()]
        return chosen + self._notes_on_matching(outcomes) + _divergences(outcomes)

    def _notes_on_matching(self, outcomes: Mapping[Job, Outcome]) -> list[str]:
        if not (match := self.config.match):
            return []
        notes = ["study.json has each recipe before matching, and a run's checkpoint what it ran."]
        trained = _without_diverged(outcomes)
        for arm in dict.fromkeys(job.arm for job in trained):
            spent = fmean(own.cpu_seconds for job, own in trained.items() if job.arm == arm) / 60
            if match.cpu_minutes and abs(spent / match.cpu_minutes - 1) > _MATCHED_WITHIN:
                notes.append(
                    f"{arm} spent {spent:.1f} CPU minutes a run, not {match.cpu_minutes:g}, so the "
                    "arms are not well matched."
                )
        return notes

    def _candidates_of(self, name: str) -> dict[str, _Candidate]:
        arm, found = self.config.arms[name], {}
        for label, setting in self.config.settings_of(name).items():
            with naming(f"The arm {name!r} with {label}" if label else f"The arm {name!r}"):
                plan = self.config.plan(arm, setting, self._family)
                others = (changed(plan.model, changes) for changes in arm.also_scored.values())
                found[label] = _Candidate(plan, _try_out(plan, [plan.model, *others]))
        return found

    def _seconds(self, candidate: _Candidate) -> float:
        plan, match = candidate.plan, self.config.match
        cost = rough_cost(*candidate, self._device)
        if match and match.cpu_minutes:
            return 60 * match.cpu_minutes * cost.seconds / cost.cpu_seconds
        episodes = (match and match.episodes) or plan.train.total_steps * plan.train.batch_size
        return episodes * cost.seconds

    def _plan(self, job: Job, candidate: _Candidate) -> Plan:
        plan, match = replace(candidate.plan, seed=job.seed), self.config.match
        if not match:
            return plan
        return of_length(plan, match.episodes or self._episodes_in_time(job.arm, candidate))

    def _episodes_in_time(self, arm: str, candidate: _Candidate) -> int:
        """Timed once and kept, so that all seeds train alike, and a stopped run can go on."""
        assert self.config.match
        seconds = 60 * (self.config.match.cpu_minutes or 0)

        def time_it() -> Outcome:
            episodes = episodes_within(seconds, *candidate, self._device)
            return Outcome([Measurement("training", "episodes", episodes)], 0, 0.0, 0.0)

        name = f"{arm.partition('/')[0]}/timing_{digest((candidate.identity(), seconds))}"
        (timed,) = finish_runs({self.folder_of(Job("", name, 0)): time_it}).values()
        return int(timed.measurements[0].value)

    def _train(self, job: Job, plan: Plan) -> Outcome:
        trained = train_to_the_end(plan, self.folder_of(job), self._device)
        return Outcome([], trained.steps, trained.seconds, trained.cpu_seconds)

    def _tuning(self, arm: str) -> Tuning:
        candidates, dev = self._candidates[arm], _hashes(self._dev)

        def attempt(job: Job, label: str) -> Outcome:
            plan = self._plan(job, candidates[label])
            outcome = self._train(job, plan)
            found = self._accuracies(self.folder_of(job), plan, "tuning", self._dev, {})
            score = fmean(measurement.value for measurement in found)
            return outcome._replace(measurements=[Measurement(_DEV, _ACCURACY, score)])

        identities = {k: (own.identity(), self.config.match, dev) for k, own in candidates.items()}
        return Tuning("", arm, identities, self.config.tuning_seeds, self.folder_of, attempt)

    def _accuracies(
        self,
        folder: Path,
        plan: Plan,
        label: str,
        tests: Mapping[Condition, Sequence[Episode]],
        also: Mapping[str, Mapping[str, Any]],
    ) -> list[Measurement]:
        result = write_result(folder, plan, label, tests, self._device, also_scored=also)
        return [
            Measurement(row.condition, _ACCURACY + model_of(row.model).removeprefix(label), score)
            for row in result.summaries
            if (score := row.determined_accuracy if self._is_judged else row.accuracy) is not None
        ]

    def _profile(self, job: Job) -> list[Measurement]:
        config, folder = self.config, self.folder_of(job)
        results = experiments.suite(
            {f"{job.arm}@{job.seed}": str(folder / CHECKPOINT)},
            folder / STUDY_RESULT,
            episodes=config.episodes,
            drawing=config.drawing(self._family),
            quick=config.suite == "quick",
            device=str(self._device),
            architecture=name if ":" in (name := config.arms[job.arm].model_name) else None,
            task=self._family,
            overwrite=True,
        )
        (profile,) = gather(results, THRESHOLD, failures=0).profiles
        (learner,) = profile.learners
        standings = profile.standings[learner]
        return [Measurement(s.ability, _ACCURACY, s.score.value) for s in standings if s.score]

    def _verdicts(self, groups: Iterable[Sequence[Episode]]) -> set[bool | None]:
        return {v for group in groups for e in group for v in self._family.determined(e)}

    @cached_property
    def _is_judged(self) -> bool:
        aside = (c.corpus.held_out for own in self._candidates.values() for c in own.values())
        return self._verdicts(self._tests.values() or aside) != {None}


def _report(
    results: Sequence[Result], warnings: Sequence[str]
) -> tuple[dict[str, bytes], Sequence[Profile]]:
    """Among the study's own files, so that it goes when one of its runs does."""
    if not results:
        return {}, ()
    with TemporaryDirectory() as name:
        report = write_report(results, name, warnings=warnings)
        paths = (path for path in Path(name).rglob("[!.]*") if path.is_file())
        files = {f"report/{path.relative_to(name).as_posix()}": path.read_bytes() for path in paths}
    return files, report.profiles


def _gaps_in(profiles: Sequence[Profile]) -> list[str]:
    """The table and the figure go into papers without the report that would say this."""
    notes = []
    for profile in profiles:
        notes += ["These are scores on the quick suite."] * profile.is_quick
        notes += [
            f"{own.ability}: {own.note if own.score else own.verdict}."
            for model in profile.learners
            for own in profile.standings[model]
            if own.note or not own.score
        ]
    return list(dict.fromkeys(notes))


def _hashes(tests: Mapping[Condition, Sequence[Episode]]) -> dict[str, str]:
    return {test.label: content_hash(group) for test, group in tests.items()}


def _without_diverged(outcomes: Mapping[Job, Outcome]) -> dict[Job, Outcome]:
    return {job: own for job, own in outcomes.items() if DIVERGED not in own.measurements}


def _divergences(outcomes: Mapping[Job, Outcome]) -> list[str]:
    lost = [
        f"{job.arm} diverged with seed {job.seed}, at step {outcome.steps}."
        for job, outcome in outcomes.items()
        if DIVERGED in outcome.measurements
    ]
    return [*lost, "Leaving out the runs that diverged flatters their arms."] if lost else []


def _try_out(plan: Plan, scored: Sequence[ModelConfig]) -> Corpus:
    """Its data, if these can be drawn and suit the recipe, and its weights fit each config."""
    one_step = TrainConfig(epochs=1, episodes_per_epoch=1, batch_size=1, held_out_episodes=1)
    corpus = load_corpus(plan.dataset, one_step, family=plan.family)
    networks, planted = zip(
        *(replace(plan, model=model).initial_network(corpus.vocabulary) for model in scored),
        strict=True,
    )
    if starts_with_lookups(plan, corpus, planted[0]):
        levels_of(plan)
    shapes = [{key: value.shape for key, value in n.state_dict().items()} for n in networks]
    if any(own != shapes[0] for own in shapes):
        raise UserError("also_scored may change how a network answers, but not its size.")
    return corpus
