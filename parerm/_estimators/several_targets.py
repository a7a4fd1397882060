"""Estimators that hold a model for each of several targets, or classes."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from parerm._estimators.base import ShardedEstimator
from parerm._estimators.many_models import ManyModels, columns_of, fitted_models
from parerm._fitting.opening import Call
from parerm._many.members import Attempt
from parerm._many.naming import Keys
from parerm._results.fitted import Fitted
from parerm._text import counted

_OF_SEVERAL = ("_targets", "_each")


class SeveralModels(ShardedEstimator):
    """After a fit of several, ``_each`` has the fitted model of each of ``_targets``."""

    _ravels_one = False  # whether one column gives the coefficients and predictions of a vector

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        for name in _OF_SEVERAL:
            self.__dict__.pop(name, None)
        return super()._set_fitted(fitted, n_iter)

    def _set_each(self, names: Sequence[Any], models: Sequence[Any]) -> Self:
        self._set_fitted(models[0]._fitted, models[0].n_iter_)
        if len(models) > 1:
            del self._fitted, self.report_
        self._targets, self._each = list(names), [model._fitted for model in models]
        coef = np.vstack([model.coef_ for model in models])
        self.coef_ = coef[0] if self._is_raveled else coef
        self.intercept_ = np.hstack([model.intercept_ for model in models])
        self.n_iter_ = np.array([model.n_iter_ for model in models])
        return self

    @property
    def _is_raveled(self) -> bool:
        return self._ravels_one and len(self._each) == 1

    @property
    def estimators_(self) -> list[Self]:
        """After a fit to a 2-D ``y`` or to many classes, a copy of each one's own model."""
        if not hasattr(self, "_each"):
            raise AttributeError("There are estimators_ only after a fit of several models.")
        coef, models = np.atleast_2d(self.coef_), []
        intercepts = np.broadcast_to(self.intercept_, len(self._each))
        if len(coef) != len(self._each):
            raise ValueError(
                f"coef_ must keep a row for each of {counted(len(self._each), 'target')}."
            )
        for fitted, n_iter, own, intercept in zip(
            self._each, np.broadcast_to(self.n_iter_, len(coef)), coef, intercepts, strict=True
        ):
            models.append(model := copy.copy(self)._set_fitted(fitted, int(n_iter)))
            model.coef_ = own.reshape(model.coef_.shape).copy()
            model.intercept_ = np.array([intercept]) if model.coef_.ndim > 1 else float(intercept)
        return models

    @property
    def _models(self) -> ManyModels:
        found: Any = {(k, 0): Attempt(model) for k, model in enumerate(self.estimators_)}
        return ManyModels(Keys(self._targets, (), [()]), found, None)

    @property
    def _model(self) -> Fitted:
        if len(getattr(self, "_each", ())) > 1:
            raise _SeveralTargetsError(
                f"The model has {len(self._each)} targets or classes, and this is for one. Use "
                "that one's own model, in estimators_."
            )
        return super()._model

    def coef_table(
        self, level: float = 0.95, exponentiate: bool = False, *, of: str = "unpenalised"
    ) -> pd.DataFrame:
        tabled: Any = self._models if len(getattr(self, "_each", ())) > 1 else super()
        table: pd.DataFrame = tabled.coef_table(level, exponentiate, of=of)
        return table

    coef_table.__doc__ = ShardedEstimator.coef_table.__doc__

    def save(self, path: str | os.PathLike[str]) -> None:
        if hasattr(self, "_each"):
            return self._models._save(path, is_joint=True)
        return super().save(path)

    save.__doc__ = ShardedEstimator.save.__doc__


class SeveralTargets(SeveralModels):
    """Least squares with a column of ``y`` for each target, as scikit-learn has it."""

    def _fit(self, call: Call) -> Self:
        if (columns := columns_of(call.arguments["y"], call.X)) is None:
            return super()._fit(call)
        names, targets = columns
        models = fitted_models(self, call, names, targets, None, needs_all=True)
        return self._set_each(names, [models._model_at(place) for place in models._found])

    def _add_rows(self, call: Call, classes: Any = None) -> Self:
        columns, is_several = columns_of(call.arguments["y"], call.X), hasattr(self, "_each")
        if not is_several and (columns is None or hasattr(self, "_fitted")):
            return super()._add_rows(call, classes)
        if is_several:
            names, models, targets = self._targets, self.estimators_, self._own_targets(call)
        else:
            names, targets = columns or ([], [])
            if isinstance(targets[0], str):  # the others' columns would be taken for features
                return self._fit(call)
            models = [copy.copy(self) for _ in names]
        for model, y in zip(models, targets, strict=True):
            model._add_rows(replace(call, arguments={**call.arguments, "y": y}))
        return self._set_each(names, models)

    def _own_targets(self, call: Call) -> list[Any]:
        """The ``y`` of each model. None stands for the column that it was fitted on."""
        if (y := call.arguments["y"]) is None:
            return [None] * len(self._each)
        names, targets = columns_of(y, call.X) or ([], [y])
        if len(targets) != len(self._each):
            raise ValueError(
                f"y has {counted(len(targets), 'column')}, but the model was fitted on "
                f"{counted(len(self._each), 'target')}."
            )
        is_reordered = set(names) == set(self._targets) and len(set(names)) == len(names)
        return [targets[names.index(name)] for name in self._targets] if is_reordered else targets

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class _SeveralTargetsError(ValueError, AttributeError):
    """Attributes such as ``covariance_`` raise it too, and ``hasattr`` must then be False."""
