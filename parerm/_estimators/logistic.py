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
from parerm._estimators.borrowed import BorrowedByLogistic
from parerm._estimators.parameters import (
    LogisticParameters,
)
from parerm._estimators.scorers import probabilities
from parerm._estimators.settings import Settings, Strength
from parerm._inference.fitted import Fitted
from parerm._inference.prediction import likeliest
from parerm._inference.scores import score
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses import Binomial, Loss, Multinomial


class Classifier(BorrowedByLogistic, ClassifierMixin, ShardedEstimator):  # type: ignore[misc]
    def _settings(self, **fixed: Any) -> Settings:
        settings = super()._settings(**fixed)
        if self.solver == "liblinear" and settings.fit_intercept and settings.strength.value:
            warn(
                'In scikit-learn, solver="liblinear" penalises the intercept too. Here it is never '
                "penalised, so the fit is that of its other solvers. Leave solver out."
            )
        progress = settings.progress or self.verbose > 0
        return replace(settings, many_classes=Multinomial(), progress=progress)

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
        return self._predictor.apply(X, offset, probabilities)

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The likeliest label, of shape (n_rows,). None for a row that is dropped as incomplete."""
        return self._predictor.apply(X, offset, Task(_labels, self.classes_))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """The share of rows whose label is predicted correctly."""
        return score(self._predictor, X, y, sample_weight, offset).accuracy


@public_estimator
class LogisticRegression(LogisticParameters, Classifier):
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
        C, l1_ratio = checked["C"], checked["l1_ratio"]
        if self.penalty in (None, "none"):
            if C not in (1.0, np.inf) or l1_ratio:
                warn("With penalty=None, C and l1_ratio have no effect.")
            return Binomial(), Strength(0.0, on_sum=True)
        given = None if l1_ratio is None else (l1_ratio,)
        (l1_ratio,) = l1_ratios_under(self.penalty, given, "l1_ratio")
        return Binomial(), Strength(1.0 / C, on_sum=True, l1_ratio=l1_ratio)


def l1_ratios_under(penalty: Any, given: tuple[float, ...] | None, name: str) -> tuple[float, ...]:
    """As in scikit-learn, a penalty that is named overrides the shares of L1."""
    if penalty == "elasticnet" and given is None:
        raise ValueError(f'penalty="elasticnet" needs {name}, the share of L1.')
    if penalty not in ("l1", "l2"):
        return given or (0.0,)
    meant = (float(penalty == "l1"),)
    if given not in (None, (0.0,), meant):
        warn(f'{name} has no effect, because penalty="{penalty}". Use penalty="elasticnet".')
    return meant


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
