"""The terms of a formula and their full-rank coding, from formulaic.

formulaic runs whatever it takes for Python. So it is shown only operators and the stand-ins
v0, v1, ..., and never the user's names or functions.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pandas as pd

from parerm._expression import Token
from parerm._formula.tokens import (
    call_end,
    function_of,
    group_end,
    refusal,
    spelled,
    split,
    tokenize,
)
from parerm._formula.variables import (
    Value,
    Variable,
    parse_value,
    parse_variable,
    refuse_positional_baseline,
)

# Variables by name, each with whether its first (or baseline) column is dropped.
Block: TypeAlias = tuple[tuple[str, bool], ...]

MOST_WRITTEN = 2_000
MOST_TERMS = 10_000
MOST_ORDER = 8
# The most terms that expansion may form, counting duplicates.
_MOST_PRODUCTS = 200_000

_OPERATORS = ("+", "-", "*", "/", ":", "^", "**", "%in%", "(", ")", ".")
_POWERS = ("^", "**")
_HINTS = {
    "|": "random effects are not supported. Absorb the group (y ~ x | group), or add C(group).",
    "~": "it must have one ~, between the target and the terms.",
    ",": "join terms with +.",
}


@dataclass(frozen=True)
class Formula:
    """A parsed formula, not yet matched to any columns."""

    text: str
    response: Value | None
    variables: tuple[Variable, ...]
    skeleton: str
    has_intercept: bool = True
    absorbed: tuple[tuple[str, ...], ...] = ()  # the columns of each factor after the |

    @classmethod
    def parse(cls, text: object) -> Formula:
        if not isinstance(text, str):
            raise TypeError(f'formula must be text like "y ~ a + b", not {type(text).__name__}.')
        *left, right = split(tokenize(text), "~")
        if len(left) > 1:
            raise refusal(text, _HINTS["~"])
        right, *after = split(right, "|")
        if len(after) > 1:
            raise refusal(text, "it may have one |, before the absorbed factors.")
        if not right:
            raise refusal(text, 'it has no terms. Write them as in "y ~ a + b", or "y ~ 1".')
        response = parse_value(left[0], "in the target") if left and left[0] else None
        formula = cls(text, response, *_skeleton(text, right))
        return replace(
            formula,
            has_intercept=() in formula._expand(["w0", "w1"]),
            absorbed=_absorbed(text, after[0]) if after else (),
        )

    def terms(self, others: Sequence[str]) -> list[tuple[Variable, ...]]:
        """The terms but the intercept, lowest order first. A dot stands for ``others``."""
        known = {f"v{k}": variable for k, variable in enumerate(self.variables)}
        written = {v.name: key for key, v in known.items() if v.text is None}
        dot = [written.get(name, f"w{k}") for k, name in enumerate(others)]
        known |= {key: Variable.of_column(name) for key, name in zip(dot, others, strict=True)}
        terms = self._expand(dot)
        self._refuse_other_meanings(dot, terms)
        return [tuple(known[key] for key in term) for term in terms if term]

    def _refuse_other_meanings(self, dot: Sequence[str], terms: list[tuple[str, ...]]) -> None:
        """Where R reads the formula otherwise. Not in ``parse``, which saved models must pass."""
        for variable in self.variables:
            refuse_positional_baseline(variable)
        if self.response is not None and _is_sum(self.response):
            raise refusal(
                self.text,
                "a + in the target means a sum in R, and several models in pyfixest. Write "
                f"I({self.response.name}) for the sum, or fit each target on its own.",
            )

        def differs(skeleton: str) -> bool:
            if skeleton == self.skeleton:
                return False
            try:
                other = replace(self, skeleton=skeleton)._expand(dot)
            except ValueError:
                return True
            return set(map(frozenset, other)) != set(map(frozenset, terms))

        if "%in% (" in self.skeleton or differs(self.skeleton.replace("%in%", ":")):
            raise refusal(
                self.text,
                "%in% means different things in R and in Python's formulas. Write a:g for the "
                "interaction alone, or g / a for g + a:g.",
            )
        if differs(_with_intercept_last(self.skeleton)):
            raise refusal(
                self.text,
                "a 0 or 1 inside brackets means different things in R and in Python's formulas. "
                'Put it outside them, as in "y ~ a + b - 1".',
            )

    def _expand(self, dot: Sequence[str]) -> list[tuple[str, ...]]:
        from formulaic.errors import FormulaicError
        from formulaic.parser import DefaultFormulaParser

        if not dot and "." in self.skeleton:
            raise refusal(self.text, "no columns are left for the dot to stand for.")
        parser, context = DefaultFormulaParser(), {"__formulaic_variables_available__": dot}
        try:
            self._check_size(parser.get_ast(self.skeleton, context=context), len(dot))
            found: Any = parser.get_terms(self.skeleton, context=context)
            terms = [tuple(f.expr for f in term.factors if f.expr != "1") for term in found]
        except (FormulaicError, TypeError, IndexError, StopIteration):
            raise refusal(
                self.text,
                "it is not well formed. Put one of + - * : / between any two terms, and a name "
                "with spaces or signs in `backticks`.",
            ) from None
        if len(terms) > MOST_TERMS:
            raise refusal(self.text, f"it has {len(terms):,} terms; the limit is {MOST_TERMS:,}.")
        if max(map(len, terms), default=0) > MOST_ORDER:
            raise refusal(self.text, f"an interaction may join {MOST_ORDER} variables at most.")
        return sorted({frozenset(term): term for term in terms}.values(), key=len)

    def _check_size(self, root: Any, n_others: int) -> None:
        """Refuse what would take long to expand, without expanding it."""
        nodes = [root]
        for node in nodes:
            nodes += getattr(node, "args", ())
        sizes: dict[int, int] = {}
        for node in reversed(nodes):
            symbol = node.operator.symbol if hasattr(node, "operator") else None
            parts = [sizes[id(part)] for part in getattr(node, "args", ())]
            if symbol in _POWERS:
                exponent = str(getattr(node.args[1], "token", ""))
                if parts[0] == 1 or not exponent.isdecimal():
                    raise refusal(
                        self.text,
                        "outside a function, a power means interactions, as in (a + b + c)**2. "
                        "Write a square as I(x**2).",
                    )
                size = parts[0] ** int(exponent)
            elif symbol in ("*", ":"):
                size = parts[0] * parts[1] + (sum(parts) if symbol == "*" else 0)
            else:
                size = max(n_others, 2) if symbol == "." else max(sum(parts), 1)
            if size > _MOST_PRODUCTS:
                raise refusal(
                    self.text,
                    f"expanding it would form over {_MOST_PRODUCTS:,} products; the limit is "
                    f"{MOST_TERMS:,} terms. Write out the interactions that matter.",
                )
            sizes[id(node)] = size


def _is_sum(target: Value) -> bool:
    """Whether it joins columns with a + outside all brackets, as a list of targets would."""
    if target.expression is None or not isinstance(target.expression._tree, ast.BinOp):
        return False
    parts = split(tokenize(target.name), "+")
    return sum(any(t["name"] or t["backticked"] for t in part) for part in parts) > 1


def _without_factor_calls(run: Sequence[Token]) -> list[Token]:
    """What is absorbed is a factor anyway, so factor(year) is year."""
    tokens: list[Token] = []
    position = 0
    while position < len(run):
        part = run[position : call_end(run, position) or position + 1]
        tokens += part[2:-1] if function_of(part) in ("C", "factor", "as.factor") else part
        position += len(part)
    return tokens


def _absorbed(text: str, tokens: Sequence[Token]) -> tuple[tuple[str, ...], ...]:
    factors = []
    for run in map(_without_factor_calls, split(tokens, "+") if spelled(tokens) != "0" else ()):
        names = [token["backticked"] or token["name"] for token in run[::2]]
        if not (len(run) % 2 and all(names) and all(sign[0] in ("^", ":") for sign in run[1::2])):
            raise refusal(
                text,
                "after the | come columns to absorb, as in worker + firm^year. Functions and "
                "slopes that vary by level are not supported there.",
            )
        factors.append(tuple(names))
    return tuple(factors)


def _skeleton(text: str, tokens: Sequence[Token]) -> tuple[tuple[Variable, ...], str]:
    """The variables, and the right-hand side with a stand-in for each."""
    variables: dict[tuple[str, ...], tuple[str, Variable]] = {}
    pieces: list[str] = []
    position = 0
    while position < len(tokens):
        token, end = tokens[position], call_end(tokens, position)
        if token[0] == "{":
            end = group_end(tokens, position)
            written = f"I({spelled(tokens[position + 1 : end - 1])})"
        elif end is not None or token["name"] or token["backticked"]:
            written = spelled(tokens[position : end or position + 1])
        else:
            pieces.append(_operator(text, token[0], pieces[-1] if pieces else ""))
            position += 1
            continue
        spelling = tuple(part["backticked"] or part[0] for part in tokenize(written))
        if spelling not in variables:
            variables[spelling] = f"v{len(variables)}", parse_variable(written)
        pieces.append(variables[spelling][0])
        position = end or position + 1
    if sum(piece[0] in "v." for piece in pieces) > MOST_WRITTEN:
        raise refusal(text, f"it names over {MOST_WRITTEN:,} variables. A dot stands for all.")
    return tuple(variable for _, variable in variables.values()), " ".join(pieces)


def _with_intercept_last(skeleton: str) -> str:
    """With each 0 or 1 in brackets moved to the end: in R it speaks of the whole formula."""
    moved = []

    def move(found: re.Match[str]) -> str:
        before = skeleton[: found.start() + 1]
        if before.count("(") == before.count(")"):
            return found[0]
        moved.append(f" {found['sign'] or '+'} {found['digit'] or found['first']}")
        return "(" if found["first"] else ""

    pattern = r" (?P<sign>[-+]) (?P<digit>[01])\b|\( (?P<first>[01])\b(?: \+)?"
    return re.sub(pattern, move, skeleton) + "".join(moved)


def _operator(text: str, sign: str, before: str) -> str:
    if before in _POWERS:
        if sign not in [str(order) for order in range(1, MOST_ORDER + 1)]:
            raise refusal(text, f"a power of terms must be from 1 to {MOST_ORDER}. Or use I(...).")
    elif sign not in (*_OPERATORS, "0", "1"):
        hint = (
            f"{sign} is not allowed between terms. Put arithmetic and comparisons in I(...), and "
            "a name with spaces or signs in `backticks`."
        )
        raise refusal(text, _HINTS.get(sign.replace("||", "|"), hint))
    return sign


def full_rank_blocks(
    terms: Sequence[Sequence[str]], spans_intercept: Mapping[str, bool], has_intercept: bool
) -> list[list[Block]]:
    """For each term, the blocks of columns that add its span to that of the terms before it."""
    from formulaic import Formula as Terms

    # One term affects another's coding only if they share the variables that are never reduced.
    fixed = [frozenset(name for name in term if not spans_intercept[name]) for term in terms]
    shared = {rest for rest, term in zip(fixed, terms, strict=True) if len(rest) < len(term)}
    asked = [k for k, rest in enumerate(fixed) if rest in shared]
    blocks: list[list[Block]] = [[tuple((name, False) for name in term)] for term in terms]
    if not asked:
        return blocks
    keys = {name: f"v{k}" for k, name in enumerate({n: None for k in asked for n in terms[k]})}
    levels = pd.Categorical(["a", "b"])
    example = pd.DataFrame(
        {key: levels if spans_intercept[name] else [0.0, 1.0] for name, key in keys.items()}
    )
    written = ["1"] * has_intercept + [":".join(keys[name] for name in terms[k]) for k in asked]
    matrix: Any = Terms(written).get_model_matrix(example, context={}, output="numpy")
    for k, coded in zip(asked, matrix.model_spec.structure[has_intercept:], strict=True):
        blocks[k] = []
        for scoped in coded.scoped_terms:
            reduced = {part.factor.expr: part.reduced for part in scoped.factors}
            blocks[k].append(tuple((n, reduced[keys[n]]) for n in terms[k] if keys[n] in reduced))
    return blocks
