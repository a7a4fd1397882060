"""Format 2 named levels as the rows spelt them, and gave each spelling a level of its own."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import parerm

FOLDER = Path(__file__).parent / "version_2" / "labels"
RNG = np.random.default_rng(0)
A, B, C = RNG.integers(3, size=(3, 200))
DOSES, DAYS = np.array([0.1, 0.2, 0.3]), pd.date_range("2024-01-01", periods=3)
ROWS = pd.DataFrame({"x": RNG.normal(size=200), "y": RNG.normal(size=200)}).assign(
    dose=DOSES.astype(np.float32)[A],
    day=DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")[B],
    price=np.array([Decimal("1.50"), Decimal("2.00"), Decimal("2.25")])[C],
)
RESPELT = ROWS.assign(dose=DOSES[A], day=DAYS[B])
MIXED = pd.concat([ROWS[:100], RESPELT[100:]])
FORMULAS = {
    "factors": "y ~ x + C(dose) + C(day) + C(price)",
    "absorbed": "y ~ x | dose + day + price",
}


def fitted_values(rows):
    dummies = pd.get_dummies(rows[["dose", "day", "price"]].astype(object).map(str))
    design = np.column_stack([rows.x, dummies])
    return design @ np.linalg.lstsq(design, rows.y)[0]


@pytest.mark.parametrize("name", FORMULAS)
def test_levels_are_found_under_any_spelling(name):
    model = parerm.load(FOLDER / f"{name}.json")
    for rows in (ROWS, RESPELT, RESPELT.assign(day=RESPELT.day.map(datetime.datetime.date))):
        assert_allclose(model.predict(rows), fitted_values(ROWS), atol=1e-6)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_level_for_each_spelling_is_kept(name, tmp_path):
    parerm.load(FOLDER / f"{name}_mixed.json").save(tmp_path / "again.json")
    predicted = parerm.load(tmp_path / "again.json").predict(MIXED)
    assert_allclose(predicted, fitted_values(MIXED), atol=1e-6)


def test_an_update_adds_no_level_for_a_new_spelling():
    model = parerm.load(FOLDER / "factors.json")
    terms = list(model.coef_table().index)
    later = RESPELT.assign(y=ROWS.y + 0.01 * ROWS.x)
    assert list(model.partial_fit(later).coef_table().index) == terms
    assert_allclose(model.predict(ROWS), fitted_values(ROWS) + 0.005 * ROWS.x, atol=1e-6)
