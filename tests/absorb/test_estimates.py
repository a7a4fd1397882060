"""Absorbed fits against the same models with dummies, and against fixest."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, LogisticRegression, Ridge, StandardErrorWarning
from parerm._absorb import panel_sweeps
from parerm.losses import Huber, Loss, NegativeBinomial, Probit, Tweedie
from tests.absorb.panels import SLOPES, make_panel, with_dummies, with_targets

PANEL = make_panel()
FACTORS = ["worker", "firm", "year"]
pytestmark = pytest.mark.filterwarnings("ignore:With .* rows for each absorbed effect")


class PseudoHuber(Loss):
    def value(self, y, eta):
        return np.hypot(1, eta - y) - 1

    def gradient(self, y, eta):
        return (eta - y) / np.hypot(1, eta - y)

    def hessian(self, y, eta):
        return np.hypot(1, eta - y) ** -3


def fit(table, target="y", family="gaussian", factors=FACTORS, roles=None, **parameters):
    formula = f"{target} ~ x + z | {' + '.join(factors)}"
    usual = {"tol": 1e-8, "cov_type": "cluster" if "clusters" in (roles or {}) else "HC0"}
    usual["bias_correction"] = None
    return GLM(family, formula=formula, **usual | parameters).fit(table, **roles or {})


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("gaussian", "y"),
        ("poisson", "count"),
        ("binomial", "event"),
        (Probit(), "event"),
        ("gamma", "size"),
        (Tweedie(1.4), "count"),
        (NegativeBinomial(0.5), "count"),
        (Huber(1.5), "y"),
        (PseudoHuber(), "y"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_every_loss_with_weights_and_an_offset(family, target):
    y = PANEL[target] == "yes" if target == "event" else PANEL[target]
    expected = with_dummies(PANEL, y, FACTORS, family, PANEL.w, PANEL["shift"])
    roles = {"sample_weight": "w", "offset": "shift"}
    model = fit(PANEL.sample(frac=1, random_state=0), target, family, roles=roles, n_shards=3)
    expected.check(model)
    assert model.coef_table().index.tolist() == SLOPES
    assert_allclose(model.predict(PANEL), model._fitted.loss.mean(expected.eta), atol=1e-6)


@pytest.mark.parametrize(("family", "target"), [("poisson", "count"), ("gamma", "size")])
def test_statistics_are_those_of_the_dummies(family, target):
    model = fit(PANEL, target, family, roles={"offset": "shift"}, cov_type="model")
    formula = f"{target} ~ x + z + C(worker) + firm + C(year)"
    plain = GLM(family, formula=formula, cov_type="model").fit(PANEL, offset="shift")
    for name in ("deviance", "null_deviance", "log_likelihood", "aic", "dispersion"):
        assert getattr(model.report_, name) == pytest.approx(getattr(plain.report_, name), 1e-7)
    factor = np.sqrt(999 / (1000 - 77)) if family == "poisson" else 1.0
    expected = factor * plain.coef_table().std_error[SLOPES]
    assert_allclose(model.coef_table().std_error, expected, rtol=1e-6)
    assert model.score(PANEL) == pytest.approx(plain.score(PANEL), 1e-7)


# By fixest 0.14.2: mdvis ~ physlm + disea + hlthg | lpi, clustered by lpi.
FIXEST = {
    "gaussian": {
        "counts": (20184, 613, 19568),
        "coef": [0.982092406880363, 0.114663031515333, -0.125266255772733],
        "model": [0.105308937126379, 0.00499400778313755, 0.0678102669306855],
        "HC1": [0.130343887729121, 0.00641275180556011, 0.0692690957860418],
        "cluster": [0.148569740185168, 0.0105193410233579, 0.104511759108599],
    },
    "poisson": {
        "counts": (20041, 591, 19447),
        "coef": [0.244602433330626, 0.0337280992312512, -0.0302037102086598],
        "model": [0.0133020567471566, 0.000631866576108204, 0.00973745343422599],
        "HC1": [0.0342545419993967, 0.00162848051441635, 0.0245197897185008],
        "cluster": [0.0333315501035521, 0.00234679814424787, 0.0363714414387244],
    },
}


@pytest.mark.parametrize("family", FIXEST)
@pytest.mark.parametrize(("cov_type", "n_shards"), [("model", 1), ("HC1", 3), ("cluster", 16)])
def test_fixest_on_real_rows_with_singletons_and_zeros(family, cov_type, n_shards):
    rows = sm.datasets.randhie.load_pandas().data.sample(frac=1, random_state=n_shards)
    formula, expected = "mdvis ~ physlm + disea + hlthg | lpi", FIXEST[family]
    model = GLM(family, formula=formula, cov_type=cov_type, n_shards=n_shards, tol=1e-8)
    model.fit(rows, clusters="lpi" if cov_type == "cluster" else None)
    table, report, (n_rows, n_levels, df) = model.coef_table(), model.report_, expected["counts"]
    assert_allclose(table.estimate, expected["coef"], rtol=1e-7)
    assert_allclose(table.std_error, expected[cov_type], rtol=1e-7)
    assert (table.df == (n_levels - 1 if cov_type == "cluster" else df)).all()
    assert (report.n_rows, report.absorbed_levels) == (n_rows, {"lpi": n_levels})
    assert (report.n_singletons, report.n_uninformative) == (6, 20184 - n_rows)


@pytest.mark.parametrize(
    ("clusters", "spared"), [("worker", 39), ("region", 0), ("team", 39), ("year", 24)]
)
@pytest.mark.parametrize("order", ["worker", "x"])
def test_a_nested_factor_costs_clusters_no_degrees_of_freedom(clusters, spared, order):
    table = PANEL.assign(team=PANEL.worker // 2).sort_values(order)
    expected, g = with_dummies(table, table.y, FACTORS), table[clusters].nunique()
    factor = g / (g - 1) * 999 / (1000 - expected.rank + spared)
    model = fit(table, roles={"clusters": clusters}, n_shards=5)
    expected.check(model, np.sqrt(factor) * expected.errors(table[clusters]))
    assert (model.coef_table().df == g - 1).all()


def test_nesting_is_judged_across_shards():
    """Each shard alone has every worker in one half."""
    table = PANEL.assign(half=2 * PANEL.worker + (PANEL.year > 2011)).sort_values("year")
    expected = with_dummies(table, table.y, ["worker"])
    pieces = dd.concat([dd.from_pandas(rows, 1) for _, rows in table.groupby(table.half % 2)])
    model = fit(pieces, factors=["worker"], roles={"clusters": "half"})
    expected.check(model, np.sqrt(80 / 79 * 999 / (1000 - 42)) * expected.errors(table.half))


def test_two_way_clusters(anywhere):
    expected = with_dummies(PANEL, PANEL["count"], FACTORS, "poisson")
    both = PANEL.worker * 100 + PANEL.region
    variances = sum(expected.errors(PANEL[way]) ** 2 for way in ("worker", "region"))
    variances = (variances - expected.errors(both) ** 2) * 30 / 29 * 999 / (1000 - 77 + 39)
    model = fit(PANEL, "count", "poisson", roles={"clusters": ["worker", "region"]}, n_shards=3)
    expected.check(model, np.sqrt(variances))
    assert model.report_.cluster_counts == (40, 30)


@pytest.mark.parametrize(("cov_type", "power"), [("HC2", 0.5), ("HC3", 1.0)])
def test_leverages_with_one_factor(cov_type, power):
    expected = with_dummies(PANEL, PANEL["count"], ["worker"], "poisson", PANEL.w)
    expected.scores /= (1 - expected.leverages[:, None]) ** power
    roles = {"sample_weight": "w"}
    expected.check(fit(PANEL, "count", "poisson", ["worker"], roles, cov_type=cov_type, n_shards=2))


@pytest.mark.parametrize("cov_type", ["CR2", "CR3"])
@pytest.mark.parametrize("clusters", ["worker", "team"])
def test_few_clusters_with_nested_factors(cov_type, clusters):
    table = PANEL.assign(team=np.sqrt(3 * PANEL.worker).astype(int)).sort_values("x")
    roles = {"sample_weight": "w", "clusters": clusters}
    model = fit(table, "count", "poisson", ["worker"], roles, cov_type=cov_type, n_shards=3)
    plain = GLM("poisson", formula="count ~ x + z + C(worker)", cov_type=cov_type, tol=1e-8)
    with pytest.warns(StandardErrorWarning):  # of the dummies' own errors
        plain.fit(table, **roles)
    assert_allclose(model.coef_table(), plain.coef_table().loc[SLOPES], rtol=1e-6, atol=1e-12)


def test_a_ridge_spares_the_effects():
    columns = [*SLOPES, *FACTORS]
    model = Ridge(300.0, cov_type="HC0", absorb=FACTORS).fit(PANEL[columns], PANEL.y, PANEL.w)
    with_dummies(PANEL, PANEL.y, FACTORS, w=PANEL.w, alpha=300 / PANEL.w.sum()).check(model)
    model = LogisticRegression(0.02, cov_type="HC0", bias_correction=None, absorb=FACTORS).fit(
        PANEL[columns], PANEL.event
    )
    expected = with_dummies(PANEL, PANEL.event == "yes", FACTORS, "binomial", alpha=0.05)
    expected.check(model)
    assert (model.predict(PANEL) == np.where(expected.eta > 0, "yes", "no")).all()


@pytest.mark.parametrize("cov_type", ["HC1", "HC2"])
def test_frequency_weights_are_repeated_rows(cov_type):
    table = PANEL.copy()
    table.loc[:2, ["worker", "w"]] = [[97, 1], [98, 2], [99, 0]]  # only the first is a singleton
    repeated = table.loc[table.index.repeat(table.w.astype(int))]
    options = {"factors": ["worker"], "cov_type": cov_type}
    model = fit(table, roles={"sample_weight": "w"}, weight_type="frequency", **options)
    assert_allclose(model.coef_table(), fit(repeated, **options).coef_table(), rtol=1e-7)
    assert (model.report_.n_singletons, model.report_.n_rows) == (1, 998)


def test_proportions_and_an_interaction():
    table = PANEL.assign(share=np.minimum(PANEL["count"], 5) / 5, era=PANEL.year // 10)
    table["cell"] = table.firm + table.era.astype(str)
    expected = with_dummies(table, table.share, ["worker", "cell"], "binomial")
    expected.check(fit(table, "share", "binomial", ["worker", "firm^era"]))
    model = GLM("binomial", cov_type="HC0", bias_correction=None, absorb=["worker", "firm:era"])
    expected.check(model.fit(table[[*SLOPES, "worker", "firm", "era"]], table.share))
    assert model.effects_["firm:era"].index.names == ["firm", "era"]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("form", ["files", "recut files", "frame", "shuffled frame"])
def test_lazy_rows_whose_levels_lie_in_any_piece(anywhere, form, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(panel_sweeps, "_WAVE_BYTES", 1)
    monkeypatch.setattr("parerm._engine.shards._MOST_ITEM_BYTES", 1)
    extra = PANEL[:3].assign(worker=[77, 78, 78], count=[1, 0, 0])
    table = pd.concat([extra, PANEL]).sample(frac=1, random_state=0).reset_index(drop=True)
    for k, rows in table.groupby(table.index // 201):
        rows.to_parquet(tmp_path / f"{k}.parquet", index=False)
    rows = parerm.read(tmp_path) if "files" in form else dd.from_pandas(table, npartitions=5)
    options = {"recut files": {"n_shards": 2}, "shuffled frame": {"shuffle": True}}.get(form, {})
    model = fit(rows, "count", "poisson", cache=cache, tol=1e-6, **options)
    with_dummies(PANEL, PANEL["count"], FACTORS, "poisson").check(model)
    assert (model.report_.n_singletons, model.report_.n_uninformative) == (1, 2)
    assert (model.report_.data_reads == 1) == cache


@pytest.mark.parametrize("clusters", ["worker", ["worker", "region"]])
def test_least_squares_takes_three_reads(clusters):
    reads = []

    def counted(rows):
        reads.append(len(rows))
        return rows.sample(frac=1, random_state=len(reads))  # in another order each time

    rows = dd.from_pandas(PANEL, npartitions=4).map_partitions(counted, meta=PANEL[:0])
    roles = {"clusters": clusters, "offset": "shift", "sample_weight": "w"}
    model = fit(rows, roles=roles, cache=False, tol=0.01)
    assert sum(reads) == 3 * len(PANEL)
    assert model.report_.data_reads == 3
    assert_allclose(model.coef_table(), fit(PANEL, roles=roles).coef_table(), 1e-5, atol=1e-9)


def test_rows_that_change_between_reads():
    rng = np.random.default_rng(0)
    rows = dd.from_pandas(PANEL, npartitions=2).map_partitions(
        lambda rows: rows.assign(worker=rng.permutation(rows.worker)), meta=PANEL[:0]
    )
    with pytest.raises(ValueError, match="changed between two reads"):
        fit(rows, cache=False)


@pytest.mark.parametrize(
    "recode",
    [
        lambda w: w * 2**56 + 1 - 2**60,
        lambda w: (w + 2**62).astype("Int64"),
        lambda w: w.astype(np.uint64) + np.uint64(2**63 - 20),
        lambda w: (w * 6 - 120).astype(np.int8),
        lambda w: w / 4,
        lambda w: pd.Categorical(w, categories=range(99, -1, -1)),
        lambda w: pd.to_datetime(w, unit="D"),
        lambda w: w.map(lambda k: k if k % 2 else f"{k:03}"),
    ],
    ids=["sparse", "nullable", "unsigned", "narrow", "floats", "categories", "dates", "mixed"],
)
def test_labels_of_any_type(recode, tmp_path):
    table = PANEL.assign(worker=recode(PANEL.worker))
    expected, model = with_dummies(PANEL, PANEL.y, FACTORS), fit(table, n_shards=4)
    expected.check(model)
    model.save(tmp_path / "model.json")
    assert_allclose(parerm.load(tmp_path / "model.json").predict(table), expected.eta, atol=1e-7)
    assert set(model.effects_["worker"].index) == set(table.worker)


def test_a_level_is_the_same_in_any_type():
    model = fit(pl.from_pandas(PANEL))
    drifted = PANEL.assign(worker=PANEL.worker.astype(str), year=PANEL.year.astype(float))
    assert_allclose(model.predict(drifted), with_dummies(PANEL, PANEL.y, FACTORS).eta, atol=1e-7)


def test_many_rows_to_a_cell():
    rng = np.random.default_rng(0)
    table = with_targets({"a": rng.integers(9, size=50_000), "b": rng.integers(7, size=50_000)})
    model = fit(table, "count", "poisson", ["a", "b"], n_shards=2)
    with_dummies(table, table["count"], ["a", "b"], "poisson").check(model)
    assert model.report_.bytes_sent < len(table)


def test_a_warm_start_saves_steps():
    model = fit(PANEL[20:], "count", "poisson", warm_start=True)
    cold = model.n_iter_
    with_dummies(PANEL, PANEL["count"], FACTORS, "poisson").check(model.fit(PANEL))
    assert model.n_iter_ < cold
    assert model.report_.route.startswith("warm")
    far = PANEL.assign(x=PANEL.x + 300)
    with_dummies(PANEL, PANEL["count"], FACTORS, "poisson").check(model.fit(far))
