"""Files of format version 1, which every release must open. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import parerm
from parerm.losses import Tweedie

FOLDER = Path(__file__).parent / "version_1"


def make_rows():
    """Without a random generator, whose stream NumPy may change."""
    k = np.arange(240)
    x, shop = 2 + np.sin(k), np.array(["north", "east", "south"])[k % 3]
    columns = {"x": x, "z": np.cos(k**2), "shop": shop, "month": k % 4, "flag": k % 7 < 3}
    return pd.DataFrame(columns).assign(y=np.round(x + (shop == "east") + np.cos(k**3 % 101)))


MODELS = {
    "formula": (
        parerm.GLM(
            "binomial",
            formula="I(y > 2) ~ shop * scale(x) + C(month) + ns(z, knots=[0]) + flag + offset(z)",
            reference={"shop": "north"},
        ),
        {},
    ),
    "columns": (parerm.GLM(Tweedie(power=1.2)), {"y": "y", "offset": "z", "clusters": "month"}),
    "classes": (parerm.LogisticRegression(np.inf), {"y": "shop", "sample_weight": "month"}),
    "selected": (parerm.GLMCV(l1_ratio=1.0, alphas=[0.5, 0.05], cv=3), {"y": "y"}),
}


def results(model):
    predict = getattr(model, "predict_proba", model.predict)
    table = model.coef_table()
    return {
        "terms": [str(term) for term in table.index],
        "estimates": table.estimate.tolist(),
        "errors": table.std_error.fillna(0).tolist(),
        "predictions": predict(make_rows()[:6]).tolist(),
    }


@pytest.mark.parametrize("name", MODELS)
def test_the_file_means_what_it_did(name):
    path = FOLDER / f"{name}.json"
    assert json.loads(path.read_text())["version"] == 1
    model = parerm.load(path)
    found, expected = results(model), json.loads((FOLDER / "expected.json").read_text())[name]
    assert found.pop("terms") == expected["terms"]
    for key, values in found.items():
        assert_allclose(values, expected[key], rtol=1e-12)
    assert "Converged:" in str(model.summary())


@pytest.mark.parametrize("name", MODELS)
def test_the_migration_adds_the_route_and_loses_nothing(name, tmp_path):
    model = parerm.load(FOLDER / f"{name}.json")
    assert model.get_params() == MODELS[name][0].get_params()
    assert dict(model.summary().facts)["Route"] == model.report_.route == "not recorded"
    model.save(tmp_path / "new.json")
    old, new = (json.loads(p.read_text()) for p in (FOLDER / f"{name}.json", tmp_path / "new.json"))
    assert new["version"] == 3
    for section in old.keys() - {"format", "version", "written_by", "estimator"}:
        assert (old[section] or {}).items() <= (new[section] or {}).items()
