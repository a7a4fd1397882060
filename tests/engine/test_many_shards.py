import operator
import weakref
from typing import ClassVar
from unittest import mock

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

from parerm import GLM, LogisticRegression
from parerm._engine import capacity, exchange, shards
from parerm._engine import graph as graph_module
from parerm._engine.graph import build_graph
from parerm._engine.meter import Meter
from parerm._engine.runners import ThreadRunner, choose_runner
from parerm._engine.shards import Engine
from parerm._engine.tasks import Deferred, Each, Task, add_up, branches, partial_sums, sum_of
from parerm._files import parquet, read
from parerm._memory import count_bytes
from tests.support import make_rows, pooled


def engine_over(items):
    meter = Meter()
    runner = choose_runner(meter)
    return Engine(runner.place(items), runner, meter)


class Term:
    """Records how many terms exist at once."""

    alive: ClassVar = weakref.WeakSet()
    most_alive = 0

    def __init__(self, _=None):
        Term.alive.add(self)
        Term.most_alive = max(Term.most_alive, len(Term.alive))

    def __add__(self, other):
        return Term()


def test_few_of_two_thousand_results_exist_at_once():
    with dask.config.set(num_workers=2):
        engine_over(range(2_000)).total("terms", Term)
    assert 8 <= Term.most_alive <= 100


def test_the_order_of_additions_depends_on_the_number_of_shards_alone(cluster):
    class Order(str):
        def __add__(self, other):
            return Order(f"({self} {other})")

    with dask.config.set(num_workers=1):
        expected = engine_over(range(100)).total("terms", Order)
    assert expected.replace("(", "").replace(")", "").split() == [str(k) for k in range(100)]
    with dask.config.set(num_workers=5):
        assert engine_over(range(100)).total("terms", Order) == expected
    with Client(cluster):
        assert engine_over(range(100)).total("terms", Order) == expected


def test_the_driver_is_sent_only_the_top_of_the_tree(client, monkeypatch):
    X, y = make_rows(7_000, 3)
    counts, gather = [], client.gather
    monkeypatch.setattr(client, "gather", lambda fs: counts.append(len(fs)) or gather(fs))
    model = GLM("gaussian").fit(da.from_array(X, chunks=(100, 3)), y)
    assert model.report_.n_shards == 70
    assert max(counts) <= 8


def test_tiny_files_are_grouped(tmp_path, monkeypatch):
    X, y = make_rows(6_000, 3)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y)
    for k, rows in enumerate(np.split(np.arange(len(y)), 120)):
        table.iloc[rows].to_parquet(tmp_path / f"{k}.parquet", index=False)
    assert GLM("binomial").fit(read(tmp_path), "y").report_.n_shards == 1
    files = read(tmp_path)
    monkeypatch.setattr(parquet, "PIECE_BYTES", files.n_bytes / 2.9)
    model = GLM("binomial").fit(files, "y")
    assert model.report_.n_shards == 3
    assert pooled(X, y).distance(model) <= 0.01


def test_tasks_grow_with_the_workers_and_not_the_pieces_and_no_bit_changes():
    terms = np.random.default_rng(0).lognormal(0, 10, 5000).tolist()
    totals, sizes = set(), []
    for n_workers in (2, 30, 1000):
        runner = ThreadRunner(Meter())
        top = partial_sums([runner.defer(Task(float, term)) for term in terms], runner)
        graph, keys = build_graph(top, n_workers=n_workers)
        totals.add(sum_of(*dask.get(graph, keys)))
        sizes.append(len(graph))
    assert len(totals) == 1
    assert sizes[0] < 100 < 16 * 30 < sizes[1] < 1000 < 5000 < sizes[2]


def test_clustered_errors_take_few_tasks_for_many_pieces(tmp_path, monkeypatch):
    X, y = make_rows(6_400, 1, "gaussian")
    group = np.random.default_rng(0).integers(30, size=len(y))
    table = pd.DataFrame({"x": X[:, 0], "y": y, "group": group})
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=25)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    monkeypatch.setattr(graph_module, "_FEWEST_TASKS", 32)
    monkeypatch.setattr(graph_module, "_TASKS_PER_WORKER", 0)
    # Enough for all 30 clusters, but not for one in each row of eight pieces.
    monkeypatch.setattr(exchange, "PART_BYTES", 3_000)
    sizes = []

    def get(graph, keys, **options):
        sizes.append(len(graph))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=get):
        model = GLM(formula="y ~ x", cache=False, cov_type="HC0").fit(read(tmp_path))
        n_plain = sum(sizes)
        model.set_params(cov_type="cluster").fit(read(tmp_path), clusters="group")
    assert model.report_.n_shards == 256
    assert 0 < sum(sizes) - 2 * n_plain < 32
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": group})
    assert_allclose(model.covariance_, expected.cov_params(), rtol=1e-6)


@pytest.mark.parametrize("cov_type", ["cluster", "CR2"])
def test_an_exchange_in_stages_bounds_its_parts_and_changes_no_bit(cov_type, cluster, monkeypatch):
    X, y = make_rows(6_000, 2, "gaussian")
    groups = np.random.default_rng(0).integers(2_000, size=len(y))
    model = GLM(cov_type=cov_type, n_shards=12)
    whole = model.fit(X, y, clusters=groups).coef_table()
    monkeypatch.setattr(exchange, "PART_BYTES", 40_000)
    monkeypatch.setattr(exchange, "_MOST_BUCKETS_A_STAGE", 3)
    sizes, total = [], exchange.Buckets.total

    def measured(buckets, *arguments):
        sizes.extend(map(count_bytes, buckets.runner.compute(buckets.references)))
        return total(buckets, *arguments)

    monkeypatch.setattr(exchange.Buckets, "total", measured)
    staged = model.fit(X, y, clusters=groups).coef_table()
    assert max(sizes) <= 40_000 < sum(sizes) / 4
    assert_allclose(staged, whole, rtol=1e-9)
    assert model.report_.n_clusters == len(set(groups))
    with Client(cluster):
        assert_array_equal(model.fit(X, y, clusters=groups).coef_table(), staged)


def test_a_shard_of_many_pieces_is_read_in_its_own_task(tmp_path, monkeypatch):
    X, y = make_rows(2_000, 1, "gaussian")
    table = pd.DataFrame({"x": X[:, 0], "y": y})
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=100)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    monkeypatch.setattr(capacity, "_ALWAYS_FITS", 0)
    monkeypatch.setattr(capacity, "machine_memory", lambda: 10_000)
    files, sizes = read(tmp_path), []

    def get(graph, keys, **options):
        sizes.append(len(graph))
        return dask.get(graph, keys, **options)

    with dask.config.set(scheduler=get):
        model = GLM(method="average", n_shards=3).fit(files, "y")
    assert sizes[-1] <= 4 < 20 <= max(sizes)
    # After the first read, two of the 20 pieces are read by both of their shards.
    reads = model.report_.data_reads
    stored = (tmp_path / "rows.parquet").stat().st_size
    assert model.report_.bytes_read == pytest.approx((1.1 * reads - 0.1) * stored, abs=1)
    slopes = [np.polyfit(X[rows, 0], y[rows], 1)[0] for rows in np.array_split(range(2_000), 3)]
    assert_allclose(model.coef_, np.average(slopes, weights=[667, 667, 666]), rtol=1e-5)


def test_a_large_argument_is_not_copied_into_each_task(client, monkeypatch):
    sizes, get = [], client.get

    def measured(graph, *arguments, **options):
        sizes.append(sum(len(cloudpickle.dumps(task)) for task in graph.values()))
        return get(graph, *arguments, **options)

    monkeypatch.setattr(client, "get", measured)
    matrix = np.ones((500, 500))
    assert engine_over(range(40)).total("terms", lambda k, m: k * m.trace(), matrix) == 500 * 780
    assert 0 < sum(sizes) < matrix.nbytes


@pytest.mark.parametrize("method", ["refine", "admm"])
def test_arguments_that_are_sent_once_change_no_bit(method, client, monkeypatch):
    X, y = make_rows(3_000, 3)
    model = LogisticRegression(method=method, n_shards=3, class_weight="balanced")
    expected = model.fit(X, y).coef_table()
    monkeypatch.setattr(shards, "_MOST_COPIED_BYTES", 0)
    assert_array_equal(model.fit(X, y).coef_table(), expected)


def test_the_pilots_rows_are_not_counted_as_sent_to_each_piece():
    X, y = make_rows(400_000, 3)
    lazy = da.from_array(X, chunks=(4_000, 3)), da.from_array(y, chunks=4_000)
    report = GLM("binomial", cache=False).fit(*lazy).report_
    # About a quarter of the rows are sampled, with their targets and chances.
    assert X.nbytes / 4 < report.bytes_sent < X.nbytes


def test_workers_plan_the_steps_of_their_own_pieces_and_no_bit_changes(tmp_path, monkeypatch):
    X, y = make_rows(10_000, 1, "binomial")
    pd.DataFrame({"x": X[:, 0], "y": y}).to_parquet(tmp_path / "rows.parquet", row_group_size=50)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    counts, tables, defer = [], [], Deferred.__init__
    for fewest in (4, 1000):
        monkeypatch.setattr(graph_module, "_FEWEST_TASKS", fewest)
        monkeypatch.setattr(graph_module, "_TASKS_PER_WORKER", 1)
        with mock.patch.object(Deferred, "__init__", autospec=True, side_effect=defer) as made:
            model = GLM("binomial", cache=False).fit(read(tmp_path), "y")
        counts.append(made.call_count)
        tables.append(model.coef_table())
    assert counts[0] < model.report_.n_shards == 200 < counts[1]
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert pooled(X, y).distance(model) <= 0.01


@pytest.mark.parametrize("size", [1, 8, 16, 64, 256])
def test_a_branch_of_any_power_of_two_gives_the_same_bits(size):
    terms = np.random.default_rng(1).lognormal(0, 10, 1001).tolist()
    runner, each = ThreadRunner(Meter()), Each(terms, (Task(float),))
    level = branches(Task(operator.add), each, range(len(terms)), {}, size, runner)
    assert add_up(level, runner) == sum_of(*(term + k for k, term in enumerate(terms)))
