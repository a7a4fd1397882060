"""Several fitted models in one table."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from parerm._columns import level_name
from parerm._data.clusters import CLUSTER_ROLES
from parerm._data.formula_schema import FormulaSchema
from parerm._reporting.formatting import TextTable, format_number
from parerm._reporting.summary import (
    errors_of,
    model_name,
    penalty_factors_of,
    penalty_of,
    ratio_name,
)
from parerm._results.coefficients import TableTerms, tested_table
from parerm._results.fitted import Fitted
from parerm._text import listed

_STARS = (0.05, 0.01, 0.001)
_THIN = "(thin)"
_AT_BOUND = "(at bound)"
_NOTES = {
    _AT_BOUND: "A coefficient at a bound has no error, and the others' errors take it as fixed.",
    _THIN: "Thin errors rest on too few rows or clusters, and cannot be trusted.",
    "separated": "Separated terms predict some rows perfectly, and have no finite estimate.",
    "aliased": "Aliased terms are combinations of earlier ones, and were dropped.",
}


def compared(models: Mapping[str, Fitted], level: float, exponentiate: bool) -> TextTable:
    cells = [_cells(fitted, level, exponentiate) for fitted in models.values()]
    body = []
    for key in dict.fromkeys(key for column in cells for key in column):
        names, upper, lower = zip(*(column.get(key, ("",) * 3) for column in cells), strict=True)
        body += [[next(filter(None, names), ""), *upper], *([["", *lower]] if any(lower) else [])]
    facts = [
        [name, *values]
        for name, fact in _facts(exponentiate).items()
        if any(values := [fact(fitted) or "" for fitted in models.values()])
    ]
    below = f"{100 * level:g}% intervals" if exponentiate else "Standard errors"
    stars = ", ".join(f"{'*' * k} p < {p}" for k, p in enumerate(_STARS, start=1))
    notes = [f"{below} stand below the estimates. {stars}."]
    notes += [n for mark, n in _NOTES.items() if any(c.endswith(mark) for r in body for c in r[1:])]
    return TextTable(["term", *models], [body, facts], [*notes, *_caveats(models)])


def _cells(fitted: Fitted, level: float, exponentiate: bool) -> dict[Any, tuple[str, str, str]]:
    """Each term's name, its estimate, and what stands below it."""
    terms, cells, schema = TableTerms.of(fitted), {}, fitted.schema
    # So that "a:b" and "b:a" share a row.
    parts = schema.parts if isinstance(schema, FormulaSchema) else [(t,) for t in schema.terms]
    keys = dict(zip(schema.terms, map(frozenset, parts), strict=True))
    rows: Any = tested_table(fitted, level, exponentiate).itertuples()
    for row, mark, is_thin in zip(rows, terms.marks, terms.thin, strict=True):
        of_class, term = "", row.Index
        if fitted.n_outputs > 1:
            of_class, term = f"{level_name(row.Index[0])}: ", row.Index[1]
        stars = "*" * sum(row.p_value < p for p in _STARS)
        upper = format_number(row.estimate) + (f" {_THIN}" if is_thin else stars)
        upper += f" {_AT_BOUND}" * getattr(row, "at_bound", False)
        lower = f"({format_number(row.std_error)})"
        if exponentiate:
            lower = f"[{format_number(row.ci_lower)}, {format_number(row.ci_upper)}]"
        lower = "" if np.isnan(row.ci_lower if exponentiate else row.std_error) else lower
        cells[of_class, keys[term]] = (of_class + term, mark or upper, lower)
    return cells


def _facts(exponentiate: bool) -> dict[str, Callable[[Fitted], str | None]]:
    def figure(name: str) -> Callable[[Fitted], str | None]:
        return lambda f: None if (x := getattr(f.report, name)) is None else _two_places(x)

    return {
        "Model": model_name,
        "Estimates": lambda f: ratio_name(f.loss) if exponentiate else None,
        "Target": lambda f: f.target,
        "Against class": lambda f: (
            level_name(f.schema.classes[0])
            if f.schema.classes and not f.schema.is_ordered
            else None
        ),
        "Baselines": _baselines,
        "Absorbed": lambda f: ", ".join(f.report.absorbed_levels or ()),
        "Weights": lambda f: f.named.get("sample_weight"),
        "Exposure": lambda f: f.named.get("exposure"),
        "Offset": _offset,
        "Penalty": penalty_of,
        "Penalty factors": penalty_factors_of,
        "Errors": errors_of,
        "Clusters": lambda f: ", ".join(f.named[r] for r in CLUSTER_ROLES if r in f.named),
        "Rows": lambda f: f"{f.report.n_rows:,}",
        "Dispersion": _estimated_dispersion,
        "Pearson's dispersion": figure("pearson_dispersion"),
        "Deviance": figure("deviance"),
        "Log-likelihood": figure("log_likelihood"),
        "AIC": figure("aic"),
    }


def _two_places(value: float) -> str:
    """Models are compared by the differences of these figures, however large they are."""
    return f"{value:,.2f}" if 100 <= abs(value) < 1e15 else format_number(value)


def _estimated_dispersion(fitted: Fitted) -> str | None:
    estimate, error = fitted.report.estimated_dispersion, fitted.report.dispersion_std_error
    if estimate is None:
        return None
    return format_number(estimate) + ("" if error is None else f" ({format_number(error)})")


def _offset(fitted: Fitted) -> str | None:
    is_unnamed = fitted.has_offset and "exposure" not in fitted.named
    return fitted.named.get("offset", "yes" if is_unnamed else None)


def _baselines(fitted: Fitted) -> str:
    factors = fitted.schema.factors.items()
    return ", ".join(f"{name}[{f.baseline}]" for name, f in factors if f.baseline is not None)


def _have_other_data(models: Collection[Fitted]) -> bool:
    if len({(f.report.n_rows, f.named.get("sample_weight")) for f in models}) > 1:
        return True
    if len({f.target for f in models} - {None}) > 1:
        return True
    # Targets and weights that were given as values have no names, but show in the null model.
    plain = [f for f in models if f.fit_intercept and not f.has_offset and f.effects is None]
    return any(
        a.loss == b.loss
        and not math.isclose(a.report.null_deviance, b.report.null_deviance, rel_tol=1e-6)
        for a, b in itertools.combinations(plain, 2)
    )


def _caveats(models: Mapping[str, Fitted]) -> list[str]:
    reports, notes = {name: fitted.report for name, fitted in models.items()}, []
    if _have_other_data(models.values()):
        notes.append(
            "The rows, weights or targets differ, so deviances and AICs cannot be compared."
        )
    elif any(report.estimated_dispersion for report in reports.values()):
        notes.append("Each deviance is at its own model's dispersion: compare the AICs instead.")
    if names := [name for name, fitted in models.items() if fitted.unpenalised is not None]:
        notes.append(f"Stars and intervals are of the unpenalised coefficients: {listed(names)}.")
    if names := [name for name, report in reports.items() if report.bias_correction]:
        notes.append(f"The slopes are corrected for the absorbed effects' bias: {listed(names)}.")
    if names := [name for name, report in reports.items() if not report.converged]:
        notes.append(f"Did not converge: {listed(names)}.")
    if names := [name for name, report in reports.items() if report.is_far]:
        notes.append(f"Far from the pooled fit, so that intervals may not cover: {listed(names)}.")
    return notes
