"""Parts of dates, conditionals and samples, in filters and in formulas."""

import hashlib

import numpy as np
import pandas as pd
import pytest

import parerm
from parerm._expression import DATE_PARTS, Expression
from tests.clicks.logs import as_files, logs


def in_sample(label, share):
    return int(hashlib.md5(str(label).encode()).hexdigest()[8:16], 16) < share * 2**32


@pytest.mark.parametrize("part", DATE_PARTS)
def test_parts_of_dates_however_they_are_stored(part):
    times = pd.Series(pd.to_datetime(["2023-12-31 23:59:58", "2024-02-29 00:07:00", None]))
    code = {"year": "Y", "month": "m", "day": "d", "dayofyear": "j", "hour": "H", "minute": "M"}
    expected = {"quarter": [4, 1, np.nan], "weekday": [6, 3, np.nan]}.get(part)
    expected = expected or times.dt.strftime(f"%{code.get(part, 'S')}").astype(float)
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in (
        times,
        zoned,
        *(c.dt.strftime("%Y-%m-%dT%H:%M:%S%z") for c in (times, zoned)),
    ):
        found = Expression(f"{part}({part})").evaluate(pd.DataFrame({part: column}))
        np.testing.assert_array_equal(found, expected)


def test_a_conditional_takes_one_branch():
    frame = pd.DataFrame({"x": [np.e, -1.0, None], "g": ["a", "b", "c"]})
    np.testing.assert_array_equal(
        Expression("where(x > 0, log(x), 0)").evaluate(frame), [1, 0, np.nan]
    )
    found = Expression("ifelse(x > 0, g, 'none')").evaluate(frame)
    assert found.dropna().tolist() == ["a", "none"]
    for text in ("where(x, 1, 0)", "where(x > 0, g, 0)", "hour(x)", "sample(g, 2)", "sample(g, x)"):
        with pytest.raises(ValueError, match="Cannot use"):
            Expression(text).evaluate(frame)


def test_the_marginal_effect_of_a_conditional():
    frame = logs(300).assign(x=lambda f: f["price"] - 20)
    model = parerm.GLM(formula="clicked ~ where(site == 's1' and x > 0, sqrt(x), 2 * x)").fit(frame)
    with pytest.warns(UserWarning, match="jumps"):
        found = model.marginal_effects(frame, "x")["estimate"].item()
    above, below = (model.predict(frame.assign(x=frame["x"] + h)) for h in (1e-7, -1e-7))
    assert found == pytest.approx((above - below).mean() / 2e-7, rel=1e-5)


@pytest.mark.parametrize(
    ("where", "keeps"),
    [
        ("weekday(day) >= 5", lambda f: f["time"].dt.day_of_week >= 5),
        (
            "not month(day) == 2 and hour(time) < 12",
            lambda f: f.eval("time.dt.month != 2 and time.dt.hour < 12"),
        ),
        ("sample(day, 0.5)", lambda f: f["day"].map(lambda day: in_sample(day, 0.5))),
        (
            "not sample(site, 0.4) or clicked == 1",
            lambda f: ~f["site"].map(lambda s: in_sample(s, 0.4)) | (f["clicked"] == 1),
        ),
        (
            "where(day(day) > 20, price > 20, clicked == 0)",
            lambda f: np.where(f["time"].dt.day > 20, f["price"] > 20, f["clicked"] == 0),
        ),
    ],
)
def test_skipped_files_lose_no_row(where, keeps, tmp_path):
    frame = logs(600).assign(day=lambda f: f["time"].dt.strftime("%Y-%m-%d"))
    frame.to_parquet(tmp_path / "logs", partition_cols=["day"], index=False)
    model = parerm.GLM(formula="price ~ 1").fit(parerm.read(tmp_path / "logs", where=where))
    kept = frame[keeps(frame)]
    assert model.report_.n_rows == len(kept)
    assert model.intercept_ == pytest.approx(kept["price"].mean())


def test_down_sampled_negatives_with_weights_recover_the_whole_fit(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(60_000), "x": rng.normal(size=60_000)})
    frame["clicked"] = (rng.logistic(size=60_000) < frame["x"] - 4).astype(int)
    options = {"formula": "clicked ~ x", "tol": 1e-6}
    whole = parerm.GLM("binomial", **options).fit(frame)
    sampled = parerm.read(
        as_files(frame, tmp_path / "logs"), where="clicked == 1 or sample(id, 0.1)"
    )
    model = parerm.GLM("binomial", **options)
    assert model.fit(sampled).intercept_ == pytest.approx(whole.intercept_ + np.log(10), abs=0.1)
    model.fit(sampled, sample_weight="where(clicked == 1, 1, 10)")
    assert model.report_.n_rows < 0.13 * len(frame)
    assert model.intercept_ == pytest.approx(whole.intercept_, abs=0.05)
    by_class = parerm.LogisticRegression(C=np.inf, class_weight={0: 10, 1: 1}, **options)
    assert by_class.fit(sampled).intercept_[0] == pytest.approx(model.intercept_, abs=1e-6)
    plain = parerm.GLM("binomial", tol=1e-6)
    plain.fit(
        parerm.read(tmp_path / "logs", ["x", "clicked"]), "clicked", "where(clicked == 1, 1, 10)"
    )
    assert plain.intercept_ == pytest.approx(whole.intercept_ - np.log(10), abs=0.1)
