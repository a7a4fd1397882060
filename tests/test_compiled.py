"""The compiled loops, against plain NumPy and against independent fits."""

import subprocess
import sys

import numpy as np
import pytest
import statsmodels.api as sm
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from parerm import GLM
from parerm._design import Compiled, Dense
from parerm._kernels import loops
from parerm._shard.model import CompiledBackend
from parerm.losses import Binomial, Poisson
from tests.support import coefficients, dummies, make_rows, make_table, peak_bytes


def unaligned(values):
    room = np.empty(values.nbytes + 3, np.uint8)[3:].view(values.dtype).reshape(values.shape)
    room[...] = values
    return room


def in_records(values):
    records = np.zeros(len(values), [("tag", "u1"), ("row", "f8", values.shape[1:])])
    records["row"] = values
    return records["row"]


LAYOUTS = {
    "by row": lambda X: X,
    "by column": np.asfortranarray,
    "single": lambda X: X.astype(np.float32),
    "single by column": lambda X: np.asfortranarray(X, np.float32),
    "some columns": lambda X: np.hstack([X, X])[:, : X.shape[1]],
    "some rows by column": lambda X: np.asfortranarray(np.vstack([X, X]))[: len(X)],
    "every other column": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1],
    "one row repeated": lambda X: np.broadcast_to(X[0], X.shape),
    "big-endian": lambda X: X.astype(">f8"),
    "integers": lambda X: X.astype(np.int16),
    "unaligned": unaligned,
    "in records": in_records,
}


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.delenv("PARERM_BACKEND", raising=False)


@pytest.fixture(params=[2, 4, 8])
def lanes(request):
    if loops.limit_lanes(request.param) == request.param:
        yield
        loops.limit_lanes(8)
    else:
        loops.limit_lanes(8)
        pytest.skip("this processor has no such vectors")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 7), (9, 1), (131, 15), (70, 16), (2503, 35), (9, 260)]
)
def test_products_equal_numpys(layout, shape, lanes):
    rng = np.random.default_rng(0)
    values, centre = LAYOUTS[layout](rng.normal(3, 5, shape)), rng.normal(size=shape[1])
    part, plain = Compiled.of(Dense(values, np.arange(shape[1])), centre), values - centre
    coef, by, scratch = rng.normal(size=shape[1]), rng.normal(size=shape[0]), np.empty(values.size)
    y, offset = rng.random(shape[0]), rng.normal(size=shape[0])
    eta = plain @ coef + offset
    pairs = [
        (part.matvec(coef), plain @ coef),
        (part.rmatvec(by), by @ plain),
        (part.square_matvec(coef, scratch), plain**2 @ coef),
        *zip(part.moments(by, scratch), (by @ plain, by @ plain**2), strict=True),
        *zip(part.margin_and_gram(by, scratch), (by @ plain, plain.T * by @ plain), strict=True),
        *zip(
            part.loss_and_gradient(coef, "binomial", y, by, offset),
            (by @ (np.logaddexp(0, eta) - y * eta), by * (special.expit(eta) - y) @ plain),
            strict=True,
        ),
    ]
    probes = rng.normal(size=(shape[1] + 1, 9))
    probed = plain @ probes[1:] + probes[0]
    expected = probed[:, 0], np.square(probed[:, 1:]).sum(axis=1)
    pairs += zip(part.probe(probes[1:], probes[0]), expected, strict=True)
    bordered = np.c_[plain, np.ones(shape[0])]
    matrices, products = part.grams([by, y], [y, by])
    pairs.append((matrices, [bordered.T * weights @ bordered for weights in (by, y)]))
    pairs.append((products, [y, by] @ bordered))
    for found, expected in pairs:
        assert_allclose(found, expected, rtol=0, atol=1e-12 * np.abs(expected).max())


def test_a_huge_centre_costs_no_digits():
    gaps = np.random.default_rng(0).integers(-5, 5, (999, 6)).astype(float)
    part, ones = Compiled(gaps + 1e15, np.arange(6), np.full(6, 1e15)), np.ones(999)
    assert_array_equal(part.matvec(ones[:6]), gaps.sum(axis=1))
    assert_array_equal(part.rmatvec(ones), gaps.sum(axis=0))
    assert_array_equal(part.moments(ones, ones)[1], np.square(gaps).sum(axis=0))
    assert_array_equal(part.margin_and_gram(ones, ones)[1], gaps.T @ gaps)


def losses_and_slopes(name, y, eta):
    loss = {"binomial": Binomial(), "poisson": Poisson()}[name]
    return CompiledBackend().derivatives(loss, np.full(len(eta), y), eta, order=1)


def test_losses_keep_their_digits_far_into_the_tails(lanes):
    sizes = np.r_[0, np.geomspace(1e-20, 700, 5000)]
    eta = np.r_[sizes, -sizes]
    for y, sign in ((0.0, 1), (1.0, -1)):
        values, slopes = losses_and_slopes("binomial", y, eta)
        assert_allclose(values, np.logaddexp(0, sign * eta), rtol=1e-15)
        assert_allclose(slopes, sign * special.expit(sign * eta), rtol=1e-15)
    assert_allclose(losses_and_slopes("poisson", 0.0, eta), [np.exp(eta)] * 2, rtol=1e-15)


def test_overflow_and_nan_are_not_hidden(lanes):
    eta = np.array([-1e300, 1e300, np.nan])
    assert_array_equal(losses_and_slopes("poisson", 0.0, eta)[0], [0, np.inf, np.nan])
    assert_array_equal(losses_and_slopes("binomial", 0.0, eta)[0], [0, 1e300, np.nan])


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"method": "admm"}])
@pytest.mark.parametrize("family", ["Binomial", "Poisson", "Gaussian"])
def test_a_weighted_table_with_an_offset_equals_statsmodels(family, options):
    table, rng = make_table(60_000), np.random.default_rng(1)
    y, offset, weights = table.pop("y"), rng.normal(0, 0.2, 60_000), rng.uniform(0.5, 2, 60_000)
    model = GLM(family.lower(), n_shards=3, tol=1e-5, cov_type="HC0", **options)
    model.fit(table, y, sample_weight=weights, offset=offset)
    design, kind = sm.add_constant(dummies(table)), getattr(sm.families, family)()
    peer = sm.GLM(y, design, kind, offset, var_weights=weights).fit(cov_type="HC0", tol=1e-12)
    assert_allclose(coefficients(model), peer.params, rtol=0, atol=1e-5 * peer.bse.max())
    assert_allclose(model.coef_table()["std_error"], peer.bse, rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_named(bad):
    X, y = make_rows()
    X[1234, 2] = bad
    with pytest.raises(ValueError, match="1,234"):
        GLM("binomial").fit(X, y)


def test_a_subclass_keeps_its_own_loss():
    class Shifted(Binomial):
        def value(self, y, eta):
            return Binomial().value(y, eta + 1)

        def gradient(self, y, eta):
            return Binomial().gradient(y, eta + 1)

        def hessian(self, y, eta):
            return Binomial().hessian(y, eta + 1)

    X, y = make_rows(100_000)
    shifted, plain = (GLM(loss, cov_type=None).fit(X, y) for loss in (Shifted(), Binomial()))
    assert shifted.intercept_ == pytest.approx(plain.intercept_ - 1, abs=1e-3)


@pytest.fixture(scope="module")
def large():
    return make_rows(200_000, 50)


@pytest.fixture
def cells_read(monkeypatch):
    """The cells that each compiled loop has read."""
    log, run = [], Compiled._run

    def counted(self, name, *arguments):
        log.append((name, self.values.size))
        return run(self, name, *arguments)

    monkeypatch.setattr(Compiled, "_run", counted)
    return lambda *names: sum(size for name, size in log if not names or name in names)


@pytest.mark.parametrize(
    ("family", "cov_type", "reads", "grams"),
    [
        ("binomial", None, 7, 0.2),
        ("binomial", "auto", 9, 1.2),
        ("poisson", None, 7, 0.2),
        ("gaussian", None, 3, 1),
    ],
)
def test_reads_of_a_large_fit(large, cells_read, family, cov_type, reads, grams):
    X, y = large
    GLM(family, cov_type=cov_type).fit(X, y)
    assert 3 <= cells_read() / X.size <= reads
    assert grams / 5 < cells_read("grams", "expand") / X.size <= grams


@pytest.mark.parametrize("layout", ["by row", "by column", "single", "unaligned"])
def test_large_rows_are_read_where_they_lie(large, layout):
    X = LAYOUTS[layout](large[0])
    assert np.shares_memory(Compiled.of(Dense(X, np.arange(50)), None).values, X)
    model = GLM("binomial", n_shards=2).fit(X, large[1])
    assert peak_bytes(lambda: model.fit(X, large[1])) < 0.3 * large[0].nbytes


def test_workers_give_the_bits_of_threads(large, cluster):
    on_threads = GLM("binomial", n_shards=4).fit(*large).coef_table()
    with Client(cluster):
        assert GLM("binomial", n_shards=4).fit(*large).coef_table().equals(on_threads)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gaussian"])
def test_both_back_ends_give_one_fit_and_the_route_names_them(monkeypatch, family):
    table = make_table(60_000)
    fast = GLM(family, tol=1e-7).fit(table, "y")
    monkeypatch.setenv("PARERM_BACKEND", "numpy")
    monkeypatch.setattr(Compiled, "_run", None)
    plain = GLM(family, tol=1e-7).fit(table, "y")
    assert fast.report_.route.endswith("compiled back end")
    assert plain.report_.route.endswith("NumPy back end")
    assert_allclose(fast.coef_table().iloc[:, :2], plain.coef_table().iloc[:, :2], rtol=1e-7)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("PARERM_BACKEND", "numba")
    with pytest.raises(ValueError, match='PARERM_BACKEND must be "auto" or "numpy", but it is'):
        GLM().fit(make_table(100), "y")


def test_an_install_without_the_loops_uses_numpy():
    script = """
import sys, numpy, parerm
sys.modules["parerm._kernels._loops"] = None
X = numpy.random.default_rng(0).random((500, 4))
print(parerm.GLM("binomial").fit(X[:, 1:], X[:, 0] < 0.5).report_.route)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.endswith("NumPy back end\n")
