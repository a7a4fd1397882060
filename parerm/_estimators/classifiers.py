"""What the estimators that predict a label have in common."""

import sys
from traceback import walk_stack
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from parerm._columns import sort_levels
from parerm._engine.tasks import Task
from parerm._estimators.base import ShardedEstimator
from parerm._postfit.scores import score
from parerm._results.fitted import Fitted, likeliest
from parerm._typing import Array

_TAKE_SORTED_CLASSES = ("sklearn.utils._response", "sklearn.metrics.", "sklearn.calibration")


class Classifier(ShardedEstimator, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        super()._set_fitted(fitted, n_iter)
        self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        self.n_iter_ = np.array([n_iter])
        return self

    @property
    def _classes(self) -> Array:
        """In the model's own order."""
        return self.classes_[::-1] if self._is_reversed_for_caller() else self.classes_

    @property
    def classes_(self) -> Array:
        """The labels. Of two, the second is the positive one."""
        if "classes_" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} has no classes_ until it is fitted.")
        classes: Array = vars(self)["classes_"]
        return classes[::-1] if self._is_reversed_for_caller() else classes

    @classes_.setter
    def classes_(self, value: Array) -> None:
        self.__dict__["classes_"] = value

    def _is_reversed_for_caller(self) -> bool:
        """scikit-learn's scorers and calibration take classes to be sorted, and have no hook."""
        classes = list(self._fitted.schema.classes or ()) if hasattr(self, "_fitted") else []
        if classes == sort_levels(classes):
            return False
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
        return any(module.startswith(_TAKE_SORTED_CLASSES) for module in modules)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The likeliest label, of shape (n_rows,). None for a row that is dropped as incomplete."""
        return self._label_predictor.apply(X, offset, Task(_labels, self._classes))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """The share of rows whose label is predicted correctly."""
        return score(self._label_predictor, X, y, sample_weight, offset).accuracy


def _labels(eta: Array, classes: Array) -> Array:
    labels, incomplete = classes[likeliest(eta)], np.isnan(eta if eta.ndim == 1 else eta[:, 0])
    if incomplete.any():
        labels = labels.astype(object)
        labels[incomplete] = None
    return labels
