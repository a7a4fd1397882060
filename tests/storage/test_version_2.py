"""Models of format version 2 and shares of version 1, which every release must open.

A release wrote the files from ``make_models`` and ``make_shares``, and ``expected.json`` from
``results``. Never write them again.
"""

import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, GLMCV, LogisticRegression, LogisticRegressionCV, Ridge
from parerm.losses import NegativeBinomial

FOLDER = Path(__file__).parent / "version_2"
NAMES = [
    *("formula", "absorbed", "absorbed_poisson", "cr2", "two_way", "dispersion", "multinomial"),
    *("lasso", "c_search", "wide", "weighted", "ridge", "updated", "combined"),
]


def make_rows(start=0, n_rows=600):
    """Without a random generator, whose stream NumPy may change."""
    k = np.arange(start, start + n_rows)
    x, noise = 2 + np.sin(k), np.cos(k**3 % 1009)
    shop = np.array(["north", "east", "south"])[k % 3]
    y = x + (shop == "east") + 2 * noise
    return pd.DataFrame(
        {
            "x": x,
            "z": np.cos(k**2 % 997),
            "shop": shop,
            "firm": k % 41,
            "year": 2000 + k // 7 % 25,
            "user": k % 4200,
            "w": 1 + k % 4,
            "y": y,
            "sold": (y > 2.5) * 1,
            "count": np.floor(np.exp(0.7 * y)),
            "grade": np.array(["low", "mid", "top"])[np.digitize(y, [1.5, 3])],
        }
    )


def site_rows():
    return [make_rows(1000 * k, 400) for k in range(2)]


def make_shares(at=None):
    estimator = GLM("binomial", formula="sold ~ x + z + shop")
    return [estimator.share(rows, at=at) for rows in site_rows()]


def combine(shares):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Another round is needed")
        return parerm.combine(shares)


def make_models():
    rows = make_rows()
    spline = "sold ~ shop * scale(x) + bs(z, df=4) + C(w)"
    wide = GLM(formula="y ~ x + z + C(user)", alpha=1e-3, errors_for=["x", "z"])
    return {
        "formula": GLM("binomial", formula=spline, reference={"shop": "north"}).fit(rows),
        "absorbed": GLM(formula="y ~ x + z", absorb=["firm", "year"]).fit(rows, clusters="firm"),
        "absorbed_poisson": GLM("poisson", formula="count ~ x", absorb=["shop:w"]).fit(rows),
        "cr2": GLM(formula="y ~ x + shop", cov_type="CR2").fit(rows, clusters="year"),
        "two_way": GLM(formula="y ~ x + z").fit(rows, clusters=["firm", "year"]),
        "dispersion": GLM(NegativeBinomial("estimate"), formula="count ~ x + shop").fit(rows),
        "multinomial": LogisticRegression(formula="grade ~ x + shop").fit(rows),
        "lasso": GLMCV(formula="y ~ x + z + shop", l1_ratio=1.0, alphas=5, cv=3).fit(rows),
        "c_search": LogisticRegressionCV(formula="sold ~ x + z", Cs=3, cv=3).fit(rows),
        "wide": wide.fit(make_rows(0, 8400)),
        "weighted": GLM("poisson", weight_type="frequency", cov_type="HC1").fit(
            rows[["x", "z", "w", "count"]], "count", "w", offset="z"
        ),
        "ridge": Ridge(alpha=30.0, penalty_factor={"x": 0}).fit(rows[["x", "shop", "y"]], "y"),
        "updated": GLM("binomial", formula="sold ~ x + shop")
        .fit(make_rows(0, 3000))
        .partial_fit(make_rows(3000)),
        "combined": combine(make_shares(combine(make_shares()))),
    }


def results(model, of="unpenalised"):
    """What a user can see of a model, as JSON."""
    table, rows = model.coef_table(of=of)[:12], make_rows()[:6]
    found = {
        "terms": [str(term) for term in table.index],
        "table": {column: table[column].tolist() for column in table},
        "predictions": getattr(model, "predict_proba", model.predict)(rows).ravel().tolist(),
        "facts": dict(model.summary().facts),
        "report": dataclasses.asdict(model.report_),
    }
    if hasattr(model, "covariance_"):
        found["covariance"] = model.covariance_.to_numpy().ravel().tolist()
    if hasattr(model, "effects_"):
        found["effects"] = [effect for series in model.effects_.values() for effect in series]
    return json.loads(json.dumps(found))


def expected(name):
    return json.loads((FOLDER / "expected.json").read_text())[name]


def assert_is_combined(model, round_):
    """The estimates are as they were. The default errors are those that new shares give."""
    found, wanted = results(model), expected(f"round {round_}")
    assert_allclose(found["table"]["estimate"], wanted["table"]["estimate"], rtol=1e-6)
    at = parerm.load(FOLDER / "round_1.json") if round_ == 2 else None
    assert_same_fit(found, results(combine(make_shares(at))), rtol=1e-6)


def assert_is_within(old, new):
    """The same but for new keys, at any depth."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_is_within(value, new[key])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_is_within(*pair)
    else:
        assert old == new


def assert_same_fit(found, wanted, rtol):
    assert found["terms"] == wanted["terms"]
    for column, values in wanted["table"].items():
        # A p-value in the far tail magnifies the rounding of its statistic.
        atol = 1e-15 if column == "p_value" else 0
        assert_allclose(found["table"][column], values, rtol=rtol, atol=atol, err_msg=column)
    for key in wanted.keys() & {"predictions", "covariance", "effects"}:
        assert_allclose(found[key], wanted[key], rtol=rtol, err_msg=key)


@pytest.mark.parametrize("name", NAMES)
def test_the_file_means_what_it_did(name):
    path = FOLDER / f"{name}.json"
    assert json.loads(path.read_text())["version"] == 2
    found, wanted = results(parerm.load(path)), expected(name)
    assert_same_fit(found, wanted, rtol=1e-10)
    assert all(found["facts"][key].startswith(said) for key, said in wanted["facts"].items())
    assert found["report"].items() >= wanted["report"].items()


@pytest.mark.parametrize("name", NAMES)
def test_saving_it_again_loses_nothing(name, tmp_path):
    parerm.load(FOLDER / f"{name}.json").save(tmp_path / "new.json")
    old, new = (json.loads(p.read_text()) for p in (FOLDER / f"{name}.json", tmp_path / "new.json"))
    for section in old.keys() - {"format", "version", "written_by"}:
        assert_is_within(old[section] or {}, new[section] or {})


@pytest.mark.parametrize("name", ["updated", "combined", "ridge"])
def test_rows_are_added_to_a_saved_model_as_they_were(name):
    model = parerm.load(FOLDER / f"{name}.json")
    if model.cov_type == "auto":
        model.set_params(cov_type="HC0")
    model.partial_fit(make_rows(5000, 200))
    assert_same_fit(results(model, "penalised"), expected(f"{name} with more rows"), rtol=1e-6)


@pytest.mark.parametrize("round_", [1, 2])
def test_saved_shares_combine_as_they_did(round_):
    paths = [FOLDER / f"round_{round_}_site_{k}.json" for k in range(2)]
    assert [json.loads(path.read_text())["version"] for path in paths] == [1, 1]
    model = combine(paths)
    assert (model.report_.rounds, model.report_.n_rows) == (round_, 800)
    assert_is_combined(model, round_)


def test_sites_go_on_from_a_saved_round_and_need_not_upgrade_together():
    ours = make_shares(parerm.load(FOLDER / "round_1.json"))
    model = combine([ours[0], FOLDER / "round_2_site_1.json"])
    assert_is_combined(model, 2)
