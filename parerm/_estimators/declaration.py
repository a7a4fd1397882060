"""The means to declare a parameter once, for its check, its docstring and its flag."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache, partial
from typing import Any

from parerm._checks import choice, number, whole_number


@dataclass(frozen=True)
class Values:
    """The values that a parameter takes."""

    text: str  # as the docstring names them
    check: Callable[[str, Any], Any] = lambda name, value: value  # gives the value for Settings
    # How a flag is read: bool for an on/off pair, list for A,B, Pairs for repeated KEY=VALUE,
    # a dict of words and their values, or a function of the text.
    read: Any = str


@dataclass(frozen=True)
class Pairs:
    """A flag that is repeated as KEY=VALUE. ``value`` reads each value."""

    value: Callable[[str], Any]
    takes_one: bool = False  # whether a single VALUE may stand for all keys


@dataclass(frozen=True)
class Parameter:
    default: Any
    values: Values
    doc: str
    flags: tuple[str, ...] = ()  # by default, the parameter's name
    metavar: str | None = None
    help: str | None = None  # by default, the doc and the default
    flag_default: Any = None  # where the commands' default is another

    def documented(self, name: str) -> str:
        default = "optional" if self.default is None else f"default={_literal(self.default)}"
        lines = textwrap.wrap(self.doc, 92, break_on_hyphens=False)
        return "\n        ".join([f"{name} : {self.values.text}, {default}", *lines])


def parameter(default: Any, values: Values, doc: str, **flag: Any) -> Any:
    return field(default=default, metadata={Parameter: Parameter(default, values, doc, **flag)})


@lru_cache
def declared(kind: type) -> dict[str, Parameter]:
    """A class's parameters, the shared ones last. A user's subclass may have redefined some."""
    bases = [base for base in kind.__mro__ if is_dataclass(base)]
    every = [f for base in reversed(bases) for f in fields(base) if Parameter in f.metadata]
    shared = {f.name for f in fields(bases[-1])}
    return {f.name: f.metadata[Parameter] for f in sorted(every, key=lambda f: f.name in shared)}


def _literal(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def one_of(*choices: str | None, read: Any = None) -> Values:
    words = {word: word for word in choices if word is not None}
    text = "{" + ", ".join(map(_literal, words)) + "}" + " or None" * (None in choices)
    return Values(text, partial(choice, choices=choices), read or words)


def at_least(least: int) -> Values:
    return Values("int", partial(whole_number, least=least), int)


def optional(values: Values) -> Values:
    return Values(values.text, lambda n, v: None if v is None else values.check(n, v), values.read)


def number_or(word: str) -> Callable[[str], float | str]:
    def read(text: str) -> float | str:
        try:
            return text if text == word else float(text)
        except ValueError:
            raise ValueError(f"expected a number or {word}, found {text!r}.") from None

    return read


BOOL = Values("bool", partial(choice, choices=(True, False)), bool)

BOOL_OR_AUTO = Values('bool or "auto"', partial(choice, choices=("auto", True, False)), bool)

NOT_NEGATIVE = Values("float", number, float)

POSITIVE = Values("float", partial(number, above=0.0), float)


def withheld(reason: str) -> Any:
    """In place of an inherited method, so that scikit-learn's ``hasattr`` finds none."""

    def refuse(estimator: Any) -> None:
        raise AttributeError(f"{type(estimator).__name__} has no such method: {reason}.")

    return property(refuse)
