"""The loop that forms a whole expansion, against NumPy's sweep and against plain sums."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special

from parerm import GLM
from parerm._design import Basis, Codes, Dense, Design
from parerm._shard.expansion import ROUNDING, Request
from parerm._shard.grams import expand
from parerm._shard.model import Backend, CompiledBackend, Model
from parerm._shard.rows import Shard
from parerm._shard.sample import LeverageDraw, Sampler
from parerm._shard.sums import RowMeans
from parerm.losses import Binomial, Gaussian, Poisson
from tests.support import make_rows
from tests.test_compiled import compiled, lanes  # noqa: F401

pytestmark = pytest.mark.usefixtures("lanes")


def shard_of(X, y, **vectors):
    width = X.shape[1]
    return Shard(Design(len(X), width + 1, (Dense(X, np.arange(1, width + 1)),)), y, **vectors)


def with_factors(shard, n_levels, rng):
    """The terms of all parts are mixed, as an interaction's may be."""
    dense, widths = shard.design.dense, [len(shard.design.dense.terms), *n_levels]
    own, *others = np.split(1 + rng.permutation(sum(widths)), np.cumsum(widths)[:-1])
    parts = [Dense(dense.values, np.sort(own))] * bool(len(own))
    parts += [Codes(rng.integers(0, len(t) + 1, len(shard), "u2"), np.sort(t)) for t in others]
    return shard.with_design(Design(len(shard), 1 + sum(widths), tuple(parts)))


def model_of(shard, loss):
    centre = np.zeros(shard.design.n_terms)
    if (dense := shard.design.dense) is not None:
        centre[dense.terms] = np.median(dense.values, axis=0)
    return Model(loss, 3 * shard.weight, centre, True, 1, CompiledBackend())


def request_for(shard, **options):
    return Request(basis=Basis.identity(np.ones(shard.design.n_terms, bool)), **options)


def numbers_of(sums):
    meat = () if sums.meat is None else vars(sums.meat).values()
    means = replace(sums.means, pearson=0.0)
    parts = [sums.loss, sums.gradient, sums.hessian, *meat, *vars(means).values()]
    return [part for part in parts if part is not None]


@pytest.mark.parametrize("loss", [Binomial(), Poisson(), Gaussian()])
@pytest.mark.parametrize("shape", [(1, 1), (50, 0), (33, 7), (1000, 16)])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n_levels", [(), (1,), (3, 300, 2)])
def test_sums_and_chances_equal_numpys(loss, shape, is_weighted, n_levels):
    rng, (n_rows, width) = np.random.default_rng(0), shape
    vectors = dict(zip(("weights", "repeats"), rng.uniform(1e50, 3e50, (2, n_rows)), strict=True))
    vectors["offset"] = rng.choice([0.1, -30.0, 1.0], n_rows)
    X, y = rng.normal(2, 1, shape), rng.choice([0, 0.5, 1], n_rows)
    shard = shard_of(X, y, **(vectors if is_weighted else {}))
    shard, size = with_factors(shard, n_levels, rng), 1 + width + sum(n_levels)
    model, theta = model_of(shard, loss), rng.normal(0, 0.3, size)
    probes = np.column_stack([theta, rng.normal(size=(size, 7))])
    draw, level = LeverageDraw(probes, RowMeans(1, 2, 3), 0.1, 0), 1e-7 * (loss != Gaussian())
    for hessian, meat in (("loss", True), ("gram", False), (None, True), (None, False)):
        request = request_for(shard, hessian=hessian, meat=meat, flat_below=level)
        samplers = [Sampler(draw, model, n_rows) for _ in range(2)]
        plain = expand(shard, replace(model, backend=Backend()), theta, request, samplers[0])
        for sampler in (samplers[1], None):
            fused = expand(shard, model, theta, request, sampler)
            for found, expected in zip(numbers_of(fused), numbers_of(plain), strict=True):
                assert_allclose(found, expected, rtol=0, atol=1e-12 * np.abs(expected).max())
        assert_allclose(samplers[1].terms, samplers[0].terms, rtol=1e-12)


def two_columns(gap):
    return lambda X: np.c_[X[:, 0] + gap * X[:, 1], X[:, 0], X[:, 2:]]


def with_outlier(X):
    X[5] = 1e7
    return X


# Whether products of floats are good enough for such columns.
COLUMNS = {
    "plain": (lambda X: X, True),
    "few values": (lambda X: 0.1 * np.sign(X) + 0.3, True),
    "close": (two_columns(0.2), True),
    "closer": (two_columns(1e-3), False),
    "outlier": (with_outlier, False),
    "huge": (lambda X: 1e25 * X, False),
    "tiny": (lambda X: 1e-25 * X, False),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_floats_stay_within_their_bound_or_give_way_to_doubles(kind):
    rng, (change, is_rounded) = np.random.default_rng(0), COLUMNS[kind]
    X, y = change(rng.normal(size=(20_000, 6))), rng.integers(0, 2, 20_000).astype(float)
    shard, theta = shard_of(X, y), np.r_[0.3, np.zeros(6)]
    model = model_of(shard, Binomial())
    rounded, exact = (
        expand(shard, model, theta, request_for(shard, may_round=flag)) for flag in (True, False)
    )
    assert_array_equal(rounded.gradient, exact.gradient)
    assert np.array_equal(rounded.hessian, exact.hessian) != is_rounded
    if is_rounded:
        for pair in ((rounded.hessian, exact.hessian), (rounded.meat.outer, exact.meat.outer)):
            assert np.abs(linalg.eigvalsh(*pair) - 1).max() < ROUNDING


@pytest.mark.parametrize("cache", [True, False])
def test_a_fine_tol_gets_errors_in_doubles(cache):
    X, y = make_rows(200_000, 8)
    table = GLM("binomial", tol=1e-9, cache=cache, cov_type="HC0").fit(X, y).coef_table()
    design = np.c_[np.ones(len(X)), X]
    chance = special.expit(design @ table.estimate)
    bread = np.linalg.inv(design.T * (chance * (1 - chance)) @ design)
    covariance = bread @ (design.T * (chance - y) ** 2 @ design) @ bread
    assert_allclose(table.std_error, np.sqrt(covariance.diagonal()), rtol=1e-11)
