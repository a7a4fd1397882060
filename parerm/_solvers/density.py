"""The Hessian of a kinked loss's mean: the rows' Gram matrix, weighted by the density at the kink.

Powell's kernel estimates it from the rows within a window. A quantile's window widens with a
row's spread, by a log-linear model. That model also stands in where the window has few rows, so
that the estimate is steady in small samples, and still needs no model to be right in large ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from parerm._design import Basis, Dense, Design
from parerm._sandwich import Bread
from parerm._shard.columns import Columns
from parerm._shard.rows import Shard
from parerm._solvers.objective import Objective
from parerm._typing import Array
from parerm.losses._family import family_of
from parerm.losses._kinked import Kinked, WithTies

_EPS = float(np.finfo(float).eps)
# Epanechnikov's kernel needs this much more width than a flat one, for the same variance.
_WIDTH = 1.2
_FEWEST_WINDOW_ROWS = 10
# For each term, the rows of the window that the model of the spread counts as.
_PRIOR_ROWS, _PRIOR_ROWS_OF_HINGE = 8.0, 1.0
_SPREAD_STEPS, _SPREAD_ROWS = 4, 5000
# A term of that model needs a squared t above this, and is shrunk by as much.
_LEAST_EVIDENCE = 2.0
_PROBED_ROWS = 1000
# A gap counts as at most this many times its row's spread, which is at most this far from usual.
_MOST_GAP, _MOST_SPREAD = 6.0, 300.0


def with_ties(objective: Objective, theta: Array, usual_gap: float = 0.0) -> WithTies:
    """The loss, where a gap is a tie if rounding at ``theta`` could have made it."""
    loss = objective.model.loss
    assert isinstance(loss, Kinked)
    size = float(np.dot(np.abs(theta), objective.term_sizes) + objective.moments.offset.rms())
    return WithTies(loss, 200.0 * _EPS * size + 1e-12 * usual_gap)


def usual_gap(gaps: Array, width: float) -> float:
    """The median size of those that are no ties, or 0 if all are."""
    sizes = np.abs(gaps)
    sizes = sizes[sizes > max(width, 1e-22 * sizes.max(initial=0.0))]
    return float(np.median(sizes[:: len(sizes) // _PROBED_ROWS + 1])) if len(sizes) else 0.0


@dataclass(frozen=True, kw_only=True)
class Density:
    """From a reweighted sample at a minimiser. Matrices are in the basis, and lack the penalty.

    Attributes
    ----------
    loss : with the mean density
    hessian, gram : the estimate, and the Gram matrix
    tied : the Gram matrix of the rows at the kink, beyond the one that each term puts there
    tail : the share of the rows on the rarer side of the kink
    window, n_window : its usual half width, and the rows in it
    prior : the share of the estimate that comes from the model
    """

    loss: WithTies
    basis: Basis
    hessian: Array
    gram: Array
    tied: Array
    tail: float
    window: float
    n_window: float
    prior: float

    @classmethod
    def of(
        cls, rows: Shard, objective: Objective, theta: Array, basis: Basis, n_rows: float
    ) -> Density:
        """The window suits ``n_rows``, which may be those of the sample or those of all."""
        columns, size = Columns(rows, objective.model, basis), np.count_nonzero(basis.free)
        shares, eta = rows.shares(rows.weight), columns.predictor(theta)
        loss = with_ties(objective, theta)
        sizes = np.abs(loss.gaps(rows.target, eta))
        loss = with_ties(objective, theta, usual_gap(sizes, loss.width))
        is_tied = sizes <= loss.width
        repeats = np.ones(len(rows)) if rows.repeats is None else rows.repeats
        excess = max(1.0 - size / max(repeats[is_tied].sum(), 1.0), 0.0)
        gram, free_shares = columns.gram(shares), shares * ~is_tied

        is_hinge, spreads = family_of(loss).takes_labels, np.ones(len(rows))
        if is_hinge:
            tail = float(np.dot(shares, loss.gradient(rows.target, eta) != 0))
        else:
            tail = float(loss.levels(np.zeros(1))[0])
            spreads = _spreads(rows, objective, basis, free_shares, sizes, n_rows)
        tail = min(max(tail, 1.0 / (n_rows + 1.0)), 0.5 if is_hinge else 1.0 - tail)
        share = min(max(_window_share(tail, n_rows), _FEWEST_WINDOW_ROWS / n_rows), 0.9)
        sizes /= spreads
        window = _weighted_quantile(sizes[~is_tied], shares[~is_tied], share)

        # The fit has drawn its own tied rows to the kink. Simulations chose how much they count.
        counted = np.where(is_tied, max(excess, tail) * shares, shares)
        counted /= counted.sum() or 1.0
        kernel = 0.75 / window * (1.0 - np.square(np.minimum(sizes / window, 1.0)))
        density = float(np.dot(counted, kernel)) or 1.0 / window
        n_prior = size * (_PRIOR_ROWS_OF_HINGE if is_hinge else _PRIOR_ROWS)
        n_window = share * n_rows / _WIDTH
        prior = n_prior / (n_prior + n_window)
        curvatures = ((1.0 - prior) * counted * kernel + prior * shares * density) / spreads
        return cls(
            loss=replace(loss, density=float(curvatures.sum())),
            basis=basis,
            hessian=columns.gram(curvatures),
            gram=gram,
            tied=columns.gram(excess * shares * is_tied) if excess else np.zeros_like(gram),
            tail=tail,
            window=window,
            n_window=n_window,
            prior=prior,
        )

    def bread(self, ridge: Array, *, is_even: bool = False) -> Bread:
        """``is_even`` gives all rows the mean density."""
        hessian = self.loss.density * self.gram if is_even else self.hessian
        return bread_of(hessian + ridge, self.basis)


def bread_of(gram: Array, basis: Basis) -> Bread:
    """Also where a column is 0 on these rows."""
    is_empty = gram.diagonal() <= 0
    return Bread.of(gram + np.diag(is_empty * 1e-30 * gram.diagonal().max(initial=1.0)), basis)


def _window_share(tail: float, n_rows: float) -> float:
    """Hall and Sheather's, which is best for intervals."""
    z = float(special.ndtri(tail))
    shape = 1.5 * np.exp(-(z**2)) / (2.0 * np.pi) / (2.0 * z**2 + 1.0)
    return float(2.0 * _WIDTH * (1.96**2 * shape / n_rows) ** (1.0 / 3.0))


def _weighted_quantile(values: Array, weights: Array, share: float) -> float:
    if not len(values):
        return 1.0
    order = np.argsort(values)
    totals = np.cumsum(weights[order])
    # One row further, so that the window is not empty where many gaps are equal.
    inner = values[order[min(int(np.searchsorted(totals, share * totals[-1])), len(order) - 1)]]
    return float(np.min(values, where=values > (1.0 + 1e-9) * inner, initial=2.0 * inner))


def _spreads(
    rows: Shard, objective: Objective, basis: Basis, shares: Array, sizes: Array, n_rows: float
) -> Array:
    """Each row's usual gap over that of all: log-linear in its terms, and in their sizes."""
    if not (total := shares.sum()):
        return np.ones(len(sizes))
    few, shares, count = rows, shares / total, max(_SPREAD_ROWS, 20 * rows.design.n_terms)
    if len(rows) > 2 * count:
        drawn = np.searchsorted(np.cumsum(shares), (np.arange(count) + 0.5) / count)
        chosen, times = np.unique(drawn, return_counts=True)
        few, shares, sizes = rows.take(chosen), times / count, sizes[chosen]
        n_rows = min(n_rows, 1.0 / np.dot(shares, shares))
    design, free = _with_sizes(few.design, objective), np.append(True, basis.free[1:])
    if (dense := rows.design.dense) is not None:
        free = np.append(free, free[dense.terms])
    model = replace(objective.model, centre=np.zeros(len(free)))
    columns = Columns(few.with_design(design), model, Basis.identity(free))
    gram = columns.gram(shares)
    # A dummy's size is a combination of itself and the constant.
    bread = bread_of(gram + np.diag(1e-4 * gram.diagonal()), columns.basis)
    root, whitened, most = bread.root, np.zeros(len(gram)), np.log(_MOST_SPREAD)
    usual = float(np.exp(np.dot(shares, np.log(np.where(shares > 0, sizes, 1.0)))))
    for _ in range(_SPREAD_STEPS):
        logs = columns.times(root @ whitened)
        logs = np.clip(logs - np.dot(shares, logs), -most, most)
        ratios = np.minimum(sizes * np.exp(-logs) / usual, _MOST_GAP)
        excess = ratios / np.dot(shares, ratios) - 1.0
        whitened += columns.transposed(shares * excess) @ root
    by_chance = _LEAST_EVIDENCE * np.dot(shares, np.square(excess)) / n_rows
    whitened *= np.maximum(1.0 - by_chance / (np.square(whitened) + 1e-300), 0.0)
    coef = bread.to_coefficients(whitened)
    coef[0] -= np.dot(shares, columns.times(root @ whitened))
    logs = np.concatenate(
        [_with_sizes(run.design, objective).matvec(coef) for run in rows.runs(_SPREAD_ROWS)]
    )
    return np.asarray(np.exp(np.clip(logs, -most, most)))


def _with_sizes(design: Design, objective: Objective) -> Design:
    """With the dense columns centred, and then each one's size as a further term."""
    if (dense := design.dense) is None:
        return design
    count = len(dense.terms)
    values = np.empty((2 * count, design.n_rows)).T
    np.subtract(dense.values, objective.moments.terms.mean[dense.terms], out=values[:, :count])
    np.abs(values[:, :count], out=values[:, count:])
    both = Dense(values, np.append(dense.terms, design.n_terms + np.arange(count)))
    return Design(design.n_rows, design.n_terms + count, (both, *design.parts[1:]))
