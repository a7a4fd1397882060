"""What is known of a loss beyond its value and derivatives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from parerm._typing import Array
from parerm.losses._base import FitTotals, Loss


@dataclass(frozen=True, kw_only=True)
class Family:
    is_built_in: bool
    is_quadratic: bool
    is_likelihood: bool
    is_affine_in_target: bool
    has_dispersion: bool
    can_separate: bool
    takes_labels: bool
    has_output_per_class: bool
    compiled_as: str
    valid_targets: str
    link: Callable[[Array], Array]
    value_and_gradient: Callable[[Array, Array], tuple[Array, Array]]
    lowest_value: Callable[[Array], Array]
    can_flatten: Callable[[Array], Array]
    pearson: Callable[[Array, Array], Array | None]
    constants: Callable[[Array, Array | float], Array | float]
    log_likelihood: Callable[[FitTotals], float]


def family_of(loss: Loss) -> Family:
    return Family(**{name: getattr(loss, f"_{name}") for name in Family.__dataclass_fields__})
