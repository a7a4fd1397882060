"""An expansion of dense rows by one compiled loop, which looks at each cell once."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from parerm._design import Compiled, as_doubles, padded_probes
from parerm._kernels import LOSS_CODES
from parerm._shard.backends import CompiledBackend
from parerm._shard.expansion import Expansion, Meat, Request
from parerm._shard.leverage import Sampler
from parerm._shard.model import Model
from parerm._shard.rows import Shard
from parerm._shard.sums import RowMeans
from parerm._typing import Array
from parerm.losses._family import family_of

# Products of floats take half the time, and put a Gram matrix's entries off by about 1e-7. With no
# eigenvalue below this on a unit diagonal, that is within ROUNDING in every direction.
_LEAST_EIGENVALUE = 0.01
# Smaller mean squares may have lost rows to underflow.
_LEAST_SQUARE = 1e-14


class Plan(NamedTuple):
    """As ``struct plan`` in the loops."""

    weight_scale: float
    flat_below: float
    has_hessian: bool
    counts_live_rows: bool
    has_meat: bool
    in_floats: bool
    slope_factor: float
    least_size: float


def can_fuse(shard: Shard, model: Model, request: Request) -> bool:
    return (
        isinstance(model.backend, CompiledBackend)
        and bool(family_of(model.loss).compiled_as)
        and shard.design.can_fuse_grams
        and not len(request.basis.replaced)
        and len(shard) > 0
    )


def expand_fused(
    shard: Shard, model: Model, theta: Array, request: Request, sampler: Sampler | None
) -> Expansion:
    assert shard.design.dense is not None
    terms, size = shard.design.dense.terms, len(theta)
    has_hessian, code = request.hessian is not None, LOSS_CODES[family_of(model.loss).compiled_as]
    # The loop sees weights of about 1, which floats can hold.
    mean_weight = shard.weight / len(shard) or 1.0
    plan = Plan(
        1.0 / mean_weight,
        request.flat_below,
        has_hessian,
        request.hessian == "gram",
        request.meat,
        request.may_round,
        *((0.0, 0.0) if sampler is None else (sampler.slope_factor, sampler.least_size)),
    )
    positions = np.append(terms, 0)
    coef = theta[positions]
    if sampler is not None:
        coef = padded_probes(sampler.probes[terms], sampler.probes[0])
    shapes = (6,), (has_hessian + bool(request.meat), size, size), (2, size)
    totals, matrices, products = sums = [np.zeros(shape) for shape in shapes]
    with np.errstate(over="ignore", invalid="ignore"):
        for block in model.backend.moment_blocks(shard, model.centre):
            dense = block.design.dense
            assert isinstance(dense, Compiled)
            given = block.target, block.weights, block.repeats, block.offset
            rows = [None if vector is None else as_doubles(vector) for vector in given]
            rows += [None, None] if sampler is None else sampler.next_rows(len(block))
            while True:
                own = [np.zeros(shape) for shape in shapes]
                dense.expand(coef, as_doubles(plan), *rows, *own, code)
                if not plan.in_floats or all(_bears_rounding(m, len(block)) for m in own[1]):
                    break
                plan = plan._replace(in_floats=False)
            for total, part in zip(sums, own, strict=True):
                total += part
        share, order = mean_weight / model.total_weight, np.argsort(positions)
        matrices, (gradient, first) = matrices[:, order[:, None], order], products[:, order]
        loss, *means = (share * totals[:4]).tolist()
        hessian = share * matrices[0] if has_hessian else None
        meat = None
        if request.meat:
            meat = Meat(*(share**2 * part for part in (matrices[-1], first, totals[5])))
        return Expansion(
            point=theta,
            centre=model.centre,
            n_rows=len(shard),
            loss=loss,
            gradient=share * gradient,
            hessian=hessian,
            plain_diagonal=None if hessian is None else hessian.diagonal().copy(),
            meat=meat,
            means=RowMeans(*means, pearson=np.nan, n_flat=int(totals[4])),
        )


def _bears_rounding(gram: Array, n_rows: int) -> bool:
    """If each block's matrix does, so does their sum."""
    if not (np.isfinite(gram).all() and gram.diagonal().min() >= _LEAST_SQUARE * n_rows):
        return False
    return not lapack.dpotrf(gram - np.diag(_LEAST_EIGENVALUE * gram.diagonal()))[1]
