"""A test for each term of a model, after all the terms that do not contain it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import linalg, special

from parerm._absorb.absorbed_fit import AbsorbedProblem, fit_absorbed
from parerm._compatibility import refuse_conflicts
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.defaults import is_wide
from parerm._fitting.opening import Call
from parerm._fitting.refitting import OtherRowsError, refit
from parerm._fitting.settings import Settings
from parerm._lazy import sklearn_exceptions
from parerm._postfit.wald import Overlap, WaldTest, chi_square, joint_test, root_of, testable
from parerm._results.caveats import why_unseen
from parerm._results.coefficients import TableTerms
from parerm._results.fitted import Fitted
from parerm._sandwich import unit_rows
from parerm._solvers.problem import Goal, Problem, Solution
from parerm._solvers.submodels import NestedFit, fit_nested
from parerm._text import listed, quoted
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn
from parerm.losses._family import family_of

# A statistic is off by about the square of this.
_TOL = 1e-3
# The sandwich's variance over the model's. Above 1.5, a 5% test rejects over 11% of the time.
_USUAL_DESIGN_EFFECTS = (0.2, 1.5)
_USE_WALD = 'Use test="wald" (--test wald).'


@dataclass(frozen=True)
class TermGroup:
    """A factor, a spline, an interaction or a plain column.

    Attributes
    ----------
    own, containing : the positions of its terms, and those of the interactions that contain it
    """

    name: str
    own: Array
    containing: Array


def term_groups(schema: Schema) -> list[TermGroup]:
    nothing = np.empty(0, dtype=np.intp)
    if not isinstance(schema, FormulaSchema):
        return [TermGroup(name, schema.terms_of(name), nothing) for name in schema.features]
    variables = dict(zip(schema.groups, map(frozenset, schema.plan.terms), strict=True))
    interactions = {name: parts for name, parts in variables.items() if len(parts) > 1}
    groups = []
    for name, parts in variables.items():
        above = [schema.terms_of(other) for other, theirs in interactions.items() if parts < theirs]
        groups.append(TermGroup(name, schema.terms_of(name), np.concatenate([nothing, *above])))
    return groups


def wald_anova(fitted: Fitted) -> pd.DataFrame:
    table, groups = TableTerms.of(fitted), term_groups(fitted.schema)
    # The term of each of the table's rows, which repeat for each class.
    first = int(not fitted.fit_intercept)
    terms = first + np.arange(len(table.labels)) % (fitted.schema.n_terms - first)
    overlap, rows, untested = Overlap(fitted), [], dict[str, list[str]]()

    def contrasts(group: TermGroup) -> Array:
        own = np.array(testable(table, np.isin(terms, group.own)), dtype=np.intp)
        unshared = overlap.unshared(group.own, group.containing, own)
        assert table.root is not None
        if len(unshared) < len(own) and not table.root[own].any(axis=1).all():
            raise ValueError(
                f"Some levels of {quoted(group.name)} never occur together, so under the penalty "
                "it cannot be told from its parts. Fit without a penalty."
            )
        if overlap.is_replaced(group.own):
            raise ValueError(
                f"An unpenalised interaction takes the effect of {quoted(group.name)}."
            )
        matrix = np.zeros((len(unshared), len(terms)))
        matrix[:, own] = unshared
        return _beyond_aliases(fitted, table, group, matrix)

    contained = {term for group in groups for term in group.containing.tolist()}
    interactions = [group for group in groups if contained.intersection(group.own.tolist())]
    for group in groups:
        df = int((np.isin(terms, group.own) & ~table.aliased).sum())
        try:
            if df and (df := len(own := contrasts(group))):
                above = [g for g in interactions if np.isin(g.own, group.containing).any()]
                test = _test_after_others(fitted, table, own, [*map(contrasts, above)])
                rows.append((test.df, test.statistic, test.p_value, test.df_denominator or np.nan))
                continue
        except ValueError as error:
            untested.setdefault(str(error), []).append(group.name)
        rows.append((df, np.nan, np.nan, np.nan))
    if untested:
        names = listed(name for names in untested.values() for name in names)
        warn(f"There is no Wald test of {names}. {next(iter(untested))}", StandardErrorWarning)
    frame = anova_table(groups, [row[:3] for row in rows])
    return frame if table.df is None else frame.assign(df_denominator=[row[3] for row in rows])


def _beyond_aliases(fitted: Fitted, table: TableTerms, group: TermGroup, matrix: Array) -> Array:
    """The contrasts that no aliased term of another group could stand in for.

    With rooms nested in schools, some rooms are aliased, and they can mimic any effect of schools.
    """
    estimates, q = fitted.estimates, fitted.n_outputs
    if estimates.aliases is None or not len(matrix):
        return matrix
    is_other = ~np.isin(np.flatnonzero(estimates.aliased) // q, [*group.own, *group.containing])
    by_class = estimates.aliases[:, is_other].reshape(len(estimates.coef) // q, q, is_other.sum())
    by_class = by_class[int(not fitted.fit_intercept) :].swapaxes(0, 1)
    moves = matrix @ np.vstack(list(by_class if q == 1 else by_class[1:] - by_class[0]))
    if not moves.any():
        return matrix
    assert table.root is not None
    # In standard errors, so that the columns' units do not decide the rank.
    errors = unit_rows(matrix @ table.root)[1][:, None]
    errors = np.where(errors > 0, errors, 1.0)
    free = linalg.null_space(unit_rows((moves / errors).T)[0], rcond=1e-6).T
    return np.asarray(np.where(np.abs(free) > 1e-12, free, 0.0) @ (matrix / errors))


def anova_table(
    groups: Sequence[TermGroup], rows: Sequence[tuple[int, float, float]]
) -> pd.DataFrame:
    index = pd.Index([group.name for group in groups], name="term")
    return pd.DataFrame(rows, index=index, columns=["df", "statistic", "p_value"])


def _test_after_others(
    fitted: Fitted, table: TableTerms, own: Array, containing: Sequence[Array]
) -> WaldTest:
    """Beside an interaction, a coefficient is an effect at the baseline, which is arbitrary.

    What is left of it, less its regression on the interaction's estimates, is not.
    """
    assert table.root is not None
    others = np.vstack([own[:0], *containing])
    others = others[~others[:, table.undetermined].any(axis=1)]
    if len(others) and not own[:, table.undetermined].any() and not fitted.is_exact:
        both = np.vstack([own, others])
        root = root_of(table, both)
        # This refuses a singular covariance, of which the regression would leave only rounding.
        chi_square(both @ table.coef, root, is_penalised=fitted.alpha > 0)
        unit, sizes = unit_rows(root[len(own) :])
        weights = np.linalg.lstsq(unit.T, root[: len(own)].T, rcond=1e-13)[0]
        own = own - weights.T / sizes @ others
    return joint_test(fitted, table, own, 0.0)


def likelihood_ratio_anova(fitted: Fitted, settings: Settings, call: Call) -> pd.DataFrame:
    features = {
        "lr": True,
        "bounds": settings.bounds,
        "no likelihood": not family_of(fitted.loss).is_likelihood,
        "lasso": fitted.alpha and fitted.l1_ratio,
        "penalty": fitted.alpha,
        "wide": is_wide(len(fitted.estimates.coef)),
    }
    refuse_conflicts(features)
    if fitted.is_exact and family_of(fitted.loss).has_dispersion:
        raise ValueError(f"There is no likelihood-ratio test. {why_unseen(fitted)}")
    if call.X is None:
        raise ValueError('test="lr" refits the model, so it needs the rows that it was fitted on.')
    settings = replace(settings, cov_type="auto", tol=min(settings.tol, _TOL))
    groups = term_groups(fitted.schema)
    with single_blas_thread(), metered(settings.progress, "anova") as meter:
        try:
            prepared, full, statistics = refit(fitted, settings, call, meter)
        except OtherRowsError as error:
            raise ValueError(
                f'test="lr" needs the rows that the model was fitted on, but {error}. Pass the '
                "same rows and filter, and any target, weights or offset that the fit was given as "
                "values."
            ) from None
        problem, inflation = prepared.problem, 1.0
        if isinstance(problem, AbsorbedProblem) and fitted.report.bias_correction:
            # Noisy effects inflate the ratio of maximised likelihoods, as they do the slopes.
            full = fit_absorbed(problem, Goal(tol=settings.tol, max_iter=settings.max_iter))
            assert fitted.effects is not None
            inflation /= 1.0 - full.n_absorbed / (fitted.effects.trials or math.inf)
        pairs = [(g.containing, np.concatenate([g.own, g.containing])) for g in groups]
        keys = list(dict.fromkeys(tuple(terms) for pair in pairs for terms in pair))
        goal = Goal(tol=settings.tol, max_iter=settings.max_iter, is_quiet=True)
        masks = [_mask(fitted, key) for key in keys]
        fits = dict(zip(keys, _refits(problem, full, masks, goal), strict=True))
    moments, rows, unconverged = problem.objective.moments, [], []
    for group, pair in zip(groups, pairs, strict=True):
        larger, smaller = (fits[tuple(terms)] for terms in pair)
        df, rise = larger.n_fitted - smaller.n_fitted, max(smaller.loss - larger.loss, 0.0)
        if not df:
            statistic = math.nan
        elif family_of(fitted.loss).is_quadratic:
            ratio = rise / larger.loss if larger.loss > 0 else math.inf
            statistic = moments.targets.n_observations * math.log1p(ratio)
        else:
            statistic = (
                2.0 * moments.weight * rise / inflation / (statistics.dispersion or math.nan)
            )
        rows.append((df, statistic, float(special.chdtrc(df, statistic))))
        unconverged += [group.name] * (not (larger.converged and smaller.converged))
    if unconverged:
        warn(
            f"The refits for {listed(unconverged)} did not converge, so their statistics are "
            "inexact. Raise max_iter.",
            sklearn_exceptions.ConvergenceWarning,
        )
    _warn_of_wrong_variance(fitted, groups, full, (statistics.dispersion or 0.0) / moments.weight)
    return anova_table(groups, rows)


def _refits(problem: Problem, full: Solution, masks: list[Array], goal: Goal) -> list[NestedFit]:
    if not isinstance(problem, AbsorbedProblem):
        return fit_nested(problem, full, masks, goal)
    # Each has effects of its own, so they cannot share their sweeps.
    fits = []
    for mask in masks:
        objective = replace(problem.objective, free=problem.objective.free & ~mask)
        own = fit_absorbed(replace(problem, objective=objective), goal) if mask.any() else full
        fits.append(NestedFit(own.loss, own.n_fitted(objective), own.converged))
    return fits


def _mask(fitted: Fitted, terms: Sequence[int] | Array) -> Array:
    return np.repeat(np.isin(np.arange(fitted.schema.n_terms), terms), fitted.n_outputs)


def _warn_of_wrong_variance(
    fitted: Fitted, groups: Sequence[TermGroup], full: Solution, variance: float
) -> None:
    """By each term's design effect (Rao and Scott, 1981), which is what inflates its statistic."""
    sandwich, root = full.sandwich, fitted.estimates.covariance_root
    assert sandwich is not None
    assert isinstance(sandwich.meat, np.ndarray)
    if fitted.is_exact:
        return
    if root is None or fitted.cov_type == "model":
        root = sandwich.bread.around(sandwich.meat)
    effects, whitener = {}, sandwich.bread.whitener
    for group in groups:
        rows = _mask(fitted, group.own) & sandwich.bread.basis.free
        rows &= ~(full.separated | full.aliased)
        if rows.any() and variance > 0:
            triangle = np.linalg.qr(whitener[rows].T).R
            scaled = np.linalg.solve(triangle.T, root[rows])
            effects[group.name] = float(np.square(scaled).sum() / rows.sum() / variance)
    lowest, highest = _USUAL_DESIGN_EFFECTS
    if off := {name: effect for name, effect in effects.items() if not lowest <= effect <= highest}:
        worst = max(off, key=lambda name: max(off[name], 1.0 / max(off[name], 1e-300)))
        warn(
            f"The likelihood-ratio tests of {listed(off)} cannot be trusted. They take the rows to "
            f"be independent, with the family's variance, but the sandwich gives {quoted(worst)} "
            f"{off[worst]:.3g} times that variance. Over-dispersion, clusters and sampling weights "
            f"do this. {_USE_WALD}",
            StandardErrorWarning,
        )
