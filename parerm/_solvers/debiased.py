"""One round in which the shards' minimisers are averaged without their common bias.

A shard's minimiser is biased for two reasons, both of order 1 / its rows: its Hessian varies with
its gradient, and its loss is not quadratic. Weighting by the Hessians removes the first exactly.
Each shard estimates the second as what its gradient gains over the spread of its own sandwich.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._memory import count_bytes
from parerm._sandwich import Bread
from parerm._shard.nonlinearity import skew_sums, unshrunk_meat
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.local import Flaw, LocalFit, Round, fit_shard, sound_fits
from parerm._solvers.metrics import precondition
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._typing import Array
from parerm.losses._family import family_of

# In the coverage study, fits shifted further were rare where intervals held, and usual elsewhere.
SAFE_SHIFT = 0.7


@dataclass(frozen=True)
class Contribution(Sums):
    """Some shards' results in order, and sums over them that are weighted by their shares.

    Attributes
    ----------
    hessian, pull : F's Hessian at a shard's minimiser, and its product with that minimiser
    skew : the mean gradient at the pooled fit, less what that Hessian alone would make it
    """

    results: tuple[LocalFit | Flaw | None, ...]
    hessian: Array | float = 0.0
    pull: Array | float = 0.0
    skew: Array | float = 0.0


def debiased_round(problem: Problem, tol: float) -> Round:
    total: Contribution = problem.engine.total("local fits", contribute, problem.objective, tol)
    # A total is counted once for each shard, but each has sent only its own result.
    problem.engine.meter.bytes_sent -= (problem.engine.n_shards - 1) * count_bytes(total.results)
    return debiased_mean(total, problem.objective)


def debiased_mean(total: Contribution, objective: Objective) -> Round:
    plain, basis = Round.of(sound_fits(total.results)), Basis.identity(objective.free)
    hessian = np.asarray(total.hessian)
    bread = Bread.of(basis.restrict(hessian), basis)
    # As a step from the plain mean, so that rounding in the Hessians costs only the step's digits.
    weighting, correction = (
        precondition(bread, np.asarray(gradient))
        for gradient in (total.pull - hessian @ plain.theta, -total.skew)
    )
    # A shard that barely determines a term may overflow. The distance then shows what is left.
    correction = correction if np.isfinite(correction).all() else np.zeros_like(correction)
    stage = "their mean by Hessians, less its bias"
    return Round(plain.fits, plain.theta + weighting + correction, stage, correction)


def contribute(shard: Shard, objective: Objective, tol: float) -> Contribution:
    fit = fit_shard(shard, objective, tol)
    return (
        contribution_of(shard, objective, fit)
        if isinstance(fit, LocalFit)
        else Contribution((fit,))
    )


def contribution_of(shard: Shard, objective: Objective, fit: LocalFit) -> Contribution:
    # Rows are dealt to shards whole, so a frequency weight does not make a shard's fit steadier.
    problem, theta = Problem.local(objective, replace(shard, repeats=None)), fit.theta
    goal, basis = Goal(tol=np.inf, max_iter=0, confirms=False), Basis.identity(objective.free)
    here = ExactCurvature.at(problem, goal, theta, basis, meat=False)
    hessian = np.diag(objective.penalty.ridge) + here.point.sums.hessian
    share, skew = fit.weight / objective.moments.weight, np.zeros(len(theta))
    if not family_of(objective.model.loss).is_quadratic:
        bread = here.confirmed().metric
        mean = bread.to_whitened(here.point.gradient)
        meat = problem.total("meat", unshrunk_meat, theta, bread.whitener, mean)
        # The pooled fit follows this shard by its share, which narrows the gap between them.
        root = bread.around(meat * max(1.0 - share, 0.0))
        with np.errstate(over="ignore", invalid="ignore"):
            skew = problem.total("skew", skew_sums, theta, root)
    return Contribution((fit,), share * hessian, share * (hessian @ theta), share * skew)


def largest_shift(solution: Solution, objective: Objective) -> float:
    """How many standard errors off the intervals are that a debiased mean puts most at risk.

    Those are each coefficient's, and that along the correction, where any bias that is left lies.
    The rest of the distance is noise. Spread over d terms it adds distance**2 / d to a variance,
    which costs as much coverage as a shift of its root would. It touches every interval, and so
    counts double.
    """
    sandwich, step, correction = solution.sandwich, solution.remainder, solution.correction
    assert sandwich is not None
    assert correction is not None
    shifts = [2.0 * solution.distance / np.sqrt(solution.n_fitted(objective))]
    if size := sandwich.step_length(correction):
        plus, minus = (sandwich.step_length(step + sign * correction / size) for sign in (1, -1))
        shifts.append(abs(plus**2 - minus**2) / 4.0)
    if isinstance(sandwich.meat, np.ndarray):
        uncentred = objective.model.uncentred
        errors = np.linalg.norm(uncentred(sandwich.bread.around(sandwich.meat)), axis=1)
        shifts.append(np.max(np.abs(uncentred(step))[errors > 0] / errors[errors > 0], initial=0.0))
    return float(min(max(shifts), solution.distance))
