"""The errors of averages of predictions, which absorbed effects move as well as the slopes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._covariance.absorbed import AbsorbedInfluence
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.estimate import meat_of
from parerm._covariance.meats import MeatSums
from parerm._shard.cluster_sums import membership
from parerm._typing import Array


def errors_of_averages(
    fit: AbsorbedInfluence,
    of_terms: Array,
    of_effects: Array,
    cov_type: str,
    dispersion: float | None,
    *,
    are_predictions: bool,
) -> Array:
    """From each average's gradients in the terms and in the effects, as columns."""
    kind, n = COV_TYPES[cov_type], fit.objective.moments.targets.n_observations
    influence = _WithEffects(
        objective=fit.objective,
        solution=fit.solution,
        n_ways=fit.n_ways,
        panels=fit.panels,
        plain=fit,
        of_effects=of_effects,
        responses=fit.weight * fit.fit.solve_effects(of_effects),
    )
    of_slopes = of_terms.T @ fit.directions + of_effects.T @ fit.level_directions
    gradients = np.hstack([of_slopes, np.eye(len(of_slopes))])
    sums, factor = meat_of(influence, kind, dispersion, with_df=False), 1.0
    if kind.correction:
        n_clusters = 0 if sums.n_clusters is None else int(sums.n_clusters.min())
        factor = kind.correction(n, n - fit.n_spent(by_cluster=kind.needs_clusters), n_clusters)

    def variances(meat: Array) -> Array:
        return np.asarray(factor * np.einsum("jk,jk->j", gradients @ meat, gradients))

    ways = range(fit.n_ways * kind.needs_clusters)
    unseen = [_unseen(fit, of_effects, way, are_predictions=are_predictions) for way in ways]
    total = variances(sums.outer) + sum(unseen)
    if sums.by_way is not None:
        # Inclusion and exclusion is noisy, and can give less than one clustering does alone.
        alone = [variances(meat) + own for meat, own in zip(sums.by_way, unseen, strict=True)]
        total = np.max([total, *alone], axis=0)
    return np.asarray(np.sqrt(total.clip(min=0)))


def _unseen(fit: AbsorbedInfluence, of_effects: Array, way: int, *, are_predictions: bool) -> Array:
    """The variance that the residuals' sums by cluster cannot show.

    Residuals sum to 0 within a level, so a cluster that holds a whole level shows none of the noise
    in its effect. That noise is taken to be that of independent rows. But dependent rows could
    give an average prediction far more, so there the effects count as drawn with their clusters.
    """
    end, panels, nests = fit.fit.end, fit.panels, fit.fit.nests
    nested = [factor for factor, own in nests if own == way]
    if not nested:
        return np.zeros(of_effects.shape[1])
    factor = min(nested, key=panels.order.tolist().index)  # the one with most levels
    levels, n = panels.levels(factor), fit.objective.moments.targets.n_observations
    gradients, curvatures = of_effects[levels], end.curvatures[levels]
    dispersion = end.totals.gradient_squares / curvatures.sum() * n / max(n - fit.n_fitted, 1)
    by_rows = np.asarray(dispersion / curvatures @ np.square(gradients))
    if not are_predictions:
        return by_rows
    found = fit.solution.estimate.effects.factors[factor].values
    effects, totals = found[~np.isnan(found), None], gradients.sum(axis=0)
    means = (gradients * effects).sum(axis=0) / np.where(totals != 0, totals, 1.0)
    sums = gradients * (effects - means)
    if (clusters := nests[factor, way]) is not None:
        sums = membership(clusters[levels])[1] @ sums
    drawn = np.square(sums).sum(axis=0) * len(sums) / max(len(sums) - 1, 1)
    return np.asarray(np.maximum(by_rows, drawn))


@dataclass(frozen=True, kw_only=True)
class _WithEffects(AbsorbedInfluence):
    """After the slopes' coordinates, each average has one in the effects.

    Attributes
    ----------
    plain : the influence on the slopes alone
    of_effects, responses : the averages' gradients in the effects, and the effects' inverse Hessian
        times those
    """

    plain: AbsorbedInfluence
    of_effects: Array
    responses: Array

    @cached_property
    def directions(self) -> Array:
        return np.pad(self.plain.directions, [(0, 0), (0, self.responses.shape[1])])

    @property
    def level_directions(self) -> Array:
        return np.hstack([self.plain.level_directions, self.responses])

    def model_meat(self) -> Array:
        meat, size = super().model_meat(), self.n_slopes
        meat[size:, size:] = meat[-1, -1] * self.of_effects.T @ self.responses
        return meat

    @cached_property
    def row_meat(self) -> MeatSums:
        return self._sum_rows()

    @cached_property
    def cluster_meat(self) -> MeatSums:
        return self._sum_clusters()

    def adjusted_cluster_meat(self, power: float, *, with_df: bool) -> MeatSums:
        if not self.is_nested:
            return self.plain.crossed(power, False, self.of_effects)
        sums, count = self.plain.adjusted_cluster_meat(power, with_df=False), len(self.responses.T)
        return replace(sums, outer=linalg.block_diag(sums.outer, np.zeros((count, count))))
