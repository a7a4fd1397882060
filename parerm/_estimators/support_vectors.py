"""The linear support vector classifier."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np

from parerm._estimators.base import public_estimator
from parerm._estimators.classifiers import Classifier
from parerm._estimators.declaration import withheld
from parerm._estimators.parameters import BorrowedBySVC, SVCParameters
from parerm._estimators.several_targets import SeveralModels
from parerm._fitting.one_vs_rest import fit_one_vs_rest, side_by_side
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings, Strength
from parerm._postfit.prediction import Predictor
from parerm._results.fitted import Fitted
from parerm.losses import Hinge, Loss, SquaredHinge


@public_estimator
class LinearSVC(BorrowedBySVC, SVCParameters, SeveralModels, Classifier):
    """A linear support vector classifier, with scikit-learn's objective.

    The intercept is never penalised, where scikit-learn's LIBLINEAR does penalise it. So the fit is
    that of a large ``intercept_scaling`` there. Of over two classes, each has a model against the
    rest, in ``estimators_``.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import LinearSVC
    >>> X, y = [[0.0], [1.0], [3.0], [4.0]] * 10, ["no", "no", "yes", "yes"] * 10
    >>> model = LinearSVC(loss="hinge", cov_type=None).fit(X, y)
    >>> model.decision_function([[1.0], [2.5]]).round(6).tolist()
    [-1.0, 0.5]
    """

    partial_fit = withheld('scikit-learn\'s has none, and GLM("squared_hinge") has one')

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        loss = Hinge() if checked["loss"] == "hinge" else SquaredHinge()
        l1_ratio = float(checked["penalty"] == "l1" and checked["C"] < np.inf)
        return loss, Strength(1.0 / checked["C"], on_sum=True, l1_ratio=l1_ratio)

    def _settings(self, **fixed: Any) -> Settings:
        settings = super()._settings(**fixed)
        return replace(settings, multi_class="auto", progress=settings.progress or self.verbose > 0)

    def _fit(self, call: Call) -> Self:
        fits = fit_one_vs_rest(self._settings(), call)
        if len(fits) == 1:
            return self._set_fitted(*next(iter(fits.values())))
        return self._set_each(list(fits), [copy(self)._set_fitted(*fit) for fit in fits.values()])

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        super()._set_fitted(fitted, n_iter)
        self.n_iter_ = n_iter
        return self

    def _set_each(self, names: Sequence[Any], models: Sequence[Any]) -> Self:
        super()._set_each(names, models)
        is_uniform = len({isinstance(label, str) for label in names}) == 1
        self.classes_ = np.array(names, dtype=None if is_uniform else object)
        self.n_iter_ = int(self.n_iter_.max())
        return self

    @property
    def _label_predictor(self) -> Predictor:
        if not hasattr(self, "_each"):
            return self._predictor
        models = self.estimators_
        joint = side_by_side([model._model for model in models], self._targets)
        return replace(models[0]._predictor, fitted=joint)

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """The margin in favour of ``classes_[1]``, or with over two classes that of each."""
        finish = np.negative if self._is_reversed_for_caller() else np.asarray
        return self._label_predictor.apply(X, offset, finish)
