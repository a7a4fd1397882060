"""The labelled table of coefficients, and their covariance."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from parerm._results.caveats import is_unseen, thin_coefficients
from parerm._results.fitted import Fitted
from parerm._sandwich import net_errors, unit_rows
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
    unseen: Array | None
    withheld: Array  # the terms whose errors are not known, because of that
    loadings: Array | None
    negative: Array | None  # as ``Estimates.negative_root``
    aliases: Array | None  # of a ridge fit's unpenalised model, which chose no baselines
    at_bound: Array

    @classmethod
    def of(cls, fitted: Fitted, most: int | None = None) -> TableTerms:
        """All of them, or at most so many of the first."""
        estimates, q, first = fitted.estimates, fitted.n_outputs, int(not fitted.fit_intercept)
        schema, n_terms = fitted.schema, fitted.schema.n_terms
        stop = n_terms if most is None else min(first + most, n_terms)
        terms = schema.terms[first:] if most is None else schema.terms_at(np.arange(first, stop))

        def arrange(values: Array) -> Array:
            if q == 1:
                return values[first:stop]
            by_class = values.reshape(n_terms, q, *values.shape[1:])[first:stop].swapaxes(0, 1)
            later = by_class[1:] if values.dtype == bool else by_class[1:] - by_class[0]
            return later.reshape((q - 1) * len(terms), *values.shape[1:])[:most]

        labels: pd.Index[Any] = pd.Index(terms, name="term")
        if q > 1:
            assert schema.classes is not None
            levels = [list(schema.classes[1:]), terms]
            labels = pd.MultiIndex.from_product(levels, names=["class", "term"])[:most]
        root = None if estimates.covariance_root is None else arrange(estimates.covariance_root)
        aliased, undetermined = arrange(estimates.aliased), arrange(estimates.undetermined)
        thin = arrange(thin_coefficients(fitted))
        positions = np.arange(stop * q).reshape(-1, q)[first:, q > 1 :].T.ravel()[:most]
        df = None if estimates.df is None else estimates.df[positions]
        has_error = estimates.has_error
        is_covered = np.ones(len(labels), dtype=bool) if has_error is None else arrange(has_error)
        coef, separated = arrange(estimates.coef), undetermined & ~aliased
        at_bound = arrange(estimates.at_bound)
        undetermined = undetermined | ~is_covered | at_bound
        unseen = None if estimates.unseen is None else arrange(estimates.unseen)
        withheld = np.zeros(len(labels), dtype=bool)
        if root is not None and unseen is not None:
            withheld = is_unseen(unit_rows(root)[1], unseen) & ~undetermined
        negative = None if estimates.negative_root is None else arrange(estimates.negative_root)
        if root is not None and negative is not None:
            withheld |= np.isnan(net_errors(unit_rows(root)[1], negative)) & ~undetermined
        is_tested = fitted.unpenalised is not None and not fitted.alpha
        aliases = (
            arrange(estimates.aliases) if is_tested and estimates.aliases is not None else None
        )
        masks = (aliased, separated, undetermined, thin)
        return cls(
            labels,
            coef,
            root,
            *masks,
            df,
            is_covered,
            unseen,
            withheld,
            None if estimates.loadings is None else estimates.loadings[positions],
            negative,
            aliases,
            at_bound,
        )

    @property
    def std_error(self) -> Array:
        if self.root is None:
            return np.full(len(self.coef), np.nan)
        errors = unit_rows(self.root)[1]
        errors = errors if self.negative is None else net_errors(errors, self.negative)
        return np.where(self.undetermined | self.withheld, np.nan, errors)

    @property
    def marks(self) -> list[str]:
        """What is printed in place of each estimate that is none."""
        kinds = np.where(self.aliased, 2, self.separated)
        return list(np.array(["", "separated", "aliased"], dtype=object)[kinds].tolist())


def degrees_of_freedom(fitted: Fitted, contrasts: Array) -> Array | None:
    """For each of some mixtures of all the coefficients, given as rows."""
    estimates = fitted.estimates
    if estimates.df is None or estimates.covariance_root is None:
        return None
    is_involved = (contrasts != 0) & ~estimates.undetermined
    is_involved[:, : fitted.n_outputs] &= fitted.fit_intercept
    if not fitted.has_default_errors:
        return np.asarray(np.where(is_involved, estimates.df, estimates.df.max()).min(axis=1))
    sizes = np.abs(contrasts) * is_involved * unit_rows(estimates.covariance_root)[1]
    return mixed_df(sizes, estimates.df)


def mixed_df(sizes: Array, df: Array) -> Array:
    """Each term's part in the noise of an error follows its own error's size in the mixture."""
    noise, total = sizes @ df**-0.5, sizes.sum(axis=-1)
    ratios = np.square(total / np.where(noise > 0, noise, 1.0))
    return np.asarray(np.where(noise > 0, ratios, df.max()))


def critical_value(level: float, df: Array | float | None = None) -> Any:
    """Of Student's t, or without degrees of freedom of the normal distribution."""
    if isinstance(level, bool) or not isinstance(level, Real):
        raise TypeError(f"level must be a number, not {type(level).__name__}.")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but it is {level}.")
    tail = (1.0 - level) / 2.0
    return float(-special.ndtri(tail)) if df is None else -special.stdtrit(df, tail)


def tested_table(
    fitted: Fitted,
    level: float,
    exponentiate: bool,
    most: int | None = None,  # noqa: PT028
) -> pd.DataFrame:
    """The table that users get, or at most so many of its first rows."""
    table = _with_tests(fitted, level, exponentiate, most)
    if fitted.estimates.held is not None:
        table["at_bound"] = TableTerms.of(fitted, most).at_bound
    return table


def _with_tests(fitted: Fitted, level: float, exponentiate: bool, most: int | None) -> pd.DataFrame:
    """With a ridge fit's tests and intervals of its unpenalised coefficients."""
    table = coefficient_table(fitted, level, exponentiate, most)
    if fitted.unpenalised is None:
        return table
    if fitted.why_untested:
        return beside_unpenalised(table, table * np.nan)
    tested = coefficient_table(fitted.tested, level, exponentiate, most)
    listed = TableTerms.of(fitted.tested, most)
    is_unknown = listed.undetermined | listed.withheld
    if listed.aliases is not None:
        is_unknown = is_unknown | listed.aliases.any(axis=1)
    tested.loc[is_unknown] = np.nan
    return beside_unpenalised(table, tested)


def beside_unpenalised(table: pd.DataFrame, unpenalised: pd.DataFrame) -> pd.DataFrame:
    """The estimates and errors of one table, and then all the columns of the other."""
    names = {"estimate": "unpenalised", "std_error": "unpenalised_std_error"}
    both = pd.concat([table[list(names)], unpenalised.rename(columns=names)], axis=1)
    both.attrs = table.attrs
    return both


def coefficient_table(
    fitted: Fitted, level: float, exponentiate: bool, most: int | None = None
) -> pd.DataFrame:
    listed = TableTerms.of(fitted, most)
    estimate = np.where(listed.aliased, np.nan, listed.coef)
    std_error = listed.std_error
    df = (
        None
        if listed.df is None
        else np.where(listed.undetermined | listed.withheld, np.nan, listed.df)
    )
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
    root, undetermined, labels = (
        listed.root[own],
        (listed.undetermined | listed.withheld)[own],
        listed.labels[own],
    )
    covariance = root @ root.T
    if listed.negative is not None:
        covariance -= listed.negative[own] @ listed.negative[own].T
    covariance[undetermined] = covariance[:, undetermined] = np.nan
    return pd.DataFrame(covariance, index=labels, columns=labels)
