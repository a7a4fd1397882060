"""A test for each term of a model, after all the terms that do not contain it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._postfit.overlap import Overlap
from parerm._postfit.wald import WaldTest, chi_square, joint_test, testable
from parerm._results.coefficients import TableTerms
from parerm._results.fitted import Fitted
from parerm._sandwich import unit_rows
from parerm._text import listed, quoted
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
    overlap, rows, untested = Overlap(fitted), [], dict[str, list[str]]()

    def contrasts(group: TermGroup) -> Array:
        own = np.array(testable(table, np.isin(terms, group.own)), dtype=np.intp)
        unshared = overlap.unshared(group.own, group.containing, own)
        assert table.root is not None
        if len(unshared) < len(own) and not table.root[own].any(axis=1).all():
            raise ValueError(
                f"Some levels of {quoted(group.name)} never occur together, so under the penalty "
                "it cannot be told from its parts. Fit without a penalty."
            )
        if overlap.is_replaced(group.own):
            raise ValueError(
                f"An unpenalised interaction takes the effect of {quoted(group.name)}."
            )
        matrix = np.zeros((len(unshared), len(terms)))
        matrix[:, own] = unshared
        return matrix

    contained = {term for group in groups for term in group.containing.tolist()}
    interactions = [group for group in groups if contained.intersection(group.own.tolist())]
    for group in groups:
        df = int((np.isin(terms, group.own) & ~table.aliased).sum())
        try:
            if df and (df := len(own := contrasts(group))):
                above = [g for g in interactions if np.isin(g.own, group.containing).any()]
                test = _test_after_others(fitted, table, own, [*map(contrasts, above)])
                rows.append((test.df, test.statistic, test.p_value, test.df_denominator or np.nan))
                continue
        except ValueError as error:
            untested.setdefault(str(error), []).append(group.name)
        rows.append((df, np.nan, np.nan, np.nan))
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
    fitted: Fitted, table: TableTerms, own: Array, containing: Sequence[Array]
) -> WaldTest:
    """Beside an interaction, a coefficient is an effect at the baseline, which is arbitrary.

    What is left of it, less its regression on the interaction's estimates, is not.
    """
    assert table.root is not None
    others = np.vstack([own[:0], *containing])
    others = others[~others[:, table.undetermined].any(axis=1)]
    if len(others) and not own[:, table.undetermined].any():
        both = np.vstack([own, others])
        used = both.any(axis=0)
        root = both[:, used] @ table.root[used]
        # This refuses a singular covariance, of which the regression would leave only rounding.
        chi_square(both @ table.coef, root, is_penalised=fitted.alpha > 0)
        unit, sizes = unit_rows(root[len(own) :])
        weights = np.linalg.lstsq(unit.T, root[: len(own)].T, rcond=1e-13)[0]
        own = own - weights.T / sizes @ others
    return joint_test(fitted, table, own, 0.0)
