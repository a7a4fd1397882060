"""The exact minimiser and sandwich of a population whose target depends on one direction.

Let a row be x = s z, with z standard normal and s a scale, and let the target depend on x only
through t = u . x for a unit vector u. By symmetry the minimiser of any convex loss with a ridge
penalty is an intercept a and slopes b u. H and C are a 2 x 2 block for (a, b), and a multiple of
the identity across u. All of these are integrals of low dimension.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from parerm._typing import Array
from parerm.losses import Loss

_MOST_STEPS = 200
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Nodes:
    """A grid over what the rows of a cluster share, and for each node a grid over the target.

    Attributes
    ----------
    chance, index, scale : the probability, t and s of each node, of shape (n,)
    target, target_chance : of shapes that broadcast to (n, k)
    """

    chance: Array
    index: Array
    scale: Array
    target: Array
    target_chance: Array


def normal_grid(n_nodes: int) -> tuple[Array, Array]:
    """Even nodes, which suit a loss with kinks better than Gauss-Hermite's, and their chances."""
    nodes = np.linspace(-8.0, 8.0, n_nodes)
    return nodes, special.softmax(-0.5 * nodes**2)


def shifted_grids(n_grids: int, n_nodes: int) -> tuple[Array, Array]:
    """Rows of such grids, each shifted in its own way, so that their errors at a kink cancel."""
    nodes, _ = normal_grid(n_nodes)
    shifts = np.arange(n_grids) * _GOLDEN_RATIO % 1.0 - 0.5
    grids = nodes + (nodes[1] - nodes[0]) * shifts[:, None]
    return grids, special.softmax(-0.5 * grids**2, axis=1)


def minimiser_and_sandwich(
    nodes: Nodes, direction: Array, loss: Loss, alpha: float, fit_intercept: bool, cluster_size: int
) -> tuple[Array, Array]:
    """The coefficients that are fitted, and Sigma: m times the covariance from m rows."""
    fitted = slice(0 if fit_intercept else 1, None)
    design = np.column_stack([np.ones(len(nodes.index)), nodes.index])[:, fitted]
    ridge = np.array([0.0, alpha])[fitted]
    plane = _minimise(nodes, design, loss, ridge)

    _, slope, square, curvature = _expected(nodes, loss, design @ plane)
    # The rows of a cluster are independent given their node, so their gradients covary by slope**2.
    scatter = nodes.chance * (square + (cluster_size - 1) * slope**2)
    mean_gradient = design.T @ (nodes.chance * slope)
    meat = (design.T * scatter) @ design - cluster_size * np.outer(mean_gradient, mean_gradient)
    bread = np.linalg.inv((design.T * (nodes.chance * curvature)) @ design + np.diag(ridge))
    across = scatter @ nodes.scale**2 / ((nodes.chance * curvature) @ nodes.scale**2 + alpha) ** 2

    axes = linalg.block_diag(np.ones((1, 1)), direction[:, None])[fitted, fitted]
    sigma = axes @ bread @ meat @ bread @ axes.T + across * (np.eye(len(axes)) - axes @ axes.T)
    return axes @ plane, sigma


def _expected(nodes: Nodes, loss: Loss, eta: Array) -> list[Array]:
    """The means at each node of the loss, its slope, the slope's square and its curvature."""
    y, grid = np.broadcast_arrays(nodes.target, eta[:, None])
    with np.errstate(over="ignore", invalid="ignore"):
        value, slope, curvature = (
            part(y.ravel(), grid.ravel()).reshape(y.shape)
            for part in (loss.value, loss.gradient, loss.hessian)
        )
        return [
            (nodes.target_chance * term).sum(axis=1) for term in (value, slope, slope**2, curvature)
        ]


def _minimise(nodes: Nodes, design: Array, loss: Loss, ridge: Array) -> Array:
    """Damped Newton steps, apart from the solvers that the study is to check."""
    point, step, lowest = np.zeros(len(ridge)), np.zeros(len(ridge)), np.inf
    for _ in range(_MOST_STEPS):
        trial = point + step
        values, slope, _, curvature = _expected(nodes, loss, design @ trial)
        value = nodes.chance @ values + 0.5 * ridge @ trial**2
        if not value <= lowest + 1e-13 * abs(lowest):
            step = step / 2
            continue
        point, lowest = trial, value
        hessian = (design.T * (nodes.chance * curvature)) @ design + np.diag(ridge)
        if not np.linalg.eigvalsh(hessian)[0] > 0:
            break
        step = -np.linalg.solve(hessian, design.T @ (nodes.chance * slope) + ridge * point)
        if np.abs(step).max() <= 1e-10:
            return np.asarray(point + step)
    raise ValueError(
        "This loss has no unique minimiser on the built-in population. Choose another "
        "population, or pass a table of your own."
    )
