"""A model's predictions as one query."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np

from parerm._absorb.effects import FactorEffects
from parerm._columns import MISSING, RARE, Kind, level_names, names_in_arrow
from parerm._compatibility import refuse_conflicts
from parerm._data.coding import NOT_FITTED_WITH_INDICATORS
from parerm._data.formula_schema import FormulaSchema
from parerm._export.dialects import Dialect, Unwritable, balanced, number
from parerm._export.translation import Translator
from parerm._export.weights import ESCAPE, Column, absorbed_levels, columns_of
from parerm._formula.variables import Value, Variable
from parerm._postfit.prediction import Predictor
from parerm._text import listed, quoted
from parerm._typing import Array
from parerm.losses._family import family_of

_MOST_CASES = 12
# SQLite allows 64 tables. Further factors are written as cases, however long.
_MOST_JOINS = 60
_MOST_COLUMNS = 30_000
_PLUS = "\n    + "


def to_sql(
    predictor: Predictor, table: object, dialect: str, name: str, weights: object | None
) -> str:
    fitted = predictor.fitted
    refuse_conflicts(
        {"multinomial": fitted.n_outputs > 1, "ordinal": fitted.schema.is_ordered, "sql": True}
    )
    if not family_of(fitted.loss).is_built_in:
        raise ValueError(
            f"There is no query for the loss {type(fitted.loss).__name__}, whose mean is your own "
            "Python code. weights_table() has the coefficients."
        )
    family = family_of(fitted.loss)
    if fitted.schema.classes and not (family.name == "binomial" or family.gives_margin):
        raise ValueError(
            f"There is no query for the loss {type(fitted.loss).__name__}, which gives no "
            "probability of a positive class. weights_table() has the coefficients."
        )
    if fitted.has_offset and not fitted.named.keys() & {"offset", "exposure"}:
        raise ValueError(
            "There is no query for an offset or exposure that was given as values. Fit with the "
            "name of its column."
        )
    if predictor.keeps_missing and fitted.schema.filling is None:
        raise ValueError(NOT_FITTED_WITH_INDICATORS)
    if not isinstance(name, str):
        raise TypeError(f"name must be the prediction's name as text, not {name!r}.")
    stored = None if weights is None else _parts_of(weights, "weights")
    return _Query(predictor, Dialect(dialect), _parts_of(table, "table"), stored).text(name)


def _parts_of(table: object, role: str) -> list[str]:
    if isinstance(table, str):
        return table.split(".") if re.fullmatch(r"[\w$-]+(\.[\w$-]+)*", table) else [table]
    if isinstance(table, list | tuple) and table and all(isinstance(p, str) for p in table):
        return list(table)
    raise TypeError(f'{role} must be a name, such as "logs" or "ads.logs", not {table!r}.')


class _Query:
    """Collects the tables to join, and the conditions under which a row has no prediction."""

    def __init__(
        self, predictor: Predictor, sql: Dialect, table: list[str], stored: list[str] | None
    ) -> None:
        self._predictor, self._fitted, self._sql = predictor, predictor.fitted, sql
        self._schema, self._table, self._stored = self._fitted.schema, table, stored
        self._formula = self._schema if isinstance(self._schema, FormulaSchema) else None
        self._read: dict[str, None] = {}
        kinds: dict[str, Kind] = dict.fromkeys(self._fitted.binary, "boolean")
        kinds = dict(self._formula.plan.kinds) if self._formula else kinds
        self._translator = Translator(sql, self._column, kinds)
        self._prefix = "weights_"
        while any(own[-1].lower().startswith(self._prefix) for own in (table, stored) if own):
            self._prefix += "_"
        self._joins: list[tuple[str, str]] = []
        self._unknown: dict[str, None] = {}
        self._listed: dict[str, str] = {}
        self._raw_name, self._input = cache(self._raw_name), cache(self._input)  # type: ignore[method-assign]

    def text(self, name: str) -> str:
        sql, eta = self._sql, self._linear_predictor()
        self._refuse_alike(name)
        tables = ",\n".join(
            f"{self._prefix}{k} AS (\n  {rows}\n)" for k, (rows, _) in enumerate(self._joins)
        )
        source = f"FROM {self._qualified(self._table)} AS t" + "".join(
            f"\nLEFT JOIN {self._prefix}{k} AS w{k} ON w{k}.level = {key}"
            for k, (_, key) in enumerate(self._joins)
        )
        head, result = f"WITH {tables}\n" if tables else "", sql.identifier(name)
        link, alias = family_of(self._fitted.loss).link_name, sql.identifier("linear predictor")
        with self._about(f"the {link} link"):
            # A link names the linear predictor several times, so it gets a name where it can.
            if sql.name == "duckdb" and link != "identity":
                return (
                    f"{head}SELECT * EXCLUDE ({alias}), {self._translator.mean(link, alias)} AS "
                    f"{result}\nFROM (\nSELECT t.*,\n  {eta} AS {alias}\n{source}\n) AS scored"
                )
            if sql.name in ("sqlite", "postgres") and link != "identity":
                mean = self._translator.mean(link, "s.eta")
                mean = f"(SELECT {mean} FROM (SELECT\n  {eta} AS eta LIMIT 1) AS s)"
            else:
                mean = self._translator.mean(link, eta)
        return f"{head}SELECT t.*,\n  {mean} AS {result}\n{source}"

    def _qualified(self, parts: Sequence[str]) -> str:
        return ".".join(map(self._sql.identifier, parts))

    def _column(self, name: str) -> str:
        self._read[name] = None
        return f"t.{self._sql.identifier(name)}"

    def _refuse_alike(self, result: str) -> None:
        seen = {self._sql.folded(result): None} | {self._sql.folded("linear predictor"): None}
        first: dict[str, str] = {}
        for name in self._read:
            if (folded := self._sql.folded(name)) in seen:
                raise ValueError(
                    f"The model reads a column {quoted(name)}, and the query makes one of that "
                    "name. Rename it, or give the prediction another name= (--name)."
                )
            if first.setdefault(folded, name) != name:
                raise ValueError(
                    f"{self._sql.name} cannot tell the columns {listed([first[folded], name])} "
                    "apart. Rename one, and fit again."
                )

    @contextmanager
    def _about(self, part: str) -> Iterator[None]:
        try:
            yield
        except Unwritable as lack:
            raise ValueError(
                f"{part} cannot be written in {self._sql.name}, which lacks {lack}. Use another "
                "dialect (--dialect), or a model without it."
            ) from None

    def _linear_predictor(self) -> str:
        fitted, schema, probes = self._fitted, self._schema, self._predictor._alias_probes
        coef = fitted.estimates.coef
        if len(schema.features) > _MOST_COLUMNS:
            raise ValueError(
                f"A query can read {_MOST_COLUMNS:,} columns, and the model has "
                f"{len(schema.features):,}. Join weights_table() to a long table of the values."
            )
        columns = columns_of(
            schema, (coef != 0) | (False if probes is None else probes.any(axis=1))
        )
        # A factor's own list comes first, since interactions refer to it.
        columns.sort(key=lambda column: len(column.factors) > 1)
        addends, has_effects = self._addends(columns, coef, self._stored is not None), []
        for factor in fitted.effects.factors if fitted.effects else ():
            with self._about(f"The absorbed factor {quoted(factor.name)}"):
                effect, has_effect = self._effect(factor, factor.values, self._stored is not None)
            addends.append(effect)
            has_effects.append(has_effect)
        for probe in () if probes is None else probes.T[: 1 if fitted.effects else None]:
            changes = self._addends(columns, probe, False)
            for factor in fitted.effects.factors if fitted.effects else ():
                if factor.probe is not None:
                    changes.append(f"COALESCE({self._effect(factor, factor.probe, False)[1]}, 0e0)")
            is_moved = f"ABS({balanced(' + ', changes)}) > 1e0"
            known = [f"{own} IS NOT NULL" for own in has_effects if self._predictor.allow_unseen]
            self._unknown[balanced(" AND ", [is_moved, *known])] = None
        eta = balanced(_PLUS, addends + self._offsets())
        if not self._predictor.keeps_missing and self._formula:
            self._require_operands()
        if not self._unknown:
            return eta
        unknown = balanced("\n    OR ", list(self._unknown))
        return f"CASE WHEN {unknown}\n  THEN NULL ELSE {eta} END"

    def _addends(self, columns: Sequence[Column], coef: Array, is_stored: bool) -> list[str]:
        addends, schema = [number(coef[0])], self._schema
        for column in columns:
            with self._about(f"The term {quoted(column.name)}"):
                weight = self._weight(column, coef, is_stored)
                numbers = [self._number(*own) for own in column.numbers]
            if weight is not None:
                addends.append(" * ".join([weight, *numbers]))
        for term, name in enumerate(schema.indicators, schema.n_terms - len(schema.indicators)):
            if self._predictor.keeps_missing:
                is_missing = f"{self._input(name)} IS NULL"
                addends.append(f"CASE WHEN {is_missing} THEN {number(coef[term])} ELSE 0e0 END")
        return addends

    def _weight(self, column: Column, coef: Array, is_stored: bool) -> str | None:
        weights = column.weights(coef)
        if column.levels is None:
            return number(weights[0])
        names = [self._level(name, column.is_grid) for name in column.factors]
        found = self._lookup(column.name, self._joint(names), column.levels, weights, is_stored)
        (name, *others), factor = column.factors, self._schema.factors[column.factors[0]]
        if not (others or factor.is_hashed) and name not in self._listed:
            self._listed[name] = found
            if not (self._predictor.allow_unseen or factor.takes_unseen):
                self._unknown[f"({found} IS NULL AND {names[0]} <> {self._sql.text(MISSING)})"] = (
                    None
                )
        if (column.terms < 0).all():
            return None
        return f"COALESCE({found}, {number(coef[column.rare] if column.rare >= 0 else 0.0)})"

    def _effect(self, factor: FactorEffects, values: Array, is_stored: bool) -> tuple[str, str]:
        """What it adds, and the value that is listed for the row."""
        names = [
            self._filled(self._translator.name(self._translator.of(Value(name)), _names(labels)))
            for name, labels in zip(factor.spec, factor.levels.columns, strict=True)
        ]
        key, levels = self._joint(names), absorbed_levels(factor)
        found = self._lookup(factor.name, key, levels, values, is_stored)
        if self._predictor.allow_unseen:
            return f"COALESCE({found}, 0e0)", found
        if not self._predictor.keeps_missing:
            return found, found
        tests = [f"{self._sql.text(MISSING)} IN ({', '.join(names)})"]
        dropped = [
            own
            for own, value in zip(levels, values, strict=True)
            if np.isnan(value) and MISSING in own
        ]
        tests += [f"{key} NOT IN ({', '.join(map(self._sql.text, dropped))})"] * bool(dropped)
        return f"COALESCE({found}, CASE WHEN {' AND '.join(tests)} THEN 0e0 END)", found

    def _lookup(
        self, name: str, key: str, levels: Sequence[str], weights: Array, is_stored: bool
    ) -> str:
        """The weight of the row's level, or NULL."""
        sql = self._sql
        levels = names_in_arrow(levels).to_pylist()
        if len(set(levels)) < len(levels):
            raise ValueError(
                f"{quoted(name)} has one label under several spellings, as an early release kept "
                "them, and a query cannot tell those apart. Fit the model again."
            )
        if is_stored and len(self._joins) < _MOST_JOINS:
            assert self._stored is not None
            # The stored table has each level under one spelling.
            others = [
                (spelling, weight)
                for level, weight in zip(levels, weights.tolist(), strict=True)
                for spelling in self._translator.spellings(level)[1:]
                if weight == weight
            ]
            rows = sql.stored_rows(self._qualified(self._stored), name)
            if others:
                rows += f"\n  UNION ALL {sql.rows(*zip(*others, strict=True))}"
        else:
            pairs = [
                (spelling, weight)
                for level, weight in zip(levels, weights.tolist(), strict=True)
                if weight == weight
                for spelling in self._translator.spellings(level)
            ]
            if not pairs:
                return sql.fill("CAST(NULL AS DOUBLE)")
            if len(pairs) <= _MOST_CASES or len(self._joins) >= _MOST_JOINS:
                cases = (
                    f" WHEN {sql.text(level)} THEN {number(weight)}" for level, weight in pairs
                )
                # In SQLite this drops a column's own collation, which may ignore case.
                key = f"{key} COLLATE BINARY" if sql.name == "sqlite" else key
                return f"CASE {key}{''.join(cases)} END"
            rows = sql.rows(*zip(*pairs, strict=True))
        self._joins.append((rows, key))
        return f"w{len(self._joins) - 1}.weight"

    def _joint(self, names: Sequence[str]) -> str:
        if len(names) == 1:
            return names[0]
        escape, doubled, colon = map(self._sql.text, (ESCAPE, 2 * ESCAPE, f"{ESCAPE}:"))
        escaped = (f"REPLACE(REPLACE({name}, {escape}, {doubled}), ':', {colon})" for name in names)
        return "(" + " || ':' || ".join(escaped) + ")"

    def _variable(self, name: str) -> Variable:
        return self._formula.plan.variables[name] if self._formula else Variable.of_column(name)

    def _raw_name(self, name: str) -> str:
        value, factor = self._variable(name).value, self._schema.factors[name]
        if value.expression is not None and factor.is_hashed:
            bucket = self._translator.bucket(value.expression._tree, value.expression.columns)
            return self._sql.fill("CAST({0} AS TEXT)", bucket)
        levels = names_in_arrow(factor.levels).to_pylist()
        return self._filled(self._translator.name(self._translator.of(value), levels))

    def _filled(self, name: str) -> str:
        if self._predictor.keeps_missing:
            return f"COALESCE({name}, {self._sql.text(MISSING)})"
        self._unknown[f"{name} IS NULL"] = None
        return name

    def _level(self, name: str, pools: bool) -> str:
        own = self._raw_name(name)
        if not pools or self._schema.factors[name].rare < 0:
            return own
        return f"CASE WHEN {self._listed[name]} IS NULL THEN {self._sql.text(RARE)} ELSE {own} END"

    def _input(self, name: str) -> str:
        """A column of a batch's numbers."""
        inputs = self._formula.plan.inputs("number", "boolean") if self._formula else {}
        return self._translator.number(self._translator.of(inputs.get(name, Value(name))))

    def _complete(self, name: str) -> str:
        if not self._predictor.keeps_missing or self._schema.filling is None:
            return self._input(name)
        return f"COALESCE({self._input(name)}, {number(self._schema.filling.means[name])})"

    def _number(self, name: str, column: int) -> str:
        variable = self._variable(name)
        constants = self._formula.constants.get(name, ()) if self._formula else ()
        if variable.scalings:
            operands = {value.name: self._complete(value.name) for value in variable.inputs}
            for k, scaling in enumerate(variable.scalings):
                shift, divisor = map(number, constants[2 * k : 2 * k + 2])
                centred = f"({self._complete(scaling.argument.name)} - {shift})"
                operands[scaling.stand_in] = f"({centred} / {divisor})"
            inner = replace(self._translator, stand_ins=operands)
            x, constants = inner.number(inner.of(variable.value)), ()
        else:
            x = self._complete(variable.value.name)
        if variable.basis is not None:
            return self._translator.basis(variable.basis, x, constants, column)
        return f"(1e0 - {x})" if variable.kind == "boolean" and not column else x

    def _offsets(self) -> list[str]:
        translator, offsets = self._translator, []
        for name, value in self._formula.plan.inputs("offset").items() if self._formula else ():
            with self._about(f"The offset {quoted(name)}"):
                offsets.append(translator.number(translator.of(value)))
                self._require(value)
        for role, template in (("offset", "{0}"), ("exposure", "LN({0})")):
            if (name := self._fitted.named.get(role, "")) != "":
                offsets.append(
                    self._sql.fill(template, translator.number(translator.of(Value(name))))
                )
        return offsets

    def _require_operands(self) -> None:
        assert self._formula is not None
        for variable in self._formula.plan.variables.values():
            for value in variable.inputs:
                self._require(value)

    def _require(self, value: Value) -> None:
        """A condition or a hash may have a value where one of its columns has none."""
        if value.expression is None:
            return
        for name in value.expression.columns:
            column = self._translator.of(Value(name))
            if column.kind == "number":
                is_operand = name in value.expression.operands
                own = (
                    self._translator.number(column)
                    if is_operand
                    else self._translator.name(column, ["0"])
                )
            self._unknown[f"{own if column.kind == 'number' else column.text} IS NULL"] = None


def _names(labels: Array) -> list[str]:
    return ["0"] if labels.dtype == np.int64 else list(level_names(labels))
