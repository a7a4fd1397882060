"""What the rest of the package may know of a loss, beyond its value and derivatives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from parerm._lazy import Array, np
from parerm.losses._links import Link


@dataclass(frozen=True, kw_only=True)
class FitTotals:
    """The weighted sums that a log-likelihood is computed from."""

    n_observations: float  # the rows, each counted as often as a frequency weight says
    weight: float
    loss: float
    lowest: float  # of Family.lowest_value
    constant: float  # of Family.constants

    @property
    def deviance(self) -> float:
        gap = self.loss - self.lowest
        return 0.0 if gap <= 1e-15 * abs(self.lowest) else 2.0 * gap  # an unknown one stays NaN


class Extra(NamedTuple):
    """A loss's own parameters, which a fit may estimate beside the coefficients.

    Derivatives are of minus a row's log-likelihood, constants included, in steps of ``units``.
    """

    values: tuple[float, ...]
    units: tuple[float, ...]  # how much each value changes with a small step of 1
    moved: Callable[[Array], Any]  # the loss after a step
    # From y and eta, with shapes for k parameters: the first derivatives (n, k), those of the
    # loss's gradient in eta (n, k), the second derivatives (n, k, k), and that gradient itself (n).
    derivatives: Callable[[Array, Array], tuple[Array, Array, Array, Array]]


class Family(NamedTuple):
    """The facts of one loss. The defaults are safe for any convex loss.

    A named tuple, because one is built for every block of a sweep. It holds closures, so send
    workers the loss and not its family.
    """

    value_and_gradient: Callable[[Array, Array], tuple[Array, Array]]
    link: Link
    name: str = ""  # as family= and --family take it
    parameter_help: Mapping[str, str] = {}  # for the flag of each of the loss's fields
    to_estimate: str = ""  # the word that has a fit estimate its parameter, if there is one
    extra: Extra | None = None  # those estimated with the coefficients, once they have values
    valid_targets: str = "a value that the loss's is_valid accepts"  # in words, for errors
    is_built_in: bool = True  # if not, a fit checks the derivatives
    takes_labels: bool = False  # the target may be class labels
    gives_margin: bool = False  # it predicts eta itself, whose sign is the class, and no chance
    has_output_per_class: bool = False  # eta has a column for each class
    can_separate: bool = True  # the loss may keep falling as a coefficient goes to infinity
    is_quadratic: bool = False  # half the squared error, which one Newton step minimises
    has_kink: bool = False  # a ``Kinked`` loss, which has a solver and a bread of its own
    is_likelihood: bool = False  # a negative log-likelihood, up to a dispersion and constants
    is_affine_in_target: bool = False  # so the mean target gives a constant model's mean loss
    has_dispersion: bool = False  # one that is estimated from the residuals
    is_count: bool = False  # so Pearson's dispersion is reported, though the likelihood has none
    compiled_as: str = ""  # its name among the compiled loops, if it has one
    # The infimum of each row's loss, from which the deviance is measured.
    lowest_value: Callable[[Array], Array] = lambda y: np.zeros_like(y)
    # The rows whose curvature may vanish as eta grows, as it does under separation.
    can_flatten: Callable[[Array], Array] = lambda y: np.ones(len(y), dtype=bool)
    # The squared Pearson residuals: of counts, or if they and not the deviance give the dispersion.
    pearson: Callable[[Array, Array], Array | None] = lambda y, eta: None
    # The part of a row's log-likelihood, at this prior weight, that is free of eta.
    constants: Callable[[Array, Array | float], Array | float] = lambda y, prior: 0.0
    # The maximised log-likelihood where is_likelihood, or NaN if it has no closed form.
    log_likelihood: Callable[[FitTotals], float] = lambda totals: totals.constant - totals.loss

    @property
    def link_name(self) -> str:
        return self.link.name

    @property
    def needs_pearson(self) -> bool:
        return self.is_count or (self.has_dispersion and not self.is_quadratic)


class _DeclaresFamily(Protocol):
    """A ``Loss``, whose module imports this one."""

    def value(self, y: Array, eta: Array) -> Array: ...
    def gradient(self, y: Array, eta: Array) -> Array: ...
    def mean(self, eta: Array) -> Array: ...
    def _declare_family(self) -> Family: ...
    def __hash__(self) -> int: ...


def family_of(loss: _DeclaresFamily) -> Family:
    """The family that a loss declares, less what a user's subclass may have made untrue."""
    if _is_built_in(type(loss)):
        return _declared(loss)
    family = loss._declare_family()
    link = family.link
    if "mean" in _overridden(type(loss)):
        link = link._replace(inverse=loss.mean, closed_form=None)
    if not _overridden(type(loss)) & {"value", "gradient", "hessian"}:
        return family._replace(is_built_in=False, link=link)
    # The shortcuts of a built-in parent would bypass the override. Its link and targets stay.
    return Family(
        value_and_gradient=lambda y, eta: (loss.value(y, eta), loss.gradient(y, eta)),
        is_built_in=False,
        link=link._replace(name=""),
        valid_targets=family.valid_targets,
        takes_labels=family.takes_labels,
        gives_margin=family.gives_margin,
        has_output_per_class=family.has_output_per_class,
        can_separate=family.can_separate,
        can_flatten=family.can_flatten,
        constants=family.constants,
    )


@lru_cache
def _declared(loss: _DeclaresFamily) -> Family:
    return loss._declare_family()


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("parerm.losses.")


@lru_cache
def _overridden(kind: type) -> set[str]:
    """The names that a user's class or mixin defines."""
    return {name for base in kind.__mro__ if not _is_built_in(base) for name in vars(base)}
