"""An expansion's algebra, against the expansion of the same rows formed directly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from parerm._design import Basis, Dense, Design
from parerm._shard.expansion import Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import term_positions
from parerm.losses import Gaussian, Multinomial


def expansion(X, y, loss, coef, centre):
    """At coefficients of the plain columns, with one column of them for each output."""
    theta = coef.copy()
    theta[0] += centre @ coef
    design = Design(len(X), len(centre), (Dense(X, np.arange(1, len(centre))),))
    model = Model(loss, 1.0, centre, False, coef.shape[1])
    basis = Basis.identity(np.ones(coef.size, dtype=bool))
    return expand(Shard(design, y), model, theta.ravel(), Request(basis=basis))


def assert_same(found, expected, *names):
    for name in ("n_rows", "point", "loss", "gradient", "hessian", "plain_diagonal"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-10)
    for name in names:
        assert_allclose(getattr(found.meat, name), getattr(expected.meat, name), atol=1e-10)


@pytest.mark.parametrize(("loss", "n_outputs"), [(Gaussian(), 1), (Multinomial(), 3)])
def test_rows_with_their_own_terms_add_up(loss, n_outputs):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(50, 3)), rng.integers(0, 3, 50).astype(float)
    X[30:, 1] = 0.0
    coef = rng.normal(size=(4, n_outputs)) * [[1], [1], [0], [1]]
    centre, names = np.array([0, 1.0, 0, 3]), ["intercept", "a", "b", "c"]
    first = expansion(X[:30], y[:30], loss, coef, centre)
    second = expansion(X[30:, [2, 0]], y[30:], loss, coef[[0, 3, 1]], centre[[0, 3, 1]])
    total = first + second.in_terms(term_positions(["intercept", "c", "a"], names))
    assert_same(total, expansion(X, y, loss, coef, centre), "outer", "first", "weight")


def test_least_squares_moves_exactly():
    rng = np.random.default_rng(1)
    X, y, (here, there) = rng.normal(size=(50, 3)), rng.normal(size=50), rng.normal(size=(2, 4, 1))
    moved = expansion(X, y, Gaussian(), there, np.zeros(4)).moved_to(here.ravel())
    assert_same(moved, expansion(X, y, Gaussian(), here, np.zeros(4)))
