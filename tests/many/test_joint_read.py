"""One sweep for several targets, against a sweep for each."""

from functools import partial

import numpy as np
import pytest

from parerm import losses
from parerm._design import Basis, Codes, Dense, Design
from parerm._kernels import allows_compiled, loops
from parerm._shard.expansion import Request
from parerm._shard.grams import expand
from parerm._shard.model import Model, choose_backend
from parerm._shard.rows import Shard
from parerm._shard.sample import LeverageDraw, Sampler
from parerm._shard.sums import RowMeans
from parerm._sharing import arrays_in, run_steps

pytestmark = pytest.mark.skipif(loops is None or not allows_compiled(), reason="it is compiled")
N_ROWS, N_TARGETS = 5003, 16


@pytest.fixture(params=[2, 4, 8])
def lanes(request):
    yield loops.limit_lanes(request.param)
    loops.limit_lanes(8)


@pytest.mark.parametrize("loss", [losses.Gaussian(), losses.Binomial(), losses.Poisson()])
@pytest.mark.parametrize(("width", "dtype"), [(0, float), (2, np.float32), (8, float)])
def test_each_target_gets_its_own_sums_and_sample(lanes, loss, width, dtype):
    rng, size = np.random.default_rng(width), width + 5
    # One cell has a single row, and another has none.
    rare = np.append(3, rng.choice(3, N_ROWS - 1, p=[0.9, 0.09, 0.01]))
    dense = [Dense(rng.normal(size=(N_ROWS, width)).astype(dtype), np.arange(5, size))] * (
        width > 0
    )
    parts = (
        *dense,
        Codes(rare, np.arange(1, 4)),
        Codes(rng.integers(2, size=N_ROWS), np.array([4])),
    )
    vectors = (None,) * 3 if width == 8 else (*rng.uniform(0.5, 2.0, (3, N_ROWS)),)
    centre = np.append(np.zeros(5), rng.normal(size=width))
    model = Model(loss, 7000.0, centre, False, 1, choose_backend(1))
    request = Request(basis=Basis.identity(np.ones(size, dtype=bool)), flat_below=0.05)
    y, thetas = rng.integers(2, size=(N_TARGETS, N_ROWS)), rng.normal(size=(N_TARGETS, size))
    directions, found = rng.normal(size=(N_TARGETS // 2, size, 8)), {}

    def read(k):
        # Pairs of targets measure leverage alike, and the first would give too many rows.
        probes = np.column_stack([thetas[k], directions[k // 2]])
        draw = LeverageDraw(probes, RowMeans(1.0, 1.0, 1.0), 0.1, 5, 1e-6 if k else 1.0)
        sampler = Sampler(draw, model, N_ROWS, keeps_gradients=width == 2)
        shard = Shard(Design(N_ROWS, size, parts), 1.0 * y[k], *vectors, position=3)
        found[k] = expand(shard, model, thetas[k], request, sampler), sampler.picks(3), sampler
        return found[k]

    run_steps([partial(read, k) for k in range(N_TARGETS)], lambda k: True, parts, vectors)
    joint = dict(found)
    assert joint[0][2]._settled is None
    assert sum(sampler._settled is not None for *_, sampler in joint.values()) >= 12
    for k, (sums, picks, sampler) in joint.items():
        own_sums, own_picks, own = read(k)
        for mine, theirs in zip(
            arrays_in((sums, picks, sampler.gradients)),
            arrays_in((own_sums, own_picks, own.gradients)),
            strict=True,
        ):
            np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-12 * abs(theirs).max())
        assert vars(sums.means) == pytest.approx(vars(own_sums.means), nan_ok=True)
        assert vars(picks.extremes) == pytest.approx(vars(own_picks.extremes))
        assert (sums.loss, sums.meat.weight) == pytest.approx((own_sums.loss, own_sums.meat.weight))
