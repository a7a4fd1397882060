"""The schema to the file's records, and back: columns, levels, classes, and a formula's terms.

A formula is stored with its terms expanded and coded, so that what a file means does not depend
on the version of formulaic.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from parerm._data.crosses import Cross
from parerm._data.formula_schema import MOST_TERMS, FormulaSchema
from parerm._data.inputs import numbered
from parerm._data.schema import Buckets, Factor, Filling, Schema
from parerm._formula.tokens import tokenize
from parerm._formula.variables import FormulaPlan, Variable, parse_value, parse_variable
from parerm._storage import records
from parerm._storage.records import DamageError, require
from parerm._storage.values import optional, read_value, write_value
from parerm._text import listed


def write_schema(schema: Schema) -> records.Coding:
    count, filling = len(schema.features), schema.filling
    return records.Coding(
        features=count if schema.features == numbered(count) else schema.features,
        has_names=schema.has_names,
        factors={name: _write_factor(factor) for name, factor in schema.factors.items()},
        classes=write_value(schema.classes, "the classes"),
        formula=_write_formula(schema) if isinstance(schema, FormulaSchema) else None,
        filling=records.Filling(dict(filling.means), filling.indicators) if filling else None,
        is_ordered=schema.is_ordered,
    )


def _write_factor(factor: Factor) -> records.Factor:
    levels = len(factor.levels) if factor.is_hashed else tuple(factor.levels)
    return records.Factor(levels, factor.baseline, factor.is_pooled)


def _read_factor(record: records.Factor, place: str) -> Factor:
    if isinstance(record.levels, int):
        require(record.baseline in ("0", None), f"{place}.baseline", '"0" or null')
        return Factor(Buckets(record.levels), record.baseline)
    _require_distinct(record.levels, f"{place}.levels")
    require(record.baseline in (*record.levels, None), f"{place}.baseline", "one of the levels")
    return Factor(record.levels, record.baseline, record.is_pooled)


def read_schema(record: records.Coding) -> Schema:
    schema = _read_terms(record)
    hashes = schema.plan.hashes if isinstance(schema, FormulaSchema) else {}
    sizes = {
        name: f.levels.size for name, f in schema.factors.items() if isinstance(f.levels, Buckets)
    }
    require(sizes == hashes, "coding.factors", "lists of levels, and their number for a hash")
    require(
        sum(sizes.values()) <= MOST_TERMS, "coding.factors", f"of {MOST_TERMS:,} levels at most"
    )
    if (stored := record.filling) is None:
        return schema
    _require_distinct(stored.indicators, "coding.filling.indicators")
    is_whole = set(stored.indicators) <= stored.means.keys() == set(schema.number_names)
    require(is_whole, "coding.filling", "of the model's numbers")
    return replace(schema, filling=Filling(stored.means, stored.indicators))


def _read_terms(record: records.Coding) -> Schema:
    if isinstance(features := record.features, int):
        features = numbered(features)
    else:
        _require_distinct(features, "coding.features")
    factors = {n: _read_factor(f, f"coding.factors.{n}") for n, f in record.factors.items()}
    labels = read_value(record.classes, "coding.classes")
    classes = optional(tuple, labels)
    are_labels = all(isinstance(label, Hashable) and label is not None for label in classes or ())
    require(are_labels, "coding.classes", "labels")
    _require_distinct(classes or (), "coding.classes")
    require(bool(classes) or not record.is_ordered, "coding.classes", "labels")
    schema = Schema(features, factors, record.has_names, classes, is_ordered=record.is_ordered)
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
        terms=[
            records.Term(term, blocks, optional(_write_cross, schema.crosses.get(term)))
            for term, blocks in zip(plan.terms, schema.blocks, strict=True)
        ],
    )


def _write_cross(cross: Cross) -> records.Cross:
    return records.Cross(cross.packed, cross.has_rare)


def _read_cross(term: records.Term, plan: FormulaPlan, plain: Schema) -> Cross:
    assert term.cross is not None
    place = f"coding.formula.terms: the cross of {listed(term.variables)}"
    require(set(term.variables) <= set(plan.variables), place, "of variables")
    names = plan.factors_in(term.variables)
    is_full = all((name, False) in block for name in names for block in term.blocks)
    require(len(names) > 1 and is_full, place, "of factors that are coded in full")
    require(not len(term.cross.cells) % (4 * len(names)), place, "a level of each for each cell")
    cross = Cross(names, term.cross.cells, term.cross.has_rare)
    cells, sizes = cross.cells, [len(plain.factors[name].levels) for name in names]
    require(((cells >= 0) & (cells < sizes)).all(), place, "of the factors' levels")
    rises = np.sign(np.diff(cells, axis=0)) @ 2 ** np.arange(len(names)) > 0
    require(rises.all(), place, "in order, and free of repeats")
    return cross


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
        crosses={t.variables: _read_cross(t, plan, plain) for t in record.terms if t.cross},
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
