"""The Newton loop of every method: step, search along it, update, and confirm before stopping."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from parerm._shard.sums import line_sums
from parerm._solvers.problem import Goal, Problem
from parerm._solvers.route import Steps
from parerm._typing import Array

SHORTER = 4.0 ** -np.arange(12, -1, -1) / 2
# Polishing ends at this distance, or after so many steps that do not halve it.
POLISHED = 1e-10
_PATIENCE = 2


@dataclass(frozen=True, kw_only=True)
class Iterate(ABC):
    """A point of the loop, which knows its own step and how far it is from the minimiser.

    A *trial* is what ``trial`` returns: the sums at some length of the step. The loop only hands
    it back.
    """

    kind: ClassVar[Steps] = Steps.NEWTON
    most_trials: ClassVar[int] = 12

    goal: Goal

    @property
    @abstractmethod
    def distance(self) -> float:
        """From the minimiser, in standard errors."""

    @abstractmethod
    def trial(self, length: float) -> Any: ...

    @abstractmethod
    def accepts(self, trial: Any) -> bool:
        """Whether F is no higher there, up to rounding."""

    @abstractmethod
    def updated(self, trial: Any) -> Iterate:
        """The iterate at a trial that was accepted."""

    def shortened(self, length: float, trial: Any) -> float:
        """The length to try after one that was not, or 0 if none is worth trying."""
        return 0.5 * length

    def fallback(self) -> Iterate | None:
        """A better iterate at the same point, for when no length of the step lowers F."""
        return None

    def confirmed(self) -> Iterate:
        """The same point, with all that it takes to judge it."""
        return self

    def show_progress(self) -> None:
        return None

    @property
    def is_near(self) -> bool:
        """Whether the fit may stop, if ``confirmed()`` agrees."""
        return self.distance <= self.goal.tol

    @property
    def is_within_tol(self) -> bool:
        return self.is_near

    @property
    def at_rounding(self) -> bool:
        """Whether the gradient is no more than its own rounding error."""
        return False

    @property
    def is_final(self) -> bool:
        """Whether further steps are of no use, whatever the goal."""
        return False


@dataclass(frozen=True)
class Descent:
    """Where the loop stopped, after how many updates, and by which kinds of step."""

    end: Iterate
    n_iter: int
    kinds: tuple[Steps, ...]


def descend(here: Iterate, n_iter: int = 0) -> Descent:
    """Go on from a point that ``n_iter`` updates have led to, until its goal is met."""
    goal, kinds, last, n_stalled = here.goal, dict[Steps, None](), np.inf, 0
    while True:
        if not goal.is_quiet:
            here.show_progress()
        if here.is_final:
            break
        n_stalled += (here.is_near or here.at_rounding) and here.distance >= 0.5 * last
        last = here.distance
        may_stop = n_iter > 0 and (not goal.polish or last <= POLISHED or n_stalled >= _PATIENCE)
        if n_iter >= goal.max_iter or (may_stop and here.is_near):
            here = here.confirmed() if goal.confirms else here
            if n_iter >= goal.max_iter or here.is_within_tol:
                break
        elif here.at_rounding and n_stalled > _PATIENCE:
            here = here.confirmed()
            if here.at_rounding:
                break
        kinds[here.kind] = None
        if (lower := _line_search(here)) is not None:
            here, n_iter = lower, n_iter + 1
        elif (better := here.fallback()) is not None:
            here = better
        else:
            here = here.confirmed()
            break
    return Descent(here, n_iter, tuple(kinds))


def _line_search(here: Iterate) -> Iterate | None:
    """The iterate at the first length of the step at which F is no higher."""
    length = 1.0
    for n_left in reversed(range(here.most_trials)):
        if here.accepts(trial := here.trial(length)):
            return here.updated(trial)
        if not (n_left and (length := here.shortened(length, trial))):
            break
    return None


def best_length(
    problem: Problem, theta: Array, step: Array, lengths: Array, noise: float, highest: float
) -> float:
    """The best of these rising lengths, from one sweep, or 0 if F is above ``highest`` at all."""
    penalty = problem.objective.penalty
    values, derivatives = problem.total("line search", line_sums, theta, step, lengths)
    with np.errstate(over="ignore", invalid="ignore"):
        values = values + [penalty.value(theta + length * step) for length in lengths]
        derivatives = derivatives + [
            penalty.derivative_along(theta + length * step, step) for length in lengths
        ]
    values = np.where(np.isfinite(values), values, np.inf)
    if not values.min() <= highest:
        return 0.0
    # Among values that rounding cannot tell apart, the derivative still can.
    level = values <= values.min() + noise
    falling = np.flatnonzero(level & (derivatives < 0))
    return float(lengths[falling[-1] if len(falling) else level.argmax()])
