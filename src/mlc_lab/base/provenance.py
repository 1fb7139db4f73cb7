"""What a checkpoint or a result records about its origin."""

import hashlib
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlc_lab.base.errors import UserError


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
