import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn.base import clone

import parerm
from examples.squared_hinge import SquaredHinge
from parerm import GLM, GLMCV, LinearRegression, LogisticRegression, Ridge, combine
from parerm.losses import NegativeBinomial
from tests.pooling.sites import distance, errors, make_site, one_round, pool, rounds


def sites(family="binomial"):
    return [make_site(k, family) for k in range(5)]


@pytest.mark.parametrize(
    ("family", "theirs"),
    [("binomial", sm.families.Binomial()), ("poisson", sm.families.Poisson())],
)
def test_three_rounds_give_the_fit_and_the_sandwich_of_statsmodels(family, theirs):
    tables = sites(family)
    model = rounds(GLM(family), tables, 3, y="y")
    expected = smf.glm("y ~ age + dose + ward + smokes", pool(tables), family=theirs)
    expected = expected.fit(cov_type="HC0", tol=1e-12)
    names = ["Intercept", "age", "dose", *(f"ward[T.{w}]" for w in "bcde"), "smokes[T.True]"]
    gap = model.coef_table()["estimate"].to_numpy() - expected.params[names].to_numpy()
    assert np.sqrt(gap @ np.linalg.solve(expected.cov_params().loc[names, names], gap)) < 1e-4
    assert_allclose(errors(model), expected.bse[names], rtol=1e-3)
    report = model.report_
    assert (report.converged, report.rounds, report.n_rows) == (True, 3, 12_800)
    assert_allclose(
        [report.deviance, report.null_deviance, report.aic],
        [expected.deviance, expected.null_deviance, expected.aic],
    )


@pytest.mark.parametrize(
    ("estimator", "family"),
    [
        (LogisticRegression(C=0.01), "binomial"),
        (LogisticRegression(), "multinomial"),
        (GLM("multinomial"), "multinomial"),
        (GLM("gamma", cov_type="model"), "gamma"),
        (GLM(parerm.losses.Huber(1.345), cov_type="HC1", use_t=True), "gaussian"),
        (GLM("binomial", fit_intercept=False), "binomial"),
        (GLM("binomial", reference={"ward": "e"}), "binomial"),
        (GLM("binomial", alpha=0.01, penalty_factor={"age": 0, "ward[e]": 3}), "binomial"),
        (GLM("binomial", formula="~ ward * age + smokes:ward + log(dose)"), "binomial"),
        (LogisticRegression(class_weight={0: 1, 1: 3}), "binomial"),
    ],
)
def test_a_model_that_says_it_has_converged_is_the_pooled_fit(estimator, family):
    tables, model = sites(family), None
    exact = clone(estimator).set_params(tol=1e-8).fit(pool(tables), "y")
    while model is None or not model.report_.converged:
        model = one_round(estimator, tables, model, y="y")
        assert model.report_.rounds <= 4
    assert distance(model, exact) < 0.01
    assert_allclose(errors(model), errors(exact), rtol=3e-3)
    assert type(model) is type(estimator)


@pytest.mark.parametrize("weight_type", ["sampling", "frequency"])
def test_weights_and_exposure_are_summed_and_found_again_by_name(weight_type):
    rng = np.random.default_rng(0)
    tables = [
        t.assign(w=rng.integers(0, 4, len(t)), years=rng.uniform(0.5, 2, len(t)))
        for t in sites("poisson")
    ]
    estimator = GLM("poisson", weight_type=weight_type)
    roles = {"y": "y", "sample_weight": "w", "exposure": "years"}
    model = one_round(estimator, tables, **roles)
    for _ in range(2):
        model = one_round(estimator, tables, model)
    exact = clone(estimator).fit(pool(tables), **roles)
    assert distance(model, exact) < 0.01
    assert_allclose(errors(model), errors(exact), rtol=1e-3)
    assert_allclose(model.report_.null_deviance, exact.report_.null_deviance)


@pytest.mark.parametrize("estimator", [LinearRegression(), Ridge(alpha=500.0)])
def test_least_squares_is_exact_after_one_round_and_its_sandwich_after_two(estimator):
    tables = [t.assign(y=t.y + k) for k, t in enumerate(sites("gaussian"))]
    exact = clone(estimator).fit(pool(tables), "y")
    with pytest.warns(parerm.AveragingWarning, match="coefficients are exact"):
        first = combine([estimator.share(table, "y") for table in tables])
    assert not first.report_.converged
    assert_allclose(first.coef_, exact.coef_, rtol=1e-9)
    second = combine([estimator.share(table, at=first) for table in tables])
    assert_allclose(second.covariance_, exact.covariance_, rtol=1e-7, atol=1e-15)


def test_nearly_collinear_columns_keep_their_digits():
    rng = np.random.default_rng(0)
    years = [rng.uniform(1990 + 5 * k, 2005 + 5 * k, 300) for k in range(3)]
    tables = [pd.DataFrame({"t": t, "y": np.sin(t / 9) + rng.normal(size=300)}) for t in years]
    estimator = GLM(formula="y ~ t + I(t**2) + I(t**3)", cov_type="model")
    model, whole = one_round(estimator, tables), pool(tables)
    expected = np.polynomial.Polynomial.fit(whole.t, whole.y, 3)(whole.t)
    assert_allclose(model.predict(whole), expected, atol=1e-6)


def test_a_column_that_is_constant_at_each_site_is_estimated_between_them():
    tables = [t.assign(beds=100.0 + 37 * k * k) for k, t in enumerate(sites())]
    model = rounds(GLM("binomial"), tables, 3, y="y")
    assert distance(model, GLM("binomial").fit(pool(tables), "y")) < 0.01


def test_a_term_that_no_site_determines_is_dropped_as_in_a_fit():
    tables = [t.assign(months=12 * t.age) for t in sites("gaussian")]
    with pytest.warns(parerm.CollinearityWarning, match="months"):
        model = one_round(GLM(), tables, y="y")
    assert_allclose(model.coef_[:-1], GLM().fit(pool(sites("gaussian")), "y").coef_)


def test_a_level_that_is_separated_at_one_site_only_is_estimated():
    tables = sites()
    tables[1].loc[:11, ["ward", "y"]] = ["e", 0]
    model = rounds(GLM("binomial"), tables, 3, y="y")
    assert distance(model, GLM("binomial").fit(pool(tables), "y")) < 0.01


def test_a_level_that_is_separated_everywhere_never_converges_and_is_named():
    tables = [t.assign(y=t.y.where(t.ward != "e", 0)) for t in sites()]
    model = rounds(GLM("binomial"), tables, 5, y="y")
    assert not model.report_.converged
    assert "ward[e]" in model.report_.doubt


def test_the_first_round_says_that_its_distance_is_unknown():
    with pytest.warns(parerm.AveragingWarning, match="Another round is needed.*--at"):
        model = combine([GLM("binomial").share(table, "y") for table in sites()])
    assert not model.report_.converged
    assert np.isnan(model.report_.distance)
    assert "not known" in str(model.summary())


def test_files_give_what_shares_in_memory_give(tmp_path, anywhere):
    tables, paths = sites()[:3], [tmp_path / f"{k}.json" for k in range(3)]
    estimator = GLM("binomial", cache=False)
    one_round(estimator, tables, y="y").save(tmp_path / "model.json")
    for table, path in zip(tables, paths, strict=True):
        table[table.columns[::-1]].to_parquet(tmp_path / "rows.parquet", row_group_size=500)
        rows = parerm.read(tmp_path / "rows.parquet")
        estimator.share(rows, at=tmp_path / "model.json").save(path)
    with pytest.warns(parerm.AveragingWarning):
        model = combine(paths)
    assert_allclose(model.coef_, rounds(estimator, tables, 2, y="y").coef_, rtol=1e-9)


def test_a_share_does_not_grow_with_the_rows_and_has_no_value_of_one(tmp_path):
    sizes = []
    for n_rows in (201, 20_001):
        table = make_site(0, "gaussian", n_rows)
        GLM().share(table, "y").save(tmp_path / "share.json")
        numbers = []
        json.loads((tmp_path / "share.json").read_text(), parse_float=numbers.append)
        assert not np.isin(np.array(numbers, float), table[["age", "dose", "y"]]).any()
        sizes.append((tmp_path / "share.json").stat().st_size)
    assert sizes[1] < 1.1 * sizes[0] < 8000


def test_a_users_loss_must_be_passed_to_open_its_shares(tmp_path):
    tables = [t.assign(y=2.0 * t.y - 1) for t in sites()[:2]]
    estimator, paths = GLM(SquaredHinge()), [tmp_path / "a.json", tmp_path / "b.json"]
    at = rounds(estimator, tables, 3, y="y")
    for table, path in zip(tables, paths, strict=True):
        estimator.share(table, at=at).save(path)
    with pytest.raises(ValueError, match="holds no code"):
        combine(paths)
    model = combine(paths, family=SquaredHinge())
    assert distance(model, clone(estimator).fit(pool(tables), "y")) < 0.01


def test_constants_from_the_rows_need_a_model_that_all_sites_start_at():
    estimator, tables = GLM("binomial", formula="y ~ scale(age) + ward"), sites()
    with pytest.raises(ValueError, match=r"scale\(age\).*each site"):
        estimator.share(tables[0])
    model = clone(estimator).fit(tables[0])
    for _ in range(4):
        model = one_round(estimator, tables, model)
    whole = pool(tables)
    assert model.report_.converged
    assert_allclose(model.predict(whole), clone(estimator).fit(whole).predict(whole), atol=1e-5)


@pytest.mark.parametrize(
    ("other", "change", "cause"),
    [
        (GLM("binomial", link="probit"), {}, "the family"),
        (GLM("binomial", alpha=0.1), {}, "the penalty"),
        (GLM("binomial", fit_intercept=False), {}, "fit_intercept"),
        (GLM("binomial", cov_type="model"), {}, "cov_type"),
        (GLM("binomial", pos_label=0), {}, "the classes"),
        (GLM("binomial"), {"extra": lambda t: t.age**2}, "the features"),
        (GLM("binomial"), {"ward": lambda t: (t.ward == "b") * 1}, "'ward' is a factor in share 1"),
    ],
)
def test_shares_of_different_models_are_refused(other, change, cause):
    shares = [
        GLM("binomial").share(make_site(0), "y"),
        other.share(make_site(1).assign(**change), "y"),
    ]
    with pytest.raises(ValueError, match=cause.replace("'", ".")):
        combine(shares)


def test_shares_of_different_rounds_or_of_the_same_rows_are_refused():
    estimator, tables = GLM("binomial"), sites()[:2]
    first = rounds(estimator, tables, 1, y="y")
    for at in (None, one_round(estimator, tables, first)):
        with pytest.raises(ValueError, match="different rounds"):
            combine([estimator.share(tables[0], at=first), estimator.share(tables[1], "y", at=at)])
    again = GLM("binomial", n_shards=7).share(tables[0].sample(frac=1, random_state=0), "y")
    with pytest.raises(ValueError, match="given twice, in share 1 and in share 3"):
        combine([*(estimator.share(table, "y") for table in tables), again])


def test_a_site_that_is_missing_from_a_later_round_is_noticed():
    estimator, tables = GLM("binomial"), sites()
    with pytest.warns(UserWarning, match="7,800 rows, and the last round's had 12,800"):
        one_round(estimator, tables[:2] + tables[3:], rounds(estimator, tables, 1, y="y"))


@pytest.mark.parametrize(
    ("column", "value", "named"),
    [("ward", "0", r"ward\[0\]"), ("ward", "z", r"ward\[z\]"), ("smokes", True, "smokes"),
     ("smokes", False, "not .smokes"), ("y", 1, "the class .1")],
)  # fmt: skip
def test_a_group_of_under_five_rows_is_refused_by_default(column, value, named):
    def table(count):
        rows = make_site(0)
        rows.loc[:4, ["ward", "smokes", "y"]] = ["a", False, 0]  # so that no cell is smaller
        rows[column] = rows[column] if column == "ward" else type(value)(not value)
        rows.loc[: count - 1, column] = value
        return rows

    with pytest.raises(ValueError, match=f"fewer than 5 rows have .*{named}.* \\(4\\)"):
        GLM("binomial").share(table(4), "y")
    assert GLM("binomial").share(table(4), "y", min_count=4).n_rows == 3000
    assert GLM("binomial").share(table(5), "y").n_rows == 3000


def test_terms_over_a_third_of_the_rows_are_refused_by_default():
    X = np.random.default_rng(0).normal(size=(30, 10))
    assert GLM().share(X[:, 1:], X[:, 0]).n_rows == 30
    with pytest.raises(ValueError, match="29 rows are fewer than 3 for each of its 10 terms"):
        GLM().share(X[1:, 1:], X[1:, 0])
    assert GLM().share(X[1:, 1:], X[1:, 0], min_rows_per_term=2).n_rows == 29


@pytest.mark.parametrize(
    ("estimator", "arguments", "cause"),
    [
        (GLM(alpha=0.1, l1_ratio=1.0), {}, "L1"),
        (GLM(absorb=["ward"]), {}, "absorbed"),
        (GLM(cov_type="HC3"), {}, "leverage"),
        (GLM(), {"clusters": "ward"}, "cluster"),
        (GLMCV(), {}, "cross-validation"),
        (GLM(NegativeBinomial("estimate")), {}, "dispersion"),
        (LogisticRegression(class_weight="balanced"), {}, "balanced"),
    ],
)
def test_what_sums_cannot_give_is_refused_by_name(estimator, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        estimator.share(make_site(0), "y", **arguments)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    path = tmp_path / "share.json"
    GLM().share(make_site(0), "y").save(path)
    document = json.loads(path.read_text())
    document["sums"]["gradient"].pop()
    for text, cause in [
        (json.dumps(document), "sums.gradient"),
        (path.read_text()[:900], "cut short"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=f"share.json.*{cause}"):
            combine([path])
    GLM().fit(make_site(0), "y").save(path)
    with pytest.raises(ValueError, match="no parerm share"):
        combine([path])


def reversed_at_every_other(tables):
    return [t[t.columns[::-1]] if k % 2 else t for k, t in enumerate(tables)]


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ .^2", "y ~ smokes + .^2"])
@pytest.mark.parametrize(("family", "count"), [("gaussian", 1), ("binomial", 4)])
def test_a_dot_means_the_same_for_any_order_of_the_columns(formula, family, count):
    estimator, tables = GLM(family, formula=formula), sites(family)
    model = rounds(estimator, reversed_at_every_other(tables), count)
    assert distance(model, clone(estimator).fit(pool(tables))) < 1e-3


def test_a_dot_whose_coding_follows_the_order_of_the_columns_is_refused():
    with pytest.raises(ValueError, match="dot follows the order"):
        one_round(GLM(formula="y ~ 0 + ."), reversed_at_every_other(sites("gaussian")))


def test_truth_values_at_one_site_and_numbers_at_another_are_named():
    tables = [make_site(0), make_site(1).astype({"smokes": int})]
    with pytest.raises(ValueError, match=r"smokes. holds True and False in share 1"):
        one_round(GLM(formula="y ~ smokes"), tables)


@pytest.mark.parametrize("formula", [None, "~ age + dose + ward + smokes"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pos_label": 0}, "positive class"),
        ({"alpha": 0.1}, "other levels a term"),
        ({"reference": {"ward": "c"}}, "baseline .c"),
    ],
)
def test_a_model_to_start_at_cannot_overrule_the_parameters(formula, change, cause):
    at = GLM("binomial", formula=formula).fit(make_site(0), "y")
    with pytest.raises(ValueError, match=cause):
        clone(at).set_params(**change).share(make_site(1), at=at)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_site_without_events_is_told_how_to_take_part(family):
    estimator, tables = GLM(family), [make_site(0, family), make_site(1).assign(y=0)]
    with pytest.raises(ValueError, match="--at"):
        estimator.share(tables[1], "y")
    model = clone(estimator).fit(tables[0], "y")
    for _ in range(5):
        model = one_round(estimator, tables, model)
    assert distance(model, clone(estimator).fit(pool(tables), "y")) < 0.01


@pytest.mark.parametrize("kind", [bool, int])
def test_small_cells_of_an_interaction_count_where_a_column_is_0(kind):
    table = make_site(0)
    table.loc[table.index[table.ward == "a"][2:], "smokes"] = True
    table.loc[table.index[table.ward == "a"][:2], "smokes"] = False
    table = table.assign(other=table.ward != "a").astype({"smokes": kind, "other": kind})
    with pytest.raises(ValueError, match=r'have not "smokes" and "ward\[a\]" \(2\)'):
        GLM(formula="y ~ ward * smokes").share(table)
    with pytest.raises(ValueError, match=r'have not "other" and not "smokes" \(2\)'):
        GLM(formula="y ~ other * smokes").share(table)
    with pytest.raises(ValueError, match="it has fewer than 5 rows"):
        GLM(formula="y ~ 1").share(table.head(4))


def test_codes_that_one_site_read_as_numbers_are_warned_of():
    codes = [{"a": "01", "b": "02", "c": "X"}, {"b": 1, "c": 2}]
    tables = [make_site(k).assign(ward=lambda t, k=k: t.ward.map(codes[k])) for k in range(2)]
    with pytest.warns(UserWarning, match='one number.*"01", "1"'):
        one_round(GLM(categorical=["ward"]), tables, y="y")


def test_weights_that_one_site_left_out_are_warned_of():
    estimator, weights = GLM(cov_type="model"), np.full(3000, 50.0)
    with pytest.warns(UserWarning, match="given weights, and others none"):
        combine([estimator.share(make_site(0), "y", weights), estimator.share(make_site(1), "y")])


@pytest.mark.parametrize("formula", [None, "~ ward * age + C(smokes)"])
def test_a_share_may_be_laid_out_anew_but_not_edited(tmp_path, formula):
    def reordered(pairs):
        return dict(reversed(pairs))

    def whole(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    estimator = GLM(formula=formula, categorical=None if formula else ["smokes"])
    share, path = estimator.share(make_site(0), "y"), tmp_path / "share.json"
    share.save(path)
    text = path.read_text()
    plain = json.loads(text, object_pairs_hook=reordered, parse_float=whole)
    path.write_text(json.dumps(plain, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_allclose(combine([path]).coef_table(), combine([share]).coef_table(), rtol=1e-9)
    for edited in (
        text.replace('"weight": 3000', '"weight": 6000'),
        text.replace('["a", "b", "c"]', '["a", "c", "b"]'),
        json.dumps(json.loads(text, parse_float=lambda x: round(float(x), 4))),
    ):
        path.write_text(edited)
        with pytest.raises(ValueError, match=r"share\.json.*changed after it was written"):
            combine([path])
