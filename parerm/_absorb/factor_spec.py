"""Which columns are absorbed, and the roles under which they are read."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeAlias

from parerm._data.source import ABSORBED_ROLE
from parerm._text import quoted, unknown_column

# The columns whose combinations are a factor's levels.
Spec: TypeAlias = tuple[str, ...]


def name_of(spec: Spec) -> str:
    return ":".join(spec)


def role_of(column: str) -> str:
    return f"{ABSORBED_ROLE}{quoted(column)}"


def roles_of(specs: Iterable[Spec]) -> dict[str, str]:
    return {role_of(column): column for spec in specs for column in spec}


def resolve(given: Sequence[str | Spec], columns: Collection[str]) -> tuple[Spec, ...]:
    """Text is split at : and ^, unless it is a column's whole name."""
    specs: list[Spec] = []
    for item in given:
        if isinstance(item, str):
            parts = [item] if item in columns else item.replace("^", ":").split(":")
            item = tuple(part if part in columns else part.strip() for part in parts)
        for column in item:
            if column not in columns:
                raise unknown_column(column, columns, "an absorbed factor")
        if len(set(item)) < len(item) or any(set(item) == set(other) for other in specs):
            raise ValueError(f"The absorbed factor {quoted(name_of(item))} is a repeat. Drop it.")
        specs.append(item)
    return tuple(specs)
