"""The result of a coverage study."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from parerm._reporting.drawing import render
from parerm._results.report import SAFE_DISTANCE
from parerm._studies import figures
from parerm._studies.result import Result, shown, spelled
from parerm._text import counted
from parerm._typing import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Three coverages are tested at each K, so two errors would raise too many false alarms.
_ERRORS_ALLOWED = 3.0


def least_coverage(level: float, n_replicates: int) -> float:
    """Below this, a coverage is too far short of the level to be chance."""
    return level - _ERRORS_ALLOWED * math.sqrt(level * (1.0 - level) / n_replicates)


@dataclass(frozen=True, repr=False, eq=False)
class Coverage(Result):
    """The result of ``parerm.coverage``.

    Attributes
    ----------
    table : DataFrame
        A row for each ``method`` and ``n_shards``, over the replicates that did not fail. A
        column that ends in ``_error`` is the Monte Carlo standard error of its namesake.

        - ``coverage_mean``, ``coverage_worst``: over the coefficients' intervals.
        - ``coverage_along_truth``: of the interval along the vector of true slopes.
        - ``coverage_joint``: of the ellipsoid for all coefficients.
        - ``bias``, ``bias_along_truth``: the mean error's length, and its part along that
          vector, in standard errors.
        - ``shift``: the length of the mean difference from the same rows' pooled fit. It is the
          bias that the method adds, and far fewer replicates measure it.
        - ``mse_ratio``: the mean squared error over that of the same rows' pooled fit, with
          each coefficient in its own standard errors.
        - ``variance_ratio``, ``covariance_p_value``: the estimates' covariance against
          Sigma / m, as a mean ratio and as a test that they are equal.
        - ``normality_p_value``: a test that the standardised errors are standard normal.
        - ``n_failed``: the replicates without an answer or without some interval.
        - ``held``: whether the mean, along-truth and joint coverage are all at most three Monte
          Carlo errors below ``level``, with each failure counted as a miss, and ``shift`` is at
          most 0.5.
        - ``warned``: the share of the fits that warned of being far from the pooled fit.
    terms : DataFrame
        For each method, K and term: the truth, coverage, bias and spread.
    estimates : DataFrame
        The coefficients from each method, K and replicate.
    failures : DataFrame
        The ``method``, ``n_shards``, ``replicate`` and ``reason`` of each failure.
    truth : Series
        The population's minimiser.
    covariance : DataFrame
        Sigma / m.
    population : str
    n_rows, n_replicates : int
    cov_type : str
    alpha, level : float
        ``alpha`` is on the scale of the mean loss.
    """

    table: pd.DataFrame
    terms: pd.DataFrame
    estimates: pd.DataFrame
    failures: pd.DataFrame
    truth: pd.Series[float]
    covariance: pd.DataFrame
    population: str
    n_rows: int
    n_replicates: int
    cov_type: str
    alpha: float
    level: float
    _standardised: dict[tuple[str, int], Array]

    @property
    def largest_k(self) -> int | None:
        """The largest K at which plain averaging held. None if it never did, or was not run."""
        return self._largest_k("average")

    def _largest_k(self, method: str) -> int | None:
        held = self.table.loc[self.table["held"] & (self.table["method"] == method), "n_shards"]
        return int(held.max()) if len(held) else None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw coverage against K and the Q-Q plots, and save them to ``path`` if given."""
        drawn = (self.table, self._standardised, self.level, self._title(), self.n_replicates)
        return render(path, figures.draw_coverage, *drawn)

    def _title(self) -> str:
        penalty = f", alpha = {self.alpha:.3g}" if self.alpha else ""
        return (
            f"{100 * self.level:g}% intervals ({self.cov_type}) in "
            f"{counted(self.n_replicates, 'replicate')} of {counted(self.n_rows, 'row')} from "
            f"{self.population}, {counted(len(self.truth), 'term')}{penalty}"
        )

    def _sections(self) -> Iterator[str | pd.DataFrame]:
        yield f"{self._title()}. Coverage in percent, with its Monte Carlo error:"
        kinds = {kind.replace("_", " "): f"coverage_{kind}" for kind in figures.COVERAGES}
        yield spelled(
            self.table,
            {
                **{heading: _with_error(name, ".1f", 100) for heading, name in kinds.items()},
                "failed": lambda run: f"{run.n_failed:,}",
                "held": lambda run: "yes" if run.held else "NO",
                "warned": lambda run: shown(100 * run.warned, ".0f"),
            },
        )
        yield (
            "Bias, and mean shift from the pooled fit, in standard errors; mean squared error "
            "over the pooled fit's; variance over Sigma / m; and the p-values of the tests of "
            "that covariance and of normality:"
        )
        yield spelled(
            self.table,
            {
                "bias": lambda run: shown(run.bias, ".2f"),
                "along truth": _with_error("bias_along_truth", ".2f"),
                "shift": lambda run: shown(run.shift, ".2f"),
                "MSE ratio": _with_error("mse_ratio", ".2f"),
                "variance ratio": _with_error("variance_ratio", ".2f"),
                "cov. p": lambda run: _p_value(run.covariance_p_value),
                "normal p": lambda run: _p_value(run.normality_p_value),
            },
        )

    def _details(self) -> dict[str, Any]:
        names = ("largest_k", "population", "n_rows", "n_replicates", "cov_type", "alpha", "level")
        terms, failures = self.terms.reset_index(), self.failures
        tables = {"terms": terms.to_dict("records"), "failures": failures.to_dict("records")}
        return {**{name: getattr(self, name) for name in names}, **tables}

    def _remarks(self) -> Iterator[str]:
        for _, failed in self.failures.groupby(["method", "n_shards"], sort=False):
            first = failed.iloc[0]
            yield (
                f"{first['method']}, K = {first['n_shards']}: {len(failed):,} of "
                f"{counted(self.n_replicates, 'replicate')} failed, and the figures leave them "
                f"out. The first, replicate {first['replicate']}: {first['reason']}"
            )
        least = max(least_coverage(self.level, self.n_replicates), 0.0)
        yield (
            f"Held: the mean, along-truth and joint coverage all reach {100 * least:.1f}% (three "
            f"Monte Carlo errors below {100 * self.level:g}%), with each failure counted as a "
            f"miss, and the shift is at most {SAFE_DISTANCE:g}."
        )
        if (self.table["method"] == "debiased").any():
            most = self._largest_k("debiased")
            yield (
                f"The largest K at which debiased averaging held: {most:,}."
                if most
                else "Debiased averaging held at no K that was tried."
            )
        is_average = self.table["method"] == "average"
        if not is_average.any():
            return
        if self.largest_k is not None:
            yield f"The largest K at which plain averaging held: {self.largest_k:,}."
            return
        is_pooled = self.table["method"].isin(["refine", "admm"]) | (self.table["n_shards"] == 1)
        if is_pooled.any() and not self.table.loc[is_pooled, "held"].any():
            yield "The pooled fit's intervals did not hold either, so sharding is not the cause."
        yield "Plain averaging held at no K that was tried."


def _with_error(name: str, form: str, factor: float = 1.0) -> Callable[[Any], str]:
    def cell(run: Any) -> str:
        parts = (shown(factor * getattr(run, key), form) for key in (name, f"{name}_error"))
        return " +- ".join(filter(None, parts))

    return cell


def _p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else shown(value, ".3f")
