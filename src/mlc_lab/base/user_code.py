"""Importing a class that a user names as `file.py:Class` or `module:Class`."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from mlc_lab.base.errors import UserError, suggest


def import_class(reference: str) -> type:
    location, _, name = reference.rpartition(":")
    if not location:
        raise UserError(f"{reference!r} names no class. Write it as file.py:Class.")
    try:
        if location.lower().endswith(".py"):
            module = _import_file(Path(location).expanduser())
        else:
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
    sys.path.append(str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module
