"""Dask's scheduler setting, forked children and BLAS limits."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import dask
import dask.array as da
import pytest
from distributed import Client
from numpy.testing import assert_array_equal

from parerm import GLM
from tests.support import make_rows

X, Y = make_rows()


def where_it_ran(folder):
    """The processes and threads that read the rows of a fit, which must be the usual one."""

    def note(block):
        (folder / f"{os.getpid()} {threading.current_thread().name}").touch()
        return block

    lazy = da.from_array(X, chunks=(500, -1))
    coef = GLM("binomial").fit(lazy.map_blocks(note, meta=X[:0]), Y).coef_
    with dask.config.set(scheduler="threads", pool=None):
        assert_array_equal(coef, GLM("binomial").fit(lazy, Y).coef_)
    places = [path.name.split(" ", 1) for path in folder.iterdir()]
    return {int(pid) for pid, _ in places}, {name for _, name in places}


def test_threads_and_synchronous_come_before_the_current_client(client, tmp_path_factory):
    with dask.config.set(scheduler="synchronous"):
        found = where_it_ran(tmp_path_factory.mktemp("synchronous"))
    assert found == ({os.getpid()}, {threading.current_thread().name})
    with dask.config.set(scheduler="threads"):
        pids, names = where_it_ran(tmp_path_factory.mktemp("threads"))
    assert pids == {os.getpid()}
    assert threading.current_thread().name not in names


def test_a_client_that_is_not_the_default(cluster, tmp_path):
    with Client(cluster, set_as_default=False) as client, dask.config.set(scheduler=client):
        assert where_it_ran(tmp_path)[0] <= set(client.run(os.getpid).values())


def test_a_thread_pool(tmp_path):
    with ThreadPoolExecutor(1, "mine") as pool, dask.config.set(scheduler=pool):
        assert where_it_ran(tmp_path)[1] == {"mine_0"}


@pytest.mark.parametrize("key", ["scheduler", "pool", None])
def test_processes(tmp_path, key):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        setting = {key: pool} if key else {"scheduler": "processes", "num_workers": 1}
        with dask.config.set(setting):
            (pid,) = where_it_ran(tmp_path)[0]
    assert pid != os.getpid()


def run(script):
    """In a process of its own, so that nothing outlasts the test and a hang ends."""
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()


PRELUDE = """
import asyncio, multiprocessing, threading
import dask.array as da, numpy as np
from distributed import Client
from parerm import GLM

X = np.random.default_rng(0).normal(size=(400, 1))
HERE = dict(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0")

def fit(_=None):
    y = da.from_array(2 * X[:, 0], chunks=100)
    return round(GLM(n_shards=4, cov_type=None).fit(X, y).coef_[0], 6)
"""

FORKED = """
def fit_in_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(fit).get(60)

da.ones(8, chunks=1).sum().compute()
print(fit(), fit_in_child())
with Client(n_workers=1, **HERE):
    print(fit(), fit_in_child())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_a_forked_child_fits_after_its_parent():
    assert run(PRELUDE + FORKED) == ["2.0"] * 4


ASYNCHRONOUS = """
async def main():
    async with Client(n_workers=1, asynchronous=True, **HERE):
        try:
            fit()
        except ValueError as error:
            print(error)

asyncio.run(main())
"""


def test_an_asynchronous_client_is_refused():
    assert "Client is asynchronous" in " ".join(run(PRELUDE + ASYNCHRONOUS))


OTHER_THREADS = """
from concurrent.futures import ThreadPoolExecutor
import scipy.linalg
from threadpoolctl import threadpool_info, threadpool_limits
from parerm._engine.threads import single_blas_thread

def show():
    print({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})

threadpool_limits(2)  # from threadpoolctl 3.8, this makes OpenBLAS deaf to other threads
threads = [ThreadPoolExecutor(1) for _ in range(2)]
holders = [single_blas_thread() for _ in threads]
for thread, holder in zip(threads, holders):
    thread.submit(holder.__enter__).result()
    thread.submit(show).result()
threads[0].submit(holders[0].__exit__, None, None, None).result()
threads[1].submit(show).result()
threads[1].submit(holders[1].__exit__, None, None, None).result()
show()
threadpool_limits(1)
show()
"""


def test_any_thread_sets_and_lifts_the_blas_limit():
    assert run(OTHER_THREADS) == ["{1}", "{1}", "{1}", "{2}", "{1}"]
