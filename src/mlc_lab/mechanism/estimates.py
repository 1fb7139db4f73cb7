"""Shares counted by episode, and the rows that the analyses make of them.

Episodes alternate between two halves. Classifiers are fitted, and heads and places picked, on the
choosing half. What is then said of them is measured on the reporting half.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlc_lab.evaluation.defaults import STORED_DIGITS
from mlc_lab.evaluation.episode_scores import Marks
from mlc_lab.evaluation.intervals import difference_interval

CHOOSING, REPORTING, ALL = "choosing", "reporting", "all"
TRAINED, UNTRAINED = "trained", "untrained"


def half_of(episode_index: int) -> str:
    return REPORTING if episode_index % 2 else CHOOSING


class Tally:
    """Values between 0 and 1, summed by episode."""

    def __init__(self) -> None:
        self.sums: dict[int, float] = defaultdict(float)
        self.counts: dict[int, int] = defaultdict(int)

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, episode_index: int, total: float, count: int = 1) -> None:
        if count:
            self.sums[episode_index] += total
            self.counts[episode_index] += count

    def only(self, half: str) -> "Tally":
        part = Tally()
        for index in sorted(self.counts):
            if half in (ALL, half_of(index)):
                part.add(index, self.sums[index], self.counts[index])
        return part

    @property
    def mean(self) -> float:
        return sum(self.sums.values()) / sum(self.counts.values())


def best_of(tallies: Mapping[tuple[str, str], Tally]) -> tuple[str, str] | None:
    """The place with the highest share on the choosing half, and the first on a tie."""
    means = {place: own.mean for place, t in tallies.items() if (own := t.only(CHOOSING))}
    return max(means, key=means.__getitem__, default=None)


@dataclass
class Tables:
    """What one analysis found in one learner on one condition."""

    estimates: list[dict[str, object]] = field(default_factory=list)
    findings: list[dict[str, object]] = field(default_factory=list)
    answers: list[dict[str, object]] = field(default_factory=list)

    def estimate(
        self,
        question: str,
        series: str,
        tally: Tally,
        place: tuple[str, str] = ("", ""),
        half: str = REPORTING,
    ) -> None:
        """`place` is an activation, and the head or the tokens within it."""
        if tally := tally.only(half):
            about = {"question": question, "series": series, "site": place[0], "part": place[1]}
            self.estimates.append({**about, "half": half, **_sizes(tally), **_share(tally)})

    def finding(
        self,
        question: str,
        where: str,
        tally: Tally,
        controls: Mapping[str, Tally],
        untrained: Tally | None = None,
        half: str = REPORTING,
    ) -> None:
        """A headline, beside the control that comes closest to it."""
        if not (tally := tally.only(half)):
            return
        rivals = {name: own for name, control in controls.items() if (own := control.only(half))}
        hardest = max(rivals, key=lambda name: rivals[name].mean, default="")
        self.findings.append(
            {
                **{"question": question, "where": where, **_sizes(tally), **_share(tally)},
                "control": hardest,
                **_beside(tally, rivals.get(hardest, Tally()), "control_"),
                **_beside(tally, (untrained or Tally()).only(half), "untrained_"),
            }
        )


def _sizes(tally: Tally) -> dict[str, object]:
    return {"episodes": len(tally.counts), "count": sum(tally.counts.values())}


def _share(tally: Tally) -> dict[str, object]:
    right = {str(index): total for index, total in tally.sums.items()}
    score = Marks(right, {str(index): count for index, count in tally.counts.items()}).score()
    numbers = [round(number, STORED_DIGITS) for number in score[2:]] if score else [None] * 3
    return dict(zip(("value", "ci_low", "ci_high"), numbers, strict=True))


def _beside(tally: Tally, other: Tally, prefix: str) -> dict[str, object]:
    """The other's share, and the lead over it where both were measured on the same things."""
    lead: list[float | None] = [None] * 3
    if other.counts == tally.counts:
        leads = [tally.sums[index] - other.sums[index] for index in tally.counts]
        ends = difference_interval(leads, list(tally.counts.values()))
        lead = [round(number, STORED_DIGITS) for number in (tally.mean - other.mean, *ends)]
    cells = _share(other) | dict(zip(("lead", "lead_low", "lead_high"), lead, strict=True))
    return {prefix + name: cell for name, cell in cells.items()}
