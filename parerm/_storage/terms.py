"""The schema to the file's records, and back: columns, levels, classes, and a formula's terms.

A formula is stored with its terms expanded and coded, so that what a file means does not depend
on the version of formulaic.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from parerm._data.formula_schema import FormulaSchema
from parerm._data.inputs import numbered
from parerm._data.schema import Factor, Schema
from parerm._formula.tokens import tokenize
from parerm._formula.variables import FormulaPlan, Variable, parse_value, parse_variable
from parerm._storage import records
from parerm._storage.records import DamageError, require
from parerm._storage.values import optional, read_value, write_value
from parerm._text import listed


def write_schema(schema: Schema) -> records.Coding:
    count = len(schema.features)
    return records.Coding(
        features=count if schema.features == numbered(count) else schema.features,
        has_names=schema.has_names,
        factors={name: records.Factor(f.levels, f.baseline) for name, f in schema.factors.items()},
        classes=write_value(schema.classes, "the classes"),
        formula=_write_formula(schema) if isinstance(schema, FormulaSchema) else None,
    )


def read_schema(record: records.Coding) -> Schema:
    if isinstance(features := record.features, int):
        features = numbered(features)
    else:
        _require_distinct(features, "coding.features")
    factors = {name: Factor(f.levels, f.baseline) for name, f in record.factors.items()}
    for name, factor in factors.items():
        _require_distinct(factor.levels, f"coding.factors.{name}.levels")
        is_level = factor.baseline in (*factor.levels, None)
        require(is_level, f"coding.factors.{name}.baseline", "one of the levels")
    labels = read_value(record.classes, "coding.classes")
    classes = optional(tuple, labels)
    are_labels = all(isinstance(label, Hashable) and label is not None for label in classes or ())
    require(are_labels, "coding.classes", "labels")
    _require_distinct(classes or (), "coding.classes")
    schema = Schema(features, factors, record.has_names, classes)
    if record.formula is not None:
        return _read_formula(record.formula, schema)
    # A design pairs factors with columns by position, and a tool may have sorted the keys.
    ordered = {name: factors[name] for name in features if name in factors} if factors else {}
    require(len(ordered) == len(factors), "coding.factors", "among the features")
    return replace(schema, factors=ordered)


def _require_distinct(items: Sequence[Hashable], place: str) -> None:
    require(len(set(items)) == len(items), place, "free of repeats")


def _write_formula(schema: FormulaSchema) -> records.Formula:
    plan = schema.plan
    return records.Formula(
        text=plan.text,
        response=None if plan.response is None else plan.response.name,
        columns=dict(plan.kinds),
        variables=[
            records.Variable(
                name=name,
                text=variable.text,
                column=variable.value.name if variable.text is None else None,
                kind=variable.kind or "number",
                constants=schema.constants.get(name, ()),
            )
            for name, variable in plan.variables.items()
        ],
        terms=[records.Term(*pair) for pair in zip(plan.terms, schema.blocks, strict=True)],
    )


def _read_formula(record: records.Formula, plain: Schema) -> FormulaSchema:
    place, factors, text = "coding.formula", plain.factors, record.response
    _require_distinct([variable.name for variable in record.variables], f"{place}.variables")
    variables = {
        v.name: _read_variable(v, f"{place}.variables[{k}]") for k, v in enumerate(record.variables)
    }
    try:
        response = None if text is None else parse_value(tokenize(text), "in the target")
    except ValueError as error:
        raise DamageError(f"{place}.response must be a valid expression ({error})") from None
    terms = tuple(term.variables for term in record.terms)
    plan = FormulaPlan(record.text, response, variables, terms, record.columns)
    require(set(plan.columns) <= set(record.columns), f"{place}.columns", "a kind for each column")
    require(plan.features == plain.features, place, "a formula of the listed features")
    require(set(plan.inputs("factor")) == set(factors), place, "a formula of the listed factors")
    for k, term in enumerate(record.terms):
        _require_distinct(term.variables, f"{place}.terms[{k}].variables")
        for name, is_reduced in (part for block in term.blocks for part in block):
            where = f"{place}.terms[{k}].blocks: {name}"
            require(name in variables and variables[name].kind != "offset", where, "a variable")
            has_baseline = name not in factors or factors[name].baseline is not None
            can_reduce = variables[name].spans_intercept and has_baseline
            require(can_reduce or not is_reduced, where, "coded in full")
    return FormulaSchema(
        **{**vars(plain), "factors": {name: factors[name] for name in plan.inputs("factor")}},
        plan=plan,
        blocks=tuple(term.blocks for term in record.terms),
        constants={v.name: v.constants for v in record.variables if v.constants},
    )


def _read_variable(record: records.Variable, place: str) -> Variable:
    text, column, constants = record.text, record.column, record.constants
    require((text is None) != (column is None), place, "a text or a column")
    try:
        variable = Variable.of_column(column or "") if text is None else parse_variable(text)
        basis = variable.basis
        n_constants = 2 * len(variable.measured) + (basis.n_quantiles if basis else 0)
        if basis is not None and basis.needs_range and len(constants) == n_constants:
            basis.placed(constants).bounds(*constants[:2])
    except ValueError as error:
        raise DamageError(f"{place}.text must be a valid variable ({error})") from None
    kinds = [variable.kind] if variable.kind else ["number", "boolean"] if variable.scalings else []
    require(not kinds or record.kind in kinds, f"{place}.kind", f"one of {listed(kinds)}")
    require(len(constants) == n_constants, f"{place}.constants", f"{n_constants} numbers")
    if variable.scalings:
        require(min(constants[1::2]) > 0, f"{place}.constants", "shifts and positive divisors")
    return replace(variable, name=record.name, kind=record.kind)
