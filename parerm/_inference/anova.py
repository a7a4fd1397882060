"""A test for each term of a model, after all the terms that do not contain it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._inference.coefficients import TableTerms
from parerm._inference.fitted import Fitted, unit_rows
from parerm._inference.wald import WaldTest, joint_test, testable
from parerm._text import listed
from parerm._typing import Array
from parerm._warnings import StandardErrorWarning, warn


@dataclass(frozen=True)
class TermGroup:
    """A factor, a spline, an interaction or a plain column.

    Attributes
    ----------
    own, containing : the positions of its terms, and those of the interactions that contain it
    """

    name: str
    own: Array
    containing: Array


def term_groups(schema: Schema) -> list[TermGroup]:
    nothing = np.empty(0, dtype=np.intp)
    if not isinstance(schema, FormulaSchema):
        return [TermGroup(name, schema.terms_of(name), nothing) for name in schema.features]
    variables = dict(zip(schema.groups, map(frozenset, schema.plan.terms), strict=True))
    interactions = {name: parts for name, parts in variables.items() if len(parts) > 1}
    groups = []
    for name, parts in variables.items():
        above = [schema.terms_of(other) for other, theirs in interactions.items() if parts < theirs]
        groups.append(TermGroup(name, schema.terms_of(name), np.concatenate([nothing, *above])))
    return groups


def wald_anova(fitted: Fitted) -> pd.DataFrame:
    table, groups = TableTerms.of(fitted), term_groups(fitted.schema)
    # The term of each of the table's rows, which repeat for each class.
    first = int(not fitted.fit_intercept)
    terms = first + np.arange(len(table.labels)) % (fitted.schema.n_terms - first)
    rows, untested = [], dict[str, list[str]]()
    for group in groups:
        own, containing = np.isin(terms, group.own), np.isin(terms, group.containing)
        if table.aliased[own].all():
            rows.append((0, np.nan, np.nan, np.nan))
            continue
        try:
            test = _test_after_others(fitted, table, own, containing)
            rows.append((test.df, test.statistic, test.p_value, test.df_denominator or np.nan))
        except ValueError as error:
            untested.setdefault(str(error), []).append(group.name)
            rows.append((int((own & ~table.aliased).sum()), np.nan, np.nan, np.nan))
    if untested:
        names = listed(name for names in untested.values() for name in names)
        warn(f"There is no Wald test of {names}. {next(iter(untested))}", StandardErrorWarning)
    frame = anova_table(groups, [row[:3] for row in rows])
    return frame if table.df is None else frame.assign(df_denominator=[row[3] for row in rows])


def anova_table(
    groups: Sequence[TermGroup], rows: Sequence[tuple[int, float, float]]
) -> pd.DataFrame:
    index = pd.Index([group.name for group in groups], name="term")
    return pd.DataFrame(rows, index=index, columns=["df", "statistic", "p_value"])


def _test_after_others(
    fitted: Fitted, table: TableTerms, own: Array, containing: Array
) -> WaldTest:
    """Beside an interaction, a coefficient is an effect at the baseline, which is arbitrary.

    What is left of it, less its regression on the interaction's estimates, is not.
    """
    assert table.root is not None
    rows, others = testable(table, own), testable(table, containing)
    matrix = np.zeros((len(rows), len(own)))
    matrix[np.arange(len(rows)), rows] = 1.0
    if others:
        unit, sizes = unit_rows(table.root[others])
        weights = np.linalg.lstsq(unit.T, table.root[rows].T, rcond=1e-8)[0]
        matrix[:, others] = -weights.T / np.where(sizes > 0, sizes, 1.0)
    return joint_test(fitted, table, matrix, 0.0)
