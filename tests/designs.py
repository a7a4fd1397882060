"""Seeded designs in which ordinary intervals and tests go wrong, each with its true value.

``benchmarks.default_coverage`` runs them all, and the tests run some with few replicates.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import parerm
from parerm.losses import NegativeBinomial, Tweedie


@dataclass
class Case:
    """One data set. ``term`` is a row of the table, or for a joint test a list of them."""

    columns: dict
    formula: str
    truth: float = 0.0
    term: object = "x"
    family: object = "gaussian"
    roles: dict = field(default_factory=dict)
    estimator: object = None
    at: dict | None = None  # for an average prediction, in place of a term

    @property
    def table(self):
        return pd.DataFrame(self.columns)

    def fit(self):
        model = self.estimator or parerm.GLM(self.family)
        return model.set_params(formula=self.formula).fit(self.table, **self.roles)

    def answer(self):
        """The interval's ends, or a joint test's p-value twice. NaN if there is none."""
        with warnings.catch_warnings(action="ignore"):
            model = self.fit()
            try:
                if isinstance(self.term, list):
                    return (model.wald_test(self.term).p_value,) * 2
            except ValueError:
                return np.nan, np.nan
            if self.at is not None:
                row = model.average_prediction(self.table, at=self.at).iloc[0]
            else:
                row = model.coef_table().loc[self.term]
        return row.ci_lower, row.ci_upper


def columns(rng, n, count):
    """x, z1, z2 and so on, and their part of a formula."""
    names = ["x", *(f"z{j}" for j in range(1, count))]
    return dict(zip(names, rng.normal(size=(count, n)), strict=True)), " + ".join(names)


def small(rng, n, count=4, family="gaussian"):
    table, terms = columns(rng, n, count)
    eta = 0.5 * table["x"]
    draw = {
        "gaussian": lambda: eta + rng.normal(size=n),
        "binomial": lambda: 1 * (rng.random(n) < expit(eta)),
        "poisson": lambda: rng.poisson(np.exp(1 + eta)),
        "gamma": lambda: rng.gamma(2, np.exp(eta) / 2),
    }
    return Case({**table, "y": draw[family]()}, f"y ~ {terms}", 0.5, family=family)


def other_link(rng, link):
    (table, terms), n = columns(rng, 100, 3), 100
    eta = 0.5 * table["x"] - 0.3
    y = 1 * (rng.random(n) < (ndtr(eta) if link == "probit" else -np.expm1(-np.exp(eta))))
    estimator = parerm.GLM("binomial", link=link)
    return Case({**table, "y": y}, f"y ~ {terms}", 0.5, family=link, estimator=estimator)


def overdispersed(rng, family):
    table, terms = columns(rng, 60, 3)
    y = rng.negative_binomial(2, 2 / (2 + np.exp(1 + 0.5 * table["x"])))
    return Case({**table, "y": y}, f"y ~ {terms}", 0.5, family=family)


def claims(rng):
    table, terms = columns(rng, 100, 3)
    y = rng.gamma(2 * rng.poisson(np.exp(0.5 * table["x"])), 0.5)
    return Case({**table, "y": y}, f"y ~ {terms}", 0.5, family=Tweedie(power=1.5))


def classes(rng):
    table, terms = columns(rng, 90, 3)
    y = (np.outer(table["x"], [0, 0.5, -0.5]) + rng.gumbel(size=(90, 3))).argmax(axis=1)
    return Case({**table, "y": y}, f"y ~ {terms}", 0.5, (1, "x"), "multinomial")


def trials(rng):
    x, n = rng.normal(size=15), np.ceil(rng.lognormal(4, 0.7, 15))
    table = {"x": x, "n": n, "y": rng.binomial(n.astype(int), expit(0.5 * x)) / n}
    return Case(table, "y ~ x", 0.5, family="binomial", roles={"sample_weight": "n"})


def rare(rng, count, family="gaussian", spread=1.0):
    x = 1.0 * (np.arange(300) < count)
    y = (
        rng.normal(size=300) * (1 + (spread - 1) * x)
        if family == "gaussian"
        else rng.poisson(3, 300)
    )
    return Case({"x": x, "z": rng.normal(size=300), "y": y}, "y ~ x + z", family=family)


def rare_baseline(rng):
    level = np.repeat(list("abcde"), [4, 50, 50, 50, 46])
    return Case({"g": level, "y": rng.normal(size=200)}, "y ~ g", term="g[b]")


def skewed(rng):
    x = rng.lognormal(size=300)
    return Case({"x": x, "y": x * rng.normal(size=300)}, "y ~ x")


def cells(rng):
    """Counts in a table of three factors, whose exposures run from a few to thousands."""
    a, b, c = np.indices((4, 4, 4)).reshape(3, -1)
    exposure = np.ceil(np.exp(4.5 - 0.6 * a + 0.3 * np.array([0, 3, 2, 0])[b] + 0.7 * c - 0.5))
    table = {"a": a.astype(str), "b": b.astype(str), "c": c.astype(str), "n": exposure}
    table["y"] = rng.poisson(0.13 * exposure)
    return Case(table, "y ~ a + b + c", 0.0, "a[1]", "poisson", {"exposure": "n"})


def weighted(rng, family="gaussian"):
    case = small(rng, 200, 2, family)
    case.columns["w"], case.roles = rng.lognormal(size=200), {"sample_weight": "w"}
    return case


def outliers(rng, scale):
    x, is_far = rng.normal(size=500), rng.random(500) < 0.1
    y = scale * (x + rng.normal(size=500) * np.where(is_far, 10, 1))
    return Case({"x": x, "y": y}, "y ~ x", scale, family="huber")


def rare_event(rng):
    x = rng.normal(size=300)
    table = {"x": x, "y": 1 * (rng.random(300) < expit(x - 2.5))}
    return Case(table, "y ~ x", expit(-4.5), family="binomial", at={"x": -2})


def shrunk(rng, term):
    z, x = 0.1 * rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 500).T
    table = {"x": x, "z": z, "y": 1 * (rng.random(500) < expit(10 * z))}
    truth, estimator = 10.0 * (term == "z"), parerm.LogisticRegression()
    return Case(table, "y ~ x + z", truth, term, "binomial", estimator=estimator)


def ridge(rng, estimator):
    table, terms = columns(rng, 200, 21)
    table["x"] = 0.8 * table["z1"] + 0.6 * table["x"]
    y = 0.3 * sum(list(table.values())[1:]) + rng.normal(size=200)
    return Case({**table, "y": y}, f"y ~ {terms}", estimator=estimator)


def treated(rng, sizes, count, family="gaussian"):
    g = np.repeat(np.arange(len(sizes)), sizes)
    shock = np.sqrt(0.2) * rng.normal(size=len(sizes))[g]
    y = {
        "gaussian": lambda: shock + np.sqrt(0.8) * rng.normal(size=len(g)),
        "binomial": lambda: 1 * (rng.random(len(g)) < expit(shock)),
        "poisson": lambda: rng.poisson(np.exp(1 + shock)),
    }[family]()
    return Case(
        {"x": 1.0 * (g < count), "g": g, "y": y}, "y ~ x", 0.0, "x", family, {"clusters": "g"}
    )


def uneven(rng, count):
    return np.ceil(rng.lognormal(2.5, 1, count)).astype(int)


def law(rng, n_states, n_treated, absorbed="state + year"):
    state, year = np.divmod(np.arange(20 * n_states), 20)
    noise = rng.normal(size=(n_states, 20))
    for k in range(1, 20):
        noise[:, k] = 0.8 * noise[:, k - 1] + 0.6 * noise[:, k]
    x = 1.0 * (state < n_treated) * (year >= rng.integers(5, 15, n_states)[state])
    table = {"state": state, "year": year, "x": x, "y": noise.ravel()}
    return Case(table, f"y ~ x | {absorbed}")


def panel(rng, n_units, n_rows, family="gaussian"):
    unit = np.repeat(np.arange(n_units), n_rows)
    effect, x = rng.normal(size=n_units)[unit], rng.normal(size=len(unit))
    y = {
        "gaussian": lambda: x + effect + rng.normal(size=len(x)),
        "binomial": lambda: 1 * (rng.random(len(x)) < expit(x + effect)),
        "probit": lambda: 1 * (rng.random(len(x)) < ndtr(x + effect)),
        "poisson": lambda: rng.poisson(np.exp(x + effect)),
    }[family]()
    estimator = parerm.GLM("binomial", link="probit") if family == "probit" else None
    table = {"unit": unit, "x": x, "y": y}
    return Case(table, "y ~ x | unit", 1.0, family=family, estimator=estimator)


def gravity(rng):
    i, j, year = (v[np.arange(2000) // 5 % 21 > 0] for v in np.indices((20, 20, 5)).reshape(3, -1))
    pair, size = 20 * i + j, rng.normal(size=20)
    x = 1.0 * (year >= rng.integers(1, 12, 400)[pair])
    eta = 3 + size[i] + size[j] + 0.5 * rng.normal(size=400)[pair] + 0.3 * x
    table = {"i": i, "j": j, "year": year, "pair": pair, "x": x}
    table["y"] = rng.gamma(4, np.exp(eta) / 4)
    return Case(table, "y ~ x | i^year + j^year + pair", 0.3, "x", "poisson", {"clusters": "pair"})


def two_way(rng, n_a, n_b, formula, shocks=0.0):
    a, b = np.divmod(np.arange(n_a * n_b), n_b)
    x, y = rng.normal(size=(2, len(a))) + shocks * (
        rng.normal(size=(2, n_a))[:, a] + rng.normal(size=(2, n_b))[:, b]
    )
    return Case({"a": a, "b": b, "x": x, "y": y}, formula, roles={"clusters": ["a", "b"]})


def null_factor(rng, sizes, family="gaussian"):
    g = np.repeat(np.arange(len(sizes)), sizes).astype(str)
    y = rng.normal(size=len(g)) if family == "gaussian" else rng.poisson(5, len(g))
    return Case({"g": g, "y": y}, "y ~ g", term=["g"], family=family)


def null_terms(rng, sizes, count):
    g = np.repeat(np.arange(len(sizes)), sizes)
    table, terms = columns(rng, len(g), count)
    table = {name: own + rng.normal(size=len(sizes))[g] for name, own in table.items()}
    y = rng.normal(size=len(sizes))[g] + rng.normal(size=len(g))
    roles = {"clusters": "g"} if max(sizes) > 1 else {}
    return Case({**table, "g": g, "y": y}, f"y ~ {terms}", term=list(table), roles=roles)


def event_study(rng):
    state, year = np.divmod(np.arange(240), 8)
    table = {f"lead{k}": 1.0 * ((state < 8) & (year == k)) for k in range(1, 5)}
    formula = f"y ~ {' + '.join(table)} | state + year"
    rest = {"state": state, "year": year, "y": rng.normal(size=240)}
    return Case(table | rest, formula, term=list(table))


def each(name, values, design):
    return {name.format(v): lambda rng, v=v: design(rng, v) for v in values}


INTERVALS = {
    **each("Least squares, 4 columns, {} rows", (25, 50, 100), small),
    "Least squares, 20 columns, 50 rows": lambda r: small(r, 50, 20),
    **each("A dummy on {} of 300 rows", (3, 7, 10), rare),
    "A dummy on 6 rows, whose noise is 3 times the others'": lambda r: rare(r, 6, spread=3),
    "A baseline of 4 rows": rare_baseline,
    "Lognormal x, noise with SD x": skewed,
    "Lognormal sampling weights, 200 rows": weighted,
    "Logit with such weights": lambda r: weighted(r, "binomial"),
    "Logit, 4 columns, 60 rows": lambda r: small(r, 60, 4, "binomial"),
    **each("Binomial, {} link, 100 rows", ("probit", "cloglog"), other_link),
    "Binomial, 15 rows of trials": trials,
    "Logit, mean at x = -2 of 1%": rare_event,
    "Multinomial, 90 rows": classes,
    "Poisson, 64 cells of uneven exposure": cells,
    "Poisson, a dummy on 5 of 300 rows": lambda r: rare(r, 5, "poisson"),
    "Poisson, over-dispersed, 60 rows": lambda r: overdispersed(r, "poisson"),
    "Negative binomial, estimated, 60 rows": lambda r: overdispersed(
        r, NegativeBinomial("estimate")
    ),
    "Gamma, 30 rows": lambda r: small(r, 30, 3, "gamma"),
    "Tweedie, 100 rows": claims,
    **each("Huber, 10% outliers, target times {:,}", (1000, 0.01), outliers),
    "`LogisticRegression()`, a null beside a strong slope": lambda r: shrunk(r, "x"),
    "`LogisticRegression()`, that strong slope": lambda r: shrunk(r, "z"),
    "`Ridge(100)`, a null beside 20 slopes": lambda r: ridge(r, parerm.Ridge(100.0)),
    "`GLMCV()`, a null beside 20 slopes": lambda r: ridge(r, parerm.GLMCV()),
    **each("Half of {} clusters treated", (6, 10, 20), lambda r, g: treated(r, [20] * g, g // 2)),
    "Logit, half of 10 clusters treated": lambda r: treated(r, [30] * 10, 5, "binomial"),
    "Half of 30 clusters of lognormal sizes": lambda r: treated(r, uneven(r, 30), 15),
    "Poisson, half of 16 such clusters": lambda r: treated(r, uneven(r, 16), 8, "poisson"),
    **each("{} of 50 clusters treated", (1, 2, 5), lambda r, k: treated(r, [20] * 50, k)),
    "State and year effects, 50 by 20, AR(1)": lambda r: law(r, 50, 25),
    "The same, years first, 4 of 12 states treated": lambda r: law(r, 12, 4, "year + state"),
    **each("200 units of {} rows", (2, 3, 5), lambda r, t: panel(r, 200, t)),
    "10 units of 4 rows": lambda r: panel(r, 10, 4),
    "Poisson, 50 units of 3 rows": lambda r: panel(r, 50, 3, "poisson"),
    **each("Logit, 500 units of {} rows", (2, 4, 8, 20), lambda r, t: panel(r, 500, t, "binomial")),
    "Probit, 200 units of 6 rows": lambda r: panel(r, 200, 6, "probit"),
    "Poisson gravity, 20 countries by 5 years": gravity,
    "10 by 10, both absorbed and clustered": lambda r: two_way(r, 10, 10, "y ~ x | a + b"),
    "40 by 8, shocks and clusters in both": lambda r: two_way(r, 40, 8, "y ~ x", 1.0),
}

TESTS = {
    "A factor of 20 levels of 10 rows": lambda r: null_factor(r, [10] * 20),
    "A factor of 8 levels of 3 to 80 rows": lambda r: null_factor(r, [3, 5, 8, 12, 20, 30, 50, 80]),
    "Poisson, 10 levels of 8 rows": lambda r: null_factor(r, [8] * 10, "poisson"),
    "10 terms on 50 rows": lambda r: null_terms(r, [1] * 50, 10),
    "10 terms on 40 clusters": lambda r: null_terms(r, [20] * 40, 10),
    "4 terms on 30 clusters of lognormal sizes": lambda r: null_terms(r, uneven(r, 30), 4),
    "4 leads, 8 of 30 states treated": event_study,
}


def cases(design, n_replicates):
    return (design(np.random.default_rng([0, k])) for k in range(n_replicates))
