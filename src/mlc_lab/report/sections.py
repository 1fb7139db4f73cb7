"""Result folders, merged into one section for each set of episodes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mlc_lab.base.errors import UserError
from mlc_lab.data.episodes import Episode
from mlc_lab.designs.conditions import Condition
from mlc_lab.evidence.answering import answer_rows, as_shown_to
from mlc_lab.evidence.determinacy import determined
from mlc_lab.evidence.entrants import IDEALS, SHORTCUTS, SHUFFLED, control, control_behind
from mlc_lab.evidence.marks import by_model_and_condition, model_of
from mlc_lab.evidence.results import RUN, Result
from mlc_lab.evidence.tables import Row

_ORDER = {"validation": 0, "battery": 1, "consistency": 3, "human": 4}
_SWEEPS = 2


@dataclass
class Section:
    """One experiment, from the folders that agree on its episodes."""

    experiment: str
    title: str
    results: list[Result] = field(default_factory=list)

    @property
    def run(self) -> dict[str, Any]:
        settings = {label: s for r in self.results for label, s in r.run["settings"].items()}
        designed = max(self.results, key=lambda result: len(result.run.get("design", ())))
        return designed.run | {"settings": settings}

    def accepts(self, result: Result) -> bool:
        ours, theirs = self.run["settings"], result.run["settings"]
        return result.run["experiment"] == self.experiment and all(
            ours[label]["data_sha256"] == theirs[label]["data_sha256"]
            for label in ours.keys() & theirs.keys()
        )


def open_results(results: Sequence[Result | str | Path]) -> list[Result]:
    """Each is a result folder, or a folder that holds some."""
    opened = []
    for result in results:
        if isinstance(result, Result):
            opened.append(result)
            continue
        path = Path(result).expanduser()
        inner = [] if (path / RUN).exists() else sorted(path.glob(f"[!.]*/{RUN}"))
        opened += [Result(run.parent) for run in inner] or [Result(path)]
    return opened


def group_into_sections(results: Sequence[Result]) -> list[Section]:
    sections: list[Section] = []
    for result in results:
        section = next((s for s in sections if s.accepts(result)), None)
        if section is None:
            name = result.run["experiment"]
            earlier = sum(s.experiment == name for s in sections)
            sections.append(
                section := Section(name, f"{name} ({earlier + 1})" if earlier else name)
            )
        section.results.append(result)
    return sorted(sections, key=lambda section: _ORDER.get(section.experiment, _SWEEPS))


class Labels:
    """One label for each different model, where folders use one label for several."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._labels: dict[tuple[str, str], str] = {}
        self.models: dict[str, Mapping[str, Any]] = {}
        self._taken = {*IDEALS, *SHORTCUTS}
        self._seeded = {
            model_of(label)
            for result in results
            for label in result.run["models"]
            if model_of(label) != label
        }
        for result in results:
            for label, model in result.run["models"].items():
                key = label, json.dumps(model["identity"], sort_keys=True)
                if key not in self._labels:
                    self._labels[key] = self._choose(label, model, result)
                    self.models[self._labels[key]] = model

    def of(self, result: Result, label: str) -> str:
        identity = result.run["models"][label]["identity"]
        return self._labels[label, json.dumps(identity, sort_keys=True)]

    def _choose(self, label: str, model: Mapping[str, Any], result: Result) -> str:
        if (name := control_behind(model)) in (*IDEALS, *SHORTCUTS):
            return str(name)
        stem, seed = model_of(label), label.removeprefix(model_of(label))
        stem += ", shuffled support" if model["identity"].get(SHUFFLED) else ""
        # A label without a seed must not pass for one more seed of its namesake.
        while stem + seed in self._taken or stem in (self._taken if seed else self._seeded):
            stem += f" ({result.path.resolve().name})"
        self._taken.add(stem + seed)
        return stem + seed


def load(section: Section, labels: Labels) -> tuple[dict[str, list[Episode]], list[Row]]:
    """Its episodes and predictions, with those of the controls that its folders lack."""
    episodes = {c: group for result in section.results for c, group in result.episodes().items()}
    groups = _merged_rows(section, labels)
    for condition, group in episodes.items():
        _add_controls(groups, section, condition, group)
    return episodes, [row for own in groups.values() for rows in own.values() for row in rows]


def _merged_rows(section: Section, labels: Labels) -> dict[str, dict[str, list[Row]]]:
    """By the report's label, and by condition."""
    groups: dict[str, dict[str, list[Row]]] = {}
    for result in section.results:
        for label, conditions in by_model_and_condition(result.finished_rows()).items():
            model = labels.of(result, label)
            for row in chain.from_iterable(conditions.values()):
                row["model"] = model
            known = groups.setdefault(model, {})
            differ = any(known.get(name, rows) != rows for name, rows in conditions.items())
            if differ and "object" in labels.models[model]["identity"]:
                raise UserError(
                    f"{result.path} and another folder hold different answers under the label "
                    f"{label!r}. Label them apart, as in {{'wide': one, 'deep': other}}."
                )
            known.update(conditions)
    return groups


def _add_controls(
    groups: dict[str, dict[str, list[Row]]],
    section: Section,
    condition: str,
    episodes: Sequence[Episode],
) -> None:
    answered = [own[condition] for own in groups.values() if condition in own]
    if not answered:
        return
    verdicts = _verdicts(answered, episodes)
    has_ideal = condition in groups.get("ideal_open", ()) or (
        section.experiment == "validation" and condition in groups.get("ideal", ())
    )
    for name in (*([] if has_ideal else ["ideal_open"]), *SHORTCUTS):
        if condition not in groups.setdefault(name, {}):
            groups[name][condition] = list(
                _control_rows(name, section, condition, episodes, verdicts)
            )


def _verdicts(
    models: Sequence[Sequence[Row]], episodes: Sequence[Episode]
) -> dict[str, list[bool | None]]:
    """Which queries are determined. Rows from before that column was written get it here."""
    verdicts: dict[str, list[bool | None]] = {}
    for rows in models:
        if "determined" not in rows[0]:
            marks = ("" if v is None else str(int(v)) for e in episodes for v in determined(e))
            for row, mark in zip(rows, marks, strict=True):
                row["determined"] = mark
    for episode, own in groupby(models[0], itemgetter("episode")):
        verdicts[episode] = [{"1": True, "0": False}.get(row["determined"]) for row in own]
    return verdicts


def _control_rows(
    name: str,
    section: Section,
    label: str,
    episodes: Sequence[Episode],
    verdicts: Mapping[str, Sequence[bool | None]],
) -> Iterator[Row]:
    entrant, cap = control(name), section.run["settings"][label]["decoder_cap"]
    pieces = answer_rows(
        entrant, Condition(section.experiment, label), as_shown_to(entrant, episodes), cap, verdicts
    )
    for rows in tqdm(pieces, f"{name} on {label}", len(episodes), leave=False, disable=None):
        yield from rows
