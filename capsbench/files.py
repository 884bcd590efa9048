"""Writing files so that a crash or a full disk leaves the old content in place."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from capsbench.errors import UserError

PATIENCE_SECONDS = 10 if os.name == "nt" else 0


class CannotWrite(UserError):
    """The disk is full, or refuses."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def replace(source: Path, target: Path) -> None:
    """Windows refuses while another process reads the target, which it does only for a moment."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.02)
    source.replace(target)


def write_atomically(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(content)
    except OSError as error:
        raise CannotWrite(f"Cannot write {path}: {error.strerror}.") from error


def remove_drafts(folder: Path, name: str = "*") -> None:
    """Those that a killed process left."""
    for draft in folder.glob(f".{name}.*.part"):
        draft.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CannotWrite(f"Cannot write to the folder {folder}: {error.strerror}.") from error
