"""Crosses of ids, rare levels and missing values, against designs that pandas has coded."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import parerm
from tests.clicks.logs import as_files, logs, pooled, reference

EXACT = {"tol": 1e-6, "cov_type": None}


def given(way, frame, folder):
    if way == "frame":
        return frame, {}
    options = {"uncached": {"cache": False}, "recut": {"n_shards": 3, "shuffle": True}}
    return parerm.read(as_files(frame, folder / "logs")), options.get(way, {})


def reloaded(model, folder):
    model.save(folder / "model.json")
    return parerm.load(folder / "model.json")


@pytest.mark.parametrize("way", ["frame", "files", "uncached", "recut"])
@pytest.mark.parametrize("least", [None, 6])
def test_crosses_rare_levels_and_gaps(way, least, tmp_path):
    frame = logs(gaps=True)
    user, logged = frame["user"].fillna("(missing)"), np.log(frame["price"])
    factors = [pooled(f, least or 0) for f in (user, frame["site"], user + "/" + frame["site"])]
    numbers = [logged.fillna(logged.mean()), logged.isna()]
    expected, width = reference(numbers, factors, frame["clicked"])
    X, options = given(way, frame, tmp_path)
    model = parerm.LogisticRegression(
        formula="clicked ~ user * site + log(price)",
        missing="indicator",
        min_frequency=least,
        **EXACT,
        **options,
    ).fit(X)
    assert model.coef_.shape == (1, width)
    found = reloaded(model, tmp_path).predict_proba(frame)[:, 1]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("way", ["frame", "uncached"])
def test_without_a_formula_or_a_penalty(way, tmp_path):
    import statsmodels.api as sm

    frame = logs(gaps=True)[["user", "price", "clicked"]]
    user = pooled(frame["user"].fillna("(missing)"), 40)
    design = pd.get_dummies(user).drop(columns="u1").add_prefix("user[").add_suffix("]")
    design["price"] = frame["price"].fillna(frame["price"].mean())
    design["price[(missing)]"], design["intercept"] = frame["price"].isna(), 1
    expected = sm.OLS(frame["clicked"], design.astype(float)).fit(cov_type="HC1")
    X, options = given(way, frame, tmp_path)
    model = parerm.GLM(missing="indicator", min_frequency=40, cov_type="HC1", **options)
    table = model.fit(X, "clicked").coef_table()
    assert sorted(table.index) == sorted(design)
    np.testing.assert_allclose(table["estimate"], expected.params[table.index], atol=1e-9)
    np.testing.assert_allclose(table["std_error"], expected.bse[table.index], rtol=1e-3)


def test_a_gap_or_combination_that_the_pilot_lacks_costs_no_second_read(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.choice([*"ab"], 20_000), "x": rng.normal(size=20_000)})
    frame["b"] = np.where(frame["a"] == "a", rng.choice([*"uv"], 20_000), "u")
    frame["y"] = frame["x"] + rng.normal(size=20_000)
    frame.loc[5, ["a", "b"]], frame.loc[7, "x"] = ["b", "v"], np.nan
    model = parerm.Ridge(formula="y ~ a:b + x", missing="indicator", cov_type=None)
    expected = model.fit(frame).coef_table()["estimate"]
    model.set_params(cache=False).fit(parerm.read(as_files(frame, tmp_path / "logs", 20)))
    pd.testing.assert_series_equal(model.coef_table()["estimate"], expected, atol=1e-6)


def test_a_cross_of_large_ids_has_only_the_combinations_that_occur():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 3000, (6000, 6)), columns=[*"abcdef"]).assign(y=0.0)
    frame = pd.concat([frame.assign(y=rng.normal(size=6000))] * 2)
    model = parerm.Ridge(formula="y ~ C(a):C(b):C(c):C(d):C(e):C(f) - 1", tol=1e-6).fit(frame)
    assert len(model.coef_) == 6000
    np.testing.assert_allclose(model.predict(frame), frame["y"] * 2 / 3, atol=1e-6)
    assert model.predict(frame[:1].assign(a=frame["a"].iloc[1])) == 0


def test_a_cross_with_numbers_predicts_as_the_whole_grid_does():
    frame = logs(800, n_users=15)
    model = parerm.Ridge(formula="clicked ~ user:bs(price, df=3):site", **EXACT).fit(frame)
    cells = pd.get_dummies(frame["user"] + frame["site"]).to_numpy(float)
    u = ((frame["price"] - frame["price"].min()) / np.ptp(frame["price"])).to_numpy()
    basis = [3 * u * (1 - u) ** 2, 3 * u**2 * (1 - u), u**3]
    X = np.hstack([cells * column[:, None] for column in basis])
    expected = parerm.Ridge(**EXACT).fit(X, frame["clicked"]).predict(X)
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-7)
    assert len(set(model.coef_table().index)) == 1 + X.shape[1]


def test_unseen_and_missing_values_in_predictions():
    frame, formula = logs(), "clicked ~ user * site + price"
    row = frame[:1]
    model = parerm.GLM(formula=formula, alpha=1e-3, missing="indicator", **EXACT).fit(frame)
    coef = model.coef_table()["estimate"]
    expected = coef["intercept"] + coef[f"site[{row['site'][0]}]"]
    expected += coef["price"] * frame["price"].mean()
    assert model.predict(row.assign(user=None, price=np.nan)) == pytest.approx(expected)
    with pytest.raises(ValueError, match="did not see"):
        model.predict(row.assign(user="new"))

    coef = model.set_params(min_frequency=10).fit(frame).coef_table()["estimate"]
    expected = coef[["intercept", f"site[{row['site'][0]}]", "user[(rare)]"]].sum()
    expected += coef["user[(rare)]:site[(rare)]"]
    for user in ("new", None):
        assert model.predict(row.assign(user=user, price=0.0)) == pytest.approx(expected)

    with pytest.raises(ValueError, match="not fitted with"):
        model.set_params(missing="drop").fit(frame).set_params(missing="indicator").predict(row)


def test_frequency_weights_count_as_rows():
    frame = logs(400, gaps=True).assign(n=lambda f: np.arange(len(f)) % 4)
    options = {"formula": "clicked ~ user * site + scale(price)", "missing": "indicator"}
    model = parerm.Ridge(min_frequency=5, **options, **EXACT)
    expected = model.fit(frame.loc[frame.index.repeat(frame["n"])]).coef_table()["estimate"]
    model.set_params(weight_type="frequency").fit(frame, sample_weight="n")
    pd.testing.assert_series_equal(model.coef_table()["estimate"], expected, atol=1e-8)


def test_arrays_dense_and_sparse():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 3)) * (rng.random((200, 3)) < 0.5), rng.normal(size=200)
    X[:9, 1] = np.nan
    coded = np.column_stack([np.where(np.isnan(X), np.nanmean(X[:, 1]), X), np.isnan(X[:, 1])])
    expected = parerm.Ridge().fit(coded, y)
    for given in (X, sparse.csr_array(X)):
        model = parerm.Ridge(missing="indicator").fit(given, y)
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-8)
        np.testing.assert_allclose(model.predict(given), expected.predict(coded), atol=1e-8)


def test_rows_without_a_target_are_dropped():
    frame = logs(300, gaps=True).assign(clicked=lambda f: f["clicked"].mask(f.index < 4))
    for formula in ("clicked ~ price", "I(2 * clicked) ~ I(price > 20)"):
        model = parerm.GLM(formula=formula, missing="indicator").fit(frame)
        assert (model.report_.n_rows, model.report_.n_dropped) == (296, 4)
        assert np.isfinite(model.predict(frame)).all()


def test_absorbed_factors(tmp_path):
    frame = logs(n_users=8, gaps=True)
    options = {"missing": "indicator", "min_frequency": 40, "cov_type": "HC1"}
    model = parerm.GLM(formula="clicked ~ site + price | user", **options).fit(frame)
    plain = parerm.GLM(formula="clicked ~ site + price + user", **options).fit(frame)
    np.testing.assert_allclose(reloaded(model, tmp_path).predict(frame), plain.predict(frame))
    model.fit(frame.dropna(subset="user"))
    assert np.isfinite(model.predict(frame)).all()


def test_updates_add_combinations_and_indicators(tmp_path):
    first, second = logs(600), logs(900, seed=1, gaps=True).fillna({"price": 20.0})
    model = parerm.Ridge(formula="clicked ~ user:site + price", missing="indicator")
    model.set_params(cov_type="model")
    expected = model.fit(both := pd.concat([first, second])).coef_table()["estimate"]
    updated = reloaded(model.fit(first), tmp_path).partial_fit(second)
    pd.testing.assert_series_equal(updated.coef_table()["estimate"], expected, atol=1e-8)
    shares = [model.share(rows, min_count=0, min_rows_per_term=0) for rows in (first, second)]
    np.testing.assert_allclose(parerm.combine(shares).predict(both), updated.predict(both))

    third = logs(500, seed=2, gaps=True)
    filled = pd.concat([both, third]).assign(gap=lambda f: f["price"].isna().astype(float))
    filled = filled.fillna({"price": first["price"].mean()})
    model.set_params(formula="clicked ~ user:site + price + gap").fit(filled)
    np.testing.assert_allclose(
        updated.partial_fit(third).predict(third), model.predict(filled[-500:])
    )


def test_an_update_gives_a_term_to_a_level_that_is_frequent_in_it():
    first = pd.DataFrame({"g": [*"aaaabbbbcd"] * 2, "y": np.arange(20.0)})
    second = pd.DataFrame({"g": [*"aaeeeeef"], "y": np.arange(8.0) ** 2})
    model = parerm.Ridge(min_frequency=4, cov_type="model")
    expected = model.fit(pd.concat([first, second]), "y").coef_table()["estimate"]
    found = model.fit(first, "y").partial_fit(second).coef_table()["estimate"]
    pd.testing.assert_series_equal(found, expected)


def test_shares_take_their_levels_and_means_from_one_model(tmp_path):
    sites = [logs(1500, seed=k, gaps=True)[["user", "price", "clicked"]] for k in (0, 1)]
    model = parerm.GLM(missing="indicator", cov_type="model", categorical=["user"])
    with pytest.raises(ValueError, match="this site's mean"):
        model.share(sites[0], "clicked", min_count=0)
    with pytest.raises(ValueError, match="other levels rare"):
        model.set_params(min_frequency=60).share(sites[0], "clicked")
    at = model.fit(sites[0], "clicked")
    shares = [model.share(rows, at=at) for rows in sites]
    shares[1].save(tmp_path / "share.json")
    rare = set(sites[0]["user"].value_counts().loc[lambda n: n < 60].index)
    assert not any(f'"{name}"' in (tmp_path / "share.json").read_text() for name in rare)
    both = pd.concat(sites)
    coded = both.assign(
        user=both["user"].mask(
            both["user"].notna() & ~both["user"].isin(set(sites[0]["user"]) - rare), "other"
        )
    )
    expected = parerm.GLM(missing="indicator").fit(coded, "clicked").predict(coded)
    np.testing.assert_allclose(parerm.combine(shares).predict(both), expected)


def test_many_models_paths_and_warm_starts():
    frame = logs(gaps=True).assign(half=lambda f: f.index % 2)
    options = {"missing": "indicator", "min_frequency": 8, "alpha": 0.01, **EXACT}
    model = parerm.GLM(formula="~ user * site + price", **options)
    models = parerm.fit_many(model, frame, targets=["clicked"], by="half")
    own = model.fit(frame[frame["half"] == 1], "clicked").coef_table()["estimate"]
    pd.testing.assert_series_equal(models["clicked", 1].coef_table()["estimate"], own)
    path = model.path(frame[frame["half"] == 1], "clicked", alphas=[0.1, 0.01])
    np.testing.assert_allclose(path.loc[0.01, own.index], own, atol=1e-6)
    warm = model.set_params(warm_start=True).fit(frame, "clicked").coef_
    np.testing.assert_allclose(
        warm, parerm.GLM(formula=model.formula, **options).fit(frame, "clicked").coef_, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tests_of_a_cross_with_an_empty_cell_are_the_unpenalised_models():
    frame = logs(n_users=3).query("site in ['s1', 's2', 's3'] and (user != 'u0' or site != 's3')")
    options = {"formula": "clicked ~ user * site", "cov_type": "HC0"}
    ridge, plain = (parerm.GLM(alpha=a, **options).fit(frame) for a in (1e-6, 0.0))
    assert len(ridge.coef_) == 3 + 3 + 8
    np.testing.assert_allclose(
        ridge.mean_interval(frame).iloc[:, 1:], plain.mean_interval(frame).iloc[:, 1:], rtol=1e-6
    )
    np.testing.assert_allclose(
        ridge.anova().loc["user:site"], plain.anova().loc["user:site"], rtol=1e-6
    )
