"""Match a formula to a table's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from parerm._columns import Kind, empty_frame, kind_of
from parerm._data.formula_plan import FormulaPlan, columns_of
from parerm._data.inputs import Input
from parerm._data.source import refuse_unsuitable
from parerm._formula.algebra import Formula
from parerm._formula.tokens import refusal
from parerm._formula.variables import Value, Variable, VariableKind
from parerm._text import quoted, unknown_column


def target_argument(formula: Formula | None, y: Any, default: str | None = None) -> Any:
    """The ``y`` of a fit: as given, or the column on the formula's left, or None if it has more."""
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
