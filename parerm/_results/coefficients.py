"""The labelled table of coefficients, and their covariance."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from parerm._results.caveats import thin_coefficients
from parerm._results.fitted import Fitted
from parerm._sandwich import unit_rows
from parerm._typing import Array


@dataclass(frozen=True)
class TableTerms:
    """The coefficients as the table lists them. Multinomial: differences from the first class."""

    labels: pd.Index[Any]
    coef: Array
    root: Array | None
    aliased: Array
    separated: Array
    undetermined: Array
    thin: Array
    df: Array | None
    is_covered: Array  # by the covariance

    @classmethod
    def of(cls, fitted: Fitted) -> TableTerms:
        estimates, q, first = fitted.estimates, fitted.n_outputs, int(not fitted.fit_intercept)
        terms = fitted.schema.terms[first:]

        def arrange(values: Array) -> Array:
            if q == 1:
                return values[first:]
            by_class = values.reshape(len(values) // q, q, *values.shape[1:])[first:].swapaxes(0, 1)
            later = by_class[1:] if values.dtype == bool else by_class[1:] - by_class[0]
            return later.reshape((q - 1) * len(terms), *values.shape[1:])

        labels: pd.Index[Any] = pd.Index(terms, name="term")
        if q > 1:
            assert fitted.schema.classes is not None
            later_classes = list(fitted.schema.classes[1:])
            labels = pd.MultiIndex.from_product([later_classes, terms], names=["class", "term"])
        root = None if estimates.covariance_root is None else arrange(estimates.covariance_root)
        masks = (estimates.aliased, estimates.undetermined, thin_coefficients(fitted))
        aliased, undetermined, thin = map(arrange, masks)
        df = (
            None if estimates.df is None else estimates.df.reshape(-1, q)[first:, q > 1 :].T.ravel()
        )
        has_error = estimates.has_error
        is_covered = np.ones(len(labels), dtype=bool) if has_error is None else arrange(has_error)
        coef, separated = arrange(estimates.coef), undetermined & ~aliased
        undetermined = undetermined | ~is_covered
        return cls(labels, coef, root, aliased, separated, undetermined, thin, df, is_covered)

    @property
    def marks(self) -> list[str]:
        """What is printed in place of each estimate that is none."""
        return [
            "aliased" if a else "separated" * s
            for a, s in zip(self.aliased, self.separated.tolist(), strict=True)
        ]


def critical_value(level: float, df: Array | float | None = None) -> Any:
    """Of Student's t, or without degrees of freedom of the normal distribution."""
    if isinstance(level, bool) or not isinstance(level, Real):
        raise TypeError(f"level must be a number, not {type(level).__name__}.")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but it is {level}.")
    tail = (1.0 - level) / 2.0
    return float(-special.ndtri(tail)) if df is None else -special.stdtrit(df, tail)


def coefficient_table(fitted: Fitted, level: float, exponentiate: bool) -> pd.DataFrame:
    listed = TableTerms.of(fitted)
    estimate = np.where(listed.aliased, np.nan, listed.coef)
    std_error = np.full(len(estimate), np.nan)
    if listed.root is not None:
        std_error = np.where(listed.undetermined, np.nan, unit_rows(listed.root)[1])
    df = None if listed.df is None else np.where(listed.undetermined, np.nan, listed.df)
    return estimate_table(estimate, std_error, df, level, listed.labels, exponentiate=exponentiate)


def estimate_table(
    estimate: Array,
    std_error: Array,
    df: Array | None,
    level: float,
    labels: pd.Index[Any],
    *,
    exponentiate: bool = False,
) -> pd.DataFrame:
    critical = critical_value(level, df)
    lower, upper = estimate - critical * std_error, estimate + critical * std_error
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        z = estimate / std_error
        if exponentiate:
            estimate, lower, upper = np.exp([estimate, lower, upper])
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "z": z,
        "p_value": 2.0
        * (special.ndtr(-np.abs(z)) if df is None else special.stdtr(df, -np.abs(z))),
        "ci_lower": lower,
        "ci_upper": upper,
    }
    if df is not None:
        columns["df"] = df
    return pd.DataFrame(columns, index=labels)


def covariance_table(fitted: Fitted) -> pd.DataFrame:
    listed = TableTerms.of(fitted)
    assert listed.root is not None
    own = slice(None) if listed.is_covered.all() else listed.is_covered
    root, undetermined, labels = listed.root[own], listed.undetermined[own], listed.labels[own]
    covariance = root @ root.T
    covariance[undetermined] = covariance[:, undetermined] = np.nan
    return pd.DataFrame(covariance, index=labels, columns=labels)
