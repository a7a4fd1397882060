"""Short digests of a few rows of a fit, and the search for them among new rows.

A witness is the digest of one row, or of as many consecutive rows as seldom recur by chance. It has
fewer bits than those rows have information, so they cannot be found by trying all possible ones.
Values are compared as parsed, to about three digits, so it does not matter how they were stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Labels, level_name
from parerm._data.batch import Batch
from parerm._packed import taken
from parerm._sharing import once
from parerm._typing import Array

# Of a digest's bits, the first ``feature_bits`` are of the features alone. ``decimals`` is the most
# that the numbers around it have, up to as many as can change a digest.
_FACTS = ("length", "width", "feature_bits", "decimals")
WITNESS = np.dtype([*((name, "u1") for name in _FACTS), ("digest", "<u4")])
_MOST_DECIMALS = 5
_NARROWEST, _WIDEST, _SPARE_BITS, _TARGET_BITS = 10, 32, 4, 4
BITS_OF_A_RARE_TARGET = 6
_LENGTHS = (1, 2, 4, 8, 16)
_OF_A_PIECE, _MOST = 64, 512
_PROBED_ROWS, _PROBED_COLUMNS = 256, 40
_DROPPED_BITS = 12  # of the 23 in a float32's fraction
_BLOCK_CELLS = 100_000
_FEW_LABELS = 200


def unpacked(witnesses: bytes) -> Array:
    return np.frombuffer(witnesses, WITNESS)


def joined(first: bytes, second: bytes) -> bytes:
    """Those with the lowest digests, which are a fair sample whatever the order of the pieces."""
    both = unpacked(first + second)
    return both[np.unique(both["digest"], return_index=True)[1][:_MOST]].tobytes()


def count_witnesses(witnesses: bytes) -> float:
    """Of each length."""
    lengths = unpacked(witnesses)["length"]
    return len(lengths) / max(len(set(lengths.tolist())), 1)


def witnesses_of(batch: Batch) -> bytes:
    if len(batch) < 2:
        return b""
    probe = batch.take(slice(None, None, -(-len(batch) // _PROBED_ROWS)))
    numbers, columns = _some_columns(probe.numbers), (batch.numbers, batch.factors)
    of_features = once(
        ("bits", len(batch)), columns, lambda: _bits(numbers, [*probe.factors.values()])
    )
    (of_target,) = _bits(numbers[:, :0], [probe.vectors["y"]])
    decimals = max(_decimals(v) for v in (numbers, probe.vectors["y"]) if isinstance(v, np.ndarray))
    is_rare = of_target >= BITS_OF_A_RARE_TARGET
    bits = sum(of_features) + (of_target if is_rare else 0.0)
    longest = next((n for n in _LENGTHS if n * bits >= _WIDEST + _SPARE_BITS), _LENGTHS[-1])
    found = b""
    # Single rows have less information, but are still found once the rows are sorted anew.
    for length in {1, longest}:
        width = min(int(length * bits - _SPARE_BITS) // 2 * 2, _WIDEST)
        if width >= _NARROWEST and length <= len(batch):
            kind = length, width, 0 if is_rare else width - _TARGET_BITS
            digests = _of_runs(_keys(batch.take(_chosen_runs(batch, length))), *kind)[::length]
            found += np.array([(*kind, decimals, d) for d in digests.tolist()], WITNESS).tobytes()
    return joined(found, b"")


def _chosen_runs(batch: Batch, length: int) -> Array:
    last = len(batch) - length
    starts = np.linspace(0, last, min(last + 1, _OF_A_PIECE)).astype(np.intp)
    if last > _PROBED_ROWS:
        # Half move on to the next other target, so that a rare class has witnesses too.
        ahead = np.minimum(starts[::2, None] + np.arange(_PROBED_ROWS), last)
        targets = getattr(batch.vectors["y"], "codes", batch.vectors["y"])[ahead]
        starts[::2] += (targets != targets[:, :1]).argmax(axis=1)
    runs = starts[:, None] + np.arange(length)
    if (weights := batch.vectors.get("sample_weight")) is not None:
        runs = runs[weights[runs].all(axis=1)]
    return np.ravel(runs)


def sightings(batch: Batch, sought: bytes) -> Array:
    """For each witness: how often its rows occur, how often their features do, and its chance.

    The chance that other rows would match is estimated by how many of these match each other.
    """
    witnesses = unpacked(sought)
    found, keys = np.zeros((3, len(witnesses))), _keys(batch)
    kinds = witnesses[["length", "width", "feature_bits"]]
    for kind in (kind for kind in np.unique(kinds) if kind["length"] <= len(batch)):
        own, (length, width, feature_bits) = kinds == kind, kind.tolist()
        digests = np.sort(_of_runs(keys, length, width, feature_bits))
        for k, n_bits in enumerate((width, feature_bits or width)):
            runs, wanted = (d >> _WIDEST - n_bits for d in (digests, witnesses["digest"][own]))
            found[k, own] = runs.searchsorted(wanted, "right") - runs.searchsorted(wanted)
        found[2, own] = 2 * np.count_nonzero(runs[1:] == runs[:-1]) / len(runs)
    return found


def _some_columns(numbers: Any) -> Array:
    if isinstance(numbers, np.ndarray):
        return numbers[:, :_PROBED_COLUMNS]
    columns, counts = np.unique(numbers.indices, return_counts=True)
    return np.asarray(numbers[:, columns[np.argsort(-counts)[:_PROBED_COLUMNS]]].toarray())


def _decimals(values: Array) -> int:
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = 10.0 ** np.arange(_MOST_DECIMALS)[:, None] * values[:16].ravel()
        is_whole = np.abs(scaled - scaled.round()) <= 1e-7 * np.abs(scaled)
    return int(np.count_nonzero(~is_whole.all(axis=1)))


def is_coarser(witnesses: bytes, earlier: bytes) -> bool:
    """Whether these rows have fewer decimals, so that they may be the earlier ones, rounded."""
    own, theirs = (unpacked(w)["decimals"].max(initial=0) for w in (witnesses, earlier))
    return bool(witnesses and own < theirs)


def _bits(numbers: Array, others: list[Any]) -> list[float]:
    """The information in a value of each column, from how often two values agree."""
    values = np.vstack([_rounded(numbers).T, *map(_digests, others)])
    values.sort(axis=1)
    # Each value agrees with those between it and the first of its kind.
    positions = np.arange(1, len(numbers))
    firsts = np.maximum.accumulate((values[:, 1:] != values[:, :-1]) * positions, axis=1)
    bits: list[float] = np.log2(positions.sum() / (positions - firsts).sum(axis=1).clip(1)).tolist()
    return bits


def _keys(batch: Batch) -> tuple[Array, Array]:
    """For each row a number that stands for all its values, and one for its features."""
    numbers: Any = batch.numbers
    if isinstance(numbers, np.ndarray):
        keys, size = np.empty(len(batch), np.uint64), _BLOCK_CELLS // (numbers.shape[1] + 1) + 1
        weights = _weights(np.arange(numbers.shape[1]))
        for start in range(0, len(batch), size):
            keys[start : start + size] = _rounded(numbers[start : start + size]) @ weights
    else:
        totals = np.zeros(len(numbers.data) + 1, np.uint64)
        np.cumsum(_rounded(numbers.data) * _weights(numbers.indices), out=totals[1:])
        keys = np.diff(totals[numbers.indptr])
    for labels in batch.factors.values():
        keys = _mixed(keys) + _digests(labels)
    return _mixed(keys) + _digests(batch.vectors["y"]), keys


def _of_runs(keys: tuple[Array, Array], length: int, width: int, feature_bits: int) -> Array:
    """The digest of the run that starts at each row, in the highest of 32 bits."""
    digests = []
    for own, start, stop in zip(keys, (feature_bits, 0), (width, feature_bits), strict=True):
        runs = _mixed(own)
        for half in (n for n in _LENGTHS if n < length):
            runs = _mixed(3 * runs[:-half] + runs[half:])
        digests.append(runs.astype(np.uint32) & 2 ** (_WIDEST - start) - 2 ** (_WIDEST - stop))
    return np.asarray(digests[0] | digests[1])


def _digests(column: Any) -> Array:
    if not isinstance(column, Labels):
        return _rounded(column)
    if len(column.values) <= _FEW_LABELS and all(type(label) is str for label in column.values):
        return np.asarray(_remembered(tuple(column.values))[column.codes])
    codes, used = pd.factorize(column.codes)
    return np.asarray(_of_labels(taken(column.values, used))[codes])


def _of_labels(labels: Sequence[Any]) -> Array:
    names = np.array([ascii(level_name(label)) for label in labels], dtype=object)
    return np.asarray(pd.util.hash_array(names, categorize=False))


# Most pieces have the same few levels.
_remembered = lru_cache(maxsize=64)(_of_labels)


def _rounded(values: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        bits = (values.astype(np.float32) + np.float32(0)).view(np.uint32)  # 0 loses its sign
    return np.asarray((bits + (1 << _DROPPED_BITS - 1) >> _DROPPED_BITS).astype(np.uint64))


def _weights(columns: Array) -> Array:
    return _mixed(columns.astype(np.uint64) + 1)


def _mixed(keys: Array) -> Array:
    """A hash of each. Saved models hold the results, so it must never change."""
    for _ in range(2):
        keys = (keys ^ keys >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(keys ^ keys >> np.uint64(31))
