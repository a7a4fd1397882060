"""Sums for the negative binomial's dispersion, as one more parameter beside the coefficients.

Derivatives are of minus the log-likelihood, in the dispersion as a multiple of its present value.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from parerm._shard.cluster_sums import ClusterSums, cluster_gradients, crossings_of
from parerm._shard.expansion import Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._shard.targets import TargetSums, target_sums
from parerm._typing import Array
from parerm.losses import NegativeBinomial
from parerm.losses._gamma_ratios import digamma_gap, log_rising, trigamma_gap


@dataclass(frozen=True)
class Scan(Sums):
    """Means at fixed coefficients.

    Attributes
    ----------
    gains : the log-likelihood at each of some dispersions, less Poisson's
    slope, information : its slope at a dispersion of 0, and the expected curvature there
    variance : of that slope
    """

    gains: Array
    slope: float
    information: float
    variance: float


def scan(shard: Shard, model: Model, theta: Array, dispersions: Array) -> Scan:
    gains, moments = np.zeros(len(dispersions)), np.zeros(3)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.sweep_centre):
            y, shares = block.target, block.shares(model.total_weight)
            mean = np.exp(block.predictor(model.sweep_coef(theta)))
            counts, codes = np.unique(y, return_inverse=True)
            by_count = np.bincount(codes, shares)
            for k, size in enumerate(1.0 / dispersions):
                gains[k] += np.dot(by_count, log_rising(counts, size))
                gains[k] += np.dot(shares, mean - (y + size) * np.log1p(mean / size))
            slopes = 0.5 * (np.square(y - mean) - y)
            variance = np.dot(block.meat_shares(model.total_weight), np.square(slopes))
            moments += np.dot(shares, slopes), 0.5 * np.dot(shares, np.square(mean)), variance
    return Scan(gains, *moments.tolist())


@dataclass(frozen=True)
class JointSums(Sums):
    """The coefficients' expansion, and the dispersion's row of the gradient, Hessian and meat.

    Attributes
    ----------
    hessian, outer : that row of each matrix, with the dispersion's own entry last
    first : as in ``Meat``
    """

    expansion: Expansion
    targets: TargetSums
    gradient: float
    hessian: Array
    outer: Array
    first: float


def joint_sums(shard: Shard, model: Model, theta: Array, request: Request) -> JointSums:
    (hessian, outer), gradient, first = np.zeros((2, len(theta) + 1)), 0.0, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.centre):
            eta, shares = block.predictor(theta), block.shares(model.total_weight)
            slopes, scores, cross, curvatures = _derivatives(model, block.target, eta)
            weighted = block.meat_shares(model.total_weight) * scores
            gradient, first = gradient + np.dot(shares, scores), first + weighted.sum()
            hessian += np.append(block.design.rmatvec(shares * cross), np.dot(shares, curvatures))
            outer += np.append(block.design.rmatvec(weighted * slopes), np.dot(weighted, scores))
    expansion, targets = expand(shard, model, theta, request), target_sums(shard, model.loss)
    return JointSums(expansion, targets, gradient, hessian, outer, first)


def joint_cluster_gradients(shard: Shard, model: Model, theta: Array) -> ClusterSums:
    """As ``cluster_gradients``, with the dispersion's as a last column."""
    sums = cluster_gradients(shard, model, theta)
    column = np.zeros((len(sums.keys), 1))
    for block in shard.blocks(model.centre):
        assert block.clusters is not None
        scores = _derivatives(model, block.target, block.predictor(theta))[1]
        scores *= block.shares(model.total_weight)
        for _, keys in crossings_of(block.clusters):
            np.add.at(column[:, 0], np.searchsorted(sums.keys, keys), scores)
    if sparse.issparse(sums.values):
        both: list[Any] = [sums.values, sparse.csr_array(column)]
        return replace(sums, values=sparse.hstack(both, format="csr"))
    return replace(sums, values=np.hstack([sums.values, column]))


def _derivatives(model: Model, y: Array, eta: Array) -> tuple[Array, Array, Array, Array]:
    """In eta, in the dispersion, in both, and twice in the dispersion."""
    assert isinstance(model.loss, NegativeBinomial)
    size, mean = model.loss._size, np.exp(eta)
    excess = (y - mean) / (size + mean)
    log_ratio = np.where(
        excess > -0.5, np.log1p(excess.clip(min=-0.5)), np.log(size + y) - np.log(size + mean)
    )
    scores = size * (digamma_gap(y, size) + (log_ratio - excess))
    in_size = trigamma_gap(y, size) + np.square(excess) / (y + size)
    slopes = -size * excess
    return slopes, scores, -slopes * mean / (size + mean), -2.0 * scores - size**2 * in_size
