"""Estimators that predict a mean: least squares, and generalised linear models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.metaestimators import available_if

from parerm._estimators.base import public_estimator
from parerm._estimators.declaration import withheld
from parerm._estimators.parameters import (
    BorrowedByLasso,
    BorrowedByLinear,
    BorrowedByRidge,
    ElasticNetParameters,
    GLMCVParameters,
    GLMParameters,
    LassoParameters,
    QuantileParameters,
    RidgeParameters,
)
from parerm._estimators.regressors import FamilyModel, Regressor
from parerm._estimators.several_targets import SeveralTargets
from parerm._fitting.cross_validation import (
    checked_alphas,
    coefficient_path,
    fit_cross_validated,
    with_folds,
)
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings, Strength
from parerm._results.fitted import Fitted
from parerm.losses import Gaussian, Loss, Quantile


def _is_not_positive(estimator: Any) -> bool:
    if estimator.positive:
        raise AttributeError("Under positive=True, which bounds bind depends on all rows at once.")
    return True


class LeastSquares(SeveralTargets, Regressor, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    # scikit-learn calls it wherever it is found.
    partial_fit = available_if(_is_not_positive)(Regressor.partial_fit)

    def predict(self, X: Any, *, offset: Any = None, exposure: Any = None) -> Any:
        """The predicted mean of each row, of shape (n_rows,): a Dask array if X is lazy.

        After a fit to a 2-D ``y`` it has a column for each target.
        A table's columns are found by name. An offset column that the fit was given by name is used
        again; any other must be passed.
        """
        if not hasattr(self, "_each") or self._is_raveled:
            return super().predict(X, offset=offset, exposure=exposure)
        router = self._models._router("predict")
        return router.predict(X, None, {"offset": offset, "exposure": exposure})

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """The coefficient of determination, R squared. Of several targets, the mean of theirs."""
        if not hasattr(self, "_each"):
            return super().score(X, y, sample_weight, offset=offset, exposure=exposure)
        pairs = zip(self.estimators_, self._own_targets(call := Call.of(X, y)), strict=True)
        scores = [
            m.score(call.X, own, sample_weight, offset=offset, exposure=exposure)
            for m, own in pairs
        ]
        return float(np.mean(scores))


@public_estimator
class LinearRegression(BorrowedByLinear, LeastSquares):
    """Least squares. Collinear columns are dropped as R's ``lm`` drops them.

    ``y`` may have a column for each of several targets. ``coef_`` then has a row for each.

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
class Ridge(BorrowedByRidge, RidgeParameters, LeastSquares):
    """Least squares with an L2 penalty: scikit-learn's objective.

    ``y`` may have a column for each of several targets. ``coef_`` then has a row for each.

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

    _ravels_one = True

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        return Gaussian(), Strength(checked["alpha"], on_sum=True)


class SparseLeastSquares(LeastSquares):
    _ravels_one = True

    partial_fit = withheld("an L1 penalty chooses its terms from all rows at once")

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        alpha = checked["alpha"]
        l1_ratio = checked.get("l1_ratio", 1.0) if alpha else 0.0
        return Gaussian(), Strength(alpha, on_sum=False, l1_ratio=l1_ratio)

    @property
    def sparse_coef_(self) -> Any:
        """``coef_`` as a sparse matrix, with a row for each target."""
        return sparse.csr_matrix(np.atleast_2d(self.coef_))


@public_estimator
class Lasso(BorrowedByLasso, LassoParameters, SparseLeastSquares):
    """Least squares with the penalty ``alpha * sum(|coef|)``: scikit-learn's objective.

    ``y`` may have a column for each of several targets. ``coef_`` then has a row for each.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import Lasso
    >>> X, y = [[-1, 1], [1, -1], [-1, -1], [1, 1]], [-1.0, 1.0, -3.0, 3.0]
    >>> Lasso(alpha=1.5).fit(X, y).coef_.round(3).tolist()
    [0.5, 0.0]
    """


@public_estimator
class ElasticNet(BorrowedByLasso, ElasticNetParameters, SparseLeastSquares):
    """Least squares with L1 and L2 penalties: scikit-learn's objective.

    ``y`` may have a column for each of several targets. ``coef_`` then has a row for each.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import ElasticNet
    >>> X, y = [[-1, 1], [1, -1], [-1, -1], [1, 1]], [-1.0, 1.0, -3.0, 3.0]
    >>> ElasticNet(alpha=3.0).fit(X, y).coef_.round(3).tolist()
    [0.2, 0.0]
    """


@public_estimator
class QuantileRegressor(QuantileParameters, Regressor, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Quantile regression with an L1 penalty: scikit-learn's objective, minimised exactly.

    As there, the default ``alpha`` is strong. ``alpha=0`` gives plain quantile regression, with
    standard errors.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> from parerm import QuantileRegressor
    >>> X, y = [[0.0], [1.0], [2.0], [3.0], [4.0]], [0.0, 2.0, 4.0, 50.0, 8.0]
    >>> QuantileRegressor(alpha=0, cov_type=None).fit(X, y).coef_.round(6)
    array([2.])
    """

    partial_fit = withheld("a loss with a kink needs all rows near it at once")

    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        alpha = checked["alpha"]
        strength = Strength(alpha, on_sum=False, l1_ratio=float(alpha > 0))
        return Quantile(checked["quantile"]), strength


@public_estimator
class GLM(GLMParameters, FamilyModel, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A generalised linear model, unpenalised by default.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> import pandas as pd
    >>> from parerm import GLM
    >>> trial = pd.DataFrame({"arm": list("aaaabbbb") * 5, "cured": [0, 0, 0, 1, 0, 1, 1, 1] * 5})
    >>> model = GLM("binomial").fit(trial, "cured")
    >>> model.coef_table(exponentiate=True)["estimate"].round(2).to_dict()
    {'intercept': 0.33, 'arm[b]': 9.0}
    """

    def path(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        alphas: int | Sequence[float] = 50,
    ) -> pd.DataFrame:
        """The coefficients for a sequence of penalties, in place of this estimator's ``alpha``.

        The estimator itself is left as it is.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``.
        alphas : int or list of float, default=50
            The strengths, or how many to spread evenly on a log scale, starting where the
            slopes vanish.

        Returns
        -------
        DataFrame of shape (n_alphas, n_terms)
            A row for each alpha, the largest first.

        Examples
        --------
        >>> from parerm import GLM
        >>> X, y = [[-1, 1], [1, -1], [-1, -1], [1, 1]], [-1.0, 1.0, -3.0, 3.0]
        >>> GLM(l1_ratio=1.0).path(X, y, alphas=[1.5, 0.5])[["x0", "x1"]].round(3).values.tolist()
        [[0.5, 0.0], [1.5, 0.5]]
        """
        call = Call.of(X, y, sample_weight=sample_weight, offset=offset, exposure=exposure)
        settings = replace(self._settings(alpha=1.0), varies_alpha=True, is_path=True)
        return coefficient_path(settings, call, checked_alphas(alphas))


@public_estimator
class GLMCV(GLMCVParameters, FamilyModel, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A generalised linear model whose ``alpha`` is chosen by cross-validation.

    Each sweep over the rows serves all folds and alphas. The model is then fitted to all rows,
    by ``method``, at ``alpha_``: the alpha with the lowest mean held-out loss. ``cv_results_``
    has that loss for each alpha.

    Parameters
    ----------
    {parameters}

    Examples
    --------
    >>> import numpy as np
    >>> from parerm import GLMCV
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 5))
    >>> model = GLMCV(l1_ratio=1.0, alphas=[5.0, 0.2]).fit(X, X[:, 0] + rng.normal(size=300))
    >>> model.alpha_, np.flatnonzero(model.coef_).tolist()
    (0.2, [0])
    """

    def _settings(self, **fixed: Any) -> Settings:
        return replace(super()._settings(**fixed), varies_alpha=True)

    def _fit(self, call: Call) -> Self:
        alphas, settings = checked_alphas(self.alphas), self._settings()
        call, splits = with_folds(settings, call, self.cv)
        return self._set_fitted(*fit_cross_validated(settings, call, alphas, splits))

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        selection = fitted.selection
        assert selection is not None
        n_folds = len(selection.fold_shares)
        variance = (
            np.square(selection.losses - selection.mean_loss[:, None]) @ selection.fold_shares
        )
        errors = np.sqrt(variance / (n_folds - 1 or np.nan))
        columns = {"mean_loss": selection.mean_loss, "std_error": errors}
        self.alpha_, self.alphas_ = fitted.alpha, selection.alphas
        self.cv_results_ = pd.DataFrame(columns, index=pd.Index(selection.alphas, name="alpha"))
        return super()._set_fitted(fitted, n_iter)
