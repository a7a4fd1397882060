"""The slopes' covariance beside absorbed factors, with fixest's small-sample factors."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_newton import PanelFit
from parerm._absorb.panel_step import score_weights
from parerm._absorb.partialled import leverage_meat_of, partialled_shard
from parerm._covariance.clustered import (
    Clustered,
    checked_counts,
    leverage_adjusted_meat,
    repaired_root,
)
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.estimate import Covariance, check_residual_df, warn_of_pinned_rows
from parerm._design import Basis
from parerm._sandwich import Bread
from parerm._shard.meats import MeatSums, Whitening
from parerm._shard.score_sums import effective_counts_of
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm._typing import Array
from parerm.losses._family import family_of


@dataclass(frozen=True, kw_only=True)
class AbsorbedErrors:
    """All that the covariance is made from.

    Attributes
    ----------
    objective : of the slopes alone, with no centre
    alpha : each slope's ridge on the mean loss
    n_parameters : what each factor adds to the rank, beside one constant
    """

    loaded: Loaded
    fit: PanelFit
    objective: Objective
    alpha: Array
    n_parameters: list[int]
    dispersion: float | None

    def covariance(self, cov_type: str, n_ways: int, *, use_t: bool) -> Covariance:
        fit, kind, totals = self.fit, COV_TYPES[cov_type], self.fit.end.totals
        n, n_fitted = fit.moments.targets.n_observations, self._n_fitted(kind.needs_clusters)
        check_residual_df(cov_type, n, n_fitted, use_t=use_t)
        slopes = fit.end.columns.coef[1:, 0]
        scores = score_weights(fit.end.orthogonal.whitener, fit.basis, self.alpha * slopes)
        meat = plain = scores.T @ totals.meat @ scores
        leverages, counts, df = totals.leverages[None], tuple[int, ...](), None
        if n_ways:
            clusters = self.loaded.panels.cluster_totals(fit.swept, n_ways)
            counts, plain = (
                checked_counts(clusters.counts.tolist()),
                scores.T @ clusters.meat @ scores,
            )
            if kind.needs_clusters:
                meat, leverages = plain, clusters.leverages
        if kind.suits_few_clusters and len(meat):
            adjusted = self._for_few_clusters(
                kind.leverage_power, use_t and kind.has_satterthwaite_df
            )
            meat, df = adjusted.meat * fit.moments.weight, adjusted.df
        elif kind.meat == "leverages":
            meat = self._leverage_adjusted(cov_type)
        elif kind.meat == "information":
            assert self.dispersion is not None
            ridge = fit.moments.weight * (self._whitener[1:].T * self.alpha) @ self._whitener[1:]
            meat = (np.eye(len(meat)) - ridge) * self.dispersion
            if not family_of(self.objective.model.loss).has_dispersion:
                meat *= (n - 1) / (n - n_fitted)
        n_clusters = min(counts, default=0)
        if kind.correction:
            meat = meat * kind.correction(n, n - n_fitted, n_clusters)
        repaired = None
        if kind.needs_clusters and n_ways > 1:
            repaired = repaired_root(meat, self._whitening(1.0), in_users_terms=True)
        bread = Bread(Basis.identity(self.objective.free), self._whitener[1:], np.zeros(0, bool))
        if df is None:
            df = np.full(len(slopes) + 1, n_clusters - 1.0 if kind.needs_clusters else n - n_fitted)
        return Covariance(
            root=bread.around(meat) if repaired is None else repaired,
            gap=None,
            cluster_counts=counts,
            counts=None
            if kind.meat == "information"
            else np.append(np.inf, effective_counts_of(leverages, n - n_fitted)),
            df=df.astype(np.float64) if use_t else None,
            is_repaired=repaired is not None,
        )

    def _n_fitted(self, is_clustered: bool) -> int:
        """A factor that is nested in the clusters costs them no degrees of freedom."""
        spared = self.fit.nested if is_clustered else ()
        of_factors = sum(n for factor, n in enumerate(self.n_parameters) if factor not in spared)
        return int((~self.fit.end.orthogonal.is_aliased).sum()) + 1 + of_factors

    @property
    def _scales(self) -> Array:
        """What turns the final columns into whitened ones."""
        orthogonal = self.fit.end.orthogonal
        return np.diag(np.sqrt(orthogonal.inverse_pivots))[:, orthogonal.is_active]

    @property
    def _whitener(self) -> Array:
        return np.asarray(self.fit.end.columns.coef[:, 1:] @ self._scales)

    def _whitening(self, scale: float) -> Whitening:
        theta, whitener = self.fit.end.columns.coef[:, 0], self._whitener * scale
        return Whitening(self.objective.model, theta, whitener, np.zeros(whitener.shape[1]))

    def _leverage_adjusted(self, cov_type: str) -> Array:
        end, whitener = self.fit.end, self._whitener
        coef = np.column_stack([end.columns.coef[:, 0], whitener, np.zeros(len(whitener))])
        levels = (end.columns.table[:, 0], end.columns.table[:, 1:] @ self._scales)
        table = np.column_stack([*levels, 1.0 / end.curvatures])
        gradient, power = (
            self.alpha * coef[1:, 0] @ whitener[1:],
            COV_TYPES[cov_type].leverage_power,
        )
        arguments = (coef, self.objective.model.loss, gradient, power)
        with self.loaded.panels.engine(leverage_meat_of, table, *arguments) as engine:
            sums = engine.total("leverages", _as_it_is)
        warn_of_pinned_rows(cov_type, sums.count)
        return np.asarray(sums.outer)

    def _for_few_clusters(self, power: float, with_df: bool) -> Clustered:
        """Where all factors are nested in the clusters, the effects' own leverage changes nothing
        (Pustejovsky and Tipton, 2018)."""
        columns, panels = self.fit.end.columns, self.loaded.panels
        unmixing = np.eye(len(columns.coef))
        unmixing[1:, 1:] = linalg.inv(columns.coef[1:, 1:])
        arguments = (columns.coef @ unmixing, columns.coef[1:, 0], panels.cluster_factor)
        at = self._whitening(np.sqrt(self.fit.moments.weight))
        table = np.column_stack([columns.table @ unmixing, np.arange(len(columns.table))])
        with panels.engine(partialled_shard, table, *arguments) as engine:
            problem = Problem.pooled(self.objective, engine)
            return leverage_adjusted_meat(problem, at, power, with_df=with_df)


def _as_it_is(sums: MeatSums) -> MeatSums:
    return sums
