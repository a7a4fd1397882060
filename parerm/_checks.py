"""Checks of one argument, which name it in their errors."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from parerm._lazy import np


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    same_type = [option for option in choices if isinstance(value, type(option))]
    if value in same_type:
        return value
    error = ValueError if same_type or isinstance(value, str) else TypeError
    raise error(f"{name} must be one of {', '.join(map(repr, choices))}, but it is {value!r}.")


def number(name: str, value: Any, *, above: float | None = None, infinite: bool = False) -> float:
    """A real number: over ``above`` if that is given, and otherwise 0 or more."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but it is {value!r}.")
    real = float(value)
    if not (real >= 0 if above is None else real > above) or (math.isinf(real) and not infinite):
        bound = "0 or more" if above is None else f"above {above:g}"
        raise ValueError(f"{name} must be {'' if infinite else 'finite and '}{bound}, not {value}.")
    return real


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value}.")
    return int(value)
