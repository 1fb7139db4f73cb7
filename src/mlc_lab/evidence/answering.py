"""One entrant answers episodes, a batch at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlc_lab.base.errors import UserError
from mlc_lab.data.episodes import Episode
from mlc_lab.designs.conditions import Condition
from mlc_lab.evidence.entrants import SHUFFLED, Entrant
from mlc_lab.evidence.predictions import prediction_rows
from mlc_lab.evidence.scoring import Prediction, as_seen_by, score
from mlc_lab.evidence.tables import Row
from mlc_lab.learners.protocol import UNASKED, BatchedLearner

_EPISODES_PER_BATCH = 20


def as_shown_to(entrant: Entrant, episodes: Sequence[Episode]) -> list[tuple[Episode, Episode]]:
    """Each episode in the learner's spelling, and with the support that the learner gets."""
    spelt = as_seen_by(entrant.learner, episodes, entrant.label)
    if not entrant.identity.get(SHUFFLED):
        return [(episode, episode) for episode in spelt]
    if len(spelt) < 2:
        raise UserError("--shuffle-support needs two episodes or more in each condition.")
    # The one before, so that more episodes leave the earlier ones as they were.
    lenders = [spelt[1], *spelt[:-1]]
    return [(e, replace(e, support=o.support)) for e, o in zip(spelt, lenders, strict=True)]


def answer_rows(
    entrant: Entrant,
    condition: Condition,
    episodes: Sequence[tuple[Episode, Episode]],
    cap: int,
    verdicts: Mapping[str, Sequence[bool | None]],
) -> Iterator[list[Row]]:
    """Each episode's rows in turn; none for one in which a query could not be asked."""
    scored = score_in_turn(entrant, [given for _, given in episodes], cap)
    for (episode, _), predictions in zip(episodes, scored, strict=True):
        if any(prediction.answer.status == UNASKED for prediction in predictions):
            yield []
        else:
            own = verdicts[episode.id]
            yield list(prediction_rows(entrant.label, condition, episode, predictions, own))


def score_in_turn(
    entrant: Entrant, episodes: Sequence[Episode], cap: int
) -> Iterator[list[Prediction]]:
    size = _EPISODES_PER_BATCH if isinstance(entrant.learner, BatchedLearner) else 1
    for start in range(0, len(episodes), size):
        batch = episodes[start : start + size]
        try:
            yield from score(entrant.learner, batch, cap)
        except UserError as error:
            place = batch[0].where + (" or one of the next" if batch[1:] else "")
            raise UserError(
                f"The model {entrant.label!r} failed on {place}: {error} Finished work is kept: "
                "mend this, and run the same command again."
            ) from error.__cause__
