"""The meat of the clusters' scores, from a sweep or from the read that gave the fit.

That read summed the scores at its own point. Its sample estimates how each has changed since, and
how far off that may leave a standard error. Unless that is very little, the rows are swept again.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from parerm._covariance.meats import MeatSums
from parerm._engine.exchange import Buckets
from parerm._sandwich import unit_rows
from parerm._shard.cluster_scores import ClusterScores, cluster_scores, moved_scores
from parerm._shard.cluster_sums import most_cluster_bytes
from parerm._shard.sums import Sums
from parerm._solvers.problem import Problem
from parerm._typing import Array

# No standard error may be off by more, at three standard deviations of the sample's noise.
MOST_ERROR = 0.005
_DEVIATIONS = 3.0
# Enough to show the noise of a term with the fewest rows that are left to chance.
_MOST_NOISE_ROWS = 32_000
_OF_FLOATS = 1e-7
# Whitening a Gram matrix costs a third as much as whitening each score, but magnifies its rounding.
_MOST_MAGNIFIED = 1e4


@dataclass(frozen=True)
class _Grams(Sums):
    """Of whole clusters, less what a sample's noise adds on average.

    Attributes
    ----------
    outer, by_way, n_clusters : as in ``MeatSums``
    sizes : the sums of squares of the columns, whatever their sign in the meat
    noise : for each crossing and contrast, the variance of half the error in its meat
    """

    outer: Array
    by_way: Array
    n_clusters: Array
    sizes: Array
    noise: Array


@dataclass(frozen=True)
class ExchangedScores:
    """Each cluster's score and share, in the bucket of its key.

    Attributes
    ----------
    whitener : takes those to the whitened score less its share of the mean
    places : as in ``ReadScores``
    """

    buckets: Buckets
    whitener: Array
    n_ways: int
    places: Array | None = None

    def meat(self, contrasts: Array) -> tuple[MeatSums, float]:
        """With the relative error of the worst of these contrasts' standard errors."""
        after, judged = self.whitener, self.whitener @ contrasts
        grams = self.buckets.total(_grams, self.places, None, judged, self.n_ways)
        outer = after.T @ grams.outer @ after
        rounding = np.square(np.sqrt(grams.sizes) @ np.abs(after))
        if not (rounding <= _MOST_MAGNIFIED * outer.diagonal()).all():
            grams = self.buckets.total(_grams, self.places, after, judged, self.n_ways)
            outer, after = grams.outer, np.eye(len(grams.outer))
        by_way = after.T @ grams.by_way @ after if self.n_ways > 1 else None
        spreads = _DEVIATIONS * np.sqrt(grams.noise).sum(axis=0)
        variances = np.abs(np.einsum("kj,kj->j", contrasts, outer @ contrasts))
        with np.errstate(divide="ignore", invalid="ignore"):
            error = np.where(spreads == 0, 0.0, spreads / variances).max(initial=0.0)
        return MeatSums(outer, grams.n_clusters, by_way=by_way), float(error)

    def of_clusters(self, keys: Array) -> Array:
        """The whitened scores of some sorted keys."""
        return self.buckets.total(_chosen, self.places, keys, self.whitener)


def exchanged_scores(
    problem: Problem, theta: Array, whitener: Array, listed: Array, n_ways: int
) -> tuple[ExchangedScores, MeatSums]:
    """``listed`` has a whitened row for each estimate whose error must be right."""
    engine, model, read = problem.engine, problem.objective.model, problem.read_scores
    width, n_rows = len(whitener) - 1, problem.objective.moments.n_rows
    most_bytes = most_cluster_bytes(problem.sample, n_rows, n_ways, width)
    if read is not None and read.model.loss == model.loss and width == len(theta):
        contrasts = np.zeros((whitener.shape[1], len(listed)))
        contrasts[: listed.shape[1]] = unit_rows(listed)[0].T
        rounding = _OF_FLOATS * read.in_floats
        with np.errstate(over="ignore", invalid="ignore"):
            moved = moved_scores(
                read.sample, read.model, read.theta, theta, rounding, _MOST_NOISE_ROWS
            )
            buckets = engine.regroup_by_key(read.parts, most_bytes, moved.merged(read.aside))
            scale = read.model.total_weight / model.total_weight
            scores = ExchangedScores(buckets, scale * whitener, n_ways, read.places)
            meat, error = scores.meat(contrasts)
        if error <= MOST_ERROR and np.isfinite(meat.outer).all():
            return scores, meat
    arguments = (cluster_scores, model, theta, width > len(theta))
    scores = ExchangedScores(engine.exchange("clusters", most_bytes, *arguments), whitener, n_ways)
    return scores, scores.meat(np.empty((whitener.shape[1], 0)))[0]


def _grams(
    bucket: ClusterScores, places: Array | None, whitener: Array | None, judged: Array, n_ways: int
) -> _Grams:
    """By inclusion and exclusion, the meat of an even number of ways is subtracted."""
    size = len(judged) if whitener is None else whitener.shape[1]
    outer, by_way = np.zeros((size, size)), np.zeros((n_ways * (n_ways > 1), size, size))
    counts, sizes = np.zeros(n_ways, int), np.zeros(size)
    noise = np.zeros((2**n_ways, judged.shape[1]))

    def gram(rows: Array) -> Array:
        rows = rows if whitener is None else np.dot(rows, whitener)
        return np.asarray(np.dot(rows.T, rows))

    with np.errstate(over="ignore", invalid="ignore"):
        for table in bucket.tables(places, len(judged) - 1):
            products = gram(table.values)
            sizes += products.diagonal()
            for clusters, rows in table.noise:
                products -= gram(rows)
                if len(table.keys) < len(clusters):
                    along = np.dot(table.values, judged)[clusters]
                else:
                    along = np.dot(table.values[clusters], judged)
                along *= np.dot(rows, judged)
                noise[table.crossing] += np.einsum("ij,ij->j", along, along)
            outer += products if table.crossing.bit_count() % 2 else -products
            if table.crossing.bit_count() == 1:
                way = table.crossing.bit_length() - 1
                counts[way] += len(table.keys)
                by_way[way : way + 1] += products
    return _Grams(outer, by_way, counts, sizes, noise)


def _chosen(bucket: ClusterScores, places: Array | None, keys: Array, whitener: Array) -> Array:
    """A row for each key, which is 0 if the bucket lacks that cluster."""
    scores = np.zeros((len(keys), whitener.shape[1]))
    few = bucket.take(np.flatnonzero(pd.Index(keys).get_indexer(pd.Index(bucket.keys)) >= 0))
    for table in few.tables(places, len(whitener) - 1):
        scores[np.searchsorted(keys, table.keys)] = table.values @ whitener
    return scores
