"""Which models of different folders are one learner, and what the report calls each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from mlc_lab.base.errors import UserError
from mlc_lab.core.learner import CAPPED
from mlc_lab.evaluation.identity import (
    code_of,
    describe_code,
    is_users_code,
    why_not_seeds,
)
from mlc_lab.evaluation.results import Result, finished_predictions
from mlc_lab.evaluation.scoring import SHUFFLED, control_behind, is_reference
from mlc_lab.evaluation.summaries import model_of
from mlc_lab.evaluation.tables import Record


@dataclass(frozen=True, eq=False)
class _Entry:
    """One model of one folder. Its seeds stay together."""

    result: Result
    name: str
    is_control: bool
    labels: dict[str, str]
    """By their endings, such as `@1`; a model without seeds has the empty one."""

    def model(self, seed: str) -> Record:
        model: Record = self.result.run["models"][self.labels[seed]]
        return model

    def code(self, seed: str) -> dict[str, str]:
        return code_of(self.result.run, self.labels[seed])


class Labels:
    """One label for each different model, where folders use one label for several."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.models: dict[str, Record] = {}
        self.warnings: list[str] = []
        self._labels: dict[tuple[Result, str], str] = {}
        self._answers, self._clash = cache(_answers), cache(self._why_apart)
        self._learners: list[list[_Entry]] = []
        for entry in (entry for result in results for entry in _entries(result)):
            if fitting := self._fitting(entry):
                max(fitting, key=lambda learner: _tie(entry, learner)).append(entry)
            else:
                self._learners.append([entry])
        self._name_learners()
        for learner in self._learners:
            self._check_is_unambiguous(learner)
        self._warn_of_code(results)

    def of(self, result: Result, label: str) -> str:
        return self._labels[result, label]

    def _fitting(self, entry: _Entry) -> list[list[_Entry]]:
        return [
            learner
            for learner in self._learners
            if learner[0].name == entry.name and not any(self._clash(e, entry) for e in learner)
        ]

    def _why_apart(self, one: _Entry, other: _Entry) -> str | None:
        if ("" in one.labels) != ("" in other.labels):
            return "only one of them is given as seeds"
        for seed in one.labels.keys() & other.labels.keys():
            if one.model(seed)["identity"] != other.model(seed)["identity"]:
                return "they have other weights, code or settings"
            if self._answer_differently(one, other, seed):
                return "they give different answers to the same episodes"
        for a, b in product(one.labels, other.labels):
            if a not in other.labels and b not in one.labels:
                if reason := why_not_seeds(one.model(a), other.model(b)):
                    return f"their seeds {reason}"
                if one.code(a) != other.code(b) and _share_episodes(one.result, other.result):
                    return "different code of mlc-lab answered for their seeds"
        return None

    def _answer_differently(self, one: _Entry, other: _Entry, seed: str) -> bool:
        if one.result.run["experiment"] != other.result.run["experiment"]:
            return False
        ours, theirs = (self._answers(e.result).get(e.labels[seed], {}) for e in (one, other))
        # A capped answer depends on the cap too.
        differ = any(
            a != b and CAPPED not in (a[0], b[0])
            for episode in ours.keys() & theirs.keys()
            for a, b in zip(ours[episode], theirs[episode], strict=True)
        )
        if differ and "object" in one.model(seed)["identity"]:
            raise UserError(
                f"{one.result.path} and {other.result.path} hold different answers under the label "
                f"{one.labels[seed]!r}. Label them apart, as in {{'wide': one, 'deep': other}}."
            )
        return differ

    def _check_is_unambiguous(self, learner: list[_Entry]) -> None:
        """A folder that fits two namesakes equally well could belong to either."""
        for entry in learner if learner[1:] else ():
            tie = _tie(entry, [e for e in learner if e is not entry])
            is_known = tie[0] and not any(is_users_code(entry.model(s)) for s in entry.labels)
            for rival in self._fitting(entry):
                if rival is not learner and _tie(entry, rival) >= tie and not is_known:
                    raise UserError(
                        f"Different learners are called {entry.name!r}, and that of "
                        f"{entry.result.path} fits both the one in {rival[0].result.path} and the "
                        f"one in {next(e for e in learner if e is not entry).result.path}. Report "
                        "them apart, or score one again under another label."
                    )

    def _name_learners(self) -> None:
        seeded = {learner[0].name for learner in self._learners if "" not in learner[0].labels}
        taken: dict[str, list[_Entry]] = {}
        # A label without a seed comes last, and must not pass for one more seed of its namesake.
        for learner in sorted(
            self._learners, key=lambda own: own[0].name in seeded and "" in own[0].labels
        ):
            first, name = learner[0], learner[0].name
            while name in taken or (is_reference(name) and not first.is_control):
                name += f" ({first.result.path.resolve().name})"
            for e, own in product(taken.get(first.name, ()), learner):
                if reason := self._clash(e, own):
                    there = f"{first.name} in {e.result.path.resolve().name}"
                    self.warnings.append(f"{name} is kept apart from {there}: {reason}.")
                    break
            taken[name] = learner
            for entry in learner:
                self._labels |= {(entry.result, own): name + s for s, own in entry.labels.items()}
        for entry in (entry for learner in self._learners for entry in learner):
            for seed, label in entry.labels.items():
                self.models.setdefault(self.of(entry.result, label), entry.model(seed))

    def _warn_of_code(self, results: Sequence[Result]) -> None:
        users: dict[str, dict[str, None]] = {}
        for result in results:
            for label in result.run["models"]:
                code = describe_code(code_of(result.run, label))
                users.setdefault(code, {})[self.of(result, label)] = None
        if len(users) > 1:
            parts = "; ".join(f"{code} for {', '.join(own)}" for code, own in users.items())
            self.warnings.append(f"Different code computed these answers: {parts}.")


def _entries(result: Result) -> Iterator[_Entry]:
    seeds: dict[str, dict[str, str]] = {}
    for label, model in result.run["models"].items():
        if (name := control_behind(model)) and is_reference(name):
            yield _Entry(result, name, True, {"": label})
        else:
            name = model_of(label) + (
                ", shuffled support" if model["identity"].get(SHUFFLED) else ""
            )
            seeds.setdefault(name, {})[label.removeprefix(model_of(label))] = label
    yield from (_Entry(result, name, False, labels) for name, labels in seeds.items())


def _tie(entry: _Entry, learner: Sequence[_Entry]) -> tuple[bool, bool]:
    """Whether it shares a model with that learner, and whether the same code ran the two."""
    shared = [(e, seed) for e in learner for seed in e.labels.keys() & entry.labels.keys()]
    return bool(shared), any(e.code(seed) == entry.code(seed) for e, seed in shared)


def _share_episodes(one: Result, other: Result) -> bool:
    ours, theirs = ({s["data_sha256"] for s in r.run["settings"].values()} for r in (one, other))
    return not ours.isdisjoint(theirs)


def _answers(result: Result) -> dict[str, dict[object, list[tuple[str, str]]]]:
    """By label, and by what the episode says, since its name may differ between folders."""
    episodes = {(c, e.id): e for c, group in result.episodes().items() for e in group}
    by_name: dict[tuple[str, str, str], list[tuple[str, str]]] = {}
    rows = finished_predictions(result)[["model", "condition", "episode", "status", "prediction"]]
    for label, condition, name, status, prediction in rows.to_numpy():
        by_name.setdefault((label, condition, name), []).append((status, prediction))
    answers: dict[str, dict[object, list[tuple[str, str]]]] = {}
    for (label, condition, name), own in by_name.items():
        answers.setdefault(label, {})[condition, episodes[condition, name].task] = own
    return answers
