"""The file in which a running fit keeps its latest points.

A point only ever serves as a start, so the answer cannot depend on the file. That is a first line
that names it, a line of JSON, the points as raw doubles, and a checksum of all that.
"""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from parerm._atomic import replacing
from parerm._text import printable
from parerm._typing import Array

_FIRST_LINE = b"parerm checkpoint 1\n"
# A write waits this many times as long as the last one took.
_PATIENCE = 10.0


@dataclass
class Checkpoint:
    """The file's contents, and what it still lacks.

    Attributes
    ----------
    identity : says which fit this is, in JSON's types
    points : coefficients of the user's columns, by the name of their solve
    unfinished : whether some solve has stopped short of its tol
    """

    path: Path
    identity: dict[str, Any] = field(default_factory=dict)
    points: dict[str, Array] = field(default_factory=dict)
    unfinished: bool = False
    is_written: bool = True
    _due: float = 0.0

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        """An empty one if there is no file."""
        if not path.exists():
            return cls(path)
        if not _is_checkpoint(path):
            raise ValueError(
                f"{printable(path)} is no checkpoint of this version of parerm, and is left as it "
                "is. Give checkpoint (--checkpoint) another path."
            )
        content = path.read_bytes()
        try:
            return cls(path, *_parsed(content))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError(
                f"The checkpoint {printable(path)} is damaged. Delete it to start afresh."
            ) from None

    def slot(self, alpha: float, l1_ratio: float, fold: int | None = None) -> Slot:
        """For one solve. Rounding may change alpha's last digits from run to run."""
        return Slot(self, f"alpha {alpha:.9g}, l1_ratio {l1_ratio:g}, fold {fold}")

    def keep(self, name: str, point: Array) -> None:
        if np.isfinite(point).all():
            self.points[name], self.is_written = point, False
            if time.monotonic() >= self._due:
                self.write()

    def write(self) -> None:
        if self.is_written:
            return
        started, checksum = time.monotonic(), 0
        sizes = {name: len(point) for name, point in self.points.items()}
        header = json.dumps({"identity": self.identity, "sizes": sizes}).encode()
        values = (np.ascontiguousarray(point, "<f8").tobytes() for point in self.points.values())
        with replacing(self.path) as file:
            for part in chain([_FIRST_LINE + header + b"\n"], values):
                file.write(part)
                checksum = zlib.crc32(part, checksum)
            file.write(checksum.to_bytes(4))
        self._due = started + _PATIENCE * (time.monotonic() - started)
        self.is_written = True

    def remove(self) -> None:
        if _is_checkpoint(self.path):
            self.path.resolve().unlink()


@dataclass(frozen=True)
class Slot:
    checkpoint: Checkpoint
    name: str

    def keep(self, point: Array) -> None:
        self.checkpoint.keep(self.name, point)

    def point(self, size: int) -> Array | None:
        """The last that was kept, if it has this many numbers."""
        found = self.checkpoint.points.get(self.name)
        return found.copy() if found is not None and len(found) == size else None


def _is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_FIRST_LINE)) == _FIRST_LINE


def _parsed(content: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    body = memoryview(content)[:-4]
    if zlib.crc32(body) != int.from_bytes(content[-4:]):
        raise ValueError
    end = content.index(b"\n", len(_FIRST_LINE))
    header = json.loads(content[len(_FIRST_LINE) : end])
    sizes: Mapping[str, int] = header["sizes"]
    values = np.frombuffer(body[end + 1 :], "<f8").astype(np.float64)
    if sum(sizes.values()) != len(values) or not np.isfinite(values).all():
        raise ValueError
    points = np.split(values, np.cumsum(list(sizes.values()), dtype=np.intp))
    return dict(header["identity"]), dict(zip(sizes, points, strict=False))
