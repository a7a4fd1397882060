"""From where the steps ended to effects that do not depend on how the steps went."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from parerm._absorb.cell_graph import Groups
from parerm._absorb.effects import Effects, FactorEffects
from parerm._absorb.factor_spec import Spec, name_of
from parerm._absorb.panel_loading import Loaded
from parerm._absorb.panel_newton import PanelFit
from parerm._absorb.slope_basis import aliased_norms
from parerm._random import stream
from parerm._typing import Array

# A probe changes an undetermined row by about this much, and a determined one by far less than 1.
_PROBE_SIZE = 1e4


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
            FactorEffects(spec=spec, levels=found.levels, values=spread[0].copy(), probe=own_probe)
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
    if not (is_open.any() or disconnected or fit.end.divergence is not None):
        return None
    floors = 1e3 * aliased_norms(fit.moments, columns.coef[1:, 1:])
    along = is_open * random.uniform(0.5, 1.0, len(floors)) / np.where(floors > 0, floors, 1e-4)
    terms, levels = columns.coef[:, 1:] @ along, columns.table[:, 1:] @ along
    if fit.end.divergence is not None:
        levels += 100.0 * fit.end.divergence
    for groups in disconnected:
        shifts = _PROBE_SIZE * (random.permutation(groups.count) + random.random(groups.count) / 2)
        for sign, factor, members in zip((1, -1), groups.factors, groups.members, strict=True):
            levels[loaded.panels.graph.levels(factor)] += sign * shifts[members]
    return terms, levels
