"""Differences of the gamma function's logarithm and its derivatives, at ``size + y`` and ``size``.

Near Poisson's limit the size is huge, and plain differences would be all rounding. So each leaves
out its leading term, and takes the rest from Stirling's series.
"""

import math
from collections.abc import Callable

from parerm._lazy import Array, np, special

# From here, the series' next term is below 1e-16.
_LARGE = 40.0


def log_rising(y: Array, size: float) -> Array:
    """``log(gamma(size + y) / gamma(size) / size**y)``."""
    if size < _LARGE:
        return np.asarray(special.gammaln(y + size) - math.lgamma(size) - y * math.log(size))

    def rest(x: Array | float) -> Array:
        return np.asarray(np.polyval([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], x**-2.0) / x)

    return np.asarray((y + size - 0.5) * np.log1p(y / size) - y + (rest(y + size) - rest(size)))


def digamma_gap(y: Array, size: float) -> Array:
    """The change in ``digamma(x) - log(x)``."""
    series = [1 / 240, 0, -1 / 252, 0, 1 / 120, 0, -1 / 12, -1 / 2, 0]
    return _gap(lambda x: special.digamma(x) - np.log(x), series, y, size)


def trigamma_gap(y: Array, size: float) -> Array:
    """The change in ``trigamma(x) - 1 / x``."""
    series = [-1 / 30, 0, 1 / 42, 0, -1 / 30, 0, 1 / 6, 1 / 2, 0, 0]
    return _gap(lambda x: special.polygamma(1, x) - 1.0 / x, series, y, size)


def _gap(exact: Callable[[Array], Array], series: list[float], y: Array, size: float) -> Array:
    """The targets are whole numbers, and usually few enough to be looked up."""
    is_few = y.max(initial=0) < len(y)
    x = size + (np.arange(y.max(initial=0) + 1) if is_few else np.append(0.0, y))
    values = np.polyval(series, 1.0 / x)
    values[x < _LARGE] = exact(x[x < _LARGE])
    return np.asarray((values.take(y.astype(np.intp)) if is_few else values[1:]) - values[0])
