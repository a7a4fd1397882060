"""Confidence intervals for predicted means."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from parerm._data.batch import Batch
from parerm._engine.graph import as_lazy_frame
from parerm._engine.tasks import Task
from parerm._inference.coefficients import critical_value
from parerm._inference.prediction import Predictor
from parerm._shard.rows import Shard
from parerm._typing import Array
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
        rows, errors, scratch = Shard(design, np.empty(len(batch))), [np.empty(0)], design.scratch()
        for run in rows.runs(_ROWS_AT_ONCE):
            error = np.linalg.norm(run.design.matvec(estimates.covariance_root), axis=1)
            error[run.design.squared(scratch).matvec(1.0 * estimates.separated) > 0] = np.nan
            errors.append(error)
        return np.column_stack([super().predict(batch), np.concatenate(errors)])


def mean_interval(predictor: Predictor, X: Any, offset: Any, level: float) -> Any:
    if predictor.fitted.n_outputs > 1:
        raise ValueError(
            "mean_interval is for one mean a row, and a multinomial model has several."
        )
    finish = Task(_interval, predictor.fitted.loss, critical_value(level))
    columns = _WithErrors(**vars(predictor)).apply(X, offset, finish)
    if isinstance(columns, np.ndarray):
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(columns, index=index, columns=_COLUMNS)
    return as_lazy_frame(columns, _COLUMNS)


def _interval(rows: Array, loss: Loss, critical: float) -> Array:
    eta, margin = rows[:, 0], critical * rows[:, 1]
    with np.errstate(over="ignore"):
        ends = loss.mean(eta - margin), loss.mean(eta + margin)
    return np.column_stack([loss.mean(eta), np.minimum(*ends), np.maximum(*ends)])
