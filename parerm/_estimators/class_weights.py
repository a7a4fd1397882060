"""Frequency and class weights, from the settings."""

import numpy as np

from parerm._data.schema import Schema
from parerm._engine.shards import Engine
from parerm._estimators.settings import Settings
from parerm._shard.weighting import Weighting, class_totals
from parerm._text import listed


def choose_weighting(settings: Settings, engine: Engine | None, schema: Schema) -> Weighting | None:
    """The view that the solvers take of each shard, or None if they take it as it is."""
    given = settings.class_weight
    if given is None or schema.classes is None:
        return Weighting(is_frequency=True) if settings.is_frequency else None
    if given == "balanced":
        assert engine is not None
        totals = engine.total("weighing classes", class_totals, len(schema.classes))
        by_class = np.divide(totals.mean(), totals, out=np.zeros_like(totals), where=totals > 0)
        return Weighting(settings.is_frequency, by_class)
    unknown = [label for label in given if label not in schema.classes]
    # A fold may lack a class, so a spare label is suspect only while some class has no weight.
    if unknown and any(label not in given for label in schema.classes):
        raise ValueError(
            f"class_weight names {listed(map(repr, unknown))}, but the classes are "
            f"{listed(map(repr, schema.classes))}."
        )
    return Weighting(settings.is_frequency, np.array([given.get(c, 1.0) for c in schema.classes]))
