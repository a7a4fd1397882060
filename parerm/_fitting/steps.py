"""The steps of a fit."""

from __future__ import annotations

from dataclasses import replace

from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._fitting.absorbing import solve_absorbed
from parerm._fitting.finishing import conclude, conclude_absorbed, warn_of_caveats
from parerm._fitting.opening import Call, open_source
from parerm._fitting.preparing import Prepared, prepare
from parerm._fitting.settings import Settings
from parerm._fitting.solving import doubt_of_average, solve, solve_with_dispersion
from parerm._results.fitted import Fitted
from parerm._warnings import (
    AveragingWarning,
    warn,
)
from parerm.losses._counts import is_to_estimate


def fit_model(settings: Settings, call: Call) -> tuple[Fitted, int]:
    """The fitted model, and the number of global updates."""
    with single_blas_thread(), metered(settings.progress) as meter:
        if is_to_estimate(settings.loss):
            prepared, solution = solve_with_dispersion(settings, call, meter)
            fitted, n_iter = conclude(settings, prepared, solution), solution.n_iter
            report = replace(
                fitted.report,
                estimated_dispersion=0.0 if solution.border is None else solution.border.value,
                aic=None if fitted.report.aic is None else fitted.report.aic + 2.0,
            )
            fitted = replace(fitted, report=report)
        elif settings.absorb:
            source, coding = open_source(settings, call)
            loaded, fit = solve_absorbed(settings, source, coding, meter)
            fitted, n_iter = conclude_absorbed(settings, source, loaded, fit), fit.n_iter
        else:
            return fit_prepared(settings, prepare(settings, call, meter))
        warn_of_caveats(settings, fitted, n_iter)
        return fitted, n_iter


def fit_prepared(settings: Settings, prepared: Prepared) -> tuple[Fitted, int]:
    solution = solve(settings, prepared)
    doubt = doubt_of_average(settings, prepared, solution)
    fitted = conclude(settings, prepared, solution, doubt)
    warn_of_caveats(settings, fitted, solution.n_iter)
    if doubt:
        warn(doubt, AveragingWarning)
    return fitted, solution.n_iter
