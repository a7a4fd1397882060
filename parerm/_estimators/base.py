"""What all estimators share."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from parerm._checks import choice
from parerm._estimators.fitting import Call, fit_model
from parerm._estimators.settings import Settings, Strength
from parerm._inference.coefficients import coefficient_table, covariance_table
from parerm._inference.diagnoses import no_covariance
from parerm._inference.fitted import Fitted
from parerm._inference.intervals import mean_interval
from parerm._inference.prediction import Predictor
from parerm._inference.scores import Scores, score
from parerm._inference.summary import Summary, summarise
from parerm._inference.wald import WaldTest, wald_test
from parerm._storage import save
from parerm._typing import Array
from parerm.losses import Loss


@dataclass(kw_only=True, eq=False, repr=False)
class ShardedEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    """The shared parameters are fields, so that each estimator's signature lists them all."""

    method: str = "refine"
    n_shards: int | None = None
    shuffle: bool | Literal["auto"] = "auto"
    admm_rho: float | Literal["auto"] = "auto"
    tol: float = 0.01
    max_iter: int = 100
    cov_type: str | None = "auto"
    fit_intercept: bool = True
    random_state: Any = 0
    progress: bool = False
    cache: bool | Literal["auto"] = "auto"
    weight_type: str = "sampling"
    missing: str = "raise"
    formula: str | None = None
    categorical: Sequence[str | int] | None = None
    reference: Mapping[str, Any] | None = None
    drop_first: bool | Literal["auto"] = "auto"
    handle_unknown: str = "error"

    @abstractmethod
    def _objective(self) -> tuple[Loss, Strength]:
        """The loss and the penalty that this estimator's own parameters stand for."""

    def _settings(self) -> Settings:
        return Settings.checked(*self._objective(), self.get_params(deep=False))

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        clusters: Any = None,
    ) -> Self:
        """Fit the model, on the current ``distributed.Client`` or else on Dask's threads.

        Parameters
        ----------
        X : array or table of shape (n_rows, n_features)
            NumPy, SciPy sparse, pandas, Polars, Arrow, Dask or ``parerm.read``.
        y, sample_weight, offset, clusters : array of shape (n_rows,), or str
            The target, the rows' weights, a fixed addition to the linear predictor, and labels
            for groups of rows that are not independent.
            Values are paired with X's rows by position. With a table, each may be the name of
            a column, which is then no feature. Leave y out if ``formula`` has a target.

        Returns
        -------
        self
        """
        return self._fit(Call.of(X, y, sample_weight, offset, clusters))

    def _fit(self, call: Call) -> Self:
        return self._adopt(*fit_model(self._settings(), call))

    def _adopt(self, fitted: Fitted, n_iter: int) -> Self:
        schema, coef = fitted.schema, fitted.centred
        for stale in ("classes_", "feature_names_in_"):
            if hasattr(self, stale):
                delattr(self, stale)
        self._fitted = fitted
        self.coef_: Array = coef[1:].T
        self.intercept_: Any = coef[0] if coef.ndim == 2 else float(coef[0])
        self.n_iter_: Any = n_iter
        self.report_ = fitted.report
        self.n_features_in_ = len(schema.features)
        if schema.has_names:
            self.feature_names_in_ = np.array(schema.features, dtype=object)
        if schema.classes is not None:
            is_uniform = len({isinstance(label, str) for label in schema.classes}) == 1
            self.classes_ = np.array(schema.classes, dtype=None if is_uniform else object)
        return self

    @property
    def _model(self) -> Fitted:
        check_is_fitted(self)
        return self._fitted

    @property
    def covariance_(self) -> pd.DataFrame:
        """The covariance of the estimate, labelled as ``coef_table`` is."""
        if self._model.cov_type is None:
            raise AttributeError(f"There is no covariance_. {no_covariance(self._model)}")
        return covariance_table(self._model)

    def coef_table(self, level: float = 0.95, exponentiate: bool = False) -> pd.DataFrame:
        """The estimates with their standard errors, tests and intervals.

        Parameters
        ----------
        level : float
            The coverage of the intervals.
        exponentiate : bool
            Give ``exp`` of the estimates and the intervals' ends, as for odds ratios.
            ``std_error`` and ``z`` stay on the scale of the linear predictor.

        Returns
        -------
        DataFrame of shape (n_terms, 6)
            ``estimate``, ``std_error``, ``z``, ``p_value``, ``ci_lower`` and ``ci_upper``,
            with NaN where there is no number.
        """
        exponentiate = choice("exponentiate", exponentiate, (True, False))
        return coefficient_table(self._model, level, exponentiate)

    def summary(self, level: float = 0.95, exponentiate: bool = False) -> Summary:
        """The table with the report and any caveats: text when printed, HTML in a notebook."""
        return summarise(self._model, level, choice("exponentiate", exponentiate, (True, False)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for ``parerm.load``. It holds no code and no training rows.

        An existing file is replaced only once the new one is whole.
        """
        save(self, path)

    def wald_test(self, terms: Any = None, *, contrast: Any = None, value: Any = 0) -> WaldTest:
        """Test that some coefficients, or contrasts of them, jointly equal ``value``.

        Parameters
        ----------
        terms : str or list of str, optional
            Rows of ``coef_table``, or factors, which stand for all their levels. By default,
            every term but the intercept. In a multinomial model a name stands for that term in
            every class, and ``(class, term)`` for one.
        contrast : dict, list of dict, DataFrame or array of shape (n_contrasts, n_terms), optional
            In place of ``terms``: weights on the rows of ``coef_table``.
        value : float or array of shape (n_contrasts,)

        Returns
        -------
        WaldTest
            With ``statistic``, ``df``, ``p_value``, ``estimate`` and ``std_error``.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> plots = pd.DataFrame({"soil": list("abc") * 4, "crop": [1, 5, 6, 2, 6, 5] * 2})
        >>> model = GLM().fit(plots, "crop")
        >>> model.wald_test("soil").df
        2
        >>> round(model.wald_test(contrast={"soil[b]": 1, "soil[c]": -1}).p_value, 3)
        1.0
        """
        return wald_test(self._with_covariance("wald_test"), terms, contrast, value)

    def mean_interval(self, X: Any, level: float = 0.95, *, offset: Any = None) -> Any:
        """The predicted mean of each row, with its confidence interval.

        Returns
        -------
        DataFrame of shape (n_rows, 3), lazy if X is
            ``mean``, ``ci_lower`` and ``ci_upper``. The interval is for the mean, not for a new
            target, and is NaN where the mean depends on a separated term.
        """
        self._with_covariance("mean_interval")
        return mean_interval(self._predictor, X, offset, level)

    def _with_covariance(self, purpose: str) -> Fitted:
        if self._model.cov_type is None:
            raise ValueError(f"{purpose} needs the covariance. {no_covariance(self._model)}")
        return self._model

    @property
    def _predictor(self) -> Predictor:
        model = self._model
        drop_missing = choice("missing", self.missing, ("raise", "drop")) == "drop"
        unknown = choice("handle_unknown", self.handle_unknown, ("error", "baseline"))
        return Predictor(model, type(self).__name__, drop_missing, unknown == "baseline")

    def _scores(self, X: Any, y: Any, sample_weight: Any, offset: Any) -> Scores:
        return score(self._predictor, X, y, sample_weight, offset)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "drop"
        tags.input_tags.sparse = True
        return tags
