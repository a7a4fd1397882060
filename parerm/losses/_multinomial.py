"""The loss for any number of classes."""

from dataclasses import dataclass

from parerm._lazy import Array, np
from parerm.losses._base import FusedLoss
from parerm.losses._family import Family
from parerm.losses._links import SOFTMAX


@dataclass(frozen=True)
class Multinomial(FusedLoss):
    """The cross-entropy of a softmax.

    ``y`` holds each row's class as a position, and ``eta`` has the shape (n_rows, n_classes).
    So has the gradient, and the second derivative has (n_rows, n_classes, n_classes).
    """

    _link = SOFTMAX

    def _declare_family(self) -> Family:
        return self._family(
            name="multinomial", takes_labels=True, has_output_per_class=True, is_likelihood=True
        )

    def _fused(self, y: Array, eta: Array) -> tuple[Array, Array]:
        # With the classes along the first axis, every reduction runs over long rows.
        shifted = np.ascontiguousarray(eta.T) - _largest(eta)
        own = y.astype(np.intp) * len(y) + np.arange(len(y))
        own_shifted = shifted.ravel().take(own)
        odds = np.exp(shifted, out=shifted)
        own_odds = odds.ravel().take(own)
        # Summing the other classes keeps a tiny residual accurate, where 1 - p would not.
        odds.ravel()[own] = 0.0
        others = odds.sum(axis=0)
        odds.ravel()[own] = -others
        odds /= others + own_odds
        return np.log1p(others + (own_odds - 1.0)) - own_shifted, odds.T

    def hessian(self, y: Array, eta: Array) -> Array:
        probabilities = np.ascontiguousarray(self.mean(eta).T)
        hessian = -probabilities[:, None] * probabilities
        diagonal = np.einsum("jji->ji", hessian)
        diagonal[...] = 0.0
        diagonal[...] = -hessian.sum(axis=0)
        return np.asarray(hessian.transpose(2, 0, 1))


def _largest(eta: Array) -> Array:
    largest = eta[:, 0].copy()
    for column in eta.T[1:]:
        np.maximum(largest, column, out=largest)
    return largest
