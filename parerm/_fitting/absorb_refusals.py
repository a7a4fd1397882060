"""What does not go with absorbed factors, refused by name as early as it is known."""

from collections.abc import Collection, Sequence

from parerm._absorb.factor_spec import Spec, name_of
from parerm._covariance.chosen import chosen_terms
from parerm._covariance.cov_types import COV_TYPES
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._engine.capacity import machine_memory
from parerm._fitting.refusals import check_degrees_of_freedom
from parerm._fitting.settings import Settings
from parerm._solvers.route import MOST_DENSE_TERMS
from parerm._text import counted, listed, quoted
from parerm.losses._family import family_of

# What the driver holds at once of its tables by level, and of each cell and factor.
_TABLE_COPIES = 7
_CELL_BYTES = 12
_AS_TERMS = "make the factors ordinary terms (categorical=, or C(column) in a formula)"


def check_call(settings: Settings) -> None:
    """Before any row is read."""
    problems = {
        f'method="{settings.method}"': (
            settings.method != "refine",
            'no shard has all the rows of a level. Use method="refine".',
        ),
        "An L1 penalty": (settings.has_lasso, f"use l1_ratio=0, or {_AS_TERMS}."),
        "A path or cross-validation": (settings.varies_alpha, f"fit at one alpha, or {_AS_TERMS}."),
        "A multinomial model": (
            family_of(settings.loss).has_output_per_class,
            f"it has several outputs. Fit each class against the rest, or {_AS_TERMS}.",
        ),
        "class_weight": (
            settings.class_weight is not None,
            "give the rows' weights as sample_weight=.",
        ),
    }
    for what, (applies, remedy) in problems.items():
        if applies:
            raise ValueError(f"{what} does not go with absorbed factors (absorb): {remedy}")


def check_factors(settings: Settings, source: Source) -> None:
    target = source.roles.named.get("y")
    if any(target in spec for spec in source.absorbed):
        raise ValueError(f"The target {quoted(target)} cannot be an absorbed factor too.")
    kind = COV_TYPES.get(settings.cov_type or "")
    if kind and kind.meat == "leverages" and len(source.absorbed) > 1:
        raise ValueError(
            f'cov_type="{settings.cov_type}" needs each row\'s leverage, which is known with one '
            'absorbed factor only. Use "HC1" (--cov-type), or absorb the largest factor and make '
            "the others ordinary terms."
        )


def check_size(settings: Settings, schema: Schema, n_levels: int, n_codes: int) -> None:
    """Once the terms and levels are known. A cell has a code for each factor."""
    if len(schema.classes or ()) > 2:
        raise ValueError(
            f"A multinomial model does not go with absorbed factors (absorb), and the target has "
            f"{len(schema.classes or ()):,} classes. Fit each against the rest, or {_AS_TERMS}."
        )
    if schema.n_terms > MOST_DENSE_TERMS:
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


def check_nesting(settings: Settings, specs: Sequence[Spec], nested: Collection[int]) -> None:
    kind = COV_TYPES.get(settings.cov_type or "")
    crossing = [name_of(spec) for factor, spec in enumerate(specs) if factor not in nested]
    if kind and kind.suits_few_clusters and crossing:
        raise ValueError(
            f'cov_type="{settings.cov_type}" needs every absorbed level to lie within one cluster, '
            f"and those of {listed(crossing)} do not. Make such a factor an ordinary term "
            '(categorical=, or C(column) in a formula), or use cov_type="cluster".'
        )
