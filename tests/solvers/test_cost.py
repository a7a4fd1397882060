"""Speed, guarded by counting the rows that sweeps read."""

from collections import Counter

import numpy as np
import pytest

from parerm import GLM
from parerm._design import Design
from parerm._shard.grams import expand_fused
from tests.solvers.test_sparse import make_sparse
from tests.support import make_rows


@pytest.fixture(params=["auto", "numpy"], ids=["compiled", "NumPy"])
def work(request, monkeypatch):
    """The rows whose predictor was formed, and those added to a Gram matrix, on each back end."""
    monkeypatch.setenv("PARERM_BACKEND", request.param)
    log, matvec, fused = [], Design.matvec, Design.fused_grams
    add_gram = Design.add_gram

    def count(name, original, kind, times=lambda *_: 1):
        def counted(self, *arguments):
            log.append((kind, self.n_rows * times(*arguments)))
            return original(self, *arguments)

        monkeypatch.setattr(Design, name, counted)

    count("matvec", matvec, "sweeps")
    count("add_gram", add_gram, "grams")
    count("fused_grams", fused, "grams", times=lambda weights, _: len(weights))

    def counted_expansion(shard, model, theta, request, sampler):
        n_grams = bool(request.hessian) + bool(request.meat)
        log.extend([("sweeps", len(shard)), ("grams", n_grams * len(shard))])
        return expand_fused(shard, model, theta, request, sampler)

    monkeypatch.setattr("parerm._shard.grams.expand_fused", counted_expansion)

    def in_sweeps(n_rows):
        totals = Counter()
        for kind, rows in log:
            totals[kind] += rows / n_rows
        return totals["sweeps"], totals["grams"]

    return in_sweeps


@pytest.fixture(scope="module")
def rows():
    return make_rows(300_000, 30)


@pytest.mark.parametrize(
    ("options", "sweeps", "grams"),
    [
        ({"family": "binomial", "cov_type": None}, 6.5, 0.15),
        ({"family": "binomial"}, 7.5, 2.15),
        ({"family": "binomial", "cov_type": None, "method": "average", "shuffle": False}, 9, 0.5),
        ({"family": "poisson", "cov_type": None}, 6.5, 0.15),
        ({"family": "gaussian", "cov_type": None}, 2.01, 1.01),
        ({"family": "binomial", "alpha": 0.001, "l1_ratio": 1.0}, 6.5, 0.15),
    ],
)
def test_sweeps_of_a_dense_fit(rows, work, options, sweeps, grams):
    GLM(**options, n_shards=2).fit(*rows)
    found_sweeps, found_grams = work(len(rows[1]))
    assert 1 <= found_sweeps <= sweeps
    assert grams / 3 < found_grams <= grams


def test_sorted_rows_cost_no_more(rows, work):
    X, y = rows
    GLM("binomial", cov_type=None, n_shards=4).fit(X[np.argsort(y)], np.sort(y))
    assert 1 <= work(len(y))[0] <= 6.5


def test_a_path_shares_its_sweeps(rows, work):
    GLM("binomial", l1_ratio=1.0, n_shards=2).path(*rows, alphas=50)
    assert 1 <= work(len(rows[1]))[0] <= 12


def test_a_wide_fit_forms_no_gram_matrix(work):
    GLM("binomial", alpha=1 / 50_000).fit(*make_sparse(50_000, 10_000, 20))
    sweeps, grams = work(50_000)
    assert 1 <= sweeps <= 32
    assert grams == 0
