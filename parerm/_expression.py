"""Arithmetic and conditions on columns. The text is data: it is parsed, never run."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from parerm._columns import as_written, level_name, level_names
from parerm._hashing import DEFAULT_BITS, MOST_BITS, buckets, shares
from parerm._text import printable, quoted, unknown_column

# token[0] is its text. The named groups of _TOKEN say what kind it is.
Token: TypeAlias = re.Match[str]

MAX_LENGTH = 100_000

_TOKEN = re.compile(
    r"""(?P<text>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')
    | `(?P<backticked>[^`]+)`
    | (?P<number>(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    | (?P<name>[^\W\d][\w.]*)(?=\s*(?P<call>\()|)
    | %in%
    | (?P<operator>&&?|\|\|?|\*\*|//|[<>=!]=|[-+*/%<>()\[\],~])
    | \S""",
    re.VERBOSE | re.DOTALL,
)

MAX_DEPTH = 200

MATH: dict[str, Callable[[Any], Any]] = {
    name: getattr(np, name)
    for name in "abs ceil cos exp expm1 floor log log10 log1p log2 sign sin sqrt tan tanh".split()  # noqa: SIM905
}
PAIRWISE: dict[str, Callable[[Any, Any], Any]] = {"minimum": np.minimum, "maximum": np.maximum}
# Monday is weekday 0, as in pandas.
DATE_PARTS = "year quarter month day dayofyear weekday hour minute second".split()  # noqa: SIM905
_ATTRIBUTES = {"weekday": "day_of_week", "dayofyear": "day_of_year"}
# NumPy's name, and R's.
CONDITIONALS = ("where", "ifelse")
_N_ARGUMENTS = {
    **dict.fromkeys([*MATH, *DATE_PARTS, "isna", "notna", "I"], 1),
    **dict.fromkeys([*PAIRWISE, "sample"], 2),
    **dict.fromkeys(CONDITIONALS, 3),
}
FUNCTIONS = frozenset([*_N_ARGUMENTS, "hash"])

ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
}
COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}

# Python binds & and | tighter than comparisons, which nobody who writes a > 1 & b < 2 means.
_LOGIC = {"&": "and", "&&": "and", "|": "or", "||": "or", "~": "not"}
_HINTS = {
    "=": "Test equality with ==.",
    "^": "Write a power with **.",
    "!": "Negate with not.",
    "%in%": "Write x in [1, 2].",
}

ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d.*)?)?")
_NAME_OF_DATE = re.compile(r"\d{4}-\d\d(-\d\d( \d\d:\d\d:[\d.]+)?)?")
LOCAL_DATE = re.compile(r"\d{1,4}[-/. ](\d\d?|[^\W\d]{3,9})[-/. ]\d{1,4}\b|\w{3,9} \d\d?, \d{4}")


class Refusal(Exception):
    """What is wrong with a text, before the text itself is added to the message."""


def lex(text: str) -> list[Token]:
    if len(text) > MAX_LENGTH:
        raise Refusal(f"it is longer than the limit of {MAX_LENGTH:,} characters.")
    tokens = list(_TOKEN.finditer(text))
    for token in tokens:
        if token[0] in ("'", '"', "`"):
            raise Refusal(f"the {token[0]} at character {token.end()} is never closed.")
    return tokens


def cannot_use(text: str, place: str, problem: object) -> ValueError:
    shown = text if len(text) <= 200 else f"{text[:200]}..."
    return ValueError(f"Cannot use {quoted(shown)} {place}: {problem}")


def parse(text: str) -> tuple[ast.expr, tuple[str, ...]]:
    """The tree, in which the i-th column is named c<i>, and the columns."""
    columns: dict[str, int] = {}
    words, tokens = [], lex(text)
    spelt = ["", *(token[0] for token in tokens), ""]
    for token, before, after in zip(tokens, spelt, spelt[2:], strict=False):
        is_keyword = ("bits", "=") in ((token[0], after), (before, token[0]))
        words.append(token[0] if is_keyword else _as_python(token, columns))
    source = " ".join(words)
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise Refusal(
            "it is not well formed, or is nested too deeply. Put text and dates in quotes, and "
            "column names with spaces or signs in `backticks`."
        ) from None
    _check(tree, 0)
    return tree, tuple(columns)


def _as_python(token: Token, columns: dict[str, int]) -> str:
    """Columns get stand-ins, as Python refuses `class` as a name and respells `µ`."""
    name = token["name"]
    if token.lastgroup is None:
        hint = _HINTS.get(token[0], "Put a column name that holds it in `backticks`.")
        raise Refusal(f"{printable(token[0])} is not allowed there. {hint}")
    if token["text"]:
        return repr(re.sub(r"""\\([\\'"])""", r"\1", token[0][1:-1]))
    if name in ("and", "or", "not", "in"):
        return token[0]
    if name == "is":
        raise Refusal("test for a missing value with isna(x) or notna(x).")
    if name in ("True", "TRUE", "true", "False", "FALSE", "false"):
        return token[0].capitalize()
    if token["call"]:
        function = name.removeprefix("np.")
        if function not in FUNCTIONS:
            raise Refusal(f"{quoted(name)} is none of {', '.join(sorted(FUNCTIONS))}.")
        return function
    if column := name or token["backticked"]:
        return f"c{columns.setdefault(column, len(columns))}"
    return _LOGIC.get(token[0], token[0])


def _check(node: ast.expr, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Refusal(f"it is nested more deeply than the limit of {MAX_DEPTH} operations.")
    parts: list[ast.expr]
    match node:
        case ast.Constant(value=int() as whole) if whole.bit_length() > 1000:
            raise Refusal("a number in it is too large.")
        case ast.Name() | ast.Constant(value=str() | int() | float()):
            parts = []
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            parts = [left, right]
        case ast.UnaryOp(ast.UAdd() | ast.USub() | ast.Not(), operand):
            parts = [operand]
        case ast.BoolOp(_, values):
            parts = values
        case ast.Compare(left, [ast.In() | ast.NotIn()], [choices]):
            constants_of(choices)
            parts = [left]
        case ast.Compare(left, ops, others) if all(type(op) in COMPARISONS for op in ops):
            parts = [left, *others]
        case ast.Call(ast.Name("hash"), parts):
            bits_of(node)
            if not parts or any(isinstance(part, ast.Constant) for part in parts):
                raise Refusal("hash takes columns, as in hash(site, user, bits=18).")
        case ast.Call(ast.Name("sample"), [labels, ast.Constant(int() | float() as share)], []) if (
            0 <= share <= 1 and not isinstance(labels, ast.Constant)
        ):
            parts = [labels]
        case ast.Call(ast.Name("sample")):
            raise Refusal("sample takes a column and a share from 0 to 1, as in sample(user, 0.1).")
        case ast.Call(ast.Name(name), parts, []) if name in FUNCTIONS:
            if len(parts) != _N_ARGUMENTS[name]:
                raise Refusal(f"{name} takes {_N_ARGUMENTS[name]}, not {len(parts)} arguments.")
        case _:
            raise Refusal(
                "only columns, constants, arithmetic, comparisons, and, or, not, in [...] and the "
                "listed functions are allowed."
            )
    for part in parts:
        _check(part, depth + 1)


def bits_of(call: ast.Call) -> int:
    match call.keywords:
        case []:
            return DEFAULT_BITS
        case [ast.keyword("bits", ast.Constant(int() as bits))] if 1 <= bits <= MOST_BITS:
            return int(bits)
    raise Refusal(f"hash takes one bits=, a whole number from 1 to {MOST_BITS}.")


def constants_of(node: ast.expr) -> list[Any]:
    constants: list[Any] = []
    for item in node.elts if isinstance(node, ast.List | ast.Tuple) else [node]:
        match item:
            case ast.Constant(value=str() | int() | float()):
                constants.append(item.value)
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as size)):
                constants.append(-size)
            case _:
                raise Refusal("in needs a list of constants, such as [1, 2] or ['a', 'b'].")
        _check(item, 0)
    return constants


def as_operand(name: str, column: pd.Series[Any]) -> Any:
    """A NumPy array of numbers, or a pandas array of booleans, dates or categories of text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if pd.api.types.infer_dtype(column.cat.categories) in ("string", "empty"):
            return column.array
        column = pd.Series(np.asarray(column))
    holds = pd.api.types.infer_dtype(column)
    if holds == "boolean":
        return column.astype("boolean").array
    if holds == "decimal" and not column.hasnans:
        whole = column.astype(object).map(int)
        if whole.dtype == np.int64 and (whole == column).all():  # as floats, codes would merge
            return whole.to_numpy()
    if holds in ("integer", "floating", "mixed-integer-float", "decimal"):
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
            return column.to_numpy()
        if holds == "integer" and not column.hasnans:
            return column.to_numpy(dtype=np.uint64 if column.dtype.kind == "u" else np.int64)
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    if holds in ("datetime64", "datetime", "date"):
        try:
            return pd.DatetimeIndex(column).array
        except pd.errors.OutOfBoundsDatetime:  # pandas 2 takes nanoseconds, which end in 2262
            return pd.DatetimeIndex(column, dtype="datetime64[us]").array
    if holds in ("string", "empty"):
        return pd.Categorical(column)
    raise Refusal(f"column {quoted(name)} holds neither numbers, booleans, text nor dates.")


@dataclass(frozen=True)
class Evaluation:
    """``stored`` has the columns before they became operands, which may round long codes."""

    inputs: list[Any]
    n_rows: int
    stored: list[Any] | None = None

    def of(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.inputs[int(name[1:])]
            case ast.BinOp(left, op, right):
                a, b = _floats(self.of(left)), _floats(self.of(right))
                # NumPy gives 1 for NaN ** 0 and 1 ** NaN.
                return np.where(np.isnan(a) | np.isnan(b), np.nan, ARITHMETIC[type(op)](a, b))[()]
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.truth(self.of(operand))
            case ast.UnaryOp(op, operand):
                value = self.of(operand)
                value = value if isinstance(value, int | float) else _floats(value)
                return -value if isinstance(op, ast.USub) else +value
            case ast.BoolOp(op, values):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return functools.reduce(join, (self.truth(self.of(value)) for value in values))
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [choices]):
                found = self.among(self.compared(left), constants_of(choices))
                return found if isinstance(op, ast.In) else ~found
            case ast.Compare(left, ops, others):
                sides = [self.compared(side) for side in (left, *others)]
                tests = (COMPARISONS[type(op)] for op in ops)
                return functools.reduce(operator.and_, map(self.compare, tests, sides, sides[1:]))
            case ast.Call(ast.Name("hash"), arguments):
                return buckets([*map(self.labels, arguments)], bits_of(node))
            case ast.Call(ast.Name("sample"), [labels, share]):
                return self.compare(operator.lt, shares(self.labels(labels)), self.of(share))
            case ast.Call(ast.Name(name), arguments):
                return self.call(name, [self.of(argument) for argument in arguments])
        raise AssertionError("_check lets no other node through")

    def call(self, name: str, arguments: list[Any]) -> Any:
        if name == "I":
            return arguments[0]
        if name in ("isna", "notna"):
            return self.booleans(pd.isna(arguments[0]) == (name == "isna"), False)
        if name in DATE_PARTS:
            return _date_part(name, arguments[0])
        if name in CONDITIONALS:
            return self.choose(*arguments)
        return (MATH.get(name) or PAIRWISE[name])(*map(_floats, arguments))

    def compared(self, node: ast.expr) -> Any:
        """Its value, but long whole numbers with gaps keep the digits that floats would lose."""
        value = self.of(node)
        if not (isinstance(node, ast.Name) and self.stored and _is_beyond_floats(value)):
            return value
        cells = self.stored[int(node.id[1:])].astype(object)
        if pd.api.types.infer_dtype(cells) not in ("integer", "decimal"):
            return value
        whole = (cells := cells.where(cells.notna(), 0)).map(int)
        is_exact = whole.dtype.kind in "iu" and (whole == cells).all()
        return pd.arrays.IntegerArray(whole.to_numpy(), np.isnan(value)) if is_exact else value

    def labels(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and self.stored is not None:
            return self.stored[int(node.id[1:])]
        return pd.Series(self.of(node), index=range(self.n_rows))

    def choose(self, condition: Any, a: Any, b: Any) -> Any:
        if _kind(condition) != "booleans":
            raise Refusal("a conditional starts with a condition, as in where(x > 0, x, 0).")
        test, kinds = self.truth(condition), {_kind(a), _kind(b)}
        holds, missing = test.to_numpy(dtype=bool, na_value=False), test.isna()
        if kinds == {"text"}:
            a, b = (v if isinstance(v, str) else np.asarray(v, dtype=object) for v in (a, b))
            chosen = np.where(holds, np.array(a, dtype=object), np.array(b, dtype=object))
            chosen[missing] = None
            return pd.Categorical(chosen)
        if not kinds <= {"numbers", "booleans"}:
            raise Refusal(
                f"a conditional gives two numbers or two texts, not {_kind(a)} and {_kind(b)}."
            )
        chosen = np.where(missing, np.nan, np.where(holds, _floats(a), _floats(b)))
        return self.booleans(chosen == 1, np.isnan(chosen)) if kinds == {"booleans"} else chosen

    def booleans(self, values: Any, missing: Any) -> pd.arrays.BooleanArray:
        values, missing = (np.full(self.n_rows, part, dtype=bool) for part in (values, missing))
        return pd.arrays.BooleanArray(values, missing)

    def truth(self, value: Any) -> Any:
        if _kind(value) != "booleans":
            raise Refusal(f"and, or and not need conditions such as x > 0, not {_kind(value)}.")
        return self.booleans(value, False) if isinstance(value, bool) else value

    def compare(self, test: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        missing = pd.isna(a) | pd.isna(b)
        a, b = _comparable(
            _without_gaps(a), _without_gaps(b), ordered=test not in (operator.eq, operator.ne)
        )
        return self.booleans(test(a, b), missing)

    def among(self, value: Any, choices: list[Any]) -> Any:
        found: Any = False
        missing, value = pd.isna(value), _without_gaps(value)
        kinds = {_kind(choice) for choice in choices}
        if kinds == {_kind(value)} and not any(ISO_DATE.fullmatch(str(c)) for c in choices):
            if isinstance(value, pd.Categorical):
                return self.booleans(_named(value).isin(list(map(_named, choices))), value.isna())
            if isinstance(value, np.ndarray) and value.dtype == np.asarray(choices).dtype:
                if value.dtype.kind == "f":
                    value, choices = as_written(value), list(as_written(np.array(choices)))
                return self.booleans(np.isin(value, choices), missing)
        for choice in choices:
            found = found | operator.eq(*_comparable(value, choice, ordered=False))
        return self.booleans(found, missing)


def _is_beyond_floats(value: Any) -> bool:
    return getattr(value, "dtype", None) == np.float64 and bool((np.abs(value) >= 2**53).any())


def _without_gaps(value: Any) -> Any:
    return np.asarray(value.fillna(0)) if isinstance(value, pd.arrays.IntegerArray) else value


def _kind(value: Any) -> str:
    if isinstance(value, str | pd.Categorical):
        return "text"
    if isinstance(value, bool | pd.arrays.BooleanArray):
        return "booleans"
    return "dates" if isinstance(value, pd.arrays.DatetimeArray) else "numbers"


def _floats(value: Any) -> Any:
    """Arithmetic is in float64, where nothing wraps around and no power takes long."""
    if _kind(value) in ("text", "dates"):
        raise Refusal(f"arithmetic needs numbers, not {_kind(value)}.")
    if isinstance(value, pd.arrays.BooleanArray):
        return value.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.asarray(value, dtype=np.float64)[()]


def _date_part(name: str, value: Any) -> Any:
    """A time with a zone is read in UTC, since files and databases seldom keep the zone."""
    if _kind(value) in ("text", "dates"):
        dates = as_dates(value)
        dates = dates if dates.tz is None else dates.tz_convert("UTC")
        return np.asarray(getattr(dates, _ATTRIBUTES.get(name, name)), np.float64)[()]
    if not np.all(pd.isna(value)) or not np.size(value):
        raise Refusal(f"{name} needs dates, or text such as '2024-01-31', not {_kind(value)}.")
    return _floats(value)  # a piece without values may have any type


def _comparable(a: Any, b: Any, *, ordered: bool) -> tuple[Any, Any]:
    kinds = {_kind(a), _kind(b)}
    if kinds <= {"numbers", "booleans"}:
        a, b = (_floats(side) if _kind(side) == "booleans" else side for side in (a, b))
        return _of_one_width(a, b)
    if not kinds <= {"text", "dates"}:
        raise Refusal(
            f"it compares {_kind(a)} with {_kind(b)}. Put text and dates in quotes, and numbers, "
            "true and false not."
        )
    if kinds == {"text"} and not ordered and not _mean_dates(a, b):
        a, b = _named(a), _named(b)
        if isinstance(a, pd.Categorical) and isinstance(b, pd.Categorical):
            return a.codes, b.set_categories(a.categories).codes
        return a, b
    return _in_one_zone(as_dates(a), as_dates(b))


def _of_one_width(a: Any, b: Any) -> tuple[Any, Any]:
    """float32's 0.1 equals 0.1, as their labels do."""
    a, b = (_floats(s) if getattr(s, "dtype", None) == np.float32 else s for s in (a, b))
    if not all(isinstance(s, float) or getattr(s, "dtype", None) == np.float64 for s in (a, b)):
        return a, b
    is_near = (a != b) & (np.float32(a) == np.float32(b))
    if is_near.any():
        a, b = map(np.array, np.broadcast_arrays(a, b))
        a[is_near], b[is_near] = as_written(a[is_near]), as_written(b[is_near])
    return a, b


def _named(text: Any) -> Any:
    if isinstance(text, str):
        return level_name(text)
    spelt = text.categories.to_numpy(dtype=object)
    if ((names := level_names(spelt)) == spelt).all():
        return text
    return pd.Categorical(names).take(text.codes, allow_fill=True)


def _levels(text: Any) -> list[str]:
    return [text] if isinstance(text, str) else list(text.categories)


def _mean_dates(a: Any, b: Any) -> bool:
    """Whether both sides are dates and one is in ISO form, so that spelling must not decide."""
    firsts = [level for side in (a, b) for level in _levels(side)[:1]]
    is_iso = [len(text) >= 10 and bool(ISO_DATE.fullmatch(text)) for text in firsts]
    return any(is_iso) and all(LOCAL_DATE.match(text.replace("T", " ")) for text in firsts)


def as_dates(value: Any) -> Any:
    if _kind(value) == "dates":
        return value
    levels = _levels(value)
    zoned = any(re.search(r":\d\d.*(Z|[+-]\d\d:?(\d\d)?)$", level) for level in levels)
    dates = pd.to_datetime(levels, format="ISO8601", errors="coerce", utc=zoned)
    if dates.hasnans or not all(map(ISO_DATE.fullmatch, levels)):
        # Or they are beyond 2262, where nanoseconds end, and pandas 2 reads no other unit.
        dates = pd.DatetimeIndex(np.array([_date(level) for level in levels]))
        dates = dates.tz_localize("UTC") if zoned else dates
    return dates[0] if isinstance(value, str) else dates.array.take(value.codes, allow_fill=True)


def _date(text: str) -> np.datetime64:
    if _NAME_OF_DATE.fullmatch(name := level_name(text)):  # which is in UTC
        with contextlib.suppress(ValueError):
            return np.datetime64(name, "us")
    raise Refusal(
        f"{quoted(text)} is not a date in ISO form, such as '2024-01-31'. Other text has no "
        "order: test it with ==, != or in."
    )


def _in_one_zone(a: Any, b: Any) -> tuple[Any, Any]:
    """A constant without a time zone is read on the column's clock."""
    if (a.tz is None) == (b.tz is None):
        return a, b
    naive = a if a.tz is None else b
    if not isinstance(naive, pd.Timestamp) and not naive.isna().all():
        raise Refusal("it compares times that have a time zone with a column that has none.")
    return a.tz_localize(None), b.tz_localize(None)


@dataclass(frozen=True)
class Expression:
    """A checked expression. `role` says in errors where the text came from.

    A comparison with a missing value is missing, and `and`, `or` and `not` follow three-valued
    logic, as in R and SQL.

    Examples
    --------
    >>> late = Expression("delay > 15 and `flight type` in ['A', 'B']")
    >>> late.columns
    ('delay', 'flight type')
    >>> late.evaluate(pd.DataFrame({"delay": [20, 3, None], "flight type": "A"})).tolist()
    [True, False, <NA>]
    """

    text: str
    role: str = "the expression"
    columns: tuple[str, ...] = field(init=False, repr=False, compare=False)
    _tree: ast.expr = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"Give {self.role} as text, not as {type(self.text).__name__}.")
        try:
            tree, columns = parse(self.text)
        except Refusal as refusal:
            self._fail(refusal)
        object.__setattr__(self, "_tree", tree)
        object.__setattr__(self, "columns", columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.text, self.role)

    @property
    def texts(self) -> list[str]:
        """Its constants that are text."""
        constants = (node.value for node in ast.walk(self._tree) if isinstance(node, ast.Constant))
        return [value for value in constants if isinstance(value, str)]

    @property
    def functions(self) -> set[str]:
        return {ast.unparse(n.func) for n in ast.walk(self._tree) if isinstance(n, ast.Call)}

    @functools.cached_property
    def operands(self) -> frozenset[str]:
        """The columns, but for those that are only hashed, and so may hold labels of any kind."""
        nodes = list(ast.walk(self._tree))
        calls = (n for n in nodes if isinstance(n, ast.Call))
        hashed = {a for c in calls if ast.unparse(c.func) in ("hash", "sample") for a in c.args}
        names = (n.id for n in nodes if isinstance(n, ast.Name) and n not in hashed)
        return frozenset(self.columns[int(name[1:])] for name in names if name not in FUNCTIONS)

    def evaluate(
        self, frame: pd.DataFrame, locate: Callable[[Any], str] = "row {}".format
    ) -> pd.Series[Any]:
        """The value on each row: numbers with NaN, pandas "boolean", categories or dates.

        A value that is undefined on a complete row, such as log(-1), is an error, so that the row
        is not dropped as missing. `locate` describes a row, given its index label.
        """
        for name in self.columns:
            if name not in frame.columns:
                raise unknown_column(name, frame.columns, self.role)
        try:
            stored = [frame[name] for name in self.columns]
            inputs = [
                as_operand(name, column) if name in self.operands else column.array
                for name, column in zip(self.columns, stored, strict=True)
            ]
            with np.errstate(all="ignore"):
                value = Evaluation(inputs, len(frame), stored).of(self._tree)
        except Refusal as refusal:
            self._fail(refusal)
        result: pd.Series[Any] = pd.Series(value, index=frame.index, name=self.text)
        undefined = result.isna().to_numpy()
        if undefined.any():
            undefined = functools.reduce(operator.and_, map(pd.notna, inputs), undefined)
            if undefined.any():
                self._fail(
                    f"it has no value at {locate(frame.index[undefined][0])}, as with the "
                    "logarithm of a negative number or 0 / 0. Leave such rows out, as in "
                    "x > 0 and log(x) < 3."
                )
        return result

    def holds(
        self, frame: pd.DataFrame, locate: Callable[[Any], str] = "row {}".format
    ) -> NDArray[np.bool_]:
        """The rows on which the condition is true: neither false nor missing."""
        result = self.evaluate(frame, locate)
        if not pd.api.types.is_bool_dtype(result.dtype):
            self._fail("it is not true or false. Compare it with something, as in x > 0.")
        return result.to_numpy(dtype=np.bool_, na_value=False)

    def _fail(self, problem: object) -> NoReturn:
        raise cannot_use(self.text, f"as {self.role}", problem) from None
