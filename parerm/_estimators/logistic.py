"""The classifiers, with a given penalty or a cross-validated one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.metrics import get_scorer

from parerm._checks import whole_number
from parerm._data.inputs import open_input
from parerm._estimators.base import public_estimator
from parerm._estimators.classifiers import Classifier
from parerm._estimators.parameters import (
    BorrowedByLogistic,
    LogisticCVParameters,
    LogisticParameters,
)
from parerm._fitting.cross_validation import (
    Candidates,
    Stratified,
    checked_scoring,
    probabilities,
    search,
    with_folds,
)
from parerm._fitting.opening import Call, open_source
from parerm._fitting.settings import Settings, Strength
from parerm._postfit.prediction import fitted_weights
from parerm._postfit.scores import score
from parerm._results.fitted import Fitted
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses import Binomial, Loss, Multinomial


class Logistic(BorrowedByLogistic, Classifier):
    def _settings(self, **fixed: Any) -> Settings:
        settings = super()._settings(**fixed)
        if self.solver == "liblinear" and settings.fit_intercept and settings.strength.value:
            warn(
                'In scikit-learn, solver="liblinear" penalises the intercept too. Here it is never '
                "penalised, so the fit is that of its other solvers. Leave solver out."
            )
        progress = settings.progress or self.verbose > 0
        return replace(settings, many_classes=Multinomial(), progress=progress)

    def _apply(self, X: Any, offset: Any, finish: Callable[[Array], Array]) -> Any:
        """With a column for each of ``classes_``."""
        columns = self._predictor.apply(X, offset, finish)
        return columns[:, ::-1] if self._is_reversed_for_caller() else columns

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """The log odds of ``classes_[1]``, or with over two classes a score for each."""
        # As intercept_ and coef_ give them: free constants are centred across the classes.
        fitted = self._model
        centred = replace(fitted, estimates=replace(fitted.estimates, coef=fitted.centred.ravel()))
        finish = np.negative if self._is_reversed_for_caller() else np.asarray
        return replace(self._predictor, fitted=centred).apply(X, offset, finish)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> Any:
        """The logarithm of each class's probability, of shape (n_rows, n_classes)."""
        return self._apply(X, offset, _log_probabilities)

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Each class's probability, of shape (n_rows, n_classes)."""
        return self._apply(X, offset, probabilities)


@public_estimator
class LogisticRegression(LogisticParameters, Logistic):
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


@public_estimator
class LogisticRegressionCV(LogisticCVParameters, Logistic):
    """Logistic regression whose ``C`` and share of L1 are chosen by cross-validation.

    Each sweep over the rows serves all folds and values of C. The model is then fitted to all rows
    at ``C_`` and ``l1_ratio_``, which have the best mean of ``scores_`` among ``Cs_`` and
    ``l1_ratios_``. These and ``coefs_paths_`` have scikit-learn's shapes.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> import numpy as np
    >>> from parerm import LogisticRegressionCV
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 5))
    >>> y = X[:, 0] + rng.logistic(size=300) > 0
    >>> LogisticRegressionCV(Cs=[0.001, 1.0], scoring="neg_log_loss").fit(X, y).C_
    array([1.])
    """

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        return Binomial(), Strength(1.0, on_sum=True, l1_ratio=max(self._l1_ratios))

    @property
    def _l1_ratios(self) -> tuple[float, ...]:
        if self._check("penalty") in (None, "none"):
            raise ValueError("With penalty=None there is no C to choose. Use LogisticRegression.")
        return l1_ratios_under(self.penalty, self._check("l1_ratios"), "l1_ratios")

    def _settings(self, **fixed: Any) -> Settings:
        return replace(super()._settings(**fixed), varies_alpha=True)

    def _fit(self, call: Call) -> Self:
        settings, cv = self._settings(), 5 if self.cv is None else self.cv
        Cs, ratios = np.array(self._check("Cs")), np.array(self._l1_ratios)
        candidates = Candidates(Cs, ratios, checked_scoring(self._check("scoring")))
        if isinstance(cv, Integral):
            source, _ = open_source(settings, call)
            if not (source.is_lazy or source.has("clusters")):
                cv = Stratified(whole_number("cv", cv, 2))
        call, splits = with_folds(settings, call, cv)
        fitted, n_iter, paths = search(settings, call, candidates, splits)
        self._set_fitted(fitted, n_iter)
        # scikit-learn puts the intercept last.
        paths = np.roll(paths, -1, axis=-1) if settings.fit_intercept else paths[..., 1:]
        self.coefs_paths_ = self._by_class(paths) if self._check("use_legacy_attributes") else paths
        return self

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        super()._set_fitted(fitted, n_iter)
        assert fitted.search is not None
        found, scores, n_outputs = fitted.search, np.array(fitted.search.scores), fitted.n_outputs
        self.Cs_, self.l1_ratios_ = np.array(found.Cs), np.array(found.l1_ratios)
        self.C_: Any = found.C
        self.l1_ratio_: Any = fitted.l1_ratio
        self.scores_: Any = scores
        if self._check("use_legacy_attributes"):
            self.C_, self.l1_ratio_ = (
                np.full(n_outputs, found.C),
                np.full(n_outputs, fitted.l1_ratio),
            )
            self.scores_ = self._by_class(np.repeat(scores[..., None], n_outputs, axis=3))
        return self

    def _by_class(self, values: Array) -> dict[Any, Array]:
        """From axes for fold, share of L1, C and class, to scikit-learn's older layout."""
        has_one = self._check("l1_ratios") is None
        values = values[:, 0] if has_one else values.swapaxes(1, 2)
        by_class = np.moveaxis(values, 2 if has_one else 3, 0)
        return dict(zip(self._classes[-len(by_class) :], by_class, strict=True))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """By ``scoring``. Any but accuracy and "neg_log_loss" needs X and y as values in memory."""
        scoring = self._check("scoring")
        if scoring in (None, "accuracy"):
            return super().score(X, y, sample_weight, offset=offset)
        if scoring == "neg_log_loss":
            return -score(self._predictor, X, y, sample_weight, offset).loss
        if y is None and self._fitted.target in getattr(X, "columns", ()):
            y = self._fitted.target
        if y is None or offset is not None or open_input(X).is_lazy:
            raise ValueError(
                f"score with scoring={self.scoring!r} needs X in memory, y, and no offset=. Apply "
                "the metric to predict_proba or predict instead."
            )
        if sample_weight is None:
            sample_weight = fitted_weights(self._fitted, X, allow_equal=True)
        y, weights = (X[v] if isinstance(v, str) else v for v in (y, sample_weight))
        weighted = {} if weights is None else {"sample_weight": weights}
        return float(get_scorer(checked_scoring(scoring))(self, X, y, **weighted))
