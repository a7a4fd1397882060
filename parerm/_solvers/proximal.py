"""Proximal quasi-Newton steps: each minimises a quadratic plus the penalty exactly."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._sandwich import Bread, factorise
from parerm._shard.expansion import Expansion, Request
from parerm._solvers.newton import Curvature
from parerm._solvers.problem import Goal, Point, Problem
from parerm._solvers.quadratic import minimise_quadratic
from parerm._solvers.route import Steps
from parerm._solvers.sampled import keeps_its_hessian, meats_of_parts
from parerm._typing import Array

# The matrices are formed again after this many steps: by then a sample has shown itself poor,
# and is given up for all rows.
_STEPS_PER_HESSIAN = 5
_STEPS_PER_SAMPLE = 20


@dataclass(frozen=True, kw_only=True)
class ProximalCurvature(Curvature):
    """A Hessian that BFGS updates.

    Attributes
    ----------
    guide : the rows from which the matrices are formed: a sample, or all
    anchor, hessian : where the loss's Hessian was formed, and what the steps have made of it
    meats : M, or its estimates from parts of a sample
    """

    kind = Steps.PROXIMAL

    guide: Problem
    anchor: Array
    hessian: Array
    meats: list[Array]

    @classmethod
    def at(cls, problem: Problem, goal: Goal, point: Point, guide: Problem) -> ProximalCurvature:
        sums = guide.expand(point.theta, Request(basis=Basis.identity(problem.objective.free)))
        return cls.of(problem, goal, point, guide, sums)

    @classmethod
    def of(
        cls, problem: Problem, goal: Goal, point: Point, guide: Problem, sums: Expansion
    ) -> ProximalCurvature:
        assert sums.meat is not None
        assert sums.hessian is not None
        # A little curvature for every coefficient, so that an empty column divides by no zero.
        hessian = sums.hessian + np.diag(1e-30 * problem.objective.typical_diagonal)
        return cls(
            problem=problem,
            goal=goal,
            point=point,
            means=sums.means,
            diagonal=hessian.diagonal(),
            guide=guide,
            anchor=point.theta,
            hessian=hessian,
            meats=[sums.meat.about(sums.gradient)],
        )

    @property
    def is_estimate(self) -> bool:
        return self.guide.is_sample

    @cached_property
    def metric(self) -> Bread:
        basis = Basis.identity(self.problem.objective.free)
        return Bread.of(basis.restrict(self.damped_hessian), basis)

    @property
    def damped_hessian(self) -> Array:
        """Collinear columns leave the Hessian singular, and a metric must not be."""
        ridge = self.problem.objective.penalty.ridge
        return self.hessian + np.diag(ridge + 1e-4 * self.diagonal)

    def step(self) -> Array:
        objective, theta = self.problem.objective, self.point.theta
        hessian = self.hessian + np.diag(objective.penalty.ridge)
        gradient, penalty = self.smooth_gradient(self.point), objective.penalty
        return minimise_quadratic(hessian, gradient, theta, penalty, objective.free) - theta

    def distance_of(self, point: Point) -> float:
        objective, subgradient = self.problem.objective, self.subgradient(point)
        # A coefficient that the penalty holds at a kink has no error to measure.
        active = np.flatnonzero(objective.free & objective.penalty.active(point.theta, subgradient))
        own = np.ix_(active, active)
        variance = max(self.means.dispersion / self.problem.n_effective, 1e-200)
        ridge = objective.meat_ridge * variance
        roots = (factorise(meat[own] + ridge * self.hessian[own]) for meat in self.meats)
        whitened = (linalg.solve_triangular(root, subgradient[active], "T") for root in roots)
        return float(max(map(np.linalg.norm, whitened)))

    def updated(self, point: Point) -> Curvature:
        is_sampled = self.is_estimate and self.guide is not self.problem
        if self.n_steps >= (_STEPS_PER_SAMPLE if is_sampled else _STEPS_PER_HESSIAN):
            guide = self.problem if is_sampled else self.guide
            return ProximalCurvature.at(self.problem, self.goal, point, guide)
        step, change = point.theta - self.point.theta, point.gradient - self.point.gradient
        hessian, expected = self.hessian, self.hessian @ step
        believed, seen = np.dot(step, expected), np.dot(step, change)
        if seen > 1e-4 * believed > 0 and np.sqrt(seen) > 100 * self.gradient_noise:
            hessian = hessian + np.outer(change, change / seen)
            hessian -= np.outer(expected, expected / believed)
        return replace(self, point=point, hessian=hessian, is_stale=True, n_steps=self.n_steps + 1)

    def confirmed(self) -> Curvature:
        needs_parts = self.is_estimate and len(self.meats) == 1
        return self.refreshed(self.point) if self.is_stale or needs_parts else self

    def refreshed(self, point: Point) -> Curvature:
        here, guide = replace(self, point=point, is_stale=False), self.guide
        if not (guide.is_sample and keeps_its_hessian(guide, point.theta - self.anchor)):
            here = ProximalCurvature.at(self.problem, self.goal, point, guide)
        if not guide.is_sample:
            return here
        basis = Basis.identity(self.problem.objective.free)
        return replace(here, meats=meats_of_parts(guide, point.theta, basis, point.gradient))

    def fallback(self) -> Curvature | None:
        if not self.is_estimate or self.guide is self.problem:
            return super().fallback()
        return ProximalCurvature.at(self.problem, self.goal, self.point, self.problem)
