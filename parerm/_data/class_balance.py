"""The share of each class in all pieces, where a pilot's few pieces cannot tell it.

Files that are sorted by the label, or whose rate drifts, would give the pilot a wrong intercept
and the fit a second read. To read the target's column alone takes a small part of that time.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._data.batch import Batch
from parerm._data.chunks import Paired
from parerm._data.schema import Schema
from parerm._data.source import Roles, Source
from parerm._typing import Array

# The F statistic of two like pieces passes this one time in 200.
_MOST_BY_CHANCE = 8.0


def are_uneven(classes: Array, n_pieces: int) -> bool:
    """Whether the pieces differ in their share of the second class, by an even sample in order."""
    if n_pieces < 2 or len(classes) < 100 * n_pieces:
        return False
    shares = [own.mean() for own in np.array_split(classes, n_pieces)]
    return bool(np.var(shares, ddof=1) * len(classes) / n_pieces > _MOST_BY_CHANCE * classes.var())


def target_alone(source: Source) -> Source | None:
    """With its weights, if they are plain columns that are quick to read."""
    named, plan = dict(source.roles.named), source.roles.formula
    if plan is not None and plan.response is not None:
        if plan.response.expression is not None:
            return None
        named["y"] = plan.response.name
    # Pieces that several fits share are read whole.
    if source.vectors or isinstance(source.table, Paired) or not source.table.is_quick_to_read:
        return None
    kept = {role: name for role, name in named.items() if role in ("y", "sample_weight")}
    return replace(source, roles=Roles((), named=kept, target_is_labels=True, drop_missing=True))


def totals_by_piece(batch: Batch, position: int, schema: Schema) -> list[Array]:
    """In a list, so that a sum has each piece's."""
    classes = schema.target(batch.vectors["y"]).astype(np.intp) if len(batch) else np.empty(0, int)
    return [np.bincount(classes, batch.vectors.get("sample_weight"), 2)]
