"""Hashes of the code and the files that decide an answer: ours, and a user's."""

import ast
import glob
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import all_suffixes
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import file_hash

_PACKAGE = Path(__file__).parents[1]
_DECIDE_NO_ANSWER = ("report", "scripts")
_IMPORTED_AT = time.time()


class Sources(NamedTuple):
    files: dict[Path, str]
    """With their hashes."""
    libraries: dict[str, str]
    """The installed packages that those files import, with their versions."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256("".join(sorted(self.files.values())).encode()).hexdigest()


@cache
def own_code_hash() -> str:
    """Of mlc-lab itself, since a clone is edited without a new version number."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(_PACKAGE).as_posix() for path in _PACKAGE.rglob("*.py")):
        if name.partition("/")[0] not in _DECIDE_NO_ANSWER:
            path = _PACKAGE / name
            # After an edit under a running notebook, the code that runs is not that on the disk.
            is_newer = _IMPORTED_AT < path.stat().st_mtime <= time.time()
            lines = path.read_bytes().splitlines()
            digest.update(repr((name, lines, is_newer and _IMPORTED_AT)).encode())
    return digest.hexdigest()


def sources_of(module: ModuleType) -> Sources:
    """A module and all that it imports, found by reading, so that late imports count too."""
    own_package = module.__name__.partition(".")[0]
    waiting = _files_of(module.__name__)
    files, installed = dict[Path, str](), set[str]()
    while waiting:
        path, package = waiting.pop()
        if (path := path.resolve()) in files:
            continue
        files[path] = file_hash(path)
        for name in _imports(path, package):
            top, found = name.partition(".")[0], _files_of(name)
            if top == _PACKAGE.name or any(map(_is_standard, dict(found))):
                continue
            if top != own_package and any(map(is_installed, dict(found))):
                installed.add(top)
            else:
                waiting += found
    owners = packages_distributions() if installed else {}
    names = sorted({name for top in installed for name in owners.get(top, ())})
    libraries = {name: version(name) for name in names}
    if len(files) > 1:
        # `sha256` has no names in it, as in release 1.0.0, and so misses two files that swap.
        root = os.path.commonpath(list(files))
        named = sorted((path.relative_to(root).as_posix(), own) for path, own in files.items())
        libraries["its modules"] = hashlib.sha256(repr(named).encode()).hexdigest()[:8]
    return Sources(files, libraries)


def named_files_hash(owner: object) -> str | None:
    """Of the files and folders in its `depends_on`."""
    kind = owner if isinstance(owner, type) else type(owner)
    who, named = f"{kind.__name__}.depends_on", getattr(owner, "depends_on", ())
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
    return hashlib.sha256(repr(hashes).encode()).hexdigest() if paths else None


def _imports(path: Path, package: str) -> Iterator[str]:
    """Absolute names. That after `from x import` may be no module."""
    nodes: Iterable[ast.AST] = ()
    with suppress(SyntaxError):
        nodes = ast.walk(ast.parse(path.read_bytes())) if path.suffix.lower() == ".py" else ()
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                above = package.rsplit(".", level - 1)[0] if level else ""
                for alias in names:
                    yield ".".join(filter(None, (above, module, alias.name)))
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__")
                | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield package + name if name.startswith(".") else name


def _files_of(name: str) -> list[tuple[Path, str]]:
    """Those that importing this name runs, each with its package. Nothing is imported here."""
    package, *parts = name.split(".")
    spec = None
    with suppress(ImportError, ValueError):
        spec = find_spec(package)
    if spec is None:
        return []
    found = [(Path(spec.origin), spec.parent or "")] if spec.has_location and spec.origin else []
    folders = list(map(Path, spec.submodule_search_locations or ()))
    for part in parts:
        folders = [folder / part for folder in folders]
        found += [(Path(f"{f}{suffix}"), package) for f in folders for suffix in all_suffixes()]
        package += f".{part}"
        found += [(folder / "__init__.py", package) for folder in folders]
    return [(path, package) for path, package in found if path.is_file()]


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_standard(path: Path) -> bool:
    return path.is_relative_to(Path(os.__file__).parent) and not is_installed(path)
