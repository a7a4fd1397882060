"""Regularisation paths, and the choice of a penalty by cross-validation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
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
from parerm._data.extent import Histogram
from parerm._data.inputs import Located, open_input
from parerm._data.periods import ForwardSplit
from parerm._data.source import Source
from parerm._fitting.modelling import choose_weighting
from parerm._fitting.opening import Call, open_source
from parerm._fitting.preparing import Prepared
from parerm._fitting.refusals import check_features_agree, given_roles
from parerm._fitting.settings import Settings
from parerm._fitting.solving import solve
from parerm._fitting.steps import fit_prepared, running
from parerm._results.fitted import Fitted, Search, Selection, likeliest
from parerm._shard.folds import FewClusters, Folds, HeldOut, held_out
from parerm._shard.rows import Shard
from parerm._solvers.path import Path, alpha_grid, solve_path, with_alpha
from parerm._solvers.problem import Goal
from parerm._solvers.route import choose_route
from parerm._text import counted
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


@dataclass(frozen=True)
class Splits:
    """What ``cv`` asks for. ``uses`` is as in ``Folds``."""

    count: int
    uses: tuple[Array, Array] | None = None
    forward: ForwardSplit | None = None

    def folds(self, prepared: Prepared, seed: int) -> Folds:
        folds, engine = Folds(self.count, seed, uses=self.uses), prepared.problem.engine
        if self.forward is not None:
            return replace(folds, starts=self.forward._starts(engine.total("folds", _times)))
        if prepared.source.has("clusters") and not prepared.source.has("folds"):
            return replace(folds, clusters=engine.total("folds", FewClusters.of).all)
        return folds


def _times(shard: Shard) -> Histogram:
    assert shard.folds is not None
    return Histogram.of(shard.folds, None)


def with_folds(settings: Settings, call: Call, cv: Any) -> tuple[Call, Splits]:
    """The call, with each row's part or time if ``cv`` gives the splits."""
    if isinstance(cv, ForwardSplit):
        periods, folds = np.arange(cv.n_splits + 1)[:, None], np.arange(cv.n_splits)
        splits = Splits(cv.n_splits, (periods <= folds, periods == folds + 1), cv)
        return replace(call, arguments={**call.arguments, "folds": cv.column}), splits
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        return call, Splits(whole_number("cv", cv, 2))
    opened, table = open_input(call.X), cast(Any, call.X)
    n_rows = None
    if not (opened.is_query or opened.is_lazy):
        n_rows = _count_rows(table)
    if hasattr(cv, "split"):
        if n_rows is None:
            raise TypeError(
                "With lazy input, cv must be a number of folds or a parerm.ForwardSplit, not a "
                "splitter that needs the rows in memory."
            )
        ways = with_each_clustering(opened, call.arguments)
        check_features_agree(settings, given_roles(ways))
        given = (call.arguments["y"], ways["clusters"])
        y, groups = (table[column] if isinstance(column, str) else column for column in given)
        if y is None and settings.formula is not None:
            y = _formula_target(open_source(settings, call)[0])
        cv = _split(cv, table, y, groups)
    parts, splits = _parts([(_positions(train), _positions(test)) for train, test in cv], n_rows)
    return replace(call, arguments={**call.arguments, "folds": parts}), splits


def _count_rows(table: Any) -> int:
    if hasattr(table, "shape"):
        return int(table.shape[0])
    return len(table if isinstance(table, Sized) else np.asarray(table))


def _split(splitter: Any, table: Any, y: Any, groups: Any) -> list[Any]:
    if groups is not None:
        with warnings.catch_warnings():  # they are the clusters too, and so not ignored
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            return list(splitter.split(table, y, groups))
    try:
        return list(splitter.split(table, y))
    except ValueError as error:
        if "groups" not in str(error):
            raise
        raise ValueError(f"{error} Pass the groups to fit as clusters=.") from None


def _positions(rows: Any) -> Array:
    rows = np.asarray(rows)
    if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "biu" or rows.min() < 0:
        raise ValueError("Each of cv's splits must have the positions of training and test rows.")
    return np.flatnonzero(rows) if rows.dtype == bool else np.asarray(rows, np.intp)


def _parts(pairs: list[tuple[Array, Array]], n_rows: int | None) -> tuple[Array, Splits]:
    """Rows that every split uses alike are one part."""
    if not pairs:
        raise ValueError("cv has no splits. A generator of them serves one fit only: pass a list.")
    needed = 1 + max(int(rows.max(initial=0)) for pair in pairs for rows in pair)
    if needed > (n_rows := needed if n_rows is None else n_rows):
        raise ValueError(f"cv has the position {needed - 1:,}, and X has {n_rows:,} rows.")
    parts = np.zeros(n_rows, np.intp)
    for rows in chain(*pairs):
        counts = np.bincount(rows, minlength=n_rows)
        parts = pd.factorize(parts * (counts.max() + 1) + counts)[0]
    first = np.unique(parts, return_index=True)[1]
    trained, tested = (
        np.column_stack([np.bincount(rows, minlength=n_rows)[first] for rows in side])
        for side in zip(*pairs, strict=True)
    )
    if (trained + tested == 1).all() and (tested.sum(axis=1) == 1).all():
        return tested.argmax(axis=1)[parts], Splits(len(pairs))
    dtype = np.min_scalar_type(max(trained.max(), tested.max()))
    return parts, Splits(len(pairs), (trained.astype(dtype), tested.astype(dtype)))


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
    with running(settings, call, alphas=alphas) as prepared:
        path = _solved_path(settings, prepared, alphas, None)
    schema, n_outputs = prepared.dataset.schema, prepared.problem.objective.model.n_outputs
    labels: pd.Index[Any] = pd.Index(schema.terms, name="term")
    if n_outputs > 1:
        labels = pd.MultiIndex.from_product([schema.classes or (), labels], names=["class", "term"])
    rows = _coefficients(prepared, path.thetas).reshape(len(path.alphas), -1)
    table = pd.DataFrame(rows, index=pd.Index(path.alphas, name="alpha"), columns=labels)
    has_intercept = settings.fit_intercept and not (settings.absorb or schema.is_ordered)
    return table.loc[:, np.tile(np.arange(schema.n_terms) >= (not has_intercept), n_outputs)]


def _coefficients(prepared: Prepared, thetas: Array) -> Array:
    """Of the user's columns, with the last axis split into class and term."""
    objective, q = prepared.problem.objective, prepared.problem.objective.model.n_outputs
    if prepared.trimmed is not None:
        thetas = prepared.trimmed.widened(thetas, objective.start)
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
    splits: Splits,
    score: Callable[[Prepared, Folds, list[Path]], Array],
) -> _Validated:
    """``strengths`` are in any order and on the settings' scale, or are a number to choose."""
    variants = [
        replace(settings, strength=replace(settings.strength, l1_ratio=float(ratio)))
        for ratio in l1_ratios
    ]
    ratios = [variant.strength.l1_ratio for variant in variants]
    with running(settings, call, alphas=strengths, l1_ratios=ratios, cv=splits.count) as prepared:
        problem, folds = prepared.problem, splits.folds(prepared, settings.seed)
        if settings.strength.on_sum and not isinstance(strengths, int):
            strengths = strengths / problem.objective.model.total_weight
        paths = [_solved_path(variant, prepared, strengths, folds) for variant in variants]
        scores = score(prepared, folds, paths)
        # Among equals scikit-learn takes the first strength, and then the first share.
        best, k = divmod(int(np.nanargmax(scores.sum(axis=0).T)), len(paths))
        chosen = _at_strength(prepared, float(paths[k].alphas[best]), variants[k].strength.l1_ratio)
        return _Validated(*fit_prepared(variants[k], chosen), prepared, paths, scores, best)


def fit_cross_validated(
    settings: Settings, call: Call, alphas: int | Array, splits: Splits
) -> tuple[Fitted, int]:
    """At the alpha with the least held-out loss."""

    def score(_: Prepared, __: Folds, paths: list[Path]) -> Array:
        return np.stack([-(path.held_out * path.fold_shares).T for path in paths], axis=1)

    found = _cross_validate(settings, call, alphas, [settings.strength.l1_ratio], splits, score)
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
        path = solve_path(
            prepared.to_solve,
            route,
            goal,
            -falling,
            l1_ratio,
            folds,
            on_sum=on_sum,
            checkpoint=prepared.checkpoint,
        )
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
        if len(codes) < self.n_splits:
            raise ValueError(
                f"cv={self.n_splits} needs a row for each fold, and y has "
                f"{counted(len(codes), 'sample')}."
            )
        if np.unique(codes, return_counts=True)[1].max() < self.n_splits:
            folds = np.arange(len(codes)) % self.n_splits
            return [
                (np.flatnonzero(folds != k), np.flatnonzero(folds == k))
                for k in range(self.n_splits)
            ]
        return StratifiedKFold(self.n_splits).split(codes, codes)


def search(
    settings: Settings, call: Call, candidates: Candidates, splits: Splits
) -> tuple[Fitted, int, Array]:
    """The refitted model, its updates, and coefficients by fold, share of L1, C, class and term."""
    score = partial(_scores, settings, candidates.scoring)
    found = _cross_validate(
        settings, call, 1.0 / candidates.Cs, candidates.l1_ratios, splits, score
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
    dataset, problem, thetas = prepared.dataset, prepared.to_solve, _by_fold(paths)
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
