"""Meats beyond HC0, in the whitened coordinates of a finished fit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sums import Sums
from parerm._typing import Array

DENSE_CELLS = 2_000_000


@dataclass(frozen=True)
class Whitening:
    """The estimate, its whitener, and the whitened mean of the rows' gradients there."""

    model: Model
    theta: Array
    whitener: Array
    mean_gradient: Array


@dataclass(frozen=True)
class MeatSums(Sums):
    """A whitened meat, and the count of rows with leverage 1."""

    outer: Array
    count: int


def leverage_meat(shard: Shard, at: Whitening, power: float) -> MeatSums:
    """The meat with each row's gradient divided by ``(1 - leverage) ** power``."""
    model, size = at.model, at.whitener.shape[1]
    outer, n_pinned = np.zeros((size, size)), 0
    step = max(DENSE_CELLS // max(size, 1), 1)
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


def membership(clusters: Array) -> tuple[Array, sparse.csr_array]:
    """The distinct clusters, and a row for each with a 1 at each of its members."""
    distinct, codes = np.unique(clusters, return_inverse=True)
    entries = (np.ones(len(codes)), codes, np.arange(len(codes) + 1))
    return distinct, sparse.csc_array(entries, shape=(len(distinct), len(codes))).tocsr()
