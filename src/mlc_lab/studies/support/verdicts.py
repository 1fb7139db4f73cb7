"""What a check answers: which values of which slots fail, and by what standard."""

from dataclasses import dataclass
from typing import Generic, TypeVar

_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Failure:
    slot: int
    value: tuple[float, ...]

    def __str__(self) -> str:
        return f"({', '.join(f'{latent:.6g}' for latent in self.value)})"


@dataclass(frozen=True, slots=True)
class Unseen(Failure):
    distance: float
    """To the nearest training value of the slot, in the latent that differs most."""

    def __str__(self) -> str:
        return f"{Failure.__str__(self)} is {self.distance:.3g} from the nearest training value"


@dataclass(frozen=True, slots=True)
class Hidden(Failure):
    rank: int
    full_rank: int
    points: int
    """The training points with this value."""

    def __str__(self) -> str:
        rank = f"rank {self.rank} of {self.full_rank}"
        return f"{Failure.__str__(self)} reaches {rank} over {self.points:,} point(s)"


FailureT = TypeVar("FailureT", bound=Failure)


@dataclass(frozen=True, repr=False)
class Verdict(Generic[FailureT]):
    condition: str
    standard: str
    """How it was judged, in words."""
    tolerance: float
    values: tuple[int, ...]
    """For each slot, how many different values it takes."""
    examined: tuple[int, ...]
    """How many of those were judged."""
    failures: tuple[FailureT, ...]
    """By slot, and the worst first."""

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        # Or `assert check(...)` could never fail.
        return self.passed

    def __repr__(self) -> str:
        outcome = "holds" if self.examined == self.values else "holds on a sample of the values"
        lines = [f"{self.condition} {outcome if self.passed else 'fails'} ({self.standard})."]
        for slot, (examined, values) in enumerate(zip(self.examined, self.values, strict=True)):
            own = [failure for failure in self.failures if failure.slot == slot]
            rest = f" ({values - examined:,} more were not examined)" * (examined < values)
            lines.append(f"  Slot {slot}: {len(own):,} of {examined:,} values fail{rest}.")
            lines += [f"    {failure}" for failure in own[:_SHOWN]]
            lines += [f"    and {len(own) - _SHOWN:,} more"] * (len(own) > _SHOWN)
        return "\n".join(lines)
