"""``parerm.coverage``: whether the intervals cover, with the Monte Carlo error of each finding."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special, stats

from parerm._checks import choice, whole_number
from parerm._engine.meter import Meter, metered
from parerm._engine.runners import choose_runner
from parerm._engine.tasks import Task
from parerm._engine.threads import single_blas_thread
from parerm._estimators.base import ShardedEstimator
from parerm._fitting.opening import Call
from parerm._reporting.drawing import render
from parerm._results.coefficients import critical_value
from parerm._results.report import SAFE_DISTANCE
from parerm._studies.plan import StudyPlan, fit_call
from parerm._studies.populations import Population, Truth, built_in, from_table
from parerm._studies.replicates import Outcome, Replicate, along_truth, inverse_root, run_replicate
from parerm._studies.result import COVERAGES, Result, draw_coverage, shown, text_table
from parerm._text import counted
from parerm._typing import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Three coverages are tested at each K, so two errors would raise too many false alarms.
_ERRORS_ALLOWED = 3.0

USUAL_METHODS = ("average", "refine")
USUAL_SHARDS = (1, 4, 16, 64)
USUAL_REPLICATES = 400
_RUN = ["method", "n_shards"]

_WITH_ERRORS = (
    "coverage_mean",
    "coverage_worst",
    "coverage_along_truth",
    "coverage_joint",
    "bias_along_truth",
    "mse_ratio",
    "variance_ratio",
)
_STATISTICS = (
    *(f"{name}{suffix}" for name in _WITH_ERRORS for suffix in ("", "_error")),
    "bias",
    "shift",
    "covariance_p_value",
    "normality_p_value",
)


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
        return render(path, draw_coverage, *drawn)

    def _title(self) -> str:
        penalty = f", alpha = {self.alpha:.3g}" if self.alpha else ""
        return (
            f"{100 * self.level:g}% intervals ({self.cov_type}) in "
            f"{counted(self.n_replicates, 'replicate')} of {counted(self.n_rows, 'row')} from "
            f"{self.population}, {counted(len(self.truth), 'term')}{penalty}"
        )

    def _sections(self) -> Iterator[str | pd.DataFrame]:
        yield f"{self._title()}. Coverage in percent, with its Monte Carlo error:"
        kinds = {kind.replace("_", " "): f"coverage_{kind}" for kind in COVERAGES}
        yield text_table(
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
        yield text_table(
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


def coverage(
    estimator: ShardedEstimator,
    X: Any = None,
    y: Any = None,
    *,
    population: str | None = None,
    n_rows: int | None = None,
    n_features: int | None = None,
    methods: str | Sequence[str] = USUAL_METHODS,
    n_shards: int | Sequence[int] | None = None,
    n_replicates: int = USUAL_REPLICATES,
    level: float = 0.95,
    default_errors: bool = False,
    random_state: Any = None,
    progress: bool | None = None,
    **fit_params: Any,
) -> Coverage:
    """Check by simulation that the intervals cover, for each method and number of shards.

    Each replicate draws ``n_rows`` rows from a population whose minimiser is known, and fits
    them as the estimator would fit rows in memory. Replicates are Dask tasks, and the result
    does not depend on the number of workers.

    Parameters
    ----------
    estimator : a parerm estimator
        Gives the model, ``cov_type`` and every other setting. It is not changed. ``C``, or
        Ridge's ``alpha``, is taken at the strength that it has on ``n_rows`` rows.
    X, y : optional
        A table to draw from with replacement, as for ``estimator.fit``. Its pooled fit is the
        truth. With ``clusters``, whole clusters are drawn. Of lazy input that is too large
        for memory, a random sample stands in, and the result says so. The rows drawn keep its
        order, which matters to averaging with ``shuffle=False``.
    population : str, optional
        In place of a table: "logistic", "ridge", "heteroscedastic", "overdispersed" (counts),
        "clustered", "two-way" or "few-clusters". By default, the first of these that goes with
        the estimator's loss.
    n_rows : int, optional
        The rows of a replicate: by default as many as the table has, or else 20,000.
    n_features : int, optional
        The columns of a built-in population: 19 by default, and 3 for "few-clusters".
    methods : str or sequence of str, default=("average", "refine")
    n_shards : int or sequence of int, optional
        By default the estimator's, or 1, 4, 16 and 64 if it has none.
    n_replicates : int, default=400
    level : float, default=0.95
    default_errors : bool, default=False
        Under ``cov_type="auto"``, check the errors that a fit gives, in place of the plain
        sandwich that the averaging theorem is about.
    random_state, progress : optional
        In place of the estimator's.
    **fit_params
        Further arguments of ``estimator.fit`` for the table, such as ``sample_weight``.

    Returns
    -------
    Coverage
        With ``table``, ``largest_k``, ``plot()`` and the detail behind them.

    Examples
    --------
    >>> from parerm import GLM, coverage
    >>> small = {"n_rows": 2000, "n_features": 4, "n_replicates": 20}
    >>> coverage(GLM("binomial"), methods="average", n_shards=[1, 16], **small).largest_k
    1
    """
    overrides = {"random_state": random_state, "progress": progress}
    plan = StudyPlan.checked(estimator, methods, n_shards, USUAL_SHARDS, **overrides)
    call = fit_call(estimator, X, y, fit_params)
    given = [name for name, value in call.arguments.items() if value is not None]
    if X is None and given:
        raise ValueError(f"{given[0]} goes with a table, but X is None. Pass X too.")
    experiment = Experiment(population, n_rows, n_features, n_replicates, level, default_errors)
    return run_coverage(plan, None if X is None else call, experiment)


@dataclass(frozen=True)
class Experiment:
    population: str | None
    n_rows: int | None
    n_features: int | None
    n_replicates: int
    level: float
    default_errors: bool

    def check(self, has_table: bool) -> None:
        choice("default_errors", self.default_errors, (True, False))
        critical_value(self.level)
        whole_number("n_replicates", self.n_replicates, 2)
        for name, least in (("n_rows", 2), ("n_features", 1)):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), least)
        if has_table and (self.population is not None or self.n_features is not None):
            raise ValueError(
                "population (--population) and n_features (--n-features) describe a built-in "
                "population. Give those or a table, not both."
            )


def run_coverage(plan: StudyPlan, call: Call | None, experiment: Experiment) -> Coverage:
    experiment.check(has_table=call is not None)
    plan = plan.with_default_errors() if experiment.default_errors else plan
    with single_blas_thread(), metered(plan.base.progress, "coverage") as bar:
        bar.show("The population", 1)
        if call is None:
            shape = (experiment.n_rows, experiment.n_features)
            population = built_in(plan.pooled, experiment.population, *shape)
        else:
            with Meter() as meter:
                population = from_table(plan.pooled, call, experiment.n_rows, meter)
        plan.refuse_empty_shards(population.n_rows)
        contrast = along_truth(population.truth)
        replicates = _run_replicates(population, plan, experiment, contrast, bar)
        return _summarise(replicates, population, plan, float(experiment.level), contrast)


def _run_replicates(
    population: Population, plan: StudyPlan, experiment: Experiment, contrast: Array, bar: Meter
) -> list[Replicate]:
    runner = choose_runner(bar)
    (placed,) = runner.place([population])
    tasks = [
        runner.defer(Task(run_replicate, position, plan, experiment.level, contrast), placed)
        for position in range(experiment.n_replicates)
    ]
    bar.show("Replicates", len(tasks))
    return runner.compute(tasks, watched=tasks)


def _summarise(
    replicates: list[Replicate],
    population: Population,
    plan: StudyPlan,
    level: float,
    contrast: Array,
) -> Coverage:
    truth, pooled = population.truth, [replicate.pooled for replicate in replicates]
    rows, failures, terms, estimates, standardised = [], [], {}, {}, {}
    warned = []
    for k, settings in enumerate(plan.runs):
        run = (settings.method, settings.n_shards or 1)
        outcomes = [replicate.runs[k] for replicate in replicates]
        failed = {r: outcome for r, outcome in enumerate(outcomes) if isinstance(outcome, str)}
        failures += [(*run, *failure) for failure in failed.items()]
        tally = Tally.of(outcomes, pooled, len(truth.coef))
        statistics = tally.statistics(truth, level, contrast)
        doubts = [outcome.has_warned for outcome in outcomes if not isinstance(outcome, str)]
        warned.append(sum(doubts) / len(doubts) if doubts else math.nan)
        rows.append((*run, *(statistics[name] for name in _STATISTICS), len(failed)))
        terms[run], standardised[run] = tally.by_term(truth), tally.normals
        succeeded = pd.Index(range(len(outcomes)), name="replicate").drop(list(failed))
        estimates[run] = pd.DataFrame(tally.estimate, succeeded, truth.coef.index)
    table = pd.DataFrame(rows, columns=[*_RUN, *_STATISTICS, "n_failed"])
    lowest = table[["coverage_mean", "coverage_along_truth", "coverage_joint"]].min(axis=1)
    lowest *= 1.0 - table["n_failed"] / len(replicates)
    # A few replicates can detect a shift from the pooled fit long before a loss of coverage.
    is_near = table["shift"] <= SAFE_DISTANCE
    table["held"] = (lowest >= least_coverage(level, len(replicates))) & is_near
    table["warned"] = warned
    return Coverage(
        table,
        pd.concat(terms, names=_RUN).sort_index(level=_RUN, sort_remaining=False),
        pd.concat(estimates, names=_RUN).sort_index(),
        pd.DataFrame(failures, columns=[*_RUN, "replicate", "reason"]),
        truth.coef.rename("truth"),
        truth.covariance,
        population.description,
        int(population.n_rows),
        len(replicates),
        population.cov_type if plan.base.is_theorem else "default",
        population.alpha,
        level,
        standardised,
    )


@dataclass(frozen=True)
class Tally:
    """The fields of the outcomes, with a row for each replicate that did not fail.

    Attributes
    ----------
    pooled : the pooled fit of the same rows, or NaN where that failed
    """

    estimate: Array
    std_error: Array
    covered: Array
    standardised: Array
    along: Array
    pooled: Array

    @classmethod
    def of(
        cls, outcomes: Sequence[Outcome | str], pooled: Sequence[Outcome | str], n_terms: int
    ) -> Tally:
        pairs = [(o, p) for o, p in zip(outcomes, pooled, strict=True) if isinstance(o, Outcome)]

        def stacked(name: str) -> Array:
            return np.reshape([getattr(outcome, name) for outcome, _ in pairs], (-1, n_terms))

        pooled_estimates = [
            p.estimate if isinstance(p, Outcome) else np.nan * o.estimate for o, p in pairs
        ]
        return cls(
            stacked("estimate"),
            stacked("std_error"),
            stacked("covered"),
            stacked("standardised"),
            np.array([outcome.along for outcome, _ in pairs]),
            np.reshape(pooled_estimates, (-1, n_terms)),
        )

    @property
    def normals(self) -> Array:
        """The standardised errors, of the fits that have clusters enough to give them."""
        return np.asarray(self.standardised[~np.isnan(self.standardised)])

    def statistics(self, truth: Truth, level: float, contrast: Array) -> dict[str, float]:
        if not len(self.estimate):
            return dict.fromkeys(_STATISTICS, np.nan)
        coef, covariance = truth.coef.to_numpy(), truth.covariance.to_numpy()
        errors = self.estimate - coef
        whitener = inverse_root(covariance).T
        whitened, shifts = errors @ whitener, (self.estimate - self.pooled) @ whitener
        lengths, normals = np.square(self.standardised).sum(axis=1), self.normals
        radius = special.chdtri(len(coef), 1.0 - level)
        along = np.abs(self.along) <= special.ndtri((1.0 + level) / 2)
        scale = np.sqrt(covariance.diagonal())
        mean, mean_error = _mean(self.covered.mean(axis=1))
        pairs = (
            (mean, mean_error or _proportion(self.covered[:, 0])[1]),
            _proportion(self.covered[:, self.covered.mean(axis=0).argmin()]),
            (np.nan, np.nan) if np.isnan(contrast).any() else _proportion(along),
            _proportion(lengths[~np.isnan(lengths)] <= radius),
            _mean(errors @ contrast),
            _ratio(*(np.square((e - coef) / scale).sum(1) for e in (self.estimate, self.pooled))),
            _variance_ratio(whitened),
        )
        values = (
            *(value for pair in pairs for value in pair),
            _bias(whitened),
            _bias(shifts[~np.isnan(shifts[:, 0])]),
            _identity_test(whitened),
            stats.ks_1samp(normals, special.ndtr).pvalue if len(normals) else np.nan,
        )
        return dict(zip(_STATISTICS, map(float, values), strict=True))

    def by_term(self, truth: Truth) -> pd.DataFrame:
        coverage, coverage_error = np.transpose([_proportion(column) for column in self.covered.T])
        estimates = pd.DataFrame(self.estimate, columns=truth.coef.index)
        columns = {
            "truth": truth.coef,
            "coverage": coverage,
            "coverage_error": coverage_error,
            "bias": estimates.mean() - truth.coef,
            "bias_error": estimates.sem(),
            "std_empirical": estimates.std(),
            "std_theory": np.sqrt(truth.covariance.to_numpy().diagonal()),
            "std_error_mean": pd.DataFrame(self.std_error).mean().to_numpy(),
        }
        return pd.DataFrame(columns, index=truth.coef.index)


def _mean(values: Array) -> tuple[float, float]:
    """The mean of independent values, and its standard error."""
    error = values.std(ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return values.mean(), error


def _proportion(hits: Array) -> tuple[float, float]:
    if not len(hits):
        return np.nan, np.nan
    # With no miss or no hit the usual error is 0, which claims too much: count half of one.
    proportion = np.clip(hits.mean(), 0.5 / len(hits), 1.0 - 0.5 / len(hits))
    return hits.mean(), np.sqrt(proportion * (1.0 - proportion) / len(hits))


def _ratio(numerator: Array, denominator: Array) -> tuple[float, float]:
    """The ratio of paired means, with the delta method's error."""
    numerator, denominator = numerator[~np.isnan(denominator)], denominator[~np.isnan(denominator)]
    if not len(denominator):
        return np.nan, np.nan
    ratio = numerator.mean() / denominator.mean()
    return ratio, _mean((numerator - ratio * denominator) / denominator.mean())[1]


def _variance_ratio(whitened: Array) -> tuple[float, float]:
    n = len(whitened)
    if n < 2:
        return np.nan, np.nan
    return _mean(np.square(whitened - whitened.mean(axis=0)).mean(axis=1) * n / (n - 1))


def _bias(whitened: Array) -> float:
    """The length of the mean, less what the replicates' own scatter adds to it."""
    if len(whitened) < 2:
        return np.nan
    noise = whitened.var(axis=0, ddof=1).sum() / len(whitened)
    return float(np.sqrt(max(np.square(whitened.mean(axis=0)).sum() - noise, 0.0)))


def _identity_test(whitened: Array) -> float:
    """The p-value of Ledoit and Wolf's test that the covariance is I, sound for any d."""
    n, d = len(whitened) - 1, whitened.shape[1]
    if n < 1:
        return np.nan
    centred = whitened - whitened.mean(axis=0)
    scatter = centred.T @ centred / n
    statistic = np.square(scatter - np.eye(d)).sum() / d + d / n * (1 - (scatter.trace() / d) ** 2)
    return float(special.chdtrc(d * (d + 1) / 2, max(n * d * statistic / 2, 0.0)))
