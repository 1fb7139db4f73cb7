"""Reading JSON with comments: one value, or a value on each line."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import json5

from mlc_lab.base.errors import UserError
from mlc_lab.base.text import MIB, numbered_lines

MAX_JSON5_BYTES = MIB
"""The library takes many seconds for this much."""


def parse_json(text: str, path: Path) -> Any:
    """Parse a whole file as JSON5.

    >>> parse_json("{a: [true,],  // mine\\n}", Path())
    {'a': [True]}
    """
    return _parse(text, str(path))


def parse_json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Give each line's number and value. Numbers stay text, since `1.50` is a token like any."""
    if re.match(r"\s*+\[\s*+\{", text):
        raise UserError(f"{path} is one JSON array. Save it as JSON Lines, with an object a line.")
    options: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float"), lambda text, **_: text)
    for number, line in numbered_lines(text):
        if not line.startswith("//"):
            yield number, _parse(line, f"{path}, line {number}", **options)


def _parse(text: str, where: str, **options: Any) -> Any:
    try:
        try:
            # Hundreds of times quicker than JSON5, and programs write most such files.
            value = json.loads(text, strict=False, object_pairs_hook=_object, **options)
        except json.JSONDecodeError:
            if len(text) > MAX_JSON5_BYTES:
                raise
            value = json5.loads(text, object_pairs_hook=_object, **options)
        if "\\u" in text:  # An escape can give half of a character, which no file could hold.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("<string>:", "at line ")
        raise UserError(f"{where} is not valid JSON: {cause}. Mend the file there.") from None
    return value


def _object(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in members:
        if key in values:
            raise ValueError(f"one object has the key {key!r} twice")
        values[key] = value
    return values
