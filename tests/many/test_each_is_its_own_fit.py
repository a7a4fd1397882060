"""Each model of fit_many against the fit of its rows alone."""

import warnings
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.genmod import families

import parerm
from parerm import GLM, GLMCV, LinearRegression, LogisticRegression, Ridge, fit_many, losses
from tests.many.shops import COSTS, assert_same_model, own_fit, quietly, shops

FEATURES = ["x", "z", "kind"]


def check_groups(estimator, table, target, features=FEATURES, **roles):
    """Returns how many models were solved in stacks."""
    columns = [*features, *([target] if target else []), *roles.values()]
    models = quietly(fit_many, estimator, table[[*columns, "shop"]], target, by="shop", **roles)
    stacked, tables = models.coef_table(), {}
    for shop, rows in table.groupby("shop"):
        own = own_fit(estimator, rows[columns], target, **roles)
        if isinstance(own, str):
            assert shop not in models
            assert models.failures[shop].split(", ", 1)[-1] == own.split(", ", 1)[-1]
        else:
            assert_same_model(models[shop], own)
            tables[shop] = own.coef_table()
    expected = pd.concat(tables, names=["shop"])
    pd.testing.assert_frame_equal(stacked, expected, rtol=1e-6, atol=1e-9)
    return sum("stack" in model.report_.route for model in models.values())


@pytest.mark.parametrize(
    ("estimator", "target", "roles"),
    [
        (LinearRegression(), "amount", {}),
        (LinearRegression(fit_intercept=False), "amount", {"sample_weight": "w"}),
        (GLM(use_t=False), "amount", {"offset": "o"}),
        (GLM("binomial"), "sold", {}),
        (GLM("binomial"), "answer", {"sample_weight": "w", "offset": "o"}),
        (GLM("binomial", link="probit", pos_label="no"), "answer", {}),
        (GLM("binomial", link="cloglog"), "share", {"sample_weight": "trials"}),
        (GLM("poisson"), "count", {"exposure": "w"}),
        (GLM("poisson", fit_intercept=False, cov_type=None), "count", {"offset": "o"}),
        (GLM("gamma"), "size", {"sample_weight": "w"}),
        (GLM(losses.Tweedie(1.5)), "count", {}),
        (GLM(losses.NegativeBinomial(0.5), reference={"kind": "b"}), "count", {}),
        (Ridge(alpha=0.1, drop_first=True), "amount", {}),
        (Ridge(alpha=20.0, drop_first=True, fit_intercept=False), "amount", {"sample_weight": "w"}),
        (LogisticRegression(drop_first=True), "answer", {}),
        (LogisticRegression(C=30.0, drop_first=True, penalty_factor={"z": 0}), "sold", {}),
    ],
)
def test_models_that_are_solved_in_stacks(estimator, target, roles):
    assert check_groups(estimator, shops(n_shops=3), target, **roles) == 3


@pytest.mark.parametrize(
    ("estimator", "target", "roles"),
    [
        (GLM("multinomial"), "choice", {}),
        (LogisticRegression(), "sold", {}),
        (GLM("huber"), "amount", {}),
        (GLM(losses.NegativeBinomial("estimate")), "count", {}),
        (GLM(cov_type="HC3"), "amount", {}),
        (GLM("binomial"), "sold", {"clusters": "buyer"}),
        (GLM("poisson", weight_type="frequency"), "count", {"sample_weight": "trials"}),
        (GLM(alpha=0.05, l1_ratio=1.0), "amount", {}),
        (LogisticRegression(class_weight="balanced"), "answer", {}),
        (GLMCV(alphas=3, cv=3), "amount", {}),
        (parerm.LogisticRegressionCV(Cs=2, cv=3), "sold", {}),
        (GLM(method="admm", n_shards=2), "amount", {}),
    ],
)
def test_models_that_take_the_ordinary_fit(estimator, target, roles):
    check_groups(estimator, shops(n_shops=2), target, **roles)


@pytest.mark.parametrize(
    "formula",
    [
        "amount ~ x * kind + I(z > 0) + x:sold",
        "log(size) ~ 0 + kind + x + offset(o)",
        "amount ~ bs(x, df=4) + scale(z)",
        "amount ~ x + z | buyer",
        "amount ~ . - buyer",
    ],
)
def test_formulas(formula):
    features = [*FEATURES, "amount", "size", "sold", "o", "buyer"]
    check_groups(GLM(formula=formula), shops(n_shops=3), None, features)


def hard_group(rng, trouble):
    n = int(rng.choice([3, 8, 15, 30, 80, 200]))
    x, z = rng.normal(size=(2, n))
    kind = rng.choice(list("abcd")[: rng.integers(1, 5)], n)
    eta = rng.normal() + rng.choice([0.0, 1.0, 4.0]) * x
    rows = pd.DataFrame({"x": x, "z": z, "kind": kind, "w": rng.lognormal(size=n)})
    rows["amount"], rows["sold"] = eta + rng.normal(size=n), 1.0 * (eta > rng.logistic(size=n))
    rows["count"] = rng.poisson(np.exp(eta.clip(max=4)))
    changes = {
        0: {"z": 2.0 * x},
        1: {"z": x + 10.0 ** -rng.integers(1, 9) * z},
        2: {"z": 7.0},
        3: {"x": 1e9 + x},
        4: {"x": 1e-30 * x, "amount": 1e20 * rows["amount"]},
        5: {"sold": 1.0 * (x > 0), "amount": 3.0 * x, "count": rows["count"] * (kind != "a")},
        6: {"sold": 1.0, "amount": 2.0, "count": 0},
        7: {"kind": ["lone", *kind[1:]]},
        8: {"z": [1e4, *z[1:]]},
        9: {"w": rows["w"] * (z > -0.5)},
        10: {"w": rows["w"] ** 8},
        11: {"z": np.where(x > 1.0, np.nan, z)},
        12: {"z": 1.0 * (z > 1.0), "amount": rows["amount"] * (z <= 1.0)},
    }
    return rows.assign(**changes.get(trouble, {}))


@pytest.mark.parametrize("missing", ["drop", "raise"])
@pytest.mark.parametrize(
    ("family", "target"), [("gaussian", "amount"), ("binomial", "sold"), ("poisson", "count")]
)
def test_hard_groups(family, target, missing):
    rng = np.random.default_rng([len(family), len(missing)])
    table = pd.concat(
        [hard_group(rng, k % 17).assign(shop=k) for k in range(34)], ignore_index=True
    )
    roles = {"sample_weight": "w"} if missing == "drop" else {}
    estimator = GLM(family, missing=missing)
    assert check_groups(estimator, table.sample(frac=1, random_state=0), target, **roles) >= 5


def test_groups_with_ample_rows_get_the_errors_that_those_do():
    table = shops(n_shops=2, n_rows=9000)
    assert check_groups(GLM(), table, "amount", ["x", "z"]) == 2
    models = fit_many(GLM(), table[["x", "z", "amount", "shop"]], "amount", by="shop")
    assert all("HC1" in str(model.summary()) for model in models.values())


def test_against_statsmodels():
    table = shops()
    linear = fit_many(GLM(formula="amount ~ x + z + kind"), table, by="shop")
    counts = fit_many(GLM("poisson", formula="count ~ x + z"), table, by="shop")
    for shop, rows in table.groupby("shop"):
        theirs = smf.ols("amount ~ x + z + kind", rows).fit(cov_type="HC2")
        ours = linear.coef_table().loc[shop]
        for term in ("x", "z"):
            assert ours.loc[term, "estimate"] == pytest.approx(theirs.params[term], rel=1e-9)
            assert ours.loc[term, "std_error"] == pytest.approx(theirs.bse[term], rel=1e-9)
        theirs = smf.glm("count ~ x + z", rows, family=families.Poisson()).fit(tol=1e-13)
        np.testing.assert_allclose(counts.coef_table().loc[shop, "estimate"], theirs.params, 1e-7)
        assert counts[shop].report_.aic == pytest.approx(theirs.aic, rel=1e-9)


def test_a_stacked_model_does_all_that_its_own_fit_does():
    table = shops()[[*FEATURES, "sold", "shop"]]
    model = fit_many(GLM("binomial"), table, "sold", by="shop")["s1"]
    rows, more = (table[table["shop"] == shop].drop(columns="shop") for shop in ("s1", "s2"))
    own = GLM("binomial").fit(rows, "sold")
    assert "stack" in model.report_.route
    for method in ("mean_interval", "marginal_effects"):
        pd.testing.assert_frame_equal(getattr(model, method)(rows), getattr(own, method)(rows))
    pd.testing.assert_frame_equal(model.anova(), own.anova())
    assert model.wald_test().p_value == pytest.approx(own.wald_test().p_value, rel=1e-7)
    with pytest.warns(UserWarning, match="rows"):
        model.partial_fit(rows)
    assert model.report_.n_rows == len(rows)
    with warnings.catch_warnings(action="ignore"):
        model.partial_fit(more), own.partial_fit(more)
    pd.testing.assert_frame_equal(model.coef_table(), own.coef_table(), rtol=1e-6)
    assert asdict(model.report_).keys() > COSTS
