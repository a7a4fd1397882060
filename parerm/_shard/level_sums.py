"""The factors' part of a compiled expansion: sums by level, and by pair of levels."""

from itertools import combinations

import numpy as np

from parerm._design import Design
from parerm._memory import reused_array
from parerm._typing import Array

MOST_FACTORS = 24  # as in the loops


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
