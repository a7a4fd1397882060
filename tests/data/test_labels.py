"""One value is one label, however it is stored."""

import datetime
import unicodedata
from decimal import Decimal
from unittest import mock

import dask
import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, read
from parerm._files import parquet

pytestmark = pytest.mark.filterwarnings("ignore:With only 6 clusters")

N, K = 240, 6
RNG = np.random.default_rng(0)
CODES = RNG.permutation(np.arange(N) % K)
X = RNG.normal(size=N)
Y = X + RNG.normal(size=K)[CODES] + RNG.normal(size=N)
DUMMIES = sm.OLS(Y, np.column_stack([X, np.eye(K)[CODES]])).fit()
CLUSTERED = sm.OLS(Y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": CODES})
HALVES = slice(0, N // 2), slice(N // 2, N)

DAYS = [datetime.date(2024, 3, 28) + datetime.timedelta(k) for k in range(K)]  # the clocks change
MIDNIGHTS = list(pd.to_datetime(DAYS))
TIMES = [day + pd.Timedelta(hours=7, milliseconds=250 * k) for k, day in enumerate(MIDNIGHTS)]


def typed(*types):
    return [lambda values, type_=type_: pa.array(values).cast(type_) for type_ in types]


def decimals(values):
    return pa.array([Decimal(str(value)) for value in values], pa.decimal128(24, 3))


def stamps(values):
    return pa.array(pd.to_datetime(values))


def as_times(*types):
    return [lambda values, type_=type_: stamps(values).cast(type_) for type_ in types]


def iso(values):
    return pa.array(
        [pd.Timestamp(v, tz="UTC").tz_convert("Asia/Kolkata").isoformat() for v in values]
    )


def composed(form):
    return lambda values: pa.array([unicodedata.normalize(form, value) for value in values])


ZONES = [pa.timestamp("ms"), pa.timestamp("ns"), pa.timestamp("us", "UTC")]
ZONES += [pa.timestamp("ms", "Europe/Berlin"), pa.timestamp("ns", "-05:00")]
FLOATS = [*typed(pa.float32(), pa.float64()), decimals]
# The values in rising order, their levels' names, and the Arrow columns that hold them.
KINDS = {
    "whole": ([-2, 0, 1, 3, 10, 100], None, [*typed(pa.int8(), pa.int64()), *FLOATS]),
    "long": ([2**60 + k for k in range(K)], None, [*typed(pa.int64(), pa.uint64()), decimals]),
    "fractions": ([-0.3, 0.1, 0.2, 1, 2.5, 1234.567], None, FLOATS),
    "days": (DAYS, None, [*typed(pa.date32(), pa.date64(), pa.string()), *as_times(*ZONES), iso]),
    "times": (
        TIMES,
        [str(t).rstrip("0") if t.microsecond else str(t) for t in TIMES],
        [*as_times(*ZONES), iso],
    ),
    "text": (
        ["01", "1", "1.10", "Zürich", "a", "é"],
        None,
        [composed("NFC"), composed("NFD"), *typed(pa.large_string())],
    ),
}


def chosen(rng, ways):
    return ways[rng.integers(len(ways))]


def stored(kind, rng, rows=slice(None)):
    values, _, ways = KINDS[kind]
    labels = chosen(rng, ways)([values[code] for code in CODES[rows]])
    return pa.table({"g": labels, "x": X[rows], "y": Y[rows]})


def as_pandas(table, rng):
    forms = [
        lambda: table.to_pandas(),
        lambda: table.to_pandas().astype({"g": "category"}),
        lambda: table.to_pandas().astype({"g": object}),
        lambda: table.to_pandas().convert_dtypes(),
        lambda: table.to_pandas(types_mapper=pd.ArrowDtype),
    ]
    return chosen(rng, forms)()


def in_memory(table, rng):
    forms = [
        lambda: as_pandas(table, rng),
        lambda: table,
        lambda: table.set_column(0, "g", table["g"].dictionary_encode()),
        lambda: pl.from_arrow(table),
        lambda: duckdb.connect().from_arrow(table),
    ]
    return chosen(rng, forms)()


def save(table, rng, path):
    is_text = pa.types.is_string(table["g"].type)
    if rng.random() < 0.4 or (is_text and table["g"][0].as_py().startswith("2024")):
        table.to_pandas().to_csv(path.with_suffix(".csv"), index=False)
    else:
        int96 = bool(rng.random() < 0.3)
        pq.write_table(table, path.with_suffix(".parquet"), use_deprecated_int96_timestamps=int96)


def assert_one_label_each(rows, kind, rng, tmp_path):
    values, names, _ = KINDS[kind]
    factor = GLM(formula="y ~ 0 + C(g) + x").fit(rows)
    assert list(factor.coef_table().index[:K]) == [f"g[{name}]" for name in names or values]
    absorbed = GLM(formula="y ~ x | g", cov_type="HC0").fit(rows)
    for model in (factor, absorbed):
        model.save(tmp_path / "model.json")
        predicted = parerm.load(tmp_path / "model.json").predict(in_memory(stored(kind, rng), rng))
        assert_allclose(predicted, DUMMIES.fittedvalues, atol=1e-6)
    clustered = GLM(formula="y ~ x", cov_type="cluster").fit(rows, clusters="g")
    assert_allclose(clustered.coef_table().std_error, CLUSTERED.bse, rtol=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_partitions_of_any_types(kind, seed, tmp_path):
    rng = np.random.default_rng([seed, len(kind)])
    parts = [as_pandas(stored(kind, rng, rows), rng) for rows in HALVES]
    meta = parts[0].astype({"g": object})[:0]
    with dask.config.set({"dataframe.convert-string": False}):
        rows = dd.from_map(lambda k: parts[k], [0, 1], meta=meta, enforce_metadata=False)
        assert_one_label_each(rows, kind, rng, tmp_path)


@pytest.mark.filterwarnings("ignore:.*is taken as UTC", "ignore:.*was read as numbers")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "long"])
def test_files_of_any_types(kind, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, len(kind), 1])
    if seed % 2:  # each file is a piece of its own, as large ones are
        monkeypatch.setattr("parerm._files.table.grouped", lambda items, _: list(zip(items)))
    (folder := tmp_path / "rows").mkdir()
    for k, rows in enumerate(HALVES):
        save(stored(kind, rng, rows), rng, folder / f"part-{k}")
    text = "g" if kind == "text" else None
    assert_one_label_each(parerm.read(folder, text=text), kind, rng, tmp_path)

    value = KINDS[kind][0][3 if kind == "text" else 1]
    written = repr(value if kind in ("whole", "fractions") else str(value))
    code = KINDS[kind][0].index(value)
    wanted = {f"g == {written}": code == CODES, f"g not in [{written}]": code != CODES}
    wanted |= {} if kind == "text" else {f"g <= {written}": code >= CODES}
    zones = [getattr(pq.read_schema(p)[0].type, "tz", None) for p in folder.glob("*.parquet")]
    if zones in (2 * ["Europe/Berlin"], 2 * ["-05:00"]):  # constants are then on that clock
        wanted = {
            where.replace(written, f"'{pd.Timestamp(value)}Z'"): v for where, v in wanted.items()
        }
    for where, kept in wanted.items():
        model = GLM(formula="y ~ 1").fit(parerm.read(folder, where=where, text=text))
        assert model.intercept_ == pytest.approx(Y[kept].mean()), where


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["whole", "long", "days", "text"])
def test_classes_of_any_types(kind, seed):
    rng = np.random.default_rng([seed, len(kind), 2])
    parts = [as_pandas(stored(kind, rng, rows), rng).astype({"g": object}) for rows in HALVES]
    model = GLM("multinomial", formula="g ~ x").fit(pd.concat(parts))
    expected = sm.MNLogit(CODES, sm.add_constant(X)).fit(disp=0)
    assert len(model.classes_) == K
    new = in_memory(stored(kind, rng), rng)
    assert_allclose(np.sort(model.predict(new)), np.sort(expected.predict()), atol=1e-4)
    assert model.score(new) == pytest.approx(model.score(pd.concat(parts)))


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_numpy_dates_are_the_days_of_a_table(unit):
    days = np.array(DAYS, f"M8[{unit}]")[CODES]
    model = GLM("multinomial").fit(X[:, None], days)
    assert list(pd.to_datetime(model.classes_)) == MIDNIGHTS
    assert model.score(X[:, None], days.astype(str)) == model.score(X[:, None], days)


def test_partition_values_are_those_of_a_column(tmp_path):
    for code, day in enumerate(DAYS):
        folder = tmp_path / f"day={day} 00%3A00%3A00.000" / f"dose={code / 10:.2f}"
        folder.mkdir(parents=True)
        pd.DataFrame({"x": X, "y": Y})[code == CODES].to_parquet(folder / "part.parquet")
    new = pd.DataFrame({"x": X, "day": np.array(DAYS)[CODES], "dose": np.float32(CODES / 10)})
    for formula in ("y ~ x + C(day)", "y ~ x + C(dose)", "y ~ x | day:dose"):
        model = GLM(formula=formula, cov_type=None).fit(parerm.read(tmp_path))
        assert_allclose(model.predict(new), DUMMIES.fittedvalues, atol=1e-6)


@pytest.mark.parametrize(
    "values",
    [
        [0.1, np.nextafter(0.1, 1), 0.1000001, 0.10000001, 1e-300, 1e300],
        ["1.1", "1.10", "01.1", "1.1000000", "1", "1.0"],
        [Decimal(10**30 + k) for k in range(3)] + [Decimal(f"0.1{k:030}") for k in range(3)],
        [pd.Timestamp(k, tz="Asia/Tokyo") for k in range(K)],
    ],
)
def test_values_that_differ_stay_apart(values):
    rows = pd.DataFrame({"g": [values[code] for code in CODES], "x": X, "y": Y})
    for formula in ("y ~ x + C(g)", "y ~ x | g"):
        model = GLM(formula=formula, cov_type=None).fit(rows)
        assert_allclose(model.predict(rows), DUMMIES.fittedvalues, atol=1e-6)
    clustered = GLM(formula="y ~ x", cov_type="cluster").fit(rows, clusters="g")
    assert_allclose(clustered.coef_table().std_error, CLUSTERED.bse, rtol=1e-6)


def test_files_whose_days_may_not_match(tmp_path):
    rows = pd.DataFrame({"g": pd.to_datetime(DAYS).tz_localize("Asia/Tokyo"), "y": 1.0})
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_csv(tmp_path / "b.csv", index=False, date_format="%Y-%m-%d")
    with pytest.warns(UserWarning, match="Asia/Tokyo in a.parquet. In b.csv it has none"):
        parerm.read(tmp_path)
    rows.assign(g=DAYS).to_parquet(tmp_path / "a.parquet")
    rows.to_csv(tmp_path / "b.csv", index=False, date_format="%d/%m/%Y")
    with pytest.raises(ValueError, match=r'b.csv, column "g": dates such as "28/03/2024".*ISO'):
        GLM(formula="y ~ C(g)").fit(parerm.read(tmp_path))


def test_groups_of_results_are_labels_too():
    rows = pd.DataFrame({"x": X, "y": Y, "g": CODES / 10})
    mixed = pd.concat([rows, rows.astype({"g": np.float32})])
    found = GLM(formula="y ~ x").fit(rows).average_prediction(mixed, by="g")
    assert list(found.index) == [0, 0.1, 0.2, 0.3, 0.4, 0.5]


@pytest.mark.parametrize("has_gap", [False, True])
def test_many_text_ids_are_the_same_clusters_however_they_are_read(tmp_path, has_gap):
    rng = np.random.default_rng(0)
    forms = [
        "{}",
        "-{}",
        "0{}",
        "user-{}",
        "é{}",
        "x" * 200 + "{}",
        "{}-00000000-0000-0000",
        "{}\0",
    ]
    ids = [form.format(k) for k in range(700) for form in forms] + ["", "2024-03-01"]
    codes = rng.integers(len(ids), size=9000)
    rows = pd.DataFrame({"x": rng.normal(size=9000), "user": np.array(ids, dtype=object)[codes]})
    rows["y"] = rows.x + rng.normal(size=len(ids))[codes]
    codes[[0, -1]], rows.loc[[0, 8999], "user"] = len(ids) - 1, ["2024-03-01 00:00:00", ids[-1]]
    rows.loc[5, "user"] = None if has_gap else rows.user[5]
    rows.loc[:3000, "user"] = rows.user[:3001].str.replace("é", "e\u0301")
    rows[:3000].to_parquet(tmp_path / "a.parquet", compression="none")
    # Not by pandas' categories, which in version 2 cut text at a NUL.
    coded = pa.table(rows[3000:6000].reset_index(drop=True).to_dict("list"))
    coded = coded.set_column(1, "user", coded["user"].dictionary_encode())
    pq.write_table(coded, tmp_path / "b.parquet")
    rows[6000:].to_parquet(tmp_path / "c.parquet", compression="none", use_dictionary=False)
    kept = rows.user.notna().to_numpy()
    expected = GLM(cov_type="cluster").fit(rows[["x"]][kept], rows.y[kept], clusters=codes[kept])
    in_arrow = rows.astype({"user": pd.ArrowDtype(pa.string())})
    for X, piece_bytes in ((read(tmp_path), 1), (read(tmp_path), 1 << 30), (in_arrow, 1)):
        with mock.patch.object(parquet, "PIECE_BYTES", piece_bytes):
            model = GLM(cov_type="cluster", missing="drop").fit(X, "y", clusters="user")
        assert model.report_.n_clusters == expected.report_.n_clusters
        assert_allclose(model.covariance_, expected.covariance_, rtol=1e-9)
