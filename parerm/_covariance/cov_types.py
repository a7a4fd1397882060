"""The values of ``cov_type``. Its choices, help, refusals and summary line come from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CovType:
    label: str  # in the summary; may hold {n_clusters}
    meat: Literal["rows", "leverages", "clusters", "information"]  # see estimate_covariance
    leverage_power: float = 0.0  # a gradient is divided by (1 - leverage) to this power
    # The meat's factor, from the rows, the residual degrees of freedom and the clusters.
    correction: Callable[[float, float, int], float] | None = None
    needs_clusters: bool = False
    has_satterthwaite_df: bool = False
    needs_likelihood: bool = False

    @property
    def suits_few_clusters(self) -> bool:
        """Whether it adjusts for each cluster's leverage, which takes one clustering."""
        return self.needs_clusters and self.leverage_power > 0


COV_TYPES = {
    "HC0": CovType("HC0 sandwich", "rows"),
    "HC1": CovType("HC1 sandwich", "rows", correction=lambda n, df, _: n / df),
    "HC2": CovType("HC2 sandwich", "leverages", leverage_power=0.5),
    "HC3": CovType("HC3 sandwich", "leverages", leverage_power=1.0),
    "cluster": CovType(
        "clustered ({n_clusters} clusters)",
        "clusters",
        correction=lambda n, df, g: g / (g - 1) * (n - 1) / df,
        needs_clusters=True,
    ),
    "CR2": CovType(
        "CR2 ({n_clusters} clusters)",
        "clusters",
        leverage_power=0.5,
        needs_clusters=True,
        has_satterthwaite_df=True,
    ),
    "CR3": CovType(
        "CR3 ({n_clusters} clusters)",
        "clusters",
        leverage_power=1.0,
        needs_clusters=True,
    ),
    "model": CovType("model-based", "information", needs_likelihood=True),
}
