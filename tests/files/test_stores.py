"""Files on HTTP and S3 servers of our own, on loopback."""

import gzip
import http.server
import io
import logging
import threading
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from deltalake import write_deltalake
from distributed import Client, LocalCluster
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

import parerm
from parerm import GLM, read
from parerm._cli import main
from parerm._files import store

ROWS = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 2)), columns=["x", "y"])
SLOPE = np.polyfit(ROWS.x, ROWS.y, 1)[0]
CONTENTS = {
    "d.parquet": ROWS.to_parquet(),
    "d.csv": ROWS.to_csv(index=False).encode(),
    "d.csv.gz": gzip.compress(ROWS.to_csv(index=False).encode()),
    "": b'<a href="a/">a</a> <a href="b/">b</a>',
    **dict.fromkeys("ab", b'<a href="d.csv">d</a>'),
    **{f"{folder}/d.csv": b"x\n1\n" for folder in "ab"},
}
TOKEN = {"headers": {"Authorization": "Bearer SECRET-token"}}


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves ranges, unless the server's ``fault`` gives a status, "reset" or "cut"."""

    def do_GET(self):
        name, fault = self.path.partition("?")[0].strip("/"), self.server.fault(self)
        if fault == "reset":
            return self.connection.close()
        data, status = CONTENTS.get(name, b""), 200 if name in CONTENTS else 404
        if "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data, status = data[first : last + 1], 206
        self.send_response(fault if isinstance(fault, int) else status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After", "0")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(store, "_BACK_OFF", lambda _: 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.handle_error = lambda _: None, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def failing_at_first(fault):
    counts = Counter()

    def choose(request):
        counts[key := (request.command, request.path, request.headers["Range"])] += 1
        return fault if counts[key] % 4 else None

    return choose


def everything_in(error):
    """Also the errors that a traceback would hide."""
    texts = traceback.format_exception(error)
    while error is not None:
        texts.append(repr(error))
        error = error.__cause__ or error.__context__
    return "".join(texts)


@pytest.mark.parametrize("name", ["d.parquet", "d.csv", "d.csv.gz"])
@pytest.mark.parametrize("fault", [503, 429, 520, "reset", "cut"])
def test_passing_faults_are_retried(web, name, fault):
    web.fault = failing_at_first(fault)
    model = GLM().fit(read(f"{web.url}/{name}?sig=1"), "y")
    assert (model.report_.n_rows, model.coef_[0]) == (2000, pytest.approx(SLOPE))


@pytest.mark.parametrize("fault", [503, "reset"])
def test_a_page_of_links_that_fails_loses_no_file(web, load, fault):
    web.fault = lambda request: fault if request.path.rstrip("/") == "/b" else None
    with pytest.raises(ValueError, match="try again later"):
        read(f"{web.url}/*/*.csv")
    web.fault = lambda _: None
    assert load(f"{web.url}/*/*.csv") == {"x": [1, 1]}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (403, "access was refused.*403 Forbidden"),
        (401, "access was refused.*401"),
        (499, "answered 499"),
        (503, "503 Service Unavailable"),
        ("reset", "try again later"),
        (404, "no file|is gone"),
    ],
)
@pytest.mark.parametrize("login", ["", "me:SECRET-word@", "SECRET-token@"])
def test_a_lasting_fault_is_named_without_any_secret(web, fault, cause, login):
    url = f"{web.url.replace('//', '//' + login)}/d.parquet?a=it's&sig=SECRET"
    options = None if login else TOKEN
    table = read(url, storage_options=options)
    web.fault = lambda _: fault
    for fail in (lambda: read(url, storage_options=options), lambda: GLM().fit(table, "y")):
        with pytest.raises(ValueError, match=rf"(?=.*d\.parquet).*({cause})") as caught:
            fail()
        assert isinstance(caught.value, OSError)
        assert "SECRET" not in everything_in(caught.value)


def test_no_secret_reaches_a_workers_log_a_key_or_a_saved_file(web, tmp_path):
    url = f"{web.url}/d.parquet?sig=SECRET"
    table = read(url, storage_options=TOKEN)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, silence_logs=logging.WARNING, **settings) as cluster,
        Client(cluster) as client,
    ):
        model = GLM().fit(table, "y")
        model.save(tmp_path / "model.json")
        GLM().share(table, "y").save(tmp_path / "share.json")
        web.fault = lambda _: 403
        with pytest.raises(ValueError, match="403") as caught:
            GLM().fit(table, "y")
        logs = str(client.get_worker_logs())
        story = str(list(cluster.scheduler.transition_log))
    assert "403" in logs
    saved = [path.read_text() for path in tmp_path.iterdir()]
    shown = [everything_in(caught.value), logs, story, repr(table), str(model.summary()), *saved]
    assert "SECRET" not in "".join(shown)


def test_a_signature_is_no_part_of_a_name_or_a_partition(web, load):
    url = f"{web.url}/d.parquet?sig=SECRET/k=SECRET/SECRET"
    assert (read(url).notes, read(url).columns) == (("d.parquet: Parquet.",), ("x", "y"))
    with pytest.raises(ValueError, match=r"d\.csv: cannot be read") as caught:
        read(url.replace(".parquet", ".csv"), format="parquet")
    assert "SECRET" not in everything_in(caught.value)


@pytest.mark.parametrize("faults", [[503, 503], [None, 503], [None, "cut"]])
def test_passing_faults_are_retried_through_a_cache(web, faults):
    left = iter(faults)
    web.fault = lambda request: next(left, None) if request.command == "GET" else None
    assert GLM().fit(read(f"simplecache::{web.url}/d.csv"), "y").coef_ == pytest.approx([SLOPE])


def test_one_file_under_two_signatures_is_refused(web):
    with pytest.raises(ValueError, match="more than once"):
        read([f"{web.url}/d.csv?sig=A", f"{web.url}/d.csv?sig=B"])


def test_arguments_of_the_wrong_type_show_no_secret(web):
    path = Path(f"{web.url}/d.csv?sig=SECRET")
    with pytest.raises(ValueError, match="Give it as a string") as caught:
        read(path)
    assert "SECRET" not in everything_in(caught.value)
    with pytest.raises(TypeError, match=r"must be a dict, not str\.$"):
        read(f"{web.url}/d.csv", storage_options="Bearer SECRET")


def test_commands_show_no_secret(web):
    url = f"{web.url}/d.csv?sig=SECRET"
    for line in (["fit", url, "--target", "y", "--output", url], ["summary", url]):
        result = CliRunner().invoke(main, line)
        assert result.exit_code == 2
        assert "SECRET" not in result.output
    with pytest.raises(ValueError, match="is a URL") as caught:
        parerm.load(url)
    assert "SECRET" not in str(caught.value)


def test_a_secret_that_a_store_repeats_is_hidden(monkeypatch):
    def refuse(self, path, **_):
        raise RuntimeError(f"{self.storage_options} failed at az://box/a?sv=1&sig=SECRET-sig")

    monkeypatch.setattr(MemoryFileSystem, "info", refuse)
    options = {"account_key": "SECRET-key", "client_kwargs": {"password": "SECRET-word"}}
    with pytest.raises(ValueError, match="failed at az://box/a") as caught:
        read("memory://box/a.csv", storage_options=options)
    assert "SECRET" not in repr(caught.value)


def test_an_etag_that_is_quoted_only_in_listings(monkeypatch, load):
    memory, info, find = MemoryFileSystem(), MemoryFileSystem.info, MemoryFileSystem.find

    def quoted(self, *arguments, **options):
        found = find(self, *arguments, **options)
        return {name: details | {"etag": '"0x8D"'} for name, details in found.items()}

    monkeypatch.setattr(MemoryFileSystem, "info", lambda *a: info(*a) | {"etag": "0x8D"})
    monkeypatch.setattr(MemoryFileSystem, "find", quoted)
    memory.pipe("/tagged/a.csv", b"x\n1\n")
    try:
        assert load("memory://tagged") == {"x": [1]}
    finally:
        memory.rm("/tagged/a.csv")


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        port = server.get_host_and_port()[1]
        options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
        S3FileSystem(**options).mkdir("lake")
        yield options
        server.stop()


def test_a_folder_on_s3_reads_as_on_disk(s3, write, load):
    write("x,y\n1,2\n", "t/a.csv")
    write("x,y\n3,4\n", "t/000000_0")
    write("", "t/_SUCCESS")
    folder = write("Some words.\n", "t/notes.txt").parent
    S3FileSystem(**s3).put(str(folder), "lake/t", recursive=True)
    assert load("s3://lake/t", storage_options=s3) == load(folder) == {"x": [3, 1], "y": [4, 2]}


def test_an_iceberg_table_on_s3_takes_the_storage_options(s3, tmp_path, load):
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("local", uri="sqlite://", warehouse=tmp_path.as_uri())
    catalog.create_namespace("db")
    table = catalog.create_table("db.t", pa.schema({"x": pa.int64()}))
    for x in (1, 2):
        table.append(pa.table({"x": [x]}))
    catalog.close()
    S3FileSystem(**s3).put(table.location().removeprefix("file://"), "lake/ice", recursive=True)
    for path in ("", "/metadata/" + table.metadata_location.rsplit("/", 1)[1]):
        assert load(f"s3://lake/ice{path}", storage_options=s3, where="x > 1") == {"x": [2]}


@pytest.mark.parametrize("cache", ["blockcache", "filecache", "simplecache"])
def test_s3_through_a_cache(s3, cache):
    for k in range(4):
        content = io.BytesIO()
        ROWS[500 * k : 500 * (k + 1)].to_parquet(content, index=False)
        S3FileSystem(**s3).pipe(f"lake/cached/{k}.parquet", content.getvalue())
    model = GLM().fit(read(f"{cache}::s3://lake/cached", storage_options={"s3": s3}), "y")
    assert model.coef_ == pytest.approx([SLOPE])


def test_partitions_of_tables_on_s3(s3, tmp_path, load):
    for mode, x in (("error", [0, 0]), ("overwrite", [1, 2])):
        write_deltalake(tmp_path, pd.DataFrame({"x": x, "k": [1, 2]}), mode=mode, partition_by="k")
    S3FileSystem(**s3).put(str(tmp_path), "lake/delta", recursive=True)
    assert load("s3://lake/delta/k=2", storage_options=s3)["x"] == [2]
    S3FileSystem(**s3).pipe("lake/hudi/.hoodie/hoodie.properties", b"")
    S3FileSystem(**s3).pipe("lake/hudi/2024/01/a.parquet", CONTENTS["d.parquet"])
    for path in ("hudi/2024/01", "h*/*/*/*.parquet"):
        with pytest.raises(ValueError, match="Apache Hudi"):
            read(f"s3://lake/{path}", storage_options=s3)


def test_s3_that_is_busy_or_forbids(web, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"key": "test", "secret": "SECRET-key", "endpoint_url": web.url}
    faults = iter([503, None, 429])
    web.fault = lambda _: next(faults, None)
    assert read("s3://a/d.csv", storage_options=options).columns == ("x",)
    web.fault = lambda _: 403
    with pytest.raises(ValueError, match="access was refused") as caught:
        read("s3://a/d.csv", storage_options=options)
    assert "SECRET" not in everything_in(caught.value)
