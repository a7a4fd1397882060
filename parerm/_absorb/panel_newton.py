"""Newton's method with absorbed factors, in one sweep for each step.

Least squares takes two sweeps: one to solve, and one to measure the distance and sum the meat.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from parerm._absorb.elimination import Eliminator
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_rounds import Swept
from parerm._absorb.panel_step import Assessment, Assessor, Columns, allowed_drift, can_fade
from parerm._absorb.panel_sums import Sweep
from parerm._shard.moments import Moments
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# Far from the fit, no row asks for a step of over 1 / this. Small levels would overshoot otherwise.
_LIKELIHOOD_DAMPING = 0.2
_LEAST_DAMPING = 1e-10
_MOST_TRIALS = 20
# Small problems go on to this distance, since their sweeps cost next to nothing.
_POLISHED, _MOST_POLISHED_CELLS = 1e-8, 100_000
# Rows whose curvature is fading keep the columns drifting, but add nothing to the meat.
_LASTING_DRIFT = 1e-3


@dataclass(frozen=True, kw_only=True)
class PanelProblem:
    """What to fit.

    Attributes
    ----------
    alpha : gives each slope's ridge on the mean loss, from the total weight
    check : is shown the moments and the nested factors, before the first step
    warm : an earlier model's coefficients, and its effects by the graph's levels
    """

    loss: Loss
    alpha: Callable[[float], Array]
    tol: float
    max_iter: int
    has_keyed_clusters: bool
    check: Callable[[Moments, frozenset[int]], None]
    warm: tuple[Array, Array] | None = None


@dataclass(frozen=True, kw_only=True)
class PanelFit:
    """Where the steps ended.

    Attributes
    ----------
    swept : the last sweep, whose slopes' columns were those of ``basis``
    nested : the factors whose every level lies within one cluster of some clustering
    is_complete : whether every row is predicted perfectly
    """

    end: Assessment
    swept: Swept
    basis: Array
    moments: Moments
    nested: frozenset[int]
    n_iter: int
    converged: bool
    is_complete: bool
    route: str
    eliminator: Eliminator

    @property
    def cell_weights(self) -> Array | None:
        """The final curvature of each of the graph's cells, or None if all are 1."""
        return self.eliminator.cell_weights

    def solve_effects(self, right: Array) -> Array:
        """A solution of D'WD v = right at the final curvatures, with a row for each level.

        D'WD is singular with several factors, so each column must be D' times some vector.
        """
        return self.eliminator.solve_closely(right)


def fit_panels(loaded: Loaded, problem: PanelProblem) -> PanelFit:
    return _Descent(loaded, problem).run()


class _Descent:
    def __init__(self, loaded: Loaded, problem: PanelProblem) -> None:
        self.loaded, self.problem, self.panels = loaded, problem, loaded.panels
        self.family = family = family_of(problem.loss)
        self.is_glm = family.is_likelihood and not family.is_quadratic
        self.damping = _LIKELIHOOD_DAMPING if self.is_glm else float(not family.is_likelihood)
        is_small = sum(self.panels.lengths) * loaded.schema.n_terms <= _MOST_POLISHED_CELLS
        self.tol = min(problem.tol, _POLISHED if is_small and self.panels.is_cached else np.inf)
        self.distances = [np.inf, np.inf, np.inf]

    def run(self) -> PanelFit:
        problem, (columns, swept, is_warm) = self.problem, self._first_sweep()
        assert swept.moments is not None
        own = self.panels.cluster_factor
        nested = frozenset([f for f, _ in swept.nests or ()] + ([] if own is None else [own]))
        problem.check(swept.moments, nested)
        assessor = Assessor(
            loss=problem.loss,
            moments=swept.moments,
            alpha=problem.alpha(swept.moments.weight),
            tol=self.tol,
            least_target=self.loaded.least_target,
            eliminator=Eliminator(self.panels.graph),
        )
        here = assessor.assess(columns, swept, None)
        if self.is_glm and not is_warm:  # that sweep was of a quadratic, and not of the loss
            here = replace(here, objective=np.inf)
        least_curvature = 1e-9 * here.curvatures.sum() * can_fade(problem.loss)
        n_iter, n_rounded, is_last = 0, 0, False
        while True:
            n_iter += 1
            is_last = is_last or n_iter == problem.max_iter or self._expects_arrival()
            del swept, columns
            columns, swept, is_stuck = self._searched(assessor, here, is_last)
            here = assessor.assess(columns, swept, here)
            self.distances.append(here.distance)
            self.panels.meter.reached(here.columns.coef[:, 0], here.distance)
            n_rounded += here.is_at_rounding
            is_complete = bool(here.curvatures.sum() < least_curvature)
            is_settled = not (here.may_diverge or here.orthogonal.is_unsettled.any())
            is_settled &= self.damping <= _LEAST_DAMPING
            is_done = is_settled and (self._has_arrived(here) or n_rounded > 1)
            is_done |= is_complete or is_stuck or n_iter >= problem.max_iter
            if is_done and is_last:
                break
            is_last = is_done
        is_within = here.distance <= problem.tol and here.drift <= max(problem.tol, _LASTING_DRIFT)
        route = f"{'warm' if is_warm else 'cold'} start; Newton with absorbed factors"
        return PanelFit(
            end=here,
            swept=swept,
            basis=columns.coef[1:, 1:],
            moments=assessor.moments,
            nested=nested,
            n_iter=n_iter,
            converged=is_complete or (is_settled and (is_within or not here.distance)),
            is_complete=is_complete,
            route="; ".join(filter(None, [route, assessor.eliminator.route])),
            eliminator=assessor.eliminator,
        )

    def _first_sweep(self) -> tuple[Columns, Swept, bool]:
        """At the warm start if that suits the rows, which the last result says."""
        if self.problem.warm is not None:
            columns = self._start()
            columns.coef[:, 0], columns.table[:, 0] = self.problem.warm
            columns.table[: self.panels.graph.n_first, 0] += columns.coef[0, 0]
            columns.coef[0, 0] = 0.0
            swept = self._sweep(columns)
            assert swept.totals is not None
            # Newton's method comes down from an exponential's heights by only 1 a step.
            gradient, curvatures = swept.by_level[:, 0], swept.by_level[:, -1]
            is_near = (
                np.abs(gradient) < np.where(gradient < 0, 0.99 / self.damping, 0.999) * curvatures
            )
            if np.isfinite(swept.totals.products).all() and (is_near.all() or not self.is_glm):
                return columns, swept, True
        columns = self._start()
        start_mean = self.loaded.target_mean if self.is_glm else None
        return columns, self._sweep(columns, start_mean=start_mean), False

    def _start(self) -> Columns:
        n_terms, graph = self.loaded.schema.n_terms, self.panels.graph
        coef, table = np.eye(n_terms), np.zeros((graph.bounds[-1], n_terms))
        with np.errstate(all="ignore"):
            constant = self.family.link.function(np.asarray(self.loaded.target_mean))
        coef[0, 0], table[: graph.n_first, 0] = 0.0, constant if np.isfinite(constant) else 0.0
        return Columns(coef, table)

    def _expects_arrival(self) -> bool:
        """Whether the next sweep should sum the meat too, by the quadratic rate of the last."""
        before, last = self.distances[-2:]
        if self.family.is_quadratic or last <= 10.0 * self.tol:
            return True
        return bool(np.isfinite(before) and last**3 <= 10.0 * self.tol * before**2)

    def _has_arrived(self, here: Assessment) -> bool:
        if here.distance <= self.tol and here.drift <= allowed_drift(self.tol):
            return True
        # Past the user's tol, steps that no longer gain much are not worth taking.
        is_slow = here.distance > 0.1 * self.distances[-3] or here.distance <= self.tol
        is_within = max(self.distances[-3:]) <= self.problem.tol
        return is_slow and is_within and here.drift <= min(_LASTING_DRIFT, 1e3 * self.problem.tol)

    def _sweep(
        self,
        columns: Columns,
        last: Assessment | None = None,
        *,
        is_last: bool = False,
        start_mean: float | None = None,
    ) -> Swept:
        influences = None
        if is_last and last is not None:
            scales = np.sqrt(last.orthogonal.inverse_pivots)
            influences = columns.coef[1:, 1:] * scales
            lengths = np.abs(influences).max(axis=1, initial=np.finfo(float).tiny)
            influences = influences / lengths[:, None] * scales
        has_new_curvatures = last is None or not self.family.is_quadratic
        sweep = Sweep(
            loss=self.problem.loss,
            coef=columns.coef,
            is_first=last is None,
            wants_cells=bool(self.panels.graph.places) and has_new_curvatures,
            start_mean=start_mean,
            damping=self.damping if start_mean is None else 0.0,
            influences=influences,
            cluster_factor=self.panels.cluster_factor,
        )
        return self.panels.sweep(columns.table, sweep, self.problem.has_keyed_clusters)

    def _searched(
        self, assessor: Assessor, here: Assessment, is_last: bool
    ) -> tuple[Columns, Swept, bool]:
        """The sweep at the first part of the step that is found to lower the objective.

        If none does, it is at the same point, and the last result is true.
        """
        columns, damping, length = here.columns, self.damping, 1.0
        origin = columns.coef[:, 0].copy(), columns.table[:, 0].copy()
        for trial in range(_MOST_TRIALS + 1):
            self.damping = self._damping(damping, here, is_last, has_failed=trial > 0)
            length *= trial < _MOST_TRIALS
            columns.coef[:, 0] = origin[0] + length * here.step[0]
            columns.table[:, 0] = origin[1] + length * here.step[1]
            swept = self._sweep(columns, here, is_last=is_last)
            totals = swept.totals
            assert totals is not None
            rise = assessor.objective(columns, totals) - here.objective
            is_finite = np.isfinite(
                [totals.size, totals.slope_squares, *totals.products.flat]
            ).all()
            if self.family.is_quadratic or (is_finite and rise <= 1e-11 * totals.size):
                break
            # The lowest point of a parabola through what is known.
            drop = length * here.gain
            length *= max(0.5 * drop / (drop + rise), 0.1) if is_finite else 0.1
        return columns, swept, not length

    def _damping(self, last: float, here: Assessment, is_last: bool, *, has_failed: bool) -> float:
        if self.family.is_quadratic:
            return 0.0
        if self.is_glm:
            is_far = here.distance > 1.0 and not is_last and np.abs(here.step[1]).max() > 1.0
            return _LIKELIHOOD_DAMPING if is_far or has_failed else 0.0
        if has_failed:
            return min(10.0 * last, 1.0)
        return max(last * (0.5 if here.distance > 0.01 else 1e-3), _LEAST_DAMPING)
