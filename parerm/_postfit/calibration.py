"""Observed against predicted means, by quantile or by a column, from one read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from parerm._checks import whole_number
from parerm._columns import Labels
from parerm._data.batch import Batch, clean
from parerm._data.chunks import Chunk
from parerm._data.source import GROUP_ROLE, Roles, Source
from parerm._engine.tasks import Task
from parerm._postfit.grouped import (
    NO_ROWS,
    Grouped,
    check_size,
    group_names,
    group_roles,
    groups_of,
    index_of,
    open_rows,
    sweep,
    whole_if_all_are,
)
from parerm._postfit.prediction import Predictor, interval_of_mean
from parerm._postfit.residuals import observed
from parerm._reporting.drawing import draw_calibration, render
from parerm._reporting.formatting import as_text
from parerm._results.coefficients import critical_value
from parerm._shard.sums import Several, Sums
from parerm._typing import Array
from parerm.losses._family import family_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CELLS = 2**14
_MOST_BINS = 1000
_BLOCK_ROWS = 131_072
# Equal rows may get predictions that differ in their last bits, by their place in a block.
_NOISY_BITS = 10
_N_SUMS = 7


@dataclass(frozen=True)
class ValueCells:
    """Cells in rising order, each with its least and greatest value, and a row of sums."""

    keys: Array
    n_dropped_bits: int
    lowest: Array
    highest: Array
    sums: Array

    @classmethod
    def of(cls, values: Array, sums: Array, noisy_bits: int = 0) -> ValueCells:
        """``noisy_bits`` are rounded away, so that rounding errors do not break ties."""
        return cls(_keys(values, noisy_bits), noisy_bits, values, values, sums)._merged()

    @classmethod
    def of_probabilities(cls, values: Array, sums: Array, noisy_bits: int) -> ValueCells:
        """Keyed by the odds, since floats are far coarser near 1 than near 0."""
        rounded = (_keys(values, noisy_bits) << noisy_bits).view(np.float64)
        with np.errstate(divide="ignore"):
            odds = rounded / (1.0 - rounded)
        return cls(_keys(odds, 0), 0, values, values, sums)._merged()

    def __add__(self, other: ValueCells) -> ValueCells:
        both, n_bits = (self, other), max(self.n_dropped_bits, other.n_dropped_bits)
        return ValueCells(
            np.concatenate([h.keys >> (n_bits - h.n_dropped_bits) for h in both]),
            n_bits,
            np.concatenate([h.lowest for h in both]),
            np.concatenate([h.highest for h in both]),
            np.concatenate([h.sums for h in both]),
        )._merged()

    def __sizeof__(self) -> int:
        return self.sums.nbytes + 3 * self.keys.nbytes

    def _merged(self) -> ValueCells:
        if not len(self.keys):
            return self
        order = np.argsort(self.keys)
        keys, n_bits = self.keys[order], 0
        # Neighbours share a cell once their highest differing bit is dropped.
        differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
        if len(differences) >= MOST_CELLS:
            n_bits = int(np.partition(differences, -MOST_CELLS)[-MOST_CELLS]).bit_length()
        ordered = ValueCells(
            keys >> n_bits,
            self.n_dropped_bits + n_bits,
            self.lowest[order],
            self.highest[order],
            self.sums[order],
        )
        return ordered._runs(ordered.keys)

    def _runs(self, labels: Array) -> ValueCells:
        """With each run of equal labels as one cell."""
        starts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
        return ValueCells(
            labels[starts],
            self.n_dropped_bits,
            np.minimum.reduceat(self.lowest, starts),
            np.maximum.reduceat(self.highest, starts),
            np.add.reduceat(self.sums, starts),
        )

    def quantile_bins(self, weights: Array, n_bins: int) -> ValueCells:
        """Bins of nearly equal weight. A cell goes whole to the bin that its middle is in."""
        middles = (np.cumsum(weights) - weights / 2) / weights.sum()
        # The margin keeps a middle that lies on an edge from depending on the order of sums.
        return self._runs(np.minimum(np.floor(n_bins * middles + 1e-9), n_bins - 1))


def _keys(values: Array, n_bits: int) -> Array:
    """Integers in the order of the values, with their last bits rounded away."""
    bits = np.abs(values).view(np.int64)
    return np.asarray((np.where(values < 0, -bits, bits) + (1 << n_bits) // 2) >> n_bits)


@dataclass(frozen=True, repr=False, eq=False)
class Calibration:
    """The result of ``calibration``.

    Attributes
    ----------
    table : DataFrame
        By bin or group: ``n_rows``, the weighted means ``predicted`` and ``observed``, and
        ``ci_lower`` and ``ci_upper`` for the latter. A bin has its ``lowest`` and ``highest`` too.
    n_rows, n_dropped : int
        The rows used, and the incomplete ones.
    """

    table: pd.DataFrame
    n_rows: int
    n_dropped: int
    _level: float
    _quantity: str
    _by: str | None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw observed against predicted means, and save the figure to ``path`` if given."""
        return render(path, draw_calibration, self.table, self._quantity, self._by, self._level)

    def __repr__(self) -> str:
        return as_text(self.table)

    def _repr_html_(self) -> str:
        return f"<div class='tex2jax_ignore mathjax_ignore'>{self.table.to_html()}</div>"


@dataclass(frozen=True)
class _Totals(Sums):
    by_class: Several  # of a ValueCells or a Grouped
    n_dropped: int
    n_undetermined: int
    n_without_effect: int


def calibrate(
    predictor: Predictor, X: Any, rows: Mapping[str, Any], by: Any, n_bins: int, level: float
) -> Calibration:
    if whole_number("n_bins", n_bins, 1) > _MOST_BINS:
        raise ValueError(f"n_bins may be {_MOST_BINS:,} at most, but it is {n_bins:,}.")
    if family_of(predictor.fitted.loss).name == "quantile":
        raise ValueError(
            "A calibration compares means, and this model predicts a quantile. To check it, see "
            "what share of the residuals is at most 0, in each group of rows."
        )
    critical_value(level)  # refuses a bad level before the rows are read
    fitted, source = predictor.fitted, open_rows(predictor, X, rows, by)
    is_ranked = not group_roles(source) or _is_by_number(source, predictor)
    total: _Totals = sweep(source, Task(_sum_chunk, source.roles, predictor, is_ranked))
    classes = [(c,) for c in fitted.schema.classes or ()] if fitted.n_means > 1 else [()]
    first = ["class"] if fitted.n_means > 1 else []
    names, labels, tables = group_names(source, [*first, "bin"]), [], []
    by_name = ", ".join(names) or None
    for label, cells in zip(classes, total.by_class.items, strict=True):
        ends = {}
        if not is_ranked:
            groups, sums = cells.in_order(source, predictor)
        elif not len(cells.keys):
            raise ValueError(NO_ROWS)
        elif by_name is not None and _has_few_values(cells, n_bins):
            groups, sums = [(v,) for v in whole_if_all_are(cells.lowest.tolist())], cells.sums
        else:
            bins = cells.quantile_bins(cells.sums[:, 1], n_bins)
            groups, sums, names = [(k + 1,) for k in range(len(bins.keys))], bins.sums, ["bin"]
            ends = {"lowest": bins.lowest, "highest": bins.highest}
        labels += [(*label, *group) for group in groups]
        tables.append(pd.DataFrame(ends | _figures(sums, predictor, level)))
    predictor.warn_of_undetermined(total.n_undetermined)
    predictor.warn_of_left_out("The calibration", total.n_without_effect)
    table = pd.concat(tables).set_axis(index_of(labels, [*first, *names]))
    quantity = "mean" if fitted.schema.classes is None else "probability"
    n_rows = int(tables[0]["n_rows"].sum())
    return Calibration(table, n_rows, total.n_dropped, level, quantity, by_name)


def _is_by_number(source: Source, predictor: Predictor) -> bool:
    if len(group_roles(source)) > 1:
        return False
    if (column := source.roles.named.get(GROUP_ROLE)) is None:
        return source.vectors[GROUP_ROLE].dtype.kind in "fiu"
    return source.table.kind(column) == "number" and column not in predictor.fitted.schema.factors


def _has_few_values(cells: ValueCells, n_bins: int) -> bool:
    """Whole numbers may be codes, such as months, which bins would mix up."""
    are_whole = bool((cells.lowest == np.rint(cells.lowest)).all())
    return not cells.n_dropped_bits and (are_whole or len(cells.keys) <= n_bins)


def _sum_chunk(chunk: Chunk, roles: Roles, predictor: Predictor, is_ranked: bool) -> _Totals:
    whole = clean(chunk, roles)
    total = replace(_sum_block(whole, 0, predictor, is_ranked), n_dropped=whole.n_dropped)
    for start in range(_BLOCK_ROWS, len(whole), _BLOCK_ROWS):
        total += _sum_block(whole, start, predictor, is_ranked)
    return total


def _sum_block(whole: Batch, start: int, predictor: Predictor, is_ranked: bool) -> _Totals:
    batch = whole.take(slice(start, start + _BLOCK_ROWS))
    batch = batch.take(batch.weighted_rows)
    if (is_left_out := predictor.has_no_prediction(batch)).any():
        batch = batch.take(np.flatnonzero(~is_left_out))
    fitted, shape = predictor.fitted, (len(batch), predictor.fitted.n_means)
    with np.errstate(over="ignore"):
        predicted = fitted.loss.mean(predictor.predict(batch)).reshape(shape)
    if not np.isfinite(predicted).all():
        raise ValueError("The predicted mean overflows on some rows. Look for extreme values in X.")
    weights = batch.vectors.get("sample_weight", np.ones(len(batch)))
    squares = weights if fitted.is_frequency else np.square(weights)
    codes, groups = (np.empty(0), {}) if is_ranked else groups_of(batch)
    check_size(len(groups), _N_SUMS * fitted.n_means)
    family = family_of(fitted.loss)
    is_chance = fitted.n_means > 1 or (family.is_built_in and family.name == "binomial")
    cells_of = ValueCells.of_probabilities if is_chance else ValueCells.of
    by_class: list[Any] = []
    for mean, y in zip(predicted.T, observed(predictor, batch).reshape(shape).T, strict=True):
        gap = y - mean
        columns = [np.ones(len(y)), weights, weights * mean, weights * y]
        columns += [squares, squares * gap, squares * gap * gap]
        if not is_ranked:
            sums = np.column_stack([np.bincount(codes, c, len(groups)) for c in columns])
            by_class.append(Grouped(groups, sums, 0))
        elif GROUP_ROLE in batch.vectors:
            values = _as_floats(batch.vectors[GROUP_ROLE])
            by_class.append(ValueCells.of(values, np.column_stack(columns)))
        else:
            by_class.append(cells_of(mean, np.column_stack(columns), _NOISY_BITS))
    n_undetermined = int(predictor.undetermined(batch).sum())
    return _Totals(Several(by_class), 0, n_undetermined, int(is_left_out.sum()))


def _as_floats(column: Array | Labels) -> Array:
    values = np.array(column.values).take(column.codes) if isinstance(column, Labels) else column
    if (
        values.dtype.kind in "iu"
        and max(int(values.max(initial=0)), -int(values.min(initial=0))) > 2**53
    ):
        raise ValueError("by holds integers too large to tell apart as floats. Make them text.")
    return values.astype(np.float64)


def _figures(sums: Array, predictor: Predictor, level: float) -> dict[str, Array]:
    n_rows, weight, predicted, actual, squares, gaps, squared_gaps = sums.T
    predicted, actual, effective = predicted / weight, actual / weight, weight**2 / squares
    loss, family = predictor.fitted.loss, family_of(predictor.fitted.loss)
    if predictor.fitted.schema.classes is not None:
        lower, upper = _wilson(actual, effective, level)
    else:
        bias, df = actual - predicted, np.where(effective > 1 + 1e-9, effective - 1, np.nan)
        spread = np.maximum(squared_gaps - 2 * bias * gaps + bias**2 * squares, 0.0)
        margin = critical_value(level, df) * np.sqrt(spread * effective / df) / weight
        lower, upper = interval_of_mean(loss, actual, margin)
        # A bin without events has no spread, so its interval takes the family's variance.
        if family.takes_labels:
            is_pure = (actual <= 0) | (actual >= 1)
            trials = np.maximum(weight, effective)[is_pure]
            lower[is_pure], upper[is_pure] = _wilson(actual[is_pure], trials, level)
        elif family.is_count:
            most = -np.log((1 - level) / 2) / np.minimum(weight, effective)
            lower, upper = np.where(actual > 0, lower, 0.0), np.where(actual > 0, upper, most)
    figures = {"predicted": predicted, "observed": actual, "ci_lower": lower, "ci_upper": upper}
    return {"n_rows": n_rows.astype(np.int64), **figures}


def _wilson(share: Array, trials: Array, level: float) -> tuple[Array, Array]:
    """Wilson's interval, which keeps a width where a bin has no events."""
    ratio = critical_value(level) ** 2 / trials
    centre = (share + ratio / 2) / (1 + ratio)
    margin = np.sqrt(ratio * np.abs(share * (1 - share)) + ratio**2 / 4) / (1 + ratio)
    return np.maximum(centre - margin, 0.0), np.minimum(centre + margin, 1.0)
