"""Splines and powers: several columns from one."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np

from parerm._formula.tokens import refusal
from parerm._typing import Array

_BOUNDS = ("lower_bound", "upper_bound")
ARGUMENTS = {
    "bs": ("x", "df", "knots", "degree", "include_intercept", *_BOUNDS, "extrapolation"),
    "ns": ("x", "df", "knots", *_BOUNDS),
    "cr": ("x", "df", "knots", *_BOUNDS),
    "poly": ("x", "degree", "raw"),
}
_MOST_DEGREE = 20
_MOST_KNOTS = 200


@dataclass(frozen=True)
class BasisCall:
    """A call of one of ``ARGUMENTS``. A bound of None is that of all rows.

    ``n_quantiles`` is the number of knots that ``df=`` leaves to the rows' quantiles.
    """

    text: str
    function: str
    degree: int
    knots: tuple[float, ...] = ()
    lower: float | None = None
    upper: float | None = None
    spans_intercept: bool = False
    extrapolation: str = "raise"
    n_quantiles: int = 0

    @classmethod
    def checked(cls, text: str, function: str, given: Mapping[str, Any]) -> BasisCall:
        degree = given.get("degree", 1 if function == "poly" else 3)
        if type(degree) is not int or not 1 <= degree <= _MOST_DEGREE:
            raise refusal(text, f"degree must be a whole number from 1 to {_MOST_DEGREE}.")
        if function == "poly":
            if given.get("raw") is not True:
                raise refusal(
                    text,
                    "poly's orthogonal columns cannot be made exact across shards in one read. "
                    "poly(scale(x), 2, raw=True) gives the same predictions.",
                )
            return cls(text, function, degree)
        knots = given.get("knots", ())
        knots = knots if isinstance(knots, list | tuple) else [knots]
        bounds = [given.get(name) for name in _BOUNDS]
        if not all(map(is_finite, [*knots, *(bound for bound in bounds if bound is not None)])):
            raise refusal(text, "knots and bounds must be numbers, as in knots=[10, 20].")
        if len(set(knots)) < len(knots) or len(knots) > _MOST_KNOTS:
            raise refusal(text, f"the knots must differ, and there may be {_MOST_KNOTS} at most.")
        spans_intercept = given.get("include_intercept", function == "cr")
        if not isinstance(spans_intercept, bool):
            raise refusal(text, "include_intercept must be True or False.")
        extrapolation = given.get("extrapolation", "raise" if function == "bs" else "extend")
        if extrapolation not in ("raise", "clip", "extend"):
            raise refusal(text, "extrapolation must be 'raise', 'clip' or 'extend'.")
        lower, upper = (None if bound is None else float(bound) for bound in bounds)
        inner = tuple(sorted(map(float, knots)))
        basis = cls(text, function, degree, inner, lower, upper, spans_intercept, extrapolation)
        df, least = given.get("df"), basis.width
        if df is None or (df == least and not isinstance(df, bool)):
            return basis
        if knots:
            raise refusal(text, f"these knots make df={least}. Give df= or knots=, not both.")
        if type(df) is not int or not least <= df <= least + _MOST_KNOTS:
            raise refusal(text, f"df must be a whole number from {least} to {least + _MOST_KNOTS}.")
        return replace(basis, n_quantiles=df - least)

    @property
    def width(self) -> int:
        least = self.degree if self.function in ("bs", "poly") else 1
        return least + len(self.knots) + self.n_quantiles + self.spans_intercept

    @property
    def needs_range(self) -> bool:
        return self.function != "poly" and (
            None in (self.lower, self.upper) or self.n_quantiles > 0
        )

    def bounds(self, lowest: float, highest: float) -> tuple[float, float]:
        """The outer knots, for rows with this range."""
        lower = lowest if self.lower is None else self.lower
        upper = highest if self.upper is None else self.upper
        if not (np.diff([lower, *self.knots, upper]) > 0).all():
            raise refusal(
                self.text,
                f"the knots must lie strictly between the bounds, which are {lower:g} and "
                f"{upper:g}. Move them, or give lower_bound= and upper_bound=.",
            )
        return lower, upper

    def placed(self, constants: tuple[float, ...]) -> BasisCall:
        """With its knots, from the two bounds and then the quantiles."""
        if not self.n_quantiles:
            return self
        lower, upper, *knots = constants
        if not (np.diff([lower, *knots, upper]) > 0).all():
            raise refusal(
                self.text,
                f"so many values are tied that its knots, at {', '.join(f'{k:g}' for k in knots)}, "
                f"meet each other or a bound, {lower:g} and {upper:g}. Lower df, or give knots=.",
            )
        return replace(self, knots=tuple(knots), n_quantiles=0)

    def columns(self, x: Array, constants: tuple[float, ...]) -> Array:
        """Of shape (n_rows, width)."""
        from scipy.interpolate import BSpline, CubicSpline

        if self.function == "poly":
            return np.power(x[:, None], np.arange(1, self.degree + 1))
        if self.n_quantiles:
            return self.placed(constants).columns(x, constants[:2])
        lower, upper = self.bounds(*(constants or (np.nan, np.nan)))
        inside = np.clip(x, lower, upper)
        if self.extrapolation == "raise" and (inside != x).any():
            raise refusal(
                self.text,
                f"the value {x[inside != x][0]:.15g} is outside its bounds, {lower:.15g} to "
                f"{upper:.15g}. Fit with a wider lower_bound= and upper_bound=, with "
                "extrapolation='clip' or 'extend', or with ns, which goes on in a straight line.",
            )
        spline: Any
        if self.function == "cr":
            knots = [lower, *self.knots, upper]
            spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
        else:
            order = self.degree + 1
            knots = [*[lower] * order, *self.knots, *[upper] * order]
            chosen = np.eye(len(knots) - order)[:, int(not self.spans_intercept) :]
            spline = BSpline(knots, chosen, self.degree)
            if self.function == "bs":
                return np.asarray(spline(inside if self.extrapolation == "clip" else x))
            # As in R: the combinations that have no curvature at the bounds.
            straight = np.linalg.qr(spline([lower, upper], 2).T, mode="complete").Q[:, 2:]
            spline = BSpline(knots, chosen @ straight, self.degree)
        values, beyond = np.asarray(spline(inside)), np.flatnonzero(inside != x)
        values[beyond] += (x - inside)[beyond, None] * spline(inside[beyond], 1)
        return values


def is_finite(value: object) -> TypeGuard[float]:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and abs(value) <= sys.float_info.max  # type: ignore[arg-type]
