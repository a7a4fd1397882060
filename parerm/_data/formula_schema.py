"""A formula with its levels and constants: the step from a batch to a design."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from parerm._columns import RARE, code_type, most_terms
from parerm._data.batch import Batch
from parerm._data.crosses import Cross
from parerm._data.schema import Factor, Schema, bracketed, recode
from parerm._design import Codes, Dense, Design, Part, Sparse
from parerm._expression import CONDITIONALS
from parerm._formula.algebra import Block
from parerm._formula.tokens import refusal
from parerm._formula.variables import FormulaPlan, Value, Variable
from parerm._packed import followed_by, joined, taken
from parerm._text import counted
from parerm._typing import Array

MOST_COLUMNS = 10_000_000
# Products of numbers, as of splines, are formed for every row.
MOST_PRODUCTS = 25_000
# With those of hashes, which the user asks for by number.
MOST_TERMS = 2**26


class Placed(NamedTuple):
    """A block and its terms. With a cross, its first factor stands for all of them together."""

    block: Block
    terms: range
    cross: Cross | None

    @property
    def axes(self) -> Block:
        others = self.cross.factors[1:] if self.cross else ()
        return tuple(part for part in self.block if part[0] not in others)


@dataclass(frozen=True, kw_only=True)
class FormulaSchema(Schema):
    """``features`` are the table's columns, and ``factors`` the formula's variables.

    Within a block, the first variable's columns vary fastest, as in R.

    Attributes
    ----------
    blocks : those of each of the plan's terms
    constants : for a spline, its bounds and any knots at quantiles; otherwise the shift and
        divisor of each scaling
    crosses : for each term that has only some combinations of its factors' levels
    """

    plan: FormulaPlan
    blocks: tuple[tuple[Block, ...], ...]
    constants: Mapping[str, tuple[float, ...]]
    crosses: Mapping[tuple[str, ...], Cross] = field(default_factory=dict)

    def labels(self, name: str, is_reduced: bool) -> Sequence[str]:
        variable = self.plan.variables[name]
        if variable.kind == "factor":
            factor = self.factors[name]
            return bracketed(name, factor.coded if is_reduced else factor.levels)
        if variable.basis is not None:
            return [f"{name}[{k}]" for k in range(1 + is_reduced, variable.basis.width + 1)]
        is_pair = variable.kind == "boolean" and not is_reduced
        return [f"{name}[False]", f"{name}[True]"] if is_pair else [name]

    def _width(self, name: str, is_reduced: bool, cross: Cross | None = None) -> int:
        if name in self.factors:
            return cross.width if cross else len(self.factors[name].levels) - is_reduced
        return len(self.labels(name, is_reduced))

    def placed(self) -> Iterator[Placed]:
        stop = self.n_constant_terms
        for term, blocks in zip(self.plan.terms, self.blocks, strict=True):
            for block in blocks:
                own = Placed(block, range(0), self.crosses.get(term))
                width = math.prod(self._width(*part, own.cross) for part in own.axes)
                start, stop = stop, stop + width
                yield own._replace(terms=range(start, stop))

    def places(self, placed: Placed) -> dict[str, Array]:
        """Each variable's column in each term, among those that the block keeps of it.

        A factor has -1 in the term of a cross's rare combinations.
        """
        axes, cross = placed.axes, placed.cross
        widths = [self._width(*part, cross) for part in axes]
        found = np.unravel_index(np.arange(len(placed.terms)), widths, order="F")
        places: dict[str, Array] = {name: own for (name, _), own in zip(axes, found, strict=True)}
        if cross is not None:
            cells = np.pad(cross.cells, ((0, 1), (0, 0)), constant_values=-1)
            places |= zip(cross.factors, cells[places[cross.factors[0]]].T, strict=True)
        return places

    def products(self) -> Iterator[tuple[list[tuple[str, int, bool]], list[Array], Array]]:
        """Of each block: its variables' names, widths and whether they sum to 1, their columns in
        each term, and the terms.
        """
        for placed in (placed for placed in self.placed() if placed.terms):
            block, terms, cross = placed
            parts = [(p[0], self._width(*p), self._sums_to_one(*p)) for p in block]
            places = self.places(placed)
            if cross and (cross.has_rare or any(self.factors[f].is_hashed for f in cross.factors)):
                # Its sums over one factor are not the other's own terms.
                joint = ":".join(cross.factors)
                cell = cross.positions([places[name] for name in cross.factors])
                parts = [p for p in parts if p[0] not in cross.factors] + [
                    (joint, cross.width, True)
                ]
                places[joint] = cell
            yield parts, [places[name] for name, _, _ in parts], np.arange(terms.start, terms.stop)

    def _sums_to_one(self, name: str, is_reduced: bool) -> bool:
        variable = self.plan.variables[name]
        if (basis := variable.basis) is not None:
            return basis.spans_intercept and basis.function != "ns" and not is_reduced
        return variable.kind != "number" and not is_reduced

    @property
    def parts(self) -> Iterator[tuple[str, ...]]:
        """What each term is the product of."""
        yield from zip(self.constant_terms)
        for placed in self.placed():
            yield from self._parts_of(placed)
        yield from zip(self.indicator_terms)

    def _parts_of(self, placed: Placed) -> Iterator[tuple[str, ...]]:
        return zip(*self._labels_by_term(placed), strict=True) if placed.block else iter([()])

    def _labels_by_term(self, placed: Placed) -> list[Sequence[str]]:
        """For each of the block's variables."""
        labels = [self.labels(*part) for part in placed.block]
        if len(labels) == 1 or (placed.cross is None and all(len(own) == 1 for own in labels)):
            return labels
        places = self.places(placed)
        return [
            taken(followed_by(own, [f"{name}[{RARE}]"]), places[name] % (len(own) + 1))
            for own, (name, _) in zip(labels, placed.block, strict=True)
        ]

    def _names_of(self, placed: Placed) -> Sequence[str]:
        first, *others = self._labels_by_term(placed)
        return joined(first, *(part for own in others for part in (":", own))) if others else first

    def _runs_of_terms(self) -> Iterator[Sequence[str]]:
        return map(self._names_of, self.placed())

    def terms_at(self, positions: Array) -> list[str]:
        """Without naming the other levels of a hash, which may be millions."""
        names = dict(enumerate(self.constant_terms))
        names |= enumerate(self.indicator_terms, self.n_terms - len(self.indicators))
        for placed in self.placed():
            own = positions[(positions >= placed.terms.start) & (positions < placed.terms.stop)]
            if not len(own):
                continue
            steps = own - placed.terms.start
            if self._is_hash(placed.block):
                name, is_reduced = placed.block[0]
                found: Sequence[str] = [f"{name}[{k + is_reduced}]" for k in steps.tolist()]
            else:
                found = taken(self._names_of(placed), steps)
            names |= zip(own.tolist(), found, strict=True)
        return [names[j] for j in positions.tolist()]

    @property
    def unsure_terms(self) -> list[str]:
        """Those that might share a name. A hash's are numbered, and may be very many."""
        runs = (self._names_of(own) for own in self.placed() if not self._is_hash(own.block))
        return [*itertools.chain(self.constant_terms, *runs, self.indicator_terms)]

    def _is_hash(self, block: Block) -> bool:
        return len(block) == 1 and self.plan.variables[block[0][0]].bits is not None

    @cached_property
    def n_terms(self) -> int:
        stops = (own.terms.stop for own in self.placed())
        return max(stops, default=self.n_constant_terms) + len(self.indicators)

    @property
    def number_names(self) -> list[str]:
        return list(self.plan.inputs("number", "boolean"))

    def with_indicators(self, names: Collection[str]) -> Self:
        """Transforms of the same columns are missing together, and so share one."""
        values, first = self.plan.inputs("number", "boolean"), dict[object, str]()
        for name, value in sorted(values.items(), key=lambda item: bool(item[1].expression)):
            first.setdefault(_causes_of_gaps(value), name)
        return super().with_indicators({first[_causes_of_gaps(values[name])] for name in names})

    def refuse_too_large(self, n_rows: int) -> None:
        n_products = sum(
            math.prod(self._width(*part) for part in block if part[0] not in self.factors)
            for block, _, _ in self.placed()
        )
        if n_products > MOST_PRODUCTS:
            raise refusal(
                self.plan.text,
                f"it makes {n_products:,} numbers of each row, and the limit is "
                f"{MOST_PRODUCTS:,}. Leave out an interaction, or give its splines fewer knots.",
            )
        sizes = [(own.terms.stop - own.terms.start, own.block) for own in self.placed()]
        n_listed = 1 + sum(size for size, block in sizes if not self._is_hash(block))
        if n_listed > (limit := min(most_terms(n_rows), MOST_COLUMNS)):
            raise refusal(
                self.plan.text,
                f"its levels make {n_listed:,} terms, and the limit is {limit:,} for "
                f"{counted(n_rows, 'row')}. Leave out an interaction, or group rare levels, as "
                "min_frequency and hash(a, b) do. Under a penalty, an interaction has terms only "
                "for the combinations that occur.",
            )
        if self.n_terms > MOST_TERMS:
            raise refusal(
                self.plan.text,
                f"it makes {self.n_terms:,} terms, and the limit is {MOST_TERMS:,}. Lower bits.",
            )

    @cached_property
    def groups(self) -> dict[str, range]:
        """The terms that each term of the formula makes, such as "a:b"."""
        placed, groups, stop = self.placed(), {}, self.n_constant_terms
        for term, blocks in zip(self.plan.terms, self.blocks, strict=True):
            start, stop = stop, stop + sum(len(next(placed)[1]) for _ in blocks)
            groups[":".join(term)] = range(start, stop)
        return groups

    def terms_of(self, feature: str) -> Array:
        return np.array(self.groups[feature], dtype=np.intp)

    def plain_numbers(self, terms: Array) -> list[str]:
        variables = self.plan.variables
        return [
            name
            for name in self.features
            if name in self.groups
            and variables[name].kind == "number"
            and terms[self.groups[name][0]]
        ]

    def proportional_to(self, numbers: Collection[str]) -> Array:
        mask, variables = np.zeros(self.n_terms, dtype=bool), self.plan.variables
        linear = {
            name
            for name, variable in variables.items()
            if variable.basis is None and any(value.name in numbers for value in variable.inputs)
        }
        for term, own in zip(self.plan.terms, self.groups.values(), strict=True):
            mask[own.start : own.stop] = not linear.isdisjoint(term)
        return mask

    def members(self, name: str) -> list[str]:
        """The terms that a term of the formula makes, under its name or as it was written."""
        for term, terms in zip(self.plan.terms, self.groups.values(), strict=True):
            written = [self.plan.variables[part].text or part for part in term]
            for spelling in (term, written):
                if sorted(":".join(spelling).split(":")) == sorted(str(name).split(":")):
                    return self.terms[terms.start : terms.stop]
        return []

    @property
    def main_factors(self) -> Mapping[str, Factor]:
        return {
            name: factor
            for name, factor in self.factors.items()
            if len(self.groups.get(name, ())) == factor.n_coded > 0
        }

    @property
    def _coding(self) -> tuple[object, ...]:
        return (*super()._coding, *self.constants.values(), *self.crosses.values())

    def _lacks_term(self, batch: Batch) -> Array:
        is_new = super()._lacks_term(batch)
        for cross in (cross for cross in self.crosses.values() if not cross.has_rare):
            is_new |= cross.positions([self._levels(batch, f, True) - 1 for f in cross.factors]) < 0
        return is_new

    @property
    def _codes_every_row(self) -> bool:
        return super()._codes_every_row or any(cross.has_rare for cross in self.crosses.values())

    def _with_levels_of(self, other: Self) -> Self:
        return replace(super()._with_levels_of(other), crosses=other.crosses)

    def _levels(self, batch: Batch, name: str, allow_unseen: bool) -> Array:
        return recode(batch.factors[name], name, self.factors[name], allow_unseen, is_reduced=False)

    @property
    def _depends_on_rows(self) -> bool:
        return bool(self.factors or self.constants)

    def design(self, batch: Batch, *, allow_unseen: bool = False) -> Design:
        return self.design_from(batch, self.numbers(batch), allow_unseen)

    def numbers(self, batch: Batch) -> dict[str, list[Array]]:
        """The columns of each variable that is no factor."""
        inputs = dict(zip(self.number_names, self.filled_numbers(batch).T, strict=True))
        return {
            name: self._columns(variable, inputs)
            for name, variable in self.plan.variables.items()
            if variable.kind in ("number", "boolean")
        }

    def design_from(
        self, batch: Batch, numbers: Mapping[str, list[Array]], allow_unseen: bool
    ) -> Design:
        n_rows = len(batch)
        levels = {name: self._levels(batch, name, allow_unseen) for name in self.factors}
        dense: list[tuple[int, Array]] = []
        scattered: list[tuple[range, list[Array], list[Array]]] = []
        coded: list[Part] = []
        for placed in self.placed():
            if not (terms := placed.terms):
                continue
            cell, products = self._cell(placed, levels), self._products(placed, numbers)
            if cell is None:
                dense += [(terms[step], column) for step, column in products]
            elif not products:
                codes = (cell + 1).astype(code_type(len(terms)))
                coded.append(Codes(codes, np.arange(terms.start, terms.stop)))
            else:
                cells = [np.where(cell < 0, -1, cell + step) for step, _ in products]
                scattered.append((terms, cells, [column for _, column in products]))
        parts: list[Part] = [_dense(dense, batch.numbers)] if dense else []
        parts += [_sparse(scattered, n_rows)] if scattered else []
        return Design(n_rows, self.n_terms, (*parts, *coded, *self._indicator_parts(batch)))

    def _columns(self, variable: Variable, inputs: Mapping[str, Array]) -> list[Array]:
        """The full coding of a variable that is no factor."""
        constants = self.constants.get(variable.name, ())
        if variable.scalings:
            assert variable.value.expression is not None
            operands = {value.name: inputs[value.name] for value in variable.inputs}
            for k, scaling in enumerate(variable.scalings):
                deviations = inputs[scaling.argument.name].astype(np.float64) - constants[2 * k]
                operands[scaling.stand_in] = deviations / constants[2 * k + 1]
            frame = pd.DataFrame(operands, copy=False)
            x = variable.value.expression.evaluate(frame, lambda _: "some row").to_numpy(np.float64)
            constants = ()
        else:
            x = inputs[variable.value.name]
        columns = [1.0 - x, x] if variable.kind == "boolean" else [x]
        if variable.basis is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                columns = list(variable.basis.columns(x.astype(np.float64), constants).T)
        if (variable.scalings or variable.basis) and not all(np.isfinite(c).all() for c in columns):
            raise refusal(variable.name, "it is infinite on some row. Rescale it, or leave it out.")
        return columns

    def _strided(self, placed: Placed) -> Iterator[tuple[str, bool, int]]:
        stride = 1
        for name, is_reduced in placed.axes:
            yield name, is_reduced, stride
            stride *= self._width(name, is_reduced, placed.cross)

    def _cell(self, placed: Placed, levels: Mapping[str, Array]) -> Array | None:
        """Where in the block each row's levels put it, or -1. None if it has no factor."""
        cell = None
        for name, is_reduced, stride in self._strided(placed):
            if name in levels and placed.cross is not None:
                found = placed.cross.positions([levels[f] - 1 for f in placed.cross.factors])
                return np.asarray(np.maximum(found * stride, -1))
            if name in levels and len(placed.block) == 1 and not is_reduced:
                return np.asarray(levels[name] - 1)
            if name in levels:
                factor = self.factors[name]
                steps = np.arange(-1, len(factor.levels))  # code 0 is an unseen level
                if is_reduced:
                    baseline = factor.position(factor.baseline) + 1
                    steps[baseline + 1 :] -= 1
                    steps[baseline] = -1
                # A level with no column must keep the sum negative, whatever other factors add.
                own = np.where(steps < 0, -2 * MOST_TERMS, steps * stride).take(levels[name])
                cell = own if cell is None else cell + own
        return None if cell is None else np.maximum(cell, -1)

    def _products(
        self, placed: Placed, numbers: Mapping[str, list[Array]]
    ) -> list[tuple[int, Array]]:
        """The products of the block's numbers, each with its distance from the row's cell."""
        products: list[tuple[int, Array]] = []
        for name, is_reduced, stride in self._strided(placed):
            if name in numbers:
                own = [(k * stride, x) for k, x in enumerate(numbers[name][is_reduced:])]
                products = [
                    (step + before, np.multiply(x, earlier, dtype=np.float64))
                    for step, x in own
                    for before, earlier in products
                ] or own
        return products


def _causes_of_gaps(value: Value) -> object:
    """A conditional is missing only where the branch that it takes is, and a hash never is."""
    calls = () if value.expression is None else value.expression.functions
    return value.name if {*CONDITIONALS, "hash"}.intersection(calls) else frozenset(value.columns)


def _dense(columns: Sequence[tuple[int, Array]], numbers: Array) -> Dense:
    terms = np.array([term for term, _ in columns])
    interfaces = [column.__array_interface__ for _, column in columns]
    if interfaces == [column.__array_interface__ for column in numbers.T]:
        return Dense(numbers, terms)  # the batch's own columns, which need no copy
    return Dense(np.stack([column for _, column in columns]).T, terms)


def _sparse(blocks: Sequence[tuple[range, list[Array], list[Array]]], n_rows: int) -> Sparse:
    """One matrix for all products of factors and numbers."""
    starts = [0, *itertools.accumulate(len(terms) for terms, _, _ in blocks)]
    indices = np.column_stack(
        [
            np.where(cell < 0, -1, cell + start).astype(np.int32)
            for (_, cells, _), start in zip(blocks, starts, strict=False)
            for cell in cells
        ]
    )
    values = np.column_stack([column for _, _, columns in blocks for column in columns])
    stored = (indices >= 0) & (values != 0)
    ends = np.r_[0, stored.sum(axis=1).cumsum()]
    ends = ends.astype(np.int32 if ends[-1] < 2**31 else np.int64)
    data = values[stored].astype(np.float64, copy=False)
    matrix = sparse.csr_array((data, indices[stored], ends), shape=(n_rows, starts[-1]))
    matrix.sort_indices()
    return Sparse(matrix, np.concatenate([np.arange(t.start, t.stop) for t, _, _ in blocks]))
