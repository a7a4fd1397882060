"""All that the commands need of an estimator beyond its public methods."""

from collections.abc import Mapping
from typing import IO, Any

from parerm._data.schema import Schema
from parerm._estimators.base import ShardedEstimator
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings
from parerm._pooling.site_sums import Share
from parerm._postfit.prediction import Predictor
from parerm._results.caveats import is_meat_moved
from parerm._storage.file import write_share


def settings_of(estimator: ShardedEstimator) -> Settings:
    return estimator._settings()


def schema_of(estimator: ShardedEstimator) -> Schema:
    return estimator._model.schema


def fit_and_write(estimator: ShardedEstimator, call: Call, file: IO[bytes] | None) -> None:
    """Fit with the roles that only flags can give, and save to a file that is already open."""
    estimator._fit(call)
    if file is not None:
        estimator._write(file)


def update_and_write(
    estimator: ShardedEstimator, call: Call, passing: Mapping[str, Any], file: IO[bytes]
) -> bool:
    """Whether the rows look like earlier ones. The ``passing`` parameters are not saved."""
    saved = {name: getattr(estimator, name) for name in passing}
    estimator.set_params(**passing)._add_rows(call).set_params(**saved)._write(file)
    running_sums = estimator._model.running_sums
    return running_sums is not None and running_sums.ends_with_a_repeat


def share_and_write(
    estimator: ShardedEstimator,
    call: Call,
    at: ShardedEstimator | None,
    limits: tuple[int, float],
    file: IO[bytes],
) -> Share:
    share = estimator._share(call, at, *limits)
    write_share(share._estimator, share._sums, file)
    return share


def has_approximate_errors(estimator: ShardedEstimator) -> bool:
    return is_meat_moved(estimator._model)


def predictor_of(estimator: ShardedEstimator) -> Predictor:
    return estimator._predictor


def start_from(estimator: ShardedEstimator, earlier: ShardedEstimator) -> None:
    estimator.set_params(warm_start=True)
    estimator._fitted = earlier._model
