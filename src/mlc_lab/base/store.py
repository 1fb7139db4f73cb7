"""Hashes, the cache, and the manifests of the folders that mlc-lab writes."""

import hashlib
import json
import os
import pickle
import platform
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_dir

from mlc_lab.base import atomic
from mlc_lab.base.errors import UserError
from mlc_lab.base.text import read_text

_PACKAGE = Path(__file__).parents[1]
_UNHASHED_PACKAGES = ("reporting", "scripts")
_IMPORTED_AT = time.time()
_MOST_CACHED_BYTES = 2**29
_T = TypeVar("_T")


def cache_folder() -> Path:
    """Give the folder for what can be fetched or computed again."""
    return Path(os.environ.get("MLC_CACHE") or user_cache_dir("mlc-lab")).expanduser()


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_folder_hash(folder: Path) -> str:
    """Hash the weights, the config and the tokenizer in the folder of a pretrained model."""
    kinds = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
    files = sorted(path for path in folder.iterdir() if path.suffix in kinds)
    return hashlib.sha256("".join(map(file_hash, files)).encode()).hexdigest()


@cache
def own_code_hash() -> str:
    """Hash mlc-lab itself, since a clone is edited without a new version number."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(_PACKAGE).as_posix() for path in _PACKAGE.rglob("*.py")):
        if name.partition("/")[0] not in _UNHASHED_PACKAGES:
            path = _PACKAGE / name
            # After an edit under a running notebook, the code that runs is not that on the disk.
            is_newer = _IMPORTED_AT < path.stat().st_mtime <= time.time()
            lines = path.read_bytes().splitlines()
            digest.update(repr((name, lines, is_newer and _IMPORTED_AT)).encode())
    return digest.hexdigest()


def cached(key: object, compute: Callable[[], _T]) -> _T:
    """Compute a value once on this machine. The `repr` of `key` must hold all its inputs."""
    name = hashlib.sha256(repr((own_code_hash(), platform.python_version(), key)).encode())
    path = cache_folder() / "computed" / name.hexdigest()
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        value: _T = pickle.loads(path.read_bytes())
        path.touch()
        return value
    value = compute()
    # Under a name of its own at first, since another process may be computing the same.
    with suppress(OSError, UserError):
        _make_room(path.parent)
        atomic.write_bytes(draft := path.with_suffix(f".{os.getpid()}"), pickle.dumps(value))
        draft.replace(path)
    return value


@cache
def _make_room(folder: Path) -> None:
    """Delete what was least recently used, until the cache is within its size."""
    files = sorted((file.stat().st_mtime, file.stat().st_size, file) for file in folder.glob("*"))
    excess = sum(size for _, size, _ in files) - _MOST_CACHED_BYTES
    for _, size, file in files:
        if excess > 0:
            file.unlink()
        excess -= size


def package_versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("mlc-lab", "torch", "numpy")}
    return {"python": platform.python_version(), **packages}


def lineage(training: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List a checkpoint's record of training, and then those of its `--init-from` ancestors."""
    runs = [training]
    while parent := runs[-1].get("parent"):
        runs.append(parent["training"])
    return runs


# Settings that came after format 1, at the values that its records imply by lacking them.
_LATER_SETTINGS: Mapping[str, object] = {
    **dict.fromkeys(("small_support_share", "free_steps"), 0),
    **dict.fromkeys(("lookups", "decoder_layers", "grid", "task"), None),
    **dict.fromkeys(("rule_levels", "drill_unary", "compile", "shared_symbols"), False),
    **dict.fromkeys(("drops_test_inputs", "separate_gates"), False),
    **dict.fromkeys(("start_mark", "input_feeding", "variational_dropout"), False),
    **dict.fromkeys(("orthogonal_weights", "norm_first", "small_embeddings"), False),
    **{"tied_readout": False, "decoder_positions": True, "length_groups": 1, "match": None},
    **{"directions": "summed", "decoder_start": "last_context", "attention": "dot_product"},
    **{"inner_loss": "per_token", "episodes_from": "all_commands", "swap_share": 0.5},
    "objective_options": {},
}


def as_first_recorded(record: Any) -> Any:
    """Drop the later settings that change nothing, so that records of any release compare equal.

    >>> as_first_recorded({"train": {"epochs": 2, "compile": False, "free_steps": 8}})
    {'train': {'epochs': 2, 'free_steps': 8}}
    """
    if type(record) is tuple:
        return tuple(map(as_first_recorded, record))
    if not isinstance(record, dict):
        return record
    return {
        # A study's `models` have always been recorded as the user wrote them.
        key: value if key == "models" else as_first_recorded(value)
        for key, value in record.items()
        if (key, value) not in _LATER_SETTINGS.items()
    }


def check_format_version(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so mlc-lab did not write it.")
    if found > newest:
        raise UserError(
            f"{path} has format version {found}, and this mlc-lab reads up to {newest}. "
            "Upgrade mlc-lab."
        )


# The manifest of a folder that mlc-lab writes: a result, an inspection, a study or a report.


class DamagedError(UserError):
    def __init__(self, path: Path, remedy: str) -> None:
        super().__init__(f"{path} is damaged, or mlc-lab did not write it. {remedy}")


def read_manifest(
    path: Path, newest: int | None, keys: Collection[str], remedy: str, text: str | None = None
) -> dict[str, Any]:
    """Read a manifest with these keys and, unless `newest` is None, a version up to that."""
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
    """Write the files with a manifest that lists them, then delete the other `earlier` files."""
    folder, text = path.parent, manifest_text({**manifest, "files": sorted(files)})
    atomic.write_together({path: text.encode()} | {folder / n: own for n, own in files.items()})
    remove(folder, {*earlier} - files.keys())


def remove(folder: Path, names: Iterable[str]) -> None:
    """Delete these files, but none outside the folder, since a manifest may have been edited."""
    for name in names:
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
