"""Importing a class that a user names as `file.py:Class` or `module:Class`."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from contextlib import suppress
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType

from mlc_lab.base.errors import UserError, suggest
from mlc_lab.base.provenance import file_hash


def import_class(reference: str) -> type:
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"{reference!r} names no class. Write it as file.py:Class.")
    try:
        if location.lower().endswith(".py"):
            module = _import_file(Path(location).expanduser())
        else:
            # An installed command, unlike `python -m`, does not look in the working directory.
            sys.path.append(str(Path.cwd()))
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
    return classes[name]


def names_a_class(text: str) -> bool:
    """
    >>> [names_a_class(text) for text in ("my dir/a.py:B", "a.b:C", "C:/net.pt", "lstm")]
    [True, True, False, False]
    """
    return re.fullmatch(r"(.+\.py|[\w.]+):\w+", text, re.IGNORECASE) is not None


def source_hash(kind: type) -> str:
    """Of the class's file, and of the modules beside it that it imports."""
    path = Path(inspect.getfile(kind))
    finder = ModuleFinder([str(path.parent)])
    with suppress(ImportError, SyntaxError):
        finder.run_script(str(path))
    files = {path} | {Path(f) for m in finder.modules.values() if (f := vars(m).get("__file__"))}
    return hashlib.sha256("".join(sorted(map(file_hash, files))).encode()).hexdigest()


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


def use_neighbours_of(kind: type) -> None:
    """Before a user's class runs, since its methods may import too."""
    if folder := _neighbours.folders.get(kind.__module__):
        _neighbours.switch_to(folder)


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
