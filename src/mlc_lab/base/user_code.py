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
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.store import file_hash

# Keeping users' imports apart.
#
# Python has one module of each name. So two learners, each with its own `model.py`, would both run
# the one that was imported first.


@dataclass(eq=False)
class Scope:
    """What one user's module adds to `sys.path`, and the modules that come from there."""

    first: list[str] = field(default_factory=list)
    last: list[str] = field(default_factory=list)
    modules: dict[str, ModuleType] = field(default_factory=dict)
    home: list[str] = field(default_factory=list)
    """The folder of the user's file, whose modules are its own even if Python searches there."""
    neighbours: list[Path] = field(default_factory=list)
    """The modules beside the user's file, if that lies outside `started_in`."""
    started_in: Path = field(default_factory=Path.cwd)

    @property
    def folders(self) -> list[str]:
        return self.first + self.last

    def holds(self, name: str, module: object) -> bool:
        spec = getattr(module, "__dict__", {}).get("__spec__")
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        top = name.partition(".")[0]
        tops = [Path(folder, top).absolute() for folder in self.folders + self.home]
        return top not in ("mlc_lab", "__main__") and any(
            place == Path(f"{own}.py") or place.is_relative_to(own)
            for place in map(Path, places)
            for own in tops
        )


_scopes: list[Scope] = []
"""The most recently used comes first."""
_assigned_modules: set[str] = set()


def new_scope(folder: Path, file: Path | None = None) -> Scope:
    # What Python could import anyway, such as this package, is left as it is.
    is_importable = str(folder) in {*sys.path} - {f for scope in _scopes for f in scope.folders}
    # Last, or a neighbour could hide an installed module.
    is_elsewhere = file and folder != Path.cwd()
    neighbours = [path for path in folder.glob("*.py") if path != file] if is_elsewhere else []
    home = [str(folder)] if file and not _is_installed(folder) else []
    return Scope(last=[] if is_importable else [str(folder)], home=home, neighbours=neighbours)


@contextmanager
def alone(scope: Scope) -> Iterator[None]:
    """Hide the modules and folders of all other users' files during the block.

    They come back afterwards, since a network's methods are called outside of any block.
    """
    _give_new_modules_to_their_scopes()
    _scopes[:] = [scope, *(other for other in _scopes if other is not scope)]
    added = {folder for each in _scopes for folder in each.folders}
    path = sys.path[:] = [*scope.first, *(f for f in sys.path if f not in added), *scope.last]
    for other in _scopes[1:]:
        for name, module in other.modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
                _assigned_modules.discard(name)
    sys.modules.update(scope.modules)
    try:
        yield
        _check_neighbours_are_not_hidden(scope)
    finally:
        new = [f for f in sys.path if f not in path and not _is_installed(Path(f))]
        in_front = [*takewhile(lambda folder: folder not in path, sys.path)]
        scope.first[:0] = (folder for folder in new if folder in in_front)
        scope.last += (folder for folder in new if folder not in in_front)
        _give_new_modules_to_their_scopes()
        for other in _scopes[1:]:
            sys.path += [folder for folder in other.folders if folder not in sys.path]
            for name, module in other.modules.items():
                sys.modules.setdefault(name, module)
                _assigned_modules.add(name)


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _check_neighbours_are_not_hidden(scope: Scope) -> None:
    """Refuse a module in the working directory that hides one beside the user's file."""
    for beside in scope.neighbours:
        used = getattr(sys.modules.get(beside.stem), "__file__", None)
        if used and Path(used).parent == scope.started_in:
            raise UserError(
                f"Python would import {used}, and not {beside}. Rename one of the two, or work "
                "in another directory."
            )


def _give_new_modules_to_their_scopes() -> None:
    _assigned_modules.intersection_update(sys.modules)
    new = sys.modules.keys() - _assigned_modules
    _assigned_modules.update(new)
    for name in sorted(new):
        module, top = sys.modules[name], name.partition(".")[0]
        # Packages sort before their parts, so that the thousands of torch's cost little.
        candidates = (scope for scope in _scopes if top == name or top in scope.modules)
        if owner := next((scope for scope in candidates if scope.holds(name, module)), None):
            owner.modules[name] = module


# Importing a user's class, and running it

USER_CODE = "hash of your own code"


class _Home(NamedTuple):
    module: ModuleType
    """The module that the user named, which may have imported the class from elsewhere."""
    scope: Scope


_working_directories: dict[object, Path] = {}
"""The directory that a user's code changed to, by its class or by its file or module name."""
_homes: dict[type, _Home] = {}
_scopes_of_modules: dict[tuple[Path, str], Scope] = {}
_files_by_module: dict[str, Path] = {}
_module_numbers = count()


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


def was_imported() -> bool:
    """Tell whether this process has imported any code of a user's."""
    return bool(_scopes)


def names_a_class(text: str) -> bool:
    """Tell whether a text has the form `file.py:Class` or `module:Class`.

    >>> [names_a_class(text) for text in ("my dir/a.py:B", "a.b:C", "C:/net.pt", "lstm")]
    [True, True, False, False]
    """
    return re.fullmatch(r"(?!hf:)(.+\.py|[\w.]+):\w+", text, re.IGNORECASE) is not None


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
    """Wrap a call of a user's class, which may import its neighbours or change directory."""
    home = _homes.get(kind)
    with alone(home.scope) if home else nullcontext(), _in_its_directory(kind):
        yield


def training_code(*references: str) -> dict[str, str]:
    """Hash the user's own among these architectures and objectives, for a run's identity."""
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
        new = new_scope(Path.cwd())
        scope = _scopes_of_modules.setdefault((Path.cwd(), location), new)
        with alone(scope), _in_its_directory(location):
            return _Home(importlib.import_module(location), scope)
    path = Path(location).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    _working_directories.pop(location, None)
    # As under `python file.py`, the file may import its neighbours.
    scope = new_scope(path.resolve().parent, path.resolve())
    with alone(scope), _in_its_directory(location):
        # The file's own name could hide an installed module.
        return _Home(_import_file(path, f"_mlc_user_{next(_module_numbers)}_"), scope)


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
