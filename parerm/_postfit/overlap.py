"""Where the terms of a ridge fit overlap, because its factors keep every level.

A factor's columns add up to the intercept's, and those of "a:b", summed over b, to those of a. The
penalty shares such an effect out, so the coefficients obey equations that hold in every sample.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from parerm._data.formula_schema import FormulaSchema
from parerm._data.penalty_names import term_factors
from parerm._data.schema import Schema
from parerm._results.fitted import Fitted
from parerm._typing import Array


@dataclass(frozen=True)
class _Margin:
    """Some terms' columns, summed over none or some of their variables.

    Attributes
    ----------
    kept : the other variables, each with its number of columns
    sums : for each term, the sum that it goes to
    """

    kept: tuple[tuple[str, int], ...]
    terms: Array
    sums: Array

    def matrix(self, n_terms: int) -> sparse.csr_array:
        shape = (self.sums.max() + 1, n_terms)
        return sparse.csr_array((np.ones(len(self.terms)), (self.sums, self.terms)), shape=shape)


class Overlap:
    """Positions are those of ``coef_table``'s rows."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted, self._first = fitted, int(not fitted.fit_intercept)
        self._factors = term_factors(fitted.schema, fitted.penalty_factor)
        self._alike: dict[frozenset[str], list[_Margin]] = defaultdict(list)
        if fitted.alpha:
            if fitted.fit_intercept or fitted.effects is not None:
                self._alike[frozenset()].append(_Margin((), *np.zeros((2, 1), dtype=np.intp)))
            for margin in _margins(fitted.schema):
                self._alike[frozenset(name for name, _ in margin.kept)].append(margin)

    def ties(self, used: Array) -> Array:
        """Contrasts of the used rows that are 0 whatever the data."""
        schema, factors, rows = self._fitted.schema, self._factors, []
        for margins in self._alike.values():
            first, *others = margins
            if any(not factors[m.terms].any() for m in margins):  # which take the whole effect
                rows += [m.matrix(schema.n_terms) for m in margins if factors[m.terms].any()]
            else:
                base = first.matrix(schema.n_terms)
                rows += [m.matrix(schema.n_terms) - base for m in others if m.kept == first.kept]
        if not rows:
            return np.empty((0, int(used.sum())))
        ties = self._in_table(sparse.vstack(rows).multiply(factors))
        return np.asarray(ties[abs(ties) @ ~used == 0][:, used].toarray())

    def unshared(self, own: Array, containing: Array, rows: Array) -> Array:
        """Contrasts of a group's rows that no other group can stand in for.

        ``own`` and ``containing`` are the positions of its terms, and of those that contain it.
        """
        shared, within = [], np.concatenate([own, containing])
        for margins in self._alike.values():
            if any(m.terms[0] not in within for m in margins):
                shared += [m for m in margins if m.terms[0] in own]
        if not shared:
            return np.eye(len(rows))
        sums = sparse.vstack([margin.matrix(self._fitted.schema.n_terms) for margin in shared])
        return np.asarray(linalg.null_space(self._in_table(sums)[:, rows].toarray()).T)

    def is_replaced(self, own: Array) -> bool:
        """Whether unpenalised terms take all of the effect of these, which leaves them at 0."""
        factors = self._factors
        return any(
            len(m.terms) == m.sums.max() + 1
            and m.terms[0] in own
            and factors[m.terms].any()
            and any(not factors[other.terms].any() for other in margins)
            for margins in self._alike.values()
            for m in margins
        )

    def _in_table(self, matrix: Any) -> sparse.csr_array:
        each_class = [sparse.csr_array(matrix)[:, self._first :]]
        return sparse.csr_array(sparse.block_diag(each_class * max(self._fitted.n_outputs - 1, 1)))


def _margins(schema: Schema) -> Iterator[_Margin]:
    for parts, terms in _blocks(schema):
        names, widths, sum_to_one = zip(*parts, strict=True)
        whole = list(itertools.compress(names, sum_to_one))
        cells = np.unravel_index(np.arange(len(terms)), widths, order="F")
        places = dict(zip(names, cells, strict=True))
        for count in range(len(whole) + 1):
            for summed in itertools.combinations(whole, count):
                kept = sorted((name, width) for name, width, _ in parts if name not in summed)
                sums = np.zeros(len(terms), dtype=np.intp)
                for name, width in kept:
                    sums = sums * width + places[name]
                yield _Margin(tuple(kept), terms, sums)


def _blocks(schema: Schema) -> Iterator[tuple[list[tuple[str, int, bool]], Array]]:
    if isinstance(schema, FormulaSchema):
        yield from schema.products()
        return
    names = [name for name, factor in schema.factors.items() if factor.baseline is None]
    for name, terms in zip(names, schema.terms_of_each(names), strict=True):
        yield [(name, len(terms), True)], terms
