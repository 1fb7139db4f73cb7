"""The analyses' numbers: shares counted by episode, and their files in a result folder."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mlc_lab.base import atomic
from mlc_lab.base.text import compressed_names, read_text, stored
from mlc_lab.evaluation.identity import code_of
from mlc_lab.evaluation.intervals import difference_test
from mlc_lab.evaluation.kinds import STORED_DIGITS
from mlc_lab.evaluation.results import (
    ANSWERS,
    FINDINGS,
    FORMAT_VERSION,
    INDEX,
    PROGRESS,
    Result,
    read_index,
    waiting_analyses,
)
from mlc_lab.evaluation.summaries import Marks
from mlc_lab.evaluation.tables import as_csv, parse_table, records, unedited

# Shares counted by episode, and the rows that the analyses make of them.
#
# Episodes alternate between two halves. Classifiers are fitted, and heads and places picked, on the
# choosing half. What is then said of them is measured on the reporting half.

CHOOSING, REPORTING, ALL = "choosing", "reporting", "all"
TRAINED, UNTRAINED = "trained", "untrained"


def half_of(episode_index: int) -> str:
    return REPORTING if episode_index % 2 else CHOOSING


class EpisodeSums:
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

    def only(self, half: str) -> "EpisodeSums":
        part = EpisodeSums()
        for index in sorted(self.counts):
            if half in (ALL, half_of(index)):
                part.add(index, self.sums[index], self.counts[index])
        return part

    @property
    def mean(self) -> float:
        return sum(self.sums.values()) / sum(self.counts.values())


def best_of(tallies: Mapping[tuple[str, str], EpisodeSums]) -> tuple[str, str] | None:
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
        tally: EpisodeSums,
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
        tally: EpisodeSums,
        controls: Mapping[str, EpisodeSums],
        untrained: EpisodeSums | None = None,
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
                **_beside(tally, rivals.get(hardest, EpisodeSums()), "control_"),
                **_beside(tally, (untrained or EpisodeSums()).only(half), "untrained_"),
            }
        )


def _sizes(tally: EpisodeSums) -> dict[str, object]:
    return {"episodes": len(tally.counts), "count": sum(tally.counts.values())}


def _share(tally: EpisodeSums) -> dict[str, object]:
    right = {str(index): total for index, total in tally.sums.items()}
    score = Marks(right, {str(index): count for index, count in tally.counts.items()}).score()
    numbers = [round(number, STORED_DIGITS) for number in score[2:]] if score else [None] * 3
    return dict(zip(("value", "ci_low", "ci_high"), numbers, strict=True))


def _beside(tally: EpisodeSums, other: EpisodeSums, prefix: str) -> dict[str, object]:
    """The other's share, and the lead over it where both were measured on the same things."""
    lead: list[float | None] = [None] * 3
    if other.counts == tally.counts:
        leads = [tally.sums[index] - other.sums[index] for index in tally.counts]
        *ends, _ = difference_test(leads, list(tally.counts.values()))
        lead = [round(number, STORED_DIGITS) for number in (tally.mean - other.mean, *ends)]
    cells = _share(other) | dict(zip(("lead", "lead_low", "lead_high"), lead, strict=True))
    return {prefix + name: cell for name, cell in cells.items()}


# The analyses' files in a result folder, and what a later run may take over from them.
#
# Each piece waits in `.progress/` until the folder is complete, so that a kill loses only one.


class Address(NamedTuple):
    model: str
    condition: str
    analysis: str


class Piece(NamedTuple):
    estimates: Sequence[Mapping[str, object]]
    findings: Sequence[Mapping[str, object]]
    answers: Sequence[Mapping[str, object]]
    notes: Sequence[str]


class Store:
    def __init__(self, folder: Path, run: Mapping[str, Any]) -> None:
        """`run` is what the folder's `run.json` is about to hold."""
        self._folder, self._run = folder, run
        self._pieces: dict[Address, Piece] = {}

    def has(self, address: Address) -> bool:
        if address not in self._pieces and (path := self._waiting(address)).exists():
            self._pieces[address] = Piece(*json.loads(read_text(path)))
        return address in self._pieces

    def add(self, address: Address, piece: Piece) -> None:
        self._pieces[address] = piece
        atomic.write_text(self._waiting(address), json.dumps(piece))

    def files(self, analyses: Sequence[str]) -> dict[str, bytes]:
        addresses = self._addresses(analyses)
        tables: dict[str, list[Mapping[str, object]]] = {}
        for address in addresses:
            for name, rows in zip(_file_names(address), self._pieces[address][:3], strict=True):
                tables.setdefault(name, []).extend({**address._asdict(), **row} for row in rows)
        files = {name: as_csv(rows) for name, rows in tables.items() if rows}
        index = {
            "format_version": FORMAT_VERSION,
            "sha256": {
                name: hashlib.sha256(content).hexdigest() for name, content in files.items()
            },
            "pieces": [
                {**a._asdict(), "key": self._key(a), "notes": self._pieces[a].notes}
                for a in addresses
            ],
        }
        return files | {INDEX: (json.dumps(index, indent=1, ensure_ascii=False) + "\n").encode()}

    def _addresses(self, analyses: Sequence[str]) -> list[Address]:
        """List the pieces that it has, in the order of the files' rows."""
        every = product(self._run["models"], self._run["settings"], analyses)
        return [address for address in map(Address._make, every) if address in self._pieces]

    def take_over(self, but_for: Collection[str]) -> None:
        """Take the pieces of the finished result that still hold, but for those of some models."""
        index, by_address = read_index(self._folder), dict[tuple[str, Address], list[Any]]()
        for name, digest in index["sha256"].items():
            path = stored(self._folder / Path(name).name)
            for row in records(parse_table(unedited(path, read_text(path), digest))):
                address = Address(*(row.pop(field) for field in Address._fields))
                by_address.setdefault((name, address), []).append(row)
        for entry in index["pieces"]:
            address = Address(*(entry[field] for field in Address._fields))
            if entry["key"] == self._key(address) and address.model not in but_for:
                one, two, three = (by_address.get((n, address), []) for n in _file_names(address))
                self._pieces[address] = Piece(one, two, three, entry["notes"])

    def _key(self, address: Address) -> str:
        """Hash all that a piece depends on."""
        run = self._run
        settings = run["settings"].get(address.condition, {})
        facts = [
            address,
            run["models"].get(address.model, {}).get("identity"),
            [settings.get("data_sha256"), settings.get("decoder_cap")],
            [run["seed"], *code_of(run, address.model).values(), FORMAT_VERSION],
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    def _waiting(self, address: Address) -> Path:
        waiting = waiting_analyses(self._folder / PROGRESS, address.model)
        return waiting / f"{self._key(address)}.json"


def tidy(result: Result) -> None:
    """Remove outdated compressed copies from a complete folder."""
    for name in result.run["more_files"]:
        for copy in compressed_names(name):
            (result.path / copy).unlink(missing_ok=True)


def _file_names(address: Address) -> tuple[str, str, str]:
    return f"{address.analysis}.csv", FINDINGS, ANSWERS
