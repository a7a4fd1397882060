"""Regularisation paths, and the choice of a penalty by cross-validation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import get_scorer
from sklearn.model_selection import BaseCrossValidator, StratifiedKFold

from parerm._checks import number, whole_number
from parerm._data.clusterings import with_each_clustering
from parerm._data.inputs import open_input
from parerm._data.source import Source
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.measuring import choose_weighting
from parerm._fitting.opening import Call, open_source
from parerm._fitting.preparing import Prepared, prepare
from parerm._fitting.refusals import check_clusterings
from parerm._fitting.settings import Settings
from parerm._fitting.steps import fit_prepared
from parerm._postfit.prediction import likeliest
from parerm._results.fitted import Fitted, Search, Selection
from parerm._shard.folds import FewClusters, Folds
from parerm._shard.held_out import HeldOut, held_out
from parerm._solvers.path import Path, alpha_grid, solve_path, with_alpha
from parerm._solvers.problem import Goal
from parerm._solvers.route import choose_route
from parerm._typing import Array
from parerm._warnings import warn

# These add across shards. Any other scorer needs the predictions in one place.
SUMMED = (None, "accuracy", "neg_log_loss")
# Of held-out predictions, for a scorer that does not add. Beyond it, rows are sampled.
_MOST_PREDICTIONS = 20_000_000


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


def checked_scoring(scoring: Any) -> Any:
    if not (scoring is None or isinstance(scoring, str) or _is_scorer(scoring)):
        raise TypeError(
            "scoring must be the name of a scorer or come from make_scorer. A function of your own "
            f"would need each fold's X, which stays in its shards. It is {scoring!r}."
        )
    get_scorer(scoring)
    return scoring


def _is_scorer(scoring: Any) -> bool:
    return callable(scoring) and type(scoring).__module__.startswith("sklearn.metrics")


def probabilities(eta: Array) -> Array:
    if eta.ndim == 2:
        return np.asarray(special.softmax(eta, axis=1))
    return np.asarray(special.expit(np.column_stack([-eta, eta])))


class _FromPredictor(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose X is the linear predictor. Scorers take its classes to be sorted."""

    def fit(self, classes: Array) -> Self:
        self._order = np.argsort(classes)
        self.classes_ = classes[self._order]
        return self

    def decision_function(self, eta: Array) -> Array:
        return eta[:, self._order] if eta.ndim == 2 else -eta if self._order[0] else eta

    def predict_proba(self, eta: Array) -> Array:
        return probabilities(self.decision_function(eta))

    def predict(self, eta: Array) -> Array:
        return np.asarray(self.classes_[likeliest(self.decision_function(eta))])


def fold_scores(sums: HeldOut, scoring: Any, classes: Array) -> Array:
    """By fold and candidate. Higher is better."""
    if scoring in SUMMED:
        totals = -sums.loss if scoring == "neg_log_loss" else sums.correct
        return np.asarray(totals / sums.weight[:, None])
    scorer, model = get_scorer(scoring), _FromPredictor().fit(classes)
    scores = np.full(sums.loss.shape, np.nan)
    for fold in {part.fold for part in sums.drawn}:
        parts = [(p.eta, p.target, p.weights) for p in sums.drawn if p.fold == fold]
        eta, target, weights = map(np.concatenate, zip(*parts, strict=True))
        weighted = {} if np.allclose(weights, 1.0, 1e-12, 0.0) else {"sample_weight": weights}
        labels = classes[target.astype(np.intp)]
        for k, own in enumerate(eta.swapaxes(0, 1)):
            scores[fold, k] = scorer(
                model, own if len(classes) > 2 else own[:, 0], labels, **weighted
            )
    return scores


@dataclass(frozen=True)
class Candidates:
    Cs: Array
    l1_ratios: Array
    scoring: Any


class Stratified(BaseCrossValidator):  # type: ignore[misc]
    """``StratifiedKFold`` for any labels, so that the fit itself reports their faults."""

    def __init__(self, n_splits: int) -> None:
        self.n_splits = n_splits

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        codes = pd.factorize(np.ravel(np.asarray(y)))[0]
        if not len(codes) or np.unique(codes, return_counts=True)[1].max() < self.n_splits:
            folds = np.arange(len(codes)) % self.n_splits
            return [
                (np.flatnonzero(folds != k), np.flatnonzero(folds == k))
                for k in range(self.n_splits)
            ]
        return StratifiedKFold(self.n_splits).split(codes, codes)


def search(
    settings: Settings, call: Call, candidates: Candidates, n_folds: int
) -> tuple[Fitted, int, Array]:
    """The refitted model, its updates, and coefficients by fold, share of L1, C, class and term."""
    with single_blas_thread(), metered(settings.progress) as meter:
        prepared = prepare(settings, call, meter)
        folds, model = folds_of(settings, prepared, n_folds), prepared.problem.objective.model
        alphas = 1.0 / (candidates.Cs * model.total_weight)
        falling, places = np.unique(-alphas, return_inverse=True)
        paths = [
            solved_path(_with_ratio(settings, ratio), prepared, -falling, folds)[1].thetas[places]
            for ratio in candidates.l1_ratios
        ]
        thetas = np.array(paths).transpose(2, 0, 1, 3)
        scores = _scores(settings, prepared, thetas, folds, candidates.scoring)
        # Among equals scikit-learn takes the first C, and then the first share.
        by_c = scores.sum(axis=0).T
        best_c, best_ratio = np.unravel_index(by_c.argmax(), by_c.shape)
        settings = _with_ratio(settings, float(candidates.l1_ratios[best_ratio]))
        chosen = at_strength(prepared, float(alphas[best_c]), settings.strength.l1_ratio)
        fitted, n_iter = fit_prepared(settings, chosen)
    coef = model.uncentred(thetas.reshape(-1, thetas.shape[-1]).T)
    coef = coef.reshape(-1, model.n_outputs, *thetas.shape[:3]).transpose(2, 3, 4, 1, 0)
    if model.n_outputs > 1:
        coef[..., ~fitted.is_penalised] -= coef[..., ~fitted.is_penalised].mean(3, keepdims=True)
    found = Search(
        C=float(candidates.Cs[best_c]),
        Cs=candidates.Cs.tolist(),
        l1_ratios=candidates.l1_ratios.tolist(),
        scores=scores.tolist(),
    )
    return replace(fitted, search=found), n_iter, coef


def _with_ratio(settings: Settings, l1_ratio: float) -> Settings:
    return replace(settings, strength=replace(settings.strength, l1_ratio=float(l1_ratio)))


def _scores(
    settings: Settings, prepared: Prepared, thetas: Array, folds: Folds, scoring: Any
) -> Array:
    dataset, problem = prepared.dataset, prepared.problem
    weighting = choose_weighting(settings, dataset.engine, dataset.schema)
    by_fold = thetas.reshape(folds.count, -1, thetas.shape[-1])
    n_predictions = problem.n_rows * by_fold.shape[1] * problem.objective.model.n_outputs
    chance = 0.0 if scoring in SUMMED else _MOST_PREDICTIONS / n_predictions
    by_class = None if weighting is None else weighting.by_class
    sums = problem.total("scoring", held_out, by_fold, folds, by_class, chance)
    scores = fold_scores(sums, scoring, np.array(dataset.schema.classes))
    if not np.isfinite(scores).all():
        raise ValueError(
            f"scoring={scoring!r} has no value on some fold, which may lack a class. Lower cv, or "
            'use scoring="neg_log_loss".'
        )
    return scores.reshape(thetas.shape[:3])
