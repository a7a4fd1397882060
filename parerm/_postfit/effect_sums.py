"""One chunk's sums of means and of their derivatives, with their gradients in the coefficients."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import sparse

from parerm._columns import Labels, as_numbers, is_numeral
from parerm._data.batch import Batch, clean, plain_columns
from parerm._data.chunks import Chunk
from parerm._data.differentiation import derivatives_of, is_smooth_in
from parerm._data.formula_schema import FormulaSchema
from parerm._data.source import Roles
from parerm._design import Design
from parerm._postfit.effect_plan import Derivative, Scenario
from parerm._postfit.grouped import Grouped, check_size, groups_of
from parerm._postfit.prediction import Predictor
from parerm._shard.rows import by_row
from parerm._text import quoted
from parerm._typing import Array, Rows
from parerm.losses import Loss
from parerm.losses._family import family_of
from parerm.losses._ordinal import Cumulative

_OFFSET_ROLES = ("offset", "exposure")
_BLOCK_CELLS = 2**21
_FEWEST_ROWS, _MOST_ROWS = 256, 32_768
# A separated row is at its limit once its mean moves this much more slowly than its predictor.
_FLAT = 1e-3
# A predictor at which every link's mean has reached its limit.
_INFINITE = 1e6
# The rows' values, their gradient in the terms and their Jacobians in the predictor, and any masks
# of the rows that the fit does not determine.
_Average: TypeAlias = tuple[Array, Array, Array, tuple[Array, Array] | None]


# The mean's derivatives in the linear predictor. Predictors and means have the shape (n_rows,
# n_outputs). A Jacobian has one more axis, for the output of the predictor.


class Means:
    """The means at some predictors, with one output."""

    def __init__(self, loss: Loss, eta: Array) -> None:
        self._loss, self._eta = loss, eta

    @cached_property
    def values(self) -> Array:
        return self._loss.mean(self._eta[:, 0])[:, None]

    @cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        first, second = family_of(self._loss).link.derivatives(self._eta[:, 0])
        return first[:, None], second[:, None]

    @cached_property
    def jacobian(self) -> Array:
        return self._derivatives[0][:, :, None]

    def along(self, changes: Array) -> tuple[Array, Array]:
        """The means' rate of change when the predictors have these rates, and its Jacobian."""
        first, second = self._derivatives
        return first * changes, (second * changes)[:, :, None]


class ClassMeans(Means):
    """The probabilities of a softmax."""

    @cached_property
    def values(self) -> Array:
        return np.ascontiguousarray(self._loss.mean(self._eta))

    @cached_property
    def jacobian(self) -> Array:
        p = self.values
        return np.asarray(p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :]))

    def along(self, changes: Array) -> tuple[Array, Array]:
        p = self.values
        rates = p * (changes - (p * changes).sum(axis=1, keepdims=True))
        own = rates[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])
        return rates, own - p[:, :, None] * rates[:, None, :]


class OrderedMeans(Means):
    """The probabilities of ordered classes, which share one predictor."""

    _loss: Cumulative

    @cached_property
    def values(self) -> Array:
        return self._loss.mean(self._eta[:, 0])

    @cached_property
    def _derivatives(self) -> tuple[Array, Array]:
        first, second = self._loss._mean_derivatives(self._eta[:, 0])
        return first, second


def means_at(loss: Loss, eta: Array) -> Means:
    if isinstance(loss, Cumulative):
        return OrderedMeans(loss, eta)
    return Means(loss, eta) if eta.shape[1] == 1 else ClassMeans(loss, eta)


@dataclass(frozen=True)
class EffectSums:
    """Views of one array of weighted sums, whose first axis is the group.

    Attributes
    ----------
    squares : of each term, where the fit has null directions
    values : by average and class
    gradients : of those, by term and output, and after the terms by absorbed level if asked for
    n_without_effect : the rows of absorbed levels that the fit never saw, or dropped as singletons
    n_arbitrary, n_at_limit : by average, the rows whose part the fit does not determine, and
        those that separation has taken to their limit
    """

    n_rows: Array
    n_without_effect: Array
    weight: Array
    squares: Array
    values: Array
    gradients: Array
    n_arbitrary: Array
    n_at_limit: Array


@dataclass(frozen=True)
class SumLayout:
    """The shapes of ``EffectSums``. ``n_levels`` is 0 unless the effects' gradients are wanted."""

    n_terms: int
    n_outputs: int
    n_means: int
    n_averages: int
    n_levels: int

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        d, q, m, k = self.n_terms, self.n_outputs, self.n_means, self.n_averages
        return [(), (), (), (d,), (k, m), (k, m, d + self.n_levels, q), (k,), (k,)]

    @property
    def width(self) -> int:
        return sum(map(math.prod, self._shapes))

    def views(self, sums: Array) -> EffectSums:
        parts = np.split(sums, np.cumsum([*map(math.prod, self._shapes)])[:-1], axis=1)
        pairs = zip(parts, self._shapes, strict=True)
        return EffectSums(*(part.reshape(len(sums), *shape) for part, shape in pairs))


def sum_effects(
    chunk: Chunk,
    roles: Roles,
    predictor: Predictor,
    averages: Sequence[Scenario | Derivative],
    layout: SumLayout,
) -> Grouped:
    batch = clean(chunk, roles)
    codes, groups = groups_of(batch)
    check_size(len(groups), layout.width)
    totals = np.zeros((len(groups), layout.width))
    sums, kept = layout.views(totals), batch.weighted_rows
    if (effects := predictor.fitted.effects) is not None:
        kept = np.arange(len(batch))[kept]
        rows = batch.take(kept)
        lacks_effect = (effects.positions(rows) < 0).any(axis=0) & (effects.limits(rows) == 0)
        sums.n_without_effect[:] = np.bincount(codes[kept[lacks_effect]], minlength=len(groups))
        kept = kept[~(lacks_effect & predictor.has_dropped_level(rows))]
    places = None if batch.complete is None else np.flatnonzero(batch.complete)
    # What overflows is refused once the sums are whole.
    with np.errstate(over="ignore", invalid="ignore"):
        for run in _runs(batch, kept, layout):
            in_chunk = run if places is None else places[run]
            block = _Block(
                chunk, in_chunk, batch.take(run), roles, predictor, codes[run], len(groups)
            )
            block.add_to(sums, averages)
    return Grouped(groups, totals, batch.n_dropped)


def _runs(batch: Batch, kept: Rows, layout: SumLayout) -> Iterator[Rows]:
    """The kept rows, in blocks whose temporaries are small."""
    width = batch.numbers.shape[1] if isinstance(batch.numbers, np.ndarray) else 0
    size = min(
        max(_BLOCK_CELLS // (width + 4 * layout.n_outputs * layout.n_means), _FEWEST_ROWS),
        _MOST_ROWS,
    )
    for start in range(0, len(batch) if isinstance(kept, slice) else len(kept), size):
        run = slice(start, start + size)
        yield run if isinstance(kept, slice) else kept[run]


@dataclass(frozen=True)
class _Rows:
    """Rows of the model's terms: a design's in the kept terms, plus one row for all."""

    design: Design
    is_kept: Array
    entries: Mapping[int, float]

    def times(self, coef: Array) -> Array:
        product = self.design.matvec(by_row(self.is_kept, coef))
        for term, value in self.entries.items():
            product += value * coef[term]
        return product


class _Block:
    """Some complete rows of a chunk, as a batch, each with the code of its group."""

    def __init__(
        self,
        chunk: Chunk,
        in_chunk: Rows,
        batch: Batch,
        roles: Roles,
        predictor: Predictor,
        codes: Array,
        n_groups: int,
    ) -> None:
        self._chunk, self._roles, self._in_chunk = chunk, roles, in_chunk
        self._codes, self._n_groups = codes, n_groups
        self._fitted, self._allow_unseen = predictor.fitted, predictor.allow_unseen
        self._schema, self._batch = self._fitted.schema, batch
        self._coef = self._fitted.coef.reshape(self._schema.n_terms, -1)
        self._weights = self._batch.vectors.get("sample_weight", np.ones(len(codes)))
        self._all_terms = np.ones(self._schema.n_terms, dtype=bool)
        probes = self._fitted.estimates.probes
        self._probes = None if probes is None else probes.reshape(self._schema.n_terms, -1)

    def add_to(self, sums: EffectSums, averages: Sequence[Scenario | Derivative]) -> None:
        sums.n_rows[:] += self._count(np.ones(len(self._codes), dtype=bool))
        sums.weight[:] += self._total(np.ones(len(self._codes)))
        if self._probes is not None:
            design = self._own.design
            squared = design.squared(np.empty(design.dense.values.size if design.dense else 0))
            ones = np.ones((len(self._codes), 1, 1))
            sums.squares[:] += self._gradient(replace(self._own, design=squared), ones)[:, 0, :, 0]
        for k, average in enumerate(averages):
            if isinstance(average, Derivative):
                values, gradient, jacobian, masks = self._derivative(average)
            else:
                values, gradient, jacobian, masks = self._scenario(average)
            sums.values[:, k] += self._total(values)
            of_terms, of_levels = np.split(sums.gradients[:, k], [self._schema.n_terms], axis=2)
            of_terms += gradient
            if of_levels.size:
                cells, rates = (self._codes, self._levels), self._weights * jacobian[:, 0, 0]
                np.add.at(of_levels[:, 0, :, 0], cells, np.broadcast_to(rates, self._levels.shape))
            if masks is not None:
                sums.n_arbitrary[:, k] += self._count(masks[0])
                sums.n_at_limit[:, k] += self._count(masks[1])

    def _scenario(self, scenario: Scenario) -> _Average:
        batch, design = self._batch, self._own.design
        if scenario.columns:
            batch = self._with_columns(scenario.columns)
            design = self._schema.design(batch, allow_unseen=self._allow_unseen)
        if scenario.variables:
            design = self._with_variables(scenario.variables)
        is_kept = self._all_terms.copy()
        for terms in scenario.cleared:
            is_kept[terms] = False
        rows = _Rows(design, is_kept, scenario.entries)
        offset = batch.vectors.get("offset") if scenario.offset is None else scenario.offset
        means = self._means(rows, offset)
        gradient = self._gradient(rows, means.jacobian)
        return means.values, gradient, means.jacobian, self._undetermined(rows, means)

    def _derivative(self, derivative: Derivative) -> _Average:
        parts, rates = self._rates(derivative)
        for part in parts:
            rates = rates + part.times(self._coef)
        values, jacobian = self._own_means.along(rates)
        gradient = self._gradient(self._own, jacobian)
        for part in parts:
            gradient += self._gradient(part, self._own_means.jacobian)
        masks = self._own_masks
        if masks is not None and parts and derivative.term is None:
            assert self._probes is not None
            assert derivative.column is not None
            # The probes judge a change of the predictor, so take a step of the column's size.
            step = np.abs(self._numbers_of(derivative.column)).max() or 1.0
            moves = step * np.sum([part.times(self._probes) for part in parts], axis=0)
            masks = masks[0] | (_is_moved(moves) & ~masks[1]), masks[1]
        return values, gradient, jacobian, masks

    def _rates(self, derivative: Derivative) -> tuple[list[_Rows], Array]:
        """The design's derivative, as parts that add up, and the offset's."""
        n_rows, column = len(self._codes), derivative.column
        if column is None:
            return [], np.tile(np.eye(self._fitted.n_outputs)[derivative.output], (n_rows, 1))
        rates = np.full((n_rows, 1), float(derivative.offset_role == "offset"))
        if derivative.offset_role == "exposure":
            rates += 1.0 / self._numbers_of(column)[:, None]
        if derivative.term is not None:
            constant = Design(n_rows, self._schema.n_terms, ())
            return [_Rows(constant, ~self._all_terms, {derivative.term: 1.0})], rates
        if not isinstance(self._schema, FormulaSchema):
            return [], rates
        schema, parts = self._schema, []
        for name, variable in schema.plan.variables.items():
            if not is_smooth_in(variable, column):
                continue
            derivatives = derivatives_of(schema, variable, self._table, column)
            if variable.kind == "offset":
                rates += derivatives[0][:, None]
                continue
            # A term is linear in each of its variables, so this is the product rule.
            numbers = {**self._numbers, name: derivatives}
            is_kept = ~self._all_terms
            for term, positions in zip(schema.plan.terms, schema.groups.values(), strict=True):
                is_kept[positions.start : positions.stop] = name in term
            design = schema.design_from(self._batch, numbers, self._allow_unseen)
            parts.append(_Rows(design, is_kept, {}))
        return parts, rates

    def _undetermined(self, rows: _Rows, means: Means) -> tuple[Array, Array] | None:
        """Masks of the rows whose means are arbitrary, and of those at a limit of separation."""
        if self._probes is None:
            return None
        effects = self._fitted.effects
        of_terms = rows.times(self._probes)
        moves = of_terms
        if effects is not None:
            moves = by_row(self._limits == 0, of_terms + effects.probed(self._batch)[:, None])
        is_moved = _is_moved(moves)
        if not (self._fitted.estimates.separated.any() or (effects and effects.n_diverging)):
            return is_moved, np.zeros_like(is_moved)
        by_output = moves.reshape(len(moves), self._fitted.n_outputs, -1)
        rates = np.abs(means.jacobian @ by_output).max(axis=(1, 2))
        is_flat = rates <= _FLAT * np.abs(moves).max(axis=1)
        # A row that a scenario has put among the separated ones has no limit that the data show.
        is_own = ~_is_moved(of_terms - self._own.times(self._probes))
        is_at_limit = is_moved & is_flat & is_own
        return is_moved & ~is_at_limit, is_at_limit

    @cached_property
    def _own(self) -> _Rows:
        if isinstance(self._schema, FormulaSchema):
            design = self._schema.design_from(self._batch, self._numbers, self._allow_unseen)
        else:
            design = self._schema.design(self._batch, allow_unseen=self._allow_unseen)
        scratch = np.empty(design.dense.values.size if design.dense else 0)
        return _Rows(design.ready(None, scratch), self._all_terms, {})

    @cached_property
    def _own_means(self) -> Means:
        return self._means(self._own, self._batch.vectors.get("offset"))

    @cached_property
    def _own_masks(self) -> tuple[Array, Array] | None:
        return self._undetermined(self._own, self._own_means)

    @cached_property
    def _effects(self) -> Array | float:
        if (effects := self._fitted.effects) is None:
            return 0.0
        own = effects.of_rows(self._batch, allow_unseen=self._allow_unseen)
        return np.where(self._limits == 0, own, _INFINITE * self._limits)

    @cached_property
    def _limits(self) -> Array:
        assert self._fitted.effects is not None
        return self._fitted.effects.limits(self._batch)

    @cached_property
    def _levels(self) -> Array:
        assert self._fitted.effects is not None
        return self._fitted.effects.positions(self._batch)

    def _means(self, rows: _Rows, offset: Array | float | None) -> Means:
        eta = rows.times(self._coef)
        if offset is not None:
            eta[:, 0] += offset
        eta[:, 0] += self._effects
        return means_at(self._fitted.loss, eta)

    @property
    def _formula(self) -> FormulaSchema:
        assert isinstance(self._schema, FormulaSchema)
        return self._schema

    @cached_property
    def _numbers(self) -> dict[str, list[Array]]:
        return self._formula.numbers(self._batch)

    @cached_property
    def _offset_columns(self) -> dict[str, str]:
        return {role: name for role, name in self._roles.named.items() if role in _OFFSET_ROLES}

    @cached_property
    def _table(self) -> pd.DataFrame:
        """The block's own values of the columns that a prediction uses."""
        features = () if self._roles.formula is None else self._roles.features
        table = plain_columns(self._chunk.features, [*features, *self._offset_columns.values()])
        return table.iloc[self._in_chunk].reset_index(drop=True)

    def _numbers_of(self, column: str) -> Array:
        return as_numbers(self._table[column], column, str).astype(np.float64)

    def _with_columns(self, values: Mapping[str, Any]) -> Batch:
        table = self._table.copy(deep=False)
        for name, value in values.items():
            table[name] = _constant(value, table[name])
        given = {r: v for r, v in self._chunk.vectors.items() if r in _OFFSET_ROLES}
        vectors = {r: as_numbers(v, r, str)[self._in_chunk] for r, v in given.items()}
        where = " and ".join(f"{quoted(name)} set to {quoted(v)}" for name, v in values.items())
        roles = replace(self._roles, named=self._offset_columns, drop_missing=False)
        return clean(Chunk(table, vectors, lambda _: f"A row with {where}"), roles)

    def _with_variables(self, values: Mapping[str, Any]) -> Design:
        factors, numbers = dict(self._batch.factors), dict(self._numbers)
        for name, value in values.items():
            if name in factors:
                factors[name] = Labels(np.zeros(len(self._codes), dtype=np.int8), [value])
            else:
                numbers[name] = [np.full(len(self._codes), float(v)) for v in (not value, value)]
        batch = replace(self._batch, factors=factors)
        return self._formula.design_from(batch, numbers, self._allow_unseen)

    def _count(self, mask: Array) -> Array:
        if self._n_groups == 1:
            return np.array([np.count_nonzero(mask)])
        return np.bincount(self._codes[mask], minlength=self._n_groups)

    @cached_property
    def _membership(self) -> Any:
        """A row for each group, with the weights of its members."""
        n_rows = len(self._codes)
        cells = (self._weights, self._codes.astype(np.intp), np.arange(n_rows + 1))
        return sparse.csc_array(cells, shape=(self._n_groups, n_rows)).tocsr()

    def _total(self, values: Array) -> Array:
        if self._n_groups == 1:
            return np.asarray(np.dot(self._weights, values))[None]
        return np.asarray(self._membership @ values)

    def _gradient(self, rows: _Rows, jacobian: Array) -> Array:
        """The weighted sums of each row times its Jacobian: by group, class, term and output."""
        n_rows, m, q = jacobian.shape
        flat = jacobian.reshape(n_rows, m * q)
        if self._n_groups == 1:
            sums = rows.design.rmatvec(by_row(self._weights, flat))[None]
        else:
            scaled = (sparse.csr_array(self._membership.multiply(column)) for column in flat.T)
            sums = np.stack([rows.design.premultiplied(left).toarray() for left in scaled], axis=2)
        totals = sums[:, 0].copy()
        sums[:, ~rows.is_kept] = 0.0
        for term, value in rows.entries.items():
            sums[:, term] += value * totals
        return sums.reshape(self._n_groups, -1, m, q).swapaxes(1, 2)


def _is_moved(moves: Array) -> Array:
    return np.asarray((np.abs(moves) > 1.0).any(axis=1))


def _constant(value: Any, like: pd.Series[Any]) -> Any:
    """A column of one value. A level is known by its name, and expressions need its own type."""
    if not isinstance(value, str):
        return np.full(len(like), value)
    first = like.iloc[0]
    if isinstance(first, bool | np.bool_) and value in ("False", "True"):
        return np.full(len(like), value == "True")
    if not isinstance(first, str) and is_numeral(value):
        return np.full(len(like), int(value) if value.lstrip("-").isdecimal() else float(value))
    return pd.Categorical.from_codes(np.zeros(len(like), dtype=np.int8), pd.Index([value]))
