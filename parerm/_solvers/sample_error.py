"""How far a read's sample may have misjudged what the quadratic leaves out.

The rows that it drew give their own variance. Those that it missed get a bound.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from parerm._design import Codes, Design
from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sample import row_sizes
from parerm._shard.sums import RowMeans, own_curvatures
from parerm._solvers.exact import ExactCurvature
from parerm._solvers.problem import Undrawn
from parerm._typing import Array

# Rows whose chances add up to more than this are all but sure to show in the sample's variance.
_MISSED_CHANCE = 4.0
# A normal vector's length passes its root mean square by this many of its greatest standard
# deviations at most once in a hundred times, and with most shapes far less often.
_DEVIATIONS = 3.0
_PROBED_ROWS = 256


@dataclass(frozen=True)
class SampleError:
    """Errors of the gradient are in standard errors. Those of the variances are relative.

    Attributes
    ----------
    of_loss, of_variances : standard deviations, by the rows that were drawn
    of_gradient : a bound on that noise
    missed_gradient, missed_variances : bounds on what a set of rows adds that was missed whole
    """

    of_loss: float
    of_gradient: float
    of_variances: float
    missed_gradient: float
    missed_variances: float

    @classmethod
    def of(cls, end: ExactCurvature, model: Model, start: Array, undrawn: Undrawn) -> SampleError:
        """``end`` is the corrected sample at its minimiser, and ``start`` the point of the read."""
        theta, whiteners = end.point.theta, (end.metric.whitener, end.sandwich.meat_whitener)
        arguments = (model, start, theta, *whiteners, undrawn.means, undrawn.reach(theta - start))
        is_conditioned = not len(end.point.basis.replaced)
        parts = end.problem.engine.gather("judging", _noise, *arguments, is_conditioned)
        variances, covariances, maxima = zip(*parts, strict=True)
        of_loss, of_hessian, of_meat = np.sqrt(sum(variances)).tolist()
        covariance = np.nan_to_num(
            np.sum(covariances, axis=0), nan=1e100, posinf=1e100, neginf=1e100
        )
        spreads = np.sqrt([covariance.trace(), np.linalg.norm(covariance, 2)])
        nonlinearity, most_score = np.max(maxima, axis=0).tolist()
        # A row with leverage h moves by at most sqrt(h) length, and its columns have at most
        # sqrt(h) times these norms once whitened. So all it leaves out is a multiple of its term.
        root = _within_rows(undrawn.root, whiteners[0], end.problem.objective.penalty.ridge)
        length = float(np.linalg.norm(root @ (theta - start)))
        by_hessian, by_meat = (np.linalg.norm(root @ own, 2) for own in whiteners)
        terms = _MISSED_CHANCE * undrawn.extremes.term_per_chance / model.total_weight
        missed_hessian = 2.0 * nonlinearity * length * by_hessian**2 * terms
        missed_meat = 2.0 * most_score * length * by_meat**2 * terms
        return cls(
            of_loss,
            float(spreads[0] + _DEVIATIONS * spreads[1]),
            (2.0 * of_hessian + of_meat) / np.sqrt(len(end.whitened)),
            float(nonlinearity * length**2 * by_meat * terms),
            float(2.0 * missed_hessian + missed_meat),
        )


def _within_rows(root: Array, whitener: Array, ridge: Array) -> Array:
    """Without the directions that only the penalty curves, along which no row has any part."""
    if not ridge.any():
        return root
    of_penalty, vectors = np.linalg.eigh((whitener.T * ridge) @ whitener)
    empty = linalg.orth(root @ whitener @ vectors[:, of_penalty > 1.0 - 1e-7])
    return np.asarray(root - empty @ (empty.T @ root))


def _nonlinearity(
    rows: Shard, model: Model, eta: Array, moves: Array, means: RowMeans, reach: float
) -> float:
    """The most that a gradient leaves its tangent, over the row's size and its move squared.

    It is measured, so that it also holds for a kink and for a user's own loss.
    """
    y, eta, moves = rows.target[:_PROBED_ROWS], eta[:_PROBED_ROWS], moves[:_PROBED_ROWS]
    q, most = model.n_predictors, 0.0
    _, gradients, curvatures = model.derivatives(y, eta, order=2)
    sizes = row_sizes(gradients, own_curvatures(curvatures), means)
    units = moves / np.maximum(np.linalg.norm(moves, axis=1, keepdims=True), 1e-300)
    tangents = np.einsum("ijk,ik->ij", curvatures.reshape(-1, q, q), units)
    for move in reach * np.array([1.0, -1.0, 0.125, -0.125]) if reach else ():
        moved = model.derivatives(y, eta + move * units.reshape(eta.shape), order=1)[1]
        left = np.linalg.norm((moved - gradients).reshape(-1, q) - move * tangents, axis=1)
        most = np.maximum(most, (left / np.maximum(sizes, 1e-300)).max() / move**2)
    return float(most)


def _through_rows(
    design: Design, of_hessian: Array, of_meat: Array, noise: Array
) -> tuple[Array, Array, Array]:
    """Each row's squared norms under the two whiteners, and the scatter of the whitened noise."""
    by_hessian, by_meat = (
        design.matvec(w).reshape(*noise.shape, -1) for w in (of_hessian, of_meat)
    )
    first, second = (np.einsum("ijk,ijk->ij", own, own) for own in (by_hessian, by_meat))
    whitened = np.einsum("ij,ijk->ik", noise, by_meat)
    return first, second, np.dot(whitened.T, whitened)


def _through_products(
    design: Design, of_hessian: Array, of_meat: Array, noise: Array
) -> tuple[Array, Array, Array]:
    """The same for one output, but with the rounding of a Gram matrix."""
    first, second = (design.quadratic(np.dot(w, w.T))[:, None] for w in (of_hessian, of_meat))
    gram = np.zeros((design.n_terms, design.n_terms))
    design.add_gram(np.square(noise[:, 0]), gram, design.scratch())
    return first, second, of_meat.T @ gram @ of_meat


def _noise(
    shard: Shard,
    model: Model,
    start: Array,
    theta: Array,
    of_hessian: Array,
    of_meat: Array,
    means: RowMeans,
    reach: float,
    is_conditioned: bool,
) -> tuple[Array, Array, Array]:
    """The variances of the sample's corrections to the loss, and to the whitened H and M.

    Then the covariance of its correction to the whitened gradient. Last, the loss's nonlinearity
    and the greatest weighted gradient among the rows that were drawn by chance.
    """
    variances, maxima, q = np.zeros(3), np.zeros(2), model.n_predictors
    covariance = np.zeros((of_meat.shape[1],) * 2)
    of_hessian, of_meat = model.by_term(of_hessian), model.by_term(of_meat)
    design = shard.design
    is_coded = all(isinstance(part, Codes) for part in design.without_dense().parts)
    # Whitening a row fills in all its terms, of which factors leave most at 0.
    if q == 1 and is_conditioned and is_coded and design.n_terms > 2 * design.row_cost + 1:
        whitened, size = _through_products, design.block_rows
    else:
        whitened, size = _through_rows, max(100_000 // of_meat.shape[1], 1)
    for rows in map(model.paired, shard.runs(size, model.centre)):
        assert rows.chances is not None
        before, after = (rows.predictor(model.shaped(point)) for point in (start, theta))
        (old_values, old_gradients, old), (values, gradients, new) = (
            model.derivatives(rows.target, eta, order=2) for eta in (before, after)
        )
        moves = (after - before).reshape(-1, q)
        linear = np.einsum("ijk,ik->ij", old.reshape(-1, q, q), moves)
        quadratic = np.einsum("ij,ij->i", old_gradients.reshape(-1, q) + 0.5 * linear, moves)
        shares = rows.shares(model.total_weight)
        left_out = by_row(shares, (gradients - old_gradients).reshape(-1, q) - linear)
        noise = by_row(np.sqrt(1.0 - rows.chances), left_out)
        by_hessian, by_meat, scatter = whitened(rows.design, of_hessian, of_meat, noise)
        covariance += scatter
        changes = (
            (by_row(shares, own_curvatures(new - old)), by_hessian),
            (
                by_row(rows.meat_shares(model.total_weight), gradients**2 - old_gradients**2),
                by_meat,
            ),
        )
        squares = [np.square(shares * (values - old_values - quadratic))]
        squares += [(change.reshape(-1, q) * norms).sum(axis=1) ** 2 for change, norms in changes]
        variances += np.dot(squares, 1.0 - rows.chances)
        lengths = np.linalg.norm(gradients.reshape(-1, q), axis=1)
        scores = rows.meat_shares(model.total_weight) / shares * lengths
        own = _nonlinearity(rows, model, before, moves, means, reach)
        maxima = np.maximum(maxima, [own, scores[rows.chances < 1].max(initial=0.0)])
    return variances, covariance, maxima
