"""Wide models of ids: the same fit as scikit-learn's, in few rounds and with short messages."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.preprocessing import OneHotEncoder

from parerm import GLM, LogisticRegression, Ridge
from parerm._columns import level_name, lookalikes, sorted_names
from parerm._solvers import newton_cg, route
from parerm._solvers.newton_cg import scaled_point
from tests.support import click_log, coefficients

IDS = ["user", "ad", "campaign", "advertiser", "slot"]
LOG = click_log(24_000)
DUMMIES = sparse.csr_array(OneHotEncoder().fit_transform(LOG[IDS]))


def exact(X, y, C=1.0):
    return linear_model.LogisticRegression(C=C, solver="newton-cg", tol=1e-11).fit(X, y)


def gap(model, X, theirs, dummies=DUMMIES):
    """Under the Hessian's norm, which is at most the distance in standard errors."""
    chances = theirs.predict_proba(dummies)[:, 1]
    change = model.decision_function(X) - theirs.decision_function(dummies)
    return np.sqrt(np.dot(chances * (1 - chances), change**2))


@pytest.mark.parametrize(("C", "most_rounds"), [(0.01, 20), (1.0, 28), (30.0, 70)])
@pytest.mark.parametrize("X", [LOG[IDS], DUMMIES], ids=["text", "one-hot"])
def test_nested_ids_take_few_rounds(X, C, most_rounds):
    model, theirs = (
        LogisticRegression(C=C, n_shards=3).fit(X, LOG.click),
        exact(DUMMIES, LOG.click, C),
    )
    assert gap(model, X, theirs) <= model.report_.distance <= 0.01
    assert_allclose(coefficients(model), coefficients(theirs), atol=1e-3)
    assert model.report_.rounds <= most_rounds


def test_a_few_stray_rows_do_not_hide_a_nesting():
    rows = LOG.assign(campaign=LOG.campaign.mask(np.arange(len(LOG)) % 200 == 0, "unknown"))
    assert LogisticRegression(n_shards=4).fit(rows[IDS], rows.click).report_.rounds <= 36


def test_a_cross_is_nested_in_both_of_its_factors():
    model = GLM("binomial", alpha=1 / len(LOG), formula="click ~ user + campaign * slot").fit(LOG)
    dummies = OneHotEncoder().fit_transform(
        LOG[["user", "campaign", "slot"]].assign(both=LOG.campaign + LOG.slot)
    )
    expected = exact(dummies, LOG.click).predict_proba(dummies)[:, 1]
    assert_allclose(model.predict(LOG), expected, atol=1e-4)
    assert model.report_.rounds <= 32


def test_several_classes_take_few_rounds():
    y = LOG.click * 1 + (LOG.price > 1) * (np.arange(len(LOG)) % 2)
    model = LogisticRegression().fit(LOG[IDS], y)
    expected = exact(DUMMIES, y).predict_proba(DUMMIES)
    assert_allclose(model.predict_proba(LOG[IDS]), expected, atol=1e-4)
    assert model.report_.rounds <= 50


def test_a_number_that_an_id_decides():
    X = LOG[["price", *IDS]]
    model = LogisticRegression(n_shards=2).fit(X, LOG.click)
    dummies = sparse.hstack([LOG[["price"]].to_numpy(), DUMMIES], format="csr")
    assert gap(model, X, exact(dummies, LOG.click), dummies) <= 0.01
    assert model.report_.rounds <= 32


@pytest.mark.parametrize(
    ("model", "target", "kind"),
    [
        (Ridge(), "click", "text"),
        (Ridge(fit_intercept=False, drop_first=True), "click", "text"),
        (Ridge(), "click", "sparse"),
        (GLM("binomial", alpha=3e-4, l1_ratio=0.5), "click", "text"),
        (LogisticRegression(C=0.1), "slot", "text"),
    ],
)
def test_shards_that_get_only_their_own_terms_give_the_same_fit(monkeypatch, model, target, kind):
    X = LOG[["price", *IDS[:-1]]]
    if kind == "sparse":
        X = sparse.hstack([DUMMIES, LOG[["price"]].to_numpy() + 1e5], format="csr")
    weights = np.arange(len(LOG)) % 3 * (np.arange(len(LOG)) > 3000)
    model.set_params(n_shards=9, tol=1e-3, max_iter=300)
    monkeypatch.setattr(route, "_FEWEST_SAVED_TERMS", np.inf)
    expected = coefficients(model.fit(X, LOG[target], weights))
    whole = model.report_.bytes_sent / model.report_.rounds
    monkeypatch.setattr(route, "_FEWEST_SAVED_TERMS", 0)
    assert_allclose(coefficients(model.fit(X, LOG[target], weights)), expected, atol=1e-3)
    assert model.report_.bytes_sent / model.report_.rounds < 0.4 * whole


def test_many_labels_are_named_and_sorted_as_few_are():
    odd = ["\u00e9", "e\u0301", "\uffff", "\U0001f600", "2024-03-01T00:00", "2024-03-01", "", "Z"]
    labels = [*odd, *(f"id {k}" for k in range(2000))]
    assert sorted_names(labels) == sorted(set(map(level_name, labels)))
    assert lookalikes(["ab", "c", "a b", "d", "C"]) == ["ab", "a b", "c", "C"]
    assert lookalikes(["ab", "ab "]) == ["ab", "ab "]
    table = pd.DataFrame({"id": labels * 3, "y": np.arange(3 * len(labels)) % len(labels)})
    model = Ridge(3.0, cov_type=None, fit_intercept=False).fit(table[["id"]], table.y)
    expected = [1 / 3, 1 / 3, 1, 1.5, 3, 3, 3, 3.5]
    assert_allclose(model.predict(table[["id"]])[:8], expected, atol=1e-2)


@pytest.mark.parametrize("family", ["binomial", "poisson", "multinomial"])
def test_the_gradient_that_comes_with_the_diagonals_is_the_plain_one(family, monkeypatch):
    compared = []

    def checked(problem, theta):
        point, plain = scaled_point(problem, theta), problem.evaluate(theta)
        assert_allclose(point.loss, plain.loss, rtol=1e-12)
        assert_allclose(point.gradient, plain.gradient, atol=1e-12)
        compared.append(point)
        return point

    monkeypatch.setattr(newton_cg, "scaled_point", checked)
    y = LOG.click * 1 + (family != "binomial") * (LOG.price > 1) * (np.arange(len(LOG)) % 2)
    rows = LOG[["user", "slot", "price"]].assign(price=LOG.price + 5)
    GLM(family, alpha=1e-3, cov_type=None).fit(rows, y, sample_weight=1 + LOG.price % 1)
    assert compared
