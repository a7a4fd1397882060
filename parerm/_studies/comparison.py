"""``parerm.compare``: what each method costs, and how near it gets."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from parerm._checks import number, whole_number
from parerm._data.clusters import chosen_clusters
from parerm._data.loading import reader_for
from parerm._data.split import Layout, read_apart, split_lazily
from parerm._engine.meter import Meter, metered
from parerm._engine.runners import count_threads
from parerm._engine.shards import Engine
from parerm._engine.tasks import Runner, Task
from parerm._engine.threads import single_blas_thread
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.parameters import COMPARED_METHODS
from parerm._fitting.finishing import conclude
from parerm._fitting.opening import Call
from parerm._fitting.preparing import Prepared, prepare, set_up
from parerm._fitting.refusals import check_call
from parerm._fitting.settings import Settings
from parerm._fitting.solving import doubt_of_average, solve
from parerm._random import stream
from parerm._reporting.drawing import render
from parerm._shard.rows import Shard
from parerm._shard.sums import gradient_sums
from parerm._studies.plan import PooledFit, StudyPlan, at_alpha, fit_call
from parerm._studies.result import Result, draw_comparison, method_names, shown, text_table
from parerm._text import counted
from parerm._typing import Array
from parerm._warnings import silence

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_SHARDS = (4, 16)
_RUN = {"method": "str", "n_shards": "int64"}
_COLUMNS = {
    **_RUN,
    "seconds": "float64",
    "rounds": "int64",
    "data_reads": "int64",
    "bytes_sent": "int64",
    "n_iter": "int64",
    "objective_gap": "float64",
    "distance": "float64",
    "held_out_loss": "float64",
    "converged": "bool",
    "failure": "str",
    "doubt": "str",
    "admm_rho": "float64",
    "loading_rounds": "int64",
    "solver_rounds": "int64",
    "checking_rounds": "int64",
    "solver_bytes": "int64",
    "repeat": "int64",
}
_KEY = [*_RUN, "admm_rho"]
_PATH_COLUMNS = [*_RUN, "rounds", "seconds", "bytes_sent", "objective_gap", "distance"]
_PATH_COLUMNS += ["admm_rho", "repeat"]

# While a shard is assembled, its pieces are in memory too.
_SHARD_COPIES = 2
_SHARDS_FACTOR = 4


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """The result of ``parerm.compare``.

    Attributes
    ----------
    table : DataFrame
        A row for each ``method``, ``n_shards`` and, if any is fixed, ``admm_rho``.
        ``seconds``, ``rounds``, ``data_reads``,
        ``bytes_sent``, ``n_iter`` and ``converged`` are the fit's own. ``objective_gap`` is the
        objective less the pooled fit's, and ``distance`` is in the pooled fit's standard errors.
        ``held_out_loss`` is a weighted mean, without the penalty. ``failure`` says why a row
        lacks some of these, and is otherwise empty. ``doubt`` says why an average is far off, as
        its fit would warn. Given a link, ``seconds_on_link`` is ``seconds``, plus ``delay`` for
        each round, plus the bytes sent over ``bandwidth``.

        The rounds are the sum of three kinds. ``loading_rounds`` read and measure the rows,
        ``solver_rounds`` find the estimate and send ``solver_bytes``, and ``checking_rounds`` give
        only its distance, the null model or the errors.

        With repeats, each number is a mean over those that gave one, and a column that ends in
        ``_sd`` has their standard deviation. ``converged`` then speaks of all.
    repeats : DataFrame
        The same for each single fit, with its ``repeat``.
    paths : DataFrame
        A row for each point that a method passed, with its gap, its distance and the cost so
        far. The last row of each run is the finished fit.
    n_rows, n_terms : int
    tol, holdout : float
    delay, bandwidth : float or None
    """

    table: pd.DataFrame
    repeats: pd.DataFrame
    paths: pd.DataFrame
    n_rows: int
    n_terms: int
    tol: float
    holdout: float
    delay: float | None = None
    bandwidth: float | None = None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the distance against rounds, time and bytes, and the results against K.

        The figure is saved to ``path`` if that is given.
        """
        return render(path, draw_comparison, self.paths, self.repeats, self.tol)

    def _sections(self) -> Iterator[str | pd.DataFrame]:
        yield (
            f"{counted(self.n_rows, 'row')} and {counted(self.n_terms, 'term')}. The distance is "
            f"from the pooled fit, in its standard errors; tol is {self.tol:g}. The rounds that "
            "are not the solver's load the rows, or check the result."
        )
        if (n_repeats := self.repeats["repeat"].nunique()) > 1:
            yield f"Figures are means of {n_repeats:,} repeats, with their SDs in brackets."

        def figure(name: str, form: str) -> Callable[[Any], str]:
            def text(run: Any) -> str:
                spread = getattr(run, f"{name}_sd", 0.0)
                mean = shown(getattr(run, name), form)
                return (
                    f"{mean} ({spread:{form if form[-1] == 'f' else '.1e'}})"
                    if spread > 0
                    else mean
                )

            return text

        count = ",.1f" if n_repeats > 1 else ",.0f"
        cells: dict[str, Any] = {
            "seconds": figure("seconds", ".3f"),
            "on the link": figure("seconds_on_link", ".3f"),
            "rounds": figure("rounds", count),
            "solver's": figure("solver_rounds", count),
            "reads": lambda run: f"{run.data_reads:,.3g}",
            "bytes sent": lambda run: f"{run.bytes_sent:,.0f}",
            "objective gap": lambda run: shown(run.objective_gap, ".1e"),
            "distance": figure("distance", ".3g"),
            "held-out loss": lambda run: shown(run.held_out_loss, "#.7g"),
            "converged": lambda run: "yes" if run.converged else "NO",
        }
        if not self.holdout:
            del cells["held-out loss"]
        if not (has_link := "seconds_on_link" in self.table):
            del cells["on the link"]
        yield text_table(self.table.assign(method=method_names(self.table)), cells)
        if has_link:
            rate = f", and a second for {self.bandwidth:,.0f} bytes" if self.bandwidth else ""
            yield f"On the link, each time has {self.delay or 0:g} s added for a round{rate}."
        if self.holdout:
            yield (
                f"The held-out loss is that of a second fit, on the {100 * self.holdout:g}% of "
                "the rows that it left out."
            )

    def _remarks(self) -> Iterator[str]:
        for run in self.table.assign(method=method_names(self.table)).to_dict("records"):
            for remark in filter(None, (run["failure"], run["doubt"])):
                yield f"{run['method']}, K = {run['n_shards']}: {remark}"

    def _details(self) -> dict[str, Any]:
        names = ("n_rows", "n_terms", "tol", "holdout", "delay", "bandwidth")
        facts = {name: getattr(self, name) for name in names}
        tables = {name: getattr(self, name).to_dict("records") for name in ("repeats", "paths")}
        return facts | tables


def compare(
    estimator: ShardedEstimator,
    X: Any,
    y: Any = None,
    *,
    methods: str | Sequence[str] = COMPARED_METHODS,
    n_shards: int | Sequence[int] | None = None,
    n_repeats: int = 1,
    admm_rho: float | Sequence[float] | None = None,
    holdout: float = 0.2,
    delay: float | None = None,
    bandwidth: float | None = None,
    random_state: Any = None,
    progress: bool | None = None,
    **fit_params: Any,
) -> Comparison:
    """Fit with each method and number of shards, and measure each against the pooled fit.

    Every run is a whole fit on all rows, from loading to standard errors. Its path is measured
    afterwards, at no cost to it. A method that has no answer for this model or split gets a row
    that says why.

    Parameters
    ----------
    estimator : a parerm estimator
        Gives the model and every other setting. It is not changed.
    X, y
        As for ``estimator.fit``.
    methods : str or sequence of str, default=("refine", "average", "admm")
    n_shards : int or sequence of int, optional
        By default the estimator's, or else 4 and 16, or multiples of those if shards so large
        would not fit in memory.
    n_repeats : int, default=1
        With more than one, each deals the rows to the shards anew, unless the estimator has
        ``shuffle=False``. A shuffle holds all rows on the workers.
    admm_rho : float or sequence of float, optional
        Textbook ADMM is run with each of these too, beside the estimator's own.
    holdout : float, default=0.2
        The share of the rows, the same for every run, that a second fit leaves out and is scored
        on. 0 skips those fits.
    delay, bandwidth : float, optional
        A link to the workers: the seconds of a round trip, and the bytes a second that all share.
        Each method's time on it is worked out from its rounds and bytes, and nothing waits.
    random_state, progress : optional
        In place of the estimator's.
    **fit_params
        Further arguments of ``estimator.fit``, such as ``sample_weight``.

    Returns
    -------
    Comparison
        With ``table``, ``repeats``, ``paths`` and ``plot()``.

    Examples
    --------
    >>> import numpy as np
    >>> from parerm import GLM, compare
    >>> rng = np.random.default_rng(0)
    >>> X = rng.standard_normal((2000, 3))
    >>> y = X.sum(axis=1) + rng.logistic(size=2000) > 0
    >>> study = compare(GLM("binomial"), X, y, methods=["average", "refine"], n_shards=16)
    >>> (study.table["distance"] < 0.01).tolist()
    [False, True]
    """
    overrides = {"random_state": random_state, "progress": progress}
    plan = StudyPlan.checked(estimator, methods, n_shards, USUAL_SHARDS, **overrides)
    call = fit_call(estimator, X, y, fit_params)
    return run_comparison(plan.with_rhos(admm_rho), call, n_repeats, holdout, delay, bandwidth)


def run_comparison(
    plan: StudyPlan,
    call: Call,
    n_repeats: int,
    holdout: float,
    delay: float | None,
    bandwidth: float | None,
) -> Comparison:
    n_repeats = whole_number("n_repeats", n_repeats, 1)
    delay = None if delay is None else number("delay", delay)
    bandwidth = None if bandwidth is None else number("bandwidth", bandwidth, above=0.0)
    if number("holdout", holdout) >= 1:
        raise ValueError(f"holdout must be a share below 1, as 0.2 is, but it is {holdout}.")
    check_call(plan.base, call.arguments)
    with (
        single_blas_thread(),
        metered(plan.base.progress, "compare") as bar,
        Meter() as pooled_meter,
    ):
        bar.show("The pooled fit", 1)
        # Going first, this fit also warms every cache, so that no method pays for being first.
        pooled = replace(plan.pooled, cov_type=plan.base.cov_type or "auto")
        reference = PooledFit.fit(pooled, prepare(pooled, call, pooled_meter))
        pooled = pooled.with_delta_of(reference.fitted.loss)
        fewest = _fewest_shards(reference.prepared, pooled_meter)
        plan = _with_enough_shards(plan, fewest)
        plan.refuse_empty_shards(reference.fitted.report.n_rows)
        held_out = _Holdout.drawn(reference.prepared, holdout, pooled) if holdout else None
        bar.show("Comparing", n_repeats * len(plan.runs))
        rows, paths = [], []
        # Repeat by repeat, so that a change in the machine's speed touches all methods alike.
        for repeat, settings in product(range(n_repeats), plan.runs):
            settings = _repeated(settings, repeat, n_repeats).with_delta_of(pooled.loss)
            # The pooled fit has already given any warnings about the input.
            with silence():
                row, path = _run(settings, call, reference, held_out, fewest)
            rows.append({**row, "repeat": repeat})
            paths += [{**point, "repeat": repeat} for point in path]
            bar.task_done()
    reference.warn_of_diagnoses()
    table = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
    points = pd.DataFrame(paths, columns=_PATH_COLUMNS).astype({"admm_rho": "float64"})
    for costs in (table, points) if (delay, bandwidth) != (None, None) else ():
        waits = costs["rounds"] * (delay or 0.0) + costs["bytes_sent"] / (bandwidth or math.inf)
        costs["seconds_on_link"] = costs["seconds"] + waits
    unused = ["admm_rho"] * bool(table["admm_rho"].isna().all())
    return Comparison(
        _over_repeats(table).drop(columns=unused),
        table.drop(columns=unused),
        points.drop(columns=unused),
        reference.fitted.report.n_rows,
        int(reference.prepared.problem.objective.free.sum()),
        plan.base.tol,
        float(holdout),
        delay,
        bandwidth,
    )


def _repeated(settings: Settings, repeat: int, n_repeats: int) -> Settings:
    if n_repeats == 1:
        return settings
    seed = int(stream(settings.seed, "repeat", repeat).integers(2**31))
    return replace(settings, seed=seed, shuffle=settings.shuffle is not False)


def _over_repeats(fits: pd.DataFrame) -> pd.DataFrame:
    """A row for each run."""
    is_single, fits = not fits["repeat"].any(), fits.drop(columns="repeat")
    if is_single:
        return fits
    runs = fits.groupby(_KEY, sort=False, dropna=False)
    numbers = fits.select_dtypes("number").columns.difference(_KEY, sort=False)
    table = runs[list(numbers)].mean().assign(converged=runs["converged"].all())
    for name in ("failure", "doubt"):
        table[name] = runs[name].agg(_first_remark)
    table = table.reset_index()[fits.columns]
    return table.join(runs[list(numbers)].std().add_suffix("_sd").reset_index(drop=True))


def _first_remark(remarks: pd.Series[str]) -> str:
    given = [remark for remark in remarks if remark]
    return f"In {len(given):,} of {len(remarks):,} repeats: {given[0]}" if given else ""


class _Recorder(Meter):
    """Keeps each point that a solver reaches, with the cost so far."""

    def __init__(self) -> None:
        super().__init__()
        self.points: list[Array] = []
        self.costs: list[dict[str, Any]] = []
        self._loading: tuple[int, int] | None = None

    def loaded(self) -> None:
        self._loading = self.rounds, self.bytes_sent

    def by_purpose(self) -> dict[str, int]:
        rounds, n_bytes = self._loading or (self.rounds, self.bytes_sent)
        return {
            "loading_rounds": rounds,
            "solver_rounds": self.rounds - rounds - self.checking_rounds,
            "checking_rounds": self.checking_rounds,
            "solver_bytes": self.bytes_sent - n_bytes - self.checking_bytes,
        }

    def cost(self) -> dict[str, Any]:
        names = ("seconds", "rounds", "data_reads", "bytes_sent")
        return {name: getattr(self, name) for name in names}

    def reached(self, theta: Array, distance: float) -> None:
        self.points.append(theta.copy())
        self.costs.append(self.cost())


def _run(
    settings: Settings, call: Call, reference: PooledFit, held_out: _Holdout | None, fewest: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """One row of the table, and the path that led to it."""
    run = {"method": settings.method, "n_shards": settings.n_shards, "admm_rho": settings.admm_rho}
    with _Recorder() as meter:
        try:
            if (n_shards := settings.n_shards or 1) < fewest:
                raise ValueError(
                    f"Not run, because each of {n_shards:,} shards would be too large for its "
                    f"worker's memory. Use {fewest:,} or more (--shards)."
                )
            prepared = prepare(settings, call, meter, trims=False)
            meter.loaded()
            solution = solve(settings, prepared)
        except ValueError as error:
            # The pooled fit has accepted the input, so this is the method's own failure.
            failed = {"n_iter": 0, "converged": False, "failure": str(error), "doubt": ""}
            return {**run, **meter.cost(), **meter.by_purpose(), **failed}, []
        with meter.checking():
            doubt = doubt_of_average(settings, prepared, solution)
            conclude(settings, prepared, solution)
        meter.reached(solution.theta, solution.distance)
    model, shuffle = prepared.problem.objective.model, prepared.is_shuffled
    del prepared  # its shards may be a whole copy of the data

    path = [
        {**run, **cost, "objective_gap": gap, "distance": distance}
        for cost, (gap, distance) in zip(
            meter.costs, reference.measure(meter.points, model), strict=True
        )
    ]
    row = {**path[-1], "n_iter": solution.n_iter, "converged": solution.converged, "failure": ""}
    row |= {"doubt": doubt or "", **meter.by_purpose()}
    if held_out is not None:
        try:
            row["held_out_loss"] = held_out.loss(settings, shuffle)
        except ValueError as error:
            row["failure"] = f"No held-out loss, because the fit without those rows failed. {error}"
    return row, path


@dataclass(frozen=True)
class _Holdout:
    """Rows that are set aside once, so that every method and K is scored on the same ones."""

    whole: Prepared
    training: Engine
    training_lengths: list[int]
    held_out: Engine

    @classmethod
    def drawn(cls, whole: Prepared, fraction: float, settings: Settings) -> _Holdout:
        draw = _HoldoutDraw(fraction, settings.seed, settings.is_frequency)
        training = whole.dataset.engine.regrouped(partial(draw.sides, is_held_out=False))
        # Seen as the objective sees them, with any class weights.
        held_out = whole.problem.engine.regrouped(partial(draw.sides, is_held_out=True))
        lengths = training.gather("counting", len)
        if not sum(lengths) or not held_out.total("counting", len):
            raise ValueError(
                f"There are too few rows to hold out a share of {fraction:g} and fit on the rest. "
                "Pass holdout=0 (--holdout 0)."
            )
        return cls(whole, training, lengths, held_out)

    def loss(self, settings: Settings, shuffle: bool) -> float:
        """The mean loss on the held-out rows, of a fit on the others at the same alpha."""
        layout = Layout(settings.n_shards, shuffle, settings.seed, settings.averages)

        def split(pieces: Sequence[Any], runner: Runner) -> list[Any]:
            shards = split_lazily(pieces, self.training_lengths, layout, runner)
            if not self.training.is_cached:
                read_apart(shards, len(pieces), layout)
            return shards

        engine = self.training.regrouped(split)
        settings = at_alpha(settings, self.whole.alpha)
        dataset = replace(self.whole.dataset, engine=engine)
        prepared = set_up(settings, self.whole.source, dataset, shuffle)
        theta, model = solve(settings, prepared).theta, prepared.problem.objective.model
        sums = self.held_out.total("scoring", gradient_sums, model, theta)
        return float(sums.value / sums.weight)


@dataclass(frozen=True)
class _HoldoutDraw:
    fraction: float
    seed: int
    is_frequency: bool

    def sides(self, shards: list[Any], runner: Runner, *, is_held_out: bool) -> list[Any]:
        tasks = (Task(self._side, k, is_held_out) for k in range(len(shards)))
        return [runner.defer(*pair) for pair in zip(tasks, shards, strict=True)]

    def _side(self, shard: Shard, position: int, is_held_out: bool) -> Shard:
        rng = stream(self.seed, "holdout", position)
        if shard.clusters is not None:
            # Of several clusterings only one can be kept whole, and that is the first.
            keys = shard.clusters if shard.clusters.ndim == 1 else shard.clusters[:, 0]
            chosen = chosen_clusters(keys, self.fraction, self.seed, "holdout salt")
        else:
            chosen = rng.random(len(shard)) < self.fraction
        if shard.clusters is not None or shard.weights is None or not self.is_frequency:
            return shard.take(np.flatnonzero(chosen == is_held_out))
        # A row stands for several, and each of those is drawn by itself.
        whole, rest = np.divmod(shard.weights, 1.0)
        out = rng.binomial(whole.astype(np.int64), self.fraction) + rest * chosen
        return replace(shard, weights=out if is_held_out else shard.weights - out).with_weight()


def _fewest_shards(pooled: Prepared, meter: Meter) -> int:
    """The least K, a power of two, at which a shard fits in a task's memory."""
    if not pooled.source.is_lazy:
        return 1
    moments, can_hold = pooled.problem.objective.moments, reader_for(pooled.source, meter).can_cache
    size, count = 8.0 * moments.n_rows * (moments.row_cost + 1.0), 1
    # No shard is smaller than a piece, and those have been shown to fit.
    while count < pooled.dataset.engine.n_shards and not can_hold(
        _SHARD_COPIES * size * min(count_threads() / count, 1.0)
    ):
        count *= 2
    return min(count, pooled.dataset.engine.n_shards)


def _with_enough_shards(plan: StudyPlan, fewest: int) -> StudyPlan:
    """With the usual numbers of shards raised until all fit. Those that were asked for stay."""
    factor, least = 1, min(settings.n_shards or 1 for settings in plan.runs)
    while plan.has_usual_shards and factor * least < fewest:
        factor *= _SHARDS_FACTOR
    runs = (replace(s, n_shards=factor * (s.n_shards or 1)) for s in plan.runs)
    return replace(plan, runs=tuple(runs))
