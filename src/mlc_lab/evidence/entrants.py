"""A learner as a result knows it, and the controls that need no loading."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlc_lab.data.vocabulary import Vocabulary
from mlc_lab.evidence.oracle import Oracle
from mlc_lab.evidence.scoring import Scorable
from mlc_lab.learners.ideal import Ideal, IdealOpen
from mlc_lab.learners.shortcuts import Nearest, WordByWord

IDEALS, SHORTCUTS = ("ideal", "ideal_open"), ("word_by_word", "nearest")
CONTROLS: Mapping[str, Callable[[], Scorable]] = {
    "oracle": Oracle,
    "ideal": Ideal,
    "ideal_open": IdealOpen,
    "word_by_word": WordByWord,
    "nearest": Nearest,
}
SHUFFLED = "shuffle_support"


@dataclass(frozen=True)
class Entrant:
    label: str
    learner: Scorable
    identity: Mapping[str, Any]
    """What its answers depend on. Stored answers are reused only while this stays the same."""
    details: Mapping[str, Any] = field(default_factory=dict)
    vocabulary: Vocabulary | None = None
    can_change_unseen: bool = False
    """An object in memory has no hash, so its stored answers are never reused."""

    def with_shuffled_support(self) -> "Entrant":
        caveats = [*self.details.get("caveats", ()), "it was given another episode's support"]
        identity, details = {**self.identity, SHUFFLED: True}, {**self.details, "caveats": caveats}
        return replace(self, identity=identity, details=details)


def control(name: str, label: str | None = None) -> Entrant:
    return Entrant(label or name, CONTROLS[name](), {"control": name})


def control_behind(model: Mapping[str, Any]) -> str | None:
    """The control that a model in `run.json` is, if it is one and saw its own support."""
    return None if model["identity"].get(SHUFFLED) else model["identity"].get("control")
