"""Keeping users' imports apart.

Python has one module of each name. So two learners, each with its own `model.py`, would both run
the one that was imported first.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from mlc_lab.base.errors import UserError


@dataclass(eq=False)
class Scope:
    """What one user's module adds to `sys.path`, and the modules that come from there."""

    first: list[str] = field(default_factory=list)
    last: list[str] = field(default_factory=list)
    modules: dict[str, ModuleType] = field(default_factory=dict)
    neighbours: list[Path] = field(default_factory=list)
    """The modules beside the user's file, if that lies outside `started_in`."""
    started_in: Path = field(default_factory=Path.cwd)

    @property
    def folders(self) -> list[str]:
        return self.first + self.last

    def holds(self, name: str, module: object) -> bool:
        spec = getattr(module, "__dict__", {}).get("__spec__")
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        tops = [Path(folder, name.partition(".")[0]).absolute() for folder in self.folders]
        return any(
            place == Path(f"{top}.py") or place.is_relative_to(top)
            for place in map(Path, places)
            for top in tops
        )


_scopes: list[Scope] = []
"""The latest first."""
_sorted_out: set[str] = set()


def new_scope(folder: Path, file: Path | None = None) -> Scope:
    # What Python could import anyway, such as this package, is left as it is.
    is_importable = str(folder) in {*sys.path} - {f for scope in _scopes for f in scope.folders}
    # Last, or a neighbour could hide an installed module.
    is_elsewhere = file and folder != Path.cwd()
    neighbours = [path for path in folder.glob("*.py") if path != file] if is_elsewhere else []
    return Scope(last=[] if is_importable else [str(folder)], neighbours=neighbours)


@contextmanager
def alone(scope: Scope) -> Iterator[None]:
    """The others come back afterwards, since a network's methods are called outside of this."""
    _give_new_modules_to_their_scopes()
    _scopes[:] = [scope, *(other for other in _scopes if other is not scope)]
    added = {folder for each in _scopes for folder in each.folders}
    path = sys.path[:] = [*scope.first, *(f for f in sys.path if f not in added), *scope.last]
    for other in _scopes[1:]:
        for name, module in other.modules.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
                _sorted_out.discard(name)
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
                _sorted_out.add(name)


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _check_neighbours_are_not_hidden(scope: Scope) -> None:
    """Under `python -m` or in a notebook, the working directory is searched first."""
    for beside in scope.neighbours:
        used = getattr(sys.modules.get(beside.stem), "__file__", None)
        if used and Path(used).parent == scope.started_in:
            raise UserError(
                f"Python would import {used}, and not {beside}. Rename one of the two, or work "
                "in another directory."
            )


def _give_new_modules_to_their_scopes() -> None:
    _sorted_out.intersection_update(sys.modules)
    new = sys.modules.keys() - _sorted_out
    _sorted_out.update(new)
    for name in sorted(new):
        module, top = sys.modules[name], name.partition(".")[0]
        # Packages sort before their parts, so that the thousands of torch's cost little.
        candidates = (scope for scope in _scopes if top == name or top in scope.modules)
        if owner := next((scope for scope in candidates if scope.holds(name, module)), None):
            owner.modules[name] = module
