"""An estimator's class and parameters as JSON."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import numpy as np

import parerm
from parerm._inference.fitted import Fitted
from parerm._storage.node import Node
from parerm._storage.values import read_value, write_value
from parerm._warnings import silence
from parerm.losses import Loss

if TYPE_CHECKING:
    from parerm._estimators.base import ShardedEstimator

# Stands for the model's loss, where it was given as an object.
_THE_LOSS = {"loss": None}


def _public_estimators() -> dict[str, Any]:
    found = {name: getattr(parerm, name) for name in parerm.__all__ if name[0].isupper()}
    return {name: c for name, c in found.items() if inspect.isclass(c) and hasattr(c, "_adopt")}


def write_estimator(estimator: ShardedEstimator) -> dict[str, Any]:
    public = _public_estimators()
    # A user's subclass is saved as the estimator that it extends.
    kind = next(base for base in type(estimator).__mro__ if public.get(base.__name__) is base)
    parameters = {}
    for name, default in kind().get_params(deep=False).items():
        value = getattr(estimator, name, default)
        if isinstance(value, np.random.Generator | np.random.RandomState):
            value = None
        is_loss = isinstance(value, Loss)
        parameters[name] = _THE_LOSS if is_loss else write_value(value, f"the parameter {name}")
    n_iter = int(np.max(estimator.n_iter_))
    document = {"class": kind.__name__, "parameters": parameters, "n_iter": n_iter}
    # Parameters may have been set since the fit, and a file that cannot be opened is of no use.
    _unfitted(kind, Node(parameters), estimator._model.loss)
    return document


def read_estimator(node: Node, fitted: Fitted) -> ShardedEstimator:
    parts, public = node.fields("class", "parameters", "n_iter"), _public_estimators()
    kind = public[parts["class"].one_of(public)]
    try:
        estimator = _unfitted(kind, parts["parameters"], fitted.loss)
    except (TypeError, ValueError) as error:
        raise parts["parameters"].error(f"valid for {kind.__name__} ({error})") from None
    is_selected = "cv" in estimator.get_params(deep=False)
    parts["class"].require(is_selected == (fitted.selection is not None), "the one that was fitted")
    return estimator._adopt(fitted, parts["n_iter"].count())


def _unfitted(kind: Any, node: Node, loss: Loss) -> ShardedEstimator:
    entries = node.entries()
    parameters = {k: loss if v.value == _THE_LOSS else read_value(v) for k, v in entries.items()}
    estimator: ShardedEstimator = kind(**parameters)
    with silence():
        estimator._settings()
    return estimator
