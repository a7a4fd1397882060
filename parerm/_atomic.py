"""Write a file so that it appears whole, or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from parerm._text import printable


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Give the file's path as text or a Path, not as {type(path).__name__}.")
    if scheme := re.match(r"[\w:]{2,}://", os.fspath(path)):  # the rest may hold a secret
        raise ValueError(f"The path {scheme[0]}... is a URL. Use a local file, and copy it.")
    return Path(path).expanduser()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the path's place if the block ends without an error."""
    given = local_path(path)
    if given.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(f"Cannot write {printable(path)}: it is a folder. Name a file.")
    if given.exists() and not given.is_file():
        # A pipe or a device has no contents to protect, and must not be replaced.
        with given.open("wb") as stream:
            yield stream
        return
    target = given.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {printable(path)}: it is read-only.")
    # Beside the target, as only a rename within one file system is atomic. Readers of the
    # folder pass over names that start with a dot.
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        file = draft.open("x+b")
    except OSError as error:
        reason = error.strerror if target.parent.exists() else "its folder does not exist"
        raise type(error)(f"Cannot write {printable(path)}: {reason}.") from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: str | os.PathLike[str] | None) -> None:
    """Raise now what ``replacing`` would, so that a wrong path does not cost a whole fit."""
    if path is None or local_path(path).is_fifo():  # closing a pipe would end it for its reader
        return
    with suppress(InterruptedError), replacing(path):
        raise InterruptedError  # which leaves the path as it is
