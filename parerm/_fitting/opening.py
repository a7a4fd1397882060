"""From the arguments of ``fit`` to a source of rows, with a role for each column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from parerm._absorb.levels import resolve, roles_of
from parerm._data import penalty_names
from parerm._data.coding import Coding, tallying_for
from parerm._data.inputs import open_input, reusable
from parerm._data.source import (
    Roles,
    Source,
    bind,
    choose_features,
    split_arguments,
    target_argument,
)
from parerm._data.uniting import in_the_order_of
from parerm._fitting import refusals
from parerm._fitting.new_files import read_as_fitted, with_padded_ids
from parerm._fitting.settings import Settings
from parerm._results.fitted import NEEDS_WEIGHTS, Fitted
from parerm._text import listed
from parerm.losses._family import family_of
from parerm.losses._ordinal import is_ordinal


@dataclass(frozen=True)
class Call:
    """The arguments of ``fit``.

    Attributes
    ----------
    arguments : by role, such as "y" or "offset", a vector, a column's name or None
    features : the columns to use, if not all that have no other role
    listed : those that the user named one by one
    drops_targets : as in ``Roles``
    """

    X: object
    arguments: Mapping[str, object]
    features: tuple[str, ...] | None = None
    listed: tuple[str, ...] = ()
    drops_targets: bool = False

    @classmethod
    def of(cls, X: object, y: object, **roles: object) -> Call:
        unused = dict.fromkeys(("sample_weight", "offset", "exposure", "clusters"))
        return cls(reusable(X), {"y": y, **unused, **roles})


def open_source(settings: Settings, call: Call) -> tuple[Source, Coding]:
    refusals.check_call(settings, call.arguments)
    table = open_input(
        with_padded_ids(call.X, settings.formula.variables if settings.formula else ())
    )
    y = target_argument(settings.formula, call.arguments["y"], table.own_target)
    named, vectors = split_arguments(table, {**call.arguments, "y": y})
    refusals.check_features_agree(settings, {*named, *vectors})
    if settings.absorb and not table.is_table:
        raise TypeError("absorb names columns, so X must be a table, not an array.")
    absorbed = resolve(settings.absorb, table.columns)
    named |= roles_of(absorbed)
    plan = None
    if settings.formula is None:
        chosen = call.features
        features, factors, asked = choose_features(table, named, settings.categorical, chosen)
    else:
        plan, asked = bind(settings.formula, table, named, settings.categorical)
        plan = replace(plan, weights_repeat_rows=settings.is_frequency)
        features, factors = plan.features, frozenset()
    is_labels = family_of(settings.loss).takes_labels
    roles = Roles(
        features, factors, named, is_labels, settings.drop_missing, False, settings.loss, plan, b""
    )
    roles = replace(roles, drops_targets=call.drops_targets, keeps_missing=settings.keeps_missing)
    penalty_names.check_columns(features, plan, settings.penalty_factor)
    settings.bounds.check_columns(features, plan)
    coding = Coding(
        asked,
        settings.reference,
        settings.drop_first,
        settings.strength.value > 0,
        settings.fit_intercept,
        settings.pos_label,
        "ordered labels"
        if is_ordinal(settings.loss)
        else "labels"
        if settings.many_classes or family_of(settings.loss).has_output_per_class
        else "two labels",
        unpenalised=frozenset(
            penalty_names.unpenalised_groups(features, plan, settings.penalty_factor)
        ),
        min_frequency=settings.min_frequency,
        class_order=settings.class_order,
    )
    roles = replace(roles, tallying=tallying_for(roles, coding, settings.is_frequency))
    return Source(table, roles, vectors, absorbed), coding


def with_fitted_columns(fitted: Fitted, call: Call) -> Call:
    """With the columns that the fit was given by name, in place of arguments left out."""
    arguments, schema = dict(call.arguments), fitted.schema
    has_offset = arguments["offset"] is not None or arguments["exposure"] is not None
    for role in ("y", "sample_weight", *(() if has_offset else ("offset", "exposure"))):
        arguments[role] = fitted.named.get(role) if arguments[role] is None else arguments[role]
    if_wider = "Fit it with room for them all, by n_features (--n-features)."
    X = read_as_fitted(reusable(call.X), fitted, arguments["y"], False, if_wider)
    table = open_input(X)
    if not table.is_table:
        return Call(X, arguments)
    if fitted.formula is not None:
        is_on_left = isinstance(arguments["y"], str) and arguments["y"] == fitted.named.get("y")
        has_response = not fitted.formula.text.lstrip().startswith("~")
        return Call(X, {**arguments, "y": None} if is_on_left and has_response else arguments)
    if not (schema.has_names and table.has_names):
        return Call(X, arguments)
    if absent := [name for name in schema.features if name not in table.columns]:
        raise ValueError(f"X lacks columns that the model was fitted on: {listed(absent)}.")
    return Call(X, arguments, schema.features)


def open_like(fitted: Fitted, settings: Settings, call: Call) -> tuple[Source, Coding]:
    """Rows that are to join the fit's, in its roles and with its coding."""
    _refuse_changes(settings, fitted)
    call = with_fitted_columns(fitted, call)
    has_offset = any(call.arguments[role] is not None for role in ("offset", "exposure"))
    if has_offset != fitted.has_offset:
        raise ValueError(
            "The model was fitted with an offset or an exposure, so these rows need theirs too."
            if fitted.has_offset
            else "The model was fitted without an offset or an exposure, so these rows take none."
        )
    if fitted.has_unnamed_weights and call.arguments["sample_weight"] is None:
        raise ValueError(NEEDS_WEIGHTS)
    source, coding = open_source(settings, call)
    return in_the_order_of(fitted.schema, source), replace(coding, earlier=fitted.schema)


def _refuse_changes(settings: Settings, fitted: Fitted) -> None:
    """Of parameters that were set since the fit, and that change what its sums mean."""
    changes = {
        "The family or link": settings.loss_for(fitted.schema.classes) != fitted.loss,
        "fit_intercept": settings.fit_intercept != fitted.fit_intercept,
        "weight_type": settings.is_frequency != fitted.is_frequency,
    }
    for name in (name for name, has_changed in changes.items() if has_changed):
        raise ValueError(f"{name} is not what the model was fitted with. Set it back.")
