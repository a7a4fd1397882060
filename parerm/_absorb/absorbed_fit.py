"""A fit with absorbed factors, as a problem and a solution like any other."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from parerm._absorb.elimination import Eliminator
from parerm._absorb.factor_spec import Spec
from parerm._absorb.normalising import Normalised, normalised
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_newton import (
    Assessment,
    Assessor,
    PanelFit,
    Trial,
    first_sweep,
    score_weights,
)
from parerm._design import Basis
from parerm._sandwich import Bread, Sandwich
from parerm._solvers.newton import POLISHED, descend
from parerm._solvers.null import null_loss
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._typing import Array
from parerm.losses._family import family_of

# Up to this many rows times terms, sweeps cost next to nothing, and the fit is polished.
_MOST_POLISHED_CELLS = 100_000
# The effects are solved for iteratively, so the last two digits would each cost a sweep.
_POLISHED = 100.0 * POLISHED


@dataclass(frozen=True, kw_only=True)
class AbsorbedProblem(Problem):
    """The objective is of the slopes, and the engine has the kept rows without their levels.

    Attributes
    ----------
    nested : the factors whose every level lies within one cluster of some clustering
    warm : earlier coefficients, and their effects by the graph's levels
    first : the sweep that measured the rows, until the first fit takes it and frees its tables
    """

    loaded: Loaded
    specs: tuple[Spec, ...]
    nested: frozenset[int]
    warm: tuple[Array, Array] | None = None
    first: list[Trial] = field(default_factory=list)

    def starting_from(self, solution: Solution) -> AbsorbedProblem:
        assert isinstance(solution, AbsorbedSolution)
        columns = solution.fit.end.columns
        is_finite = not (solution.separated.any() or solution.estimate.effects.n_diverging)
        # Least squares takes one step from anywhere.
        if not is_finite or family_of(self.objective.model.loss).is_quadratic:
            return self
        return replace(self, warm=(columns.coef[:, 0], columns.table[:, 0].copy()))


@dataclass(frozen=True, kw_only=True)
class AbsorbedSolution(Solution):
    """``theta`` starts with the mean of the effects. The sandwich is the slopes' alone."""

    fit: PanelFit
    estimate: Normalised

    @property
    def n_absorbed(self) -> int:
        return 1 + sum(self.estimate.n_parameters)

    def n_fitted(self, objective: Objective) -> int:
        return super().n_fitted(objective) + self.n_absorbed


def fit_absorbed(problem: AbsorbedProblem, goal: Goal) -> AbsorbedSolution:
    loaded, objective, panels = problem.loaded, problem.objective, problem.loaded.panels
    loss, moments, first = objective.model.loss, objective.moments, problem.first
    if not first:
        first.append(first_sweep(loaded, loss, problem.warm, measures=False))
    is_small = sum(panels.lengths) * loaded.schema.n_terms <= _MOST_POLISHED_CELLS
    tol = min(goal.tol, _POLISHED) if is_small and panels.shards.is_cached else goal.tol
    assessor = Assessor(loaded, objective, goal, tol, Eliminator(panels.graph))
    stages = [f"{'warm' if first[0].is_warm else 'cold'} start", "Newton with absorbed factors"]
    end = cast(Assessment, descend(assessor.start(first.pop())).end)
    stages += filter(None, [assessor.eliminator.route])
    fit = PanelFit(end, problem.nested, "; ".join(stages))
    estimate, null = normalised(loaded, fit, problem.specs), None
    if not goal.is_quiet:
        # The null model is one constant, on the rows that were kept.
        null = null_loss(problem.engine, Objective.of(loss, moments.of_intercept(), 0.0, True, 0))
    return AbsorbedSolution(
        theta=estimate.coef,
        loss=float(end.totals.loss / moments.weight),
        n_iter=end.n_steps,
        converged=end.converged,
        distance=end.distance,
        distance_is_estimate=True,
        remainder=end.step[0],
        aliased=np.append(False, end.orthogonal.is_aliased) & objective.free,
        separated=estimate.separated,
        sandwich=_sandwich(end, objective),
        is_complete=end.is_complete,
        pearson=float(end.totals.pearson / moments.weight),
        n_flat=end.totals.n_flat,
        stages=tuple(stages),
        null_loss=null,
        gradient=end.gradient,
        fit=fit,
        estimate=estimate,
    )


def _sandwich(end: Assessment, objective: Objective) -> Sandwich:
    """On the scale of the mean loss, where the sweeps' sums are on that of the summed loss."""
    weight, whitener = objective.moments.weight, end.orthogonal.whitener
    scores = score_weights(
        whitener, end.basis, objective.penalty.gradient(end.columns.coef[:, 0])[1:]
    )
    basis = Basis.identity(np.arange(len(objective.free)) > 0)
    bread = Bread(basis, end.basis @ whitener * np.sqrt(weight), np.zeros(0, dtype=bool))
    return Sandwich(bread, scores.T @ end.totals.meat @ scores / weight)
