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
from parerm._design.parts import Codes, Dense
from parerm._kernels import loops
from parerm._memory import reused_array
from parerm._typing import Array

# On average. A shorter run does not repay the storing of its sums.
_FEWEST_CELL_ROWS = 200
_MOST_CELLS = 2**15
# Of the cells' sums, or of their terms.
_MOST_CELL_ENTRIES = 4_000_000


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
        if design.n_terms**2 > design.n_rows:
            return None
        if not factors or math.prod(shape) > most or not all(isinstance(p, Codes) for p in factors):
            return None
        codes = np.zeros(design.n_rows, np.int16)
        for part, size in zip(factors, shape, strict=True):
            codes *= size
            codes += part.values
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

    def vector(self, sums: Array) -> Array:
        """Of all terms, from each cell's sums over its dense columns and its constant."""
        vector = np.dot(sums[:, -1], self.constants)
        vector[self.dense.terms] = sums[:, :-1].sum(axis=0)
        return np.asarray(vector)

    def matrix(self, sums: Array) -> Array:
        """Likewise, from each cell's Gram matrix."""
        terms, constants = self.dense.terms, self.constants
        matrix = np.dot(constants.T * sums[:, -1, -1], constants)
        cross = np.dot(sums[:, -1, :-1].T, constants)
        matrix[terms], matrix[:, terms] = cross, cross.T
        matrix[np.ix_(terms, terms)] = sums[:, :-1, :-1].sum(axis=0)
        return np.asarray(matrix)
