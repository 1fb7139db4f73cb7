"""A language model as a learner, whatever runs it, with the store of its replies."""

import hashlib
import json
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import MAX_OUTPUT_TOKENS, Episode, Example, Task, Words
from mlc_lab.core.learner import CUT_OFF, OK, UNASKED, Answer, NoAnswer
from mlc_lab.learners.prompts import (
    LanguageOptions,
    LanguageSettings,
    OutputTokens,
    Reply,
    make_prompt,
    read_answer,
    shown_colours,
)
from mlc_lab.tasks.colours.datasets_grammar import DEFAULT_VOCABULARY

# Replies, kept as they arrive, so that none is paid for twice.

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
        """Open the file of replies before anything is asked, so that a bad path costs no reply."""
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


# The learner.

_log = logging.getLogger(__name__)


class Request(NamedTuple):
    key: str
    prompt: str
    colours: Words
    """The output tokens that a constrained model may give."""


class GaveUpError(Exception):
    """A backend's requests keep failing, so that the rest of a run should not try it."""


class Backend(Protocol):
    def ask(
        self, groups: Sequence[Sequence[Request]], keep: Callable[[Request, Reply], None]
    ) -> None:
        """Call `keep` for each reply as it arrives. The requests of a group share a support."""


class LanguageLearner:
    def __init__(
        self,
        backend: Backend,
        settings: LanguageSettings,
        template: str,
        identity: Mapping[str, Any],
        store: ReplyStore,
        options: LanguageOptions,
    ) -> None:
        self._backend, self._settings, self._template = backend, settings, template
        self._store, self._options = store, options
        self._identity = json.dumps(identity, sort_keys=True)
        self._has_given_up = self._has_warned_of_limit = self._has_warned_of_cuts = False
        self._tokens: OutputTokens | None = None

    def expect(self, episodes: Sequence[Episode]) -> None:
        """Begin a run, and learn its output tokens for reading replies. No prompt shows them."""
        self._has_given_up = False
        self._tokens = OutputTokens.of(p for e in episodes for p in e.support + e.queries)

    def answer(
        self, support: Sequence[Example], queries: Sequence[Words]
    ) -> list[Words | NoAnswer]:
        (answers,) = self.answer_tasks([Task(tuple(support), tuple(queries))], MAX_OUTPUT_TOKENS)
        return [a.words if a.status == OK else NoAnswer(a.status) for a in answers]

    def answer_tasks(self, tasks: Sequence[Task], cap: int) -> list[list[Answer]]:
        def keep(request: Request, reply: Reply) -> None:
            # A server can send half of a character, which no file could hold.
            self._store.keep(
                request.key, reply._replace(text=reply.text.encode(errors="replace").decode())
            )

        if not self._has_given_up and (groups := self._within_the_limit(self.missing(tasks))):
            self._store.prepare()
            try:
                self._backend.ask(groups, keep)
            except GaveUpError:
                self._has_given_up = True
        answers = [self._stored_answers(task, cap) for task in tasks]
        self._warn_of_cuts([a.status for own in answers for a in own if a.status != UNASKED])
        return answers

    def missing(self, tasks: Iterable[Task]) -> list[list[Request]]:
        """Give the requests that have no reply yet, each once, for each task that has any."""
        groups, seen = [], set[str]()
        for task in tasks:
            requests = {r.key: r for r in self._requests(task) if r.key not in seen}
            seen.update(requests)
            stored = self._store.find(requests)
            groups.append([request for key, request in requests.items() if key not in stored])
        return list(filter(None, groups))

    @property
    def token_limit(self) -> int:
        return self._settings.token_limit

    def prompt(self, support: Sequence[Example], query: Words) -> str:
        return make_prompt(self._template, support, query, self._settings.support_order)

    def _warn_of_cuts(self, statuses: Sequence[str]) -> None:
        if 2 * (cut := statuses.count(CUT_OFF)) > len(statuses) and not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True
            _log.warning(
                "%s reached the limit of %d tokens before an answer in %d of %d replies, which "
                "are unread. Raise --max-tokens.",
                *(self._settings.model, self.token_limit, cut, len(statuses)),
            )

    def _stored_answers(self, task: Task, cap: int) -> list[Answer]:
        keys = [request.key for request in self._requests(task)]
        replies, tokens = self._store.find(keys), self._tokens or OutputTokens.of(task.support)
        return [
            read_answer(replies[key], task.support, query, tokens, cap)
            if key in replies
            else Answer((), UNASKED)
            for key, query in zip(keys, task.queries, strict=True)
        ]

    def _requests(self, task: Task) -> list[Request]:
        colours = shown_colours(task.support) or DEFAULT_VOCABULARY.colours
        prompts = (self.prompt(task.support, query) for query in task.queries)
        return [
            Request(
                hashlib.sha256(f"{self._identity}\n{prompt}".encode()).hexdigest(), prompt, colours
            )
            for prompt in prompts
        ]

    def _within_the_limit(self, groups: Sequence[list[Request]]) -> list[list[Request]]:
        options, limit, allowed = self._options, self._options.max_requests, []
        for group in groups:
            room = len(group) if limit is None else max(0, limit - options.requests)
            if room < len(group) and not self._has_warned_of_limit:
                _log.warning("Stopping at --max-requests %d.", limit)
                self._has_warned_of_limit = True
            allowed.append(group[:room])
            options.requests += len(allowed[-1])
        return list(filter(None, allowed))
