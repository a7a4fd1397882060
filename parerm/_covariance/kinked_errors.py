"""The errors of a kinked loss's fit, whose bread is a density that has to be estimated too.

Leverages and the meat are those of least squares on the rows' slopes. The density then maps the
result to the coefficients, and its noise takes degrees of freedom.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._cached import cached_property
from parerm._covariance.estimate import Covariance, with_unseen
from parerm._covariance.influence import DenseInfluence
from parerm._sandwich import Sandwich, unit_rows
from parerm._solvers.density import Density
from parerm._solvers.kinked import KinkedSolution
from parerm._solvers.problem import Problem
from parerm._typing import Array

# On the rarer side of the kink: the rows that an interval needs, and those among the rows that its
# term rests on.
FEWEST_TAIL_ROWS, _FEWEST_OWN_TAIL_ROWS = 8.0, 1.5
# Ties may be this many standard deviations of the count of rows on one side. With more, the
# estimate jumps between a few values.
_MOST_TIES = 2.0


@dataclass(frozen=True, kw_only=True)
class KinkedInfluence(DenseInfluence):
    """Its solution has the sandwich of an even density, and ``true_whitener`` maps from there."""

    density: Density
    true_whitener: Array

    @classmethod
    def of(cls, problem: Problem, solution: KinkedSolution, n_ways: int) -> KinkedInfluence:
        density, true, objective = solution.density, solution.sandwich, problem.objective
        assert density is not None
        assert true is not None
        basis, size = density.basis, len(solution.theta)
        ridge = basis.add_diagonal(np.zeros((size, size)), objective.penalty.ridge)
        even = density.bread(ridge, is_even=True)
        change = np.linalg.solve(true.bread.root, even.root)
        sandwich = Sandwich(even, change.T @ true.meat @ change)
        theta = solution.theta + solution.remainder
        objective = replace(objective, model=replace(objective.model, loss=density.loss))
        return cls(
            objective=objective,
            solution=replace(solution, theta=theta, remainder=0.0 * theta, sandwich=sandwich),
            n_ways=n_ways,
            problem=replace(problem, objective=objective),
            density=density,
            true_whitener=true.bread.whitener @ np.linalg.inv(change).T,
        )

    @cached_property
    def whitener(self) -> Array:
        return self.objective.model.uncentred(self.true_whitener)

    def gap(self, clustered: object) -> float:
        """The trace of H^-1 M."""
        meat = (self.cluster_meat if self.n_ways else self.row_meat).outer
        free = self.density.basis.free
        return float(
            np.trace(np.linalg.solve(self.directions[free], self.true_whitener[free]) @ meat)
        )

    def allowing_for_density(self, covariance: Covariance) -> Covariance:
        """With fewer degrees of freedom, and without the errors that no normal law describes."""
        density, has_error = self.density, self.listed_with_error
        counts = np.where(has_error, self.effective_counts(()), 1.0).clip(min=1.0)
        n_rows, tail = self.objective.moments.n_effective, density.tail
        in_window = density.n_window * np.minimum(counts / n_rows, 1.0)
        if covariance.df is not None:
            noise = (1.0 - density.prior) ** 2 / in_window + 1.0 / density.n_window
            df = 1.0 / (1.0 / covariance.df + noise)
            covariance = replace(
                covariance, df=np.where(has_error, df.clip(min=1.0), covariance.df)
            )

        root = self._bread.root
        contrasts = unit_rows(self.objective.model.uncentred(self.directions))[0]
        tied, whole = (
            np.einsum("jk,jk->j", contrasts @ (root.T @ gram @ root), contrasts)
            for gram in (density.tied, density.gram)
        )
        is_thin = counts * tail < _FEWEST_OWN_TAIL_ROWS
        is_thin |= n_rows * tail < FEWEST_TAIL_ROWS
        is_tied = tied > _MOST_TIES * whole * np.sqrt(tail * (1.0 - tail) / counts)
        withheld = np.flatnonzero(has_error & (is_thin | is_tied))
        if not len(withheld):
            return covariance
        assert covariance.root is not None
        sizes = unit_rows(covariance.root)[1] + 1e-10 * unit_rows(self.whitener)[1]
        unseen = np.zeros((len(sizes), len(withheld)))
        unseen[withheld, np.arange(len(withheld))] = 10.0 * sizes[withheld]
        return with_unseen(covariance, unseen)
