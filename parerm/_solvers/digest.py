"""Rows that are not at hand, as the quadratic that their loss is near one point."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from parerm._penalty import Penalty
from parerm._shard.expansion import Expansion, Meat, Request
from parerm._shard.grams import expand
from parerm._shard.moments import Moments, Spread
from parerm._shard.sums import GradientSums, RowMeans, gradient_sums, line_sums
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._solvers.rank import find_rank
from parerm._solvers.sharing import Sweep
from parerm._typing import Array
from parerm.losses._family import family_of

# A digest has up to three matrices with a row and a column for each coefficient.
MOST_DIGEST_TERMS = 2000


@dataclass(frozen=True, kw_only=True)
class Digest:
    """Means over some rows, as functions of the coordinates ``axes @ theta - origin``.

    Those coordinates are nearly orthogonal, and no coordinate stands for a direction that the rows
    do not determine. So digests add with the accuracy of a QR factorisation, and their sum has
    exactly the null directions that all of them share.

    Attributes
    ----------
    centre : of the columns that theta multiplies
    hessian : None for the identity
    """

    moments: Moments
    centre: Array
    axes: Array
    origin: Array
    loss: float
    gradient: Array
    hessian: Array | None
    meat: Meat
    means: RowMeans

    @classmethod
    def of_solution(cls, objective: Objective, solution: Solution) -> Digest | None:
        """None unless the fit ended with the sandwich of all its rows."""
        sandwich, ridge = solution.sandwich, objective.penalty.ridge
        if sandwich is None or not isinstance(sandwich.meat, np.ndarray):
            return None
        if len(ridge) > MOST_DIGEST_TERMS or not objective.penalty.is_smooth:
            return None
        free, whitener = sandwich.bread.basis.free, sandwich.bread.whitener
        root = linalg.solve_triangular(whitener[free], np.eye(free.sum()), check_finite=False)
        axes = _on_all(root, free, solution.null_directions, objective)
        of_penalty = sandwich.bread.to_whitened(objective.penalty.gradient(solution.theta))
        gradient = -root @ solution.remainder[free] - of_penalty
        hessian = np.eye(len(root)) - (whitener.T * ridge) @ whitener if ridge.any() else None
        weight = 1.0 / objective.moments.n_effective
        outer = sandwich.meat + weight * np.outer(gradient, gradient)
        return cls(
            moments=objective.moments,
            centre=objective.model.centre,
            axes=axes,
            origin=axes @ solution.theta,
            loss=float(solution.loss),
            gradient=gradient,
            hessian=hessian,
            meat=Meat(outer, weight * gradient, weight),
            means=replace(solution.means, pearson=solution.pearson, n_flat=0),
        ).about_means(objective)

    @classmethod
    def of_rows(cls, problem: Problem, theta: Array) -> Digest:
        """The exact sums at ``theta``, whatever the rows leave undetermined."""
        objective = problem.objective
        unpenalised = problem.with_penalty(Penalty(np.zeros(len(theta))))
        rank = find_rank(unpenalised, theta)
        basis, free = rank.basis, rank.basis.free
        sums = problem.expand(theta, Request(basis=basis))
        assert sums.hessian is not None
        assert sums.meat is not None
        inverse = basis.coordinates(np.eye(len(theta)))[np.ix_(free, free)]
        axes = _on_all(inverse, free, (rank.unit_directions,), objective)
        return cls(
            moments=objective.moments,
            centre=objective.model.centre,
            axes=axes,
            origin=axes @ theta,
            loss=sums.loss,
            gradient=sums.gradient[free],
            hessian=basis.restrict(sums.hessian),
            meat=Meat(basis.restrict(sums.meat.outer), sums.meat.first[free], sums.meat.weight),
            means=sums.means,
        ).about_means(objective)

    def about_means(self, objective: Objective) -> Digest:
        """Without the values of single rows that a fit takes as centres, or their layout."""
        mean, has_intercept = self.moments.terms.mean, objective.free[: self.n_outputs].any()
        centre = np.where((np.arange(len(mean)) > 0) & has_intercept, mean, 0.0)
        is_dense = np.ones(len(mean), dtype=bool)
        moments = replace(self.moments, typical=centre, row_cost=1.0 * len(mean), is_dense=is_dense)
        return replace(self.centred_at(centre), moments=moments)

    @property
    def n_outputs(self) -> int:
        return self.moments.target.mean.size

    def centred_at(self, centre: Array) -> Digest:
        by_term = self.axes.reshape(len(self.axes), len(centre), self.n_outputs)
        shifted = by_term + (self.centre - centre)[:, None] * by_term[:, :1]
        return replace(self, centre=centre, axes=shifted.reshape(self.axes.shape))

    def in_terms(self, own: Sequence[Hashable], terms: Sequence[Hashable]) -> Digest:
        """For a model of these terms. One that is not among its ``own`` is 0 on its rows."""
        position = {term: j for j, term in enumerate(own)}
        taken = np.array([position.get(term, len(own)) for term in terms])

        def pick(values: Array) -> Array:
            return np.asarray(np.concatenate([values, np.zeros_like(values[:1])])[taken])

        moments, by_term = self.moments, self.axes.T.reshape(len(own), self.n_outputs, -1)
        spread = Spread(pick(moments.terms.mean), pick(moments.terms.variance))
        masks: dict[str, Any] = {
            name: pick(getattr(moments, name)) for name in ("is_dense", "is_single")
        }
        return replace(
            self,
            moments=replace(moments, terms=spread, typical=pick(moments.typical), **masks),
            centre=pick(self.centre),
            axes=pick(by_term).reshape(len(terms) * self.n_outputs, -1).T,
        )

    def times_hessian(self, values: Array) -> Array:
        return values if self.hessian is None else np.asarray(self.hessian @ values)

    def at(self, theta: Array) -> tuple[float, Array]:
        """The mean loss, and its gradient in the coordinates."""
        step = self.axes @ theta - self.origin
        gradient = self.gradient + self.times_hessian(step)
        return self.loss + 0.5 * float(np.dot(self.gradient + gradient, step)), gradient

    def expansion(self, objective: Objective, theta: Array, request: Request) -> Expansion:
        """As a sweep over the rows would give it, at their own total weight."""
        basis, axes, (loss, gradient) = request.basis, self.axes.copy(), self.at(theta)
        axes[:, basis.replaced] = self.axes @ basis.directions
        hessian = diagonal = meat = None
        if request.hessian:
            scale = 1.0 / objective.typical_curvature if request.hessian == "gram" else 1.0
            hessian = scale * axes.T @ self.times_hessian(axes)
            diagonal = scale * (self.axes * self.times_hessian(self.axes)).sum(axis=0)
        means, outer, weight = self.means, self.meat.outer, self.meat.weight
        if family_of(objective.model.loss).is_quadratic:
            # The residuals' squares have grown by exactly this. Which rows bear it is not known.
            loss = max(loss, 0.0)
            growth = 2.0 * max(loss - self.loss, 0.0)
            outer = outer + weight * growth * self.times_hessian(np.eye(len(outer)))
            means = replace(means, size=loss, slope_square=2.0 * loss)
        if request.meat:
            first = self.meat.first + weight * (gradient - self.gradient)
            meat = Meat(axes.T @ outer @ axes, first @ axes, weight)
        n_rows = self.moments.n_rows
        return Expansion(
            theta, self.centre, n_rows, loss, gradient @ axes, hessian, diagonal, meat, means
        )


def _on_all(
    on_free: Array, free: Array, null_directions: Sequence[Array], objective: Objective
) -> Array:
    """A map of the free coefficients, extended to all so that no null direction changes it."""
    axes = np.zeros((len(on_free), len(free)))
    axes[:, free] = on_free
    dropped = objective.free & ~free
    if dropped.any():
        directions = np.hstack(null_directions)
        axes[:, dropped] = -np.linalg.solve(directions[dropped].T, (axes @ directions).T).T
    if (q := objective.model.n_outputs) > 1:
        # Nor does a shift of all classes, which is why the first may have been pinned.
        by_term, pinned = axes.reshape(len(axes), -1, q), ~objective.free[::q]
        by_term[:, pinned, 0] = -by_term[:, pinned, 1:].sum(axis=2)
    return axes


def with_digests(problem: Problem, digests: Sequence[Digest]) -> Problem:
    """The problem whose sweeps add these to the engine's rows, if it has any."""
    objective, engine = problem.objective, problem.engine
    placed = [digest.centred_at(objective.model.centre) for digest in digests]

    def total(sweep: Sweep) -> Any:
        parts = [_answer(digest, objective, sweep) for digest in placed]
        return sum(parts[1:], parts[0] + sweep.run(engine) if engine.n_shards else parts[0])

    return replace(problem, share=total)


def _answer(digest: Digest, objective: Objective, sweep: Sweep) -> Any:
    share, (_, theta, *others) = digest.moments.weight / objective.moments.weight, sweep.arguments
    if sweep.function is expand:
        return digest.expansion(objective, theta, *others).scaled(share)
    if sweep.function is gradient_sums:
        loss, gradient = digest.at(theta)
        return GradientSums(share, share * loss, share * gradient @ digest.axes)
    assert sweep.function is line_sums
    step, lengths = others
    points, along = [digest.at(theta + length * step) for length in lengths], digest.axes @ step
    return share * np.array([(loss, gradient @ along) for loss, gradient in points]).T
