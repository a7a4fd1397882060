"""Queries, run on DuckDB and SQLite, against the model's own predictions."""

import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlglot
from click.testing import CliRunner

import parerm
from parerm._cli import main
from parerm._export.dialects import DIALECTS
from tests.clicks.logs import logs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
both = pytest.mark.parametrize("dialect", ["duckdb", "sqlite"])


def run(query, dialect, frame, table="t", **others):
    tables = {table: frame.assign(row=np.arange(len(frame))), **others}
    if dialect == "duckdb":
        database = duckdb.connect(config={"threads": 1})
        for name, rows in tables.items():
            database.register(name, rows)
        result = database.execute(query).df()
    else:
        database = sqlite3.connect(":memory:")
        for name, rows in tables.items():
            rows.to_sql(name, database, index=False)
        result = pd.read_sql(query, database)
    database.close()
    assert list(result.columns[:-1]) == [*frame.columns, "row"]
    return result.sort_values("row").iloc[:, -1].to_numpy(float)


def check(model, dialect, frame, expected=None):
    expected = model.predict(frame) if expected is None else expected
    found = run(model.to_sql("t", dialect=dialect), dialect, frame)
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-13)
    query = model.to_sql("t", dialect=dialect, weights="w")
    stored = run(query, dialect, frame, w=model.weights_table())
    np.testing.assert_allclose(stored, found, rtol=1e-12, atol=1e-15)


def rich_logs(n_rows=400, **options):
    frame, rng = logs(n_rows, **options), np.random.default_rng(1)
    return frame.assign(
        x=rng.normal(size=n_rows),
        k=rng.integers(-3, 20, n_rows),
        share=rng.choice([0.1, 0.25, 1e-5, 2.0], n_rows),
        mobile=rng.random(n_rows) < 0.5,
        day=frame["time"].dt.floor("D"),
        stamp=frame["time"].dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"),
    )


@both
@pytest.mark.parametrize(
    "family",
    [
        *(("binomial", link) for link in ("logit", "probit", "cloglog")),
        *((name, None) for name in ("gaussian", "poisson", "gamma", "tweedie", "huber")),
        ("negative_binomial", None),
    ],
    ids=str,
)
def test_every_link_over_the_whole_range(family, dialect):
    frame = rich_logs()[["x", "site", "mobile", "clicked"]]
    y = frame.pop("clicked") + (family[0] == "gamma")
    model = parerm.GLM(family[0], link=family[1], alpha=0.01, cov_type=None).fit(frame, y)
    model.coef_[0] = 1.0
    frame["x"] = np.r_[np.linspace(-36, 36, 394), -1e6, -720, -150, 150, 600, 0]
    found = run(model.to_sql("t", dialect=dialect), dialect, frame)
    np.testing.assert_allclose(found, model.predict(frame), rtol=1e-11, atol=1e-299)
    assert np.isfinite(run(model.to_sql("t", dialect=dialect), dialect, frame.assign(x=1e9))).all()


TERMS = [
    "log(price) + log10(price) + log2(price) + log1p(price) + sqrt(price) + exp(x) + expm1(-x)",
    "abs(x) + sign(x) + floor(x) + ceil(3 * x) + sin(x) + cos(x) + tan(x / 9) + tanh(x)",
    "I(k / 2) + I(k // 3) + I(x % -0.7) + I(k % 4) + I(x // 0.1) + I(price**x) + I(-x * +k)",
    "minimum(x, k) + maximum(x, 0) + where(x > 0 and mobile, log(abs(x)), -1) + mobile * site",
    "I(k in [1, 2, -3]) + I(site not in ['s1', 's2']) + I(not mobile or 0 < k <= 4)",
    "C(k) + C(share) + C(mobile):x + C(k > 3) + C(k // 4):site + where(k > 5, user, 'other')",
    "C(day) + C(hour(time)) + C(weekday(stamp)) + I(time >= '2024-03-01') + I(day == '2024-03-02')",
    "year(time) + quarter(day) + month(time) + day(stamp) + dayofyear(time) + minute(time)",
    "C(stamp) + second(time) + I(share > 0.1)",
    "scale(price) + center(log(price)):site + I(scale(x)**2 * k) + poly(scale(x), 3, raw=True)",
    "bs(price, df=6) + ns(x, df=4):site + cr(k, df=3) + bs(x, degree=1, knots=[0]):user:mobile",
    "user * site + offset(log(price) / 10)",
    "user:site:C(k) - 1",
]


@both
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_formulas(terms, missing, dialect):
    frame = rich_logs(gaps=True)
    frame["mobile"] = frame["mobile"].astype("boolean").mask(frame.index % 17 == 0)
    for k, name in enumerate(["x", "k", "time", "day", "stamp"]):
        frame[name] = frame[name].mask(frame.index % 37 == k)
    model = parerm.GLM("binomial", formula=f"clicked ~ {terms}", alpha=1e-3, cov_type=None)
    model.set_params(missing=missing, min_frequency=3 if missing == "indicator" else None)
    check(model.fit(frame), dialect, frame)


@both
@pytest.mark.parametrize("alpha", [0.0, 0.01])
@pytest.mark.parametrize("least", [None, 15])
def test_unseen_missing_and_undetermined(alpha, least, dialect):
    frame, new = logs(900, n_users=8), logs(300, n_users=20, seed=1, gaps=True)
    model = parerm.GLM(formula="clicked ~ user * site + price", alpha=alpha, min_frequency=least)
    model.set_params(missing="indicator", handle_unknown="ignore", cov_type=None).fit(frame)
    check(model, dialect, new)
    expected = model.predict(new)
    factors = model.set_params(handle_unknown="error")._fitted.schema.factors
    for name in (name for name, factor in factors.items() if not factor.takes_unseen):
        expected[new[name].notna() & ~new[name].isin(frame[name])] = np.nan
    check(model, dialect, new, expected)


@both
def test_splines_beyond_their_range(dialect):
    frame = rich_logs()
    terms = "ns(x, df=3) + cr(price, df=4) + bs(k, df=5, extrapolation='extend')"
    model = parerm.Ridge(formula=f"clicked ~ {terms} + bs(share, extrapolation='clip')").fit(frame)
    check(
        model, dialect, frame.assign(**{n: 3 * frame[n] - 4 for n in ["x", "price", "k", "share"]})
    )
    model.set_params(formula="clicked ~ bs(x)").fit(frame)
    check(model, dialect, frame.assign(x=99.0), np.full(len(frame), np.nan))


@both
@pytest.mark.parametrize("options", [{}, {"handle_unknown": "ignore"}, {"missing": "indicator"}])
def test_absorbed_factors_and_exposure(options, dialect):
    frame = rich_logs(900, gaps=True).assign(years=lambda f: 1 + f["x"] ** 2)
    model = parerm.GLM("poisson", formula="clicked ~ x | user + site^mobile", missing="drop")
    model.set_params(**options).fit(frame, exposure="years")
    check(model, dialect, frame if options else frame.dropna())


def test_hashes_in_duckdb_for_every_way_of_storing():
    frame = rich_logs(gaps=True).assign(single=lambda f: f["share"].astype("float32"))
    frame["k"] = frame["k"].mask(frame.index % 9 == 0)
    frame["zoned"] = frame["time"].dt.tz_localize("Asia/Tokyo")
    terms = (
        "hash(user, site, k, bits=9) + hash(share, single, mobile, bits=5):x + hash(day, bits=4) + "
        "hash(time, stamp, zoned, bits=6) + hash(hour(zoned), x > 0, bits=4):site + "
        "sample(user, 0.5)"
    )
    model = parerm.LogisticRegression(formula=f"clicked ~ {terms}", cov_type=None, missing="drop")
    for missing in ("drop", "indicator"):
        expected = model.set_params(missing=missing).fit(frame).predict_proba(frame)[:, 1]
        check(model, "duckdb", frame, expected)
    check(
        model,
        "duckdb",
        frame.assign(k=frame["k"].astype("Int16"), day=frame["day"].dt.date),
        expected,
    )
    with pytest.raises(ValueError, match=r"hash\(user, site.* sqlite, which lacks MD5"):
        model.to_sql("t", dialect="sqlite")


HOSTILE = [
    "a'b",
    'a"b',
    "a\\",
    "a\\:b",
    "a:b",
    ":",
    "A",
    "a",
    "a ",
    "",
    "x\ny",
    "{0}",
    "__0__",
    "e\u0301",
]
HOSTILE += ["'); DROP TABLE t; --", "/*", "?", "%s", "\u65e5\u672c", "01", "1"]


@both
@pytest.mark.parametrize("labels", [HOSTILE, HOSTILE[:9]])
def test_text_stays_text(labels, dialect):
    rng, table = np.random.default_rng(0), 'my "t"; --'
    names = ['it\'s "a"', "select\n{0} __1__", "x\\"]
    frame = pd.DataFrame({name: rng.choice(labels, 300) for name in names[:2]})
    frame[names[2]], frame["y"] = rng.normal(size=(2, 300))
    model = parerm.Ridge(formula="y ~ `{}` * `{}` + `{}`".format(*names), cov_type=None).fit(frame)
    found = run(model.to_sql(table, dialect=dialect, name="p'\""), dialect, frame, table)
    np.testing.assert_allclose(found, model.predict(frame), rtol=1e-9)


@both
def test_a_large_factor_is_joined_by_an_index(dialect):
    frame = pd.DataFrame({"g": [f"it's|{k}" for k in range(1500)], "y": np.arange(1500.0)})
    model = parerm.Ridge(formula="y ~ C(g)", cov_type=None).fit(frame)
    check(model, dialect, frame)
    frame.to_sql("t", database := sqlite3.connect(":memory:"))
    model.weights_table().to_sql("w", database)
    for stored in (None, "w"):
        query = model.to_sql("t", dialect="sqlite", weights=stored)
        assert "INDEX (level=?)" in str(database.execute(f"EXPLAIN QUERY PLAN {query}").fetchall())
    database.close()


@both
def test_a_nul_in_a_level(dialect):
    import pyarrow as pa

    table = pa.table({"g": ["a\0b", "a\0c", "a"] * 5, "y": [1.0, 2.0, 4.0] * 5})
    model, frame = parerm.Ridge().fit(table, "y"), table.to_pandas()
    np.testing.assert_allclose(
        run(model.to_sql("t", dialect=dialect), dialect, frame), model.predict(table)
    )


def test_more_columns_and_factors_than_sqlite_nests_or_joins():
    dialect = "sqlite"
    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.normal(size=200) for j in range(1100)}
    frame = pd.DataFrame(
        columns | {f"g{j}": rng.choice([*"abcdefghijklmn"], 200) for j in range(66)}
    )
    model = parerm.Ridge(cov_type=None).fit(frame, rng.normal(size=200))
    found = run(model.to_sql("t", dialect=dialect), dialect, frame[:20])
    np.testing.assert_allclose(found, model.predict(frame[:20]), rtol=1e-9)


@pytest.mark.parametrize("dialect", DIALECTS[2:])
def test_other_dialects_parse_and_keep_the_levels(dialect):
    frame = rich_logs()
    frame["user"] = np.resize(HOSTILE[:13], len(frame))
    terms = " + ".join([*TERMS[:5], "user * site + hash(site, k, bits=4) + weekday(time)"])
    model = parerm.GLM("binomial", formula=f"clicked ~ {terms}", alpha=1.0)
    query = model.set_params(cov_type=None).fit(frame).to_sql("ads.logs", dialect=dialect)
    tree = sqlglot.parse_one(query, read=dialect)
    assert {node.this for node in tree.find_all(sqlglot.exp.Literal)} >= set(HOSTILE[:13])
    assert tree.named_selects[-1] == "prediction"


def test_what_cannot_be_written_is_refused():
    frame = logs(200)[["price", "site", "clicked"]]
    with pytest.raises(ValueError, match="multinomial"):
        parerm.LogisticRegression().fit(frame, "site").to_sql("t")
    with pytest.raises(ValueError, match="given as values"):
        parerm.GLM().fit(frame, "clicked", offset=np.ones(200)).to_sql("t")
    model = parerm.Ridge().fit(frame.assign(Price=1.0), "clicked")
    with pytest.raises(ValueError, match="cannot tell the columns"):
        model.to_sql("t")
    with pytest.raises(ValueError, match="dialect"):
        model.to_sql("t", dialect="cobol")
    frame = frame.rename(columns={"price": "Prediction"})
    with pytest.raises(ValueError, match="another name"):
        model.fit(frame, "clicked").to_sql("t")
    np.testing.assert_allclose(
        run(model.to_sql("t", name="p"), "duckdb", frame), model.predict(frame)
    )


def test_the_table_of_weights():
    frame = logs(300, gaps=True)
    model = parerm.Ridge(formula="clicked ~ user * site + price", missing="indicator").fit(frame)
    table, coef = model.weights_table(), model.coef_table()["estimate"]
    assert list(table.columns) == ["column", "level", "weight"]
    weights = table.fillna("").set_index(["column", "level"])["weight"]
    assert sorted(weights) == sorted(coef)
    assert weights["user:site", "u1:s1"] == coef["user[u1]:site[s1]"]
    assert weights["price", "(missing)"] == coef["price[(missing)]"]
    assert weights["price", ""] == coef["price"]
    several = parerm.LogisticRegression().fit(frame[["price", "site"]].dropna(), "site")
    found = several.weights_table().query("column == 'price'")
    assert found["class"].tolist() == several.classes_.tolist()
    assert found["weight"].tolist() == several.coef_[:, 0].tolist()


def test_the_whole_job_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, new = logs(gaps=True), logs(200, n_users=99, seed=1, gaps=True)
    frame.to_csv("logs.csv", index=False)
    new.to_csv("new.csv", index=False)

    def parerm_(*arguments):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    parerm_(
        *("fit", "logs.csv", "--family", "binomial", "--output", "m.json", "--cov-type", "none"),
        *("--formula", "clicked ~ user + hash(user, site, bits=6) + price + C(hour(time))"),
        *("--missing", "indicator", "--min-frequency", "5", "--alpha", "cv", "--alphas", "1,0.001"),
        *("--forward-split", "time", "--cv", "2", "--weights", "where(clicked == 1, 1, 2)"),
    )
    assert parerm.load("m.json").cv == parerm.ForwardSplit("time", 2)
    parerm_("predict", "m.json", "new.csv", "--output", "p.parquet")
    expected = pd.read_parquet("p.parquet")["probability"]
    assert expected.notna().all()
    np.testing.assert_allclose(run(parerm_("export", "m.json"), "duckdb", new, "data"), expected)
    parerm_("export", "m.json", "--weights-table", "w.parquet")
    query = parerm_("export", "m.json", "--dialect", "duckdb", "--table", "t", "--join", "w")
    np.testing.assert_allclose(run(query, "duckdb", new, w=pd.read_parquet("w.parquet")), expected)
    assert parerm_("export", "m.json", "--weights-table", "-").startswith("column,level,weight\n")


@both
@pytest.mark.parametrize(
    ("labels", "unseen"),
    [(["2.1", "2.10", "9.0", "9"], "2.100"), (["2.1", "2.2"], "2.10"), (["e\u0301", "a"], "\xe9")],
    ids=["versions", "unseen version", "accents"],
)
def test_labels_are_told_apart_as_predict_does(labels, unseen, dialect):
    frame = pd.DataFrame({"app": labels * 20, "y": np.tile(np.arange(len(labels)), 20)})
    model = parerm.GLM(formula="y ~ app", alpha=0.01, handle_unknown="ignore", cov_type=None)
    check(model.fit(frame), dialect, pd.DataFrame({"app": [*labels, unseen]}))


@both
@pytest.mark.parametrize("other", ["none", "007"])
def test_ids_fitted_as_text_may_be_served_as_floats(other, dialect):
    frame = pd.DataFrame({"id": ["7", "12", other] * 20, "y": [1.0, 2.0, 4.0] * 20})
    model = parerm.GLM(formula="y ~ id", alpha=0.01, missing="indicator", cov_type=None).fit(frame)
    check(model, dialect, pd.DataFrame({"id": [7.0, 12.0, np.nan]}))
    check(model, dialect, frame)


@both
@pytest.mark.parametrize("levels", [[7, 8, 1], [7.0, 2.5, 1.0], ["7.0", "2.50", "1.0"]], ids=str)
@pytest.mark.parametrize("stored", [["7", "7.0", "07", "2.5", "2.50"], [7.0, 2.5, 1.0]], ids=str)
def test_text_is_a_level_only_as_it_is_spelt(levels, stored, dialect):
    frame = pd.DataFrame({"id": levels * 10, "y": [1.0, 2.0, 6.0] * 10})
    model = parerm.GLM(formula="y ~ C(id)", alpha=0.1, cov_type=None, handle_unknown="baseline")
    check(model.fit(frame), dialect, pd.DataFrame({"id": stored}))
