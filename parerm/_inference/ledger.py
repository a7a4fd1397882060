"""What a model keeps of its rows, so that more can be added without them."""

from __future__ import annotations

from dataclasses import dataclass

from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._solvers.digest import Digest
from parerm._solvers.drift import Travel
from parerm._typing import Array

REFIT = "fit all rows again with warm_start=True (parerm fit --start MODEL.json)"
NEXT_ROUND = (
    "have each site share again at this model (at=, or parerm share FILE... --at MODEL.json "
    "--output SHARE.json), and combine those shares"
)


def groups_of(schema: Schema) -> list[Array]:
    """The terms that each feature, or each term of a formula, makes."""
    names = list(schema.groups) if isinstance(schema, FormulaSchema) else schema.features
    return [schema.terms_of(name) for name in names]


@dataclass(frozen=True)
class Ledger:
    """Sums over all rows at the fit.

    Attributes
    ----------
    travel : None if all sums were taken at this fit
    batches : a fingerprint of each, by which one that comes twice is known. Empty for a few rows.
    last_distance : for combined shares, the exact distance of the point that they were made at
    """

    digest: Digest
    travel: Travel | None = None
    batches: tuple[str, ...] = ()
    last_distance: float | None = None

    @property
    def ends_with_a_repeat(self) -> bool:
        return any(batch and batch == self.batches[-1] for batch in self.batches[:-1])
