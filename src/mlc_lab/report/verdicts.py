"""From a score on determined queries to one word."""

from math import ceil, log
from typing import Literal, NamedTuple

from mlc_lab.evaluation.defaults import THRESHOLD
from mlc_lab.evaluation.episode_scores import Score


class Verdict(NamedTuple):
    word: Literal["holds", "fails", "unclear"]
    why: str = ""


def judge(
    determined: Score | None, threshold: float = THRESHOLD, at_best: Score | None = None
) -> Verdict:
    """Judge a score. `at_best` is what it would be if every unread reply were right.

    >>> judge(Score(20, 200, 1.0, 0.83, 1.0))
    Verdict(word='unclear', why='too few episodes: 20, and a perfect score needs 36')
    """
    if determined is None:
        return Verdict("unclear", "no determined queries")
    if determined.low > threshold:
        return Verdict("holds")
    if determined.high < threshold:
        if at_best and at_best.high >= threshold:
            unread = at_best.value - determined.value
            return Verdict("unclear", f"unread replies could add {100 * unread:.0f} points")
        return Verdict("fails")
    needed = ceil(log(0.025) / log(threshold))
    reason = (
        f"a perfect score needs {needed}"
        if determined.episodes < needed
        else "the score is near the threshold"
    )
    return Verdict("unclear", f"too few episodes: {determined.episodes}, and {reason}")
