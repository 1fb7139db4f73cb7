"""Importing and running a class that a user names as `file.py:Class` or `module:Class`."""

import glob
import hashlib
import importlib
import os
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mlc_lab.base import import_scopes
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import file_hash

USER_CODE = "hash of your own code"


class _Home(NamedTuple):
    module: ModuleType
    """The one that a class was named in, which may have made it from another's code."""
    scope: import_scopes.Scope


_working_directories: dict[object, Path] = {}
"""Where a user's code went, by its class or by what it was imported as."""
_homes: dict[type, _Home] = {}
_scopes_of_modules: dict[tuple[Path, str], import_scopes.Scope] = {}
_files_by_module: dict[str, Path] = {}
_numbers = count()


def import_class(reference: str) -> type:
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"{reference!r} names no class. Write it as file.py:Class.")
    try:
        home = _import(location)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {location} failed with {type(error).__name__}: {error}. "
            "Check that it runs on its own."
        ) from error
    classes = {key: value for key, value in vars(home.module).items() if isinstance(value, type)}
    if name not in classes:
        raise UserError(f"{location} has no class {name!r}. {suggest(name, classes)}")
    _homes[classes[name]] = home
    _working_directories.pop(classes[name], None)
    if location in _working_directories:
        _working_directories[classes[name]] = _working_directories[location]
    return classes[name]


def names_a_class(text: str) -> bool:
    """
    >>> [names_a_class(text) for text in ("my dir/a.py:B", "a.b:C", "C:/net.pt", "lstm")]
    [True, True, False, False]
    """
    return re.fullmatch(r"(.+\.py|[\w.]+):\w+", text, re.IGNORECASE) is not None


def fingerprint(kind: type, owner: object) -> tuple[str, dict[str, str]]:
    """Hash the file that names a class, and the files in its instance's `depends_on`.

    This is for the record. It cannot show that nothing changed, as the file may import anything.
    """
    file = _homes[kind].module.__file__
    # The hash of a hash, as stored results have it.
    code = hashlib.sha256((file_hash(Path(file)) if file else "").encode()).hexdigest()
    with running(kind):
        files = _named_files(owner)
    return code, {"files_sha256": hashlib.sha256(repr(files).encode()).hexdigest()} if files else {}


def _named_files(owner: object) -> list[tuple[str, str]]:
    who, named = (
        f"{getattr(owner, '__name__', type(owner).__name__)}.depends_on",
        getattr(owner, "depends_on", ()),
    )
    named = [named] if isinstance(named, str | os.PathLike) else named
    try:
        paths = [Path(name).expanduser() for name in named]
    except TypeError:
        raise UserError(f"{who} is {named!r}. Give a list of files and folders.") from None
    hashes = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{who} names {path}, and there is no {path.absolute()}. Mend it.")
        # Unlike `Path.rglob`, this follows links to folders.
        inside = glob.glob("**", root_dir=path, recursive=True, include_hidden=True)  # noqa: PTH207
        files = sorted(path / name for name in inside) if path.is_dir() else [path]
        hashes += [
            (file.relative_to(path).as_posix(), file_hash(file))
            for file in files
            if file.is_file() and "__pycache__" not in file.parts
        ]
    return hashes


@contextmanager
def running(kind: type) -> Iterator[None]:
    """Around every call of a user's class, which may import its neighbours or change directory."""
    home = _homes.get(kind)
    with import_scopes.alone(home.scope) if home else nullcontext(), _in_its_directory(kind):
        yield


def training_code(*references: str) -> dict[str, str]:
    """What the users' own among these architectures and objectives add to a run's identity."""
    own = [name for name in references if names_a_class(name) and not name.startswith("mlc_lab.")]
    parts = []
    for kind in map(import_class, own):
        # No instance exists yet, so only the files that the class itself names can count.
        is_listed = not hasattr(getattr(kind, "depends_on", ()), "__get__")
        parts.append(fingerprint(kind, kind if is_listed else None))
    return {USER_CODE: hashlib.sha256(repr(parts).encode()).hexdigest()[:12]} if own else {}


class WithUserModules:
    """Pickles a value so that a spawned process first imports the users' files that it may need."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_files_by_module, sys.path, pickle.dumps(self._value))


def _unpickle(files: Mapping[str, Path], search_path: list[str], pickled: bytes) -> Any:
    sys.path += [folder for folder in search_path if folder not in sys.path]
    for name, path in files.items():
        if name.encode() in pickled and name not in sys.modules:
            _import_file(path, name)
    return pickle.loads(pickled)


def _import(location: str) -> _Home:
    if not location.lower().endswith(".py"):
        # An installed command, unlike `python -m`, does not look in the working directory.
        new = import_scopes.new_scope(Path.cwd())
        scope = _scopes_of_modules.setdefault((Path.cwd(), location), new)
        with import_scopes.alone(scope), _in_its_directory(location):
            return _Home(importlib.import_module(location), scope)
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    _working_directories.pop(location, None)
    # As under `python file.py`, the file may import its neighbours.
    scope = import_scopes.new_scope(path.resolve().parent, path.resolve())
    with import_scopes.alone(scope), _in_its_directory(location):
        # The file's own name could hide an installed module.
        return _Home(_import_file(path, f"_mlc_user_{next(_numbers)}_"), scope)


@contextmanager
def _in_its_directory(key: object) -> Iterator[None]:
    """Run the user's code in the directory that it last changed to, then restore ours."""
    ours = Path.cwd()
    with chdir(_working_directories.get(key, ours)):
        start = Path.cwd()
        try:
            yield
        finally:
            if Path.cwd() != start:
                _working_directories[key] = Path.cwd()


def _import_file(path: Path, name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__, _files_by_module[name] = str(path), path
    # Not through Python's cache, which misses an edit of the same size within a second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
