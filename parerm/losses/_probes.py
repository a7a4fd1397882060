"""What a user's own loss reveals when it is tried on a few numbers."""

import math

import numpy as np
import scipy  # which imports optimize on first use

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
        expected = (above - below) / (2.0 * step)
        allowed = 1e-3 * np.abs(expected) + 1e-9 * (np.abs(above) + np.abs(below)) + 1e-12
        wrong = np.flatnonzero(np.abs(given - expected) > allowed)
        # One row may sit on a kink.
        if len(wrong) > 1:
            row = wrong[0]
            raise ValueError(
                f"{name}.{method} is not the derivative of {name}.{source} in eta: at y={y[row]:g} "
                f"and eta={eta[row]:g} it gives {given[row]:g}, and the slope is {expected[row]:g}."
            )
    if (given < -1e-12).any():
        raise ValueError(f"{name} is not convex: its hessian is negative for some eta.")
    if (kink := _find_kink(loss, np.unique(y)[[0, -1]])) is not None:
        raise ValueError(
            f"{name} has a kink: at y={kink[0]:g} its gradient jumps at eta={kink[1]:.6g}, as that "
            "of a hinge, an absolute error or a pinball loss does. A loss of your own needs a "
            "continuous gradient. Use parerm.losses.Quantile or Hinge, which are fitted exactly, "
            "or round the kink off, as Huber's loss does."
        )


def _find_kink(loss: Loss, targets: Array) -> tuple[float, float] | None:
    """A target and an eta. Intervals are halved towards what the hessian does not explain."""
    offsets = np.geomspace(0.013, 1e6, 24)
    centres = np.concatenate([np.zeros_like(targets), targets])
    grid = centres[:, None] + np.concatenate([-offsets[::-1], offsets])
    y = np.repeat(np.tile(targets, 2), grid.shape[1] - 1)
    low, high = grid[:, :-1].ravel(), grid[:, 1:].ravel()
    with np.errstate(all="ignore"):
        rise, unexplained = loss.gradient(y, high) - loss.gradient(y, low), []
        for _ in range(30):
            etas = np.array([low, 0.5 * (low + high), high])
            gradients, curvatures = (
                np.reshape(method(np.tile(y, 3), etas.ravel()), etas.shape)
                for method in (loss.gradient, loss.hessian)
            )
            explained = 0.5 * (curvatures[1:] + curvatures[:-1]) * np.diff(etas, axis=0)
            jumps = np.diff(gradients, axis=0) - explained
            low, high = np.where(jumps[0] > jumps[1], etas[:2], etas[1:])
            unexplained.append(jumps.sum(axis=0))
        jump, size = unexplained[-1], np.abs(gradients).max(axis=0)
        # Rounding makes small jumps, and a steep gradient's shrink with the interval.
        is_kink = jump > 0.05 * size + 1e-5 * np.abs(rise) + 1e-12
        is_kink &= jump > 0.45 * unexplained[-11]
        # A formula that overflows far out may jump there too, but then so does its value.
        before, after = loss.value(y, low), loss.value(y, high)
        is_kink &= np.abs(after - before) <= 2 * size * (high - low) + 1e-12 * np.abs(before)
    kinks = np.flatnonzero(is_kink)
    return (float(y[kinks[0]]), round(float(low[kinks[0]]), 6)) if len(kinks) else None


def null_from_moments(loss: Loss, mean: float, variance: float) -> tuple[float, float] | None:
    """The best constant eta and its mean loss, for labels or a loss that is affine in y."""
    y, shares = np.array([mean]), np.ones(1)
    for low in (0.0, -1.0):
        if math.isclose(variance, (mean - low) * (1.0 - mean), rel_tol=1e-10) and variance:
            y, shares = np.array([low, 1.0]), np.array([1.0 - mean, mean - low]) / (1.0 - low)

    def slope(eta: float) -> float:
        return float(shares @ loss.gradient(y, np.full(len(y), eta)))

    with np.errstate(all="ignore"):
        ends = (end for end in 2.0 ** np.arange(7) if slope(-end) < 0 < slope(end) < np.inf)
        if not loss.is_valid(y).all() or (end := next(ends, None)) is None:
            return None
        eta = float(scipy.optimize.brentq(slope, -end, end, xtol=1e-14, disp=False))
        others = np.append(mean * np.array([0.0, 0.5]), mean + variance**0.5 * np.array([1, 30]))
        value, others = (
            float(shares @ loss.value(y, np.full(len(y), eta))),
            others[loss.is_valid(others)],
        )
        if len(y) == 1:
            rises = loss.value(others, np.full(len(others), eta)) - value
            tilts = rises / (others - mean)
            if len(others) < 3 or not np.allclose(tilts, tilts[0], rtol=1e-9, atol=1e-12):
                return None
    return eta, value
