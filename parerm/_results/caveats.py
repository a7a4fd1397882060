"""What must be said of a fit's errors, and the list of all its caveats."""

from collections.abc import Callable

import numpy as np

from parerm._covariance.automatic import MOST_UNSEEN
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.effective_counts import FEWEST_EFFECTIVE
from parerm._results import diagnoses
from parerm._results.fitted import NEXT_ROUND, REFIT, Estimates, Fitted, term_names, terms_in
from parerm._sandwich import net_errors, unit_rows
from parerm._solvers.sufficient import residual_growth
from parerm._text import counted, listed, quoted
from parerm._typing import Array
from parerm._warnings import CollinearityWarning, SeparationWarning, StandardErrorWarning
from parerm.losses._family import family_of

# With fewer, a 5% test of a column that varies between clusters rejects about twice as often.
FEWEST_CLUSTERS = 20
# HC0's variance is short by the mean leverage, which is the terms over the rows.
_FEWEST_ROWS_PER_TERM = 3
# CR2 and CR3 with Student's t allow for few clusters, but not for a term that one alone decides.
_FEWEST_ADJUSTED = 2.5
_MOST_NAMED = 10
# Of squared residuals, which the moves of an update or of combined shares add to.
_MOST_GROWTH = 0.04
_ROUNDING_GROWTH = 1e-12

USE_DEFAULT = 'The default, cov_type="auto" (--cov-type), allows for that.'
NEGATIVE_VARIANCE = (
    "Clustered in several ways, a variance is a difference, and here that is not positive. The "
    'usual causes are few clusters in one way, and its own dummies. Leave cov_type at "auto".'
)


def is_clustered(fitted: Fitted) -> bool:
    return fitted.cov_type is not None and COV_TYPES[fitted.cov_type].needs_clusters


def allows_for_few_clusters(fitted: Fitted) -> bool:
    is_adjusted = fitted.cov_type is not None and COV_TYPES[fitted.cov_type].suits_few_clusters
    return is_adjusted and fitted.estimates.df is not None


def _or_model(fitted: Fitted, advice: str) -> str:
    return advice if family_of(fitted.loss).is_likelihood else ""


def _fewest_effective(fitted: Fitted) -> float:
    return _FEWEST_ADJUSTED if allows_for_few_clusters(fitted) else FEWEST_EFFECTIVE


def thin_coefficients(fitted: Fitted) -> Array:
    """A mask of those whose errors cannot be trusted."""
    estimates = fitted.estimates
    # The default errors' degrees of freedom allow for it.
    if fitted.has_default_errors or fitted.is_exact:
        return np.zeros(len(estimates.coef), dtype=bool)
    if _has_few_clusters(fitted) or _has_few_rows(fitted):
        has_error = ~(estimates.undetermined | estimates.at_bound).reshape(-1, fitted.n_outputs)
        has_error[0] &= fitted.fit_intercept
        return has_error.ravel() & (True if estimates.has_error is None else estimates.has_error)
    if estimates.effective_counts is None:
        return np.zeros(len(estimates.coef), dtype=bool)
    # A level of exactly this many rows must not fall short by rounding.
    return np.asarray(estimates.effective_counts < _fewest_effective(fitted) - 1e-6)


def is_unseen(errors: Array, unseen: Array) -> Array:
    """A mask of the estimates too much of whose variance no residual shows. Each has a row."""
    hidden = unit_rows(unseen)[1]
    return np.asarray(hidden > np.sqrt(MOST_UNSEEN) * np.hypot(errors, hidden))


def errors_of_mixtures(estimates: Estimates, times: Callable[[Array], Array]) -> Array:
    """Of the rows by which ``times`` multiplies a matrix. NaN where an error is withheld."""
    assert estimates.covariance_root is not None
    errors = unit_rows(times(estimates.covariance_root))[1]
    if estimates.unseen is not None:
        errors[is_unseen(errors, times(estimates.unseen))] = np.nan
    if estimates.negative_root is not None:
        errors = net_errors(errors, times(estimates.negative_root))
    return errors


def why_unseen(fitted: Fitted) -> str:
    if fitted.is_exact:
        return (
            "The model fits the target exactly, so no residual is left to measure the noise by."
            + ' For counts or trials, use cov_type="model" (--cov-type).'
            * (family_of(fitted.loss).is_likelihood and not family_of(fitted.loss).has_dispersion)
        )
    if fitted.is_stale:
        return (
            "The coefficients are exact, but some rows' residuals were summed too far from them. "
            f"For the errors, {NEXT_ROUND if fitted.report.method == 'combine' else REFIT}."
        )
    if fitted.estimates.negative_root is not None:
        return NEGATIVE_VARIANCE
    if family_of(fitted.loss).has_kink:
        return (
            "Each rests on too few rows on the rarer side of the fit, or on so many that are tied "
            "with the fit that its estimate jumps between a few values"
            + ", or on a single cluster" * is_clustered(fitted)
            + ". Use more rows or "
            + ("the squared hinge" if fitted.schema.classes else "a less extreme quantile")
            + ", or merge rare levels."
        )
    if is_clustered(fitted):
        return (
            "Each rests on a single cluster, such as one that has its own dummy or is the only one "
            "treated, and the fit leaves no residual to measure that cluster's noise by."
        )
    return (
        "Each rests on a single row, such as the only one of a level or of the baseline, or on "
        "rows with one target, and the fit leaves no residual to measure their noise by. Merge "
        "rare levels, or choose a common baseline (reference=)."
        + _or_model(
            fitted, ' If the family\'s variance is right, cov_type="model" needs no residual.'
        )
    )


def withheld_errors(fitted: Fitted) -> str | None:
    estimates, q = fitted.estimates, fitted.n_outputs
    parts = (estimates.unseen, estimates.negative_root)
    if all(part is None for part in parts) or estimates.covariance_root is None:
        return None

    def as_listed(m: Array) -> Array:
        if not m.size:
            return m
        return np.asarray(m.reshape(-1, q, m.shape[1]) - (q > 1) * m[::q, None]).reshape(m.shape)

    errors = errors_of_mixtures(estimates, as_listed)
    names = term_names(
        fitted.schema, np.isnan(errors) & ~(estimates.undetermined | estimates.at_bound)
    )
    if not names:
        return None
    return (
        f"There is no standard error for {counted(len(names), 'term')}: {listed(names)}. "
        + why_unseen(fitted)
    )


def thin_errors(fitted: Fitted) -> str | None:
    thin = terms_in(fitted.schema, thin_coefficients(fitted))
    if not thin.any():
        return None
    terms = f"{counted(int(thin.sum()), 'term')}"
    if _has_few_clusters(fitted):
        lacks_t = COV_TYPES[fitted.cov_type or ""].suits_few_clusters
        remedy = 'Leave use_t at "auto", so that Student\'s t allows for them.'
        return (
            f"With only {fitted.report.n_clusters} clusters, the standard errors of {terms} are "
            f"too small, and the p-values cannot be trusted: {_named(fitted, thin)}. Clustered "
            f"errors need {FEWEST_CLUSTERS} clusters or more. {remedy if lacks_t else USE_DEFAULT}"
        )
    if _has_few_rows(fitted):
        return (
            f"With {counted(fitted.report.n_rows, 'row')}, the HC0 errors of {terms} are too "
            f"small, and the p-values cannot be trusted: {_named(fitted, thin)}. {USE_DEFAULT}"
        )
    unit = "clusters" if is_clustered(fitted) else "rows"
    lead = (
        f"The standard errors of {terms} rest on fewer than {_fewest_effective(fitted)} {unit}, "
        f"so they are too small and their p-values cannot be trusted: {_named(fitted, thin)}."
    )
    if is_clustered(fitted):
        return (
            f"{lead} The fit absorbs the residuals of a cluster that has a dummy of its own, or is "
            f"one of the few treated. Other terms are not affected. {USE_DEFAULT}"
        )
    return (
        f"{lead} The cause is a rare level or baseline, an extreme value, or too few rows. Other "
        f"terms are sound. {USE_DEFAULT}"
    )


def repaired_covariance(fitted: Fitted) -> str | None:
    if not fitted.is_repaired:
        return None
    return (
        "The covariance clustered in several ways was not positive semi-definite, so its negative "
        "eigenvalues were set to 0. Errors that this changed much cannot be trusted. The usual "
        "causes are few clusters in one way, and terms that are constant within its clusters, "
        "such as its own dummies. Compare with the errors clustered in each way alone."
    )


def _meat_growth(fitted: Fitted) -> float:
    running_sums, is_quadratic = fitted.running_sums, family_of(fitted.loss).is_quadratic
    if not (
        running_sums and running_sums.shift and is_quadratic and fitted.cov_type in ("HC0", "HC1")
    ):
        return 0.0
    return residual_growth(running_sums.shift, running_sums.sufficient)


def is_meat_moved(fitted: Fitted) -> bool:
    """Whether least squares' meat was summed away from its fit, by more than rounding."""
    return _meat_growth(fitted) > _ROUNDING_GROWTH


def stale_sandwich(fitted: Fitted) -> str | None:
    """Of a model that was saved before such errors were withheld."""
    if fitted.is_stale or _meat_growth(fitted) <= _MOST_GROWTH:
        return None
    return (
        "The coefficients are exact, but the standard errors are approximate, because some rows' "
        "residuals were summed at other coefficients. For the pooled sandwich, "
        f"{NEXT_ROUND if fitted.report.method == 'combine' else REFIT}."
    )


def ignored_clusters(fitted: Fitted) -> str | None:
    if fitted.report.n_clusters is None or is_clustered(fitted):
        return None
    return (
        f'cov_type="{fitted.cov_type}" takes the rows to be independent, and makes no use of the '
        'clusters, so its errors may be far too small. Use cov_type="auto" (--cov-type), or '
        "leave the clusters out."
    )


def _has_few_clusters(fitted: Fitted) -> bool:
    is_few = (fitted.report.n_clusters or 0) < FEWEST_CLUSTERS
    return is_clustered(fitted) and is_few and not allows_for_few_clusters(fitted)


def _has_few_rows(fitted: Fitted) -> bool:
    if fitted.cov_type != "HC0" or fitted.alpha or fitted.is_frequency or fitted.n_outputs > 1:
        return False
    n_terms = int((~(fitted.estimates.aliased | fitted.estimates.at_bound)).sum()) - (
        not fitted.fit_intercept
    )
    return fitted.report.n_rows < _FEWEST_ROWS_PER_TERM * (n_terms + fitted.report.n_absorbed)


def _named(fitted: Fitted, thin: Array) -> str:
    """The first of these terms, each with its effective count."""
    counts, positions = fitted.estimates.effective_counts, np.flatnonzero(thin)
    names = [*map(quoted, fitted.schema.terms_at(positions[:_MOST_NAMED]))]
    if counts is not None:
        least = counts.reshape(len(thin), -1).min(axis=1)[positions[:_MOST_NAMED]]
        names = [f"{name} ({count:.1f})" for name, count in zip(names, least, strict=True)]
    rest = len(positions) - _MOST_NAMED
    return ", ".join(names) + (f" and {rest:,} more, which the summary marks" if rest > 0 else "")


def caveats(fitted: Fitted) -> list[tuple[str, type[Warning]]]:
    """What a fit warns of, and its summary repeats."""
    # An exact fit is often meant, so only its summary has the reason. Shares' doubt has their own.
    is_explained = fitted.is_exact or (fitted.is_stale and fitted.report.doubt)
    found: list[tuple[str | None, type[Warning]]] = [
        (diagnoses.unjudged(fitted), UserWarning),
        (diagnoses.incidental_parameters(fitted), UserWarning),
        (diagnoses.collinearity(fitted), CollinearityWarning),
        (diagnoses.separation(fitted), SeparationWarning),
        (diagnoses.diverging(fitted), SeparationWarning),
        (thin_errors(fitted), StandardErrorWarning),
        (None if is_explained else withheld_errors(fitted), StandardErrorWarning),
        (ignored_clusters(fitted), StandardErrorWarning),
        (repaired_covariance(fitted), StandardErrorWarning),
        (stale_sandwich(fitted), StandardErrorWarning),
    ]
    return [(message, category) for message, category in found if message]
