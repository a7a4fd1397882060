"""Many models from files and Dask collections: their results, their reads and their memory."""

import tempfile
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file

import parerm
from parerm import GLM, GLMCV, fit_many
from parerm._data import batch
from parerm._engine import exchange
from parerm._files import layout, parquet
from parerm._many import dispatch
from parerm._shard import grams, joint_read, moments
from parerm._solvers import sample_error
from tests.many.shops import assert_same_model, quietly, shops

N_FILES = 10
# By default, a pilot shows that so few rows are better cached.
N_PILOTED = 2
FEATURES = ["x", "z", "kind"]


@pytest.fixture(scope="module")
def table():
    """Two shops have most of the rows."""
    rows = shops(n_shops=24, n_rows=20_000)
    rows["shop"] = rows["shop"].where(rows.index % 5 == 0, "big" + (rows.index % 2).astype(str))
    rows["gappy"] = rows["amount"].where(rows.index // 2 % 20 != 3)
    return rows


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    for k, rows in enumerate(np.array_split(np.arange(len(table)), N_FILES)):
        table.iloc[rows].to_parquet(folder / f"{k}.parquet", index=False)
    return folder


@pytest.fixture(autouse=True)
def a_piece_for_each_file(monkeypatch):
    monkeypatch.setattr(parquet, "PIECE_BYTES", 400_000)


@pytest.fixture
def loads(monkeypatch):
    """How many pieces were decoded, by whether they had more than one column."""
    counts, load = Counter(), layout.Piece.load

    def counting(piece):
        rows = load(piece)
        counts["all" if rows.shape[1] > 1 else "labels"] += 1
        return rows

    monkeypatch.setattr(layout.Piece, "load", counting)
    return counts


def assert_near(model, own):
    """Within the fits' tolerance, since a sample of their rows has a part in them."""
    mine, theirs = model.coef_table(), own.coef_table()
    assert list(mine.index) == list(theirs.index)
    assert (model.report_.n_rows, model.report_.n_dropped) == (
        own.report_.n_rows,
        own.report_.n_dropped,
    )
    assert (abs(mine["estimate"] - theirs["estimate"]) < 0.02 * theirs["std_error"]).all()
    np.testing.assert_allclose(mine["std_error"], theirs["std_error"], rtol=0.01)


@pytest.mark.parametrize("cache", ["auto", True, False])
def test_targets_share_one_read(folder, loads, cache):
    targets = ["amount", "size", "count"]
    estimator = GLM(cache=cache)
    models = fit_many(
        estimator, parerm.read(folder, columns=[*FEATURES, *targets]), targets=targets
    )
    assert loads == {"all": N_FILES + N_PILOTED * (cache == "auto")}
    for target in targets:
        own = GLM(cache=cache).fit(parerm.read(folder, columns=[*FEATURES, target]), target)
        assert_same_model(models[target], own)
        assert models[target].report_.data_reads == 1


@pytest.mark.parametrize(
    ("anywhere", "estimator", "targets", "roles"),
    [
        ("threads", GLM("binomial", cache=False), ["sold", "answer", "share"], {"offset": "o"}),
        ("cluster", GLM("poisson", cache=False), ["count", "trials"], {"clusters": "buyer"}),
        ("cluster", GLM(formula="~ x | buyer"), ["amount", "size"], {"sample_weight": "w"}),
        ("threads", GLM(formula="~ bs(x, df=4)", cache=False, n_shards=3), ["amount", "size"], {}),
        ("threads", GLMCV(formula="~ x + z", alphas=3, cv=2), ["amount", "size"], {}),
    ],
    indirect=["anywhere"],
)
def test_each_target_has_its_own_fit(folder, anywhere, estimator, targets, roles):
    def files(targets):
        chosen = None if estimator.formula else [*FEATURES, *targets, *roles.values()]
        return parerm.read(folder, columns=chosen)

    models = fit_many(estimator, files(targets), targets=targets, **roles)
    own = type(estimator)(**estimator.get_params()).fit(files(targets[-1:]), targets[-1], **roles)
    assert list(models) == targets
    assert_same_model(models[targets[-1]], own)


def test_a_targets_faults_and_gaps_are_its_own(table, folder, anywhere):
    estimator = GLM("poisson", formula="~ x + kind", cache=False)
    with pytest.warns(UserWarning, match='1 of 2 models could not be fitted. For target "amount"'):
        models = fit_many(estimator, parerm.read(folder), targets=["amount", "count"])
    assert list(models) == ["count"]
    assert ".parquet, row" in models.failures["amount"]
    models = fit_many(GLM(formula="~ x + kind"), parerm.read(folder), targets=["gappy", "amount"])
    for target, n_dropped in ("gappy", 1000), ("amount", 0):
        assert models[target].report_.n_dropped == n_dropped
        assert_near(models[target], GLM(formula="~ x + kind", missing="drop").fit(table, target))


@pytest.mark.parametrize("cache", ["auto", False])
def test_small_groups_are_exchanged_and_large_ones_share_a_read(
    table, folder, loads, monkeypatch, tmp_path, cache
):
    monkeypatch.setattr(dispatch, "MOST_GROUP_BYTES", 100_000)
    monkeypatch.setattr(exchange, "PART_BYTES", 60_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sizes, fit_groups = [], dispatch.fit_groups

    def noting(rows, *arguments):
        sizes.append((len(rows), any(tmp_path.iterdir())))
        return fit_groups(rows, *arguments)

    monkeypatch.setattr(dispatch, "fit_groups", noting)
    estimator = GLM(formula="~ x + z + kind", cache=cache)
    models = fit_many(estimator, parerm.read(folder), targets=["amount", "gappy"], by="shop")
    assert loads == {"labels": N_FILES, "all": 2 * N_FILES + N_PILOTED * (cache == "auto")}
    n_rows, were_on_disk = zip(*sizes, strict=True)
    assert sum(n_rows) == 4000
    assert max(n_rows) < 1500
    assert set(were_on_disk) == {cache is False}
    assert not any(tmp_path.iterdir())
    assert len(models) == 2 * 26
    for (target, shop), model in list(models.items())[::5]:
        own = GLM(formula="~ x + z + kind", missing="drop")
        assert_near(model, quietly(own.fit, table[table["shop"] == shop], target))


def test_groups_are_the_same_on_a_cluster(table, folder, client, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_GROUP_BYTES", 100_000)
    estimator = GLM("binomial", formula="sold ~ x + kind", cache=False)
    for X in (parerm.read(folder), table):
        there = quietly(fit_many, estimator, X, by="shop")
        with dask.config.set(scheduler="threads"):
            here = quietly(fit_many, estimator, X, by="shop")
        pd.testing.assert_frame_equal(there.coef_table(), here.coef_table(), check_exact=True)
        assert len(there) + len(there.failures) == 26
    lazy = quietly(there.predict, parerm.read(folder))
    np.testing.assert_allclose(lazy.compute(), quietly(here.predict, table))


def test_labels_and_columns_that_files_store_differently(tmp_path):
    rows = shops(n_shops=2, n_rows=6000).assign(shop=lambda rows: rows["shop"].str[1].astype(int))
    rows["buyer"] += 2**60
    types = [(pa.int8(), pa.int64()), (pa.float64(), pa.uint64()), (pa.int64(), pa.int64())]
    for k, (of_shop, of_buyer) in enumerate(types):
        part = rows[2000 * k : 2000 * (k + 1)]
        columns = {name: part[name] for name in ("x", "kind", "amount")}
        columns |= {
            "shop": pa.array(part["shop"]).cast(of_shop),
            "buyer": pa.array(part["buyer"], of_buyer),
        }
        pq.write_table(pa.table(columns), tmp_path / f"{k}.parquet")
    models = fit_many(GLM(), parerm.read(tmp_path), "amount", by="shop", clusters="buyer")
    assert list(models) == [0, 1]
    own = rows[rows["shop"] == 1][["x", "kind", "amount", "buyer"]]
    assert_same_model(models[1], GLM().fit(own, "amount", clusters="buyer"))


@pytest.mark.parametrize("most_bytes", [1e3, 1e9])
def test_dask_collections_with_vectors_beside_them(monkeypatch, most_bytes):
    monkeypatch.setattr(dispatch, "MOST_GROUP_BYTES", most_bytes)
    rows = shops(n_shops=3)
    numbers, Y = rows[["x", "z"]], rows[["amount", "size"]]
    roles = {"by": rows["shop"].to_numpy(), "sample_weight": rows["w"].to_numpy()}
    expected = fit_many(GLM(), numbers.to_numpy(), targets=Y, **roles)
    for X in (
        da.from_array(numbers.to_numpy(), chunks=150),
        dd.from_pandas(numbers, npartitions=4),
    ):
        models = fit_many(GLM(cache=False), X, targets=Y, **roles)
        np.testing.assert_allclose(models.coef_table(), expected.coef_table(), rtol=1e-6)


def test_groups_of_libsvm_files(tmp_path):
    rows = shops(n_shops=3)
    dump_svmlight_file(rows[["x", "z"]], rows["amount"], str(tmp_path / "rows.libsvm"))
    models = fit_many(GLM(), parerm.read(tmp_path / "rows.libsvm"), by=rows["shop"].to_numpy())
    own = rows[rows["shop"] == "s2"]
    np.testing.assert_allclose(models["s2"].coef_, GLM().fit(own[["x", "z"]], own["amount"]).coef_)


def test_a_targets_model_knows_its_files(folder):
    files = parerm.read(folder, columns=["x", "amount", "size"])
    model = fit_many(GLM(), files, targets=["amount", "size"])["size"]
    with pytest.warns(UserWarning, match="already has the rows"):
        model.partial_fit(files)
    assert model.report_.n_rows == 20_000


@pytest.fixture(scope="module")
def large_folder(tmp_path_factory):
    """With enough rows for a read to keep only a sample."""
    folder, rows = tmp_path_factory.mktemp("large"), shops(n_rows=240_000)
    rows["x"], rows["other"] = rows["x"].astype(np.float32), 1 - rows["sold"] * (rows["trials"] > 1)
    for k in range(8):
        rows[k::8].to_parquet(folder / f"{k}.parquet", index=False)
    return folder


@pytest.mark.parametrize(
    ("family", "formula", "targets", "roles"),
    [
        ("gaussian", "~ x + z + kind + shop", ["amount", "size", "o"], {"sample_weight": "w"}),
        (
            "binomial",
            "~ scale(x) + kind",
            ["sold", "other", "answer"],
            {"offset": "o", "clusters": "buyer"},
        ),
        ("poisson", "~ kind + shop", ["count", "trials", "sold"], {}),
    ],
)
def test_targets_share_the_work_on_a_piece(
    large_folder, monkeypatch, family, formula, targets, roles
):
    estimator, files = GLM(family, formula=formula, cache=False), parerm.read(large_folder)
    calls = Counter()

    def counting(name, function):
        def counted(first, *arguments):
            calls[name] += len(getattr(first, "features", first)) == 30_000
            return function(first, *arguments)

        return counted

    for home, name in (batch, "_clean"), (moments, "_of_terms"):
        monkeypatch.setattr(home, name, counting(name, getattr(home, name)))
    own = clone(estimator).fit(files, targets[1], **roles)
    of_one = calls.copy()
    calls.clear()
    n_joined, read = [], joint_read._read
    monkeypatch.setattr(joint_read, "_read", lambda *a: n_joined.extend(sums := read(*a)) or sums)
    models = fit_many(estimator, files, targets=targets, **roles)
    assert calls["_clean"] == of_one["_clean"] >= 8
    assert sum(sums is not None for sums in n_joined) >= 3 * 8
    assert calls["_of_terms"] == of_one["_of_terms"] >= 8
    assert_same_model(models[targets[1]], own)


@pytest.mark.parametrize("columns", [["x", "z"], ["x", "kind"]])
def test_least_squares_in_memory_forms_one_gram_matrix(table, monkeypatch, columns):
    n_grams, expand = [], grams._expand

    def counting(shard, model, theta, request, sampler):
        n_grams.append(request.hessian is not None and len(shard) == len(table))
        return expand(shard, model, theta, request, sampler)

    monkeypatch.setattr(grams, "_expand", counting)
    targets = ["amount", "size", "count"]
    model = parerm.LinearRegression().fit(table[columns], table[targets])
    assert sum(n_grams) == 1
    own = parerm.LinearRegression().fit(table[columns], table["count"])
    assert_same_model(model.estimators_[2], own, rtol=1e-10)


def test_a_sample_is_judged_alike_through_its_factors(large_folder, monkeypatch):
    found, through_products = [], sample_error._through_products

    def both(*arguments):
        found.append((through_products(*arguments), sample_error._through_rows(*arguments)))
        return found[-1][0]

    monkeypatch.setattr(sample_error, "_through_products", both)
    estimator = GLM("binomial", formula="sold ~ x + C(buyer) + kind", cache=False)
    estimator.fit(parerm.read(large_folder))
    for quick, plain in zip(*found[0], strict=True):
        np.testing.assert_allclose(quick, plain, rtol=1e-8, atol=1e-10 * abs(plain).max())


def test_a_target_that_sorts_the_files_does_not_disturb_the_others(large_folder, tmp_path):
    rows = pd.read_parquet(large_folder, columns=["x", "kind", "sold", "other"]).sort_values("sold")
    for k in range(8):
        rows[30_000 * k : 30_000 * (k + 1)].to_parquet(tmp_path / f"{k}.parquet", index=False)
    estimator = GLM("binomial", formula="~ x + kind", cache=False)
    models = fit_many(estimator, parerm.read(tmp_path), targets=["sold", "other"])
    for target, model in models.items():
        assert_near(model, clone(estimator).fit(rows, target))
    assert len(models) == 2
