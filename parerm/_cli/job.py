"""From a command's flags to an estimator or a saved model, and the files to use it on."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

from parerm._absorb.levels import name_of, resolve, roles_of
from parerm._cli.options import LOSS_FLAGS, OWN_PARAMETERS, is_given
from parerm._cli.session import note
from parerm._data.clusters import crossed_columns
from parerm._data.periods import ForwardSplit
from parerm._data.source import is_call, refuse_unsuitable, target_argument
from parerm._estimators.base import ShardedEstimator
from parerm._estimators.for_commands import predictor_of, schema_of, settings_of
from parerm._estimators.parameters import choose_loss
from parerm._estimators.regressors import GLM, FamilyModel
from parerm._files import FileTable, read
from parerm._files.libsvm import LABEL
from parerm._files.reader import read_like
from parerm._fitting.opening import Call, open_source
from parerm._results.fitted import Fitted
from parerm._text import listed, printable, quoted, unknown_column
from parerm.losses._family import family_of

if TYPE_CHECKING:
    from parerm._postfit.prediction import Predictor

_COLUMN_FLAGS = {
    "y": "target",
    "sample_weight": "weights",
    "offset": "offset",
    "exposure": "exposure",
}
_MOST_NAMED = 40
# Sites need not agree on these, but a model given as --at fixes them too.
_FIXED_BY_AT = ("missing", "handle_unknown", "tol")


def build_estimator(flags: Mapping[str, Any]) -> FamilyModel:
    estimator: FamilyModel = GLM()
    if flags.get("alpha") == "cv":
        from parerm._estimators.glm import GLMCV

        estimator = GLMCV()
        if flags.get("forward_split") is not None:
            count = estimator.cv if flags["cv"] is None else flags["cv"]
            flags = {**flags, "cv": ForwardSplit(flags["forward_split"], count)}
    elif any(flags.get(name) is not None for name in ("cv", "alphas", "forward_split")):
        raise ValueError("--forward-split, --cv and --alphas go with --alpha cv.")
    given = {name: flags.get(name) for name in estimator.get_params()}
    parameters = {name: value for name, value in given.items() if value is not None}
    for name in ("cov_type", "bias_correction"):
        if parameters.get(name, "").lower() == "none":
            parameters[name] = None
    estimator.set_params(**parameters)
    for flag, kind in LOSS_FLAGS.items():
        if flags.get(flag) is not None:
            loss: Any = choose_loss(estimator.family, estimator.link)
            if not isinstance(loss, kind):
                raise ValueError(f"--{flag} is a parameter of the {kind.__name__} family only.")
            estimator.set_params(family=replace(loss, **{flag: flags[flag]}), link=None)
    settings_of(estimator)  # so that a bad value is refused before any file is opened
    return estimator


def build_call(estimator: FamilyModel, files: Sequence[str], flags: Mapping[str, Any]) -> Call:
    """Open the files, give each column its role, and say what it is."""
    table, settings = open_files(files, flags), settings_of(estimator)
    formula = settings.formula
    if formula is not None and (flags["features"] or flags["exclude"]):
        raise ValueError("--formula lists the terms, so leave out --features and --exclude.")
    if formula is not None and formula.response is not None:
        target = target_argument(formula, flags["target"])
    elif (target := flags["target"]) is None:
        if not table.is_sparse:
            raise ValueError(f"Name the column to predict with --target: {listed(table.columns)}.")
        flags = {**flags, "target": (target := LABEL)}
    arguments = {role: flags[flag] for role, flag in _COLUMN_FLAGS.items()}
    named = {f"--{f}": [flags[f]] for f in _COLUMN_FLAGS.values() if flags[f] is not None}
    if "by" in flags:  # the command can fit many models
        if flags["target"] is not None:
            named["--target"] = split_columns(table, [flags["target"]])
        if len(named.get("--target", ())) > 1:
            arguments["y"] = named["--target"]
            if len(set(named["--target"])) < len(named["--target"]):
                raise ValueError(f"--target names a column twice: {listed(named['--target'])}.")
        named["--by"] = split_columns(table, flags["by"])
    clusters = split_columns(table, flags["clusters"])
    arguments["clusters"] = clusters[0] if len(clusters) == 1 else clusters or None
    named["--clusters"] = [c for way in clusters for c in crossed_columns(way, table.columns)]
    absorbed = resolve(settings.absorb, table.columns)
    if flags.get("forward_split") is not None:
        arguments["folds"] = flags["forward_split"]
        named["--forward-split"] = [flags["forward_split"]]
    named["--absorb"] = list(roles_of(absorbed).values())
    for flag, columns in named.items():
        for column in columns:
            if column not in table.columns and not (flag == "--weights" and is_call(column)):
                raise unknown_column(column, table.columns, flag)
    family = family_of(settings.loss)
    for name in named.get("--target", [target]):
        if table.kinds.get(name) == "text" and not family.takes_labels:
            raise ValueError(
                f"The target {quoted(name)} holds text. For labels, pass --family binomial "
                "or multinomial, or for ordered ones --family ordinal."
            )
    features = _features(table, named, flags) if formula is None else None
    call = Call(table, arguments, features)
    named |= {"--clusters": clusters, "--absorb": list(map(name_of, absorbed))}
    _describe_roles(estimator, call, named)
    return call


def split_columns(table: Any, values: Sequence[str]) -> list[str]:
    """Commas separate columns, unless they are part of a column's name."""
    parts = ([v] if v in table.columns else map(str.strip, v.split(",")) for v in values)
    return list(chain(*parts))


def _features(
    table: FileTable, named: Mapping[str, list[str]], flags: Mapping[str, Any]
) -> tuple[str, ...]:
    features, exclude = flags["features"], flags["exclude"]
    if features is not None and exclude is not None:
        raise ValueError("Give --features or --exclude, not both.")
    columns = set(table.columns)
    for flag, names in (("--features", features), ("--exclude", exclude)):
        for name in names or ():
            if name not in columns:
                raise unknown_column(name, table.columns, flag)
    if features is not None:
        for name in (name for name in named.get("--target", ()) if name in features):
            raise ValueError(f"The target {quoted(name)} cannot be a feature too.")
        return tuple(dict.fromkeys(features))
    taken = {*chain(*named.values()), *(exclude or ())}
    defaults = tuple(name for name in table._candidates if name not in taken)
    unexamined = [name for name in defaults if name not in (flags["categorical"] or ())]
    refuse_unsuitable(table._unsuitable(unexamined))
    return defaults


def _describe_roles(estimator: FamilyModel, call: Call, named: Mapping[str, list[str]]) -> None:
    first, *others = named.get("--target", [None])
    spare = {f"by {k}": name for k, name in enumerate([*others, *named.get("--by", ())])}
    arguments = {**call.arguments, **spare, "y": first}
    source, _ = open_source(settings_of(estimator), replace(call, arguments=arguments))
    features, factors, plan = source.roles.features, source.roles.factors, source.roles.formula
    used = set(source.column_names)
    roles = {flag.removeprefix("--").capitalize(): columns for flag, columns in named.items()}
    roles["Time"] = roles.pop("Forward-split", [])
    if plan is not None:
        target = source.roles.named["y"] if plan.response is None else plan.response.name
        roles = {"Target": [target], **roles}
        features = tuple(dict.fromkeys(name for term in plan.terms for name in term))
        factors = frozenset(plan.inputs("factor"))
        roles["Offset"] = [*roles.get("Offset", ()), *plan.inputs("offset")]
    roles["Numbers"] = [name for name in features if name not in factors]
    roles["Factors"] = [name for name in features if name in factors]
    roles["Not used"] = [name for name in source.table.columns if name not in used]
    for role, columns in roles.items():
        if columns:
            rest = len(columns) - _MOST_NAMED
            more = f" and {rest:,} more" if rest > 0 else ""
            note(f"{role + ':':<9} {', '.join(columns[:_MOST_NAMED])}{more}")


def open_files(
    files: Sequence[str], flags: Mapping[str, Any], fitted: Fitted | None = None
) -> FileTable:
    """Open the files, as any model's own were, and say what was detected."""
    given = {name: flags.get(name) for name in inspect.signature(read).parameters}
    arguments = {k: v for k, v in given.items() if v is not None and v != ()}
    earlier = ((), {}) if fitted is None else (fitted.na_values, fitted.read_options)
    table = read_like({**arguments, "paths": list(files)}, *earlier)
    for line in table.notes:
        note(line)
    if given["where"] is not None:
        note(f"Where:    {given['where']}")
    return table


def refuse_overwriting(output: str | None, table: Any, *others: str) -> None:
    inputs = [*(() if table is None else table._paths), *others]
    if output is None or not os.path.isfile(output):
        return
    if any(os.path.isfile(path) and os.path.samefile(path, output) for path in inputs):
        raise ValueError(f"--output {printable(output)} is an input too. Choose another name.")


def call_for_saved(model: ShardedEstimator, files: Sequence[str], flags: Mapping[str, Any]) -> Call:
    """A saved model knows its columns, so only those named by flags are passed."""
    arguments = {role: flags[flag] for role, flag in _COLUMN_FLAGS.items()}
    table = open_files(files, flags, predictor_of(model).fitted)
    return Call(table, {**arguments, "clusters": flags.get("clusters") or None})


def refuse_other_model(at: ShardedEstimator, flags: Mapping[str, Any]) -> None:
    """The first round's flags may be repeated, but must then say what the model does."""
    from parerm._pooling.combining import differing_settings

    saved = at.get_params()
    typed = {name: value for name, value in flags.items() if is_given(name)}
    if {"family", "link"} & typed.keys():
        saved |= {"family": None, "link": None}
    if type(at).__name__ != "GLM":
        differing = [
            name
            for name in typed
            if name in build_estimator({}).get_params() and name not in OWN_PARAMETERS
        ]
    else:
        known = {name: value for name, value in saved.items() if name != "cov_type"}
        asked = build_estimator({**known, "cov_type": str(at.cov_type), **typed})
        differing = differing_settings(settings_of(at), settings_of(asked))
        # The share itself refuses a positive class other than the model's.
        at.set_params(pos_label=asked.pos_label)
        differing += [name for name in _FIXED_BY_AT if name in typed and typed[name] != saved[name]]
    schema = schema_of(at)
    if flags["features"] and set(flags["features"]) != set(schema.features):
        differing.append("features")
    if set(flags["exclude"] or ()) & set(schema.features):
        differing.append("exclude")
    if set(flags["categorical"] or ()) - set(schema.factors):
        differing.append("categorical")
    if differing:
        raise ValueError(
            f"The flags differ from the model in {', '.join(differing)}. With --at the model says "
            "what to fit, so leave them out."
        )


def load_model(path: str, or_classes: bool = False) -> ShardedEstimator:
    from parerm._estimators.restore import load_one

    model: ShardedEstimator = load_one(path, or_classes=or_classes)
    if not all(own.report_.converged for own in getattr(model, "estimators_", [model])):
        note("Warning: this model's fit did not converge.")
    return model


def load_predictor(path: str, flags: dict[str, Any], or_classes: bool = False) -> Predictor:
    """``or_classes`` also takes a model for each class, and gives their margins side by side."""
    model = load_model(path, or_classes)
    if model.missing == "indicator" and not is_given("missing"):
        flags = {**flags, "missing": None}
    model.set_params(**{k: flags[k] for k in ("missing", "handle_unknown") if flags[k] is not None})
    predictor = predictor_of(model)
    fitted = predictor.fitted
    right, wrong = ("exposure", "offset") if "exposure" in fitted.named else ("offset", "exposure")
    if flags[wrong] is not None:
        raise ValueError(f"The model was fitted without --{wrong}. Did you mean --{right}?")
    if flags["exposure"] is None:
        return predictor
    named = {**fitted.named, "exposure": flags["exposure"]}
    return replace(predictor, fitted=replace(fitted, named=named))
