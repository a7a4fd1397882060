import logging

import pytest
from distributed import Client, LocalCluster

from parerm._engine.runners import current_client


@pytest.fixture(scope="session")
def cluster():
    """Two real worker processes, on loopback."""
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture(params=["threads", "cluster"])
def anywhere(request):
    """Run the test on Dask's threads, and again on the cluster."""
    return request.getfixturevalue("client") if request.param == "cluster" else None


@pytest.fixture(autouse=True)
def no_client_is_left_behind():
    yield
    assert current_client() is None
