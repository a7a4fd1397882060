"""Which way a fit goes. Every threshold between two ways is here, with its reason."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum

from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm.losses._family import family_of

# Above this many coefficients, no matrix with a row and a column for each is formed.
MOST_DENSE_TERMS = 4096
# Beyond this, factorising a matrix in every step costs more than the sweeps that it saves.
_MOST_FACTORISED_TERMS = 1000
# A sample of this many rows a term has a Hessian that gains about a digit in each step.
_ROWS_PER_TERM = 200
_FEWEST_SAMPLE_ROWS = 10_000
# With fewer rows a term, a sample is often separated, and its Hessian is poor.
_FEWEST_ROWS_PER_TERM = 20
# A sample of this many cells is fitted in the time of a few rounds' overhead.
_CHEAP_SAMPLE_CELLS = 2e6
# About 130 MB, for the driver to hold.
_MOST_SAMPLE_CELLS = 16e6
# About 250 MB, of the rows near a kink.
_MOST_SCREENED_CELLS = 32e6
# Fewer rows are solved whole in less time than a pilot and a screen take.
_FEWEST_SCREENED_ROWS = 8000
# With more, a pilot and one read would read the files over 1.2 times.
_MOST_PILOT_SHARE = 0.2
# A finer tol needs exact sums: a sample's estimate of its own error is too rough for it.
FINEST_JUDGED_TOL = 1e-3
# In a typical clustered error. The worst term's was seen to be up to three times as much.
_USUAL_CLUSTER_NOISE = 5e-4
# A sample that is larger by more than this takes the driver as long as a second read.
MOST_FACTOR_FOR_CLUSTERS = 3.0
# To renumber the shards' terms takes a round, and a second copy of their codes.
_MOST_KEPT_SHARE = 0.7
_FEWEST_SAVED_TERMS = 100_000


class Steps(StrEnum):
    """The kinds of step. One that rests on a sample turns to all rows if it stalls."""

    NEWTON = "Newton"
    CORRECTED = "sample-corrected Newton"
    QUASI_NEWTON = "quasi-Newton"
    PROXIMAL = "proximal quasi-Newton"
    NEWTON_CG = "Newton-CG"
    INTERIOR = "interior point"


@dataclass(frozen=True, kw_only=True)
class Route:
    """A way to the minimiser. ADMM and averaging take their start and their distance from it.

    Attributes
    ----------
    sample_size : the rows of the sample whose fit is the start, or 0 to start from the null model
    polish : whether sweeps cost so little that the fit may as well go on to rounding level
    """

    steps: Steps
    sample_size: float = 0.0
    polish: bool = False


def choose_route(problem: Problem, method: str) -> Route:
    """``method`` is an estimator's, or "path", or "local" for one shard's own fit."""
    objective, size = problem.objective, len(problem.objective.free)
    if family_of(objective.model.loss).has_kink:
        return Route(steps=Steps.INTERIOR)
    polish = method == "refine" and is_small(problem) and problem.engine.is_cached
    is_proximal = not objective.penalty.is_smooth or method == "path"
    # Where a sweep costs far less than factorising, factorise only for the sandwich at the end.
    is_thin = 20 * objective.moments.row_cost < size and not objective.has_unpenalised_slopes
    avoids_matrices = is_proximal or (is_thin and method == "refine" and problem.engine.is_cached)
    avoids_matrices &= not objective.model.n_thresholds
    if size > (_MOST_FACTORISED_TERMS if avoids_matrices else MOST_DENSE_TERMS):
        return Route(steps=Steps.NEWTON_CG)
    sample_size = _sample_size(problem) if problem.sample is None else len(problem.sample)
    if is_proximal:
        return Route(steps=Steps.PROXIMAL, sample_size=sample_size, polish=polish)
    if problem.reading is not None and method == "refine":
        return Route(steps=Steps.CORRECTED, sample_size=sample_size)
    # One Gram matrix solves least squares.
    is_direct = family_of(objective.model.loss).is_quadratic and method in ("refine", "local")
    if is_direct or not sample_size:
        return Route(steps=Steps.NEWTON, polish=polish)
    reads_are_dear = method == "refine" and not problem.engine.is_cached
    steps = Steps.CORRECTED if reads_are_dear else Steps.QUASI_NEWTON
    return Route(steps=steps, sample_size=sample_size)


def is_worth_renumbering(n_kept: int, n_terms: int) -> bool:
    return n_kept <= min(_MOST_KEPT_SHARE * n_terms, n_terms - _FEWEST_SAVED_TERMS)


def may_round(objective: Objective, tol: float) -> bool:
    """Whether ``tol`` already lets the Hessian and the meat be off by more than floats would."""
    return tol >= FINEST_JUDGED_TOL and not family_of(objective.model.loss).is_quadratic


def is_small(problem: Problem) -> bool:
    """Whether a sweep that forms Gram matrices takes only a few milliseconds."""
    objective = problem.objective
    return is_small_size(problem.n_rows, objective.moments.row_cost, len(objective.free))


def is_small_size(n_rows: int, row_cost: float, n_coefficients: int) -> bool:
    cost = row_cost + 1.0
    return n_rows * cost * (1.0 + cost / 50.0) <= 1e6 and n_coefficients <= 200


def _sample_size(problem: Problem) -> float:
    """For a sample that takes a round of its own. 0 where it would save too little."""
    n_terms, cost = len(problem.objective.model.centre), problem.objective.moments.row_cost + 1.0
    # With many rows to a term, a larger sample costs less than the sweeps that it saves.
    affordable = min(problem.n_rows / 64, _CHEAP_SAMPLE_CELLS / cost)
    size = min(max(_ROWS_PER_TERM * n_terms, _FEWEST_SAMPLE_ROWS, affordable), problem.n_rows / 5)
    is_useful = size >= max(_FEWEST_ROWS_PER_TERM * n_terms, 0.2 * _FEWEST_SAMPLE_ROWS)
    return size if is_useful and not is_small(problem) else 0.0


def most_screened_rows(objective: Objective) -> float:
    """With fewer than the second number, a read would not narrow the next one's screen."""
    most = _MOST_SCREENED_CELLS / (objective.moments.row_cost + 15.0)
    return float(max(most, 4.0 * len(objective.free) ** 1.5))


def kinked_sample_size(problem: Problem) -> float:
    """About as many rows as the pilot's screen then keeps, or 0 if all rows cost no more."""
    n_rows, root = problem.n_rows, math.sqrt(len(problem.objective.free))
    size, most = (n_rows * root * (root + 3.0)) ** (2 / 3), most_screened_rows(problem.objective)
    if n_rows > most:
        return float(min(size, 0.5 * most))
    return size if n_rows >= max(4.0 * size, _FEWEST_SCREENED_ROWS) else 0.0


def first_read_sample_size(n_rows: float, n_coefficients: int, row_cost: float) -> float:
    """For a sample drawn in the first read of uncached rows, where a larger one saves reads."""
    if n_coefficients > MOST_DENSE_TERMS:
        return 0.0
    wanted = max(_ROWS_PER_TERM * n_coefficients, 2 * _FEWEST_SAMPLE_ROWS, n_rows / 25)
    return min(wanted, _MOST_SAMPLE_CELLS / (row_cost + 1.0))


def leverage_sample_size(n_rows: float, n_coefficients: int, row_cost: float) -> float:
    """For the sample that a read keeps. The error that it leaves falls with its root."""
    least = max(_ROWS_PER_TERM * n_coefficients, 10 * _FEWEST_SAMPLE_ROWS)
    wanted = max(least, n_rows / 100, min(3000 * n_coefficients, n_rows / 25))
    return min(wanted, 0.5 * _MOST_SAMPLE_CELLS / (row_cost + 1.0))


def factor_for_clusters(
    n_rows: float, n_piloted: float, n_kept: float, n_coefficients: int, n_clusters: float
) -> float:
    """How many times larger a read's sample must be, to show how the clusters' scores change."""
    step_square = n_coefficients * max(n_rows / n_piloted - 1.0, 0.0)
    variance = step_square * max(1.0 / n_kept - 1.0 / n_rows, 0.0) / n_clusters
    return max(variance / _USUAL_CLUSTER_NOISE**2, 1.0)


@dataclass(frozen=True)
class PilotPlan:
    """How to find the point at which uncached rows are read.

    Attributes
    ----------
    small_sample : the rows to fit first, or 0 if too few others are left to correct that fit
    share : of all pieces, whose sums then correct it
    large_sample : the rows to fit in its place, if there is no such fit
    may_suffice : whether one read there is likely to be enough, and faster than sweeps of a cache
    """

    small_sample: float
    share: float
    large_sample: float
    may_suffice: bool


def plan_pilot(n_rows: float, n_coefficients: int, row_cost: float) -> PilotPlan:
    # One read was seen to certify 1.5e-3 x d**1.5 x (1 / share - 1) / sqrt(rows kept) standard
    # errors, for d coefficients. This share leaves half the default tol, as a margin for chance.
    kept = leverage_sample_size(n_rows, n_coefficients, row_cost)
    share = 1.0 / (1.0 + 3.3 * math.sqrt(kept) / max(n_coefficients, 1) ** 1.5)
    may_suffice = share <= 1.5 * _MOST_PILOT_SHARE and n_rows >= 15 * kept
    # A pilot that would need much more than the most it may have cannot save the second read.
    share = 0.0 if share > 2 * _MOST_PILOT_SHARE else min(share, _MOST_PILOT_SHARE)
    small = max(_ROWS_PER_TERM * n_coefficients, 0.5 * _CHEAP_SAMPLE_CELLS / (row_cost + 1.0))
    large = first_read_sample_size(n_rows, n_coefficients, row_cost)
    is_worthwhile = large > 0 and 2 * small < max(large, share * n_rows)
    return PilotPlan(small * is_worthwhile, share, large, may_suffice)
