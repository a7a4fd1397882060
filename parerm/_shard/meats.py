"""Meats beyond HC0, in the whitened coordinates of a finished fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sums import Sums
from parerm._typing import Array

_DENSE_CELLS = 2_000_000


@dataclass(frozen=True)
class Whitening:
    """The estimate, its whitener, and the whitened mean of the rows' gradients there."""

    model: Model
    theta: Array
    whitener: Array
    mean_gradient: Array


@dataclass(frozen=True)
class MeatSums(Sums):
    """A whitened meat, and a count: of rows with leverage 1, or of clusters."""

    outer: Array
    count: int


def leverage_meat(shard: Shard, at: Whitening, power: float) -> MeatSums:
    """The meat with each row's gradient divided by ``(1 - leverage) ** power``."""
    model, size = at.model, at.whitener.shape[1]
    outer, n_pinned = np.zeros((size, size)), 0
    step = max(_DENSE_CELLS // max(size, 1), 1)
    for rows in shard.runs(step, model.centre):
        eta, whitened = rows.predictor(at.theta), rows.design.matvec(at.whitener)
        curvatures = rows.shares(model.total_weight) * model.loss.hessian(rows.target, eta)
        leverage = curvatures * np.einsum("ij,ij->i", whitened, whitened)
        left = 1.0 - (leverage if rows.repeats is None else leverage / rows.repeats)
        # Such a row is fitted exactly whatever its target, and its ratio is 0 over 0.
        pinned = left < 1e-9
        scale = np.sqrt(rows.meat_shares(model.total_weight))
        scale /= np.where(pinned, np.inf, left) ** power
        scores = by_row(model.loss.gradient(rows.target, eta), whitened) - at.mean_gradient
        scores *= scale[:, None]
        outer += np.dot(scores.T, scores)
        n_pinned += int(pinned.sum())
    return MeatSums(outer, n_pinned)


@dataclass(frozen=True)
class ClusterScores:
    """For each of some clusters, its share of the weight and of the gradient (a CSR array)."""

    clusters: Array
    shares: Array
    gradients: sparse.csr_array

    @classmethod
    def merged(cls, parts: list[ClusterScores]) -> ClusterScores:
        clusters, members = membership(np.concatenate([part.clusters for part in parts]))
        shares = members @ np.concatenate([part.shares for part in parts])
        gradients = sparse.vstack([part.gradients for part in parts], format="csr")
        return cls(clusters, shares, members @ gradients)


def membership(clusters: Array) -> tuple[Array, sparse.csr_array]:
    """The distinct clusters, and a row for each with a 1 at each of its members."""
    distinct, codes = np.unique(clusters, return_inverse=True)
    entries = (np.ones(len(codes)), codes, np.arange(len(codes) + 1))
    return distinct, sparse.csc_array(entries, shape=(len(distinct), len(codes))).tocsr()


def cluster_scores(shard: Shard, n_buckets: int, model: Model, theta: Array) -> list[ClusterScores]:
    """The shard's part of each cluster's sums, dealt into buckets by cluster."""
    assert shard.clusters is not None
    parts = [ClusterScores(shard.clusters[:0], np.empty(0), sparse.csr_array((0, len(theta))))]
    q, n_terms = model.n_outputs, shard.design.n_terms
    term_major = np.arange(q * n_terms).reshape(q, n_terms).T.ravel()
    for block in shard.blocks(model.centre):
        assert block.clusters is not None
        shares = block.shares(model.total_weight)
        slopes = model.loss.gradient(block.target, block.predictor(model.shaped(theta)))
        clusters, members = membership(block.clusters)
        sums = [
            block.design.premultiplied(sparse.csr_array(members * column))
            for column in by_row(shares, slopes).reshape(len(block), q).T
        ]
        gradients = sums[0] if q == 1 else sparse.hstack(sums, format="csr")[:, term_major]
        parts.append(ClusterScores(clusters, members @ shares, gradients))
    own = ClusterScores.merged(parts)
    buckets = own.clusters % np.uint64(n_buckets)
    hands = (np.flatnonzero(buckets == k) for k in range(n_buckets))
    return [ClusterScores(own.clusters[r], own.shares[r], own.gradients[r]) for r in hands]


def cluster_meat(parts: list[ClusterScores], at: Whitening) -> MeatSums:
    """The meat of the clusters in one bucket, from every shard's part of them."""
    bucket, size = ClusterScores.merged(parts), at.whitener.shape[1]
    outer = np.zeros((size, size))
    step = max(_DENSE_CELLS // len(at.whitener), 1)
    is_thin = bucket.gradients.nnz < 0.1 * len(bucket.clusters) * len(at.whitener)
    for start in range(0, len(bucket.clusters), step):
        rows = slice(start, start + step)
        gradients = bucket.gradients[rows]
        scores = (gradients if is_thin else gradients.toarray()) @ at.whitener
        scores -= np.outer(bucket.shares[rows], at.mean_gradient)
        outer += np.dot(scores.T, scores)
    return MeatSums(outer, len(bucket.clusters))
