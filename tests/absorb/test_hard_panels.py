"""Levels that are disconnected, barely connected or uninformative, and slopes that they absorb."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import splu
from sklearn.exceptions import ConvergenceWarning

from parerm import (
    GLM,
    CollinearityWarning,
    PredictionWarning,
    SeparationWarning,
    StandardErrorWarning,
)
from parerm._absorb import panel_loading
from parerm.losses import Huber
from tests.absorb.panels import SLOPES, make_panel, with_dummies, with_targets

PANEL = make_panel()
FACTORS = ["worker", "firm"]


@pytest.fixture(params=["compiled", "NumPy"])
def either_loops(request, monkeypatch):
    if request.param == "NumPy":
        monkeypatch.setenv("PARERM_BACKEND", "numpy")


def fit(table, formula="y ~ x + z", family="gaussian", clusters=None, **parameters):
    parameters.setdefault("cov_type", "HC0" if clusters is None else "cluster")
    model = GLM(family, formula=f"{formula} | worker + firm", **parameters)
    return model.fit(table, clusters=clusters)


def chain(n_firms, n_years=4):
    """Each worker moves once, to the next firm."""
    rows = np.arange(n_years * (n_firms - 1))
    worker = rows // n_years
    return with_targets({"worker": worker, "firm": worker + rows % 2})


@pytest.mark.parametrize(("target", "family"), [("y", "gaussian"), ("size", "poisson")])
def test_disconnected_groups(either_loops, target, family):
    table = PANEL.assign(firm=PANEL.firm + (PANEL.worker % 3).astype(str))
    expected = with_dummies(table, table[target], FACTORS, family)
    model = fit(table.sort_values("x"), f"{target} ~ x + z", family, cov_type="HC1", n_shards=3)
    expected.check(model, expected.errors() * np.sqrt(1000 / (1000 - expected.rank)))
    assert model.report_.connected_groups == {"worker and firm": 3}
    assert "share no rows: those of worker and firm into 3" in str(model.summary())
    assert_allclose(model.predict(table), model._fitted.loss.mean(expected.eta), atol=1e-7)
    with pytest.warns(PredictionWarning, match="2 rows, which join levels of two connected"):
        model.predict(table[:4].assign(worker=[0, 1, 2, 3]))
    # The effects are pinned down in each group, so the route to them leaves no trace.
    for name, effects in fit(table, f"{target} ~ x + z", family).effects_.items():
        assert_allclose(model.effects_[name], effects, atol=1e-7)


def test_a_factor_within_another_adds_nothing(either_loops):
    table = PANEL.assign(sector=PANEL.firm.str.len(), cohort=PANEL.worker // 8)
    model = GLM(formula="y ~ x + z | sector + worker + cohort + firm", cov_type="HC1").fit(table)
    assert_allclose(model.coef_table(), fit(table, cov_type="HC1").coef_table(), rtol=1e-7)
    assert model.report_.connected_groups == {"worker and cohort": 5, "firm and sector": 2}


@pytest.mark.parametrize(("target", "family"), [("y", "gaussian"), ("size", "poisson")])
def test_a_chain_of_firms(either_loops, target, family):
    table = chain(150, n_years=8)
    model = fit(table.sample(frac=1, random_state=0), f"{target} ~ x + z", family, n_shards=2)
    expected = with_dummies(table, table[target], FACTORS, family)
    expected.check(model)
    assert_allclose(model.predict(table), model._fitted.loss.mean(expected.eta), atol=1e-6)


@pytest.mark.parametrize("shape", ["chain", "ring", "two crowds"])
def test_the_distance_holds_for_the_effects_too(either_loops, shape):
    """Against a sparse factorisation, at the default tol, with few conjugate gradient steps."""
    rows, rng = np.arange(48_000), np.random.default_rng(0)
    firms = {
        "chain": rows // 8 + rows % 2,
        "ring": rows % 1999,
        "two crowds": rng.integers(150, size=len(rows)) + 150 * (rows > 24_000),
    }
    table = with_targets({"worker": rows // 8, "firm": firms[shape]})
    model = fit(table)
    dummies = [sparse.csr_array((np.ones(len(rows)), (rows, table[name]))) for name in FACTORS]
    design = sparse.hstack([dummies[0], dummies[1][:, 1:], table[SLOPES].to_numpy()]).tocsc()
    factor = splu((design.T @ design).tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0.0)
    fitted = design @ factor.solve(design.T @ table.y.to_numpy())
    assert np.linalg.norm(model.predict(table) - fitted) < 0.01 * np.std(table.y - fitted)
    assert model.report_.converged
    assert int(re.search(r"(\d+) conjugate", model.report_.route)[1]) < 70


def test_many_slopes_and_a_factor_among_them(either_loops):
    terms = pd.get_dummies(PANEL.region % 7, prefix="r", drop_first=True, dtype=float)
    slopes = [*SLOPES, *terms]
    expected = with_dummies(PANEL.join(terms), PANEL["count"], FACTORS, "poisson", slopes=slopes)
    expected.check(fit(PANEL, "count ~ x + z + C(region % 7) - 1", "poisson", n_shards=2))


def test_no_slopes():
    model = fit(PANEL, "count ~ 1", "poisson", clusters="worker")
    expected = with_dummies(PANEL, PANEL["count"], FACTORS, "poisson", slopes=[])
    assert_allclose(model.predict(PANEL), np.exp(expected.eta), rtol=1e-7)
    assert model.coef_table().empty
    assert "worker (40 levels)" in str(model.summary())


@pytest.mark.parametrize("n_shards", [1, 7])
def test_dropping_goes_on_until_nothing_changes(either_loops, n_shards):
    added = [  # worker, firm, count
        *[(50, "a", 1), (51, "a", 2), (51, "b", 1), (52, "b", 3), (52, "firm 0", 1)],
        *[(60, "c", 0), (60, "firm 1", 0), (61, "c", 4), (61, "firm 2", 0), (61, "firm 3", 0)],
    ]
    extra = PANEL[:10].assign(**pd.DataFrame(added, columns=[*FACTORS, "count"]))
    table = pd.concat([extra, PANEL]).sample(frac=1, random_state=0)
    model = fit(table, "count ~ x + z", "poisson", n_shards=n_shards)
    with_dummies(PANEL, PANEL["count"], FACTORS, "poisson").check(model)
    report = model.report_
    assert (report.n_rows, report.n_singletons, report.n_uninformative) == (1000, 6, 4)
    assert report.absorbed_levels == {"worker": 40, "firm": 12}
    assert "6 singletons; 4 rows of levels whose targets are all 0" in str(model.summary())


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_levels_of_one_class_and_the_bias_of_a_short_logit(positive):
    table = PANEL.assign(worker=PANEL.index // 8)
    kept = table[table.groupby("worker").event.transform("nunique") == 2]
    with pytest.warns(UserWarning, match=r"With 7\.\d rows for each absorbed effect.*biased"):
        # Sorted, so that some shards have one class only.
        model = fit(
            table.sort_values("event"),
            "event ~ x + z",
            "binomial",
            n_shards=5,
            pos_label=positive,
            bias_correction=None,
        )
    with_dummies(kept, kept.event == positive, FACTORS, "binomial").check(model)
    assert model.report_.n_uninformative == len(table) - len(kept) > 0


def test_a_logit_with_long_levels_has_no_warning():
    assert GLM("binomial", formula="event ~ x + z | firm").fit(PANEL).report_.converged


@pytest.mark.parametrize(("target", "family"), [("y", "gaussian"), ("size", "poisson")])
@pytest.mark.parametrize("is_chain", [False, True])
def test_absorbed_slopes_are_named(target, family, is_chain):
    table = chain(100, n_years=10) if is_chain else PANEL
    of_firm = np.sin(pd.factorize(table.firm)[0])
    table = table.assign(age=1e6 + table.worker / 3, both=table.worker + of_firm, zero=0.0)
    table["sum"] = table.x + 2 * table.z + of_firm
    with pytest.warns(CollinearityWarning, match='"age", "both", "sum", "zero".*absorbed factors'):
        model = fit(table, f"{target} ~ age + x + both + z + sum + zero", family, n_shards=2)
    expected = with_dummies(table, table[target], FACTORS, family)
    expected.check(model)
    assert_allclose(model.predict(table), model._fitted.loss.mean(expected.eta), atol=1e-6)
    with pytest.warns(PredictionWarning, match="of 3 rows"):
        model.predict(table[:3].assign(both=500))


@pytest.mark.parametrize(("target", "family"), [("y", "gaussian"), ("count", "poisson")])
def test_slopes_that_are_all_but_absorbed_or_collinear(target, family):
    expected = with_dummies(PANEL, PANEL[target], FACTORS, family)
    table = PANEL.assign(x=PANEL.x + 1e4 * PANEL.worker + 1e7)
    expected.check(fit(table, f"{target} ~ x + z", family, tol=1e-4), rtol=1e-5)
    table = PANEL.assign(z=PANEL.x + 1e-6 * PANEL.z)
    z = fit(table, f"{target} ~ x + z", family, tol=1e-4).coef_table().loc["z"] * 1e-6
    assert_allclose([z.estimate, z.std_error], [expected.slopes[1], expected.errors()[1]], 1e-5)


def test_a_perfect_fit():
    model = fit(PANEL.assign(y=2 * PANEL.x + PANEL.worker / 7))
    assert_allclose(model.coef_, [2, 0], atol=1e-12)
    assert model.report_.converged


def test_targets_of_very_unlike_sizes():
    scale = 10.0 ** (PANEL.worker % 6)
    table = PANEL.assign(count=PANEL["count"] * scale)
    expected = with_dummies(
        table, table["count"] / 1e6, FACTORS, "poisson", offset=np.log(scale / 1e6)
    )
    expected.check(fit(table, "count ~ x + z", "poisson", tol=1e-6))


def test_huber_with_outliers_and_short_levels():
    table = chain(60, n_years=10).assign(firm=lambda t: t.index % 5)
    table["y"] += 500.0 * (table.index % 37 == 0)
    model = fit(table, family=Huber(1.0))
    gradients = pd.Series(np.clip(model.predict(table) - table.y, -1, 1))
    sums = [gradients.groupby(table[name]).sum() for name in FACTORS] + [gradients @ table[SLOPES]]
    assert np.abs(np.concatenate(sums)).max() < 1e-6


def test_a_separated_slope():
    table = PANEL.assign(never=(PANEL["count"] == 0) & (PANEL.index % 2 == 0))
    with pytest.warns(SeparationWarning, match='1 term cannot be estimated: "never"'):
        model = fit(table, "count ~ x + never + z", "poisson")
    rest = table[~table.never]
    with_dummies(rest, rest["count"], FACTORS, "poisson").check(model)


def test_effects_that_separate_together():
    """No level has only zeros, but workers from 20 on have only zeros at the others' firms."""
    is_late = PANEL.worker >= 20
    visits = is_late & (PANEL.year == 2000)
    table = PANEL.assign(firm=PANEL.firm + (is_late & ~visits).astype(str))
    table.loc[visits, "count"] = 0
    with pytest.warns(SeparationWarning, match="absorbed factors together predict some rows"):
        model = fit(table, "count ~ x + z", "poisson")
    rest = table[~visits]
    with_dummies(rest, rest["count"], FACTORS, "poisson").check(model)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_separating_effects_are_found_at_the_default_tol(family):
    """Two markets, joined by three zeros. Uncached, the fit goes no further than tol asks."""
    rng = np.random.default_rng(0)
    levels = rng.integers(4, size=(400, 2)) + 4 * rng.integers(2, size=(400, 1))
    table = pd.DataFrame(levels, columns=["a", "b"]).assign(x=rng.normal(size=400))
    table["y"] = rng.integers(2, size=400)
    table.loc[:2, ["a", "b", "y"]] = [0, 4, 0]
    with pytest.warns(SeparationWarning, match="absorbed factors together predict some rows"):
        model = GLM(family, formula="y ~ x | a + b", cache=False).fit(table)
    assert model.report_.converged
    with pytest.warns(PredictionWarning, match="depend on separated effects"):
        model.predict(table[:1].assign(a=4, b=0))


def test_separating_effects_among_flows_of_very_different_sizes():
    rng = np.random.default_rng(1)
    levels, market = rng.integers(8, size=(2, 5000)), 8 * rng.integers(2, size=5000)
    table = pd.DataFrame({"a": levels[0] + market, "b": levels[1] + market})
    table["x"] = rng.normal(size=5000)
    table["y"] = np.exp(0.3 * table.x + 0.7 * levels[0] + rng.normal(size=5000))
    table.loc[:1, ["a", "b", "y"]] = [0, 8, 0]
    with pytest.warns(SeparationWarning, match="absorbed factors together predict some rows"):
        assert GLM("poisson", formula="y ~ x | a + b").fit(table).report_.converged


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_a_separated_slope_where_all_other_rows_are_fitted_exactly():
    table = PANEL.assign(never=PANEL.index % 7 == 0)
    table["count"] = (1 + table.worker % 3) * ~table.never
    with pytest.warns(SeparationWarning, match='1 term cannot be estimated: "never"'):
        fit(table, "count ~ never", "poisson")


@pytest.mark.filterwarnings("ignore:With .* rows for each absorbed effect")
def test_complete_separation():
    table = PANEL.assign(event=PANEL.x > PANEL.groupby("worker").x.transform("median"))
    with pytest.warns(SeparationWarning, match="Complete separation"):
        model = fit(table, "event ~ x + z", "binomial")
    assert model.coef_table().std_error.isna().all()


def test_one_treated_cluster_is_thin():
    table = PANEL.assign(treated=(PANEL.worker == 3) & (PANEL.year > 2012))
    with pytest.warns(
        StandardErrorWarning, match='1 term rest on fewer than 6 clusters.*"treated"'
    ):
        fit(table, "y ~ x + treated", clusters="worker")


def test_hc0_with_two_rows_a_level():
    with pytest.warns(StandardErrorWarning, match='HC0 errors of 2 terms.*cov_type="auto"'):
        fit(PANEL.assign(worker=PANEL.index // 2))


def test_too_few_steps():
    with pytest.warns(ConvergenceWarning, match="Raise max_iter"):
        model = fit(PANEL, "count ~ x + z", "poisson", max_iter=1)
    assert not model.report_.converged
    assert model.report_.distance > 0.01


@pytest.mark.parametrize("clusters", ["worker", "region", ["worker", "region"]], ids=str)
def test_a_shard_that_loses_all_its_rows(either_loops, clusters):
    table = pd.concat([PANEL[:500].assign(worker=100 + np.arange(500)), PANEL])
    model = fit(table, "count ~ x + z", "poisson", clusters, n_shards=3)
    expected = fit(PANEL, "count ~ x + z", "poisson", clusters)
    assert_allclose(model.coef_table(), expected.coef_table(), rtol=1e-6, atol=1e-12)
    assert model.report_.n_singletons == 500


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_chain_of_singletons_is_dropped_in_linear_work(family, monkeypatch):
    links = np.arange(4000)
    tail = pd.DataFrame({"worker": 10**6 + links // 2, "firm": 10**6 + (links + 1) // 2})
    core = pd.DataFrame(np.random.default_rng(0).integers(12, size=(600, 2)), columns=FACTORS)
    tail.loc[0, "firm"] = 0
    rows, rng = pd.concat([core, tail], ignore_index=True), np.random.default_rng(1)
    rows["x"], rows["y"] = rng.normal(size=len(rows)), 1.0 + rng.poisson(2.0, len(rows))
    faults, looked_at = panel_loading._faults, []
    monkeypatch.setattr(panel_loading, "_faults", lambda t: looked_at.append(len(t)) or faults(t))
    model = GLM(family, formula="y ~ x | worker + firm", cov_type="HC0", n_shards=3).fit(rows)
    assert sum(looked_at) < 20 * len(rows)
    assert (model.report_.n_singletons, model.report_.n_rows) == (4000, 600)
    dummies = GLM(family, formula="y ~ x + C(worker) + C(firm)").fit(rows[:600])
    assert_allclose(model.coef_[0], dummies.coef_[0], rtol=1e-7)
