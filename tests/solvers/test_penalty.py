"""The solvers know a penalty only by its methods, so bounds work in them as the lasso does."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from parerm import GLM
from parerm._fitting import solving
from parerm._penalty import Penalty
from parerm._solvers.route import Route, Steps

LOW, HIGH = -0.1, 0.5


@dataclass(frozen=True)
class Box(Penalty):
    is_smooth = False

    low: np.ndarray
    high: np.ndarray

    def prox(self, theta, step_sizes):
        return theta.clip(self.low, self.high)

    def subgradient(self, theta, smooth_gradient):
        inward = np.where(theta <= self.low, smooth_gradient.clip(max=0), smooth_gradient)
        return np.where(theta >= self.high, inward.clip(min=0), inward)

    def at_kink(self, theta):
        return (theta <= self.low) | (theta >= self.high)

    def face(self, theta, subgradient):
        return self.low, self.high

    @property
    def jumps(self):
        return np.full(len(self.low), np.inf)


@pytest.mark.parametrize("way", ["proximal", "wide", "admm", "absorbed"])
def test_bounds_as_a_penalty(way, monkeypatch):
    def box(alpha, l1_ratio, factors, n_outputs):
        is_bound = factors > 0
        return Box(
            0.0 * factors, np.where(is_bound, LOW, -np.inf), np.where(is_bound, HIGH, np.inf)
        )

    monkeypatch.setattr(Penalty, "of", box)
    if way == "wide":
        monkeypatch.setattr(solving, "choose_route", lambda *_: Route(steps=Steps.NEWTON_CG))
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(600, 6)) + rng.normal(size=(600, 1)), columns=list("abcdef"))
    y = X @ [1.0, 0.3, -0.4, 0.0, 0.6, -0.05] + rng.normal(size=600)
    groups = np.arange(600) % (10 if way == "absorbed" else 1)
    bounds = np.array([[LOW, HIGH]] * 6 + [[-np.inf, np.inf]] * (groups.max() + 1)).T
    columns = np.hstack([X, np.eye(groups.max() + 1)[groups]])
    expected = optimize.lsq_linear(columns, y, bounds, "bvls").x[:6]
    # An L1 penalty in the settings turns the covariance off.
    model = GLM(alpha=1.0, l1_ratio=1.0, tol=1e-7, max_iter=500)
    if way == "absorbed":
        model.set_params(absorb="group").fit(X.assign(group=groups), y)
    else:
        model.set_params(method="admm" if way == "admm" else "refine", n_shards=3).fit(X, y)
    assert {LOW, HIGH} < set(expected)
    assert_allclose(model.coef_, expected, atol=1e-7)
