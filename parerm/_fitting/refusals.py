"""Arguments and data that cannot be fitted, refused by name as early as they are known."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from parerm._columns import level_name
from parerm._compatibility import refuse_conflicts
from parerm._covariance.cov_types import COV_TYPES
from parerm._covariance.meats import MOST_SATTERTHWAITE_TERMS
from parerm._covariance.wide import chosen_terms
from parerm._data.clusters import CLUSTER_ROLES
from parerm._data.loading import check_features
from parerm._data.schema import Schema
from parerm._data.source import (
    Source,
)
from parerm._engine.capacity import machine_memory
from parerm._fitting.defaults import is_wide
from parerm._fitting.settings import Settings
from parerm._results import diagnoses
from parerm._results.fitted import term_names
from parerm._shard.model import block_rows
from parerm._shard.moments import Moments
from parerm._solvers.objective import Objective
from parerm._solvers.problem import Problem
from parerm._solvers.route import MOST_DENSE_TERMS
from parerm._solvers.submodels import undetermined
from parerm._text import counted, listed
from parerm.losses import Loss
from parerm.losses._continuous import has_auto_delta
from parerm.losses._counts import is_to_estimate
from parerm.losses._family import family_of
from parerm.losses._ordinal import is_ordinal

# What a sweep holds at once of its rows' second derivatives, and a solver of the coefficients.
_CURVATURE_COPIES = 5
_COEFFICIENT_COPIES = 60
# Each chosen term has a vector over all terms, which every shard is sent in every round.
_MOST_CHOSEN_CELLS = 50_000_000
# What the driver holds at once of its tables by absorbed level, and of each cell and factor.
_TABLE_COPIES = 7
_CELL_BYTES = 12
_REFUSED_TASKS = {
    "share": "There is no share of this model",
    "update": "Rows cannot be added to this model",
}


def check_features_agree(
    settings: Settings,
    roles: Collection[str] = (),
    *,
    task: str | None = None,
    classes: Sequence[Any] | None = None,
    size: int = 0,
) -> None:
    """Refuse what the table of conflicts lists, among all that is known so far.

    ``roles`` are those of the arguments given, ``task`` is a feature such as "share", and ``size``
    counts the coefficients.
    """
    kind, loss = COV_TYPES.get(settings.cov_type or ""), settings.loss_for(classes)
    is_cv, is_from_sums = settings.varies_alpha and not settings.is_path, task in _REFUSED_TASKS
    features = {
        "absorb": settings.absorb,
        "admm": settings.method == "admm",
        "averaging": settings.averages,
        "balanced": settings.class_weight == "balanced",
        # A margin's many classes are only measured as a multinomial model, and each fitted alone.
        "bounds": settings.bounds
        and not (family_of(settings.loss).gives_margin and family_of(loss).has_output_per_class),
        "by cluster leverage": kind and kind.suits_few_clusters,
        "by row leverage": kind and kind.meat == "leverages",
        "checkpoint": settings.checkpoint,
        # Cross-validation deals clusters to its folds, with or without errors.
        "clusters": ("clusters" in roles and not (is_cv and not is_from_sums))
        or (is_from_sums and kind and kind.needs_clusters),
        "cv": is_cv,
        "debiased": settings.method == "debiased",
        "dispersion": is_to_estimate(loss),
        "delta": has_auto_delta(loss),
        "errors_for": settings.errors_for,
        "kink": family_of(loss).has_kink,
        "lasso": settings.has_lasso,
        "model errors": kind and kind.needs_likelihood,
        "multinomial": family_of(loss).has_output_per_class,
        "multiway": CLUSTER_ROLES[1] in roles,
        "named errors": kind,
        "no errors": settings.cov_type is None or settings.has_lasso,
        "no likelihood": not family_of(loss).is_likelihood,
        "offset": "offset" in roles or "exposure" in roles,
        "ordinal": is_ordinal(loss),
        "path": settings.is_path,
        "penalty": settings.strength.value,
        "use_t": settings.use_t is True,
        "wide": is_wide(size),
        "wide without penalty": is_wide(size) and not settings.strength.value,
    }
    refuse_conflicts(
        features | ({task: True} if task else {}),
        method=settings.method,
        cov_type=settings.cov_type,
        loss=type(loss).__name__,
        size=size,
        task=_REFUSED_TASKS.get(task or ""),
        classes=f"Here the target has {len(classes):,} classes. " if classes else "",
    )


def given_roles(arguments: Mapping[str, object]) -> set[str]:
    return {role for role, value in arguments.items() if value is not None}


def check_call(settings: Settings, arguments: Mapping[str, object]) -> None:
    """Before any row is read."""
    given, family = given_roles(arguments), family_of(settings.loss)
    check_features_agree(settings, given)
    kind = COV_TYPES.get(settings.cov_type or "")
    if kind and kind.needs_clusters and "clusters" not in given:
        raise ValueError(f'cov_type="{settings.cov_type}" needs clusters= (--clusters).')
    if settings.is_frequency and "sample_weight" not in given:
        raise ValueError('weight_type="frequency" needs sample_weight= (--weights).')
    if {"offset", "exposure"} <= given:
        raise ValueError("Give offset= (--offset) or exposure= (--exposure), not both.")
    if "exposure" in given:
        check_exposure(settings.loss)
    if settings.class_order and not is_ordinal(settings.loss):
        raise ValueError("class_order (--class-order) needs the ordinal family (--family ordinal).")
    if is_ordinal(settings.loss) and not settings.fit_intercept:
        raise ValueError(
            "An ordinal model's thresholds are its intercepts, and cannot be left out. Leave "
            "fit_intercept as it is, and any 0 or -1 out of the formula."
        )
    if is_ordinal(settings.loss) and settings.pos_label is not None:
        raise ValueError(
            "An ordinal model has no positive class. In place of pos_label (--positive), give "
            "class_order (--class-order)."
        )
    if settings.pos_label is not None and (family.has_output_per_class or not family.takes_labels):
        raise ValueError(
            "pos_label (--positive) names one of two classes, so it needs the binomial family "
            "(--family binomial)."
        )


def check_degrees_of_freedom(settings: Settings, size: int) -> None:
    kind = COV_TYPES.get(settings.cov_type or "")
    if kind and kind.has_satterthwaite_df and size > MOST_SATTERTHWAITE_TERMS:
        raise ValueError(
            f'cov_type="{settings.cov_type}" takes at most {MOST_SATTERTHWAITE_TERMS} terms, and '
            f'the model has {size:,}. Use "CR3" (--cov-type), or fewer terms.'
        )


def check_multi_class(settings: Settings, n_outputs: int) -> None:
    if settings.multi_class == "ovr" and n_outputs > 1:
        raise ValueError(
            'multi_class="ovr" is not supported for over two classes. Leave it out for the '
            "multinomial model, or wrap the estimator in scikit-learn's OneVsRestClassifier."
        )
    if settings.multi_class == "multinomial" and n_outputs == 1 and settings.strength.value:
        raise ValueError(
            'multi_class="multinomial" is not supported for two classes under a penalty. Leave it '
            "out: with twice the C, an L2 fit has the same probabilities."
        )


def check_size(
    settings: Settings, schema: Schema, n_outputs: int, has_clusters: bool, has_offset: bool
) -> None:
    """Once the terms are known."""
    size = schema.n_terms * n_outputs
    check_multi_class(settings, n_outputs)
    family = family_of(settings.loss)
    if family.gives_margin and schema.classes is None:
        raise ValueError(
            f"The {type(settings.loss).__name__} loss needs each target to be "
            f"{family.valid_targets}, but some are fractions."
        )
    if schema.n_terms == 1 and not settings.fit_intercept:
        raise ValueError("The model has no terms: there are no features, and no intercept.")
    check_degrees_of_freedom(settings, size)
    n_chosen = n_outputs * chosen_terms(schema, settings.errors_for, settings.fit_intercept).sum()
    is_named = settings.cov_type in COV_TYPES
    wants_errors = (
        is_named or settings.use_t is True or (has_clusters and not settings.varies_alpha)
    )
    if is_wide(size) and wants_errors and not n_chosen:
        raise ValueError(f"{diagnoses.too_wide(size)} For no errors, pass cov_type=None.")
    check_features_agree(settings, ["offset"] * has_offset, classes=schema.classes, size=size)
    if is_wide(size) and (n_chosen > MOST_DENSE_TERMS or n_chosen * size > _MOST_CHOSEN_CELLS):
        raise ValueError(
            f"errors_for stands for {n_chosen:,} of {size:,} terms, and so wide a model can have "
            f"errors for {min(_MOST_CHOSEN_CELLS // size, MOST_DENSE_TERMS):,}. Name fewer."
        )


def check_absorbed_size(settings: Settings, schema: Schema, n_levels: int, n_codes: int) -> None:
    """Once the terms and levels are known. A cell has a code for each factor."""
    check_features_agree(settings, classes=schema.classes)
    if is_wide(schema.n_terms):
        raise ValueError(
            f"Beside absorbed factors a model may have {MOST_DENSE_TERMS:,} terms, and this one "
            f"has {schema.n_terms:,}. Absorb its large factors too."
        )
    check_degrees_of_freedom(settings, schema.n_terms)
    chosen_terms(schema, settings.errors_for, fit_intercept=False)
    size = 8.0 * _TABLE_COPIES * n_levels * (schema.n_terms + 1) + _CELL_BYTES * n_codes
    # Asking for the machine's memory takes longer than a small fit.
    if size > 1e9 and size > (memory := machine_memory()):
        raise ValueError(
            f"Absorbing {counted(n_levels, 'level')} beside {counted(schema.n_terms - 1, 'slope')} "
            f"needs about {size / 1e9:,.1f} GB in this process, and this machine has "
            f"{memory / 1e9:,.1f} GB. Absorb any factors among the terms too, or use fewer rows."
        )


def check_values(moments: Moments, source: Source, schema: Schema) -> None:
    """Of any rows, even if they are only some of a model's."""
    target = source.roles.describe("y")
    if not moments.n_rows:
        raise ValueError("All sample weights are zero: at least one must be above zero.")
    if not np.isfinite(moments.weight):
        raise ValueError("The sum of the sample weights overflows. Rescale them.")
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = moments.terms.rms()
        outside = ~(sizes < 1e140) | ((sizes < 1e-140) & (moments.terms.mean != 0))
    if outside.any():
        check_features(source)
        raise ValueError(
            f"The values of {listed(schema.terms[j] for j in np.flatnonzero(outside))} are too "
            "large or too small to be squared in floating point. Rescale them."
        )
    if not (moments.target.variance < 1e280).all():
        raise ValueError(f"The values of {target} are too large to be squared. Rescale them.")
    family = family_of(source.roles.loss) if source.roles.loss else None
    # Under a log link, a dispersion takes up the target's scale.
    is_scale_free = family is not None and family.has_dispersion and family.link_name == "log"
    is_zero = not (moments.target.mean.any() or moments.target.variance.any())
    if (moments.target.rms() < 1e-140).all() and not (is_zero or is_scale_free):
        raise ValueError(f"The values of {target} are too small to be squared. Rescale them.")


def check_moments(moments: Moments, source: Source, schema: Schema) -> None:
    check_values(moments, source, schema)
    target = source.roles.describe("y")
    if schema.classes is None:
        return
    if not moments.target.variance.any():
        raise ValueError(f"{target} has one class only among the rows with a weight above 0.")
    if (shares := moments.by_class) is not None and not shares.all():
        absent = [level_name(schema.classes[k]) for k in np.flatnonzero(shares == 0)]
        raise ValueError(f"No row of the classes {listed(absent)} has a weight above 0. Drop them.")


def check_memory(moments: Moments, n_shards: int) -> None:
    """Before the first step. The rows themselves can always be read again, and do not count."""
    n_terms, q = len(moments.terms.mean), moments.target.mean.size
    n_at_once = min(n_shards, os.cpu_count() or 1)
    rows = min(moments.n_rows / n_shards, block_rows(q)) * n_at_once
    size = 8.0 * (_CURVATURE_COPIES * rows * q * q * (q > 1) + _COEFFICIENT_COPIES * n_terms * q)
    # Asking for the machine's memory takes longer than a small fit.
    if size > 1e8 and size > (memory := machine_memory()):
        classes = f" and {q:,} classes" if q > 1 else ""
        remedy = "Merge rare classes, fit one class against the rest" if q > 1 else "Merge levels"
        raise ValueError(
            f"A model of {counted(n_terms, 'term')}{classes} needs about {size / 1e9:,.1f} GB to "
            f"fit, and this machine has {memory / 1e9:,.1f} GB. {remedy}, or use fewer columns."
        )


def check_unpenalised(settings: Settings, problem: Problem, schema: Schema) -> None:
    """For the solvers that rely on the penalty to make the fit unique and finite."""
    objective, is_wide = problem.objective, len(problem.objective.free) > MOST_DENSE_TERMS
    is_unpenalised = (objective.free & objective.penalty.unpenalised).reshape(schema.n_terms, -1)
    if is_wide and (n_terms := is_unpenalised.any(axis=1).sum()) > problem.n_rows:
        raise ValueError(
            f"The model has more terms than rows: {n_terms:,} without a penalty, on "
            f"{counted(problem.n_rows, 'row')}. So it has no single fit. Add a penalty, as "
            "Ridge() and --alpha do, or use fewer columns."
        )
    if not (settings.penalty_factor and objective.has_unpenalised_slopes):
        return
    if not (settings.has_lasso or settings.varies_alpha or is_wide):
        return
    faults = ("are combinations of other unpenalised terms", "predict some rows perfectly")
    for mask, fault in zip(undetermined(problem), faults, strict=True):
        if mask.any():
            names = [name for name in term_names(schema, mask) if name not in schema.constant_terms]
            raise ValueError(
                f"The terms {listed(names)} have a penalty_factor of 0 and {fault}, so they have "
                "no estimate. Give them a factor above 0, or leave them out."
            )


def check_start(objective: Objective, source: Source) -> None:
    if not objective.has_finite_start:
        raise ValueError(
            f"Every value of {source.roles.describe('y')} is {objective.moments.target.mean:g}, so "
            "the intercept has no finite estimate."
        )
    if is_to_estimate(source.roles.loss) and np.isnan(objective.moments.targets.constant):
        raise ValueError(
            f"A fraction in {source.roles.describe('y')} does not go with "
            'NegativeBinomial("estimate") (--dispersion estimate): only counts have its '
            "likelihood. For rates, fit the counts with exposure=."
        )


def check_exposure(loss: Loss) -> None:
    family = family_of(loss)
    if family.is_built_in and family.link_name != "log":
        raise ValueError(
            "exposure= (--exposure) needs a family with the log link, such as poisson."
        )
