import datetime
import hashlib
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import parerm
from parerm._expression import Expression
from parerm._hashing import md5_words
from tests.clicks.logs import as_files, bucket, logs, reference


def hashed(text, **columns):
    return Expression(text).evaluate(pd.DataFrame(columns)).tolist()


def test_the_values_never_change():
    assert hashed("hash(a)", a=["ad-7", "", "é"]) == [99192, 101594, 118167]
    assert hashed("hash(a, b, bits=24)", a=["x", "y"], b=["y", "x"]) == [8933289, 697237]
    assert hashed("hash(a, b, c, bits=10)", a=[42], b=[True], c=[None]) == [572]


@pytest.mark.parametrize("longest", [3, 55, 130])
def test_md5_of_many_texts_is_hashlibs(longest):
    rng = np.random.default_rng(longest)
    texts = [bytes(rng.integers(0, 128, n, np.uint8)) for n in rng.integers(0, longest + 1, 2500)]
    found = md5_words(pa.array([text.decode() for text in texts], pa.large_string())[3:])
    expected = [hashlib.md5(text).hexdigest()[:16] for text in texts[3:]]
    assert [f"{a:08x}{b:08x}" for a, b in found.tolist()] == expected


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("7", [["7"], [7], [7.0], np.float32([7]), np.uint8([7]), [Decimal("7.00")], [b"7"]]),
        ("7", [pd.Categorical([7]), pd.Categorical(["7"], ["9", "8", "7"]), [7, None]]),
        (str(2**62 + 1), [[2**62 + 1], pd.array([2**62 + 1, None], "Int64")]),
        ("0.1", [[0.1], np.float32([0.1]), ["0.1"], pd.array([0.1, None], "Float32")]),
        ("2024-03-01", [[datetime.date(2024, 3, 1)], pd.to_datetime(["2024-03-01"])]),
        ("2024-03-01", [["2024-03-01T09:00+09:00"], pd.to_datetime(["2024-03-01"], utc=True)]),
        ("\u00e9", [["e\u0301"], pd.array(["\u00e9"], "string[pyarrow]")]),
        ("(missing)", [[None], [np.nan], [None, "a"], pd.Categorical([None, None], [*"abc"])]),
    ],
)
def test_storage_does_not_matter(name, ways):
    assert {hashed("hash(a)", a=labels)[0] for labels in ways} == {bucket(name)}


@pytest.mark.parametrize("way", ["frame", "files", "uncached", "csv"])
def test_a_fit_is_that_of_the_buckets(way, tmp_path):
    frame = logs(gaps=True).assign(site=lambda f: f["site"].str[1:].astype(int))
    names = zip(frame["user"].fillna("(missing)"), frame["site"].astype(str), strict=True)
    buckets = pd.Series([bucket(*row, bits=7) for row in names])
    expected, _ = reference([], [buckets], frame["clicked"])
    frame.to_csv(tmp_path / "logs.csv", index=False)
    path = tmp_path / "logs.csv" if way == "csv" else as_files(frame, tmp_path / "logs")
    model = parerm.LogisticRegression(
        formula="clicked ~ hash(user, site, bits=7)",
        missing="indicator",
        tol=1e-6,
        cov_type=None,
        cache=way != "uncached",
    ).fit(frame if way == "frame" else parerm.read(path))
    assert model.coef_.shape == (1, 128)
    assert model.coef_table().index[-1] == "hash(user, site, bits=7)[127]"
    np.testing.assert_allclose(model.predict_proba(frame)[:, 1], expected, atol=1e-6)
    as_text = frame.assign(site=frame["site"].astype(str))
    np.testing.assert_array_equal(model.predict_proba(as_text), model.predict_proba(frame))


def test_long_ids_beside_missing_ones_stay_apart(tmp_path):
    ids = [2**62 + 1, 2**62 + 2, None] * 40
    pq.write_table(pa.table({"id": ids, "y": [1.0, 2.0, 4.0] * 40}), tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("id,y\n" + f"{ids[0]},1\n{ids[1]},2\n,4\n" * 40)
    for name in ("a.parquet", "a.csv"):
        model = parerm.Ridge(formula="y ~ hash(id, bits=9)", missing="indicator", cov_type=None)
        coef = model.fit(parerm.read(tmp_path / name, text=["id"])).coef_
        expected = [bucket(str(label or "(missing)"), bits=9) for label in ids[:3]]
        assert np.flatnonzero(np.abs(coef) > 0.1).tolist() == sorted(expected)


def test_the_file_holds_only_the_buckets_in_use(tmp_path):
    frame = logs(500)
    model = parerm.LogisticRegression(formula="clicked ~ hash(user) + price").fit(frame)
    model.save(path := tmp_path / "model.json")
    assert path.stat().st_size < 10_000
    assert "terms" not in vars(model._fitted.schema)  # their names were never listed
    np.testing.assert_array_equal(parerm.load(path).coef_, model.coef_)
    document = json.loads(path.read_text())
    document["coding"]["factors"]["hash(user)"]["levels"] = 2**40
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="damaged"):
        parerm.load(path)


@pytest.mark.parametrize(
    "term", ["hash()", "hash(user, 18)", "hash(user, bits=25)", "hash(user, bits=2.5)"]
)
def test_bad_calls_are_refused(term):
    with pytest.raises(ValueError, match="hash takes"):
        parerm.Ridge(formula=f"clicked ~ {term}").fit(logs(50))


def test_padded_ids_in_a_csv_are_the_text_that_parquet_would_hold(tmp_path):
    frame = pd.DataFrame({"id": ["007", "7", "12"] * 20, "y": [1.0, 2.0, 4.0] * 20})
    frame.to_csv(tmp_path / "a.csv", index=False)
    model, table = parerm.Ridge(formula="y ~ hash(id, bits=9)"), parerm.read(tmp_path / "a.csv")
    model.set_params(cov_type=None)
    np.testing.assert_allclose(model.fit(table).predict(frame), frame["y"], atol=0.1)
    model.fit(frame.assign(id=[8, 7, 12] * 20))
    np.testing.assert_array_equal(model.predict(table), model.predict(frame))


@pytest.mark.parametrize("dtype", ["uint64", "UInt64", "uint64[pyarrow]"])
def test_an_unsigned_id_is_compared_exactly(dtype):
    ids = pd.Series(np.array([2**64 - 1, 2**64 - 2, 3], np.uint64)).astype(dtype)
    assert hashed(f"id == {2**64 - 1}", id=ids) == [True, False, False]
    assert hashed("id > 5", id=ids) == [True, True, False]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("drop_first", [True, False])
def test_some_terms_have_the_names_that_they_have_among_all(drop_first):
    terms = "hash(user, bits=3) * site + price:hash(site, bits=2) + bs(price, df=4)"
    model = parerm.GLM(formula=f"clicked ~ {terms}", alpha=0.1, cov_type=None, missing="indicator")
    model.set_params(drop_first=drop_first, min_frequency=3).fit(logs(300, gaps=True))
    schema = model._fitted.schema
    assert schema.terms_at(np.arange(schema.n_terms)[::-1]) == schema.terms[::-1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "target"), [("binomial", "clicked"), ("multinomial", "kind")])
def test_a_summary_names_only_the_terms_that_it_prints(family, target, tmp_path):
    model = parerm.GLM(family, formula=f"{target} ~ price + hash(user, bits=13)", alpha=0.1)
    model.fit(logs(300).assign(kind=np.arange(300) % 3)).save(tmp_path / "model.json")
    loaded, table = parerm.load(tmp_path / "model.json"), model.coef_table()
    summary = loaded.summary()
    assert f"Only the first 50 of {len(table):,} terms" in str(summary)
    assert "terms" not in vars(loaded._fitted.schema)
    printed = summary._printed.estimate.astype(float)
    pd.testing.assert_series_equal(printed, table.estimate.iloc[:50], rtol=1e-3)
    pd.testing.assert_frame_equal(summary.table, table[["estimate"]])


def write_ids(path, ids):
    """Gives the same rows with the ids as text."""
    rng, codes = np.random.default_rng(0), np.arange(240) % len(ids)
    rows = pd.DataFrame({"id": pd.Series([ids[k] for k in codes], dtype=object)})
    rows = rows.assign(g=rng.choice(["p", "q"], 240), y=codes + rng.normal(size=240))
    if path.suffix == ".parquet":
        rows.astype({"id": np.int64 if min(ids) < 0 else np.uint64}).to_parquet(path, index=False)
    elif path.suffix == ".csv":
        rows.to_csv(path, index=False)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows.to_dict("records")))
    return rows.assign(id=rows.id.map(str))


@pytest.mark.parametrize("name", ["ids.csv", "ids.parquet", "ids.jsonl"])
@pytest.mark.parametrize("ids", [[-1, 2, 3, 2**60, 2**60 + 1], [1, 2, 3, 2**64 - 2, 2**64 - 1]])
def test_ids_of_64_bits_in_files_never_merge(tmp_path, name, ids):
    rows, files = write_ids(tmp_path / name, ids), parerm.read(tmp_path / name)
    if max(ids) >= 2**63:
        with pytest.raises(ValueError, match=r'above 2\*\*63.*pass --text "id"'):
            parerm.GLM(formula="y ~ C(id)").fit(files)
        files = parerm.read(tmp_path / name, text="id")
    for terms in ("C(id)", "hash(id, bits=8)", "C(id):g", "I(sample(id, 0.5))"):
        model = parerm.GLM(formula=f"y ~ {terms}", alpha=0.01, cov_type=None)
        expected = model.fit(rows).predict(rows)
        np.testing.assert_allclose(model.fit(files).predict(files), expected, atol=1e-4)
