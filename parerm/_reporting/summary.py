"""The table, the report and the caveats of a fit, for reading."""

import html
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import pandas as pd

from parerm._columns import level_name
from parerm._covariance.cov_types import COV_TYPES
from parerm._reporting.formatting import aligned, formatted, without_mathematics
from parerm._results import caveats, diagnoses
from parerm._results.coefficients import TableTerms, tested_table
from parerm._results.fitted import Fitted
from parerm._results.report import UNRECORDED_ROUTE
from parerm._text import counted, printable, quoted
from parerm.losses import Loss
from parerm.losses._family import family_of

_MARK = "thin"
MOST_PRINTED_TERMS = 2000
_FIRST_TERMS = 50  # of a longer table
_FEW_CLUSTERS = 40
_FEW_ROWS_PER_TERM = 25


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Prints as text, and shows as HTML in a notebook."""

    title: str
    facts: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]
    _printed: pd.DataFrame
    _make_table: Callable[[], pd.DataFrame]

    @cached_property
    def table(self) -> pd.DataFrame:
        """With all terms, which may be millions more than are printed."""
        return self._make_table()

    def __str__(self) -> str:
        width = max(len(name) for name, _ in self.facts) + 1
        facts = [f"{name + ':':<{width}} {printable(value)}" for name, value in self.facts]
        sections = [printable(self.title), "\n".join(facts), aligned(self._printed)]
        return "\n\n".join([*sections, "\n".join(map(printable, self.notes))]).rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        facts = "".join(
            f"<tr><th>{name}</th><td style='text-align:left'>{html.escape(value)}</td></tr>"
            for name, value in self.facts
        )
        table = self._printed.to_html(escape=True)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        title = f"<p><b>{html.escape(self.title)}</b></p>"
        return without_mathematics(f"{title}<table>{facts}</table>{table}{notes}")


def summarise(fitted: Fitted, level: float, exponentiate: bool) -> Summary:
    n_rows = (fitted.schema.n_terms - (not fitted.fit_intercept)) * max(fitted.n_outputs - 1, 1)
    most = None if n_rows <= MOST_PRINTED_TERMS else _FIRST_TERMS
    make_table = partial(_table, fitted, level, exponentiate)
    table, terms = make_table(most), TableTerms.of(fitted, most)
    text = formatted(table)
    text["estimate"] = [mark or x for mark, x in zip(terms.marks, text["estimate"], strict=True)]
    if "at_bound" in text:
        text[""] = ["at bound" * held for held in table["at_bound"]]
        text = text.drop(columns="at_bound")
    if terms.thin.any():
        text["caution"] = [_MARK * is_thin for is_thin in terms.thin.tolist()]
    heading = ratio_name(fitted.loss) if exponentiate else "estimate"
    # The note on unpenalised coefficients speaks of all terms.
    whole = make_table() if most and fitted.unpenalised is not None else table
    notes = _notes(fitted, whole, exponentiate)
    if most:
        cut = f"Only the first {most} of {n_rows:,} terms are shown."
        notes = (f"{cut} For all, use coef_table (--format csv).", *notes)
    target = "" if fitted.target is None else f" of {quoted(fitted.target)}"
    return Summary(
        f"{model_name(fitted)} model{target}",
        _facts(fitted, level),
        notes,
        text.rename(columns={"estimate": heading}),
        make_table,
    )


def _table(
    fitted: Fitted, level: float, exponentiate: bool, most: int | None = None
) -> pd.DataFrame:
    table = tested_table(fitted, level, exponentiate, most)
    return table.filter(["estimate", "at_bound"]) if fitted.cov_type is None else table


def model_name(fitted: Fitted) -> str:
    if family_of(fitted.loss).is_built_in and not fitted.report.estimated_dispersion:
        shown = re.sub(r"\d+\.\d{7,}", lambda long: f"{float(long[0]):.6g}", repr(fitted.loss))
        return shown.removesuffix("()")
    return type(fitted.loss).__name__


def ratio_name(loss: Loss) -> str:
    """What ``exp`` of a slope is."""
    family = family_of(loss)
    if family.link_name == "log":
        return "mean ratio" if family.has_dispersion else "rate ratio"
    return {"logit": "odds ratio", "cloglog": "hazard ratio"}.get(family.link_name, "exp(estimate)")


def penalty_of(fitted: Fitted) -> str | None:
    mixed = f"elastic net, l1_ratio = {fitted.l1_ratio:g}"
    kind = {0.0: "L2", 1.0: "L1"}.get(fitted.l1_ratio, mixed)
    return f"{kind}, alpha = {fitted.alpha:.6g}" if fitted.alpha else None


def penalty_factors_of(fitted: Fitted) -> str:
    named = [f"{name} = {factor:g}" for name, factor in fitted.penalty_factor.items()]
    return ", ".join(named[:10]) + (f" and {len(named) - 10:,} more" if len(named) > 10 else "")


def errors_of(fitted: Fitted) -> str | None:
    report = fitted.report
    each = " by ".join(f"{n:,}" for n in report.cluster_counts or [report.n_clusters or 0])
    if fitted.cov_type is None:
        return None
    label = COV_TYPES[fitted.cov_type].label.format(n_clusters=each)
    if fitted.has_default_errors and len(report.cluster_counts) > 1:
        label += ", at least as large as by each way alone"
    return label if fitted.clustered_by is None else f"{label} by {quoted(fitted.clustered_by)}"


def _facts(fitted: Fitted, level: float) -> tuple[tuple[str, str], ...]:
    report, schema = fitted.report, fitted.schema
    rows = f"{report.n_rows:,}"
    if report.n_dropped:
        counts = ", ".join(f"{name}: {n:,}" for name, n in report.missing_by_column.items())
        rows += f" used, {report.n_dropped:,} dropped for missing values ({counts})"
    facts = [("Rows", rows), *diagnoses.absorbed_facts(fitted)]
    if fitted.formula is not None:
        facts.insert(0, ("Formula", " ".join(fitted.formula.text.split())))
    if schema.is_ordered:
        facts.append(("Classes", " < ".join(map(level_name, schema.classes or ()))))
    elif fitted.n_outputs > 1 and schema.classes is not None:
        facts.append(("Classes", f"each against {quoted(level_name(schema.classes[0]))}"))
    elif schema.classes is not None:
        negative, positive = (quoted(level_name(label)) for label in schema.classes)
        facts.append(("Positive class", f"{positive} (against {negative})"))
    baselines = [f"{n} = {f.baseline}" for n, f in schema.factors.items() if f.baseline is not None]
    if baselines:
        facts.append(("Baselines", ", ".join(baselines)))
    if fitted.alpha:
        facts.append(("Penalty", f"{penalty_of(fitted)} on the mean loss"))
    if factors := penalty_factors_of(fitted):
        facts.append(("Penalty factors", factors))
    if fitted.selection is not None:
        n_alphas, n_folds = fitted.selection.losses.shape
        alphas = fitted.selection.alphas
        edge = {alphas[0]: "; it is the largest", alphas[-1]: "; it is the smallest"}
        chosen = f"the best of {n_alphas} on {n_folds} folds{edge.get(fitted.alpha, '')}"
        facts.append(("Alpha", chosen))
    if (search := fitted.search) is not None:
        tried = f"the best of {len(search.Cs)} on {len(search.scores)} folds"
        facts.append(("C", f"{search.C:.6g}, {tried}"))
    if "sample_weight" in fitted.named or fitted.is_frequency:
        facts.append(("Weights", "frequency" if fitted.is_frequency else "sampling"))
    null = "" if math.isnan(report.null_deviance) else f" (null {report.null_deviance:,.8g})"
    facts.append(("Deviance", f"{report.deviance:,.8g}{null}"))
    figures = [
        ("log-likelihood", report.log_likelihood),
        ("AIC", report.aic),
        ("dispersion", report.dispersion if family_of(fitted.loss).has_dispersion else None),
    ]
    if known := [f"{name} {value:,.8g}" for name, value in figures if value is not None]:
        facts.append(("Fit", ", ".join(known)))
    facts += diagnoses.count_facts(fitted)
    about = "about " if report.distance_is_estimate else ""
    distance = f"{about}{report.distance:.2g} standard errors from the pooled fit"
    shard = "site" if report.method == "combine" else "shard"
    cost = (
        f"{counted(report.rounds, 'round')}, {counted(report.data_reads, 'read')} of the data, "
        f"{report.bytes_sent:,} bytes sent, {report.seconds:.2f} s"
    )
    facts += [
        ("Method", f"{report.method}, on {counted(report.n_shards, shard)}"),
        ("Route", report.route or UNRECORDED_ROUTE),
        ("Converged", "yes" if report.converged else "NO"),
        ("Distance", distance if math.isfinite(report.distance) else "not known"),
        ("Cost", cost),
    ]
    if fitted.cov_type is not None:
        facts.append(("Errors", f"{errors_of(fitted)}, {100 * level:g}% intervals{_df_of(fitted)}"))
    return tuple(facts)


def _df_of(fitted: Fitted) -> str:
    if fitted.estimates.df is None:
        return ""
    if fitted.cov_type == "CR2" or (
        fitted.has_default_errors and fitted.estimates.covariations is not None
    ):
        return " by Student's t on Satterthwaite's degrees of freedom"
    if fitted.has_default_errors:
        units = "clusters" if caveats.is_clustered(fitted) else "rows"
        return f" by Student's t on each term's effective {units}"
    return " by Student's t"


def _notes(fitted: Fitted, table: pd.DataFrame, exponentiate: bool) -> tuple[str, ...]:
    report = fitted.report
    thin = caveats.thin_errors(fitted)
    notes = [message for message, _ in caveats.caveats(fitted) if message != thin]
    others = (
        diagnoses.at_bounds,
        diagnoses.only_chosen,
        diagnoses.disconnected,
        diagnoses.overdispersion,
    )
    notes += filter(None, (note(fitted) for note in others))
    if fitted.is_exact and (withheld := caveats.withheld_errors(fitted)):
        notes.append(withheld)
    if thin:
        notes.append(f'Marked "{_MARK}": {thin}')
    if report.is_far:
        far = "This estimate is far from the pooled fit, and its intervals may not cover."
        notes.append(far if report.method == "average" else report.doubt or far)
    if fitted.cov_type is None:
        notes.append(diagnoses.no_covariance(fitted))
    elif fitted.unpenalised is not None:
        notes.append(fitted.why_untested or _of_unpenalised(fitted, table))
    elif fitted.alpha:
        notes.append(
            "The fit is penalised: the intervals cover the minimiser of the penalised population "
            "objective, not the unpenalised coefficients."
        )
    if advice := _advice_on_errors(fitted):
        notes.append(advice)
    if fitted.schema.is_ordered:
        notes.append(
            f"Rows such as {quoted(fitted.schema.constant_terms[1])} are thresholds: P(y <= k) = "
            "F(threshold k - x'b), so a positive slope favours the higher classes."
        )
    if exponentiate:
        baseline = " The intercept is no ratio, but the baseline itself." * fitted.fit_intercept
        baseline += " The thresholds are no ratios." * fitted.schema.is_ordered
        notes.append(
            f"Estimates and intervals are exponentiated; std_error and z are not.{baseline}"
        )
    return tuple(notes)


def _of_unpenalised(fitted: Fitted, table: pd.DataFrame) -> str:
    note = "The fit is penalised: z, p_value and the intervals are of the unpenalised coefficients."
    if (table["unpenalised_std_error"].notna() | table.get("at_bound", False)).all():
        return note
    own = None if fitted.unpenalised is None else fitted.unpenalised.estimates
    if own is not None and own.separated.any():
        note += " Without the penalty there is separation: some rows are predicted perfectly."
    note += " Terms that are collinear, separated, or rest on too few rows or clusters have none."
    if any(factor.baseline is None for factor in fitted.schema.factors.values()):
        note += (
            " The levels of a factor that keeps them all are collinear: compare them with "
            "wald_test, or give the factor a baseline with drop_first=True (--drop-first)."
        )
    return note


def _advice_on_errors(fitted: Fitted) -> str | None:
    if fitted.has_default_errors:
        return None
    report = fitted.report
    if (
        caveats.is_clustered(fitted)
        and fitted.estimates.df is None
        and caveats.FEWEST_CLUSTERS <= (report.n_clusters or 0) < _FEW_CLUSTERS
    ):
        return (
            f"With only {report.n_clusters} clusters, the intervals are likely too narrow. "
            + caveats.USE_DEFAULT
        )
    has_few_rows = report.n_rows < _FEW_ROWS_PER_TERM * (fitted.schema.n_terms + report.n_absorbed)
    if fitted.cov_type == "HC0" and has_few_rows and not fitted.is_frequency:
        return f"With so few rows a term, HC0 intervals are too narrow. {caveats.USE_DEFAULT}"
    return None
