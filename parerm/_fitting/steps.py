"""The steps of a fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.finishing import conclude, warn_of_caveats
from parerm._fitting.opening import Call
from parerm._fitting.preparing import Prepared, prepare
from parerm._fitting.resuming import checkpointed
from parerm._fitting.settings import Settings
from parerm._fitting.solving import doubt_of_average, solve
from parerm._fitting.unpenalised import with_unpenalised
from parerm._results.fitted import Fitted


@contextmanager
def running(
    settings: Settings, call: Call, *, is_one_fit: bool = False, **others: Any
) -> Iterator[Prepared]:
    """The prepared shards, for as long as the fit runs. ``others`` are as for ``checkpointed``."""
    with single_blas_thread(), metered(settings.progress) as meter:
        # A checkpoint's check of the rows would be a second read.
        is_one_fit = is_one_fit and settings.checkpoint is None
        load = partial(prepare, settings, call, meter, is_one_fit=is_one_fit)
        with checkpointed(settings, load, others) as prepared:
            yield prepared


def fit_model(settings: Settings, call: Call) -> tuple[Fitted, int]:
    """The fitted model, and the number of global updates."""
    with running(settings, call, is_one_fit=True) as prepared:
        return fit_prepared(settings, prepared)


def fit_prepared(settings: Settings, prepared: Prepared) -> tuple[Fitted, int]:
    solution = solve(settings, prepared)
    fitted = conclude(settings, prepared, solution, doubt_of_average(settings, prepared, solution))
    fitted = with_unpenalised(settings, fitted, prepared.problem.objective, solution, prepared)
    warn_of_caveats(settings, fitted, solution.n_iter)
    return fitted, solution.n_iter
