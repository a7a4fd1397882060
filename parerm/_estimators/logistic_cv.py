"""The classifier whose penalty is cross-validated."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.metrics import get_scorer

from parerm._checks import whole_number
from parerm._data.inputs import open_input
from parerm._estimators.base import public_estimator
from parerm._estimators.c_search import Candidates, Stratified, search
from parerm._estimators.fitting import Call, open_source
from parerm._estimators.logistic import Classifier, l1_ratios_under
from parerm._estimators.parameters import LogisticCVParameters
from parerm._estimators.paths import with_folds
from parerm._estimators.scorers import checked_scoring
from parerm._estimators.settings import Settings, Strength
from parerm._inference.fitted import Fitted
from parerm._inference.scores import score
from parerm._typing import Array
from parerm.losses import Binomial, Loss


@public_estimator
class LogisticRegressionCV(LogisticCVParameters, Classifier):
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
        candidates = Candidates(Cs, ratios, checked_scoring(self.scoring))
        source, _ = open_source(settings, call)
        if isinstance(cv, Integral) and not (source.is_lazy or source.has("clusters")):
            cv = Stratified(whole_number("cv", cv, 2))
        call, n_folds = with_folds(settings, call, cv)
        fitted, n_iter, paths = search(settings, call, candidates, n_folds)
        self._set_fitted(fitted, n_iter)
        # scikit-learn puts the intercept last.
        paths = np.roll(paths, -1, axis=-1) if settings.fit_intercept else paths[..., 1:]
        self.coefs_paths_ = self._by_class(paths) if self.use_legacy_attributes else paths
        return self

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        super()._set_fitted(fitted, n_iter)
        assert fitted.search is not None
        found, scores, n_outputs = fitted.search, np.array(fitted.search.scores), fitted.n_outputs
        self.Cs_, self.l1_ratios_ = np.array(found.Cs), np.array(found.l1_ratios)
        self.C_: Any = found.C
        self.l1_ratio_: Any = fitted.l1_ratio
        self.scores_: Any = scores
        if self.use_legacy_attributes:
            self.C_, self.l1_ratio_ = (
                np.full(n_outputs, found.C),
                np.full(n_outputs, fitted.l1_ratio),
            )
            self.scores_ = self._by_class(np.repeat(scores[..., None], n_outputs, axis=3))
        return self

    def _by_class(self, values: Array) -> dict[Any, Array]:
        """From axes for fold, share of L1, C and class, to scikit-learn's older layout."""
        values = values[:, 0] if self.l1_ratios is None else values.swapaxes(1, 2)
        by_class = np.moveaxis(values, 2 if self.l1_ratios is None else 3, 0)
        return dict(zip(self.classes_[-len(by_class) :], by_class, strict=True))

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """By ``scoring``. Any but accuracy and "neg_log_loss" needs X and y as values in memory."""
        if self.scoring in (None, "accuracy"):
            return super().score(X, y, sample_weight, offset=offset)
        if self.scoring == "neg_log_loss":
            return -score(self._predictor, X, y, sample_weight, offset).loss
        if y is None or offset is not None or open_input(X).is_lazy:
            raise ValueError(
                f"score with scoring={self.scoring!r} needs X in memory, y, and no offset=. Apply "
                "the metric to predict_proba or predict instead."
            )
        y, weights = (X[v] if isinstance(v, str) else v for v in (y, sample_weight))
        weighted = {} if weights is None else {"sample_weight": weights}
        return float(get_scorer(checked_scoring(self.scoring))(self, X, y, **weighted))
