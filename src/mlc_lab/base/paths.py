"""Where names lead: the working directory first, then the files that ship with the package."""

from importlib.util import find_spec
from pathlib import Path


def shipped_root() -> Path:
    """Give the folder that holds `configs`, `datasets` and `out_models`."""
    # importlib.resources fails in an editable install; the parent of `scripts` works in both.
    spec = find_spec("mlc_lab.scripts")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parents[1]


def find(name: str | Path, folder: str = "", *, skip_folders: bool = False) -> Path | None:
    """Give the first that exists of `name`, `folder/name`, and the same two in the package.

    `skip_folders` is for the name of a file, which a user's folder of results may well share.
    """
    path = Path(name).expanduser()
    for root in (Path(), shipped_root()):
        for candidate in map(as_saved, (root / path, root / folder / path)):
            if candidate.exists() and not (skip_folders and candidate.is_dir()):
                return candidate
    return None


def as_saved(path: Path) -> Path:
    """Give the path, with its extension in upper case if only that exists."""
    if path.suffix and not path.exists():
        shouted = path.with_suffix(path.suffix.upper())
        return shouted if shouted.exists() else path
    return path


def portable(path: str | Path) -> str:
    """Write a path without the user's home or checkout, for files that get shared."""
    if not Path(path).is_absolute():
        return Path(path).as_posix()
    for root in (Path.cwd(), shipped_root()):
        if Path(path).is_relative_to(root):
            return Path(path).relative_to(root).as_posix()
    if Path(path).is_relative_to(Path.home()):
        return f"~/{Path(path).relative_to(Path.home()).as_posix()}"
    return Path(path).as_posix()
