"""Absorbed effects to the file's records, and back. Levels are stored by label, never by key."""

from typing import Any

import numpy as np

from parerm._absorb.effects import Effects, FactorEffects
from parerm._absorb.level_keys import Levels, as_labels
from parerm._columns import level_name
from parerm._storage import records
from parerm._storage.records import require
from parerm._storage.values import read_value, write_value
from parerm._typing import Array


def write_effects(effects: Effects) -> records.Absorbed:
    factors = [
        records.AbsorbedFactor(
            columns=factor.spec,
            levels=[_write_labels(column) for column in factor.levels.columns],
            effects=factor.values.astype("<f8").tobytes(),
            probe=None if factor.probe is None else factor.probe.astype("<f8").tobytes(),
        )
        for factor in effects.factors
    ]
    return records.Absorbed(factors, dict(effects.n_diverging), effects.trials)


def _write_labels(labels: Array) -> bytes | list[Any]:
    if labels.dtype == np.int64:
        return labels.astype("<i8").tobytes()
    return [label if type(label) is str else _write_label(label) for label in labels.tolist()]


def _write_label(label: Any) -> Any:
    """A level is known by its name, which will do for a label that would not come back the same."""
    try:
        written = write_value(label, "a level")
    except TypeError:
        return level_name(label)
    is_same = level_name(read_value(written, "a level")) == level_name(label)
    return written if is_same else level_name(label)


def read_effects(record: records.Absorbed) -> Effects:
    factors = [_read_factor(f, f"absorbed.factors[{k}]") for k, f in enumerate(record.factors)]
    is_distinct = len({factor.name for factor in factors}) == len(factors)
    require(is_distinct, "absorbed.factors", "free of repeats")
    return Effects(factors=tuple(factors), n_diverging=record.diverging, trials=record.trials)


def _read_factor(record: records.AbsorbedFactor, place: str) -> FactorEffects:
    size = len(record.effects) // 8

    def numbers(stored: bytes, key: str, dtype: str = "<f8") -> Array:
        require(size and len(stored) == 8 * size, f"{place}.{key}", "a number for each level")
        return np.frombuffer(stored, dtype).astype(dtype[1:])

    def labels(stored: bytes | list[Any]) -> Array:
        if isinstance(stored, bytes):
            return numbers(stored, "levels", "<i8")
        values = read_value(stored, f"{place}.levels")
        are_labels = not any(value is None or isinstance(value, list | dict) for value in values)
        require(are_labels and len(values) == size, f"{place}.levels", "a label for each level")
        return as_labels(values)

    values = numbers(record.effects, "effects")
    probe = None if record.probe is None else numbers(record.probe, "probe")
    require(not np.isinf(values).any(), f"{place}.effects", "finite, or NaN for a dropped level")
    require(probe is None or np.isfinite(probe).all(), f"{place}.probe", "finite")
    require(len(record.levels) == len(record.columns), f"{place}.levels", "a list for each column")
    levels = Levels.of([labels(stored) for stored in record.levels])
    order = np.argsort(levels.keys, kind="stable")
    levels = levels.take(order)
    require((levels.keys[1:] != levels.keys[:-1]).all(), f"{place}.levels", "free of repeats")
    return FactorEffects(
        spec=record.columns,
        levels=levels,
        values=values[order],
        probe=None if probe is None else probe[order],
    )
