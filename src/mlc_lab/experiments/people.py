"""Level 2: the human study's tasks, and a learner beside its participants."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from statistics import fmean
from typing import Unpack

from mlc_lab.base import paths
from mlc_lab.base.errors import IncompleteError, UserError
from mlc_lab.base.settings import with_plain_arguments
from mlc_lab.core.episodes import Episode, Example, Words, check_count
from mlc_lab.core.learner import OK, UNASKED, Answer, gives_probabilities
from mlc_lab.core.task import HUMAN, Condition
from mlc_lab.evaluation.intervals import accuracy_interval
from mlc_lab.evaluation.kinds import NAMINGS
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.runner import Experiment, Findings
from mlc_lab.evaluation.scoring import SHUFFLED, ModelSpec, as_seen_by, as_shown_to, score_in_turn
from mlc_lab.evaluation.tables import Frame, as_csv, records
from mlc_lab.experiments.running import Evaluation, Options
from mlc_lab.loading import Models
from mlc_lab.tasks.colours.errors import ERROR_TYPES
from mlc_lab.tasks.colours.people import (
    BIAS_PROBES,
    OPEN_ENDED,
    Naming,
    People,
    chances_from_one_answer,
    correlation_or_none,
    few_shot_episode,
    few_shot_namings,
    run_bias_probes,
)

PEOPLE, UNIFORM = "people", "uniform guessing"
_CAP = 10

Table = list[dict[str, object]]


@with_plain_arguments
def human(
    models: Models,
    out_dir: str | Path,
    *,
    data: str | Path | None = None,
    namings: int = NAMINGS,
    **options: Unpack[Options],
) -> Result:
    """`mlc-score human`. With `data`, a folder of the participants' answers, it compares."""
    check_count("namings", namings)
    people = People.read(Path(data).expanduser()) if data is not None else None
    run, study = Evaluation(models, out_dir, **options), few_shot_episode()
    if HUMAN not in run.family.further_tests:
        raise run.family.lacks("The human study")
    if PEOPLE in (spec.label for spec in run.specs):
        raise UserError(f"The label {PEOPLE!r} is kept for the participants. Choose another.")
    names = few_shot_namings(run.names.vocabulary, namings, run.seed)
    episodes = [
        replace(study.rename(*n), id=f"naming_{i:04}") for i, n in enumerate(names, start=1)
    ]

    def analyse(findings: Findings) -> Findings:
        complete = {*findings.rows["model"]}
        specs = [spec for spec in run.specs if spec.label in complete]
        tables: dict[str, Table] = {"items": [], "people": [], "biases": []}
        if people:
            _add_people(tables, people)
        if others := complete - {spec.label for spec in specs}:
            _add_earlier(tables, Result(run.out_dir), others, design["people"])
        for spec in specs:
            rows = findings.rows[findings.rows["model"] == spec.label]
            _add_learner(tables, spec, rows, names, people)
            if spec.identity.get("control") != "oracle" and not spec.identity.get(SHUFFLED):
                shown = run_bias_probes(
                    partial(_ask, spec), run.names.vocabulary, namings, run.seed
                )
                tables["biases"] += _bias_rows(spec.label, shown)
        return findings.with_files({f"{name}.csv": as_csv(t) for name, t in tables.items() if t})

    condition = Condition(HUMAN, "few_shot", decoder_cap=_CAP)
    design = {"people": paths.portable(data) if data is not None else None}
    further = namings * (len(BIAS_PROBES) + len(OPEN_ENDED))
    return run.evaluate(
        Experiment({condition: episodes}, design=design, analyse=analyse, further_queries=further)
    )


def _add_people(tables: Mapping[str, Table], people: People) -> None:
    by_item = people.accuracy_by_item()
    tables["items"].extend(_item_rows(PEOPLE, by_item, None))
    tables["biases"].extend(_bias_rows(PEOPLE, people.biases))
    tables["people"].append(_comparison(PEOPLE, by_item, people.error_types()))
    sizes = {"answers": sum(people.answers.values()), "symbols": people.symbols}
    uniform = {"lapse": 1.0, "log_likelihood": round(people.uniform_log_likelihood(), 1)}
    tables["people"].append({"model": UNIFORM, **uniform, **sizes})


def _add_earlier(
    tables: Mapping[str, Table], earlier: Result, models: Set[str], people: str | None
) -> None:
    """Keep the rows of models that the folder holds, and that this run has not loaded."""
    if earlier.run["design"]["people"] != people:
        raise UserError(
            f"{earlier.path} also holds the model {min(models)!r}, which was not compared with "
            "these participants. Add it to --models, or choose another --out-dir."
        )
    for name, table in tables.items():
        if f"{name}.csv" in earlier.run["more_files"]:
            table += (
                row for row in records(earlier.frame(f"{name}.csv")) if row["model"] in models
            )


def _add_learner(
    tables: Mapping[str, Table],
    spec: ModelSpec,
    rows: Frame,
    names: Sequence[Naming],
    people: People | None,
) -> None:
    queries = few_shot_episode().queries
    by_item = rows["correct"].to_numpy().reshape(-1, len(queries)).mean(0).tolist()
    sampled = None
    if gives_probabilities(spec.learner):
        chances = _chances(spec, rows, names, queries)
        sampled = [fmean(prod(naming[i]) for naming in chances) for i in range(len(queries))]
    tables["items"].extend(_item_rows(spec.label, by_item, sampled))
    if people is None:
        return
    lapse, log_likelihood = people.fit_lapse(_chances(spec, rows, names, list(people.answers)))
    errors = Counter(filter(None, rows["error_type"]))
    theirs = people.accuracy_by_item()
    tables["people"].append(
        _comparison(spec.label, by_item, errors)
        | {
            "correlation": correlation_or_none(by_item, theirs),
            "sampled_accuracy": fmean(sampled) if sampled else None,
            "sampled_correlation": correlation_or_none(sampled, theirs) if sampled else None,
            "lapse": lapse,
            "log_likelihood": round(log_likelihood, 1),
            "likelihood_from": "probabilities" if sampled else "its one answer",
        }
    )


def _chances(
    spec: ModelSpec, rows: Frame, names: Sequence[Naming], pairs: Sequence[Example]
) -> list[list[list[float]]]:
    """Give the learner's chance of each symbol of the output, for each naming and pair."""
    asking = replace(few_shot_episode(), queries=tuple(pairs))
    shown = [given for _, given in as_shown_to(spec, [asking.rename(*n) for n in names])]
    if gives_probabilities(learner := spec.learner):
        outputs = [pair.output for episode in shown for pair in episode.queries]
        flat = learner.symbol_probabilities([episode.task for episode in shown], outputs)
        return [flat[start : start + len(pairs)] for start in range(0, len(flat), len(pairs))]
    ids, columns = rows["episode"].unique(), ["episode", "input", "prediction", "status"]
    answers = {
        (episode, asked): Answer(tuple(given.split()), status)
        for episode, asked, given, status in rows[columns].to_numpy()
    }
    return [
        [chances_from_one_answer(answers[id, " ".join(q.input)], q.output) for q in episode.queries]
        for id, episode in zip(ids, shown, strict=True)
    ]


def _ask(spec: ModelSpec, episodes: Sequence[Episode]) -> list[tuple[Episode, Words | None]]:
    spelt = as_seen_by(spec.learner, episodes, spec.label)
    scored = score_in_turn(spec, spelt, _CAP)
    answers = [predictions[0].answer for predictions in scored]
    if any(answer.status == UNASKED for answer in answers):
        raise IncompleteError("Some of the bias probes were not answered.")
    return [(e, a.words if a.status == OK else None) for e, a in zip(spelt, answers, strict=True)]


def _comparison(model: str, by_item: Sequence[float], errors: Counter[str]) -> dict[str, object]:
    lengths = [len(query.output) for query in few_shot_episode().queries]
    longest = [a for a, length in zip(by_item, lengths, strict=True) if length == max(lengths)]
    later = ("correlation", "sampled_accuracy", "sampled_correlation", "lapse", "log_likelihood")
    return {
        "model": model,
        "accuracy": fmean(by_item),
        "accuracy_on_longest": fmean(longest),
        **dict.fromkeys((*later, "likelihood_from", "answers", "symbols")),
        **{
            kind: round(errors[kind] / errors.total(), 4) if errors else None
            for kind in ERROR_TYPES
        },
    }


def _item_rows(
    model: str, by_item: Sequence[float], sampled: Sequence[float] | None
) -> Iterator[dict[str, object]]:
    for index, query in enumerate(few_shot_episode().queries):
        yield {
            "model": model,
            "input": " ".join(query.input),
            "target": " ".join(query.output),
            "accuracy": round(by_item[index], 4),
            "sampled_accuracy": round(sampled[index], 4) if sampled else None,
        }


def _bias_rows(model: str, shown: Mapping[tuple[str, str], Sequence[bool]]) -> Table:
    rows: Table = []
    for (task, bias), marks in shown.items():
        low, high = accuracy_interval(marks, [1] * len(marks))
        counts = {"shown": sum(marks), "of": len(marks), "share": round(fmean(marks), 4)}
        ends = {"ci_low": round(low, 4), "ci_high": round(high, 4)}
        rows.append({"model": model, "task": task, "bias": bias, **counts, **ends})
    return rows
