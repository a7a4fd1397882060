"""Tests of linear hypotheses, from the full covariance."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse, special

from parerm._covariance.automatic import AMPLE
from parerm._covariance.cov_types import COV_TYPES
from parerm._data.formula_schema import FormulaSchema
from parerm._data.penalty_names import term_factors
from parerm._data.schema import Schema
from parerm._formula.variables import columns_of
from parerm._reporting.formatting import format_number, format_p_value
from parerm._results.caveats import NEGATIVE_VARIANCE, is_clustered, is_unseen, why_unseen
from parerm._results.coefficients import TableTerms, mixed_df
from parerm._results.fitted import Fitted
from parerm._sandwich import net_errors, unit_rows
from parerm._text import counted, listed, quoted
from parerm._typing import Array
from parerm._warnings import SeparationWarning, StandardErrorWarning, warn

# Of the greatest singular value of a correlation's root. A variance that is really 0 falls below
# the first, and so may those of powers of a year, which have no digits left below the second.
_SLIGHT, _LOST = 1e-6, 1e-13
_UNIDENTIFIED = (
    "Tests are of the unpenalised coefficients, and the rows do not determine those of {}, which "
    "are collinear with others. Test a whole factor or differences of its levels, use anova(), or "
    "fit with drop_first=True."
)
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
    if contrast is not None:
        matrix = _identified(table, matrix)
    test, noun = (
        joint_test(fitted, table, matrix, value),
        "term" if contrast is None else "contrast",
    )
    subject = f"the {noun}" if len(matrix) == 1 else f"each of {counted(len(matrix), noun)}"
    target = f"{float(value):g}" if np.ndim(value) == 0 else "its given value"
    return replace(test, _hypothesis=f"{subject} equals {target}")


def joint_test(fitted: Fitted, table: TableTerms, matrix: Array, value: Any) -> WaldTest:
    assert table.root is not None
    if fitted.why_untested:
        raise ValueError(fitted.why_untested)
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
    if table.unseen is not None and is_unseen(std_error, matrix @ table.unseen).any():
        raise ValueError(
            f"There is no test, because some of {listed(table.labels[used])} have no standard "
            f"error. {why_unseen(fitted)}"
        )
    if (thin := table.thin & used).any():
        warn(
            f"This test cannot be trusted: the errors of {listed(table.labels[thin])} rest on too "
            "few rows or clusters. Leave them out of the test. The summary has other remedies.",
            StandardErrorWarning,
        )
    rows = _distinct(matrix[:, used], value, Overlap(fitted).ties(used))
    if table.negative is not None:
        std_error = net_errors(std_error, matrix @ table.negative)
    statistic, df = chi_square(
        (estimate - value)[rows], root_of(table, matrix[rows]), is_penalised=fitted.alpha > 0
    )
    p_value, below = special.chdtrc(df, statistic), None
    if table.df is not None:
        statistic, below = as_f(fitted, statistic, df, joint_df(fitted, table, matrix[rows], df))
        p_value = special.fdtrc(df, below, statistic)
    terms = tuple(table.labels[used])
    return WaldTest(statistic, df, float(p_value), estimate, std_error, below, terms)


def root_of(table: TableTerms, matrix: Array) -> Array:
    """Of the covariance of some contrasts."""
    assert table.root is not None
    used = np.asarray(matrix.any(axis=0))
    root = np.asarray(matrix[:, used] @ table.root[used])
    if table.negative is None:
        return root
    unit, sizes = unit_rows(root)
    taken = matrix @ table.negative / np.where(sizes > 0, sizes, 1.0)[:, None]
    values, vectors = np.linalg.eigh(unit @ unit.T - taken @ taken.T)
    if values[0] < -1e-10:
        terms = listed(table.labels[np.flatnonzero(used)])
        raise ValueError(f"There is no test of {terms}. {NEGATIVE_VARIANCE}")
    return np.asarray(sizes[:, None] * vectors * np.sqrt(values.clip(min=0)))


def joint_df(fitted: Fitted, table: TableTerms, matrix: Array, rank: int) -> float:
    """The degrees of freedom of the covariance of some contrasts, taken as a Wishart matrix.

    Under the default errors they follow from the variances of its entries, as in the HTZ test of
    Pustejovsky and Tipton (2018). Under a named covariance they are the fewest of any term's.
    """
    assert table.df is not None
    assert table.root is not None
    used = matrix.any(axis=0)
    df, covariations = table.df[used], fitted.estimates.covariations
    if not fitted.has_default_errors or len(df) == 1:
        return float(df.min())
    if table.loadings is not None and covariations is not None:
        axes = np.linalg.svd(unit_rows(matrix @ table.loadings)[0], full_matrices=False)[2][:rank]
        projector = axes.T @ axes
        shares = projector.diagonal()
        weights = np.outer(shares, shares) + 2.0 * (np.square(projector) - np.diag(shares**2))
        parts = weights * covariations
        # One noisy direction gives a longer tail than a Wishart matrix of that variance has.
        total = max(float(parts.sum() + (1.0 - 1.0 / rank) * parts.diagonal().max()), 1e-12)
    else:
        fewest = mixed_df(np.abs(matrix[:, used]) * unit_rows(table.root[used])[1], df).min()
        if rank == 1:
            return float(fewest)
        across = 1.0 / max(fitted.report.n_clusters or fitted.report.n_rows, df.max())
        if is_clustered(fitted) and df.min() < AMPLE - 1:
            across = np.mean(df**-0.5) ** 2  # since the terms may all rest on the same few
        # A rare baseline is in every contrast, and its part is spread over all the entries.
        spread = max(2.0 / fewest - 2.0 / df.min(), 0.0)
        total = rank * np.mean(2.0 / df) + rank * (rank - 1) * across + spread
    # The covariance has full rank, so it has at least as many degrees of freedom as contrasts.
    return float(max(rank * (rank + 1) / total, rank))


def as_f(fitted: Fitted, statistic: float, df: int, fewest: float) -> tuple[float, float]:
    """F and its second degrees of freedom, from those of the covariance."""
    if not (fitted.has_default_errors or COV_TYPES[fitted.cov_type or ""].suits_few_clusters):
        return statistic / df, fewest
    # As Hotelling's T-squared: few clusters estimate a matrix worse than they do one variance.
    below = fewest - df + 1
    if below <= 0:
        raise ValueError(
            f"There are too few {'clusters' if is_clustered(fitted) else 'rows'} to test {df} "
            f"contrasts at once: their covariance has only {fewest:.1f} degrees of freedom. Test "
            "fewer at once."
        )
    return statistic / df * below / fewest, below


def _identified(table: TableTerms, matrix: Array) -> Array:
    """The same contrasts, without the aliased terms, which are at 0."""
    if (directions := table.aliases) is None:
        return matrix
    if (np.abs(matrix @ directions) > 1e-5 * np.abs(matrix) @ np.abs(directions)).any():
        raise ValueError(_UNIDENTIFIED.format(listed(table.labels[np.asarray(matrix.any(axis=0))])))
    return np.asarray(matrix * ~table.aliased)


def _require_identified(table: TableTerms, rows: list[int], group: Array) -> None:
    """Each row stands for its difference from aliased terms, which must be of its own group."""
    if (directions := table.aliases) is None:
        return
    if directions[rows][:, directions[table.aliased & ~group].any(axis=0)].any():
        raise ValueError(_UNIDENTIFIED.format(listed(table.labels[rows])))


def _require_covered(table: TableTerms, tested: Array) -> None:
    if (held := tested & table.at_bound).any():
        raise ValueError(
            f"The terms {listed(table.labels[held])} are at a bound, and have no standard errors "
            "to test with. Leave them out of the test, or fit without their bounds."
        )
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
        rows = testable(table, ~names.isin(fitted.schema.constant_terms))
    else:
        is_one = np.isscalar(terms) or (isinstance(terms, tuple) and terms in table.labels)
        groups = [_group(fitted, table, term) for term in ([terms] if is_one else terms)]
        rows = [int(row) for own in groups for row in testable(table, own) or np.flatnonzero(own)]
        named = np.asarray(np.any([np.zeros(len(names), dtype=bool), *groups], axis=0))
        if table.aliases is not None:
            rows = [row for row in rows if not table.aliased[row]]
            if groups and not rows:
                raise ValueError(_UNIDENTIFIED.format(listed(table.labels[named])))
            _require_identified(table, rows, named)
    matrix = np.zeros((len(rows), len(names)))
    matrix[np.arange(len(rows)), rows] = 1.0
    return matrix


def _group(fitted: Fitted, table: TableTerms, term: Any) -> Array:
    """A mask of the rows for a label, for a term in every class, or for all levels of a factor."""
    names = table.labels.get_level_values("term")
    if isinstance(term, tuple):
        return np.asarray(np.arange(len(names)) == _position(table, term))
    if term in names:
        return np.asarray(names == term)
    members = fitted.schema.members(term) or _made_from(fitted.schema, term)
    if not members:
        raise _unknown_term(table, term)
    return np.asarray(names.isin(members))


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
    if (known := rest & ~table.withheld).any() and (left_out := rest & ~known).any():
        warn(
            f"The test leaves out {counted(int(left_out.sum()), 'term')} without a standard error: "
            f"{listed(table.labels[left_out])}. It is of the other {known.sum():,}.",
            StandardErrorWarning,
        )
        rest = known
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


# Where the terms of a ridge fit overlap, because its factors keep every level. A factor's columns
# add up to the intercept's, and those of "a:b", summed over b, to those of a. The penalty shares
# such an effect out, so the coefficients obey equations that hold in every sample.


@dataclass(frozen=True)
class _Margin:
    """Some terms' columns, summed over none or some of their variables.

    Attributes
    ----------
    kept : the other variables, each with its number of columns
    sums : for each term, the sum that it goes to
    """

    kept: tuple[tuple[str, int], ...]
    terms: Array
    sums: Array

    def matrix(self, n_terms: int) -> sparse.csr_array:
        shape = (self.sums.max() + 1, n_terms)
        return sparse.csr_array((np.ones(len(self.terms)), (self.sums, self.terms)), shape=shape)


class Overlap:
    """Positions are those of ``coef_table``'s rows."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted, self._first = fitted, int(not fitted.fit_intercept)
        self._factors = term_factors(fitted.schema, fitted.penalty_factor)
        self._alike: dict[frozenset[str], list[_Margin]] = defaultdict(list)
        if fitted.alpha:
            if fitted.fit_intercept or fitted.effects is not None or fitted.schema.is_ordered:
                self._alike[frozenset()].append(_Margin((), *np.zeros((2, 1), dtype=np.intp)))
            for margin in _margins(fitted.schema):
                self._alike[frozenset(name for name, _ in margin.kept)].append(margin)

    def ties(self, used: Array) -> Array:
        """Contrasts of the used rows that are 0 whatever the data."""
        schema, factors, rows = self._fitted.schema, self._factors, []
        for margins in self._alike.values():
            first, *others = margins
            if any(not factors[m.terms].any() for m in margins):  # which take the whole effect
                rows += [m.matrix(schema.n_terms) for m in margins if factors[m.terms].any()]
            else:
                base = first.matrix(schema.n_terms)
                rows += [m.matrix(schema.n_terms) - base for m in others if m.kept == first.kept]
        if not rows:
            return np.empty((0, int(used.sum())))
        ties = self._in_table(sparse.vstack(rows).multiply(factors))
        return np.asarray(ties[abs(ties) @ ~used == 0][:, used].toarray())

    def unshared(self, own: Array, containing: Array, rows: Array) -> Array:
        """Contrasts of a group's rows that no other group can stand in for.

        ``own`` and ``containing`` are the positions of its terms, and of those that contain it.
        """
        shared, within = [], np.concatenate([own, containing])
        for margins in self._alike.values():
            if any(m.terms[0] not in within for m in margins):
                shared += [m for m in margins if m.terms[0] in own]
        if not shared:
            return np.eye(len(rows))
        sums = sparse.vstack([margin.matrix(self._fitted.schema.n_terms) for margin in shared])
        return np.asarray(linalg.null_space(self._in_table(sums)[:, rows].toarray()).T)

    def is_replaced(self, own: Array) -> bool:
        """Whether unpenalised terms take all of the effect of these, which leaves them at 0."""
        factors = self._factors
        return any(
            len(m.terms) == m.sums.max() + 1
            and m.terms[0] in own
            and factors[m.terms].any()
            and any(not factors[other.terms].any() for other in margins)
            for margins in self._alike.values()
            for m in margins
        )

    def _in_table(self, matrix: Any) -> sparse.csr_array:
        each_class = [sparse.csr_array(matrix)[:, self._first :]]
        return sparse.csr_array(sparse.block_diag(each_class * max(self._fitted.n_outputs - 1, 1)))


def _margins(schema: Schema) -> Iterator[_Margin]:
    for parts, cells, terms in _blocks(schema):
        names, _, sum_to_one = zip(*parts, strict=True)
        whole = list(itertools.compress(names, sum_to_one))
        places = dict(zip(names, cells, strict=True))
        for count in range(len(whole) + 1):
            for summed in itertools.combinations(whole, count):
                kept = sorted((name, width) for name, width, _ in parts if name not in summed)
                sums = np.zeros(len(terms), dtype=np.intp)
                for name, width in kept:
                    sums = sums * width + places[name]
                    if len(kept) > 1:  # not every combination need have a term
                        sums = np.unique(sums, return_inverse=True)[1]
                yield _Margin(tuple(kept), terms, sums)


def _blocks(schema: Schema) -> Iterator[tuple[list[tuple[str, int, bool]], list[Array], Array]]:
    if isinstance(schema, FormulaSchema):
        yield from schema.products()
        return
    names = [name for name, factor in schema.factors.items() if factor.baseline is None]
    for name, terms in zip(names, schema.terms_of_each(names), strict=True):
        yield [(name, len(terms), True)], [np.arange(len(terms))], terms
