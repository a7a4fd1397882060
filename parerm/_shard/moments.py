"""Sums that need no coefficients: means and variances, sums of the target, and counts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parerm._design import Codes, Sparse
from parerm._memory import reused_array
from parerm._shard.model import Backend, choose_backend
from parerm._shard.rows import Shard, class_totals
from parerm._shard.sums import Sums, take_terms
from parerm._sharing import once
from parerm._typing import Array
from parerm.losses import Loss, Poisson
from parerm.losses._family import family_of
from parerm.losses._ordinal import count_thresholds
from parerm.losses._probes import check_derivatives

PROBE_ROWS = 33
# Vectors of this length stay in the cache.
_RUN_ROWS = 65_536
_CHECKED_ROWS = 64


@dataclass(frozen=True)
class Spread:
    """A weighted mean and variance, of each of several columns."""

    mean: Array
    variance: Array

    def blend(self, other: Spread, share: float) -> Spread:
        """The spread of both together, where ``share`` of the weight is the other's."""
        gap = other.mean - self.mean
        within = (1.0 - share) * self.variance + share * other.variance
        return Spread(self.mean + share * gap, within + share * (1.0 - share) * gap**2)

    def rms(self, about: Array | float = 0.0) -> Array:
        return np.asarray(np.sqrt(self.variance + np.square(self.mean - about)))


@dataclass(frozen=True)
class Moments:
    """What the solvers need to know of the rows before they start.

    Attributes
    ----------
    n_rows : the rows stored
    n_effective : the number of equally weighted rows that would give as precise a mean
    least_weight : of any row, or under frequency weights of any repeat
    target : with an output for each class, that of the classes' dummies
    typical : a value of each dense or full column that outliers do not move, 0 for other terms
    row_cost : the work of a row in a product, in dense cells
    is_dense, is_single : which terms are stored dense, and which in single precision
    backends : those of the machines that measured the rows
    class_shares : of ordered classes. A threshold's term has the moments of the class below it.
    """

    n_rows: int
    weight: float
    n_effective: float
    terms: Spread
    target: Spread
    offset: Spread
    typical: Array
    row_cost: float
    is_dense: Array
    is_single: Array
    targets: TargetSums
    least_weight: float = 1.0
    backends: frozenset[str] = field(default=frozenset(), compare=False)
    class_shares: Array | None = None

    @property
    def rounding(self) -> Array:
        """The size of the rounding error in each term's column."""
        precision = np.where(self.is_single, np.finfo(np.float32).eps, 16 * np.finfo(float).eps)
        return np.multiply(precision, self.terms.rms())

    def in_terms(self, taken: Array) -> Moments:
        """Of the same rows with other terms, as in ``take_terms``."""
        return replace(
            self,
            terms=Spread(
                take_terms(self.terms.mean, taken), take_terms(self.terms.variance, taken)
            ),
            typical=take_terms(self.typical, taken),
            is_dense=take_terms(self.is_dense, taken),
            is_single=take_terms(self.is_single, taken),
        )

    def of_intercept(self) -> Moments:
        """With any thresholds."""
        size = 1 if self.class_shares is None else len(self.class_shares)
        constant = self.in_terms(np.arange(size))
        return replace(constant, row_cost=0.0, is_dense=np.zeros(size, dtype=bool))

    @property
    def by_class(self) -> Array | None:
        """The classes' shares of the weight, in a multinomial or an ordinal model."""
        return self.target.mean if self.target.mean.ndim else self.class_shares

    def __add__(self, other: Moments) -> Moments:
        if not other.n_rows or not self.n_rows:
            return other if other.n_rows else self
        weight, n_rows = self.weight + other.weight, self.n_rows + other.n_rows
        share, classes = other.weight / weight, None
        if self.class_shares is not None and other.class_shares is not None:
            classes = (1.0 - share) * self.class_shares + share * other.class_shares
        with np.errstate(over="ignore", invalid="ignore"):
            return Moments(
                n_rows,
                weight,
                1.0 / ((1.0 - share) ** 2 / self.n_effective + share**2 / other.n_effective),
                self.terms.blend(other.terms, share),
                self.target.blend(other.target, share),
                self.offset.blend(other.offset, share),
                self.typical if share <= 0.5 else other.typical,
                (self.row_cost * self.n_rows + other.row_cost * other.n_rows) / n_rows,
                self.is_dense,
                self.is_single | other.is_single,
                self.targets + other.targets,
                min(self.least_weight, other.least_weight),
                self.backends | other.backends,
                classes,
            )


def measure(shard: Shard, loss: Loss | None = None, n_outputs: int = 1) -> Moments:
    """One sweep. A value that is not finite shows in the variances."""
    design, weight = shard.design, shard.weight
    is_dense, is_single = np.zeros((2, design.n_terms), dtype=bool)
    for part in design.parts:
        is_dense[part.terms] = part is design.dense
        is_single[part.terms] = part.values.dtype == np.float32
    with np.errstate(over="ignore", invalid="ignore"):
        backend, columns = choose_backend(1), (design.parts, shard.weights)
        terms, typical = once(
            ("terms", len(shard), design.n_terms), columns, lambda: _of_terms(shard, backend)
        )
        by = None if shard.weights is None else shard.shares(weight)
        target, offset = _spread(shard.target, by), _spread(shard.offset, by)
        if n_outputs > 1 and len(shard):
            by_class = np.bincount(shard.target.astype(np.intp), shard.weights, n_outputs) / weight
            target = Spread(by_class, by_class * (1.0 - by_class))
    classes = None
    if count := count_thresholds(loss):
        classes = class_totals(shard, count + 1) / (weight or 1.0)
        terms = Spread(terms.mean.copy(), terms.variance.copy())
        terms.mean[1 : count + 1] = classes[:-1]
        terms.variance[1 : count + 1] = (classes * (1.0 - classes))[:-1].clip(min=0.0)
    n_effective, least = weight, 1.0
    if shard.weights is not None and len(shard):
        least = float((shard.weights / (1.0 if shard.repeats is None else shard.repeats)).min())
        n_effective = 1.0 / float(shard.meat_shares(weight).sum())
    return Moments(
        len(shard),
        weight,
        n_effective,
        terms,
        target,
        offset,
        typical,
        design.row_cost,
        is_dense,
        is_single,
        target_sums(shard, loss) if loss is not None else TargetSums(),
        least,
        frozenset([backend.name]),
        classes,
    )


def _of_terms(shard: Shard, backend: Backend) -> tuple[Spread, Array]:
    """With their typical values."""
    design, weight = shard.design, shard.weight
    typical, dwarfs = _probe(shard)
    shift = typical if dwarfs else None
    sums, scratch = np.zeros((2, design.n_terms)), design.scratch()
    shares = np.empty(0)
    for block in backend.moment_blocks(shard, shift):
        if shard.weights is not None or len(shares) < len(block):
            shares = block.shares(weight)
        sums += block.design.moments(shares[: len(block)], scratch)
    first, second = sums
    variance = np.maximum(second - first**2, 0.0)
    if shift is not None:
        first += shift
    first[0], variance[0] = 1.0, 0.0
    return Spread(first, variance), typical


def _probe(shard: Shard) -> tuple[Array, bool]:
    """The medians of a few rows, and whether any dwarfs its column's range."""
    typical, ranges = np.zeros((2, shard.design.n_terms))
    probe = shard.design.take(np.arange(0, len(shard), max(len(shard) // PROBE_ROWS, 1)))
    for part in probe.parts if len(shard) else ():
        if isinstance(part, Codes):
            continue
        values: Any = part.values
        terms = part.terms
        if isinstance(part, Sparse):
            full = np.flatnonzero(np.bincount(values.indices) == probe.n_rows)
            values, terms = values[:, full].toarray(), terms[full]
        rows = np.sort(values.astype(np.float64), axis=0)
        typical[terms], ranges[terms] = rows[len(rows) // 2], rows[-1] - rows[0]
    return typical, bool((np.abs(typical) > 1e3 * ranges).any())


def _spread(values: Array | None, shares: Array | None) -> Spread:
    if values is None or not len(values):
        return Spread(np.zeros(()), np.zeros(()))
    # Measured from one of the values, so that a constant has a variance of exactly 0.
    total, weight = Spread(np.zeros(()), np.zeros(())), 0.0
    scratch = reused_array((min(len(values), _RUN_ROWS),))
    for start in range(0, len(values), _RUN_ROWS):
        run = values[start : start + _RUN_ROWS]
        gaps = np.subtract(run, values[0], out=scratch[: len(run)])
        by = None if shares is None else shares[start : start + _RUN_ROWS]
        if not (own := len(gaps) if by is None else by.sum()):
            continue
        mean = (gaps.sum() if by is None else np.dot(by, gaps)) / own
        gaps -= mean
        variance = np.dot(gaps if by is None else by * gaps, gaps) / own
        weight += own
        total = total.blend(Spread(mean, variance), own / weight)
    return Spread(np.asarray(values[0] + total.mean), np.asarray(total.variance))


@dataclass(frozen=True)
class TargetSums(Sums):
    """Weighted sums that need no coefficients.

    Attributes
    ----------
    lowest, constant : as in ``FitTotals``
    exposure, target_offset : the weighted sums of ``exp(offset)`` and ``y * offset``, which give
        a Poisson null model without another read; NaN for other losses
    """

    n_observations: float = 0.0
    lowest: float = 0.0
    constant: float = 0.0
    exposure: float = 0.0
    target_offset: float = 0.0


def target_sums(shard: Shard, loss: Loss) -> TargetSums:
    if not len(shard):
        return TargetSums()
    y, weights, repeats = shard.target, shard.weights, shard.repeats
    if not family_of(loss).is_built_in:
        check_derivatives(loss, y[:: max(len(y) // _CHECKED_ROWS, 1)])

    def total(values: Array | float, by: Array | None) -> float:
        if not np.ndim(values) and not values:
            return 0.0
        values = np.broadcast_to(values, y.shape)
        return float(values.sum() if by is None else np.dot(by, values))

    n_observations = float(len(y) if repeats is None else repeats.sum())
    # Labels can be fitted exactly, and their likelihood has no constant.
    runs = (y[start : start + _RUN_ROWS] for start in range(0, len(y), _RUN_ROWS))
    scratch = reused_array((min(len(y), _RUN_ROWS),))
    if family_of(loss).takes_labels and all(
        (r == np.rint(r, scratch[: len(r)])).all() for r in runs
    ):
        return TargetSums(n_observations, exposure=np.nan)
    prior = 1.0 if weights is None else weights if repeats is None else weights / repeats
    exposure = target_offset = np.nan
    if type(loss) is Poisson and shard.offset is not None:
        exposure = total(np.exp(shard.offset), weights)
        target_offset = total(y * shard.offset, weights)
    lowest = (
        0.0 if family_of(loss).is_quadratic else total(family_of(loss).lowest_value(y), weights)
    )
    constant = family_of(loss).constants(y, prior)
    return TargetSums(n_observations, lowest, total(constant, repeats), exposure, target_offset)


def even_powers(shard: Shard) -> Array:
    """Each column's sums of squares and of fourth powers, about its mean if it is dense."""
    sums = np.zeros((2, shard.design.n_terms))
    with np.errstate(over="ignore", invalid="ignore"):
        for part in (part for block in shard.blocks() if len(block) for part in block.design.parts):
            if not isinstance(part, Codes):
                values: Any = part.values.astype(np.float64)
                squares = (
                    values if isinstance(part, Sparse) else values - values.mean(axis=0)
                ) ** 2
                sums[:, part.terms] += [squares.sum(axis=0), (squares**2).sum(axis=0)]
    return sums
