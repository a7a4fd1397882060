"""Marginal effects and average predictions, against statsmodels and against differences."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from scipy import sparse, special, stats

import parerm
from parerm import GLM, LogisticRegression
from parerm._postfit import effect_sums, grouped, margins
from parerm.losses import CLogLog, NegativeBinomial, Poisson
from tests.support import make_rows, peak_bytes


def make_frame(n_rows=900, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "x": rng.uniform(1, 5, n_rows),
            "u": rng.normal(size=n_rows),
            "g": rng.choice(list("abc"), n_rows),
            "k": rng.integers(1, 4, n_rows),
            "flag": rng.random(n_rows) < 0.4,
            "w": rng.uniform(0.5, 2, n_rows),
            "years": rng.uniform(0.5, 3, n_rows),
        }
    )
    eta = 0.4 * (rows.x - 3) + 0.5 * rows.u * (rows.g == "b") - 0.6 * rows.flag
    return rows.assign(
        y=(eta + rng.logistic(size=n_rows) > 0).astype(int),
        count=rng.poisson(rows.years * np.exp(eta)),
        amount=rng.gamma(3, np.exp(eta)),
        pick=np.array(list("pqr"))[np.digitize(eta + rng.logistic(size=n_rows), [-0.7, 0.7])],
    )


ROWS = make_frame()
PLAIN = ROWS[["x", "u", "g", "flag", "y"]]
COLUMNS = ["estimate", "std_error"]


def by_differences(model, statistic):
    """A statistic of the public predictions, and its error from its numerical gradient."""
    covariance = model.covariance_.to_numpy()
    values, vectors = np.linalg.eigh(covariance)
    intercept, coef, changes = model.intercept_, model.coef_, []
    for direction in (vectors * np.sqrt(values.clip(min=0))).T:
        step = 0.004 * direction
        if np.ndim(intercept):  # differences from the first class
            step = np.vstack([np.zeros(coef.shape[1] + 1), step.reshape(len(coef) - 1, -1)])
        elif len(step) == len(coef):  # no intercept
            step = np.r_[0.0, step]
        ends = []
        for sign in (1, -1):
            model.intercept_ = intercept + sign * step[..., 0]
            model.coef_ = coef + sign * step[..., 1:]
            ends.append(statistic())
        changes.append((ends[0] - ends[1]) / 0.008)
    model.intercept_, model.coef_ = intercept, coef
    return np.array([statistic(), np.linalg.norm(changes, axis=0)]).T


def effect_by_differences(model, rows, column, low=None, high=None, weights=None):
    def mean(values):
        return np.average(model.predict(rows.assign(**{column: values})), 0, weights)

    if low is not None:
        return by_differences(model, lambda: mean(high) - mean(low))
    x = rows[column]
    return by_differences(model, lambda: (mean(x + 1e-5) - mean(x - 1e-5)) / 2e-5)


@pytest.mark.parametrize("n_shards", [1, 3, 16])
@pytest.mark.parametrize(
    ("family", "link", "peer"),
    [
        ("binomial", "logit", sm.Logit),
        ("binomial", "probit", sm.Probit),
        ("poisson", None, sm.Poisson),
    ],
)
def test_effects_match_statsmodels(family, link, peer, n_shards):
    X, y = make_rows()
    model = GLM(family, link=link, tol=1e-8, n_shards=n_shards, cov_type="HC0").fit(X, y)
    fit = peer(y, sm.add_constant(X)).fit(disp=0, cov_type="HC0", tol=1e-12)
    found = model.marginal_effects(da.from_array(X, (-(-len(X) // n_shards), -1)), level=0.9)
    expected = fit.get_margeff().summary_frame(alpha=0.1)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-14)
    assert found.columns.tolist() == model.coef_table().columns.tolist()


def test_multinomial_effects_match_statsmodels():
    X = ROWS[["x", "u"]]
    model = LogisticRegression(C=np.inf, tol=1e-8, cov_type="model").fit(X, ROWS.pick)
    peer = sm.MNLogit(ROWS.pick, sm.add_constant(X)).fit(disp=0).get_margeff()
    found = model.marginal_effects(X)
    assert found.index.tolist() == [(c, name) for c in "pqr" for name in "xu"]
    np.testing.assert_allclose(found.estimate, peer.margeff.T.ravel(), rtol=1e-6)
    np.testing.assert_allclose(found.std_error, peer.margeff_se.T.ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "formula"),
    [
        ("binomial", "y ~ x * g + I(x**2):u + flag:g"),
        ("binomial", "y ~ 0 + flag + g + log(x) * sqrt(x + u**2)"),
        ("binomial", "y ~ bs(x, knots=[2, 3]) + g * flag"),
        (
            "binomial",
            "y ~ bs(x, degree=2, lower_bound=2, upper_bound=4, extrapolation='clip') + g + flag",
        ),
        ("binomial", "y ~ ns(log(x), knots=[1], upper_bound=1.4) * g + I(flag * x)"),
        ("binomial", "y ~ cr(x, knots=[2, 4]) + g + I(g == 'b'):u + flag"),
        ("gamma", "amount ~ poly(scale(x), 3, raw=True) + center(log2(x)):scale(u) + g + flag"),
        ("gaussian", "amount ~ I(x**u / (1 + tanh(x))) + maximum(x, 3) + abs(-x + 2) + g + flag"),
        ("gaussian", "amount ~ I(sin(x) * cos(u * x) + tan(x / 9) - minimum(u, x - 3)) + g + flag"),
        ("tweedie", "count ~ I(exp(x / 5) + expm1(-x) + log10(x) * log1p(x)) + g + flag"),
        ("poisson", "count ~ x + g + flag + offset(log(x * years))"),
        ("multinomial", "pick ~ ns(x, knots=[3]) + g + flag + flag:u"),
        ("multinomial", "pick ~ x + g + flag"),
        (CLogLog(), "y ~ bs(x, df=5) + g + flag"),
        (NegativeBinomial("estimate"), "count ~ ns(x, df=3) * flag + g"),
    ],
)
def test_effects_through_a_formula_match_differences_of_predictions(family, formula):
    model = GLM(family, formula=formula).fit(ROWS, sample_weight="w")
    rows = ROWS[ROWS.x.between(1.1, 4.9)].iloc[:150]
    found = model.marginal_effects(rows, ["x", "g", "flag"])[COLUMNS]
    for term, change in {
        "x": ["x"],
        "g[c]": ["g", "a", "c"],
        "flag[True]": ["flag", False, True],
    }.items():
        expected = effect_by_differences(model, rows, *change, weights=rows.w)
        own = found[found.index.get_level_values("term") == term]
        np.testing.assert_allclose(own.squeeze(), expected, rtol=1e-5)


def test_a_spline_has_its_inner_slope_on_its_bounds():
    rows = ROWS.assign(target=ROWS.x**3)
    model = GLM(formula="target ~ bs(x, knots=[1.1, 3])", cov_type="model").fit(rows)
    ends = rows.loc[[rows.x.idxmin(), rows.x.idxmax()]]
    found = model.marginal_effects(ends, by=np.arange(2)).estimate
    np.testing.assert_allclose(found, 3 * ends.x**2, rtol=1e-8)


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "CR2"}, {"use_t": True, "cov_type": "cluster"}]
)
def test_the_effects_of_a_linear_model_are_its_table(options):
    clusters = np.arange(len(ROWS)) % 25 if options else None
    model = GLM(reference={"g": "b"}, **options).fit(PLAIN, "y", clusters=clusters)
    expected = model.coef_table().iloc[1:].rename({"flag": "flag[True]"})
    pd.testing.assert_frame_equal(model.marginal_effects(PLAIN), expected, rtol=1e-9)


def test_a_penalised_factor_with_every_level_is_compared_with_its_first():
    model = GLM("binomial", alpha=0.01).fit(PLAIN, "y")
    found = model.marginal_effects(PLAIN, "g")
    assert found.index.tolist() == ["g[b]", "g[c]"]
    expected = effect_by_differences(model, PLAIN, "g", "a", "b")
    np.testing.assert_allclose(found.loc["g[b]", COLUMNS], expected, rtol=1e-5)


def test_a_users_own_mean_is_differentiated():
    class Doubled(Poisson):
        def mean(self, eta):
            return 2 * np.exp(eta)

        def hessian(self, y, eta):
            return np.exp(eta)

    rows = ROWS[["x", "g", "count"]]
    own, usual = (
        GLM(k(), tol=1e-8).fit(rows, "count").marginal_effects(rows) for k in (Doubled, Poisson)
    )
    np.testing.assert_allclose(own[COLUMNS], 2 * usual[COLUMNS], rtol=1e-7)


@pytest.mark.parametrize("formula", [None, "count ~ x * g + log(years)"])
def test_average_predictions_at_values_and_by_group(formula):
    rows = ROWS[["x", "g", "years", "count"]]
    model = GLM("poisson", formula=formula).fit(
        rows, None if formula else "count", exposure="years"
    )
    at = {"g": ["c", "a"], "x": np.array([2.0, 4.0]), "years": 2}
    found = model.average_prediction(ROWS, at=at, by=["flag", "g"], sample_weight=ROWS.w)
    assert found.index.names == ["flag", "by g", "g", "x", "years"]
    assert len(found) == 24
    part = ROWS[ROWS.flag & (ROWS.g == "b")].assign(g="c", x=4.0, years=2.0)
    expected = by_differences(model, lambda: np.average(model.predict(part), weights=part.w))
    np.testing.assert_allclose(found.loc[(True, "b", "c", 4.0, 2), COLUMNS], expected, rtol=1e-5)


def test_an_exposure_that_is_a_term_too_moves_with_it():
    model = GLM("poisson", formula="count ~ years + g * x").fit(ROWS, exposure="years")
    found = model.marginal_effects(ROWS)[COLUMNS]
    np.testing.assert_allclose(
        found.loc["years"], effect_by_differences(model, ROWS, "years"), 1e-5
    )
    by_value = model.marginal_effects(ROWS, ["g", "x"], offset=np.log(ROWS.years))[COLUMNS]
    np.testing.assert_allclose(by_value, found.iloc[1:], rtol=1e-10)


def test_a_saturated_models_average_is_a_share_with_the_binomial_error():
    model = GLM("binomial", formula="y ~ C(k)", tol=1e-9, cov_type="HC0").fit(ROWS)
    share, size = ROWS.groupby("k").y.mean(), ROWS.groupby("k").size()
    expected = np.column_stack([share, np.sqrt(share * (1 - share) / size)])
    for asked in ({"by": "k"}, {"at": {"k": [1, 2, 3]}}):
        found = model.average_prediction(ROWS, **asked)
        assert found.index.tolist() == [1, 2, 3]
        np.testing.assert_allclose(found[COLUMNS], expected, rtol=1e-7)
    assert model.average_prediction(ROWS).estimate["all"] == pytest.approx(ROWS.y.mean())


@pytest.mark.parametrize("formula", ["y ~ x * g + C(k) + I(k == 2):u", "pick ~ x + g + flag"])
def test_each_group_has_the_effects_of_its_own_rows(formula, monkeypatch):
    model = GLM("multinomial" if "pick" in formula else "binomial", formula=formula).fit(ROWS)
    expected = model.marginal_effects(ROWS[ROWS.g == "b"], sample_weight="w")
    monkeypatch.setattr(effect_sums, "_MOST_ROWS", 256)
    rows = dd.from_pandas(ROWS.sort_values("g", ascending=False, ignore_index=True), npartitions=3)
    found = model.marginal_effects(rows, by="g", sample_weight="w")
    assert found.index.unique("g").tolist() == ["a", "b", "c"]
    pd.testing.assert_frame_equal(found.xs("b", level="g"), expected, rtol=1e-8)


def test_every_kind_of_table_gives_the_same_effects(anywhere, tmp_path):
    rows = ROWS.assign(x=ROWS.x.mask(ROWS.index % 50 == 3), k=ROWS.k.mask(ROWS.index == 7))
    model = GLM("binomial", formula="y ~ log(x) * g + flag", missing="drop").fit(
        rows, sample_weight="w"
    )
    expected = model.marginal_effects(rows.dropna().astype({"k": int}), by="k")
    model.save(tmp_path / "model.json")
    model = parerm.load(tmp_path / "model.json")
    for k in range(3):
        rows.iloc[k::3].to_parquet(tmp_path / f"{k}.parquet", index=False)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    with_empty = dd.from_pandas(pd.concat([rows.assign(u=99.0), rows], ignore_index=True), 12)
    files = [parerm.read(tmp_path / name) for name in ("*.parquet", "rows.csv")]
    stream = pa.Table.from_pandas(rows).to_reader()
    for X in (rows, pl.from_pandas(rows), stream, with_empty[with_empty.u < 99], *files):
        found = model.marginal_effects(X, by="k")
        pd.testing.assert_frame_equal(found, expected, rtol=1e-8)
        assert (found.attrs["n_rows"], found.attrs["n_dropped"]) == (881, 19)


def test_every_kind_of_array_gives_the_same_effects(anywhere):
    X, y = make_rows()
    X = X[:, :2].astype(np.float32).astype(float)
    X[::3, 0] = 0
    model, by = GLM("binomial").fit(X, y), np.arange(len(X)) % 2
    expected = model.marginal_effects(X, by=by)
    for kind in (sparse.csr_array(X), X.astype(np.float32), da.from_array(X, (300, 1))):
        pd.testing.assert_frame_equal(model.marginal_effects(kind, by=by), expected, rtol=1e-8)
    found = model.average_prediction(sparse.csr_array(X), at={0: 2.0}).estimate.item()
    assert found == pytest.approx(model.predict(X * [0, 1] + [2, 0]).mean(), rel=1e-12)


def test_rows_of_weight_0_have_no_say():
    model = GLM("binomial", formula="y ~ x * g").fit(ROWS)
    others = ROWS.iloc[:50].assign(g="new", w=0.0, k=9)
    found = model.marginal_effects(pd.concat([others, ROWS]), by="k", sample_weight="w")
    pd.testing.assert_frame_equal(found, model.marginal_effects(ROWS, by="k", sample_weight="w"))


def test_the_rows_are_read_once_in_flat_memory():
    reads = []

    def piece(seed):
        reads.append(seed)
        return pd.DataFrame(np.random.default_rng(seed).normal(size=(20_000, 10))).add_prefix("x")

    model = GLM("binomial").fit(piece(0), piece(1).x0 > 0)
    meta = piece(0).iloc[:0]

    def run(n_pieces):
        reads.clear()
        rows = dd.from_delayed([dask.delayed(piece)(k) for k in range(n_pieces)], meta=meta)
        with dask.config.set(scheduler="synchronous"):
            peak = peak_bytes(lambda: model.marginal_effects(rows))
        assert sorted(reads) == list(range(n_pieces))
        return peak

    assert run(40) < 1.5 * run(4)


def test_intervals_cover_the_true_effects_of_these_rows():
    rng, rows = np.random.default_rng(0), make_frame(2000)[["x", "u", "g", "flag"]]

    def mean(x=rows.x, u=rows.u, g=rows.g, flag=rows.flag):
        return special.expit(0.5 * (x - 3) - 0.7 * u + 0.6 * (g == "b") - 0.4 * flag)

    slope = (mean() * (1 - mean())).mean()
    changes = [mean(g="b") - mean(g="a"), 0 * rows.x, mean(flag=1) - mean(flag=0)]
    truth, covered = [0.5 * slope, -0.7 * slope, *(change.mean() for change in changes)], []
    chance = mean().to_numpy()
    for _ in range(800):
        table = GLM("binomial").fit(rows, rng.random(len(rows)) < chance).marginal_effects(rows)
        covered.append(((table.ci_lower < truth) & (truth < table.ci_upper)).to_numpy())
    assert 0.94 <= np.mean(covered) <= 0.96
    assert stats.binom.ppf(0.001, 800, 0.95) < np.sum(covered, axis=0).min()


def test_a_lone_step_is_changed_and_other_jumps_are_named():
    model = GLM("binomial", formula="y ~ I(x > 3) * u + C(k // 2)").fit(ROWS)
    found = model.marginal_effects(ROWS)[COLUMNS]
    assert found.index.tolist() == ["I(x > 3)[True]", "u", "k // 2[1]"]
    np.testing.assert_allclose(found.iloc[0], effect_by_differences(model, ROWS, "x", 2, 4), 1e-5)
    np.testing.assert_allclose(found.iloc[2], effect_by_differences(model, ROWS, "k", 1, 2), 1e-5)
    model = GLM("binomial", formula="y ~ I(x > 2) + I(x > 4) + I(u + floor(u))").fit(ROWS)
    with (
        pytest.warns(UserWarning, match='"x" only in steps'),
        pytest.warns(UserWarning, match="jumps of"),
    ):
        assert model.marginal_effects(ROWS).index.tolist() == ["u"]
    with pytest.raises(ValueError, match='"x" only in steps'):
        model.marginal_effects(ROWS, "x")


@pytest.mark.parametrize("formula", ["y ~ x + twice + u", "y ~ log(x) + log(twice) + u"])
def test_columns_that_cannot_be_told_apart_have_no_effect(formula):
    rows = ROWS.assign(twice=2 * ROWS.x)
    with pytest.warns(parerm.CollinearityWarning):
        model = GLM("binomial", formula=formula).fit(rows)
    with pytest.warns(parerm.PredictionWarning, match='no estimate for "x", "twice"'):
        found = model.marginal_effects(rows)
    assert found.iloc[:2].isna().all(axis=None)
    without = GLM("binomial", formula=formula.replace("+ twice", "").replace("+ log(twice)", ""))
    np.testing.assert_allclose(
        found.loc["u"], without.fit(rows).marginal_effects(rows).loc["u"], 1e-6
    )


def test_a_redundant_term_leaves_the_effects_as_they_are():
    with pytest.warns(parerm.CollinearityWarning):
        model = GLM("binomial", formula="y ~ ns(x, knots=[3]) + x + g", tol=1e-8).fit(ROWS)
    without = GLM("binomial", formula="y ~ ns(x, knots=[3]) + g", tol=1e-8).fit(ROWS)
    np.testing.assert_allclose(model.marginal_effects(ROWS), without.marginal_effects(ROWS), 1e-6)


def test_a_change_into_an_empty_cell_has_no_estimate():
    rows = ROWS[~((ROWS.g == "c") & ROWS.flag)]
    with pytest.warns(parerm.CollinearityWarning):
        model = GLM("binomial", formula="y ~ g * flag + x").fit(rows)
    with pytest.warns(parerm.PredictionWarning, match="no estimate"):
        found = model.marginal_effects(rows, "g", by="flag").estimate
    assert found.index[found.isna()].tolist() == [(True, "g[c]")]


@pytest.mark.parametrize(
    ("family", "target"), [("binomial", "y"), ("poisson", "count"), ("multinomial", "pick")]
)
def test_a_separated_level_has_no_effect_and_its_rows_count_at_their_limit(family, target):
    rows, is_kept = ROWS.copy(), ROWS.g != "c"
    rows.loc[~is_kept, target] = "p" if target == "pick" else 0
    with pytest.warns(parerm.SeparationWarning):
        model = GLM(family, formula=f"{target} ~ g + x").fit(rows)
    with (
        pytest.warns(parerm.PredictionWarning, match=r"g\[c\]"),
        pytest.warns(parerm.SeparationWarning),
    ):
        found = model.marginal_effects(rows)
    terms = found.index.get_level_values("term")
    assert (found.estimate.isna() == (terms == "g[c]")).all()
    rest = GLM(family, formula=f"{target} ~ g + x", tol=1e-6).fit(rows[is_kept])
    expected = rest.marginal_effects(rows[is_kept], "x")[COLUMNS] * is_kept.mean()
    np.testing.assert_allclose(found[terms == "x"][COLUMNS], expected, rtol=1e-4)
    with pytest.warns(parerm.PredictionWarning):
        shares = model.average_prediction(rows, by="g").estimate
    assert (shares.isna() == (shares.index.get_level_values("g") == "c")).all()


def test_only_effects_that_rest_on_a_thin_term_draw_a_warning():
    rows = ROWS.assign(g=ROWS.g.mask(ROWS.index < 2, "rare"))
    with pytest.warns(parerm.StandardErrorWarning):
        model = GLM("gamma", formula="amount ~ g + x", cov_type="HC0").fit(rows)
    with pytest.warns(parerm.StandardErrorWarning, match=r'intervals for "g\[rare\]" are'):
        model.marginal_effects(rows)


def test_a_weighted_fit_says_when_its_weights_are_absent():
    model = GLM("binomial", formula="y ~ x").fit(ROWS, sample_weight="w")
    with pytest.warns(UserWarning, match='weighted by column "w", which X lacks'):
        model.marginal_effects(ROWS[["x"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cov_type": None}, "cov_type=None"), ({"alpha": 0.01, "l1_ratio": 1.0}, "An L1 penalty")],
)
def test_a_model_without_all_its_errors_gives_the_estimates_alone(options, message):
    model = GLM("binomial", **options).fit(PLAIN, "y")
    with pytest.warns(parerm.StandardErrorWarning, match=f"no intervals.*{message}"):
        effects = model.marginal_effects(PLAIN)
    with pytest.warns(parerm.StandardErrorWarning, match="no intervals"):
        means = model.average_prediction(PLAIN, at={"g": ["a", "c"]})
    a, c = (model.predict(PLAIN.assign(g=level)).mean() for level in "ac")
    low, high = (model.predict(PLAIN.assign(x=PLAIN.x + h)).mean() for h in (-1e-5, 1e-5))
    np.testing.assert_allclose(means.estimate, [a, c])
    np.testing.assert_allclose(effects.estimate[["g[c]", "x"]], [c - a, (high - low) / 2e-5])
    for table in (effects, means):
        assert table.drop(columns="estimate").isna().all(axis=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": "xx"}, 'no column "xx".*Did you mean "x"'),
        ({"columns": []}, "no effect to give"),
        ({"by": ["gg", "k"]}, 'no column "gg"'),
        ({"by": "u"}, "over 100 groups"),
        ({"level": 95}, "level must lie"),
        ({"sample_weight": np.zeros(len(ROWS))}, "no complete rows"),
        ({"columns": "k"}, "no finite derivative"),
        ({"at": {"g": "z"}}, "its levels are"),
        ({"at": {"x": np.nan}}, "a finite number is needed"),
        ({"at": {"x": []}}, "no value for column"),
        ({"at": {"x": -1}}, 'with "x" set to "-1"'),
        ({"at": {"flag": 2}}, "True and False"),
        ({"at": {"w": 2}}, 'no column "w"'),
        ({"at": {"k": 1e12}}, "overflows"),
    ],
)
def test_bad_arguments_are_named(arguments, message, monkeypatch):
    monkeypatch.setattr(grouped, "MOST_GROUPS", 100)
    rows = ROWS.assign(count=ROWS["count"] * ROWS.k)
    model = GLM("poisson", formula="count ~ log(x) + g + flag + sqrt(k - 1)").fit(rows)
    method = model.average_prediction if "at" in arguments else model.marginal_effects
    with pytest.raises(ValueError, match=message):
        method(rows, **({} if "at" in arguments else {"columns": "x"}) | arguments)


@pytest.mark.parametrize("cells", [1, 2**19])
def test_many_columns_of_a_multinomial_model_share_their_sums(cells, monkeypatch):
    monkeypatch.setattr(margins, "_GRADIENT_CELLS", cells)
    columns = ["x", "u", "k", "years", "amount"]
    model = GLM("multinomial").fit(ROWS[[*columns, "g", "w", "pick"]], "pick", "w")
    alone = pd.concat([model.marginal_effects(ROWS, name, by="flag") for name in columns])
    # The sums of three averages fit, and those of five would not.
    layout = effect_sums.SumLayout(model.coef_.shape[1] + 1, *[len(model.classes_)] * 2, 3, 0)
    monkeypatch.setattr(grouped, "MOST_SUMS", 2 * layout.width)
    together = model.marginal_effects(ROWS, columns, by="flag")
    np.testing.assert_allclose(together.loc[alone.index, COLUMNS], alone[COLUMNS], rtol=1e-9)


@pytest.mark.parametrize("formula", [None, "count ~ x + g"])
@pytest.mark.parametrize("role", ["offset", "exposure"])
def test_the_offsets_own_column_has_an_effect_if_it_is_named(formula, role):
    rows = ROWS[["x", "g", "years", "count"]]
    model = GLM("poisson", formula=formula).fit(
        rows, None if formula else "count", **{role: "years"}
    )
    assert "years" not in model.marginal_effects(rows).index
    rate = 1.0 if role == "offset" else 1.0 / rows.years
    expected = by_differences(model, lambda: np.mean(rate * model.predict(rows)))
    found = model.marginal_effects(rows, ["x", "years"]).loc["years", COLUMNS]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_several_groupings_may_be_given_as_values():
    model = GLM("binomial", formula="y ~ x * g").fit(ROWS)
    expected = ROWS.assign(p=model.predict(ROWS)).groupby(["g", "k"]).p.mean()
    both, lazy = ROWS[["g", "k"]], dd.from_pandas(ROWS, 4)
    for X, by in [
        (ROWS, [ROWS.g, ROWS.k]),
        (ROWS, ["g", ROWS.k.to_numpy()]),
        (ROWS, both),
        (ROWS, both.columns),
        (ROWS, pl.from_pandas(both)),
        (lazy, [lazy.g, lazy.k]),
        (lazy, lazy[["g", "k"]]),
    ]:
        found = model.average_prediction(X, by=by).estimate
        assert found.to_dict() == pytest.approx(expected.to_dict())
        found = model.calibration(X, by=by).table.predicted
        assert found.to_dict() == pytest.approx(expected.to_dict())


def test_at_takes_numpys_dates_and_scalars_and_each_column_once():
    rows = ROWS.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS.k, "D"))
    model = GLM("binomial", formula="y ~ C(day) * x").fit(rows)
    found = model.average_prediction(rows, at={"day": np.unique(rows.day), "x": np.array(2.0)})
    expected = [model.predict(rows.assign(day=d, x=2.0)).mean() for d in sorted(set(rows.day))]
    np.testing.assert_allclose(found.estimate, expected)
    X = ROWS[["x"]].to_numpy()
    with pytest.raises(ValueError, match='"x0" twice'):
        GLM().fit(X, ROWS.u).average_prediction(X, at={0: 1, "x0": 2})


@pytest.mark.parametrize(("role", "given"), [("offset", "exposure"), ("exposure", "offset")])
def test_the_fits_column_in_the_other_role_draws_a_warning(role, given):
    model = GLM("poisson", formula="count ~ x").fit(ROWS, **{role: "years"})
    for method in (model.predict, model.average_prediction):
        with pytest.warns(parerm.PredictionWarning, match=f"was the fit's {role}"):
            method(ROWS, **{given: "years"})
