"""Tests of linear hypotheses, from the full covariance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, special

from parerm._covariance.cov_types import COV_TYPES
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import INTERCEPT, Schema
from parerm._formula.variables import columns_of
from parerm._postfit.overlap import Overlap
from parerm._reporting.formatting import format_number, format_p_value
from parerm._results.coefficients import TableTerms
from parerm._results.fitted import Fitted
from parerm._sandwich import unit_rows
from parerm._text import counted, listed, quoted
from parerm._typing import Array
from parerm._warnings import SeparationWarning, StandardErrorWarning, warn

# Of the greatest singular value of a correlation's root. A variance that is really 0 falls below
# the first, and so may those of powers of a year, which have no digits left below the second.
_SLIGHT, _LOST = 1e-6, 1e-13
_SINGULAR = (
    "The covariance of what is to be tested is singular: the contrasts contradict each other, or "
    "there are too few rows or clusters for this many, or the columns are all but collinear. Test "
    "fewer at once, or centre the columns."
)


@dataclass(frozen=True, repr=False)
class WaldTest:
    """The result of ``wald_test``.

    Attributes
    ----------
    statistic : float
        Chi-square on ``df`` degrees of freedom, if the hypothesis holds. With Student's t in the
        table, F on ``df`` and ``df_denominator``.
    df : int
    p_value : float
    estimate, std_error : ndarray of shape (n_contrasts,)
        Of each term or contrast that was tested.
    df_denominator : float or None
    terms : tuple
        The rows of ``coef_table`` that the test involves.
    """

    statistic: float
    df: int
    p_value: float
    estimate: Array
    std_error: Array
    df_denominator: float | None = None
    terms: tuple[Any, ...] = ()
    _hypothesis: str = ""

    def __repr__(self) -> str:
        name, df = "Chi-square", f"{self.df:,}"
        if self.df_denominator is not None:
            name, df = "F", f"{df} and {self.df_denominator:,.6g}"
        lines = [
            f"Wald test of {listed(self.terms)}",
            f"Hypothesis: {self._hypothesis}",
            f"{name + ':':<11} {format_number(self.statistic)} on {df} df",
            f"p-value:    {format_p_value(self.p_value)}",
        ]
        if len(self.estimate) == 1:
            estimate, error = map(format_number, (self.estimate[0], self.std_error[0]))
            lines.insert(2, f"Estimate:   {estimate} (standard error {error})")
        return "\n".join(lines)


def wald_test(fitted: Fitted, terms: Any, contrast: Any, value: Any) -> WaldTest:
    table = TableTerms.of(fitted)
    if terms is not None and contrast is not None:
        raise ValueError("Give terms or contrast, not both.")
    matrix = _selection(fitted, table, terms) if contrast is None else _contrasts(table, contrast)
    test, noun = (
        joint_test(fitted, table, matrix, value),
        "term" if contrast is None else "contrast",
    )
    subject = f"the {noun}" if len(matrix) == 1 else f"each of {counted(len(matrix), noun)}"
    target = f"{float(value):g}" if np.ndim(value) == 0 else "its given value"
    return replace(test, _hypothesis=f"{subject} equals {target}")


def joint_test(fitted: Fitted, table: TableTerms, matrix: Array, value: Any) -> WaldTest:
    assert table.root is not None
    if not (len(matrix) and np.isfinite(matrix).all() and matrix.any(axis=1).all()):
        raise ValueError("There is nothing to test: each contrast needs finite weights, not all 0.")
    used = np.asarray(matrix.any(axis=0))
    _require_covered(table, used)
    unusable = table.undetermined & used
    if unusable.any():
        raise ValueError(
            f"The terms {listed(table.labels[unusable])} are aliased or separated, and have no "
            "standard errors to test with. Leave them out of the test, or if a baseline is "
            "separated, fit with another (reference=)."
        )
    value = np.asarray(value, dtype=np.float64)
    if value.shape not in ((), (len(matrix),)) or not np.isfinite(value).all():
        raise ValueError(f"value must be one number, or {counted(len(matrix), 'number')}.")
    estimate, root = matrix @ table.coef, matrix[:, used] @ table.root[used]
    std_error = unit_rows(root)[1]
    if (thin := table.thin & used).any():
        warn(
            f"This test cannot be trusted: the errors of {listed(table.labels[thin])} rest on too "
            "few rows or clusters. Leave them out of the test. The summary has other remedies.",
            StandardErrorWarning,
        )
    rows = _distinct(matrix[:, used], value, Overlap(fitted).ties(used))
    statistic, df = chi_square((estimate - value)[rows], root[rows], is_penalised=fitted.alpha > 0)
    p_value, below = special.chdtrc(df, statistic), None
    if table.df is not None:
        statistic, below = as_f(fitted, statistic, df, float(table.df[used].min()))
        p_value = special.fdtrc(df, below, statistic)
    terms = tuple(table.labels[used])
    return WaldTest(statistic, df, float(p_value), estimate, std_error, below, terms)


def as_f(fitted: Fitted, statistic: float, df: int, fewest: float) -> tuple[float, float]:
    """F and its second degrees of freedom, from the fewest that a tested term has."""
    if not COV_TYPES[fitted.cov_type or ""].suits_few_clusters:
        return statistic / df, fewest
    # As Hotelling's T-squared: few clusters estimate a matrix worse than they do one variance.
    below = fewest - df + 1
    if below <= 0:
        raise ValueError(
            f"There are too few clusters to test {df} contrasts at once: one of the terms has "
            f"only {fewest:.1f} degrees of freedom. Test fewer at once."
        )
    return statistic / df * below / fewest, below


def _require_covered(table: TableTerms, tested: Array) -> None:
    if (lacking := tested & ~table.is_covered).any():
        raise ValueError(
            f"The terms {listed(table.labels[lacking])} have no standard errors in so wide a "
            "model. Name the terms to test, and fit with them in errors_for= (--errors-for)."
        )


def _distinct(matrix: Array, value: Array, ties: Array) -> Array:
    """The contrasts that do not follow from the others. Those that do must agree with them."""
    unit, sizes = unit_rows(matrix)
    if len(ties):
        basis = linalg.orth(unit_rows(ties)[0].T)
        unit = unit - unit @ basis @ basis.T
    triangle, order = linalg.qr(unit.T, mode="r", pivoting=True)
    rank = int((np.abs(triangle.diagonal()) > 1e-12).sum())
    if not rank:
        raise ValueError(_SINGULAR)
    weights = linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, rank:])
    targets = (value / sizes)[order]
    if (np.abs(targets[rank:] - targets[:rank] @ weights) > 1e-6 * np.abs(targets).max()).any():
        raise ValueError(_SINGULAR)
    return np.sort(order[:rank])


def chi_square(gap: Array, root: Array, *, is_penalised: bool) -> tuple[float, int]:
    """Of distinct contrasts, with its degrees of freedom."""
    unit, std_error = unit_rows(root)
    if not std_error.all():
        raise ValueError(_SINGULAR)
    scores = gap / std_error
    left, singular, _ = np.linalg.svd(unit, full_matrices=False)
    inside, is_firm = scores @ left, singular > _SLIGHT * singular[0]
    # Where there is no variance for want of rows or clusters, there is still an estimate.
    outside = np.linalg.norm(scores - left[:, is_firm] @ inside[is_firm])
    if outside > 1e-4 * (1 + np.linalg.norm(scores)):
        raise ValueError(_SINGULAR)
    is_kept = singular > _LOST * singular[0]
    if is_penalised:
        # The penalty ties the coefficients of collinear columns, which then repeat each other.
        if (is_kept & ~is_firm & (np.abs(inside) > 2 * singular)).any():
            warn(
                f"These columns are all but collinear, so the test has {is_firm.sum():,} degrees "
                f"of freedom and not {len(gap):,}, and may miss an effect. Centre them, or leave "
                "out any that the others add up to.",
                StandardErrorWarning,
            )
        is_kept = is_firm
    elif is_kept.sum() < len(gap):
        raise ValueError(_SINGULAR)
    return float(np.sum(np.square(inside[is_kept] / singular[is_kept]))), int(is_kept.sum())


def _selection(fitted: Fitted, table: TableTerms, terms: Any) -> Array:
    names = table.labels.get_level_values("term")
    if terms is None:
        rows = testable(table, names != INTERCEPT)
    else:
        is_one = np.isscalar(terms) or (isinstance(terms, tuple) and terms in table.labels)
        rows = [
            row for term in ([terms] if is_one else terms) for row in _rows(fitted, table, term)
        ]
    matrix = np.zeros((len(rows), len(names)))
    matrix[np.arange(len(rows)), rows] = 1.0
    return matrix


def _rows(fitted: Fitted, table: TableTerms, term: Any) -> list[int]:
    """The table's rows for a label, for a term in every class, or for all levels of a factor."""
    names = table.labels.get_level_values("term")
    if isinstance(term, tuple):
        return [_position(table, term)]
    if term in names:
        return testable(table, names == term) or list(np.flatnonzero(names == term))
    members = fitted.schema.members(term) or _made_from(fitted.schema, term)
    if not members:
        raise _unknown_term(table, term)
    return testable(table, names.isin(members))


def _made_from(schema: Schema, column: Any) -> list[str]:
    """The terms of the splines and transforms of a column, without their interactions."""
    if not isinstance(schema, FormulaSchema):
        return []
    names = (n for n, v in schema.plan.variables.items() if column in columns_of(v.inputs))
    return [schema.terms[j] for name in names for j in schema.groups.get(name, ())]


def testable(table: TableTerms, group: Array) -> list[int]:
    """A group's rows without the separated ones, unless that leaves none."""
    _require_covered(table, group)
    group, rest = group & ~table.aliased, group & ~table.undetermined
    if rest.any() and (left_out := group & ~rest).any():
        warn(
            f"The test leaves out {counted(int(left_out.sum()), 'separated term')}, without a "
            f"standard error: {listed(table.labels[left_out])}. It is of the other {rest.sum():,}.",
            SeparationWarning,
        )
    return list(np.flatnonzero(rest if rest.any() else group))


def _contrasts(table: TableTerms, contrast: Any) -> Array:
    if isinstance(contrast, pd.DataFrame):
        contrast = [row for _, row in contrast.iterrows()]
    elif isinstance(contrast, Mapping | pd.Series):
        contrast = [contrast]
    elif isinstance(contrast, str):
        raise TypeError('contrast must be weights, such as {"a": 1, "b": -1}, and not text.')
    if isinstance(contrast, Sequence) and all(isinstance(r, Mapping | pd.Series) for r in contrast):
        matrix = np.zeros((len(contrast), len(table.labels)))
        for row, weights in zip(matrix, contrast, strict=True):
            for term, weight in weights.items():
                row[_position(table, term)] = weight
        return matrix
    matrix = np.atleast_2d(np.asarray(contrast, dtype=np.float64))
    if matrix.ndim != 2 or matrix.shape[1] != len(table.labels):
        raise ValueError(
            f"contrast must have a weight for each of the table's {len(table.labels):,} rows, but "
            f"its shape is {np.shape(contrast)}. A dict of terms and weights may leave some out."
        )
    return matrix


def _position(table: TableTerms, label: Any) -> int:
    labels = table.labels.tolist()
    if label not in labels:
        raise _unknown_term(table, label)
    return labels.index(label)


def _unknown_term(table: TableTerms, term: Any) -> ValueError:
    return ValueError(f"There is no term {quoted(term)}. The terms are {listed(table.labels)}.")
