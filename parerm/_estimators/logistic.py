"""The classifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin

from parerm._checks import choice, number
from parerm._engine.tasks import Task
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.docs import with_shared_docs
from parerm._estimators.settings import Settings, Strength, penalty_strength
from parerm._inference.fitted import Fitted
from parerm._inference.prediction import likeliest
from parerm._typing import Array
from parerm.losses import Binomial, Loss, Multinomial


@with_shared_docs
@dataclass(eq=False, repr=False)
class LogisticRegression(ClassifierMixin, ShardedEstimator):  # type: ignore[misc]
    """Logistic regression, multinomial for over two classes, with scikit-learn's objective.

    Predictions are Dask arrays if X is lazy. A table's columns are found by name. An offset
    column that the fit was given by name is used again; any other offset must be passed.

    Parameters
    ----------
    C : float, default=1.0
        Multiplies the sum of the weighted losses, beside the penalty. ``np.inf`` means none.
    l1_ratio : float, default=0.0
        The penalty is ``l1_ratio * sum(|coef|) + (1 - l1_ratio) * sum(coef**2) / 2``.
    class_weight : dict or "balanced", optional
        Multiplies the weight of each class's rows. "balanced" gives all classes the same total.
    {shared}

    Examples
    --------
    >>> from parerm import LogisticRegression
    >>> model = LogisticRegression().fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    C: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.0
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    def _objective(self) -> tuple[Loss, Strength]:
        strength = 1.0 / number("C", self.C, above=0.0, infinite=True)
        return Binomial(), penalty_strength(strength, True, self.l1_ratio)

    def _settings(self) -> Settings:
        weights = self.class_weight
        if isinstance(weights, Mapping):
            weights = {label: number("A class_weight", weight) for label, weight in weights.items()}
        else:
            choice("class_weight, if it is no dict,", weights, ("balanced", None))
        return replace(super()._settings(), class_weight=weights, many_classes=Multinomial())

    def _adopt(self, fitted: Fitted, n_iter: int) -> Self:
        super()._adopt(fitted, n_iter)
        self.coef_, self.intercept_ = np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)
        self.n_iter_ = np.array([n_iter])
        return self

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """The log odds of ``classes_[1]``, or with over two classes a score for each."""
        # As intercept_ and coef_ give them: free constants are centred across the classes.
        fitted = self._model
        centred = replace(fitted, estimates=replace(fitted.estimates, coef=fitted.centred.ravel()))
        return replace(self._predictor, fitted=centred).apply(X, offset, np.asarray)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Any:
        """The logarithm of each class's probability, of shape (n_rows, n_classes)."""
        return self._predictor.apply(X, offset, _log_probabilities)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Each class's probability, of shape (n_rows, n_classes)."""
        return self._predictor.apply(X, offset, _probabilities)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The likeliest label, of shape (n_rows,). None for a row that is dropped as incomplete."""
        predictor = self._predictor
        return predictor.apply(X, offset, Task(_labels, self.classes_))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """The share of rows whose label is predicted correctly."""
        return self._scores(X, y, sample_weight, offset).accuracy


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
