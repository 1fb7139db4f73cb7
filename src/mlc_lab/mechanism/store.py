"""The analyses' files in a result folder, and what a later run may take over from them.

Each piece waits in `.analyses/` until the folder is complete, so that a kill loses only one.
"""

import hashlib
import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from mlc_lab.base import atomic
from mlc_lab.base.text import compressed_names, read_text, stored
from mlc_lab.evaluation.identity import code_of
from mlc_lab.evaluation.inspection_files import (
    ANSWERS,
    FINDINGS,
    FORMAT_VERSION,
    INDEX,
    read_index,
    with_signed_leads,
)
from mlc_lab.evaluation.results import Result
from mlc_lab.evaluation.saved_tables import unedited
from mlc_lab.evaluation.tables import as_csv, parse_csv

_WAITING = ".analyses"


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
    def __init__(self, folder: Path, run: Mapping[str, Any], *, overwrite: bool) -> None:
        """`run` is what the folder's `run.json` is about to hold."""
        self._folder, self._run = folder, run
        self._pieces: dict[Address, Piece] = {}
        if overwrite:
            shutil.rmtree(folder / _WAITING, ignore_errors=True)
        elif (folder / INDEX).exists():
            self._take_over()

    def forget(self, models: Collection[str]) -> None:
        for address in map(
            Address._make, product(models, self._run["settings"], self._run["design"])
        ):
            self._pieces.pop(address, None)
            self._waiting(address).unlink(missing_ok=True)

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

    def rows(self, analysis: str) -> list[dict[str, str]]:
        """Its estimates as they will read back from their file."""
        return [
            {key: str(cell) for key, cell in {**address._asdict(), **row}.items()}
            for address in self._addresses([analysis])
            for row in self._pieces[address].estimates
        ]

    def _addresses(self, analyses: Sequence[str]) -> list[Address]:
        """Of the pieces that it has, in the order of the files' rows."""
        every = product(self._run["models"], self._run["settings"], analyses)
        return [address for address in map(Address._make, every) if address in self._pieces]

    def _take_over(self) -> None:
        index, by_address = read_index(self._folder), dict[tuple[str, Address], list[Any]]()
        for name, digest in index["sha256"].items():
            path = stored(self._folder / Path(name).name)
            for row in parse_csv(unedited(path, read_text(path), digest)):
                address = Address(*(row.pop(field) for field in Address._fields))
                by_address.setdefault((name, address), []).append(with_signed_leads(row))
        for entry in index["pieces"]:
            address = Address(*(entry[field] for field in Address._fields))
            if entry["key"] == self._key(address):
                one, two, three = (by_address.get((n, address), []) for n in _file_names(address))
                self._pieces[address] = Piece(one, two, three, entry["notes"])

    def _key(self, address: Address) -> str:
        """Of all that a piece depends on."""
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
        return self._folder / _WAITING / f"{self._key(address)}.json"


def tidy(result: Result) -> None:
    """Once the folder is complete: the waiting pieces, and outdated compressed copies."""
    shutil.rmtree(result.path / _WAITING, ignore_errors=True)
    for name in result.run["more_files"]:
        for copy in compressed_names(name):
            (result.path / copy).unlink(missing_ok=True)


def _file_names(address: Address) -> tuple[str, str, str]:
    return f"{address.analysis}.csv", FINDINGS, ANSWERS
