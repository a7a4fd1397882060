"""What all estimators share."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import IO, Any, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from parerm._atomic import replacing
from parerm._checks import choice
from parerm._estimators.after_fit import AfterFit
from parerm._estimators.declaration import declared
from parerm._estimators.parameters import SharedParameters
from parerm._estimators.pooling_mixin import PoolingMixin
from parerm._fitting.likelihood_ratio import likelihood_ratio_anova
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings, Strength
from parerm._fitting.steps import fit_model
from parerm._postfit.anova import wald_anova
from parerm._postfit.new_files import read_as_fitted
from parerm._postfit.prediction import Predictor, mean_interval
from parerm._postfit.wald import WaldTest, wald_test
from parerm._reporting.summary import Summary, summarise
from parerm._results.coefficients import coefficient_table, covariance_table
from parerm._results.diagnoses import ASSIGNED, no_covariance
from parerm._results.fitted import Fitted
from parerm._storage import records
from parerm._storage.file import write
from parerm._typing import Array
from parerm._warnings import silence
from parerm.losses import Loss

T = TypeVar("T", bound=type)
_ATTRIBUTES = """
    Attributes
    ----------
    coef_ : ndarray
        A coefficient for each term but the intercept, in the order of ``coef_table``.
    intercept_ : float or ndarray
    covariance_ : DataFrame of shape (n_terms, n_terms)
    effects_ : dict of str to Series
        With ``absorb``: each factor's effects by level, as differences from ``intercept_``.
    family_ : parerm.losses.Loss
        ``GLM`` and ``GLMCV``: the loss that was fitted, with any estimated dispersion.
    report_ : Report
        The rows used, the cost, the distance from the pooled fit, and whether it converged.
    n_iter_ : int or ndarray
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
    classes_ : ndarray
        The labels, if the target has labels. Of two, the second is the positive one."""


def with_assigned(fitted: Fitted, intercept: Any, coef: Any) -> Fitted:
    """The model with these coefficients. If they are not the fit's, it has no covariance."""
    own, q = fitted.centred, fitted.n_outputs
    first, rest = np.asarray(intercept, dtype=np.float64), np.asarray(coef, dtype=np.float64)
    if first.size != q or np.atleast_2d(rest).shape != (q, len(own) - 1):
        raise ValueError(
            f"intercept_ and coef_ must keep their shapes, {own[0].shape} and {own[1:].T.shape}, "
            f"but they have {first.shape} and {rest.shape}."
        )
    given = np.vstack([first.ravel(), np.atleast_2d(rest).T]).ravel()
    if np.array_equal(given, own.ravel()):
        return fitted
    if not np.isfinite(given).all():
        raise ValueError("intercept_ and coef_ must be finite. Set a term to 0 to leave it out.")
    estimates = replace(fitted.estimates, coef=given, covariance_root=None, effective_counts=None)
    return replace(fitted, estimates=estimates, cov_type=None, is_assigned=True)


def by_column(fitted: Fitted, coef: Array) -> Array:
    """``coef`` with each factor's terms replaced by the largest of their sizes."""
    schema = fitted.schema
    if fitted.formula is not None:
        raise ValueError(
            "A model with a formula has no coefficient for each column of X, so it cannot select "
            "columns. Fit without the formula, or test its terms with wald_test."
        )
    if not schema.factors:
        return coef
    sizes = [np.abs(coef[..., schema.terms_of(name) - 1]) for name in schema.features]
    return np.stack([size.max(axis=-1, initial=0.0) for size in sizes], axis=-1)


def public_estimator(kind: T) -> T:
    """Give a class its own ``__init__``, and fill in the ``{parameters}`` of its docstring."""
    text = "\n    ".join(parameter.documented(name) for name, parameter in declared(kind).items())
    kind.__doc__ = (kind.__doc__ or "").replace("{parameters}", f"{text}\n{_ATTRIBUTES}")
    dataclass(eq=False, repr=False)(kind)
    return kind


class ShardedEstimator(SharedParameters, AfterFit, PoolingMixin, BaseEstimator, ABC):  # type: ignore[misc]
    @abstractmethod
    def _objective(self, checked: Mapping[str, Any]) -> tuple[Loss, Strength]:
        """The loss and the penalty that this estimator's own parameters stand for."""

    def _settings(self, **fixed: Any) -> Settings:
        checked = {name: self._check(name) for name in declared(type(self)) if name not in fixed}
        settings = Settings.of(*self._objective(checked | fixed), checked | fixed)
        earlier = getattr(self, "_fitted", None) if checked["warm_start"] else None
        return replace(settings, earlier=earlier)

    def _check(self, name: str) -> Any:
        return declared(type(self))[name].values.check(name, getattr(self, name))

    @classmethod
    def _from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        estimator = cls(**parameters)
        with silence():
            estimator._settings()
        return estimator

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        clusters: Any = None,
    ) -> Self:
        """Fit the model, on the current ``distributed.Client`` or else on Dask's threads.

        Parameters
        ----------
        X : array or table of shape (n_rows, n_features)
            NumPy, SciPy sparse, pandas, Polars, Arrow, Dask or ``parerm.read``.
        y, sample_weight, offset, exposure, clusters : array of shape (n_rows,), or str
            The target, the rows' weights, a fixed addition to the linear predictor, an amount
            such as time at risk whose logarithm is that offset (under a log link), and labels
            for groups of rows that are not independent.
            Values are paired with X's rows by position. With a table, each may be the name of
            a column, which is then no feature. Leave y out if ``formula`` has a target.
            To cluster in several ways, give a list of names or an array with a column for each.

        Returns
        -------
        self
        """
        return self._fit(
            Call.of(
                X,
                y,
                sample_weight=sample_weight,
                offset=offset,
                exposure=exposure,
                clusters=clusters,
            )
        )

    def _fit(self, call: Call) -> Self:
        return self._set_fitted(*fit_model(self._settings(), call))

    def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self:
        schema, coef = fitted.schema, fitted.centred.copy()
        for stale in ("classes_", "feature_names_in_"):
            if hasattr(self, stale):
                delattr(self, stale)
        self._fitted = fitted
        self.coef_ = coef[1:].T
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
        """The fitted model, with any changes that were made to ``coef_`` and ``intercept_``."""
        check_is_fitted(self, "_fitted")
        return with_assigned(self._fitted, self.intercept_, self.coef_)

    @property
    def _as_fitted(self) -> Fitted:
        if self._model.is_assigned:
            raise ValueError(ASSIGNED)
        return self._model

    @property
    def coef_(self) -> Array:
        """A coefficient for each term but the intercept, in the order of ``coef_table``."""
        if "coef_" not in vars(self):
            raise AttributeError(f"This {type(self).__name__} has no coef_ until it is fitted.")
        coef: Array = vars(self)["coef_"]
        # scikit-learn's selectors take coef_ to have an entry for each column, and have no hook.
        if sys._getframe(1).f_globals.get("__name__") == "sklearn.feature_selection._base":
            return by_column(self._fitted, coef)
        return coef

    @coef_.setter
    def coef_(self, value: Array) -> None:
        self.__dict__["coef_"] = value

    @property
    def covariance_(self) -> pd.DataFrame:
        """The covariance of the estimate, labelled as ``coef_table`` is."""
        if self._model.cov_type is None:
            raise AttributeError(f"There is no covariance_. {no_covariance(self._model)}")
        return covariance_table(self._model)

    @property
    def effects_(self) -> dict[str, "pd.Series[Any]"]:
        """Each absorbed factor's effects, by level. They are differences from ``intercept_``."""
        if (effects := self._model.effects) is None:
            raise AttributeError("There are no effects_, because the fit absorbed no factors.")
        return {factor.name: factor.as_series() for factor in effects.factors}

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
            with NaN where there is no number. Under ``use_t``, ``z`` is a t statistic, and a
            seventh column, ``df``, has its degrees of freedom.
        """
        exponentiate = choice("exponentiate", exponentiate, (True, False))
        return coefficient_table(self._as_fitted, level, exponentiate)

    def summary(self, level: float = 0.95, exponentiate: bool = False) -> Summary:
        """The table with the report and any caveats: text when printed, HTML in a notebook."""
        return summarise(
            self._as_fitted, level, choice("exponentiate", exponentiate, (True, False))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for ``parerm.load``. It holds no code and no training rows.

        An existing file is replaced only once the new one is whole.
        """
        with replacing(path) as file:
            self._write(file)

    def _write(self, file: IO[bytes]) -> None:
        fitted = self._model
        write(self._record(int(np.max(self.n_iter_))), fitted, file)

    def _record(self, n_iter: int) -> records.Estimator:
        # A user's subclass is saved as the estimator that it extends.
        kind: Any = next(c for c in type(self).__mro__ if c.__module__.startswith("parerm."))
        parameters = {name: getattr(self, name) for name in sorted(declared(kind))}
        if isinstance(self.random_state, np.random.Generator | np.random.RandomState):
            parameters["random_state"] = None
        if not isinstance(parameters.get("cv"), Integral | None):
            # A splitter is code, and its splits are about the rows.
            parameters["cv"] = self._fitted.n_folds
        # Parameters may have been set since the fit, and a file that cannot be opened is of no use.
        kind._from_parameters(parameters)
        return records.Estimator(kind.__name__, parameters, n_iter)

    def wald_test(self, terms: Any = None, *, contrast: Any = None, value: Any = 0) -> WaldTest:
        """Test that some coefficients, or contrasts of them, jointly equal ``value``.

        Parameters
        ----------
        terms : str or list of str, optional
            Rows of ``coef_table``, or factors, which stand for all their levels. A column that is
            no term itself stands for its splines and transforms. By default,
            every term but the intercept. In a multinomial model a name stands for that term in
            every class, and ``(class, term)`` for one. Separated members of such a group are left
            out, with a warning.
        contrast : dict, list of dict, DataFrame or array of shape (n_contrasts, n_terms), optional
            In place of ``terms``: weights on the rows of ``coef_table``.
        value : float or array of shape (n_contrasts,)

        Returns
        -------
        WaldTest
            With ``statistic``, ``df``, ``p_value``, ``estimate`` and ``std_error``. Under
            ``use_t`` it is an F test, with ``df_denominator``.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> plots = pd.DataFrame({"soil": list("abc") * 10, "crop": [1, 5, 6, 2, 6, 5] * 5})
        >>> model = GLM().fit(plots, "crop")
        >>> model.wald_test("soil").df
        2
        >>> round(model.wald_test(contrast={"soil[b]": 1, "soil[c]": -1}).p_value, 3)
        1.0
        """
        return wald_test(self._with_covariance("wald_test"), terms, contrast, value)

    def anova(
        self,
        X: Any = None,
        y: Any = None,
        *,
        test: str = "wald",
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> pd.DataFrame:
        """Test each factor, spline, interaction and column, after all that do not contain it.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            For ``test="lr"``, the rows of the fit. Columns that it named are used again.
        test : {"wald", "lr"}
            Wald tests come from the model's covariance, and need no rows. Likelihood-ratio tests
            refit, and take the rows to be independent, with the family's variance.

        Returns
        -------
        DataFrame
            ``df``, ``statistic`` and ``p_value``, by term. The statistic is chi-square, but for
            Wald tests under ``use_t``, which are F tests and have ``df_denominator`` too.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> plots = pd.DataFrame({"soil": list("abc") * 10, "crop": [1, 5, 6, 2, 6, 5] * 5})
        >>> GLM().fit(plots, "crop").anova(plots, test="lr")["statistic"].round(1).to_dict()
        {'soil': 81.7}
        """
        if choice("test", test, ("wald", "lr")) == "wald":
            return wald_anova(self._with_covariance('anova(test="wald")'))
        call = Call.of(X, y, sample_weight=sample_weight, offset=offset, exposure=exposure)
        return likelihood_ratio_anova(self._as_fitted, self._settings(), call)

    def mean_interval(
        self, X: Any, level: float = 0.95, *, offset: Any = None, exposure: Any = None
    ) -> Any:
        """The predicted mean of each row, with its confidence interval.

        Returns
        -------
        DataFrame of shape (n_rows, 3), lazy if X is
            ``mean``, ``ci_lower`` and ``ci_upper``. The interval is for the mean, not for a new
            target, and is NaN where the fit does not determine the mean.
        """
        return mean_interval(self._predictor, X, offset, exposure, level)

    def _with_covariance(self, purpose: str) -> Fitted:
        if self._model.cov_type is None:
            raise ValueError(f"{purpose} needs the covariance. {no_covariance(self._model)}")
        return self._model

    @property
    def _predictor(self) -> Predictor:
        return Predictor(
            fitted=self._model,
            owner=type(self).__name__,
            drop_missing=self._check("missing") == "drop",
            allow_unseen=self._check("handle_unknown") != "error",
            adapt_input=read_as_fitted,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "drop"
        tags.input_tags.sparse = True
        return tags
