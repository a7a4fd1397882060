"""The steps of choosing a classifier's C and share of L1 by cross-validation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import BaseCrossValidator, StratifiedKFold

from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._estimators.class_weights import choose_weighting
from parerm._estimators.fitting import Call, Prepared, fit_prepared, prepare
from parerm._estimators.paths import at_strength, folds_of, solved_path
from parerm._estimators.scorers import SUMMED, fold_scores
from parerm._estimators.settings import Settings
from parerm._inference.fitted import Fitted, Search
from parerm._shard.folds import Folds
from parerm._shard.held_out import held_out
from parerm._typing import Array

# Of held-out predictions, for a scorer that does not add. Beyond it, rows are sampled.
_MOST_PREDICTIONS = 20_000_000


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
