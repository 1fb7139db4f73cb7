"""JSON as people type it or paste it from Python: one value, or a value on each line."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import json5

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import MIB, numbered_lines

MAX_JSON5_BYTES = MIB
"""The library takes many seconds for this much."""

_TITLE = re.compile(r'(?:\s|#.*\n)*(?P<title>\w[^\n"\[\]{}]*+)(?=\n\s*+\S)')
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
# Strings and comments are matched too, even unclosed ones, so that what they hold is left alone.
_PYTHON_SPELLING = re.compile(
    r"""(["'])(?:\\[\s\S]|(?!\1).)*\1?|//.*|/\*[\s\S]*?(?:\*/|\Z)"""
    r"|(?P<comment>#.*)|\b(?:True|False|None)\b|[()]"
)
_log = logging.getLogger(__name__)


class _RepeatedKeyError(Exception):
    """No `ValueError`, which the JSON5 library would turn into a plain one."""


def parse_json(text: str, path: Path) -> Any:
    """
    >>> parse_json("{'a': (True, '# (None)',),  # from Python\\n}", Path())
    {'a': [True, '# (None)']}
    """
    return _parse_json5(_without_title(text, path), path, first_line=1)


def parse_json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value. Numbers stay text, since `1.50` is a token like any other."""
    options: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float"), lambda text, **_: text)
    plain = json.JSONDecoder(strict=False, object_pairs_hook=_object, **options)
    if re.match(r"\s*+\[\s*+\{", text):
        raise UserError(f"{path} is one JSON array. Save it as JSON Lines, with an object a line.")
    for number, line in numbered_lines(_without_title(text, path)):
        if line.startswith("//"):
            continue
        try:
            # Hundreds of times quicker than JSON5, and programs write most such files.
            value = plain.decode(line)
            if "\\u" in line:
                value = _with_whole_characters(value)
        except (ValueError, RecursionError, _RepeatedKeyError):
            value = _parse_json5(line.removesuffix(","), path, number, **options)
        yield number, value


def _without_title(text: str, path: Path) -> str:
    if not (match := _TITLE.match(text)):
        return text
    start, end = match.span("title")
    number = text.count("\n", 0, start) + 1
    _log.warning("%s, line %d is taken as a title, and ignored.", path, number)
    return text[:start] + text[end:]


def _parse_json5(text: str, path: Path, first_line: int, **options: Any) -> Any:
    line = first_line
    try:
        if len(text) > MAX_JSON5_BYTES:
            raise ValueError("This is no plain JSON, and too long to be read as JSON5")
        respelt = _PYTHON_SPELLING.sub(_as_json5, text.replace("\N{NO-BREAK SPACE}", " "))
        return _with_whole_characters(json5.loads(respelt, object_pairs_hook=_object, **options))
    except _RepeatedKeyError as error:
        # The parser does not say where, so this is the key's second place in the whole text.
        places = list(re.finditer(rf"""(?<!\w){re.escape(error.args[0])}["']?\s*+:""", text))
        line += text.count("\n", 0, places[1].start()) if places[1:] else 0
        reason = f"From here on, one object has the key {error.args[0]!r} twice"
    except RecursionError:
        reason = "Its brackets are nested too deeply"
    except UnicodeEncodeError:
        reason = "From here on, an escape such as \\ud83d gives half of a character"
    except ValueError as error:
        reason = str(error) if text.strip() else "The file is empty"
        if place := re.match(r"<string>:(\d+) ", reason):
            line, reason = line + int(place[1]) - 1, reason[place.end() :]
    raise UserError(f"{path}, line {line} is not valid JSON: {reason}. Mend the file there.")


def _as_json5(match: re.Match[str]) -> str:
    return "" if match["comment"] else _FROM_PYTHON.get(match[0], match[0])


def _object(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in members:
        if key in values:
            raise _RepeatedKeyError(key)
        values[key] = value
    return values


def _with_whole_characters(value: Any) -> Any:
    """JSON5 leaves an escaped emoji in two halves, and no file can hold a half."""
    joined = json.loads(json.dumps(value))
    json.dumps(joined, ensure_ascii=False).encode()
    return joined
