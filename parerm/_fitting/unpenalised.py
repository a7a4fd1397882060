"""A ridge fit's model without its penalty, from which its tests and intervals come.

One Newton step from the fit's own sums gives it where that is exact enough. Otherwise the rows that
the step moves are fitted again, and only if those are many are all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedProblem, AbsorbedSolution, moved_estimate
from parerm._covariance.automatic import AMPLE
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.estimate import is_exact_fit
from parerm._design import Basis
from parerm._fitting.defaults import choose_errors
from parerm._fitting.finishing import covariance_of, estimates_of, influence_of
from parerm._fitting.preparing import Prepared
from parerm._fitting.settings import Settings, Strength
from parerm._fitting.solving import solve
from parerm._penalty import Penalty
from parerm._results.fitted import REFIT, Estimates, Fitted, Unpenalised, probes_of
from parerm._results.report import statistics_of, with_pearson
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.moved_rows import refit_moved_rows
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.route import is_small
from parerm._solvers.sufficient import change_of_eta, indicators
from parerm._typing import Array
from parerm._warnings import silence
from parerm.losses._family import family_of

# One step may leave this many times tol: of the estimate in errors, and of the errors as a share.
STEP_TOL = 5.0
# Where a refit takes reads or cannot be had. An interval that is off by 0.1 errors covers 94.9%.
_LOOSE_TOL = 10.0
# A direction with less of its columns' curvature than this has only the penalty's.
_NO_CURVATURE = 1e-11
# A level is rare if it has fewer rows, and they give it less of its curvature than this.
_RARE_ROWS, _FIRM_SHARE = 300, 0.95
_TOO_FEW_ROWS = "there are no more rows than terms"
_SEPARATED = "the terms predict the target perfectly"
_UNCONVERGED = "the fit did not converge"
_NO_ROWS = f"the penalty is too strong to be undone from the sums alone. For them, {REFIT}"


def with_unpenalised(
    settings: Settings,
    fitted: Fitted,
    objective: Objective,
    solution: Solution,
    prepared: Prepared | None = None,
) -> Fitted:
    """``prepared`` is None for a fit from sums."""
    has_errors = fitted.cov_type is not None and fitted.estimates.has_error is None
    if not (has_errors and objective.penalty.ridge.any()):
        return fitted
    try:
        with silence():
            found = _unpenalised(settings, fitted, objective, solution, prepared)
    except ValueError as error:
        found = Unpenalised(failure=str(error).rstrip("."))
    if prepared is None:
        return replace(fitted, unpenalised=found)
    meter, report = prepared.problem.engine.meter, fitted.report
    costs = {
        name: getattr(meter, name) for name in ("rounds", "data_reads", "bytes_sent", "seconds")
    }
    if report.bytes_read and meter.data_reads > report.data_reads:
        source = prepared.source
        costs["bytes_read"] = round(
            meter.reads * (source.table.bytes_to_read(source.column_names) or 0)
        )
    return replace(fitted, unpenalised=found, report=replace(report, **costs))


def _unpenalised(
    settings: Settings,
    fitted: Fitted,
    objective: Objective,
    solution: Solution,
    prepared: Prepared | None,
) -> Unpenalised:
    n_slopes = len(objective.model.centre) - 1 - len(fitted.schema.main_factors)
    if (held := (solution.objective or objective).held) is not None:
        n_slopes -= int(held.sum())
    if objective.moments.targets.n_observations <= n_slopes + fitted.fit_intercept:
        raise ValueError(_TOO_FEW_ROWS)
    if not solution.converged and fitted.report.method != "combine":
        raise ValueError(_UNCONVERGED)
    objective = solution.objective or objective
    step = _Step.of(objective, solution)
    is_dear = prepared is None or not is_small(prepared.problem)
    tol = settings.tol * (_LOOSE_TOL if is_dear else STEP_TOL)
    if step is not None and step.error(fitted) <= tol:
        return step.taken(fitted, prepared)
    is_cached = prepared is not None and prepared.problem.engine.is_cached
    if step is not None and prepared is not None and (is_dear or not is_cached):
        refit = _of_moved_rows(settings, fitted, prepared, step)
        if refit is not None:
            return _concluded(settings, prepared, *refit, step)
    if step is not None and not is_cached:
        # A rare level may be separated, and showing that would take dozens of reads.
        rest, unseen = step.without_rare_levels()
        if unseen.size and rest.error(fitted, minds_leverages=False) <= tol:
            known = fitted.estimates.unseen
            unseen = unseen if known is None else np.hstack([known, unseen])
            estimates = replace(fitted.estimates, unseen=unseen)
            return step.taken(replace(fitted, estimates=estimates), prepared)
    if prepared is None:
        raise ValueError(_NO_ROWS)
    return _concluded(settings, prepared, *_of_all_rows(settings, prepared, solution, step), step)


@dataclass(frozen=True)
class _Step:
    """The Newton step that removes the penalty.

    Attributes
    ----------
    axes : directions in which the Hessian is the identity, and the penalty's part is diagonal
    shares : the rows' part of the curvature along each
    aliased, null_directions : the coefficients that only the penalty determines, as in a ``Rank``
    """

    objective: Objective
    solution: Solution
    axes: Array
    shares: Array
    aliased: Array
    null_directions: Array

    @classmethod
    def of(cls, objective: Objective, solution: Solution) -> _Step | None:
        """None where the sums cannot tell what the rows determine."""
        if solution.border is not None or (solution.aliased | solution.separated).any():
            return None
        assert solution.sandwich is not None
        whitener = solution.sandwich.bread.whitener
        of_penalty, vectors = np.linalg.eigh((whitener.T * objective.penalty.ridge) @ whitener)
        axes, shares = whitener @ vectors, 1.0 - of_penalty
        is_null = shares <= _NO_CURVATURE * (objective.typical_diagonal @ np.square(axes)) - 1e-13
        if isinstance(solution, AbsorbedSolution) and shares.min(initial=1.0) < 0.5:
            return None
        if (shares[~is_null] < 1e-7).any():
            return None
        aliased, directions = _aliased(objective, axes[:, is_null])
        return cls(objective, solution, axes[:, ~is_null], shares[~is_null], aliased, directions)

    def along(self, coef: Array) -> Array:
        """The step from a coefficient vector, or from each column of a matrix."""
        return np.asarray(
            self.axes / self.shares @ ((self.axes.T * self.objective.penalty.ridge) @ coef)
        )

    @property
    def free(self) -> Array:
        q, free = self.objective.model.n_outputs, self.objective.free
        return np.asarray(free & ~self.aliased & (np.arange(len(free)) % q >= (q > 1)))

    def pinned(self, coef: Array, *, is_centred: bool) -> Array:
        """The same predictor, with the first class and the aliased coefficients at 0."""
        coef, directions = _from_first_class(self.objective, coef), self.null_directions
        directions = directions if is_centred else self.objective.model.uncentred(directions)
        return np.asarray(coef - directions @ coef[self.aliased])

    @property
    def _part_of_penalty(self) -> float:
        """How much of the penalty's whitened gradient lies along these axes."""
        assert self.solution.sandwich is not None
        gradient = self.objective.penalty.gradient(self.solution.theta)
        whole = np.linalg.norm(self.solution.sandwich.bread.to_whitened(gradient))
        return float(np.linalg.norm(gradient @ self.axes) / (whole or 1.0))

    @property
    def change(self) -> float:
        return change_of_eta(self.objective, self.along(self.solution.theta))

    def without_rare_levels(self) -> tuple[_Step, Array]:
        """The step along the other axes, and a root of the variance along the levels' own."""
        objective, sandwich = self.objective, self.solution.sandwich
        assert sandwich is not None
        is_level = indicators(objective.moments).repeat(objective.model.n_outputs)
        moves = np.square(self.axes[is_level]).max(axis=0, initial=0.0)
        curvatures = objective.moments.n_effective * self.shares / objective.typical_curvature
        is_rare = (self.shares < _FIRM_SHARE) & (curvatures < _RARE_ROWS * moves)
        is_rare &= not isinstance(self.solution, AbsorbedSolution)
        rest = replace(self, axes=self.axes[:, ~is_rare], shares=self.shares[~is_rare])
        root = self.axes[:, is_rare] * np.sqrt(sandwich.dispersion * self.shares[is_rare])
        return rest, 2.0 * objective.model.uncentred(root) if root.size else root

    def error(self, fitted: Fitted, *, minds_leverages: bool = True) -> float:
        """About how far it ends from the minimiser, or by what share its errors are off."""
        objective, solution, df = self.objective, self.solution, fitted.estimates.df
        family, change = family_of(objective.model.loss), self.change
        if family.is_quadratic or not family.is_likelihood:
            change /= math.sqrt(solution.means.slope_square or 2.0 * abs(solution.loss)) or 1e-300
        if family.is_quadratic:
            # The estimate is exact, but the meat has the penalised residuals.
            error = change * (change + 10.0 / math.sqrt(objective.moments.n_effective))
        else:
            assert solution.sandwich is not None
            length = solution.sandwich.gradient_distance(objective.penalty.gradient(solution.theta))
            length *= self._part_of_penalty
            error = change * max(1.0, length / 2.0)
            if fitted.effects is not None and fitted.effects.uncorrected is not None:
                error += length  # the step does not allow for the correction
        if not minds_leverages or (fitted.running_sums and fitted.running_sums.shift):
            return error  # errors from sums take no leverages
        if fitted.has_default_errors:
            has_leverages = df is None or df.min() < AMPLE - 1
        else:
            has_leverages = COV_TYPES[fitted.cov_type or ""].leverage_power > 0
        # The penalty lowers the leverages by its share, and the baselines decide the df.
        of_penalty = 1.0 if self.aliased.any() else 1.0 - self.shares.min()
        return max(error, has_leverages * of_penalty)

    def taken(self, fitted: Fitted, prepared: Prepared | None) -> Unpenalised:
        objective, own = self.objective, fitted.estimates

        def moved(coef: Array) -> Array:
            return coef + objective.model.uncentred(self.along(coef))

        estimates = _mapped(own, moved)
        effects = None
        if isinstance(self.solution, AbsorbedSolution):
            assert prepared is not None
            assert isinstance(prepared.problem, AbsorbedProblem)
            found = moved_estimate(prepared.problem, self.solution.fit, self.along(own.coef))
            estimates, effects = replace(estimates, coef=found.coef), found.effects
            if (before := self.solution.estimate.effects).uncorrected is not None:
                effects = effects.beside(before.uncorrected, before.plain)
        else:
            estimates = self.completed(estimates)
        return Unpenalised(
            estimates=estimates,
            cov_type=fitted.cov_type,
            is_exact=fitted.is_exact,
            dispersion=fitted.report.dispersion,
            effects=effects,
        )

    def completed(self, estimates: Estimates, others: tuple[Array, ...] = ()) -> Estimates:
        """With its aliased coefficients, beside the ``others``: a refit's null directions."""
        objective, own = self.objective, self.null_directions
        if self.aliased.any() or objective.model.n_outputs > 1:
            estimates = _mapped(estimates, partial(self.pinned, is_centred=False))
        if not self.aliased.any():
            return estimates
        aliases, positions = _in_terms(objective, own), np.flatnonzero(self.aliased)
        if estimates.aliases is not None:
            order = np.argsort(np.append(positions, np.flatnonzero(estimates.aliased)))
            aliases = np.hstack([aliases, estimates.aliases])[:, order]
        return replace(
            estimates,
            aliased=estimates.aliased | self.aliased,
            probes=probes_of(objective, (own, *others)),
            aliases=aliases,
        )


def _mapped(estimates: Estimates, function: Callable[[Array], Array]) -> Estimates:
    """After a linear map of the coefficients."""
    arrays = {
        n: getattr(estimates, n) for n in ("coef", "covariance_root", "unseen", "negative_root")
    }
    mapped: dict[str, Any] = {n: function(own) for n, own in arrays.items() if own is not None}
    return replace(estimates, **mapped)


def _from_first_class(objective: Objective, coef: Array) -> Array:
    if (q := objective.model.n_outputs) == 1 or not coef.size:
        return coef
    by_class = coef.reshape(len(coef) // q, q, -1)
    return np.asarray((by_class - by_class[:, :1]).reshape(coef.shape))


def _aliased(objective: Objective, directions: Array) -> tuple[Array, Array]:
    """The last coefficients that some null directions move, and a direction for each alone."""
    sizes = np.sqrt(objective.typical_diagonal)[:, None]
    aliased = np.zeros(len(sizes), dtype=bool)
    if not directions.size:
        return aliased, directions
    scaled = _from_first_class(objective, np.linalg.qr(directions * sizes).Q)
    left, singular, _ = np.linalg.svd(scaled, full_matrices=False)
    basis = left[:, singular > 1e-3]
    taken = np.zeros((basis.shape[1],) * 2)
    for j in np.flatnonzero(np.abs(basis).max(axis=1, initial=0.0) > 1e-4)[::-1]:
        rest = basis[j] - taken @ basis[j] @ taken
        if (length := np.linalg.norm(rest)) > 1e-4 and (count := aliased.sum()) < len(taken):
            taken[count], aliased[j] = rest / length, True
    unit = np.linalg.solve(basis[aliased].T, basis.T).T
    return aliased, unit / sizes * sizes[aliased].T


def _in_terms(objective: Objective, directions: Array) -> Array:
    """Null directions in the user's coordinates, with zeros in place of rounding."""
    sizes = np.sqrt(objective.typical_diagonal)[:, None]
    noise = 1e-6 * np.abs(directions * sizes).max(axis=0) / sizes
    directions = objective.model.uncentred(np.where(np.abs(directions) > noise, directions, 0.0))
    return np.where(np.abs(directions) > noise, directions, 0.0)


@dataclass(frozen=True, kw_only=True)
class _UntilSeparated(ExactCurvature):
    """Stops once every label is predicted rightly, which proves that there is no minimiser."""

    @property
    def is_final(self) -> bool:
        objective = self.problem.objective
        family, moments = family_of(objective.model.loss), objective.moments
        is_right = self.point.loss * moments.weight < math.log(2.0) * moments.least_weight
        return family.takes_labels and not moments.targets.lowest and is_right


def _by_newton(problem: Problem, settings: Settings) -> Solution:
    objective = problem.objective
    assert objective.warm is not None
    goal = Goal(tol=settings.tol, max_iter=settings.max_iter, needs_sandwich=True, is_quiet=True)
    basis = Basis.identity(objective.free)
    end = _UntilSeparated.at(problem, goal, objective.warm, basis, meat=True).descended(1)
    if end.is_final:
        raise ValueError(_SEPARATED)
    return end.solution(1)


def _suits_newton(problem: Problem) -> bool:
    is_likelihood = family_of(problem.objective.model.loss).is_likelihood
    return is_likelihood and not isinstance(problem, AbsorbedProblem)


def _of_moved_rows(
    settings: Settings, fitted: Fitted, prepared: Prepared, step: _Step
) -> tuple[Problem, Solution] | None:
    is_named = not fitted.has_default_errors and COV_TYPES[fitted.cov_type or ""].leverage_power
    errors_read = (is_named or fitted.report.n_clusters) and not prepared.problem.engine.is_cached
    if errors_read or fitted.schema.is_ordered or not _suits_newton(prepared.problem):
        return None
    problem, start = _without_penalty(prepared.problem, step.solution, step), step.solution
    tol = settings.tol * STEP_TOL
    most_move = tol * step.change / (step.error(fitted, minds_leverages=False) or 1.0) or np.inf
    solution = refit_moved_rows(
        problem,
        step.objective,
        start,
        step.along(start.theta),
        most_move,
        partial(_by_newton, settings=settings),
    )
    return None if solution is None or not solution.converged else (problem, solution)


def _of_all_rows(
    settings: Settings, prepared: Prepared, penalised: Solution, step: _Step | None
) -> tuple[Problem, Solution]:
    problem = _without_penalty(prepared.problem, penalised, step)
    if step and problem.engine.is_cached and _suits_newton(problem):
        return problem, _by_newton(problem, settings)
    tol = settings.tol * (1.0 if problem.engine.is_cached else _LOOSE_TOL)
    settings = replace(
        settings, strength=Strength(0.0, on_sum=False), method="refine", tol=tol, may_polish=False
    )
    return problem, solve(settings, replace(prepared, problem=problem, alpha=0.0, checkpoint=None))


def _concluded(
    settings: Settings, prepared: Prepared, problem: Problem, solution: Solution, step: _Step | None
) -> Unpenalised:
    if solution.is_complete or not solution.converged:
        raise ValueError(_SEPARATED if solution.is_complete else _UNCONVERGED)
    prepared = replace(prepared, problem=problem, alpha=0.0).at(solution)
    objective = prepared.problem.objective
    if solution.n_fitted(objective) >= objective.moments.targets.n_observations * max(
        objective.model.n_outputs - 1, 1
    ):
        raise ValueError(_TOO_FEW_ROWS)
    if settings.cov_type == "model":
        solution = with_pearson(prepared.problem, solution)
    statistics = statistics_of(objective, solution)
    is_exact = prepared.dataset.schema.classes is None and is_exact_fit(
        objective, statistics.deviance
    )
    errors = choose_errors(settings, len(objective.free), prepared.source.n_clusterings)
    influence = influence_of(settings, prepared, solution)
    covariance = covariance_of(errors, influence, statistics, is_exact=is_exact)
    estimates, effects = estimates_of(objective, solution, covariance), None
    if isinstance(solution, AbsorbedSolution):
        end_of_fit, probe = solution.fit.end, solution.estimate.probe
        directions = end_of_fit.columns.coef[:, 1:][:, solution.aliased[1:]]
        estimates = replace(estimates, probes=None if probe is None else probe[:, None])
        effects = solution.estimate.effects
    elif solution.aliased.any():
        directions = solution.null_directions[-1]
    if solution.aliased.any():
        estimates = replace(estimates, aliases=_in_terms(objective, directions))
    return Unpenalised(
        estimates=step.completed(estimates, solution.null_directions) if step else estimates,
        cov_type=covariance.cov_type,
        is_exact=is_exact,
        dispersion=statistics.dispersion,
        effects=effects,
    )


def _without_penalty(problem: Problem, penalised: Solution, step: _Step | None) -> Problem:
    held = (penalised.objective or problem.objective).held
    objective, reading = problem.objective.holding(held, penalised.theta), problem.reading
    problem = replace(problem, objective=objective)
    q, size = objective.model.n_outputs, len(objective.free)
    problem = problem.starting_from(penalised).with_penalty(Penalty(np.zeros(size)))
    free = objective.free & (np.arange(size) % q >= (q > 1)) if step is None else step.free
    warm = _from_first_class(objective, penalised.theta)
    if step is not None:
        # A long step may overshoot, and is left to the line search.
        theta = penalised.theta + (step.change < 2.0) * step.along(penalised.theta)
        warm = step.pinned(theta, is_centred=True)
    if reading is not None:
        basis = reading.basis
        is_kept = free[basis.replaced]
        basis = Basis(free, basis.replaced[is_kept], basis.directions[:, is_kept])
        reading = None if step is None else replace(reading, basis=basis)
    objective = replace(problem.objective, free=free, warm=np.where(free, warm, objective.origin))
    return replace(problem, objective=objective, reading=reading)
