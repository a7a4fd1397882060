"""Bounds on generalisation, as small functions.

Throughout, a learner sees m = ``n_rows`` independent rows from one distribution, logarithms
are natural, and losses lie in [0, 1] unless a function says otherwise. The *gap* is the
chosen hypothesis's loss on fresh rows minus its loss on the training rows. The *excess risk* is
its loss on fresh rows minus that of the best hypothesis in the class. A learner's *capacity* is
the largest expected gap that it can have, over all distributions and all losses in [0, 1], and
not only the loss that it minimises.

An upper bound above the loss's range is true but says nothing; it is returned as it is.
"""

import math

from parerm._checks import number, whole_number

__all__ = [
    "any_minimizer_capacity",
    "finite_class_excess_risk",
    "finite_class_gap",
    "first_minimizer_capacity",
    "forced_excess_risk",
    "mutual_information_gap",
    "realizable_rows",
    "smooth_erm_capacity",
    "stability_gap",
    "vc_gap",
]


def smooth_erm_capacity(n_parameters: int, n_rows: int) -> float:
    """The capacity of empirical risk minimisation is about ``sqrt(d / 2m)`` at most.

    The objective must be smooth and strongly convex. The bound is asymptotic, and holds only
    where the estimate is near normal, which ``parerm.coverage`` checks.

    Parameters
    ----------
    n_parameters, n_rows : int
        d, which counts the intercept, and m.

    Examples
    --------
    >>> round(smooth_erm_capacity(20, 2000), 3)
    0.071
    """
    return math.sqrt(whole_number("n_parameters", n_parameters, 1) / (2 * _rows(n_rows)))


def finite_class_gap(n_hypotheses: int, n_rows: int) -> float:
    """The expected gap is at most ``sqrt(ln N / 2m)``.

    This holds for any learner that picks from N hypotheses fixed before the rows are seen.

    Parameters
    ----------
    n_hypotheses, n_rows : int
        N and m.

    Examples
    --------
    >>> round(finite_class_gap(1000, 500), 3)
    0.083
    """
    return math.sqrt(_log_size(n_hypotheses) / (2 * _rows(n_rows)))


def first_minimizer_capacity(vc_dimension: int, n_rows: int) -> float:
    """The capacity is at most ``3 / sqrt(m) + sqrt((1 + d ln(2em / d)) / m)``.

    This holds for the learner that returns the first minimiser of the 0-1 training loss, in a
    well-ordering of the class that is fixed before the rows are seen. A minimiser that breaks
    ties in another way can hide the rows in its choice, and has no such bound.

    Parameters
    ----------
    vc_dimension, n_rows : int
        d and m, with d <= m.

    Examples
    --------
    >>> round(first_minimizer_capacity(10, 10_000), 3)
    0.123
    """
    d, m = _dimension_and_rows(vc_dimension, n_rows)
    return 3 / math.sqrt(m) + math.sqrt((1 + d * math.log(2 * math.e * m / d)) / m)


def any_minimizer_capacity(vc_dimension: int, n_rows: int) -> float:
    """The capacity is at *least* ``(1 - 1/d)**m / 2``.

    This lower bound holds for every learner that minimises the 0-1 training loss over a class
    of VC dimension d, however it breaks ties.

    Parameters
    ----------
    vc_dimension, n_rows : int
        d and m.

    Examples
    --------
    >>> round(any_minimizer_capacity(100, 100), 3)
    0.183
    """
    d, m = whole_number("vc_dimension", vc_dimension, 1), _rows(n_rows)
    return 0.0 if d == 1 else math.exp(m * math.log1p(-1 / d)) / 2


def mutual_information_gap(information: float, n_rows: int, *, sigma: float = 0.5) -> float:
    """The expected gap is at most ``sqrt(2 sigma**2 I / m)`` in size (Xu and Raginsky).

    The loss of every fixed hypothesis on a random row must be sigma-sub-Gaussian.

    Parameters
    ----------
    information : float
        I, the mutual information between all the training rows and the hypothesis, in nats.
    n_rows : int
        m.
    sigma : float, default=0.5
        A loss in [a, b] has ``sigma = (b - a) / 2``.

    Examples
    --------
    >>> mutual_information_gap(2.0, 100)
    0.1
    """
    spread = number("sigma", sigma)
    return spread * math.sqrt(2 * number("information", information) / _rows(n_rows))


def stability_gap(alpha: float, n_rows: int, *, lipschitz: float) -> float:
    """The expected gap is at most ``2 L**2 / (alpha m)``.

    This holds for the exact minimiser of a mean loss plus ``alpha |coef|**2 / 2``, if each
    row's loss is convex and L-Lipschitz in the coefficients. The loss need not be bounded. Every
    coefficient must be penalised, so there is no free intercept (``fit_intercept=False``).

    Parameters
    ----------
    alpha : float
        The penalty on the scale of the mean loss, as ``GLM`` takes it.
    n_rows : int
        m.
    lipschitz : float
        L. For the logistic loss, the largest norm that a row can have.

    Examples
    --------
    >>> stability_gap(0.1, 1000, lipschitz=2.0)
    0.08
    """
    strength = number("alpha", alpha, above=0.0)
    return 2 * number("lipschitz", lipschitz) ** 2 / (strength * _rows(n_rows))


def finite_class_excess_risk(
    n_hypotheses: int, n_rows: int, *, delta: float = 0.05, loss_bound: float = 1.0
) -> float:
    """The excess risk is at most ``B sqrt(2 ln(2N / delta) / m)``, with probability 1 - delta.

    This holds for a minimiser of the training loss among N hypotheses fixed in advance.

    Parameters
    ----------
    n_hypotheses, n_rows : int
        N and m.
    delta : float, default=0.05
    loss_bound : float, default=1.0
        B: every loss lies in [0, B].

    Examples
    --------
    >>> round(finite_class_excess_risk(1000, 500), 3)
    0.206
    """
    log_ratio = _log_size(n_hypotheses) + math.log(2) - math.log(_fraction("delta", delta))
    return number("loss_bound", loss_bound, above=0.0) * math.sqrt(2 * log_ratio / _rows(n_rows))


def realizable_rows(n_hypotheses: int, *, epsilon: float, delta: float = 0.05) -> int:
    """``ceil(ln(N / delta) / epsilon)`` rows are enough in the realisable case.

    One of N hypotheses fixed in advance must never err. With probability 1 - delta, every
    hypothesis that makes no error on that many rows then errs on at most epsilon of fresh ones.

    Parameters
    ----------
    n_hypotheses : int
        N.
    epsilon : float
    delta : float, default=0.05

    Examples
    --------
    >>> realizable_rows(1000, epsilon=0.01)
    991
    """
    log_ratio = _log_size(n_hypotheses) - math.log(_fraction("delta", delta))
    return math.ceil(log_ratio / _fraction("epsilon", epsilon))


def vc_gap(vc_dimension: int, n_rows: int, *, delta: float = 0.05) -> float:
    """The gap is at most ``sqrt(2d ln(em / d) / m) + sqrt(ln(1 / delta) / 2m)``.

    With probability 1 - delta this holds for the 0-1 loss of all hypotheses of a class of VC
    dimension d at once, and so for any learner.

    Parameters
    ----------
    vc_dimension, n_rows : int
        d and m, with d <= m.
    delta : float, default=0.05

    Examples
    --------
    >>> round(vc_gap(10, 10_000), 3)
    0.138
    """
    d, m = _dimension_and_rows(vc_dimension, n_rows)
    confidence_term = math.sqrt(-math.log(_fraction("delta", delta)) / (2 * m))
    return math.sqrt(2 * d * math.log(math.e * m / d) / m) + confidence_term


def forced_excess_risk(vc_dimension: int, n_rows: int) -> float:
    """Some distribution forces an excess risk of at *least* ``sqrt(d / 320m)``.

    This lower bound is for the 0-1 loss and a class of VC dimension d. For every learner there
    is a distribution on which it is reached with probability 1/64 or more.

    Parameters
    ----------
    vc_dimension, n_rows : int
        d and m, with 1 < d <= 320 m: no excess risk is above 1.

    Examples
    --------
    >>> forced_excess_risk(32, 1000)
    0.01
    """
    d, m = whole_number("vc_dimension", vc_dimension, 2), _rows(n_rows)
    if d > 320 * m:
        raise ValueError(f"This bound needs vc_dimension <= 320 n_rows, but {d} > {320 * m}.")
    return math.sqrt(d / (320 * m))


def _rows(n_rows: int) -> int:
    return whole_number("n_rows", n_rows, 1)


def _log_size(n_hypotheses: int) -> float:
    # Taken before any division, since a class may be too large for a float.
    return math.log(whole_number("n_hypotheses", n_hypotheses, 1))


def _dimension_and_rows(vc_dimension: int, n_rows: int) -> tuple[int, int]:
    d, m = whole_number("vc_dimension", vc_dimension, 1), _rows(n_rows)
    if d > m:
        raise ValueError(f"This bound needs vc_dimension <= n_rows, but {d} > {m}.")
    return d, m


def _fraction(name: str, value: float) -> float:
    if number(name, value, above=0.0) >= 1:
        raise ValueError(f"{name} must lie between 0 and 1, as 0.05 does, but it is {value}.")
    return float(value)
