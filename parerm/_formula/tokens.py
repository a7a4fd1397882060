"""Brackets, calls and arguments among a formula's tokens."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from parerm._expression import Refusal, Token, cannot_use, lex

_MOST_DEPTH = 50
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_SPELLINGS = {"TRUE": "True", "true": "True", "FALSE": "False", "false": "False", "c": ""}


def refusal(text: str, problem: str) -> ValueError:
    return cannot_use(text, "in a formula", problem)


def tokenize(text: str) -> list[Token]:
    """The tokens, whose brackets are known to match."""
    try:
        tokens, awaited = lex(text), []
    except Refusal as problem:
        raise refusal(text, str(problem)) from None
    for token in tokens:
        if token[0] in _CLOSERS:
            awaited.append(_CLOSERS[token[0]])
            if len(awaited) > _MOST_DEPTH:
                raise refusal(text, f"its brackets are nested more than {_MOST_DEPTH} deep.")
        elif token[0] in _CLOSERS.values() and (not awaited or awaited.pop() != token[0]):
            raise refusal(text, f"the {token[0]} at character {token.end()} closes nothing.")
    if awaited:
        raise refusal(text, f"a closing {awaited[-1]} is missing.")
    return tokens


def spelled(tokens: Sequence[Token], swaps: Mapping[str, str] | None = None) -> str:
    """The tokens as they were written, with one space wherever there was any."""
    pieces = []
    for k, token in enumerate(tokens):
        gap = " " if k and token.start() > tokens[k - 1].end() else ""
        pieces.append(gap + (swaps or {}).get(token[0], token[0]))
    return "".join(pieces)


def group_end(tokens: Sequence[Token], start: int) -> int:
    """The position after a token and, if it opens a bracket, after all that it encloses."""
    depth = 0
    for position in range(start, len(tokens)):
        depth += (tokens[position][0] in _CLOSERS) - (tokens[position][0] in _CLOSERS.values())
        if not depth:
            return position + 1
    raise AssertionError("tokenize lets no open bracket through")


def split(tokens: Sequence[Token], separator: str) -> list[list[Token]]:
    """The runs of tokens between the separators that lie outside all brackets."""
    runs: list[list[Token]] = [[]]
    position = 0
    while position < len(tokens):
        end = group_end(tokens, position)
        if tokens[position][0] == separator:
            runs.append([])
        else:
            runs[-1] += tokens[position:end]
        position = end
    return runs


def call_end(tokens: Sequence[Token], start: int) -> int | None:
    """The position after the call that starts here, if one does."""
    return group_end(tokens, start + 1) if tokens[start]["call"] else None


def function_of(tokens: Sequence[Token]) -> str | None:
    """The function's name, if the tokens are one call and nothing else."""
    return tokens[0][0] if call_end(tokens, 0) == len(tokens) else None


def arguments(call: Sequence[Token], names: Sequence[str]) -> dict[str, list[Token]]:
    """A call's arguments by name, as Python would bind them. The first is required."""
    given: dict[str, list[Token]] = {}
    takes = f"{call[0][0]} takes the arguments {', '.join(names)}"
    for position, run in enumerate(filter(None, split(call[2:-1], ","))):
        name = names[position] if position < len(names) else None
        if len(run) > 2 and run[1][0] == "=":
            name, run = run[0][0], run[2:]
        if name is None or name not in names or name in given:
            raise refusal(spelled(call), f"{takes}, each once at most.")
        given[name] = run
    if names[0] not in given:
        raise refusal(spelled(call), f"{takes}, and needs the first.")
    return given


def constant(tokens: Sequence[Token]) -> Any:
    """The number, text, truth value or list that the tokens spell, in Python's way or R's."""
    try:
        return ast.literal_eval("".join(f"{_SPELLINGS.get(t[0], t[0])} " for t in tokens).strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise refusal(spelled(tokens), "expected a constant, such as 3, 'a' or [1, 2].") from None
