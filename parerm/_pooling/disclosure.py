"""The refusal of a share whose sums would say too much of a few rows.

The sums are of each column and of each pair of columns. So they count the rows in every cell of two
columns that have few values, and they sum over any group that some mixture of columns picks out.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations, compress
from typing import Any

import numpy as np
from scipy import linalg, sparse

from parerm._columns import level_name
from parerm._data.schema import Schema
from parerm._data.uniting import parts_of
from parerm._design import Codes, Dense, Design, Part, Sparse
from parerm._engine.shards import Engine
from parerm._random import stream
from parerm._shard.moments import Moments
from parerm._shard.rows import Shard
from parerm._shard.sums import Several
from parerm._text import counted, listed, quoted
from parerm._typing import Array

# A count, a sum and a sum of squares give the counts of this many values.
_MOST_COUNTED_VALUES = 3
_FIRST_ROWS = 200
_MOST_LISTED = 10
_MOST_PATTERNS = 2000
# A mixture with less than this share of its squares on other rows shows a few rows to within 1%.
_NEGLIGIBLE = 1e-4
# The weeks of a year and the states of a country pass.
_MOST_LEVELS, _MOST_CODES = 56, 10
_CODE = re.compile(r"\D\d{3}|\d{5}|@|^[A-Z][a-z]+,? [A-Z][a-z]+$")
_YEAR = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)")
_OF_IDS = re.compile(r"(?i:(^|[\W_])(id|uuid)$|^id[\W_])|[a-z]I[dD]$")
_OF_PEOPLE = re.compile(
    r"(?i)(patient|subject|person|participant|respondent|customer|client|employee|member|student"
    r"|user)[\W_]?(id|name|no|number|code)?|(first|last|full|sur)?[\W_]?name|e?mail|mrn|ssn"
)


def _may_name_people(name: str, levels: Collection[str]) -> bool:
    if len(levels) <= _MOST_CODES:
        return len(levels) > 2 and bool(_OF_PEOPLE.fullmatch(name))
    are_codes = all(map(_CODE.search, levels)) and not all(map(_YEAR.search, levels))
    is_named = bool(_OF_PEOPLE.fullmatch(name) or _OF_IDS.search(name))
    return are_codes or is_named or len(levels) > _MOST_LEVELS


def refuse_identifiers(schema: Schema, asked: Collection[str]) -> None:
    """A share lists every level, so a factor that may name people must be meant."""
    for name, factor in schema.factors.items():
        if name not in asked and _may_name_people(name, levels := factor.levels):
            raise ValueError(
                f"The share is refused, because column {quoted(name)} may hold identifiers, and "
                f"it would list all {len(levels):,}. Leave the column out, or name it in formula= "
                "or categorical= (--formula, --categorical)."
            )


@dataclass(frozen=True)
class Tallies:
    """For each term and then the target, the rows of each value, or None if it has many values."""

    counts: list[Counter[float] | None]
    most_values: int

    def __add__(self, other: Tallies) -> Tallies:
        pairs = zip(self.counts, other.counts, strict=True)
        both = (None if a is None or b is None else a + b for a, b in pairs)
        few = [c if c is None or len(c) <= self.most_values else None for c in both]
        return Tallies(few, self.most_values)

    @property
    def n_rows(self) -> float:
        return sum((self.counts[0] or {}).values())

    @property
    def is_present(self) -> list[bool]:
        return [counts is None or any(counts) for counts in self.counts[:-1]]


def tally(shard: Shard, most_values: int) -> Tallies:
    design, repeats = shard.design, _repeats(shard)
    n_rows = float(repeats.sum())

    def of(values: Array, by: Array) -> Counter[float] | None:
        """The rows that are not given are 0."""
        if len(np.unique(values[:_FIRST_ROWS])) > most_values:
            return None
        distinct, codes = np.unique(values, return_inverse=True)
        if len(distinct) > most_values:
            return None
        counts = dict(zip(distinct.tolist(), np.bincount(codes, by).tolist(), strict=True))
        return Counter(counts) + Counter({0.0: round(n_rows - by.sum(), 9)})

    counts: list[Any] = [Counter({1.0: n_rows})] * design.n_terms
    for part in design.parts:
        if isinstance(part, Codes):
            found: Any = (of(np.ones(1), n[None]) for n in part.rmatvec(repeats))
        elif isinstance(part, Sparse):
            columns = part.values.tocsc()
            runs = map(slice, columns.indptr, columns.indptr[1:])
            found = (of(columns.data[run], repeats[columns.indices[run]]) for run in runs)
        else:
            found = (of(column, repeats) for column in part.values.T)
        for term, own in zip(part.terms, found, strict=True):
            counts[term] = own
    return Tallies([*counts, of(shard.target, repeats)], most_values)


def count_values(engine: Engine, schema: Schema, least: int) -> Tallies:
    most_values = max(_MOST_COUNTED_VALUES, min(least, _FIRST_ROWS), len(schema.classes or ()))
    tallies: Tallies = engine.total("counting", tally, most_values)
    return tallies


def _repeats(shard: Shard) -> Array:
    return np.ones(len(shard)) if shard.repeats is None else shard.repeats


def _weights(shard: Shard) -> Array:
    return np.ones(len(shard)) if shard.weights is None else shard.weights


def refuse_small_groups(
    engine: Engine, schema: Schema, moments: Moments, tallies: Tallies, least: int
) -> None:
    if tallies.n_rows < least:
        raise ValueError(
            f"The share is refused, because it has fewer than {least} rows, and its sums would all "
            "but show them. Add rows, or lower min_count (--min-count)."
        )
    if least < 2:
        return
    _refuse(_rare_values(schema, tallies), least)
    cells = _Cells.of(schema, tallies)
    # Unless all rows weigh the same, a few of them may decide the sums of a larger group.
    is_weighted = moments.n_effective < tallies.n_rows * (1.0 - 1e-9)
    by_outcome, off_ends = engine.total("counting", _count_cells, cells, is_weighted).items
    _refuse(cells.small(by_outcome, off_ends, least), least)
    if any(cells.small_by_outcome(by_outcome, least)) and _can_solve_for_counts(engine):
        _refuse(cells.small_by_outcome(by_outcome, least), least)
    for by_weight in {False, is_weighted}:
        _refuse(_isolated_rows(engine, schema, _Rows.of(moments, by_weight), least), least)


def _is_small(counts: Any, least: int) -> Any:
    return (counts > 1e-6) & (counts < least - 1e-6)


def _refuse(groups: Iterator[tuple[str, float]], least: int) -> None:
    small: list[str] = []
    for name, count in groups:
        if _is_small(count, least):
            small.append(f"{name} ({count:.3g})")
        if len(small) > _MOST_LISTED:
            small[-1] = "and more"
            break
    if small:
        raise ValueError(
            f"The share is refused, because fewer than {least} rows have {', '.join(small)}, and "
            "its sums would all but show them. Merge rare levels, leave those rows out, or lower "
            "min_count (--min-count)."
        )


def _value_name(schema: Schema, term: int, value: float, values: Collection[float]) -> str:
    """Of a term, or after the last term, of the target."""
    if term == schema.n_terms:
        classes = schema.classes
        if classes and value == int(value):
            return f"the class {quoted(level_name(classes[int(value)]))}"
        return f"the target {value:g}"
    name = quoted(schema.terms[term])
    return f"{'not ' * (not value)}{name}" if set(values) <= {0, 1} else f"{name} = {value:g}"


def _rare_values(schema: Schema, tallies: Tallies) -> Iterator[tuple[str, float]]:
    # Two terms that split the rows alike, as g and its square do, give the counts of more values.
    splits = Counter(tuple(sorted(counts.values())) for counts in tallies.counts[:-1] if counts)
    for term, counts in enumerate(tallies.counts):
        if counts is None:
            continue
        is_counted = len(counts) <= _MOST_COUNTED_VALUES or splits[*sorted(counts.values())] > 1
        if is_counted or (term == schema.n_terms and schema.classes):
            yield from ((_value_name(schema, term, v, counts), n) for v, n in counts.items())
        else:
            ((usual, n_usual),) = counts.most_common(1)
            name = _value_name(schema, term, usual, counts)
            yield f"other than {name}", tallies.n_rows - n_usual


@dataclass(frozen=True)
class _Cells:
    """Groups of rows that one term, or the columns of one interaction, tell apart.

    Each term has a flag: that it has the higher of its two values, or else that it is not 0.

    Attributes
    ----------
    lows : the value of each term at which its flag is not set
    products : for an interaction of two-valued numbers, the terms whose flags make its own
    signs : each group's indicator, as a sum of flags
    outcomes : the name of each target's value that is counted. None stands for any but 0.
    ends : the lowest and the highest value of each column that has a few, with the column's term.
        A group's sum shows if nearly all its rows have one of them.
    are_discrete : whether the target and all terms have few values
    """

    lows: Array
    products: dict[int, list[int]]
    names: list[str]
    signs: Any
    outcomes: dict[float | None, str]
    ends: dict[str, tuple[int, float]]
    are_discrete: bool

    @classmethod
    def of(cls, schema: Schema, tallies: Tallies) -> _Cells:
        *values, targets = (sorted(counts or ()) for counts in tallies.counts)
        terms = [frozenset[str](), *parts_of(schema)[1:]]
        position = {term: j for j, term in enumerate(terms)}
        two_valued = {
            p: j for j, t in enumerate(terms) if len(t) == 1 < len(values[j]) < 3 for p in t
        }
        levels = {f"{name}[{v}]" for name, f in schema.factors.items() for v in f.levels}

        def name(part: str, is_high: bool) -> str:
            if (j := two_valued.get(part)) is None:
                return quoted(part)
            return _value_name(schema, j, values[j][is_high], values[j])

        groups: dict[str, dict[int, int]] = {}
        products = {}
        for j, term in list(enumerate(terms))[1:]:
            is_cell = term <= two_valued.keys()
            if is_cell and len(term) > 1 and any(values[two_valued[p]] != [0, 1] for p in term):
                products[j] = [two_valued[part] for part in term]
            for unset in _subsets(term - levels if is_cell else ()):
                # By inclusion and exclusion, as a reader of the share could.
                signs = {term - unset | some: (-1) ** len(some) for some in _subsets(unset)}
                if signs.keys() <= position.keys():
                    label = " and ".join(name(part, part not in unset) for part in sorted(term))
                    groups[label] = {position[cell]: sign for cell, sign in signs.items()}
        matrix: Any = sparse.lil_array((len(groups), len(terms)))
        for row, own in enumerate(groups.values()):
            matrix[row, list(own)] = list(own.values())
        is_counted = bool(targets) and (schema.classes is not None or len(targets) <= 2)
        outcomes: dict[float | None, str] = {0.0: "", None: "a target other than 0"}
        if is_counted:
            outcomes = {v: _value_name(schema, len(terms), v, targets) for v in targets}
        lows = np.array([own[0] if len(own) == 2 else 0.0 for own in values])
        are_discrete = is_counted and all(0 < len(own) <= _MOST_COUNTED_VALUES for own in values)
        ends = {
            f"other than {_value_name(schema, j, end, own)}": (j, end)
            for j, own in enumerate(values if is_counted else [*values, targets])
            for end in ((own[0], own[-1]) if len(own) > 2 else ())
        }
        return cls(lows, products, list(groups), matrix.tocsr(), outcomes, ends, are_discrete)

    def flags(self, design: Design) -> Design:
        """With the flags of the ``products`` after the terms."""
        parts: list[Part] = []
        for part in design.parts:
            lows = self.lows[part.terms]
            if isinstance(part, Dense):
                part = Dense((part.values != lows).astype(np.float64), part.terms)
            elif isinstance(part, Sparse):
                centred = part.ready(self.lows, np.empty(0)).values
                part = Sparse((centred != 0).astype(np.float64), part.terms)
            parts.append(part)
        flags, n_terms = Design(design.n_rows, design.n_terms, tuple(parts)), design.n_terms
        if not self.products:
            return flags
        made = [flags.columns(np.array(own)).prod(axis=1) for own in self.products.values()]
        extra = Sparse(sparse.csr_array(np.column_stack(made)), n_terms + np.arange(len(made)))
        parts.insert(design.dense is not None, extra)
        return Design(design.n_rows, n_terms + len(made), tuple(parts))

    @property
    def _own_flags(self) -> Array:
        own = np.arange(len(self.lows))
        own[list(self.products)] = len(own) + np.arange(len(self.products))
        return own

    def _crossed(self, grams: Array) -> Array:
        """The rows in each pair of groups. With weights, as many equal ones as are as precise."""
        own = np.ix_(self._own_flags, self._own_flags)
        return _effective(*(self.signs @ (self.signs @ gram[own]).T for gram in grams))

    def _pairs(self, counts: Array, least: int, *more: str) -> Iterator[tuple[str, float]]:
        for j, k in np.argwhere(np.triu(_is_small(counts, least), 1)):
            yield " and ".join([self.names[j], self.names[k], *more]), counts[j, k]

    def small(self, by_outcome: Array, off_ends: Array, least: int) -> Iterator[tuple[str, float]]:
        """From the sums of `_count_cells`."""
        total = self._crossed(by_outcome.sum(axis=0))
        yield from zip(self.names, total.diagonal(), strict=True)
        if _is_small(total.diagonal(), least).any():
            return
        yield from self._pairs(total, least)
        margins = [*zip(self.outcomes.values(), by_outcome[:, 0, 0], strict=True)]
        for name, margin in [*margins, *zip(self.ends, off_ends, strict=True)]:
            if name:
                counts = self.signs @ margin[self._own_flags]
                yield name, margin[0]
                yield from zip((f"{n} and {name}" for n in self.names), counts, strict=True)

    def small_by_outcome(self, by_outcome: Array, least: int) -> Iterator[tuple[str, float]]:
        """Cells of two groups and an outcome."""
        for outcome, grams in zip(self.outcomes.values(), by_outcome, strict=True):
            if self.are_discrete:
                yield from self._pairs(self._crossed(grams[:1]), least, outcome)


def _effective(counts: Array, weights: Array | None = None, squares: Array | None = None) -> Array:
    if weights is None or squares is None:
        return counts
    has_rows = (counts > 1e-6) & (squares > 0)
    return np.asarray(np.divide(weights**2, squares, out=counts.copy(), where=has_rows))


def _subsets(parts: Collection[str]) -> list[frozenset[str]]:
    return [
        frozenset(c) for size in range(len(parts) + 1) for c in combinations(sorted(parts), size)
    ]


def _count_cells(shard: Shard, cells: _Cells, is_weighted: bool) -> Several:
    """The flags' Gram matrices for each outcome, and their sums over the rows off each end.

    The first matrix counts rows. Any others sum their weights, and the squares of those.
    """
    size, scratch = len(cells.lows) + len(cells.products), shard.design.scratch()
    by_outcome = np.zeros((len(cells.outcomes), 3 if is_weighted else 1, size, size))
    off_ends = np.zeros((len(cells.ends), size))
    for block in shard.blocks():
        flags, repeats, weights = cells.flags(block.design), _repeats(block), _weights(block)
        for value, grams in zip(cells.outcomes, by_outcome, strict=True):
            rows = np.flatnonzero(block.target != 0 if value is None else block.target == value)
            for by, gram in zip((repeats, weights, weights**2 / repeats), grams, strict=False):
                if len(rows):
                    flags.take(rows).add_gram(by[rows], gram, scratch)
        for (term, end), sums in zip(cells.ends.values(), off_ends, strict=True):
            is_target = term == len(cells.lows)
            column = block.target if is_target else block.design.columns(np.array([term]))[:, 0]
            sums += flags.rmatvec(repeats * (column != end))
    return Several([by_outcome, off_ends])


def _can_solve_for_counts(engine: Engine) -> bool:
    """Whether the sums give as many equations as there are counts of distinct rows by outcome.

    The Hessian and the meat each give one for every independent product of two terms, and the means
    and the gradient one for every independent term. Each distinct row has two counts or more.
    """
    rows = np.unique(np.concatenate(engine.total("counting", _distinct_rows)), axis=0)
    if len(rows) > _MOST_PATTERNS:
        return bool(rows.shape[1] * (rows.shape[1] + 3) / 2 >= _MOST_PATTERNS)
    basis = linalg.orth(rows)
    n_products = np.linalg.matrix_rank(np.square(basis @ basis.T), hermitian=True)
    return bool(n_products + basis.shape[1] >= len(rows))


def _distinct_rows(shard: Shard) -> list[Array]:
    n_terms = shard.design.n_terms
    found = np.zeros((0, n_terms))
    for block in shard.runs(max(2**20 // n_terms, 1)):
        if len(found) <= _MOST_PATTERNS:
            keys = block.design.matvec(stream(0, "probes").random(n_terms))
            rows = block.design.take(np.unique(keys, return_index=True)[1])
            found = np.unique(np.vstack([found, rows.columns(np.arange(n_terms))]), axis=0)
    return [found]


@dataclass(frozen=True)
class _Rows:
    """Centred rows of the terms, the target and the offset, scaled by their weights if asked.

    The target counts, since one that follows a tariff in all rows but one shows that row.
    """

    mean: Array
    target_mean: float | None  # None for several classes, whose numbers are no amounts
    offset_mean: float
    by_weight: bool

    @classmethod
    def of(cls, moments: Moments, by_weight: bool) -> _Rows:
        target_mean = float(moments.target.mean) if moments.target.mean.size == 1 else None
        return cls(moments.terms.mean, target_mean, float(moments.offset.mean), by_weight)

    def runs(self, shard: Shard) -> Iterator[tuple[Shard, Array, Array]]:
        """Some rows with centred terms, their two other columns, and the weight of one repeat."""
        centre = np.zeros(len(self.mean))
        if (dense := shard.design.dense) is not None:
            centre[dense.terms] = self.mean[dense.terms]
        for run in shard.runs(max(2**20 // len(centre), 1), centre):
            others = np.zeros((len(run), 2))
            if self.target_mean is not None:
                others[:, 0] = run.target - self.target_mean
            if run.offset is not None:
                others[:, 1] = run.offset - self.offset_mean
            yield (
                run,
                others,
                _weights(run) / _repeats(run) if self.by_weight else np.ones(len(run)),
            )


def _gram(shard: Shard, rows: _Rows) -> Array:
    size, scratch = shard.design.n_terms, shard.design.scratch()
    of_terms, of_others = np.zeros((size, size)), np.zeros((size + 2, 2))
    for run, others, weights in rows.runs(shard):
        by = weights * _repeats(run)
        run.design.add_gram(by, of_terms, scratch)
        weighted = by[:, None] * others
        of_others += np.vstack([run.design.rmatvec(weighted), others.T @ weighted])
    return np.block([[of_terms, of_others[:size]], [of_others.T]])


def _isolated_rows(
    engine: Engine, schema: Schema, columns: _Rows, least: int
) -> Iterator[tuple[str, float]]:
    """A few rows on which alone some mixture of the columns is not 0, such as a difference of two.

    Each of k such rows that are alike has a leverage of at least 1 / k.
    """
    gram = engine.total("counting", _gram, columns)
    sizes = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1.0))
    variances, axes = np.linalg.eigh(gram / np.outer(sizes, sizes))
    kept = variances > 1e-11 * variances[-1]
    whitener = axes[:, kept] / np.sqrt(variances[kept])
    lowest = 1.0 / (least - 1) - _NEGLIGIBLE
    found = engine.total("counting", _high_leverage, columns, whitener / sizes[:, None], lowest)
    if not found:
        return
    rows, repeats = map(np.concatenate, zip(*found, strict=True))
    eigenvalues, mixtures = np.linalg.eigh((rows.T * repeats) @ rows)
    mixtures = mixtures[:, eigenvalues > 1.0 - _NEGLIGIBLE]  # those that are 0 on all other rows
    within, names = rows @ mixtures, [*schema.terms[1:], "the target", "the offset"]
    for row in within[np.square(within).sum(axis=1) >= lowest]:
        count = repeats[np.abs(within @ row) > 1e-3 * (row @ row)].sum()
        if _is_small(count, least):
            parts = np.abs(whitener @ mixtures @ row)[1:]
            mixed = list(compress(names, parts >= 0.1 * parts.max()))
            yield f"an unusual mixture of {listed(mixed)}", count
            return


def _high_leverage(
    shard: Shard, columns: _Rows, whitener: Array, lowest: float
) -> list[tuple[Array, Array]]:
    found = []
    for run, others, weights in columns.runs(shard):
        rows = (run.design.matvec(whitener[:-2]) + others @ whitener[-2:]) * np.sqrt(weights)[
            :, None
        ]
        if (is_high := np.einsum("ij,ij->i", rows, rows) >= lowest).any():
            found.append((rows[is_high], _repeats(run)[is_high]))
    return found


def refuse_many_terms(tallies: Tallies, n_terms: int, least: float) -> None:
    if tallies.n_rows < least * n_terms:
        raise ValueError(
            f"The share is refused, because {tallies.n_rows:,.0f} rows are fewer than {least:g} "
            f"for each of its {counted(n_terms, 'term')}, and its sums would all but show them. "
            "Use fewer terms, or lower min_rows_per_term (--min-rows-per-term)."
        )
