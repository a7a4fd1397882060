"""How the rows move an estimate. Every kind of fit gives one, and every covariance takes one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._covariance import meats
from parerm._covariance.clustered import ExchangedScores, exchanged_scores
from parerm._covariance.effective_counts import effective_counts, rows_of_high_leverage
from parerm._covariance.meats import Adjustment, MeatSums, Scorer, Scores, ShardScorer
from parerm._engine.exchange import MostBytes
from parerm._engine.shards import Engine
from parerm._sandwich import Bread, unit_rows
from parerm._shard.cluster_sums import ClusterSums, most_cluster_bytes
from parerm._shard.rows import Shard
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem, Solution
from parerm._typing import Array

# A sample's whitened columns may take 32 MB, and several such arrays are held at once.
MOST_SAMPLE_CELLS = 4_000_000
# With many classes and terms, a matrix of leverages for each row would take longer than the fit.
_MOST_CLASS_PRODUCTS = 500_000_000


@dataclass(frozen=True)
class LeverageSample:
    """Scores on the driver: of all rows, or of a reweighted sample with those of high leverage.

    Attributes
    ----------
    has_all_leverage : whether the columns are those of all parameters
    """

    scores: Callable[[], Iterable[Scores]]
    is_whole: bool
    has_all_leverage: bool = True

    @cached_property
    def runs(self) -> list[Scores]:
        # A block's rows are valid only until the next is taken, but their vectors stay.
        return list(self.scores())


@dataclass(frozen=True, kw_only=True)
class Influence(ABC):
    """The bread, as whitened coordinates, and the rows' scores in them.

    Each meat is formed here from the scores, in one round. A kind of fit overrides those that it
    has summed already, or can sum faster.

    Attributes
    ----------
    n_ways : the clusterings that the rows have
    """

    objective: Objective
    solution: Solution
    n_ways: int = 0

    @property
    @abstractmethod
    def engine(self) -> Engine:
        """Over the shards that ``scorer`` takes."""

    @property
    @abstractmethod
    def directions(self) -> Array:
        """The change in the centred coefficients for a unit change in each whitened coordinate."""

    @cached_property
    def whitener(self) -> Array:
        """Likewise, the change in the estimates whose covariance is wanted."""
        return self.objective.model.uncentred(self.directions)

    @property
    def scorer(self) -> Scorer:
        return ShardScorer(self.objective.model, self.solution.theta, self.directions)

    @property
    def contrasts(self) -> Array | None:
        """The whitened directions whose partial leverages are summed with the scores, if any."""
        return None

    @property
    def has_error(self) -> Array | None:
        """A mask of the estimates that the covariance covers, unless it covers all."""
        return None

    @property
    def _penalty_gradient(self) -> Array:
        return np.asarray(self.objective.penalty.gradient(self.solution.theta) @ self.directions)

    @property
    def ridge(self) -> Array:
        return np.asarray((self.directions.T * self.objective.penalty.ridge) @ self.directions)

    @property
    def mean_score(self) -> Array:
        return -self._penalty_gradient

    @property
    def n_fitted(self) -> int:
        return self.solution.n_fitted(self.objective)

    def n_spent(self, *, by_cluster: bool) -> int:
        """The degrees of freedom that the fit has taken from the rows, or from the clusters."""
        return self.n_fitted

    def model_meat(self) -> Array:
        """What the loss's own variance would give, at a dispersion of 1."""
        return (np.eye(len(self.ridge)) - self.ridge) / self.objective.model.total_weight

    @cached_property
    def row_meat(self) -> MeatSums:
        return self._sum_rows()

    def _sum_rows(self) -> MeatSums:
        arguments = (self.scorer, self.mean_score, self.contrasts, 0.0)
        return self.engine.total("meat", meats.row_meat, *arguments)

    def adjusted_row_meat(self, power: float) -> MeatSums:
        arguments = (self.scorer, self.mean_score, None, power)
        return self.engine.total("leverages", meats.row_meat, *arguments)

    @cached_property
    def cluster_meat(self) -> MeatSums:
        return self._sum_clusters()

    def _sum_clusters(self) -> MeatSums:
        size, contrasts = len(self.mean_score), self.contrasts
        width = size + (0 if contrasts is None else contrasts.shape[1])
        arguments = (meats.cluster_scores, self.scorer, contrasts, width)
        buckets = self.engine.exchange("clusters", self._most_bytes(width), *arguments)
        return buckets.total(meats.cluster_meat, np.eye(size), self.mean_score, self.n_ways)

    def adjusted_cluster_meat(self, power: float, *, with_df: bool) -> MeatSums:
        size = self.directions.shape[1]
        n_extra, width = len(self.mean_score) - size, (size + 1) * size
        arguments = (meats.cluster_hessians, self.scorer, size, n_extra)
        buckets = self.engine.exchange("clusters", self._most_bytes(width), *arguments)
        total = buckets.total(_column_sums)[:width].reshape(size + 1, size)
        # The clusters' Hessians lack what ``Scores.common`` has, and the whole is the identity.
        rest = np.eye(size) - total[1:] if self.objective.model.n_thresholds > 1 else self.ridge
        adjustment = Adjustment.of(power, total[0], total[1:], rest, self._penalty_gradient)
        contrasts = self.listed(adjustment.root) if with_df else None
        return buckets.total(meats.adjusted_meat, adjustment, contrasts)

    def listed(self, root: Array) -> Array:
        """A unit column for each estimate as the table lists it, in the coordinates of a root."""
        return np.asarray(unit_rows(self.listed_whitener @ root)[0].T)

    @cached_property
    def listed_whitener(self) -> Array:
        rows, q = self.whitener, self.objective.model.n_outputs
        if q > 1:
            # The first class is no row of the table. It stands for its difference from the second.
            by_class = rows.reshape(-1, q, rows.shape[1])
            rows = (by_class - by_class[:, [1] + [0] * (q - 1)]).reshape(rows.shape)
        return rows

    @cached_property
    def listed_with_error(self) -> Array:
        """A mask of the estimates that the table lists with an error."""
        solution, q = self.solution, self.objective.model.n_outputs
        mask = self.objective.free & ~(solution.aliased | solution.separated)
        mask &= np.arange(len(mask)) % q >= (q > 1)
        return np.asarray(mask if self.has_error is None else mask & self.has_error)

    @property
    def leverage_sample(self) -> LeverageSample | None:
        """None where that would cost a read, or too much time or memory."""
        return None

    def scores_of_clusters(self, keys: Array) -> Array:
        """Over all their rows. It is needed only beside a sample that is not whole."""
        raise NotImplementedError

    def marginal(self, meat: Array) -> tuple[Array, Array | None]:
        """The coefficients' whitened covariance, and the errors of any extra parameters."""
        return meat, None

    def gap(self, clustered: MeatSums | None) -> float | None:
        """The trace of H^-1 M over all parameters, if the coordinates span them."""
        return None

    @abstractmethod
    def effective_counts(self, cluster_counts: tuple[int, ...]) -> Array | None:
        """The rows, or with these counts the clusters, that each estimate's error rests on."""

    def _summed_counts(self, cluster_counts: tuple[int, ...], most: float) -> Array:
        """Of the contrasts, in the clustering where each has fewest. Infinite for no error."""
        leverages = (self.cluster_meat if cluster_counts else self.row_meat).leverages
        assert leverages is not None
        totals, squares = leverages.swapaxes(0, 1)
        counts = np.divide(totals**2, squares, np.full(totals.shape, np.inf), where=squares > 0)
        least = counts.min(axis=0)
        return np.where(np.isfinite(least), np.minimum(least, max(most, 0.0)), np.inf)

    @property
    def _sample(self) -> Shard | None:
        return None

    def _most_bytes(self, width: int) -> MostBytes:
        return most_cluster_bytes(self._sample, self.objective.moments.n_rows, self.n_ways, width)


def _column_sums(bucket: ClusterSums) -> Array:
    return np.asarray(bucket.values.sum(axis=0))


@dataclass(frozen=True, kw_only=True)
class DenseInfluence(Influence):
    """Of a fit that ended with the Hessian and the meat of all its coefficients.

    Attributes
    ----------
    problem : None for a fit from sums, some of whose rows are not at hand
    counts : what then stands in for the effective counts
    """

    problem: Problem | None = None
    counts: Array | None = None

    @property
    def engine(self) -> Engine:
        assert self.problem is not None
        return self.problem.engine

    @property
    def _sample(self) -> Shard | None:
        return None if self.problem is None else self.problem.sample

    @property
    def _bread(self) -> Bread:
        assert self.solution.sandwich is not None
        return self.solution.sandwich.bread

    @property
    def directions(self) -> Array:
        return self._bread.whitener

    @property
    def scorer(self) -> Scorer:
        has_extra = self.solution.border is not None
        return ShardScorer(self.objective.model, self.solution.theta, self.directions, has_extra)

    @cached_property
    def mean_score(self) -> Array:
        if self.solution.border is not None:
            return self.solution.border.mean_gradient
        return super().mean_score - self._bread.from_coefficients(self.solution.remainder)

    def model_meat(self) -> Array:
        meat, border = super().model_meat(), self.solution.border
        if border is None:
            return meat
        joint = border.hessian / self.objective.model.total_weight
        joint[: len(meat), : len(meat)] = meat
        return joint

    @cached_property
    def row_meat(self) -> MeatSums:
        summed = self.solution.border or self.solution.sandwich
        assert summed is not None
        assert isinstance(summed.meat, np.ndarray)
        return MeatSums(summed.meat)

    @cached_property
    def _clustered(self) -> tuple[ExchangedScores, MeatSums]:
        assert self.problem is not None
        n_extra = len(self.mean_score) - self.directions.shape[1]
        whitener = linalg.block_diag(self.directions, np.eye(n_extra))
        listed = self.listed_whitener[self.listed_with_error]
        whitener = np.vstack([whitener, -self.mean_score])
        return exchanged_scores(self.problem, self.solution.theta, whitener, listed, self.n_ways)

    @cached_property
    def cluster_meat(self) -> MeatSums:
        return self._clustered[1]

    def scores_of_clusters(self, keys: Array) -> Array:
        return self._clustered[0].of_clusters(keys)

    @cached_property
    def _drawn(self) -> Shard | None:
        if self.problem is None:
            return None
        most, q = MOST_SAMPLE_CELLS, self.objective.model.n_outputs
        if q > 1:
            most = min(most, _MOST_CLASS_PRODUCTS // (q * len(self.solution.theta)))
        return rows_of_high_leverage(self.problem, self.solution, most)

    @property
    def leverage_sample(self) -> LeverageSample | None:
        if (rows := self._drawn) is None:
            return None
        is_certain = rows.chances is None or bool((rows.chances == 1).all())
        is_whole = is_certain and len(rows) == self.objective.moments.n_rows
        return LeverageSample(partial(self.scorer, rows), is_whole)

    def marginal(self, meat: Array) -> tuple[Array, Array | None]:
        border = self.solution.border
        return (meat, None) if border is None else border.marginal(meat)

    def gap(self, clustered: MeatSums | None) -> float:
        meat = clustered or self.row_meat
        own = meat.outer.diagonal()[: self.directions.shape[1]]
        return float(own.sum()) if meat.plain_trace is None else meat.plain_trace

    def effective_counts(self, cluster_counts: tuple[int, ...]) -> Array:
        if self.problem is not None:
            return effective_counts(self.problem, self.solution, cluster_counts)
        assert self.counts is not None
        has_error = self.objective.free & ~(self.solution.aliased | self.solution.separated)
        return np.where(has_error, self.counts, np.inf)
