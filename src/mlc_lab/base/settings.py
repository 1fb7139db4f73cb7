"""Config files: JSON with comments, checked against a type."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from mlc_lab.base import paths
from mlc_lab.base.errors import UserError, naming, suggest
from mlc_lab.base.text import MAX_JSON5_BYTES, parse_json, plain, read_text


class Settings(BaseModel):
    """Immutable, and strict about unknown keys, since a misspelt one would change nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


SettingsT = TypeVar("SettingsT", bound=Settings)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def find_config(name: str | Path) -> Path:
    """Find a config file, given as a path or as a name in `configs/`."""
    path = paths.find(name, "configs", skip_folders=True) or paths.find(f"{name}.json", "configs")
    if path is None:
        shipped = (file.name for file in (paths.shipped_root() / "configs").glob("*.json"))
        raise UserError(f"There is no config file {name}. {suggest(str(name), shipped)}")
    return path


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, MAX_JSON5_BYTES), path)


def read_object(path: Path) -> dict[str, Any]:
    values = read_json(path)
    if not isinstance(values, dict):
        raise UserError(f'{path} must hold one JSON object, as in {{"key": "value"}}.')
    return values


def validate(kind: type[SettingsT], values: object, source: object) -> SettingsT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{source}: {' '.join(_problems(kind, error))}") from None


def read_config(path: Path, extending: Sequence[Path] = ()) -> dict[str, Any]:
    """Read a config, merged over the one that it `extends`, which is first sought beside it."""
    values, chain = read_object(path), [*extending, path.resolve()]
    if (name := values.pop("extends", None)) is None:
        return values
    with naming(f"extends in {paths.portable(path)}"):
        if not isinstance(name, str):
            raise UserError(f"It is {name!r}. Give the name of one config file.")
        beside = (path.parent / name, path.parent / f"{name}.json")
        # A file that is named like a shipped one may extend that one.
        own = (file for file in map(paths.as_saved, beside) if file.is_file() and file != path)
        base = next(own, None) or find_config(name)
        if base.resolve() in chain:
            raise UserError(f"{name} leads back to this file. Extend another, or drop the key.")
    return merged(read_config(base, chain), values)


def read_settings(
    kind: type[SettingsT], name: str | Path | SettingsT, changes: Mapping[str, Any] | None = None
) -> SettingsT:
    """Read and check a config, with the `changes` of `--set` merged over it."""
    if not isinstance(name, str | Path):
        return validate(kind, merged(name.model_dump(), changes), "--set") if changes else name
    path = find_config(name)
    values = read_object(path) if "extends" in kind.model_fields else read_config(path)
    source = paths.portable(path) + (" with --set" if changes else "")
    return validate(kind, merged(values, changes or {}), source)


def _problems(kind: type[Settings], error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            known = _keys_at(kind, problem["loc"])
            yield f"Unknown key {key!r}. {suggest(str(problem['loc'][-1]), known)}"
        elif problem["type"] == "missing":
            yield f"The key {key!r} is missing; add it."
        elif key:
            yield f"{key!r} is {problem['input']!r}. {message}."
        else:
            yield f"{message}."


def _keys_at(kind: type[Settings], place: Sequence[str | int]) -> list[str]:
    """List the keys that are allowed at the level of the last key in `place`."""
    for name in place[:-1]:
        if field := kind.model_fields.get(str(name)):
            within = (field.annotation, *get_args(field.annotation))
            kind = next((k for k in within if k and hasattr(k, "model_fields")), kind)
    return list(kind.model_fields)


def with_plain_arguments(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make a public function take numpy's numbers, which no record or checkpoint could hold."""

    @wraps(function)
    def taking_any(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return function(*plain(args), **plain(kwargs))

    return taking_any


def device_name(device: object) -> str:
    """Give a device's name, checked without the slow import of torch."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name := str(device)):
        raise UserError(f"There is no device {name!r}. Use auto, cpu, cuda, cuda:N or mps.")
    return name


def differences(was: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Describe what changed between two nested records.

    >>> differences({"train": {"epochs": 2}, "seed": 0}, {"train": {"epochs": 3}, "seed": 0})
    ['train.epochs was 2 and is now 3']
    """
    found = []
    for key in {**was, **now}:
        old, new = was.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            found += differences(old, new, f"{prefix}{key}.")
        elif old != new:
            found.append(f"{prefix}{key} was {old!r} and is now {new!r}")
    return found


def nested(path: Sequence[str], value: Any) -> Any:
    """Wrap a value in a dict for each key of the path.

    >>> nested(["train", "epochs"], 2)
    {'train': {'epochs': 2}}
    """
    return {path[0]: nested(path[1:], value)} if path else value


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested records. The later ones win.

    >>> merged({"train": {"epochs": 2, "rename": True}}, {"train": {"epochs": 1}})
    {'train': {'epochs': 1, 'rename': True}}
    """
    whole: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            are_nested = isinstance(value, Mapping) and isinstance(whole.get(key), Mapping)
            whole[key] = merged(whole[key], value) if are_nested else value
    return whole
