"""One coding of columns, levels and classes for every shard."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby, pairwise, repeat
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from parerm._columns import (
    MISSING,
    RARE,
    Labels,
    code_type,
    level_name,
    names_of_text,
    spelling,
    used_codes,
)
from parerm._data.batch import Batch
from parerm._data.census import has_only
from parerm._data.clusters import keys_of_clusterings
from parerm._data.tallies import filled, where_missing
from parerm._design import Codes, Dense, Design, Part, Sparse, as_doubles
from parerm._memory import as_reused, looked_up
from parerm._packed import (
    Packed,
    as_arrow,
    as_bytes,
    joined,
    packed,
    positions_in,
    taken,
    text_array,
)
from parerm._shard.rows import Shard
from parerm._sharing import is_sharing, once
from parerm._text import listed, quoted
from parerm._typing import Array

INTERCEPT = "intercept"


@dataclass(frozen=True)
class Buckets(Sequence[str]):
    """The levels of a hash, "0", "1" and so on, without a list of them."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        found = range(self.size)[index]
        return str(found) if isinstance(found, int) else list(map(str, found))

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self.size))


@dataclass(frozen=True)
class Filling:
    """What stands in for each missing number, and the numbers that have an indicator for that."""

    means: Mapping[str, float]
    indicators: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        # If no row lacked a number, the means have no part in the fit.
        is_alike = isinstance(other, Filling) and self.indicators == other.indicators
        return is_alike and (not self.indicators or self.means == cast(Filling, other).means)

    def __hash__(self) -> int:
        return hash(self.indicators)


@dataclass(frozen=True)
class Factor:
    """A column's levels, by name. The baseline, if there is one, has no term.

    ``is_pooled`` says that labels with too few rows have no level of their own, but share ``RARE``.
    """

    levels: Sequence[str]
    baseline: str | None
    is_pooled: bool = False

    def __post_init__(self) -> None:
        if not self.is_hashed:
            levels = packed(self.levels)
            object.__setattr__(self, "levels", levels if type(levels) is Packed else tuple(levels))

    @property
    def coded(self) -> Sequence[str]:
        if self.baseline is None:
            return self.levels
        return [level for level in self.levels if level != self.baseline]

    @property
    def n_coded(self) -> int:
        return len(self.levels) - (self.baseline is not None)

    @property
    def is_hashed(self) -> bool:
        return isinstance(self.levels, Buckets)

    @property
    def rare(self) -> int:
        """The position of the level that stands for all unlisted labels, or -1."""
        return len(self.levels) - 1 if self.is_pooled and self.levels[-1] == RARE else -1

    @property
    def takes_unseen(self) -> bool:
        """Under a penalty, a rare level that no row had would have had a coefficient of 0."""
        return self.rare >= 0 or (self.is_pooled and self.baseline is None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return dict(zip(self.levels, range(len(self.levels)), strict=True))

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {level_name(level): k for k, level in enumerate(self.levels)}

    def position(self, value: Any) -> int:
        """Among the levels, or -1. A saved model may have a level for each spelling of a label."""
        if self.is_hashed:
            name = level_name(value)
            return int(name) if name.isdecimal() and int(name) < len(self.levels) else -1
        found = self._by_spelling.get(spelling(value))
        return self._by_name.get(level_name(value), -1) if found is None else found

    def positions(self, values: Sequence[Any]) -> Array:
        if self.is_hashed:
            return np.fromiter(map(self.position, values), np.intp, len(values))
        if isinstance(values, Packed) and (levels := as_arrow(self.levels)) is not None:
            return _positions_of_text(levels, values.array.cast(pa.large_string()))
        found = np.fromiter(map(self._by_spelling.get, values, repeat(-1)), np.intp, len(values))
        for k in np.flatnonzero(found < 0).tolist():
            found[k] = self.position(values[k])
        return found

    def positions_of_names(self, names: pa.ChunkedArray) -> Array:
        if self.is_hashed:
            return np.asarray(names.cast(pa.int32()))
        return positions_in(text_array(self.levels), names.combine_chunks())

    def names_at(self, positions: Array) -> pa.Array:
        if self.is_hashed:
            return pa.array(positions).cast(pa.large_string())
        return text_array(self.levels).take(positions)

    def level_of(self, value: Any) -> str:
        """The level that this value is, or else the name of a new one."""
        return self.levels[k] if (k := self.position(value)) >= 0 else level_name(value)


def bracketed(name: str, levels: Sequence[str]) -> Sequence[str]:
    """The names of their terms."""
    if isinstance(levels, Buckets):
        levels = packed(pa.array(np.arange(len(levels))).cast(pa.large_string()))
    return joined(f"{name}[", levels, "]")


def _positions_of_text(levels: pa.Array, text: pa.Array) -> Array:
    """As ``Factor.position`` of each."""
    found = positions_in(levels, text)
    if len(missed := np.flatnonzero(found < 0)):
        text = text.take(missed)
        names, own = names_of_text(text), names_of_text(levels)
        if names is not text or own is not levels:
            places = pc.index_in(names, value_set=own[::-1]).fill_null(len(own))
            found[missed] = len(own) - 1 - np.asarray(places)
    return found


@dataclass(frozen=True)
class Schema:
    """What the terms are. Term 0 is the intercept, whether or not it is fitted.

    Attributes
    ----------
    has_names : whether the features were named by the user, and are found by name later
    classes : the target's labels, in the order of their codes, if it has labels
    filling : if rows with missing features are kept. Its indicators are the last terms.
    is_ordered : whether the classes are. A threshold between each two then follows the intercept.
    """

    features: tuple[str, ...]
    factors: Mapping[str, Factor] = field(default_factory=dict)
    has_names: bool = False
    classes: tuple[Any, ...] | None = None
    filling: Filling | None = None
    is_ordered: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # The cached lists are long for wide data, and quick to rebuild.
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @property
    def constant_terms(self) -> list[str]:
        """The intercept, and any thresholds, named as in "low|high"."""
        names = map(level_name, self.classes or ()) if self.is_ordered else ()
        return [INTERCEPT, *map("|".join, pairwise(names))]

    @property
    def n_constant_terms(self) -> int:
        return len(self.classes or ()) if self.is_ordered else 1

    def _runs_of_terms(self) -> Iterator[Sequence[str]]:
        """Between the constants and the indicators."""
        for is_factor, names in groupby(self.features, self.factors.__contains__):
            if is_factor:
                yield from (bracketed(name, self.factors[name].coded) for name in names)
            else:
                yield list(names)

    @cached_property
    def terms(self) -> list[str]:
        return [*chain(self.constant_terms, *self._runs_of_terms(), self.indicator_terms)]

    def terms_at(self, positions: Array) -> list[str]:
        return [self.terms[j] for j in positions]

    @property
    def encoded_terms(self) -> pa.Array:
        """Their names as bytes, without a Python object for each level."""
        return as_bytes([self.constant_terms, *self._runs_of_terms(), self.indicator_terms])

    @property
    def unsure_terms(self) -> Sequence[str]:
        """Those that could have the name of another. A level's cannot, if no name has a bracket."""
        has_brackets = any("[" in name for name in self.features)
        return self.terms if has_brackets else [*self.constant_terms, *self.number_names]

    @property
    def number_names(self) -> list[str]:
        """Of the columns of a batch's numbers."""
        return [name for name in self.features if name not in self.factors]

    @property
    def indicators(self) -> tuple[str, ...]:
        return () if self.filling is None else self.filling.indicators

    @property
    def indicator_terms(self) -> list[str]:
        return [f"{name}[{MISSING}]" for name in self.indicators]

    def with_indicators(self, names: Collection[str]) -> Self:
        """With one for each of these numbers too."""
        assert self.filling is not None
        wanted = {*names, *self.indicators}
        indicators = tuple(name for name in self.number_names if name in wanted)
        return replace(self, filling=replace(self.filling, indicators=indicators))

    def filled_numbers(self, batch: Batch) -> Any:
        if self.filling is None or where_missing(batch.numbers) is None:
            return batch.numbers
        return filled(batch.numbers, np.array([self.filling.means[n] for n in self.number_names]))

    def _indicator_parts(self, batch: Batch) -> list[Part]:
        if not self.indicators:
            return []
        place = {name: k for k, name in enumerate(self.number_names)}
        columns = batch.numbers[:, [place[name] for name in self.indicators]]
        terms = np.arange(self.n_terms - len(self.indicators), self.n_terms)
        if isinstance(columns, np.ndarray):
            masks = np.ascontiguousarray(np.isnan(columns).T).view(np.int8)
        else:
            masks = [np.isnan(own.toarray().ravel()).view(np.int8) for own in columns.T.tocsr()]  # type: ignore[assignment]
        return [Codes(mask, terms[k : k + 1]) for k, mask in enumerate(masks)]

    @cached_property
    def _starts(self) -> Array:
        """The first term of each feature, and then the number of terms."""
        widths = [self.factors[n].n_coded if n in self.factors else 1 for n in self.features]
        return np.cumsum([self.n_constant_terms, *widths])

    @cached_property
    def _number_terms(self) -> Array:
        return np.asarray(self._starts[:-1][[name not in self.factors for name in self.features]])

    @property
    def n_terms(self) -> int:
        return int(self._starts[-1]) + len(self.indicators)

    @property
    def main_factors(self) -> Mapping[str, Factor]:
        """The factors that have a term of their own for each coded level."""
        return self.factors

    @property
    def n_listed_terms(self) -> int:
        """Those of levels that some row was seen to have."""
        return sum(f.n_coded for f in self.main_factors.values() if not f.is_hashed)

    def terms_of(self, feature: str) -> Array:
        position = self.features.index(feature)
        return np.arange(self._starts[position], self._starts[position + 1])

    def terms_of_each(self, features: Sequence[str]) -> list[Array]:
        """As ``terms_of``, with one search for all."""
        position = {name: k for k, name in enumerate(self.features)}
        return [np.arange(*self._starts[position[n] : position[n] + 2]) for n in features]

    def plain_numbers(self, terms: Array) -> list[str]:
        """The features that are numbers, and are themselves among the terms of this mask."""
        found = np.flatnonzero(terms[1 : self._starts[-1]]) + 1
        counts = np.diff(np.searchsorted(found, self._starts))
        names = (self.features[k] for k in np.flatnonzero(counts).tolist())
        return [name for name in names if name not in self.factors]

    def proportional_to(self, numbers: Collection[str]) -> Array:
        """A mask of the terms that have one of these numbers as a multiplier."""
        mask = np.zeros(self.n_terms, dtype=bool)
        mask[self._starts[:-1][[name in numbers for name in self.features]]] = True
        return mask

    def members(self, name: str) -> list[str]:
        """The terms that together make up the factor of this name, if there is one."""
        return [self.terms[j] for j in self.terms_of(name)] if name in self.factors else []

    def has_new_levels(self, batch: Batch) -> Array:
        """A mask of the rows with a weight above 0 that need a term which this schema lacks."""
        is_new = self._lacks_term(batch)
        weights = batch.vectors.get("sample_weight")
        return is_new if weights is None else is_new & (weights > 0)

    def _lacks_term(self, batch: Batch) -> Array:
        is_new = np.zeros(len(batch), dtype=bool)
        for factor, labels in zip(self.factors.values(), batch.factors.values(), strict=True):
            if factor.is_hashed or factor.rare >= 0:
                continue
            unknown = factor.positions(labels.values) < 0
            if unknown.any():
                is_new |= unknown.take(labels.codes)
        if (
            self.filling
            and not self.indicators
            and (mask := where_missing(batch.numbers)) is not None
        ):
            is_new |= mask.sum(axis=1) > 0
        return is_new

    @property
    def _codes_every_row(self) -> bool:
        """Whether rows that belong to other terms may have got a rare level's, or a mean."""
        return bool(self.indicators) or any(f.rare >= 0 for f in self.factors.values())

    def _with_levels_of(self, other: Self) -> Self:
        return replace(self, factors=other.factors, filling=other.filling)

    def extends(self, other: Self) -> bool:
        """Whether it differs from the other only by further levels, none of them a baseline."""
        same_baselines = all(
            f.baseline == other.factors[n].baseline for n, f in self.factors.items()
        )
        return (
            same_baselines
            and not other._codes_every_row
            and self._with_levels_of(other) == other
            and set(other.terms) <= set(self.terms)
        )

    def design(self, batch: Batch, *, allow_unseen: bool = False) -> Design:
        parts: list[Part] = []
        if batch.numbers.shape[1]:
            kind = Dense if isinstance(batch.numbers, np.ndarray) else Sparse
            parts.append(kind(self.filled_numbers(batch), self._number_terms))
        # Paired by position: new rows may have been matched to the features that way.
        for (name, factor), labels in zip(
            self.factors.items(), batch.factors.values(), strict=True
        ):
            codes = recode(labels, name, factor, allow_unseen, is_reduced=True)
            if factor.n_coded:
                parts.append(Codes(codes, self.terms_of(name)))
        return Design(len(batch), self.n_terms, (*parts, *self._indicator_parts(batch)))

    def shard(self, batch: Batch, allow_unseen: bool = False) -> Shard:
        columns = batch.numbers, batch.factors, batch.vectors.get("sample_weight")
        purpose = ("design", len(batch), allow_unseen, *self._coding) if is_sharing() else ()
        return Shard(
            once(purpose, columns, lambda: self._weighted_design(batch, allow_unseen)),
            self.target(batch.vectors["y"]),
            batch.vectors.get("sample_weight"),
            batch.vectors.get("offset"),
            folds=batch.vectors.get("folds"),
            clusters=keys_of_clusterings(batch.vectors),
        )

    @property
    def _coding(self) -> tuple[object, ...]:
        """What may differ between the designs of two targets' models."""
        return (*self.factors.values(), self.filling, self.n_constant_terms)

    def _weighted_design(self, batch: Batch, allow_unseen: bool) -> Design:
        """Rows of weight 0 keep their places, but may have values that the model cannot code."""
        rows = batch.weighted_rows
        if isinstance(rows, slice) or not self._depends_on_rows:
            return self.design(batch, allow_unseen=allow_unseen)
        design = self.design(batch.take(rows), allow_unseen=allow_unseen)
        if not len(rows):
            parts = tuple(_zeros_like(part, len(batch)) for part in design.parts)
            return Design(len(batch), self.n_terms, parts)
        return design.take(np.searchsorted(rows, np.arange(len(batch))).clip(max=len(rows) - 1))

    @property
    def _depends_on_rows(self) -> bool:
        return bool(self.factors)

    def target(self, target: Array | Labels) -> Array:
        """The target as numbers: for labels, their positions among the classes."""
        if self.classes is None:
            if isinstance(target, Labels):
                return np.array(target.values, dtype=np.float64).take(target.codes)
            return np.ascontiguousarray(target, dtype=np.float64)
        if not isinstance(target, Labels):
            are_numbers = all(isinstance(label, int | float) for label in self.classes)
            if len(self.classes) == 2 and are_numbers and has_only(target, *self.classes):
                codes = target if self.classes == (0, 1) else target == self.classes[1]
                return (
                    as_doubles(codes) if codes.dtype == np.float64 else as_reused(codes, np.float64)
                )
            target = Labels.of(target)
        position = {level_name(label): k for k, label in enumerate(self.classes)}
        position |= {label: k for k, label in enumerate(self.classes)}  # True is 1 too
        found = {v: position.get(v, position.get(level_name(v), -1)) for v in target.present()}
        unseen = [label for label, k in found.items() if k < 0]
        if unseen:
            raise ValueError(
                f"y has the labels {listed(unseen)}, but the model's classes are "
                f"{listed(self.classes)}."
            )
        lookup = np.array([found.get(label, 0) for label in target.values], dtype=np.float64)
        return lookup.take(target.codes)


def _zeros_like(part: Part, n_rows: int) -> Part:
    zeros: Any = sparse.csr_array if isinstance(part, Sparse) else np.zeros
    return replace(part, values=zeros((n_rows, *part.values.shape[1:]), dtype=part.values.dtype))


def recode(
    labels: Labels, name: str, factor: Factor, allow_unseen: bool, *, is_reduced: bool
) -> Array:
    """Codes from 1: the rare level's or 0 if unseen, and 0 for a baseline if ``is_reduced``."""
    if isinstance(labels.values, range) and not is_reduced:
        return np.add(labels.codes, 1, dtype=code_type(len(factor.levels)))
    lookup = factor.positions(labels.values) + 1
    lookup[lookup == 0] = factor.rare + 1
    if not (allow_unseen or factor.takes_unseen or lookup.all()):
        is_unseen = used_codes(labels.codes, len(lookup)) & (lookup == 0)
        names = map(level_name, taken(labels.values, np.flatnonzero(is_unseen)))
        unseen = [level for level in names if level != MISSING]
        if unseen:
            raise ValueError(
                f"Column {quoted(name)} has levels that the fit did not see: {listed(unseen)}. "
                'Pass handle_unknown="baseline" (--handle-unknown baseline) to give them no effect.'
            )
    if is_reduced and factor.baseline is not None:
        baseline = factor.position(factor.baseline) + 1
        lookup = np.where(lookup == baseline, 0, lookup - (lookup > baseline))
    return looked_up(lookup.astype(code_type(len(factor.levels))), labels.codes)
