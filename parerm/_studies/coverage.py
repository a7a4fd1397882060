"""``parerm.coverage``: do the intervals cover?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from parerm._checks import whole_number
from parerm._engine.meter import Meter, metered
from parerm._engine.runners import choose_runner
from parerm._engine.tasks import Task
from parerm._engine.threads import single_blas_thread
from parerm._estimators.base import ShardedEstimator
from parerm._fitting.opening import Call
from parerm._results.coefficients import critical_value
from parerm._results.report import SAFE_DISTANCE
from parerm._studies.coverage_result import Coverage, least_coverage
from parerm._studies.plan import StudyPlan, fit_call
from parerm._studies.populations import Population, built_in, from_table
from parerm._studies.replicates import Replicate, along_truth, run_replicate
from parerm._studies.tally import STATISTICS, Tally
from parerm._typing import Array

USUAL_METHODS = ("average", "refine")
USUAL_SHARDS = (1, 4, 16, 64)
USUAL_REPLICATES = 400
_RUN = ["method", "n_shards"]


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
    experiment = Experiment(population, n_rows, n_features, n_replicates, level)
    return run_coverage(plan, None if X is None else call, experiment)


@dataclass(frozen=True)
class Experiment:
    population: str | None
    n_rows: int | None
    n_features: int | None
    n_replicates: int
    level: float

    def check(self, has_table: bool) -> None:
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
    with single_blas_thread(), metered(plan.base.progress) as bar:
        bar.show("The population", 1)
        if call is None:
            shape = (experiment.n_rows, experiment.n_features)
            population = built_in(plan.pooled, experiment.population, *shape)
        else:
            with Meter() as meter:
                population = from_table(plan.pooled, call, experiment.n_rows, meter)
        plan.refuse_empty_shards(population.n_rows)
        contrast = along_truth(population.truth)
        replicates = _spread(population, plan, experiment, contrast, bar)
        return _conclude(replicates, population, plan, float(experiment.level), contrast)


def _spread(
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


def _conclude(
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
        rows.append((*run, *(statistics[name] for name in STATISTICS), len(failed)))
        terms[run], standardised[run] = tally.by_term(truth), tally.normals
        sound = pd.Index(range(len(outcomes)), name="replicate").drop(list(failed))
        estimates[run] = pd.DataFrame(tally.estimate, sound, truth.coef.index)
    table = pd.DataFrame(rows, columns=[*_RUN, *STATISTICS, "n_failed"])
    lowest = table[["coverage_mean", "coverage_along_truth", "coverage_joint"]].min(axis=1)
    lowest *= 1.0 - table["n_failed"] / len(replicates)
    # Few replicates cannot show that coverage fell, but they can show the shift that makes it.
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
        population.cov_type,
        population.alpha,
        level,
        standardised,
    )
