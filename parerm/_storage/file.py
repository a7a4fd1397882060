"""Save and load: the file, its mark and its version."""

from __future__ import annotations

import json
import os
from typing import IO, TYPE_CHECKING, Any

from parerm import __version__
from parerm._atomic import local_path, replacing
from parerm._storage.estimator import read_estimator, write_estimator
from parerm._storage.model import SECTIONS, read_fitted, write_fitted
from parerm._storage.node import DamageError, Node
from parerm._text import printable
from parerm.losses import Loss

if TYPE_CHECKING:
    from parerm._estimators.base import ShardedEstimator

FORMAT = "parerm-model"
# Any change to what a file may hold raises this, and every earlier version stays readable.
VERSION = 1

_START_BYTES = 4096
_FOREIGN = "this is no parerm model. Give a file from save() or parerm fit --output."
_RESTORE = "Restore it from a copy, or fit the model again."


def save(estimator: ShardedEstimator, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        write(estimator, file)


def write(estimator: ShardedEstimator, file: IO[bytes]) -> None:
    sections = write_fitted(estimator._model)
    head = {"format": FORMAT, "version": VERSION, "written_by": f"parerm {__version__}"}
    document = {**head, "estimator": write_estimator(estimator), **sections}
    file.write(f"{_as_json(document, 0)}\n".encode())


def _as_json(item: Any, depth: int) -> str:
    """A line for each key of the outer objects, but none for each number of a long list."""
    if depth == 2 or not isinstance(item, dict):
        return json.dumps(item, allow_nan=False)
    indent = "  " * depth
    lines = (f'{indent}  "{key}": {_as_json(value, depth + 1)}' for key, value in item.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def load(path: str | os.PathLike[str], family: Loss | None = None) -> Any:
    """Open a model that ``save`` or ``parerm fit --output`` wrote. No code in it is ever run.

    Parameters
    ----------
    path : str or path
    family : parerm.losses.Loss, optional
        The loss, if the model was fitted with one of your own. The file has only its name.

    Returns
    -------
    estimator
        Fitted, of the class that was saved, and with the same predictions to the last bit.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from parerm import Ridge
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.json")
    ...     Ridge(alpha=5.0).fit([[0.0], [1.0], [2.0], [3.0]], [1.0, 3.5, 4.5, 7.0]).save(path)
    ...     load(path).coef_.round(2)
    array([0.95])
    """
    if family is not None and not isinstance(family, Loss):
        raise TypeError(f"family must be an instance of your own Loss, not {family!r}.")
    location = local_path(path)
    try:
        with location.open("rb") as file:
            document = _parse(file)
        sections = Node(document).fields("format", "version", "written_by", "estimator", *SECTIONS)
        sections["written_by"].text()
        return read_estimator(sections["estimator"], read_fitted(sections, family))
    except OSError as error:
        raise type(error)(f"Cannot open the model {printable(path)}: {error.strerror}.") from None
    except (DamageError, RecursionError) as error:
        raise ValueError(f"{printable(path)}: the model is damaged: {error}. {_RESTORE}") from None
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
    version = Node(document.get("version"), "version")
    version.require(version.count() > 0, "1 or more")
    if version.count() > VERSION:
        raise ValueError(
            f"the model has format version {version.count()}, written by "
            f"{printable(document.get('written_by', 'a later release'))[:40]}, and parerm "
            f"{__version__} reads up to version {VERSION}. Upgrade parerm."
        )
    return document
