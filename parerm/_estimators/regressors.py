"""Estimators that predict a mean, and those of least squares."""

from collections.abc import Mapping
from typing import Any

from sklearn.base import RegressorMixin

from parerm._estimators.base import ShardedEstimator, public_estimator
from parerm._estimators.parameters import (
    BorrowedByLinear,
    BorrowedByRidge,
    RidgeParameters,
)
from parerm._fitting.settings import Strength
from parerm._postfit.scores import score
from parerm.losses import Gaussian, Loss


class Regressor(RegressorMixin, ShardedEstimator):  # type: ignore[misc]
    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Any:
        """The predicted mean of each row, of shape (n_rows,): a Dask array if X is lazy.

        A multinomial model gives each class's probability, of shape (n_rows, n_classes).
        A table's columns are found by name. An offset or exposure column that the fit was given by
        name is used again; any other must be passed.
        """
        return self._predictor.apply(X, offset, self._model.loss.mean, exposure)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """The coefficient of determination, R squared."""
        return score(self._predictor, X, y, sample_weight, offset, exposure).r_squared


@public_estimator
class LinearRegression(BorrowedByLinear, Regressor):
    """Least squares. Collinear columns are dropped as R's ``lm`` drops them.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import LinearRegression
    >>> model = LinearRegression().fit([[0.0], [1.0], [2.0], [3.0]] * 5, [1.0, 3.5, 4.5, 7.0] * 5)
    >>> model.coef_.round(2)
    array([1.9])
    """

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        return Gaussian(), Strength(0.0, on_sum=False)


@public_estimator
class Ridge(BorrowedByRidge, RidgeParameters, Regressor):
    """Least squares with an L2 penalty: scikit-learn's objective, for one target.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import Ridge
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]] * 5, [1.0, 3.5, 4.5, 7.0] * 5
    >>> Ridge(alpha=25.0).fit(X, y).coef_.round(2)
    array([0.95])
    """

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        return Gaussian(), Strength(checked["alpha"], on_sum=True)
