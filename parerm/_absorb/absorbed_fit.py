"""A fit with absorbed factors, as a problem and a solution like any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from parerm._absorb.cell_graph import Groups
from parerm._absorb.effects import Effects, FactorEffects
from parerm._absorb.elimination import Eliminator, null_direction
from parerm._absorb.levels import Spec, name_of
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_newton import (
    Assessment,
    Assessor,
    Columns,
    Nests,
    PanelFit,
    Trial,
    first_sweep,
    score_weights,
)
from parerm._absorb.slope_basis import aliased_norms
from parerm._absorb.weight_spread import WeightSpread
from parerm._design import Basis
from parerm._random import stream
from parerm._sandwich import Bread, Sandwich
from parerm._solvers.newton import POLISHED, descend
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.submodels import null_loss
from parerm._typing import Array
from parerm.losses._family import family_of

# Up to this many rows times terms, sweeps cost next to nothing, and the fit is polished.
_MOST_POLISHED_CELLS = 100_000
# The effects are solved for iteratively, so the last two digits would each cost a sweep.
_POLISHED = 100.0 * POLISHED
# A probe changes an undetermined row by about this much, and a determined one by far less than 1.
_PROBE_SIZE = 1e4


@dataclass(frozen=True, kw_only=True)
class AbsorbedProblem(Problem):
    """The objective is of the slopes, and the engine has the kept rows without their levels.

    Attributes
    ----------
    warm : earlier coefficients, and their effects by the graph's levels
    first : the sweep that measured the rows, until the first fit takes it and frees its tables
    """

    loaded: Loaded
    specs: tuple[Spec, ...]
    nests: Nests
    warm: tuple[Array, Array] | None = None
    first: list[Trial] = field(default_factory=list)

    @property
    def is_small(self) -> bool:
        panels = self.loaded.panels
        n_cells = sum(panels.lengths) * self.loaded.schema.n_terms
        return n_cells <= _MOST_POLISHED_CELLS and panels.shards.is_cached

    def starting_from(self, solution: Solution) -> AbsorbedProblem:
        assert isinstance(solution, AbsorbedSolution)
        columns = solution.fit.end.columns
        is_finite = not (solution.separated.any() or solution.estimate.effects.n_diverging)
        # Least squares takes one step from anywhere.
        if not is_finite or family_of(self.objective.model.loss).is_quadratic:
            return self
        return replace(self, warm=(columns.coef[:, 0], columns.table[:, 0].copy()))


@dataclass(frozen=True, kw_only=True)
class AbsorbedSolution(Solution):
    """``theta`` starts with the mean of the effects. The sandwich is the slopes' alone.

    Attributes
    ----------
    bias_correction : as in ``Report``
    response : how the corrected slopes follow a change that ``fit`` would make, unless one to one
    remaining_bias : about the most that the correction may have left
    """

    fit: PanelFit
    estimate: Normalised
    bias_correction: str | None = None
    response: Array | None = None
    remaining_bias: Array | None = None

    @property
    def n_absorbed(self) -> int:
        return 1 + sum(self.estimate.n_parameters)

    def n_fitted(self, objective: Objective) -> int:
        return super().n_fitted(objective) + self.n_absorbed


def fit_absorbed(problem: AbsorbedProblem, goal: Goal) -> AbsorbedSolution:
    loaded, objective, panels = problem.loaded, problem.objective, problem.loaded.panels
    loss, moments, first = objective.model.loss, objective.moments, problem.first
    if not first:
        first.append(first_sweep(loaded, loss, problem.warm, measures=False))
    tol = min(goal.tol, _POLISHED) if problem.is_small else goal.tol
    swept, has_exposure = first[0].swept, family_of(loss).link_name == "log"
    spread = WeightSpread.of(
        moments, panels.graph, swept.by_cell, swept.by_level[:, -1], has_exposure=has_exposure
    )
    del swept  # or its sums by level would outlive the first step
    assessor = Assessor(loaded, objective, goal, tol, Eliminator(panels.graph, spread))
    stages = [f"{'warm' if first[0].is_warm else 'cold'} start", "Newton with absorbed factors"]
    end = cast(Assessment, descend(assessor.start(first.pop())).end)
    stages += filter(None, [assessor.eliminator.route])
    null = None
    if not goal.is_quiet:
        # The null model is one constant, on the rows that were kept.
        null = null_loss(problem.engine, Objective.of(loss, moments.of_intercept(), 0.0, True, 0))
    return solution_at(problem, end, stages, null)


def solution_at(
    problem: AbsorbedProblem, end: Assessment, stages: Sequence[str], null: float | None
) -> AbsorbedSolution:
    objective, moments = problem.objective, problem.objective.moments
    fit = PanelFit(end, problem.nests, "; ".join(stages))
    estimate = normalised(problem.loaded, fit, problem.specs)
    return AbsorbedSolution(
        theta=estimate.coef,
        loss=float(end.totals.loss / moments.weight),
        n_iter=end.n_steps,
        converged=end.converged,
        distance=end.distance,
        distance_is_estimate=True,
        remainder=end.step[0],
        aliased=np.append(False, end.orthogonal.is_aliased) & objective.free,
        separated=estimate.separated,
        sandwich=_sandwich(end, objective),
        is_complete=end.is_complete,
        pearson=float(end.totals.pearson / moments.weight),
        n_flat=end.totals.n_flat,
        stages=tuple(stages),
        null_loss=null,
        gradient=end.gradient,
        fit=fit,
        estimate=estimate,
    )


def moved_estimate(problem: AbsorbedProblem, fit: PanelFit, step: Array) -> Normalised:
    """After a short step in the slopes, which the effects follow to the first order."""
    coef, table = fit.end.columns.coef.copy(), fit.end.columns.table.copy()
    along = np.linalg.solve(coef[1:, 1:], step[1:])
    coef[:, 0] += coef[:, 1:] @ along
    table[:, 0] += table[:, 1:] @ along
    moved = replace(fit, end=replace(fit.end, columns=Columns(coef, table)))
    return normalised(problem.loaded, moved, problem.specs)


def _sandwich(end: Assessment, objective: Objective) -> Sandwich:
    """On the scale of the mean loss, where the sweeps' sums are on that of the summed loss."""
    weight, whitener = objective.moments.weight, end.orthogonal.whitener
    scores = score_weights(
        whitener, end.basis, objective.penalty.gradient(end.columns.coef[:, 0])[1:]
    )
    basis = Basis.identity(np.arange(len(objective.free)) > 0)
    bread = Bread(basis, end.basis @ whitener * np.sqrt(weight), np.zeros(0, dtype=bool))
    return Sandwich(bread, scores.T @ end.totals.meat @ scores / weight)


@dataclass(frozen=True, kw_only=True)
class Normalised:
    """The estimate.

    Attributes
    ----------
    coef : the mean of the effects over the rows, and then the slopes
    probe : the terms' part of the probe, if any prediction can be undetermined
    n_parameters : what each factor adds to the rank, beside one constant, in the user's order
    n_groups : for each pair of factors with several connected groups, their number
    """

    coef: Array
    separated: Array
    probe: Array | None
    effects: Effects
    n_parameters: list[int]
    n_groups: dict[str, int]


def normalised(loaded: Loaded, fit: PanelFit, specs: Sequence[Spec]) -> Normalised:
    """Each factor's effects get a mean of 0: within each connected group, but for the largest's."""
    panels, graph, rows = loaded.panels, loaded.panels.graph, loaded.level_rows
    disconnected = list(graph.disconnected())
    values, coef = fit.end.columns.table[:, 0].copy(), fit.end.columns.coef[:, 0].copy()
    coef[1:][fit.end.orthogonal.is_aliased] = 0.0
    n_parameters = [0] * len(specs)
    for factor in reversed(range(len(specs))):
        own = graph.levels(factor)
        pairs = [groups for groups in disconnected if groups.factors[1] == factor]
        finest = max(pairs, key=lambda groups: groups.count, default=None)
        n_parameters[panels.order[factor]] = len(rows[own]) - (finest.count if finest else 1)
        if finest is None:
            mean = np.average(values[own], weights=rows[own])
            values[own] -= mean
            coef[0] += mean
        else:
            earlier, later = finest.members
            means = np.bincount(later, values[own] * rows[own]) / np.bincount(later, rows[own])
            values[own] -= means[later]
            values[graph.levels(finest.factors[0])] += means[earlier]
    probe = _probe(loaded, fit, disconnected)
    factors, n_diverging = [], {}
    for position, (spec, found) in enumerate(zip(specs, loaded.factors, strict=True)):
        own = panels.levels(position)
        spread = np.full((2, len(found.levels)), np.nan)
        spread[0, found.is_fitted] = values[own]
        spread[1, found.is_fitted] = 0.0 if probe is None else probe[1][own]
        own_probe = None if probe is None else np.nan_to_num(spread[1])
        factors.append(
            FactorEffects(
                spec=spec,
                levels=found.levels,
                values=spread[0].copy(),
                probe=own_probe,
                limits=found.limits if found.limits.any() else None,
            )
        )
        if count := int(fit.end.is_diverging[own].sum()):
            n_diverging[name_of(spec)] = count
    names = [name_of(specs[position]) for position in panels.order]
    return Normalised(
        coef=coef,
        separated=np.append(False, _separated(fit)),
        probe=None if probe is None else probe[0],
        effects=Effects(factors=tuple(factors), n_diverging=n_diverging),
        n_parameters=n_parameters,
        n_groups={" and ".join(names[f] for f in g.factors): g.count for g in disconnected},
    )


def _separated(fit: PanelFit) -> Array:
    """The slopes that take part in a direction that is separated."""
    orthogonal = fit.end.orthogonal
    if fit.end.is_complete:
        return ~orthogonal.is_aliased
    directions = fit.end.columns.coef[1:, 1:][:, orthogonal.is_separated]
    sizes = np.abs(directions) * np.sqrt(fit.moments.terms.variance[1:, None])
    return np.asarray((sizes > 1e-3 * sizes.max(axis=0, initial=0.0)).any(axis=1))


def _probe(loaded: Loaded, fit: PanelFit, disconnected: list[Groups]) -> tuple[Array, Array] | None:
    """A random mixture of the directions that the rows do not determine: its terms and levels."""
    columns, orthogonal, random = fit.end.columns, fit.end.orthogonal, stream(0, "probes")
    is_open = orthogonal.is_aliased | orthogonal.is_separated
    dependence = null_direction(loaded.panels.graph)
    if not (is_open.any() or disconnected) and fit.end.divergence is None and dependence is None:
        return None
    floors = 1e3 * aliased_norms(fit.moments, columns.coef[1:, 1:])
    along = is_open * random.uniform(0.5, 1.0, len(floors)) / np.where(floors > 0, floors, 1e-4)
    terms, levels = columns.coef[:, 1:] @ along, columns.table[:, 1:] @ along
    if fit.end.divergence is not None:
        levels += 100.0 * fit.end.divergence
    if dependence is not None:
        levels += _PROBE_SIZE * dependence
    for groups in disconnected:
        shifts = _PROBE_SIZE * (random.permutation(groups.count) + random.random(groups.count) / 2)
        for sign, factor, members in zip((1, -1), groups.factors, groups.members, strict=True):
            levels[loaded.panels.graph.levels(factor)] += sign * shifts[members]
    return terms, levels
