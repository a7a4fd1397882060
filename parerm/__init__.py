"""Convex models on sharded data: the pooled fit, with sandwich standard errors, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING

from parerm._version import __version__ as __version__
from parerm._warnings import (
    AveragingWarning,
    CollinearityWarning,
    PredictionWarning,
    SeparationWarning,
    StandardErrorWarning,
)

if TYPE_CHECKING:
    from parerm import bounds, losses
    from parerm._data.periods import ForwardSplit
    from parerm._estimators.glm import (
        GLM,
        GLMCV,
        ElasticNet,
        Lasso,
        LinearRegression,
        QuantileRegressor,
        Ridge,
    )
    from parerm._estimators.logistic import LogisticRegression, LogisticRegressionCV
    from parerm._estimators.many_models import fit_many
    from parerm._estimators.presenting import model_table, plot_intervals
    from parerm._estimators.restore import combine, load
    from parerm._estimators.support_vectors import LinearSVC
    from parerm._files import read
    from parerm._studies.comparison import compare
    from parerm._studies.coverage import coverage

__all__ = [
    "GLM",
    "GLMCV",
    "AveragingWarning",
    "CollinearityWarning",
    "ElasticNet",
    "ForwardSplit",
    "Lasso",
    "LinearRegression",
    "LinearSVC",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PredictionWarning",
    "QuantileRegressor",
    "Ridge",
    "SeparationWarning",
    "StandardErrorWarning",
    "bounds",
    "combine",
    "compare",
    "coverage",
    "fit_many",
    "load",
    "losses",
    "model_table",
    "plot_intervals",
    "read",
]

# Imported on first use, so that `parerm --help` loads neither Dask nor scikit-learn.
_SUBMODULES = ("bounds", "losses")
_HOMES = {
    "ElasticNet": "_estimators.glm",
    "ForwardSplit": "_data.periods",
    "GLM": "_estimators.glm",
    "GLMCV": "_estimators.glm",
    "Lasso": "_estimators.glm",
    "LinearRegression": "_estimators.glm",
    "LinearSVC": "_estimators.support_vectors",
    "LogisticRegression": "_estimators.logistic",
    "LogisticRegressionCV": "_estimators.logistic",
    "QuantileRegressor": "_estimators.glm",
    "Ridge": "_estimators.glm",
    "fit_many": "_estimators.many_models",
    "load": "_estimators.restore",
    "model_table": "_estimators.presenting",
    "plot_intervals": "_estimators.presenting",
    "read": "_files",
    "combine": "_estimators.restore",
    "compare": "_studies.comparison",
    "coverage": "_studies.coverage",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"parerm.{name}")
        if name in _HOMES:
            return getattr(import_module(f"parerm.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'parerm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
