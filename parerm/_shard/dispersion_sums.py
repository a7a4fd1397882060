"""Sums for a loss's extra parameters, such as the negative binomial's dispersion."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._shard.expansion import Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.moments import TargetSums, target_sums
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums
from parerm._typing import Array
from parerm.losses._counts import log_rising
from parerm.losses._family import Extra, family_of


@dataclass(frozen=True)
class Scan(Sums):
    """Means at fixed coefficients.

    Attributes
    ----------
    gains : the log-likelihood at each of some dispersions, less Poisson's
    score, information : its derivative at a dispersion of 0, and the expected curvature there
    variance : of that score
    """

    gains: Array
    score: float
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
            scores = 0.5 * (np.square(y - mean) - y)
            variance = np.dot(block.meat_shares(model.total_weight), np.square(scores))
            moments += np.dot(shares, scores), 0.5 * np.dot(shares, np.square(mean)), variance
    return Scan(gains, *moments.tolist())


@dataclass(frozen=True)
class JointSums(Sums):
    """The coefficients' expansion, and the extra parameters' gradient, Hessian and meat.

    Attributes
    ----------
    hessian, outer : their rows of each matrix, with their own columns last
    first : as in ``Meat``
    """

    expansion: Expansion
    targets: TargetSums
    gradient: Array
    hessian: Array
    outer: Array
    first: Array


def extra_of(model: Model) -> Extra:
    extra = family_of(model.loss).extra
    assert extra is not None
    return extra


def joint_sums(shard: Shard, model: Model, theta: Array, request: Request) -> JointSums:
    extra, size = extra_of(model), len(theta)
    gradient, first = np.zeros((2, k := len(extra.values)))
    hessian, outer = np.zeros((2, k, size + k))
    with np.errstate(over="ignore", invalid="ignore"):
        for block in shard.blocks(model.centre):
            eta, shares = block.predictor(theta), block.shares(model.total_weight)
            scores, cross, curvatures, in_eta = extra.derivatives(block.target, eta)
            weighted = block.meat_shares(model.total_weight) * scores.T
            gradient += np.dot(shares, scores)
            first += weighted.sum(axis=1)
            hessian[:, :size] += [block.design.rmatvec(shares * own) for own in cross.T]
            hessian[:, size:] += np.tensordot(shares, curvatures, 1)
            outer[:, :size] += [block.design.rmatvec(own * in_eta) for own in weighted]
            outer[:, size:] += np.dot(weighted, scores)
    expansion, targets = expand(shard, model, theta, request), target_sums(shard, model.loss)
    return JointSums(expansion, targets, gradient, hessian, outer, first)
