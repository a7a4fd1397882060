"""Confidence intervals for predicted means."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from parerm._data.batch import Batch
from parerm._engine.graph import as_lazy_frame
from parerm._engine.tasks import Task
from parerm._inference.coefficients import TableTerms, critical_value
from parerm._inference.diagnoses import no_covariance
from parerm._inference.fitted import Fitted, term_names, unit_rows
from parerm._inference.prediction import Predictor
from parerm._inference.thin import thin_coefficients
from parerm._shard.rows import Shard
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn
from parerm.losses import Loss

_COLUMNS = ["mean", "ci_lower", "ci_upper"]
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class _WithErrors(Predictor):
    """Gives each row's linear predictor beside its standard error."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (2,)

    def predict(self, batch: Batch) -> Array:
        estimates = self.fitted.estimates
        assert estimates.covariance_root is not None
        design = self.fitted.schema.design(batch, allow_unseen=self.allow_unseen)
        runs = Shard(design, np.empty(len(batch))).runs(_ROWS_AT_ONCE)
        parts = (unit_rows(run.design.matvec(estimates.covariance_root))[1] for run in runs)
        errors = np.where(self.undetermined(batch), np.nan, np.concatenate([np.empty(0), *parts]))
        return np.column_stack([super().predict(batch), errors])


def require_all_errors(fitted: Fitted, purpose: str) -> None:
    if fitted.cov_type is None:
        raise ValueError(f"{purpose} needs the covariance. {no_covariance(fitted)}")
    refuse_absorbed(fitted, purpose)
    if fitted.estimates.has_error is not None:
        raise ValueError(
            f"{purpose} needs the errors of all terms, and only those in errors_for have any."
        )


def refuse_absorbed(fitted: Fitted, purpose: str) -> None:
    if fitted.effects is not None:
        raise ValueError(
            f"{purpose} needs the errors of all terms, and absorbed effects have none. Make the "
            "factors ordinary terms (categorical=, or C(column) in a formula)."
        )


def why_no_errors(fitted: Fitted) -> str | None:
    """Why a mixture of all the coefficients has no error, if it has none."""
    if fitted.cov_type is None:
        return no_covariance(fitted)
    if fitted.estimates.has_error is not None:
        return "They need the errors of all terms, and only those in errors_for have any."
    return None


def with_intervals(predictor: Predictor, level: float, purpose: str) -> tuple[Predictor, Task]:
    """A predictor, and the step that turns its rows into a mean and the ends of its interval."""
    require_all_errors(predictor.fitted, purpose)
    if predictor.fitted.n_outputs > 1:
        raise ValueError(f"{purpose} is for one mean a row, and a multinomial model has several.")
    table = TableTerms.of(predictor.fitted)
    # A row mixes the terms, so under CR2 it gets the fewest degrees of freedom that any has.
    df = None if table.df is None else table.df[~table.undetermined].min(initial=table.df.max())
    finish = Task(_interval, predictor.fitted.loss, float(critical_value(level, df)))
    if thin := term_names(predictor.fitted.schema, thin_coefficients(predictor.fitted)):
        warn(
            f"The intervals of rows that depend on {listed(thin)} are too narrow, because those "
            "terms rest on too few rows or clusters. The summary has the remedy.",
            StandardErrorWarning,
        )
    return _WithErrors(**vars(predictor)), finish


def mean_interval(predictor: Predictor, X: Any, offset: Any, exposure: Any, level: float) -> Any:
    predictor, finish = with_intervals(predictor, level, "mean_interval")
    columns = predictor.apply(X, offset, finish, exposure)
    if isinstance(columns, np.ndarray):
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(columns, index=index, columns=_COLUMNS)
    return as_lazy_frame(columns, _COLUMNS)


def _interval(rows: Array, loss: Loss, critical: float) -> Array:
    eta, margin = rows[:, 0], critical * rows[:, 1]
    with np.errstate(over="ignore"):
        ends = loss.mean(eta - margin), loss.mean(eta + margin)
    return np.column_stack([loss.mean(eta), np.minimum(*ends), np.maximum(*ends)])
