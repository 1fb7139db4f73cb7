"""The manifest of a folder that mlc-lab writes: a result, an inspection, a study or a report."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.provenance import check_format_version
from mlc_lab.base.text import read_text


class DamagedError(UserError):
    def __init__(self, path: Path, remedy: str) -> None:
        super().__init__(f"{path} is damaged, or mlc-lab did not write it. {remedy}")


def read_manifest(
    path: Path, newest: int | None, keys: Collection[str], remedy: str, text: str | None = None
) -> dict[str, Any]:
    """It must have the keys, and unless `newest` is None a format version up to that."""
    try:
        manifest = dict(json.loads(read_text(path) if text is None else text))
        if newest is not None:
            check_format_version(manifest["format_version"], newest, path)
        if manifest.keys() >= {*keys}:
            return manifest
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedError(path, remedy)


def manifest_text(manifest: Mapping[str, Any]) -> str:
    return json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"


def publish(
    path: Path, manifest: Mapping[str, Any], files: Mapping[str, bytes], earlier: Iterable[str] = ()
) -> None:
    """The files and the manifest that lists them, or none. Then the earlier files that are left."""
    folder, text = path.parent, manifest_text({**manifest, "files": sorted(files)})
    atomic.write_together({path: text.encode()} | {folder / n: own for n, own in files.items()})
    remove(folder, {*earlier} - files.keys())


def remove(folder: Path, names: Iterable[str]) -> None:
    """A manifest may have been edited, so nothing outside its folder is touched."""
    for name in names:
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
