import datetime
import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from parerm import GLM
from tests.support import coefficients, dummies, make_table, pooled

TERMS = ["intercept", "size", "colour[green]", "colour[red]", "count", "flag"]


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def in_coded_chunks(frame):
    """Each chunk numbers the colours in its own way."""
    parts = [arrow(frame[:1]), arrow(frame[1:700]), arrow(frame[700:])]
    return pa.concat_tables(p.set_column(1, "colour", p[1].dictionary_encode()) for p in parts)


FORMS = {
    "arrow": arrow,
    "arrow dictionaries": in_coded_chunks,
    "arrow views": lambda f: arrow(f).set_column(1, "colour", arrow(f)[1].cast(pa.string_view())),
    "record batch": lambda f: arrow(f).combine_chunks().to_batches()[0],
    "polars": lambda f: pl.from_arrow(arrow(f)),
    "polars lazy": lambda f: pl.from_arrow(arrow(f)).lazy(),
    "polars categories": lambda f: pl.from_arrow(arrow(f)).cast({"colour": pl.Categorical}),
    "nullable": lambda f: f.convert_dtypes(),
    "arrow-backed": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "arrow-backed codes": lambda f: in_coded_chunks(f).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.filterwarnings("ignore:X comes from a Polars or DuckDB query")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("formula", [None, "~ I(size + 0) + colour + count + I(flag or flag)"])
def test_every_form_of_table_with_gaps_in_every_type(form, formula):
    whole = make_table()
    gappy = whole.astype({"count": "Int64", "flag": "boolean", "y": "Int64"})
    for row, name in enumerate(gappy.columns, start=1):
        gappy.loc[row, name] = None
    table, complete = FORMS[form](gappy), whole.drop(range(1, 6))
    model = GLM("binomial", missing="drop", formula=formula).fit(table, "y")
    assert formula or model.coef_table().index.tolist() == TERMS
    assert model.report_.missing_by_column == dict.fromkeys(whole.columns, 1)
    assert model.classes_.tolist() == [0, 1]
    assert_allclose(coefficients(model), pooled(dummies(complete), complete.y).coef, rtol=1e-8)
    expected = np.where(whole.index.isin(range(1, 5)), np.nan, model.predict(whole))
    assert_allclose(model.predict(table), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "column",
    [
        pa.array,
        lambda values: pa.chunked_array([values[:9], values[9:]]),
        lambda values: pa.table({"v": values}),
        pl.Series,
        lambda values: pl.DataFrame({"v": values}),
    ],
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_targets_and_weights(column):
    table = make_table()
    labels, weights = np.where(table.y, "yes", "no"), table["count"].to_numpy() + 1
    model = GLM("binomial").fit(dummies(table), column(labels), column(weights))
    assert model.classes_.tolist() == ["no", "yes"]
    assert_allclose(coefficients(model), pooled(dummies(table), table.y, weights=weights).coef)


def test_a_declared_order_of_levels_is_kept():
    order = ["red", "green", "blue"]
    frame = make_table()[["colour", "y"]].astype({"colour": pd.CategoricalDtype(order, True)})
    tables = [
        arrow(frame),
        arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
        pl.from_arrow(arrow(frame.astype({"colour": str}))).cast({"colour": pl.Enum(order)}),
    ]
    for table in tables:
        terms = GLM().fit(table, "y").coef_table().index.tolist()
        assert terms == ["intercept", "colour[green]", "colour[blue]"]


def test_unusual_types():
    cents = [decimal.Decimal(k) / 100 for k in (110, 250, 330, 470, 520)]
    codes = pa.array([2**60, 2**60 + 1, 2**60, 2**60 + 1, None])
    table = pa.table({"price": cents, "^code$": codes, "y": [1.0, 3.0, 2.0, 7.0, 0.0]})
    expected = np.linalg.lstsq([[1, 1.1, 0], [1, 2.5, 1], [1, 3.3, 0], [1, 4.7, 1]], [1, 3, 2, 7])
    for X in (table, pl.from_arrow(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        with pytest.warns(UserWarning, match="Dropped 1 row"):
            model = GLM(categorical=["^code$"], missing="drop", cov_type="model").fit(X, "y")
        assert_allclose(coefficients(model), expected[0])
    for values, message in (([datetime.date.today()] * 5, "dates"), ([[1]] * 5, "neither")):
        odd = table.append_column("odd", pa.array(values))
        for X in (odd, pl.from_arrow(odd)):
            with pytest.raises(ValueError, match=f'"odd" holds {message}'):
                GLM().fit(X, "y")
            assert GLM(formula="y ~ price", cov_type="model").fit(X).report_.n_rows == 5
    with pytest.raises(ValueError, match="index of a pandas frame"):
        GLM().fit(pa.Table.from_pandas(make_table().iloc[[1, 2, 7]]), "y")


@pytest.mark.parametrize("form", ["pandas", "arrow", "polars", "nullable", "formula"])
def test_float32_columns_get_no_float64_copy(form):
    rng, n_rows = np.random.default_rng(0), 200_000
    frame = pd.DataFrame(rng.normal(size=(n_rows, 50)).astype(np.float32)).add_prefix("c")
    frame["count"], frame["flag"] = rng.poisson(3, n_rows), rng.random(n_rows) < 0.5
    frame["y"] = frame.c0 + frame["count"] + rng.normal(size=n_rows)
    forms = {**FORMS, "nullable": lambda f: f.astype({"c0": "Float32", "c1": "float32[pyarrow]"})}
    table = forms[form](frame) if form in forms else frame
    model = GLM(formula="~ ." if form == "formula" else None)
    model.fit(table, "y")  # so that loading the compiled loops is not counted
    tracemalloc.start()
    model.fit(table, "y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_rows * 52
    assert_allclose(model.coef_, GLM().fit(frame.astype(float), "y").coef_, atol=1e-9)
