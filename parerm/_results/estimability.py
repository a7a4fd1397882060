"""Which predictions the fit does not determine.

Aliased and separated terms leave directions along which the coefficients could move without
changing the fit. A row whose predictor would change has no prediction that the data support.
A few random mixtures of those directions, the probes, find such rows as surely as all would.
"""

import numpy as np

from parerm._design import Design
from parerm._random import stream
from parerm._solvers.objective import Objective
from parerm._typing import Array

_N_PROBES = 3
# Far above the share of its norm at which a column counts as aliased.
_TOLERANCE = 1e-4


def probes_of(objective: Objective, directions: tuple[Array, ...]) -> Array | None:
    """From null directions in centred coordinates, scaled so that a change of 1 is no rounding."""
    if not any(matrix.shape[1] for matrix in directions):
        return None
    moments, joined = objective.moments, np.hstack(directions)
    rms = np.repeat(moments.terms.rms(), objective.model.n_outputs)
    varies = objective.term_sizes > 1e-12 * rms
    sizes = np.where(varies, objective.term_sizes, np.where(rms > 0, rms, 1.0))
    precision = np.where(moments.is_single, np.finfo(np.float32).eps, 16 * np.finfo(float).eps)
    rounding = np.repeat(precision, objective.model.n_outputs) * rms
    noise = _TOLERANCE * (np.abs(joined) * sizes[:, None]).max(axis=0) + 10 * rounding @ abs(joined)
    return mixed(objective.model.uncentred(joined / noise))


def mixed(directions: Array) -> Array:
    count = directions.shape[1]
    if count <= _N_PROBES:
        return directions
    return np.asarray(directions @ stream(0, "probes").normal(size=(count, _N_PROBES)) / count**0.5)


def undetermined_rows(design: Design, probes: Array) -> Array:
    changes = design.matvec(probes.reshape(design.n_terms, -1))
    return np.asarray((np.abs(changes) > 1.0).any(axis=1))
