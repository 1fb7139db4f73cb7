"""A learner as a result knows it, and the controls that need no loading."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.core.learner import SHORTCUT_PREFIX
from mlc_lab.core.vocabulary import Vocabulary
from mlc_lab.evaluation.scoring import Scorable
from mlc_lab.learners.shortcuts import Nearest, WordByWord
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family

IDEALS, SHORTCUTS = ("ideal", "ideal_open"), ("word_by_word", "nearest")
CONTROLS: Mapping[str, Callable[[], Scorable]] = {
    **COLOURS.controls,
    "word_by_word": WordByWord,
    "nearest": Nearest,
}
SHUFFLED = "shuffle_support"


@dataclass(frozen=True)
class ModelSpec:
    label: str
    learner: Scorable
    identity: Mapping[str, Any]
    """What its answers depend on. Stored answers are reused only while this stays the same."""
    details: Mapping[str, Any] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    trained_episodes: Collection[int] = ()

    def with_shuffled_support(self) -> "ModelSpec":
        caveats = [*self.details.get("caveats", ()), "it was given another episode's support"]
        identity, details = {**self.identity, SHUFFLED: True}, {**self.details, "caveats": caveats}
        return replace(self, identity=identity, details=details)


def control(name: str, label: str | None = None, family: Family = COLOURS) -> ModelSpec:
    known = {**{own: CONTROLS[own] for own in SHORTCUTS}, **family.controls}
    if name not in known:
        raise UserError(f"The task {family.name} has no control {name!r}. {suggest(name, known)}")
    return ModelSpec(label or name, known[name](), {"control": name})


def is_shortcut(name: str) -> bool:
    return name in SHORTCUTS or re.fullmatch(rf"{SHORTCUT_PREFIX}\w+", name) is not None


def is_reference(name: str) -> bool:
    """Whether a report shows it beside the learners, and not among them."""
    return name in IDEALS or is_shortcut(name)


def control_behind(model: Mapping[str, Any]) -> str | None:
    """The control that a model in `run.json` is, if it is one and saw its own support."""
    return None if model["identity"].get(SHUFFLED) else model["identity"].get("control")
