"""What differs between databases.

Templates are written in DuckDB's SQL, and sqlglot translates them. Users' text is quoted by sqlglot
too, and goes into a template afterwards, so it never meets a parser.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from itertools import count
from typing import Any

from parerm._checks import choice
from parerm._text import quoted

# Those whose joins tell case apart and give NULL where nothing matches, as the query needs.
DIALECTS = ("duckdb", "sqlite", "postgres", "bigquery", "snowflake", "spark", "databricks", "trino")
_ALIKE = {"databricks": "spark"}
_PLAIN = re.compile(r"[\w .:/()+-]*", re.ASCII)
_SLOT = re.compile(r"__(\d+)__")
# Some templates name an argument twice, so nesting them doubles the text each time.
_LONGEST_EXPRESSION = 200_000_000

# DuckDB splits a text fifty times faster than it parses as many rows of VALUES.
_MOST_DUCKDB_VALUES = 1_000

_HAS_OFFSET = "regexp_matches({0}, ':[0-9][0-9].*(Z|[+-][0-9][0-9](:?[0-9][0-9])?)$')"
_IS_TIME = "regexp_matches({0}, '^[0-9]{{4}}-[0-9-]{{5}}[T ][0-9][0-9]:[0-9][0-9]')"
_SQLITE_PARTS = dict(year="Y", month="m", day="d", dayofyear="j", hour="H", minute="M", second="S")  # noqa: C408

# By name, the text for each dialect that has its own way. One with "*" is translated for the rest.
_TEMPLATES: dict[str, dict[str, str]] = {
    "number": {
        "duckdb": "NULLIF(CAST({0} AS DOUBLE), 'NaN')",
        # A plain cast would make 0 of an empty cell or of a word.
        "sqlite": "CASE WHEN CAST({0} AS NUMERIC) = {0} THEN CAST({0} AS REAL) END",
        "postgres": "NULLIF(CAST({0} AS DOUBLE PRECISION), 'NaN')",
        "spark": "NANVL(CAST({0} AS DOUBLE), NULL)",
        "*": "CAST({0} AS DOUBLE)",
    },
    "boolean as number": {
        "duckdb": "NULLIF(CAST({0} AS DOUBLE), 'NaN')",
        "sqlite": "CASE WHEN CAST({0} AS NUMERIC) = {0} THEN CAST({0} AS REAL) END",
        "*": "CAST(CAST({0} AS INT) AS DOUBLE)",
    },
    # float32's 0.1 is compared as 0.1.
    "number as written": {"duckdb": "NULLIF(CAST(CAST({0} AS VARCHAR) AS DOUBLE), 'NaN')"},
    "name of text": {
        "duckdb": "nfc_normalize(CAST({0} AS VARCHAR))",
        "postgres": "NORMALIZE(CAST({0} AS TEXT), NFC)",
        "bigquery": "NORMALIZE(CAST({0} AS STRING), NFC)",
        "trino": "NORMALIZE(CAST({0} AS VARCHAR), NFC)",
        "*": "CAST({0} AS TEXT)",
    },
    "name of number": {
        "duckdb": "CASE WHEN NOT regexp_matches(typeof({0}), '^(DOUBLE|FLOAT|DECIMAL)') THEN {1} "
        "WHEN TRY_CAST({0} AS DOUBLE) % 1 = 0 THEN CAST(TRY_CAST({0} AS HUGEINT) AS VARCHAR) "
        "ELSE NULLIF(CAST(TRY_CAST(CAST({0} AS VARCHAR) AS DOUBLE) AS VARCHAR), 'nan') END",
        "sqlite": "CAST(CASE WHEN typeof({0}) = 'real' AND {0} = CAST({0} AS INTEGER) "
        "THEN CAST({0} AS INTEGER) ELSE {0} END AS TEXT)",
        "postgres": "REGEXP_REPLACE(NULLIF(CAST({0} AS TEXT), 'NaN'), '[.]0+$', '')",
        "trino": "REGEXP_REPLACE(CAST({0} AS VARCHAR), '[.]0+$', '')",
        **dict.fromkeys(
            ("bigquery", "snowflake", "spark"), "REGEXP_REPLACE(CAST({0} AS STRING), '[.]0+$', '')"
        ),
    },
    "name of time": {
        "duckdb": "COALESCE(replace(CAST({1} AS VARCHAR), ' 00:00:00', "
        "CASE WHEN microsecond({1}) = 0 THEN '' ELSE ' 00:00:00' END), {0})",
        "sqlite": "COALESCE(CASE WHEN strftime('%H%M%f', {1}) = '000000.000' THEN date({1}) "
        "ELSE rtrim(rtrim(strftime('%Y-%m-%d %H:%M:%f', {1}), '0'), '.') END, {0})",
    },
    "is fraction": {
        "duckdb": "regexp_matches(typeof({0}), '^(DOUBLE|FLOAT|DECIMAL)')",
        "sqlite": "typeof({0}) = 'real'",
    },
    "is time": {"duckdb": _IS_TIME},
    "is boolean": {"duckdb": "typeof({0}) = 'BOOLEAN'"},
    # In UTC, if it has a zone.
    "time": {
        "duckdb": f"CASE WHEN {_HAS_OFFSET.replace('{0}', 'CAST({0} AS VARCHAR)')} "
        "THEN make_timestamp(epoch_us(TRY_CAST({0} AS TIMESTAMPTZ))) "
        "ELSE TRY_CAST({0} AS TIMESTAMP) END",
        "sqlite": "strftime('%Y-%m-%d %H:%M:%f', {0})",
        "*": "CAST({0} AS TIMESTAMP)",
    },
    **{
        part: {
            "sqlite": f"CAST(strftime('%{code}', {{0}}) AS REAL)",
            "*": f"FLOOR(CAST(EXTRACT({part.upper()} FROM {{0}}) AS DOUBLE))",
        }
        for part, code in _SQLITE_PARTS.items()
    },
    "weekday": {
        "sqlite": "CAST((strftime('%w', {0}) + 6) % 7 AS REAL)",
        "bigquery": "MOD(EXTRACT(DAYOFWEEK FROM {0}) + 5, 7)",
        "snowflake": "DAYOFWEEKISO({0}) - 1",
        "spark": "WEEKDAY({0})",
        "trino": "DAY_OF_WEEK({0}) - 1",
        "*": "CAST(EXTRACT(ISODOW FROM {0}) - 1 AS DOUBLE)",
    },
    # Eight hexadecimal digits from position {1}, as a number.
    "MD5": {
        "duckdb": "CAST('0x' || substr(md5({0}), {1}, 8) AS BIGINT)",
        "postgres": "CAST(CAST('x' || SUBSTR(MD5({0}), {1}, 8) AS BIT(32)) AS BIGINT)",
        "bigquery": "CAST('0x' || SUBSTR(TO_HEX(MD5({0})), {1}, 8) AS INT64)",
        "snowflake": "TO_NUMBER(SUBSTR(MD5({0}), {1}, 8), 'XXXXXXXX')",
        "spark": "CAST(CONV(SUBSTR(MD5({0}), {1}, 8), 16, 10) AS BIGINT)",
        "trino": "FROM_BASE(SUBSTR(TO_HEX(MD5(TO_UTF8({0}))), {1}, 8), 16)",
    },
    # With the sign of the first.
    "remainder": {
        "duckdb": "{0} % {1}",
        "sqlite": "mod({0}, {1})",
        "*": "{0} - {1} * FLOOR(ABS({0} / {1})) * SIGN({0} / {1})",
    },
    "log10": {
        "duckdb": "log10({0})",
        "sqlite": "log10({0})",
        "postgres": "LOG({0})",
        "*": "LOG(10, {0})",
    },
    "log2": {
        "duckdb": "log2({0})",
        "sqlite": "log2({0})",
        "postgres": "LN({0}) / LN(2e0)",
        "*": "LOG(2, {0})",
    },
    "NUL": {"duckdb": "chr(0)", "sqlite": "char(0)"},
}
_TEMPLATES["dayofyear"] |= {
    "postgres": "CAST(EXTRACT(DOY FROM {0}) AS DOUBLE PRECISION)",
    "spark": "DAYOFYEAR({0})",
    "trino": "DAY_OF_YEAR({0})",
}


class Unwritable(Exception):
    """What the dialect lacks, before the part of the model that needs it is named."""


class Dialect:
    """Every expression that it gives can stand as an operand."""

    def __init__(self, name: str) -> None:
        self.name = choice("dialect", name, DIALECTS)
        self._like = _ALIKE.get(name, name)
        try:
            import sqlglot
        except ImportError:
            raise ValueError(
                "A query needs sqlglot. Install the extra parerm[sql], or run: pip install sqlglot"
            ) from None
        self._exp: Any = sqlglot.exp
        self._dialect: Any = sqlglot.Dialect.get_or_raise(name)
        self._generator = self._dialect.generator()

    def has(self, name: str) -> bool:
        return not _TEMPLATES[name].keys().isdisjoint([self._like, "*"])

    def call(self, name: str, *arguments: str) -> str:
        if not self.has(name):
            raise Unwritable(name)
        if (own := _TEMPLATES[name].get(self._like)) is None:
            return self.fill(_TEMPLATES[name]["*"], *arguments)
        return _filled(_with_slots(own), arguments)

    def fill(self, template: str, *arguments: str) -> str:
        """A template in DuckDB's SQL, with ``{0}`` and so on."""
        return _filled(_translated(_with_slots(template), self.name), arguments)

    @property
    def normalises(self) -> bool:
        """Whether it can give an accented letter one spelling."""
        return self._like in _TEMPLATES["name of text"]

    @property
    def sees_types(self) -> bool:
        """Whether a query can tell the number 7.0 from the text '7.0'."""
        return self.name in ("duckdb", "sqlite")

    def identifier(self, name: str) -> str:
        if "\0" in name or not name:
            raise ValueError(f"No database allows the name {quoted(name)}. Rename it.")
        return str(self._generator.sql(self._exp.to_identifier(name, quoted=True)))

    def folded(self, name: str) -> str:
        """The same for names that the database cannot tell apart."""
        identifier = self._exp.to_identifier(name, quoted=True)
        return str(self._dialect.normalize_identifier(identifier).name)

    def text(self, value: str) -> str:
        if _PLAIN.fullmatch(value):
            return f"'{value}'"
        if "\0" in value:
            if not self.has("NUL"):
                raise Unwritable(f"the character NUL, as in {quoted(value)}")
            pieces = [self.text(piece) for piece in value.split("\0")]
            return balanced(" || ", [own for p in pieces for own in (self.call("NUL"), p)][1:])
        return str(self._generator.sql(self._exp.Literal.string(value)))

    def stored_rows(self, table: str, column: str) -> str:
        """A query of the columns level and weight, from a stored ``weights_table``."""
        names = map(self.identifier, ("level", "weight", "column"))
        level, weight, own = (f"w.{name}" for name in names)
        source = f"{table} AS w WHERE {own} = {self.text(column)}"
        return self._selected(level, self.call("number", weight), source)

    def _selected(self, level: str, weight: str, source: str) -> str:
        # SQLite builds an index for the join only on a result of its own, whose type it knows.
        weight, last = (f"MIN({weight})", " GROUP BY 1") if self.name == "sqlite" else (weight, "")
        level = self.fill("CAST({0} AS TEXT)", level)
        return f"SELECT {level} AS level, {weight} AS weight FROM {source}{last}"

    def rows(self, levels: Sequence[str], weights: Sequence[float]) -> str:
        """A query of the columns level and weight."""
        if self.name == "duckdb" and len(levels) > _MOST_DUCKDB_VALUES:
            present = set("".join(levels))
            gap = next(sign for sign in map(chr, count(ord("|"))) if sign not in present)
            return (
                f"SELECT unnest(string_split({self.text(gap.join(levels))}, '{gap}')) AS level,\n"
                f"  CAST(unnest(string_split('{' '.join(map(repr, weights))}', ' ')) AS DOUBLE) "
                "AS weight"
            )
        pairs = zip(map(self.text, levels), map(number, weights), strict=True)
        if self._like in ("duckdb", "sqlite", "postgres"):
            values = "VALUES " + ",\n    ".join(f"({level}, {weight})" for level, weight in pairs)
            if self.name == "sqlite":
                return self._selected("column1", "column2", f"({values})")
            return f"SELECT * FROM ({values}) AS v(level, weight)"
        exp = self._exp
        rows = [(exp.Var(this=level), exp.Var(this=weight)) for level, weight in pairs]
        table = exp.values(rows, alias="v", columns=["level", "weight"])
        return str(exp.select("*").from_(table, copy=False).sql(self.name, copy=False))


def number(value: float) -> str:
    """With an exponent, since many databases would take it for a decimal of few digits."""
    if not math.isfinite(value):
        return "NULL"
    text = repr(float(value))
    text = text if "e" in text else f"{text.removesuffix('.0')}e0"
    return f"({text})" if text[0] == "-" else text


def balanced(operator: str, operands: Sequence[str]) -> str:
    """In nested runs, since databases limit how deep an expression may be."""
    while len(operands) > 1:
        runs = (operands[k : k + 50] for k in range(0, len(operands), 50))
        operands = [f"({operator.join(run)})" for run in runs]
    return operands[0]


def _with_slots(template: str) -> str:
    return template.format(*(f"__{k}__" for k in range(5)))


@cache
def _translated(template: str, dialect: str) -> str:
    import sqlglot

    if dialect == "duckdb":
        return template
    # Else it would guard each division, as if it were DuckDB's of whole numbers.
    tree = sqlglot.parse_one(template, read="duckdb")
    for division in tree.find_all(sqlglot.exp.Div):
        division.set("safe", dialect == "sqlite")
        division.set("typed", sqlglot.Dialect.get_or_raise(dialect).TYPED_DIVISION)
    return tree.sql(dialect, unsupported_level=sqlglot.ErrorLevel.RAISE)


def _filled(template: str, arguments: Sequence[str]) -> str:
    if sum(len(arguments[int(k)]) for k in _SLOT.findall(template)) > _LONGEST_EXPRESSION:
        raise Unwritable("room for an expression that is nested so deeply")
    text = _SLOT.sub(lambda slot: arguments[int(slot[1])], template)
    return text if _is_atom(template) else f"({text})"


@cache
def _is_atom(template: str) -> bool:
    """Whether it is one call, or one CASE."""
    if template.startswith("CASE ") and template.endswith(" END"):
        return template.count("CASE ") == 1
    outline = re.sub(r"'[^']*'", "", template)
    while (shorter := re.sub(r"\([^()]*\)", "@", outline)) != outline:
        outline = shorter
    return bool(re.fullmatch(r"\w*@", outline))
