"""What does not go with an estimated dispersion, refused by name as early as it is known."""

import math

from parerm._covariance.cov_types import COV_TYPES
from parerm._data.source import Source
from parerm._fitting.settings import Settings
from parerm._solvers.objective import Objective
from parerm._solvers.route import MOST_DENSE_TERMS

_GIVE_IT = "give the dispersion as a number, such as the estimate of a simpler model."


def refusal(what: str, remedy: str = _GIVE_IT) -> ValueError:
    return ValueError(
        f'{what} does not go with NegativeBinomial("estimate") (--dispersion estimate): {remedy}'
    )


def check_call(settings: Settings) -> None:
    """Before any row is read."""
    if settings.absorb:
        raise refusal(
            "absorb",
            "so many effects would bias the dispersion. Use the Poisson family with clustered "
            "errors, or give the dispersion as a number.",
        )
    if settings.method != "refine":
        raise refusal(f'method="{settings.method}"', f'use method="refine", or {_GIVE_IT}')
    if settings.varies_alpha:
        raise refusal("A path or cross-validation")
    if settings.has_lasso:
        raise refusal("An L1 penalty")
    if (kind := COV_TYPES.get(settings.cov_type or "")) and kind.leverage_power:
        other = "cluster" if kind.needs_clusters else "HC1"
        remedy = f'the dispersion has no leverages. Use "{other}", or {_GIVE_IT}'
        raise refusal(f'cov_type="{settings.cov_type}"', remedy)


def check_rows(objective: Objective, source: Source) -> None:
    if len(objective.free) > MOST_DENSE_TERMS:
        raise refusal(f"A model of over {MOST_DENSE_TERMS:,} terms")
    if math.isnan(objective.moments.targets.constant):
        raise refusal(
            f"A fraction in {source.roles.describe('y')}",
            "only counts have its likelihood. For rates, fit the counts with exposure=.",
        )
