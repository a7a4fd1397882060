"""The lazy table that `read` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parerm._data.files.layout import Kind, Layout
from parerm._data.files.piece import Piece, grouped


@dataclass(frozen=True, repr=False, eq=False)
class FileTable:
    columns: tuple[str, ...]
    kinds: Mapping[str, Kind]
    levels: Mapping[str, tuple[str, ...]]
    notes: tuple[str, ...]
    is_sparse: bool
    n_bytes: int
    _layouts: tuple[Layout, ...]
    _where: Any

    def unsuitable(self, columns: Sequence[str]) -> dict[str, str]:
        return {name: "it holds dates" for name in columns if self.kinds[name] == "date"}

    def pieces(self, columns: Sequence[str]) -> list[Piece]:
        kinds = {name: self.kinds[name] for name in columns}
        segments = (segment for layout in self._layouts for segment in layout.segments())
        return [Piece(group, tuple(columns), kinds) for group in grouped(segments)]
