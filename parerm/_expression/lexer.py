"""The tokens of expressions and of formulas."""

import re
from typing import TypeAlias

from parerm._text import quoted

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
