"""The classifier."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin

from parerm._columns import sort_levels
from parerm._engine.tasks import Task
from parerm._estimators.base import ShardedEstimator, public_estimator
from parerm._estimators.parameters import (
    LogisticParameters,
)
from parerm._estimators.settings import Settings, Strength
from parerm._inference.fitted import Fitted
from parerm._inference.prediction import likeliest
from parerm._inference.scores import score
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses import Binomial, Loss, Multinomial


@public_estimator
class LogisticRegression(LogisticParameters, ClassifierMixin, ShardedEstimator):  # type: ignore[misc]
    """Logistic regression, multinomial for over two classes, with scikit-learn's objective.

    Predictions are Dask arrays if X is lazy. A table's columns are found by name. An offset
    column that the fit was given by name is used again; any other offset must be passed.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import LogisticRegression
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]] * 10, ["no", "no", "yes", "yes"] * 10
    >>> model = LogisticRegression().fit(X, y)
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        return Binomial(), Strength(1.0 / checked["C"], on_sum=True, l1_ratio=checked["l1_ratio"])

    def _settings(self, **fixed: Any) -> Settings:
        return replace(super()._settings(**fixed), many_classes=Multinomial())

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        super()._set_fitted(fitted, n_iter)
        self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        self.n_iter_ = np.array([n_iter])
        return self

    def _warn_scorers(self) -> None:
        """scikit-learn's scorers take the classes to be sorted, and have no hook."""
        is_scorer = sys._getframe(2).f_globals.get("__name__") == "sklearn.utils._response"
        if is_scorer and (classes := list(self._fitted.schema.classes or ())) != sort_levels(
            classes
        ):
            warn(
                f"pos_label has put the classes in the order {listed(classes)}. scikit-learn's "
                "roc_auc and neg_log_loss assume that they are sorted, and so swap them. Recode "
                "the target as 0 and 1 in place of pos_label."
            )

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """The log odds of ``classes_[1]``, or with over two classes a score for each."""
        self._warn_scorers()
        # As intercept_ and coef_ give them: free constants are centred across the classes.
        fitted = self._model
        centred = replace(fitted, estimates=replace(fitted.estimates, coef=fitted.centred.ravel()))
        return replace(self._predictor, fitted=centred).apply(X, offset, np.asarray)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Any:
        """The logarithm of each class's probability, of shape (n_rows, n_classes)."""
        return self._predictor.apply(X, offset, _log_probabilities)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Each class's probability, of shape (n_rows, n_classes)."""
        self._warn_scorers()
        return self._predictor.apply(X, offset, _probabilities)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The likeliest label, of shape (n_rows,). None for a row that is dropped as incomplete."""
        return self._predictor.apply(X, offset, Task(_labels, self.classes_))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """The share of rows whose label is predicted correctly."""
        return score(self._predictor, X, y, sample_weight, offset).accuracy


def _probabilities(eta: Array) -> Array:
    if eta.ndim == 2:
        return np.asarray(special.softmax(eta, axis=1))
    return np.asarray(special.expit(np.column_stack([-eta, eta])))


def _log_probabilities(eta: Array) -> Array:
    if eta.ndim == 2:
        return np.asarray(special.log_softmax(eta, axis=1))
    return np.asarray(special.log_expit(np.column_stack([-eta, eta])))


def _labels(eta: Array, classes: Array) -> Array:
    labels, incomplete = classes[likeliest(eta)], np.isnan(eta if eta.ndim == 1 else eta[:, 0])
    if incomplete.any():
        labels = labels.astype(object)
        labels[incomplete] = None
    return labels
