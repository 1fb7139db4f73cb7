"""Importing and running a class that a user names as `file.py:Class` or `module:Class`."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mlc_lab.base import import_scopes
from mlc_lab.base.code_hashes import Sources, named_files_hash, sources_of
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import file_hash

USER_CODE = "hash of your own code"


class _Home(NamedTuple):
    module: ModuleType
    """The one that a class was named in, which may have made it from another's code."""
    scope: import_scopes.Scope
    file: Path | None


_working_directories: dict[object, Path] = {}
"""Where a user's code went, by its class or by what it was imported as."""
_homes: dict[type, _Home] = {}
_scopes_of_modules: dict[tuple[Path, str], import_scopes.Scope] = {}
_numbers = count()
_hashed: list[Sources] = []


def import_class(reference: str) -> type:
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"{reference!r} names no class. Write it as file.py:Class.")
    _forget_edited_modules()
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


def fingerprint(kind: type, owner: object) -> tuple[Sources, dict[str, str]]:
    """The code behind an imported class, and what its instance's files add to an identity."""
    with running(kind):
        sources, files = sources_of(_homes[kind].module), named_files_hash(owner)
        _check_neighbours_are_its_own(_homes[kind], sources)
    if sources not in _hashed:
        _hashed.append(sources)
    return sources, {"files_sha256": files} if files else {}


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
        sources, files = fingerprint(kind, kind if is_listed else None)
        parts.append((sources.sha256, files))
    return {USER_CODE: hashlib.sha256(repr(parts).encode()).hexdigest()[:12]} if own else {}


def _import(location: str) -> _Home:
    if not location.lower().endswith(".py"):
        # An installed command, unlike `python -m`, does not look in the working directory.
        new = import_scopes.new_scope(Path.cwd())
        scope = _scopes_of_modules.setdefault((Path.cwd(), location), new)
        with import_scopes.alone(scope), _in_its_directory(location):
            return _Home(importlib.import_module(location), scope, None)
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    _working_directories.pop(location, None)
    # As under `python file.py`, the file may import its neighbours.
    scope = import_scopes.new_scope(path.resolve().parent)
    with import_scopes.alone(scope), _in_its_directory(location):
        return _Home(_import_file(path), scope, path.resolve())


@contextmanager
def _in_its_directory(key: object) -> Iterator[None]:
    """It finds the working directory as it left it, and so do we."""
    ours = Path.cwd()
    with chdir(_working_directories.get(key, ours)):
        start = Path.cwd()
        try:
            yield
        finally:
            if Path.cwd() != start:
                _working_directories[key] = Path.cwd()


def _forget_edited_modules() -> None:
    """Or a notebook would run the modules that it has loaded, under the hash of the new files."""
    for sources in _hashed.copy():
        if any(not path.exists() or file_hash(path) != was for path, was in sources.files.items()):
            _hashed.remove(sources)
            import_scopes.forget(set(sources.files))


def _import_file(path: Path) -> ModuleType:
    # The file's own name could hide an installed module. An earlier import of it keeps its name,
    # by which its classes are sent between processes.
    name = f"_mlc_user_{next(_numbers)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_neighbours_are_its_own(home: _Home, sources: Sources) -> None:
    """Under `python -m` or in a notebook, the working directory is searched first."""
    if home.file is None:
        return
    for root in (Path(f).resolve() for f in sys.path if f not in home.scope.folders):
        for used in (path for path in sources.files if path.is_relative_to(root)):
            beside = home.file.parent / used.relative_to(root)
            if beside.is_file() and beside.resolve() not in sources.files:
                raise UserError(
                    f"{home.file} would import {used}, and not {beside}. Rename one of the two, "
                    "or work in another directory."
                )
