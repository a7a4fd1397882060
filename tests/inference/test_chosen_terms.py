"""Errors for some terms of a model that is too wide for a covariance."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import splu

import parerm
from parerm import GLM, CollinearityWarning, StandardErrorWarning
from parerm._fitting import defaults, refusals
from tests.support import peak_bytes


def make_sales(n_products, n_rows):
    rng = np.random.default_rng(0)
    product, shop = np.arange(n_rows) % n_products, rng.integers(3, size=n_rows)
    quality = rng.normal(size=n_products)[product]
    price, advert = 5 + quality + rng.normal(size=n_rows), rng.normal(size=n_rows)
    eta = 0.5 * quality - 0.2 * (price - 5) + 0.1 * shop
    columns = {"price": price, "advert": advert, "shop": np.array(list("abc"))[shop]}
    return pd.DataFrame(columns).assign(
        product=product,
        y=eta + rng.normal(size=n_rows) * (1 + np.abs(advert)),
        count=rng.poisson(np.exp(eta + 1)),
        grade=np.digitize(eta + rng.logistic(size=n_rows), [-1, 1]),
        town=rng.integers(60, size=n_rows),
        w=rng.uniform(1, 3, n_rows),
    )


def test_a_ridge_on_thousands_of_products(tmp_path):
    sales = make_sales(6000, 24_000)
    model = GLM(alpha=1e-4, formula="y ~ price + shop + C(product)", tol=1e-6, cov_type="HC0")
    model.set_params(errors_for=["intercept", "price", "shop"])
    assert peak_bytes(lambda: model.fit(sales)) < 0.1 * 8 * 6000**2
    dense = pd.get_dummies(sales[["price", "shop"]]).to_numpy(float)
    dummies = sparse.csr_array((np.ones(len(sales)), (sales.index, sales["product"])))
    X = sparse.hstack([np.ones((len(sales), 1)), dense, dummies]).tocsc()
    ridge = 1e-4 * len(sales) * (np.arange(X.shape[1]) > 0)
    factor = splu((X.T @ X + sparse.diags_array(ridge)).tocsc())
    coef, inverse = factor.solve(X.T @ sales.y.to_numpy()), factor.solve(np.eye(X.shape[1], 5))
    scores = (X @ inverse) * (X @ coef - sales.y.to_numpy())[:, None]
    scores -= scores.mean(axis=0)
    model.save(tmp_path / "model.json")
    model = parerm.load(tmp_path / "model.json")
    assert_allclose(model.covariance_, scores.T @ scores, rtol=1e-6)
    table = model.coef_table()
    assert table.dropna().index.tolist() == table.index[:5].tolist() == list(model.covariance_)
    assert table.estimate.notna().all()
    z = coef[1] / np.linalg.norm(scores[:, 1])
    assert model.wald_test("price").statistic == pytest.approx(z**2)
    for refused in (model.wald_test, lambda: model.wald_test(contrast={"product[3]": 1})):
        with pytest.raises(ValueError, match="fit with them in errors_for"):
            refused()
    with pytest.raises(ValueError, match="errors of all terms"):
        model.mean_interval(sales)
    with pytest.warns(StandardErrorWarning, match="no intervals.*errors_for"):
        effect = model.marginal_effects(sales, "price").loc["price"]
    assert effect.estimate == pytest.approx(coef[1])
    assert effect.drop("estimate").isna().all()
    with pytest.raises(ValueError, match=r"errors_for=.*absorb="):
        model.set_params(errors_for=None, cov_type="HC0").fit(sales)


SALES = make_sales(30, 1500)
TERMS = "price + advert + shop + C(product)"


def as_if_wide(monkeypatch):
    for module in (defaults, refusals):
        monkeypatch.setattr(module, "MOST_DENSE_TERMS", 20)


@pytest.mark.parametrize(
    ("family", "target", "parameters", "clusters"),
    [
        ("poisson", "count", {"cov_type": "HC1", "n_shards": 3}, None),
        ("poisson", "count", {"cov_type": "model", "alpha": 0.05}, None),
        ("gaussian", "y", {"weight_type": "frequency", "alpha": 0.05}, None),
        ("gaussian", "y", {"alpha": 0.05, "n_shards": 3, "cache": False}, "town"),
        ("multinomial", "grade", {"alpha": 0.01}, "town"),
        ("multinomial", "grade", {}, None),
    ],
)
def test_they_are_those_of_the_full_covariance(family, target, parameters, clusters, monkeypatch):
    sales = SALES.assign(w=SALES.w.round())
    model = GLM(family, formula=f"{target} ~ {TERMS}", tol=1e-8, **parameters)
    model.set_params(cov_type=parameters.get("cov_type", "cluster" if clusters else "HC0"))
    names = ["intercept", "price", "shop[c]"]
    full = model.fit(sales, sample_weight="w", clusters=clusters).coef_table(of="penalised")
    as_if_wide(monkeypatch)
    table = model.set_params(errors_for=names).fit(sales, None, "w", clusters=clusters).coef_table()
    is_chosen = full.index.get_level_values("term").isin(names)
    assert_allclose(table[is_chosen], full[is_chosen], rtol=1e-6, atol=1e-12)
    assert table.std_error[~is_chosen].isna().all()


def test_two_way_clusters(monkeypatch):
    as_if_wide(monkeypatch)
    sales = SALES.assign(day=SALES.index // 31, both=SALES.index // 31 * 100 + SALES.town)
    X = pd.get_dummies(
        sales[["price", "advert", "shop", "product"]], columns=["shop", "product"], drop_first=True
    )
    X = X.assign(intercept=1).to_numpy(float)
    influence = np.linalg.pinv(X)
    scores = pd.Series(influence[0] * (sales.y - X @ (influence @ sales.y)))
    town, day, both = (
        np.square(scores.groupby(sales[c]).sum()).sum() for c in ("town", "day", "both")
    )
    model = GLM(
        formula=f"y ~ {TERMS}", errors_for="price", n_shards=2, tol=1e-8, cov_type="cluster"
    )
    row = model.fit(sales, clusters=["town", "day"]).coef_table().loc["price"]
    assert row.std_error**2 == pytest.approx((town + day - both) * 49 / 48 * 1499 / (1500 - 34))
    assert row.df == 48


def test_a_chosen_term_that_is_thin_or_collinear(monkeypatch):
    as_if_wide(monkeypatch)
    sales = SALES.assign(rare=SALES.index < 2, weight=np.sin(SALES["product"]))
    model = GLM(formula=f"y ~ rare + {TERMS}", errors_for=["rare", "price"], cov_type="HC0")
    with pytest.warns(StandardErrorWarning, match='1 term rest on fewer than 6 rows.*"rare"'):
        model.fit(sales)
    model = GLM(formula=f"y ~ weight + {TERMS}", errors_for=["weight", "price"], cov_type="HC0")
    with pytest.warns(CollinearityWarning) as caught:
        model.fit(sales)
    assert any('"weight" are collinear with others' in str(w.message) for w in caught)
    assert model.coef_table().dropna().index.tolist() == ["price"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"errors_for": "prise"}, 'errors_for names "prise", which is no term'),
        ({"errors_for": "price", "cov_type": None}, "none with cov_type=None"),
        ({"errors_for": "price", "cov_type": "HC3"}, "needs the leverages"),
        ({"errors_for": "product"}, "stands for 29 of 34 terms"),
    ],
)
def test_refusals(parameters, message, monkeypatch):
    as_if_wide(monkeypatch)
    with pytest.raises(ValueError, match=message):
        GLM(formula=f"y ~ {TERMS}", **parameters).fit(SALES)


@pytest.mark.parametrize("clusters", [None, "town"])
def test_no_chosen_term_has_an_error(clusters, monkeypatch):
    as_if_wide(monkeypatch)
    model = GLM(formula=f"y ~ weight + {TERMS}", errors_for="weight")
    with pytest.warns(CollinearityWarning):
        model.fit(SALES.assign(weight=np.sin(SALES["product"])), clusters=clusters)
    assert model.coef_table().std_error.isna().all()
