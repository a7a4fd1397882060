"""The fits that a study is asked to run, checked before any work."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from sklearn.base import clone

from parerm._estimators.base import ShardedEstimator
from parerm._estimators.fitting import Call
from parerm._estimators.settings import METHODS, Settings, whole_number
from parerm._text import counted

# So tight that the pooled fit's own error shows in no figure of a study.
_POOLED_TOL = 1e-7
_POOLED_MAX_ITER = 1000


@dataclass(frozen=True)
class Plan:
    """Attributes
    ----------
    base : the estimator's settings, with the method that suits every model
    runs : those for each method and K, by method and then by K
    """

    base: Settings
    runs: tuple[Settings, ...]

    @classmethod
    def checked(
        cls,
        estimator: Any,
        methods: Any,
        n_shards: Any,
        usual_shards: Sequence[int],
        **overrides: Any,
    ) -> Plan:
        """``methods=None`` means all. ``overrides`` that are not None replace parameters."""
        if not isinstance(estimator, ShardedEstimator):
            raise TypeError(
                'estimator must be one of parerm\'s, such as GLM("binomial"), but it is '
                f"{estimator!r}."
            )
        given = {name: value for name, value in overrides.items() if value is not None}
        own = clone(estimator).set_params(**given)
        own_settings = own._settings()
        if n_shards is None:
            n_shards = own_settings.n_shards or usual_shards
        counts = sorted({whole_number("n_shards", k, 1) for k in _several("n_shards", n_shards)})
        # One seed for all runs, even where the estimator would draw a new one for each.
        own.set_params(random_state=own_settings.seed)
        by_method = []
        for method in METHODS if methods is None else _several("methods", methods):
            # A method that cannot fit this model is an error only if it was asked for.
            with suppress(ValueError) if methods is None else nullcontext():
                by_method.append(own.set_params(method=method)._settings())
        distinct = {settings.method: settings for settings in by_method}.values()
        runs = tuple(replace(settings, n_shards=k) for settings in distinct for k in counts)
        return cls(replace(own_settings, method="refine"), runs)

    @property
    def pooled(self) -> Settings:
        """The settings of the fit that the others are measured against."""
        return replace(
            self.base, n_shards=None, shuffle=False, tol=_POOLED_TOL, max_iter=_POOLED_MAX_ITER
        )

    def refuse_empty_shards(self, n_rows: int) -> None:
        # A fit would take fewer shards instead, and the table would be wrong about its K.
        most = max(settings.n_shards or 1 for settings in self.runs)
        if most > n_rows:
            raise ValueError(
                f"{most:,} shards are more than the {counted(n_rows, 'row')}. Lower n_shards "
                "(--shards)."
            )


def _several(name: str, given: Any) -> list[Any]:
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"{name} is empty. Give at least one.")
    return items


def fit_call(estimator: ShardedEstimator, X: Any, y: Any, fit_params: Mapping[str, Any]) -> Call:
    """The call that ``estimator.fit(X, y, **fit_params)`` would be."""
    roles = [name for name in inspect.signature(estimator.fit).parameters if name != "X"]
    for name in fit_params:
        if name not in roles:
            where = "Set it on the estimator." if name in estimator.get_params() else ""
            raise TypeError(
                f"{name} is an argument neither of the study nor of fit, which takes "
                f"{', '.join(roles)}. {where}".rstrip()
            )
    return Call(X, {**dict.fromkeys(roles), **fit_params, "y": y})
