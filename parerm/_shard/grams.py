"""The sweep that forms Gram matrices: the Hessian and the meat of the sandwich."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parerm._design import Basis, Design
from parerm._shard.backends import Backend
from parerm._shard.expansion import Expansion, Meat, Request
from parerm._shard.fused import can_fuse, expand_fused
from parerm._shard.leverage import Sampler
from parerm._shard.model import Model
from parerm._shard.rows import Shard, by_row
from parerm._shard.sums import RowMeans, own_curvatures
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


def expand(
    shard: Shard, model: Model, theta: Array, request: Request, sampler: Sampler | None = None
) -> Expansion:
    """A sampler sees each block's rows on the way, and forms their predictor with its probes."""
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
    with np.errstate(over="ignore", invalid="ignore"):
        for block in model.cut(backend.gram_blocks(shard, model.sweep_centre)):
            y, shares = block.target, block.shares(model.total_weight)
            eta = (
                block.predictor(model.shaped(theta))
                if sampler is None
                else sampler.predictor(block, backend)
            )
            values, slopes, curvatures = model.derivatives(y, eta, order=2)
            own = own_curvatures(curvatures)
            if sampler is not None:
                sampler.note(block, slopes, own)
            flat = np.zeros(slopes.shape, dtype=bool)
            if request.flat_below:
                flat = _flat_rows(loss, y, eta, np.maximum(np.abs(slopes), own), request.flat_below)
            squares = family.pearson(y, eta) if request.meat else None
            value += float(np.dot(shares, values))
            means += replace(
                RowMeans.of(shares, values, slopes, own),
                pearson=np.nan if squares is None else np.dot(shares, squares),
                n_flat=int(np.count_nonzero(flat)),
            )
            grams, residuals = [], [by_row(shares, slopes)]
            if hessian is not None:
                if request.hessian == "gram":
                    curvatures = _unit_curvatures(~flat)
                elif not family.is_likelihood and curvatures.ndim == 1:
                    # A trace of the Gram matrix keeps steps finite where no row has curvature.
                    curvatures = np.maximum(curvatures, 1e-5 * request.flat_below)
                grams.append((hessian, by_row(shares, curvatures)))
            if outer is not None:
                meat_shares = block.meat_shares(model.total_weight)
                residuals.append(by_row(meat_shares, slopes))
                grams.append((outer, _row_products(residuals[1], slopes)))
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


def _row_products(left: Array, right: Array) -> Array:
    return np.multiply(left, right) if left.ndim == 1 else left[:, :, None] * right[:, None, :]


def _unit_curvatures(live: Array) -> Array:
    """A curvature of 1 on the live rows; with several outputs, on their live differences."""
    ones = live.astype(np.float64)
    if ones.ndim == 1:
        return ones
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
        q, weights = self._q, weights.reshape(-1, self._q, self._q)
        pairs = ((a, b) for a in range(q) for b in range(a, q))
        return [(self.plain[a::q, b::q], np.ascontiguousarray(weights[:, a, b])) for a, b in pairs]

    def add_replaced(self, design: Design, replaced: Array, weights: Array) -> None:
        """``replaced`` has a row for each row and output, and a column for each replaced one."""
        q, by_output = self._q, replaced.reshape(design.n_rows, self._q, -1)
        weights = weights.reshape(-1, q, q)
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
