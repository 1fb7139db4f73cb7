"""An evaluation: learners meet episodes, and a result folder fills piece by piece."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from mlc_lab.base import atomic, store
from mlc_lab.base.errors import UserError
from mlc_lab.base.settings import differences
from mlc_lab.base.store import own_code_hash, package_versions
from mlc_lab.base.text import compressed_names, stored
from mlc_lab.core.episodes import Episode
from mlc_lab.core.task import VALIDATION, Condition
from mlc_lab.evaluation.given_answers import GivenAnswers
from mlc_lab.evaluation.identity import (
    COMPUTED_BY,
    check_seeds,
    code_of,
    describe_code,
    is_users_task,
    may_have_changed,
    trained_on,
    with_training,
)
from mlc_lab.evaluation.kinds import task_of
from mlc_lab.evaluation.results import (
    CASES,
    EPISODES,
    FILES,
    FORMAT_VERSION,
    PREDICTIONS,
    PROGRESS,
    RUN,
    SUMMARY,
    Result,
    read_run,
    waiting_analyses,
)
from mlc_lab.evaluation.scoring import (
    ModelSpec,
    answer_rows,
    as_shown_to,
    columns_for,
    parse_predictions,
)
from mlc_lab.evaluation.summaries import (
    Summary,
    accuracy_table,
    compare,
    count_errors,
    scores_by_case,
    strict_scores,
    summarise,
    with_strict,
    without_models,
)
from mlc_lab.evaluation.tables import (
    Frame,
    Record,
    as_csv,
    format_csv,
    format_rows,
    read_csv,
    text_hash,
)
from mlc_lab.learners.language import LanguageLearner
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.datasets import content_hash
from mlc_lab.tasks.episode_files import format_line, read_lines
from mlc_lab.tasks.family import Family

# Writing a result, and the rules for doing so in a folder that is in use.
#
# A run in progress keeps to `.progress/`, so the last finished result stays whole until the new
# one is. Pieces there outlive a kill, and the next run picks up those that still hold.

_READY = "ready"
_REPLACING = "replacing"
"""A file in `.progress/`, while a run that `--overwrite` started is unfinished."""
_SUPERSEDED = "superseded"
_REMEDY = "Choose another --out-dir, or give --overwrite to drop all that this one holds."
_NO_ROWS = 0, ""
_KEY = itemgetter("model", "condition", "episode")
_log = logging.getLogger(__name__)


def check_can_join(path: Path, planned: Mapping[str, Any]) -> None:
    """Refuse early what `ResultFolder.open` would, from the known part of the run's record."""
    if not (path / RUN).exists() or (path / PROGRESS / _REPLACING).exists():
        return
    if not (path / PROGRESS / _READY).exists():
        for reason in _plan_conflicts(read_run(path), json.loads(json.dumps(planned))):
            raise UserError(f"{path} holds a result {reason}. {_REMEDY}")


def _plan_conflicts(earlier: Mapping[str, Any], planned: Mapping[str, Any]) -> Iterator[str]:
    for key in ("experiment", "seed"):
        if earlier[key] != planned.get(key, earlier[key]):
            yield f"with the {key} {earlier[key]!r}, not {planned[key]!r}"
    for label, identity in planned.get("identities", {}).items():
        if label in earlier["models"] and _changes(earlier["models"][label]["identity"], identity):
            yield _other_model(label)
    for label, was in earlier["settings"].items() if "settings" in planned else ():
        now = planned["settings"].get(label)
        if now is None or now["episodes"] < was["episodes"]:
            yield f"with {was['episodes']} episodes of {label!r}, some of which would be missing"
        elif changes := _changes(was, now["design"]):
            yield f"whose episodes of {label!r} are different: {changes[0]}"
        elif now["episodes"] == was["episodes"] and now["cap"] not in (None, was["decoder_cap"]):
            yield f"with decoder_cap {was['decoder_cap']}, not {now['cap']}"
    if task_of(earlier) != planned.get("design", {}).get("task", task_of(earlier)):
        yield "of another task, or of other code for this one"
    for change in _changes(earlier.get("design", {}), planned.get("design", {})):
        yield f"whose episodes are different: {change}"


def _changes(was: Mapping[str, Any], part: Mapping[str, Any]) -> list[str]:
    return differences({key: was.get(key) for key in part}, part)


def _other_model(label: str) -> str:
    return f"of other weights, code or settings under the name {label!r}"


class ResultFolder:
    def __init__(
        self,
        path: Path,
        run: Mapping[str, Any],
        episodes: Mapping[str, Sequence[Episode]],
        resume: bool,
    ) -> None:
        self._path, self._progress = path, path / PROGRESS
        self.run: dict[str, Any] = {"format_version": FORMAT_VERSION, **run}
        self._episodes = episodes
        self._columns = columns_for(chain(*episodes.values()), run.get("columns", ()))
        self._rows: dict[tuple[str, str, str], tuple[int, str]] = {}
        """The number of an episode's rows, and their text."""
        self._pieces = 0
        self._named = list(run["models"])
        self.is_replacing = False
        self._resumed: list[Record] = []
        self._resumed_analyses = set[str]()
        self._resume, self._unused = resume, set[str]()
        self.afresh = {m for m in self._named if not resume and may_have_changed(run, m)}
        """The models whose stored answers are never used, since a user's code is behind them."""
        self.superseded = set[str]()
        """The models whose finished answers are being replaced, perhaps by another learner's."""
        self._outdated_code: dict[str, str] = {}
        self._outdated: set[tuple[str, str, str]] = set()

    @classmethod
    @contextmanager
    def open(
        cls,
        path: Path,
        run: Mapping[str, Any],
        episodes: Mapping[str, Sequence[Episode]],
        *,
        overwrite: bool,
        resume: bool = False,
    ) -> Iterator["ResultFolder"]:
        """Lock the folder and read its stored answers. Nothing is dropped before `start`."""
        folder = cls(path, run, episodes, resume)
        with atomic.sole_writer(path / RUN):
            folder._publish()
            folder.is_replacing = overwrite or folder._goes_on_replacing()
            if not folder.is_replacing:
                folder._take_over_finished_run()
            if not overwrite:
                folder._take_over_unfinished_run()
                folder._resumed_analyses = {*folder._named} - folder.afresh
            yield folder

    def start(self) -> None:
        """Say what is reused and what is not, and begin this run's `.progress/`."""
        for label in self._named:
            self._announce(label)
        with atomic.new_folder(self._progress) as draft:
            atomic.write_text(draft / EPISODES, self._episode_lines)
            run = self.run | {_SUPERSEDED: sorted(self.superseded)}
            atomic.write_text(draft / RUN, store.manifest_text(run))
            if self.is_replacing:
                (draft / _REPLACING).touch()
            if self._resumed:
                atomic.write_text(draft / "piece-0.csv", format_csv(self._columns, self._resumed))
            for label in self._resumed_analyses:
                if (waiting := waiting_analyses(self._progress, label)).exists():
                    shutil.copytree(waiting, draft / waiting.name)

    def is_outdated(self, model: str, condition: str, episode: Episode) -> bool:
        """Tell whether other code answered the episode, so that it must be answered again."""
        key = model, condition, episode.id
        return key in self._outdated and key not in self._rows

    def has(self, model: str, condition: str, episode: Episode) -> bool:
        return self._rows.get((model, condition, episode.id), _NO_ROWS)[0] == len(episode.queries)

    def lacking(self, model: str) -> int:
        """Count the episodes that the model has not answered."""
        groups = self._episodes.items()
        return sum(not self.has(model, label, e) for label, group in groups for e in group)

    def add(self, rows: Sequence[Record]) -> None:
        """Save the rows of some whole episodes as a new piece."""
        if rows:
            self._pieces += 1
            piece = self._progress / f"piece-{self._pieces}.csv"
            atomic.write_text(piece, format_csv(self._columns, ()) + self._remember(rows))

    @cached_property
    def predictions(self) -> str:
        """The text of `predictions.csv`. Read it only after all rows have been added."""
        asked = [(label, e.id) for label, group in self._episodes.items() for e in group]
        keys = ((model, *key) for model in self.run["models"] for key in asked)
        return format_csv(self._columns, ()) + "".join(self._rows.get(k, _NO_ROWS)[1] for k in keys)

    def finish(self, summaries: Sequence[Summary], more_files: Mapping[str, bytes]) -> None:
        predictions = self.predictions
        self.run |= {
            "predictions_sha256": text_hash(predictions),
            "more_files": sorted(more_files),
        }
        texts = {
            EPISODES: self._episode_lines,
            PREDICTIONS: predictions,
            SUMMARY: format_csv(Summary._fields, (summary._asdict() for summary in summaries)),
            RUN: store.manifest_text(self.run),
        }
        files = {name: text.encode() for name, text in texts.items()} | dict(more_files)
        with atomic.new_folder(self._progress / _READY) as draft:
            for name, content in files.items():
                atomic.write_bytes(draft / name, content)
        self._publish()

    def _publish(self) -> None:
        """Move the ready files into place. After a kill between two, the next run goes on."""
        ready = self._progress / _READY
        if not ready.exists():
            return
        if (ready / RUN).exists():
            outdated = {copy for name in FILES for copy in compressed_names(name)}
            with suppress(UserError):
                outdated |= set(read_run(self._path).get("more_files", ()))
            store.remove(self._path, outdated.difference(read_run(ready)["more_files"]))
        for file in sorted(ready.iterdir(), key=lambda file: file.name == RUN):
            file.replace(self._path / file.name)
        (self._progress / RUN).unlink(missing_ok=True)
        shutil.rmtree(self._progress)

    def _take_over_finished_run(self) -> None:
        present = [name for name in FILES if stored(self._path / name).exists()]
        if not present:
            return
        if missing := [name for name in (RUN, EPISODES, PREDICTIONS) if name not in present]:
            raise UserError(f"{self._path} holds {present[0]} but no {missing[0]}. {_REMEDY}")
        earlier, named = read_run(self._path), self.run["models"]
        changed = map(
            _other_model, named.keys() & earlier["models"].keys() - self._unchanged_models(earlier)
        )
        for reason in [*self._conflicts(earlier, self._path), *sorted(changed)]:
            raise UserError(f"{self._path} holds a result {reason}. {_REMEDY}")
        self.run["models"] = earlier["models"] | named
        for label in sorted(earlier["models"].keys() - named.keys()):
            if is_users_task(earlier) and not self._resume:
                raise UserError(
                    f"{self._path} also holds the model {label!r}, which your task's code judged. "
                    "Add it to --models, or give --resume if the task has not changed."
                )
            # A model that is not named keeps its answers, and with them the code that gave them.
            if (code := code_of(earlier, label)) != code_of(self.run, label):
                self.run["models"][label] = earlier["models"][label] | {COMPUTED_BY: code}
        self._remember(self._reusable(earlier, Result(self._path).table()))
        self.superseded |= self._unused
        for model in earlier["models"].keys() - named.keys():
            if self.lacking(model) > earlier.get("incomplete", {}).get(model, 0):
                raise UserError(
                    f"{self._path} also holds the model {model!r}, which would lack answers. "
                    "Add it to --models, or choose another --out-dir."
                )

    def _goes_on_replacing(self) -> bool:
        """Tell whether this run repeats an unfinished `--overwrite` run, without that flag."""
        if not (self._progress / _REPLACING).exists():
            return False
        earlier = read_run(self._progress)
        is_same = earlier["models"].keys() == self.run["models"].keys()
        return is_same and not any(self._conflicts(earlier, self._progress))

    def _take_over_unfinished_run(self) -> None:
        pieces = sorted(self._progress.glob("piece-*.csv"))
        if not (pieces and (self._progress / RUN).exists()):
            return
        if (self._progress / _REPLACING).exists() and not self.is_replacing and self._rows:
            raise UserError(
                f"{self._path} holds a result, and an unfinished run that was to replace it. "
                f"Give that run's command again without --overwrite. Or: {_REMEDY}"
            )
        earlier = read_run(self._progress)
        for conflict in self._conflicts(earlier, self._progress):
            raise UserError(f"{self._path} holds an unfinished run {conflict}. {_REMEDY}")
        # Never both: a named model goes on from its pieces, and another keeps its finished rows.
        superseded = set(earlier.get(_SUPERSEDED, ()))
        self.superseded |= superseded.intersection(self._named)
        self._rows = {key: own for key, own in self._rows.items() if key[0] not in self.superseded}
        left = superseded.difference(self._named)
        rows = (row for piece in pieces for row in read_csv(piece) if row["model"] not in left)
        self._resumed = self._reusable(earlier, rows)
        self._remember(self._resumed)

    def _unchanged_models(self, earlier: Mapping[str, Any]) -> set[str]:
        was, now = earlier["models"], self.run["models"]
        return {m for m in was.keys() & now.keys() if was[m]["identity"] == now[m]["identity"]}

    def _reusable(self, earlier: Mapping[str, Any], rows: Iterable[Record]) -> list[Record]:
        """Give the stored rows whose learner, code and cap are the same as in this run."""
        now, was = self.run["settings"], earlier["settings"]
        same_caps = all(was[label]["decoder_cap"] == now[label]["decoder_cap"] for label in was)
        same = self._unchanged_models(earlier)
        outdated = {m for m in same if code_of(earlier, m) != code_of(self.run, m)}
        self._outdated_code |= {m: describe_code(code_of(earlier, m)) for m in outdated}
        kept = []
        for row in rows:
            if row["model"] in outdated:
                self._outdated.add(_KEY(row))
            elif row["model"] in self.afresh:
                self._unused.add(row["model"])
            elif row["model"] in same and same_caps:
                kept.append(row)
        return kept

    def _announce(self, label: str) -> None:
        if outdated := sum(key[0] == label for key in self._outdated - self._rows.keys()):
            _log.warning(
                "%s: its stored answers to %d episodes are from other code (%s), and are computed "
                "again. To keep a finished score, stop and leave the model out of --models.",
                *(label, outdated, self._outdated_code[label]),
            )
        if label in self._unused:
            _log.info(
                "%s: answering again, since your code may have changed. If it has not, --resume "
                "uses the stored answers.",
                label,
            )

    def _conflicts(self, earlier: Mapping[str, Any], folder: Path) -> Iterator[str]:
        """Say how this run differs from the earlier, other than by adding to it."""
        planned = {key: self.run[key] for key in ("experiment", "seed")}
        yield from _plan_conflicts(earlier, planned | {"design": {"task": task_of(self.run)}})
        for key, value in earlier.get("design", {}).items():
            if value and folder == self._path and not self.run["design"].get(key):
                yield f"of a wider analysis ({key}: {value}), whose files this run would drop"
        now = {(label, e.id): e for label, group in self._episodes.items() for e in group}
        for label, episode in read_lines(stored(folder / EPISODES)):
            if now.get((label, episode.id)) != episode:
                yield f"whose episode {episode.id} is now missing or different"
        for label, was in earlier["settings"].items():
            settings = self.run["settings"].get(label, was)
            # More episodes can hold a longer target, which moves the default cap.
            is_same_data = was["episodes"] == settings["episodes"]
            if is_same_data and was["decoder_cap"] != settings["decoder_cap"]:
                yield f"with decoder_cap {was['decoder_cap']}, not {settings['decoder_cap']}"

    def _remember(self, rows: Iterable[Record]) -> str:
        """Keep whole episodes' rows, and give their text."""
        texts = []
        for key, group in groupby(rows, _KEY):
            texts.append(format_rows(self._columns, own := [*group]))
            self._rows[key] = len(own), texts[-1]
        return "".join(texts)

    @cached_property
    def _episode_lines(self) -> str:
        groups = self._episodes.items()
        return "".join(format_line(label, episode) for label, group in groups for episode in group)


# Running an evaluation.

_SECONDS_BETWEEN_SAVES = 2.0


class Findings(NamedTuple):
    """The predictions, summaries and further files of the models that answered everything."""

    run: Mapping[str, Any]
    rows: Frame
    summaries: Sequence[Summary]
    files: Mapping[str, bytes]
    is_replacing: bool = False
    """If true, nothing of the folder's finished result may be used."""
    afresh: Collection[str] = ()
    """The models of which nothing in that result may be used."""

    def with_files(self, files: Mapping[str, bytes]) -> "Findings":
        return self._replace(files={**self.files, **files})


@dataclass(frozen=True)
class Experiment:
    episodes: Mapping[Condition, Sequence[Episode]]
    seed: int = 0
    design: Mapping[str, Any] = field(default_factory=dict)
    records: Mapping[Condition, Mapping[str, Any]] = field(default_factory=dict)
    """`design` and these, for the whole and for each condition, go into `run.json`."""
    analyse: Callable[[Findings], Findings] = lambda findings: findings
    further_queries: int = 0
    """The most queries that `analyse` asks of each learner, for a dry run to count."""
    family: Family = COLOURS


def evaluate(
    specs: Sequence[ModelSpec],
    experiment: Experiment,
    out_dir: Path,
    *,
    command: Sequence[str] = (),
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Score what `out_dir` still lacks, and summarise all that it then holds."""
    episodes = {
        condition: [replace(episode, condition=condition.label) for episode in group]
        for condition, group in experiment.episodes.items()
    }
    for spec in specs:
        if isinstance(spec.learner, GivenAnswers | LanguageLearner):
            spec.learner.expect(_episodes_to_expect(spec.learner, episodes, experiment.family))
    caps = {condition: condition.cap_for(group) for condition, group in episodes.items()}
    # Every unknown token is found before the first answer is computed.
    shown = [{c: as_shown_to(spec, group) for c, group in episodes.items()} for spec in specs]
    run = _describe(specs, experiment, caps, command)
    by_label = {condition.label: group for condition, group in episodes.items()}
    check_seeds(run, run["models"])
    with ResultFolder.open(out_dir, run, by_label, overwrite=overwrite, resume=resume) as folder:
        check_seeds(folder.run, run["models"])
        for spec, groups in zip(specs, shown, strict=True):
            _check_nothing_is_asked_twice(folder, spec, groups)
        folder.start()
        verdicts = _determined_queries(folder, specs, episodes, experiment.family)
        for spec, groups in zip(specs, shown, strict=True):
            _score_missing(folder, spec, groups, caps, verdicts, experiment.family)
        _finish(folder, experiment, by_label)
    return Result(out_dir)


def _episodes_to_expect(
    learner: GivenAnswers | LanguageLearner,
    episodes: Mapping[Condition, Sequence[Episode]],
    family: Family,
) -> list[Episode]:
    """Give the episodes that are asked, or a whole test set if a file has a row for each item."""
    asked, (first, *_) = [e for group in episodes.values() for e in group], episodes
    if isinstance(learner, GivenAnswers) and first.design and first.experiment == VALIDATION:
        whole = family.whole_test()
        if len(asked) < len(whole) == len(learner):
            return [replace(episode, condition=first.label) for episode in whole]
        if len(asked) < len(whole):
            learner.check_names_its_inputs()
    return asked


def _describe(
    specs: Sequence[ModelSpec],
    experiment: Experiment,
    caps: Mapping[Condition, int],
    command: Sequence[str],
) -> dict[str, Any]:
    (name,) = {condition.experiment for condition in experiment.episodes}
    columns = experiment.family.columns(chain.from_iterable(experiment.episodes.values()))
    return {
        "command": list(command),
        "experiment": name,
        "seed": experiment.seed,
        "design": {**experiment.design, **experiment.family.record},
        **({"columns": columns} if columns else {}),
        "settings": {
            condition.label: {
                "episodes": len(group),
                "data_sha256": content_hash(group),
                "decoder_cap": caps[condition],
                **({"expect": condition.expect} if condition.expect else {}),
                **experiment.records.get(condition, {}),
            }
            for condition, group in experiment.episodes.items()
        },
        "models": {e.label: {"identity": dict(e.identity), **e.details} for e in specs},
        "versions": package_versions(),
        "code_sha256": own_code_hash(),
    }


def _check_nothing_is_asked_twice(
    folder: ResultFolder,
    spec: ModelSpec,
    groups: Mapping[Condition, Sequence[tuple[Episode, Episode]]],
) -> None:
    """Refuse to score a language model again under new code if its stored replies are gone."""
    if not isinstance(spec.learner, LanguageLearner):
        return
    tasks = [
        given.task
        for condition, group in groups.items()
        for episode, given in group
        if folder.is_outdated(spec.label, condition.label, episode)
    ]
    if requests := sum(map(len, spec.learner.missing(tasks))):
        raise UserError(
            f"The folder's answers of {spec.label!r} are from other code of mlc-lab, and "
            f"scoring it again would repeat {requests} requests whose replies are not stored. "
            "To keep its score, leave it out of --models; mlc-report reads the folder as it is. "
            "Or name the file of its replies with --replies, or give --overwrite to ask again."
        )


def _determined_queries(
    folder: ResultFolder,
    specs: Sequence[ModelSpec],
    episodes: Mapping[Condition, Sequence[Episode]],
    family: Family,
) -> dict[Condition, dict[str, list[bool | None]]]:
    def judged(group: Sequence[Episode]) -> dict[str, list[bool | None]]:
        bar = tqdm(group, "Determined?", unit=" episodes", leave=False, disable=None)
        return {episode.id: family.determined(episode) for episode in bar}

    verdicts = {}
    for condition, group in episodes.items():
        waiting = [e for e in group if not all(folder.has(s.label, e.condition, e) for s in specs)]
        slow = waiting if family.has_supports else ()
        verdicts[condition] = family.remembered("determined", slow, partial(judged, waiting))
    return verdicts


def _score_missing(
    folder: ResultFolder,
    spec: ModelSpec,
    groups: Mapping[Condition, Sequence[tuple[Episode, Episode]]],
    caps: Mapping[Condition, int],
    verdicts: Mapping[Condition, Mapping[str, Sequence[bool | None]]],
    family: Family,
) -> None:
    label, total = spec.label, sum(map(len, groups.values()))
    done = total - folder.lacking(label)
    bar = tqdm(desc=label, total=total, initial=done, unit=" episodes", leave=False, disable=None)
    unsaved: list[Record] = []
    saved_at = time.monotonic()
    try:
        for condition, group in groups.items():
            missing = [pair for pair in group if not folder.has(label, condition.label, pair[0])]
            for rows in answer_rows(
                spec, condition, missing, caps[condition], verdicts[condition], family
            ):
                unsaved += rows
                bar.update()
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    folder.add(unsaved)
                    unsaved, saved_at = [], time.monotonic()
    finally:
        bar.close()
        folder.add(unsaved)


def _finish(
    folder: ResultFolder, experiment: Experiment, episodes: Mapping[str, Sequence[Episode]]
) -> None:
    models = folder.run["models"]
    if lacking := {model: count for model in models if (count := folder.lacking(model))}:
        folder.run["incomplete"] = lacking
    rows = without_models(parse_predictions(folder.predictions, folder.run), lacking)
    findings = _findings(folder.run, rows)._replace(
        is_replacing=folder.is_replacing, afresh=folder.afresh | folder.superseded
    )
    marks = trained_on(models, folder.run["settings"], episodes)
    findings = findings._replace(summaries=with_training(findings.summaries, marks))
    findings = experiment.analyse(findings) if len(rows) else findings
    folder.finish(findings.summaries, findings.files)


def _findings(run: Mapping[str, Any], rows: Frame) -> Findings:
    summaries, files = with_strict(summarise(rows), strict_scores(rows, run["models"])), {}
    if len(rows):
        files["errors.csv"] = as_csv(count_errors(rows))
        files["accuracy.csv"] = as_csv(accuracy_table(summaries))
    if cases := scores_by_case(rows):
        files[CASES] = as_csv(cases)
    if comparisons := compare(rows):
        files["comparisons.csv"] = as_csv(comparisons)
    return Findings(run, rows, summaries, files)
