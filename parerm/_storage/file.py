"""Writing and opening the file, with its format mark and its version."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import msgspec

from parerm._atomic import local_path
from parerm._inference.fitted import Fitted
from parerm._storage.records import FORMAT, VERSION, DamageError, Estimator, checked, require
from parerm._storage.sections import from_document, to_document
from parerm._text import printable
from parerm._version import __version__
from parerm.losses import Loss

_START_BYTES = 4096
_FOREIGN = "this is no parerm model. Give a file from save() or parerm fit --output."
_RESTORE = "Restore it from a copy, or fit the model again."


def write(estimator: Estimator, fitted: Fitted, file: IO[bytes]) -> None:
    plain = msgspec.to_builtins(to_document(estimator, fitted), enc_hook=_as_builtin)
    file.write(f"{_as_json(plain, 0)}\n".encode())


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
    location = local_path(path)
    try:
        with location.open("rb") as file:
            document = checked(_parse(file))
        yield from_document(document, family)
    except OSError as error:
        raise type(error)(f"Cannot open the model {printable(path)}: {error.strerror}.") from None
    except (DamageError, RecursionError) as error:
        message = f"{path}: the model is damaged: {error}. {_RESTORE}"
        raise ValueError(printable(message)) from None
    except ValueError as error:
        raise ValueError(f"{printable(path)}: {error}") from None


def _parse(file: IO[bytes]) -> dict[str, Any]:
    start = file.read(_START_BYTES)
    if not start.strip():
        raise ValueError(f"the file is empty. {_RESTORE}")
    # A data file given by mistake may be huge, so it is not read to its end.
    if not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        raise ValueError(_FOREIGN)
    try:
        document: dict[str, Any] = json.loads(start + file.read())
    except (ValueError, RecursionError):
        if FORMAT.encode() in start or len(start) < 30:
            raise ValueError(f"the model is cut short, or no valid JSON. {_RESTORE}") from None
        raise ValueError(_FOREIGN) from None
    if document.get("format") != FORMAT:
        raise ValueError(_FOREIGN)
    version: Any = document.get("version")
    require(type(version) is int and version > 0, "version", "a whole number, 1 or more")
    if version > VERSION:
        raise ValueError(
            f"the model has format version {version}, written by "
            f"{printable(document.get('written_by', 'a later release'))[:40]}, and parerm "
            f"{__version__} reads up to version {VERSION}. Upgrade parerm."
        )
    return document
