"""The fitted effects, and what they add to the predictions of new rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from parerm._absorb.levels import Levels, Naming, Spec, coded, name_of, role_of
from parerm._columns import MISSING, as_written, level_names
from parerm._data.batch import Batch
from parerm._text import listed, quoted
from parerm._typing import Array


@dataclass(frozen=True, kw_only=True)
class FactorEffects:
    """One absorbed factor, with its levels in the order of their keys.

    Attributes
    ----------
    values : NaN for a level whose rows were all dropped
    probe : its part of the model's one probe for undetermined predictions, or None for zeros
    limits : -1 or 1 for a level that was dropped because its effect is infinite, and else 0
    uncorrected : the values before the slopes' bias was removed, if it was
    """

    spec: Spec
    levels: Levels
    values: Array
    probe: Array | None = None
    limits: Array | None = None
    uncorrected: Array | None = None
    naming: Naming = level_names

    @property
    def name(self) -> str:
        return name_of(self.spec)

    def as_series(self) -> pd.Series[Any]:
        is_fitted = ~np.isnan(self.values)
        columns = [column[is_fitted] for column in self.levels.columns]
        index: pd.Index[Any] = pd.Index(columns[0], name=self.name).infer_objects()
        if index.dtype == np.float64 and self.naming is level_names:
            index = pd.Index(as_written(index.to_numpy()), name=self.name)
        if len(columns) > 1:
            index = pd.MultiIndex.from_arrays(columns, names=self.spec)
        series = pd.Series(self.values[is_fitted], index=index, name=self.name)
        try:
            return series.sort_index()
        except TypeError:  # numbers beside text
            return series.iloc[np.argsort(index.map(str).to_numpy())]

    def at(self, keys: Array, by_level: Array) -> tuple[Array, Array]:
        """Each key's entry of ``by_level`` or else NaN, and a mask of the keys of no level."""
        positions = np.searchsorted(self.levels.keys, keys).clip(max=len(self.levels) - 1)
        is_unseen = self.levels.keys[positions] != keys
        return np.where(is_unseen, np.nan, by_level[positions]), is_unseen

    def of_rows(self, batch: Batch, by_level: Array, *, allow_unseen: bool) -> Array:
        """Each row's entry of ``by_level``. Where allowed, that of an unknown level is 0."""
        codes, own = coded([batch.vectors[role_of(column)] for column in self.spec], self.naming)
        found, is_unseen = self.at(own.keys, by_level)
        if is_unseen.any():
            # A missing level that no row of the fit had has no effect.
            is_missing = np.any([c == MISSING for c in own.columns if c.dtype == object], axis=0)
            found[is_unseen & is_missing] = 0.0
            is_unseen &= ~is_missing
        if is_unseen.any() and not allow_unseen:
            raise ValueError(
                f"The absorbed factor {quoted(self.name)} has levels that the fit did not see: "
                f"{listed(own.take(np.flatnonzero(is_unseen)).names())}. Pass "
                'handle_unknown="baseline" (--handle-unknown baseline) to give them no effect.'
            )
        if allow_unseen:
            found[np.isnan(found)] = 0.0
        return np.asarray(found.take(codes))


@dataclass(frozen=True, kw_only=True)
class Effects:
    """All absorbed factors.

    Attributes
    ----------
    n_diverging : by factor, the levels whose effects have no finite estimate
    trials : the binary outcomes that a binomial fit rests on
    uncorrected : the coefficients before their bias was removed, if it was
    """

    factors: tuple[FactorEffects, ...]
    n_diverging: Mapping[str, int]
    trials: float | None = None
    uncorrected: Array | None = None

    def beside(self, coef: Array, plain: Effects) -> Effects:
        """With the coefficients and effects of the fit without a correction."""
        pairs = zip(self.factors, plain.factors, strict=True)
        factors = tuple(replace(own, uncorrected=other.values) for own, other in pairs)
        return replace(self, factors=factors, uncorrected=coef)

    @property
    def plain(self) -> Effects:
        """Those of the fit without a correction."""
        factors = (
            f if f.uncorrected is None else replace(f, values=f.uncorrected) for f in self.factors
        )
        return replace(self, factors=tuple(factors), uncorrected=None)

    @property
    def has_dropped_levels(self) -> bool:
        return any(np.isnan(factor.values).any() for factor in self.factors)

    def of_rows(self, batch: Batch, *, allow_unseen: bool) -> Array:
        parts = [f.of_rows(batch, f.values, allow_unseen=allow_unseen) for f in self.factors]
        return np.asarray(np.sum(parts, axis=0))

    @property
    def n_levels(self) -> int:
        return sum(len(factor.levels) for factor in self.factors)

    def positions(self, batch: Batch) -> Array:
        """A row for each factor: each row's level among all, or -1 if that has no effect."""
        found, start = [], 0
        for factor in self.factors:
            numbers = np.where(
                np.isnan(factor.values), 0, start + 1 + np.arange(len(factor.values))
            )
            found.append(factor.of_rows(batch, numbers, allow_unseen=True).astype(np.intp) - 1)
            start += len(factor.levels)
        return np.array(found)

    def limits(self, batch: Batch) -> Array:
        """-1 or 1 for a row whose predictor is infinite by all its levels without an effect."""
        signs, n_lacking = np.zeros(len(batch)), (self.positions(batch) < 0).sum(axis=0)
        for factor in self.factors:
            if factor.limits is not None:
                signs += factor.of_rows(batch, factor.limits, allow_unseen=True)
        return np.where(np.abs(signs) == n_lacking, np.sign(signs), 0.0)

    def probed(self, batch: Batch) -> Array:
        total = np.zeros(len(batch))
        for factor in self.factors:
            if factor.probe is not None:
                total += factor.of_rows(batch, factor.probe, allow_unseen=True)
        return total
