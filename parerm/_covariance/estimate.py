"""The covariance: the same bread around the meat that ``cov_type`` names."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from parerm._covariance.cov_types import COV_TYPES, CovType
from parerm._covariance.influence import Influence
from parerm._covariance.meats import MeatSums
from parerm._sandwich import covariance_root, unit_rows
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn
from parerm.losses._family import family_of

# Beside the largest, an eigenvalue that is less negative than this comes from rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Covariance:
    """The covariance, and what comes from the same meat. All is empty where none was asked for.

    Attributes
    ----------
    root : L, with covariance L L'
    gap : the trace of H^-1 M, which estimates test loss less training loss
    cluster_counts : the clusters of each clustering
    counts : the rows or clusters that each coefficient's error rests on, if it is a sandwich's
    df : each coefficient's degrees of freedom, if Student's t is to be used
    covariations, unseen : as in ``Estimates``
    is_repaired : whether negative eigenvalues were set to 0
    has_error : a mask of the coefficients that it covers, unless it covers all
    extra_errors : the standard errors of parameters that are no coefficients
    """

    cov_type: str | None = None
    root: Array | None = None
    gap: float | None = None
    cluster_counts: tuple[int, ...] = ()
    counts: Array | None = None
    df: Array | None = None
    covariations: Array | None = None
    unseen: Array | None = None
    is_repaired: bool = False
    has_error: Array | None = None
    extra_errors: Array | None = None


def estimate_covariance(
    influence: Influence, cov_type: str, dispersion: float | None, *, use_t: bool
) -> Covariance:
    kind, n = COV_TYPES[cov_type], influence.objective.moments.targets.n_observations
    n_spent = influence.n_spent(by_cluster=kind.needs_clusters)
    if n <= n_spent and (kind.correction or kind.needs_likelihood or use_t):
        raise ValueError(
            f'cov_type="{cov_type}" needs more rows than terms, and there are {n:,.0f} rows for '
            f"{counted(n_spent, 'term')}."
        )
    warn_of_few_curved_rows(influence)
    sums = meat_of(influence, kind, dispersion, with_df=use_t and kind.has_satterthwaite_df)
    _warn_of_pinned_rows(cov_type, sums.n_pinned)

    # The report counts the clusters even where the covariance ignores them.
    clustered = (
        sums if kind.needs_clusters else influence.cluster_meat if influence.n_ways else None
    )
    cluster_counts = checked_counts(clustered) if clustered else ()
    n_clusters, meat = min(cluster_counts, default=0), sums.outer
    if kind.correction:
        meat = meat * kind.correction(n, n - n_spent, n_clusters)
    meat, extra_errors = influence.marginal(meat)
    is_multiway = kind.needs_clusters and influence.n_ways > 1
    repaired = _repaired_root(meat, influence) if is_multiway else None

    common_df = float(n_clusters - 1 if kind.needs_clusters else n - n_spent)
    df = np.full(len(influence.whitener), common_df)
    counts = None
    if not kind.needs_likelihood:
        counts = influence.effective_counts(cluster_counts if kind.needs_clusters else ())
    return Covariance(
        cov_type=cov_type,
        root=covariance_root(meat, influence.whitener) if repaired is None else repaired,
        gap=influence.gap(clustered),
        cluster_counts=cluster_counts,
        counts=counts,
        df=(sums.moments.degrees_of_freedom() if sums.moments else df) if use_t else None,
        is_repaired=repaired is not None,
        has_error=influence.has_error,
        extra_errors=extra_errors,
    )


def meat_of(
    influence: Influence, kind: CovType, dispersion: float | None, *, with_df: bool
) -> MeatSums:
    match kind.meat:
        case "rows":
            return influence.row_meat
        case "leverages":
            return influence.adjusted_row_meat(kind.leverage_power)
        case "clusters" if kind.leverage_power:
            return influence.adjusted_cluster_meat(kind.leverage_power, with_df=with_df)
        case "clusters":
            return influence.cluster_meat
        case "information":
            assert dispersion is not None
            return MeatSums(influence.model_meat() * dispersion)


def checked_counts(sums: MeatSums) -> tuple[int, ...]:
    assert sums.n_clusters is not None
    counts = sums.n_clusters.tolist()
    if min(counts) < 2:
        which = f" of clustering {counts.index(min(counts)) + 1}" if len(counts) > 1 else ""
        raise ValueError(
            f"All rows are in one cluster{which}, and clustered errors need at least two."
        )
    return tuple(counts)


def _repaired_root(meat: Array, influence: Influence) -> Array | None:
    """A root of the covariance with its negative eigenvalues set to 0, or None if it has none.

    The eigenvalues depend on the coordinates. Cameron, Gelbach and Miller take the user's terms.
    Whitened ones stand in where those are arbitrary, or so unlike that rounding would decide.
    """
    values, vectors = np.linalg.eigh(meat)
    if not len(values) or values[0] >= -_ROUNDING * values[-1]:
        return None
    if influence.has_unique_terms and (root := _clipped(meat, influence.whitener)) is not None:
        return root
    return np.asarray(influence.whitener @ (vectors * np.sqrt(values.clip(min=0)))[:, values > 0])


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


def warn_of_few_curved_rows(influence: Influence) -> None:
    n_rows, loss = influence.objective.moments.n_rows, influence.objective.model.loss
    n_curved = n_rows - influence.solution.n_flat
    if n_curved < min(10 * influence.n_fitted, n_rows / 2) and not family_of(loss).is_likelihood:
        warn(
            f"The loss has curvature on only {n_curved:,} of {n_rows:,} rows, so the "
            "standard errors cannot be trusted. Huber's delta is in the target's units: set it to "
            "about 1.3 times the spread of the residuals.",
            StandardErrorWarning,
        )


def _warn_of_pinned_rows(cov_type: str, count: int) -> None:
    if count:
        warn(
            f"{cov_type} is undefined for {counted(count, 'row')} with a leverage of 1, such "
            "as the only row of a level. They add nothing to the covariance, so the errors of "
            "the terms that rest on them alone are too small.",
            StandardErrorWarning,
        )
