"""Estimators from a model's file, or from sites' shares."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import Any

from parerm._estimators.glm import (
    GLM,
    GLMCV,
    ElasticNet,
    Lasso,
    LinearRegression,
    QuantileRegressor,
    Ridge,
)
from parerm._estimators.logistic import LogisticRegression, LogisticRegressionCV
from parerm._estimators.many_models import ManyModels
from parerm._estimators.several_targets import SeveralModels
from parerm._estimators.support_vectors import LinearSVC
from parerm._fitting.refusals import check_features_agree
from parerm._many.members import Attempt
from parerm._many.naming import Keys
from parerm._pooling.combining import Site, combined
from parerm._pooling.site_sums import Share
from parerm._results.fitted import Fitted
from parerm._storage import records
from parerm._storage.file import SavedModel, SavedModels, only_model, opened_any, opened_share
from parerm._storage.records import DamageError, require
from parerm._text import listed, printable
from parerm.losses import Loss

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        GLM,
        GLMCV,
        ElasticNet,
        Lasso,
        LinearRegression,
        LinearSVC,
        LogisticRegression,
        LogisticRegressionCV,
        QuantileRegressor,
        Ridge,
    )
}


def load(path: str | os.PathLike[str], family: Loss | None = None) -> Any:
    """Open a model that ``save`` or ``parerm fit --output`` wrote. No code in it is ever run.

    Parameters
    ----------
    path : str or path
    family : parerm.losses.Loss, optional
        The loss, if the model was fitted with one of your own. The file has only its name.

    Returns
    -------
    estimator
        Fitted, of the class that was saved, and with the same predictions to the last bit. The
        models of ``fit_many`` come back as the same mapping.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from parerm import Ridge
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]] * 5, [1.0, 3.5, 4.5, 7.0] * 5
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.json")
    ...     Ridge(alpha=25.0).fit(X, y).save(path)
    ...     load(path).coef_.round(2)
    array([0.95])
    """
    if family is not None and not isinstance(family, Loss):
        raise TypeError(f"family must be an instance of your own Loss, not {family!r}.")
    with opened_any(path, family) as saved:
        return _fitted(*saved) if isinstance(saved, SavedModel) else _several(saved)


def _several(saved: SavedModels) -> Any:
    models = {place: _fitted(*own) for place, own in sorted(saved.models.items())}
    if saved.is_joint:
        first = copy.copy(models[0, 0])
        require(isinstance(first, SeveralModels), "estimator.class", "one of several models")
        return first._set_each(saved.targets, list(models.values()))
    found: Any = {place: Attempt(failure=reason) for place, reason in saved.failures.items()}
    found |= {place: Attempt(model) for place, model in models.items()}
    return ManyModels(Keys(saved.targets, saved.by, saved.labels), found, None)


def load_one(path: str | os.PathLike[str], *, or_classes: bool = False) -> Any:
    """For what cannot be done with many models. ``or_classes`` allows one for each class."""
    with opened_any(path, None) as saved:
        model = _several(saved) if or_classes and isinstance(saved, SavedModels) else None
        return model if isinstance(model, LinearSVC) else _fitted(*only_model(saved))


def _fitted(saved: records.Estimator, fitted: Fitted) -> Any:
    estimator, name = restored(saved), saved.class_name
    chose = (fitted.selection is not None, fitted.search is not None)
    is_fitted_by = chose == (name == "GLMCV", name == "LogisticRegressionCV")
    require(is_fitted_by, "estimator.class", "the one that was fitted")
    return estimator._set_fitted(fitted, saved.n_iter)


def restored(saved: records.Estimator) -> Any:
    """The estimator of a file, not yet fitted."""
    name = saved.class_name
    require(name in _CLASSES, "estimator.class", f"one of {listed(_CLASSES)}")
    try:
        return _CLASSES[name]._from_parameters(saved.parameters)
    except (TypeError, ValueError) as error:
        raise DamageError(f"estimator.parameters must be valid for {name} ({error})") from None


def combine(shares: Iterable[Any], *, family: Loss | None = None) -> Any:
    """Make one model of the shares that several sites have made with ``estimator.share``.

    Shares at the sites' own fits give a first model, whose distance from the pooled fit is not
    known. Until ``report_.converged``, have every site share again ``at`` the last model, and
    combine those. Least squares has its exact coefficients after the first round, but where the
    sites differ, its errors are missing until the second.

    Parameters
    ----------
    shares : list of shares, or of the paths that they were saved to
        One from each site, all of one model and one round.
    family : parerm.losses.Loss, optional
        The loss, if it is your own and the shares are files. They have only its name.

    Returns
    -------
    estimator
        Fitted, of the class and with the parameters that made the first share.

    Examples
    --------
    >>> from parerm import LinearRegression, combine
    >>> north = [[0.0], [1.0], [2.0]] * 9, [1.0, 3.5, 5.0] * 9
    >>> south = [[1.0], [2.0], [3.0]] * 9, [2.5, 5.0, 7.0] * 9
    >>> shares = [LinearRegression(cov_type="model").share(*rows) for rows in (north, south)]
    >>> combine(shares).coef_.round(2)
    array([2.])
    """
    if isinstance(shares, str | os.PathLike | Share):
        shares = [shares]
    named = [_opened(share, k, family) for k, share in enumerate(shares)]
    if not named:
        raise ValueError("There are no shares to combine.")
    estimators = [_estimator_of(name, share) for name, share in named]
    sites = [
        Site(name, share._estimator.class_name, estimator._settings(), share._sums)
        for (name, share), estimator in zip(named, estimators, strict=True)
    ]
    fitted = combined(sites)
    return estimators[0]._set_fitted(fitted, fitted.report.rounds)


def _estimator_of(name: str, share: Share) -> Any:
    try:
        estimator = restored(share._estimator)
        check_features_agree(estimator._settings(), task="share")
    except ValueError as error:
        raise ValueError(f"{name}: the share is damaged: {str(error).rstrip('.')}.") from None
    return estimator


def _opened(share: Any, position: int, family: Loss | None) -> tuple[str, Share]:
    if isinstance(share, Share):
        return f"share {position + 1}", share
    if not isinstance(share, str | os.PathLike):
        raise TypeError(
            f"Give what estimator.share returns, or its file's path, not a {type(share).__name__}."
        )
    return printable(share), Share(*opened_share(share, family))
