"""Replies, kept as they arrive, so that none is paid for twice."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mlc_lab.base.errors import UserError
from mlc_lab.learners.language.replies import Reply

STORE_FILE = ".replies.sqlite"


class ReplyStore:
    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give --replies a file.")
        self._path = path

    def find(self, keys: Iterable[str]) -> dict[str, Reply]:
        if not self._path.exists():
            return {}
        with self._open() as database:
            query = "SELECT key, text, is_cut_off FROM replies WHERE key = ?"
            rows = (row for key in keys for row in database.execute(query, [key]))
            return {key: Reply(text, bool(is_cut_off)) for key, text, is_cut_off in rows}

    def prepare(self) -> None:
        """Before anything is asked, so that a bad path costs no reply."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._open():
            pass

    def keep(self, key: str, reply: Reply) -> None:
        with self._open() as database:
            database.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", [key, *reply])

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, text, is_cut_off)"
                )
                yield database
        except sqlite3.Error as error:
            raise UserError(
                f"Cannot use the replies in {self._path}: {error}. Free some space, or move the "
                "file away to ask again."
            ) from error
