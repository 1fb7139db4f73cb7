"""The strict score of a language model: from the mark that its prompt asks for, alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from mlc_lab.core.examples import split_tokens
from mlc_lab.evaluation.episode_scores import Marks, Score, by_model_and_condition
from mlc_lab.evaluation.summaries import Summary
from mlc_lab.evaluation.tables import Frame
from mlc_lab.learners.language.replies import asks_for_mark, read_mark


def strict_scores(
    rows: Frame, models: Mapping[str, Mapping[str, Any]]
) -> dict[tuple[str, str], Score]:
    """By model and condition, for the models that were asked for a mark."""

    def was_asked(label: str) -> bool:
        if "prompt" in (model := models.get(label, {})):
            return asks_for_mark(model["prompt"]) and not model["identity"].get("constrain")
        # The prompt behind answers from elsewhere is unknown.
        return any(map(asks_for_mark, rows["reply"][rows["model"] == label]))

    rows = rows[rows["model"].isin([*filter(was_asked, rows["model"].unique())])]
    pairs = zip(rows["reply"], rows["target"], strict=True)
    rows = rows.assign(correct=[read_mark(r).is_right(split_tokens(t)) for r, t in pairs])
    grouped = by_model_and_condition(rows) | by_model_and_condition(rows, pool_seeds=True)
    return {
        (model, condition): score
        for model, conditions in grouped.items()
        for condition, own in conditions.items()
        if (score := Marks.of(own).score())
    }


def with_strict(
    summaries: Sequence[Summary], scores: Mapping[tuple[str, str], Score]
) -> list[Summary]:
    return [
        s._replace(strict_accuracy=own.value, strict_ci_low=own.low, strict_ci_high=own.high)
        if (own := scores.get((s.model, s.condition)))
        else s
        for s in summaries
    ]
