"""One spec answers episodes, a batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlc_lab.base.errors import UserError
from mlc_lab.core.conditions import Condition
from mlc_lab.core.episodes import Episode
from mlc_lab.core.learner import UNASKED, BatchedLearner
from mlc_lab.evaluation.model_spec import SHUFFLED, ModelSpec
from mlc_lab.evaluation.predictions import prediction_rows
from mlc_lab.evaluation.scoring import Prediction, as_seen_by, score
from mlc_lab.evaluation.tables import Row
from mlc_lab.tasks.colours.family import COLOURS
from mlc_lab.tasks.family import Family
from mlc_lab.tasks.mixtures.distributions import whole_distribution

_EPISODES_PER_BATCH = 50


def as_shown_to(spec: ModelSpec, episodes: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Each episode in the learner's spelling, and with the support that the learner gets."""
    try:
        spelt = as_seen_by(spec.learner, episodes, spec.label)
    except UserError as error:
        parts = whole_distribution(spec.details.get("training", {}))
        for task in (part["task"] for part in parts if "task" in part):
            raise UserError(
                f"{error} It trained on the task {task['name']}; check --task."
            ) from None
        raise
    if not spec.identity.get(SHUFFLED):
        return [(episode, episode) for episode in spelt]
    if len(spelt) < 2:
        raise UserError("--shuffle-support needs two episodes or more in each condition.")
    # The one before, so that more episodes leave the earlier ones as they were.
    lenders = [spelt[1], *spelt[:-1]]
    return [(e, replace(e, support=o.support)) for e, o in zip(spelt, lenders, strict=True)]


def answer_rows(
    spec: ModelSpec,
    condition: Condition,
    episodes: Sequence[tuple[Episode, Episode]],
    cap: int,
    verdicts: Mapping[str, Sequence[bool | None]],
    family: Family = COLOURS,
) -> Iterator[list[Row]]:
    """Each episode's rows in turn; none for one in which a query could not be asked."""
    scored = score_in_turn(spec, [given for _, given in episodes], cap)
    for (episode, _), predictions in zip(episodes, scored, strict=True):
        if any(prediction.answer.status == UNASKED for prediction in predictions):
            yield []
        else:
            own = verdicts[episode.id]
            yield list(prediction_rows(spec.label, condition, episode, predictions, own, family))


def score_in_turn(
    spec: ModelSpec, episodes: Sequence[Episode], cap: int
) -> Iterator[list[Prediction]]:
    size = _EPISODES_PER_BATCH if isinstance(spec.learner, BatchedLearner) else 1
    for start in range(0, len(episodes), size):
        batch = episodes[start : start + size]
        try:
            yield from score(spec.learner, batch, cap)
        except UserError as error:
            place = batch[0].where + (" or one of the next" if batch[1:] else "")
            raise UserError(
                f"The model {spec.label!r} failed on {place}: {error} Finished work is kept: "
                "mend this, and run the same command again, with --resume if no earlier answer "
                "would change."
            ) from error.__cause__
