"""S3 and TLS, against servers of our own on loopback."""

import gc
import io
import json
import logging
import os

import dask
import psutil
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster, Security, get_client
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from parerm import GLM
from parerm._cli import main
from parerm._cli.session import session
from parerm._files import parquet, read
from tests.support import dummies, make_table, pooled

TABLE = make_table(3_000)


@pytest.fixture
def s3(client, monkeypatch):
    """A bucket of three files, and the options to reach it."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client.run(lambda: os.environ.update(AWS_EC2_METADATA_DISABLED="true"))
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    port = server.get_host_and_port()[1]
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    S3FileSystem(**options).mkdir("rows")
    for k in range(3):
        upload(TABLE[1_000 * k : 1_000 * (k + 1)], k, options)
    yield options
    server.stop()


def upload(rows, number, options):
    content = io.BytesIO()
    rows.to_parquet(content, index=False)
    S3FileSystem(**options).pipe(f"rows/part-{number}.parquet", content.getvalue())


def test_workers_read_parquet_from_s3(s3, monkeypatch):
    files = read("s3://rows/*.parquet", storage_options=s3)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    monkeypatch.delattr(parquet.ParquetRows, "_read")  # so that the driver cannot
    expected = pooled(dummies(TABLE), TABLE.y)
    for cache in (True, False):
        model = GLM("binomial", cache=cache).fit(files, "y")
        assert model.report_.n_shards == 3
        assert expected.distance(model) <= 0.01
    upload(TABLE[:1_000], 1, s3)
    with pytest.raises(ValueError, match=r"part-1\.parquet: the file has changed"):
        GLM("binomial").fit(files, "y")


def test_tls_comes_from_dasks_configuration(tmp_path):
    made = Security.temporary()
    (tmp_path / "cert.pem").write_text(made.tls_ca_file)
    (tmp_path / "key.pem").write_text(made.tls_client_key)
    own = {"cert": str(tmp_path / "cert.pem"), "key": str(tmp_path / "key.pem")}
    tls = {
        f"{role}.{part}": own[part] for role in ("client", "scheduler", "worker") for part in own
    }
    settings = {f"distributed.comm.tls.{name}": path for name, path in tls.items()}
    settings |= {
        "distributed.comm.tls.ca-file": own["cert"],
        "distributed.comm.require-encryption": True,
    }
    TABLE.to_parquet(tmp_path / "rows.parquet")
    command = ["fit", str(tmp_path / "rows.parquet"), "--target", "y", "--family", "binomial"]
    with dask.config.set(settings):
        cluster = LocalCluster(
            n_workers=1,
            processes=False,
            protocol="tls://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        )
    with cluster:
        command += ["--format", "json", "--scheduler", cluster.scheduler_address]
        with dask.config.set(settings):
            result = CliRunner().invoke(main, command)
        assert cluster.workers[0].state.executed_count
        refusal = CliRunner().invoke(main, command)
    assert {o.status for o in gc.get_objects() if issubclass(type(o), Client)} == {"closed"}
    estimates = [term["estimate"] for term in json.loads(result.stdout)["terms"]]
    assert estimates == pytest.approx(pooled(dummies(TABLE), TABLE.y).coef, abs=1e-4)
    assert refusal.exit_code == 2
    assert "TLS" in refusal.stderr


def test_the_workers_that_the_command_starts_listen_on_loopback_only():
    def listening(pids):
        sockets = (s for pid in pids for s in psutil.Process(pid).net_connections())
        return {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}

    before = listening([os.getpid()])
    with session(workers=1):
        opened = listening([os.getpid(), *get_client().run(os.getpid).values()]) - before
    assert len(opened) >= 3
    assert {address.ip for address in opened} == {"127.0.0.1"}
