"""``coef_`` and ``intercept_``, as users change them and as scikit-learn's selectors read them."""

from dataclasses import replace
from typing import Any

import numpy as np

from parerm._inference.fitted import Fitted
from parerm._typing import Array


def with_assigned(fitted: Fitted, intercept: Any, coef: Any) -> Fitted:
    """The model with these coefficients. If they are not the fit's, it has no covariance."""
    own, q = fitted.centred, fitted.n_outputs
    first, rest = np.asarray(intercept, dtype=np.float64), np.asarray(coef, dtype=np.float64)
    if first.size != q or np.atleast_2d(rest).shape != (q, len(own) - 1):
        raise ValueError(
            f"intercept_ and coef_ must keep their shapes, {own[0].shape} and {own[1:].T.shape}, "
            f"but they have {first.shape} and {rest.shape}."
        )
    given = np.vstack([first.ravel(), np.atleast_2d(rest).T]).ravel()
    if np.array_equal(given, own.ravel()):
        return fitted
    if not np.isfinite(given).all():
        raise ValueError("intercept_ and coef_ must be finite. Set a term to 0 to leave it out.")
    estimates = replace(fitted.estimates, coef=given, covariance_root=None, effective_counts=None)
    return replace(fitted, estimates=estimates, cov_type=None, is_assigned=True)


def by_column(fitted: Fitted, coef: Array) -> Array:
    """``coef`` with each factor's terms replaced by the largest of their sizes."""
    schema = fitted.schema
    if fitted.formula is not None:
        raise ValueError(
            "A model with a formula has no coefficient for each column of X, so it cannot select "
            "columns. Fit without the formula, or test its terms with wald_test."
        )
    if not schema.factors:
        return coef
    sizes = [np.abs(coef[..., schema.terms_of(name) - 1]) for name in schema.features]
    return np.stack([size.max(axis=-1, initial=0.0) for size in sizes], axis=-1)
