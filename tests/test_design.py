import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from parerm._design import Basis, Codes, Dense, Design, Sparse
from parerm._shard.expansion import Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.moments import measure
from parerm._shard.rows import Shard
from parerm._shard.sums import gradient_sums
from parerm.losses import Binomial


@pytest.fixture(params=["C", "F"])
def design_and_matrix(request):
    """Every kind of part, with interleaved terms, beside the plain matrix that it stands for."""
    rng = np.random.default_rng(0)
    numbers = np.asarray(rng.normal(3, 1, (200, 2)), order=request.param)
    thin = sparse.random_array((200, 3), density=0.3, rng=rng, format="csr")
    first, second = rng.integers(0, 3, 200), rng.integers(0, 4, 200)
    parts = (
        Dense(numbers, np.array([1, 4])),
        Sparse(thin, np.array([5, 6, 7])),
        Codes(first, np.array([2, 3])),
        Codes(second, np.array([8, 9, 10])),
    )
    columns = [np.ones(200), numbers[:, 0], np.eye(3)[first, 1:], numbers[:, 1], thin.toarray()]
    return Design(200, 11, parts), np.column_stack([*columns, np.eye(4)[second, 1:]])


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_products_equal_the_plain_matrix(design_and_matrix, outputs):
    design, matrix = design_and_matrix
    rng = np.random.default_rng(1)
    coef, residual = rng.normal(size=(11, *outputs)), rng.normal(size=(200, *outputs))
    assert_allclose(design.matvec(coef), matrix @ coef)
    assert_allclose(design.rmatvec(residual), matrix.T @ residual)


@pytest.mark.parametrize("shift", [0.0, -0.5, -1.0])
def test_gram_takes_weights_of_either_sign(design_and_matrix, shift):
    design, matrix = design_and_matrix
    weights = np.random.default_rng(2).random(200) + shift
    gram = np.zeros((11, 11))
    design.add_gram(weights, gram, design.scratch())
    assert_allclose(gram, (matrix.T * weights) @ matrix, atol=1e-11)
    assert_allclose(design.moments(weights, design.scratch())[1], np.diag(gram), atol=1e-11)


def test_sums_add_across_shards_and_an_empty_shard_is_zero(design_and_matrix):
    design, matrix = design_and_matrix
    rng = np.random.default_rng(3)
    whole = Shard(design, rng.integers(0, 2, 200) * 1.0, rng.random(200), rng.normal(size=200))
    pieces = [whole.take(rows) for rows in (slice(0, 70), slice(70, 70), np.arange(70, 200))]
    model, theta = Model(Binomial(), whole.weight, np.zeros(11), False), rng.normal(size=11) / 5
    slopes = Binomial().gradient(whole.target, matrix @ theta + whole.offset)

    first, empty, last = (gradient_sums(piece, model, theta) for piece in pieces)
    assert_allclose(
        (first + empty + last).gradient, (whole.weights * slopes) @ matrix / whole.weight
    )

    first, empty, last = map(measure, pieces)
    spread = (first + empty + last).terms
    mean = np.average(matrix, axis=0, weights=whole.weights)
    assert_allclose(spread.mean, mean)
    variance = np.average((matrix - mean) ** 2, axis=0, weights=whole.weights)
    assert_allclose(spread.variance, variance, atol=1e-14)


def test_sums_in_a_basis_are_the_plain_sums_transformed(design_and_matrix):
    design, _ = design_and_matrix
    rng = np.random.default_rng(4)
    shard = Shard(design, rng.integers(0, 2, 200) * 1.0)
    model, theta = Model(Binomial(), 200.0, np.zeros(11), False), rng.normal(size=11) / 5
    change, columns = np.eye(11), np.array([4, 9])
    change[:4, columns] = rng.normal(size=(4, 2))
    identity = Basis.identity(np.ones(11, dtype=bool))
    basis = identity.replacing(columns, change[:, columns])
    plain, changed = (expand(shard, model, theta, Request(basis=b)) for b in (identity, basis))
    assert_allclose(changed.gradient, plain.gradient @ change)
    assert_allclose(changed.hessian, change.T @ plain.hessian @ change, atol=1e-13)
    assert_allclose(changed.meat.outer, change.T @ plain.meat.outer @ change, atol=1e-13)
    assert_allclose(basis.expand(basis.coordinates(theta)), theta)


def test_a_quadratic_form_of_each_row():
    rng = np.random.default_rng(0)
    parts = (
        Dense(rng.normal(size=(50, 2)), np.array([1, 4])),
        Codes(rng.integers(3, size=50), np.array([2, 3])),
        Codes(rng.integers(4, size=50), np.array([5, 6, 7])),
    )
    root = rng.normal(size=(8, 8))
    for design in (Design(50, 8, parts), Design(50, 8, parts[1:])):
        expected = np.square(design.matvec(root)).sum(axis=1)
        np.testing.assert_allclose(design.quadratic(root @ root.T), expected)
