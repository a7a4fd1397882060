"""What the solvers are given and what they return, and how several fits share their rounds."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from greenlet import getcurrent, greenlet

from parerm._design import Basis
from parerm._engine.narrow import NarrowShards, total_without_centre
from parerm._engine.shards import Engine
from parerm._penalty import Penalty
from parerm._sandwich import Border, Sandwich
from parerm._shard.cluster_scores import ClusterScores
from parerm._shard.expansion import Expansion, Request
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sample import Extremes
from parerm._shard.sums import RowMeans, Several, gradient_sums
from parerm._solvers.checkpoint import Slot
from parerm._solvers.metrics import Nesting
from parerm._solvers.objective import Objective
from parerm._typing import Array
from parerm.losses._family import family_of

T = TypeVar("T")


@dataclass(frozen=True)
class Point:
    """Coefficients, with the mean loss of all rows there and its gradient. Neither is penalised."""

    theta: Array
    loss: float
    gradient: Array
    pearson: float = field(default=float("nan"), kw_only=True)


@dataclass(frozen=True)
class Undrawn:
    """What is known of the rows that a read's sample lacks.

    Attributes
    ----------
    root : R, where R'R is the Hessian by which the draw measured leverage
    means : those by which it measured a row's size
    """

    root: Array
    means: RowMeans
    extremes: Extremes = Extremes()

    def reach(self, step: Array) -> float:
        """The most that a step changes any of their predictors."""
        return float(np.sqrt(self.extremes.leverage) * np.linalg.norm(self.root @ step))


@dataclass(frozen=True)
class Reading:
    """The expansion of all rows in a basis, and a sample by leverage from the same read.

    Attributes
    ----------
    start : where its point came from, for the report
    """

    sums: Expansion
    basis: Basis
    sample: Shard
    undrawn: Undrawn
    start: str = "pilot"


@dataclass(frozen=True, kw_only=True)
class ReadScores:
    """The clusters' scores that a read summed at ``theta``, and the sample of the same read.

    Attributes
    ----------
    parts : references to them, on the workers
    in_floats : whether their columns may have been rounded to single precision
    places : those of their coefficients among all, if the read went on to find new levels
    aside : the scores of the rows that have such levels
    """

    model: Model
    theta: Array
    sample: Shard
    parts: Sequence[Any]
    in_floats: bool
    places: Array | None = None
    aside: ClusterScores = field(default_factory=ClusterScores)


@dataclass(frozen=True)
class Outline:
    """How the terms of a wide model lie.

    Attributes
    ----------
    block : the few terms whose Hessian is kept exactly, the intercept first
    factors : runs of terms of which a row has at most one
    nestings : among those, in the order of their parents, and each parent's best child first
    narrow : the same shards with their own terms alone, where that shortens the messages
    """

    block: Array
    factors: tuple[slice, ...] = ()
    nestings: tuple[Nesting, ...] = ()
    narrow: NarrowShards | None = None


@dataclass(frozen=True)
class Problem:
    """An objective over the rows of an engine.

    Attributes
    ----------
    n_rows : the rows that a sweep reads
    n_effective : the number of equally weighted rows that they are worth, or stand for
    is_sample : whether these rows stand for others too
    sample : a reweighted sample of them, if one was drawn while they were measured
    reading, null_reading, read_scores : what that read summed: of the model, of the null model,
        and by cluster
    view : what to do to each shard before a sweep
    run_sweep : where several fits share their rounds, what takes a sweep and returns its total
    """

    objective: Objective
    engine: Engine
    n_rows: int
    n_effective: float
    is_sample: bool = False
    sample: Shard | None = None
    reading: Reading | None = None
    null_reading: Reading | None = None
    read_scores: ReadScores | None = None
    view: Callable[[Shard], Shard] | None = None
    run_sweep: Callable[[Sweep], Any] | None = None
    outline: Outline | None = None

    @classmethod
    def pooled(cls, objective: Objective, engine: Engine) -> Problem:
        return cls(objective, engine, objective.moments.n_rows, objective.moments.n_effective)

    @classmethod
    def local(cls, objective: Objective, shard: Shard) -> Problem:
        """The same loss and penalty, with the mean taken over these rows alone."""
        weight = shard.weight
        n_effective = 1.0 / shard.meat_shares(weight).sum()
        return cls(objective, Engine.local(shard), len(shard), n_effective).with_weight(weight)

    def with_free(self, free: Array) -> Problem:
        return replace(self, objective=replace(self.objective, free=free))

    def with_penalty(self, penalty: Penalty) -> Problem:
        return replace(self, objective=replace(self.objective, penalty=penalty))

    def with_weight(self, total_weight: float) -> Problem:
        model = replace(self.objective.model, total_weight=total_weight)
        return replace(self, objective=replace(self.objective, model=model))

    def starting_from(self, solution: Solution) -> Problem:
        """With the solution at another penalty as a warm start."""
        loss = (solution.objective or self.objective).model.loss
        return replace(self, objective=replace(self.objective, warm=solution.theta, warm_loss=loss))

    def total(self, label: str, function: Callable[..., T], *arguments: Any) -> T:
        """The sum over the shards of ``function(shard, model, *arguments)``."""
        sweep = Sweep(label, function, (self.objective.model, *arguments), self.view)
        return cast(T, sweep.run(self.engine) if self.run_sweep is None else self.run_sweep(sweep))

    def total_by_term(self, label: str, function: Callable[..., T], *arguments: Any) -> T:
        """As ``total``, for a function that ``NarrowShards.total`` can take."""
        if self.outline is None or self.view is not None or self.run_sweep is not None:
            return self.total(label, function, *arguments)
        narrow = self.outline.narrow
        total = partial(total_without_centre, self.engine) if narrow is None else narrow.total
        return cast(T, total(label, function, self.objective.model, *arguments))

    @property
    def keeps_pearson(self) -> bool:
        """Any point may be the last, and a sweep for Pearson's statistic alone would be a read."""
        return not self.engine.is_cached and family_of(self.objective.model.loss).is_count

    def evaluate(self, theta: Array) -> Point:
        sums = self.total_by_term("gradient", gradient_sums, theta, self.keeps_pearson)
        return Point(theta, sums.value, sums.gradient, pearson=sums.pearson)

    def expand(self, theta: Array, request: Request) -> Expansion:
        return self.total("curvature", expand, theta, request)


@dataclass(frozen=True, kw_only=True)
class Goal:
    """When to stop.

    Attributes
    ----------
    needs_sandwich : whether the sandwich at the final point must come from all rows
    polish : whether to go on past ``tol`` while the distance keeps falling
    confirms : whether the last distance must be confirmed, as it need not be for a mere start
    is_quiet : whether this is a side calculation, whose points are not the fit's progress
    slot : where to keep each point, for a later run to go on from
    """

    tol: float
    max_iter: int
    needs_sandwich: bool = False
    polish: bool = False
    confirms: bool = True
    is_quiet: bool = False
    slot: Slot | None = None


@dataclass(frozen=True, kw_only=True)
class Solution:
    """Where a method stopped, in centred coordinates.

    Attributes
    ----------
    loss, pearson : the means of the loss and, if it was formed, of the squared Pearson residual
    means : the rows' means there
    n_flat : the rows whose loss is flat there, if they were counted
    remainder : the Newton step that is left, if there is a sandwich
    aliased : the coefficients dropped as combinations of earlier ones, as a mask
    separated : the coefficients, in the user's coordinates, with no finite estimate
    null_directions : matrices whose columns the aliased or separated terms leave undetermined
    is_complete : whether that separation predicts every row perfectly
    sample : a reweighted sample that has the rows of high leverage, if the fit drew one
    stages : the start and the kinds of step that ran, for the report
    residuals : ADMM's primal and dual residuals, with a row for each iteration
    null_loss : the mean loss of the model without features, if that has a minimiser
    correction : what a debiased mean added against its bias
    local_gap : how far the worst of an average's local fits is from its minimiser, over tol
    border : what the loss's extra parameters add to the sandwich, if they were estimated
    objective : F at those estimates
    gradient : of the mean loss, with the absorbed effects minimised over, under an L1 penalty
    """

    theta: Array
    loss: float
    n_iter: int
    converged: bool
    distance: float
    distance_is_estimate: bool
    remainder: Array
    aliased: Array
    separated: Array
    sandwich: Sandwich | None = None
    null_directions: tuple[Array, ...] = ()
    is_complete: bool = False
    pearson: float = float("nan")
    means: RowMeans = field(default_factory=RowMeans)
    n_flat: int = 0
    sample: Shard | None = None
    stages: tuple[str, ...] = ()
    residuals: Array | None = None
    null_loss: float | None = None
    correction: Array | None = None
    local_gap: float = 0.0
    border: Border | None = None
    objective: Objective | None = None
    gradient: Array | None = None

    def with_aliased(self, aliased: Array, directions: Array) -> Solution:
        return replace(self, aliased=aliased, null_directions=(*self.null_directions, directions))

    def n_fitted(self, objective: Objective) -> int:
        """The coefficients that the data had to determine: R's rank."""
        fitted = objective.free & ~self.aliased & ~objective.penalty.at_kink(self.theta)
        q = objective.model.n_outputs
        return int(fitted.reshape(-1, q).sum(axis=1).clip(max=max(q - 1, 1)).sum())


@dataclass(frozen=True)
class Sweep:
    """``function(view(shard), *arguments)``, to be added over the shards."""

    label: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    view: Callable[[Shard], Shard] | None = None

    def __call__(self, shard: Shard) -> Any:
        return self.function(shard if self.view is None else self.view(shard), *self.arguments)

    def run(self, engine: Engine) -> Any:
        viewed = engine if self.view is None else engine.through(self.view)
        return viewed.total(self.label, self.function, *self.arguments)


# A fit, which is given the function to call with each sweep that it needs.
Fit: TypeAlias = Callable[[Callable[[Sweep], Any]], Any]


def sweep_all(shard: Shard, sweeps: Sequence[Sweep]) -> Several:
    return Several([sweep(shard) for sweep in sweeps])


def in_one_round(engine: Engine, sweeps: dict[int, Sweep]) -> list[Any]:
    listed = list(sweeps.values())
    return engine.total(listed[0].label, sweep_all, listed).items


def interleave(fits: Sequence[Fit], answer: Callable[[dict[int, Sweep]], list[Any]]) -> list[Any]:
    """The fits' results. Each runs until it needs a sweep, and ``answer`` then serves them all.

    It gets the sweeps by the positions of their fits, and returns the totals in the same order.
    """
    runs = [greenlet(fit) for fit in fits]
    for run in runs:
        run.gr_context = contextvars.copy_context()
    results: dict[int, Any] = {}
    replies = dict.fromkeys(range(len(runs)), getcurrent().switch)
    try:
        while True:
            yielded = {k: runs[k].switch(reply) for k, reply in replies.items()}
            results |= {k: value for k, value in yielded.items() if runs[k].dead}
            sweeps = {k: value for k, value in yielded.items() if not runs[k].dead}
            if not sweeps:
                return [results[k] for k in range(len(runs))]
            replies = dict(zip(sweeps, answer(sweeps), strict=True))
    finally:
        # A suspended greenlet is never collected, and would hold on to the shards.
        for run in runs:
            run.throw()
