"""The sweep that forms Gram matrices: the Hessian and the meat of the sandwich.

Dense columns and factors go through one compiled loop, which looks at each cell once.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from parerm._design import (
    MOST_GRAM_COLUMNS,
    Basis,
    Codes,
    Compiled,
    Dense,
    Design,
    as_doubles,
    padded_probes,
)
from parerm._kernels import LOSS_CODES
from parerm._memory import reused_array
from parerm._shard.expansion import Expansion, Meat, Request
from parerm._shard.joint_read import read_jointly
from parerm._shard.model import Backend, CompiledBackend, Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sample import Sampler
from parerm._shard.sums import RowMeans, own_curvatures
from parerm._shard.thresholds import PairedDesign
from parerm._sharing import is_shared, once
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of

# Products of floats take half the time, and put a Gram matrix's entries off by about 1e-7. With no
# eigenvalue below this on a unit diagonal, that is within ROUNDING in every direction.
_LEAST_EIGENVALUE = 0.01
# Smaller mean squares may have lost rows to underflow.
_LEAST_SQUARE = 1e-14
# A few milliseconds of work, after which Python may see a Ctrl-C.
_BLOCK_CELLS = 3_000_000
# From this many classes, one product for all of them beats one for each pair.
_MANY_CLASSES = 8
MOST_FACTORS = 24  # as in the loops


def expand(
    shard: Shard, model: Model, theta: Array, request: Request, sampler: Sampler | None = None
) -> Expansion:
    """A sampler sees each block's rows on the way, and forms their predictor with its probes."""
    columns = shard.design.parts, shard.weights
    is_gram = request.hessian and family_of(model.loss).is_quadratic
    if not (is_gram and not len(request.basis.replaced) and is_shared(columns)):
        return _expand(shard, model, theta, request, sampler)
    # Least squares has one Hessian for all targets.
    own: list[Expansion] = []

    def gram() -> Array:
        own.append(_expand(shard, model, theta, request, sampler))
        return np.array(own[0].hessian)

    purpose = "gram", len(shard), model.centre.tobytes(), model.total_weight, request.may_round
    hessian = once(purpose, columns, gram).copy()
    sums = own[0] if own else _expand(shard, model, theta, replace(request, hessian=None), sampler)
    return replace(sums, hessian=hessian, plain_diagonal=hessian.diagonal().copy())


def _expand(
    shard: Shard, model: Model, theta: Array, request: Request, sampler: Sampler | None
) -> Expansion:
    if can_fuse(shard, model, request):
        return expand_fused(shard, model, theta, request, sampler)
    loss, family, basis = model.loss, family_of(model.loss), request.basis
    model = replace(model, centre_rows=bool(model.centre.any()))
    # Replaced columns need products with a matrix, which only NumPy's back end has.
    backend = Backend() if len(basis.replaced) else model.backend
    hessian = _Gram(basis, model.n_outputs) if request.hessian else None
    outer = _Gram(basis, model.n_outputs) if request.meat else None
    gradient, first = products = np.zeros((2, len(theta)))
    value, means, meat_weight, scratch = 0.0, RowMeans(), 0.0, shard.design.scratch()
    is_dense = 4 * shard.design.row_cost >= shard.design.n_terms and not len(basis.replaced)
    at_once = model.n_outputs >= _MANY_CLASSES and family.is_built_in and is_dense
    with np.errstate(over="ignore", invalid="ignore"):
        for block in model.cut(backend.gram_blocks(shard, model.sweep_centre)):
            y, shares = block.target, block.shares(model.total_weight)
            eta = (
                block.predictor(model.shaped(theta))
                if sampler is None
                else sampler.predictor(block, backend)
            )
            if at_once:
                (values, gradients), chances = model.derivatives(y, eta, order=1), loss.mean(eta)
                own = chances * _sum_of_others(chances)
            else:
                values, gradients, curvatures = model.derivatives(y, eta, order=2)
                own = own_curvatures(curvatures)
            if sampler is not None:
                sampler.note(block, gradients, own)
            flat = np.zeros(gradients.shape, dtype=bool)
            if request.flat_below:
                flat = _flat_rows(
                    loss, y, eta, np.maximum(np.abs(gradients), own), request.flat_below
                )
                if isinstance(block.design, PairedDesign):
                    # An end class has one threshold, which both its predictors stand for.
                    is_end = np.equal(*block.design.thresholds)
                    flat &= (flat[:, 0] & flat[:, 1] | ~is_end)[:, None]
            squares = family.pearson(y, eta) if request.meat else None
            value += float(np.dot(shares, values))
            means += replace(
                RowMeans.of(shares, values, gradients, own),
                pearson=np.nan if squares is None else np.dot(shares, squares),
                n_flat=int(np.count_nonzero(flat)),
            )
            grams, residuals = [], [by_row(shares, gradients)]
            if hessian is not None and at_once:
                if request.hessian == "gram":
                    chances = ~flat / np.sqrt(np.maximum((~flat).sum(axis=1, keepdims=True), 1))
                    own = ~flat - np.square(chances)
                vectors = by_row(np.sqrt(shares), chances)
                hessian.add_outer(block.design, vectors, by_row(shares, own))
            elif hessian is not None:
                if request.hessian == "gram":
                    curvatures = _unit_curvatures(~flat, of_differences=model.n_outputs > 1)
                elif not family.is_likelihood and curvatures.ndim == 1:
                    # A trace of the Gram matrix keeps steps finite where no row has curvature.
                    curvatures = np.maximum(curvatures, 1e-5 * request.flat_below)
                grams.append((hessian, by_row(shares, curvatures)))
            if outer is not None:
                meat_shares = block.meat_shares(model.total_weight)
                residuals.append(by_row(meat_shares, gradients))
                if at_once:
                    outer.add_outer(block.design, by_row(np.sqrt(meat_shares), gradients))
                else:
                    grams.append((outer, _row_products(residuals[1], gradients)))
                meat_weight += meat_shares.sum()
            pairs = [pair for gram, weights in grams for pair in gram.parts(weights)]
            projected = backend.add_grams(block.design, pairs, residuals, scratch)
            if len(basis.replaced):
                replaced = block.design.matvec(basis.directions.reshape(len(model.centre), -1))
                replaced = replaced.reshape(-1, len(basis.replaced))
                projected[:, basis.replaced] = [np.dot(r.ravel(), replaced) for r in residuals]
                for gram, weights in grams:
                    gram.add_replaced(block.design, replaced, weights)
            products[: len(residuals)] += projected
    diagonal = None if hessian is None else hessian.plain.diagonal().copy()
    return Expansion(
        point=theta,
        centre=model.centre,
        n_rows=len(shard),
        loss=value,
        gradient=gradient,
        hessian=None if hessian is None else hessian.finished(),
        plain_diagonal=diagonal,
        meat=None if outer is None else Meat(outer.finished(), first, meat_weight),
        means=means,
    )


def _flat_rows(loss: Loss, y: Array, eta: Array, derivatives: Array, level: float) -> Array:
    if family_of(loss).is_likelihood or eta.ndim > 1:
        return by_row(family_of(loss).can_flatten(y), derivatives < level)
    # Huber's loss has no curvature where its gradient is not zero. A fit can stop exactly where
    # the curvature ends, so look on both sides.
    sides = (loss.hessian(y, eta * (1.0 + nudge)) for nudge in (-1e-10, 1e-10))
    return np.asarray(np.minimum(*sides) < level)


def _sum_of_others(chances: Array) -> Array:
    """One less each chance, without the cancellation."""
    others = np.zeros_like(chances)
    others[:, 1:] = np.cumsum(chances[:, :-1], axis=1)
    others[:, :-1] += np.cumsum(chances[:, :0:-1], axis=1)[:, ::-1]
    return others


def _row_products(left: Array, right: Array) -> Array:
    return np.multiply(left, right) if left.ndim == 1 else left[:, :, None] * right[:, None, :]


def _unit_curvatures(live: Array, *, of_differences: bool) -> Array:
    """A curvature of 1 on the live predictors, or on their differences."""
    ones = live.astype(np.float64)
    if ones.ndim == 1:
        return ones
    if not of_differences:
        return np.asarray(ones[:, :, None] * np.eye(ones.shape[1]))
    curvatures = -_row_products(ones, ones) / np.maximum(ones.sum(axis=1), 1.0)[:, None, None]
    np.einsum("ijj->ij", curvatures)[...] += ones
    return np.asarray(curvatures)


class _Gram:
    """A Gram matrix in a basis. Its rows' weights have a row and a column for each output."""

    def __init__(self, basis: Basis, n_outputs: int) -> None:
        self._basis, self._q = basis, n_outputs
        size, n_replaced = basis.directions.shape
        self.plain = np.zeros((size, size))
        self._cross = np.zeros((size, n_replaced))
        self._corner = np.zeros((n_replaced, n_replaced))

    def parts(self, weights: Array) -> list[tuple[Array, Array]]:
        """For each pair of outputs, its part of the plain matrix and its weights."""
        if self._q == 1 and weights.ndim == 3:  # of a paired design
            return [(self.plain, weights)]
        q, weights = self._q, weights.reshape(-1, self._q, self._q)
        pairs = ((a, b) for a in range(q) for b in range(a, q))
        return [(self.plain[a::q, b::q], np.ascontiguousarray(weights[:, a, b])) for a, b in pairs]

    def add_outer(self, design: Design, vectors: Array, diagonal: Array | None = None) -> None:
        """For weights that are each row's v v', or else its -v v' with this diagonal."""
        columns = design.matvec(np.eye(design.n_terms))
        (n_rows, width), q = columns.shape, self._q
        scores = (columns[:, :, None] * vectors[:, None]).reshape(n_rows, -1)
        gram = np.dot(scores.T, scores)
        if diagonal is not None:
            weighted = (columns[:, :, None] * diagonal[:, None]).reshape(n_rows, -1)
            own = np.einsum("jaka->jka", np.negative(gram, out=gram).reshape(width, q, width, q))
            own[...] = np.dot(columns.T, weighted).reshape(own.shape)
        self.plain += gram

    def add_replaced(self, design: Design, replaced: Array, weights: Array) -> None:
        """``replaced`` has a row for each row and output, and a column for each replaced one."""
        q = len(replaced) // design.n_rows
        by_output, weights = replaced.reshape(design.n_rows, q, -1), weights.reshape(-1, q, q)
        weighted = weights * by_output if q == 1 else weights @ by_output
        cross = design.rmatvec(weighted.reshape(design.n_rows, -1))
        self._cross += cross.reshape(self._cross.shape)
        self._corner += np.dot(replaced.T, weighted.reshape(replaced.shape))

    def finished(self) -> Array:
        """The matrix. Nothing may be added afterwards."""
        q = self._q
        for a in range(q):
            for b in range(a):
                self.plain[a::q, b::q] = self.plain[b::q, a::q]
        self._basis.fill(self.plain, self._cross, self._corner)
        return self.plain


class Plan(NamedTuple):
    """As ``struct plan`` in the loops, field by field."""

    weight_scale: float
    flat_below: float
    has_hessian: bool
    counts_live_rows: bool
    has_meat: bool
    in_floats: bool
    gradient_factor: float
    least_size: float


def can_fuse(shard: Shard, model: Model, request: Request) -> bool:
    dense, factors = shard.design.dense, shard.design.without_dense().parts
    return (
        isinstance(model.backend, CompiledBackend)
        and bool(family_of(model.loss).compiled_as)
        and (dense is None or len(dense.terms) < MOST_GRAM_COLUMNS)
        and all(isinstance(part, Codes) for part in factors)
        and len(factors) <= MOST_FACTORS
        and not len(request.basis.replaced)
        and len(shard) > 0
    )


def expand_fused(
    shard: Shard, model: Model, theta: Array, request: Request, sampler: Sampler | None
) -> Expansion:
    # The loop sees weights of about 1, which floats can hold.
    mean_weight = shard.weight / len(shard) or 1.0
    share = mean_weight / model.total_weight
    with np.errstate(over="ignore", invalid="ignore"):
        totals, matrices, (gradient, first) = _sums(
            shard, model, theta, request, sampler, mean_weight
        )
        loss, size, slope_square, curvature = (share * totals[:4]).tolist()
        # The loop leaves Pearson's statistic at 0 for the losses that it does not form it for.
        pearson = share * totals[6] or np.nan
        hessian = meat = None
        if request.hessian:
            hessian = np.multiply(matrices[0], share, out=matrices[0])
        if request.meat:
            outer = np.multiply(matrices[-1], share**2, out=matrices[-1])
            meat = Meat(outer, share**2 * first, share**2 * totals[5])
        return Expansion(
            point=theta,
            centre=model.centre,
            n_rows=len(shard),
            loss=loss,
            gradient=share * gradient,
            hessian=hessian,
            plain_diagonal=None if hessian is None else hessian.diagonal().copy(),
            meat=meat,
            means=RowMeans(size, slope_square, curvature, pearson, int(totals[4])),
        )


def _sums(
    shard: Shard,
    model: Model,
    theta: Array,
    request: Request,
    sampler: Sampler | None,
    mean_weight: float,
) -> tuple[Array, list[Array], Array]:
    """The loop's totals, the matrices that were asked for, and two products with residuals."""
    probes = None if sampler is None else padded_probes(sampler.probes)
    arguments = (model, request, sampler, mean_weight)
    if sampler and (sums := read_jointly(shard, model, request, sampler, mean_weight)):
        return sums
    if (crossed := shard.design.crossed()) is None:
        return _run_loop(shard, theta, probes, *arguments)
    design, back = crossed
    probes = None if probes is None else np.dot(back, probes)
    totals, matrices, products = _run_loop(
        shard.with_design(design), np.dot(back, theta), probes, *arguments
    )
    return totals, [back.T @ matrix @ back for matrix in matrices], np.dot(products, back)


def _run_loop(
    shard: Shard,
    theta: Array,
    probes: Array | None,
    model: Model,
    request: Request,
    sampler: Sampler | None,
    mean_weight: float,
) -> tuple[Array, list[Array], Array]:
    dense = shard.design.dense or Dense(np.empty((len(shard), 0)), np.empty(0, dtype=np.intp))
    positions, code = np.append(dense.terms, 0), LOSS_CODES[family_of(model.loss).compiled_as]
    coef = theta[positions] if probes is None else probes[positions]
    levels = LevelSums(shard.design.without_dense(), len(positions), theta, probes)
    plan = Plan(
        1.0 / mean_weight,
        request.flat_below,
        request.hessian is not None,
        request.hessian == "gram",
        request.meat,
        # The check of whether floats were accurate enough needs the whole matrix in one block.
        request.may_round and shard.design.without_dense().parts == (),
        *((0.0, 0.0) if sampler is None else (sampler.gradient_factor, sampler.least_size)),
    )
    kinds = np.flatnonzero([plan.has_hessian, plan.has_meat]).tolist()
    shapes = (7,), (len(kinds), len(positions), len(positions)), (2, len(positions))
    totals, grams, own_products = sums = [np.zeros(shape) for shape in shapes]
    size = max(_BLOCK_CELLS // (len(positions) + 8 * len(shard.design.parts)), 1)
    for start in range(0, len(shard), size):
        block = slice(start, start + size)
        given = shard.target, shard.weights, shard.repeats, shard.offset
        rows = [None if vector is None else as_doubles(vector[block]) for vector in given]
        columns = Compiled.of(dense.take(block), model.centre)
        rows += [None] * 3 if sampler is None else sampler.next_rows(len(columns.values))
        while True:
            own = [np.zeros(shape) for shape in shapes]
            columns.expand(coef, as_doubles(plan), *rows, *levels.arguments(block), *own, code)
            if not plan.in_floats or all(_floats_suffice(m, len(columns.values)) for m in own[1]):
                break
            plan = plan._replace(in_floats=False)
        for total, part in zip(sums, own, strict=True):
            total += part
    if len(positions) == len(theta):
        order = np.argsort(positions)
        return totals, [gram[order[:, None], order] for gram in grams], own_products[:, order]
    matrices, products = (
        [np.zeros((len(theta), len(theta))) for _ in kinds],
        np.zeros((2, len(theta))),
    )
    for matrix, gram, kind in zip(matrices, grams, kinds, strict=True):
        matrix[np.ix_(positions, positions)] = gram
        levels.fill_matrix(matrix, kind, positions)
    products[:, positions] = own_products
    levels.fill_products(products)
    return totals, matrices, products


def _floats_suffice(gram: Array, n_rows: int) -> bool:
    """If they do for each block's matrix, they do for the sum."""
    if not (np.isfinite(gram).all() and gram.diagonal().min() >= _LEAST_SQUARE * n_rows):
        return False
    return not lapack.dpotrf(gram - np.diag(_LEAST_EIGENVALUE * gram.diagonal()))[1]


class LevelSums:
    """Each factor has a slot for each code. That of code 0 is summed too, and never read."""

    def __init__(self, factors: Design, n_columns: int, theta: Array, probes: Array | None) -> None:
        self._parts, self._padded = factors.parts, -(-n_columns // 8) * 8
        self._n_slots = np.array([len(part.terms) + 1 for part in self._parts], dtype=np.int32)
        self._terms = np.concatenate([[], *(np.append(0, p.terms) for p in self._parts)]).astype(
            int
        )
        self._has_term = has_term = self._terms > 0
        self._coef = np.where(has_term, theta[self._terms], 0.0)
        self._probes = None
        if probes is not None:
            self._probes = np.where(has_term[:, None], probes[self._terms, 1:], 0.0)
        # For each slot: its products with the columns under two weights, and two residuals.
        self._sums = np.zeros((len(self._terms), 2 * self._padded + 8))
        n_pairs = sum(a * b for a, b in combinations(self._n_slots.tolist(), 2))
        self._pairs = np.zeros((n_pairs, 2))

    def arguments(self, rows: slice) -> list[Array | None]:
        if not self._parts:
            return [None] * 6
        own = [part.values[rows] for part in self._parts]
        codes = np.stack(own, out=reused_array((len(own), len(own[0])), np.int32), casting="unsafe")
        return [self._n_slots, codes, self._coef, self._probes, self._sums, self._pairs]

    def fill_matrix(self, matrix: Array, kind: int, columns: Array) -> None:
        """``kind`` is 0 for the Hessian and 1 for the meat. The last column is the constant."""
        terms, first = self._terms[self._has_term], kind * self._padded
        cross = self._sums[self._has_term, first : first + len(columns)]
        matrix[np.ix_(terms, columns)], matrix[np.ix_(columns, terms)] = cross, cross.T
        matrix[terms, terms] = cross[:, -1]
        rest = self._pairs[:, kind]
        for left, right in combinations((part.terms for part in self._parts), 2):
            table, rest = np.split(rest, [(len(left) + 1) * (len(right) + 1)])
            table = table.reshape(len(left) + 1, -1)[1:, 1:]
            matrix[np.ix_(left, right)], matrix[np.ix_(right, left)] = table, table.T

    def fill_products(self, products: Array) -> None:
        first = 2 * self._padded
        products[:, self._terms[self._has_term]] = self._sums[self._has_term, first : first + 2].T
