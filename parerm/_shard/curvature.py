"""The sums that involve Gram matrices: the Hessian and the meat of the sandwich."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._design import Basis, Compiled, Design
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Sums, by_row, own_bends
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._family import family_of


@dataclass(frozen=True)
class Request:
    """Which sums to form.

    Attributes
    ----------
    flat_below : a row is flat when both derivatives of its loss are smaller than this
    plain_gram : put the Gram matrix of the rows that are not flat in place of the Hessian
    """

    basis: Basis
    hessian: bool = True
    meat: bool = True
    flat_below: float = 0.0
    plain_gram: bool = False


@dataclass(frozen=True)
class Meat(Sums):
    """Sums of the rows' gradients s under the weights u of ``Shard.meat_shares``."""

    outer: Array  # sum of u s s'
    first: Array  # sum of u s
    weight: float  # sum of u


@dataclass(frozen=True)
class CurvatureSums(Sums):
    """Weighted means over the rows, with vectors and matrices in the request's basis.

    Attributes
    ----------
    size, slope_square, curvature : the means of |loss|, loss'**2 and loss''
    pearson : the mean squared Pearson residual, with the meat and where the loss has one, or NaN
    plain_diagonal : the Hessian's diagonal before any column was replaced
    """

    value: float
    size: float
    slope_square: float
    curvature: float
    pearson: float
    n_flat: int
    gradient: Array
    hessian: Array | None
    plain_diagonal: Array | None
    meat: Meat | None


def curvature_sums(shard: Shard, model: Model, theta: Array, request: Request) -> CurvatureSums:
    loss, basis = model.loss, request.basis
    forms_products = request.hessian or request.meat or len(basis.replaced) > 0
    model = replace(
        model, centre_rows=model.centre_rows or (forms_products and bool(model.centre.any()))
    )
    coef = model.sweep_coef(theta)
    scratch = shard.design.scratch()
    hessian = _Gram(basis, model.n_outputs, scratch) if request.hessian else None
    outer = _Gram(basis, model.n_outputs, scratch) if request.meat else None
    gradient, first = products = np.zeros((2, len(theta)))
    means, meat_weight, pearson, n_flat = np.zeros(4), 0.0, 0.0, 0
    blocks = shard.blocks(model.sweep_centre, to_copy=forms_products)
    if model.is_compiled and not len(basis.replaced):
        blocks = shard.compiled_blocks(model.sweep_centre, shard.design.fused_block_rows)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in blocks:
            design, shares = block.design, block.shares(model.total_weight)
            eta = block.predictor(coef)
            values, slopes = family_of(loss).value_and_gradient(block.target, eta)
            bends = loss.hessian(block.target, eta)
            own = own_bends(bends)
            for k, term in enumerate((values, np.abs(values), np.square(slopes), own)):
                means[k] += np.dot(shares, term if term.ndim == 1 else term.mean(axis=1))
            residuals = family_of(loss).pearson(block.target, eta) if request.meat else None
            pearson += np.nan if residuals is None else np.dot(shares, residuals)
            flat = np.zeros(slopes.shape, dtype=bool)
            if request.flat_below:
                flat = _flat_rows(loss, block.target, eta, np.maximum(np.abs(slopes), own), request)
                n_flat += int(np.count_nonzero(flat))
            grams, pulls = [], [by_row(shares, slopes)]
            if hessian is not None:
                if request.plain_gram:
                    bends = _unit_bends(~flat)
                elif not family_of(loss).is_likelihood and bends.ndim == 1:
                    # A trace of the Gram matrix keeps steps finite where no row has curvature.
                    bends = np.maximum(bends, 1e-5 * request.flat_below)
                grams.append((hessian, by_row(shares, bends)))
            if outer is not None:
                meat_shares = block.meat_shares(model.total_weight)
                pulls.append(by_row(meat_shares, slopes))
                grams.append((outer, _row_products(pulls[1], slopes)))
                meat_weight += meat_shares.sum()
            products[: len(pulls)] += _add_products(design, basis, model.n_outputs, grams, pulls)
    value, size, slope_square, curvature = means.tolist()
    plain_diagonal = None if hessian is None else hessian.plain_diagonal()
    return CurvatureSums(
        value,
        size,
        slope_square,
        curvature,
        pearson,
        n_flat,
        model.from_sweep(model.shaped(gradient)),
        None if hessian is None else hessian.matrix(),
        plain_diagonal,
        None if outer is None else Meat(outer.matrix(), first, meat_weight),
    )


def _add_products(
    design: Design, basis: Basis, q: int, grams: list[tuple[_Gram, Array]], residuals: list[Array]
) -> Array:
    """Add these rows to each Gram matrix, with its weights, and project each residual."""
    if grams and isinstance(design.dense, Compiled) and design.can_fuse_grams:
        matrices, products = design.fused_grams([weights for _, weights in grams], residuals)
        for (gram, _), matrix in zip(grams, matrices, strict=True):
            gram.add_plain(matrix)
        return products
    replaced = _replaced_columns(design, basis, q)
    for gram, weights in grams:
        gram.add(design, replaced, weights)
    return np.array([_project(design, replaced, basis, residual) for residual in residuals])


def _flat_rows(loss: Loss, y: Array, eta: Array, derivatives: Array, request: Request) -> Array:
    if family_of(loss).is_likelihood or eta.ndim > 1:
        return by_row(family_of(loss).can_flatten(y), derivatives < request.flat_below)
    # Such a loss may run straight without being level, and a fit may stop just where that begins.
    sides = (loss.hessian(y, eta * (1.0 + nudge)) for nudge in (-1e-10, 1e-10))
    return np.asarray(np.minimum(*sides) < request.flat_below)


def _row_products(left: Array, right: Array) -> Array:
    return np.multiply(left, right) if left.ndim == 1 else left[:, :, None] * right[:, None, :]


def _unit_bends(live: Array) -> Array:
    """A curvature of 1 on the live rows; with several outputs, on their live differences."""
    ones = live.astype(np.float64)
    if ones.ndim == 1:
        return ones
    bends = -_row_products(ones, ones) / np.maximum(ones.sum(axis=1), 1.0)[:, None, None]
    np.einsum("ijj->ij", bends)[...] += ones
    return np.asarray(bends)


def _replaced_columns(design: Design, basis: Basis, n_outputs: int) -> Array | None:
    """The replaced columns on these rows, of shape (n_rows, n_outputs, n_replaced)."""
    if not len(basis.replaced):
        return None
    columns = design.matvec(basis.directions.reshape(design.n_terms, -1))
    return columns.reshape(design.n_rows, n_outputs, -1)


def _project(design: Design, replaced: Array | None, basis: Basis, residual: Array) -> Array:
    product = design.rmatvec(residual).ravel()
    if replaced is not None:
        product[basis.replaced] = np.dot(residual.ravel(), replaced.reshape(residual.size, -1))
    return product


class _Gram:
    """A Gram matrix in a basis, added up block by block."""

    def __init__(self, basis: Basis, n_outputs: int, scratch: Array) -> None:
        self._basis, self._n_outputs, self._scratch = basis, n_outputs, scratch
        size, n_replaced = basis.directions.shape
        self._plain = np.zeros((size, size))
        self._cross = np.zeros((size, n_replaced))
        self._corner = np.zeros((n_replaced, n_replaced))

    def add(self, design: Design, replaced: Array | None, weights: Array) -> None:
        """Add rows whose weights have shape (n_rows,) or (n_rows, n_outputs, n_outputs)."""
        q = self._n_outputs
        weights = weights.reshape(-1, q, q)
        for a in range(q):
            for b in range(a, q):
                pair = np.ascontiguousarray(weights[:, a, b])
                design.add_gram(pair, self._plain[a::q, b::q], self._scratch)
        if replaced is not None:
            n_replaced = replaced.shape[2]
            weighted = weights * replaced if q == 1 else weights @ replaced
            cross = design.rmatvec(weighted.reshape(design.n_rows, -1))
            self._cross += cross.reshape(-1, n_replaced)
            tall = (-1, n_replaced)
            self._corner += np.dot(replaced.reshape(tall).T, weighted.reshape(tall))

    def add_plain(self, matrix: Array) -> None:
        """Add some rows' Gram matrix, where the basis replaces no column."""
        self._plain += matrix

    def plain_diagonal(self) -> Array:
        return self._plain.diagonal().copy()

    def matrix(self) -> Array:
        """The finished matrix. Nothing may be added afterwards."""
        q = self._n_outputs
        for a in range(q):
            for b in range(a):
                self._plain[a::q, b::q] = self._plain[b::q, a::q]
        self._basis.fill(self._plain, self._cross, self._corner)
        return self._plain
