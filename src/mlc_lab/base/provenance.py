"""What a checkpoint or a result records about its origin."""

import hashlib
import platform
import time
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError

_PACKAGE = Path(__file__).parents[1]
_DECIDE_NO_ANSWER = ("report", "scripts")
_IMPORTED_AT = time.time()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def own_code_hash() -> str:
    """Hash mlc-lab itself, since a clone is edited without a new version number."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(_PACKAGE).as_posix() for path in _PACKAGE.rglob("*.py")):
        if name.partition("/")[0] not in _DECIDE_NO_ANSWER:
            path = _PACKAGE / name
            # After an edit under a running notebook, the code that runs is not that on the disk.
            is_newer = _IMPORTED_AT < path.stat().st_mtime <= time.time()
            lines = path.read_bytes().splitlines()
            digest.update(repr((name, lines, is_newer and _IMPORTED_AT)).encode())
    return digest.hexdigest()


def package_versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("mlc-lab", "torch", "numpy")}
    return {"python": platform.python_version(), **packages}


def lineage(training: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A checkpoint's record of its training, and then those behind each `--init-from`."""
    runs = [training]
    while parent := runs[-1].get("parent"):
        runs.append(parent["training"])
    return runs


def check_format_version(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so mlc-lab did not write it.")
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this mlc-lab reads up to {newest}. "
            "Upgrade mlc-lab."
        )
