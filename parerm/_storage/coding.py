"""The schema as JSON: columns, levels, classes, and a formula's terms.

A formula is stored with its terms expanded and coded, so that what a file means does not depend
on the version of formulaic.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, get_args

from parerm._columns import Kind
from parerm._data.formula_plan import FormulaPlan
from parerm._data.formula_schema import MOST_COLUMNS, FormulaSchema
from parerm._data.schema import Factor, Schema
from parerm._formula.algebra import MOST_ORDER, Block
from parerm._formula.tokens import tokenize
from parerm._formula.variables import Variable, VariableKind, parse_value, parse_variable
from parerm._storage.node import Node
from parerm._storage.values import read_value, write_value


def write_schema(schema: Schema) -> dict[str, Any]:
    features: Any = list(schema.features)
    if schema.features == _numbered(len(features)):
        features = len(features)
    return {
        "features": features,
        "has_names": schema.has_names,
        "factors": {
            name: {"levels": list(factor.levels), "baseline": factor.baseline}
            for name, factor in schema.factors.items()
        },
        "classes": write_value(schema.classes, "the classes"),
        "formula": _write_formula(schema) if isinstance(schema, FormulaSchema) else None,
    }


def read_schema(node: Node) -> Schema:
    parts = node.fields("features", "has_names", "factors", "classes", "formula")
    if isinstance(parts["features"].value, list):
        features = parts["features"].names()
    else:
        parts["features"].require(parts["features"].count() <= MOST_COLUMNS, "a smaller count")
        features = _numbered(parts["features"].count())
    factors = {name: _read_factor(part) for name, part in parts["factors"].entries().items()}
    schema = Schema(features, factors, parts["has_names"].flag(), _read_classes(parts["classes"]))
    if not parts["formula"].is_null:
        return _read_formula(parts["formula"], schema)
    # A design pairs factors with columns by position, and a tool may have sorted the keys.
    ordered = {name: factors[name] for name in features if name in factors}
    parts["factors"].require(len(ordered) == len(factors), "among the features")
    return replace(schema, factors=ordered)


def _numbered(count: int) -> tuple[str, ...]:
    return tuple([f"x{j}" for j in range(count)])


def _read_factor(node: Node) -> Factor:
    parts = node.fields("levels", "baseline")
    levels = parts["levels"].names()
    parts["levels"].require(levels, "a list of at least one level")
    return Factor(levels, parts["baseline"].one_of([*levels, None]))


def _read_classes(node: Node) -> tuple[Any, ...] | None:
    if node.is_null:
        return None
    classes = tuple(read_value(item) for item in node.items())
    are_labels = all(isinstance(label, Hashable) and label is not None for label in classes)
    node.require(are_labels and len(set(classes)) == len(classes) > 1, "two or more labels")
    return classes


def _write_formula(schema: FormulaSchema) -> dict[str, Any]:
    plan = schema.plan
    return {
        "text": plan.text,
        "response": None if plan.response is None else plan.response.name,
        "columns": dict(plan.kinds),
        "variables": [
            {
                "name": name,
                "text": variable.text,
                "column": variable.value.name if variable.text is None else None,
                "kind": variable.kind,
                "constants": list(schema.constants.get(name, ())),
            }
            for name, variable in plan.variables.items()
        ],
        "terms": [
            {"variables": list(term), "blocks": [[list(part) for part in b] for b in blocks]}
            for term, blocks in zip(plan.terms, schema.blocks, strict=True)
        ],
    }


def _read_formula(node: Node, plain: Schema) -> FormulaSchema:
    parts = node.fields("text", "response", "columns", "variables", "terms")
    kinds = {name: kind.one_of(get_args(Kind)) for name, kind in parts["columns"].entries().items()}
    read = [_read_variable(item) for item in parts["variables"].items()]
    variables = {variable.name: variable for variable, _ in read}
    parts["variables"].require(len(variables) == len(read), "free of repeats")
    terms = [item.fields("variables", "blocks") for item in parts["terms"].items()]
    response = None
    if not parts["response"].is_null:
        try:
            response = parse_value(tokenize(parts["response"].text()), "in the target")
        except ValueError as error:
            raise parts["response"].error(f"a valid expression ({error})") from None
    names = tuple(term["variables"].names() for term in terms)
    plan = FormulaPlan(parts["text"].text(), response, variables, names, kinds)
    parts["columns"].require(set(plan.columns) <= set(kinds), "a kind for each column used")
    node.require(plan.features == plain.features, "a formula of the listed features")
    node.require(set(plan.inputs("factor")) == set(plain.factors), "of the listed factors")
    blocks = tuple(
        tuple(_read_block(block, variables, plain.factors) for block in term["blocks"].items())
        for term in terms
    )
    return FormulaSchema(
        **{**vars(plain), "factors": {name: plain.factors[name] for name in plan.inputs("factor")}},
        plan=plan,
        blocks=blocks,
        constants={variable.name: constants for variable, constants in read if constants},
    )


def _read_variable(node: Node) -> tuple[Variable, tuple[float, ...]]:
    parts = node.fields("name", "text", "column", "kind", "constants")
    node.require(parts["text"].is_null != parts["column"].is_null, "a text or a column")
    constants = tuple(item.finite() for item in parts["constants"].items())
    if parts["text"].is_null:
        variable = Variable.of_column(parts["column"].text())
    else:
        try:
            variable = parse_variable(parts["text"].text())
            if variable.basis is not None and variable.basis.needs_range and len(constants) == 2:
                variable.basis.bounds(*constants)
        except ValueError as error:
            raise parts["text"].error(f"a valid variable ({error})") from None
    allowed = ("number", "boolean") if variable.scalings else get_args(VariableKind)
    kind = parts["kind"].one_of([variable.kind] if variable.kind else allowed)
    n_constants = 2 * len(variable.measured)
    parts["constants"].require(len(constants) == n_constants, f"{n_constants} numbers")
    if variable.scalings:
        parts["constants"].require(min(constants[1::2]) > 0, "shifts and positive divisors")
    return replace(variable, name=parts["name"].text(), kind=kind), constants


def _read_block(
    node: Node, variables: Mapping[str, Variable], factors: Mapping[str, Factor]
) -> Block:
    block = []
    for item in node.items():
        item.require(len(item.items()) == 2, "a variable's name and a truth value")
        name, is_reduced = item.items()[0].text(), item.items()[1].flag()
        item.require(name in variables and variables[name].kind != "offset", "a listed variable")
        has_baseline = name not in factors or factors[name].baseline is not None
        can_reduce = variables[name].spans_intercept and has_baseline
        item.require(can_reduce or not is_reduced, "coded in full")
        block.append((name, is_reduced))
    node.require(0 < len(block) <= MOST_ORDER, f"1 to {MOST_ORDER} variables")
    return tuple(block)
