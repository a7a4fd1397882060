"""Factors with so many levels that Arrow holds their labels, against closed forms and lists."""

import pickle
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import parerm
from parerm import Ridge
from parerm._packed import MANY_LABELS, Packed, packed, positions_in, union

N_LEVELS = 5 * MANY_LABELS
DAYS = pd.date_range("2000-01-01", periods=N_LEVELS)
# For each kind: the levels' names in order, and the ways in which a file may store them.
KINDS = {
    "text": (names := [f"id{k:05}" for k in range(N_LEVELS)], [names]),
    "whole numbers": (
        [str(2**60 + k) for k in range(N_LEVELS)],
        [whole := [2**60 + k for k in range(N_LEVELS)], np.array(whole, np.uint64)],
    ),
    "numbers of many widths": (
        [str(k) for k in range(-5, N_LEVELS - 5)],
        [np.arange(-5, N_LEVELS - 5, dtype=kind) for kind in (np.int16, np.int64, np.float64)],
    ),
    "accents": (
        names := [f"é{k:05}" for k in range(N_LEVELS)],
        [names, [unicodedata.normalize("NFD", name) for name in names]],
    ),
    "times": (
        list(DAYS.strftime("%Y-%m-%d")),
        [list(DAYS.strftime(form)) for form in ("%Y-%m-%d", "%Y-%m-%dT00:00:00Z")],
    ),
}


def drawn(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.arange(n_rows) % N_LEVELS), rng.normal(size=n_rows)


def shrunk_means(codes, y):
    """A ridge of 1 on one factor, without an intercept."""
    return np.bincount(codes, y) / (np.bincount(codes) + 1.0)


def ridge(**options):
    return Ridge(alpha=1.0, fit_intercept=False, tol=1e-8, cov_type=None, **options)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_files_that_store_them_in_different_ways(kind, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("parerm._files.parquet.PIECE_BYTES", 1000)
    (names, ways), (codes, y) = KINDS[kind], drawn(12_000)
    # Some pieces have many labels, and some few.
    for k, rows in enumerate(np.split(np.arange(len(y)), [10, 4000, 4500, 7000])):
        column = pa.array(ways[k % len(ways)]).take(codes[rows])
        pq.write_table(pa.table({"id": column, "y": y[rows]}), tmp_path / f"{k}.parquet")
    is_text = isinstance(ways[0][0], str)
    files = parerm.read(tmp_path, ["id", "y"], text=["id"] * is_text)
    model = ridge(categorical=["id"], cache=cache).fit(files, "y")
    assert list(model.coef_table().index) == [f"id[{name}]" for name in names]
    assert_allclose(model.coef_, expected := shrunk_means(codes, y), atol=1e-8)
    model.save(tmp_path / "model.json")
    for way in ways:
        for fitted in (parerm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
            assert_allclose(fitted.predict(pd.DataFrame({"id": way})), expected, atol=1e-8)


def test_a_dictionary_with_repeated_missing_and_unused_labels():
    names, (codes, y) = KINDS["text"][0], drawn(12_000)
    for labels in ([*names, *names, "unused"], [*names, *names, None]):
        indices = codes + N_LEVELS * (np.arange(len(y)) % 2)
        column = pa.DictionaryArray.from_arrays(indices, labels)
        frame = pd.DataFrame({"id": pd.arrays.ArrowExtensionArray(column)})
        assert_allclose(
            ridge(categorical=["id"]).fit(frame, y).coef_, shrunk_means(codes, y), atol=1e-8
        )


def test_rare_and_missing_ones():
    names, (codes, y) = np.array(KINDS["text"][0], dtype=object), drawn(19_500)
    labels = pd.Series(names[codes]).mask(codes < 10)
    model = ridge(min_frequency=4, missing="indicator").fit(pd.DataFrame({"id": labels}), y)
    levels = labels.fillna("(missing)")
    levels = levels.where(levels.map(levels.value_counts()) >= 4, "(rare)")
    by_level = pd.Series(y).groupby(levels)
    expected = (by_level.sum() / (by_level.count() + 1)).add_prefix("id[").add_suffix("]")
    table = model.coef_table()
    assert list(table.index) == [*expected.index[2:], "id[(missing)]", "id[(rare)]"]
    assert_allclose(model.coef_, expected[table.index], atol=1e-8)


def test_unseen_ones_are_named():
    names, (codes, y) = np.array(KINDS["text"][0]), drawn(12_000)
    model = ridge().fit(pd.DataFrame({"id": names[codes]}), y)
    with pytest.raises(ValueError, match='did not see: "new"\\.'):
        model.predict(pd.DataFrame({"id": [*names, "new"]}))


@pytest.mark.parametrize("reference", [None, "id00007"])
def test_predictions_at_some_of_them(reference):
    names, (codes, y) = np.array(KINDS["text"][0]), drawn(12_000)
    frame, options = pd.DataFrame({"id": names[codes]}), {}
    if reference:
        options = {"drop_first": True, "reference": {"id": reference}}
    model, at = ridge(**options).fit(frame, y), [6, 7, 8, N_LEVELS - 1]
    expected = np.where(names == reference, 0.0, shrunk_means(codes, y))[at]
    with pytest.warns(parerm.StandardErrorWarning, match="no intervals"):
        table = model.average_prediction(frame[:10], at={"id": names[at]})
    assert_allclose(table["estimate"], expected, atol=1e-8)


def test_the_weights_of_their_combinations():
    names, (codes, y) = np.array(KINDS["text"][0]), drawn(30_000)
    frame = pd.DataFrame({"id": names[codes], "side": np.where(y > 0, "up", "down"), "y": y})
    model = ridge(formula="y ~ id:side", min_frequency=3).fit(frame)
    weights = model.weights_table().query("column == 'id:side'").set_index("level").weight
    cells = frame.id + ":" + frame.side
    cells = cells.where(cells.map(cells.value_counts()) >= 3, "(rare):(rare)")
    assert_allclose(weights[cells], model.predict(frame), atol=1e-12)


def test_lookalikes_among_them_are_named():
    names, (codes, y) = np.array([*KINDS["text"][0][1:], "ID00007"]), drawn(12_000)
    with pytest.warns(UserWarning, match='only in case or spaces: "ID00007", "id00007"'):
        ridge().fit(pd.DataFrame({"id": names[codes]}), y)


@pytest.mark.parametrize("start", ["\udce9", "a\0"])
def test_text_that_is_not_unicode_or_has_a_nul(start):
    names = np.array([f"{start}{k:05}" for k in range(N_LEVELS)], dtype=object)
    codes, y = drawn(12_000)
    frame = pd.DataFrame({"id": pd.Series(names[codes], dtype=object)})
    model = ridge(warm_start=True).fit(frame, y).fit(frame, y)
    assert_allclose(model.coef_, shrunk_means(codes, y), atol=1e-8)
    frame.loc[codes == N_LEVELS - 1, "id"] = None
    model = ridge(missing="indicator").fit(frame, y)
    assert_allclose(model.coef_, shrunk_means(codes, y), atol=1e-8)


def test_one_text_with_a_nul_is_not_its_beginning():
    frame = pd.DataFrame({"id": pd.Series(["a", "a\0b", "c"], dtype=object)})
    assert_allclose(ridge().fit(frame, [2.0, 4.0, 6.0]).coef_, [1.0, 2.0, 3.0])


@pytest.mark.parametrize("cache", [True, False])
def test_long_labels_reach_workers_without_a_large_graph(cache, client, tmp_path):
    """Dask warns of a graph above 10 MB."""
    names, (codes, y) = [name * 300 for name in KINDS["text"][0]], drawn(12_000)
    pq.write_table(pa.table({"id": pa.array(names).take(codes), "y": y}), tmp_path / "0.parquet")
    model = ridge(cache=cache).fit(parerm.read(tmp_path, ["id", "y"]), "y")
    assert_allclose(model.coef_, shrunk_means(codes, y), atol=1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_unions_are_those_of_lists(seed):
    rng = np.random.default_rng(seed)
    spellings = [[str], [int], [str, int], [str, lambda k: str(k) if k % 2 else k]][seed % 4]
    lists = [
        list(map(spellings[k % len(spellings)], rng.permutation(4000)[:size].tolist()))
        for k, size in enumerate(rng.choice([0, 5, 900, 1000, 3000], 20))
    ]
    total = []
    for own in lists:
        total = union(total, packed(own))
    expected = list(dict.fromkeys(label for own in lists for label in own))
    assert list(pickle.loads(pickle.dumps(total))) == expected
    assert (len(total), total[-1], total[3:9]) == (len(expected), expected[-1], expected[3:9])
    assert [label in total for label in (7, "7", 7.0, "x")] == [
        label in expected for label in (7, "7", 7.0, "x")
    ]


@pytest.mark.parametrize("n_wanted", [0, 30, 3000])
def test_positions_are_those_of_a_list(n_wanted):
    rng = np.random.default_rng(n_wanted)
    among, wanted = rng.permutation(400)[:300].tolist(), rng.integers(400, size=n_wanted).tolist()
    found = positions_in(pa.array(among), pa.array(wanted, pa.int64()))
    assert found.tolist() == [among.index(k) if k in among else -1 for k in wanted]
    assert Packed(pa.array(among)) == among
