"""A part of a JSON document, which is checked as it is read."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from parerm._text import listed, printable

_NOT_FINITE = ("inf", "-inf", "nan")


class DamageError(ValueError):
    """The document breaks the format."""


def write_real(number: float) -> float | str:
    return float(number) if math.isfinite(number) else str(float(number))


@dataclass(frozen=True)
class Node:
    value: Any
    place: str = ""

    def error(self, expected: str) -> DamageError:
        return DamageError(f"{printable(self.place) or 'the file'} must be {expected}")

    def require(self, condition: object, expected: str) -> None:
        if not condition:
            raise self.error(expected)

    def _of_type(self, type_: type, expected: str) -> Any:
        self.require(type(self.value) is type_, expected)
        return self.value

    @property
    def is_null(self) -> bool:
        return self.value is None

    def text(self) -> str:
        return str(self._of_type(str, "text"))

    def flag(self) -> bool:
        return bool(self._of_type(bool, "true or false"))

    def count(self) -> int:
        self.require(type(self.value) is int and 0 <= self.value < 2**63, "a count")
        return int(self.value)

    def real(self) -> float:
        is_whole = type(self.value) is int and abs(self.value) < 2**1000
        self.require(is_whole or type(self.value) is float or self.value in _NOT_FINITE, "a number")
        return float(self.value)

    def finite(self) -> float:
        self.require(math.isfinite(self.real()), "a finite number")
        return self.real()

    def one_of(self, choices: Collection[Any]) -> Any:
        self.require(self.value in list(choices), f"one of {listed(choices)}")
        return self.value

    def values(self, types: set[type], expected: str) -> list[Any]:
        """A list whose items are checked together, which is quick for long ones."""
        values: list[Any] = self._of_type(list, expected)
        self.require(set(map(type, values)) <= types, expected)
        return values

    def names(self) -> tuple[str, ...]:
        names = self.values({str}, "a list of texts")
        self.require(len(set(names)) == len(names), "free of repeats")
        return tuple(names)

    def items(self) -> list[Node]:
        values = self._of_type(list, "a list")
        return [Node(value, f"{self.place}[{k}]") for k, value in enumerate(values)]

    def entries(self) -> dict[str, Node]:
        values = self._of_type(dict, "an object")
        return {key: Node(v, f"{self.place}.{key}".lstrip(".")) for key, v in values.items()}

    def fields(self, *keys: str) -> dict[str, Node]:
        """An object with these keys. To pass over another might change what the model means."""
        entries = self.entries()
        absent, unknown = [key for key in keys if key not in entries], entries.keys() - set(keys)
        self.require(not absent, f"an object with {listed(absent)}")
        self.require(not unknown, f"an object without {listed(sorted(unknown))}")
        return entries
