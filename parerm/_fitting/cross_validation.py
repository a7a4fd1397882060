"""Regularisation paths, and the choice of a penalty by cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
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
from parerm._data.clusters import with_each_clustering
from parerm._data.inputs import Located, open_input
from parerm._data.source import Source
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.modelling import choose_weighting
from parerm._fitting.opening import Call, open_source
from parerm._fitting.preparing import Prepared, prepare
from parerm._fitting.refusals import check_features_agree, given_roles
from parerm._fitting.settings import Settings
from parerm._fitting.solving import solve
from parerm._fitting.steps import fit_prepared
from parerm._results.fitted import Fitted, Search, Selection, likeliest
from parerm._shard.folds import FewClusters, Folds, HeldOut, held_out
from parerm._solvers.path import Path, alpha_grid, solve_path, with_alpha
from parerm._solvers.problem import Goal
from parerm._solvers.route import choose_route
from parerm._typing import Array
from parerm._warnings import warn
from parerm.losses._counts import is_to_estimate

# These add across shards. Any other scorer needs the predictions in one place.
SUMMED = (None, "accuracy", "neg_log_loss")
# Of held-out predictions, for a scorer that does not add. Beyond it, rows are sampled.
_MOST_PREDICTIONS = 20_000_000
# An L1 penalty this strong holds every penalised term at 0.
_HUGE_ALPHA = 1e150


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
        if (opened := open_input(call.X)).is_query or opened.is_lazy:
            raise TypeError("With lazy input, cv must be a number of folds, not a splitter.")
        table = cast(Any, call.X)
        ways = with_each_clustering(open_input(table), call.arguments)
        check_features_agree(settings, given_roles(ways))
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
    frame = (frame.rows if isinstance(frame, Located) else frame).rename(columns=str)
    expression = None if response is None else response.expression
    values = frame[names[0]] if expression is None else expression.evaluate(frame)
    is_labels = source.roles.target_is_labels or values.dtype.kind == "b"
    return np.asarray(pd.factorize(values, sort=True)[0] if is_labels else values)


def coefficient_path(settings: Settings, call: Call, alphas: int | Array) -> pd.DataFrame:
    with single_blas_thread(), metered(settings.progress) as meter:
        prepared = prepare(settings, call, meter)
        path = _solved_path(settings, prepared, alphas, None)
    schema, n_outputs = prepared.dataset.schema, prepared.problem.objective.model.n_outputs
    labels: pd.Index[Any] = pd.Index(schema.terms, name="term")
    if n_outputs > 1:
        labels = pd.MultiIndex.from_product([schema.classes or (), labels], names=["class", "term"])
    rows = _coefficients(prepared, path.thetas).reshape(len(path.alphas), -1)
    table = pd.DataFrame(rows, index=pd.Index(path.alphas, name="alpha"), columns=labels)
    has_intercept = settings.fit_intercept and not settings.absorb
    return table.loc[:, np.tile(np.arange(schema.n_terms) >= (not has_intercept), n_outputs)]


def _coefficients(prepared: Prepared, thetas: Array) -> Array:
    """Of the user's columns, with the last axis split into class and term."""
    objective, q = prepared.problem.objective, prepared.problem.objective.model.n_outputs
    coef = objective.model.uncentred(thetas.reshape(-1, thetas.shape[-1]).T).T
    coef = coef.reshape(*thetas.shape[:-1], -1, q).swapaxes(-1, -2)
    if q > 1:
        is_free = objective.factors == 0
        coef[..., is_free] -= coef[..., is_free].mean(axis=-2, keepdims=True)
    return coef


@dataclass(frozen=True)
class _Validated:
    """The model that was chosen and refitted, and each share of L1's path.

    Attributes
    ----------
    scores : by fold, share of L1 and strength. Higher is better.
    best : the position of the chosen strength
    """

    fitted: Fitted
    n_iter: int
    prepared: Prepared
    paths: list[Path]
    scores: Array
    best: int


def _cross_validate(
    settings: Settings,
    call: Call,
    strengths: int | Array,
    l1_ratios: Iterable[float],
    n_folds: int,
    score: Callable[[Prepared, Folds, list[Path]], Array],
) -> _Validated:
    """``strengths`` are in any order and on the settings' scale, or are a number to choose."""
    variants = [
        replace(settings, strength=replace(settings.strength, l1_ratio=float(ratio)))
        for ratio in l1_ratios
    ]
    with single_blas_thread(), metered(settings.progress) as meter:
        prepared, folds = prepare(settings, call, meter), Folds(n_folds, settings.seed)
        problem = prepared.problem
        if prepared.source.has("clusters"):
            folds = replace(folds, clusters=problem.engine.total("folds", FewClusters.of).all)
        if settings.strength.on_sum and not isinstance(strengths, int):
            strengths = strengths / problem.objective.model.total_weight
        paths = [_solved_path(variant, prepared, strengths, folds) for variant in variants]
        scores = score(prepared, folds, paths)
        # Among equals scikit-learn takes the first strength, and then the first share.
        best, k = divmod(int(np.nanargmax(scores.sum(axis=0).T)), len(paths))
        chosen = _at_strength(prepared, float(paths[k].alphas[best]), variants[k].strength.l1_ratio)
        return _Validated(*fit_prepared(variants[k], chosen), prepared, paths, scores, best)


def fit_cross_validated(
    settings: Settings, call: Call, alphas: int | Array, n_folds: int
) -> tuple[Fitted, int]:
    """At the alpha with the least held-out loss."""

    def score(_: Prepared, __: Folds, paths: list[Path]) -> Array:
        return np.stack([-(path.held_out * path.fold_shares).T for path in paths], axis=1)

    found = _cross_validate(settings, call, alphas, [settings.strength.l1_ratio], n_folds, score)
    (path,) = found.paths
    selection = Selection(path.alphas, path.held_out, path.fold_shares)
    return replace(found.fitted, selection=selection), found.n_iter


def _at_strength(prepared: Prepared, alpha: float, l1_ratio: float) -> Prepared:
    objective = with_alpha(prepared.problem.objective, alpha, l1_ratio)
    return replace(prepared, problem=replace(prepared.problem, objective=objective), alpha=alpha)


def _one_by_one(settings: Settings, prepared: Prepared, alphas: int | Array) -> Path:
    """For fits that cannot share sweeps, since each has its own effects or dispersion."""
    l1_ratio, last, ends = settings.strength.l1_ratio, None, []
    if isinstance(alphas, int):
        problem, gradient = prepared.problem, None
        if l1_ratio:
            last = solve(settings, _at_strength(prepared, _HUGE_ALPHA, 1.0), is_quiet=True)
            problem, gradient = prepared.at(last).problem, last.gradient
            ends.append((last.theta, last.converged))
        alphas = alpha_grid(problem, l1_ratio, alphas, gradient)
    for alpha in alphas[len(ends) :]:
        if last is not None:
            prepared = replace(prepared, problem=prepared.problem.starting_from(last))
        last = solve(settings, _at_strength(prepared, alpha, l1_ratio), is_quiet=True)
        ends.append((last.theta, last.converged))
    thetas, converged = map(np.array, zip(*ends, strict=True))
    return Path(alphas, thetas[:, None], np.full((len(alphas), 1), np.nan), np.zeros(1), converged)


def _solved_path(
    settings: Settings, prepared: Prepared, alphas: int | Array, folds: Folds | None
) -> Path:
    problem, l1_ratio, on_sum = (
        prepared.problem,
        settings.strength.l1_ratio,
        settings.strength.on_sum,
    )
    if settings.absorb or is_to_estimate(settings.loss):
        assert folds is None
        path = _one_by_one(settings, prepared, alphas)
    else:
        grid = alpha_grid(problem, l1_ratio, alphas, None) if isinstance(alphas, int) else alphas
        falling, places = np.unique(-grid, return_inverse=True)
        goal = Goal(tol=settings.tol, max_iter=settings.max_iter, is_quiet=True)
        route = choose_route(problem, "path")
        path = solve_path(problem, route, goal, -falling, l1_ratio, folds, on_sum=on_sum)
        path = Path(
            grid,
            path.thetas[places],
            path.held_out[places],
            path.fold_shares,
            path.converged[places],
        )
    if not path.converged.all():
        missed = path.alphas[~path.converged]
        warn(
            f"The fits at {len(missed)} of {len(path.alphas)} alphas, from {missed.max():.3g} to "
            f"{missed.min():.3g}, did not reach tol={settings.tol:g}. Raise max_iter (--max-iter), "
            + ("or give smaller Cs." if on_sum else "or give larger alphas."),
            ConvergenceWarning,
        )
    return path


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
    if isinstance(scoring, str) and classes.dtype.kind not in "biuf":
        classes = np.argsort(np.argsort(classes))  # a named scorer takes 1 as the positive class
    scorer, model = get_scorer(scoring), _FromPredictor().fit(classes)

    def scored(eta: Array, codes: Array, weights: Array) -> list[float]:
        weighted = {} if np.allclose(weights, 1.0, 1e-12, 0.0) else {"sample_weight": weights}
        by_candidate = (eta if len(classes) > 2 else eta[..., 0]).swapaxes(0, 1)
        return [scorer(model, own, classes[codes], **weighted) for own in by_candidate]

    scores = np.full(sums.loss.shape, np.nan)
    for fold in {part.fold for part in sums.drawn}:
        parts = [(p.eta, p.target, p.weights) for p in sums.drawn if p.fold == fold]
        eta, target, weights = map(np.concatenate, zip(*parts, strict=True))
        codes = target.astype(np.intp)
        try:
            scores[fold] = scored(eta, codes, weights)
        except ValueError:
            absent = np.setdiff1d(np.arange(len(classes)), codes)
            if not len(absent):
                raise
            # Rows of weight 0 tell the scorer of the classes that this fold lacks.
            eta = np.concatenate([eta, np.zeros((len(absent), *eta.shape[1:]))])
            with suppress(ValueError):
                scores[fold] = scored(eta, np.append(codes, absent), np.append(weights, 0 * absent))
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
    score = partial(_scores, settings, candidates.scoring)
    found = _cross_validate(
        settings, call, 1.0 / candidates.Cs, candidates.l1_ratios, n_folds, score
    )
    record = Search(
        C=float(candidates.Cs[found.best]),
        Cs=candidates.Cs.tolist(),
        l1_ratios=candidates.l1_ratios.tolist(),
        scores=found.scores.tolist(),
    )
    coef = _coefficients(found.prepared, _by_fold(found.paths))
    return replace(found.fitted, search=record), found.n_iter, coef


def _by_fold(paths: list[Path]) -> Array:
    """The solutions by fold, share of L1 and strength."""
    return np.array([path.thetas for path in paths]).transpose(2, 0, 1, 3)


def _scores(
    settings: Settings, scoring: Any, prepared: Prepared, folds: Folds, paths: list[Path]
) -> Array:
    dataset, problem, thetas = prepared.dataset, prepared.problem, _by_fold(paths)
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
