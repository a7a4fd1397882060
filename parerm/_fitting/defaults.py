"""What ``cov_type="auto"`` and ``use_t="auto"`` mean, for every kind of fit."""

from dataclasses import dataclass

from parerm._covariance.cov_types import COV_TYPES
from parerm._fitting.settings import Settings
from parerm._solvers.route import MOST_DENSE_TERMS


@dataclass(frozen=True)
class Errors:
    """The covariance to form, if any, and whether its intervals use Student's t."""

    cov_type: str | None
    use_t: bool = False


def is_wide(n_coefficients: int) -> bool:
    """Whether a matrix with a row and a column for each would be too large."""
    return n_coefficients > MOST_DENSE_TERMS


def choose_errors(settings: Settings, n_coefficients: int, n_clusterings: int) -> Errors:
    cov_type = settings.cov_type
    if cov_type == "auto":
        has_none = settings.has_lasso or (is_wide(n_coefficients) and not settings.errors_for)
        cov_type = None if has_none else "cluster" if n_clusterings else "HC0"
    if cov_type is None or settings.use_t != "auto":
        return Errors(cov_type, settings.use_t is True)
    kind = COV_TYPES[cov_type]
    is_multiway = kind.needs_clusters and n_clusterings > 1
    return Errors(cov_type, bool(settings.absorb) or kind.suits_few_clusters or is_multiway)
