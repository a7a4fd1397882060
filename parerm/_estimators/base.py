"""What all estimators share.

What follows a fit is imported by the method that needs it, so that a small fit starts sooner.
"""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import pandas as pd

from parerm._atomic import replacing
from parerm._checks import choice, number, whole_number
from parerm._data.periods import ForwardSplit
from parerm._estimators.declaration import declared
from parerm._estimators.parameters import SharedParameters
from parerm._fitting.opening import Call
from parerm._fitting.refusals import check_features_agree, given_roles
from parerm._fitting.settings import Settings, Strength
from parerm._fitting.steps import fit_model
from parerm._lazy import sklearn_exceptions
from parerm._reporting.summary import Summary, summarise
from parerm._results.coefficients import covariance_table, tested_table
from parerm._results.diagnoses import ASSIGNED, no_covariance
from parerm._results.fitted import Fitted
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import silence
from parerm.losses import Loss
from parerm.losses._family import family_of

if TYPE_CHECKING:
    from parerm._pooling.site_sums import Share
    from parerm._postfit.calibration import Calibration
    from parerm._postfit.prediction import Predictor
    from parerm._postfit.wald import WaldTest
    from parerm._storage import records

T = TypeVar("T", bound=type)
_ATTRIBUTES = """
    Attributes
    ----------
    coef_ : ndarray
        A coefficient for each term but the intercept, in the order of ``coef_table``.
    intercept_ : float or ndarray
    thresholds_ : ndarray of shape (n_classes - 1,)
        Of an ordinal model, whose ``intercept_`` is 0: P(y <= k) = F(thresholds_[k] - x'coef_).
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
    own, q, start = fitted.centred, fitted.n_outputs, fitted.schema.n_constant_terms
    first, rest = np.asarray(intercept, dtype=np.float64), np.asarray(coef, dtype=np.float64)
    if first.size != q or np.atleast_2d(rest).shape != (q, len(own) - start):
        raise ValueError(
            f"intercept_ and coef_ must keep their shapes, {own[0].shape} and "
            f"{own[start:].T.shape}, but they have {first.shape} and {rest.shape}."
        )
    given = np.vstack([first.ravel(), own[1:start].reshape(-1, q), np.atleast_2d(rest).T]).ravel()
    if np.array_equal(given, own.ravel()):
        return fitted
    if not np.isfinite(given).all():
        raise ValueError("intercept_ and coef_ must be finite. Set a term to 0 to leave it out.")
    estimates = replace(
        fitted.estimates, coef=given, covariance_root=None, effective_counts=None, unseen=None
    )
    return replace(fitted, estimates=estimates, cov_type=None, is_assigned=True, unpenalised=None)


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
    sizes = [
        np.abs(coef[..., schema.terms_of(name) - schema.n_constant_terms])
        for name in schema.features
    ]
    return np.stack([size.max(axis=-1, initial=0.0) for size in sizes], axis=-1)


def public_estimator(kind: T) -> T:
    """Give a class its own ``__init__``, and fill in the ``{parameters}`` of its docstring."""
    text = "\n    ".join(parameter.documented(name) for name, parameter in declared(kind).items())
    kind.__doc__ = (kind.__doc__ or "").replace("{parameters}", f"{text}\n{_ATTRIBUTES}")
    dataclass(eq=False, repr=False)(kind)
    return kind


class ShardedEstimator(SharedParameters, ABC):
    """Each public class adds scikit-learn's own base classes after this one."""

    _is_namesake = True  # of one of scikit-learn's, whose predictions are always numbers
    if TYPE_CHECKING:

        def get_params(self, deep: bool = True) -> dict[str, Any]: ...

        def set_params(self, **parameters: Any) -> Self: ...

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
            self.__dict__.pop(stale, None)
        self._fitted = fitted
        self.coef_ = coef[schema.n_constant_terms :].T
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
        if not hasattr(self, "_fitted"):
            raise sklearn_exceptions.NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call fit first."
            )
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
    def thresholds_(self) -> Array:
        """An ordinal model's thresholds between its classes, rising."""
        if not self._model.schema.is_ordered:
            raise AttributeError('There are no thresholds_, because the family is not "ordinal".')
        return self._model.thresholds.copy()

    @property
    def effects_(self) -> dict[str, pd.Series[Any]]:
        """Each absorbed factor's effects, by level. They are differences from ``intercept_``."""
        if (effects := self._model.effects) is None:
            raise AttributeError("There are no effects_, because the fit absorbed no factors.")
        return {factor.name: factor.as_series() for factor in effects.factors}

    def coef_table(
        self, level: float = 0.95, exponentiate: bool = False, *, of: str = "unpenalised"
    ) -> pd.DataFrame:
        """The estimates with their standard errors, tests and intervals.

        Parameters
        ----------
        level : float
            The coverage of the intervals.
        exponentiate : bool
            Give ``exp`` of the estimates and the intervals' ends, as for odds ratios.
            ``std_error`` and ``z`` stay on the scale of the linear predictor.
        of : {"unpenalised", "penalised"}
            The coefficients that a ridge fit's tests and intervals are of. By default its table
            gains ``unpenalised`` and ``unpenalised_std_error``, from which they come.

        Returns
        -------
        DataFrame of shape (n_terms, 6)
            ``estimate``, ``std_error``, ``z``, ``p_value``, ``ci_lower`` and ``ci_upper``,
            with NaN where there is no number. Under ``use_t``, ``z`` is a t statistic, and a
            seventh column, ``df``, has its degrees of freedom.
        """
        exponentiate = choice("exponentiate", exponentiate, (True, False))
        return tested_table(self._tabled(of), level, exponentiate)

    def summary(
        self, level: float = 0.95, exponentiate: bool = False, *, of: str = "unpenalised"
    ) -> Summary:
        """The table with the report and any caveats: text when printed, HTML in a notebook."""
        return summarise(
            self._tabled(of), level, choice("exponentiate", exponentiate, (True, False))
        )

    def _tabled(self, of: str) -> Fitted:
        is_own = choice("of", of, ("unpenalised", "penalised")) == "penalised"
        return replace(self._as_fitted, unpenalised=None) if is_own else self._as_fitted

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, for ``parerm.load``. It holds no code and no training rows.

        An existing file is replaced only once the new one is whole.
        """
        from parerm._storage.file import write

        fitted = self._model
        with replacing(path) as file:
            write(self._record(int(np.max(self.n_iter_))), fitted, file)

    def to_sql(
        self, table: Any, *, dialect: str = "duckdb", name: str = "prediction", weights: Any = None
    ) -> str:
        """A query that gives a table's columns and each row's prediction. It needs sqlglot.

        The prediction is the mean, or the positive class's probability. It is NULL where
        ``predict`` would give none or raise an error, as for an unseen level under
        ``handle_unknown="error"``. The rows may come in any order.

        Parameters
        ----------
        table : str or list of str
            A name such as ``"logs"`` or ``"ads.logs"``, or a list of its parts. It is never SQL.
        dialect : str
            "duckdb", "sqlite", "postgres", "bigquery", "snowflake", "spark", "databricks" or
            "trino".
        name : str
            Of the new column.
        weights : str or list of str, optional
            A table in which ``weights_table()`` is stored, to join in place of listing the levels.

        Examples
        --------
        >>> import sqlite3
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> trial = pd.DataFrame({"arm": list("aaaabbbb") * 5, "ok": [0, 0, 0, 1, 0, 1, 1, 1] * 5})
        >>> query = GLM("binomial").fit(trial, "ok").to_sql("trial", dialect="sqlite")
        >>> _ = trial.to_sql("trial", database := sqlite3.connect(":memory:"))
        >>> pd.read_sql(query, database)["prediction"].round(2).unique().tolist()
        [0.25, 0.75]
        """
        from parerm._export.scoring_query import to_sql

        return to_sql(self._predictor, table, dialect, name, weights)

    def weights_table(self) -> pd.DataFrame:
        """The coefficients and any absorbed effects, as a table to store or to serve from.

        Returns
        -------
        DataFrame
            ``column``, ``level`` and ``weight``, after ``class`` for a multinomial model. A number
            has no level, and a baseline has the weight 0. A hash lists only the levels whose weight
            is not 0. The level of an interaction is its labels joined by colons, with a backslash
            before each colon or backslash in a label.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> plots = pd.DataFrame({"soil": list("ab") * 10, "crop": [1, 5, 3, 7] * 5})
        >>> GLM().fit(plots, "crop").weights_table().round(2).values.tolist()
        [['intercept', <NA>, 2.0], ['soil', 'a', 0.0], ['soil', 'b', 4.0]]
        """
        from parerm._export.weights import weights_table

        return weights_table(self._model)

    def _record(self, n_iter: int) -> records.Estimator:
        # A user's subclass is saved as the estimator that it extends.
        from parerm._storage import records

        kind: Any = next(c for c in type(self).__mro__ if c.__module__.startswith("parerm."))
        parameters = {name: getattr(self, name) for name in sorted(declared(kind))}
        if isinstance(self.random_state, np.random.Generator | np.random.RandomState):
            parameters["random_state"] = None
        # A model's file must not make a later fit write to some path.
        parameters["checkpoint"] = None
        if not isinstance(parameters.get("cv"), Integral | ForwardSplit | None):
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
        from parerm._postfit.wald import wald_test

        return wald_test(self._with_covariance("wald_test").tested, terms, contrast, value)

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
        from parerm._postfit.anova import likelihood_ratio_anova, wald_anova

        if choice("test", test, ("wald", "lr")) == "wald":
            return wald_anova(self._with_covariance('anova(test="wald")').tested)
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
            target, and is NaN where the fit does not determine the mean. A ridge fit's
            interval is that of the unpenalised model.
        """
        from parerm._postfit.prediction import mean_interval

        return mean_interval(self._predictor, X, offset, exposure, level)

    def marginal_effects(
        self,
        X: Any,
        columns: Any = None,
        *,
        by: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
        y: Any = None,
        clusters: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """How the predicted mean changes with each column, on average over the rows of X.

        For a number it is the derivative, through every term that uses the column. For a factor,
        a boolean or a column that held only 0 and 1 in the fit, it is the change when all rows go
        from the baseline to a level. Where that depends on absorbed effects, the errors need X to
        hold the rows of the fit.

        Parameters
        ----------
        X : array or table of shape (n_rows, n_features)
            It is read once.
        columns : str or list of str, optional
            By default, all that have a term. The offset's or exposure's column may be named too.
        by : str or array of shape (n_rows,), or a list or table of them, optional
            Average within these groups.
        sample_weight, offset, exposure : array of shape (n_rows,), or str
            Columns that the fit named are used again.
        y, clusters : array, optional
            For errors that depend on absorbed effects, if the fit was given these as values.
        level : float
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            The columns of ``coef_table``, with a row for each ``column`` or ``column[level]``,
            within each class of a multinomial or ordinal model and each group. Errors come from
            the model's covariance by the delta method, with the rows held fixed.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> trial = pd.DataFrame({"arm": list("aaaabbbb") * 5, "ok": [0, 0, 0, 1, 0, 1, 1, 1] * 5})
        >>> GLM("binomial").fit(trial, "ok").marginal_effects(trial)["estimate"].round(2).to_dict()
        {'arm[b]': 0.5}
        """
        from parerm._postfit.margins import marginal_effects

        rows = {"sample_weight": sample_weight, "offset": offset, "exposure": exposure}
        rows |= {"y": y, "clusters": clusters}
        return marginal_effects(self._predictor, X, columns, by, rows, level)

    def average_prediction(
        self,
        X: Any,
        *,
        at: Any = None,
        by: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
        y: Any = None,
        clusters: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The predicted mean, on average over the rows of X.

        Parameters
        ----------
        X, by, sample_weight, offset, exposure, y, clusters, level
            As in ``marginal_effects``.
        at : dict of column to a value or a list of values, optional
            Give every row each value in turn; of several columns, each combination.

        Returns
        -------
        DataFrame
            The columns of ``coef_table``, by class, group and the values of ``at``.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> trial = pd.DataFrame({"arm": list("aaaabbbb") * 5, "ok": [0, 0, 0, 1, 0, 1, 1, 1] * 5})
        >>> model = GLM("binomial").fit(trial, "ok")
        >>> model.average_prediction(trial, at={"arm": ["a", "b"]})["estimate"].round(2).to_dict()
        {'a': 0.25, 'b': 0.75}
        """
        from parerm._postfit.margins import average_prediction

        rows = {"sample_weight": sample_weight, "offset": offset, "exposure": exposure}
        rows |= {"y": y, "clusters": clusters}
        return average_prediction(self._predictor, X, at, by, rows, level)

    def residuals(
        self,
        X: Any,
        y: Any = None,
        *,
        kind: str = "response",
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> Any:
        """Each row's residual: a Dask array if X is lazy, with NaN for a dropped row.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``. Columns that it named are used again.
        kind : {"response", "pearson", "deviance"}
            The target less its predicted mean; that over the root of the family's variance; or
            the signed root of the row's deviance. The last two are scaled by the root of the
            weight, as in R, and not by the dispersion.

        Returns
        -------
        array of shape (n_rows,)
            The response and Pearson residuals of a multinomial or ordinal model have a column for
            each class.

        Examples
        --------
        >>> from parerm import GLM
        >>> X, y = [[0], [0], [1], [1]] * 10, [2, 6, 6, 12] * 10
        >>> GLM("poisson").fit(X, y).residuals(X, y, kind="pearson")[:4].round(2)
        array([-1.,  1., -1.,  1.])
        """
        from parerm._postfit.residuals import residuals

        rows = {"y": y, "sample_weight": sample_weight, "offset": offset, "exposure": exposure}
        return residuals(self._predictor, X, rows, kind)

    def calibration(
        self,
        X: Any,
        y: Any = None,
        *,
        by: Any = None,
        n_bins: int = 10,
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
        level: float = 0.95,
    ) -> Calibration:
        """Observed beside predicted means, by quantile of the prediction or by a column.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``. Columns that it named are used again. The rows are read once.
        by : str or array of shape (n_rows,), or a list or table of them, optional
            Group by these values. One column of many fractions is cut into ``n_bins`` bins.
        n_bins : int
            Bins of equal weight. Ties stay together, so there may be fewer.
        level : float
            The coverage of the observed means' intervals.

        Returns
        -------
        Calibration
            With ``table`` and ``plot(path=None)``.

        Examples
        --------
        >>> from parerm import GLM
        >>> X, y = [[0], [0], [1], [1]] * 10, [2, 6, 6, 12] * 10
        >>> GLM("poisson").fit(X, y).calibration(X, y).table["observed"].to_dict()
        {1: 4.0, 2: 9.0}
        """
        from parerm._postfit.calibration import calibrate

        rows = {"y": y, "sample_weight": sample_weight, "offset": offset, "exposure": exposure}
        return calibrate(self._predictor, X, rows, by, n_bins, level)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        offset: Any = None,
        exposure: Any = None,
        clusters: Any = None,
    ) -> Self:
        """Add rows to the fitted or loaded model, without its earlier rows, or else fit them.

        Files and batches that the model has are passed over, and old rows among new are refused.
        Least squares has the pooled fit's coefficients. Other models estimate their drift from it,
        as ``report_.distance``, and warn when that passes 0.1 standard errors. If the call fails,
        the model stays as it was.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``. Columns that the model was given by name are used again. Factors may
            have new levels.
        classes : list, optional
            Not needed: the classes are those of the first rows. If given, they must be the same.
        clusters : None
            Refused, because clustered errors need all rows.

        Returns
        -------
        self

        Examples
        --------
        >>> from parerm import LinearRegression
        >>> model = LinearRegression().fit([[0.0], [1.0], [2.0]] * 9, [1.0, 3.5, 5.0] * 9)
        >>> model.partial_fit([[1.0], [2.0], [3.0]] * 9, [3.0, 5.5, 7.0] * 9).coef_.round(2)
        array([2.])
        >>> model.report_.n_rows
        54
        """
        roles = {"offset": offset, "exposure": exposure, "clusters": clusters}
        return self._add_rows(Call.of(X, y, sample_weight=sample_weight, **roles), classes)

    def _add_rows(self, call: Call, classes: Any = None) -> Self:
        from parerm._pooling.updating import add_rows

        settings, earlier = self._settings(), self._model if hasattr(self, "_fitted") else None
        roles = given_roles(call.arguments)
        if earlier is not None and earlier.report.n_clusters:
            roles.add("clusters")
        check_features_agree(settings, roles, task="update")
        if settings.varies_alpha and earlier is None:
            return self._fit(call)
        fitted, n_iter = add_rows(settings, earlier, call, type(self).__name__)
        known = fitted.schema.classes
        if classes is not None and known is not None and set(classes) != set(known):
            raise ValueError(
                f"classes has {listed(classes)}, but the model's first rows have {listed(known)}. "
                "They must hold every class."
            )
        return self._set_fitted(fitted, n_iter)

    def share(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        clusters: Any = None,
        at: Any = None,
        min_count: int = 5,
        min_rows_per_term: float = 3.0,
    ) -> Share:
        """Sums over one site's rows, for ``parerm.combine``. The estimator is left as it is.

        A share holds no rows, but it is not private in any formal sense: it has the levels, the
        means, and sums of products of the columns.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``.
        clusters : None
            Refused, because clustered errors need all rows.
        at : fitted estimator or path, optional
            The last round's model, at which to take the sums. By default, the site's own fit.
        min_count : int, default=5
            Refuse if the sums pick out a group of fewer rows, such as a cell of two factors.
        min_rows_per_term : float, default=3
            Refuse if there are fewer rows for each term.

        Returns
        -------
        Share
            With ``save(path)``, ``n_rows`` and ``round``.
        """
        roles = {"offset": offset, "exposure": exposure, "clusters": clusters}
        limits = (
            whole_number("min_count", min_count, 0),
            number("min_rows_per_term", min_rows_per_term),
        )
        return self._share(Call.of(X, y, sample_weight=sample_weight, **roles), at, *limits)

    def _share(self, call: Call, at: Any, min_count: int, min_rows_per_term: float) -> Share:
        from parerm._pooling.site_sums import Share, site_sums
        from parerm._storage.file import opened

        settings, record, model = self._settings(), self._record(0), None
        if isinstance(at, str | os.PathLike):
            own = None if family_of(settings.loss).is_built_in else settings.loss
            with opened(at, own) as (_, model):
                pass
        elif isinstance(at, ShardedEstimator):
            model = at._model
        elif at is not None:
            raise TypeError(
                f"at must be a fitted model or its file's path, not a {type(at).__name__}."
            )
        return Share(record, site_sums(settings, call, model, min_count, min_rows_per_term))

    def _with_covariance(self, purpose: str) -> Fitted:
        if self._model.cov_type is None:
            raise ValueError(f"{purpose} needs the covariance. {no_covariance(self._model)}")
        return self._model

    @property
    def _label_predictor(self) -> Predictor:
        """It may join the models of many classes, and its means are then no probabilities."""
        return self._predictor

    @property
    def _predictor(self) -> Predictor:
        from parerm._postfit.prediction import Predictor

        fitted, settings = self._model, None
        if fitted.effects is not None:
            with silence():  # the fit has given these warnings
                settings = replace(self._settings(), earlier=None)
        return Predictor(
            fitted=fitted,
            owner=type(self).__name__,
            drop_missing=self._check("missing") != "raise",
            keeps_missing=self._check("missing") == "indicator",
            allow_unseen=self._check("handle_unknown") != "error",
            settings=settings,
            keeps_arbitrary=self._is_namesake,
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = self.missing in ("drop", "indicator")
        tags.input_tags.sparse = True
        return tags
