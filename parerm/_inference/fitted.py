"""A fitted model, in the user's coordinates."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from parerm._data.formula.plan import Plan
from parerm._data.formula.schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._inference.report import Report
from parerm._solvers.problem import Objective, Solution
from parerm._typing import Array
from parerm.losses import Loss


@dataclass(frozen=True)
class Estimates:
    """Flat arrays over all coefficients, the intercept first even if it was not fitted.

    Attributes
    ----------
    covariance_root : L with covariance L L', or None if no covariance was asked for
    aliased, separated : masks
    is_complete : whether the separation predicts every row perfectly
    """

    coef: Array
    covariance_root: Array | None
    aliased: Array
    separated: Array
    is_complete: bool

    @classmethod
    def of(cls, solution: Solution, objective: Objective, with_covariance: bool) -> Estimates:
        uncentred = objective.model.uncentred
        root = uncentred(solution.sandwich.covariance_root()) if with_covariance else None
        return cls(
            uncentred(solution.theta),
            root,
            solution.aliased,
            solution.separated,
            solution.is_complete,
        )

    @property
    def undetermined(self) -> Array:
        return np.asarray(self.aliased | self.separated)


@dataclass(frozen=True)
class Fitted:
    """All that prediction and inference need.

    Attributes
    ----------
    alpha : the penalty on the scale of the mean loss
    cov_type : the covariance that was formed, or None
    named : the column of each of "y", "sample_weight" and "offset" that was given by name
    """

    schema: Schema
    loss: Loss
    estimates: Estimates
    report: Report
    alpha: float
    fit_intercept: bool
    cov_type: str | None
    named: Mapping[str, str]
    has_offset: bool

    @property
    def formula(self) -> Plan | None:
        return self.schema.plan if isinstance(self.schema, FormulaSchema) else None

    @property
    def target(self) -> str | None:
        """The target's column or expression, unless the fit was given its values."""
        response = None if self.formula is None else self.formula.response
        return self.named.get("y") if response is None else response.name

    @property
    def shown(self) -> slice:
        """The coefficients that the table lists."""
        return slice(0 if self.fit_intercept else 1, None)

    def terms_in(self, mask: Array) -> list[str]:
        return [self.schema.terms[j] for j in np.flatnonzero(mask)]
