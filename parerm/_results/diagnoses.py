"""Say what is wrong with a fit, and what to do about it."""

import math
from collections.abc import Mapping

import numpy as np

from parerm._columns import level_name
from parerm._data.schema import Schema
from parerm._results.fitted import Fitted, term_names, terms_in
from parerm._results.report import Report
from parerm._sandwich import unit_rows
from parerm._solvers.average import Flaw
from parerm._solvers.route import MOST_DENSE_TERMS
from parerm._text import counted, listed, quoted
from parerm._typing import Array
from parerm.losses._family import family_of

_USE_REFINE = 'use method="refine" (--method refine), which reaches the pooled fit'
NO_LASSO_ERRORS = (
    "An L1 penalty has no standard errors or p-values: it chooses the terms from the same rows, "
    "and its estimates are not normal around 0."
)
ASSIGNED = (
    "coef_ or intercept_ was changed after the fit, so its errors, tests and report no longer "
    "apply. Predictions follow the new values. For inference, fit again, with any fixed shift as "
    "offset=."
)
# With T rows a level, a logit's slopes are too large by about one part in T.
_FEWEST_ROWS_A_LEVEL = 20
_CORRECTIONS = ("conditional", "analytical")


def too_wide(size: int) -> str:
    return (
        f"A covariance is formed for at most {MOST_DENSE_TERMS:,} terms, and that of these "
        f"{size:,} would take {size**2 * 8 / 1e9:,.1f} GB for each copy. Name the terms that need "
        "errors in errors_for= (--errors-for), or absorb the large factors (absorb=, --absorb)."
    )


def only_chosen(fitted: Fitted) -> str | None:
    if fitted.estimates.has_error is None or fitted.cov_type is None:
        return None
    return f"With over {MOST_DENSE_TERMS:,} terms, only those in errors_for have standard errors."


def no_covariance(fitted: Fitted) -> str:
    if fitted.is_assigned:
        return ASSIGNED
    if fitted.alpha and fitted.l1_ratio:
        return NO_LASSO_ERRORS
    if len(fitted.estimates.coef) > MOST_DENSE_TERMS:
        return too_wide(len(fitted.estimates.coef))
    return "There are no standard errors, because the fit had cov_type=None."


def unjudged(fitted: Fitted) -> str | None:
    if (~fitted.is_penalised).sum() * fitted.n_outputs <= MOST_DENSE_TERMS:
        return None
    return (
        f"With over {MOST_DENSE_TERMS:,} terms, collinearity and separation are not diagnosed, and "
        "without a penalty some coefficients may be arbitrary. Add a penalty, or absorb the large "
        "factors (absorb=, --absorb)."
    )


def collinearity(fitted: Fitted) -> str | None:
    terms = term_names(fitted.schema, fitted.estimates.aliased)
    if not terms:
        return None
    if fitted.effects is not None:
        return (
            f"Dropped {counted(len(terms), 'collinear term')}: {listed(terms)}. Each is a linear "
            "combination of the absorbed factors and earlier terms, as a column that is constant "
            "within each level is. It has a coefficient of 0 and no estimate in the table."
        )
    return (
        f"Dropped {counted(len(terms), 'collinear term')}: {listed(terms)}. Each is constant or a "
        "linear combination of earlier terms, and has a coefficient of 0 and no estimate in the "
        "table. Leave such columns out, or add a penalty."
    )


def collinear_within_bounds(terms: list[str]) -> str:
    return (
        f"The fit may not be unique, because of {counted(len(terms), 'collinear term')}: "
        f"{listed(terms)}. Each is a linear combination of earlier terms, but the bounds do not "
        "allow dropping it, so other coefficients may fit as well. Leave such columns out, or add "
        "a penalty."
    )


def at_bounds(fitted: Fitted) -> str | None:
    if not (terms := term_names(fitted.schema, fitted.estimates.at_bound)):
        return None
    errors = " These have no errors, and the other terms' errors take them as fixed."
    return f"At a bound: {listed(terms)}.{errors * (fitted.cov_type is not None)}"


def separation(fitted: Fitted) -> str | None:
    estimates = fitted.estimates
    terms = term_names(fitted.schema, estimates.separated)
    if not terms:
        return None
    if not family_of(fitted.loss).is_likelihood:
        return (
            f"The loss has no curvature on the rows that determine {counted(len(terms), 'term')}: "
            f"{listed(terms)}. Their values are not unique and have no standard errors; any other "
            "terms are sound. Add a penalty, or merge or leave out rare levels."
        )
    if estimates.is_complete:
        message = (
            f"Complete separation: the terms {listed(terms)} predict the target perfectly, so "
            "none has a finite estimate or a standard error."
        )
    else:
        message = (
            f"Separation: some rows are predicted perfectly, so {counted(len(terms), 'term')} "
            f"cannot be estimated: {listed(terms)}. Their values are arbitrary and have no "
            "standard errors; any other terms are sound."
        )
    remedies = [
        f"The baseline {quoted(baseline)} of column {quoted(name)} is separated, which takes "
        f"every other level with it: choose another, with reference={{{quoted(name)}: "
        f"{quoted(good)}}} (--reference {quoted(f'{name}={good}')})."
        for name, baseline in _separated_baselines(fitted)
        for good in [_good_baseline(fitted, name)]
    ]
    return " ".join(
        [
            *remedies,
            message,
            "Merge or leave out rare levels. Add a penalty for estimates without tests.",
        ]
    )


def _good_baseline(fitted: Fitted, name: str) -> str:
    """Of the levels that diverge together, and so are sound among themselves, the best known."""
    estimates, schema = fitted.estimates, fitted.schema

    def by_level(matrix: Array) -> Array:
        return np.asarray(matrix.reshape(schema.n_terms, -1)[schema.terms_of(name)])

    assert estimates.probes is not None
    moves = by_level(estimates.probes)
    is_usual = max(((np.abs(moves - move) <= 1.0).all(axis=1) for move in moves), key=np.sum)
    variances = np.zeros(len(moves))
    if estimates.covariance_root is not None:
        root = by_level(estimates.covariance_root)
        variances = np.square(root - root[is_usual].mean(axis=0)).sum(axis=1)
    return schema.main_factors[name].coded[int(np.where(is_usual, variances, np.inf).argmin())]


def _separated_baselines(fitted: Fitted) -> list[tuple[str, str]]:
    """Factors whose terms all diverge together with the intercept."""
    estimates, schema = fitted.estimates, fitted.schema
    undetermined = terms_in(schema, estimates.undetermined)
    if (
        not terms_in(schema, estimates.separated)[: schema.n_constant_terms].any()
        or estimates.is_complete
    ):
        return []
    return [
        (name, factor.baseline)
        for name, factor in schema.main_factors.items()
        if factor.baseline is not None
        and factor.coded
        and undetermined[schema.terms_of(name)].all()
    ]


def undetermined_predictions(fitted: Fitted, n_rows: int | None, are_missing: bool) -> str:
    """``n_rows`` is None for lazy rows, which have not been read."""
    if fitted.effects is not None:
        return _undetermined_by_effects(fitted, n_rows) + " They are missing." * are_missing
    terms = listed(term_names(fitted.schema, fitted.estimates.undetermined))
    lead = (
        "The fit may not determine the predictions of some of these lazy rows: those that"
        if n_rows is None
        else f"The fit does not determine the predictions of {counted(n_rows, 'row')}, which"
    )
    values = "Their values are arbitrary"
    if are_missing:
        values = "They are missing" + " unless separated" * bool(fitted.estimates.separated.any())
    return (
        f"{lead} depend on aliased or separated terms ({terms}), as in a cell that had no rows. "
        f"{values}, and mean_interval gives them no interval. Add a penalty, or merge rare levels."
    )


def non_convergence(report: Report, n_iter: int, tol: float, max_iter: int) -> str:
    if report.method in ("average", "debiased"):
        return f"Some shard's fit may not have reached tol={tol:g}. Loosen tol, or {_USE_REFINE}."
    remedy = (
        "Raise max_iter (--max-iter)."
        if n_iter >= max_iter
        else "No step lowered the objective any further: look for extreme values or a huge "
        "mean, or add a penalty."
    )
    distance = f"{'may be up to' if report.distance_is_estimate else 'is'} {report.distance:.3g}"
    if report.method == "admm":
        remedy += f" ADMM is slow where shards differ much, as outliers make them: {_USE_REFINE}."
    return (
        f"The fit did not converge: after {counted(n_iter, 'update')} it {distance} "
        f"standard errors from the pooled fit, and tol is {tol:g}. {remedy}"
    )


def far_average(
    distance: float,
    n_rows: int,
    n_terms: int,
    n_shards: int,
    is_ordered: bool,
    is_debiased: bool,
    has_kink: bool,
) -> str:
    lead = (
        f"The {'debiased ' * is_debiased}average of {n_shards:,} shards is {distance:.3g} standard "
        "errors from the pooled fit, so its intervals may not cover."
    )
    if is_ordered:
        return (
            f"{lead} The shards differ more than chance explains: the rows seem to be sorted or "
            f"grouped{', which debiasing cannot mend' * is_debiased}. Pass shuffle=True "
            f"(--shuffle), or {_USE_REFINE}."
        )
    size = f"with {n_rows // n_shards:,} rows each for {counted(n_terms, 'term')}"
    if is_debiased:
        return (
            f"{lead} The shards are too small: {size}, they cannot estimate their own bias well "
            f"enough. Use fewer shards, or {_USE_REFINE}."
        )
    if has_kink:
        return (
            f"{lead} The loss has a kink, so the shards' fits are rough, {size}. Use fewer shards, "
            f"or {_USE_REFINE}."
        )
    advised = int(0.7 * math.sqrt(n_rows) / n_terms)
    most = f" (about {advised:,} or fewer)" if 1 < advised < n_shards else ""
    return (
        f"{lead} The shards are too small: {size}, their fits are biased, and averaging does not "
        f'remove that. Use fewer shards{most} or method="debiased", or {_USE_REFINE}.'
    )


def far_wide_average(distance: float, n_shards: int) -> str:
    return (
        f"The average of {n_shards:,} shards is about {distance:.3g} standard errors from the "
        "pooled fit. With so many terms, a shard has few rows of most, and the mean is biased. "
        f"compare shows what that costs in held-out loss. For the pooled fit, {_USE_REFINE}."
    )


def flawed_shards(
    flaws: Mapping[int, Flaw], n_shards: int, schema: Schema, is_shuffled: bool
) -> str:
    position, flaw = next(iter(flaws.items()))
    remedies = ["pass shuffle=True (--shuffle)"] if n_shards > 1 and not is_shuffled else []
    if n_shards > 1:
        remedies.append("use fewer shards")
    if flaw.only_target is not None:
        label = (
            flaw.only_target if schema.classes is None else schema.classes[int(flaw.only_target)]
        )
        cause = f"it has one label only, {quoted(level_name(label))}"
    elif flaw.absent_class is not None and schema.classes is not None:
        cause = (
            f"it has no row of the class {quoted(level_name(schema.classes[flaw.absent_class]))}"
        )
    else:
        remedies.append("add a penalty")
        cause = _unidentified(flaw, schema)
    others = f" {len(flaws):,} shards have none." if len(flaws) > 1 else ""
    return (
        f"Cannot average: shard {position} of {n_shards:,} (counting from 0; "
        f"{counted(flaw.n_rows, 'row')}) has no unique minimiser, because {cause}.{others} "
        f"Remedy: {', or '.join([*remedies, _USE_REFINE])}."
    )


def _unidentified(flaw: Flaw, schema: Schema) -> str:
    def names(mask: Array) -> str:
        return listed(term_names(schema, mask))

    if flaw.separated is not None:
        return f"its rows are separated along {names(flaw.separated)}"
    assert flaw.aliased is not None
    is_penalised = flaw.term_means is not None and np.isnan(flaw.term_means).any()
    if flaw.n_rows < schema.n_terms and not is_penalised:
        return f"it has fewer rows than the model's {schema.n_terms:,} terms"
    if flaw.term_means is not None:
        for name, factor in schema.main_factors.items():
            shares = flaw.term_means[schema.terms_of(name)]
            absent = [level for level, share in zip(factor.coded, shares, strict=True) if not share]
            if factor.baseline is not None and shares.sum() > 1.0 - 1e-12:
                absent.insert(0, factor.baseline)
            if absent:
                terms = listed(f"{name}[{level}]" for level in absent)
                return f"a level of column {quoted(name)} is absent from it: {terms}"
    return f"on its rows these terms are constant or collinear: {names(flaw.aliased)}"


def absorbed_facts(fitted: Fitted) -> list[tuple[str, str]]:
    report = fitted.report
    if report.absorbed_levels is None:
        return []
    sizes = (f"{name} ({counted(n, 'level')})" for name, n in report.absorbed_levels.items())
    dropped = [counted(report.n_singletons, "singleton")] * (report.n_singletons > 0)
    if report.n_uninformative:
        alike = "of one class" if family_of(fitted.loss).takes_labels else "0"
        rows = counted(report.n_uninformative, "row")
        dropped.append(f"{rows} of levels whose targets are all {alike}")
    facts = [("Absorbed", ", ".join(sizes)), *[("Dropped", "; ".join(dropped))] * bool(dropped)]
    return facts + [
        ("Bias", f"{own} correction") for own in _CORRECTIONS if own == report.bias_correction
    ]


def disconnected(fitted: Fitted) -> str | None:
    if not (groups := fitted.report.connected_groups):
        return None
    found = "; ".join(f"those of {pair} into {count:,}" for pair, count in groups.items())
    return (
        f"The levels fall into groups that share no rows: {found}. The slopes are sound, but "
        "effects can be compared only within a group."
    )


def diverging(fitted: Fitted) -> str | None:
    if fitted.effects is None or fitted.estimates.separated.any():
        return None
    if fitted.estimates.is_complete:
        return "Complete separation: the absorbed factors predict the target perfectly."
    if not (counts := fitted.effects.n_diverging):
        return None
    levels = " and ".join(f"{counted(n, 'level')} of {quoted(f)}" for f, n in counts.items())
    return (
        f"Separation: the absorbed factors together predict some rows perfectly, or all but so. "
        f"The effects of {levels} are arbitrary. The slopes are sound, but those rows are counted "
        "as if they informed them."
    )


def incidental_parameters(fitted: Fitted) -> str | None:
    report, estimates = fitted.report, fitted.estimates
    is_sound = ~estimates.undetermined[1:]
    if fitted.effects is None or fitted.effects.trials is None or not is_sound.any():
        return None
    if report.bias_correction:
        return None
    per_level, in_errors = fitted.effects.trials / report.n_absorbed, 0.0
    if estimates.covariance_root is not None:
        errors = unit_rows(estimates.covariance_root[1:][is_sound])[1]
        sizes = np.abs(estimates.coef[1:][is_sound])
        in_errors = (
            np.divide(sizes, errors, np.zeros(len(sizes)), where=errors > 0).max() / per_level
        )
    if per_level >= _FEWEST_ROWS_A_LEVEL and in_errors < 1.0:
        return None
    return (
        f"With {per_level:,.1f} rows for each absorbed effect, a binomial model's slopes are "
        f"biased away from 0, by about {1 / per_level:.1%} or more, and more levels do not help "
        "(the incidental parameter problem). The intervals do not allow for that. Without an L1 "
        'penalty, bias_correction="auto" removes it. Least squares has none.'
    )


def _undetermined_by_effects(fitted: Fitted, n_rows: int | None) -> str:
    assert fitted.effects is not None
    terms = term_names(fitted.schema, fitted.estimates.undetermined)
    causes = [
        "have a level that the fit dropped, and get no prediction"
        * fitted.effects.has_dropped_levels,
        "join levels of two connected groups" * bool(fitted.report.connected_groups),
        "combine levels of factors that depend on each other" * (len(fitted.effects.factors) > 2),
        "depend on separated effects" * bool(fitted.effects.n_diverging),
        f"depend on aliased or separated terms ({listed(terms)})" * bool(terms),
    ]
    lead = (
        "The fit may not determine the predictions of some of these lazy rows: those that"
        if n_rows is None
        else f"The fit does not determine the predictions of {counted(n_rows, 'row')}, which"
    )
    return f"{lead} {', or '.join(filter(None, causes))}."


def count_facts(fitted: Fitted) -> list[tuple[str, str]]:
    report, parts = fitted.report, []
    if (estimate := report.estimated_dispersion) is not None:
        error = report.dispersion_std_error
        parts.append(
            f"estimated at {estimate:.6g}"
            + ("" if error is None else f" (standard error {error:.4g})")
            + ("" if estimate else ", so the fit is Poisson's")
        )
    if report.pearson_dispersion is not None:
        parts.append(f"Pearson's {report.pearson_dispersion:,.4g} (1 if the variance is right)")
    return [("Dispersion", "; ".join(parts))] if parts else []


def overdispersion(fitted: Fitted) -> str | None:
    pearson = fitted.report.pearson_dispersion or 1.0
    # Chance alone moves it by about the root of 2 over the rows.
    if fitted.cov_type != "model" or pearson < 1.2 + 4.0 * fitted.report.n_rows**-0.5:
        return None
    return (
        f"The counts are over-dispersed, so model-based errors are about {pearson**0.5:.2g} times "
        'too small. The default, cov_type="auto", allows for that.'
    )
