"""Sites that differ in their sizes, levels and populations, and how near a model is to theirs."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import parerm

SIZES = (3000, 800, 5000, 1500, 2500)
WARDS = ("abc", "bc", "abcd", "cd", "bde")


def make_site(k, family="binomial", n_rows=None, unlike=1.0):
    rng = np.random.default_rng(k)
    n_rows = n_rows or SIZES[k % 5]
    table = pd.DataFrame(
        {
            "age": rng.normal(50 + 6 * unlike * (k % 5), 10, n_rows),
            "dose": rng.gamma(2 + unlike * (k % 5), size=n_rows),
            "ward": rng.choice(list(WARDS[k % 5] if unlike else "abc"), n_rows),
            "smokes": rng.random(n_rows) < 0.3,
        }
    )
    eta = -2 + 0.03 * table.age - 0.1 * table.dose + 0.4 * (table.ward == "c") + 0.5 * table.smokes
    eta = (eta + 0.2 * unlike * (k % 5 - 2)).to_numpy()
    if family == "multinomial":
        chances = softmax(np.outer(eta, [0, 1, -0.5]), axis=1).cumsum(axis=1)
        y = np.array(["lo", "mid", "up"])[(rng.random((n_rows, 1)) > chances[:, :2]).sum(axis=1)]
    else:
        y = {
            "binomial": lambda: (rng.random(n_rows) < expit(eta)) * 1,
            "poisson": lambda: rng.poisson(np.exp(eta)),
            "gamma": lambda: rng.gamma(3, np.exp(eta) / 3),
        }.get(family, lambda: eta + rng.normal(size=n_rows) * (0.5 + table.smokes))()
    return table.assign(y=y)


def pool(tables):
    return pd.concat(tables, ignore_index=True)


def one_round(estimator, tables, at=None, **arguments):
    """The model, without the warnings that say that another round is needed."""
    shares = [estimator.share(table, at=at, **arguments) for table in tables]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Another round is needed|The coefficients are exact")
        return parerm.combine(shares)


def rounds(estimator, tables, count, **arguments):
    model = None
    for _ in range(count):
        model = one_round(estimator, tables, model, **arguments)
    return model


def distance(model, exact):
    """In the standard errors of the exact fit, which must have the same terms."""
    ours, theirs = (m.coef_table()["estimate"].dropna() for m in (model, exact))
    assert list(ours.index) == list(theirs.index)
    errors = exact.coef_table()["std_error"][theirs.index]
    correlation = exact.covariance_.loc[theirs.index, theirs.index] / np.outer(errors, errors)
    gap = (ours - theirs) / errors
    return np.sqrt(gap @ np.linalg.pinv(correlation, hermitian=True) @ gap)


def errors(model):
    return model.coef_table()["std_error"]
