"""One kind for each column, from what each file says of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from parerm._columns import Kind
from parerm._files.layout import Column, FileLayout, option
from parerm._text import quoted, unknown_column

# Numbers come first, so that words in a few files are an error and never make a factor.
_PRECEDENCE: tuple[Kind, ...] = ("number", "boolean", "text", "date", "other")


@dataclass(frozen=True)
class TableSchema:
    kinds: dict[str, Kind] = field(default_factory=dict)
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # raised only if the column is used
    forced_text: frozenset[str] = frozenset()
    doubts: dict[str, str] = field(default_factory=dict)  # guesses that could change a result


def merged_schema(files: Sequence[FileLayout], forced_text: Collection[str]) -> TableSchema:
    """Columns are matched by name, and come in the order in which they are first met."""
    distinct: list[FileLayout] = []
    for file in files:
        if not distinct or file.columns != distinct[-1].columns:
            distinct.append(file)
    schema = TableSchema(forced_text=frozenset(forced_text))
    for name in dict.fromkeys(name for file in distinct for name in file.columns):
        views = [(file.source.name, file.columns.get(name)) for file in distinct]
        present = [(file, column) for file, column in views if column is not None]
        stored = {column.kind: file for file, column in present if not column.is_guess}
        seen = stored.keys() - {None} or {column.kind for _, column in present}
        kind = next((kind for kind in _PRECEDENCE if kind in seen), _PRECEDENCE[0])
        schema.kinds[name] = "text" if name in forced_text and "other" not in seen else kind
        if problem := _problem(name, views, stored, name in forced_text):
            schema.problems[name] = problem
        orders = {column.levels for _, column in present if column.levels or not column.is_guess}
        if len(orders) == 1 and (order := orders.pop()):
            schema.levels[name] = order
        elif len(orders) > 1 and any(column.is_ordered for _, column in present):
            if order := _covering_order(orders):
                schema.levels[name] = order
            else:
                schema.doubts[name] = (
                    f"Column {quoted(name)}: the files do not agree on the order of its levels. "
                    "They are sorted, so choose the baseline with reference= (--reference)."
                )
        for place, column in reversed(present):
            if column.doubt and name not in forced_text:
                schema.doubts[name] = f"{place}, column {quoted(name)}: {column.doubt}"
    for name in forced_text:
        if name not in schema.kinds:
            raise unknown_column(name, schema.kinds, option("text"))
    return schema


def _covering_order(orders: Collection[tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """The order of which each file has a part, if one file has it all."""
    longest = max((order or () for order in orders), key=len)
    for order in orders:
        if order is None or tuple(filter(set(order).__contains__, longest)) != order:
            return None
    return longest


def _problem(
    name: str, views: list[tuple[str, Column | None]], stored: dict[Kind | None, str], as_text: bool
) -> str | None:
    for file, column in views:
        if column is None:
            other = next(file for file, column in views if column is not None)
            return (
                f"{file}: there is no column {quoted(name)}, though {other} has one. Leave out "
                "the column or the file."
            )
        if column.problem:
            return f"{file}: {column.problem}"
    if as_text and "other" in stored:
        return f"{stored['other']}: column {quoted(name)} has a type that cannot be read as text."
    if len(stored) > 1 and stored.keys() != {"number", "boolean"} and not as_text:
        (first, one_file), (second, another), *_ = stored.items()
        return (
            f"Column {quoted(name)} is of kind {first} in {one_file} but {second} in {another}. "
            f"Store it alike in all files, or pass {option('text', quoted(name))}."
        )
    return None
