"""The influence of the rows beside absorbed factors, with fixest's degrees of freedom."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from parerm._absorb.absorbed_fit import AbsorbedSolution
from parerm._absorb.panel import Panel
from parerm._absorb.panel_newton import PanelFit, score_weights
from parerm._absorb.panel_sweeps import Panels, columns_by_block
from parerm._cached import cached_property
from parerm._covariance import meats
from parerm._covariance.influence import Influence
from parerm._covariance.level_leverage import MOST_OTHER_LEVELS, CrossedClusters, Dummies
from parerm._covariance.meats import MeatSums, Scores
from parerm._data.clusters import cluster_keys
from parerm._engine.shards import Engine
from parerm._shard.cluster_sums import ClusterSums, membership
from parerm._shard.model import Model
from parerm._typing import Array
from parerm.losses._family import family_of


@dataclass(frozen=True)
class _PanelRows:
    """A panel, and what its scores need of the fit.

    Attributes
    ----------
    table : for each of its levels, their part of the predictor, of each whitened column and of the
        leverage over the curvature, and last their number
    cell_leverages : what is left of that leverage, by cell
    """

    panel: Panel
    table: Array
    cell_leverages: Array | None = None


@dataclass(frozen=True)
class _PanelScorer:
    """``coef`` has the terms' part of the same columns. Only the first ``n_slopes`` are slopes."""

    model: Model
    coef: Array
    n_slopes: int
    cluster_factor: int | None

    def __call__(self, shard: _PanelRows) -> Iterator[Scores]:
        panel, of_cells = shard.panel, shard.cell_leverages
        if of_cells is not None and panel.cells is not None:
            of_cells = of_cells[panel.cells]
        panel = replace(panel, rows=replace(panel.rows, clusters=self.clusters(shard)))
        for start, rows, columns in columns_by_block(panel, shard.table[:, :-1], self.coef):
            # Columns beyond the slopes' lie in the dummies' span, whose leverage is counted whole.
            other = columns[-1] - np.square(columns[1 + self.n_slopes : -1]).sum(axis=0)
            if of_cells is not None:
                other += of_cells[start : start + len(rows)]
            yield Scores.of(rows, self.model, columns[0], columns[1:-1].T, other_leverage=other)

    def clusters(self, shard: _PanelRows) -> Array | None:
        if self.cluster_factor is None:
            return shard.panel.rows.clusters
        return np.asarray(cluster_keys(shard.table[:, -1])[shard.panel.codes[self.cluster_factor]])


def _panel_rows(pair: tuple[Panel, Array]) -> _PanelRows:
    return _PanelRows(*pair)


def _with_leverages(pair: tuple[_PanelRows, Array]) -> _PanelRows:
    return replace(pair[0], cell_leverages=pair[1])


def _cell_sums(shard: _PanelRows, scorer: _PanelScorer) -> tuple[Array, Array, ClusterSums]:
    """Each cell's cluster and levels, its sums, and the clusters' Hessians.

    The sums are of the curvature, the gradient and the curved columns.
    """
    runs = [np.empty((0, scorer.n_slopes + 2))]
    runs += [
        np.hstack([run.curvatures[:, 0], run.gradients, run.curved(run.columns)[:, 0]])
        for run in scorer(shard)
    ]
    keys, levels = scorer.clusters(shard), shard.table[:, -1].astype(np.int64)[shard.panel.codes]
    assert keys is not None
    # Levels are numbered in one run, so sorting puts the factors in the graph's order.
    cells = np.vstack([keys.view(np.int64), np.sort(levels, axis=0)]).T
    hessians = meats.cluster_hessians(shard, scorer, scorer.n_slopes, 0)
    return *_merged(cells, np.vstack(runs)), hessians


def _merged(cells: Array, sums: Array) -> tuple[Array, Array]:
    """With each cell once."""
    codes = np.zeros(len(cells), np.int64)
    for column in cells.T:
        distinct, own = np.unique(column, return_inverse=True)
        codes = np.unique(codes * len(distinct) + own, return_inverse=True)[1]
    members = membership(codes)[1]
    return cells[members.indices[members.indptr[:-1]]], members @ sums


@dataclass(frozen=True, kw_only=True)
class AbsorbedInfluence(Influence):
    """On the slopes, whose columns the fit has freed of the dummies."""

    solution: AbsorbedSolution
    panels: Panels

    @property
    def fit(self) -> PanelFit:
        return self.solution.fit

    @property
    def is_nested(self) -> bool:
        """Whether no factor crosses the clusters."""
        return len(self.fit.nested) == len(self.panels.order)

    @property
    def weight(self) -> float:
        """The fit's sums are not divided by it, as means are."""
        return self.objective.model.total_weight

    @cached_property
    def _scales(self) -> Array:
        """What turns the fit's final columns into whitened ones."""
        orthogonal = self.fit.end.orthogonal
        return np.diag(np.sqrt(self.weight * orthogonal.inverse_pivots))[:, orthogonal.is_active]

    @property
    def n_slopes(self) -> int:
        return int(self._scales.shape[1])

    @cached_property
    def directions(self) -> Array:
        return np.asarray(self.fit.end.columns.coef[:, 1:] @ self._scales)

    @property
    def level_directions(self) -> Array:
        return np.asarray(self.fit.end.columns.table[:, 1:] @ self._scales)

    @cached_property
    def engine(self) -> Engine:
        end, numbers = self.fit.end, np.arange(len(self.fit.end.curvatures))
        leverages = np.where(numbers < self.panels.graph.n_first, self.weight / end.curvatures, 0)
        columns = (end.columns.table[:, 0], self.level_directions, leverages, numbers)
        return self.panels.with_table(np.column_stack(columns)).through(_panel_rows)

    @property
    def scorer(self) -> _PanelScorer:
        columns = (self.fit.end.columns.coef[:, 0], self.directions, np.zeros(len(self.directions)))
        coef, factor = np.column_stack(columns), self.panels.cluster_factor
        return _PanelScorer(self.objective.model, coef, self.n_slopes, factor)

    def n_spent(self, *, by_cluster: bool) -> int:
        """A factor that is nested in the clusters costs them no degrees of freedom."""
        n_parameters = self.solution.estimate.n_parameters
        return self.n_fitted - by_cluster * sum(n_parameters[f] for f in self.fit.nested)

    def model_meat(self) -> Array:
        if family_of(self.objective.model.loss).has_dispersion:
            return super().model_meat()
        n = self.objective.moments.targets.n_observations
        return super().model_meat() * (n - 1) / (n - self.n_fitted)

    @cached_property
    def row_meat(self) -> MeatSums:
        assert self.solution.sandwich is not None
        meat, totals = np.asarray(self.solution.sandwich.meat), self.fit.end.totals
        return MeatSums(meat, leverages=totals.leverages[None])

    @cached_property
    def cluster_meat(self) -> MeatSums:
        """From the sums of the fit's last sweep."""
        end, gradient = self.fit.end, self.objective.penalty.gradient(self.solution.theta)[1:]
        whitener = score_weights(end.orthogonal.whitener, end.basis, gradient) / self.weight**0.5
        buckets = self.panels.cluster_buckets(end.swept, self.n_ways)
        return buckets.total(meats.cluster_meat, whitener, np.zeros(self.n_slopes), self.n_ways)

    def adjusted_row_meat(self, power: float) -> MeatSums:
        graph, weights = self.panels.graph, self.fit.cell_weights
        if not graph.n_others:
            return super().adjusted_row_meat(power)
        first = np.repeat(np.arange(graph.n_first), np.diff(graph.starts))
        curvatures = (np.ones(len(first)) if weights is None else weights) / self.weight
        leverages = self._dummies(first, graph.others, curvatures).other_leverages()
        engine = self.engine.paired(lambda k: leverages[graph.places[k]]).through(_with_leverages)
        return engine.total("leverages", meats.row_meat, self.scorer, self.mean_score, None, power)

    def adjusted_cluster_meat(self, power: float, *, with_df: bool) -> MeatSums:
        if not self.n_slopes:
            return self.cluster_meat
        if self.is_nested:
            return super().adjusted_cluster_meat(power, with_df=with_df)
        return self.crossed(power, with_df, np.empty((len(self.fit.end.curvatures), 0)))

    def crossed(self, power: float, with_df: bool, of_effects: Array) -> MeatSums:
        self._check_levels()
        parts = self.engine.gather("clusters", _cell_sums, self.scorer)
        each_cells, each_sums, hessians = zip(*parts, strict=True)
        cells, sums = _merged(np.vstack(each_cells), np.vstack(each_sums))
        dummies = self._dummies(cells[:, 1], cells[:, 2:] - self.panels.graph.n_first, sums[:, 0])
        keys = cells[:, 0].view(np.uint64)
        clusters = CrossedClusters(dummies, keys, sums[:, 1:], ClusterSums.merged(*hessians))
        adjustment = clusters.adjustment(power, self._ridge, self._penalty_gradient)
        contrasts = self._listed(adjustment.root) if with_df else None
        scores, moments = clusters.scores(adjustment, contrasts, of_effects)
        return MeatSums(scores.T @ scores, np.array([len(scores)]), moments=moments)

    def _check_levels(self) -> None:
        if (count := self.panels.graph.n_rest) > MOST_OTHER_LEVELS:
            raise ValueError(
                "HC2 and HC3, and CR2 and CR3 where a factor crosses the clusters, take up to "
                f"{MOST_OTHER_LEVELS:,} absorbed levels beside those of the largest factor, and "
                f'this model has {count:,}. Use cov_type="HC1" or "cluster" (--cov-type).'
            )

    def _dummies(self, first: Array, others: Array, curvatures: Array) -> Dummies:
        self._check_levels()
        return Dummies(
            first, others, curvatures, self.panels.graph.n_first, self.panels.graph.n_rest
        )

    def effective_counts(self, cluster_counts: tuple[int, ...]) -> Array | None:
        n = self.objective.moments.targets.n_observations
        most = n - self.n_spent(by_cluster=bool(cluster_counts))
        counts = np.append(np.inf, self._summed_counts(cluster_counts, most))
        return np.where(self.solution.aliased | self.solution.separated, np.inf, counts)
