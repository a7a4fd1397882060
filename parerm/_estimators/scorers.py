"""scikit-learn's scorers, applied to a classifier's held-out predictions."""

from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer

from parerm._inference.prediction import likeliest
from parerm._shard.held_out import HeldOut
from parerm._typing import Array

# These add across shards. Any other scorer needs the predictions in one place.
SUMMED = (None, "accuracy", "neg_log_loss")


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
