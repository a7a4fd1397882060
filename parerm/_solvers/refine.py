"""A cheap start, then global steps until the pooled fit is within ``tol``.

The start is the fit of a sample or the null model, without aliased terms.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis
from parerm._penalty import Penalty
from parerm._sandwich import Sandwich
from parerm._shard.rows import Shard
from parerm._solvers.corrected import CorrectedCurvature, read_at
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.kinked import solve_kinked
from parerm._solvers.lbfgs import Search
from parerm._solvers.newton import SHORTER, Curvature, best_length
from parerm._solvers.newton_cg import WideCurvature, scaled_point
from parerm._solvers.objective import closed_form, lacks_intercept
from parerm._solvers.outline import outlined
from parerm._solvers.problem import Goal, Point, Problem, Solution
from parerm._solvers.proximal import ProximalCurvature
from parerm._solvers.rank import Rank, find_rank
from parerm._solvers.route import Route, Steps
from parerm._solvers.sampled import SampledCurvature, draw_sample, sample_problem
from parerm._typing import Array
from parerm.losses._family import family_of

# In the standard errors of all rows: near enough to rule out separation.
_PILOT_TOL = 0.4


def refine(problem: Problem, route: Route, goal: Goal) -> Solution:
    if route.steps == Steps.INTERIOR:
        return solve_kinked(problem, goal)
    if route.polish:
        goal = replace(goal, polish=True, needs_sandwich=True)
    if (here := _after_first_read(problem, route, goal)) is not None:
        solution = here.solved()
        return replace(solution, stages=(f"{here.reading.start} start", *solution.stages))
    start = find_start(problem, route)
    point, n_iter, stages = None, 0, [f"{start.name} start"]
    is_likelihood = family_of(problem.objective.model.loss).is_likelihood
    if start.rank is not None and start.sample is None and not is_likelihood:
        # Far from its minimiser, a loss like Huber's has no curvature for Newton's method to use.
        point, n_iter = start.run_lbfgs(1.0, goal.max_iter // 2)
        stages.append("L-BFGS-B")
    solution = start.curvature(goal, point).solved(n_iter)
    return replace(
        start.with_aliased(solution),
        sample=start.sample if solution.sample is None else solution.sample,
        stages=(*stages, *solution.stages),
    )


def _after_first_read(problem: Problem, route: Route, goal: Goal) -> CorrectedCurvature | None:
    """None unless the first read has shown that no term is aliased or separated."""
    objective, reading = problem.objective, problem.reading
    if reading is None or route.steps != Steps.CORRECTED:
        return None
    is_constant = objective.term_sizes <= objective.moments.rounding.repeat(
        objective.model.n_outputs
    )
    if (is_constant & objective.free & objective.penalty.unpenalised).any():
        return None
    here = CorrectedCurvature.after(reading, problem, goal)
    return None if here.proposal is None else here


@dataclass(frozen=True)
class Start:
    """A first point, and what finding it has shown.

    Attributes
    ----------
    problem : without the aliased coefficients
    pilot : a sample at its fit. Unless there is an L1 penalty, it has one finite minimiser,
        which proves that all rows have one too.
    rank : the Gram matrix of all rows, if they had to be searched for aliased terms
    point : ``theta`` with its sums, if choosing it took those
    """

    name: str
    problem: Problem
    route: Route
    theta: Array
    pilot: Curvature | None = None
    rank: Rank | None = None
    sample: Shard | None = None
    point: Point | None = None

    @property
    def aliased(self) -> Array:
        return np.zeros(len(self.theta), dtype=bool) if self.rank is None else self.rank.aliased

    def with_aliased(self, solution: Solution) -> Solution:
        if self.rank is None:
            return solution
        return solution.with_aliased(self.rank.aliased, self.rank.unit_directions)

    def curvature(self, goal: Goal, point: Point | None = None) -> Curvature:
        """The route's curvature at a point that has been evaluated, or else at this start."""
        here, problem = self._curvature(goal, point), self.problem
        if self.pilot is None or point is not None:
            return here
        if here.point.loss <= self.pilot.point.loss + self.pilot.means.size:
            return here
        # The pilot predicts some row that it never saw very badly, so go only part of the way.
        null, lengths = problem.objective.start, np.concatenate([[0.0], SHORTER, [1.0]])
        length = best_length(problem, null, self.theta - null, lengths, 0.0, np.inf)
        return self._curvature(goal, problem.evaluate(null + length * (self.theta - null)))

    def _curvature(self, goal: Goal, point: Point | None) -> Curvature:
        problem, pilot, steps = self.problem, self.pilot, self.route.steps
        theta = self.theta if point is None else point.theta
        if steps == Steps.NEWTON_CG:
            problem = outlined(problem)
            if point is None and self.point is not None and self.point.theta is theta:
                point = self.point
            return WideCurvature.at(problem, goal, point or scaled_point(problem, theta))
        if steps == Steps.PROXIMAL:
            point = point or problem.evaluate(theta)
            if isinstance(pilot, ProximalCurvature) and theta is self.theta:
                pilot = replace(pilot, guide=pilot.problem, is_stale=True, n_steps=0)
                return replace(pilot, problem=problem, goal=goal, point=point)
            return ProximalCurvature.at(
                problem, goal, point, problem if pilot is None else pilot.problem
            )
        if isinstance(pilot, ExactCurvature):
            if steps == Steps.QUASI_NEWTON:
                return SampledCurvature.of(problem, goal, point or problem.evaluate(theta), pilot)
            arguments = (problem, goal, theta, pilot.point.basis)
            if steps == Steps.NEWTON:
                return ExactCurvature.at(*arguments, meat=False, is_finite=True)
            assert self.sample is not None
            reading = read_at(pilot, problem, theta, self.sample)
            return replace(CorrectedCurvature.after(reading, problem, goal), is_finite=True)
        objective, rank = problem.objective, self.rank
        basis = Basis.identity(objective.free) if rank is None else rank.basis
        is_quadratic = family_of(objective.model.loss).is_quadratic
        if rank is None or not is_quadratic:
            return ExactCurvature.at(
                problem, goal, theta, basis, meat=point is not None and goal.confirms
            )
        at_null = ExactCurvature.of(problem, goal, rank.sums, basis)
        return at_null if point is None else at_null.updated(at_null.evaluate(theta))

    def run_lbfgs(self, tol: float, max_iter: int) -> tuple[Point, int]:
        """SciPy's L-BFGS-B from here, whitened by the pilot's Hessian or by the Gram matrix."""
        problem, objective = self.problem, self.problem.objective
        penalty = objective.penalty
        if isinstance(self.pilot, ExactCurvature):
            sandwich = self.pilot.sandwich
        else:
            assert self.rank is not None
            curvature = objective.typical_curvature
            # The null model's residuals overstate the standard errors, so take a quarter of those.
            variance = self.rank.sums.means.slope_square / curvature / problem.n_effective / 4**2
            sandwich = Sandwich(self.rank.bread(objective, curvature), variance)

        def evaluate(theta: Array) -> tuple[float, Array]:
            point = problem.evaluate(theta)
            return point.loss + penalty.value(theta), point.gradient + penalty.gradient(theta)

        search = Search(evaluate, sandwich.bread, sandwich.gradient_distance, tol, max_iter)
        end = search.minimise(self.theta)
        loss = end.value - penalty.value(end.theta)
        return Point(end.theta, loss, end.gradient - penalty.gradient(end.theta)), search.n_iter


def find_start(problem: Problem, route: Route, *, needs_gram: bool = False) -> Start:
    """``needs_gram`` asks for the Gram matrix, if there is no pilot, even under a penalty."""
    if route.steps == Steps.NEWTON_CG:
        problem = outlined(problem)
    start, warm = _cold_start(problem, route, needs_gram), problem.objective.warm
    if warm is None or (
        start.rank is not None and family_of(problem.objective.model.loss).is_quadratic
    ):
        return start
    if start.pilot is not None:
        return replace(start, name="warm", theta=warm) if suits(start.pilot, warm) else start
    objective = problem.objective
    # Bounds that keep a slope from 0 may leave every fit worse than the null model.
    is_null = (
        route.steps == Steps.NEWTON_CG and not start.theta[objective.model.n_constants :].any()
    )
    if is_null and (null := closed_form(objective)) is not None:
        point = scaled_point(problem, warm)
        if point.loss + objective.penalty.value(warm) <= null:
            return replace(start, name="warm", theta=warm, point=point)
        return replace(start, problem=replace(problem, objective=replace(objective, warm=None)))
    warm = warm if start.rank is None else start.rank.without_aliased(warm)
    length = best_length(
        start.problem, start.theta, warm - start.theta, np.array([0.0, 1.0]), 0.0, np.inf
    )
    return replace(start, name="warm", theta=warm) if length else start


def suits(pilot: Curvature, theta: Array) -> bool:
    """Whether F on the sample is no higher at ``theta`` than chance would make it at the truth."""
    sample = pilot.problem
    with np.errstate(over="ignore", invalid="ignore"):
        excess = pilot.value(sample.evaluate(theta)) - pilot.value(pilot.point)
    return bool(excess <= (len(theta) + 5) * pilot.means.dispersion / sample.n_rows)


def _cold_start(problem: Problem, route: Route, needs_gram: bool) -> Start:
    objective = problem.objective
    rows = draw_sample(problem, route.sample_size)
    start = Start("null model", problem, route, objective.start, sample=rows)
    if rows is not None and not lacks_intercept(objective, rows.target):
        # One shard's pilot runs in a task, beside those of the others.
        sample = sample_problem(objective, rows, use_threads=problem.engine.n_shards > 1)
        if route.steps == Steps.PROXIMAL:
            pilot = fit_sample(sample, objective.start)
            return replace(start, name="pilot", theta=pilot.point.theta, pilot=pilot)
        if (sound := fit_pilot(sample)) is not None:
            return replace(start, name="pilot", theta=sound.point.theta, pilot=sound)
        if route.steps == Steps.CORRECTED or not needs_gram:
            start = replace(start, name="ridged pilot", theta=fit_ridged(sample).point.theta)
    if route.steps in (Steps.PROXIMAL, Steps.NEWTON_CG):
        return start
    family = family_of(objective.model.loss)
    is_curved = family.is_likelihood and not family.is_quadratic
    if is_curved and not (needs_gram or objective.has_unpenalised_slopes):
        return start
    rank = find_rank(problem, objective.start)
    problem, theta = problem.with_free(rank.basis.free), rank.without_aliased(start.theta)
    return replace(start, problem=problem, theta=theta, rank=rank)


def fit_sample(sample: Problem, theta: Array, earlier: Curvature | None = None) -> Curvature:
    """A proximal fit, to well within the sample's own errors, from an ``earlier`` one if given."""
    tol = 0.5 * np.sqrt(max(sample.n_effective / sample.n_rows, 1.0))
    goal = Goal(tol=tol, max_iter=50, is_quiet=True, confirms=False)
    if not isinstance(earlier, ProximalCurvature):
        earlier = ProximalCurvature.at(sample, goal, sample.evaluate(theta), sample)
    return replace(earlier, problem=sample, guide=sample).descended(n_iter=1)


def fit_pilot(sample: Problem) -> ExactCurvature | None:
    """The sample at its minimiser, if it has just one and that is finite."""
    start = find_start(sample, Route(steps=Steps.NEWTON), needs_gram=True)
    if start.aliased.any():
        return None
    point, _ = start.run_lbfgs(0.5 * _PILOT_TOL, max_iter=25)
    # Only the proof that the minimiser is finite needs the meat.
    goal = Goal(tol=_PILOT_TOL, max_iter=6, confirms=sample.objective.may_separate, is_quiet=True)
    pilot = start.curvature(goal, point).descended(n_iter=1).confirmed()
    assert isinstance(pilot, ExactCurvature)
    return pilot if pilot.is_within_tol and pilot.separated is None else None


def fit_ridged(sample: Problem) -> ExactCurvature:
    """A vanishing ridge on the standardised columns keeps the fit unique and finite."""
    objective = sample.objective
    extra = objective.typical_diagonal / sample.n_rows
    extra[: objective.model.n_constants] = 0.0
    ridged = sample.with_penalty(Penalty(objective.penalty.ridge + extra))
    tol = float(np.sqrt(sample.n_effective / sample.n_rows))
    goal = Goal(tol=tol, max_iter=50, is_quiet=True, confirms=False)
    here = ExactCurvature.at(
        ridged, goal, objective.start, Basis.identity(objective.free), meat=False
    )
    pilot = here.descended().confirmed()
    assert isinstance(pilot, ExactCurvature)
    return pilot
