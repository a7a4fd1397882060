"""Rows of an ordinal model, each of which has two predictors.

They are ``x'b`` less the threshold below the row's class, and less the one above. The thresholds
are terms 1, 2 and so on, and have no stored column. A design that gives both predictors lets every
sweep treat them as it does the outputs of a multinomial model.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from parerm._cached import cached_property
from parerm._design import Codes, Compiled, Design
from parerm._shard.rows import Shard
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._ordinal import FAR, count_thresholds


@dataclass(frozen=True)
class PairedDesign(Design):
    """For products alone. A row's values have both predictors side by side.

    Attributes
    ----------
    thresholds : the term of each row's lower threshold, and below it that of its upper one. An end
        class has its one threshold twice.
    """

    thresholds: Array
    n_thresholds: int

    can_fuse_grams = False

    @cached_property
    def stored(self) -> Design:
        return Design(self.n_rows, self.n_terms, self.parts)

    def matvec(self, coef: Array) -> Array:
        both = coef.take(self.thresholds, axis=0)
        np.subtract(self.stored.matvec(coef), both, out=both)
        return both.swapaxes(0, 1).reshape(self.n_rows, 2 * coef[0].size)

    def rmatvec(self, residual: Array) -> Array:
        width = residual.shape[1] // 2
        product = np.zeros((self.n_terms, width) if width > 1 else self.n_terms)
        self.add_rmatvec(residual, product)
        return product

    def add_rmatvec(self, residual: Array, out: Array) -> None:
        lower, upper = np.moveaxis(residual.reshape(self.n_rows, 2, *out.shape[1:]), 1, 0)
        self.stored.add_rmatvec(lower + upper, out)
        for part, own in zip(self.dummies, (lower, upper), strict=True):
            out[part.terms] -= part.rmatvec(own)

    def add_gram(self, weights: Array, out: Array, scratch: Array) -> None:
        """``weights`` has a symmetric 2 x 2 matrix for each row."""
        first, between, second = weights[:, 0, 0], weights[:, 0, 1], weights[:, 1, 1]
        margins, (lower, upper) = (first + between, second + between), self.thresholds
        self.stored.add_gram(margins[0] + margins[1], out, scratch)
        size, dense, centre = self.n_thresholds + 1, self.dense, None
        if isinstance(dense, Compiled):
            centre = np.zeros(self.n_terms)
            centre[dense.terms] = dense.centre
        table, places = np.zeros((size, self.n_terms + 1)), np.arange(self.n_terms)
        for terms, margin in zip(self.thresholds, margins, strict=True):
            self.stored.add_by_group(margin, terms, 0.0, table, places, centre)
        out[:size] -= table[:, :-1]
        out[:, :size] -= table[:, :-1].T
        pairs = np.bincount(lower * size + upper, between, size**2).reshape(size, size)
        diagonal = np.bincount(lower, first, size) + np.bincount(upper, second, size)
        out[:size, :size] += pairs + pairs.T + np.diag(diagonal)

    @property
    def dummies(self) -> list[Codes]:
        """Of the lower and the upper threshold. Each predictor subtracts its own."""
        return [Codes(own, np.arange(1, self.n_thresholds + 1)) for own in self.thresholds]


def paired(rows: Shard, loss: Loss) -> Shard:
    """With both predictors, if the loss is ordinal. The result cannot be cut or centred."""
    if not (count := count_thresholds(loss)):
        return rows
    classes, ends = rows.target.astype(np.intp), np.add.outer([0, 1], np.arange(count + 1))
    # The offset moves the predictor of a threshold that does not exist out of the way.
    offset = (FAR * (ends < 1) - FAR * (ends > count)).take(classes, axis=1)
    if rows.offset is not None:
        offset += rows.offset
    terms = ends.clip(1, count).take(classes, axis=1)
    design = PairedDesign(len(rows), rows.design.n_terms, rows.design.parts, terms, count)
    return replace(rows, design=design, offset=offset.T)
