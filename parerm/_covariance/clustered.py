"""The clustered meats, and the repair of a covariance that has a negative variance."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from parerm._engine.exchange import MostBytes
from parerm._sandwich import Border, unit_rows
from parerm._shard.cluster_sums import cluster_gradients, cluster_meat, crossings_of
from parerm._shard.dispersion_sums import joint_cluster_gradients
from parerm._shard.few_clusters import (
    Adjustment,
    adjusted_meat,
    cluster_expansions,
    summed_expansions,
)
from parerm._shard.meats import Whitening
from parerm._solvers.problem import Problem
from parerm._typing import Array

# Beside the largest, an eigenvalue that is less negative than this comes from rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Clustered:
    """A whitened meat, without any small-sample factor.

    Attributes
    ----------
    counts : the clusters of each clustering
    plain_trace : the meat's trace before any adjustment for leverage
    df : Satterthwaite's degrees of freedom for each coefficient, if they were asked for
    """

    meat: Array
    counts: tuple[int, ...]
    plain_trace: float
    df: Array | None = None


def clustered_meat(
    problem: Problem, at: Whitening, n_ways: int, border: Border | None = None
) -> Clustered:
    gradients = cluster_gradients
    if border is not None:
        gradients, whitener = joint_cluster_gradients, linalg.block_diag(at.whitener, np.eye(1))
        at = replace(at, whitener=whitener, mean_gradient=border.mean_gradient)
    most_bytes = _most_bytes(problem, len(at.whitener), n_ways)
    buckets = problem.engine.exchange("clusters", most_bytes, gradients, at.model, at.theta)
    sums = buckets.total(cluster_meat, at, n_ways)
    trace = float(sums.outer.diagonal()[: None if border is None else -1].sum())
    return Clustered(sums.outer, checked_counts(sums.counts.tolist()), trace)


def leverage_adjusted_meat(
    problem: Problem, at: Whitening, power: float, *, with_df: bool
) -> Clustered:
    size, whitener, penalty = at.whitener.shape[1], at.whitener, problem.objective.penalty
    most_bytes = _most_bytes(problem, (size + 1) * size, 1)
    buckets = problem.engine.exchange("clusters", most_bytes, cluster_expansions, at)
    # The fit's own Hessian may be a little off, and a leverage of 1 must come out as 1.
    total = buckets.total(summed_expansions).reshape(size + 1, size)
    gradient, hessian = total[0], total[1:]
    values, vectors = np.linalg.eigh(hessian + (whitener.T * penalty.ridge) @ whitener)
    # Where no row has curvature, the fit's floor under it stands.
    root = (vectors / np.sqrt(np.where(values > 1e-6, values, 1.0))) @ vectors.T
    step = -root @ (gradient + penalty.gradient(at.theta) @ whitener)
    contrasts = unit_rows(at.model.uncentred(whitener) @ root)[0].T if with_df else None
    mean_gradient = root @ (gradient + hessian @ root @ step)
    sums = buckets.total(adjusted_meat, Adjustment(power, root, step, mean_gradient, contrasts))
    df = None if sums.moments is None else sums.moments.degrees_of_freedom()
    return Clustered(root @ sums.outer @ root, checked_counts([sums.count]), sums.plain_trace, df)


def _most_bytes(problem: Problem, width: int, n_ways: int) -> MostBytes:
    """Any shard may have all the clusters that the sample shows, and its share of the others.

    By Good and Turing, the rows of those are about as many as the sample's lone rows stand for.
    """
    sample, bounds = problem.sample, [(0.0, float(problem.n_rows))] * (2**n_ways - 1)
    if sample is not None and len(sample) and sample.chances is not None:
        assert sample.clusters is not None
        for crossing, keys in crossings_of(sample.clusters):
            _, first, counts = np.unique(keys, return_index=True, return_counts=True)
            unseen = (1.0 / sample.chances[first[counts == 1]]).sum() + 3.0 / sample.chances.min()
            bounds[crossing - 1] = len(counts), unseen

    def most_bytes(share: float) -> float:
        n_clusters = (min(seen + share * unseen, share * problem.n_rows) for seen, unseen in bounds)
        return 8.0 * (width + 2) * sum(n_clusters)

    return most_bytes


def checked_counts(counts: list[int]) -> tuple[int, ...]:
    if min(counts) < 2:
        which = f" of clustering {counts.index(min(counts)) + 1}" if len(counts) > 1 else ""
        raise ValueError(
            f"All rows are in one cluster{which}, and clustered errors need at least two."
        )
    return tuple(counts)


def repaired_root(meat: Array, at: Whitening, *, in_users_terms: bool) -> Array | None:
    """A root of the covariance with its negative eigenvalues set to 0, or None if it has none.

    The eigenvalues depend on the coordinates. Cameron, Gelbach and Miller take the user's terms.
    Whitened ones stand in where those are arbitrary, or so unlike that rounding would decide.
    """
    values, vectors = np.linalg.eigh(meat)
    if not len(values) or values[0] >= -_ROUNDING * values[-1]:
        return None
    if in_users_terms and (root := _clipped(meat, at.model.uncentred(at.whitener))) is not None:
        root[0] += at.model.centre @ root
        return root
    return np.asarray(at.whitener @ (vectors * np.sqrt(values.clip(min=0)))[:, values > 0])


def _clipped(meat: Array, whitener: Array) -> Array | None:
    lengths = unit_rows(whitener)[1]
    # The QR algorithm keeps small eigenvalues accurate if the large entries come first.
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    covariance = whitener[order] @ meat @ whitener[order].T
    values, vectors = linalg.eigh(covariance, driver="ev" if len(order) < 500 else "evd")
    error = np.abs((vectors * values) @ vectors.T - covariance)
    if not (error < 1e-8 * np.abs(meat).max() * np.outer(lengths[order], lengths[order])).all():
        return None
    root = np.zeros((len(whitener), np.count_nonzero(values > 0)))
    root[order] = vectors[:, values > 0] * np.sqrt(values[values > 0])
    return root
