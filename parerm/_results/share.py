"""What one site tells the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from parerm._data.schema import Schema
from parerm._files.libsvm import Numbering
from parerm._solvers.objective import Objective
from parerm._solvers.sufficient import SufficientStatistics
from parerm._typing import Array
from parerm.losses import Loss


@dataclass(frozen=True)
class Meeting:
    """The model at which all sites of one round take their sums.

    Attributes
    ----------
    fingerprint : of its terms and coefficients
    coefficients : by term, with an entry for each output
    round : that of the shares which are made at it
    n_rows : of the shares that it was combined from, if it was
    last_distance : as in its ``Ledger``
    """

    fingerprint: str
    coefficients: Mapping[str, list[float]]
    round: int
    n_rows: int | None
    last_distance: float | None

    def theta(self, terms: Sequence[str], objective: Objective) -> Array:
        """The model in an objective's coordinates. A term that it lacks is at 0."""
        zeros = [0.0] * objective.model.n_outputs
        coef = np.array([self.coefficients.get(term, zeros) for term in terms])
        return np.asarray(objective.starting_from(coef).warm)


@dataclass(frozen=True, kw_only=True)
class SiteSums:
    """``digest`` has a term for every level of ``schema``, its baselines too.

    Attributes
    ----------
    meeting : None if the sums are at the site's own fit
    named, has_offset, numbering, na_values : as in ``Fitted``
    """

    schema: Schema
    loss: Loss
    digest: SufficientStatistics
    meeting: Meeting | None
    n_dropped: int
    missing_by_column: Mapping[str, int]
    named: Mapping[str, str]
    has_offset: bool
    numbering: Numbering | None
    na_values: tuple[str, ...]
