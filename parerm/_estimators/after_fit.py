"""The methods that take a fitted model over some rows: effects, residuals and calibration."""

from abc import ABC, abstractmethod
from typing import Any

import pandas as pd

from parerm._postfit.calibration import Calibration, calibrate
from parerm._postfit.margins import average_prediction, marginal_effects
from parerm._postfit.prediction import Predictor
from parerm._postfit.residuals import residuals


class AfterFit(ABC):
    @property
    @abstractmethod
    def _predictor(self) -> Predictor: ...

    def marginal_effects(
        self,
        X: Any,
        columns: Any = None,
        *,
        by: Any = None,
        sample_weight: Any = None,
        offset: Any = None,
        exposure: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """How the predicted mean changes with each column, on average over the rows of X.

        For a number it is the derivative, through every term that uses the column. For a factor
        or a boolean it is the change when all rows go from the baseline to a level.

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
        level : float
            The coverage of the intervals.

        Returns
        -------
        DataFrame
            The columns of ``coef_table``, with a row for each ``column`` or ``column[level]``,
            within each class of a multinomial model and each group. Errors come from the model's
            covariance by the delta method, with the rows held fixed.

        Examples
        --------
        >>> import pandas as pd
        >>> from parerm import GLM
        >>> trial = pd.DataFrame({"arm": list("aaaabbbb") * 5, "ok": [0, 0, 0, 1, 0, 1, 1, 1] * 5})
        >>> GLM("binomial").fit(trial, "ok").marginal_effects(trial)["estimate"].round(2).to_dict()
        {'arm[b]': 0.5}
        """
        rows = {"sample_weight": sample_weight, "offset": offset, "exposure": exposure}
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
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The predicted mean, on average over the rows of X.

        Parameters
        ----------
        X, by, sample_weight, offset, exposure, level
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
        rows = {"sample_weight": sample_weight, "offset": offset, "exposure": exposure}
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
            A multinomial model's response and Pearson residuals have a column for each class.

        Examples
        --------
        >>> from parerm import GLM
        >>> X, y = [[0], [0], [1], [1]] * 10, [2, 6, 6, 12] * 10
        >>> GLM("poisson").fit(X, y).residuals(X, y, kind="pearson")[:4].round(2)
        array([-1.,  1., -1.,  1.])
        """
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
        rows = {"y": y, "sample_weight": sample_weight, "offset": offset, "exposure": exposure}
        return calibrate(self._predictor, X, rows, by, n_bins, level)
