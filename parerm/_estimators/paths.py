"""The steps of a regularisation path, and of choosing alpha by cross-validation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning

from parerm._checks import number, whole_number
from parerm._data.clusterings import with_each_clustering
from parerm._data.inputs import open_input
from parerm._data.source import Source
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._estimators.fitting import Call, Prepared, fit_prepared, open_source, prepare
from parerm._estimators.refusals import check_clusterings
from parerm._estimators.settings import Settings
from parerm._inference.fitted import Fitted, Selection
from parerm._shard.folds import FewClusters, Folds
from parerm._solvers.path import Path, alpha_grid, solve_path, with_alpha
from parerm._solvers.problem import Goal
from parerm._solvers.route import choose_route
from parerm._typing import Array
from parerm._warnings import warn


def checked_alphas(alphas: Any) -> int | Array:
    """A number of alphas to choose, or the alphas themselves, falling."""
    if isinstance(alphas, Integral):
        return whole_number("alphas", alphas, 2)
    if isinstance(alphas, str) or np.ndim(alphas) != 1 or not len(alphas):
        raise TypeError(f"alphas must be a count, or a list of strengths, but it is {alphas!r}.")
    return np.unique([number("Each of alphas", alpha, above=0.0) for alpha in alphas])[::-1]


def with_folds(settings: Settings, call: Call, cv: Any) -> tuple[Call, int]:
    """The call, with each row's fold if ``cv`` gives the splits, and the number of folds."""
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        return call, whole_number("cv", cv, 2)
    if hasattr(cv, "split"):
        if open_input(call.X).is_lazy:
            raise TypeError("With lazy input, cv must be a number of folds, not a splitter.")
        table = cast(Any, call.X)
        ways = with_each_clustering(open_input(table), call.arguments)
        check_clusterings(settings, ways)
        given = (call.arguments["y"], ways["clusters"])
        y, groups = (table[column] if isinstance(column, str) else column for column in given)
        if y is None and settings.formula is not None:
            y = _formula_target(open_source(settings, call)[0])
        cv = cv.split(table, y) if groups is None else cv.split(table, y, groups)
    splits: list[Any] = [(np.asarray(train), np.asarray(test)) for train, test in cv]
    held_out = np.concatenate([test for _, test in splits] or [[]])
    everything = np.arange(len(held_out))
    parts = [held_out, *(np.concatenate(split) for split in splits)]
    if len(splits) < 2 or not all(np.array_equal(np.sort(part), everything) for part in parts):
        raise ValueError(
            "cv must hold out every row exactly once, and train on all the others, as KFold does."
        )
    folds = np.empty(len(held_out))
    folds[held_out] = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
    return replace(call, arguments={**call.arguments, "folds": folds}), len(splits)


def _formula_target(source: Source) -> Array:
    """The target's values, for a splitter that stratifies. Missing labels form a stratum."""
    assert source.roles.formula is not None
    response = source.roles.formula.response
    names = [source.roles.named["y"]] if response is None else list(response.columns)
    (frame,) = source.table.stream(names, is_paired=False).pieces
    frame = frame.rename(columns=str)
    expression = None if response is None else response.expression
    values = frame[names[0]] if expression is None else expression.evaluate(frame)
    is_labels = source.roles.target_is_labels or values.dtype.kind == "b"
    return np.asarray(pd.factorize(values, sort=True)[0] if is_labels else values)


def coefficient_path(settings: Settings, call: Call, alphas: int | Array) -> pd.DataFrame:
    if settings.method != "refine":
        raise ValueError(f'A path is solved by method="refine" only, not "{settings.method}".')
    if settings.cov_type not in ("auto", None):
        raise ValueError(
            f'A path has no standard errors, so cov_type="{settings.cov_type}" would have no '
            'effect. Leave it at "auto", and fit at one alpha for the errors.'
        )
    if settings.use_t is True:
        raise ValueError("A path has no intervals, so use_t would have no effect. Leave it out.")
    with single_blas_thread(), metered(settings.progress) as meter:
        prepared = prepare(settings, call, meter)
        grid, path = solved_path(settings, prepared, alphas, None)
    schema, model = prepared.dataset.schema, prepared.problem.objective.model
    coef = model.uncentred(path.thetas[:, 0].T).reshape(schema.n_terms, model.n_outputs, -1)
    labels: pd.Index[Any] = pd.Index(schema.terms, name="term")
    if model.n_outputs > 1:
        is_free = prepared.problem.objective.factors == 0
        coef[is_free] -= coef[is_free].mean(axis=1, keepdims=True)
        labels = pd.MultiIndex.from_product([schema.classes or (), labels], names=["class", "term"])
    rows = coef.transpose(2, 1, 0).reshape(len(grid), -1)
    table = pd.DataFrame(rows, index=pd.Index(grid, name="alpha"), columns=labels)
    is_shown = np.tile(np.arange(schema.n_terms) >= (not settings.fit_intercept), model.n_outputs)
    return table.loc[:, is_shown]


def fit_cross_validated(
    settings: Settings, call: Call, alphas: int | Array, n_folds: int
) -> tuple[Fitted, int]:
    with single_blas_thread(), metered(settings.progress) as meter:
        prepared = prepare(settings, call, meter)
        folds = folds_of(settings, prepared, n_folds)
        grid, path = solved_path(settings, prepared, alphas, folds)
        selection = Selection(grid, path.held_out, path.fold_shares)
        alpha = float(grid[np.nanargmin(selection.mean_loss)])
        chosen = at_strength(prepared, alpha, settings.strength.l1_ratio)
        fitted, n_iter = fit_prepared(settings, chosen)
    return replace(fitted, selection=selection), n_iter


def folds_of(settings: Settings, prepared: Prepared, count: int) -> Folds:
    if not prepared.source.has("clusters"):
        return Folds(count, settings.seed)
    return Folds(count, settings.seed, prepared.problem.engine.total("folds", FewClusters.of).all)


def at_strength(prepared: Prepared, alpha: float, l1_ratio: float) -> Prepared:
    objective = with_alpha(prepared.problem.objective, alpha, l1_ratio)
    return replace(prepared, problem=replace(prepared.problem, objective=objective), alpha=alpha)


def solved_path(
    settings: Settings, prepared: Prepared, alphas: int | Array, folds: Folds | None
) -> tuple[Array, Path]:
    problem, l1_ratio = prepared.problem, settings.strength.l1_ratio
    grid = alpha_grid(problem, l1_ratio, alphas) if isinstance(alphas, int) else alphas
    goal = Goal(tol=settings.tol, max_iter=settings.max_iter, is_quiet=True)
    route, on_sum = choose_route(problem, "path"), settings.strength.on_sum
    path = solve_path(problem, route, goal, grid, l1_ratio, folds, on_sum=on_sum)
    if not path.converged.all():
        missed = grid[~path.converged]
        warn(
            f"The fits at {len(missed)} of {len(grid)} alphas, from {missed.max():.3g} to "
            f"{missed.min():.3g}, did not reach tol={settings.tol:g}. Raise max_iter (--max-iter), "
            + ("or give smaller Cs." if on_sum else "or give larger alphas."),
            ConvergenceWarning,
        )
    return grid, path
