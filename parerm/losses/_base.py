"""What every loss provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from parerm._typing import Array


@dataclass(frozen=True)
class FitTotals:
    """What a log-likelihood is computed from. Sums are weighted.

    Attributes
    ----------
    n_observations : the rows, each counted as often as a frequency weight says
    loss, lowest : the sums of the loss and of its infimum
    constant : the sum of ``Loss._constants``
    """

    n_observations: float
    weight: float
    loss: float
    lowest: float
    constant: float

    @property
    def deviance(self) -> float:
        gap = self.loss - self.lowest
        return 2.0 * gap if gap > 1e-15 * abs(self.lowest) else 0.0


class Loss(ABC):
    """A loss that is convex in the linear predictor ``eta``.

    To fit your own, subclass this with ``value``, ``gradient`` and ``hessian``, and pass an
    instance as ``GLM(family=...)``. Each takes and returns arrays with one entry a row, and must
    leave its arguments unchanged. A fit checks the derivatives against differences of the value.

    Examples
    --------
    >>> import numpy as np
    >>> from parerm import GLM
    >>> from parerm.losses import Loss
    >>> class Expectile(Loss):
    ...     def value(self, y, eta):
    ...         return self.hessian(y, eta) * (eta - y) ** 2 / 2
    ...
    ...     def gradient(self, y, eta):
    ...         return self.hessian(y, eta) * (eta - y)
    ...
    ...     def hessian(self, y, eta):
    ...         return np.where(y > eta, 0.9, 0.1)
    >>> model = GLM(Expectile()).fit([[0], [0], [1], [1]], [0.0, 10.0, 1.0, 11.0])
    >>> round(model.intercept_, 6)
    9.0
    """

    # What the solvers may assume. The defaults are safe for any convex loss.
    _is_built_in = False
    _is_quadratic = False
    _is_likelihood = False
    _is_affine_in_target = False
    _has_dispersion = False
    _can_separate = True
    _takes_labels = False
    _has_output_per_class = False
    _compiled_as = ""  # its name among the compiled loops, if it has one
    _valid_targets = "a value that the loss's is_valid accepts"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._is_built_in = _is_ours(cls)
        # A mixin overrides as much as the class's own body does.
        theirs = (vars(base) for base in cls.__mro__ if not _is_ours(base))
        if any(names.keys() & {"value", "gradient", "hessian"} for names in theirs):
            # The shortcuts of a built-in parent would bypass what the user has overridden.
            for name in _SHORTCUTS:
                setattr(cls, name, vars(Loss)[name])

    @abstractmethod
    def value(self, y: Array, eta: Array) -> Array:
        """The loss of each row."""

    @abstractmethod
    def gradient(self, y: Array, eta: Array) -> Array:
        """Its first derivative in ``eta``."""

    @abstractmethod
    def hessian(self, y: Array, eta: Array) -> Array:
        """Its second derivative in ``eta``."""

    def mean(self, eta: Array) -> Array:
        """The prediction at ``eta``: the inverse link. By default, ``eta`` itself."""
        return eta

    def is_valid(self, y: Array) -> Array:
        """Which of these finite targets the loss is defined for. By default, all."""
        return np.ones(len(y), dtype=bool)

    def _link(self, mean: Array) -> Array:
        """The ``eta`` at which to start a fit whose targets have this mean."""
        return np.zeros_like(mean)

    def _value_and_gradient(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return self.value(y, eta), self.gradient(y, eta)

    def _lowest_value(self, y: Array) -> Array:
        """The infimum of each row's loss, from which the deviance is measured."""
        return np.zeros_like(y)

    def _can_flatten(self, y: Array) -> Array:
        """The rows whose loss may go flat as ``eta`` runs away, as it does under separation."""
        return np.ones(len(y), dtype=bool)

    def _pearson(self, y: Array, eta: Array) -> Array | None:
        """The squared Pearson residuals, if they estimate a dispersion that the deviance won't."""
        return None

    def _constants(self, y: Array, prior: Array | float) -> Array | float:
        """The part of a row's log-likelihood, at this prior weight, that is free of ``eta``."""
        return 0.0

    def _log_likelihood(self, totals: FitTotals) -> float:
        return totals.constant - totals.loss if self._is_likelihood else math.nan


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("parerm.losses.")


_SHORTCUTS = (
    "_is_quadratic",
    "_is_likelihood",
    "_is_affine_in_target",
    "_has_dispersion",
    "_compiled_as",
    "_value_and_gradient",
    "_lowest_value",
    "_pearson",
    "_log_likelihood",
)


class FusedLoss(Loss):
    """A loss whose value and gradient share most of their work."""

    def value(self, y: Array, eta: Array) -> Array:
        return self._both(y, eta)[0]

    def gradient(self, y: Array, eta: Array) -> Array:
        return self._both(y, eta)[1]

    def _value_and_gradient(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return self._both(y, eta)

    @abstractmethod
    def _both(self, y: Array, eta: Array) -> tuple[Array, Array]: ...


class LogLinkLoss(FusedLoss):
    """A negative log-likelihood for targets of 0 or more, whose mean is ``exp(eta)``."""

    _is_likelihood = _is_affine_in_target = True
    _valid_targets = "0 or more"

    def mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(eta))

    def is_valid(self, y: Array) -> Array:
        return y >= 0

    def _link(self, mean: Array) -> Array:
        return np.asarray(np.log(mean))

    def _can_flatten(self, y: Array) -> Array:
        return np.asarray(y == 0)


def check_parameter(loss: Loss, name: str, low: float, high: float | None = None) -> None:
    """Require a finite number: from ``low`` to ``high``, or above ``low`` if there is no high."""
    value, owner = getattr(loss, name), type(loss).__name__
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{owner}'s {name} must be a number, but it is {value!r}.")
    number = float(value)
    if not (low < number < math.inf if high is None else low <= number <= high):
        bounds = f"above {low:g}" if high is None else f"from {low:g} to {high:g}"
        raise ValueError(f"{owner}'s {name} must be {bounds}, but it is {value}.")
    object.__setattr__(loss, name, number)
