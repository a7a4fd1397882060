"""A check of a user's loss against its own differences."""

import numpy as np

from parerm._typing import Array
from parerm.losses._base import Loss
from parerm.losses._family import family_of


def check_derivatives(loss: Loss, y: Array) -> None:
    """Refuse a user's loss whose derivatives are not those of its value, or that is not convex."""
    name, step = type(loss).__name__, 1e-5
    spread = 2.0 * np.sin(1.0 + np.arange(len(y)))
    # Both near 0, as a link would put it, and near the target, as a residual would.
    y, eta = np.tile(y, 2), np.concatenate([spread, np.clip(y, -30.0, 30.0) + spread])
    if family_of(loss).has_output_per_class:
        return
    for method, source in (("gradient", "value"), ("hessian", "gradient")):
        given = getattr(loss, method)(y, eta)
        above, below = (getattr(loss, source)(y, eta + shift) for shift in (step, -step))
        for what, result in ((method, given), (source, above)):
            if np.shape(result) != y.shape:
                raise ValueError(f"{name}.{what} must return an array with one entry a row.")
        slope = (above - below) / (2.0 * step)
        allowed = 1e-3 * np.abs(slope) + 1e-9 * (np.abs(above) + np.abs(below)) + 1e-12
        wrong = np.flatnonzero(np.abs(given - slope) > allowed)
        # One row may sit on a kink.
        if len(wrong) > 1:
            row = wrong[0]
            raise ValueError(
                f"{name}.{method} is not the derivative of {name}.{source} in eta: at y={y[row]:g} "
                f"and eta={eta[row]:g} it gives {given[row]:g}, and the slope is {slope[row]:g}."
            )
    if (given < -1e-12).any():
        raise ValueError(f"{name} is not convex: its hessian is negative for some eta.")
