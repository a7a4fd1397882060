import subprocess
import sys
import threading
import time
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

from parerm import GLM
from tests.support import make_rows


@pytest.mark.parametrize("method", ["refine", "average"])
@pytest.mark.parametrize("lazy", [False, True])
def test_the_bits_do_not_depend_on_the_workers(method, lazy, cluster):
    X, y = make_rows(120_000, 8)
    X = da.from_array(X, chunks=(20_000, 8)) if lazy else X

    def fit():
        model = GLM("binomial", method=method, n_shards=11).fit(X, y)
        return model.coef_table().to_numpy(), model.report_.rounds, model.report_.bytes_sent

    with dask.config.set(num_workers=1):
        expected = fit()
    with dask.config.set(num_workers=3):
        results = [fit()]
    with Client(cluster):
        results.append(fit())
    for table, *cost in results:
        assert_array_equal(table, expected[0])
        assert tuple(cost) == expected[1:]


def test_the_work_runs_on_the_cluster(client):
    def n_executed():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = n_executed()
    report = GLM("binomial", n_shards=3).fit(*make_rows()).report_
    assert n_executed() - before >= 3 * report.rounds


def test_lazy_input_is_computed_once():
    X, y = make_rows()
    loads = []

    def load(block):
        loads.append(len(block))
        return block

    lazy = da.from_array(np.c_[X, y], chunks=(500, 5)).map_blocks(load, meta=X[:0])
    report = GLM("binomial", n_shards=3).fit(lazy[:, :4], lazy[:, 4]).report_
    assert loads == [500] * 4
    assert report.data_reads == 1


OVERLAPPING = """
import scipy.linalg
from threadpoolctl import threadpool_info, threadpool_limits
from parerm._engine.threads import single_blas_thread

threadpool_limits(2)
first, second = single_blas_thread(), single_blas_thread()
first.__enter__()
second.__enter__()
for holder in (first, second):
    holder.__exit__(None, None, None)
    print({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})
"""


def test_overlapping_thread_limits_are_lifted():
    # In a process of its own, so that the limit of 2 does not outlast the test.
    printed = subprocess.check_output([sys.executable, "-c", OVERLAPPING], text=True)
    assert printed.split() == ["{1}", "{2}"]


def test_no_task_outlives_a_failed_fit():
    X, y = make_rows()
    has_started, ended = threading.Event(), []

    def load(block, block_id=None):
        if block_id[0]:
            assert has_started.wait(30)
            block = block * np.nan
        return block

    def slow_clean(chunk, roles):
        if not np.isfinite(chunk.features).all():
            raise ValueError("bad rows")
        has_started.set()
        time.sleep(0.5)
        ended.append(True)

    lazy = da.from_array(X, chunks=(1000, 4)).map_blocks(load, meta=X[:0])
    with (
        dask.config.set(num_workers=2),
        mock.patch("parerm._data.loading.clean", slow_clean),
        pytest.raises(ValueError, match="bad rows"),
    ):
        GLM("binomial").fit(lazy, y)
    assert ended


def test_progress_goes_to_standard_error(capsys, anywhere):
    report = GLM("binomial", n_shards=3, progress=True).fit(*make_rows()).report_
    printed = capsys.readouterr()
    assert not printed.out
    assert f"Round {report.rounds}" in printed.err
