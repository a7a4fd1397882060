"""What a wide fit learns of its terms before the first step, to take fewer and lighter rounds.

It finds the factors, the pairs in which one is nested in the other, and the terms that each shard
has. These guide the steps and shorten the messages. The minimiser does not depend on them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from parerm._design import Codes, Design, Sparse, is_run
from parerm._engine.narrow import NarrowShards
from parerm._memory import count_bytes
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import Several, Sums
from parerm._solvers.metrics import Nesting
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Outline, Problem
from parerm._solvers.route import is_worth_renumbering
from parerm._typing import Array

T = TypeVar("T")
_MOST_BLOCK_TERMS = 128
_MOST_BLOCK_CELLS = 4e6
_SAMPLE_ROWS = 8000
# Every pair of factors is tried, so only this many are, the largest first.
_MOST_PAIRED_FACTORS = 48
_MOST_NESTINGS = 32
# A looser nesting leaves no direction so flat that it would slow the steps.
_LEAST_AGREEMENT = 0.5
_FEWEST_REPEATS = 20
# The driver holds the results of all narrow shards at once.
_MOST_GATHERED_CELLS = 1e8


def outlined(problem: Problem, *, narrows: bool = True) -> Problem:
    """With its outline, which takes one to three rounds."""
    if problem.outline is not None:
        return problem
    objective, engine = problem.objective, problem.engine
    may_narrow = narrows and engine.is_cached and engine.n_shards > 1
    found = _total(problem, "outline", _glance, problem.n_rows // _SAMPLE_ROWS + 1, may_narrow)
    rows, block = found.rows(len(objective.model.centre)), exact_block(objective)
    factors, narrow = _factors(objective, rows), None
    pairs = _nested_pairs([rows.codes_of(factor) for factor in factors[:_MOST_PAIRED_FACTORS]])
    pairs = pairs if objective.penalty.is_smooth else []
    spans = [(factors[child], factors[parent]) for child, parent in pairs]
    votes = _total(problem, "nested factors", _votes, spans).items if pairs else []
    nestings = [own.nesting(*pair, factors) for own, pair in zip(votes, pairs, strict=True)]
    most = _MOST_GATHERED_CELLS / objective.model.n_outputs / (len(block) + 2)
    may_narrow &= is_worth_renumbering(found.n_own_terms, engine.n_shards * rows.n_terms)
    if may_narrow and found.n_own_terms <= most and engine.can_cache(2 * found.n_bytes):
        narrow = NarrowShards.of(engine, np.union1d(block, np.flatnonzero(objective.model.centre)))
    return replace(problem, outline=Outline(block, tuple(factors), tuple(nestings), narrow))


def _total(problem: Problem, label: str, function: Callable[..., T], *arguments: Any) -> T:
    """Without the model's centre, which is as long as the coefficients."""
    model = replace(problem.objective.model, centre=np.zeros(0))
    bare = replace(problem, objective=replace(problem.objective, model=model))
    return bare.total(label, function, *arguments)


def exact_block(objective: Objective) -> Array:
    """The intercept and the full columns, whose Hessian is kept exactly."""
    is_full = objective.moments.is_dense | (objective.moments.typical != 0)
    most = min(_MOST_BLOCK_TERMS, int(_MOST_BLOCK_CELLS // len(objective.free)))
    # No ridge bounds the error of an unpenalised term, so those come first.
    is_unpenalised = objective.penalty.unpenalised[:: objective.model.n_outputs].copy()
    is_unpenalised[0] = False
    is_unpenalised &= is_unpenalised.sum() <= most
    wanted = np.append(np.flatnonzero(is_unpenalised), np.flatnonzero(is_full & ~is_unpenalised))
    return np.append(0, np.sort(wanted[:most]))


@dataclass(frozen=True)
class _Glance(Sums):
    """A few rows of each shard, and the totals of the shards' sizes.

    Attributes
    ----------
    parts : for each shard, the parts that are not dense. Of a factor's terms, only the two ends.
    """

    parts: list[list[Codes | Sparse]]
    n_own_terms: int
    n_bytes: int

    def rows(self, n_terms: int) -> Design:
        parts = [same[0].stack(same) for same in zip(*self.parts, strict=True)]
        for k, part in enumerate(parts):
            if isinstance(part, Codes):
                parts[k] = Codes(part.values, np.arange(part.terms[0], part.terms[1] + 1))
        return Design(parts[0].values.shape[0] if parts else 0, n_terms, tuple(parts))

    def __add__(self, other: _Glance) -> _Glance:
        total = super().__add__(other)
        same = zip(*total.parts, strict=True)
        return replace(total, parts=[[own[0].stack(own) for own in same]])


def _glance(shard: Shard, _: Model, stride: int, counts_terms: bool) -> _Glance:
    design, parts = shard.design, list[Codes | Sparse]()
    for part in design.without_dense().take(np.arange(0, len(shard), stride)).parts:
        if isinstance(part, Sparse):
            parts.append(part)
        elif isinstance(part, Codes) and is_run(part.terms):
            parts.append(Codes(part.values, part.terms[[0, -1]]))
    n_own_terms = len(design.used_terms()) if counts_terms else 0
    return _Glance([parts], n_own_terms, count_bytes(design))


def _factors(objective: Objective, rows: Design) -> list[slice]:
    """The runs of terms of which a row has at most one, those with most levels first."""
    factors = []
    for part in rows.parts:
        if isinstance(part, Codes):
            factors.append(slice(part.terms[0], part.terms[-1] + 1))
        elif isinstance(part, Sparse):
            factors += _runs_of_dummies(objective, part)
    # Hashed factors have more terms than levels.
    is_used = objective.moments.terms.mean != 0
    return sorted(factors, key=lambda factor: -np.count_nonzero(is_used[factor]))


def _runs_of_dummies(objective: Objective, part: Sparse) -> list[slice]:
    """Consecutive columns that add up to 1 in every row, as a one-hot encoder makes them."""
    spread, terms = objective.moments.terms, part.terms
    mean = spread.mean[terms]
    is_dummy = np.abs(spread.variance[terms] - mean * (1.0 - mean)) <= 1e-9 * mean
    totals, others = np.cumsum(np.where(is_dummy, mean, 0.0)), np.flatnonzero(~is_dummy)
    runs: list[slice] = []
    starts, ends = np.append(0, others + 1), np.append(others, len(terms))
    may_be_whole = np.append(0.0, totals)[ends] - np.append(0.0, totals)[starts] > 1.0 - 1e-9
    for start, end in zip(starts[may_be_whole], ends[may_be_whole], strict=True):
        while start < end and len(runs) < _MOST_PAIRED_FACTORS:
            wanted = totals[start] - mean[start] + 1.0
            stop = min(int(np.searchsorted(totals, wanted + 1e-10, "right")), end)
            is_whole = stop > start and abs(totals[stop - 1] - wanted) <= 1e-10
            if not (is_whole and is_run(terms[start:stop])):
                break
            if not (part.values[:, start:stop].sum(axis=1) == 1).all():
                break
            runs.append(slice(terms[start], terms[stop - 1] + 1))
            start = stop
    return runs


def _nested_pairs(codes: list[Array]) -> list[tuple[int, int]]:
    """Pairs of a finer factor and one that it all but decides, each parent's best child first."""
    orders = [np.argsort(own, kind="stable") for own in codes]
    # Pairs of rows that share a level, and the chance that any two rows do.
    repeats = [
        np.flatnonzero((np.diff(own[order]) == 0) & (own[order[1:]] > 0))
        for own, order in zip(codes, orders, strict=True)
    ]
    chances = [np.square(np.unique(own, return_counts=True)[1] / len(own)).sum() for own in codes]
    scores = np.zeros((len(codes), len(codes)))
    for child, parent in combinations(range(len(codes)), 2):
        if len(repeats[child]) >= _FEWEST_REPEATS and chances[parent] < 0.9:
            is_same = np.diff(codes[parent][orders[child]])[repeats[child]] == 0
            scores[child, parent] = (is_same.mean() - chances[parent]) / (1.0 - chances[parent])
    pairs = [
        (child, parent)
        for child, parent in np.argwhere(scores >= _LEAST_AGREEMENT).tolist()
        # A grandparent is reached through the parent.
        if 1.0 - np.minimum(scores[child], scores[:, parent]).max()
        > 1.5 * (1.0 - scores[child, parent])
    ]
    best = sorted(pairs, key=lambda pair: -scores[pair])[:_MOST_NESTINGS]
    return sorted(best, key=lambda pair: pair[1])


@dataclass(frozen=True)
class _Votes(Sums):
    """For each level of a child: its rows, its likeliest parent, and that one's lead in rows.

    They add up as in Boyer and Moore's majority vote.
    """

    counts: Array
    parents: Array
    leads: Array

    def __add__(self, other: _Votes) -> _Votes:
        parents = np.where(other.leads > self.leads, other.parents, self.parents)
        agree = self.parents == other.parents
        leads = np.where(agree, self.leads + other.leads, np.abs(self.leads - other.leads))
        return _Votes(self.counts + other.counts, parents, leads)

    def nesting(self, child: int, parent: int, factors: list[slice]) -> Nesting:
        levels = np.flatnonzero((self.leads[1:] > 0) & (self.parents[1:] > 0))
        # With a share of 1 - e, the lead is 1 - 2 e of the rows.
        shares = np.sqrt(self.leads[1:][levels] / self.counts[1:][levels], dtype=np.float64)
        shape = (factors[parent].stop - factors[parent].start, len(self.leads) - 1)
        cells = (self.parents[1:][levels] - 1, levels.astype(np.int32))
        return Nesting(child, parent, sparse.csc_array((shares, cells), shape=shape))


def _votes(shard: Shard, _: Model, pairs: list[tuple[slice, slice]]) -> Several:
    spans = {factor.start: factor for pair in pairs for factor in pair}
    codes = {start: shard.design.codes_of(factor) for start, factor in spans.items()}
    return Several([_vote(codes[c.start], codes[p.start], c.stop - c.start + 1) for c, p in pairs])


def _vote(children: Array, parents: Array, size: int) -> _Votes:
    children = children.astype(np.intp)
    counts, chosen = np.bincount(children, minlength=size), np.zeros(size, np.int32)
    chosen[children] = parents
    strays = np.flatnonzero(chosen.take(children) != parents)
    misses = np.bincount(children[strays], minlength=size)
    # Where the first guess was itself a stray, guess again among the other rows.
    if len(again := strays[(2 * misses > counts).take(children[strays])]):
        chosen[children[again]] = parents[again]
        misses = np.bincount(children[chosen.take(children) != parents], minlength=size)
    leads = np.maximum(counts - 2 * misses, 0)
    return _Votes(counts.astype(np.float32), chosen, leads.astype(np.float32))
