"""What every loss provides."""

import math
from abc import ABC, abstractmethod
from numbers import Real
from typing import Any, ClassVar

from parerm._lazy import Array, np
from parerm.losses._family import Family
from parerm.losses._links import IDENTITY, LOG, Link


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
    >>> model = GLM(Expectile()).fit([[0], [0], [1], [1]] * 10, [0.0, 10.0, 1.0, 11.0] * 10)
    >>> round(model.intercept_, 6)
    9.0
    """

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

    def _declare_family(self) -> Family:
        """All else that is known of this loss. Read it through ``family_of``."""
        # Nothing says which eta fits a mean, so a fit starts at 0.
        link = IDENTITY._replace(name="", function=np.zeros_like)
        return Family(lambda y, eta: (self.value(y, eta), self.gradient(y, eta)), link)


class FusedLoss(Loss):
    """A built-in loss: it has a link, and its value and gradient share most of their work."""

    _link: ClassVar[Link] = IDENTITY

    def mean(self, eta: Array) -> Array:
        return np.asarray(self._link.inverse(eta))

    def _family(self, **facts: Any) -> Family:
        return Family(self._fused, self._link, **facts)

    def value(self, y: Array, eta: Array) -> Array:
        return self._fused(y, eta)[0]

    def gradient(self, y: Array, eta: Array) -> Array:
        return self._fused(y, eta)[1]

    @abstractmethod
    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]: ...


class LogLinkLoss(FusedLoss):
    """A negative log-likelihood for targets of 0 or more, whose mean is ``exp(eta)``."""

    _link = LOG

    def _with_log_link(self, valid_targets: str = "0 or more", **facts: Any) -> Family:
        return self._family(
            valid_targets=valid_targets,
            is_likelihood=True,
            is_affine_in_target=True,
            can_flatten=lambda y: np.asarray(y == 0),
            **facts,
        )

    def is_valid(self, y: Array) -> Array:
        return y >= 0


class MarginLoss(FusedLoss):
    """A loss for two classes, which predicts a margin and no probability."""

    def _with_margin(self, **facts: Any) -> Family:
        return self._family(
            valid_targets="one of two classes", takes_labels=True, gives_margin=True, **facts
        )

    def is_valid(self, y: Array) -> Array:
        return np.asarray((y == 0) | (y == 1))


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
