import doctest
import inspect
import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import special, stats

from parerm import GLM, bounds

# Worked from the formulas in decimal arithmetic.
WORKED = [
    (bounds.smooth_erm_capacity, (20, 2000), {}, 0.070710678119),
    (bounds.finite_class_gap, (1000, 500), {}, 0.083112906813),
    (bounds.finite_class_gap, (1, 500), {}, 0.0),
    (bounds.finite_class_gap, (2**5000, 10**6), {}, 0.041627730558),
    (bounds.first_minimizer_capacity, (10, 10_000), {}, 0.12327862810),
    (bounds.any_minimizer_capacity, (4, 3), {}, 27 / 128),
    (bounds.any_minimizer_capacity, (1, 3), {}, 0.0),
    (bounds.mutual_information_gap, (2.0, 100), {"sigma": 3.0}, 0.6),
    (bounds.stability_gap, (0.5, 100), {"lipschitz": 3.0}, 0.36),
    (bounds.finite_class_excess_risk, (50, 800), {"delta": 0.01, "loss_bound": 3.0}, 0.45522813882),
    (bounds.realizable_rows, (3**10,), {"epsilon": 0.1, "delta": 0.02}, 149),
    (bounds.vc_gap, (3, 2000), {"delta": 0.1}, 0.17401552952),
    (bounds.forced_excess_risk, (8, 10), {}, 0.05),
]


@pytest.mark.parametrize(("bound", "arguments", "keywords", "expected"), WORKED)
def test_worked_values(bound, arguments, keywords, expected):
    assert bound(*arguments, **keywords) == pytest.approx(expected, rel=1e-9)


def test_every_bound_has_a_worked_value_and_an_example_that_runs():
    assert {bound.__name__ for bound, *_ in WORKED} == set(bounds.__all__)
    assert doctest.testmod(bounds) == (0, len(bounds.__all__))


@pytest.mark.parametrize(("bound", "arguments", "keywords", "_"), WORKED)
def test_each_bad_argument_is_named(bound, arguments, keywords, _):
    good = inspect.signature(bound).bind(*arguments, **keywords).arguments
    for name in good:
        with pytest.raises(ValueError, match=name):
            bound(**{**good, name: -1})
        with pytest.raises(TypeError, match=name):
            bound(**{**good, name: "1"})
        with pytest.raises((TypeError, ValueError), match=name):
            bound(**{**good, name: np.nan})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.vc_gap(11, 10), "vc_dimension <= n_rows"),
        (lambda: bounds.first_minimizer_capacity(11, 10), "vc_dimension <= n_rows"),
        (lambda: bounds.forced_excess_risk(1, 10), "at least 2"),
        (lambda: bounds.forced_excess_risk(400, 1), "320 n_rows"),
        (lambda: bounds.vc_gap(1, 10, delta=1.0), "between 0 and 1"),
        (lambda: bounds.stability_gap(0.0, 10, lipschitz=1.0), "above 0"),
    ],
)
def test_conditions_are_enforced(call, message):
    with pytest.raises(ValueError, match=message):
        call()


# Each simulated learner is a hard case for its bound, and must come within a stated factor of it.


def test_picking_the_luckiest_of_many_coins():
    n_coins, m = 200, 100
    training = np.random.default_rng(0).binomial(m, 0.5, (4000, n_coins)) / m
    gap, bound = 0.5 - training.min(axis=1).mean(), bounds.finite_class_gap(n_coins, m)
    assert 0.8 * bound < gap < bound


def test_a_noisy_choice_leaks_less_and_overfits_less():
    n_coins, m = 50, 100
    training = np.random.default_rng(0).binomial(m, 0.5, (4000, n_coins)) / m
    chances = special.softmax(-10 * training, axis=1)
    # By symmetry the choice is uniform before the rows are seen.
    information = np.log(n_coins) - stats.entropy(chances, axis=1).mean()
    gap = 0.5 - (chances * training).sum(axis=1).mean()
    bound = bounds.mutual_information_gap(information, m)
    assert 0.9 * bound < gap < bound < 0.25 * bounds.finite_class_gap(n_coins, m)


def test_excess_risk_among_decoys():
    n_coins, m, scale = 200, 100, 3.0
    bound = bounds.finite_class_excess_risk(n_coins, m, delta=0.05, loss_bound=scale)

    def share_misled(excess):
        risks = np.r_[0.4, np.full(n_coins - 1, 0.4 + excess / scale)]
        training = np.random.default_rng(0).binomial(m, risks, (1000, n_coins))
        return np.mean(training.argmin(axis=1) != 0)

    assert share_misled(bound) <= 0.05 < share_misled(bound / 2)


def test_rows_that_expose_every_bad_hypothesis():
    n_bad, epsilon = 100, 0.05
    m = bounds.realizable_rows(n_bad + 1, epsilon=epsilon, delta=0.1)
    first_errors = np.random.default_rng(0).geometric(epsilon, (4000, n_bad))
    survives = first_errors.max(axis=1)
    assert np.mean(survives > m) <= 0.1 < np.mean(survives > 0.9 * m)


def first_best_thresholds(m, n_runs):
    """Learn ``x > t`` from labels that are pure noise. The training losses, of a risk of 1/2."""
    labels = np.random.default_rng(0).integers(0, 2, (n_runs, m))  # in the order of x
    changes = np.cumsum(2 * labels - 1, axis=1)
    return ((labels == 0).sum(axis=1) + np.minimum(changes.min(axis=1), 0)) / m


def test_thresholds_on_noise():
    gaps = 0.5 - first_best_thresholds(400, 2000)
    bound = bounds.vc_gap(1, 400, delta=0.05)
    assert 0.2 * bound < np.quantile(gaps, 0.95) < bound


def capacity_of_memorising(d, m):
    """The exact capacity, on d equally likely points with random labels, of the first minimiser.

    It takes each point's majority label, and 0 at a tie. Given one row, only that point's label
    changes its law, so the total variation is the change in that label's chance.
    """

    def chance_of_one(n_rows, lead):
        seen = np.arange(n_rows + 1)
        wins = stats.binom.sf((seen - lead) // 2, seen, 0.5)
        return stats.binom.pmf(seen, n_rows, 1 / d) @ wins

    return np.mean([abs(chance_of_one(m - 1, lead) - chance_of_one(m, 0)) for lead in (-1, 1)])


def test_that_capacity_against_an_enumeration():
    d, m = 2, 4
    rows = list(itertools.product(range(d), (0, 1)))
    joint = Counter()
    for sample in itertools.product(rows, repeat=m):
        chosen = tuple(sample.count((x, 1)) > sample.count((x, 0)) for x in range(d))
        joint[chosen, sample[0]] += len(rows) ** -m
    table = np.array([[joint[h, row] for row in rows] for h in {h for h, _ in joint}])
    variation = np.abs(table - table.mean(axis=1, keepdims=True)).sum() / 2
    assert capacity_of_memorising(d, m) == pytest.approx(variation)


@pytest.mark.parametrize(("d", "m"), [(10, 10), (10, 1000), (100, 20_000)])
def test_memorising_lies_between_the_two_capacities(d, m):
    capacity, upper = capacity_of_memorising(d, m), bounds.first_minimizer_capacity(d, m)
    assert max(bounds.any_minimizer_capacity(d, m), 0.1 * upper) < capacity < upper


def test_ridge_logistic_regression_on_noise():
    m, alpha, rng = 40, 1.0, np.random.default_rng(0)
    gaps = []
    for _ in range(30):
        X = rng.standard_normal((m, 30))
        X /= np.linalg.norm(X, axis=1, keepdims=True)
        signs = rng.choice([-1, 1], m)
        eta = X @ GLM("binomial", alpha=alpha, fit_intercept=False).fit(X, signs).coef_
        # A fresh label is a fair coin, whose loss is at least ln 2 and grows with |eta|.
        fresh = (np.logaddexp(0, eta) + np.logaddexp(0, -eta)).mean() / 2
        gaps.append(fresh - np.logaddexp(0, -signs * eta).mean())
    bound = bounds.stability_gap(alpha, m, lipschitz=1.0)
    assert 0.1 * bound < np.mean(gaps) < bound


def test_the_mean_of_normal_rows_against_its_worst_loss():
    d, m, rng = 10, 200, np.random.default_rng(0)
    rows = rng.standard_normal((1000, 2, m, d))
    estimates = rows[:, 0].mean(axis=1)
    favoured = np.einsum("rsmd,rd->rsm", rows, estimates) > (rows**2).sum(axis=3) / (2 * m)
    training, fresh = favoured.mean(axis=(0, 2))
    bound = bounds.smooth_erm_capacity(d, m)
    assert 0.45 * bound < training - fresh < bound
