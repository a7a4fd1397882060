"""Results that stay lazy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from parerm._typing import Array


def concatenate_lazily(pieces: Sequence[Any], lengths: Sequence[int] | None, example: Array) -> Any:
    """One Dask array from delayed pieces whose rows are like those of ``example``."""
    import dask.array as da

    sizes: Sequence[float] = [np.nan] * len(pieces) if lengths is None else lengths
    blocks = [
        da.from_delayed(piece, (size, *example.shape[1:]), meta=example[:0])
        for piece, size in zip(pieces, sizes, strict=True)
    ]
    return da.concatenate(blocks)
