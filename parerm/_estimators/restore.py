"""An estimator from its model file."""

import os
from typing import Any

from parerm._estimators.glm import GLM, GLMCV
from parerm._estimators.logistic import LogisticRegression, LogisticRegressionCV
from parerm._estimators.regressors import LinearRegression, Ridge
from parerm._storage import records
from parerm._storage.file import opened
from parerm._storage.records import DamageError, require
from parerm._text import listed
from parerm.losses import Loss

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (GLM, GLMCV, LinearRegression, LogisticRegression, LogisticRegressionCV, Ridge)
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
        Fitted, of the class that was saved, and with the same predictions to the last bit.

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
    with opened(path, family) as (saved, fitted):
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
