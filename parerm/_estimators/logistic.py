"""The classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin

from parerm._data.tasks import Task
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.docs import with_shared_docs
from parerm._estimators.settings import Strength, number
from parerm._inference.fitted import Fitted
from parerm._typing import Array
from parerm.losses import Binomial, Loss


@with_shared_docs
@dataclass(eq=False, repr=False)
class LogisticRegression(ClassifierMixin, ShardedEstimator):  # type: ignore[misc]
    """Logistic regression for two classes, with scikit-learn's objective.

    Predictions are Dask arrays if X is lazy. A table's columns are found by name. An offset
    column that the fit was given by name is used again; any other offset must be passed.

    Parameters
    ----------
    C : float, default=1.0
        Multiplies the sum of the weighted losses, beside ``|coef|**2 / 2``. ``np.inf`` means
        no penalty.
    {shared}

    Examples
    --------
    >>> from parerm import LogisticRegression
    >>> model = LogisticRegression().fit([[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"])
    >>> model.predict([[0.5], [2.5]]).tolist()
    ['no', 'yes']
    """

    C: float = 1.0

    def _objective(self) -> tuple[Loss, Strength]:
        return Binomial(), Strength(1.0 / number("C", self.C, above=0.0, infinite=True), True)

    def _adopt(self, fitted: Fitted, n_iter: int) -> Self:
        super()._adopt(fitted, n_iter)
        self.coef_, self.intercept_ = self.coef_[None, :], np.array([self.intercept_])
        self.n_iter_ = np.array([n_iter])
        return self

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """The log odds of ``classes_[1]``, of shape (n_rows,)."""
        return self._predictor.apply(X, offset, np.asarray)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Any:
        """The logarithm of each class's probability, of shape (n_rows, n_classes)."""
        return self._predictor.apply(X, offset, _log_probabilities)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Each class's probability, of shape (n_rows, n_classes)."""
        return self._predictor.apply(X, offset, _probabilities)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The likeliest label, of shape (n_rows,). None for a row that is dropped as incomplete."""
        return self._predictor.apply(X, offset, Task(_likeliest, self.classes_))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """The share of rows whose label is predicted correctly."""
        return self._scores(X, y, sample_weight, offset).accuracy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


def _probabilities(eta: Array) -> Array:
    return np.asarray(special.expit(np.column_stack([-eta, eta])))


def _log_probabilities(eta: Array) -> Array:
    return np.asarray(special.log_expit(np.column_stack([-eta, eta])))


def _likeliest(eta: Array, classes: Array) -> Array:
    labels, incomplete = classes[(eta > 0).astype(np.intp)], np.isnan(eta)
    if incomplete.any():
        labels = labels.astype(object)
        labels[incomplete] = None
    return labels
