"""The covariance: the same bread around the meat that ``cov_type`` names."""

from dataclasses import dataclass, replace

import numpy as np

from parerm._covariance.cov_types import COV_TYPES, CovType
from parerm._covariance.influence import DenseInfluence, Influence
from parerm._covariance.meats import MeatSums
from parerm._random import stream
from parerm._sandwich import covariance_root, unit_rows
from parerm._solvers.objective import Objective
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn
from parerm.losses._family import family_of

# Beside the largest, an eigenvalue that is less negative than this comes from rounding.
_ROUNDING = 1e-9
# Residuals are rounding below these shares of the target's spread, and of its size.
_EXACT, _NOISE = 1e-10, 1e-14
# A variance keeps half the digits of a float, so an error of 0 comes out below this share.
_EMPTY = 1e-7
_N_MIXTURES = 8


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
    loadings, covariations, unseen, negative_root : as in ``Estimates``
    has_error : a mask of the coefficients that it covers, unless it covers all
    extra_errors : the standard errors of parameters that are no coefficients
    """

    cov_type: str | None = None
    root: Array | None = None
    gap: float | None = None
    cluster_counts: tuple[int, ...] = ()
    counts: Array | None = None
    df: Array | None = None
    loadings: Array | None = None
    covariations: Array | None = None
    unseen: Array | None = None
    negative_root: Array | None = None
    has_error: Array | None = None
    extra_errors: Array | None = None


def estimate_covariance(
    influence: Influence, cov_type: str, dispersion: float | None, *, use_t: bool
) -> Covariance:
    kind, n = COV_TYPES[cov_type], influence.objective.moments.targets.n_observations
    n_spent = influence.n_spent(by_cluster=kind.needs_clusters)
    # A family without a dispersion knows its variance, even if no residual is left.
    has_variance = dispersion is not None and isinstance(influence, DenseInfluence)
    if n <= n_spent and (kind.correction or use_t or (kind.needs_likelihood and not has_variance)):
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
    negative = _negative_part(meat) if is_multiway else None
    if negative is not None:
        meat = meat + negative @ negative.T
    common_df = float(n_clusters - 1 if kind.needs_clusters else n - n_spent)
    df = np.full(len(influence.whitener), common_df)
    counts = None
    if not kind.needs_likelihood:
        counts = influence.effective_counts(cluster_counts if kind.needs_clusters else ())
    return Covariance(
        cov_type=cov_type,
        root=covariance_root(meat, influence.whitener),
        gap=influence.gap(clustered),
        cluster_counts=cluster_counts,
        counts=counts,
        df=(sums.moments.degrees_of_freedom() if sums.moments else df) if use_t else None,
        negative_root=None if negative is None else influence.whitener @ negative,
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


def _negative_part(meat: Array) -> Array | None:
    """N such that the meat plus N N' is positive semi-definite, unless the meat is."""
    values, vectors = np.linalg.eigh(meat)
    is_negative = values < -_ROUNDING * values.max(initial=0.0)
    return vectors[:, is_negative] * np.sqrt(-values[is_negative]) if is_negative.any() else None


def is_exact_fit(objective: Objective, deviance: float) -> bool:
    """Whether only rounding is left of the target. For labels, that is separation."""
    family, moments = family_of(objective.model.loss), objective.moments
    if not family.is_built_in or family.has_output_per_class:
        return False
    if family.link_name == "identity":
        sizes = (_EXACT * np.sqrt(moments.target.variance), 0.1 * _NOISE * moments.target.rms())
        return bool(deviance / moments.weight <= np.square(sizes).sum())
    lowest = abs(moments.targets.lowest)
    return bool(lowest and deviance <= _NOISE * lowest)


def without_empty_errors(
    covariance: Covariance, influence: Influence, deviance: float, *, is_exact: bool
) -> Covariance:
    """With the errors withheld that come from no residuals, and so are 0 but for rounding."""
    objective, root, whitener = influence.objective, covariance.root, influence.whitener
    family, moments = family_of(objective.model.loss), objective.moments
    assert root is not None
    is_model = COV_TYPES[str(covariance.cov_type)].needs_likelihood
    if (is_model and not family.has_dispersion) or not whitener.size:
        return covariance
    errors, lengths = unit_rows(root)[1], unit_rows(whitener)[1]
    if is_exact:
        scale = max(1e3 * (errors[lengths > 0] / lengths[lengths > 0]).max(initial=0.0), 1e-30)
    elif family.is_built_in and objective.penalty.unpenalised.all():
        # The least that a coordinate's variance would be if all rows had the same noise.
        lightest = moments.least_weight * moments.targets.n_observations / moments.weight
        scale = _EMPTY * np.sqrt(deviance / moments.weight * lightest / moments.n_effective)
        scale *= np.clip(_inflation(influence) / 20.0, 1.0, 1e3)  # which magnifies rounding
        if root.shape[1] == whitener.shape[1] and (errors >= 10.0 * scale * lengths).all():
            return covariance
    else:
        return covariance
    mixtures = stream(0, "probes").normal(size=(whitener.shape[1], _N_MIXTURES))
    return with_unseen(covariance, whitener @ mixtures * (scale / np.sqrt(_N_MIXTURES)))


def _inflation(influence: Influence) -> float:
    """About the largest variance inflation factor."""
    spreads = unit_rows(influence.directions)[1] * influence.objective.term_sizes
    return float(spreads.max()) ** 2 * influence.objective.typical_curvature


def with_unseen(covariance: Covariance, unseen: Array) -> Covariance:
    known = covariance.unseen
    return replace(covariance, unseen=unseen if known is None else np.hstack([known, unseen]))


def warn_of_few_curved_rows(influence: Influence) -> None:
    n_rows, loss = influence.objective.moments.n_rows, influence.objective.model.loss
    n_curved = n_rows - influence.solution.n_flat
    if n_curved < min(10 * influence.n_fitted, n_rows / 2) and not family_of(loss).is_likelihood:
        advice = "Widen the part of the loss that is curved."
        if family_of(loss).gives_margin:
            advice = "The classes are all but separated: strengthen the penalty."
        elif family_of(loss).is_built_in:
            advice = (
                "A number for Huber's delta is in the target's units: raise it, or leave it at "
                '"auto".'
            )
        warn(
            f"The loss has curvature on only {n_curved:,} of {n_rows:,} rows, so the standard "
            f"errors cannot be trusted. {advice}",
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
