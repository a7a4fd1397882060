"""All that the commands need of an estimator beyond its public methods."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, cast

from parerm._data.schema import Schema
from parerm._estimators.base import ShardedEstimator
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings
from parerm._results.caveats import is_meat_moved

if TYPE_CHECKING:
    from parerm._estimators.many_models import ManyModels
    from parerm._pooling.site_sums import Share
    from parerm._postfit.prediction import Predictor


def settings_of(estimator: ShardedEstimator) -> Settings:
    return estimator._settings()


def schema_of(estimator: ShardedEstimator) -> Schema:
    return estimator._model.schema


def fit_call(estimator: ShardedEstimator, call: Call) -> None:
    """Fit with the roles that only flags can give."""
    estimator._fit(call)


def as_many(model: Any) -> ManyModels | None:
    """The models of ``fit_many``, or of a fit to a 2-D y. None for a single one."""
    if not isinstance(model, ShardedEstimator):
        return cast("ManyModels", model)
    return cast(Any, model)._models if len(getattr(model, "_each", ())) > 1 else None


def are_all_fitted(models: Any) -> bool:
    """Those that were solved in stacks have all converged."""
    from parerm._many.members import Attempt

    attempts = (own for own in models._found.values() if isinstance(own, Attempt))
    return not models.failures and all(own.model.report_.converged for own in attempts)


def failure_lines(models: ManyModels) -> list[str]:
    return [f"No model for {models._keys.name(p)}: {why}" for p, why in models._reasons.items()]


def add_call(estimator: ShardedEstimator, call: Call, passing: Mapping[str, Any]) -> None:
    """The ``passing`` parameters are not kept."""
    saved = {name: getattr(estimator, name) for name in passing}
    estimator.set_params(**passing)._add_rows(call).set_params(**saved)


def share_and_write(
    estimator: ShardedEstimator,
    call: Call,
    at: ShardedEstimator | None,
    limits: tuple[int, float],
    file: IO[bytes],
) -> Share:
    from parerm._storage.file import write_share

    share = estimator._share(call, at, *limits)
    write_share(share._estimator, share._sums, file)
    return share


def has_approximate_errors(estimator: ShardedEstimator) -> bool:
    return is_meat_moved(estimator._model)


def predictor_of(estimator: ShardedEstimator) -> Predictor:
    return estimator._label_predictor


def start_from(estimator: ShardedEstimator, earlier: ShardedEstimator) -> None:
    estimator.set_params(warm_start=True)
    estimator._fitted = earlier._model
