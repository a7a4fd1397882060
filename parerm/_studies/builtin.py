"""Populations whose minimiser and sandwich are known, by quadrature.

All have uncorrelated columns of mean 0, an intercept of -0.5 and equal slopes.

Let a row be x = s z, with z standard normal and s a scale, and let the target depend on x only
through t = u . x for a unit vector u. By symmetry the minimiser of any convex loss with a ridge
penalty is an intercept a and slopes b u. H and C are a 2 x 2 block for (a, b), and a multiple of
the identity across u. All of these are integrals of low dimension.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
from scipy import linalg, special, stats

from parerm._design import Dense, Design
from parerm._shard.rows import Shard
from parerm._typing import Array
from parerm.losses import Gaussian, Loss
from parerm.losses._kinked import Kinked, WithTies

_MOST_STEPS = 200
_GOLDEN_RATIO = (5**0.5 - 1) / 2

_INTERCEPT = -0.5
_FINE, _COARSE = 401, 121
_MOST_COUNT = 1000
# The grids resolve a kink that is blurred by this much.
_BLUR = 0.1


@dataclass(frozen=True)
class Nodes:
    """A grid over what the rows of a cluster share, and for each node a grid over the target.

    Attributes
    ----------
    mass, index, scale : the probability, t and s of each node, of shape (n,)
    target, target_mass : of shapes that broadcast to (n, k)
    """

    mass: Array
    index: Array
    scale: Array
    target: Array
    target_mass: Array


def _normal_grid(n_nodes: int) -> tuple[Array, Array]:
    """Even nodes and their probabilities. They suit a kinked loss better than Gauss-Hermite's."""
    nodes = np.linspace(-8.0, 8.0, n_nodes)
    return nodes, special.softmax(-0.5 * nodes**2)


def _shifted_grids(n_grids: int, n_nodes: int) -> tuple[Array, Array]:
    """Rows of such grids, each shifted in its own way, so that their errors at a kink cancel."""
    nodes, _ = _normal_grid(n_nodes)
    shifts = np.arange(n_grids) * _GOLDEN_RATIO % 1.0 - 0.5
    grids = nodes + (nodes[1] - nodes[0]) * shifts[:, None]
    return grids, special.softmax(-0.5 * grids**2, axis=1)


@dataclass(frozen=True)
class _Blurred(Loss):
    """A kinked loss's mean over normal noise in eta, which is smooth."""

    loss: WithTies
    width: float

    def _parts(self, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        gap = self.loss.gaps(y, eta)
        return gap, special.ndtr(gap / self.width), self.loss.levels(y)

    def value(self, y: Array, eta: Array) -> Array:
        gap, above, level = self._parts(y, eta)
        return np.asarray(gap * (above - level) + self.width**2 * self.hessian(y, eta))

    def gradient(self, y: Array, eta: Array) -> Array:
        _, above, level = self._parts(y, eta)
        return np.asarray(above - level)

    def hessian(self, y: Array, eta: Array) -> Array:
        gap = self.loss.gaps(y, eta) / self.width
        return np.asarray(np.exp(-0.5 * gap**2) / (self.width * np.sqrt(2.0 * np.pi)))

    def square(self, y: Array, eta: Array) -> Array:
        """The mean of the kinked loss's squared gradient."""
        _, above, level = self._parts(y, eta)
        return np.asarray(above * (1.0 - 2.0 * level) + level**2)


def _minimiser_and_sandwich(
    nodes: Nodes, direction: Array, loss: Loss, alpha: float, fit_intercept: bool, cluster_size: int
) -> tuple[Array, Array]:
    """The coefficients that are fitted, and Sigma: m times the covariance from m rows."""
    if isinstance(loss, Kinked):
        # Blurring adds an error in proportion to its variance, which two widths cancel.
        narrow, wide = (
            _minimiser_and_sandwich(nodes, direction, own, alpha, fit_intercept, cluster_size)
            for own in (_Blurred(WithTies(loss, 0.0), _BLUR * k) for k in (1.0, 2**0.5))
        )
        return 2.0 * narrow[0] - wide[0], 2.0 * narrow[1] - wide[1]
    fitted = slice(0 if fit_intercept else 1, None)
    design = np.column_stack([np.ones(len(nodes.index)), nodes.index])[:, fitted]
    ridge = np.array([0.0, alpha])[fitted]
    minimiser = _minimise(nodes, design, loss, ridge)

    _, gradient, square, curvature = _expected(nodes, loss, design @ minimiser)
    # Given their node, a cluster's rows are independent, so their scores covary by gradient**2.
    variance = nodes.mass * (square + (cluster_size - 1) * gradient**2)
    mean_gradient = design.T @ (nodes.mass * gradient)
    meat = (design.T * variance) @ design - cluster_size * np.outer(mean_gradient, mean_gradient)
    bread = np.linalg.inv((design.T * (nodes.mass * curvature)) @ design + np.diag(ridge))
    across = variance @ nodes.scale**2 / ((nodes.mass * curvature) @ nodes.scale**2 + alpha) ** 2

    axes = linalg.block_diag(np.ones((1, 1)), direction[:, None])[fitted, fitted]
    sigma = axes @ bread @ meat @ bread @ axes.T + across * (np.eye(len(axes)) - axes @ axes.T)
    return axes @ minimiser, sigma


def _expected(nodes: Nodes, loss: Loss, eta: Array) -> list[Array]:
    """The means at each node of the loss, its gradient, the gradient's square and its curvature."""
    y, grid = np.broadcast_arrays(nodes.target, eta[:, None])
    with np.errstate(over="ignore", invalid="ignore"):
        value, gradient, curvature = (
            part(y.ravel(), grid.ravel()).reshape(y.shape)
            for part in (loss.value, loss.gradient, loss.hessian)
        )
        square = loss.square(y, grid) if isinstance(loss, _Blurred) else gradient**2
        return [
            (nodes.target_mass * term).sum(axis=1) for term in (value, gradient, square, curvature)
        ]


def _minimise(nodes: Nodes, design: Array, loss: Loss, ridge: Array) -> Array:
    """Damped Newton steps, independent of the solvers that the study is to check."""
    point, step, lowest = np.zeros(len(ridge)), np.zeros(len(ridge)), np.inf
    if isinstance(loss, _Blurred) and loss.width < 1:
        # At 0, no row of a hinge is near its kink.
        point = _minimise(nodes, design, _Blurred(loss.loss, 4.0 * loss.width), ridge)
    for _ in range(_MOST_STEPS):
        trial = point + step
        values, gradient, _, curvature = _expected(nodes, loss, design @ trial)
        value = nodes.mass @ values + 0.5 * ridge @ trial**2
        if not value <= lowest + 1e-13 * abs(lowest):
            step = step / 2
            continue
        point, lowest = trial, value
        hessian = (design.T * (nodes.mass * curvature)) @ design + np.diag(ridge)
        if not np.linalg.eigvalsh(hessian)[0] > 0:
            break
        step = -np.linalg.solve(hessian, design.T @ (nodes.mass * gradient) + ridge * point)
        if np.abs(step).max() <= 1e-10:
            return np.asarray(point + step)
    raise ValueError(
        "This loss has no unique minimiser on the built-in population. Choose another "
        "population, or pass a table of your own."
    )


@dataclass(frozen=True)
class BuiltIn(ABC):
    """A built-in population.

    Attributes
    ----------
    family, alpha : the model that the command fits to it by default
    norm : that of the slopes
    """

    n_features: int

    family: ClassVar[str] = "gaussian"
    alpha: ClassVar[float] = 0.0
    norm: ClassVar[float] = 2.0
    cluster_size: ClassVar[int] = 1
    usual_features: ClassVar[int] = 19

    @property
    def direction(self) -> Array:
        return np.full(self.n_features, self.n_features**-0.5)

    def predictor(self, index: Array) -> Array:
        return np.asarray(_INTERCEPT + self.norm * index)

    @abstractmethod
    def nodes(self) -> Nodes:
        """The population as a grid."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        """X and y."""

    def truth(
        self, loss: Loss, alpha: float, fit_intercept: bool, n_rows: int
    ) -> tuple[Array, Array]:
        """The minimiser, and ``n_rows`` times the covariance of its estimate."""
        model = (loss, alpha, fit_intercept)
        return _minimiser_and_sandwich(self.nodes(), self.direction, *model, self.cluster_size)

    def draw(self, rng: np.random.Generator, n_rows: int) -> Shard:
        X, y = self.sample(rng, n_rows)
        columns = Dense(X, np.arange(1, self.n_features + 1))
        design = Design(n_rows, self.n_features + 1, (columns,))
        return Shard(design, y, clusters=self.clusters(n_rows))

    def clusters(self, n_rows: int) -> Array | None:
        size = self.cluster_size
        return None if size == 1 else np.arange(n_rows, dtype=np.uint64) // size

    def _columns(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        X = rng.standard_normal((n_rows, self.n_features))
        return X, self.predictor(X @ self.direction)


class Logistic(BuiltIn):
    family = "binomial"

    def nodes(self) -> Nodes:
        index, mass = _normal_grid(_FINE)
        labels = special.expit(np.outer(self.predictor(index), [-1.0, 1.0]))
        return Nodes(mass, index, np.ones(_FINE), np.array([0.0, 1.0]), labels)

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        X, eta = self._columns(rng, n_rows)
        return X, (rng.random(n_rows) < special.expit(eta)).astype(np.float64)


class Linear(BuiltIn):
    """Standard normal noise. Each kind of row has its columns and its noise on one scale."""

    alpha = 0.1
    scales: ClassVar[Array] = np.array([1.0])
    proportions: ClassVar[Array] = np.array([1.0])

    def nodes(self) -> Nodes:
        normal, mass = _normal_grid(_FINE)
        scale, index = np.repeat(self.scales, _FINE), np.outer(self.scales, normal).ravel()
        noise, given = _shifted_grids(len(index), _FINE)
        target = self.predictor(index)[:, None] + scale[:, None] * noise
        return Nodes(np.outer(self.proportions, mass).ravel(), index, scale, target, given)

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        scale = rng.choice(self.scales, n_rows, p=self.proportions)
        X = scale[:, None] * rng.standard_normal((n_rows, self.n_features))
        return X, self.predictor(X @ self.direction) + scale * rng.standard_normal(n_rows)


class Heteroscedastic(Linear):
    """The noisiest rows have the most leverage, which model-based errors do not allow for."""

    alpha = 0.0
    scales = np.array([1.0, 3.0])
    proportions = np.array([0.9, 0.1])


class Overdispersed(BuiltIn):
    """Negative binomial counts: a Poisson model has their mean right, and their variance wrong."""

    family = "poisson"
    norm = 0.5

    def nodes(self) -> Nodes:
        (index, mass), counts = _normal_grid(_FINE), np.arange(_MOST_COUNT, dtype=np.float64)
        given = stats.nbinom.pmf(counts, *self._parameters(self.predictor(index)[:, None]))
        return Nodes(mass, index, np.ones(_FINE), counts, np.asarray(given))

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        X, eta = self._columns(rng, n_rows)
        return X, rng.negative_binomial(*self._parameters(eta)).astype(np.float64)

    def _parameters(self, eta: Array) -> tuple[float, Array]:
        """The size and probability that give the variance ``mean + 2 mean**2``."""
        return 0.5, 1.0 / (1.0 + 2.0 * np.exp(eta))


class Clustered(BuiltIn):
    """The rows of a cluster share their columns, and half of the variance of their noise."""

    cluster_size = 5

    def nodes(self) -> Nodes:
        normal, mass = _normal_grid(_COARSE)
        index, shared = np.repeat(normal, _COARSE), np.tile(normal, _COARSE)
        own, given = _shifted_grids(len(index), _COARSE)
        target = self.predictor(index)[:, None] + (shared[:, None] + own) / np.sqrt(2.0)
        return Nodes(np.outer(mass, mass).ravel(), index, np.ones(len(index)), target, given)

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        cluster = np.arange(n_rows) // self.cluster_size
        X, eta = self._columns(rng, cluster[-1] + 1)
        noise = rng.standard_normal(len(eta))[cluster] + rng.standard_normal(n_rows)
        return X[cluster], eta[cluster] + noise / np.sqrt(2.0)


class Grouped(Linear):
    """Each clustering explains a part of the variance of every column, and of the noise."""

    alpha = 0.0
    shared: ClassVar[float] = 0.2

    def _ways(self, n_rows: int) -> Array:
        clusters = self.clusters(n_rows)
        assert clusters is not None
        return clusters.reshape(n_rows, -1).T.astype(np.int64)

    def sample(self, rng: np.random.Generator, n_rows: int) -> tuple[Array, Array]:
        ways, width = self._ways(n_rows), self.n_features + 1
        values = np.sqrt(1.0 - self.shared * len(ways)) * rng.standard_normal((n_rows, width))
        for labels in ways:
            values += np.sqrt(self.shared) * rng.standard_normal((labels.max() + 1, width))[labels]
        X = np.ascontiguousarray(values[:, 1:])
        return X, self.predictor(X @ self.direction) + values[:, 0]

    def truth(
        self, loss: Loss, alpha: float, fit_intercept: bool, n_rows: int
    ) -> tuple[Array, Array]:
        """If two rows have correlation r, their residuals have r, and their slope scores r**2."""
        if loss != Gaussian():
            raise ValueError(
                'The truth of this population is known for the "gaussian" family only. Use that, '
                'or the "clustered" population.'
            )
        coef, sigma = super().truth(loss, alpha, fit_intercept, n_rows)
        ways, whole = self._ways(n_rows), self.shared * len(self._ways(n_rows))
        first = 1.0 - whole + self.shared * sum(map(_mean_cluster_size, ways))
        both = sum(_mean_cluster_size(a * n_rows + b) for a, b in product(ways, ways))
        second = 1.0 - whole**2 + self.shared**2 * both
        if not fit_intercept:  # then each residual holds it, and multiplies the columns by it
            unfitted = np.eye(len(coef)) * (_INTERCEPT / (1.0 + alpha)) ** 2
            return coef, second * sigma + (first - second) * unfitted
        scales = np.sqrt(np.r_[first, np.full(self.n_features, second)])
        return coef, sigma * np.outer(scales, scales)


def _mean_cluster_size(labels: Array) -> float:
    """The size of a row's cluster, on average over the rows."""
    return float(np.square(np.unique(labels, return_counts=True)[1]).sum() / len(labels))


class TwoWay(Grouped):
    """A panel with about as many firms as years, and a row for each pair."""

    def clusters(self, n_rows: int) -> Array:
        firm, year = np.divmod(np.arange(n_rows), max(round(n_rows**0.5), 2))
        return np.column_stack([firm, year]).astype(np.uint64)


class FewClusters(Grouped):
    """Ten clusters, whose sizes are as 1, 2, ... 10."""

    usual_features = 3  # the theory's covariance needs fewer terms than clusters

    def clusters(self, n_rows: int) -> Array:
        ends = np.cumsum(np.arange(1, 11)) / 55
        return np.searchsorted(ends, (np.arange(n_rows) + 0.5) / n_rows).astype(np.uint64)


BUILT_IN: dict[str, type[BuiltIn]] = {
    "logistic": Logistic,
    "ridge": Linear,
    "heteroscedastic": Heteroscedastic,
    "overdispersed": Overdispersed,
    "clustered": Clustered,
    "two-way": TwoWay,
    "few-clusters": FewClusters,
}
