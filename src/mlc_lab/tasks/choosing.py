"""What `--task` means, and a user's task as the rest of the product needs it."""

import inspect
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from random import Random
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import Field, JsonValue, StrictFloat, StrictInt

from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.randomness import stream
from mlc_lab.base.settings import Settings, validate
from mlc_lab.base.text import plain
from mlc_lab.base.user_code import fingerprint, import_class, names_a_class, running
from mlc_lab.core.episodes import Episode, Example, Task, Vocabulary, Words, check_experiment
from mlc_lab.core.learner import OK, SHORTCUT_PREFIX, Answer, ask, plain_error_type, user_code_error
from mlc_lab.core.task import (
    BATTERY,
    STANDARD_TESTS,
    VALIDATION,
    Condition,
    Sample,
    SamplingDesign,
    TaskFamily,
    check_name,
    check_sweep_name,
)
from mlc_lab.core.trees import Measures, Node
from mlc_lab.tasks.colours.conditions import DesignOptions, last_given
from mlc_lab.tasks.colours.drawing import Drawing, Sampling
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.edits import Edits
from mlc_lab.tasks.episode_files import as_read_back, format_episode, parse_episode
from mlc_lab.tasks.family import STEPS, Cells, Definition, Family, Twin, TwinMaker
from mlc_lab.tasks.pairs import fixed_splits
from mlc_lab.tasks.pairs.family import SplitTask

# A `TaskFamily` as the rest of the product needs it, with all that it gives checked.

_log = logging.getLogger(__name__)
_EPISODES_TRIED = _SWAPS_TRIED = 20
_EPISODES_FOR_A_VOCABULARY = 1000
_PLAIN_DATA = {"sweeps", "probes", "training_ranges"}
_METHODS = ("determined", "measures", "error_type", STEPS)
_LARGEST_EXACT_FLOAT = 2**53
_Number = StrictInt | StrictFloat


class _Declared(Settings):
    sweeps: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default={})
    probes: dict[str, dict[str, JsonValue]] = Field(default={})
    training_ranges: dict[str, tuple[_Number, _Number]] = Field(default={})
    vocabulary: Vocabulary | None = None
    ideal: Any = None
    shortcuts: dict[Annotated[str, Field(pattern=r"^\w+$")], Any] = Field(default={})


@dataclass(frozen=True, eq=False)
class _Parameters:
    """The design of a condition: the arguments of `sample` that are not left at their defaults."""

    given: Mapping[str, JsonValue]
    family: "SampledFamily"
    longest_output = 0

    def record(self) -> dict[str, Any]:
        ranges = {name: [*ends] for name, ends in self.family.declared.training_ranges.items()}
        return {**self.family.record, "parameters": dict(self.given), "training_ranges": ranges}


class SampledFamily(Family):
    """A user's `TaskFamily` as a `Family`. Everything that the task returns is checked."""

    def __init__(self, own: Any, identity: Mapping[str, Any], reference: str | None = None) -> None:
        self._own, self._reference = own, reference
        self.name, self.record = identity["name"], {"task": dict(identity)}
        if not callable(getattr(own, "sample", None)):
            raise UserError(f"{self.name} has no method sample(self, rng), so it is no task.")
        given = {key: getattr(own, key) for key in _Declared.model_fields if hasattr(own, key)}
        given |= {key: plain(given[key]) for key in given.keys() & _PLAIN_DATA}
        _warn_of_misspellings(own)
        declared = self.declared = validate(_Declared, given, f"The task {self.name}")
        learners = {SHORTCUT_PREFIX + name: own for name, own in declared.shortcuts.items()}
        learners = {"ideal": declared.ideal} | learners if declared.ideal else learners
        self.controls = {name: partial(_as_learner, name, own) for name, own in learners.items()}
        self.usual_controls = list(learners)
        with naming(f"The task {self.name}"):
            self._defaults, self._takes_any = _parameters_of(own.sample)
            for name in self.controls:
                self.controls[name]()
            self._check_parameters([*declared.sweeps, *declared.training_ranges])
            self.probe_conditions(self.probe_names)
            for name, (low, high) in declared.training_ranges.items():
                if low > high:
                    raise UserError(f"Its training range of {name} runs backwards. Swap its ends.")

    @staticmethod
    def imported(reference: str) -> "SampledFamily":
        kind = import_class(reference)
        own = _call(kind, f"{kind.__name__}()", kind)
        code, files = fingerprint(kind, own)
        identity = {"name": kind.__name__, "sha256": code, **files}
        return SampledFamily(own, identity, reference)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a task from a user's file as its reference, which a new process imports."""
        if self._reference is None:
            return super().__reduce_ex__(protocol)
        return SampledFamily.imported, (self._reference,)

    @property
    def probe_names(self) -> list[str]:
        return list(self.declared.probes)

    @property
    def sweep_names(self) -> list[str]:
        return list(self.declared.sweeps)

    def ordinary(self, overrides: Sequence[DesignOptions] = ()) -> SamplingDesign:
        return self._design({}, overrides)

    def probe_conditions(
        self, probes: Sequence[str | Definition], overrides: Sequence[DesignOptions] = ()
    ) -> list[Condition]:
        cap, conditions = last_given(overrides, "decoder_cap"), {}
        for probe in probes:
            name = self._known("probe", probe, self.declared.probes)
            check_name(name)
            design = self._design(self.declared.probes[name], overrides)
            conditions[name] = Condition(BATTERY, name, design, cap)
        return list(conditions.values())

    def sweep_cells(
        self,
        name: str,
        overrides: Sequence[DesignOptions] = (),
        definition: Definition | None = None,
        max_len: int | None = None,
    ) -> Cells:
        values = self.declared.sweeps[self._known("sweep", definition or name, self.sweep_names)]
        check_sweep_name(name)
        if max_len is not None:
            raise self.lacks("--max-len")
        if len({*map(str, values)}) < len(values):
            raise UserError(f"The sweep {name!r} of {self.name} has a value twice. Drop one.")
        cap = last_given(overrides, "decoder_cap")
        cells = [Condition(name, str(v), self._design({name: v}, overrides), cap) for v in values]
        for cell in cells:
            check_name(cell.label)
        ends = self.declared.training_ranges.get(name)
        return Cells(
            cells,
            {
                "about": name.replace("_", " ").capitalize(),
                "training_range": [*ends] if ends else None,
            },
        )

    def draw(
        self,
        conditions: Sequence[Condition],
        episodes: int,
        seed: int,
        drawing: Drawing,
        vocabulary: Vocabulary,
    ) -> dict[Condition, Sample]:
        self.refuse_drawing(drawing)
        samples, pairs = {}, 0
        for condition in conditions:
            design, drawn = condition.design, []
            assert isinstance(design, _Parameters)
            self._check_sampling(design)
            is_cell = condition.experiment in self.declared.sweeps
            prefix = f"{condition.experiment}_{condition.label}" if is_cell else condition.label
            for index in range(episodes):
                # The cells of a sweep share their streams, so that little else differs in them.
                names = condition.experiment, "" if is_cell else condition.label, index
                rng, name = stream(seed, "test", *names), f"{prefix}_{index + 1:04}"
                drawn.append(replace(self.episode(rng, design, name, twice=True), drawn_by=self))
                pairs += len(drawn[-1].support) + len(drawn[-1].queries)
                check_experiment(episodes * len(conditions), pairs)
            samples[condition] = Sample(drawn, design.record())
        return samples

    def describe(
        self, samples: Mapping[Condition, Sample], drawing: Drawing, vocabulary: Vocabulary
    ) -> tuple[dict[str, Any], list[dict[str, object]]]:
        """Record the parameters of each test that it declares, for a report to compare."""
        tests: dict[str, dict[str, object]] = {}
        for test in (Condition(VALIDATION, VALIDATION, self.ordinary()), *self._tests()):
            assert test.design
            tests.setdefault(test.experiment, {})[test.label] = test.design.record()["parameters"]
        return {STANDARD_TESTS: tests}, []

    def _tests(self) -> list[Condition]:
        cells = [cell for name in self.sweep_names for cell in self.sweep_cells(name).conditions]
        return self.probe_conditions(self.probe_names) + cells

    def check_fits_a_file(self, episode: Episode) -> None:
        with naming(f"{episode.where} does not fit the format of an episode's file"):
            read = parse_episode(format_episode(episode), id=episode.id, source="as written")
            if read != replace(episode, tags=()):
                raise UserError(
                    "a note is blank, has several lines, or looks like a rule or a comment."
                )
        if episode.tags or episode.condition:
            raise UserError(
                f"{episode.where} has tags or a condition, and the file format has neither. "
                "Give them as the task's measures, or train and score with --task itself."
            )

    def source(
        self, name: str, design: SamplingDesign, split: str, sampling: Sampling
    ) -> "_Stream":
        assert isinstance(design, _Parameters)
        self._check_sampling(design)
        return _Stream(name, design, split)

    def vocabulary_for(self, designs: Iterable[SamplingDesign]) -> Vocabulary:
        if self.declared.vocabulary:
            return self.declared.vocabulary
        # A network refuses a token that it lacks, so those of the tests are taken in too.
        counts = dict.fromkeys((t.design for t in self._tests()), _EPISODES_FOR_A_VOCABULARY // 10)
        words, colours = set[str](), set[str]()
        for design, count in (counts | dict.fromkeys(designs, _EPISODES_FOR_A_VOCABULARY)).items():
            assert isinstance(design, _Parameters)
            for index in range(count):
                episode = self.episode(stream(0, "tokens", index), design, f"trial_{index + 1}")
                words |= episode.words()
                colours |= episode.colours()
        return Vocabulary(tuple(sorted(words)), tuple(sorted(colours)))

    def episode(self, rng: Random, design: _Parameters, name: str, twice: bool = False) -> Episode:
        arguments = "".join(f", {key}={value!r}" for key, value in design.given.items())
        where = f"{self.name}.sample(rng{arguments}), for the episode {name},"
        again = deepcopy(rng) if twice else None
        episode = _call(self._own, where, self._own.sample, rng, **deepcopy(design.given))
        if not isinstance(episode, Episode):
            raise UserError(f"{where} gave {episode!r:.80}. Return Episode.from_pairs(...).")
        if again and episode != _call(self._own, where, self._own.sample, again, **design.given):
            raise UserError(
                f"{where} gave two different episodes from the same rng, so no result could be "
                "repeated. Take every random choice from rng, and not from random or numpy."
            )
        if episode.condition:
            raise UserError(
                f"{where} gave it a condition, but that is the test's to name. Make the difference "
                "a parameter with a probe or a sweep, or one of the measures."
            )
        with naming(where.removesuffix(",")):
            episode = as_read_back(replace(episode, id=name), f"{self.name}'s episode {name}")
        shown = {pair.input for pair in episode.support}
        for query in episode.queries:
            if query.input in shown:
                raise UserError(
                    f"{where} put the query {' '.join(query.input)!r} into its support, where a "
                    "learner could look it up. Draw the queries from other inputs."
                )
        return episode

    def determined(self, episode: Episode) -> list[bool | None]:
        verdicts = [self._call_optional("determined", episode, query) for query in episode.queries]
        for verdict in verdicts:
            if not isinstance(verdict, bool | np.bool_ | None):
                raise self._bad_value("determined", episode, verdict, "True, False or None")
        return [None if verdict is None else bool(verdict) for verdict in verdicts]

    def analyse(self, episode: Episode, answers: Sequence[Answer]) -> list[dict[str, object]]:
        return [
            {**self._facts(episode, query), "error_type": self._error(episode, query, answer)}
            for query, answer in zip(episode.queries, answers, strict=True)
        ]

    def columns(self, episodes: Iterable[Episode]) -> dict[str, str]:
        kinds: dict[str, set[type]] = {}
        for facts in (self._facts(e, query) for e in episodes for query in e.queries):
            for name, value in facts.items():
                is_huge = isinstance(value, int) and abs(value) > _LARGEST_EXACT_FLOAT
                kinds.setdefault(name, set()).add(float if is_huge else type(value))
        for name in kinds.keys() & Measures._fields:
            if kinds.pop(name) != {int}:
                raise UserError(f"{self.name}.measures must give whole numbers for {name!r}.")
        return {
            name: "Int64" if own == {int} else "str" if str in own else "Float64"
            for name, own in kinds.items()
        }

    def _facts(self, episode: Episode, query: Example) -> dict[str, object]:
        given = self._call_optional("measures", episode, query) or {}
        facts: dict[str, object] = {}
        for name, value in given.items() if isinstance(given, Mapping) else [(None, None)]:
            value = value.item() if isinstance(value, np.generic) else value
            is_plain = isinstance(value, int | float | str | None)
            if not (is_plain and isinstance(name, str) and name.isidentifier() and name != STEPS):
                raise self._bad_value("measures", episode, given, "a dict such as {'depth': 2}")
            if value is not None:
                facts[name] = int(value) if isinstance(value, bool) else value
        if steps := self._steps(episode, query):
            facts[STEPS] = json.dumps(steps, ensure_ascii=False)
        return facts

    def _steps(self, episode: Episode, pair: Example) -> list[tuple[int, str, str]]:
        steps = self._call_optional(STEPS, episode, pair) or ()
        try:
            return [(int(depth), _text(part), _text(output)) for depth, part, output in steps]
        except (TypeError, ValueError):
            raise self._bad_value(
                STEPS, episode, steps, "a list of (depth, input, output)"
            ) from None

    def tree(self, episode: Episode, pair: Example) -> Node[Any] | None:
        steps = [(depth, tuple(part.split())) for depth, part, _ in self._steps(episode, pair)]
        return _tree_of(steps, 0) if steps and steps[0][1] == pair.input else None

    @property
    def twins(self) -> Mapping[str, TwinMaker]:  # type: ignore[override]
        can_tell = self.declared.ideal and hasattr(self._own, "determined")
        return {"word": self._twin} if can_tell else {}

    def _twin(self, episode: Episode, known: Vocabulary, rng: Random) -> Twin | None:
        """Replace a word in the queries that lack the new one. The ideal learner gives targets."""
        asked = {word for query in episode.queries for word in query.input}

        def changed(query: Example, swap: dict[str, str]) -> Example:
            words = query.rename(swap, {}).input
            if words == query.input or {*swap.values()} & {*query.input}:
                return query
            ((answer,),) = ask(
                self.declared.ideal, [Task(episode.support, (words,))], len(query.output)
            )
            new = Example(words, answer.words)
            fits = answer.status == OK and len(new.output) == len(query.output) and known.has(new)
            is_settled = fits and self._call_optional("determined", episode, new)
            return new if is_settled and new.output != query.output else query

        swaps = [*product(sorted(asked), sorted(episode.words()))]
        for word, other in rng.sample(swaps, min(len(swaps), _SWAPS_TRIED)):
            queries = tuple(changed(query, {word: other}) for query in episode.queries)
            if queries != episode.queries:
                return Twin(replace(episode, queries=queries), word)
        return None

    def _error(self, episode: Episode, query: Example, answer: Answer) -> str:
        if answer.is_right(query.output):
            return ""
        kind = (
            self._call_optional("error_type", episode, query, answer.words)
            if answer.status == OK
            else ""
        )
        if kind and not (isinstance(kind, str) and kind.isidentifier()):
            raise self._bad_value(
                "error_type", episode, kind, "None, or a name such as 'wrong_order'"
            )
        return kind or plain_error_type(answer, query.output)

    def _call_optional(self, method: str, episode: Episode, *arguments: object) -> Any:
        if not hasattr(self._own, method):
            return None
        where = f"{self.name}.{method}, on {episode.where},"
        return _call(self._own, where, getattr(self._own, method), episode, *arguments)

    def _bad_value(self, method: str, episode: Episode, value: object, wanted: str) -> UserError:
        return UserError(
            f"{self.name}.{method}, on {episode.where}, gave {value!r:.80}. Return {wanted}."
        )

    def _check_sampling(self, design: _Parameters) -> None:
        """Sample a few episodes, and refuse a task whose episodes are all the same."""
        first, *others = (
            self.episode(stream(0, "trial", index), design, f"trial_{index + 1}", twice=True)
            for index in range(_EPISODES_TRIED)
        )
        if all((e.support, e.queries) == (first.support, first.queries) for e in others):
            raise UserError(
                f"{self.name}.sample ignores its rng: the episodes trial_1 to "
                f"trial_{_EPISODES_TRIED} are all the same. Take its random choices from rng. To "
                "score one fixed episode, give it as a file or a list."
            )

    def _design(
        self, own: Mapping[str, JsonValue], overrides: Sequence[DesignOptions]
    ) -> _Parameters:
        given = dict(own)
        self.refuse_options(overrides, "params")
        for layer in overrides:
            if fixed := layer.params.keys() & own.keys():
                raise UserError(
                    f"This test sets {min(fixed)} itself, and another value would mislabel it. "
                    "Drop that."
                )
            given |= plain(layer.params)
        self._check_parameters(given)
        try:
            json.dumps(given, allow_nan=False)
        except (TypeError, ValueError):
            raise UserError(
                f"Results cannot record the parameters {given!r:.80}. Give numbers, text, True, "
                "False, None, or lists of these."
            ) from None
        usual = self._defaults
        changed = {
            k: v for k, v in given.items() if k not in usual or repr(plain(usual[k])) != repr(v)
        }
        return _Parameters(dict(sorted(changed.items())), self)

    def _check_parameters(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._defaults and not self._takes_any:
                remedy = suggest(name, self._defaults) if self._defaults else "It takes none."
                raise UserError(f"{self.name}.sample has no parameter {name!r}. {remedy}")

    def _known(self, kind: str, name: object, known: Iterable[str]) -> str:
        if not isinstance(name, str):
            raise self.lacks(f"A {kind} from a file or a definition")
        if name not in known:
            remedy = suggest(name, known) if known else f"Give its class some under {kind}s."
            raise UserError(f"The task {self.name} has no {kind} {name!r}. {remedy}")
        return name


@dataclass(frozen=True)
class _Stream:
    name: str
    design: _Parameters
    split: str
    longest, has_designed = None, True

    def at(self, seed: int, position: int) -> Episode:
        rng = stream(seed, "mixture", self.split, self.name, position)
        return self.design.family.episode(rng, self.design, f"{self.split}_{position + 1}")

    def anywhere(self, rng: Random) -> Episode:
        return self.design.family.episode(rng, self.design, self.split)


def _call(owner: object, where: str, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    try:
        with running(owner if isinstance(owner, type) else type(owner)):
            return function(*args, **kw)
    except (Exception, SystemExit) as error:
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        raise user_code_error(where, error, file) from error


def _parameters_of(sample: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Give the defaults of a task's parameters, and whether it takes any others."""
    parameters = list(inspect.signature(sample).parameters.values())
    named = [p for p in parameters[1:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    if not parameters or any(p.default is p.empty for p in named):
        raise UserError(
            "sample must take rng first, and have a default for each other parameter, as in "
            "sample(self, rng, length=3)."
        )
    return {p.name: p.default for p in named}, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _warn_of_misspellings(own: object) -> None:
    lacking = [name for name in (*_Declared.model_fields, *_METHODS) if not hasattr(own, name)]
    for name in (name for name in dir(own) if not name.startswith("_")):
        for meant in get_close_matches(name, lacking, n=1, cutoff=0.85):
            _log.warning("A task's %r has no effect. Did you mean %r?", name, meant)


def _as_learner(name: str, learner: Any) -> Any:
    if isinstance(learner, type) or not callable(getattr(learner, "answer", None)):
        raise UserError(f"Its {name} must be an object with answer(self, support, queries).")
    return learner


def _tree_of(steps: Sequence[tuple[int, Words]], start: int) -> Node[str] | None:
    """Make a tree of the depth and the input of each step, if each stands within its parent's.

    >>> _tree_of([(0, ("f", "a", ",", "b")), (1, ("a",)), (1, ("b",))], 0).rule
    'f _ , _'
    """
    (depth, words), *below = steps
    firsts = [place for place, step in enumerate(below) if step[0] == depth + 1]
    children, rule, at = [], list[str](), 0
    for first, end in pairwise([*firsts, len(below)]):
        part = below[first][1]
        found = next((i for i in range(at, len(words)) if words[i : i + len(part)] == part), None)
        if found is None or not (child := _tree_of(below[first:end], start + found)):
            return None
        children.append(child)
        rule, at = [*rule, *words[at:found], "_"], found + len(part)
    return Node(" ".join([*rule, *words[at:]]), tuple(children), (start, start + len(words)))


def _text(tokens: str | Iterable[str]) -> str:
    return tokens if isinstance(tokens, str) else " ".join(tokens)


# What `--task` means.

TaskChoice: TypeAlias = str | Path | TaskFamily | Family | None
"""A name, a split's folder, `file.py:Class`, `module:Class`, or an object. None is the colours."""


def load_task(task: TaskChoice) -> Family:
    if task is None or task == COLOURS.name:
        return COLOURS
    if isinstance(task, Family):
        return task
    if task == "edits":
        return SampledFamily(Edits(), {"name": "edits"})
    if isinstance(task, type):
        raise UserError(f"{task.__name__} is a class. Give a task: {task.__name__}().")
    if not isinstance(task, str | Path):
        return SampledFamily(task, {"name": type(task).__name__, "object": True})
    if task in fixed_splits.NAMES or Path(task).expanduser().is_dir():
        return SplitTask(fixed_splits.split_named(task))
    if not names_a_class(str(task)):
        raise UserError(
            f"There is no task {str(task)!r}. "
            f"{suggest(str(task), [COLOURS.name, 'edits', *fixed_splits.NAMES])} Name your own as "
            "file.py:Class, or give a folder with train.* and test.*."
        )
    return SampledFamily.imported(str(task))


def task_behind(episodes: object) -> Family | None:
    """Give the task that drew these episodes, if one did."""
    listed = episodes if isinstance(episodes, list | tuple) else [episodes]
    drawers: list[Family | None] = [getattr(episode, "drawn_by", None) for episode in listed]
    if len(names := {own.name if own else "no task" for own in drawers}) > 1:
        raise UserError(f"The episodes are of {' and of '.join(sorted(names))}. Give them apart.")
    return drawers[0] if drawers else None
