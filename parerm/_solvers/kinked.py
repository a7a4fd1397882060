"""The exact minimiser of a kinked loss, from a read that keeps only the rows near the kink.

The other rows add a linear term, which is nowhere above their loss. If the minimiser of that bound
is so near that none of them can have crossed its kink, it is F's own: Portnoy and Koenker (1997),
with a proof in place of their second pass. Failing that, the read's sample gives a better point.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy import linalg

from parerm._cached import cached_property
from parerm._design import Basis
from parerm._memory import JOINED
from parerm._sandwich import Sandwich
from parerm._shard.columns import Columns
from parerm._shard.expansion import Expansion
from parerm._shard.grams import expand
from parerm._shard.model import Model
from parerm._shard.rows import Shard, Spillable
from parerm._shard.sample import Extremes
from parerm._shard.screening import Screen, sums_in
from parerm._shard.sums import RowMeans
from parerm._solvers.density import Density, bread_of, usual_gap, with_ties
from parerm._solvers.interior_point import Kinks, Optimum, Program
from parerm._solvers.newton import Iterate, descend
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Reading, Solution, Undrawn
from parerm._solvers.rank import Rank, find_rank, moved_by
from parerm._solvers.route import Steps, kinked_sample_size
from parerm._solvers.sampled import draw_sample
from parerm._solvers.screen_plan import Pull, plan_screen, smooth_hessian
from parerm._typing import Array
from parerm.losses._kinked import WithTies

# A step may move the predictors by this many times the widest gap. It keeps a bound finite.
_BOX = 30.0
# Of its walls, beside the most that the rows can pull.
_STEEPNESS = 10.0
# What F may exceed its lower bound by, as a share of the usual gap.
_MOST_EXCESS = 1e-11
# Gaps that shrink by more than this were rounded too coarsely at the start.
_MOST_SHRINKAGE = 1e-4
_MOST_REREADS = 3
_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True, kw_only=True)
class ScreenedReading(Reading):
    """``loss`` is as the read saw it."""

    loss: WithTies


@dataclass(frozen=True, kw_only=True)
class KinkedSolution(Solution):
    """The density, like the sandwich, is that at the minimiser, and only there if asked for."""

    density: Density | None


def solve_kinked(problem: Problem, goal: Goal, pull: Pull | None = None) -> Solution:
    here, rank, start = _first_read(problem, replace(goal, polish=False), pull)
    descent = descend(here)
    assert isinstance(descent.end, Screened)
    solution = descent.end.solution(descent.n_iter + 1)
    solution = replace(solution, stages=(start, f"{Steps.INTERIOR} steps"))
    if rank is None or not rank.aliased.any():
        return solution
    return solution.with_aliased(rank.aliased, rank.unit_directions)


def pooled_fit(problem: Problem, goal: Goal) -> Solution:
    """To measure other methods by, since a kinked loss's gradient is too rough to tell."""
    goal = replace(goal, needs_sandwich=True, max_iter=100, is_quiet=True)
    with problem.engine.meter.checking():
        return solve_kinked(problem, goal)


def beside_minimiser(problem: Problem, pooled: Solution, theta: Array) -> Solution:
    """Another point, with its distance from the pooled fit and that fit's sandwich."""
    assert pooled.sandwich is not None
    with problem.engine.meter.checking():
        step, loss = pooled.theta - theta, problem.evaluate(theta).loss
    distance = pooled.sandwich.step_length(step)
    return replace(pooled, theta=theta, loss=loss, distance=distance, remainder=step, n_iter=1)


def _first_read(
    problem: Problem, goal: Goal, pull: Pull | None
) -> tuple[Screened, Rank | None, str]:
    objective, reading = problem.objective, problem.reading
    size = kinked_sample_size(problem)
    rows = draw_sample(problem, size) if reading is None else reading.sample
    rank = None
    if pull is None:
        # Terms that a sample tells apart are not aliased.
        rank = None if rows is None else find_rank(Problem.local(objective, rows), objective.start)
        if rank is None or rank.aliased.any():
            rank, reading = find_rank(problem, objective.start), None
        problem = problem.with_free(rank.basis.free)
    if isinstance(reading, ScreenedReading):
        here = Screened(goal=goal, problem=problem, reading=reading, tilts=np.zeros(2))
        return here, rank, f"{reading.start} start"
    basis = Basis.identity(objective.free) if rank is None else rank.basis
    if rows is None or not size:
        theta = np.where(basis.free, objective.start, 0.0) if pull is None else pull.anchor
        model = replace(objective.model, loss=with_ties(objective, theta))
        screen, start = Screen(model=model, theta=theta, request=sums_in(basis)), "all rows"
    else:
        screen = _pilot_screen(problem.objective, rows, problem.n_rows, basis, pull)
        start = "pilot start"
    return Screened.read(problem, goal, screen, pull), rank, start


def first_screen(objective: Objective, rows: Shard) -> Screen | None:
    """For a first read. None unless this sample tells all terms apart."""
    assert rows.chances is not None
    if (rank := find_rank(Problem.local(objective, rows), objective.start)).aliased.any():
        return None
    return _pilot_screen(objective, rows, float(np.sum(1.0 / rows.chances)), rank.basis)


def _pilot_screen(
    objective: Objective, rows: Shard, n_rows: float, basis: Basis, pull: Pull | None = None
) -> Screen:
    """Around the fit of a reweighted sample, and as wide as that may be off."""
    own = replace(rows, chances=None, repeats=None)
    goal = Goal(tol=1.0, max_iter=10, is_quiet=True)
    pilot = solve_kinked(Problem.local(objective, own), goal, pull)
    return plan_screen(objective, rows, n_rows, basis, pull, pilot.theta)


@dataclass(frozen=True)
class ScreenedRows(Spillable):
    """What a screen gave on some shards."""

    sums: Expansion
    samples: tuple[Shard, ...] = field(metadata=JOINED)
    extremes: Extremes
    tilts: Array

    def __add__(self, other: ScreenedRows) -> ScreenedRows:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return ScreenedRows(*(mine + theirs for mine, theirs in pairs))

    def scaled(self, factor: float) -> ScreenedRows:
        """As if the total weight had been this many times smaller."""
        return replace(self, sums=self.sums.scaled(factor), tilts=factor * self.tilts)

    def reading(self, screen: Screen) -> ScreenedReading:
        undrawn = replace(undrawn_by_screen(screen), extremes=self.extremes)
        sample = Shard.stack(self.samples)
        return ScreenedReading(self.sums, screen.basis, sample, undrawn, loss=screen.loss)


def screened_rows(shard: Shard, model: Model, screen: Screen) -> ScreenedRows:
    screen = replace(screen, model=replace(screen.model, total_weight=model.total_weight))
    sums, picks, tilts = screen.read(shard)
    rows = shard.take(picks.rows).drawn_with(picks.chances)
    return ScreenedRows(sums, (rows,), picks.extremes, tilts)


def undrawn_by_screen(screen: Screen) -> Undrawn:
    """Its ``reach`` is at most 1 for a step that takes no row across the kink but those kept."""
    free = screen.basis.free
    root = np.zeros((np.count_nonzero(free), len(free)))
    if screen.root is not None:
        root[:, free] = np.linalg.inv(screen.root[free])
    return Undrawn(root, RowMeans())


@dataclass(frozen=True)
class _End:
    """The minimiser of some rows' losses and a linear term."""

    theta: Array
    optimum: Optimum
    is_minimiser: bool


@dataclass(frozen=True, kw_only=True)
class Screened(Iterate):
    """A point at which the rows were read. ``tilts`` and ``tie_sides`` are as in ``Screen``.

    ``trust`` is the size of the box within which its sample's estimate of F is followed.
    ``n_rereads`` counts the earlier reads at this very point.
    """

    kind = Steps.INTERIOR
    most_trials = 8

    problem: Problem
    reading: ScreenedReading
    tilts: Array
    tie_sides: Array | None = None
    pull: Pull | None = None
    n_reads: int = 1
    trust: float = 1.0
    n_rereads: int = 0

    @classmethod
    def read(
        cls, problem: Problem, goal: Goal, screen: Screen, pull: Pull | None, n_reads: int = 1
    ) -> Screened:
        total = problem.total("screening", screened_rows, screen)
        return cls(
            goal=goal,
            problem=problem,
            reading=total.reading(screen),
            tilts=total.tilts,
            tie_sides=screen.tie_sides,
            pull=pull,
            n_reads=n_reads,
        )

    @property
    def theta(self) -> Array:
        return self.reading.sums.point

    @property
    def _loss(self) -> WithTies:
        return self.reading.loss

    @property
    def _chances(self) -> Array:
        assert self.reading.sample.chances is not None
        return self.reading.sample.chances

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.reading.sample, self.problem.objective.model, self.reading.basis)

    @cached_property
    def _eta(self) -> Array:
        return self._columns.predictor(self.theta)

    @cached_property
    def _gaps(self) -> Array:
        return self._loss.gaps(self.reading.sample.target, self._eta)

    @cached_property
    def _gradients(self) -> Array:
        return self._loss.gradient(self.reading.sample.target, self._eta)

    @cached_property
    def _shares(self) -> Array:
        """With each row standing for those that were not drawn."""
        return self.reading.sample.shares(self.problem.objective.model.total_weight)

    @cached_property
    def _gram(self) -> Array:
        return self._columns.gram(self._shares)

    def _penalty(self, theta: Array) -> float:
        value = self.problem.objective.penalty.value(theta)
        if self.pull is None:
            return value
        gap = theta - self.pull.anchor
        return value + 0.5 * float(gap @ self.pull.matrix @ gap)

    @property
    def value(self) -> float:
        return self.reading.sums.loss + self._penalty(self.theta)

    def _minimised(self, rows: Array, shares: Array, tilt: Array, box: Array) -> _End:
        """With these rows' own losses in place of their part of the read's gradient.

        No coefficient moves further than ``box``.
        """
        objective, basis, theta = self.problem.objective, self.reading.basis, self.theta
        sample, columns, sizes = self.reading.sample, self._columns, self._sizes
        if len(rows) < len(sample):
            sample = sample.take(rows)
            columns = Columns(sample, objective.model, basis)
        smooth = objective.penalty.gradient(theta)
        if self.pull is not None:
            smooth = smooth + self.pull.matrix @ (theta - self.pull.anchor)
        gradient = (self.reading.sums.gradient + tilt + basis.project(smooth))[basis.free]

        boxed, jumps = np.flatnonzero(basis.free), objective.penalty.jumps / sizes
        lasso, walls = np.flatnonzero(basis.free & (jumps > 0)), (box * sizes)[boxed]
        steepness = _STEEPNESS * (1.0 + np.abs(smooth / sizes) + jumps)[boxed]
        positions, scales = np.concatenate([boxed, boxed, lasso]), np.sqrt(self._gram.diagonal())
        program = Program(
            columns=columns,
            gradient=gradient - columns.transposed(shares * self._gradients[rows]),
            hessian=smooth_hessian(objective, basis, self.pull),
            of_rows=Kinks(self._gaps[rows], self._loss.levels(sample.target), shares),
            of_coefficients=Kinks(walls, np.ones(len(boxed)), steepness)
            + Kinks(-walls, np.zeros(len(boxed)), steepness)
            + Kinks((theta * sizes)[lasso], np.full(len(lasso), 0.5), jumps[lasso]),
            positions=positions,
            sizes=sizes[positions],
            scales=np.where(scales > 0, scales, sizes[basis.free]),
        )
        optimum = program.solve()
        end = theta + basis.expand(optimum.step)
        if (np.abs(end - theta) > 0.99 * box)[boxed].any():
            return _End(end, optimum, is_minimiser=False)

        # The method only approaches the kinks. Gaps formed afresh keep no rounding of the start's.
        closer, on_kinks = program.closer(optimum.is_tied), end
        for _ in range(3):
            gaps = self._loss.gaps(sample.target, columns.predictor(on_kinks))
            own = [np.zeros(2 * len(boxed)), (on_kinks * sizes)[lasso]]
            on_kinks = on_kinks + basis.expand(closer(np.concatenate([gaps, *own])))
        usual = usual_gap(gaps, with_ties(objective, on_kinks).width)
        on_kinks[lasso[optimum.is_tied[len(rows) + 2 * len(boxed) :]]] = 0.0
        on_kinks[np.abs(on_kinks * sizes) <= _EPS * usual] = 0.0
        step = basis.coordinates(on_kinks - theta)[basis.free]
        if program.change(step) <= optimum.change + optimum.noise:
            end = on_kinks
        is_resolved = not 0 < usual < _MOST_SHRINKAGE * usual_gap(self._gaps[rows], 0.0)
        return _End(end, optimum, optimum.is_solved and is_resolved)

    @cached_property
    def _sizes(self) -> Array:
        objective = self.problem.objective
        return np.asarray(np.sqrt(objective.typical_diagonal / objective.typical_curvature))

    @cached_property
    def _unit_box(self) -> Array:
        """What moves the predictors by a large gap, in the direction that moves them least."""
        objective, basis = self.problem.objective, self.reading.basis
        # No minimiser lies far along a direction that only a penalty sees.
        held = np.where(objective.penalty.unpenalised, 1e-14, 1e-2) * self._sizes**2
        gram = self._gram + np.diag(held[basis.free])
        spreads = np.linalg.norm(bread_of(gram, basis).whitener, axis=1)
        gap = 3.0 * usual_gap(self._gaps, self._loss.width) or 1.0
        return np.asarray(gap * np.maximum(spreads, 1.0 / self._sizes))

    @cached_property
    def _wide_box(self) -> Array:
        widest = np.abs(self._gaps).max(initial=0.0) / (usual_gap(self._gaps, 0.0) or 1.0)
        return np.asarray(_BOX * self.trust * max(widest, 1.0) * self._unit_box)

    @cached_property
    def _bound(self) -> _End:
        """Of a function that is nowhere above F, and equal to it here."""
        rows = np.flatnonzero((self._chances == 1) | (np.abs(self._gaps) <= self._loss.width))
        # No proof reaches beyond the screen. It knows nothing of the terms that the read has found.
        box, root = self._wide_box.copy(), self.reading.undrawn.root
        if (is_screened := root.any(axis=0)).any():
            box[is_screened] = 2.0 * np.linalg.norm(np.linalg.inv(root[:, is_screened]), axis=1)
        # Where ties pin a coefficient the screen is flat, and the box must still hold rounding.
        box = np.maximum(box, 1e-7 * self._unit_box)
        return self._minimised(rows, (self._shares * self._chances)[rows], self.tilts[0], box)

    @cached_property
    def _estimate(self) -> _End:
        """Of the sample's estimate of F."""
        if not self.reading.undrawn.root.any():
            return self._bound
        if self._bound.is_minimiser:
            eta = self._columns.predictor(self._bound.theta)
            has_moved = self._loss.gradient(self.reading.sample.target, eta) != self._gradients
            if not has_moved[self._chances < 1].any():
                return self._bound
        return self._minimised(
            np.arange(len(self._shares)), self._shares, self.tilts[1], self.trust * self._unit_box
        )

    @cached_property
    def _minimiser(self) -> Array | None:
        """F's own, if the bound proves one."""
        end = self._bound
        if not end.is_minimiser:
            return None
        if self.reading.undrawn.reach(end.theta - self.theta) <= 1.0:
            return end.theta
        usual = usual_gap(self._gaps, self._loss.width)
        is_reached = -end.optimum.change <= _MOST_EXCESS * usual + 1e-2 * self._loss.width
        return self.theta if is_reached else None

    @property
    def is_final(self) -> bool:
        return self._minimiser is not None

    @property
    def is_near(self) -> bool:
        """Only a proof will do."""
        return False

    @cached_property
    def distance(self) -> float:
        if self.is_final:
            return 0.0
        return self._sandwich(self.theta)[0].step_length(self._estimate.theta - self.theta)

    def show_progress(self) -> None:
        theta = self.theta if self._minimiser is None else self._minimiser
        self.problem.engine.meter.reached(theta, self.distance)

    def trial(self, length: float) -> Screened:
        end, problem = self._estimate, self.problem
        theta = end.theta if length == 1 else self.theta + length * (end.theta - self.theta)
        screen = plan_screen(
            problem.objective,
            self.reading.sample,
            problem.n_rows,
            self.reading.basis,
            self.pull,
            theta,
            known=self._gradients,
            sides=None if end is self._bound else end.optimum.sides,
            tie_sides=self.tie_sides,
            n_reads=self.n_reads,
        )
        if (self._chances == 1).all() and len(self._chances) == problem.n_rows:
            screen = replace(screen, root=None)
        trust = (length or 0.1) * self.trust * (1.0 if end.is_minimiser else 4.0)
        read = Screened.read(problem, self.goal, screen, self.pull, self.n_reads + 1)
        return replace(read, trust=trust)

    def accepts(self, trial: Screened) -> bool:
        """A point that is a little worse may still have rows that prove the minimiser."""
        noise = 1e-13 * abs(self.value) + self._loss.width
        if trial.value <= self.value + noise or trial.is_final:
            return True
        if self.n_reads > 4 or not trial._estimate.is_minimiser:
            return False
        return trial.value + trial._estimate.optimum.change <= self.value + noise

    def shortened(self, length: float, trial: Screened) -> float:
        """To where F would stop falling, if it had a single kink on the way."""
        if self.n_rereads < 2 and (self._chances[np.abs(self._gaps) <= self._loss.width] < 1).any():
            return 0.0
        gain = -length * self._estimate.optimum.change
        return length * min(max(gain / (gain + trial.value - self.value), 1e-3), 0.5)

    def fallback(self) -> Screened | None:
        """A sample of too few ties can mistake their minimiser, so this point is read again."""
        if self.n_rereads >= _MOST_REREADS:
            return None
        return replace(self.trial(0.0), n_rereads=self.n_rereads + 1)

    def updated(self, trial: Screened) -> Screened:
        return trial

    def _sums_at(self, theta: Array, loss: WithTies) -> Expansion:
        """Exact, at a point where only kept rows have changed sides."""
        sample, model = self.reading.sample, self.problem.objective.model
        gradients = loss.gradient(sample.target, self._columns.predictor(theta))
        rows = np.flatnonzero((gradients != self._gradients) & (self._chances == 1))
        moved = sample.take(rows)
        request = sums_in(self.reading.basis)
        before = expand(moved, replace(model, loss=self._loss), self.theta, request)
        after = expand(moved, replace(model, loss=loss), theta, request)
        rest = self.reading.sums - before
        rise = np.dot(rest.gradient, self.reading.basis.coordinates(theta - self.theta))
        return replace(rest, point=theta, loss=rest.loss + float(rise)) + after

    def _sandwich(self, theta: Array) -> tuple[Sandwich, Density, Expansion]:
        problem, objective, basis = self.problem, self.problem.objective, self.reading.basis
        density = Density.of(self.reading.sample, objective, theta, basis, problem.n_effective)
        sums = self._sums_at(theta, density.loss)
        assert sums.meat is not None
        bread = density.bread(smooth_hessian(objective, basis, self.pull))
        own = density.hessian.diagonal()
        data_shares = own / np.maximum(own + objective.penalty.ridge[basis.free], 1e-300)
        expected = density.tail / density.loss.density / problem.n_effective
        meat = sums.meat.about(-basis.project(objective.penalty.gradient(theta)))
        sandwich = Sandwich.of(bread, meat, data_shares, expected, objective.meat_ridge)
        return sandwich, density, sums

    def solution(self, n_iter: int) -> Solution:
        theta = self.theta if self._minimiser is None else self._minimiser
        sandwich, density = None, None
        # Studies measure distances by it, even where there are no errors.
        is_measured = not (self.goal.is_quiet or self.problem.objective.penalty.is_smooth)
        if self.goal.needs_sandwich or is_measured:
            sandwich, density, sums = self._sandwich(theta)
        else:
            sums = self._sums_at(theta, self._loss)
        none = np.zeros(len(theta), dtype=bool)
        solution = KinkedSolution(
            theta=theta,
            loss=max(sums.loss, 0.0),
            n_iter=n_iter,
            converged=self.is_final,
            distance=self.distance,
            distance_is_estimate=not self.is_final,
            remainder=np.zeros_like(theta),
            aliased=none,
            separated=none,
            sandwich=sandwich,
            density=density,
            means=sums.means,
            sample=self.reading.sample,
        )
        may_separate = self.problem.objective.may_separate and not self.goal.is_quiet
        return _with_separation(self.problem, solution, sums) if may_separate else solution


def _with_separation(problem: Problem, solution: Solution, sums: Expansion) -> Solution:
    """Marks the coefficients that only rows without any loss decide."""
    objective = problem.objective
    assert sums.meat is not None
    judged = objective.free & objective.penalty.unpenalised
    scales = np.sqrt(objective.typical_diagonal * sums.meat.weight)[judged]
    meat = sums.meat.outer[np.ix_(judged, judged)] / np.outer(scales, scales)
    is_perfect = solution.loss <= 1e-9
    if not is_perfect and linalg.eigvalsh(meat)[0] > 1e-10:
        return solution
    loss = with_ties(objective, solution.theta, 1e3)
    view = partial(_with_loss, model=replace(objective.model, loss=loss), theta=solution.theta)
    own = replace(problem, engine=problem.engine.through(view), run_sweep=None)
    if not (rank := find_rank(own, solution.theta)).aliased.any():
        return solution
    return replace(
        solution,
        separated=moved_by(objective, rank.null_directions),
        null_directions=(rank.unit_directions,),
        is_complete=is_perfect,
    )


def _with_loss(shard: Shard, model: Model, theta: Array) -> Shard:
    """The rows that lie at or within their margin."""
    blocks = shard.blocks(model.centre)
    slopes = [model.loss.gradient(rows.target, rows.predictor(theta)) for rows in blocks]
    return shard.take(np.flatnonzero(np.concatenate([np.empty(0), *slopes])))
