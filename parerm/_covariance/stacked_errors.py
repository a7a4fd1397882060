"""The sandwiches and the default errors of a stack of small fits, as ``automatic.py`` has them.

All rows are at hand, each is a unit, and the loss has one output. Arrays have a first axis for the
fit, and a last one for its rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from parerm._covariance import automatic
from parerm._memory import reused_array
from parerm._solvers.stacked import Stack, diagonals, mixed, roots_of, scaled, squared, taken
from parerm._typing import Array

# A tenth of the variance inflation at which a fit replaces its columns.
_MOST_INFLATION = 1e4
# The least variance in any direction, as a share of what it would be if all rows were alike.
_LEAST_VARIANCE = 1e-4
_MOST_LEVERAGE = 0.999


@dataclass(frozen=True, kw_only=True)
class Sandwiches:
    """At some points, in the coordinates that ``root`` whitens.

    Attributes
    ----------
    values, first, second : each row's loss and its derivatives
    gradient, mean_score : of the objective, and of its loss alone
    is_plain : whether the Hessian and the meat are both far from singular
    """

    theta: Array
    eta: Array
    values: Array
    first: Array
    second: Array
    root: Array
    columns: Array
    gradient: Array
    mean_score: Array
    scores: Array
    meat: Array
    meat_whitener: Array
    is_plain: Array

    @classmethod
    def at(cls, stack: Stack, theta: Array) -> Sandwiches:
        eta, shares = stack.predictor(theta), stack.shares
        values, first, second = stack.derivatives(eta)
        hessians = stack.hessians(second)
        upper, is_plain = roots_of(hessians, stack.least_curvatures)
        root = np.linalg.inv(upper)
        inflations = np.einsum("gk,gkj,gkj->gj", diagonals(hessians), root, root)
        is_plain &= inflations.max(axis=1) < _MOST_INFLATION
        columns = mixed(root.mT, stack.columns)
        mean_score = (columns @ (shares * first)[..., None])[..., 0]
        scores = scaled(columns, shares * first)
        scores -= scaled(np.broadcast_to(mean_score[..., None], scores.shape), shares)
        meat = scores @ scores.mT
        upper, is_sound = roots_of(meat)
        meat_whitener = np.linalg.inv(upper)
        expected = (
            np.vecdot(shares, shares) * np.vecdot(shares, first**2) / np.vecdot(shares, second)
        )
        is_sound &= np.square(meat_whitener).sum(axis=(1, 2)) * expected < 1.0 / _LEAST_VARIANCE
        return cls(
            theta=theta,
            eta=eta,
            values=values,
            first=first,
            second=second,
            root=root,
            columns=columns,
            gradient=mean_score + ((stack.ridge * theta)[:, None] @ root)[:, 0],
            mean_score=mean_score,
            scores=scores,
            meat=meat,
            meat_whitener=meat_whitener,
            is_plain=is_plain & is_sound,
        )

    def lengths(self, whitened: Array) -> Array:
        """Of gradients or steps, in standard errors."""
        return np.asarray(np.linalg.norm((whitened[:, None] @ self.meat_whitener)[:, 0], axis=1))

    @property
    def remainder(self) -> Array:
        """The Newton step that is left."""
        return np.asarray(-(self.root @ self.gradient[..., None])[..., 0])


@dataclass(frozen=True, kw_only=True)
class Adjusted:
    """As ``Found``. The fits whose terms all rest on ample rows have no use for their loadings."""

    meat: Array
    df: Array
    loadings: Array
    covariations: Array
    is_ample: Array
    is_plain: Array

    def found(self, k: int) -> automatic.Found:
        is_ample = self.is_ample[k]
        return automatic.Found(
            cov_type="HC1" if is_ample else "HC2",
            meat=self.meat[k],
            df=self.df[k],
            unseen=np.empty((len(self.df[k]), 0)),
            loadings=None if is_ample else self.loadings[k],
            covariations=None if is_ample else self.covariations[k],
        )


def adjust(
    stack: Stack,
    here: Sandwiches,
    whitener: Array,
    n_rows: Array,
    variances: Array,
    has_rare: Array,
) -> Adjusted:
    """``variances`` are those of the rows' noise, beside what their curvatures imply.

    ``whitener`` is of the user's coefficients, and ``has_rare`` marks the fits with a rare level.
    """
    size = whitener.shape[1]
    # Each row's own Hessian is the outer product of its column here.
    rows = scaled(here.columns, np.sqrt((stack.shares * here.second).clip(min=0)))
    leverages = np.einsum("gkn,gkn->gn", rows, rows)
    is_plain = here.is_plain & (leverages.max(axis=1) < _MOST_LEVERAGE)
    contrasts = whitener / np.linalg.norm(whitener, axis=2, keepdims=True)
    contrasts[~is_plain] = np.eye(size)

    shown = squared(mixed(contrasts, rows))
    counts = np.square(shown.sum(axis=2)) / np.vecdot(shown, shown)
    n_left = (n_rows - size)[:, None]
    counts = np.minimum(counts, n_left + stack.ridge.any())
    is_ample = (n_rows >= max(automatic.AMPLE, automatic.AMPLE_A_COORDINATE * size)) & ~has_rare
    is_ample &= (counts >= automatic.AMPLE).all(axis=1)

    inflated = 1.0 / (1.0 - leverages)
    added = (np.sqrt(inflated) - 1.0) * np.einsum("gkn,gkn->gn", rows, here.scores)
    scores = scaled(rows, added / np.maximum(leverages, 1e-300))
    scores += here.scores
    meat = scores @ scores.mT
    meat[is_ample] = (here.meat * (n_rows[:, None] / n_left)[..., None])[is_ample]

    if (variances != 1).any():
        rows *= np.sqrt(variances)[:, None]
        shown *= variances[:, None]
    df = _satterthwaite(rows, shown, leverages, inflated, variances, n_rows)
    loadings, covariations = _covariations(rows, contrasts, leverages * inflated)
    return Adjusted(
        meat=meat,
        df=np.where(is_ample[:, None], counts - 1.0, df),
        loadings=loadings,
        covariations=covariations,
        is_ample=is_ample,
        is_plain=is_plain & np.isfinite(df).all(axis=1),
    )


def _satterthwaite(
    rows: Array, shown: Array, leverages: Array, inflated: Array, variances: Array, n_rows: Array
) -> Array:
    size = shown.shape[1]
    odds = leverages * inflated
    weights = np.stack([np.ones_like(odds), odds, odds * odds], axis=1)
    squares, bound, own = (weights @ squared(shown).mT).swapaxes(0, 1)
    ratios = bound / squares
    ranks = np.argsort(np.argsort(-ratios, axis=1), axis=1)
    is_exact = ranks < (automatic.MOST_PRODUCTS / (n_rows * size**2)).astype(int)[:, None]
    is_exact &= ratios > automatic.LOOSE_BOUND
    if len(fits := np.flatnonzero(is_exact.any(axis=1))):
        by = (inflated / np.where(variances > 0, variances, 1.0))[fits]
        # Where it is a small part of the whole, floats will do.
        dtype = np.float32 if ratios[fits].max() < 0.5 and variances.min() > 1e-3 else np.float64
        pair = reused_array((2, len(fits), *rows.shape[1:]), dtype)
        pair[0], pair[1] = taken(rows, fits), scaled(taken(shown, fits), by)
        across = _squared_grams(*pair)
        across -= own[fits]
        bound[fits] = np.where(is_exact[fits], across.clip(0.0, bound[fits]), bound[fits])
    return np.asarray(np.square(shown.sum(axis=2)) / (squares + bound))


def _squared_grams(rows: Array, weights: Array) -> Array:
    """For each of several weightings, the sum of the squared entries of the Gram matrix."""
    total, products = np.zeros(weights.shape[:2]), reused_array(rows.shape, rows.dtype)
    for k in range(rows.shape[1]):
        own = np.multiply(rows[:, : k + 1], rows[:, k, None], out=products[:, : k + 1])
        entries = np.square(own @ weights.mT, dtype=np.float64)
        total += 2.0 * entries.sum(axis=1) - entries[:, k]
    return total


def _covariations(rows: Array, contrasts: Array, ratios: Array) -> tuple[Array, Array]:
    axes, triangle = np.linalg.qr(contrasts.mT[..., ::-1])
    squares = squared(mixed(axes.mT, rows))
    trace, total = squares.sum(axis=2), 2.0 * (squares @ squares.mT)
    diagonals(total)[...] += 2.0 * (squared(squares) @ ratios[..., None])[..., 0]
    scale = np.where(trace > 1e-12 * trace.max(axis=1, keepdims=True), 1.0 / trace, 0.0)
    loadings = triangle.mT[:, ::-1] * np.sqrt(trace)[:, None]
    return loadings, total * scale[:, None] * scale[..., None]
