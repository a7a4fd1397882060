"""Every route on every kind of problem that it applies to, against an independent solver."""

from dataclasses import replace

import pytest

from parerm._fitting import solving
from parerm._solvers import average
from parerm._solvers.route import Route, Steps
from tests.hard_cases import Case, judge

SMOOTH_ROUTES = {
    "Newton": Route(steps=Steps.NEWTON),
    "polished Newton": Route(steps=Steps.NEWTON, polish=True),
    "Newton from a pilot": Route(steps=Steps.NEWTON, sample_size=2000),
    "quasi-Newton": Route(steps=Steps.QUASI_NEWTON, sample_size=2000),
    "corrected Newton": Route(steps=Steps.CORRECTED, sample_size=2000),
}
ROUTES = SMOOTH_ROUTES | {
    "proximal": Route(steps=Steps.PROXIMAL),
    "proximal from a pilot": Route(steps=Steps.PROXIMAL, sample_size=2000),
    "Newton-CG": Route(steps=Steps.NEWTON_CG),
}
PROBLEMS = {
    "least squares": Case(family="gaussian", flaw="nearly equal columns"),
    "logistic": Case(family="binomial", flaw="rare levels"),
    "ridge": Case(family="poisson", flaw="rare levels", alpha=1e-3, weight_spread=1.0),
    "outlier": Case(family="gamma", flaw="outlier in X"),
    "huber": Case(family="huber", flaw="outlier in y"),
    "multinomial": Case(family="multinomial", alpha=1e-3),
    "lasso": Case(family="binomial", alpha=1e-2, l1_ratio=1.0),
    "elastic net": Case(family="tweedie", flaw="rare levels", alpha=1e-2, l1_ratio=0.5),
}
TABLE = [
    (problem, route)
    for problem, case in PROBLEMS.items()
    for route in ROUTES
    if not (case.l1_ratio and route in SMOOTH_ROUTES)
]


@pytest.mark.parametrize("method", ["refine", "admm"])
@pytest.mark.parametrize(("problem", "route"), TABLE)
def test_the_route_reaches_the_minimiser(monkeypatch, problem, route, method):
    monkeypatch.setattr(solving, "choose_route", lambda *_: ROUTES[route])
    case = replace(PROBLEMS[problem], n_rows=8000, cov_type=None, method=method, n_shards=2)
    outcome = judge(case)
    if method == "admm" and outcome.complaint.startswith("ConvergenceWarning"):
        # ADMM may be slow, and say so: with outliers, or where the metric misses a collinearity.
        is_collinear = route == "Newton-CG" or (route not in SMOOTH_ROUTES and "equal" in case.flaw)
        assert "outlier" in case.flaw or is_collinear
        return
    assert outcome.gap is not None, outcome.complaint
    assert outcome.gap <= 1
    assert ("pilot" in outcome.route) == bool(ROUTES[route].sample_size)
    assert ("ADMM" if method == "admm" else f"{ROUTES[route].steps} steps") in outcome.route


@pytest.mark.parametrize("method", ["refine", "admm", "average"])
@pytest.mark.parametrize(
    ("family", "alpha"), [("binomial", 1e-4), ("gaussian", 1e-6), ("multinomial", 1e-3)]
)
def test_the_wide_route_on_nested_factors(monkeypatch, family, alpha, method):
    for module in (solving, average):
        monkeypatch.setattr(module, "choose_route", lambda *_: ROUTES["Newton-CG"])
    case = Case(family=family, flaw="nested factors", alpha=alpha, weight_spread=1.0, n_rows=8000)
    outcome = judge(replace(case, cov_type=None, method=method, n_shards=2))
    assert outcome.gap is not None, outcome.complaint
    assert outcome.gap <= 1


@pytest.mark.parametrize(
    ("case", "route"),
    [
        (Case(), "null model start; Newton steps"),
        (Case(n_rows=120_000), "pilot start; quasi-Newton steps"),
        (Case(n_rows=120_000, family="gaussian"), "null model start; Newton steps"),
        (Case(n_rows=120_000, cache=False), "pilot start; sample-corrected Newton steps"),
        (Case(alpha=0.01, l1_ratio=1.0), "null model start; proximal quasi-Newton steps"),
        (Case(flaw="wide", n_rows=9000, alpha=1e-3), "null model start; Newton-CG steps"),
        (Case(method="average"), "local fits by L-BFGS-B; their mean"),
        (Case(method="admm"), "null model start; ADMM"),
    ],
)
def test_the_report_names_the_route(case, route):
    assert judge(case).route.startswith(f"{route}; ")
