"""A target whose declared order would make the other class positive."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from parerm._columns import level_name
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._estimators.settings import Settings
from parerm._text import quoted
from parerm._warnings import warn
from parerm.losses._family import family_of


def warn_of_ordered_labels(settings: Settings, source: Source, schema: Schema) -> None:
    names = [level_name(label) for label in schema.classes or ()]
    has_positive = len(names) == 2 and not family_of(settings.loss).has_output_per_class
    if not has_positive or settings.pos_label is not None:
        return
    declared = [name for name in map(level_name, _declared_order(source)) if name in names]
    if declared == names[::-1]:
        warn(
            f"The positive class of {source.roles.describe('y')} is {quoted(names[1])}, the later "
            f"in sorted order, but its declared order ends in {quoted(names[0])}. Say which you "
            f"mean, as with pos_label={quoted(names[0])} (--positive)."
        )


def _declared_order(source: Source) -> Sequence[Any]:
    if "y" in source.roles.named:
        return source.table.level_order(source.roles.named["y"]) or ()
    dtype = getattr(source.vectors.get("y"), "dtype", None)
    # Arrow's plain text arrives as categories too, in the order of their first rows.
    return (
        list(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else ()
    )
