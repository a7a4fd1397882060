"""Several fitted models in one table."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parerm._columns import level_name
from parerm._data.clusters import CLUSTER_ROLES
from parerm._inference.coefficients import TableTerms, coefficient_table
from parerm._inference.fitted import Fitted
from parerm._inference.formatting import format_number
from parerm._inference.markup import TextTable
from parerm._inference.summary import (
    errors_of,
    model_name,
    penalty_factors_of,
    penalty_of,
    ratio_name,
)
from parerm._text import listed

_STARS = (0.05, 0.01, 0.001)
_THIN = "(thin)"
_NOTES = {
    _THIN: "Thin errors rest on too few rows or clusters, and cannot be trusted.",
    "separated": "Separated terms predict some rows perfectly, and have no finite estimate.",
    "aliased": "Aliased terms are combinations of earlier ones, and were dropped.",
}


def compared(models: Mapping[str, Fitted], level: float, exponentiate: bool) -> TextTable:
    cells = [_cells(fitted, level, exponentiate) for fitted in models.values()]
    body = []
    for term in dict.fromkeys(term for column in cells for term in column):
        upper, lower = zip(*(column.get(term, ("", "")) for column in cells), strict=True)
        body += [[term, *upper], *([["", *lower]] if any(lower) else [])]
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


def _cells(fitted: Fitted, level: float, exponentiate: bool) -> dict[str, tuple[str, str]]:
    """Each term's estimate, and what stands below it."""
    terms, cells = TableTerms.of(fitted), {}
    rows: Any = coefficient_table(fitted, level, exponentiate).itertuples()
    for row, mark, is_thin in zip(rows, terms.marks, terms.thin, strict=True):
        name = row.Index if fitted.n_outputs == 1 else f"{level_name(row.Index[0])}: {row.Index[1]}"
        stars = "*" * sum(row.p_value < p for p in _STARS)
        upper = format_number(row.estimate) + (f" {_THIN}" if is_thin else stars)
        lower = f"({format_number(row.std_error)})"
        if exponentiate:
            lower = f"[{format_number(row.ci_lower)}, {format_number(row.ci_upper)}]"
        cells[name] = (mark or upper, "" if np.isnan(row.std_error) else lower)
    return cells


def _facts(exponentiate: bool) -> dict[str, Callable[[Fitted], str | None]]:
    def figure(name: str) -> Callable[[Fitted], str | None]:
        return lambda f: None if (x := getattr(f.report, name)) is None else _two_places(x)

    return {
        "Model": model_name,
        "Estimates": lambda f: ratio_name(f.loss) if exponentiate else None,
        "Target": lambda f: f.target,
        "Against class": lambda f: (f.schema.classes and level_name(f.schema.classes[0])) or None,
        "Baselines": _baselines,
        "Absorbed": lambda f: ", ".join(f.report.absorbed_levels or ()),
        "Weights": lambda f: f.named.get("sample_weight"),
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


def _baselines(fitted: Fitted) -> str:
    return ", ".join(f.baseline for f in fitted.schema.factors.values() if f.baseline is not None)


def _caveats(models: Mapping[str, Fitted]) -> list[str]:
    reports, notes = {name: fitted.report for name, fitted in models.items()}, []
    if len({(fitted.report.n_rows, fitted.target) for fitted in models.values()}) > 1:
        notes.append("The rows or targets differ, so deviances and AICs cannot be compared.")
    elif any(report.estimated_dispersion for report in reports.values()):
        notes.append("Each deviance is at its own model's dispersion: compare the AICs instead.")
    if names := [name for name, report in reports.items() if not report.converged]:
        notes.append(f"Did not converge: {listed(names)}.")
    if names := [name for name, report in reports.items() if report.is_far]:
        notes.append(f"Far from the pooled fit, so that intervals may not cover: {listed(names)}.")
    return notes
