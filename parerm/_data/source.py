"""The arguments of a call and the variables of its formula, matched to the columns of X."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from parerm._columns import Kind, empty_frame, kind_of
from parerm._data import arrow
from parerm._data.clusters import CLUSTER_ROLES, with_each_clustering
from parerm._data.inputs import (
    Input,
    Stream,
    array_stream,
    as_array,
    frame_stream,
    is_dask,
    is_dask_vector,
    is_frame,
)
from parerm._data.row_order import check_pairing, reorderings
from parerm._data.tallies import Tallying
from parerm._engine.runners import compute_collection
from parerm._expression import FUNCTIONS, Expression
from parerm._formula.algebra import Formula
from parerm._formula.tokens import refusal
from parerm._formula.variables import FormulaPlan, Value, Variable, VariableKind, columns_of
from parerm._lazy import sklearn_exceptions
from parerm._text import listed, quoted, unknown_column
from parerm._warnings import warn
from parerm.losses import Loss

# Each column of an absorbed factor has a role that starts with this.
ABSORBED_ROLE = "absorbed column "
# So has each column by which results are grouped.
GROUP_ROLE = "by"
_ROLE_NAMES = {"folds": "the column of ForwardSplit"}
# A code takes one to four bytes, and its text in a file eight or more.
_CODE_SHARE = 0.25


@dataclass(frozen=True)
class Roles:
    """Which columns play which part, and how rows are checked.

    Attributes
    ----------
    features : the names of X's columns that enter the model, in order
    factors : those of them that hold levels
    named : the column for each argument, such as "y" or "offset", that was given by name
    check_features : whether to look for values that are not finite. A fit need not, since
        they show in the first sums.
    loss : says which targets are valid
    formula : makes the batch's columns from the features, if there is one
    sought : in a fit, the witnesses of any earlier rows, to look for among these
    drops_targets : whether a row whose target is missing is dropped, even if others are refused
    keeps_missing : whether a feature or an absorbed level may be missing, in a row that is kept
    """

    features: tuple[str, ...]
    factors: frozenset[str] = frozenset()
    named: Mapping[str, str] = field(default_factory=dict)
    target_is_labels: bool = False
    drop_missing: bool = False
    check_features: bool = True
    loss: Loss | None = None
    formula: FormulaPlan | None = None
    sought: bytes | None = None
    drops_targets: bool = False
    keeps_missing: bool = False
    tallying: Tallying = field(default_factory=Tallying)

    def describe(self, role: str) -> str:
        """What a message calls an argument."""
        if role == "y" and self.formula is not None and self.formula.response is not None:
            return f"the target {quoted(self.formula.response.name)}"
        return f"column {quoted(self.named[role])}" if role in self.named else role

    def named_columns(self, available: Collection[str]) -> list[str]:
        """Those that ``named`` needs."""
        return [c for name in self.named.values() for c in columns_in(name, available)]

    def of_variables(self) -> Roles:
        """The roles once the formula has made its variables: the numbers, then the factors."""
        if (plan := self.formula) is None:
            return self
        factors = plan.inputs("factor")
        return replace(
            self,
            features=(*plan.inputs("number", "boolean"), *factors),
            factors=frozenset(factors),
            named={} if plan.response is None else {"y": plan.response.name},
            formula=None,
        )


@dataclass(frozen=True)
class Source:
    """X, and the arguments that were given beside it with one value a row."""

    table: Input
    roles: Roles
    vectors: Mapping[str, Any]
    absorbed: tuple[tuple[str, ...], ...] = ()  # the columns of each absorbed factor

    @property
    def is_lazy(self) -> bool:
        if self.table.is_query:
            self.table.fetch(self.column_names)
        return self.table.is_lazy

    @property
    def column_names(self) -> list[str]:
        """The columns of X that are read."""
        roles = self.roles
        used = roles.features if roles.formula is None else roles.formula.columns
        named = list(roles.named.values())
        if "sample_weight" in roles.named:
            named = roles.named_columns(self.table.columns)
        return list(dict.fromkeys([*used, *named]))

    @property
    def bytes_to_cache(self) -> float | None:
        """An estimate that errs low for labels, which are kept as codes."""
        names = self.column_names
        n_bytes = self.table.estimate_bytes(names)
        n_labels = sum(self.table.kind(name) == "text" for name in self._ids[0])
        return n_bytes and n_bytes * (1.0 - (1.0 - _CODE_SHARE) * n_labels / max(len(names), 1))

    @property
    def has_offset(self) -> bool:
        return self.has("offset") or self.has("exposure")

    @property
    def n_clusterings(self) -> int:
        return sum(map(self.has, CLUSTER_ROLES))

    def has(self, role: str) -> bool:
        return role in self.roles.named or role in self.vectors

    def streams(self) -> tuple[Stream, dict[str, Stream]]:
        if self.roles.formula is not None:
            self.table.refuse_unmatched(self.roles.formula.texts)
        is_paired = any(is_dask_vector(vector) for vector in self.vectors.values())
        vectors = {
            role: frame_stream(vector, is_paired=True)
            if is_dask(vector, "dataframe", "Series")
            else array_stream(vector, is_paired=True)
            for role, vector in self.vectors.items()
        }
        names = self.column_names if self.table.is_table else self.table.columns
        return self.table.with_ids(*self._ids).stream(names, is_paired=is_paired), vectors

    @property
    def _ids(self) -> tuple[set[str], set[str]]:
        """The columns that only tell a factor's levels apart, and those that do so for clusters."""
        roles, plan = self.roles, self.roles.formula
        clusters = {name for role, name in roles.named.items() if role.startswith("clusters")}
        others = {name for role, name in roles.named.items() if not role.startswith("clusters")}
        if plan is None:
            levels, features = set(roles.factors), roles.features
        else:
            levels, features = plan.label_columns, plan.columns
        clusters = clusters.difference(features) if clusters else clusters
        return levels - others, clusters - others


def is_call(text: str) -> bool:
    return (found := re.match(r"(?:np\.)?(\w+)\(", text)) is not None and found[1] in FUNCTIONS


def columns_in(name: str, available: Collection[str]) -> tuple[str, ...]:
    """The column of this name, or else those of the call that it spells, as weights may."""
    if name in available or not is_call(name):
        return (name,)
    return Expression(name, "the weights").columns


def split_arguments(
    table: Input, arguments: Mapping[str, Any]
) -> tuple[dict[str, str], dict[str, Any]]:
    """The arguments that name a column, and those that hold their own values."""
    named, vectors, steps = {}, {}, {}
    for role, given in with_each_clustering(table, arguments).items():
        if given is None:
            continue
        if not isinstance(given, str):
            vectors[role], steps[role] = _as_vector(given, role), reorderings(given)
            if is_dask_vector(vectors[role]) and not table.is_lazy:
                vectors[role] = compute_collection(vectors[role])
        elif not table.is_table:
            raise TypeError(f"{role}={given!r} names a column, but X is an array, not a table.")
        else:
            for name in columns_in(given, table.columns) if role == "sample_weight" else [given]:
                if name not in table.columns:
                    raise unknown_column(name, table.columns, _ROLE_NAMES.get(role, role))
            named[role] = given
    if vectors:
        check_pairing(table.reorderings(), steps)
    return named, vectors


def choose_features(
    table: Input, named: Mapping[str, str], categorical: Sequence[Any], chosen: Sequence[str] | None
) -> tuple[tuple[str, ...], frozenset[str], frozenset[str]]:
    """The features, the factors among them, and those of the factors that were asked for.

    By default, every column that has no other role is a feature.
    """
    taken = set(named.values())
    features = tuple(
        chosen if chosen is not None else (c for c in table.candidates if c not in taken)
    )
    asked = frozenset(_column_name(table, features, column) for column in categorical)
    if not table.is_table:
        return features, asked, asked
    kinds = {name: table.kind(name) for name in features if name not in asked}
    if chosen is None:
        refuse_unsuitable(table.unsuitable(list(kinds)))
    for name, kind in kinds.items():
        if kind in ("date", "other"):
            holds = "dates or times" if kind == "date" else "neither real numbers nor text"
            raise ValueError(
                f"Column {quoted(name)} holds {holds}. Leave it out (--exclude), turn it into "
                "numbers, or name it in categorical= (--categorical) to make it a factor."
            )
    return features, asked | {name for name, kind in kinds.items() if kind == "text"}, asked


def warn_of_merged_labels(source: Source) -> None:
    """Factors and clusters whose codes were read as numbers may have lost their differences."""
    roles = source.roles
    factors = roles.of_variables().factors
    labels = (c for r, c in roles.named.items() if r.startswith(("clusters", ABSORBED_ROLE)))
    plan = roles.formula
    hashed = columns_of(plan.variables[name].value for name in plan.hashes) if plan else ()
    names = [*sorted(factors), *labels, *hashed]
    for name, spellings in source.table.merged_spellings(list(dict.fromkeys(names))).items():
        warn(
            f"Column {quoted(name)} was read as numbers, which makes some of {listed(spellings)} "
            "the same label. To keep them apart, name it in --text (text= of parerm.read)."
        )


def refuse_unsuitable(reasons: Mapping[str, str]) -> None:
    if reasons:
        found = "; ".join(f"{quoted(name)} ({why})" for name, why in list(reasons.items())[:10])
        raise ValueError(
            f"These columns would be features by default, and should probably not be: {found}. "
            "Leave them out with --exclude, or list the columns to use with --features (columns= "
            "of parerm.read)."
        )


def _column_name(table: Input, features: Sequence[str], column: Any) -> str:
    if isinstance(column, bool | np.bool_):
        raise TypeError("categorical takes the names or positions of columns, not a mask.")
    name = str(column)
    is_position = isinstance(column, int | np.integer) and name not in table.columns
    if is_position and 0 <= column < len(table.columns):
        name = table.columns[column]
    if name not in features:
        raise unknown_column(column, features, "a categorical feature")
    return name


def _as_vector(given: Any, role: str) -> Any:
    if arrow.is_arrow_column(given):
        series = arrow.as_series(given)
        if role == "y" and series.dtype == "category" and not arrow.declares_order(given):
            # Plain text is coded in the order of its first rows, which is no declared order.
            return series.cat.reorder_categories(series.cat.categories.sort_values())
        return series.cat.as_ordered() if role == "y" and series.dtype == "category" else series
    if arrow.is_arrow_table(given):
        given = arrow.as_frame(given)
        if (
            role == "y"
            and given.shape[1] == 1
            and not getattr(given.dtypes.iloc[0], "ordered", True)
        ):
            given = given.astype(object)
    if isinstance(given, pd.Categorical | pd.api.extensions.ExtensionArray):
        return pd.Series(given)
    is_kept = is_frame(given) or is_dask_vector(given) or isinstance(given, pd.Series)
    vector = given if is_kept else as_array(given)
    if vector.ndim == 2 and vector.shape[1] == 1:
        message = f"A column-vector {role} was passed when a 1d array was expected."
        warn(message, sklearn_exceptions.DataConversionWarning)
        return vector[vector.columns[0]] if is_frame(given) else vector[:, 0]
    if vector.ndim != 1:
        raise ValueError(
            f"{role} must be a 1d array with one value for each row, or the name of a column, "
            f"but it has {vector.ndim} dimensions."
        )
    return vector


def target_argument(formula: Formula | None, y: Any, default: str | None = None) -> Any:
    """A fit's ``y``: as given, or the column left of the ~, or None if that is an expression."""
    if formula is None or formula.response is None:
        y = default if y is None else y
        if y is None:
            raise ValueError(
                "This estimator requires y to be passed, but the target y is None. Pass its "
                "values, or the name of its column."
            )
        return y
    if y is not None:
        raise ValueError(
            f"The formula has the target {quoted(formula.response.name)}, so y (--target) must "
            "be left out. To pass y, start the formula with ~."
        )
    return formula.response.name if formula.response.expression is None else None


def bind(
    formula: Formula, table: Input, named: Mapping[str, str], categorical: Sequence[Any]
) -> tuple[FormulaPlan, frozenset[str]]:
    """The plan, and those of its factors that were asked for."""
    if not table.is_table:
        raise TypeError("A formula names columns, so X must be a table, not an array.")
    if table.numbering is not None and "." in formula.skeleton:
        raise refusal(formula.text, "the dot would make LIBSVM files dense. Leave the formula out.")
    response = formula.response if formula.response and formula.response.expression else None
    targets = [] if response is None else [response]
    written = columns_of([*targets, *(value for v in formula.variables for value in v.inputs)])
    present = set(table.columns)
    for name in written:
        if name not in present:
            raise unknown_column(name, table.columns, "part of the formula")
    offsets = [v.value for v in formula.variables if v.kind == "offset"]
    taken = {*named.values(), *columns_of([*targets, *offsets])}
    terms = formula.terms([name for name in table.candidates if name not in taken])
    used = list(dict.fromkeys(variable for term in terms for variable in term))
    forced = _asked_columns(categorical, used)
    by_dot = [v.name for v in used if v.text is None and v.name not in {*written, *forced}]
    refuse_unsuitable(table.unsuitable(by_dot))
    columns = columns_of([*targets, *(value for v in used for value in v.inputs)])
    kinds = {name: table.kind(name) for name in columns}
    if response is not None:
        _kind(response, kinds)
    resolved = _named_apart({v: replace(v, kind=_variable_kind(v, kinds, forced)) for v in used})
    _check_terms(formula, terms, named.get("y"))
    by_name = (tuple(dict.fromkeys(resolved[v].name for v in term)) for term in terms)
    distinct = {frozenset(term): term for term in by_name}.values()
    variables = {variable.name: variable for variable in resolved.values()}
    listed = [term for term in distinct if variables[term[0]].kind != "offset"]
    plan = FormulaPlan(formula.text, response, variables, tuple(sorted(listed, key=len)), kinds)
    asked = (
        after.name
        for before, after in resolved.items()
        if before.kind == "factor" or (before.text is None and before.name in forced)
    )
    return plan, frozenset(asked)


def _asked_columns(categorical: Sequence[Any], used: Sequence[Variable]) -> set[str]:
    alone = {v.value.name for v in used if v.text is None or v.kind == "factor"}
    for column in categorical:
        if str(column) not in alone:
            raise ValueError(
                f"categorical names {quoted(column)}, which is no variable of the formula. Leave "
                "it out, and write C(column) in the formula to make a factor."
            )
    return {str(column) for column in categorical}


def _kind(value: Value, kinds: Mapping[str, Kind]) -> Kind:
    if value.expression is None:
        return kinds[value.name]
    # Trying it on no rows also finds mistakes of type before any data is read.
    example = empty_frame({name: kinds[name] for name in value.columns})
    return kind_of(value.expression.evaluate(example))


def _variable_kind(variable: Variable, kinds: Mapping[str, Kind], forced: set[str]) -> VariableKind:
    if variable.text is None and variable.name in forced:
        return "factor"
    found = {value.name: _kind(value, kinds) for value in variable.inputs}
    if variable.kind == "factor":
        return "factor"
    is_plain = variable.kind is None and not variable.scalings
    for name, kind in found.items():
        if kind == "text" and is_plain:
            return "factor"
        if kind not in ("number", "boolean"):
            holds = {"text": "text", "date": "dates or times"}.get(kind, "no real numbers")
            raise refusal(
                variable.name,
                f"{quoted(name)} holds {holds}. Turn it into numbers, or make it a factor of its "
                "own with C(...).",
            )
    if variable.scalings:
        found |= {scaling.stand_in: "number" for scaling in variable.scalings}
        found[variable.value.name] = _kind(variable.value, found)
    return variable.kind or ("boolean" if found[variable.value.name] == "boolean" else "number")


def _named_apart(resolved: dict[Variable, Variable]) -> dict[Variable, Variable]:
    """C(x) goes by the name x, unless x is in the model as a number too."""
    numbers: dict[str, Value] = {}
    for variable in resolved.values():
        for value in variable.inputs if variable.kind != "factor" else ():
            if numbers.setdefault(value.name, value) != value:
                raise refusal(value.name, "it is both a column and an expression. Rename it.")
    apart: dict[Variable, Variable] = {}
    by_name: dict[str, Variable] = {}
    for written, variable in resolved.items():
        if variable.kind == "factor" and variable.name in numbers:
            variable = replace(variable, name=f"C({variable.name})")
        # C(g) and g are one variable, if g is a factor anyway.
        first = apart[written] = by_name.setdefault(variable.name, variable)
        if variable.value != first.value or variable.baseline not in (None, first.baseline):
            raise refusal(variable.name, "it is written in two ways. Write it alike in all terms.")
    return apart


def _check_terms(formula: Formula, terms: Sequence[Sequence[Variable]], target: str | None) -> None:
    for term in terms:
        for variable in term:
            if variable.kind == "offset" and len(term) > 1:
                raise refusal(variable.name, "an offset cannot be part of an interaction.")
            is_response = formula.response is not None and variable.value == formula.response
            if is_response or variable.value == Value(target or ""):
                raise refusal(variable.name, "the target cannot be a feature too.")
