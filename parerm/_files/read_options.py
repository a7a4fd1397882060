"""The overrides that `read` takes, checked."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from parerm._checks import whole_number
from parerm._files.layout import option

_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}
_OF_CELLS = {"text", "na_values", "default_na"}
_OF_LINES = {"skip_rows", "skip_footer", "names"}
# The formats, and the options that each takes.
FORMATS = {
    "csv": {*_OF_CELLS, *_OF_LINES, "delimiter", "quote", "decimal", "thousands", "encoding"},
    "parquet": {"text"},
    "libsvm": {"n_features", "zero_based"},
    "jsonl": {*_OF_CELLS, "encoding"},
    "feather": {"text"},
    "orc": {"text"},
    "stata": {"text", "na_values", "encoding"},
    "excel": {*_OF_CELLS, *_OF_LINES, "sheet"},
}


@dataclass(frozen=True)
class Options:
    """None means: detect it."""

    delimiter: str | None = None
    quote: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    names: tuple[str, ...] = ()
    na_values: tuple[str, ...] = ()
    default_na: bool = True
    text: tuple[str, ...] = ()
    n_features: int | None = None
    zero_based: bool | None = None
    sheet: str | None = None
    usual_encoding: str | None = None  # for the files that are not plainly Unicode

    def like(self, na_values: Iterable[str], earlier: Mapping[str, Any]) -> "Options":
        """With the missing codes of a fit's files, and their other options where none is given."""
        has_marks = self.decimal is not None or self.thousands is not None
        return replace(
            self,
            na_values=tuple(dict.fromkeys([*self.na_values, *na_values])),
            default_na=self.default_na and earlier.get("default_na", True),
            decimal=self.decimal if has_marks else earlier.get("decimal"),
            thousands=self.thousands if has_marks else earlier.get("thousands"),
            usual_encoding=None if self.encoding else _encoding(earlier.get("encoding")),
        )

    @property
    def of_values(self) -> dict[str, Any]:
        """What ``like`` takes."""
        given = {
            "default_na": None if self.default_na else False,
            "decimal": self.decimal,
            "thousands": self.thousands,
            "encoding": self.encoding or self.usual_encoding,
        }
        return {name: value for name, value in given.items() if value is not None}

    def refuse_unused(self, formats: set[str]) -> None:
        given = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        if unused := given.difference(*(FORMATS[format] for format in formats)):
            raise ValueError(
                f"{option(min(unused))} does not apply to {' or '.join(sorted(formats))} files. "
                "Leave it out."
            )


def checked_options(arguments: Mapping[str, Any]) -> Options:
    given = {field.name: arguments.get(field.name, field.default) for field in fields(Options)}
    for name in ("delimiter", "quote", "decimal", "thousands"):
        given[name] = _character(name, given[name])
    for name in ("skip_rows", "skip_footer", "n_features"):
        if given[name] is not None:
            given[name] = whole_number(option(name), given[name], 0)
    for name in ("names", "na_values", "text"):
        given[name] = strings(name, given[name])
    for name, allowed in (("default_na", bool), ("zero_based", bool | None)):
        if not isinstance(given[name], allowed):
            raise TypeError(f"{option(name)} must be True or False, not {given[name]!r}.")
    if not isinstance(given["sheet"], str | None):
        raise TypeError(f"{option('sheet')} must be a sheet's name, not {given['sheet']!r}.")
    if given["decimal"] not in (None, ".", ","):
        raise ValueError(f'{option("decimal")} must be "." or ",", not {given["decimal"]!r}.')
    for first, second in (("decimal", "thousands"), ("delimiter", "quote")):
        if given[first] is not None and given[first] == given[second]:
            raise ValueError(f"{option(first)} and {option(second)} must differ.")
    if given["decimal"] is None:
        given["decimal"] = {",": ".", ".": ","}.get(given["thousands"])
    given["encoding"] = _encoding(given["encoding"])
    return Options(**given)


def _character(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{option(name)} must be a character, not {value!r}.")
    character = _SPELLED_OUT.get(value.lower(), value)
    if character == "" and name in ("quote", "thousands"):
        return character
    is_sign = len(character) == 1 and not character.isalnum() and character not in "\0\r\n"
    if not is_sign or not (character.isascii() or name == "thousands"):
        raise ValueError(f'{option(name)} must be one sign, such as ";" or "tab", not {value!r}.')
    return character


def strings(name: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    allowed = (str, Real) if name == "na_values" else str
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)
    items = list(value) if is_many and isinstance(value, Iterable) else [value]
    if not all(isinstance(item, allowed) for item in items):
        raise TypeError(f"{option(name)} must be a string or a list of strings, not {value!r}.")
    return tuple(str(item) for item in items)


def _encoding(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{option('encoding')} must be a name such as 'utf-8', not {value!r}.")
    try:
        "a".encode(value)
    except LookupError:
        raise ValueError(
            f"{option('encoding')} must name a text encoding, such as utf-8, utf-16 or cp1252, "
            f"not {value!r}."
        ) from None
    return codecs.lookup(value).name.removesuffix("-sig")
