"""What ``cov_type="auto"`` and ``use_t="auto"`` mean, for every kind of fit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from parerm._absorb.levels import Spec
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.effective_counts import FEWEST_EFFECTIVE
from parerm._fitting.settings import Settings
from parerm._solvers.route import MOST_DENSE_TERMS

# An absorbed factor with fewer levels gives clustered errors too few degrees of freedom.
FEWEST_DEFAULT_CLUSTERS = 20
_PERIODS = {"year", "quarter", "month", "week", "day", "date", "time", "period", "wave"}


@dataclass(frozen=True)
class Errors:
    """The covariance to form, which may be "auto" or none, and whether to use Student's t."""

    cov_type: str | None
    use_t: bool = False


def is_wide(n_coefficients: int) -> bool:
    """Whether a matrix with a row and a column for each would be too large."""
    return n_coefficients > MOST_DENSE_TERMS


def choose_errors(settings: Settings, n_coefficients: int, n_clusterings: int) -> Errors:
    cov_type = settings.cov_type
    is_too_wide = is_wide(n_coefficients) and not settings.errors_for
    if cov_type is None or (cov_type == "auto" and (settings.has_lasso or is_too_wide)):
        return Errors(None)
    if cov_type == "auto" and settings.is_theorem:
        cov_type = "cluster" if n_clusterings else "HC0"
    if settings.use_t != "auto" or cov_type == "auto":
        return Errors(cov_type, settings.use_t is not False)
    kind = COV_TYPES[cov_type]
    is_multiway = kind.needs_clusters and n_clusterings > 1
    return Errors(cov_type, bool(settings.absorb) or kind.suits_few_clusters or is_multiway)


def default_cluster_factor(
    settings: Settings, factors: Sequence[Spec], n_levels: Sequence[int]
) -> int | None:
    """The absorbed factor to cluster by if no clusters are given, since its rows are related."""
    if settings.cov_type != "auto" or settings.has_lasso:
        return None
    units = [f for f, columns in enumerate(factors) if not all(map(_is_period, columns))]
    many = [f for f, count in enumerate(n_levels) if count >= FEWEST_DEFAULT_CLUSTERS]
    choices = [f for f in many if f in units]
    if len(units) < len(factors):
        # In a panel, a unit's errors persist from period to period, however few the units are.
        choices += [f for f in units if n_levels[f] >= FEWEST_EFFECTIVE]
    return next(iter(choices + many), None)


def _is_period(column: str) -> bool:
    return not _PERIODS.isdisjoint(re.findall("[a-z]+", str(column).lower()))
