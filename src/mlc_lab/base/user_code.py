"""Importing and running a class that a user names as `file.py:Class` or `module:Class`."""

import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from types import ModuleType

from mlc_lab.base.code_hashes import Sources, named_files_hash, sources_of
from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import file_hash

_working_directories: dict[object, Path] = {}
"""Where a user's code went, by its class or by what it was imported as."""
_homes: dict[type, ModuleType] = {}
"""The module that each class was named in, which may have made it from another's code."""
_hashed: list[Sources] = []


def import_class(reference: str) -> type:
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"{reference!r} names no class. Write it as file.py:Class.")
    _forget_edited_modules()
    try:
        if location.lower().endswith(".py"):
            _working_directories.pop(location, None)
            with _in_its_directory(location):
                module = _import_file(Path(location).expanduser().absolute())
        else:
            # An installed command, unlike `python -m`, does not look in the working directory.
            sys.path.append(str(Path.cwd()))
            with _in_its_directory(location):
                module = importlib.import_module(location)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(
            f"Importing {location} failed with {type(error).__name__}: {error}. "
            "Check that it runs on its own."
        ) from error
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        raise UserError(f"{location} has no class {name!r}. {suggest(name, classes)}")
    _homes[classes[name]] = module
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
        sources, files = sources_of(_homes[kind]), named_files_hash(owner)
    if sources not in _hashed:
        _hashed.append(sources)
    return sources, {"files_sha256": files} if files else {}


@contextmanager
def running(kind: type) -> Iterator[None]:
    """Around every call of a user's class, which may import its neighbours or change directory."""
    home = _homes[kind].__name__ if kind in _homes else kind.__module__
    if folder := _neighbours.folders.get(home):
        _neighbours.switch_to(folder)
    with _in_its_directory(kind):
        yield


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
            names = {path.name for path in sources.files}
            for name, module in list(sys.modules.items()):
                file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
                is_by_path = name in _neighbours.folders
                if file.name in names and file.resolve() in sources.files and not is_by_path:
                    del sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    # The file's own name could hide an installed module.
    name = f"_mlc_user_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As under `python file.py`, the file may import its neighbours.
    _neighbours.folders[name] = str(path.resolve().parent)
    _neighbours.switch_to(_neighbours.folders[name], afresh=True)
    spec.loader.exec_module(module)
    return module


class _Neighbours:
    """Keeps one user's folder importable at a time.

    Or two learners, each with a `model.py` beside it, would both run the same one.
    """

    def __init__(self) -> None:
        self.folders: dict[str, str] = {}
        self._current: str | None = None
        self._modules: dict[str, dict[str, ModuleType]] = {}

    def switch_to(self, folder: str, *, afresh: bool = False) -> None:
        if folder == self._current and not afresh:
            return
        if self._current:
            self._put_away(self._current)
        # What Python could import anyway, such as this package, is left as it is.
        self._current = None if folder in sys.path else folder
        if self._current:
            sys.path.append(folder)
            sys.modules.update({} if afresh else self._modules.get(folder, {}))

    def _put_away(self, folder: str) -> None:
        with suppress(ValueError):
            sys.path.remove(folder)
        self._modules[folder] = {}
        for name, module in list(sys.modules.items()):
            top = Path(folder, name.partition(".")[0])
            file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            if file == top.with_suffix(".py") or file.is_relative_to(top):
                self._modules[folder][name] = sys.modules.pop(name)


_neighbours = _Neighbours()
