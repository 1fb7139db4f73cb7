"""Writes that either complete or leave what was there."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mlc_lab.base.errors import UserError


def _draft_of(path: Path) -> Path:
    # Hidden, so that readers pass over it; a fixed name, so that the next try clears it away.
    return path.with_name(f".{path.name}.partial")


def write_bytes(path: Path, content: bytes) -> None:
    write_together({path: content})


def write_together(files: Mapping[Path, bytes]) -> None:
    """Write a draft of every file, and only then rename the drafts into place, in this order."""
    try:
        for path, content in files.items():
            if path.is_dir():
                raise UserError(f"Cannot write {path}, as it is a folder. Move it away.")
            path.parent.mkdir(parents=True, exist_ok=True)
            with _draft_of(path).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path in files:
            _draft_of(path).replace(path)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. What was there is unchanged. "
            "Free some space or choose another folder."
        ) from error
    finally:
        for draft in map(_draft_of, files):
            with suppress(OSError):
                draft.unlink()


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` once the block has succeeded."""
    draft = _draft_of(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        if path.exists():
            former = path.with_name(f".{path.name}.replaced")
            shutil.rmtree(former, ignore_errors=True)
            path.rename(former)
            draft.rename(path)
            shutil.rmtree(former, ignore_errors=True)
        else:
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse to go on while another process is writing `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another process is writing {path}. Wait for it to end, or choose another folder."
        ) from None
    try:
        yield
    finally:
        # Delete the lock's file while we still hold it. Windows deletes it on release.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
