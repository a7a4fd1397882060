"""Remove the bias that noisy effects give a binomial model's slopes.

With T rows a level, the slopes are too large by about one part in T, however many levels there are.
The corrected slopes are the root of the score less its bias. For the logit with one factor that is
the conditional likelihood's score, which has no bias. Elsewhere it is the leading term of
Fernández-Val and Weidner (2016). They take one step towards that root, which overshoots on short
levels: at 4 rows, it takes a logit's slope of 2 to 1.1.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem, AbsorbedSolution, solution_at
from parerm._absorb.cell_graph import sum_levels
from parerm._absorb.panel import Panel
from parerm._absorb.panel_newton import Assessment, Columns
from parerm._absorb.panel_sweeps import columns_by_block
from parerm._cached import cached_property
from parerm._sandwich import unit_rows
from parerm._shard.rows import Shard
from parerm._solvers.newton import descend
from parerm._typing import Array
from parerm.losses import Binomial, Loss
from parerm.losses._family import family_of

# In standard errors. A bias of this size takes 0.1% from an interval's coverage.
_NEGLIGIBLE = 0.1
# With fewer rows for each effect, the terms beyond the leading one are as large as it.
FEWEST_ROWS = 2.5
# In simulations the leading term left up to twice this multiple of its own square, as shares.
_NEXT_TERM = 0.65
# The chance of a level's total comes from its characteristic function at 2 x 8 + 1 points. That is
# exact up to 17 rows, and beyond that while the total's variance is at most 9.
_MOST_FREQUENCIES, _MOST_VARIANCE = 8, 9.0


def without_bias(
    problem: AbsorbedProblem, solution: AbsorbedSolution, *, has_labels: bool
) -> AbsorbedSolution:
    moments, end = problem.objective.moments, solution.fit.end
    if solution.is_complete or not (solution.converged and end.orthogonal.is_active.any()):
        return solution
    n_trials = moments.n_effective if has_labels else moments.weight
    per_level = n_trials / solution.n_absorbed
    in_errors = (
        np.inf if problem.is_small else 2.0 * _in_errors(solution, solution.theta) / per_level
    )
    if in_errors < _NEGLIGIBLE and per_level >= FEWEST_ROWS:
        return replace(solution, bias_correction="negligible")
    is_logit = type(problem.objective.model.loss) is Binomial and len(problem.specs) == 1
    n_frequencies = 0
    if is_logit and (in_errors / per_level >= _NEGLIGIBLE or per_level < 2.0 * FEWEST_ROWS):
        is_plain = moments.weight == moments.n_rows and moments.least_weight == 1
        longest = problem.loaded.level_rows.max() if is_plain else 2 * _MOST_FREQUENCIES
        n_frequencies = int(min(longest // 2, _MOST_FREQUENCIES))
    bias = _ScoreBias(problem, solution, has_labels, per_level, n_frequencies)
    first = bias.sums(end.columns)
    if first.is_weighted:
        bias = replace(bias, n_frequencies=0)
    if per_level < FEWEST_ROWS * first.dispersion and not bias.n_frequencies:
        raise ValueError(
            f"With {per_level:.1f} rows for each absorbed effect, a binomial model's slopes are "
            "about twice too large. That can be corrected only for the logit link with one "
            'factor and no sampling weights. Absorb coarser factors, use the family "gaussian" or '
            '"poisson", which have no such bias, or accept it with bias_correction=None '
            "(--bias-correction none)."
        )
    moved = _root(
        end, bias, bias.of(first), relaxation=1.0 - min(first.dispersion / per_level, 0.5)
    )
    corrected = solution_at(problem, moved, solution.stages, solution.null_loss)
    effects = corrected.estimate.effects.beside(solution.theta, solution.estimate.effects)
    estimate = replace(corrected.estimate, effects=effects)
    corrected = replace(corrected, estimate=estimate, n_iter=end.n_steps + moved.n_steps)
    if bias.n_frequencies:
        return replace(corrected, bias_correction="conditional", response=bias.response(moved))
    slopes = np.append(0.0, corrected.theta[1:] * ~corrected.separated[1:])
    removed = _in_errors(solution, solution.theta - corrected.theta) / (
        _in_errors(solution, solution.theta) or 1.0
    )
    return replace(
        corrected,
        bias_correction="analytical",
        # The bias grows with the slopes, so the corrected score is the steeper by one part in T.
        response=np.eye(len(slopes)) / (1.0 + bias.multiple(first) / per_level),
        remaining_bias=slopes * _NEXT_TERM * min(removed, 0.6) ** 2,
    )


def _in_errors(solution: AbsorbedSolution, theta: Array) -> float:
    """Some slopes' distance from 0, by the rows' own sandwich."""
    assert solution.sandwich is not None
    unit, sizes = unit_rows(solution.sandwich.bread.whitener[1:])
    slopes = theta[1:] / np.where(sizes > 0, sizes, 1.0)
    return solution.sandwich.distance(np.linalg.lstsq(unit, slopes)[0])


def _root(end: Assessment, bias: _ScoreBias, first: Array, relaxation: float) -> Assessment:
    """Newton's steps from the uncorrected fit, in the slopes and the effects together."""
    along = -relaxation * first * end.orthogonal.inverse_pivots
    # Each trial writes into the columns.
    columns = Columns(end.columns.coef.copy(), end.columns.table.copy())
    start = replace(
        end,
        assessor=replace(end.assessor, score_bias=bias, relaxation=relaxation),
        columns=columns,
        step=(columns.coef[:, 1:] @ along, columns.table[:, 1:] @ along),
        bias=np.linalg.solve(columns.coef[1:, 1:].T, first),
        gain=float(-first @ along),
        distance=float(np.sqrt(-first @ along)),
        earlier=(np.inf, np.inf),
        n_steps=0,
        n_rounded=0,
        is_stuck=False,
    )
    return cast(Assessment, descend(start).end)


@dataclass(frozen=True)
class _Sums:
    """Of one panel, or of all.

    Attributes
    ----------
    leading : by level: the expected curvature, the gradient's variance, and two sums for each slope
    transform : by level and frequency, the logarithm of the characteristic function of the total
        less the observed one, and then its derivative along each slope. Real parts come first.
    pearson, has_fractions : of targets that are proportions, and whether any is of no whole count
    is_weighted : whether some row is no whole number of trials
    dispersion : the targets' variance, over that of trials
    """

    leading: Array
    transform: Array
    pearson: float
    has_fractions: bool
    is_weighted: bool
    dispersion: float = 1.0


@dataclass(frozen=True)
class _ScoreBias:
    """The bias of each partialled-out column's score. Without frequencies, its leading term."""

    problem: AbsorbedProblem
    solution: AbsorbedSolution
    has_labels: bool
    per_level: float
    n_frequencies: int

    def __call__(self, columns: Columns) -> Array:
        return self.of(self.sums(columns))

    @cached_property
    def _angles(self) -> Array:
        count = self.n_frequencies
        return 2.0 * np.pi * np.arange(1, count + 1) / (2 * count + 1)

    def sums(self, columns: Columns) -> _Sums:
        panels, (n_levels, width) = self.problem.loaded.panels, columns.table.shape
        leading, transform = (np.zeros((n_levels, 2 * k * width)) for k in (1, self.n_frequencies))
        loss, waves = self.problem.objective.model.loss, panels.waves(transform.shape[1] + width)
        arguments = (columns.coef, loss, self.has_labels, self._angles)
        parts = panels.with_table(columns.table).in_waves("bias", waves, _panel_sums, *arguments)
        pearson, has_fractions, is_weighted = 0.0, False, False
        for numbers, part in zip(panels.numbers, parts, strict=True):
            sum_levels(part.leading.T, leading, numbers[None])
            sum_levels(part.transform.T, transform, numbers[None])
            pearson += part.pearson
            has_fractions |= part.has_fractions
            is_weighted |= part.is_weighted
        # Fractions that count no trials have a variance of their own.
        spare = max(self.problem.n_rows - self.solution.n_fitted(self.problem.objective), 1)
        dispersion = pearson / spare if has_fractions else 1.0
        return _Sums(leading, transform, pearson, has_fractions, is_weighted, dispersion)

    def of(self, sums: _Sums) -> Array:
        problem, (curvatures, variances) = self.problem, sums.leading[:, :2].T
        inverse = np.divide(1.0, curvatures, np.zeros(len(curvatures)), where=curvatures > 0)
        covariances, third = np.split(sums.leading[:, 2:], 2, axis=1)
        by_level = inverse[:, None] * (covariances - (variances * inverse)[:, None] * third)
        if self.n_frequencies:
            shares, derivatives = self._conditional(sums)
            exact = np.einsum("lf,lfj->lj", shares, derivatives).real
            return np.asarray(
                np.where(shares.any(axis=1, keepdims=True), exact, by_level).sum(axis=0)
            )
        # Levels that another factor's already span add no noise of their own.
        for factor, count in enumerate(self.solution.estimate.n_parameters):
            own = by_level[problem.loaded.panels.levels(factor)]
            own *= (count + 1 / len(problem.specs)) / len(own)
        return np.asarray(self.multiple(sums) * by_level.sum(axis=0))

    def multiple(self, sums: _Sums) -> float:
        """Of the leading term, which alone leaves weak slopes too large by 1 / T squared."""
        return sums.dispersion * (1.0 + sums.dispersion / self.per_level)

    def _conditional(self, sums: _Sums) -> tuple[Array, Array]:
        """Each frequency's share of the chance of each level's total, and its derivatives.

        A level for which the frequencies are too few has shares of 0.
        """
        real, imaginary = np.split(sums.transform, 2, axis=1)
        transform = (real + 1j * imaginary).reshape(len(real), self.n_frequencies, -1)
        values = 2.0 * np.exp(transform[:, :, 0])
        chances = 1.0 + values.real.sum(axis=1)
        is_exact = (sums.leading[:, 0] <= _MOST_VARIANCE) & (chances > 1e-6)
        return values * (is_exact / np.where(is_exact, chances, 1.0))[:, None], transform[:, :, 1:]

    def response(self, end: Assessment) -> Array:
        """The conditional likelihood's inverse Hessian times the fit's own, in the terms."""
        columns, panels = end.columns, self.problem.loaded.panels
        shares, derivatives = self._conditional(self.sums(columns))
        weighted = shares[:, :, None] * derivatives
        gradients = weighted.sum(axis=1).real
        added = np.tensordot(weighted, derivatives, ((0, 1), (0, 1))).real - gradients.T @ gradients
        engine = panels.with_table(np.hstack([columns.table, shares.real, shares.imag]))
        added += engine.total("bias", _own_curvatures, columns.coef, self._angles)
        scales = np.sqrt(end.orthogonal.inverse_pivots)
        whitened = np.linalg.inv(np.eye(len(scales)) + added * np.outer(scales, scales))
        scales, basis = np.where(scales > 0, scales, 1.0), columns.coef[1:, 1:]
        response = np.eye(len(columns.coef))
        response[1:, 1:] = basis @ (scales[:, None] * whitened / scales) @ np.linalg.inv(basis)
        return response


def _weights(rows: Shard) -> Array:
    return np.ones(len(rows)) if rows.weights is None else rows.weights


def _panel_sums(
    with_table: tuple[Panel, Array], coef: Array, loss: Loss, has_labels: bool, angles: Array
) -> tuple[_Sums, None]:
    (panel, table), link, width = with_table, family_of(loss).link, coef.shape[1]
    leading, transform = (np.zeros((len(table), 2 * k * width)) for k in (1, len(angles)))
    pearson, has_fractions, is_weighted = 0.0, False, False
    for start, rows, columns in columns_by_block(panel, table, coef):
        mean, (first, second) = link.inverse(columns[0]), link.derivatives(columns[0])
        variance, weights = mean * (1.0 - mean), _weights(rows)
        inverse = np.divide(1.0, variance, np.zeros(len(rows)), where=variance > 1e-12)
        # A sampling weight multiplies a row's noise as well as its curvature. Trials do not.
        is_sampling = has_labels and rows.repeats is None
        noise = weights**2 if is_sampling else weights
        # The gradient is factor * (mean - y). Only under the logit is that factor constant.
        factor = first * inverse
        information, change = factor * first, factor * (second - factor * first * (1 - 2 * mean))
        sums = [
            weights * information,
            noise * information,
            noise * change * columns[1:],
            weights * (change + 0.5 * factor * second) * columns[1:],
        ]
        sum_levels(np.vstack(sums), leading, panel.codes, start)
        if not has_labels:
            pearson += float(np.dot(weights * inverse, np.square(rows.target - mean)))
            has_fractions |= not _are_whole(weights * rows.target)
        if len(angles):
            is_weighted |= bool((weights != 1).any()) if is_sampling else not _are_whole(weights)
            own, tilted = _characteristic(mean, angles)
            logarithms = np.log(own) - 1j * angles[:, None] * rows.target
            parts = [logarithms[:, None], (tilted - mean)[:, None] * columns[1:]]
            both = np.concatenate(parts, axis=1).reshape(-1, len(rows)) * weights
            sum_levels(np.vstack([both.real, both.imag]), transform, panel.codes, start)
    return _Sums(leading, transform, pearson, has_fractions, is_weighted or has_fractions), None


def _are_whole(values: Array) -> bool:
    return np.allclose(values, values.round(), 0.0, 1e-3)


def _characteristic(mean: Array, angles: Array) -> tuple[Array, Array]:
    """By frequency and row: one trial's characteristic function, and the success's share of it."""
    success = np.exp(1j * angles)[:, None] * mean
    own = 1.0 - mean + success
    return own, success / own


def _own_curvatures(with_table: tuple[Panel, Array], coef: Array, angles: Array) -> Array:
    """What each row alone adds to the Hessian of the logarithm of its level's chance."""
    (panel, table), width = with_table, coef.shape[1]
    real, imaginary = np.split(table[:, width:], 2, axis=1)
    shares, total = real + 1j * imaginary, np.zeros((width - 1, width - 1))
    for start, rows, columns in columns_by_block(panel, table[:, :width], coef):
        mean = Binomial().mean(columns[0])
        tilted, levels = _characteristic(mean, angles)[1], panel.codes[0, start : start + len(rows)]
        changes = shares[levels].T * (tilted * (1.0 - tilted) - mean * (1.0 - mean))
        total += (columns[1:] * (_weights(rows) * changes.sum(axis=0).real)) @ columns[1:].T
    return total
