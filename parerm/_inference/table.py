"""The labelled table of coefficients, and their covariance."""

from __future__ import annotations

from numbers import Real

import numpy as np
import pandas as pd
from scipy import special

from parerm._inference.fitted import Fitted


def critical_value(level: float) -> float:
    if isinstance(level, bool) or not isinstance(level, Real):
        raise TypeError(f"level must be a number, not {type(level).__name__}.")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, but it is {level}.")
    return float(-special.ndtri((1.0 - level) / 2.0))


def coefficient_table(fitted: Fitted, level: float, exponentiate: bool) -> pd.DataFrame:
    estimates, critical = fitted.estimates, critical_value(level)
    estimate = np.where(estimates.aliased, np.nan, estimates.coef)
    std_error = np.full(len(estimate), np.nan)
    if estimates.covariance_root is not None:
        std_error = np.linalg.norm(estimates.covariance_root, axis=1)
        std_error[estimates.undetermined] = np.nan
    lower, upper = estimate - critical * std_error, estimate + critical * std_error
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        z = estimate / std_error
        if exponentiate:
            estimate, lower, upper = np.exp([estimate, lower, upper])
    columns = {
        "estimate": estimate,
        "std_error": std_error,
        "z": z,
        "p_value": 2.0 * special.ndtr(-np.abs(z)),
        "ci_lower": lower,
        "ci_upper": upper,
    }
    return pd.DataFrame(columns, index=_labels(fitted)).iloc[fitted.shown]


def covariance_table(fitted: Fitted) -> pd.DataFrame:
    estimates, labels = fitted.estimates, _labels(fitted)
    assert estimates.covariance_root is not None
    covariance = estimates.covariance_root @ estimates.covariance_root.T
    covariance[estimates.undetermined] = covariance[:, estimates.undetermined] = np.nan
    return pd.DataFrame(covariance, index=labels, columns=labels).iloc[fitted.shown, fitted.shown]


def _labels(fitted: Fitted) -> pd.Index[str]:
    return pd.Index(fitted.schema.terms, name="term")
