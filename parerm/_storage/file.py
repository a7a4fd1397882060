"""Writing and opening the file, with its format mark and its version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from parerm._atomic import local_path
from parerm._results.fitted import Fitted
from parerm._storage.records import (
    FORMAT,
    VERSION,
    DamageError,
    Estimator,
    Record,
    checked,
    require,
)
from parerm._storage.sections import from_document, to_document
from parerm._text import printable
from parerm._version import __version__
from parerm.losses import Loss

_START_BYTES = 4096


@dataclass(frozen=True)
class Kind:
    """A kind of file, with what to say of one that is something else, or is damaged."""

    noun: str
    mark: str
    version: int
    source: str
    remedy: str

    @property
    def foreign(self) -> str:
        return f"this is no parerm {self.noun}. Give a file from {self.source}."


MODEL = Kind(
    "model",
    FORMAT,
    VERSION,
    "save() or parerm fit --output",
    "Restore it from a copy, or fit the model again.",
)
SHARE = Kind(
    "share", "parerm-share", 1, "a share's save() or parerm share", "Have the site send it again."
)


def write(estimator: Estimator, fitted: Fitted, file: IO[bytes]) -> None:
    write_json(to_document(estimator, fitted), file)


def write_json(document: Record, file: IO[bytes]) -> None:
    file.write(f"{_as_json(as_plain(document), 0)}\n".encode())


def as_plain(document: Record) -> Any:
    return msgspec.to_builtins(document, enc_hook=_as_builtin)


def _as_builtin(value: Any) -> Any:
    """For subclasses of the built-in types, such as NumPy's scalars."""
    return str(value) if isinstance(value, str) else value.item()


def _as_json(item: Any, depth: int) -> str:
    """A line for each key of the outer objects, but none for each number of a long list."""
    if depth == 2 or not isinstance(item, dict):
        return json.dumps(item, allow_nan=False)
    indent = "  " * depth
    lines = (f'{indent}  "{key}": {_as_json(value, depth + 1)}' for key, value in item.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


@contextmanager
def opened(path: str | os.PathLike[str], family: Loss | None) -> Iterator[tuple[Estimator, Fitted]]:
    """The file's contents. Errors get its name, also those of the block that uses them."""
    with opened_json(path, MODEL) as document:
        yield from_document(checked(document), family)


@contextmanager
def opened_json(path: str | os.PathLike[str], kind: Kind) -> Iterator[dict[str, Any]]:
    location = local_path(path)
    try:
        with location.open("rb") as file:
            document = _parse(file, kind)
        yield document
    except OSError as error:
        raise type(error)(
            f"Cannot open the {kind.noun} {printable(path)}: {error.strerror}."
        ) from None
    except (DamageError, RecursionError) as error:
        message = f"{path}: the {kind.noun} is damaged: {error}. {kind.remedy}"
        raise ValueError(printable(message)) from None
    except ValueError as error:
        raise ValueError(f"{printable(path)}: {error}") from None


def _parse(file: IO[bytes], kind: Kind) -> dict[str, Any]:
    start = file.read(_START_BYTES)
    if not start.strip():
        raise ValueError(f"the file is empty. {kind.remedy}")
    # A data file given by mistake may be huge, so it is not read to its end.
    if not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        raise ValueError(kind.foreign)
    try:
        document: dict[str, Any] = json.loads(start + file.read())
    except (ValueError, RecursionError):
        if kind.mark.encode() in start or len(start) < 30:
            raise ValueError(
                f"the {kind.noun} is cut short, or no valid JSON. {kind.remedy}"
            ) from None
        raise ValueError(kind.foreign) from None
    if document.get("format") != kind.mark:
        raise ValueError(kind.foreign)
    version: Any = document.get("version")
    require(type(version) is int and version > 0, "version", "a whole number, 1 or more")
    if version > kind.version:
        raise ValueError(
            f"the {kind.noun} has format version {version}, written by "
            f"{printable(document.get('written_by', 'a later release'))[:40]}, and parerm "
            f"{__version__} reads up to version {kind.version}. Upgrade parerm."
        )
    return document
