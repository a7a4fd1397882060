"""Marginal effects and average predictions, with errors by the delta method."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from parerm._data.source import Source
from parerm._engine.tasks import Task
from parerm._inference.coefficients import critical_value, estimate_table
from parerm._inference.effect_plan import Effect, Planner, Slope
from parerm._inference.effect_sums import EffectSums, sum_effects
from parerm._inference.fitted import Fitted, term_names, unit_rows
from parerm._inference.grouped import (
    Grouped,
    check_size,
    group_names,
    index_of,
    open_rows,
    sweep,
)
from parerm._inference.intervals import require_all_errors
from parerm._inference.prediction import Predictor
from parerm._inference.thin import thin_coefficients
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import PredictionWarning, SeparationWarning, StandardErrorWarning, warn

# What a table holds, under the key "estimand" of its attrs.
EFFECT, PREDICTION = "Average marginal effect", "Average prediction"
# Thin terms that bring less than this share of an error cannot make it much too small.
_THIN_SHARE = 0.25


def marginal_effects(
    predictor: Predictor, X: Any, columns: Any, by: Any, rows: Mapping[str, Any], level: float
) -> pd.DataFrame:
    source, planner = _prepare("marginal_effects", predictor, X, by, rows, level)
    planner.add_effects(columns)
    return _table(predictor, source, planner, ["term"], level, EFFECT)


def average_prediction(
    predictor: Predictor, X: Any, at: Any, by: Any, rows: Mapping[str, Any], level: float
) -> pd.DataFrame:
    source, planner = _prepare("average_prediction", predictor, X, by, rows, level)
    names = planner.add_predictions(at)
    return _table(predictor, source, planner, names, level, PREDICTION)


def _prepare(
    purpose: str, predictor: Predictor, X: Any, by: Any, rows: Mapping[str, Any], level: float
) -> tuple[Source, Planner]:
    fitted = predictor.fitted
    require_all_errors(fitted, purpose)
    critical_value(level)  # refuses a bad level before the rows are read
    source = open_rows(predictor, X, rows, by)
    if fitted.formula is not None:
        booleans = {name for name, kind in fitted.formula.kinds.items() if kind == "boolean"}
    elif not source.table.is_table:
        booleans = set(fitted.schema.features if getattr(X, "dtype", None) == np.bool_ else ())
    else:
        matched = zip(fitted.schema.features, source.roles.features, strict=True)
        booleans = {name for name, column in matched if source.table.kind(column) == "boolean"}
    offsets = {c: role for role, c in source.roles.named.items() if role in ("offset", "exposure")}
    return source, Planner(fitted.schema, fitted.n_outputs, booleans, offsets)


def _table(
    predictor: Predictor,
    source: Source,
    planner: Planner,
    names: list[str],
    level: float,
    estimand: str,
) -> pd.DataFrame:
    fitted, n_averages = predictor.fitted, len(planner.averages)
    check_size(1, EffectSums.width(predictor, n_averages))
    total: Grouped = sweep(source, Task(sum_effects, source.roles, predictor, planner.averages))
    groups, totals = total.in_order(source, predictor)
    if not np.isfinite(totals).all():
        raise ValueError(
            "The predicted mean overflows on some rows. Look for extreme values in X or in at."
        )
    sums = EffectSums.within(totals, predictor, n_averages)
    thin, root = thin_coefficients(fitted), fitted.estimates.covariance_root
    assert root is not None
    thin_errors = thin, unit_rows(root[thin])[1]
    found = [_estimate(fitted, planner, sums, effect, thin_errors) for effect in planner.effects]
    # Each figure, in the order of class, group and effect.
    estimate, std_error, df, is_arbitrary, has_limits, is_thin = (
        np.stack(figure, axis=2).swapaxes(0, 1).ravel() for figure in zip(*found, strict=True)
    )
    classes = [(c,) for c in fitted.schema.classes or ()] if fitted.n_outputs > 1 else [()]
    first = ["class"] if fitted.n_outputs > 1 else []
    names = [f"at {name}" if name in first else name for name in names]
    index = index_of(
        [(*c, *g, *effect.label) for c in classes for g in groups for effect in planner.effects],
        [*first, *group_names(source, [*first, *names]), *names],
    )
    _warn(fitted, index[is_arbitrary], index[has_limits & ~is_arbitrary], index[is_thin])
    estimate[is_arbitrary] = std_error[is_arbitrary] = df[is_arbitrary] = np.nan
    has_df = fitted.estimates.df is not None
    table = estimate_table(estimate, std_error, df if has_df else None, level, index)
    table.attrs = {"estimand": estimand, "level": level}
    table.attrs |= {"n_rows": int(sums.n_rows.sum()), "n_dropped": total.n_dropped}
    return table


def _estimate(
    fitted: Fitted,
    planner: Planner,
    sums: EffectSums,
    effect: Effect,
    thin_errors: tuple[Array, Array],
) -> list[Array]:
    """The figures of ``_table``, by group and class. ``thin_errors`` is a mask and the errors."""
    estimates, k = fitted.estimates, effect.average
    value, gradient = sums.values[:, k], sums.gradients[:, k]
    used = [k] if effect.baseline is None else [k, effect.baseline]
    if effect.baseline is not None:
        value = value - sums.values[:, effect.baseline]
        gradient = gradient - sums.gradients[:, effect.baseline]
    if isinstance(slope := planner.averages[k], Slope) and slope.column is None:
        gradient = gradient * estimates.coef[effect.term]
        gradient[:, 0, effect.term, 0] += value[:, 0]
        value = value * estimates.coef[effect.term]
    value = value / sums.weight[:, None]
    gradient = gradient.reshape(value.size, -1) / np.repeat(sums.weight, value.shape[1])[:, None]
    assert estimates.covariance_root is not None
    std_error = unit_rows(gradient @ estimates.covariance_root)[1]

    n_at_limit = sums.n_at_limit[:, used].max(axis=1)
    is_arbitrary = sums.n_arbitrary[:, used].any(axis=1) | (n_at_limit == sums.n_rows)
    if effect.term is not None and estimates.probes is not None:
        step = np.sqrt(sums.squares[:, effect.term].sum() / sums.weight.sum()) or 1.0
        probes = estimates.probes.reshape(fitted.schema.n_terms, -1)[effect.term]
        is_arbitrary |= step * np.abs(probes).max() > 1.0

    df = np.full(value.size, np.nan)
    if estimates.df is not None:
        # As in wald_test: the fewest that any term involved has.
        is_involved = (gradient != 0) & ~estimates.undetermined
        is_involved[:, : fitted.n_outputs] &= fitted.fit_intercept
        df = np.where(is_involved, estimates.df, np.nanmax(estimates.df)).min(axis=1)
    reach = np.abs(gradient[:, thin_errors[0]])
    share = reach @ thin_errors[1]
    is_thin = (reach.any(axis=1) & (share >= _THIN_SHARE * std_error)).reshape(value.shape)
    by_group = (np.broadcast_to(m[:, None], value.shape) for m in (is_arbitrary, n_at_limit > 0))
    figures = [value, std_error.reshape(value.shape), df.reshape(value.shape)]
    return [*figures, *by_group, is_thin & ~is_arbitrary[:, None]]


def _warn(fitted: Fitted, arbitrary: Any, at_limit: Any, thin: Any) -> None:
    def rows(index: Any) -> str:
        return listed(", ".join(map(str, r)) if isinstance(r, tuple) else r for r in index)

    def terms(mask: Array) -> str:
        return listed(term_names(fitted.schema, mask))

    if len(arbitrary):
        warn(
            f"There is no estimate for {rows(arbitrary)}: the fit does not determine it, because "
            f"of aliased or separated terms ({terms(fitted.estimates.undetermined)}), as in a cell "
            "that had no rows. Leave out such terms, add a penalty, or merge rare levels.",
            PredictionWarning,
        )
    if len(at_limit):
        warn(
            f"The estimates for {rows(at_limit)} include rows that separated terms "
            f"({terms(fitted.estimates.separated)}) predict perfectly. The errors take those "
            "predictions to be certain, and are too small if such rows are many.",
            SeparationWarning,
        )
    if len(thin):
        warn(
            f"The intervals for {rows(thin)} are too narrow, because terms that they depend on "
            f"({terms(thin_coefficients(fitted))}) rest on too few rows or clusters. The summary "
            "has the remedy.",
            StandardErrorWarning,
        )
