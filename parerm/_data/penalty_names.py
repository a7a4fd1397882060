"""Which terms the names in ``penalty_factor`` and in the bounds stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import INTERCEPT, Schema
from parerm._formula.variables import FormulaPlan, columns_of
from parerm._text import listed, quoted, unknown_column
from parerm._typing import Array


def _groups_named(
    features: Sequence[str], plan: FormulaPlan | None, given: Mapping[str, float]
) -> dict[str, list[str]]:
    """For each name, its columns or formula's terms. Later entries override earlier ones."""
    if plan is None:
        # An array's columns are x0, x1 and so on, and may be given by position.
        known = set(features)
        found = {n: n if n in known or not n.isdecimal() else f"x{n}" for n in given}
        return {name: [column] for name, column in found.items() if column in known}
    by_column: dict[str, list[str]] = {}
    by_term: dict[str, list[str]] = {}
    parts = {tuple(sorted(name.split(":"))): name for name in given}
    for term in plan.terms:
        group, variables = ":".join(term), [plan.variables[part] for part in term]
        for spelling in (group, ":".join(v.text or v.name for v in variables)):
            if (name := parts.get(tuple(sorted(spelling.split(":"))))) is not None:
                by_term[name] = [group]
        columns = columns_of(variables[0].inputs)
        if len(term) == len(columns) == 1 and columns[0] in given:
            by_column.setdefault(columns[0], []).append(group)
    return {name: groups for name, groups in by_column.items() if name not in by_term} | by_term


def unpenalised_groups(
    features: Sequence[str], plan: FormulaPlan | None, given: Mapping[str, float]
) -> set[str]:
    """The columns, or the formula's terms, whose factor is 0."""
    named = _groups_named(features, plan, given)
    factors = {group: given[name] for name, groups in named.items() for group in groups}
    return {group for group, factor in factors.items() if not factor}


def _positions(schema: Schema, given: Mapping[str, float]) -> dict[str, Array]:
    plan = schema.plan if isinstance(schema, FormulaSchema) else None
    named = _groups_named(schema.features, plan, given)
    if plan is None:
        found = dict(zip(named, schema.terms_of_each([g[0] for g in named.values()]), strict=True))
    else:
        found = {n: np.concatenate([*map(schema.terms_of, groups)]) for n, groups in named.items()}
    if rest := given.keys() - named.keys():
        found |= {
            t: np.array([j])
            for j, t in enumerate(schema.terms)
            if j >= schema.n_constant_terms and t in rest
        }
    return found


def term_factors(schema: Schema, given: Mapping[str, float]) -> Array:
    """What multiplies each term's penalty. Unknown names are ignored: a pilot may lack a level."""
    factors = np.ones(schema.n_terms)
    factors[: schema.n_constant_terms] = 0.0
    for name, terms in (_positions(schema, given) if given else {}).items():
        factors[terms] = given[name]
    return factors


def check_columns(
    features: Sequence[str],
    plan: FormulaPlan | None,
    given: Mapping[str, float],
    parameter: str = "penalty_factor",
) -> None:
    """Before any row is read. Whether a level exists is not known yet."""
    named = _groups_named(features, plan, given)
    for name in given:
        if name not in named and "[" not in name:
            if name == INTERCEPT:
                raise ValueError(
                    f"{parameter} names the intercept, which is never penalised or bounded."
                )
            groups = features if plan is None else [":".join(term) for term in plan.terms]
            raise unknown_column(name, groups, f"a key of {parameter}, which names terms")


def _check_known(schema: Schema, given: Mapping[str, float], parameter: str) -> None:
    found = _positions(schema, given) if given else {}
    if unknown := [name for name in given if name not in found]:
        raise ValueError(
            f"{parameter} names {quoted(unknown[0])}, which is no term of the model. Its terms "
            f"are {listed(schema.terms[schema.n_constant_terms :])}."
        )


def check_terms(schema: Schema, given: Mapping[str, float]) -> None:
    _check_known(schema, given, "penalty_factor")
    if given and not term_factors(schema, given).any():
        raise ValueError(
            "penalty_factor is 0 for every term, so nothing is penalised. Leave it out, and fit "
            "without a penalty (alpha=0, or C=np.inf)."
        )


@dataclass(frozen=True)
class Bounds:
    """The user's bounds on the slopes. Each side is a number for all, or has some by name."""

    lower: float | Mapping[str, float] = -np.inf
    upper: float | Mapping[str, float] = np.inf
    positive: bool = False

    def __bool__(self) -> bool:
        sides = (s.values() if isinstance(s, Mapping) else [s] for s in (self.lower, self.upper))
        return self.positive or any(np.isfinite(x) for side in sides for x in side)

    @property
    def _named(self) -> dict[str, Mapping[str, float]]:
        sides = {"lower_bounds": self.lower, "upper_bounds": self.upper}
        return {name: side for name, side in sides.items() if isinstance(side, Mapping)}

    def of_terms(self, schema: Schema) -> tuple[Array, Array]:
        """Unknown names are ignored: a pilot may lack a level."""
        lower, upper = np.full(schema.n_terms, -np.inf), np.full(schema.n_terms, np.inf)
        slopes = slice(schema.n_constant_terms, None)
        for ends, given in ((lower, self.lower), (upper, self.upper)):
            if not isinstance(given, Mapping):
                ends[slopes] = given
                continue
            for name, terms in _positions(schema, given).items():
                ends[terms] = given[name]
        if self.positive:
            lower[slopes] = np.maximum(lower[slopes], 0.0)
        if len(wrong := np.flatnonzero(lower > upper)):
            j = wrong[0]
            cause = " (from positive=True)" * bool(self.positive and not lower[j])
            raise ValueError(
                f"The bounds of {quoted(schema.terms[j])} contradict each other: the lower, "
                f"{lower[j]}{cause}, is above the upper, {upper[j]}. Change one of them."
            )
        return lower, upper

    def check_columns(self, features: Sequence[str], plan: FormulaPlan | None) -> None:
        for parameter, given in self._named.items():
            check_columns(features, plan, given, parameter)

    def check_terms(self, schema: Schema) -> None:
        for parameter, given in self._named.items():
            _check_known(schema, given, parameter)
