"""Real worker processes that die, join and leave, and a real scheduler that is lost."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import cloudpickle
import dask
import dask.array as da
import joblib
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client, Event, LocalCluster
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_info

import parerm
from parerm import GLM, LogisticRegression
from parerm._cli import main
from parerm._engine import cluster as on_cluster
from parerm._engine.meter import Meter
from parerm._estimators.parameters import METHODS
from parerm._files import parquet, read
from tests.support import make_rows

X, Y = make_rows(12_000, 4)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def local_cluster(n_workers, **settings):
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
        **settings,
    )


@pytest.fixture(scope="module")
def expendable():
    """A cluster whose nannies start a new worker for each one that dies."""
    # Dask would otherwise close a nanny whose worker is down 15 s after an earlier death.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}):
        cluster = local_cluster(2)
        yield cluster
        # On a busy machine, Dask 2025.5 may never finish closing once workers have been killed.
        with suppress(TimeoutError):
            cluster.close(timeout=30)


@pytest.fixture
def at_round(monkeypatch):
    """Do something as a round is about to be sent, once."""
    actions, start_round = {}, Meter.start_round

    def start(meter, label, n_tasks):
        start_round(meter, label, n_tasks)
        if label != "reading" and n_tasks > 1:
            actions.pop(meter.rounds, lambda: None)()

    monkeypatch.setattr(Meter, "start_round", start)
    yield actions.__setitem__
    assert not actions, "the fit never reached that round"


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    table = pd.DataFrame(X).add_prefix("x").assign(y=Y)
    for k in range(4):
        table[3_000 * k : 3_000 * (k + 1)].to_parquet(tmp_path / f"part-{k}.parquet", index=False)
    return tmp_path


def fit(*arguments, **settings):
    return GLM("binomial", **settings).fit(*arguments).coef_table()


def kill_the_fullest(client):
    held = client.has_what()
    fullest = max(held, key=lambda worker: len(held[worker]))
    os.kill(client.run(os.getpid, workers=[fullest])[fullest], signal.SIGKILL)


def is_empty(client):
    tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    return not tasks and not any(client.run(lambda dask_worker: len(dask_worker.data)).values())


@pytest.mark.parametrize("method", METHODS)
def test_rows_in_memory_survive_a_killed_worker(method, expendable, at_round):
    expected = fit(X, Y, method=method, n_shards=4)
    with Client(expendable) as client:
        at_round(2, lambda: kill_the_fullest(client))
        assert_array_equal(fit(X, Y, method=method, n_shards=4), expected)


def test_cached_rows_with_a_target_in_memory_survive_a_killed_worker(expendable, at_round):
    lazy = da.from_array(X, chunks=(1_000, 4))
    expected = fit(lazy, Y, n_shards=5)
    with Client(expendable) as client:
        at_round(3, lambda: kill_the_fullest(client))
        assert_array_equal(fit(lazy, Y, n_shards=5), expected)


def test_a_worker_may_die_in_the_middle_of_a_read(expendable, tmp_path):
    driver, fuse = os.getpid(), tmp_path / "fuse"
    fuse.touch()

    def load(block, block_id):
        if block_id[0] == 7 and os.getpid() != driver and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    lazy = da.from_array(X, chunks=(1_000, 4)).map_blocks(load, meta=X[:0])
    expected = fit(lazy, Y, cache=False)
    with Client(expendable):
        assert_array_equal(fit(lazy, Y, cache=False), expected)
    assert not fuse.exists()


def test_a_shard_that_kills_its_workers_is_an_error(expendable, monkeypatch):
    monkeypatch.setattr(expendable.scheduler, "allowed_failures", 0)
    lazy = da.from_array(X).map_blocks(lambda _: os.kill(os.getpid(), signal.SIGKILL), meta=X[:0])
    with Client(expendable), pytest.raises(OSError, match="died on the same shard"):
        fit(lazy, da.from_array(Y))


def test_workers_that_keep_dying_on_any_shard_are_an_error(expendable, monkeypatch):
    monkeypatch.setattr(expendable.scheduler, "allowed_failures", 1_000)
    monkeypatch.setattr(on_cluster, "_LOOK_SECONDS", 0.05)
    lazy = da.from_array(X, chunks=(1_000, 4))
    lazy = lazy.map_blocks(lambda _: os.kill(os.getpid(), signal.SIGKILL), meta=X[:0])
    with Client(expendable) as client:
        with pytest.raises(OSError, match=r"died and restarted [34] times.*too little memory"):
            fit(lazy, da.from_array(Y, chunks=1_000))
        wait_until(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        )
        client.wait_for_workers(2)


def end_a_lifetime(client):
    """What the timer of ``--lifetime`` with ``--lifetime-restart`` does."""
    (address,) = client.nthreads()
    client.run(
        lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close_gracefully, True)
    )
    wait_until(lambda: set(client.nthreads()) - {address})


def test_workers_may_reach_their_lifetime_again_and_again(at_round, monkeypatch):
    monkeypatch.setattr(on_cluster, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr(on_cluster, "_FEWEST_RESTARTS", 2)
    expected = fit(X, Y, method="admm", n_shards=4)
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        local_cluster(1) as cluster,
        Client(cluster) as client,
    ):
        for number in (2, 4):
            at_round(number, lambda: end_a_lifetime(client))
        assert_array_equal(fit(X, Y, method="admm", n_shards=4), expected)


def test_the_route_names_the_back_end_of_the_workers(expendable):
    with Client(expendable) as client:
        client.wait_for_workers(2)
        client.run(lambda: os.environ.update(PARERM_BACKEND="numpy"))
        try:
            route = GLM("binomial", n_shards=4).fit(X, Y).report_.route
        finally:
            client.run(lambda: os.environ.pop("PARERM_BACKEND"))
    assert route.endswith("; NumPy back end")


def test_scattered_input_that_is_lost_is_an_error(expendable, at_round):
    with Client(expendable) as client:
        client.wait_for_workers(1)
        lazy = da.from_delayed(client.scatter(X, hash=False), X.shape, float)
        at_round(3, lambda: kill_the_fullest(client))
        with pytest.raises(OSError, match=r"client\.scatter dies with its worker"):
            fit(lazy, Y, n_shards=2, cache=False, cov_type="HC3")  # which takes a second read


def test_workers_may_start_from_zero_join_and_retire(at_round):
    expected = {method: fit(X, Y, method=method, n_shards=4) for method in METHODS}
    with local_cluster(0, processes=False, protocol="tcp://") as cluster, Client(cluster) as client:

        def replace_the_workers():
            old = list(client.nthreads())
            cluster.scale(len(cluster.worker_spec) + 1)
            client.wait_for_workers(len(old) + 1)
            client.retire_workers(old)

        adaptive = cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1_000)
        assert_array_equal(fit(X, Y, n_shards=4), expected["refine"])
        adaptive.stop()
        for method in METHODS:
            at_round(2, replace_the_workers)
            assert_array_equal(fit(X, Y, method=method, n_shards=4), expected[method])


def test_rows_in_memory_stay_out_of_the_graph(client, monkeypatch):
    sizes, get = [], client.get

    def measured_get(graph, *arguments, **options):
        sizes.append(len(cloudpickle.dumps(graph)))
        return get(graph, *arguments, **options)

    monkeypatch.setattr(client, "get", measured_get)
    fit(X, Y, n_shards=4)
    assert 0 < max(sizes) < Y.nbytes / 4


@pytest.fixture
def scheduler(tmp_path):
    """The process and the address of a scheduler that has not got parerm."""
    command = "scheduler --host 127.0.0.1 --port 0 --no-dashboard --dashboard-address 127.0.0.1:0"
    with start_dask(*command.split(), "--scheduler-file", "found.json", home=tmp_path) as process:
        found = tmp_path / "found.json"
        try:
            wait_until(lambda: found.exists() and found.read_text().endswith("}"))
            yield process, json.loads(found.read_text())["address"]
        finally:
            process.kill()


def start_dask(*arguments, home):
    (home / "parerm.py").write_text("raise ModuleNotFoundError(\"No module named 'parerm'\")")
    return subprocess.Popen(
        [sys.executable, "-m", "dask", *arguments],
        cwd=home,
        env={**os.environ, "PYTHONPATH": str(home)},
        stderr=subprocess.DEVNULL,
    )


def test_a_worker_without_parerm_and_then_a_lost_scheduler(scheduler, tmp_path):
    process, address = scheduler
    flags = (
        "--host 127.0.0.1 --nthreads 1 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0"
    )
    with start_dask("worker", address, *flags.split(), home=tmp_path) as worker:
        try:
            with Client(address, timeout=30) as client:
                with pytest.raises(ImportError, match=r"worker tcp://.* cannot import parerm"):
                    fit(X, Y)

                root = str(Path(parerm.__file__).parents[1])
                client.run(lambda: sys.path.insert(0, root))
                assert fit(X, Y, n_shards=2).shape == (5, 7)

                def load(block):
                    os.kill(pid, signal.SIGKILL)
                    threading.Event().wait()

                pid = process.pid
                with pytest.raises(ConnectionError, match=f"scheduler at {address} was lost"):
                    fit(da.from_array(X).map_blocks(load, meta=X[:0]), Y)
        finally:
            worker.kill()


@pytest.mark.parametrize("joins_late", [False, True])
def test_a_worker_with_another_version_is_named(client, at_round, joins_late):
    odd = min(client.nthreads())

    def set_version(version):
        for name in ("parerm", "parerm._version"):
            client.run(
                lambda m: setattr(sys.modules[m], "__version__", version), name, workers=[odd]
            )

    if joins_late:
        at_round(2, lambda: set_version("0.0.1"))
    else:
        set_version("0.0.1")
    try:
        with pytest.raises(ImportError, match=f"worker {odd} has parerm 0.0.1"):
            fit(X, Y, n_shards=8)
    finally:
        set_version(parerm.__version__)


def test_an_unreachable_scheduler_is_named(files):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
            result = CliRunner().invoke(main, ["fit", str(files), "--scheduler", address])
    assert result.exit_code == 2
    assert f"No Dask scheduler answered at {address}" in result.stderr


def test_a_file_that_changes_between_reads_is_named(files, anywhere, at_round):
    changed = files / "part-2.parquet"
    at_round(3, lambda: pd.read_parquet(changed)[:-1].to_parquet(changed))
    with pytest.raises(ValueError, match=r"part-2.parquet: the file has changed"):
        fit(read(files), "y", cache=False, cov_type="HC3")  # which takes a second read


@pytest.mark.parametrize("cache", [True, False])
def test_a_corrupt_file_is_named_and_nothing_remains(files, client, cache):
    with open(files / "part-1.parquet", "r+b") as file:
        file.write(b"PAR1" + bytes(200))
    with pytest.raises(ValueError, match=r"part-1.parquet: cannot be read") as caught:
        fit(read(files), "y", cache=cache)
    wait_until(lambda: is_empty(client))
    assert caught.traceback  # which still holds the fit's frames


@pytest.mark.parametrize("ending", ["interrupted", "killed"])
def test_rows_that_were_being_sent_do_not_remain(expendable, monkeypatch, ending):
    with Client(expendable) as client:
        client.wait_for_workers(2)
        (_, pid), (other, _) = client.run(os.getpid).items()
        scatter, once = client.scatter, threading.Lock()

        def disturb():
            wait_until(
                lambda: client.run(lambda dask_worker: len(dask_worker.data), workers=[other])[
                    other
                ]
            )
            if ending == "interrupted":
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.5)
            os.kill(pid, signal.SIGCONT if ending == "interrupted" else signal.SIGKILL)

        def stall_and_scatter(*arguments, **options):
            if once.acquire(blocking=False):
                os.kill(pid, signal.SIGSTOP)
                threading.Thread(target=disturb).start()
            return scatter(*arguments, **options)

        monkeypatch.setattr(client, "scatter", stall_and_scatter)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt) if ending == "interrupted" else nullcontext():
                fit(X, Y, n_shards=40)
        finally:
            signal.signal(signal.SIGINT, previous)
        client.wait_for_workers(2)
        wait_until(lambda: is_empty(client))


def test_a_fit_waits_for_paused_workers_but_not_for_ever(client, monkeypatch):
    def pause_above(share, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = share

    monkeypatch.setattr("parerm._engine.cluster._MOST_ATTEMPTS", 2)
    client.run(pause_above, 1e-9)
    wait_until(
        lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.running))
    )
    with monkeypatch.context() as patch:
        patch.setattr(on_cluster, "_MOST_PAUSED_SECONDS", 0.5)
        with pytest.raises(OSError, match=r"paused with their memory full.*too little memory"):
            fit(da.from_array(X), da.from_array(Y))
    resume = threading.Timer(4, client.run, (pause_above, 0.8))
    resume.start()
    try:
        assert fit(X, Y, n_shards=4)["std_error"].gt(0).all()
    finally:
        resume.join()


def test_ctrl_c_cancels_the_tasks(client, tmp_path):
    driver = os.getpid()

    def load(block, block_id):
        (tmp_path / f"read-{block_id[0]}").touch()
        try:
            (tmp_path / "interrupted").touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            os.kill(driver, signal.SIGINT)
        Event("go on").wait(60)
        return block

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            fit(da.from_array(X, chunks=(300, 4)).map_blocks(load, meta=X[:0]), Y)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: is_empty(client))
    Event("go on").set()
    wait_until(
        lambda: not any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values())
    )
    Event("go on").clear()
    assert len(list(tmp_path.glob("read-*"))) <= 2
    assert caught.traceback


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cache", [True, False])
def test_a_fit_leaves_the_workers_as_it_found_them(client, files, method, cache):
    def threads():
        return {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}

    def set_threads(count):
        import scipy.linalg  # noqa: F401
        from threadpoolctl import threadpool_limits

        threadpool_limits(count, "blas")

    client.run(set_threads, 2)
    before = client.run(threads)
    model = GLM("binomial", method=method, cache=cache, progress=True).fit(read(files), "y")
    assert model.score(read(files), "y") > 0
    wait_until(lambda: is_empty(client))
    for worker, after in client.run(threads).items():
        assert before[worker].items() <= after.items()


def test_two_fits_share_a_client(client):
    lazy = da.from_array(X, chunks=(2_000, 4))
    jobs = [(lazy, Y, True), (lazy, 1 - Y, False), (X, Y, True), (X[::-1], Y, True)]

    def run(job):
        return fit(*job[:2], cache=job[2], n_shards=3)

    expected = list(map(run, jobs))
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert_array_equal(list(pool.map(run, jobs)), expected)


def test_a_grid_search_on_the_same_workers_does_not_deadlock(cluster):
    search = GridSearchCV(
        LogisticRegression(n_shards=2), {"C": [1e-4, 1.0]}, cv=2, n_jobs=-1, error_score="raise"
    )
    with Client(cluster), joblib.parallel_config(backend="dask"):
        on_cluster = search.fit(X, Y).cv_results_["mean_test_score"]
    assert_array_equal(
        search.set_params(n_jobs=1).fit(X, Y).cv_results_["mean_test_score"], on_cluster
    )


def test_clustered_fits_inside_the_workers_do_not_deadlock(client):
    def errors(seed):
        clusters = np.random.default_rng(seed).integers(50, size=len(X))
        return GLM("binomial", n_shards=2).fit(X, Y, clusters=clusters).coef_table().std_error

    found = [future.result(timeout=120) for future in client.map(errors, range(6))]
    assert_array_equal(found[3], errors(3))
