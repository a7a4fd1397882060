import datetime
import math
import pickle

import numpy as np
import pandas as pd
import pytest

from parerm._expression import Expression

T, F, NA = True, False, None
FRAME = pd.DataFrame(
    {
        "x": [1.0, 4.0, np.nan],
        "n": [1, 2, 2**53 + 1],
        "f": np.array([0.1, 0.2, 0.3], dtype=np.float32),
        "nullable": pd.array([1, None, 3], dtype="Int8"),
        "b": pd.array([True, None, False]),
        "t": pd.Categorical(["a", "b & c", None]),
        "u": ["a", "z", "a"],
        "day": pd.to_datetime(["2024-01-31", "2024-02-01", None]),
        "iso": ["2024-01-31T23:00:00Z", "2024-02-01T00:00:00Z", None],
        "local": ["31/01/2024", "01/02/2024", None],
        "unit price": [1, 2, 3],
        "class": [1, 2, 3],
        "Sepal.Width": [1, 2, 3],
        "\u00b5": [1, 2, 3],
        "log": [1, 2, 3],
    },
    index=[10, 20, 30],
).assign(zoned=lambda frame: frame.day.dt.tz_localize("Asia/Tokyo"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x ** 2 + 7 // 2 * 5 % 4 / 2", [0.5, -14.5, NA]),
        ("x ** 0", [1, 1, NA]),
        ("nullable * 100", [100, NA, 300]),
        ("np.log2(x) + sqrt(abs(-x)) + log1p(0)", [1, 4, NA]),
        ("maximum(x, 2)", [2, 4, NA]),
        ("9 ** 9 ** 9 ** 9", [math.inf] * 3),
        ("(x > 2) + b", [1, NA, NA]),
        ("I(x > 2)", [F, T, NA]),
        ("x != 1", [F, T, NA]),
        ("not x > 2", [T, F, NA]),
        ("0 < x <= 1", [T, F, NA]),
        ("x > 2 & n > 1", [F, T, NA]),
        ("x > 2 | n > 2", [F, T, T]),
        ("x > 0 and n < 2", [T, F, F]),
        ("~b", [F, NA, T]),
        ("b == TRUE", [T, NA, F]),
        ("isna(x) or not notna(b)", [F, T, T]),
        ("n == 9007199254740992", [F, F, F]),
        ("f == 0.1", [T, F, F]),
        ("f in [0.1, 0.3]", [T, F, T]),
        ("x in [-1, 4]", [F, T, NA]),
        ("n not in (1, 2)", [F, F, T]),
        ("t == 'b & c'", [F, T, NA]),
        ("t != 'unseen'", [T, T, NA]),
        ("t not in ['a', 'unseen']", [F, T, NA]),
        ("t == u", [T, F, NA]),
        ("day < '2024-02-01'", [T, F, NA]),
        ("day in ['2024-02-01']", [F, T, NA]),
        ("'2024-02' <= iso", [F, T, NA]),
        ("iso == '2024-02-01'", [F, T, NA]),
        ("zoned == '2024-02-01'", [F, T, NA]),
        ("zoned == '2024-01-31T15:00Z'", [F, T, NA]),
        ("local == '31/01/2024'", [T, F, NA]),
        ("`unit price` + class + Sepal.Width + \u00b5 + log\n + log(1)", [5, 10, 15]),
        ("True", [T, T, T]),
    ],
)
def test_values(text, expected):
    result = pickle.loads(pickle.dumps(Expression(text))).evaluate(FRAME)
    assert result.index.equals(FRAME.index)
    assert [None if pd.isna(value) else value for value in result] == expected


def test_columns_come_once_in_order_of_use():
    assert Expression("log(b) > a and `c d` in ['e'] and b").columns == ("b", "a", "c d")


def test_a_condition_holds_only_where_it_is_true():
    assert Expression("not x > 2").holds(FRAME).tolist() == [T, F, F]
    assert Expression("x > 2 and log(x - 2) > 0").holds(FRAME).tolist() == [F, T, F]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "is none of I, abs"),
        ("x.sum()", "is none of I, abs"),
        ("(x).real", "is not allowed"),
        ("(log)(x)", "only columns"),
        ("x[0]", "only columns"),
        ("[x]", "only columns"),
        ("log(*x)", "only columns"),
        ("lambda: 1", "is not allowed"),
        ("[a for a in x]", "not well formed"),
        ("f'{x}'", "not well formed"),
        ("x > 1 # or not", "is not allowed"),
        ("", "not well formed"),
        ("x = 1", "equality with =="),
        ("x ^ 2", r"power with \*\*"),
        ("t == 'a", "never closed"),
        ("x is None", "isna"),
        ("log(x, 2)", "takes 1, not 2"),
        ("x in [n]", "list of constants"),
        ("9" * 400, "too large"),
        ("x" + " + x" * 300, "nested"),
        ("(" * 999 + "x" + ")" * 999, "nested"),
        ("-" * 50_000 + "x", "nested"),
        ("x" * 100_001, "longer than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_refused_before_any_data(text, message):
    with pytest.raises(ValueError, match=message):
        Expression(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dya > 1", 'Did you mean "day"'),
        ("t == 1", "compares text with numbers"),
        ("x in ['1']", "compares numbers with text"),
        ("day > 2024-10-10", "compares dates with numbers"),
        ("'a' * 9", "arithmetic needs numbers"),
        ("x and b", "need conditions"),
        ("t < 'b'", "Other text has no order"),
        ("day < '01/02/2024'", "not a date in ISO form"),
        ("local < '2024-02-01'", "not a date in ISO form"),
        ("local == '2024-02-01'", "not a date in ISO form"),
        ("day < '2024-02-01T00:00Z'", "time zone"),
        ("log(x - 2)", "no value at row 10"),
    ],
)
def test_refused_on_data(text, message):
    with pytest.raises(ValueError, match=message):
        Expression(text).evaluate(FRAME)


@pytest.mark.parametrize(
    "end",
    [
        ["2024-01-31", "9999-12-31 23:59:59.9999999", None],
        [datetime.date(2024, 1, 31), datetime.date.max, None],
        [datetime.datetime(2024, 1, 31), datetime.datetime.max, None],
        np.array(["2024-01-31", "9999-12-31", "NaT"], "M8[ms]"),
    ],
)
def test_the_last_day_of_the_calendar(end):
    frame = pd.DataFrame({"end": end})
    assert Expression("'0001-01-01' < end < '9999-12-31'").holds(frame).tolist() == [T, F, F]


@pytest.mark.parametrize("first", [2**60, 2**63 + 2**60])
@pytest.mark.parametrize("kind", ["nullable", "arrow", "object", "category"])
def test_long_ids_beside_gaps_are_compared_exactly(first, kind):
    ids = pd.Series([first, first + 1, None], dtype="Int64" if first < 2**63 else "UInt64")
    kinds = {"nullable": ids.dtype, "arrow": f"{ids.dtype.numpy_dtype}[pyarrow]"}
    frame = pd.DataFrame({"id": ids.astype(kinds.get(kind, kind))})
    for text in (f"id == {first + 1}", f"id > {first}", f"id in [5, {first + 1}]"):
        assert Expression(text).evaluate(frame).tolist() == [False, True, pd.NA]
