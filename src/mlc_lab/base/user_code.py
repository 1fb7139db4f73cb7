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

_added_folders: list[str] = []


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
    except Exception as error:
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
    folder = str(path.resolve().parent)
    _forget_earlier_neighbours()
    if folder not in sys.path:
        sys.path.append(folder)
        _added_folders.append(folder)
    spec.loader.exec_module(module)
    return module


def _forget_earlier_neighbours() -> None:
    """Or two learners, each with a `model.py` beside it, would both run the first one's."""
    while _added_folders:
        folder = _added_folders.pop()
        with suppress(ValueError):
            sys.path.remove(folder)
        for name, module in list(sys.modules.items()):
            top, file = (
                Path(folder, name.partition(".")[0]),
                getattr(module, "__dict__", {}).get("__file__") or "",
            )
            if Path(file) == top.with_suffix(".py") or Path(file).is_relative_to(top):
                del sys.modules[name]
