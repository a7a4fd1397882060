"""Several fitted models in one table or figure."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from parerm._checks import choice
from parerm._estimators.base import ShardedEstimator
from parerm._postfit.margins import EFFECT, PREDICTION
from parerm._reporting.drawing import draw_intervals, render
from parerm._reporting.formatting import WRITERS
from parerm._reporting.side_by_side import compared
from parerm._reporting.summary import ratio_name
from parerm._results.coefficients import TableTerms
from parerm._text import listed
from parerm._warnings import StandardErrorWarning, warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 300


def model_table(
    models: Any, *, format: str = "text", level: float = 0.95, exponentiate: bool = False
) -> str:
    """Several fitted models side by side. Names stay text in every format.

    Parameters
    ----------
    models : list of estimators, or dict of name to estimator
    format : {"text", "markdown", "latex", "html"}
    level : float
        The coverage of the intervals, which are shown with ``exponentiate``.
    exponentiate : bool
        Give odds or rate ratios, with intervals in place of standard errors.

    Examples
    --------
    >>> from parerm import LinearRegression, Ridge
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]] * 5, [1.0, 3.5, 4.5, 7.0] * 5
    >>> models = {"plain": LinearRegression().fit(X, y), "ridge": Ridge(25.0).fit(X, y)}
    >>> print(model_table(models).splitlines()[4].split())
    ['x0', '1.9000***', '0.95000***']
    """
    write = WRITERS[choice("format", format, tuple(WRITERS))]
    if not isinstance(models, Mapping):
        each = models if isinstance(models, Iterable) and not isinstance(models, str) else [models]
        models = {f"({k})": model for k, model in enumerate(each, start=1)}
    if not models:
        raise ValueError("model_table needs at least one model.")
    for model in models.values():
        if not isinstance(model, ShardedEstimator):
            raise TypeError(
                f"model_table takes fitted parerm estimators, not {type(model).__name__}. Open a "
                "saved model with parerm.load."
            )
    fitted = {str(name): model._as_fitted for name, model in models.items()}
    if len(fitted) < len(models):
        raise ValueError("Two models have the same name.")
    return write(compared(fitted, level, choice("exponentiate", exponentiate, (True, False))))


def plot_intervals(
    results: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    level: float = 0.95,
    exponentiate: bool = False,
) -> Figure:
    """Draw coefficients or effects with their intervals. Names stay text.

    Parameters
    ----------
    results : fitted estimator or DataFrame, or a list or dict of them
        Of an estimator, all terms but the intercept are drawn. A frame is one from
        ``coef_table``, ``marginal_effects`` or ``average_prediction``, or some rows of one.
    path : str or Path, optional
        Where to save the figure, as .png, .svg or .pdf.
    level, exponentiate
        For estimators, as in ``coef_table``. A frame has its own.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from parerm import LinearRegression
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]] * 5, [1.0, 3.5, 4.5, 7.0] * 5
    >>> with TemporaryDirectory() as folder:
    ...     figure = plot_intervals(LinearRegression().fit(X, y), f"{folder}/slopes.png")
    >>> figure.axes[0].get_xlabel()
    'Coefficient, with 95% interval'
    """
    exponentiate = choice("exponentiate", exponentiate, (True, False))
    if not isinstance(results, Mapping):
        each = results if isinstance(results, list | tuple) else [results]
        results = {f"({k})": result for k, result in enumerate(each, start=1)}
    tables = {str(name): _table_of(item, level, exponentiate) for name, item in results.items()}
    if len(tables) < len(results):
        raise ValueError("Two results have the same name.")
    n_rows = len({key for table in tables.values() for key in table.index})
    if not n_rows:
        raise ValueError("There is nothing to draw: no row, or none but the intercept.")
    if n_rows > _MOST_ROWS:
        raise ValueError(
            f"A figure has room for {_MOST_ROWS} rows, not {n_rows:,}. Pass some rows of the table "
            "to parerm.plot_intervals."
        )
    lines = {_no_effect(table) for table in tables.values()}
    if lines >= {0.0, 1.0}:
        raise ValueError("Some of these results are ratios and some are not. Draw them apart.")
    estimands = {table.attrs.get("estimand", "Estimate") for table in tables.values()}
    heading = estimands.pop() if len(estimands) == 1 else "Estimate"
    levels = {table.attrs.get("level") for table in tables.values()}
    if any(table["ci_lower"].notna().any() for table in tables.values()):
        common = levels.pop() if len(levels) == 1 else None
        heading += ", with its interval" if common is None else f", with {100 * common:g}% interval"
    return render(path, draw_intervals, tables, heading, lines.pop() if len(lines) == 1 else None)


def _table_of(result: Any, level: float, exponentiate: bool) -> pd.DataFrame:
    if isinstance(result, pd.DataFrame):
        if absent := [c for c in ("estimate", "ci_lower", "ci_upper") if c not in result.columns]:
            raise ValueError(f"The table lacks the columns {listed(absent)}.")
        if exponentiate or level not in (0.95, result.attrs.get("level")):
            raise ValueError(
                "level and exponentiate are for estimators. A table is drawn as it is."
            )
        if result.index.has_duplicates:
            raise ValueError("The table has several rows with one label. Draw them as a list.")
        return _as_drawn(result)
    if not isinstance(result, ShardedEstimator):
        raise TypeError(
            f"plot_intervals takes fitted parerm estimators or their tables, not "
            f"{type(result).__name__}. Open a saved model with parerm.load."
        )
    fitted = result._as_fitted
    table, terms = _as_drawn(result.coef_table(level, exponentiate)), TableTerms.of(fitted)
    table.loc[terms.separated, "estimate"] = np.nan
    is_shown = ~table.index.get_level_values("term").isin(
        fitted.schema.constant_terms[not fitted.fit_intercept :]
    )
    if (thin := terms.thin & is_shown).any():
        warn(
            f"The intervals of {listed(table.index[thin])} are too narrow, because those terms "
            "rest on too few rows or clusters. The summary has the remedy.",
            StandardErrorWarning,
        )
    table = table.loc[is_shown]
    heading = ratio_name(fitted.loss).capitalize() if exponentiate else "Coefficient"
    heading = heading if fitted.unpenalised is None else f"Unpenalised {heading.lower()}"
    table.attrs = {"estimand": heading, "level": level, "no_effect": float(exponentiate)}
    return table


def _as_drawn(table: pd.DataFrame) -> pd.DataFrame:
    """With the estimates that its intervals are about."""
    if not {"unpenalised", "unpenalised_std_error"} <= set(table.columns):
        return table
    return table.assign(estimate=table["unpenalised"], std_error=table["unpenalised_std_error"])


def _no_effect(table: pd.DataFrame) -> float | None:
    """0 for differences, 1 for ratios, and None where no value stands for no effect."""
    if "no_effect" in table.attrs:
        return float(table.attrs["no_effect"])
    if table.attrs.get("estimand") == EFFECT:
        return 0.0
    if table.attrs.get("estimand") == PREDICTION or not {"z", "std_error"} <= set(table.columns):
        return None
    # With exponentiate, coef_table keeps z and the error on the scale of the linear predictor.
    known = table[np.isfinite(table["z"])]
    linear = known["z"] * known["std_error"]
    return float(not np.allclose(linear, known["estimate"])) if len(known) else None
