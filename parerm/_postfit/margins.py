"""Marginal effects and average predictions, with errors by the delta method."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from parerm._absorb.incidental import FEWEST_ROWS
from parerm._data.formula_schema import FormulaSchema
from parerm._data.inputs import reusable
from parerm._data.schema import Schema
from parerm._data.source import ABSORBED_ROLE, Source
from parerm._engine.tasks import Task
from parerm._fitting.refitting import OtherRowsError
from parerm._formula.variables import columns_of
from parerm._postfit.effect_plan import Derivative, Effect, Planner
from parerm._postfit.effect_sums import EffectSums, SumLayout, sum_effects
from parerm._postfit.grouped import Grouped, check_size, group_names, index_of, open_rows, sweep
from parerm._postfit.own_rows import absorbed_errors
from parerm._postfit.prediction import Predictor, interval_of_mean, why_no_errors
from parerm._results.caveats import errors_of_mixtures, is_unseen, thin_coefficients, why_unseen
from parerm._results.coefficients import (
    beside_unpenalised,
    critical_value,
    degrees_of_freedom,
    estimate_table,
)
from parerm._results.fitted import Fitted, term_names
from parerm._sandwich import unit_rows
from parerm._text import counted, listed
from parerm._typing import Array
from parerm._warnings import (
    PredictionWarning,
    SeparationWarning,
    StandardErrorWarning,
    silence,
    warn,
)
from parerm.losses._family import family_of

# What a table holds, under the key "estimand" of its attrs.
EFFECT, PREDICTION = "Average marginal effect", "Average prediction"
# Thin terms that bring less than this share of an error cannot make it much too small.
_THIN_SHARE = 0.25
# The roles that only the errors after absorbing need.
_OF_THE_FIT = ("y", "clusters")
_GRADIENT_CELLS = 2**19
_PAIRS = (
    "These estimates have no intervals, and may be a fifth too small: with about 2 rows a level, "
    "the slopes are known but the absorbed effects are not. Report the odds ratios instead."
)


def marginal_effects(
    predictor: Predictor, X: Any, columns: Any, by: Any, rows: Mapping[str, Any], level: float
) -> pd.DataFrame:
    request, planner = _prepare(predictor, X, by, rows, level)
    is_linear = family_of(predictor.fitted.loss).link_name == "identity"
    planner.add_effects(columns, predictor.fitted.binary, is_linear=is_linear)
    return _tested_table(request, planner, ["term"], EFFECT)


def average_prediction(
    predictor: Predictor, X: Any, at: Any, by: Any, rows: Mapping[str, Any], level: float
) -> pd.DataFrame:
    request, planner = _prepare(predictor, X, by, rows, level)
    return _tested_table(request, planner, planner.add_predictions(at), PREDICTION)


@dataclass(frozen=True)
class _Request:
    """The call's arguments, and X opened as a source."""

    predictor: Predictor
    X: Any
    rows: Mapping[str, Any]
    source: Source
    level: float


def _prepare(
    predictor: Predictor, X: Any, by: Any, rows: Mapping[str, Any], level: float
) -> tuple[_Request, Planner]:
    fitted = predictor.fitted
    critical_value(level)  # refuses a bad level before the rows are read
    X = reusable(X)
    source = open_rows(predictor, X, {r: v for r, v in rows.items() if r not in _OF_THE_FIT}, by)
    if fitted.formula is not None:
        booleans = {name for name, kind in fitted.formula.kinds.items() if kind == "boolean"}
    elif not source.table.is_table:
        booleans = set(fitted.schema.features if getattr(X, "dtype", None) == np.bool_ else ())
    else:
        matched = zip(fitted.schema.features, source.roles.features, strict=True)
        booleans = {name for name, column in matched if source.table.kind(column) == "boolean"}
    offsets = {c: role for role, c in source.roles.named.items() if role in ("offset", "exposure")}
    absorbed = {c for role, c in source.roles.named.items() if role.startswith(ABSORBED_ROLE)}
    planner = Planner(fitted.schema, fitted.n_outputs, booleans, offsets, absorbed)
    return _Request(predictor, X, rows, source, level), planner


def _tested_table(
    request: _Request, planner: Planner, names: list[str], estimand: str
) -> pd.DataFrame:
    """A ridge fit's intervals are of the unpenalised model, which takes a sweep of its own."""

    def table_of(model: Fitted) -> pd.DataFrame:
        own = replace(request, predictor=replace(request.predictor, fitted=model.averaged))
        table, report = _table(own, planner, names, estimand), model.report
        trials = fitted.effects and fitted.effects.trials
        if (
            report.bias_correction
            and trials
            and trials < FEWEST_ROWS * report.n_absorbed
            and estimand == EFFECT
        ):
            table.iloc[:, 1:] = np.nan
            warn(_PAIRS, StandardErrorWarning)
        return table

    table = table_of(fitted := request.predictor.fitted)
    if fitted.unpenalised is None:
        return table
    if fitted.why_untested:
        warn(f"These estimates have no intervals. {fitted.why_untested}", StandardErrorWarning)
        return beside_unpenalised(table, table * np.nan)
    with silence():  # its remedies would include a penalty
        tested = table_of(fitted.tested)
    if count := int((tested["std_error"].isna() & table["std_error"].notna()).sum()):
        warn(
            f"There is no interval for {counted(count, 'estimate')}. Intervals are of the "
            "unpenalised model, in which they depend on collinear or separated terms, or on a "
            "single row or cluster.",
            StandardErrorWarning,
        )
    return beside_unpenalised(table, tested)


def _table(request: _Request, planner: Planner, names: list[str], estimand: str) -> pd.DataFrame:
    predictor, source, level = request.predictor, request.source, request.level
    fitted, n_levels = predictor.fitted, 0
    # Under the identity link, no absorbed effect changes a derivative or a difference.
    is_linear = estimand == EFFECT and family_of(fitted.loss).link_name == "identity"
    if fitted.effects is not None and fitted.cov_type is not None and not is_linear:
        n_levels = fitted.effects.n_levels
    shape = (fitted.schema.n_terms, fitted.n_outputs, fitted.n_means)
    layout = SumLayout(*shape, len(planner.averages), n_levels)
    check_size(1, layout.width)
    task = Task(sum_effects, source.roles, predictor, planner.averages, layout)
    total: Grouped = sweep(source, task)
    n_without_effect = int(layout.views(total.sums).n_without_effect.sum())
    groups, totals = total.in_order(source, predictor)
    if not np.isfinite(totals).all():
        raise ValueError(
            "The predicted mean overflows on some rows. Look for extreme values in X or in at."
        )
    if n_without_effect and not predictor.allow_unseen:
        warn(
            f"The {estimand.lower()} leaves out {counted(n_without_effect, 'row')} of absorbed "
            "levels that the fit dropped, and that have no effect to predict with.",
            PredictionWarning,
        )
    sums = layout.views(totals)
    with ExitStack() as stack:
        errors = _error_function(request, stack, estimand, n_levels > 0, n_without_effect)
        figures = [*_estimates(fitted, planner, sums), *_errors(fitted, planner, sums, errors)]

    # Each in the order of class, group and effect.
    estimate, is_arbitrary, has_limits, std_error, df, is_thin = (f.T.flatten() for f in figures)
    is_thin &= ~is_arbitrary
    classes = [(c,) for c in fitted.schema.classes or ()] if fitted.n_means > 1 else [()]
    first = ["class"] if fitted.n_means > 1 else []
    names = [f"at {name}" if name in first else name for name in names]
    index = index_of(
        [(*c, *g, *effect.label) for c in classes for g in groups for effect in planner.effects],
        [*first, *group_names(source, [*first, *names]), *names],
    )
    _warn(fitted, index[is_arbitrary], index[has_limits & ~is_arbitrary], index[is_thin])
    estimate[is_arbitrary] = std_error[is_arbitrary] = df[is_arbitrary] = np.nan
    has_df = fitted.estimates.df is not None
    table = estimate_table(estimate, std_error, df if has_df else None, level, index)
    if estimand == PREDICTION:
        margin = (table["ci_upper"] - table["ci_lower"]).to_numpy() / 2
        table["ci_lower"], table["ci_upper"] = interval_of_mean(fitted.loss, estimate, margin)
    table.attrs = {"estimand": estimand, "level": level}
    table.attrs |= {"n_rows": int(sums.n_rows.sum()), "n_dropped": total.n_dropped}
    return table


def _estimates(fitted: Fitted, planner: Planner, sums: EffectSums) -> list[Array]:
    """The estimates and two masks, by effect, group and class: arbitrary, and at a limit."""
    probes, found = fitted.estimates.probes, []
    for effect in planner.effects:
        factors = _factors(fitted, planner, effect)
        value = sum(factor * sums.values[:, k] for k, factor in factors.items())
        n_at_limit = sums.n_at_limit[:, list(factors)].max(axis=1)
        is_arbitrary = sums.n_arbitrary[:, list(factors)].any(axis=1) | (n_at_limit == sums.n_rows)
        if effect.term is not None and probes is not None:
            step = np.sqrt(sums.squares[:, effect.term].sum() / sums.weight.sum()) or 1.0
            own = probes.reshape(fitted.schema.n_terms, -1)[effect.term]
            is_arbitrary |= step * np.abs(own).max() > 1.0
        found.append((value / sums.weight[:, None], is_arbitrary[:, None], n_at_limit[:, None] > 0))
    return list(np.broadcast_arrays(*map(np.array, zip(*found, strict=True))))


def _is_shared(planner: Planner, effect: Effect) -> bool:
    return (
        isinstance(derivative := planner.averages[effect.average], Derivative)
        and derivative.column is None
    )


def _factors(fitted: Fitted, planner: Planner, effect: Effect) -> dict[int, float]:
    """The effect as a sum of multiples of the plan's averages."""
    if _is_shared(planner, effect):
        coef = fitted.coef.reshape(-1, fitted.n_outputs)[effect.term]
        return dict(enumerate(coef, start=effect.average))
    return {effect.average: 1.0} | ({} if effect.baseline is None else {effect.baseline: -1.0})


def _gradient(fitted: Fitted, planner: Planner, sums: EffectSums, effect: Effect) -> Array:
    """In the coefficients, with a row for each group and class."""
    factors, q = _factors(fitted, planner, effect), fitted.n_means
    gradient = np.asarray(sum(factor * sums.gradients[:, k] for k, factor in factors.items()))
    if _is_shared(planner, effect):
        gradient[:, :, effect.term] += sums.values[:, list(factors)].swapaxes(1, 2)
    if fitted.schema.is_ordered:
        # P(y <= k) depends on its threshold less the predictor, and the intercept shows how.
        of_cumulative, classes = -np.cumsum(gradient[:, :-1, 0], axis=1), np.arange(q - 1)
        gradient[:, classes, classes + 1] += of_cumulative
        gradient[:, classes + 1, classes + 1] -= of_cumulative
    return np.asarray(gradient.reshape(len(gradient) * q, -1) / np.repeat(sums.weight, q)[:, None])


def _error_function(
    request: _Request, stack: ExitStack, estimand: str, uses_effects: bool, n_without_effect: int
) -> Callable[[Array, Array], Array] | None:
    """From gradients in the terms and in the levels to errors, unless there are none."""
    predictor, fitted = request.predictor, request.predictor.fitted
    reason = why_no_errors(fitted)
    if reason is None and not uses_effects:
        return lambda of_terms, _: errors_of_mixtures(
            fitted.estimates, partial(np.matmul, of_terms)
        )
    if reason is None and n_without_effect and predictor.allow_unseen:
        reason = "Some rows have an absorbed level without an effect, whose error is not known."
    if reason is None:
        assert predictor.settings is not None
        arguments = (fitted, predictor.settings, request.X, request.rows)
        try:
            errors = stack.enter_context(absorbed_errors(*arguments))
            return partial(errors, are_predictions=estimand == PREDICTION)
        except OtherRowsError as error:
            reason = (
                "They depend on the absorbed effects, whose errors come from the rows of the fit, "
                f"but {error}. Pass those rows as they were, with any y, weights or clusters that "
                "the fit was given as values. Choose among them with by=, and change them with at=."
            )
    if not fitted.is_exact:  # which is often meant, and which the summary explains
        warn(f"These estimates have no intervals. {reason}", StandardErrorWarning)
    return None


def _errors(
    fitted: Fitted,
    planner: Planner,
    sums: EffectSums,
    errors_of: Callable[[Array, Array], Array] | None,
) -> list[Array]:
    """The errors, their degrees of freedom and a mask of thin ones, by effect, group and class."""
    estimates, shape = fitted.estimates, (len(planner.effects), *sums.values[:, 0].shape)
    std_error, df, is_thin = np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape, bool)
    if errors_of is None:
        return [std_error, np.where(np.isnan(std_error), np.nan, df), is_thin]
    root, thin = estimates.covariance_root, thin_coefficients(fitted)
    assert root is not None
    thin_errors = unit_rows(root[thin])[1]
    # Many effects share each pass over the covariance.
    size = max(_GRADIENT_CELLS // sums.gradients[:, 0].size, 1)
    for start in range(0, len(planner.effects), size):
        run = slice(start, start + size)
        gradient = np.vstack([_gradient(fitted, planner, sums, e) for e in planner.effects[run]])
        gradient, of_levels = np.split(gradient, [len(root)], axis=1)
        errors, reach = errors_of(gradient, of_levels), np.abs(gradient[:, thin])
        std_error[run].flat[:] = errors
        is_thin[run].flat[:] = reach.any(axis=1) & (reach @ thin_errors >= _THIN_SHARE * errors)
        if (own := degrees_of_freedom(fitted, gradient)) is not None:
            df[run].flat[:] = own
        if estimates.unseen is not None and of_levels.size:
            is_withheld = is_unseen(errors, gradient @ estimates.unseen)
            std_error[run].flat[is_withheld] = np.nan
    if count := int(np.isnan(std_error).sum()):
        warn(
            f"There is no interval for {counted(count, 'estimate')}. {why_unseen(fitted)}",
            StandardErrorWarning,
        )
    if (is_held := _rest_on_bounds(fitted, planner, sums)).any():
        names = [effect.label[0] for effect in compress(planner.effects, is_held)]
        warn(
            f"There is no interval for {listed(names)}, since a coefficient of each is at a bound.",
            StandardErrorWarning,
        )
        std_error[is_held] = np.nan
    return [std_error, np.where(np.isnan(std_error), np.nan, df), is_thin]


def _rest_on_bounds(fitted: Fitted, planner: Planner, sums: EffectSums) -> Array:
    """A mask of the effects that depend on a held coefficient of their own column."""
    found, schema = np.zeros(len(planner.effects), dtype=bool), fitted.schema
    for k, effect in enumerate(planner.effects):
        if fitted.estimates.held is not None and effect.column is not None:
            own = _terms_using(schema, effect.column)
            held = own[fitted.estimates.held[own]]
            found[k] = _gradient(fitted, planner, sums, effect)[:, held].any()
    return found


def _terms_using(schema: Schema, column: str) -> Array:
    """The column may be an offset's, which has no term, or a variable such as ``x > 0``."""
    if not isinstance(schema, FormulaSchema):
        return schema.terms_of(column) if column in schema.features else np.empty(0, np.intp)
    users = {n for n, v in schema.plan.variables.items() if column in (n, *columns_of(v.inputs))}
    groups = (":".join(term) for term in schema.plan.terms if users.intersection(term))
    return np.concatenate([np.empty(0, np.intp), *map(schema.terms_of, groups)])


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
            f"({terms(fitted.estimates.separated) or 'absorbed effects'}) predict perfectly. The "
            "errors take those predictions to be certain, and are too small if such rows are many.",
            SeparationWarning,
        )
    if len(thin):
        warn(
            f"The intervals for {rows(thin)} are too narrow, because terms that they depend on "
            f"({terms(thin_coefficients(fitted))}) rest on too few rows or clusters. The summary "
            "has the remedy.",
            StandardErrorWarning,
        )
