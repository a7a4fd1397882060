"""Models in which most terms have no row, against the same models on the other terms alone."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.preprocessing import OneHotEncoder

from parerm import GLM, LogisticRegression, LogisticRegressionCV, Ridge
from tests.clicks.logs import bucket
from tests.support import click_log

LOG = click_log(12_000)
USED = sparse.csr_array(OneHotEncoder().fit_transform(LOG[["user", "ad", "slot"]]))
WIDTH = 150_000
COLUMNS = np.sort(np.random.default_rng(0).choice(WIDTH, USED.shape[1], replace=False))
X = sparse.csr_array((USED.data, COLUMNS[USED.indices], USED.indptr), (len(LOG), WIDTH))
WEIGHTS = np.arange(len(LOG)) % 3


def theirs(kind=linear_model.LogisticRegression, **options):
    return kind(solver="newton-cg", tol=1e-10, **options)


def spread(coef, others=0.0):
    whole = np.full((*coef.shape[:-1], WIDTH), others)
    whole[..., COLUMNS] = coef
    return whole


def is_trimmed(model):
    """A round with all terms sends each of them, there and back."""
    return model.report_.bytes_sent / model.report_.rounds < 8 * WIDTH * model.report_.n_shards


@pytest.mark.parametrize("target", ["click", "slot"])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_ridge_is_scikit_learns(target, class_weight):
    y, options = LOG[target], {"C": 0.1, "class_weight": class_weight}
    expected = theirs(**options).fit(USED, y)
    model = LogisticRegression(**options, tol=1e-4, n_shards=2).fit(X, y)
    assert is_trimmed(model)
    assert_allclose(model.coef_, spread(expected.coef_), atol=1e-5)


def test_a_hash_on_workers(client):
    buckets = LOG.user.map(lambda name: bucket(name, bits=18))
    encoder = OneHotEncoder().fit(buckets.to_frame())
    columns = sparse.hstack([LOG[["price"]], encoder.transform(buckets.to_frame())], format="csr")
    expected = theirs().fit(columns, LOG.click, WEIGHTS)
    formula = "click ~ price + hash(user, bits=18)"
    model = LogisticRegression(formula=formula, n_shards=3, tol=1e-4)
    coef = model.fit(LOG, sample_weight=WEIGHTS).coef_[0]
    assert is_trimmed(model)
    assert coef.shape == (1 + 2**18,)
    assert_allclose(coef[np.append(0, 1 + encoder.categories_[0])], expected.coef_[0], atol=1e-5)
    assert not np.delete(coef[1:], encoder.categories_[0]).any()


@pytest.mark.parametrize(
    ("model", "others"),
    [
        (GLM("binomial", alpha=3e-4, l1_ratio=0.5), 0.0),
        (Ridge(alpha=10.0, positive=True), 0.0),
        (Ridge(alpha=10.0, lower_bounds=0.001), 0.001),
    ],
)
def test_kinks_and_bounds(model, others):
    model.set_params(tol=1e-4, cov_type=None, max_iter=300)
    expected = clone(model).fit(USED, LOG.click).coef_
    assert_allclose(model.fit(X, LOG.click).coef_, spread(expected, others), atol=1e-5)
    assert is_trimmed(model)


def test_a_warm_start_forgets_the_terms_that_have_lost_their_rows():
    model = LogisticRegression(warm_start=True, tol=1e-4).fit(X, LOG.click)
    model.fit(X[:9000], LOG.click[:9000])
    expected = theirs().fit(USED[:9000], LOG.click[:9000])
    assert model.report_.route.startswith("warm start")
    assert_allclose(model.coef_, spread(expected.coef_), atol=1e-5)


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_is_taken_up_with_or_without_a_cache(tmp_path, first, second):
    rows = da.from_array(X, chunks=(6000, WIDTH), asarray=False)
    model = LogisticRegression(checkpoint=tmp_path / "point", tol=1e-4, max_iter=4, cache=first)
    with pytest.warns(Warning, match="max_iter"):
        model.fit(rows, LOG.click)
    model.set_params(max_iter=100, cache=second).fit(rows, LOG.click)
    assert is_trimmed(model) == second
    assert model.report_.route.startswith("checkpoint start")
    assert_allclose(model.coef_, spread(theirs().fit(USED, LOG.click).coef_), atol=1e-5)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("kind", ["sparse", "hashed"])
def test_cross_validation_is_scikit_learns(kind, is_shuffled):
    folds, Cs = KFold(3, shuffle=is_shuffled, random_state=0 if is_shuffled else None), [0.03, 0.3]
    model = LogisticRegressionCV(Cs=Cs, cv=folds, scoring="neg_log_loss", tol=1e-4, n_shards=2)
    columns = USED
    if kind == "sparse":
        model.fit(X, LOG.click)
    else:
        model.set_params(formula="click ~ hash(user, bits=18)").fit(LOG)
        columns = OneHotEncoder().fit_transform(LOG.user.map(bucket).to_frame())
    expected = [
        cross_val_score(theirs(C=C), columns, LOG.click, cv=folds, scoring="neg_log_loss")
        for C in Cs
    ]
    assert_allclose(np.squeeze(model.scores_[True]), np.transpose(expected), atol=1e-6)
    paths = np.squeeze(model.coefs_paths_[True])
    assert paths.shape == (3, 2, model.coef_.size + 1)
    train = next(folds.split(LOG))[0]
    first = theirs(C=Cs[1]).fit(columns[train], LOG.click[train])
    assert_allclose(np.sort(paths[0, 1, :-1])[-50:], np.sort(first.coef_[0])[-50:], atol=1e-5)
