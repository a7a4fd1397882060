"""Light rows that link heavy levels are fitted as exactly as any."""

import numpy as np
import pandas as pd
import pytest

from parerm import GLM, SeparationWarning

pytestmark = pytest.mark.filterwarnings("ignore::parerm.StandardErrorWarning")


def chain(n_levels, span, pattern, family, seed=0):
    """Level i of a meets levels i and i + 1 of f, so each cell has an effect of its own."""
    rng = np.random.default_rng(seed)
    cell = np.arange(6 * n_levels) // 3
    a, f, x = cell // 2, (cell + 1) // 2, rng.normal(size=len(cell))
    powers = {
        "by level": rng.random(n_levels)[a],
        "by cell": rng.random(2 * n_levels)[cell],
        "two values": rng.integers(2, size=n_levels)[a],
    }[pattern]
    eta = 0.5 * x + rng.normal(size=n_levels)[a] + rng.normal(size=n_levels + 1)[f]
    noise = rng.normal(size=len(a)) if family == "gaussian" else rng.poisson(np.exp(0.5 * eta + 1))
    y = noise + (eta if family == "gaussian" else 1.0)
    return pd.DataFrame({"a": a, "f": f, "cell": cell, "x": x, "y": y, "w": span**powers})


def errors_off(model, rows, **given):
    """Of the fitted values, in residual SDs, from the cells' closed form at the model's slope."""
    slope, fitted = model.coef_[0], model.predict(rows, **given)

    def by_cell(values):
        return np.bincount(rows["cell"], rows["w"] * values)[rows["cell"]]

    if model.family == "gaussian":
        return np.abs(fitted - slope * rows.x - by_cell(rows.y - slope * rows.x) / by_cell(1.0))
    shape = np.exp(slope * rows.x) * (rows["e"] if given else 1.0)
    means = shape * by_cell(rows.y) / by_cell(shape)
    return np.abs(fitted - means) / np.sqrt(means)


@pytest.mark.parametrize("n_levels", [10, 300, 30_000])
@pytest.mark.parametrize("pattern", ["by level", "by cell", "two values"])
@pytest.mark.parametrize(("family", "span"), [("gaussian", 1e12), ("poisson", 1e6)])
def test_a_chain_of_levels(family, span, pattern, n_levels):
    rows = chain(n_levels, span, pattern, family)
    model = GLM(family, formula="y ~ x | a + f", cov_type="HC0").fit(rows, sample_weight="w")
    assert model.report_.converged
    assert errors_off(model, rows).max() <= 0.01


@pytest.mark.parametrize(
    "options",
    [{"n_shards": 5, "shuffle": True}, {"weight_type": "frequency"}, {"cov_type": "auto"}],
)
@pytest.mark.parametrize("factors", ["a + f", "a + f + parity"])
@pytest.mark.parametrize("span", [1e4, 1e15])
def test_other_ways_to_fit_it(span, factors, options):
    rows = chain(2000, span, "by cell", "gaussian").eval("parity = cell % 2")
    model = GLM(formula=f"y ~ x | {factors}", **{"cov_type": "HC0"} | options)
    rows["w"] = rows["w"].round()
    assert errors_off(model.fit(rows, sample_weight="w"), rows).max() <= 0.01


def test_exposures_that_span_as_much():
    rows = chain(5000, 1e10, "by level", "poisson").eval("e = w").assign(w=1.0)
    rows["y"] = 1.0 + np.random.default_rng(1).poisson(rows["e"] * np.exp(0.5 * rows.x))
    model = GLM("poisson", formula="y ~ x | a + f", cov_type="HC0").fit(rows, exposure="e")
    assert errors_off(model, rows, exposure="e").max() <= 0.01


def test_only_a_cell_of_zeros_is_separated():
    rows = chain(300, 1e8, "by level", "poisson")
    rows.loc[rows["cell"] == 301, "y"] = 0.0
    model = GLM("poisson", formula="y ~ x | a + f", cov_type="HC0")
    with pytest.warns(SeparationWarning):
        model.fit(rows, sample_weight="w")
    assert errors_off(model, rows[rows["cell"] != 301]).max() <= 0.01


def test_a_light_row_among_heavy_ones_costs_nothing():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(200, size=(60_000, 2)), columns=["a", "f"])
    rows["x"], rows["y"], rows["w"] = *rng.normal(size=(2, 60_000)), rng.uniform(1, 2, 60_000)
    model = GLM(formula="y ~ x | a + f")
    rounds = model.fit(rows, sample_weight="w").report_.rounds
    rows.loc[0, "w"] = 1e-200
    assert model.fit(rows, sample_weight="w").report_.rounds == rounds
