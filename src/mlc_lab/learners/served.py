"""Asking an OpenAI-compatible server. The official client does the retries."""

import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from threading import Event, Lock
from typing import Any
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

import openai

from mlc_lab.base.errors import UserError
from mlc_lab.core.episodes import Words
from mlc_lab.learners.language import GaveUpError, Request
from mlc_lab.learners.prompts import LanguageSettings, Reply, without_reasoning

_OPENAI = "https://api.openai.com/v1"
# Each failure has had its retries. A server that is down would otherwise cost them for every query.
_FAILURES_IN_A_ROW = 8
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|too long", re.IGNORECASE
)
_SCHEMA = re.compile(r"response_format|schema", re.IGNORECASE)
_NO_USE_RETRYING = (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError)
_FILTERED = re.compile(r"content[ _](filter|policy)|safety|recitation", re.IGNORECASE)
# Any other reason for stopping is a failure. Some servers give none.
_FINISHED = ("stop", "stop_sequence", "end_turn", "eos", "eos_token", "complete", "")
_OUT_OF_TOKENS = ("length", "max_tokens", "max_output_tokens", "model_length")
_log = logging.getLogger(__name__)


class Server:
    def __init__(self, settings: LanguageSettings) -> None:
        self._settings = settings
        self._address = (settings.base_url or os.environ.get("OPENAI_BASE_URL", "")).strip()
        self._key = os.environ.get(settings.api_key_variable, "").strip()
        self._limit_name = "max_tokens"
        self._stopped, self._lock = Event(), Lock()
        self._failures = self._words_read_whole = 0
        self._reported: set[str] = set()

    @property
    def address(self) -> str:
        """Give the server's address as it may be recorded, without a password or a query."""
        parts = urlsplit(self._address)
        shown = parts._replace(
            netloc=parts.netloc.rpartition("@")[2], query="", fragment=""
        ).geturl()
        return self._redacted(shown) or "OpenAI's own"

    def ask(
        self, groups: Sequence[Sequence[Request]], keep: Callable[[Request, Reply], None]
    ) -> None:
        client = self._client
        self._stopped.clear()

        def work(request: Request) -> None:
            try:
                if not self._stopped.is_set() and (reply := self._try(client, request)):
                    with self._lock:
                        keep(request, reply)
            except BaseException:
                self._stopped.set()
                raise

        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            list(pool.map(work, [request for group in groups for request in group]))
        finally:
            # After Ctrl-C too, the replies that are on their way have been paid for.
            pool.shutdown(cancel_futures=True)
        if self._stopped.is_set():
            self._failures, self._reported = 0, set()
            raise GaveUpError

    @cached_property
    def _client(self) -> openai.OpenAI:
        variable = self._settings.api_key_variable
        if not self._address and not self._key:
            raise UserError(
                f"Set OPENAI_BASE_URL to your server, as in http://127.0.0.1:8000/v1, or "
                f"{variable} for OpenAI's own."
            )
        if self._address and not self._address.startswith(("http://", "https://")):
            raise UserError("The server's address must start with http:// or https://. Mend it.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{variable} holds a character that no key has. Copy it again.")
        parts = urlsplit(self._address or _OPENAI)
        # The client reads these from the environment, and they are for OpenAI alone.
        private: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        return openai.OpenAI(
            base_url=parts._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(parts.query)),
            default_headers={} if parts.hostname == urlsplit(_OPENAI).hostname else private,
            api_key=self._key or "none",  # Local servers want none, and the client insists on one.
            timeout=self._settings.timeout,
            max_retries=self._settings.retries,
        )

    def _try(self, client: openai.OpenAI, request: Request) -> Reply | None:
        limit_name = self._limit_name
        try:
            reply = self._complete(client, request, limit_name)
        except (openai.OpenAIError, ValueError) as error:
            message = self._redacted(
                f"{type(error).__name__}: {getattr(error, 'body', None) or error}"
            )[:400]
            if isinstance(error, openai.BadRequestError):
                # Ollama knows only the old name, and OpenAI's reasoning models only the new.
                if limit_name == "max_tokens" and "use 'max_completion_tokens'" in message.lower():
                    self._limit_name = "max_completion_tokens"
                    return self._try(client, request)
                if _TOO_LONG.search(message):
                    raise UserError(
                        f"The prompt and max_tokens {self._settings.token_limit} pass the model's "
                        f"context. Shorten one of them. The server said: {message}"
                    ) from None
                if self._settings.constrain and _SCHEMA.search(message):
                    raise UserError(
                        f"The server takes no schema. Drop --constrain. It said: {message}"
                    ) from None
                if self._settings.temperature is not None and "temperature" in message.lower():
                    raise UserError(
                        f"The model refuses the temperature {self._settings.temperature:g}. Give "
                        f"--temperature none to leave it to the server, which said: {message}"
                    ) from None
            self._note_failure(message, is_final=isinstance(error, _NO_USE_RETRYING))
            return None
        self._failures = 0
        return reply

    def _complete(self, client: openai.OpenAI, request: Request, limit_name: str) -> Reply:
        body = self._send(client, request.prompt, request.colours, limit_name)
        reply = _reply_in(body)
        if _counts_too_few_tokens(body, request.prompt):
            self._check_reads_whole_prompts(client, request, limit_name)
        is_refusal = body["choices"][0]["message"].get("refusal")
        if self._settings.constrain and not (reply.is_cut_off or is_refusal):
            _check_keeps_to_schema(reply.text, request.colours)
        return reply._replace(text=self._redacted(reply.text))

    def _send(self, client: openai.OpenAI, prompt: str, colours: Words, limit_name: str) -> Any:
        settings = self._settings
        options: dict[str, Any] = {
            limit_name: settings.token_limit,
            "extra_body": settings.extra_body,
        }
        if settings.temperature is not None:
            options["temperature"] = settings.temperature
        if settings.constrain:
            options["response_format"] = _schema_for(colours)
        messages: Any = [{"role": "user", "content": prompt}]
        completion = client.chat.completions.create(
            model=settings.name, messages=messages, **options
        )
        # The client does not check a response, and proxies send errors with the status 200.
        is_parsed = isinstance(completion, openai.BaseModel)
        return completion.to_dict(warnings=False) if is_parsed else completion

    def _check_reads_whole_prompts(
        self, client: openai.OpenAI, request: Request, limit_name: str
    ) -> None:
        """Refuse a server that cuts prompts.

        Some count only uncached tokens, so this asks once more with an opening that is new.
        """
        words = len(request.prompt.split())
        if words <= self._words_read_whole:
            return
        prompt = f"{uuid4()}\n{request.prompt}"
        body = self._send(client, prompt, request.colours, limit_name)
        if _counts_too_few_tokens(body, prompt):
            raise UserError(
                f"The server read {body['usage']['prompt_tokens']} tokens of a prompt of {words} "
                "words, so it cuts prompts. Give it a larger context."
            )
        self._words_read_whole = max(words, self._words_read_whole)

    def _note_failure(self, message: str, *, is_final: bool) -> None:
        with self._lock:
            # A filter objects to one prompt, and says nothing of the next.
            self._failures += not _FILTERED.search(message)
            if (kind := message.partition(":")[0]) not in self._reported:
                self._reported.add(kind)
                _log.warning("A request to %s failed. %s", self.address, message)
            if is_final or self._failures >= _FAILURES_IN_A_ROW:
                self._stopped.set()

    def _redacted(self, text: str) -> str:
        for secret in (self._key, urlsplit(self._address).password):
            # A placeholder such as "x" or "EMPTY" is no secret, and may be part of an answer.
            if secret and len(secret) >= 8:
                text = text.replace(secret, "[key]")
        return text


def _schema_for(colours: Sequence[str]) -> dict[str, Any]:
    answer = {"type": "array", "items": {"type": "string", "enum": list(colours)}}
    schema = {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}
    named = {"name": "answer", "strict": True, "schema": schema | {"additionalProperties": False}}
    return {"type": "json_schema", "json_schema": named}


def _check_keeps_to_schema(text: str, colours: Sequence[str]) -> None:
    """Refuse a server that ignores the schema, since the score would be mislabelled."""
    with suppress(ValueError, LookupError, TypeError):
        if set(json.loads(without_reasoning(text))["answer"]) <= set(colours):
            return
    raise UserError(
        f"The server did not hold its reply to the schema: {text[:80]!r}. Drop --constrain."
    )


def _reply_in(body: Any) -> Reply:
    try:
        choice = body["choices"][0]
        message, reason = choice["message"], (choice.get("finish_reason") or "").lower()
        content = message.get("content") or message.get("refusal") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        thought = message.get("reasoning_content") or message.get("reasoning")
        text = f"<think>{thought}</think>{content}" if thought else content
        if error := choice.get("error") or body.get("error"):
            raise ValueError(f"the server sent an error with its reply: {error}")
        if reason not in _FINISHED + _OUT_OF_TOKENS:
            raise ValueError(f"the reply ended for the reason {reason!r}")
        if text or reason:
            return Reply(text, is_cut_off=reason in _OUT_OF_TOKENS)
    except (LookupError, TypeError, AttributeError):
        pass
    raise ValueError(f"the server sent no completion: {body}")


def _counts_too_few_tokens(body: Any, prompt: str) -> bool:
    """Tell whether the server counted fewer tokens than words. 0 means that it does not count."""
    usage = body.get("usage") if isinstance(body, dict) else None
    tokens = usage.get("prompt_tokens") if isinstance(usage, dict) else None
    return isinstance(tokens, int) and 0 < tokens < len(prompt.split())
