"""``model_table``."""

from collections.abc import Iterable, Mapping
from typing import Any

from parerm._checks import choice
from parerm._estimators.base import ShardedEstimator
from parerm._inference.markup import WRITERS
from parerm._inference.side_by_side import compared


def model_table(
    models: Any, *, format: str = "text", level: float = 0.95, exponentiate: bool = False
) -> str:
    """Several fitted models side by side. Names stay text in every format.

    Parameters
    ----------
    models : list of estimators, or dict of name to estimator
    format : {"text", "markdown", "latex", "html"}
    level : float
        The coverage of the intervals, which are shown with ``exponentiate``.
    exponentiate : bool
        Give odds or rate ratios, with intervals in place of standard errors.

    Examples
    --------
    >>> from parerm import LinearRegression, Ridge
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]] * 5, [1.0, 3.5, 4.5, 7.0] * 5
    >>> models = {"plain": LinearRegression().fit(X, y), "ridge": Ridge(25.0).fit(X, y)}
    >>> print(model_table(models).splitlines()[4].split())
    ['x0', '1.9000***', '0.95000***']
    """
    write = WRITERS[choice("format", format, tuple(WRITERS))]
    if not isinstance(models, Mapping):
        each = models if isinstance(models, Iterable) and not isinstance(models, str) else [models]
        models = {f"({k})": model for k, model in enumerate(each, start=1)}
    if not models:
        raise ValueError("model_table needs at least one model.")
    for model in models.values():
        if not isinstance(model, ShardedEstimator):
            raise TypeError(
                f"model_table takes fitted parerm estimators, not {type(model).__name__}. Open a "
                "saved model with parerm.load."
            )
    fitted = {str(name): model._as_fitted for name, model in models.items()}
    if len(fitted) < len(models):
        raise ValueError("Two models have the same name.")
    return write(compared(fitted, level, choice("exponentiate", exponentiate, (True, False))))
