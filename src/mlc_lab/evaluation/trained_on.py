"""Whether a condition lies inside what a model was trained on."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlc_lab.core.conditions import IN_RANGE, NO, PARTLY, UNKNOWN, YES
from mlc_lab.core.episodes import Episode
from mlc_lab.evaluation.episode_scores import seed_groups
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.tasks.colours.coverage import covered
from mlc_lab.tasks.mixtures.distributions import Component, whole_distribution


def trained_on(
    models: Mapping[str, Any],
    settings: Mapping[str, Any],
    episodes: Mapping[str, Sequence[Episode]],
) -> dict[str, dict[str, str]]:
    """A mark for each checkpoint and condition, from those two parts of a `run.json`."""
    marks = {}
    for label, model in models.items():
        if "training" in model:
            components = whole_distribution(model["training"])
            marks[label] = {
                condition: mark(components, settings[condition], group)
                for condition, group in episodes.items()
            }
    for model, seeds in seed_groups(models).items():
        if seeds[1:] and marks.keys() >= {*seeds}:
            found = {c: {marks[seed][c] for seed in seeds} for c in episodes}
            marks[model] = {c: own.pop() if len(own) == 1 else PARTLY for c, own in found.items()}
    return marks


def with_training(
    summaries: Sequence[Summary], marks: Mapping[str, Mapping[str, str]]
) -> list[Summary]:
    return [s._replace(trained_on=marks.get(s.model, {}).get(s.condition)) for s in summaries]


def mark(
    components: Sequence[Component], design: Mapping[str, Any], episodes: Sequence[Episode]
) -> str:
    """`design` is a `Design.record`, unless the episodes came from files."""
    if "task" not in design:
        return covered(components, design, episodes)
    # Only the same code draws the same episodes, and an object in memory has no hash.
    own = [c["parameters"] for c in components if c.get("task") == design["task"]]
    asked, ranges = design["parameters"], design["training_ranges"]
    if "object" in design["task"] or not own:
        return UNKNOWN
    if asked in own:
        return YES
    if any(own) or not all(key in ranges and type(v) in (int, float) for key, v in asked.items()):
        return UNKNOWN
    if all(ranges[key][0] <= value <= ranges[key][1] for key, value in asked.items()):
        return IN_RANGE
    return NO if len(own) == len(components) else UNKNOWN
