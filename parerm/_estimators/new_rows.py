"""Further rows for a fitted model, in the roles that its own had."""

from dataclasses import replace

from parerm._data.coding import Coding
from parerm._data.inputs import open_input
from parerm._data.source import Source
from parerm._data.uniting import in_the_order_of
from parerm._estimators.fitting import Call, open_source
from parerm._estimators.new_files import read_as_fitted
from parerm._estimators.settings import Settings
from parerm._inference.fitted import Fitted
from parerm._text import listed


def with_fitted_columns(fitted: Fitted, call: Call) -> Call:
    """With the columns that the fit was given by name, in place of arguments left out."""
    arguments, schema = dict(call.arguments), fitted.schema
    has_offset = arguments["offset"] is not None or arguments["exposure"] is not None
    for role in ("y", "sample_weight", *(() if has_offset else ("offset", "exposure"))):
        arguments[role] = fitted.named.get(role) if arguments[role] is None else arguments[role]
    if_wider = "Fit it with room for them all, by n_features (--n-features)."
    X = read_as_fitted(call.X, fitted, arguments["y"], False, if_wider)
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
