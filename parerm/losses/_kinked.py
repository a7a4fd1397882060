"""Losses that are linear on each side of one kink: quantile regression's, and the hinge."""

from abc import abstractmethod
from dataclasses import dataclass

from parerm._lazy import Array, np
from parerm.losses._base import FusedLoss, MarginLoss, check_parameter
from parerm.losses._family import Family


class Kinked(FusedLoss):
    """With the gap ``eta - position``, the slope is ``-level`` below 0 and ``1 - level`` above."""

    @abstractmethod
    def _position(self, y: Array) -> Array: ...

    @abstractmethod
    def _level(self, y: Array) -> Array | float: ...

    @property
    def _tie_width(self) -> float:
        return 0.0

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        gap = eta - self._position(y)
        # At the kink the slope is midway between the two.
        gradient = np.add(gap > self._tie_width, gap >= -self._tie_width, dtype=np.float64)
        gradient *= 0.5
        gradient -= self._level(y)
        return np.multiply(gap, gradient, out=gap), gradient

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.zeros_like(eta)


@dataclass(frozen=True)
class Quantile(Kinked):
    """The check loss, ``max(quantile * r, (quantile - 1) * r)`` of the residual ``r = y - eta``.

    Parameters
    ----------
    quantile : float, default=0.5
        Strictly between 0 and 1.
    """

    quantile: float = 0.5

    def __post_init__(self) -> None:
        check_parameter(self, "quantile", 0.0, 1.0)
        if self.quantile in (0.0, 1.0):
            raise ValueError(
                f"The quantile must lie strictly between 0 and 1, but it is {self.quantile:g}."
            )

    def _declare_family(self) -> Family:
        return self._family(
            name="quantile",
            parameter_help={"quantile": "between 0 and 1"},
            can_separate=False,
            has_kink=True,
        )

    def _position(self, y: Array) -> Array:
        return y

    def _level(self, y: Array) -> float:
        return self.quantile


@dataclass(frozen=True)
class Hinge(Kinked, MarginLoss):
    """``max(0, 1 - s * eta)``, where s is 1 for the positive class and -1 for the other."""

    def _declare_family(self) -> Family:
        return self._with_margin(name="hinge", has_kink=True)

    def _position(self, y: Array) -> Array:
        return 2.0 * y - 1.0

    def _level(self, y: Array) -> Array:
        return y


@dataclass(frozen=True)
class WithTies(Kinked):
    """A kinked loss as a fit sees it at one point, where rounding must not choose a row's side.

    Attributes
    ----------
    width : a smaller gap is a tie
    density : of the gaps at 0, over all rows, which stands in for each row's second derivative
    """

    loss: Kinked
    width: float
    density: float = 0.0

    def _declare_family(self) -> Family:
        return self.loss._declare_family()._replace(value_and_gradient=self._fused)

    @property
    def _tie_width(self) -> float:
        return self.width

    def _position(self, y: Array) -> Array:
        return self.loss._position(y)

    def _level(self, y: Array) -> Array | float:
        return self.loss._level(y)

    def hessian(self, y: Array, eta: Array) -> Array:
        return np.full_like(eta, self.density)

    def gaps(self, y: Array, eta: Array) -> Array:
        return np.asarray(eta - self._position(y))

    def levels(self, y: Array) -> Array:
        return np.broadcast_to(self._level(y), y.shape)
