"""Rows sorted by the cell of their factors.

Within a cell the factors are a constant, so its rows are summed as if they were all dense, which
takes well under half the time. Sorting costs about as much as that saves in one sweep, so it is for
rows that serve several targets.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from parerm._design.matrix import Design
from parerm._design.parts import Codes, Dense, cell_codes
from parerm._kernels import loops
from parerm._memory import reused_array
from parerm._typing import Array

# On average. A shorter run does not repay the storing of its sums.
_FEWEST_CELL_ROWS = 200
_MOST_CELLS = 2**15
# The sums of more columns' products would leave the cache.
_MOST_COLUMNS = 40
# What it may cost to turn the cells' sums into those of the terms.
_PRODUCTS_A_ROW = 40
# Of the cells' sums, or of their terms.
_MOST_CELL_ENTRIES = 250_000


@dataclass(frozen=True)
class CellOrder:
    """Of a design with factors, and otherwise only dense columns.

    Attributes
    ----------
    rows : the design's, in this order
    places : of each of the design's rows, in this order
    bounds : where each cell starts among them, and then the end
    constants : each cell's value of every term that is not dense
    """

    rows: Array
    places: Array
    dense: Dense
    bounds: Array
    constants: Array

    @classmethod
    def of(cls, design: Design) -> CellOrder | None:
        """None where it would save no time."""
        factors = design.without_dense().parts
        shape = [len(part.terms) + 1 for part in factors]
        dense = design.dense or Dense(np.empty((design.n_rows, 0)), np.empty(0, dtype=np.intp))
        most = min(design.n_rows // _FEWEST_CELL_ROWS, _MOST_CELLS)
        most = min(most, _MOST_CELL_ENTRIES // max(design.n_terms, (len(dense.terms) + 1) ** 2))
        most = min(most, _PRODUCTS_A_ROW * design.n_rows // design.n_terms**2)
        if len(dense.terms) > _MOST_COLUMNS:
            return None
        if not factors or math.prod(shape) > most or not all(isinstance(p, Codes) for p in factors):
            return None
        codes = cell_codes(factors)
        counts, (places, rows) = np.bincount(codes), reused_array((2, design.n_rows), np.int64)
        ends = counts.cumsum(dtype=np.int64)
        loops.sort_codes(codes, ends - counts, places, 0)
        rows[places] = np.arange(design.n_rows)
        bounds = np.append(0, ends[counts > 0])
        constants = design.without_dense().take(rows[bounds[:-1]]).matvec(np.eye(design.n_terms))
        columns = reused_array(dense.values.shape[::-1], dense.values.dtype)
        # Writing to a few hundred runs is twice as fast as reading from all over.
        for column, values in zip(columns, dense.values.T, strict=True):
            column[places] = values
        return cls(rows, places, Dense(columns.T, dense.terms), bounds, constants)

    def __len__(self) -> int:
        return len(self.constants)

    def arranged(self, vector: Array) -> Array:
        """A number for each of the design's rows, in this order."""
        arranged = reused_array(vector.shape)
        arranged[self.places] = vector
        return arranged

    def coefficients(self, coef: Array) -> Array:
        """For each cell, those of the dense columns and then of its constant."""
        own = np.broadcast_to(
            coef[self.dense.terms], (len(self.constants), *coef[self.dense.terms].shape)
        )
        return np.concatenate([own, np.dot(self.constants, coef)[:, None]], axis=1)

    def vectors(self, sums: Array) -> Array:
        """Of all terms, from several of each cell's sums of its dense columns and its constant."""
        vectors = np.dot(sums[..., -1].T, self.constants)
        vectors[:, self.dense.terms] = sums[..., :-1].sum(axis=0)
        return np.asarray(vectors)

    def matrices(self, sums: Array) -> Array:
        """Likewise, from the lower triangles of several of each cell's Gram matrices."""
        terms, constants = self.dense.terms, self.constants
        inner, margins = np.split(sums, [len(terms) * (len(terms) + 1) // 2], axis=2)
        matrices = np.array([np.dot(constants.T * own, constants) for own in margins[..., -1].T])
        cross = np.tensordot(margins[..., :-1], constants, (0, 0))
        matrices[:, terms], matrices[:, :, terms] = cross, cross.mT
        down, across = (terms[positions] for positions in np.tril_indices(len(terms)))
        matrices[:, down, across] = matrices[:, across, down] = inner.sum(axis=0)
        return matrices
