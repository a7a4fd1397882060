"""What a fit did, and what it cost."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """The ``report_`` of a fitted estimator.

    Attributes
    ----------
    method : str
    n_rows : int
        The rows used: complete, and with a weight above 0.
    n_dropped : int
        The rows dropped for a missing value.
    missing_by_column : dict of str to int
        The missing values in each column that has any.
    n_shards : int
    rounds : int
        The exchanges between the driver and the shards.
    data_reads : int
        How often the input was read. Sweeps over cached shards are no reads.
    bytes_sent : int
        The numbers sent to and from the shards in those rounds, apart from the input itself.
    distance : float
        How far the estimate is from the pooled fit, in HC0 standard errors.
    distance_is_estimate : bool
        Whether those standard errors were approximated, from a sample or otherwise.
    converged : bool
    seconds : float
    """

    method: str
    n_rows: int
    n_dropped: int
    missing_by_column: dict[str, int]
    n_shards: int
    rounds: int
    data_reads: int
    bytes_sent: int
    distance: float
    distance_is_estimate: bool
    converged: bool
    seconds: float
